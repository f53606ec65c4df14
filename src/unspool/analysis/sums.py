"""Which carried values of a loop are running sums."""

from __future__ import annotations

from unspool.ir import nodes, ops
from unspool.ir.core import Apply, Block, Op, Value


def is_running_sum(loop: nodes.Loop, carry: nodes.Carry) -> bool:
    """Whether each trip only adds to the carried value, and computes nothing else from it."""
    position = loop.body.params.index(carry.param)
    return _totals_yielded(loop.body, {carry.param}) == {position}


def _totals_yielded(block: Block, totals: set[Value]) -> set[int] | None:
    """Grow `totals`, the values that are the sum so far plus something. None if one is misused."""
    for op in block.ops:
        passed_on = _totals_among_results(op, totals)
        if passed_on is None:
            return None
        totals.update(op.results[position] for position in passed_on)
    return {position for position, value in enumerate(block.yields) if value in totals}


def _totals_among_results(op: Op, totals: set[Value]) -> set[int] | None:
    taken = {position for position, value in enumerate(op.operands) if value in totals}
    if isinstance(op, nodes.Loop):
        totals.update(op.body.params[position] for position in taken)
        return taken if 0 not in taken and _totals_yielded(op.body, totals) == taken else None
    if isinstance(op, nodes.If):
        then, otherwise = (_totals_yielded(arm, totals) for arm in op.blocks)
        return then if then == otherwise else None
    if any(_totals_yielded(block, totals) != set() for block in op.blocks):
        return None
    if not taken:
        return taken
    legal = {ops.add: ({0}, {1}), ops.sub: ({0},), ops.select: ({1, 2},)}
    return {0} if isinstance(op, Apply) and taken in legal.get(op.primitive, ()) else None
