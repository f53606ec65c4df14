"""Takes a view out of the loop that adds through it, where it hides a long float32 sum.

loop: v = reshape(g, m, n); v[i, j] += x    ->    v = reshape(g, m, n); loop: v[i, j] += x
                                            or    loop: flat[i * n + j] += x
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from unspool.analysis.dependence import Dependences
from unspool.analysis.hot_additions import float32_additions, launches, only_adds_in, summed_arrays
from unspool.ir import build, nodes
from unspool.ir.core import Function, Op, Value, at, collect, emit
from unspool.ir.traverse import edited


def hoist_summed_views(function: Function) -> Function:
    """A loop with no trips has not checked the lengths. So nothing may speculate after this."""
    return _flatten_views(_hoist_views(function)) if summed_arrays(function.body.ops) else function


def _hoist_views(function: Function) -> Function:
    """Reshape before the launches, which keeps the axes that show who owns an element."""
    summed = summed_arrays(function.body.ops)

    def change(op: Op) -> list[Op] | None:
        if not isinstance(op, nodes.Loop) or not launches(op):
            return None
        inner = edited(op.body.ops, change)
        varying = {*op.body.params, *(result for each in inner for result in each.results)}
        views = [
            each
            for each in inner
            if isinstance(each, nodes.Reshape)
            and each.result in summed
            and varying.isdisjoint(each.operands)
        ]
        moved.extend(views)
        body = replace(op.body, ops=tuple(each for each in inner if each not in views))
        return [*views, replace(op, blocks=(body,))]

    moved: list[Op] = []
    body = replace(function.body, ops=edited(function.body.ops, change))
    return replace(function, body=body) if moved else function


def _flatten_views(function: Function) -> Function:
    """Add to the array behind a view that is left inside a loop."""
    known = Dependences(function)
    before: dict[Op, list[Op]] = defaultdict(list)
    flats: dict[tuple[Op, Value], Value] = {}
    additions: dict[Op, list[Op]] = {}
    for op, around in float32_additions(function.body.ops):
        whole = known.aliases.underlying(op.array)
        loops = [k for k in around if whole not in known.footprint(k).inside]
        hiding = (k for k in loops if op.array in known.footprint(k).inside)
        if not any(only_adds_in(loop, whole, known) for loop in hiding):
            continue
        is_reshaped = known.aliases.graph.is_reshaped(op.array) and not whole.array.strided
        if is_reshaped and (loops[0], whole) not in flats:
            with collect() as emitted, at(op.location):
                flats[loops[0], whole] = build.reshape(whole, [build.product(build.shape(whole))])
            before[loops[0]] += emitted
        with collect() as additions[op], at(op.location):
            address = whole, *op.indices
            if is_reshaped:
                address = (
                    flats[loops[0], whole],
                    build.flat_index(op.indices, build.shape(op.array)),
                )
            emit(replace(op, operands=(*address, op.value)))

    def change(op: Op) -> Sequence[Op] | None:
        if op not in before:
            return additions.get(op)
        body = replace(op.blocks[0], ops=edited(op.blocks[0].ops, change))
        return [*before[op], replace(op, blocks=(body,))]

    if not additions:
        return function
    return replace(function, body=replace(function.body, ops=edited(function.body.ops, change)))
