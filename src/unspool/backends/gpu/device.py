"""What the shared host driver asks of a GPU."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from unspool.backends.gpu.kernel import Features, Kernel, Signature

Memory = Any  # A device's own handle to an allocation.
Entry = Any  # A device's own handle to a loaded kernel.


class Memories(Protocol):
    def __getitem__(self, handle: int, /) -> Memory: ...


# Takes the addresses at which a batch of `driver.commands` starts and ends.
Player = Callable[[int, int, Memories], None]


class DeviceError(RuntimeError):
    """A GPU or its driver is missing, lacks a feature, or has failed."""


@dataclass(frozen=True)
class Limits:
    buffer_bytes: int  # The most that a kernel can see of one allocation.
    threads: int  # Enough to keep the whole device busy.


class Gpu(Protocol):
    """Commands take effect in the order given, and only `download` need wait for them.

    All commands but `free` come inside a `session`. Sizes and offsets are in bytes, and are
    positive multiples of 4 (an offset may be 0).
    """

    name: str  # As users write it in `device=`.
    description: str
    features: Features
    limits: Limits

    def identity(self) -> str:
        """Everything but the kernels that `compile` depends on."""

    def compile(self, kernels: Sequence[Kernel]) -> bytes:
        """Code for `load`, to be cached on disk."""

    def session(self, *streams: int | None, wait: bool = True) -> AbstractContextManager[None]:
        """Give this thread sole use of the device. Sessions nest.

        `streams` are the queues of the libraries that lent arguments. The commands go to the first,
        and follow what the others hold. Unless the session is to `wait`, those libraries may
        not rely on its commands until a later one has.
        """

    def load(self, code: bytes, signatures: Mapping[str, Signature]) -> Mapping[str, Entry]:
        """The kernels by name. Each may be made ready only when it is first launched."""

    def player(self, entries: Mapping[str, Entry], signatures: Mapping[str, Signature]) -> Player:
        """What launches these kernels."""

    def allocate(self, size: int) -> Memory:
        """Memory with any contents, no larger than the limit. Raises `MemoryError`."""

    def free(self, memory: Memory) -> None:
        """Release memory once the commands given so far are done. Called from finalisers."""

    def keep(self, owner: object) -> None:
        """Hold on to the owner of another library's memory until the next wait."""

    def upload(self, memory: Memory, data: np.ndarray) -> None:
        """Write contiguous bytes at the start. `data` must not change before the next wait."""

    def download(self, memory: Memory, offset: int, size: int, wait: bool = True) -> np.ndarray:
        """Bytes that belong to the caller. They arrive once a download waits for all commands."""

    def read(self, memory: Memory, size: int, target: ctypes.Array[ctypes.c_char]) -> None:
        """Download the first `size` bytes and wait, without making an array."""
        ctypes.memmove(target, self.download(memory, 0, size).tobytes(), size)

    def flush(self) -> None:
        """Start the commands given so far. An interrupt may drop those that have not started."""

    def zero(self, memory: Memory, size: int) -> None:
        """Clear the first `size` bytes."""

    def copy(self, target: Memory, source: Memory, size: int) -> None:
        """Copy the first `size` bytes."""
