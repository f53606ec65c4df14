"""Gives a float32 twin to a float64 variable that is narrowed for each addition and widened again.

    loop(s = s0):                  loop(t = f32(s0), is_narrow = false):
        s = f64(f32(s) + x)   ->       t, is_narrow = t + x, true
                                   s = f64(t) if is_narrow else s0

A Python float that gains float32 terms is carried so where the working precision is float64. No
value changes, but the twin is a sum that can be blocked.
"""

from __future__ import annotations

from collections.abc import Sequence, Set

from unspool.analysis.graphs import reachable
from unspool.ir import build, nodes, ops
from unspool.ir.build import Values
from unspool.ir.core import FALSE, TRUE, Apply, Function, Op, Value
from unspool.ir.traverse import definitions, walk
from unspool.ir.types import BOOL, F32, F64, Scalar
from unspool.passes.dead_code import remove_dead_code
from unspool.passes.editing import CompanionRewriter


def narrow_sums(function: Function) -> Function:
    narrowed = [op.operands[0] for op in walk(function.body.ops) if _casts(op, F64, F32)]
    if not narrowed:
        return function
    inside = definitions(function.body.ops)
    sources = {v: _copied_from(v, op) for v, op in inside.items() if v.type is F64}

    def only_widens(loop: Op, web: set[Value]) -> bool:
        """A loop that computes in float64 may be a reduction, which a twin would hide."""
        made = [inside[v] for v in web.intersection(definitions([loop])) if not sources[v]]
        return bool(made) and all(_casts(op, F32, F64) for op in made)

    twinned = set[Value]()
    for value in narrowed:
        if value not in twinned and isinstance(inside.get(value), nodes.Loop):
            web = reachable([value], sources)
            loops = {op for v in web if isinstance(op := inside.get(v), nodes.Loop)}
            if all(only_widens(loop, web) for loop in loops):
                twinned |= web
    return remove_dead_code(_Twinner(twinned).function(function)) if twinned else function


def _casts(op: Op | None, source: Scalar, to: Scalar) -> bool:
    if not (isinstance(op, Apply) and op.primitive is ops.cast):
        return False
    return op.operands[0].type is source and op.result.type is to


def _copied_from(value: Value, op: Op) -> Sequence[Value]:
    """A loop's parameter and its result count as copies of each other."""
    if isinstance(op, nodes.If):
        return [arm.yields[op.results.index(value)] for arm in op.blocks]
    if isinstance(op, nodes.Loop):
        (carry,) = (c for c in op.carries if value is c.param or value is c.result)
        return carry.init, carry.param, carry.next, carry.result
    return op.operands[1:] if isinstance(op, Apply) and op.primitive is ops.select else ()


class _Twinner(CompanionRewriter):
    def __init__(self, twinned: Set[Value]) -> None:
        super().__init__()
        self.twinned = twinned
        # For an old value: a float64, the twin, and whether the twin is the one that holds it.
        self.parts: dict[Value, Values] = {}

    def passed_on(self, value: Value) -> Values:
        return self.parts.get(value) or (self[value], build.cast(self[value], F32), FALSE)

    def received(self, value: Value, parts: Values) -> Value:
        self.parts[value] = wide, twin, is_narrow = parts
        return ops.select(is_narrow, build.cast(twin, F64), wide)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if _casts(op, F64, F32):
            return self.passed_on(op.operands[0])[1:2]
        places = [k for k, result in enumerate(op.results) if result in self.twinned]
        if places and isinstance(op, nodes.If | nodes.Loop):
            return self.region(op, places, (F32, BOOL))
        if places and _casts(op, F32, F64):
            return [self.received(op.result, (build.zero(F64), self[op.operands[0]], TRUE))]
        if places and isinstance(op, Apply) and op.primitive is ops.select:
            condition, *choices = op.operands
            pairs = zip(*map(self.passed_on, choices), strict=True)
            chosen = tuple(ops.select(self[condition], *pair) for pair in pairs)
            return [self.received(op.result, chosen)]
        return self.copy(op)
