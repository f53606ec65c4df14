"""Jacobi's method for small eigenvalue and singular value problems. It is never differentiated."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import combinations

import numpy as np

from unspool.ir import build, ops
from unspool.ir.core import Value
from unspool.stdlib.linalg import matrices
from unspool.stdlib.linalg.matrices import Matrix

_MOST_SWEEPS = 30  # Convergence is quadratic: a 3x3 matrix takes about four.

_Rotation = tuple[Value, Value]  # A cosine and a sine.


def eigen(a: Matrix) -> tuple[Matrix, Matrix]:
    """(w, V) with a = V diag(w) V.T, for a symmetric matrix. The values are in no order."""
    values, vectors = _diagonalise(a, 1, _annul_symmetric)
    return values, vectors


def singular(a: Matrix) -> tuple[Matrix, Matrix, Matrix]:
    """(s, U, V) with a = U diag(s) V.T. U and V are rotations, so the values have any sign."""

    def annul(i: int, j: int, b: Matrix, u: Matrix, v: Matrix) -> None:
        symmetriser = _towards(b[i, i] + b[j, j], b[j, i] - b[i, j])
        for side in (b.T, u):
            _rotate_columns(side, i, j, symmetriser)
        _annul_symmetric(i, j, b, u, v)

    values, left, right = _diagonalise(a, 2, annul)
    return values, left, right


def _diagonalise(a: Matrix, bases: int, annul: Callable[..., None]) -> tuple[Matrix, ...]:
    """Sweep `annul(i, j, b, *bases)` over all pairs until b, which starts as `a`, is diagonal."""
    size, element = len(a), a[0, 0].scalar
    if size == 1:
        return a[0].copy(), *(matrices.identity(element, 1) for _ in range(bases))
    limits = np.finfo(element.dtype)
    # A power of two keeps squares in range and changes no digit.
    shift = ops.exponent(ops.maximum(matrices.largest(a), float(limits.tiny)))
    scaled = matrices.apply(lambda entry: ops.ldexp(entry, -shift), a)

    def unpack(carried: Sequence[Value]) -> Matrix:
        return np.array(carried, object).reshape(1 + bases, size, size)

    def sweep(_: Value, *carried: Value) -> Sequence[Value]:
        state = unpack(carried)
        for i, j in combinations(range(size), 2):
            annul(i, j, *state)
        rest = state[0][~np.eye(size, dtype=bool)]
        return (~(matrices.largest(rest) > float(limits.eps) / 4), *state.flat)

    start = np.array([scaled, *[matrices.identity(element, size)] * bases])
    _, *carried = build.loop(_MOST_SWEEPS, list(start.flat), sweep)
    b, *vectors = unpack(carried)
    return (matrices.apply(lambda entry: ops.ldexp(entry, shift), b.diagonal()), *vectors)


def _annul_symmetric(i: int, j: int, b: Matrix, *bases: Matrix) -> None:
    """Make b[i, j] and b[j, i], which are equal, zero by the smaller of the two rotations."""
    off, half = b[i, j], 0.5 * (b[i, i] - b[j, j])
    run = half + ops.copysign(ops.sqrt(half * half + off * off), half)
    tangent = ops.select(ops.absolute(run) > _negligible(off), off / run, 0.0)
    cosine = 1.0 / ops.sqrt(1.0 + tangent * tangent)
    diagonal = b[i, i] + tangent * off, b[j, j] - tangent * off
    for side in (b, b.T, *bases):
        _rotate_columns(side, i, j, (cosine, cosine * tangent))
    b[i, i], b[j, j] = diagonal
    b[i, j] = b[j, i] = build.zero(off.scalar)


def _towards(x: Value, y: Value) -> _Rotation:
    length = ops.sqrt(x * x + y * y)
    null = length < _negligible(x)
    return ops.select(null, 1.0, x / length), ops.select(null, 0.0, y / length)


def _negligible(like: Value) -> float:
    """Far below the rounding of a scaled matrix, yet with a square that does not underflow."""
    return float(np.finfo(like.scalar.dtype).eps) ** 2


def _rotate_columns(a: Matrix, i: int, j: int, rotation: _Rotation) -> None:
    cosine, sine = rotation
    a[:, i], a[:, j] = a[:, i] * cosine + a[:, j] * sine, a[:, j] * cosine - a[:, i] * sine
