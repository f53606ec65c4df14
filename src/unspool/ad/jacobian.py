"""The dense Jacobian as one program: a loop over columns in forward mode, or rows in reverse."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from unspool import passes
from unspool.ad import arrays
from unspool.ad.forward import forward
from unspool.analysis.effects import written_parameters
from unspool.ir import build, nodes, ops
from unspool.ir.core import Const, Function, Value, const
from unspool.ir.traverse import Rewriter, walk
from unspool.ir.types import Array, Type, element_of
from unspool.staging.derivatives import Positions, float_places

_COLUMNS_PER_ROW = 2  # A row costs about as much as this many columns.
_MOST_UNROLLED = 6000  # Operations, in all the copies of a derivative that has no loop.

# Takes the number of a seeded value and an index into it, then the same for a derived one.
_Write = Callable[[int, Sequence[Value], int, Sequence[Value], Value], None]


def jacobian(
    function: Function, wrt: Positions, of: Positions, pullback: Callable[[], Function] | None
) -> Function:
    """Also gives a matrix for each of the results `of` and, within that, for each of `wrt`.

    If there is a way to make the `pullback`, the program chooses its mode from the sizes.
    """
    writer = _JacobianWriter(function, wrt, of, pullback)
    body = build.block(build.fresh(function.body.params), writer.emit)
    notes = tuple(dict.fromkeys(note for part in writer.parts for note in part.notes))
    checkpointed = any(part.checkpointed for part in writer.parts)
    return replace(function, body=body, checkpointed=checkpointed, notes=notes)


class _JacobianWriter:
    def __init__(
        self,
        function: Function,
        wrt: Positions,
        of: Positions,
        pullback: Callable[[], Function] | None,
    ) -> None:
        self.function, self.wrt, self.of, self.pullback = function, wrt, of, pullback
        self.written = written_parameters(function)
        self.parts = [function]

    def emit(self, *params: Value) -> list[Value]:
        # The first run has the function's effects. Each later one starts from the same values.
        self.start = self.copies(params)
        results = Rewriter().inline(self.function.body, params)
        self.inputs = [params[place] for place in self.wrt]
        self.outputs = [results[place] for place in self.of]
        self.matrices = [
            [build.alloc(element_of(x.type), (*_shape(y), *_shape(x))) for x in self.inputs]
            for y in self.outputs
        ]
        self.fill()
        every = (matrix for row in self.matrices for matrix in row)
        return [*results, *(m if m.array.rank else build.load(m, ()) for m in every)]

    def fill(self) -> None:
        if self.pullback is None or not any(x.is_array for x in self.inputs):
            self.by_columns()
        elif not any(y.is_array for y in self.outputs):
            self.by_rows()
        else:
            columns, rows = _total(self.inputs), _total(self.outputs)
            build.if_(columns <= rows * _COLUMNS_PER_ROW, self.by_columns, self.by_rows)

    def write(
        self, y: int, row: Sequence[Value], x: int, column: Sequence[Value], v: Value
    ) -> None:
        matrix = self.matrices[y][x]
        build.store(matrix, (*row, *column), build.cast(v, matrix.array.element))

    def by_columns(self) -> None:
        yields = self.function.body.yields
        tangents = [len(yields) + float_places(yields).index(place) for place in self.of]

        def transposed(
            x: int, column: Sequence[Value], y: int, row: Sequence[Value], v: Value
        ) -> None:
            self.write(y, row, x, column, v)

        self.sweep(forward(self.function, self.wrt), self.inputs, tangents, transposed)

    def by_rows(self) -> None:
        assert self.pullback is not None
        self.sweep(self.pullback(), self.outputs, range(-len(self.wrt), 0), self.write)

    def sweep(
        self, derivative: Function, seeded: Sequence[Value], derived: Sequence[int], write: _Write
    ) -> None:
        """Run `derivative` once for each element of `seeded`, on the basis vector there."""
        self.parts.append(derivative)
        body = passes.strip_prints(derivative).body
        seed_types = [param.type for param in body.params[len(self.start) :]]

        def scatter(leaf: int, place: Value, results: Sequence[Value]) -> None:
            index = _unravelled(place, _shape(seeded[leaf]))
            for other, result in enumerate(results):
                build.over(
                    _shape(result),
                    lambda *at, n=other, v=result: write(leaf, index, n, at, arrays.entry(v, at)),
                )

        def trip(k: Value) -> None:
            places = [k - _total(seeded[:leaf]) for leaf in range(len(seeded))]
            seeds = list(map(_basis, seed_types, seeded, places))
            given = Rewriter().inline(body, [*self.copies(self.start), *seeds])
            results = [given[place] for place in derived]
            for leaf, place in enumerate(places):
                inside = (place >= 0) & (place < _total([seeded[leaf]]))
                build.if_(inside, lambda leaf=leaf, place=place: scatter(leaf, place, results))

        count, code = _total(seeded), list(walk(body.ops))
        straight = not any(isinstance(op, nodes.Repeat) for op in code)
        if straight and isinstance(count, Const) and count.value * len(code) <= _MOST_UNROLLED:
            for k in range(count.value):  # The copies share the value, and the zeros fold away.
                trip(build.i64(k))
        else:
            build.for_(count, (), trip)

    def copies(self, arguments: Sequence[Value]) -> list[Value]:
        return [
            arrays.copy_of(value, build.shape(value)) if place in self.written else value
            for place, value in enumerate(arguments)
        ]


def _basis(type: Type, like: Value, place: Value) -> Value:
    """Zeros in the shape of `like`, with a one at the flat position `place` if there is such."""
    lengths = _shape(like)

    def entry(*at: Value) -> Value:
        flat = build.i64(0)
        for index, length in zip(at, lengths, strict=True):
            flat = flat * length + index
        return ops.select(ops.eq(flat, place), const(element_of(type), 1), 0)

    if not isinstance(type, Array):
        return entry()
    array = arrays.allocate(type, lengths)
    build.over(lengths, lambda *at: build.store(array, at, entry(*at)))
    return array


def _unravelled(place: Value, lengths: Sequence[Value]) -> list[Value]:
    if len(lengths) <= 1:
        return [place] * len(lengths)
    return [*_unravelled(place // lengths[-1], lengths[:-1]), place % lengths[-1]]


def _shape(value: Value) -> Sequence[Value]:
    return build.shape(value) if value.is_array else ()


def _total(values: Sequence[Value]) -> Value:
    return sum((build.product(_shape(value)) for value in values), build.i64(0))
