"""Matrix products by packing and register tiling, after Goto and van de Geijn, and by split sums.

    parallel i, j: out[i, j] = sum over k of x[i, k] * y[k, j]
        ->   parallel panel, k, p: packed[panel, k, p] = y[k, panel * 64 + p]
             parallel panel, tile, p:
                 loop k: for each of the tile's rows i: total_i += x[i, k] * packed[panel, k, p]

SIMD lanes and neighbouring threads run along `p`. A panel stays in the cache while every tile
passes over it, and each load from it serves all the rows of a tile.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial

from unspool.ir import build, ops
from unspool.ir.array_ops import Contraction, Window
from unspool.ir.array_ops.contraction import Place, at
from unspool.ir.build import Values
from unspool.ir.core import Const, Value

_TILE_ROWS = 4
_PANEL = 64  # Columns, at most.
_VECTOR = 16  # Where there are several panels, their width is a multiple of this.
_ENOUGH_TOTALS = 32_768  # To keep a GPU busy. With fewer, a long sum is split into parts.
_SHORTEST_PART = 256

_ZERO, _ONE = build.i64(0), build.i64(1)
# Gives an element of the wide operand, from a panel, a position in it, and all the indices.
_Reader = Callable[[Value, Value, Place], Value]


def tiled_contraction(product: Contraction, inputs: Sequence[Window], output: Window) -> None:
    _Tiling(product, inputs, output).emit()


class _Tiling:
    """The output's letters are a `column`, `rows` that the `wide` operand lacks, and `outer` ones.

    Without rows no element of the wide operand is used twice, so nothing is packed or tiled.
    """

    def __init__(self, product: Contraction, inputs: Sequence[Window], output: Window) -> None:
        self.product, self.inputs, self.output = product, inputs, output
        self.terms, self.lengths = product.terms, product.lengths(inputs)
        self.order = product.order(output)
        *others, self.column = self.order
        self.wide = 0 if self.column in self.terms[0] else 1
        shared = self.column in self.terms[1 - self.wide]
        self.rows = [] if shared else [c for c in others if c not in self.terms[self.wide]]
        self.outer = [letter for letter in others if letter not in self.rows]

        self.height = build.product(self.extents(self.rows))
        few = isinstance(self.height, Const) and max(int(self.height.value), 1)
        self.tile = min(few or _TILE_ROWS, _TILE_ROWS)
        self.columns = self.lengths[self.column]
        self.panels, self.width = _ONE, self.columns
        if self.rows:
            self.panels = _pieces(self.columns, _PANEL)
            even = _pieces(self.columns, ops.maximum(self.panels, 1))
            self.width = ops.minimum(self.columns, _pieces(even, _VECTOR) * _VECTOR)

        # A gradient often sums many terms into few elements: that of a layer's weights does.
        self.parts = _ONE
        if product.adds:
            wanted = _ENOUGH_TOTALS // ops.maximum(build.product(self.extents(self.order)), 1)
            most = build.product(self.extents(product.summed)) // _SHORTEST_PART
            most = ops.minimum(most, self.lengths[product.summed[0]])
            self.parts = ops.maximum(ops.minimum(wanted, most), 1)

    def extents(self, letters: Sequence[str]) -> list[Value]:
        return [self.lengths[letter] for letter in letters]

    def load(self, operand: int, place: Place) -> Value:
        return self.inputs[operand].load(at(place, self.terms[operand]))

    def emit(self) -> None:
        read = self.pack() if self.rows else lambda panel, p, place: self.load(self.wide, place)
        partials = None
        if self.product.adds:
            partials = build.alloc(self.output.element, [self.parts, *self.extents(self.order)])
        tiles = _pieces(self.height, self.tile)
        grid = [self.parts, *self.extents(self.outer), self.panels, tiles, self.width]
        _parallel(grid, partial(self.iteration, read, partials))
        if partials is not None:
            self.add_up(partials)

    def pack(self) -> _Reader:
        """The last panel is padded with repeats of the last column."""
        letters = [c for c in self.outer if c in self.terms[self.wide]] + list(self.product.summed)
        shape = [self.panels, *self.extents(letters), self.width]
        packed = build.alloc(self.output.element, shape)

        def element(*indices: Value) -> None:
            panel, *others, p = indices
            place = dict(zip(letters, others, strict=True))
            place[self.column] = ops.minimum(panel * self.width + p, self.columns - 1)
            build.store(packed, indices, self.load(self.wide, place))

        _parallel(shape, element)
        return lambda panel, p, place: build.load(packed, [panel, *at(place, letters), p])

    def iteration(self, read: _Reader, partials: Value | None, *indices: Value) -> None:
        """The last tile is padded with repeats of the last row."""
        part, *outer, panel, tile, p = indices
        shared = dict(zip(self.outer, outer, strict=True)) | {self.column: panel * self.width + p}
        numbers = [tile * self.tile + row for row in range(self.tile)]
        rows = [shared | self.split(ops.minimum(row, self.height - 1)) for row in numbers]

        def add(ks: Place, letters: str, totals: Sequence[Value]) -> Values:
            if not letters:
                y = read(panel, p, {**shared, **ks})
                xs = (self.load(1 - self.wide, {**row, **ks}) for row in rows)
                terms = (self.product.times(*((x, y) if self.wide else (y, x))) for x in xs)
                return tuple(map(operator.add, totals, terms))
            first, count = self.span(letters[0], part)

            def trip(k: Value, *sums: Value) -> Values:
                return add({**ks, letters[0]: first + k}, letters[1:], sums)

            return build.for_(count, totals, trip)

        totals = add({}, self.product.summed, [build.zero(self.output.element)] * self.tile)

        def write(row: int) -> None:
            if partials is None:
                self.output.store(at(rows[row], self.terms[2]), totals[row])
            else:
                build.store(partials, [part, *at(rows[row], self.order)], totals[row])
            if row + 1 < self.tile:
                build.if_(numbers[row + 1] < self.height, lambda: write(row + 1))

        build.if_(shared[self.column] < self.columns, lambda: write(0))

    def split(self, row: Value) -> dict[str, Value]:
        """The index for each of the letters that number the rows together."""
        place = {}
        for letter in reversed(self.rows[1:]):
            row, place[letter] = row // self.lengths[letter], row % self.lengths[letter]
        return place | dict.fromkeys(self.rows[:1], row)

    def span(self, letter: str, part: Value) -> tuple[Value, Value]:
        """Where a part's sum over `letter` starts, and its length. Only the outermost is split."""
        length = self.lengths[letter]
        if self.parts is _ONE or letter != self.product.summed[0]:
            return _ZERO, length
        each = _pieces(length, self.parts)
        return part * each, ops.minimum(each, length - part * each)

    def add_up(self, partials: Value) -> None:
        """Here the indices are plain, so an analysis can tell that no two iterations collide."""

        def element(*indices: Value) -> None:
            def trip(part: Value, total: Value) -> list[Value]:
                return [total + build.load(partials, [part + 1, *indices])]

            (total,) = build.for_(self.parts - 1, [build.load(partials, [0, *indices])], trip)
            place = dict(zip(self.order, indices, strict=True))
            self.output.add_to(at(place, self.terms[2]), total)

        build.parallel(self.extents(self.order), element)


def _pieces(length: Value, size: Value | int) -> Value:
    return (length + (size - 1)) // size


def _parallel(extents: Sequence[Value], body: build.Body) -> None:
    """Axes of length 1 are left out, so that the loop can fuse with one that lacks them."""
    kept = [axis for axis, length in enumerate(extents) if length is not _ONE] or [0]

    def iteration(*indices: Value) -> None:
        given = dict(zip(kept, indices, strict=True))
        body(*(given.get(axis, _ZERO) for axis in range(len(extents))))

    build.parallel([extents[axis] for axis in kept], iteration)
