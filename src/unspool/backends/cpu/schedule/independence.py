"""Inner-loop vectorisation: which serial loops may run their trips across lanes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from unspool.analysis.dependence import separates
from unspool.backends.cpu.schedule.facts import FunctionFacts, Nest
from unspool.ir import nodes, ops
from unspool.ir.core import FALSE, Apply, Const, Op, Primitive
from unspool.ir.traverse import walk

_FEWEST_TRIPS = 8
# A primitive, the reduction that it continues, and the operands that may hold the running value.
_LINKS = {
    ops.add: (ops.add, (0, 1)),
    ops.sub: (ops.add, (0,)),
    ops.fma: (ops.add, (2,)),
    ops.minimum: (ops.minimum, (0, 1)),
    ops.maximum: (ops.maximum, (0, 1)),
}


def combiner(loop: nodes.Loop, carry: nodes.Carry, program: FunctionFacts) -> Primitive | None:
    """The reduction that a carried value is, if each trip only adds terms to it."""
    running, found, uses = {carry.param}, set(), 0

    def follow(block: Sequence[Op]) -> None:
        nonlocal uses
        for op in block:
            if isinstance(op, nodes.If):
                for arm in op.blocks:
                    follow(arm.ops)
                for result, *given in zip(op.results, *(a.yields for a in op.blocks), strict=True):
                    if running.issuperset(given):
                        running.add(result)
                        uses += 2
            elif isinstance(op, Apply):
                places = [k for k, value in enumerate(op.operands) if value in running]
                kind, allowed = _LINKS.get(op.primitive, (None, ()))
                if op.primitive is ops.select and places == [1, 2]:
                    running.add(op.result)
                    uses += 2
                elif kind and len(places) == 1 and places[0] in allowed:
                    running.add(op.result)
                    found.add(kind)
                    uses += 1

    follow(loop.body.ops)
    accounted = sum(program.uses[value] for value in running) == uses + 1
    return found.pop() if len(found) == 1 and carry.next in running and accounted else None


def _is_independent(loop: nodes.Loop, program: FunctionFacts) -> bool:
    short = isinstance(loop.limit, Const) and loop.limit.value < _FEWEST_TRIPS
    if loop.stop is not FALSE or short:
        return False
    if any(c.param.is_array or not combiner(loop, c, program) for c in loop.carries):
        return False
    nest = Nest(loop, program)
    unwelcome = (nodes.Parallel, nodes.Alloc, nodes.Print, nodes.Lockstep, nodes.HistoryUsed)
    if nest.holds(unwelcome) or any(v.is_array for op in nest.ops if op.blocks for v in op.results):
        return False
    for array, accesses in nest.accesses.items():
        if all(isinstance(op, nodes.Load) for op in accesses):
            continue
        if nest.twins(array) or any(op.array is not array for op in accesses):
            return False
        only_added_to = all(isinstance(op, nodes.AddTo) for op in accesses)
        if not only_added_to and not separates(
            [loop.counter], accesses, nest.inside, program.forms
        ):
            return False
    return True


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
    loops = _innermost(block, lambda loop: wanted(loop) and _is_independent(loop, program))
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
