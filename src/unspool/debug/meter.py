"""Copies of a derivative that also tell how much history it held, and for which lines."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from unspool.analysis.effects import saves_history
from unspool.errors import Location
from unspool.ir import build, nodes, ops
from unspool.ir.core import Function, Op, Value, emit
from unspool.ir.traverse import Rewriter, definitions, walk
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


def history_by_line(function: Function) -> tuple[Function, list[Location]]:
    """Also yields an array of all the bytes that were saved for each of these lines.

    The function must not be finished: the work arrays of a lowered operation look like copies.
    """
    lines = list({op.location.own_line: None for op in walk(function.body.ops) if op.location})

    def body(*params: Value) -> list[Value]:
        tally = _Tally(function, lines)
        return [*tally.inline(function.body, params), tally.totals]

    return replace(function, body=build.block(build.fresh(function.body.params), body)), lines


class _Tally(Rewriter):
    def __init__(self, function: Function, lines: list[Location]) -> None:
        super().__init__()
        self.producers = definitions(function.body.ops)
        self.numbers = {line: number for number, line in enumerate(lines)}
        self.totals = build.alloc(I64, (len(lines),), zeroed=True)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if isinstance(op, nodes.Push):
            for saved in (value for value in op.operands if not value.is_array):
                self.count(self.producers.get(saved, op), build.i64(saved.scalar.bytes))
        elif isinstance(op, nodes.Alloc):
            is_copy = op.location and op.location.in_reverse and not op.result.array.gradient
            if op.history or is_copy:
                element = build.i64(op.result.array.element.bytes)
                self.count(op, build.product([element, *self.map(op.operands)]))
        return self.copy(op)

    def count(self, op: Op, size: Value) -> None:
        if op.location:
            build.add_to(self.totals, (self.numbers[op.location.own_line],), size)


def _cell() -> Value:
    return build.alloc(I64, (1,), zeroed=True)


def _raise_to(cell: Value, value: Value) -> None:
    build.store(cell, (0,), ops.maximum(build.load(cell, (0,)), value))
