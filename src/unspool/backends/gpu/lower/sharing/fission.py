"""Kernel fission: each shared loop becomes a kernel, as does each stretch between two of them.

What passes from one kernel to another is recomputed if that is cheap, and otherwise goes through an
array with an element for each iteration. A local array gains those axes too.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from unspool.analysis.dependence import Dependences
from unspool.analysis.reductions import combiner
from unspool.analysis.uniformity import scattered_accesses
from unspool.backends.gpu.lower.sharing import estimates
from unspool.backends.gpu.lower.sharing.distribution import (
    kernel_of,
    shareable_inner_loop,
    with_kernel_as,
)
from unspool.backends.gpu.lower.sharing.rankings import TripRanking
from unspool.ir import build, nodes, ops
from unspool.ir.build import Values
from unspool.ir.core import (
    Apply,
    Block,
    Function,
    Op,
    Primitive,
    Value,
    at,
    collect,
    emit,
)
from unspool.ir.traverse import Rewriter, captures, walk
from unspool.ir.types import I64
from unspool.passes.editing import empty_sum

_ENOUGH_THREADS = 2**17
_FOLDED, _MOST_PARTS = 64, 2**14  # More parts than the first are folded down to so many.


class _JointReduction(NamedTuple):
    """Of all the variables of a loop together."""

    starts: Values
    combine: Callable[[Values, Values], Values]


class Fission:
    """Of a function that is one kernel, and arithmetic before it."""

    def __init__(
        self, function: Function, shareable: Container[Value], rankings: Mapping[Value, TripRanking]
    ) -> None:
        """`shareable` has the counters of the loops that may be shared, those of `rankings` too."""
        self.source, self.kernel, self.rankings = function, kernel_of(function), rankings
        self.params = function.body.params
        self.prologue = function.body.ops[: function.body.ops.index(self.kernel)]
        self.given = {*self.params, *(value for op in self.prologue for value in op.results)}
        known, code = Dependences(function), self.kernel.body.ops
        self.locals = [op for op in code if isinstance(op, nodes.Alloc)]
        with collect() as self.estimating:
            self.loops = {  # With the likely trips of each.
                op: trips
                for op in code
                if isinstance(op, nodes.Loop) and op.counter in shareable
                if (trips := estimates.likely_trips(op, self.kernel, known)) is not None
            }
        if not self._has_plain_locals():
            self.loops = {}
        self.inner = {loop: shareable_inner_loop(loop, self.kernel, known) for loop in self.loops}
        written = known.footprint(self.kernel).may_write
        self.recomputed: dict[Value, Op] = {}  # With the operation that gives each.
        for op in code:
            reads = isinstance(op, nodes.Load) and op.array in self.given and not written(op.array)
            if reads or (isinstance(op, Apply | nodes.Dim) and not op.result.scalar.is_float):
                self.recomputed[op.result] = op
        self.arrays: dict[Value, Value] = {}  # For the local arrays and the other values.
        self.partials: dict[nodes.Loop, tuple[Value, list[Value]]] = {}  # With how many each has.

    def _has_plain_locals(self) -> bool:
        """Whether the arrays that its outermost block makes are only accessed."""
        made = {v for op in self.kernel.body.ops for v in op.results if v.is_array}
        return made == {op.result for op in self.locals} and all(
            isinstance(op, nodes.Access) or made.isdisjoint(op.operands)
            for op in walk(self.kernel.body.ops)
        )

    def work(self, loops: Iterable[nodes.Loop], host: Rewriter) -> Value:
        """Emit about how many operations these take in an iteration."""
        limits = {value: value for value in self.given}
        limits |= {loop.limit: trips for loop, trips in self.loops.items()}
        return estimates.work(loops, {limit: host[trips] for limit, trips in limits.items()})

    def bytes_each(self, host: Rewriter) -> Value:
        """Emit the size of an iteration's local arrays."""
        sizes = (
            estimates.product([build.i64(op.result.array.element.bytes), *host.map(op.operands)])
            for op in self.locals
        )
        return sum(sizes, build.i64(0))

    def function(self) -> Function:
        with collect(list(self.estimating)) as code:
            self.emit()
        return with_kernel_as(code, self.source)

    def emit(self) -> None:
        kernel, extents = self.kernel, [ops.maximum(n, 0) for n in self.kernel.extents]
        for op in kernel.body.ops:
            for value in op.results:
                if isinstance(op, nodes.Alloc):
                    lengths = (ops.maximum(n, 0) for n in op.operands)
                    shape, element = (*lengths, *extents), value.array.element
                    options = {"zeroed": op.zeroed, "gradient": value.array.gradient}
                    self.arrays[value] = build.alloc(element, shape, name=value.name, **options)
                elif value not in self.recomputed:
                    self.arrays[value] = build.alloc(value.scalar, extents, name=value.name)
        stretch: list[Op] = []
        for op in kernel.body.ops:
            if isinstance(op, nodes.Loop) and op in self.loops:
                with at(kernel.location):
                    emit(nodes.Parallel(operands=kernel.extents, blocks=(self.body(stretch, ()),)))
                with at(op.location):
                    self.share(op)
                stretch = []
            if not isinstance(op, nodes.Alloc):
                stretch.append(op)
        emit(replace(kernel, blocks=(self.body(stretch, kernel.body.yields),)))

    def body(self, stretch: Sequence[Op], yields: Values) -> Block:
        """A shared loop at its start stands for the combining of that loop's parts."""

        def iteration(*indices: Value) -> Values:
            copier = _Iteration(self, indices)
            for op in stretch:
                if isinstance(op, nodes.Loop) and op in self.partials:
                    copier.fetch(op.operands)
                    copier.bind(op.results, self.totals(op, copier))
                else:
                    copier.fetch(captures([op]))
                    copier.run([op])
                for value in op.results:
                    if value in self.arrays:
                        build.store(self.arrays[value], indices, copier[value])
            copier.fetch(yields)
            return copier.map(yields)

        return build.block(build.fresh(self.kernel.counters), iteration)

    def grid(self, loop: nodes.Loop, count: Value, body: build.Body, fastest: nodes.Loop) -> None:
        """Run `body(k, copier)`, with neighbouring threads along the axis that suits `fastest`."""
        inside = set(walk([loop]))
        along_trips, along_iterations = (
            len(inside.intersection(scattered_accesses(self.kernel, index)))
            for index in (fastest.counter, self.kernel.counters[-1])
        )
        place = len(self.kernel.extents) if along_trips < along_iterations else 0

        def iteration(*indices: Value) -> None:
            copier = _Iteration(self, (*indices[:place], *indices[place + 1 :]))
            copier.fetch(captures([Op(operands=(loop.limit,), blocks=loop.blocks)]))
            body(indices[place], copier)

        extents = list(self.kernel.extents)
        extents.insert(place, count)
        build.parallel(extents, iteration)

    def share(self, loop: nodes.Loop) -> None:
        inner, iterations = self.inner[loop], estimates.product(self.kernel.extents)
        wanted = (_ENOUGH_THREADS - 1) // ops.maximum(iterations, 1) + 1
        worthwhile = self.work([loop], Rewriter()) // estimates.LEAST_WORK
        most = ops.maximum(ops.minimum(ops.minimum(wanted, worthwhile), _MOST_PARTS), 1)
        rows = ops.maximum(ops.minimum(self.loops[loop], most), 1)
        # If its own trips are too few, those of its inner loop are dealt out as well.
        columns = ops.maximum(ops.minimum(inner.limit, most // rows), 1) if inner else build.i64(1)
        if loop.carries or self.loops[loop] is not loop.limit:
            self.deal(loop, rows, columns)
            return

        def one_each() -> None:
            self.grid(loop, loop.limit, lambda k, copier: copier.inline(loop.body, [k])[:0], loop)

        build.if_(columns > 1, lambda: self.deal(loop, rows, columns), one_each)
        self.partials[loop] = build.i64(0), []

    def deal(self, loop: nodes.Loop, rows: Value, columns: Value) -> None:
        """Deal its trips to so many `rows` of threads, and its inner loop's to their `columns`."""
        reduction, inner = self.reduction(loop), self.inner[loop]
        is_even, starts = self.loops[loop] is loop.limit, reduction.starts
        extents = [ops.maximum(n, 1) for n in self.kernel.extents]
        parts = rows * columns
        arrays = [build.alloc(carry.init.scalar, [parts, *extents]) for carry in loop.carries]
        even_trips = _dealt(ops.maximum(loop.limit, 0), rows) if is_even else None
        inner_trips = _dealt(ops.maximum(inner.limit, 0), columns) if inner else None
        parts_of = _dealt(parts, build.i64(_FOLDED))

        def part(p: Value, copier: _Iteration) -> None:
            def trip(k: Value, *totals: Value) -> Values:
                return copier.inline(loop.body, [k * rows + row, *totals])[1:]

            row, column = p // columns, p % columns
            if inner and inner_trips:
                copier.hands[inner] = inner_trips(column), columns, column
            trips_of = even_trips or _dealt(ops.maximum(copier[loop.limit], 0), rows)
            totals = build.for_(trips_of(row), starts, trip)
            for array, total in zip(arrays, totals, strict=True):
                build.store(array, [p, *copier.indices], total)

        def fold(p: Value, *indices: Value) -> None:
            totals = _combined(
                reduction, arrays, starts, parts_of(p), lambda k: k * _FOLDED + p, indices
            )
            for array, total in zip(arrays, totals, strict=True):
                build.store(array, [p, *indices], total)

        self.grid(loop, parts, part, inner or loop)
        build.parallel([ops.select(parts > _FOLDED, build.i64(_FOLDED), 0), *extents], fold)
        self.partials[loop] = ops.minimum(parts, _FOLDED), arrays

    def reduction(self, loop: nodes.Loop) -> _JointReduction:
        if ranking := self.rankings.get(loop.counter):
            return _JointReduction(loop.operands[1:], ranking.combine)
        combiners = [combiner(loop, carry) or ops.add for carry in loop.carries]

        def combine(left: Values, right: Values) -> Values:
            return tuple(each(a, b) for each, a, b in zip(combiners, left, right, strict=True))

        return _JointReduction(tuple(map(_neutral, combiners, loop.operands[1:])), combine)

    def totals(self, loop: nodes.Loop, copier: _Iteration) -> list[Value]:
        (count, arrays), inits = self.partials[loop], copier.map(loop.operands[1:])
        totals = _combined(self.reduction(loop), arrays, inits, count, lambda k: k, copier.indices)
        return [ops.maximum(copier[loop.limit], 0), *totals]


class _Iteration(Rewriter):
    """Copies the kernel's code into one of the new kernels."""

    def __init__(self, fission: Fission, indices: Sequence[Value]) -> None:
        super().__init__(dict(zip(fission.kernel.counters, indices, strict=True)))
        self.fission, self.indices = fission, indices
        self.hands: dict[Op, Values] = {}  # For an inner loop: its trips, their step and the first.

    def fetch(self, values: Iterable[Value]) -> None:
        """Make those that earlier kernels computed available."""
        pending = [value for value in values if not value.is_array][::-1]
        while pending:
            value = pending.pop()
            if value in self.mapping:
                continue
            if value in self.fission.arrays:
                self.mapping[value] = build.load(self.fission.arrays[value], self.indices)
            elif op := self.fission.recomputed.get(value):
                if missing := list(filter(self.is_missing, op.operands)):
                    pending += [value, *missing]
                else:
                    self.run([op])

    def is_missing(self, value: Value) -> bool:
        computed = value in self.fission.arrays or value in self.fission.recomputed
        return computed and value not in self.mapping

    def rewrite(self, op: Op) -> Sequence[Value]:
        if isinstance(op, nodes.Loop) and op in self.hands:
            (count, step, first), body = self.hands[op], op.body
            inits = self.map(op.operands[1:])
            return build.loop(
                count, inits, lambda k, *at: self.inline(body, [k * step + first, *at])
            )
        if not isinstance(op, nodes.Access) or op.array not in self.fission.arrays:
            return self.copy(op)
        place = (self.fission.arrays[op.array], *self.map(op.indices), *self.indices)
        return emit(op.fresh((*place, *self.map(op.operands[1 + len(op.indices) :])), ())).results


def _neutral(combine: Primitive, like: Value) -> Value:
    return empty_sum(like) if combine is ops.add else build.neutral(combine, like.scalar)


def _dealt(count: Value, parts: Value) -> Callable[[Value], Value]:
    """For a part p, how many of p, p + parts, ... are below `count`. This does the division."""
    whole, rest = count // parts, count % parts
    return lambda part: whole + build.cast(part < rest, I64)


def _combined(
    reduction: _JointReduction,
    arrays: Sequence[Value],
    starts: Sequence[Value],
    count: Value,
    row: Callable[[Value], Value],
    indices: Sequence[Value],
) -> Values:
    def trip(k: Value, *totals: Value) -> Values:
        terms = tuple(build.load(array, [row(k), *indices]) for array in arrays)
        return reduction.combine(totals, terms)

    return build.for_(count, starts, trip)
