"""`eigh` and `svd` of small matrices, with derivatives that survive repeated values.

The iteration that finds the factors is hidden from differentiation. Derivatives come from a Taylor
expansion of the order needed in `a - stop_gradient(a)`: that is zero, so it changes no value.

Turning both bases of an SVD alike takes a division by s[i] - s[j], and turning them apart one by
s[i] + s[j]. Where two values coincide the first turn is left out: any basis of their plane will do,
and neither `U @ Vt` nor the slope of a symmetric function of the values depends on it. Other things
do, unless the basis also diagonalises the change of the matrix. So in forward mode, which knows
that change, we choose such a basis.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from unspool.frontend.library import jacobi, matrices
from unspool.frontend.library.matrices import Matrix
from unspool.ir import build, ops
from unspool.ir.core import TRUE, Value

HIGHEST_ORDER = 2


def eigh(a: Matrix, order: int) -> tuple[Matrix, Matrix]:
    """Ascending eigenvalues, and eigenvectors as columns, of a symmetric matrix."""
    values, vectors = jacobi.eigen(matrices.apply(ops.stop_gradient, a))
    _sort(ops.lt, values, vectors)
    if order:
        vectors, values, _ = _Expansion(values, order, symmetric=True).attach(a, vectors, vectors)
    return values, vectors


def svd(a: Matrix, order: int) -> tuple[Matrix, Matrix, Matrix]:
    """(U, s, V) of a square matrix, with the singular values descending."""
    values, left, right = jacobi.singular(matrices.apply(ops.stop_gradient, a))
    left *= matrices.apply(lambda value: ops.copysign(1.0, value), values)
    values = matrices.apply(ops.absolute, values)
    _sort(lambda x, y: x > y, values, left, right)
    if not order:
        return left, values, right
    return _Expansion(values, order, symmetric=False).attach(a, left, right)


@dataclass(frozen=True)
class _Expansion:
    values: Matrix
    order: int
    symmetric: bool

    def attach(self, a: Matrix, left: Matrix, right: Matrix) -> tuple[Matrix, Matrix, Matrix]:
        """The factors of `a`, given those of `stop_gradient(a)`."""
        repeated = self.repeated(1)
        free = repeated if self.symmetric else repeated & ~self.null()
        alignment = _alignment(left.T @ matrices.apply(ops.tangent, a) @ right, free)
        left, right = left @ alignment, right @ alignment
        change = left.T @ (a - matrices.apply(ops.stop_gradient, a)) @ right
        shift, turn_left, turn_right = self.expand(change, repeated)
        if self.order > 1:  # The vectors are divided by each gap twice, and the values once.
            _, turn_left, turn_right = self.expand(change, self.repeated(2))
        return left + left @ turn_left, self.values + shift, right + right @ turn_right

    def expand(self, change: Matrix, repeated: Matrix) -> tuple[Matrix, Matrix, Matrix]:
        """(d, L, R) such that (I + L).T (diag(s) + change) (I + R) = diag(s + d)."""
        x, y, cancelled = self.turns(change, repeated)
        if self.order == 1:
            return change.diagonal(), x, y
        # Written out in x and y, this would be a difference of terms in 1 / gap**2.
        midway = change - 0.5 * cancelled
        rest = midway @ y - x @ midway
        more_x, more_y, _ = self.turns(rest, repeated)
        shift = change.diagonal() + rest.diagonal()
        return shift, x + 0.5 * (x @ x) + more_x, y + 0.5 * (y @ y) + more_y

    def turns(self, error: Matrix, repeated: Matrix) -> tuple[Matrix, Matrix, Matrix]:
        """Infinitesimal rotations of the two bases, and the part of `error` that they cancel."""
        s = self.values
        even = _omitting(repeated, 0.5 * (error + error.T))
        alike = _antisymmetric(even, -np.subtract.outer(s, s), repeated)
        if self.symmetric:
            return alike, alike, even
        odd = _omitting(self.null(), 0.5 * (error - error.T))
        apart = _antisymmetric(odd, np.add.outer(s, s), self.null())
        return alike + apart, alike - apart, even + odd

    @property
    def eps(self) -> float:
        return float(np.finfo(self.values[0].scalar.dtype).eps)

    def repeated(self, divisions: int) -> Matrix:
        """Which values count as one: taking them so errs less than dividing by their gap would."""
        s = self.values
        margin = matrices.largest(s) * self.eps ** (1 / (divisions + 1))
        close = matrices.apply(lambda gap: ops.absolute(gap) <= margin, s[1:] - s[:-1])
        same = np.full((len(s), len(s)), TRUE)
        for i, j in combinations(range(len(s)), 2):
            same[i, j] = same[j, i] = np.bitwise_and.reduce(close[i:j])
        return same

    def null(self) -> Matrix:
        """The pairs of singular values that are both zero, up to rounding."""
        rounding = matrices.largest(self.values) * (4 * self.eps)
        return matrices.apply(lambda s: s <= rounding, np.add.outer(self.values, self.values))


def _omitting(omitted: Matrix, a: Matrix) -> Matrix:
    kept: Matrix = np.frompyfunc(ops.select, 3, 1)(omitted, 0.0, a)
    return kept


def _antisymmetric(numerator: Matrix, denominator: Matrix, omitted: Matrix) -> Matrix:
    turn = np.full_like(numerator, build.zero(numerator[0, 0].scalar))
    for i, j in combinations(range(len(turn)), 2):
        turn[i, j] = numerator[i, j] * ops.select(omitted[i, j], 0.0, 1.0 / denominator[i, j])
        turn[j, i] = -turn[i, j]
    return turn


def _alignment(direction: Matrix, free: Matrix) -> Matrix:
    """The rotation, within the planes that are `free`, that diagonalises `direction` there."""
    blocks = _omitting(~free, direction + direction.T)
    element = direction[0, 0].scalar
    still = matrices.identity(element, len(free))
    needed = matrices.largest(np.where(np.eye(len(free)), build.zero(element), blocks)) > 0.0
    entries = build.if_(needed, lambda: [*jacobi.eigen(blocks)[1].flat], lambda: [*still.flat])
    return np.array(entries, object).reshape(free.shape)


def _sort(before: Callable[[Value, Value], Value], values: Matrix, *bases: Matrix) -> None:
    for end in reversed(range(len(values))):
        for i in range(end):
            misplaced = before(values[i + 1], values[i])
            for rows in (values, *(basis.T for basis in bases)):
                matrices.swap_if(misplaced, rows, i, i + 1)
