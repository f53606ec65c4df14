"""The QR factorisation and `slogdet`, for matrices of any size."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from unspool.frontend.library.registry import composes
from unspool.language import parallel


class SlogdetResult(NamedTuple):
    sign: Any
    logabsdet: Any


class QRResult(NamedTuple):
    Q: Any
    R: Any


def _sign_and_logarithm(matrix: Any) -> Any:
    a = matrix * 1.0
    sign, total = a.dtype.type(1), a.dtype.type(0)
    for k in range(len(a)):
        pivot = k
        for i in range(k + 1, len(a)):
            if abs(a[i, k]) > abs(a[pivot, k]):
                pivot = i
        for j in range(k, len(a)):
            a[k, j], a[pivot, j] = a[pivot, j], a[k, j]
        if a[k, k] == 0:
            return a.dtype.type(0), a.dtype.type(-np.inf)
        sign *= np.sign(a[k, k] if pivot == k else -a[k, k])
        total += np.log(abs(a[k, k]))
        for i in range(k + 1, len(a)):
            factor = a[i, k] / a[k, k]
            for j in range(k + 1, len(a)):
                a[i, j] -= factor * a[k, j]
    return sign, total


@composes(np.linalg.slogdet)
def _slogdet(a: Any) -> Any:
    stack = np.asarray(a)
    if stack.ndim < 2 or stack.shape[-1] != stack.shape[-2]:
        raise np.linalg.LinAlgError("Last 2 dimensions of the array must be square")
    if stack.ndim == 2:
        return SlogdetResult(*_sign_and_logarithm(stack))
    signs = np.empty(stack.shape[:-2], np.result_type(stack, 1.0))
    totals = np.empty_like(signs)
    for place in parallel(signs.shape):
        signs[place], totals[place] = _sign_and_logarithm(stack[place])
    return SlogdetResult(signs, totals)


@composes(np.linalg.qr)
def _qr(a: Any) -> Any:
    """By Householder's reflections, with LAPACK's signs."""
    r = np.asarray(a) * 1.0
    rows, columns = r.shape
    rank = min(rows, columns)
    mirrors, flips = np.zeros((rank, rows), r.dtype), np.ones(rank, r.dtype)
    for k in range(min(rank, rows - 1)):
        v = mirrors[k, k:]
        v[:] = r[k:, k]
        if np.any(v):
            # LAPACK skips a column that is done. To reflect it and flip it back is differentiable.
            flips[k] = 1 if np.any(v[1:]) else -1
            v[0] += np.copysign(np.linalg.norm(v), v[0])
            v /= np.linalg.norm(v)
            r[k:, k:] -= 2 * np.outer(v, v @ r[k:, k:])
    q = np.eye(rows, rank, dtype=r.dtype)
    for v in mirrors[::-1]:
        q -= 2 * np.outer(v, v @ q)
    return QRResult(q * flips, np.triu(r[:rank]) * flips[:, None])
