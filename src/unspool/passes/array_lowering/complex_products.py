"""A long product of complex numbers, or a running one, in chunks that a GPU's threads share.

loop(n, p = 1) k:                if n is large: parallel(n) k: terms[k] = f(k)
    y[k] = p * f(k)      ->                     before = the product of the terms before each
                                 if that succeeded: loop(n) k: y[k] = before[k] * f(k)
                                 else: as it was

Each number is two reals by now, so this is written in plain loops, which both modes differentiate.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from unspool.analysis.dependence import Dependences
from unspool.analysis.slices import Slices
from unspool.errors import Location
from unspool.ir import build, nodes, ops
from unspool.ir.array_ops.chunks import Chunks
from unspool.ir.build import Values
from unspool.ir.core import (
    FALSE,
    Apply,
    Const,
    Function,
    Op,
    Primitive,
    Value,
    at,
    collect,
    const,
    emit,
    is_const,
)
from unspool.ir.traverse import Rewriter, edited, uses, walk
from unspool.ir.types import I64
from unspool.passes.array_lowering.long_products import grid_of, is_long, only_reads, ops_before
from unspool.passes.editing import outermost_kernels
from unspool.passes.loops.parallelize import parallelize_host_loops

_CHUNK, _LEVELS = 32, 3
_FEW_ROWS = 16  # A host loop over fewer stays serial, and each trip launches kernels.


def scan_complex_products(function: Function) -> Function:
    if not any(map(_product_in, walk(function.body.ops))):
        return function
    # One whose rounding decides a branch keeps its order. Later, the test of success is one too.
    deciding = Slices(function).affecting_control(apart_from=[ops.isnan])
    loops = filter(_product_in, walk(function.body.ops))
    fixed_order = {op.location for op in loops if not deciding.isdisjoint(op.results[1:])}
    scanned = function
    while True:  # The kernel that makes the terms may have a product over the next axis.
        scanner = _ComplexScanner(Dependences(scanned), fixed_order)
        changed = edited(scanned.body.ops, scanner.change)
        if not scanner.has_changed:
            return function if scanned is function else parallelize_host_loops(scanned)
        scanned = replace(scanned, body=replace(scanned.body, ops=changed))


@dataclass(frozen=True)
class _ComplexProduct:
    loop: nodes.Loop
    code: Sequence[Op]  # What a trip computes without the running product.
    term: Values


def _product_in(op: Op) -> _ComplexProduct | None:
    """If it is a loop that multiplies up terms from 1, and at most stores what it computes."""
    if not isinstance(op, nodes.Loop) or op.stop is not FALSE or len(op.carries) != 2:
        return None
    real, imag = op.carries
    if op.descending or not (is_const(real.init, 1) and is_const(imag.init, 0)):
        return None
    made = {each.result: each for each in op.body.ops if isinstance(each, Apply)}

    def operands(value: Value, primitive: Primitive) -> Values:
        return made[value].operands if value in made and made[value].primitive is primitive else ()

    def cofactor(value: Value, factor: Value) -> Value | None:
        pair = operands(value, ops.mul)
        return pair[pair[0] is factor] if factor in pair else None

    difference, total = operands(real.next, ops.sub), operands(imag.next, ops.add)
    if not (difference and total and real.param.scalar.is_float):
        return None
    c, d = cofactor(difference[0], real.param), cofactor(difference[1], imag.param)
    orders = ((cofactor(x, real.param), cofactor(y, imag.param)) for x, y in (total, total[::-1]))
    if c is None or d is None or not any(x is d and y is c for x, y in orders):
        return None
    code, running = [], {real.param, imag.param}
    reading = [each for each in op.body.ops if not isinstance(each, nodes.Store)]
    for each in reading:
        if running.isdisjoint(uses(each)):
            code.append(each)
        else:
            running.update(each.results)
    fits = only_reads(reading) and running.isdisjoint((c, d))
    return _ComplexProduct(op, code, (c, d)) if fits else None


class _ComplexScanner:
    def __init__(self, known: Dependences, fixed_order: Container[Location | None]) -> None:
        self.known, self.fixed_order = known, fixed_order
        self.has_changed = False

    def change(self, op: Op) -> Sequence[Op] | None:
        if isinstance(op, nodes.If) and op.equivalent:  # Its second block is to stay as it is.
            first = replace(op.blocks[0], ops=edited(op.blocks[0].ops, self.change))
            return [replace(op, blocks=(first, op.blocks[1]))]
        code = op.body.ops if isinstance(op, nodes.Parallel) else (op,)
        product = next(filter(None, map(_product_in, code)), None)
        if product is None and isinstance(op, nodes.Parallel):
            return self.with_all_rows(op)
        if product is None:
            return None if _may_launch_inside(op) else [op]
        loop = product.loop
        if not self.can_lift(product, op) or loop.location in self.fixed_order:
            return [op]
        with at(loop.location), collect() as emitted:
            limits = [each.loop.limit for each in map(_product_in, walk([loop])) if each]
            if (pays := is_long(loop, op, limits)) is FALSE:
                return [op]
            _by_chunks(product, op, pays & (loop.limit > 0))
        self.has_changed = True
        return emitted

    def with_all_rows(self, kernel: nodes.Parallel) -> Sequence[Op]:
        """If it ends with a loop over rows that have running products, its grid takes that axis."""
        rows = kernel.body.ops[-1] if kernel.body.ops else None
        if kernel.results or not isinstance(rows, nodes.Loop) or rows.carries:
            return [kernel]
        first = kernel.body.ops[:-1]
        if rows.stop is not FALSE or not any(map(_product_in, walk([rows]))):
            return [kernel]
        footprint = self.known.footprint(kernel)
        is_plain = all(op.pure for op in first) and rows.limit not in footprint.inside
        if not is_plain or not self.known.trips_commute(rows):
            return [kernel]

        def iteration(*indices: Value) -> None:
            copier = Rewriter(dict(zip(kernel.counters, indices, strict=False)))
            copier.run(first)
            copier.inline(rows.body, indices[-1:])

        with at(kernel.location), collect() as emitted:
            build.parallel([*kernel.extents, rows.limit], iteration)
        self.has_changed = True
        return emitted

    def can_lift(self, product: _ComplexProduct, op: Op) -> bool:
        """Whether all its terms can be computed before `op`, which is it or the kernel round it."""
        footprint, needed = self.known.footprint(op), [*ops_before(product.loop, op), *product.code]
        loads = (each for each in walk(needed) if isinstance(each, nodes.Load))
        changes = any(footprint.may_write(load.array) for load in loads)
        return product.loop.limit not in footprint.inside and only_reads(needed) and not changes


def _may_launch_inside(op: Op) -> bool:
    if not isinstance(op, nodes.Loop):
        return isinstance(op, nodes.If)
    is_short = isinstance(op.limit, Const) and op.limit.value < _FEW_ROWS
    return bool(is_short or outermost_kernels([op]))


def _by_chunks(product: _ComplexProduct, op: Op, pays: Value) -> None:
    """Emit what gives the results of `op`."""
    loop, (counters, extents) = product.loop, grid_of(op)
    shape = (*(ops.maximum(n, 0) for n in extents), ops.select(pays, loop.limit, 0))
    terms, before = (_ComplexTable.like(product.term, shape) for _ in range(2))

    def term(*indices: Value) -> None:
        copier = Rewriter(dict(zip(counters, indices, strict=False)))
        copier.run(ops_before(loop, op))
        copier.bind([loop.counter], indices[-1:])
        copier.run(product.code)
        terms.store(indices, copier.map(product.term))

    def attempt() -> list[Value]:
        build.parallel(shape, term)
        return [ops.eq(_scan(terms, before, _LEVELS), 0)]

    class PrefixReader(Rewriter):
        def rewrite(self, op: Op) -> Sequence[Value]:
            if op is not loop:
                return self.copy(op)
            row = self.map(counters)

            def trip(k: Value) -> None:
                self.inline(loop.body, [k, *before.load((*row, k))])

            if not only_reads([loop]):
                build.for_(loop.limit, (), trip)
            last = (*row, loop.limit - 1)
            return [loop.limit, *_times(before.load(last), terms.load(last))]

    (done,) = build.if_(pays, attempt, lambda: [FALSE])
    arms = (partial(PrefixReader().rewrite, op), partial(Rewriter().copy, op))
    blocks = tuple(build.block((), arm) for arm in arms)
    emit(nodes.If(operands=(done,), blocks=blocks, results=op.results, equivalent=True))


@dataclass(frozen=True)
class _ComplexTable:
    shape: Values
    parts: Values  # An array of the real parts, and one of the imaginary parts.

    @staticmethod
    def like(number: Values, shape: Values) -> _ComplexTable:
        return _ComplexTable(shape, tuple(build.alloc(part.scalar, shape) for part in number))

    def load(self, indices: Sequence[Value]) -> Values:
        return tuple(build.load(array, indices) for array in self.parts)

    def store(self, indices: Sequence[Value], number: Sequence[Value]) -> None:
        for array, part in zip(self.parts, number, strict=True):
            build.store(array, indices, part)


def _times(z: Sequence[Value], w: Sequence[Value]) -> Values:
    (a, b), (c, d) = z, w
    return a * c - b * d, a * d + b * c


def _scan(terms: _ComplexTable, before: _ComplexTable, levels: int) -> Value:
    """Fill `before`, and give how many chunks do not end where the next one was started.

    That happens if the product of a chunk leaves the range of floats where the running one stays.
    """
    *rows, length = terms.shape
    one = tuple(const(terms.parts[0].array.element, part) for part in (1, 0))

    def step(row: Sequence[Value], k: Value, *number: Value) -> Values:
        before.store((*row, k), number)
        return _times(number, terms.load((*row, k)))

    def whole_row(*row: Value) -> None:
        """It starts from the first term, or this pass would take it for one more product."""
        first = (*row, build.i64(0))
        before.store(first, one)
        build.for_(length - 1, terms.load(first), lambda k, *number: step(row, k + 1, *number))

    if not levels:
        build.each(rows, whole_row, in_kernel=False)
        return build.i64(0)
    chunks = Chunks(length, build.i64(_CHUNK), (length + (_CHUNK - 1)) // _CHUNK)
    totals, starts = (_ComplexTable.like(one, (*rows, chunks.count)) for _ in range(2))

    def sum_up(*place: Value) -> None:
        def trip(k: Value, *number: Value) -> Values:
            return _times(number, terms.load((*place[:-1], k)))

        totals.store(place, chunks.walk(place[-1], one, trip))

    def rerun(*place: Value) -> None:
        chunks.walk(place[-1], starts.load(place), partial(step, place[:-1]))

    def checked_rerun(*place: Value) -> list[Value]:
        row, chunk, start = place[:-1], place[-1], starts.load(place)
        last = build.load(last_finite, row)
        # Three trips after a part has left the range of floats, both parts are NaN for good.
        handed = ends.load((*row, ops.minimum(last, chunks.count - 1)))
        late = (ops.select(ops.eq(chunk, last + 1), part, np.nan) for part in handed)
        mended = (ops.select(chunk > last, a, b) for a, b in zip(late, start, strict=True))
        chunks.walk(chunk, list(map(ops.replayed, mended, start)), partial(step, row))
        following = ops.minimum(chunk + 1, chunks.count - 1)
        agrees = _close(ends.load(place), starts.load((*row, following)))
        return [build.cast((following > chunk) & (chunk < last) & ~agrees, I64)]

    build.parallel(totals.shape, sum_up)
    _scan(totals, starts, levels - 1)
    if levels < _LEVELS:  # Any fault of its shows in the first level too.
        build.parallel(totals.shape, rerun)
        return build.i64(0)
    ends, last_finite = _ends_of(chunks, terms, starts)
    return build.parallel(totals.shape, checked_rerun, [(ops.add, build.i64(0))])[0]


def _ends_of(
    chunks: Chunks, terms: _ComplexTable, starts: _ComplexTable
) -> tuple[_ComplexTable, Value]:
    """Where each chunk ends, and for each row the first chunk whose end is not finite, if any."""
    rows = starts.shape[:-1]
    ends = _ComplexTable(
        starts.shape, tuple(build.alloc(a.array.element, starts.shape) for a in starts.parts)
    )
    firsts = build.alloc(I64, rows)

    def constant(table: _ComplexTable, place: Sequence[Value]) -> Values:
        return tuple(map(ops.stop_gradient, table.load(place)))

    def finish(*place: Value) -> None:
        def trip(k: Value, *number: Value) -> Values:
            return _times(number, constant(terms, (*place[:-1], k)))

        ends.store(place, chunks.walk(place[-1], constant(starts, place), trip))

    def search(*row: Value) -> None:
        def trip(chunk: Value, first: Value) -> list[Value]:
            real, imag = (ops.absolute(part) < np.inf for part in ends.load((*row, chunk)))
            return [ops.minimum(first, ops.select(real & imag, chunks.count, chunk))]

        build.store(firsts, row, build.for_(chunks.count, [chunks.count], trip)[0])

    build.parallel(starts.shape, finish)
    build.each(rows, search, in_kernel=False)
    return ends, firsts


def _close(z: Values, w: Values) -> Value:
    """Whether both are finite, and differ only by rounding."""
    limits = np.finfo(z[0].scalar.dtype)
    a, b, c, d = map(ops.stop_gradient, (*z, *w))
    share = float(limits.eps**0.5)
    slack = ops.absolute(a) * share + ops.absolute(b) * share + float(limits.tiny)
    return (ops.absolute(a - c) + ops.absolute(b - d) < slack) & (slack < np.inf)
