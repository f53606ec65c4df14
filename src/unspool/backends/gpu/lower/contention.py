"""Which additions of a parallel loop need atomics, and where neighbouring threads collide."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator

from unspool.analysis.affine import Affines
from unspool.analysis.aliases import Aliases
from unspool.analysis.dependence import owned_arrays
from unspool.analysis.graphs import merges, reachable
from unspool.backends.gpu.lower.parameters import ProgramContext
from unspool.ir import nodes, ops
from unspool.ir.core import Apply, Const, Op
from unspool.ir.traverse import walk

_LANE_BITS = 5


def atomics(context: ProgramContext, loop: nodes.Parallel) -> dict[Op, bool]:
    """Each addition that other iterations may make too, and its hint `together`."""
    varying = _varying(loop)
    additions = shared_additions(loop, context.forms, context.aliases)
    return {op: varying.isdisjoint(op.indices) for op in additions}


def shared_additions(loop: nodes.Parallel, forms: Affines, aliases: Aliases) -> list[nodes.AddTo]:
    inside = list(walk(loop.body.ops))
    own = owned_arrays(loop, forms, aliases)
    own |= {op.result for op in inside if isinstance(op, nodes.Alloc)}
    return [op for op in inside if isinstance(op, nodes.AddTo) and op.array not in own]


def _varying(loop: nodes.Parallel) -> set[object]:
    """What is computed from the last index, the one in which neighbouring threads differ."""
    followers: dict[object, list[object]] = defaultdict(list)
    for op in walk(loop.body.ops):
        for source, follower in _data_flow(op):
            followers[source].append(follower)
    return reachable([loop.body.params[-1]], followers)


def _data_flow(op: Op) -> Iterator[tuple[object, object]]:
    """Pairs of a value and one that is made from it. A tape's field is a slot and a position."""
    if isinstance(op, nodes.Push):
        yield from ((value, (op.slot, k)) for k, value in enumerate(op.operands))
    elif isinstance(op, nodes.Pop):
        yield from (((op.slot, k), value) for k, value in enumerate(op.results))
    elif isinstance(op, nodes.If | nodes.Loop):
        yield from ((source, value) for value, sources in merges(op) for source in sources)
    elif not _drops_the_lane(op):
        yield from itertools.product(op.operands, op.results)


def _drops_the_lane(op: Op) -> bool:
    """Neighbouring threads mostly agree on `i >> 5`."""
    if not (isinstance(op, Apply) and op.primitive is ops.shr):
        return False
    count = op.operands[1]
    return isinstance(count, Const) and bool(count.value >= _LANE_BITS)
