"""Gaussian elimination and the Cholesky factorisation, for matrices of any size."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.floating[Any]]


def solve(matrix: _Floats, right: _Floats) -> _Floats:
    """The x of matrix @ x = right, where both have two axes."""
    a, x = matrix.copy(), right.copy()
    size, columns = x.shape
    for k in range(size):
        pivot = k
        for i in range(k + 1, size):
            if abs(a[i, k]) > abs(a[pivot, k]):
                pivot = i
        if a[pivot, k] == 0:
            raise np.linalg.LinAlgError("Singular matrix")
        for j in range(k, size):
            a[k, j], a[pivot, j] = a[pivot, j], a[k, j]
        for j in range(columns):
            x[k, j], x[pivot, j] = x[pivot, j], x[k, j]
        for i in range(k + 1, size):
            factor = a[i, k] / a[k, k]
            for j in range(k + 1, size):
                a[i, j] -= factor * a[k, j]
            for j in range(columns):
                x[i, j] -= factor * x[k, j]
    for k in range(size - 1, -1, -1):
        for j in range(columns):
            rest = x[k, j]
            for i in range(k + 1, size):
                rest -= a[k, i] * x[i, j]
            x[k, j] = rest / a[k, k]
    return x


def cholesky(a: _Floats) -> _Floats:
    """The lower-triangular factor. Only the lower triangle of `a` is read."""
    size = len(a)
    factor = np.zeros_like(a)
    for j in range(size):
        for i in range(j, size):
            rest = a[i, j]
            for k in range(j):
                rest -= factor[i, k] * factor[j, k]
            if i == j and rest <= 0:
                raise np.linalg.LinAlgError("Matrix is not positive definite")
            factor[i, j] = np.sqrt(rest) if i == j else rest / factor[j, j]
    return factor


def determinant(matrix: _Floats) -> Any:
    """Pivoting on rows and columns drives any singularity into the last 2x2 corner.

    That corner's determinant is a polynomial, so the first two derivatives are right even then.
    """
    a = matrix.copy()
    size = len(a)
    product = np.ones((), a.dtype)[()]
    for k in range(size - 2):
        row, column = k, k
        for i in range(k, size):
            for j in range(k, size):
                if abs(a[i, j]) > abs(a[row, column]):
                    row, column = i, j
        for j in range(k, size):
            a[k, j], a[row, j] = a[row, j], a[k, j]
        for i in range(k, size):
            a[i, k], a[i, column] = a[i, column], a[i, k]
        product *= a[k, k] if (row == k) == (column == k) else -a[k, k]
        if a[k, k] != 0:
            for i in range(k + 1, size):
                factor = a[i, k] / a[k, k]
                for j in range(k + 1, size):
                    a[i, j] -= factor * a[k, j]
    if size > 1:
        product *= a[-2, -2] * a[-1, -1] - a[-2, -1] * a[-1, -2]
    elif size == 1:
        product *= a[0, 0]
    return product
