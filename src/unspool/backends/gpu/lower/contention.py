"""Which additions of a parallel loop need atomics, and where neighbouring threads collide."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from unspool.analysis.affine import Affines
from unspool.analysis.aliases import Aliases
from unspool.analysis.dependence import Footprint, owned_arrays
from unspool.analysis.uniformity import UNIFORM, Linear, Uniformity
from unspool.backends.gpu.groups import cooperates
from unspool.backends.gpu.kernel import AtomicTake
from unspool.backends.gpu.lower.parameters import ProgramContext
from unspool.ir import nodes, ops
from unspool.ir.core import Apply, Const, Op, Value
from unspool.ir.traverse import walk

_LANE_BITS = 5
_UNKNOWN_TRIPS, _MANY_TRIPS = 8, 64
_MOST_CACHES = 2  # More would leave room for too few groups.

_Loops = tuple[nodes.Loop, ...]


class Scatter(NamedTuple):
    """The additions to one array in which neighbouring threads may name any elements."""

    array: Value
    additions: Sequence[nodes.AddTo]
    terms: int  # About how many an iteration adds.
    fixed_axes: int  # How many of the first indices never change in a thread.


def atomics(context: ProgramContext, loop: nodes.Parallel) -> dict[Op, bool]:
    """Each addition that other iterations may make too, and its hint `together`."""
    lanes = _uniformity(loop)
    additions = shared_additions(loop, context.forms, context.aliases)
    sampled = _samples(loop)
    return {op: lanes.uniform(*op.indices) and op.value not in sampled for op in additions}


def scatters(loop: nodes.Parallel, forms: Affines, aliases: Aliases) -> list[Scatter]:
    """Those that get a cache. The loop does nothing else with their arrays."""
    if cooperates(loop.body.ops):
        return []
    lanes, footprint, sampled = _uniformity(loop), Footprint(loop, aliases), _samples(loop)
    by_array: dict[Value, list[nodes.AddTo]] = defaultdict(list)
    for op in shared_additions(loop, forms, aliases):
        anywhere = any(lanes[index] is None for index in op.indices)
        if anywhere and op.value.scalar.bits >= 32 and op.value not in sampled:
            by_array[op.array].append(op)
    around, changing = dict(_with_loops(loop.body.ops, ())), set(footprint.inside)
    for each in around:
        if each.pure and changing.isdisjoint(each.operands):
            changing.difference_update(each.results)

    found = []
    for array, additions in by_array.items():
        only_adds = all(
            isinstance(op, nodes.AddTo | AtomicTake) for op in footprint.accesses[array]
        )
        if only_adds and array not in footprint.inside and footprint.is_only_route_to(array):
            terms = sum(math.prod(map(_likely_trips, around[op])) for op in additions)
            axes = (set(axis) for axis in zip(*(op.indices for op in additions), strict=True))
            fixed = takewhile(lambda axis: len(axis) == 1 and changing.isdisjoint(axis), axes)
            found.append(Scatter(array, additions, terms, len(list(fixed))))
    return sorted(found, key=lambda scatter: -scatter.terms)[:_MOST_CACHES]


def _likely_trips(loop: nodes.Loop) -> int:
    trips = int(loop.limit.value) if isinstance(loop.limit, Const) else _UNKNOWN_TRIPS
    return min(max(trips, 1), _MANY_TRIPS)


def _with_loops(code: Sequence[Op], around: _Loops) -> Iterator[tuple[Op, _Loops]]:
    for op in code:
        yield op, around
        for block in op.blocks:
            yield from _with_loops(
                block.ops, (*around, op) if isinstance(op, nodes.Loop) else around
            )


def _samples(loop: nodes.Parallel) -> set[Value]:
    return {op.result for op in walk(loop.body.ops) if isinstance(op, AtomicTake)}


def shared_additions(loop: nodes.Parallel, forms: Affines, aliases: Aliases) -> list[nodes.AddTo]:
    inside = list(walk(loop.body.ops))
    own = owned_arrays(loop, forms, aliases)
    own |= {op.result for op in inside if isinstance(op, nodes.Alloc)}
    return [op for op in inside if isinstance(op, nodes.AddTo) and op.array not in own]


def _uniformity(loop: nodes.Parallel) -> Uniformity:
    """Neighbouring threads differ in the last index. They mostly agree on `i >> 5`."""
    given = {op.result: UNIFORM for op in walk(loop.body.ops) if _drops_the_lane(op)}
    return Uniformity([loop], {loop.body.params[-1]: Linear(1), **given})


def _drops_the_lane(op: Op) -> bool:
    if not (isinstance(op, Apply) and op.primitive is ops.shr):
        return False
    count = op.operands[1]
    return isinstance(count, Const) and bool(count.value >= _LANE_BITS)
