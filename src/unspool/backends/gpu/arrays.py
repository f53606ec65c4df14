"""Arrays that stay on a device between calls."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from unspool.backends.gpu.device import Device
from unspool.backends.gpu.pool import Allocation


class Owner(Protocol):
    """The back end that an array belongs to."""

    @property
    def device(self) -> Device: ...

    def duplicate(self, array: DeviceArray) -> DeviceArray: ...

    def dlpack_device(self) -> tuple[int, int]: ...

    def lend(self, array: DeviceArray, **request: Any) -> object: ...


def c_order(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The steps, in elements, of a dense array."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(eq=False, repr=False, slots=True)
class DeviceArray:
    """An array in a GPU's memory. Pass it to compiled functions; `np.asarray` brings it back."""

    backend: Owner
    allocation: Allocation
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    # The rest describes an array borrowed from another library.
    steps: tuple[int, ...] | None = None  # In elements; None in C order.
    offset: int = 0  # Of the first element in the allocation, in elements.
    writeable: bool = True
    stream: int | None = None

    @property
    def device(self) -> str:
        return self.backend.device.name

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def dense(self) -> bool:
        return self.steps is None

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(step * self.dtype.itemsize for step in self.steps or c_order(self.shape))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"

    def copy(self) -> DeviceArray:
        """A dense copy on the same device."""
        return self.backend.duplicate(self)

    def overlaps(self, other: DeviceArray) -> bool:
        """Whether the two share memory. Interleaved views of one array count as sharing it."""
        mine, theirs = self.allocation, other.allocation
        if self.backend is not other.backend or not self.size or not other.size:
            return False
        if not isinstance(mine.memory, int):
            return mine is theirs
        return bool(mine.memory - theirs.size < theirs.memory < mine.memory + mine.size)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError(f"an array on {self.device} cannot be read without a copy")
        if not self.size:
            return np.empty(self.shape, dtype or self.dtype)
        device = self.backend.device
        with device.session(self.stream):
            data = device.download(self.allocation.memory, 0, self.allocation.size)
        start = self.offset * self.dtype.itemsize
        array: np.ndarray = np.ndarray(self.shape, self.dtype, data, start, self.strides)
        return np.asarray(array, dtype, order="C")

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.backend.dlpack_device()

    def __dlpack__(self, **request: Any) -> object:
        return self.backend.lend(self, **request)
