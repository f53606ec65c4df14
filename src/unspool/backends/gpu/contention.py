"""Which additions of a parallel loop need atomics, and where neighbouring threads collide."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator

from unspool.analysis.dependence import owned_arrays
from unspool.analysis.graphs import merges, reachable
from unspool.backends.gpu.parameters import Context
from unspool.ir import nodes
from unspool.ir.core import Op
from unspool.ir.traverse import walk


def atomics(context: Context, loop: nodes.Parallel) -> dict[Op, bool]:
    """Each addition that other iterations may make too, and its hint `together`."""
    inside = list(walk(loop.body.ops))
    own = owned_arrays(loop, context.forms, context.aliases)
    own |= {op.result for op in inside if isinstance(op, nodes.Alloc)}
    varying = _varying(loop)
    additions = (op for op in inside if isinstance(op, nodes.AddTo) and op.array not in own)
    return {op: varying.isdisjoint(op.indices) for op in additions}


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
    else:
        yield from itertools.product(op.operands, op.results)
