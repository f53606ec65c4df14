"""`eigh` and `svd` of small matrices, with derivatives that survive repeated values.

The iteration that finds the factors is hidden from differentiation. Derivatives come from a Taylor
expansion, to second order, in `a - stop_gradient(a)`: that is zero, so it changes no value.

Turning both bases of an SVD alike takes a division by s[i] - s[j], and turning them apart one by
s[i] + s[j]. Where two values coincide the first turn is left out: any basis of their plane will do,
and neither `U @ Vt` nor a symmetric function of the values depends on it to first order. To second
order they do, unless the basis also diagonalises the change of the matrix. So in forward mode,
which knows that change, we choose such a basis.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import numpy as np

from unspool.frontend.library import jacobi, matrices
from unspool.frontend.library.matrices import Matrix
from unspool.ir import build, ops
from unspool.ir.core import TRUE, Value


class Singular(NamedTuple):
    left: Matrix
    values: Matrix
    right: Matrix
    polar: Matrix  # left @ right.T, free of the terms that would only cancel.


def eigh(a: Matrix) -> tuple[Matrix, Matrix]:
    """Ascending eigenvalues, and eigenvectors as columns, of a symmetric matrix."""
    values, vectors = jacobi.eigen(matrices.apply(ops.stop_gradient, a))
    _sort(ops.lt, values, vectors)
    repeated = _repeated(values)
    vectors = vectors @ _alignment(vectors.T @ _direction(a) @ vectors, repeated)
    change = vectors.T @ _change(a) @ vectors

    def turns(error: Matrix) -> tuple[Matrix, Matrix]:
        turn = _turn_alike(error, values, repeated)
        return turn, turn

    shift, turn, _ = _expand(values, change, turns)
    return values + shift, vectors + vectors @ turn


def svd(a: Matrix) -> Singular:
    """The factors of a square matrix, with the singular values descending."""
    values, left, right = jacobi.singular(matrices.apply(ops.stop_gradient, a))
    left *= matrices.apply(lambda value: ops.copysign(1.0, value), values)
    values = matrices.apply(ops.absolute, values)
    _sort(lambda x, y: x > y, values, left, right)
    repeated = _repeated(values)
    null = matrices.apply(lambda total: total <= _rounding(values), np.add.outer(values, values))
    free = repeated & matrices.apply(ops.not_, null)
    alignment = _alignment(left.T @ _direction(a) @ right, free)
    left, right = left @ alignment, right @ alignment
    change = left.T @ _change(a) @ right

    def apart(error: Matrix) -> Matrix:
        return _antisymmetric(error - error.T, 2.0 * np.add.outer(values, values), null)

    def turns(error: Matrix) -> tuple[Matrix, Matrix]:
        alike, opposed = _turn_alike(error, values, repeated), apart(error)
        return alike + opposed, alike - opposed

    shift, turn_left, turn_right = _expand(values, change, turns)
    _, half, _ = _expand(values, change, lambda error: (apart(error), -apart(error)))
    return Singular(
        left + left @ turn_left,
        values + shift,
        right + right @ turn_right,
        (left + left @ (2.0 * half + half @ half)) @ right.T,
    )


def _change(a: Matrix) -> Matrix:
    return a - matrices.apply(ops.stop_gradient, a)


def _direction(a: Matrix) -> Matrix:
    return matrices.apply(ops.tangent, a)


def _expand(
    values: Matrix, change: Matrix, turns: Callable[[Matrix], tuple[Matrix, Matrix]]
) -> tuple[Matrix, Matrix, Matrix]:
    """(d, L, R) such that (I + L).T (diag(values) + change) (I + R) = diag(values + d).

    `turns(error)` gives the infinitesimal rotations that cancel an error off the diagonal.
    """
    x, y = turns(change)
    bend_x, bend_y = 0.5 * (x @ x), 0.5 * (y @ y)
    rest = change @ y - x @ change - (x * values) @ y + bend_x * values + values[:, None] * bend_y
    more_x, more_y = turns(rest)
    return change.diagonal() + rest.diagonal(), x + bend_x + more_x, y + bend_y + more_y


def _turn_alike(error: Matrix, values: Matrix, repeated: Matrix) -> Matrix:
    return _antisymmetric(error + error.T, -2.0 * np.subtract.outer(values, values), repeated)


def _antisymmetric(numerator: Matrix, denominator: Matrix, omitted: Matrix) -> Matrix:
    turn = np.full_like(numerator, build.zero(numerator[0, 0].scalar))
    for i, j in combinations(range(len(turn)), 2):
        turn[i, j] = numerator[i, j] * ops.select(omitted[i, j], 0.0, 1.0 / denominator[i, j])
        turn[j, i] = -turn[i, j]
    return turn


def _rounding(values: Matrix) -> Value:
    return matrices.largest(values) * (4 * float(np.finfo(values[0].scalar.dtype).eps))


def _repeated(values: Matrix) -> Matrix:
    """Which sorted values count as one: dividing by a smaller gap would lose half the digits."""
    margin = matrices.largest(values) * (math.sqrt(np.finfo(values[0].scalar.dtype).eps) / 2)
    close = matrices.apply(lambda gap: ops.absolute(gap) <= margin, values[1:] - values[:-1])
    same = np.full((len(values),) * 2, TRUE)
    for i, j in combinations(range(len(values)), 2):
        same[i, j] = same[j, i] = np.bitwise_and.reduce(close[i:j])
    return same


def _alignment(direction: Matrix, free: Matrix) -> Matrix:
    """The rotation, within the planes that are `free`, that diagonalises `direction` there."""
    symmetric = direction + direction.T
    blocks = np.frompyfunc(ops.select, 3, 1)(free, symmetric, 0.0)
    still = matrices.identity(direction[0, 0].scalar, len(free))
    needed = matrices.largest(blocks) > 0.0
    entries = build.if_(needed, lambda: [*jacobi.eigen(blocks)[1].flat], lambda: [*still.flat])
    return np.array(entries, object).reshape(free.shape)


def _sort(before: Callable[[Value, Value], Value], values: Matrix, *bases: Matrix) -> None:
    for end in reversed(range(len(values))):
        for i in range(end):
            misplaced = before(values[i + 1], values[i])
            for rows in (values, *(basis.T for basis in bases)):
                matrices.swap_if(misplaced, rows, i, i + 1)
