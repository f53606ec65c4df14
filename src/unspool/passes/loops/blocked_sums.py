"""Blocked, compensated summation (after Kahan), so that a long float32 sum keeps its digits.

    loop(s = s0) k:         ->    loop(part = -0.0, total = s0) k:
        s += f(k)                     part += f(k)
                                      flush if k % 256 == 255:
                                          total, part = total + part, what that rounded off
                                  s = total + part

A trip costs what it did, and the error no longer grows with the number of trips. Since `part`
starts from zero, an inner loop hands the loop around it one term. A running total, which the loop
also reads, is read as `total + part`. If its terms depend on it, it is a recurrence and stays.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain

import numpy as np

from unspool.analysis.reductions import RunningSums, is_sum, only_reduces
from unspool.analysis.slices import Slices
from unspool.ir import build, nodes, ops
from unspool.ir.build import Values
from unspool.ir.core import Apply, Block, Const, Function, Op, Value, at, collect, emit, is_const
from unspool.ir.traverse import edited, outermost_loops, walk
from unspool.ir.types import F32
from unspool.passes.editing import empty_sum, rename
from unspool.passes.loops.narrow_sums import narrow_sums


def block_sums(function: Function) -> Function:
    function = narrow_sums(function)
    chosen, renamed = _chosen_sums(function), dict[Value, Value]()

    def change(op: Op) -> Iterable[Op] | None:
        """Outer loops come first, so that an inner one's part is a part of theirs."""
        if not isinstance(op, nodes.Loop) or chosen.isdisjoint(op.body.params):
            return None
        with collect() as emitted, at(op.location):
            results = in_blocks(op, [carry for carry in op.carries if carry.param in chosen])
        renamed.update(zip(op.results, results, strict=True))
        return [replace(new, blocks=tuple(map(changed, new.blocks))) for new in emitted]

    def changed(block: Block) -> Block:
        return replace(block, ops=edited(block.ops, change))

    return rename(replace(function, body=changed(function.body)), renamed) if chosen else function


def _chosen_sums(function: Function) -> set[Value]:
    """The parameters of the loops' variables that are to be blocked."""
    slices = cache(lambda: Slices(function))
    # A replay from checkpoints cuts a loop at other places, and must still take the same branches.
    exact = slices().affecting_control() if function.checkpointed else set()
    # A clock or a threshold must be reached on CPython's trip. These tests are of slopes.
    steering = cache(lambda: slices().affecting_control(apart_from=[ops.isnan], guards=False))
    uncut = set(outermost_loops(function.body.ops))
    chosen, never_replayed = set[Value](), set[Value]()
    loops = [op for op in walk(function.body.ops) if isinstance(op, nodes.Loop)]
    whole = _summed_whole(loops, exact)
    for loop in loops:
        running = cache(partial(RunningSums, loop))
        for carry in loop.carries:
            param = carry.param
            if param.type is not F32 or carry.next is param:
                continue
            if is_sum(loop, carry):
                if param in exact and loop in uncut:
                    never_replayed.update(running().stages(carry))
                may = param not in exact or param in never_replayed or param in whole
            else:
                stages = running().stages(carry)
                may = bool(stages) and param not in exact and param not in steering()
                may = may and param not in slices().upstream(chain(*stages.values()))
            if may and not (_is_one_block(loop) and is_const(carry.init, 0)):
                chosen.add(param)
    return chosen


def _summed_whole(loops: Iterable[nodes.Loop], exact: Container[Hashable]) -> set[Value]:
    """The variables among `exact` that are sums which no copy of their loop reads.

    Only the value after the last trip can steer then, and a replay gets that from a whole copy,
    which is blocked alike. One copy does not tell: a replay drops the reads it does not need.
    Copies are known by line and name. Where those are in doubt, the loop must only reduce.
    """
    copies = defaultdict(list)
    for loop in loops:
        for carry in loop.carries:
            if carry.param in exact and carry.param.type is F32:
                copies[loop.location, carry.param.name].append((loop, carry))
    found = set[Value]()
    for (location, name), group in copies.items():
        sums = [each for each in group if is_sum(*each)]
        others = (each for each in group if each not in sums)
        if location and name and len(sums) == len(group):
            found.update(carry.param for _, carry in sums)
        elif not any(RunningSums(loop).stages(carry) for loop, carry in others):
            found.update(carry.param for loop, carry in sums if _needs_no_checkpoints(loop))
    return found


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
    held = totals if _is_one_block(loop) else build.fresh(totals)
    loop = _reading_whole_sums(loop, sums, held)
    if _is_one_block(loop):
        ends = emit(replace(loop, operands=tuple(starts), results=build.fresh(starts))).results
    else:
        operands, body = (*starts, *totals), _flushing_body(loop, places, held)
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


def _reading_whole_sums(
    loop: nodes.Loop, sums: Sequence[nodes.Carry], totals: Sequence[Value]
) -> nodes.Loop:
    """Wherever a sum is used other than to go on summing, add its total to its part."""
    read = [k for k, carry in enumerate(sums) if not is_sum(loop, carry)]
    if not read:
        return loop
    running = RunningSums(loop)
    sum_of = {stage: k for k in read for stage in running.stages(sums[k])}

    def whole(values: Values, targets: Sequence[Value]) -> Values:
        """`targets` are what the last of the values go on to."""
        padded = [*[None] * (len(values) - len(targets)), *(sum_of.get(v) for v in targets)]
        return tuple(
            totals[k] + value if (k := sum_of.get(value)) is not None and k != target else value
            for value, target in zip(values, padded, strict=True)
        )

    def visit(block: Block, owner: Op) -> Block:
        with collect() as emitted:
            for op in block.ops:
                is_repeat = isinstance(op, nodes.Repeat)
                targets = op.results * len(op.operands) if isinstance(op, Apply) else ()
                with at(op.location):
                    operands = whole(op.operands, op.results if is_repeat else targets)
                blocks = tuple(visit(inner, op) for inner in op.blocks)
                emitted.append(replace(op, operands=operands, blocks=blocks))
            ends = owner.results if isinstance(owner, nodes.If) else ()
            yields = whole(block.yields, block.params if isinstance(owner, nodes.Loop) else ends)
        return Block(block.params, tuple(emitted), yields)

    return replace(loop, blocks=(visit(loop.body, loop),))


def _flushing_body(loop: nodes.Loop, places: Sequence[int], totals: Values) -> Block:
    body, yields = loop.body, list(loop.body.yields)
    parts = tuple(yields[place] for place in places)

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
