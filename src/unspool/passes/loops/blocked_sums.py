"""Blocked, compensated summation (after Kahan), so that a long float32 sum keeps its digits.

    loop(s = s0) k:         ->    loop(part = -0.0, total = s0) k:
        s += f(k)                     part += f(k)
                                      flush if k % 256 == 255:
                                          total, part = total + part, what that rounded off
                                  s = total + part

A trip costs what it did, and the error no longer grows with the number of trips. Since `part`
starts from zero, an inner loop hands the loop around it one term.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from unspool.analysis.reductions import is_sum, only_reduces
from unspool.analysis.slices import Slices
from unspool.ir import build, nodes, ops
from unspool.ir.build import Values
from unspool.ir.core import Block, Const, Function, Op, Value, collect, emit, is_const
from unspool.ir.traverse import walk
from unspool.ir.types import F32
from unspool.passes.editing import edit, empty_sum


def block_sums(function: Function) -> Function:
    # A replay from checkpoints cuts a loop at other places, and must still take the same branches.
    exact = Slices(function).affecting_control() if function.checkpointed else set()
    loops = (op for op in walk(function.body.ops) if isinstance(op, nodes.Loop))
    chosen = {
        carry.param
        for loop in loops
        for carry in float32_sums(loop)
        if not (_is_one_block(loop) and is_const(carry.init, 0))
        and (carry.param not in exact or _needs_no_checkpoints(loop))
    }

    def change(op: Op) -> Values | None:
        if not isinstance(op, nodes.Loop) or chosen.isdisjoint(op.body.params):
            return None
        return in_blocks(op, [carry for carry in op.carries if carry.param in chosen])

    return edit(function, change)


def float32_sums(loop: nodes.Loop) -> list[nodes.Carry]:
    changing = (c for c in loop.carries if c.param.type is F32 and c.next is not c.param)
    return [carry for carry in changing if is_sum(loop, carry)]


def in_blocks(loop: nodes.Loop, sums: Sequence[nodes.Carry]) -> Values:
    """Emit `loop` with these sums blocked, and give what stands for its results."""
    places = [loop.body.params.index(carry.param) for carry in sums]
    starts = list(loop.operands)
    for place in places:
        starts[place] = empty_sum(starts[place])
    totals = tuple(carry.init for carry in sums)
    if _is_one_block(loop):
        ends = emit(replace(loop, operands=tuple(starts), results=build.fresh(starts))).results
    else:
        operands, body = (*starts, *totals), _flushing_body(loop, places)
        ends = build.fresh(operands)
        emit(replace(loop, operands=operands, blocks=(body,), results=ends))
        totals = ends[len(starts) :]
    results = list(ends[: len(starts)])
    for place, total in zip(places, totals, strict=True):
        results[place] = total + results[place]
    return tuple(results)


def compensated_add(total: Value, part: Value) -> tuple[Value, Value]:
    """The sum, and what it rounded off (Dekker's Fast2Sum). An infinite sum has lost nothing."""
    new = total + part
    finite = ops.absolute(new) <= float(np.finfo(np.float32).max)
    return new, ops.select(finite, part - (new - total), 0.0)


def _flushing_body(loop: nodes.Loop, places: Sequence[int]) -> Block:
    body, yields = loop.body, list(loop.body.yields)
    parts = tuple(yields[place] for place in places)
    totals = build.fresh(parts)

    def flushed() -> Values:
        sums, lost = zip(*map(compensated_add, totals, parts), strict=True)
        return (*lost, *sums)

    with collect() as ending:
        last = nodes.Flush.TRIPS - 1
        due = ops.eq(loop.counter & last, last)
        arms = build.block((), flushed), Block((), (), parts + totals)
        after = emit(nodes.Flush(operands=(due,), blocks=arms, results=build.fresh(parts + totals)))
    for place, part in zip(places, after.results, strict=False):
        yields[place] = part
    yields += after.results[len(parts) :]
    return Block(body.params + totals, (*body.ops, *ending), tuple(yields))


def _is_one_block(loop: nodes.Loop) -> bool:
    return isinstance(loop.limit, Const) and bool(loop.limit.value <= nodes.Flush.TRIPS)


def _needs_no_checkpoints(loop: nodes.Loop) -> bool:
    """A loop that only reduces what it reads, as `np.sum` does, is replayed whole."""
    return only_reduces(loop) and not any(isinstance(op, nodes.Write) for op in walk([loop]))
