"""The matrix product, as a tensor contraction of two operands in Einstein's notation.

    out[b, i, j] = sum over k of x[b, i, k] * y[k, j]        Contraction("bik,kj->bij")

Its derivatives are contractions too, with the same letters in other places.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from unspool.ir import build, ops
from unspool.ir.array_ops.operation import ArrayOperation, Derivatives, Windows
from unspool.ir.array_ops.windows import Window
from unspool.ir.build import Values
from unspool.ir.core import Const, Primitive, Value, is_const
from unspool.ir.types import Scalar

Place = Mapping[str, Value]  # An index for each letter.


@dataclass(frozen=True)
class Contraction(ArrayOperation):
    """Each letter stands in two or three of the three terms, and at most once in each.

    In a derivative the elements are multiplied by `mulz` or `mulzz`, as scalars are.
    """

    subscripts: str
    times: Primitive = ops.mul
    adds: bool = False
    by_blas: bool = field(default=False, repr=False)  # Lowering leaves it to the back end.
    # A hint for loop fission: it made many multiplications in the call that was traced.
    is_heavy: bool = False
    by_groups: bool = field(default=False, repr=False)  # As `by_blas`, for a GPU.

    @property
    def terms(self) -> list[str]:
        return self.subscripts.replace("->", ",").split(",")

    @property
    def summed(self) -> str:
        left, _, out = self.terms
        return "".join(letter for letter in left if letter not in out)

    def lengths(self, inputs: Windows) -> dict[str, Value]:
        found: dict[str, Value] = {}
        for term, window in zip(self.terms, inputs, strict=False):
            for letter, length in zip(term, window.shape, strict=True):
                if not isinstance(found.get(letter), Const):
                    found[letter] = length
        return found

    def order(self, output: Window) -> list[str]:
        """The letters of the output, ending with any along which it is contiguous."""
        steps = dict(zip(self.terms[2], output.steps, strict=True))
        return sorted(steps, key=lambda letter: is_const(steps[letter][-1], 1))

    def groups(self, letters: Sequence[str]) -> tuple[list[str], list[str], list[str]]:
        """Of these letters of the output: the rows, the columns, and the batch."""
        left, right, _ = self.terms
        rows, columns = ([c for c in letters if c not in other] for other in (right, left))
        return rows, columns, [c for c in letters if c in left and c in right]

    def shapes(self, inputs: Windows) -> Sequence[tuple[Scalar, Values]]:
        lengths = self.lengths(inputs)
        return [(inputs[0].element, tuple(lengths[letter] for letter in self.terms[2]))]

    def filling(self) -> Contraction:
        return replace(self, adds=False) if self.adds else self

    def numpy(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        left, right, out = self.terms
        every = out + self.summed
        x, y = (
            np.einsum(f"{term}->{''.join(c for c in every if c in term)}", array)[
                tuple(slice(None) if c in term else None for c in every)
            ]
            for term, array in zip((left, right), inputs, strict=True)
        )
        zero = (x == 0) & (self.times in ops.ZERO_WINS) | (y == 0) & (self.times is ops.mulzz)
        return [np.where(zero, 0, x * y).sum(tuple(range(len(out), len(every))))]

    def body(self, inputs: Windows, outputs: Windows, in_kernel: bool) -> None:
        (output,), lengths = outputs, self.lengths(inputs)
        order = self.order(output)

        def total(place: Place, letters: str) -> Value:
            if not letters:
                x, y = (w.load(at(place, t)) for w, t in zip(inputs, self.terms, strict=False))
                return self.times(x, y)

            def trip(k: Value, so_far: Value) -> list[Value]:
                return [so_far + total({**place, letters[0]: k}, letters[1:])]

            return build.for_(lengths[letters[0]], [build.zero(output.element)], trip)[0]

        def element(*indices: Value) -> None:
            place = dict(zip(order, indices, strict=True))
            write = output.add_to if self.adds else output.store
            write(at(place, self.terms[2]), total(place, self.summed))

        build.each([lengths[letter] for letter in order], element, in_kernel)

    def forward(
        self, inputs: Windows, outputs: Windows, tangents: Derivatives, into: Derivatives
    ) -> None:
        (x, y), (dx, dy) = inputs, tangents
        product = Contraction(self.subscripts, ops.mulzz, adds=True)
        for left, right in ((dx, y), (x, dy)):
            if left and right and into[0]:
                product.emit([left, right], [into[0]])

    def transpose(
        self, inputs: Windows, outputs: Windows, cotangents: Derivatives, into: Derivatives
    ) -> None:
        left, right, out = self.terms
        (x, y), (g,), (dx, dy) = inputs, cotangents, into
        # If an input is a derivative itself, its zeros go on winning.
        times = ops.mulz if self.times is ops.mul else ops.mulzz
        if g and dx:
            Contraction(f"{out},{right}->{left}", times, adds=True).emit([g, y], [dx])
        if g and dy:
            Contraction(f"{out},{left}->{right}", times, adds=True).emit([g, x], [dy])


def at(place: Place, term: Sequence[str]) -> list[Value]:
    return [place[letter] for letter in term]
