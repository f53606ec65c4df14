"""Inner-loop vectorisation: which serial loops may run their trips across lanes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from unspool.backends.cpu.schedule.facts import FunctionFacts
from unspool.ir import nodes
from unspool.ir.core import Const, Op
from unspool.ir.traverse import walk

_FEWEST_TRIPS = 8


def _suits_lanes(loop: nodes.Loop, program: FunctionFacts) -> bool:
    if isinstance(loop.limit, Const) and loop.limit.value < _FEWEST_TRIPS:
        return False
    makers = (op for op in walk(loop.body.ops) if op.blocks or isinstance(op, nodes.Alloc))
    makes_arrays = any(value.is_array for op in makers for value in op.results)
    return not makes_arrays and program.trips_commute(loop, scatters=True)


def _slots(block: Sequence[Op]) -> list[nodes.Push | nodes.Pop]:
    return [op for op in walk(block) if isinstance(op, nodes.Push | nodes.Pop)]


def independent_loops(
    block: Sequence[Op],
    program: FunctionFacts,
    wanted: Callable[[nodes.Loop], bool] = lambda _: True,
) -> list[nodes.Loop]:
    """The innermost `wanted` loops whose trips are independent but for sums, outside any kernel.

    A record of whole vectors can be read only by a loop that also runs across lanes.
    """
    loops = _innermost(block, lambda loop: wanted(loop) and _suits_lanes(loop, program))
    users = defaultdict(list)
    for op in _slots(block):
        users[op.slot].append(op)
    while True:
        covered = {op for loop in loops for op in _slots([loop]) if _mirrored(op, loop)}
        kept = [
            loop
            for loop in loops
            if all(covered.issuperset(users[op.slot]) for op in _slots([loop]))
        ]
        if len(kept) == len(loops):
            return loops
        loops = kept


def _mirrored(op: nodes.Push | nodes.Pop, loop: nodes.Loop) -> bool:
    """Whether the lanes of its records are the trips of `loop`, in the usual direction."""
    inner_loops = [inner for inner in walk(loop.body.ops) if isinstance(inner, nodes.Loop)]
    return isinstance(op, nodes.Pop) == loop.descending and op not in _slots(inner_loops)


def _innermost(block: Sequence[Op], qualifies: Callable[[nodes.Loop], bool]) -> list[nodes.Loop]:
    found = []
    for op in block:
        if isinstance(op, nodes.Parallel):
            continue
        inner = [loop for arm in op.blocks for loop in _innermost(arm.ops, qualifies)]
        if not inner and isinstance(op, nodes.Loop) and qualifies(op):
            inner = [op]
        found += inner
    return found


def sums_floats(loops: Sequence[nodes.Loop]) -> bool:
    return any(param.scalar.is_float for loop in loops for param in loop.body.params)
