"""The dense Jacobian as one program: a loop over columns in forward mode, or rows in reverse."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from unspool.analysis.effects import written_parameters
from unspool.dispatch.stages import (
    Derived,
    Forward,
    Positions,
    Quiet,
    Stage,
    Variant,
    last,
    reverse,
)
from unspool.ir import build, ops
from unspool.ir.core import Function, Value, const
from unspool.ir.traverse import Rewriter
from unspool.ir.types import Array, Scalar, Type

# A row costs about as much as this many columns.
_COLUMNS_PER_ROW = 2


@dataclass(frozen=True)
class Jacobian(Derived):
    """Gives a block for each of the results `of` and, within that, for each of `wrt`.

    If `by_rows` is allowed, the program chooses its mode from the sizes when it runs.
    """

    wrt: Positions
    of: Positions
    by_rows: bool

    @property
    def floats(self) -> tuple[bool, ...]:
        return (True,) * (len(self.of) * len(self.wrt))

    def without_reversal(self) -> Stage | None:
        inner = self.inner.without_reversal()
        return None if inner is None else replace(self, inner=inner, by_rows=False)

    def build(self, variant: Variant) -> Function:
        primal = self.inner.build(variant)
        program = _Program(self, primal, variant)
        body = build.block(build.fresh(primal.body.params), program.emit)
        notes = tuple(dict.fromkeys(note for part in program.parts for note in part.notes))
        checkpointed = any(part.checkpointed for part in program.parts)
        return replace(primal, body=body, checkpointed=checkpointed, notes=notes)


class _Program:
    def __init__(self, stage: Jacobian, primal: Function, variant: Variant) -> None:
        self.stage = stage
        self.primal = primal
        self.variant = variant
        self.written = written_parameters(primal)
        self.parts = [primal]

    def emit(self, *params: Value) -> list[Value]:
        # The first run has the function's effects. Each later one starts from the same values.
        self.start = self.copies(params)
        results = Rewriter().inline(self.primal.body, params)
        self.inputs = [params[place] for place in self.stage.wrt]
        self.outputs = [results[place] for place in self.stage.of]
        self.blocks = [
            [build.alloc(_element(x), (_size(y), _size(x))) for x in self.inputs]
            for y in self.outputs
        ]
        self.fill()
        return [
            _shaped(block, (*_shape(y), *_shape(x)))
            for y, row in zip(self.outputs, self.blocks, strict=True)
            for x, block in zip(self.inputs, row, strict=True)
        ]

    def fill(self) -> None:
        columns, rows = _total(self.inputs), _total(self.outputs)
        if not self.stage.by_rows or not any(x.is_array for x in self.inputs):
            self.by_columns()
        elif not any(y.is_array for y in self.outputs):
            self.by_rows()
        else:
            build.if_(columns <= rows * _COLUMNS_PER_ROW, self.by_columns, self.by_rows)

    def by_columns(self) -> None:
        def write(x: int, y: int, column: Value, row: Value, entry: Value) -> None:
            build.store(self.blocks[y][x], (row, column), _converted(entry, self.inputs[x]))

        self.sweep(Forward(self.stage.inner, self.stage.wrt), self.inputs, self.outputs, write)

    def by_rows(self) -> None:
        def write(y: int, x: int, row: Value, column: Value, entry: Value) -> None:
            build.store(self.blocks[y][x], (row, column), entry)

        pullback = reverse(self.stage.inner, self.stage.wrt, self.stage.of)
        self.sweep(pullback, self.outputs, self.inputs, write)

    def sweep(
        self,
        derivative: Stage,
        seeded: Sequence[Value],
        derived: Sequence[Value],
        write: Callable[[int, int, Value, Value, Value], None],
    ) -> None:
        """Run `derivative` once for each element of `seeded`, on the basis vector there."""
        function = Quiet(last(derivative, len(derived))).build(self.variant)
        self.parts.append(function)
        seed_types = [param.type for param in function.body.params[len(self.start) :]]

        def scatter(leaf: int, place: Value, results: Sequence[Value]) -> None:
            for other, result in enumerate(results):
                _each_element(result, lambda k, entry, o=other: write(leaf, o, place, k, entry))

        def trip(k: Value) -> None:
            places = [k - _total(seeded[:leaf]) for leaf in range(len(seeded))]
            seeds = list(map(_basis, seed_types, seeded, places))
            results = Rewriter().inline(function.body, [*self.copies(self.start), *seeds])
            for leaf, place in enumerate(places):
                inside = (place >= 0) & (place < _size(seeded[leaf]))
                build.if_(inside, lambda leaf=leaf, place=place: scatter(leaf, place, results))

        build.for_(_total(seeded), (), trip)

    def copies(self, arguments: Sequence[Value]) -> list[Value]:
        return [_copy(v) if place in self.written else v for place, v in enumerate(arguments)]


def _copy(array: Value) -> Value:
    return build.retype(build.dense_copy(array), array.array)


def _basis(type: Type, like: Value, place: Value) -> Value:
    """Zeros in the shape of `like`, with a one at the flat position `place` if there is such."""

    def entry(k: Value, element: Scalar) -> Value:
        return ops.select(ops.eq(k, place), const(element, 1), 0)

    if not isinstance(type, Array):
        return entry(build.i64(0), type)
    flat = build.alloc(type.element, (_size(like),))
    build.parallel((_size(like),), lambda k: build.store(flat, (k,), entry(k, type.element)))
    lengths = [
        n if known is None else known for known, n in zip(type.shape, _shape(like), strict=True)
    ]
    return build.retype(build.reshape(flat, lengths), type)


def _each_element(value: Value, body: Callable[..., None]) -> None:
    """Call `body` with each flat position and the element there."""
    if value.is_array:
        flat = build.reshape(value, (_size(value),))
        build.parallel((_size(value),), lambda k: body(k, build.load(flat, (k,))))
    else:
        body(build.i64(0), value)


def _shaped(block: Value, lengths: Sequence[Value]) -> Value:
    return build.reshape(block, lengths) if lengths else build.load(block, (0, 0))


def _converted(entry: Value, like: Value) -> Value:
    return build.cast(entry, _element(like))


def _element(value: Value) -> Scalar:
    return value.array.element if value.is_array else value.scalar


def _shape(value: Value) -> Sequence[Value]:
    return build.shape(value) if value.is_array else ()


def _size(value: Value) -> Value:
    return build.product(_shape(value))


def _total(values: Sequence[Value]) -> Value:
    return sum(map(_size, values), build.i64(0))
