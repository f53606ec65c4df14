"""Functions that build one array out of several."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeGuard

import numpy as np

from unspool.frontend.library.broadcasting import (
    all_of,
    anywhere,
    as_array,
    as_operand,
    better_known,
    converted,
    equal_shapes,
    fill,
    same_shape,
    sample,
)
from unspool.frontend.library.operands import as_axis, as_number, as_shape, as_tuple, require_shapes
from unspool.frontend.library.promotion import common_type, convert
from unspool.frontend.library.rearranging import ravel, window, with_new_axes
from unspool.frontend.library.registry import implements
from unspool.frontend.library.ufuncs import deliver
from unspool.frontend.symbolic.context import Context
from unspool.frontend.symbolic.values import ArrayValue, Lazy, Object, Operand, kind_of
from unspool.frontend.symbolic.views import ZERO, View, plus
from unspool.ir import build, ops
from unspool.ir.build import Values
from unspool.ir.core import FALSE, Value


def _parts(cx: Context, arrays: Object) -> list[ArrayValue]:
    if not isinstance(arrays, tuple | list) or not arrays:
        hint = "pass a tuple or a list of at least one array"
        raise cx.misuse(arrays, f"cannot join {kind_of(arrays)}", hint)
    return [as_array(cx, array) for array in arrays]


def _join(cx: Context, parts: Sequence[ArrayValue], axis: int) -> View:
    def across(array: ArrayValue) -> Values:
        return array.shape[:axis] + array.shape[axis + 1 :]

    rest = across(parts[0])
    for part in parts[1:]:
        fits = equal_shapes(cx, rest, across(part)) if part.rank == parts[0].rank else FALSE
        require_shapes(cx, fits, "cannot join shapes {} and {}", parts[0].shape, part.shape)
        rest = tuple(map(better_known, rest, across(part)))
    length = reduce(plus, [part.shape[axis] for part in parts])
    element = common_type(cx, [sample(part) for part in parts])
    made = cx.allocate(element, (*rest[:axis], length, *rest[axis:]))
    start = ZERO
    for part in parts:
        fill(
            cx, cx.force(window(made, axis, start, part.shape[axis])), converted(cx, part, element)
        )
        start = plus(start, part.shape[axis])
    return made


def _items_stacked(items: Any, axis: Any) -> Any:
    """A comprehension of any length arrives as one array."""
    if len(items) == 0:
        raise ValueError("need at least one array to join")
    return np.moveaxis(items, 0, axis).copy()


def _items_joined(items: Any, axis: Any) -> Any:
    if axis is None:
        return _items_stacked(items, 0).ravel()
    along = range(items.ndim - 1)[axis]
    shape = items.shape[1:]
    merged = (*shape[:along], len(items) * shape[along], *shape[along + 1 :])
    return _items_stacked(items, along).reshape(merged)


def _is_array(items: Object, least_rank: int) -> TypeGuard[ArrayValue]:
    return isinstance(items, ArrayValue) and items.rank >= least_rank


@implements(np.concatenate)
def _concatenate(
    cx: Context, arrays: Object, /, axis: Object = 0, *, out: Object = None
) -> Operand:
    if _is_array(arrays, 2):
        return deliver(cx, as_operand(cx, cx.call(_items_joined, arrays, axis)), out)
    parts = _parts(cx, arrays)
    if axis is None:
        parts, axis = [ravel(cx, part) for part in parts], 0
    return deliver(cx, _join(cx, parts, as_axis(cx, axis, parts[0].rank)), out)


@implements(np.append)
def _append(cx: Context, arr: Object, values: Object, axis: Object = None) -> Operand:
    return _concatenate(cx, (arr, values), axis)


@implements(np.stack)
def stack(cx: Context, arrays: Object, axis: Object = 0, *, out: Object = None) -> Operand:
    if _is_array(arrays, 1):
        return deliver(cx, as_operand(cx, cx.call(_items_stacked, arrays, axis)), out)
    parts = _parts(cx, arrays)
    same_shape(cx, parts, "all arrays to stack must have one shape, but they have {} and {}")
    along = as_axis(cx, axis, parts[0].rank + 1)
    return deliver(cx, _join(cx, [with_new_axes(part, [along]) for part in parts], along), out)


@implements(np.hstack)
def _hstack(cx: Context, tup: Object) -> Operand:
    if _is_array(tup, 1):
        return _concatenate(cx, with_new_axes(tup, range(tup.rank, 2)), int(tup.rank > 2))
    parts = [with_new_axes(part, range(1 - part.rank)) for part in _parts(cx, tup)]
    return _join(cx, parts, int(parts[0].rank > 1))


@implements(np.vstack)
def _vstack(cx: Context, tup: Object) -> Operand:
    if _is_array(tup, 1):
        return _concatenate(cx, with_new_axes(tup, range(1, 4 - tup.rank)))
    return _join(cx, [with_new_axes(part, range(2 - part.rank)) for part in _parts(cx, tup)], 0)


@implements(np.column_stack)
def _column_stack(cx: Context, tup: Object) -> Operand:
    if _is_array(tup, 1):
        return _concatenate(cx, with_new_axes(tup, range(tup.rank, 3)), 1)
    return _join(cx, [with_new_axes(part, range(part.rank, 2)) for part in _parts(cx, tup)], 1)


def _reflected(index: Value, length: Value) -> Value:
    folded = index % (2 * length - 2)
    return ops.minimum(folded, 2 * length - 2 - folded)


def _mirrored(index: Value, length: Value) -> Value:
    folded = index % (2 * length)
    return ops.minimum(folded, 2 * length - 1 - folded)


_SOURCES: dict[str, Callable[[Value, Value], Value]] = {  # For an index beyond an axis's length.
    "constant": lambda index, length: index,
    "edge": lambda index, length: ops.maximum(ops.minimum(index, length - 1), 0),
    "wrap": lambda index, length: index % length,
    "reflect": _reflected,
    "symmetric": _mirrored,
}


def _margins(cx: Context, pad_width: Object, rank: int) -> list[tuple[Value, Value]]:
    """The width before and after each axis."""
    nested = any(isinstance(item, tuple | list) for item in as_tuple(pad_width))
    pairs = [as_shape(cx, pair) for pair in (as_tuple(pad_width) if nested else [pad_width])]
    if len(pairs) not in (1, rank) or any(len(pair) not in (1, 2) for pair in pairs):
        raise cx.error("`pad_width` does not fit the array", "give (before, after) for each axis")
    return [(pair[0], pair[-1]) for pair in pairs] * (rank if len(pairs) == 1 else 1)


@implements(np.pad)
def _pad(
    cx: Context,
    array: Object,
    pad_width: Object,
    mode: Object = "constant",
    *,
    constant_values: Object = 0,
) -> Lazy:
    source = as_array(cx, array)
    if not isinstance(mode, str) or mode not in _SOURCES:
        raise cx.error("this mode of `np.pad` is not supported", f"use {', '.join(_SOURCES)}")
    margins = _margins(cx, pad_width, source.rank)
    filler = convert(as_number(cx, constant_values), source.element)
    if mode != "constant":
        filled = all_of([length > 0 for length in source.shape])
        require_shapes(cx, filled, "cannot extend an array of shape {}", source.shape)

    def at(indices: Values) -> Value:
        axes = zip(indices, margins, source.shape, strict=True)
        inner = [_SOURCES[mode](index - before, n) for index, (before, _), n in axes]
        if mode != "constant":
            return source.at(inner)
        inside = all_of([(i >= 0) & (i < n) for i, n in zip(inner, source.shape, strict=True)])
        return build.if_(inside, lambda: [source.at(inner)], lambda: [filler])[0]

    shape = [n + plus(*margin) for n, margin in zip(source.shape, margins, strict=True)]
    return Lazy(shape, source.element, at, anywhere(source))
