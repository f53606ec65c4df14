"""`eigh` and `svd` of small matrices, with derivatives that survive repeated values.

The iteration that finds the factors is hidden from differentiation. Derivatives come from a Taylor
expansion of the order needed in `a - stop_gradient(a)`: that is zero, so it changes no value.

Turning both bases of an SVD alike takes a division by s[i] - s[j], and turning them apart one by
s[i] + s[j]. Where two values coincide the first turn is left out, and probes mark the place, so
that `probes` can take the limit of the quotient. A second derivative needs more, unless
the basis also diagonalises the direction of differentiation. Any basis of the values' plane will
do, so we then choose that one.

Where two singular values are both zero the second turn is left out as well. The two bases are then
free of each other, and we choose those of the direction's own SVD.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from unspool.ir import build, ops
from unspool.ir.core import FALSE, TRUE, Value
from unspool.stdlib.linalg import jacobi, matrices
from unspool.stdlib.linalg.matrices import Matrix
from unspool.stdlib.linalg.probes import Role

HIGHEST_ORDER = 2
_ROUNDINGS = 32  # That may have gone into two singular values which are meant to be zero.


def eigh(a: Matrix, order: int) -> tuple[Matrix, Matrix]:
    """Ascending eigenvalues, and eigenvectors as columns, of a symmetric matrix."""
    values, vectors = jacobi.eigen(matrices.apply(ops.stop_gradient, a))
    _sort(ops.lt, values, vectors)
    if order:
        vectors, values, _ = _Expansion(values, order, len(a), True).attach(a, vectors, vectors)
    return values, vectors


def svd(a: Matrix, order: int, columns: int) -> tuple[Matrix, Matrix, Matrix]:
    """(U, s, V), with s descending, of a matrix of so many `columns` that zeros make square."""
    values, left, right = jacobi.singular(matrices.apply(ops.stop_gradient, a))
    left *= matrices.apply(lambda value: ops.copysign(1.0, value), values)
    values = matrices.apply(ops.absolute, values)
    _sort(lambda x, y: x > y, values, left, right)
    if not order:
        return left, values, right
    return _Expansion(values, order, columns, symmetric=False).attach(a, left, right)


class _Ties(NamedTuple):
    repeated: Matrix  # The pairs of values that count as equal.
    null: Matrix  # Those of them that count as zero.
    apart: Value  # Whether probes are lost, so that other values have been moved apart.


@dataclass(frozen=True)
class _Expansion:
    values: Matrix
    order: int
    columns: int  # The values after so many are padding.
    symmetric: bool

    def attach(self, a: Matrix, left: Matrix, right: Matrix) -> tuple[Matrix, Matrix, Matrix]:
        """The factors of `a`, given those of `stop_gradient(a)`."""
        apart = ops.probe(self.values[0], Role.APART, 0.0) > 0.0
        repeated = self.repeated()
        null = self.null(repeated)
        shifts = self.separation(matrices.apply(lambda close: close & apart, repeated & ~null))
        separated = replace(self, values=self.values + shifts)
        tied = matrices.apply(lambda gap: ~apart | ops.eq(gap, 0.0), separated.gaps())
        return separated.factors(a, left, right, _Ties(repeated & tied | null, null, apart))

    def factors(
        self, a: Matrix, left: Matrix, right: Matrix, ties: _Ties
    ) -> tuple[Matrix, Matrix, Matrix]:
        change = left.T @ (a - matrices.apply(ops.stop_gradient, a)) @ right
        direction = left.T @ matrices.apply(ops.tangent, a) @ right if self.order > 1 else None
        rest, turn_left, turn_right = self.expand(change, ties)
        left, right = left + left @ turn_left, right + right @ turn_right
        if direction is not None:  # Only now, since the expansion starts from a diagonal matrix.
            u = v = basis = _alignment(direction, ties.repeated & ~ties.null)
            if not self.symmetric:
                u, v = (basis @ side for side in _null_alignment(direction, ties.null))
            # Values that only count as equal leave a little off the diagonal in the new basis.
            rest = u.T @ rest @ v + basis.T @ (basis * self.gaps())
            left, right = left @ u, right @ v
        turn_left, widening, turn_right = self.probes(rest, ties)
        values = self.values + rest.diagonal() + widening
        return left + left @ turn_left, values, right + right @ turn_right

    def probes(self, rest: Matrix, ties: _Ties) -> tuple[Matrix, Matrix, Matrix]:
        """Zeros that mark the turns that are left out, and the sums and gaps that divide them."""
        left = np.full_like(rest, build.zero(rest[0, 0].scalar))
        right, widening = left.copy(), left[0].copy()

        s = self.values + rest.diagonal()

        def mark(i: int, j: int, weight: Value, size: Value, is_alike: bool) -> None:
            size = size if self.order > 1 else build.zero(size.scalar)
            angle, gap = (ops.probe(weight, role, size) for role in (Role.ANGLE, Role.GAP))
            if not self.symmetric:
                # Zeros cannot be moved apart. If probes are lost, their vectors have no derivative.
                steep = ops.mulz(weight - ops.stop_gradient(weight), math.inf)
                angle += ops.select(ties.apart & ties.null[i, j], steep, 0.0)
            left[i, j] += angle
            right[i, j] += angle if is_alike else -angle
            widening[i] += gap
            widening[j] += -gap if is_alike else gap

        for i, j in combinations(range(len(rest)), 2):
            if j < self.columns:
                even = -0.25 * (rest[i, j] + rest[j, i])
                mark(i, j, ops.select(ties.repeated[i, j], even, 0.0), 0.5 * (s[i] - s[j]), True)
                if not self.symmetric:
                    odd = 0.25 * (rest[i, j] - rest[j, i])
                    mark(i, j, ops.select(ties.null[i, j], odd, 0.0), 0.5 * (s[i] + s[j]), False)
            elif i < self.columns:  # Only the left vector can turn into the padding.
                mark(i, j, ops.select(ties.null[i, j], -rest[j, i], 0.0), s[i], True)
            left[j, i], right[j, i] = -left[i, j], -right[i, j]
        for i in range(0 if self.symmetric else self.columns):
            # An exact zero would hide that infinity from what it multiplies.
            least = self.scale() * (self.eps**2 * (self.columns - i))
            widening[i] += ops.select(ties.apart & ties.null[i, i], least, 0.0)
        return left, widening, right

    def expand(self, change: Matrix, ties: _Ties) -> tuple[Matrix, Matrix, Matrix]:
        """(D, L, R) such that (I + L).T (diag(s) + change) (I + R) = diag(s) + D.

        Only the diagonal of D counts, and its symmetric part where values are repeated,
        and all of it where they are zero.
        """
        x, y, cancelled = self.turns(change, ties)
        if self.order == 1:
            return change, x, y
        # Written out in x and y, this would be a difference of terms in 1 / gap**2.
        midway = change - 0.5 * cancelled
        rest = midway @ y - x @ midway
        more_x, more_y, _ = self.turns(rest, ties)
        return change + rest, x + 0.5 * (x @ x) + more_x, y + 0.5 * (y @ y) + more_y

    def turns(self, error: Matrix, ties: _Ties) -> tuple[Matrix, Matrix, Matrix]:
        """Infinitesimal rotations of the two bases, and the part of `error` that they cancel."""
        s, repeated = self.values, ties.repeated
        even = _omitting(repeated, 0.5 * (error + error.T))
        alike = _antisymmetric(even, -self.gaps(), repeated)
        if self.symmetric:
            return alike, alike, even
        odd = _omitting(ties.null, 0.5 * (error - error.T))
        apart = _antisymmetric(odd, np.add.outer(s, s), ties.null)
        return alike + apart, alike - apart, even + odd

    @property
    def eps(self) -> float:
        return float(np.finfo(self.values[0].scalar.dtype).eps)

    def gaps(self) -> Matrix:
        gaps: Matrix = np.subtract.outer(self.values, self.values)
        return gaps

    def scale(self) -> Value:
        size = matrices.largest(self.values)
        return ops.select(size > 0.0, size, 1.0)

    def margin(self) -> Value:
        """Dividing by a smaller gap, once for each order, errs more than ignoring the gap does."""
        return self.scale() * math.pow(self.eps, 1 / (self.order + 1))

    def separation(self, repeated: Matrix) -> Matrix:
        """Shifts that separate repeated values, and keep their sum, their order and their sign."""
        s, margin = self.values, self.margin()
        shifts = np.full_like(s, build.zero(margin.scalar))
        for i, j in combinations(range(len(s)), 2):
            step = -margin if self.symmetric else ops.minimum(margin, s[j])
            step = ops.select(repeated[i, j], 0.25 * step, 0.0)
            shifts[i], shifts[j] = shifts[i] + step, shifts[j] - step
        return shifts

    def repeated(self) -> Matrix:
        s, margin = self.values, self.margin()
        close = matrices.apply(lambda gap: ops.absolute(gap) <= margin, s[1:] - s[:-1])
        if self.columns < len(s):
            close[self.columns - 1] = self.has_two_zeros()
        same = np.full((len(s), len(s)), TRUE)
        for i, j in combinations(range(len(s)), 2):
            same[i, j] = same[j, i] = np.bitwise_and.reduce(close[i:j])
        return same

    def has_two_zeros(self) -> Value:
        """Whether two singular values, not both of them padding, are zero up to rounding."""
        if self.symmetric or len(self.values) == 1:
            return FALSE
        place = min(self.columns, len(self.values) - 1)
        pair: Value = self.values[place - 1] + self.values[place]
        return pair <= matrices.largest(self.values) * (_ROUNDINGS * self.eps)

    def null(self, repeated: Matrix) -> Matrix:
        """The pairs among the singular values that count as such zeros, and the padding."""
        any_are = self.has_two_zeros()
        is_zero = matrices.apply(lambda is_last: is_last & any_are, repeated[-1])
        is_zero[self.columns :] = TRUE
        pairs: Matrix = np.bitwise_and.outer(is_zero, is_zero)
        return pairs


def _omitting(omitted: Matrix, a: Matrix) -> Matrix:
    return matrices.tabulate(a.shape, lambda *at: ops.select(omitted.item(at), 0.0, a.item(at)))


def _antisymmetric(numerator: Matrix, denominator: Matrix, omitted: Matrix) -> Matrix:
    turn = np.full_like(numerator, build.zero(numerator[0, 0].scalar))
    for i, j in combinations(range(len(turn)), 2):
        turn[i, j] = numerator[i, j] * ops.select(omitted[i, j], 0.0, 1.0 / denominator[i, j])
        turn[j, i] = -turn[i, j]
    return turn


def _alignment(direction: Matrix, free: Matrix) -> Matrix:
    """The rotation, within the planes that are `free`, that diagonalises `direction` there."""
    blocks = _omitting(~free, direction + direction.T)
    still = matrices.identity(direction[0, 0].scalar, len(free))
    if len(free) == 1:
        return still
    needed = matrices.largest(blocks[np.tril_indices(len(free), -1)]) > 0.0
    entries = build.if_(needed, lambda: [*jacobi.eigen(blocks)[1].flat], lambda: [*still.flat])
    return np.array(entries, object).reshape(free.shape)


def _null_alignment(direction: Matrix, null: Matrix) -> tuple[Matrix, Matrix]:
    """The singular vectors of `direction` within the `null` space. Other axes stay as they are."""
    block = _omitting(~null, direction)
    still = matrices.identity(direction[0, 0].scalar, len(null))

    def vectors() -> list[Value]:
        values, left, right = jacobi.singular(block)
        left *= matrices.apply(lambda value: ops.copysign(1.0, value), values)
        places = [*np.ndindex(null.shape)]
        return [
            ops.select(null[at], side[at], still[at]) for side in (left, right) for at in places
        ]

    entries = build.if_(matrices.largest(block) > 0.0, vectors, lambda: [*still.flat] * 2)
    left, right = np.array(entries, object).reshape(2, *null.shape)
    return left, right


def _sort(before: Callable[[Value, Value], Value], values: Matrix, *bases: Matrix) -> None:
    for end in reversed(range(len(values))):
        for i in range(end):
            misplaced = before(values[i + 1], values[i])
            for rows in (values, *(basis.T for basis in bases)):
                matrices.swap_if(misplaced, rows, i, i + 1)
