"""The types of IR values: scalars and arrays. Structs and views end in the front end."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike


@dataclass(frozen=True, eq=False)
class Scalar:
    """A machine number. Each has one instance, so compare with `is`."""

    kind: str  # As in NumPy: "b", "i", "u", "f" or "c". Complex types end in the front end.
    bits: int

    def __repr__(self) -> str:
        return "bool" if self.kind == "b" else f"{self.kind}{self.bits}"

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"{self.kind}{self.bytes}")

    @cached_property
    def bytes(self) -> int:
        return self.bits // 8

    @cached_property
    def is_float(self) -> bool:
        return self.kind in "fc"

    @cached_property
    def is_complex(self) -> bool:
        return self.kind == "c"

    @property
    def part(self) -> Scalar:
        """The type of `.real`."""
        return scalar_of(f"f{self.bytes // 2}") if self.is_complex else self

    @property
    def complex(self) -> Scalar:
        """The complex type of this float's precision."""
        return scalar_of(f"c{self.part.bytes * 2}")

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in "iu"


BOOL = Scalar("b", 8)
I8, I16, I32, I64 = (Scalar("i", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Scalar("u", bits) for bits in (8, 16, 32, 64))
F32, F64 = Scalar("f", 32), Scalar("f", 64)
SCALARS = {t.dtype: t for t in (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F32, F64)}
# With the complex types, which only the front end sees.
ELEMENTS = SCALARS | {t.dtype: t for t in (Scalar("c", 64), Scalar("c", 128))}


def scalar_of(dtype: DTypeLike) -> Scalar:
    return ELEMENTS[np.dtype(dtype)]


@dataclass(frozen=True)
class Array:
    """A handle to mutable memory with any number of axes, none included.

    An array is in C order unless `strided`, which means any strides, each a whole number of
    elements. Only arguments start out strided.
    """

    element: Scalar
    shape: tuple[int | None, ...]  # None for a length known only at run time.
    strided: bool = False
    gradient: bool = False

    def __repr__(self) -> str:
        axes = ",".join("?" if length is None else str(length) for length in self.shape)
        return f"{'gradient ' * self.gradient}{'strided ' * self.strided}{self.element}[{axes}]"

    @property
    def rank(self) -> int:
        return len(self.shape)


Type = Scalar | Array


def element_of(type: Type) -> Scalar:
    return type.element if isinstance(type, Array) else type


def rank_of(type: Type) -> int:
    return type.rank if isinstance(type, Array) else 0


def holds_floats(type: Type) -> bool:
    return element_of(type).is_float


def dense(type: Type) -> Type:
    return replace(type, strided=False) if isinstance(type, Array) else type
