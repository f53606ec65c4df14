"""Blocks a float32 sum before reverse mode copies its loop, if a test is going to depend on it.

    loop(s) k:                 loop(part, total) k:
        s += x[k]                  part += x[k]
        y += max(s, 0)   ->        y += max(total + part, 0)
                                   if k % 256 == 255: move part to total, but not its derivative

The slope of `max` compares, so every copy of the loop must round `s` alike. Blocked later, each
would be on its own, and a replay may start at any trip. Now a checkpoint holds both halves.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import partial

from unspool.ad.partials import PARTIALS, slopes
from unspool.analysis.reductions import is_sum
from unspool.ir import build, nodes, ops
from unspool.ir.build import Values
from unspool.ir.core import Apply, Block, Function, Op, collect, emit
from unspool.ir.traverse import walk
from unspool.passes.editing import empty_sum
from unspool.passes.loops import blocked_sums


def fix_sums(function: Function, cut: Callable[[], Container[Op]]) -> Function:
    """A sum that its loop does not read can wait, unless the loop is among those that are `cut`."""
    sums = blocked_sums.SumFinder(function)
    chosen, loops = sums.running_totals(), sums.unread | sums.running
    if sums.unread:
        cut_loops = cut()
        chosen.update(param for param, (loop, _) in sums.unread.items() if loop in cut_loops)
    if not (chosen := {v for v in chosen if not blocked_sums.is_one_block(loops[v][0])}):
        return function
    kinks = (op for op in walk(function.body.ops) if isinstance(op, Apply) and _slope_tests(op))
    compared = sums.slices.upstream(value for op in kinks for value in op.operands)
    chosen &= compared | sums.slices.affecting_control()
    return blocked_sums.with_blocks(function, chosen, _in_fixed_blocks)


def _slope_tests(op: Apply) -> bool:
    if op.primitive not in PARTIALS or not op.result.scalar.is_float:
        return False
    with collect() as code:
        slopes(op, op.operands, op.result)
    made = (each for each in code if not each.result.scalar.is_float)
    return any(value.scalar.is_float for each in made for value in each.operands)


def _in_fixed_blocks(loop: nodes.Loop, sums: Sequence[nodes.Carry]) -> Values:
    """A sum that is not read starts from zero, so that a loop around it still sees a sum."""
    places = [loop.body.params.index(carry.param) for carry in sums]
    unread = [is_sum(loop, carry) for carry in sums]
    starts, held = list(loop.operands), build.fresh([carry.param for carry in sums])
    for place, is_unread in zip(places, unread, strict=True):
        init, empty = loop.operands[place], empty_sum(loop.operands[place])
        starts[place] = empty if is_unread else ops.replayed(empty, init)
        starts.append(empty if is_unread else ops.stop_gradient(init))

    body = blocked_sums.reading_whole_sums(loop, sums, held).body
    yields = list(body.yields)
    with collect(list(body.ops)) as trip:
        parts = tuple(ops.stop_gradient(yields[place]) for place in places)
        moved = partial(blocked_sums.flushed, parts, held)
        after = build.if_(blocked_sums.is_due(loop), moved, lambda: parts + held)
        for place, part in zip(places, after, strict=False):
            yields[place] = ops.replayed(part, yields[place])
    body = Block(body.params + held, tuple(trip), (*yields, *after[len(parts) :]))
    ends = build.fresh(starts)
    emit(replace(loop, operands=tuple(starts), blocks=(body,), results=ends))

    results = list(ends[: len(yields)])
    for place, total, is_unread in zip(places, ends[len(yields) :], unread, strict=True):
        whole = total + results[place]
        results[place] = loop.operands[place] + whole if is_unread else whole
    return tuple(results)
