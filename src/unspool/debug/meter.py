"""A copy of a derivative that also tells how much history it held."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from unspool.analysis.effects import saves_history
from unspool.ir import build, nodes, ops
from unspool.ir.core import Function, Op, Value, emit
from unspool.ir.traverse import Rewriter, walk
from unspool.ir.types import I64


def metered(function: Function) -> Function:
    """Also yields the most bytes that the host held, and the most that one iteration did."""

    def body(*params: Value) -> list[Value]:
        meter = _Meter()
        results = meter.inline(function.body, params)
        return [*results, build.load(meter.peak, (0,)), build.load(meter.iteration_peak, (0,))]

    return replace(function, body=build.block(build.fresh(function.body.params), body))


class _Meter(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.peak = _cell()
        self.iteration_peak = _cell()

    def rewrite(self, op: Op) -> Sequence[Value]:
        if isinstance(op, nodes.Parallel) and any(isinstance(o, nodes.Push) for o in walk([op])):
            return self.parallel(op)
        results = self.copy(op)
        if saves_history(op):
            _raise_to(self.peak, emit(nodes.HistoryUsed(results=(Value(I64),))).result)
        return results

    def parallel(self, op: nodes.Parallel) -> Sequence[Value]:
        def iteration(*indices: Value) -> list[Value]:
            self.peak = _cell()
            return [*self.inline(op.body, indices), build.load(self.peak, (0,))]

        outer = self.peak
        reductions = [*zip(op.reductions, self.map(op.inits), strict=True)]
        reductions.append((ops.maximum, build.i64(0)))
        *results, most = build.parallel(self.map(op.extents), iteration, reductions)
        self.peak = outer
        _raise_to(self.iteration_peak, most)
        return results


def _cell() -> Value:
    return build.alloc(I64, (1,), zeroed=True)


def _raise_to(cell: Value, value: Value) -> None:
    build.store(cell, (0,), ops.maximum(build.load(cell, (0,)), value))
