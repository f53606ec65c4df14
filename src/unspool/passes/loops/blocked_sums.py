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
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import chain

from unspool.analysis.reductions import RunningSums, is_sum
from unspool.analysis.replays import may_be_copies
from unspool.analysis.slices import LARGEST, Slices
from unspool.ir import build, nodes, ops
from unspool.ir.build import Values
from unspool.ir.core import Apply, Block, Const, Function, Op, Value, at, collect, emit, is_const
from unspool.ir.traverse import edited, outermost_loops, walk
from unspool.ir.types import F32
from unspool.passes.editing import empty_sum, rename
from unspool.passes.loops.narrow_sums import narrow_sums


def block_sums(function: Function) -> Function:
    function = narrow_sums(function)
    return with_blocks(function, _chosen_sums(function), in_blocks)


def with_blocks(
    function: Function,
    chosen: Set[Value],
    blocked: Callable[[nodes.Loop, Sequence[nodes.Carry]], Values],
) -> Function:
    """Let `blocked` emit each loop that has some of the `chosen` among its parameters."""
    renamed: dict[Value, Value] = {}

    def change(op: Op) -> Iterable[Op] | None:
        """Outer loops come first, so that an inner one's part is a part of theirs."""
        if not isinstance(op, nodes.Loop) or chosen.isdisjoint(op.body.params):
            return None
        with collect() as emitted, at(op.location):
            results = blocked(op, [carry for carry in op.carries if carry.param in chosen])
        renamed.update(zip(op.results, results, strict=True))
        return [replace(new, blocks=tuple(map(changed, new.blocks))) for new in emitted]

    def changed(block: Block) -> Block:
        return replace(block, ops=edited(block.ops, change))

    return rename(replace(function, body=changed(function.body)), renamed) if chosen else function


class SumFinder:
    """The float32 variables of a function's loops that are sums."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self.unread: dict[Value, tuple[nodes.Loop, nodes.Carry]] = {}  # By parameter.
        self.running: dict[Value, tuple[nodes.Loop, nodes.Carry]] = {}  # Their loops read these.
        for loop in walk(function.body.ops):
            if isinstance(loop, nodes.Loop):
                self._scan(loop)

    def _scan(self, loop: nodes.Loop) -> None:
        running = cache(partial(RunningSums, loop))
        for carry in loop.carries:
            if carry.param.type is not F32 or carry.next is carry.param:
                continue
            if is_sum(loop, carry):
                self.unread[carry.param] = loop, carry
                continue
            stages = running().stages(carry)
            terms = chain(*stages.values())
            if stages and carry.param not in self.slices.upstream_in(loop, terms):
                self.running[carry.param] = loop, carry

    @cached_property
    def slices(self) -> Slices:
        return Slices(self._function)

    def running_totals(self) -> set[Value]:
        """Those that steer nothing. A clock or a threshold must be reached on CPython's trip."""
        if not self.running:
            return set()
        # These tests are of slopes.
        steering = self.slices.affecting_control(apart_from=[ops.isnan], guards=False)
        return self.running.keys() - steering


def _chosen_sums(function: Function) -> set[Value]:
    """The parameters of the loops' variables that are to be blocked."""
    sums = SumFinder(function)
    chosen = sums.running_totals().union(sums.unread)
    if function.checkpointed:
        chosen -= _cut_by_replays(function, sums)

    def gains_nothing(loop: nodes.Loop, carry: nodes.Carry) -> bool:
        return is_one_block(loop) and is_const(carry.init, 0)

    everything = sums.unread | sums.running
    return {param for param in chosen if not gains_nothing(*everything[param])}


def _cut_by_replays(function: Function, sums: SumFinder) -> set[Value]:
    """The sums that must round as a copy does which reads them, and so keeps CPython's arithmetic.

    A replay drops the reads that it does not need. If no copy has any, only the value after the
    last trip can steer, and a replay gets that from a whole copy, which is blocked alike.
    """
    if not sums.running:
        return set()
    exact = sums.slices.affecting_control(apart_from=[ops.isnan], guards=False)
    read = defaultdict(list)
    for param, (loop, _) in sums.running.items():
        if param in exact:
            read[loop.location].append(param)
    outermost = set(outermost_loops(function.body.ops))
    found, never_replayed = set[Value](), set[Value]()
    for param, (loop, carry) in sums.unread.items():
        if param in exact and loop in outermost:
            never_replayed.update(RunningSums(loop).stages(carry))
        if param in exact and any(may_be_copies(param, other) for other in read[loop.location]):
            found.add(param)
    return found - never_replayed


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
    held = totals if is_one_block(loop) else build.fresh(totals)
    loop = reading_whole_sums(loop, sums, held)
    if is_one_block(loop):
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
    finite = ops.absolute(new) <= LARGEST
    return new, ops.select(finite, part - (new - total), 0.0)


def reading_whole_sums(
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

    with collect() as ending:
        due = is_due(loop)
        arms = build.block((), partial(flushed, parts, totals)), Block((), (), parts + totals)
        after = emit(nodes.Flush(operands=(due,), blocks=arms, results=build.fresh(parts + totals)))
    for place, part in zip(places, after.results, strict=False):
        yields[place] = part
    yields += after.results[len(parts) :]
    return Block(body.params + totals, (*body.ops, *ending), tuple(yields))


def is_due(loop: nodes.Loop) -> Value:
    last = nodes.Flush.TRIPS - 1
    return ops.eq(loop.counter & last, last)


def flushed(parts: Values, totals: Values) -> Values:
    """The parts and then the totals, after a move."""
    sums, lost = zip(*map(compensated_add, totals, parts), strict=True)
    return (*lost, *sums)


def is_one_block(loop: nodes.Loop) -> bool:
    return isinstance(loop.limit, Const) and bool(loop.limit.value <= nodes.Flush.TRIPS)
