"""An iteration's tape as local arrays, with an element for each trip of the loops round a push.

loop(m) j: push x                 saved = alloc m
...                         ->    loop(m) j: saved[j] = x
loop(m) j, descending: pop        loop(m) j, descending: saved[j]

If the number of trips differs between iterations, no such array fits. The pop then recomputes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from unspool.analysis.aliases import Aliases
from unspool.analysis.dependence import Footprint
from unspool.analysis.summaries import effects_of
from unspool.ir import build, nodes, ops
from unspool.ir.core import FALSE, Block, Function, Op, Value, collect
from unspool.ir.traverse import Rewriter, captures, definitions, outermost_loops, walk
from unspool.passes.editing import edit, unchecked

_Loops = tuple[nodes.Loop, ...]


def without_tape(function: Function) -> Function | None:
    """Of a function that is one kernel. None unless each pop mirrors a push in a plain grid."""
    (kernel,) = function.body.ops
    inside, around = definitions([kernel]), dict(_tape_operations(kernel.blocks[0].ops, ()))
    by_slot: dict[nodes.Slot, list[Op]] = defaultdict(list)
    for op in around:
        if not isinstance(op, nodes.Push | nodes.Pop):
            return None
        by_slot[op.slot].append(op)

    arrays: dict[nodes.Slot, list[Value]] = {}
    slices: dict[nodes.Slot, list[Op]] = {}
    lengths: list[Op] = []
    allocations: list[Op] = []
    for slot, users in by_slot.items():
        if list(map(type, users)) != [nodes.Push, nodes.Pop]:
            return None
        forward, backward = (around[op] for op in users)
        limits = [loop.limit for loop in forward]
        if not _mirrors(forward, backward):
            return None
        if any(limit in inside for limit in limits):
            if (recomputation := _recomputation(users[0], forward, function)) is None:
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
        if not isinstance(op, nodes.Push | nodes.Pop):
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


def _recomputation(push: Op, around: _Loops, function: Function) -> list[Op] | None:
    """The operations that give what it pushes, from counters and from what its pop can see.

    None if that depends on an earlier trip, on memory that the kernel changes, or on a loop that
    ran once for all trips.
    """
    (kernel,) = function.body.ops
    (body,), footprint = kernel.blocks, Footprint(kernel, Aliases(function))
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


def _mirrors(forward: _Loops, backward: _Loops) -> bool:
    """A loop round both the push and the pop is its own mirror."""
    return len(forward) == len(backward) and all(
        a is b or (a.limit is b.limit and a.stop is FALSE and b.descending and not a.descending)
        for a, b in zip(forward, backward, strict=True)
    )
