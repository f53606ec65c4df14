"""The affine form of an integer, found on demand while its function is still being traced."""

from __future__ import annotations

from collections.abc import Mapping

from unspool.analysis.affine import Affine
from unspool.ir import ops
from unspool.ir.core import Apply, Const, Op, Value
from unspool.ir.types import I64

_DEPTH = 8  # Deeper operations count as unknowns, which bounds the time.


def linear(value: Value, definitions: Mapping[Value, Op], depth: int = _DEPTH) -> Affine:
    if isinstance(value, Const):
        return Affine({}, int(value.value))
    op = definitions.get(value)
    additive = isinstance(op, Apply) and op.primitive in (ops.add, ops.sub, ops.mul, ops.neg)
    if isinstance(op, Apply) and additive and depth and value.type is I64:
        forms = [linear(operand, definitions, depth - 1) for operand in op.operands]
        first, last = forms[0], forms[-1]
        if op.primitive is ops.neg:
            return -first
        if op.primitive is not ops.mul:
            return first + last if op.primitive is ops.add else first - last
        for factor, other in ((first, last), (last, first)):
            if not factor.terms:
                return other * factor.offset
    return Affine({value: 1})


def difference(a: Value, b: Value, definitions: Mapping[Value, Op]) -> int | None:
    """`a - b`, if that is evidently a constant."""
    gap = linear(a, definitions) - linear(b, definitions)
    return None if gap.terms else gap.offset
