"""Turn a differentiated minimum or maximum reduction into a load of the term that won.

peak = parallel max: yield f(i)
    ->   parallel: terms[i] = f(i);  peak = terms[first i whose term is the greatest]

Both modes then have only sums to differentiate, and a tie credits exactly one term.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from unspool.ir import build, nodes, ops
from unspool.ir.core import Block, Function, Op, Value
from unspool.ir.traverse import Rewriter, walk
from unspool.passes.loops.serialize import serial_loops


def select_extremes(
    function: Function, active: set[Value], checkpointed: bool | None = None
) -> Function:
    """Gives back `function` itself if it has no such reduction.

    Only reverse mode has a budget, and says whether it is `checkpointed`. The terms of a grid may
    far outnumber the program's own elements. So they count as history, or else each row is reduced
    serially to one term.
    """
    if not any(_extremes(op, active) for op in walk(function.body.ops)):
        return function
    return _Selector(active, checkpointed).function(function)


def _extremes(op: Op, active: set[Value]) -> list[int]:
    if not isinstance(op, nodes.Parallel):
        return []
    pairs = enumerate(zip(op.reductions, op.results, strict=True))
    return [k for k, (combiner, result) in pairs if combiner is not ops.add and result in active]


def _is_winner(term: Value, best: Value) -> Value:
    return ops.eq(term, best) | ops.isnan(term)


class _Selector(Rewriter):
    def __init__(self, active: set[Value], checkpointed: bool | None) -> None:
        super().__init__()
        self.active, self.checkpointed = active, checkpointed

    def rewrite(self, op: Op) -> Sequence[Value]:
        chosen = _extremes(op, self.active)
        if not chosen:
            return self.copy(op)
        assert isinstance(op, nodes.Parallel)
        if self.checkpointed and len(op.extents) > 1:
            op = _by_rows(op)
        extents = [ops.maximum(extent, 0) for extent in self.map(op.extents)]
        counted = self.checkpointed is not None and len(extents) > 1
        terms = {k: build.alloc(op.results[k].scalar, extents, history=counted) for k in chosen}

        def stopped(values: Sequence[Value]) -> list[Value]:
            return [ops.stop_gradient(v) if k in terms else v for k, v in enumerate(values)]

        def iteration(*indices: Value) -> list[Value]:
            yields = self.inline(op.body, indices)
            for k, array in terms.items():
                build.store(array, indices, yields[k])
            return stopped(yields)

        inits = self.map(op.inits)
        reductions = list(zip(op.reductions, stopped(inits), strict=True))
        results = list(build.parallel(extents, iteration, reductions))
        for k, array in terms.items():
            results[k] = _winner(array, build.product(extents), inits[k], results[k])
        return results


def _by_rows(grid: nodes.Parallel) -> nodes.Parallel:
    pairs = zip(grid.reductions, grid.results, strict=True)
    row = replace(
        grid,
        operands=(*grid.extents[1:], *(build.neutral(f, total.scalar) for f, total in pairs)),
        blocks=(replace(grid.body, params=grid.body.params[1:]),),
        results=build.fresh(grid.results),
    )
    body = Block(grid.body.params[:1], (serial_loops(row),), row.results)
    return replace(grid, operands=(grid.extents[0], *grid.inits), blocks=(body,))


def _winner(terms: Value, count: Value, init: Value, best: Value) -> Value:
    flat = build.reshape(terms, [count])
    (first,) = build.parallel(
        [count],
        lambda i: [ops.select(_is_winner(build.load(flat, [i]), best), i, count)],
        [(ops.minimum, count)],
    )
    start_wins = _is_winner(init, best) | (first >= count)
    return build.if_(start_wins, lambda: [init], lambda: [build.load(flat, [first])])[0]
