"""Running a parallel loop serially.

s = parallel(m, n; add: 0) i, j: t   ->   s = loop(m, 0) i, a: loop(n, a) j, b: b + t
"""

from __future__ import annotations

from collections.abc import Sequence

from unspool.ir import build, nodes
from unspool.ir.core import Value
from unspool.ir.traverse import Rewriter


def serial_nest(op: nodes.Parallel, copier: Rewriter) -> Sequence[Value]:
    """Emit what `copier` makes of `op`, as a nest of serial loops, and give the reductions."""

    def nest(indices: Sequence[Value], totals: Sequence[Value]) -> Sequence[Value]:
        if len(indices) < len(op.extents):
            extent = copier[op.extents[len(indices)]]
            return build.for_(extent, totals, lambda i, *sums: nest((*indices, i), sums))
        triples = zip(op.reductions, totals, copier.inline(op.body, indices), strict=True)
        return [combine(total, term) for combine, total, term in triples]

    return nest((), copier.map(op.inits))
