"""Polynomials: NumPy's old functions, highest power first, and the series of `np.polynomial`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev, hermite, hermite_e, laguerre, legendre, polynomial

from unspool.frontend.library.broadcasting import stacked
from unspool.frontend.library.operands import as_literal
from unspool.frontend.library.registry import composes, implements
from unspool.frontend.symbolic.context import Context
from unspool.frontend.symbolic.values import Object, Operand
from unspool.stdlib.searching import as_table, at_each
from unspool.stdlib.sparse.structs import is_differentiated


def _horner(coefficients: Any, x: Any) -> Any:
    total = np.result_type(coefficients, x).type(0)
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


@implements(np.polyval)
def _polyval(cx: Context, p: Object, x: Object) -> Operand:
    return at_each(cx, _horner, [as_table(cx, p)], x)


@composes(polynomial.polyval)
def _power_series(x: Any, c: Any) -> Any:
    return np.polyval(np.atleast_1d(c)[::-1] * 1.0, x)


def _aligned(a1: Any, a2: Any) -> tuple[Any, Any]:
    p, q = np.atleast_1d(a1), np.atleast_1d(a2)
    return np.pad(p, (max(len(q) - len(p), 0), 0)), np.pad(q, (max(len(p) - len(q), 0), 0))


@composes(np.polyadd)
def _polyadd(a1: Any, a2: Any) -> Any:
    return np.add(*_aligned(a1, a2))


@composes(np.polysub)
def _polysub(a1: Any, a2: Any) -> Any:
    return np.subtract(*_aligned(a1, a2))


def _trimmed(p: Any) -> Any:
    """Without its leading zeros, unless they may have a slope."""
    if is_differentiated() and p.dtype.kind in "fc":
        return p
    return p[np.argmax(np.append(p[:-1] != 0, True)) :]


@composes(np.polymul)
def _polymul(a1: Any, a2: Any) -> Any:
    return np.convolve(_trimmed(np.atleast_1d(a1)), _trimmed(np.atleast_1d(a2)))


@composes(np.polyder)
def _polyder(p: Any, m: Any = 1) -> Any:
    if m < 0:
        raise ValueError("the order of a derivative must not be negative")
    found = np.asarray(p) * np.ones(len(p), np.int64)
    for _ in range(m):
        found = found[:-1] * np.arange(len(found) - 1, 0, -1)
    return found


@composes(np.polyint)
def _polyint(p: Any, *, k: Any = 0) -> Any:
    return np.append(np.asarray(p) / np.arange(len(p), 0, -1), k)


def _fitted(basis: Any, y: Any, w: Any) -> Any:
    """Least squares, with the columns scaled to one length, as NumPy does it."""
    values = np.asarray(y) * 1.0
    if w is not None:
        basis, values = basis * np.asarray(w)[:, None], (values.T * w).T
    lengths = np.sqrt(np.sum(basis * basis, axis=0))
    lengths = np.where(lengths == 0, 1, lengths)
    cutoff = len(basis) * np.finfo(basis.dtype).eps
    return (np.linalg.lstsq(basis / lengths, values, cutoff)[0].T / lengths).T


@composes(np.polyfit)
def _polyfit(x: Any, y: Any, deg: Any, *, w: Any = None) -> Any:
    return _fitted(np.vander(np.asarray(x) * 1.0, deg + 1), y, w)


# Each family's P(k + 1), from k, x, P(k) and P(k - 1), where P(0) = 1 and P(-1) = 0.
def _next_power(k: Any, x: Any, now: Any, before: Any) -> Any:
    return x * now


def _next_chebyshev(k: Any, x: Any, now: Any, before: Any) -> Any:
    return (2 if k else 1) * x * now - before


def _next_legendre(k: Any, x: Any, now: Any, before: Any) -> Any:
    return ((2 * k + 1) * x * now - k * before) / (k + 1)


def _next_hermite(k: Any, x: Any, now: Any, before: Any) -> Any:
    return 2 * (x * now - k * before)


def _next_hermite_e(k: Any, x: Any, now: Any, before: Any) -> Any:
    return x * now - k * before


def _next_laguerre(k: Any, x: Any, now: Any, before: Any) -> Any:
    return ((2 * k + 1 - x) * now - k * before) / (k + 1)


def _series(following: Any, coefficients: Any, x: Any) -> Any:
    number = np.result_type(coefficients, x, 1.0).type
    total, now, before = number(0), number(1), number(0)
    for k, coefficient in enumerate(coefficients):
        total += coefficient * now
        now, before = following(k, number(x), now, before), now
    return total


def _value(following: Callable[..., Any], cx: Context, x: Object, c: Object) -> Operand:
    return at_each(cx, _series, [following, as_table(cx, c)], x)


def _basis(following: Any, x: Any, deg: Any) -> Any:
    if deg < 0:
        raise ValueError("the degree must not be negative")
    points = np.atleast_1d(x) * 1.0
    rows = np.ones((deg + 1, *points.shape), points.dtype)
    for k in range(deg):
        rows[k + 1] = following(k, points, rows[k], np.where(k > 0, rows[max(k - 1, 0)], 0))
    return np.moveaxis(rows, 0, -1)


def _fit(following: Any, x: Any, y: Any, deg: Any, *, w: Any = None) -> Any:
    return _fitted(_basis(following, x, deg), y, w)


def _quadrature(rule: Callable[[int], Any], cx: Context, deg: Object) -> Object:
    """NumPy finds the nodes and the weights while compiling."""
    count = as_literal(cx, deg, "the number of nodes")
    if count < 1:
        raise cx.error("a quadrature needs at least one node", "pass a positive number")
    return tuple(stacked(cx, numbers.tolist()) for numbers in rule(count))


for _module, _prefix, _following in (
    (polynomial, "poly", _next_power),
    (chebyshev, "cheb", _next_chebyshev),
    (legendre, "leg", _next_legendre),
    (hermite, "herm", _next_hermite),
    (hermite_e, "herme", _next_hermite_e),
    (laguerre, "lag", _next_laguerre),
):
    for _suffix, _source in (("vander", _basis), ("fit", _fit)):
        composes(getattr(_module, _prefix + _suffix))(functools.partial(_source, _following))
    if _module is not polynomial:
        implements(getattr(_module, f"{_prefix}val"))(functools.partial(_value, _following))
        _rule = getattr(_module, f"{_prefix}gauss")
        implements(_rule)(functools.partial(_quadrature, _rule))
