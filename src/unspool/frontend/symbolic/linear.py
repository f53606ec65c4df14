"""Integer values as sums of multiples of other values, for comparing indices and bounds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from unspool.ir import ops
from unspool.ir.core import Apply, Const, Op, Value
from unspool.ir.types import I64

_DEPTH = 8  # Deeper operations count as unknowns, which bounds the time.


@dataclass(frozen=True)
class Linear:
    constant: int
    terms: Mapping[Value, int]

    def plus(self, other: Linear, factor: int = 1) -> Linear:
        terms = dict(self.terms)
        for value, coefficient in other.terms.items():
            terms[value] = terms.get(value, 0) + factor * coefficient
        kept = {value: coefficient for value, coefficient in terms.items() if coefficient}
        return Linear(self.constant + factor * other.constant, kept)


_NOTHING = Linear(0, {})


def linear(value: Value, definitions: Mapping[Value, Op], depth: int = _DEPTH) -> Linear:
    if isinstance(value, Const):
        return Linear(int(value.value), {})
    op = definitions.get(value)
    additive = isinstance(op, Apply) and op.primitive in (ops.add, ops.sub, ops.mul, ops.neg)
    if isinstance(op, Apply) and additive and depth and value.type is I64:
        first, *rest = (linear(operand, definitions, depth - 1) for operand in op.operands)
        if op.primitive is ops.neg:
            return _NOTHING.plus(first, -1)
        if op.primitive is not ops.mul:
            return first.plus(rest[0], 1 if op.primitive is ops.add else -1)
        for factor, other in ((first, rest[0]), (rest[0], first)):
            if not factor.terms:
                return _NOTHING.plus(other, factor.constant)
    return Linear(0, {value: 1})


def difference(a: Value, b: Value, definitions: Mapping[Value, Op]) -> int | None:
    """`a - b`, if that is evidently a constant."""
    gap = linear(a, definitions).plus(linear(b, definitions), -1)
    return None if gap.terms else gap.constant
