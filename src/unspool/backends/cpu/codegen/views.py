"""Array descriptors: the address, lengths and strides that compiled code holds."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from unspool.backends.llvm.instructions import convert
from unspool.backends.llvm.values import NULL, PTR, Reg, i64, offset, select
from unspool.ir.core import Value
from unspool.ir.types import F64, I64, Array, Scalar

_TOO_MANY = 2**56


@dataclass(frozen=True, eq=False)
class ArrayDescriptor:
    element: Scalar
    data: Reg
    lengths: tuple[Reg, ...]
    strides: tuple[Reg, ...]  # In elements.
    owner: Reg = NULL  # On the host: see `abi.ResultSlot`.
    # The last axis, which the IR does not see, holds a copy for each lane.
    interleaved: bool = False

    def offset(self, indices: Sequence[Reg]) -> Reg:
        return sum((i * stride for i, stride in zip(indices, self.strides, strict=False)), i64(0))

    def address(self, indices: Sequence[Reg]) -> Reg:
        """The terms that change least often come first, so that their sum leaves the loops."""
        terms = [i * stride for i, stride in zip(indices, self.strides, strict=False)]
        address = self.data
        for term in sorted(terms, key=lambda term: (term.number is not None, term.depth)):
            address = offset(address, self.element, term)
        return address

    def reshaped(self, lengths: Sequence[Reg]) -> ArrayDescriptor:
        lengths = (*lengths, *self.lengths[len(self.lengths) - self.interleaved :])
        return replace(self, lengths=lengths, strides=c_order(lengths))

    def part(self, axes: int, data: Reg) -> ArrayDescriptor:
        """What is left after the first `axes`, at other memory."""
        return replace(self, data=data, lengths=self.lengths[axes:], strides=self.strides[axes:])

    def packed(self, type: Array) -> list[Reg]:
        """The registers that say what `type` does not."""
        unknown = [n for n, known in zip(self.lengths, type.shape, strict=True) if known is None]
        return [self.owner, self.data, *unknown, *self.strides * type.strided]


def types_of(values: Sequence[Value]) -> Iterator[Scalar]:
    """Of the registers that hold these scalars and packed arrays."""
    for value in values:
        if isinstance(type := value.type, Array):
            yield from (PTR, PTR, *[I64] * (type.shape.count(None) + type.rank * type.strided))
        else:
            yield type


def unpacked(type: Array, regs: Iterator[Reg]) -> ArrayDescriptor:
    owner, data = next(regs), next(regs)
    lengths = tuple(next(regs) if known is None else i64(known) for known in type.shape)
    strides = tuple(next(regs) for _ in lengths) if type.strided else c_order(lengths)
    return ArrayDescriptor(type.element, data, lengths, strides, owner)


def dense(element: Scalar, data: Reg, lengths: Sequence[Reg]) -> ArrayDescriptor:
    return ArrayDescriptor(element, data, tuple(lengths), c_order(lengths))


def c_order(lengths: Sequence[Reg]) -> tuple[Reg, ...]:
    return tuple(product(lengths[axis + 1 :]) for axis in range(len(lengths)))


def product(factors: Sequence[Reg]) -> Reg:
    total = i64(1)
    for factor in reversed(factors):
        total *= factor
    return total


def saturated_product(factors: Sequence[Reg]) -> Reg:
    """Of numbers that are not negative. One too large to allocate or count stays so."""
    unknown = [factor for factor in factors if factor.number is None]
    exact = math.prod(int(factor.number) for factor in factors if factor.number is not None)
    if not unknown or not exact:
        return i64(min(exact, _TOO_MANY))
    if len(unknown) == 1:
        return select(unknown[0] < -(-_TOO_MANY // exact), product(factors), _TOO_MANY)
    rough = convert(factors[0], F64)
    for factor in factors[1:]:
        rough *= convert(factor, F64)
    return select(rough < _TOO_MANY, product(factors), _TOO_MANY)
