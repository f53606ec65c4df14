"""Congruence of values: two that are computed alike, in branches that cannot see each other."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType

from unspool.analysis.dependence import Footprint
from unspool.ir import nodes, ops
from unspool.ir.core import Apply, Op, Value


def congruent(
    a: Value,
    b: Value,
    made: Mapping[Value, Op],
    footprint: Footprint,
    copies: Mapping[Value, Value] = MappingProxyType({}),
) -> bool:
    """Whether they are equal in any one trip of a loop, given what it defines and touches.

    `copies` has values that are known to equal others.
    """
    pairs, seen = [(a, b)], set[tuple[Value, Value]]()
    while pairs:
        a, b = (copies.get(value, value) for value in pairs.pop())
        if a is b or (a, b) in seen:
            continue
        seen.add((a, b))
        first, second = made.get(a), made.get(b)
        if not (first and second and a.type == b.type and _do_the_same(first, second, footprint)):
            return False
        pairs += zip(first.operands, second.operands, strict=True)
    return True


def _do_the_same(first: Op, second: Op, footprint: Footprint) -> bool:
    if _wraps(first) and _wraps(second):
        return True
    match first, second:
        case Apply(), Apply():
            return first.primitive is second.primitive
        case nodes.Load(), nodes.Load():
            return first.array is second.array and not footprint.may_write(first.array)
        case nodes.Dim(), nodes.Dim():
            return first.axis == second.axis
    return False


def _wraps(op: Op) -> bool:
    return isinstance(op, nodes.Index) or (isinstance(op, Apply) and op.primitive is ops.wrap)
