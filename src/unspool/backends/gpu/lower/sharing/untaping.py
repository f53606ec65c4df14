"""An iteration's tape as local arrays, with an element for each trip of the loops round a push.

loop(m) j: push x                 saved = alloc m
...                         ->    loop(m) j: saved[j] = x
loop(m) j, descending: pop        loop(m) j, descending: saved[j]

If the number of trips differs between iterations, no such array fits. The pop then recomputes.
What a search records only in a tie stays on the tape, since one thread runs that in any case.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from unspool.analysis.congruence import congruent
from unspool.analysis.dependence import Dependences, Footprint
from unspool.analysis.searches import search_in
from unspool.analysis.summaries import effects_of
from unspool.ir import build, nodes, ops
from unspool.ir.core import FALSE, Block, Function, Op, Value, collect
from unspool.ir.traverse import Rewriter, captures, definitions, outermost_loops, walk
from unspool.passes.editing import edit, unchecked

_Loops = tuple[nodes.Loop, ...]


def without_tape(function: Function) -> Function | None:
    """Of a function that is one kernel. None unless each pop mirrors a push in a plain grid."""
    (kernel,), known = function.body.ops, Dependences(function)
    inside, footprint = definitions([kernel]), known.footprint(kernel)
    kept = set(_in_ties(kernel.blocks[0].ops, known))
    around = {
        op: loops for op, loops in _tape_operations(kernel.blocks[0].ops, ()) if op not in kept
    }
    by_slot: dict[nodes.Slot, list[Op]] = defaultdict(list)
    for op in around:
        if not isinstance(op, nodes.Push | nodes.Pop):
            return None
        by_slot[op.slot].append(op)

    if any(list(map(type, users)) != [nodes.Push, nodes.Pop] for users in by_slot.values()):
        return None
    pushed: dict[Value, Value] = {}  # A reversal may get its bounds from the tape.
    for push, pop in by_slot.values():
        if not around[push]:
            pushed.update(zip(pop.results, push.operands, strict=True))
    equal = partial(congruent, made=inside, footprint=footprint, copies=pushed)

    arrays: dict[nodes.Slot, list[Value]] = {}
    slices: dict[nodes.Slot, list[Op]] = {}
    lengths: list[Op] = []
    allocations: list[Op] = []
    for slot, users in by_slot.items():
        forward, backward = (around[op] for op in users)
        limits = [loop.limit for loop in forward]
        if not _mirrors(forward, backward, equal):
            return None
        if any(limit in inside for limit in limits):
            if (recomputation := _recomputation(users[0], forward, kernel, footprint)) is None:
                return None
            slices[slot] = recomputation
            continue
        with collect(lengths):
            shape = [ops.maximum(limit, 0) for limit in limits]
        with collect(allocations):
            arrays[slot] = [build.alloc(field.scalar, shape) for field in users[0].operands]

    def recomputed(pop: nodes.Pop, trip: Sequence[Value]) -> Sequence[Value]:
        push, copier = by_slot[pop.slot][0], Rewriter()
        copier.bind([loop.counter for loop in around[push]], trip)
        copier.run(unchecked(slices[pop.slot]))
        return copier.map(push.operands)

    def change(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, nodes.Push | nodes.Pop) or op in kept:
            return None
        trip = [loop.counter for loop in around[op]]
        if op.slot in slices:
            return recomputed(op, trip) if isinstance(op, nodes.Pop) else ()
        if isinstance(op, nodes.Pop):
            return [build.load(array, trip) for array in arrays[op.slot]]
        for array, field in zip(arrays[op.slot], op.operands, strict=True):
            build.store(array, trip, field)
        return ()

    body = replace(kernel.blocks[0], ops=(*allocations, *kernel.blocks[0].ops))
    code = (*lengths, replace(kernel, blocks=(body,)))
    return edit(replace(function, body=Block(function.body.params, code, kernel.results)), change)


def _in_ties(code: Sequence[Op], known: Dependences) -> Iterator[Op]:
    """The pushes and pops that a search's tie guards, if no kernel can end between them."""
    order = list(walk(code))
    loops = list(outermost_loops(code))
    for search in filter(None, (search_in(loop, known) for loop in loops)):
        for flag in search.set_by_a_tie:
            arms = (op for op in order if isinstance(op, nodes.If) and op.condition is flag.result)
            taping = [op for arm in arms for op in walk(arm.blocks[0].ops) if op.effects().tapes]
            sites = [op for op in taping if isinstance(op, nodes.Push | nodes.Pop)]
            slots = {op.slot for op in sites}
            users = [
                op for op in order if isinstance(op, nodes.Push | nodes.Pop) and op.slot in slots
            ]
            if not users or users != taping:
                continue
            between = set(order[order.index(users[0]) : order.index(users[-1])])
            if all(not set(walk([loop])).isdisjoint(users) for loop in loops if loop in between):
                yield from users


def _recomputation(push: Op, around: _Loops, kernel: Op, footprint: Footprint) -> list[Op] | None:
    """The operations that give what it pushes, from counters and from what its pop can see.

    None if that depends on an earlier trip, on memory that the kernel changes, or on a loop that
    ran once for all trips.
    """
    (body,) = kernel.blocks
    made, in_each_trip = definitions(body.ops), set(walk(around[-1].body.ops))
    visible = {*(v for op in body.ops for v in op.results), *(loop.counter for loop in around)}
    needed, pending = set[Op](), list(push.operands)
    while pending:
        value = pending.pop()
        if value in visible or value not in made:
            continue
        if value not in (op := made[value]).results:
            return None
        if op not in in_each_trip and any(outermost_loops([op])):
            return None
        if op not in needed:
            for effects in map(effects_of, walk([op])):
                changes = effects.writes or effects.allocates or effects.tapes
                if changes or any(map(footprint.may_write, effects.reads)):
                    return None
            needed.add(op)
            pending += captures([op])
    return [op for op in walk(body.ops) if op in needed]


def _tape_operations(code: Sequence[Op], around: _Loops) -> Iterator[tuple[Op, _Loops]]:
    for op in code:
        if op.effects().tapes:
            yield op, around
        for block in op.blocks:
            inner = (*around, op) if isinstance(op, nodes.Loop) else around
            yield from _tape_operations(block.ops, inner)


def _mirrors(forward: _Loops, backward: _Loops, equal: Callable[[Value, Value], bool]) -> bool:
    """A loop round both the push and the pop is its own mirror."""
    return len(forward) == len(backward) and all(
        a is b
        or (a.stop is FALSE and b.descending and not a.descending and equal(a.limit, b.limit))
        for a, b in zip(forward, backward, strict=True)
    )
