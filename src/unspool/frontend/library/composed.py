"""Functions that are simplest to write in the language itself. They are inlined as helpers are."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from unspool.frontend.context import Context
from unspool.frontend.library.broadcasting import as_array, elementwise
from unspool.frontend.library.registry import implements
from unspool.frontend.values import Number, Object
from unspool.language import parallel

_Source = Callable[..., Any]


def _stands_for(*functions: object, method: str | None = None) -> Callable[[_Source], _Source]:
    def register(source: _Source) -> _Source:
        def implementation(cx: Context, /, *args: Object, **kwargs: Object) -> Object:
            return cx.call(source, *args, **kwargs)

        implements(*functions, method=method, like=source)(implementation)
        return source

    return register


@_stands_for(math.fsum)
def _fsum(seq: Any, /) -> Any:
    return float(sum(seq))


@_stands_for(math.dist)
def _dist(p: Any, q: Any, /) -> Any:
    if len(p) != len(q):
        raise ValueError("both points must have the same number of dimensions")
    return float(np.linalg.norm(np.subtract(p, q)))


@_stands_for(np.array_equal)
def _array_equal(a1: Any, a2: Any) -> Any:
    return np.shape(a1) == np.shape(a2) and bool(np.all(np.equal(a1, a2)))


@_stands_for(np.ptp)
def _ptp(a: Any, axis: Any = None) -> Any:
    return np.max(a, axis) - np.min(a, axis)


@_stands_for(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None) -> Any:
    if weights is None:
        return np.mean(a, axis)
    if np.ndim(weights) == 1 and axis is not None:
        return np.moveaxis(a, axis, -1) @ weights / np.sum(weights)
    if np.shape(weights) != np.shape(a):
        raise ValueError("the weights must have the shape of the array, or of its `axis`")
    return np.sum(np.multiply(a, weights), axis) / np.sum(weights, axis)


@_stands_for(np.copyto)
def _copyto(dst: Any, src: Any) -> None:
    dst[...] = src


@_stands_for(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    x, y = np.asarray(a), np.asarray(v)
    short, long = min(len(x), len(y)), max(len(x), len(y))
    if short == 0 or mode not in ("full", "same", "valid"):
        raise ValueError("np.convolve takes vectors that are not empty, and one of its three modes")
    skipped = 0 if mode == "full" else short - 1 if mode == "valid" else (short - 1) // 2
    count = long if mode == "same" else long + short - 1 - 2 * skipped
    out = np.zeros(count, (x[0] * y[0]).dtype)
    for i in parallel(count):
        n = i + skipped
        for k in range(max(0, n - len(x) + 1), min(len(y), n + 1)):
            out[i] += x[n - k] * y[k]
    return out


@_stands_for(np.bincount)
def _bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    if np.any(x < 0) or (weights is not None and len(weights) != len(x)):
        raise ValueError("np.bincount takes no negative bin, and one weight for each")
    size = max(int(x.max()) + 1 if len(x) else 0, minlength)
    counts = np.zeros(size, np.int64) if weights is None else np.zeros(size)
    np.add.at(counts, x, 1 if weights is None else weights)
    return counts


def _precedes(a: Any, b: Any) -> Any:
    """NumPy's order, in which NaN is last."""
    return a < b or (np.isnan(b) and not np.isnan(a))


@_stands_for(np.argsort, method="argsort")
def _argsort(a: Any) -> Any:
    """A heap sort. Ties are settled by position, which makes it stable."""
    keys = np.asarray(a)
    (size,) = keys.shape
    order = np.arange(size)

    def before(i: Any, j: Any) -> Any:
        return _precedes(keys[i], keys[j]) or (i < j and not _precedes(keys[j], keys[i]))

    for step in range(size + size // 2 - 1, 0, -1):
        parent, end = max(step - size, 0), min(step, size)
        if step < size:
            order[0], order[end] = order[end], order[0]
        while 2 * parent + 1 < end:
            child = 2 * parent + 1
            if child + 1 < end and before(order[child], order[child + 1]):
                child += 1
            if before(order[child], order[parent]):
                break
            order[parent], order[child] = order[child], order[parent]
            parent = child
    return order


@_stands_for(np.sort)
def _sort(a: Any) -> Any:
    return np.asarray(a)[_argsort(a)]


def _insertion_point(table: Any, right: bool, value: Any) -> Any:
    low, high = 0, len(table)
    while low < high:
        middle = (low + high) >> 1
        passed = not _precedes(value, table[middle]) if right else _precedes(table[middle], value)
        low, high = (middle + 1, high) if passed else (low, middle)
    return low


def _interpolated(xp: Any, fp: Any, x: Any) -> Any:
    if len(xp) != len(fp) or len(xp) == 0:
        raise ValueError("np.interp takes as many values as points, and at least one")
    k = _insertion_point(xp, True, x)
    if np.isnan(x):
        return x * 1.0
    if k == 0 or k == len(xp):
        return fp[max(k - 1, 0)] * 1.0
    return fp[k - 1] + (x - xp[k - 1]) * ((fp[k] * 1.0 - fp[k - 1]) / (xp[k] - xp[k - 1]))


def _horner(coefficients: Any, x: Any) -> Any:
    total = np.result_type(coefficients, x).type(0)
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


def _at_each(cx: Context, source: _Source, tables: list[Object], x: Object) -> Object:
    """`source(*tables, number)` for each number in `x`."""

    def rule(cx: Context, number: Number) -> Number:
        return Number(cx.call(source, *tables, number).value)

    return cx.force(elementwise(cx, rule, x))


def _table(cx: Context, thing: Object) -> Object:
    table = cx.force(as_array(cx, thing))
    if table.rank != 1:
        raise cx.misuse(thing, "the table must have one axis", "pass one row of it")
    return table


@implements(np.searchsorted, method="searchsorted")
def _searchsorted(cx: Context, a: Object, v: Object, side: Object = "left") -> Object:
    if side not in ("left", "right"):
        raise cx.error("`side` must be 'left' or 'right'", "write it as a literal")
    return _at_each(cx, _insertion_point, [_table(cx, a), cx.literal(side == "right")], v)


@implements(np.interp)
def _interp(cx: Context, x: Object, xp: Object, fp: Object) -> Object:
    return _at_each(cx, _interpolated, [_table(cx, xp), _table(cx, fp)], x)


@implements(np.polyval)
def _polyval(cx: Context, p: Object, x: Object) -> Object:
    return _at_each(cx, _horner, [_table(cx, p)], x)
