"""Loop versioning on the start of a row: if it is not negative, no two trips wrap to one element.

loop(m) j:                           if start >= 0: loop(m) j: store a, start + j
    store a, wrap(start + j)   ->    else: as it was
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from unspool.analysis.affine import before_wrapping
from unspool.analysis.dependence import Dependences
from unspool.backends.gpu.lower.sharing.distribution import Locations, can_share, kernel_of
from unspool.ir import build, nodes, ops
from unspool.ir.core import Apply, Function, Op, Value, at, collect, emit
from unspool.ir.traverse import Rewriter, definitions, edited, outermost_loops


def version_loops(source: Function, fixed_order: Locations) -> Function:
    """Of a function that is one kernel. Only a loop that can then be shared gets a version."""
    function, kernel, known = source, kernel_of(source), Dependences(source)
    versions: dict[Op, Sequence[Op]] = {}
    for loop in outermost_loops(kernel.body.ops):
        copier = _Unwrapper(loop)
        if not copier.starts or can_share(loop, kernel, known, fixed_order):
            continue
        with at(loop.location), collect() as code:
            natural = reduce(ops.and_, (start >= 0 for start in copier.starts.values()))
            arms = tuple(build.block((), partial(c.copy, loop)) for c in (copier, Rewriter()))
            emit(nodes.If(operands=(natural,), blocks=arms, results=loop.results))
        versions[loop] = code
        body = replace(source.body, ops=edited(source.body.ops, versions.get))
        trial, (version,) = replace(source, body=body), outermost_loops(arms[0].ops)
        if can_share(version, kernel_of(trial), Dependences(trial), fixed_order):
            function = trial
        else:
            del versions[loop]
    return function


class _Unwrapper(Rewriter):
    """Copies a loop with its indices as they were written. Their checks stay."""

    def __init__(self, loop: nodes.Loop) -> None:
        super().__init__()
        self.inside = definitions([loop])
        self.starts: dict[Value, Value] = {}  # By the index that wraps.
        for index in self.inside:
            written, period = before_wrapping(index, self.inside, modulo=False)
            op = self.inside.get(written)
            if period is not None and isinstance(op, Apply) and op.primitive is ops.add:
                for start, counter in (op.operands, op.operands[::-1]):
                    if counter is loop.counter and start not in self.inside:
                        self.starts[index] = start

    def rewrite(self, op: Op) -> Sequence[Value]:
        results = self.copy(op)
        wraps = not self.starts.keys().isdisjoint(op.results)
        return self.map(op.operands[:1]) if wraps else results
