"""Prefix scans along the last axis, and the linear recurrence that is their derivative.

    Scan(add)      y[k] = y[k - 1] + x[k]
    Recurrence     y[k] = a[k] * y[k - 1] + b[k]

The tangent of either is a recurrence, and its transpose is a recurrence that runs backwards.
Nothing is divided, so the gradient of a running product is right where a factor is zero.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from unspool.ir import build, ops
from unspool.ir.array_ops.chunks import Chunks
from unspool.ir.array_ops.operation import ArrayOperation, Derivatives, Windows
from unspool.ir.array_ops.trees import ScanTree, short_chunks
from unspool.ir.array_ops.windows import Window
from unspool.ir.build import Values
from unspool.ir.core import FALSE, TRUE, Primitive, Value, const
from unspool.ir.types import F32, F64, I64, Scalar

LONGEST_SERIAL = 4096
SHORTEST_CHUNK = 256
_ENOUGH_ROWS = 256  # So many rows fill the threads by themselves.
_GPU_LONGEST_SERIAL, _GPU_ENOUGH_ROWS = 128, 2**15

_Element = Callable[[Values], Value]


class _ByRows(ABC):
    """The loops of an operation that a `_RowFiller` emits."""

    def body(self, inputs: Windows, outputs: Windows, in_kernel: bool) -> None:
        self.fill(inputs, outputs, in_kernel, _RowFiller)

    def with_libraries(self, inputs: Windows, outputs: Windows) -> None:
        self.fill(inputs, outputs, False, _CpuRowFiller)

    def on_gpu(self, inputs: Windows, outputs: Windows) -> None:
        self.fill(inputs, outputs, False, _GpuRowFiller)

    @abstractmethod
    def fill(
        self, inputs: Windows, outputs: Windows, in_kernel: bool, filler_type: type[_RowFiller]
    ) -> None:
        """Emit it with a filler of this type."""


@dataclass(frozen=True)
class Scan(_ByRows, ArrayOperation):
    """By add, mul, minimum, maximum, or a bitwise operation. Of equal extremes the first wins."""

    combiner: Primitive

    def shapes(self, inputs: Windows) -> Sequence[tuple[Scalar, Values]]:
        return [(inputs[0].element, inputs[0].shape)]

    def numpy(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        assert isinstance(self.combiner.numpy, np.ufunc)
        return [self.combiner.numpy.accumulate(inputs[0], -1, inputs[0].dtype)]

    def fill(
        self, inputs: Windows, outputs: Windows, in_kernel: bool, filler_type: type[_RowFiller]
    ) -> None:
        (x,), (y,) = inputs, outputs
        start = build.neutral(self.combiner, x.element)
        start = const(x.element, -0.0) if self.combiner is ops.add else start
        filler = filler_type(y, start, lambda before, at: self.combiner(before, x.load(at)))
        if self.combiner is ops.mul and x.element.is_float:
            filler.emit(in_kernel, lambda: filler.reduce_then_scan(x.load, None, ops.mul))
        else:
            filler.emit(in_kernel, lambda: filler.scan_then_propagate(self.combiner, x.load))
        if self.combiner is ops.mul and x.element.is_complex:
            _restart_product(x, y, in_kernel)

    def forward(
        self, inputs: Windows, outputs: Windows, tangents: Derivatives, into: Derivatives
    ) -> None:
        (x,), (y,), (dx,), (dy,) = inputs, outputs, tangents, into
        if dx and dy and self.combiner is ops.add:
            _add(dy, self(dx)[0].load)
        elif dx and dy:
            link, weight = self._slopes(x, y)
            terms = _like(x, lambda at: ops.mulzz(dx.load(at), weight(at)))
            _add(dy, Recurrence()(_like(x, link), terms)[0].load)

    def transpose(
        self, inputs: Windows, outputs: Windows, cotangents: Derivatives, into: Derivatives
    ) -> None:
        (x,), (y,), (g,), (dx,) = inputs, outputs, cotangents, into
        if g and dx and self.combiner is ops.add:
            _add(dx, _flipped(self(_flipped(g))[0]).load)
        elif g and dx:
            link, weight = self._slopes(x, y)
            adjoint = _backwards(link, g)
            _add(dx, lambda at: ops.mulz(adjoint.load(at), weight(at)))

    def _slopes(self, x: Window, y: Window) -> tuple[_Element, _Element]:
        """Those of y[k], with respect to y[k - 1] and to x[k]."""
        if self.combiner is ops.mul:
            return x.load, lambda at: _previous(y, at, 1)

        def stays(at: Values) -> Value:
            return build.cast(ops.eq(y.load(at), _previous(y, at, np.nan)), x.element)

        return stays, lambda at: 1 - stays(at)


@dataclass(frozen=True)
class Recurrence(_ByRows, ArrayOperation):
    """Of floats a and b, from y[0] = b[0]. In the product a zero wins, as it does in a tangent."""

    def shapes(self, inputs: Windows) -> Sequence[tuple[Scalar, Values]]:
        return [(inputs[1].element, inputs[1].shape)]

    def numpy(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        a, y = inputs[0], inputs[1].copy()
        for k in range(1, y.shape[-1]):
            link, before = a[..., k], y[..., k - 1]
            y[..., k] += np.where((link == 0) | (before == 0), 0, link * before)
        return [y]

    def fill(
        self, inputs: Windows, outputs: Windows, in_kernel: bool, filler_type: type[_RowFiller]
    ) -> None:
        (a, b), (y,) = inputs, outputs

        def step(before: Value, at: Values) -> Value:
            return ops.mulzz(before, a.load(at)) + b.load(at)

        filler = filler_type(y, build.zero(y.element), step)
        filler.emit(in_kernel, lambda: filler.reduce_then_scan(a.load, step, ops.mulzz))

    def forward(
        self, inputs: Windows, outputs: Windows, tangents: Derivatives, into: Derivatives
    ) -> None:
        (a, _), (y,), (da, db), (dy,) = inputs, outputs, tangents, into

        def term(at: Values) -> Value:
            direct = db.load(at) if db else build.zero(y.element)
            return direct + ops.mulzz(da.load(at), _previous(y, at, 0)) if da else direct

        if dy and (da or db):
            _add(dy, self(a, _like(y, term))[0].load)

    def transpose(
        self, inputs: Windows, outputs: Windows, cotangents: Derivatives, into: Derivatives
    ) -> None:
        (a, _), (y,), (g,), (da, db) = inputs, outputs, cotangents, into
        if g and (da or db):
            adjoint = _backwards(a.load, g)
            if da:
                _add(da, lambda at: ops.mulzz(adjoint.load(at), _previous(y, at, 0)))
            if db:
                _add(db, adjoint.load)


def _restart_product(x: Window, y: Window, in_kernel: bool) -> None:
    """Start from the first complex factor, since 1 * (inf + 0j) has a NaN.

    After three elements that makes no difference, for both parts are NaN either way.
    """

    def step(before: Value, at: Values) -> Value:
        return ops.select(at[-1] > 0, before * x.load(at), x.load(at))

    head = replace(y, shape=(*y.shape[:-1], ops.minimum(y.shape[-1], 3)))
    _RowFiller(head, build.zero(y.element), step).emit(in_kernel, lambda: FALSE)


def _backwards(link: _Element, g: Window) -> Window:
    """z[k] = link[k + 1] * z[k + 1] + g[k]"""
    links = _like(g, lambda at: link((*at[:-1], ops.minimum(at[-1] + 1, g.shape[-1] - 1))))
    return _flipped(Recurrence()(_flipped(links), _flipped(g))[0])


def _previous(y: Window, at: Values, first: float) -> Value:
    return ops.select(at[-1] > 0, y.load((*at[:-1], ops.maximum(at[-1] - 1, 0))), first)


def _flipped(window: Window) -> Window:
    last = window.locate([*[build.i64(0)] * (len(window.shape) - 1), window.shape[-1] - 1])
    back = tuple(-number for number in window.steps[-1])
    return replace(window, origin=tuple(last), steps=(*window.steps[:-1], back))


def _like(model: Window, element: _Element) -> Window:
    made = Window.new(model.element, model.shape)
    build.each(model.shape, lambda *at: made.store(at, element(at)), in_kernel=False)
    return made


def _add(target: Window, element: _Element) -> None:
    build.each(target.shape, lambda *at: target.add_to(at, element(at)), in_kernel=False)


@dataclass(frozen=True)
class _RowFiller:
    """Fills each row of `out` with what `step(before, indices)` makes of `start`, in turn."""

    out: Window
    start: Value
    step: Callable[[Value, Values], Value]

    def emit(self, in_kernel: bool, in_chunks: Callable[[], Value]) -> None:
        """`in_chunks` is for a few long rows, and gives whether it succeeded."""
        *rows, length = self.out.shape

        def whole_row(*row: Value) -> None:
            build.for_(length, [self.start], lambda k, before: [self._visit(before, (*row, k))])

        done: Value = FALSE
        if not in_kernel:
            is_long = self._is_long(length, build.product(rows))
            (done,) = build.if_(is_long, lambda: [in_chunks()], lambda: [FALSE])
        build.if_(~done, lambda: build.each(rows, whole_row, in_kernel))

    def _is_long(self, length: Value, rows: Value) -> Value:
        return (length > LONGEST_SERIAL) & (rows < _ENOUGH_ROWS)

    def _visit(self, before: Value, at: Values) -> Value:
        self.out.store(at, after := self.step(before, at))
        return after

    def _accumulator(self, combiner: Primitive) -> Scalar:
        return self.out.element

    def _run(self, chunks: Chunks, chunk: Value, row: Values, start: Value) -> Value:
        return chunks.walk(chunk, [start], lambda k, before: [self._visit(before, (*row, k))])[0]

    def scan_then_propagate(self, combiner: Primitive, term: _Element) -> Value:
        """Scan each chunk by itself, and then combine with it all that came before.

        A chunk ends on the very number from which the next starts, so a running sum of positive
        terms never falls.
        """
        rows, chunks = self.out.shape[:-1], Chunks.of(self.out.shape[-1], SHORTEST_CHUNK)
        element = self.out.element
        wide = self._accumulator(combiner)
        table, start = build.alloc(wide, [chunks.count, *rows]), build.cast(self.start, wide)

        def alone(chunk: Value, *row: Value) -> None:
            def trip(k: Value, before: Value) -> list[Value]:
                after = combiner(before, build.cast(term((*row, k)), wide))
                self.out.store([*row, k], build.cast(after, element))
                return [after]

            end = build.cast(chunks.walk(chunk, [start], trip)[0], element)
            build.store(table, [chunk, *row], build.cast(end, wide))

        def join(*row: Value) -> None:
            chunks.scan(table, row, start, lambda _, before, own: combiner(before, own))

        def propagate(chunk: Value, *row: Value) -> None:
            before = build.load(table, [chunk, *row])

            def trip(k: Value) -> None:
                own = build.cast(self.out.load([*row, k]), wide)
                self.out.store([*row, k], build.cast(combiner(before, own), element))

            chunks.walk(chunk, (), trip)

        build.parallel([chunks.count, *rows], alone)
        build.each(rows, join, in_kernel=False)
        build.parallel([chunks.count, *rows], propagate)
        return TRUE

    def reduce_then_scan(
        self, link: _Element, step: Callable[[Value, Values], Value] | None, times: Primitive
    ) -> Value:
        """Sum each chunk up as y -> gain * y + offset, and then run it from its true start.

        A gain can overflow where the running value does not. So this succeeds only if each chunk
        then ends where the next one was started. Without a `step` there are no offsets.
        """
        rows, chunks = self.out.shape[:-1], Chunks.of(self.out.shape[-1], SHORTEST_CHUNK)
        type, nothing = self.out.element, const(self.out.element, -0.0)
        table, offsets = (build.alloc(type, [chunks.count, *rows]) for _ in range(2))

        def sum_up(chunk: Value, *row: Value) -> None:
            def trip(k: Value, gain: Value, offset: Value) -> list[Value]:
                return [times(gain, link((*row, k))), step(offset, (*row, k)) if step else offset]

            gain, offset = chunks.walk(chunk, [const(type, 1), nothing], trip)
            build.store(table, [chunk, *row], gain)
            build.store(offsets, [chunk, *row], offset)

        def join(*row: Value) -> None:
            def after(chunk: Value, before: Value, gain: Value) -> Value:
                return times(before, gain) + build.load(offsets, [chunk, *row])

            chunks.scan(table, row, self.start, after)

        def rerun(chunk: Value, *row: Value) -> list[Value]:
            end = self._run(chunks, chunk, row, build.load(table, [chunk, *row]))
            following = ops.minimum(chunk + 1, chunks.count - 1)
            foreseen = build.load(table, [following, *row])
            agrees = _agree(end, foreseen, build.load(offsets, [chunk, *row]))
            return [build.cast((following > chunk) & ~agrees, I64)]

        build.parallel([chunks.count, *rows], sum_up)
        build.each(rows, join, in_kernel=False)
        (breaks,) = build.parallel([chunks.count, *rows], rerun, [(ops.add, build.i64(0))])
        return ops.eq(breaks, 0)


class _CpuRowFiller(_RowFiller):
    def _accumulator(self, combiner: Primitive) -> Scalar:
        """A float32 sum goes on in float64, which a processor adds as fast."""
        return F64 if combiner is ops.add and self.out.element is F32 else self.out.element


class _GpuRowFiller(_RowFiller):
    """The same methods, with short chunks and a tree over them."""

    def _is_long(self, length: Value, rows: Value) -> Value:
        return (length > _GPU_LONGEST_SERIAL) & (rows < _GPU_ENOUGH_ROWS)

    def scan_then_propagate(self, combiner: Primitive, term: _Element) -> Value:
        """The nearest summary comes first, so here too a chunk ends where the next one starts."""
        rows, chunks = self.out.shape[:-1], short_chunks(self.out.shape[-1])
        tree = ScanTree(chunks.count, rows, (self.start,), lambda a, b: [combiner(*a, *b)])

        def alone(*at: Value) -> None:
            tree.put(at[-1], at[:-1], [self._run(chunks, at[-1], at[:-1], self.start)])

        def propagate(*at: Value) -> None:
            value = self.out.load(at)
            for (before,) in tree.before(at[-1] // chunks.length, at[:-1]):
                value = combiner(before, value)
            self.out.store(at, value)

        build.parallel([*rows, chunks.count], alone)
        tree.emit()
        build.parallel(self.out.shape, propagate)
        return TRUE

    def reduce_then_scan(
        self, link: _Element, step: Callable[[Value, Values], Value] | None, times: Primitive
    ) -> Value:
        rows, chunks = self.out.shape[:-1], short_chunks(self.out.shape[-1])
        identity = const(self.out.element, 1), const(self.out.element, -0.0)

        def applied(state: Value, summary: Values) -> Value:
            return times(state, summary[0]) + summary[1] if step else times(state, summary[0])

        def composed(first: Values, second: Values) -> Values:
            return times(first[0], second[0]), applied(first[1], second) if step else first[1]

        def sum_up(*at: Value) -> None:
            *row, chunk = at

            def trip(k: Value, gain: Value, offset: Value) -> list[Value]:
                return [times(gain, link((*row, k))), step(offset, (*row, k)) if step else offset]

            summary = chunks.walk(chunk, identity, trip)
            build.store(offsets, at, summary[1])
            tree.put(chunk, at[:-1], summary)

        def start(chunk: Value, row: Values) -> Value:
            return reduce(applied, reversed(tree.before(chunk, row)), self.start)

        def rerun(*at: Value) -> list[Value]:
            row, chunk = at[:-1], at[-1]
            first = start(chunk, row)
            end = self._run(chunks, chunk, row, first)
            following = ops.minimum(chunk + 1, chunks.count - 1)
            size = ops.absolute(first) + ops.absolute(build.load(offsets, at)) if step else end
            agrees = _agree(end, start(following, row), size)
            return [build.cast((following > chunk) & ~agrees, I64)]

        tree = ScanTree(chunks.count, rows, identity, composed)
        offsets = build.alloc(self.out.element, [*rows, chunks.count])
        build.parallel([*rows, chunks.count], sum_up)
        tree.emit()
        (breaks,) = build.parallel([*rows, chunks.count], rerun, [(ops.add, build.i64(0))])
        return ops.eq(breaks, 0)


def _agree(a: Value, b: Value, term: Value) -> Value:
    """Whether two ways to a sum, of which `term` is a part, differ only by rounding."""
    limits = np.finfo(a.scalar.dtype)
    slack = (ops.absolute(a) + ops.absolute(term)) * float(limits.eps**0.5) + float(limits.tiny)
    return (ops.absolute(a - b) < slack) | ops.eq(a, b) | ops.isnan(a) & ops.isnan(b)
