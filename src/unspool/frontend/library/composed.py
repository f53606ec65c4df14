"""Functions that are simplest to write in the language itself."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from unspool.frontend.library.registry import composes
from unspool.language import parallel


@composes(math.fsum)
def _fsum(seq: Any, /) -> Any:
    return float(sum(seq))


@composes(math.dist)
def _dist(p: Any, q: Any, /) -> Any:
    if len(p) != len(q):
        raise ValueError("both points must have the same number of dimensions")
    return float(np.linalg.norm(np.subtract(p, q)))


@composes(np.array_equal)
def _array_equal(a1: Any, a2: Any) -> Any:
    return np.shape(a1) == np.shape(a2) and bool(np.all(np.equal(a1, a2)))


@composes(np.ptp)
def _ptp(a: Any, axis: Any = None) -> Any:
    return np.max(a, axis) - np.min(a, axis)


@composes(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None) -> Any:
    if weights is None:
        return np.mean(a, axis)
    if np.ndim(weights) == 1 and axis is not None:
        return np.moveaxis(a, axis, -1) @ weights / np.sum(weights)
    if np.shape(weights) != np.shape(a):
        raise ValueError("the weights must have the shape of the array, or of its `axis`")
    return np.sum(np.multiply(a, weights), axis) / np.sum(weights, axis)


@composes(np.copyto)
def _copyto(dst: Any, src: Any) -> None:
    dst[...] = src


@composes(np.convolve)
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


@composes(np.bincount)
def _bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    if np.any(x < 0) or (weights is not None and len(weights) != len(x)):
        raise ValueError("np.bincount takes no negative bin, and one weight for each")
    size = max(int(x.max()) + 1 if len(x) else 0, minlength)
    counts = np.zeros(size, np.int64) if weights is None else np.zeros(size)
    np.add.at(counts, x, 1 if weights is None else weights)
    return counts


@composes(np.nansum)
def _nansum(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.sum(np.where(np.isnan(a), 0, a), axis, keepdims=keepdims)


@composes(np.nanmean)
def _nanmean(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return _nansum(a, axis, keepdims=keepdims) / np.sum(~np.isnan(a), axis, keepdims=keepdims)


@composes(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    heights = np.moveaxis(y, axis, -1)
    widths = dx if x is None else np.diff(x if np.ndim(x) == 1 else np.moveaxis(x, axis, -1))
    return np.sum(widths * (heights[..., 1:] + heights[..., :-1]), axis=-1) / 2


def _slope_along(f: Any, spacing: Any, axis: Any) -> Any:
    g = np.moveaxis(f, axis, 0)
    slope = np.empty(g.shape, np.result_type(g, 1.0))
    slope[1:-1] = (g[2:] * 1.0 - g[:-2]) / (2 * spacing)
    slope[0] = (g[1] * 1.0 - g[0]) / spacing
    slope[-1] = (g[-1] * 1.0 - g[-2]) / spacing
    return np.moveaxis(slope, 0, axis)


@composes(np.gradient)
def _gradient(f: Any, *varargs: Any, axis: Any = None) -> Any:
    axes = range(np.ndim(f)) if axis is None else (axis,)
    steps = varargs if len(varargs) > 1 else (varargs or (1.0,)) * len(axes)
    slopes = [_slope_along(f, float(h), k) for h, k in zip(steps, axes, strict=True)]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


@composes(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    chosen = default
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        chosen = np.where(condition, choice, chosen)
    return chosen


@composes(np.indices)
def _indices(dimensions: Any) -> Any:
    return np.stack(np.meshgrid(*[np.arange(n) for n in dimensions], indexing="ij"))


@composes(np.unravel_index)
def _unravel_index(indices: Any, shape: Any) -> Any:
    if np.any((indices < 0) | (indices >= math.prod(shape))):
        raise ValueError("an index is out of bounds for an array of this shape")
    return tuple([indices // math.prod(shape[k + 1 :]) % n for k, n in enumerate(shape)])


@composes(np.flipud)
def _flipud(m: Any) -> Any:
    return np.flip(m, 0)


@composes(np.fliplr)
def _fliplr(m: Any) -> Any:
    return np.flip(m, 1)


@composes(np.atleast_1d)
def _atleast_1d(a: Any, /) -> Any:
    return np.asarray(a)[(None,) * (1 - np.ndim(a)) + (...,)]


@composes(np.atleast_2d)
def _atleast_2d(a: Any, /) -> Any:
    return np.asarray(a)[(None,) * (2 - np.ndim(a)) + (...,)]


@composes(np.linalg.matrix_power)
def _matrix_power(a: Any, n: Any) -> Any:
    base = np.linalg.inv(a) if a.dtype.kind == "f" and n < 0 else a.copy()
    if n < 0 and a.dtype.kind != "f":
        raise ValueError("a negative power needs a matrix of floats")
    power = np.zeros_like(a) + np.eye(a.shape[-1], dtype=a.dtype)
    for _ in range(abs(n)):
        power = power @ base
    return power


@composes(method="is_integer")
def _is_integer(x: Any, /) -> Any:
    return bool(np.isfinite(x) and np.floor(x) == x)
