"""The less usual arguments of NumPy's functions, each written in terms of the usual call."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from unspool.frontend.library.registry import FUNCTIONS, METHODS, Builtin, implements
from unspool.frontend.library.ufuncs import deliver
from unspool.frontend.symbolic.context import Context
from unspool.frontend.symbolic.values import Object

# These must have entered their functions first.
from unspool.stdlib import layouts, searching  # noqa: F401

_Source = TypeVar("_Source", bound=Callable[..., Any])


def _replace(usual: Builtin, signature: inspect.Signature, wider: Callable[..., Object]) -> None:
    """Put `wider` wherever `usual` is: under its aliases, and as a method."""
    same = usual.implementation
    functions = [function for function, entry in FUNCTIONS.items() if entry.implementation is same]
    method = next((name for name, entry in METHODS.items() if entry.implementation is same), None)
    implements(*functions, method=method, signature=signature)(wider)


def _widens(function: object) -> Callable[[_Source], _Source]:
    """Inline the decorated source for the calls that do not fit the signature so far."""
    usual = FUNCTIONS[function]

    def register(source: _Source) -> _Source:
        def either(cx: Context, /, *args: Object, **kwargs: Object) -> Object:
            try:
                usual.signature.bind(*args, **kwargs)
            except TypeError:
                return cx.call(source, *args, **kwargs)
            return usual(cx, *args, **kwargs)

        _replace(usual, inspect.signature(source), either)
        return source

    return register


def _add_keyword(
    function: object, name: str, use: Callable[[Context, Object, Object], Object]
) -> None:
    """Accept the keyword `name`. The call then gives `use(cx, usual result, its value)`."""
    usual = FUNCTIONS[function]

    def wider(cx: Context, /, *args: Object, **kwargs: Object) -> Object:
        given = kwargs.pop(name, None)
        result = usual(cx, *args, **kwargs)
        return result if given is None else use(cx, result, given)

    keyword = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
    parameters = [*usual.signature.parameters.values(), keyword]
    _replace(usual, inspect.Signature(parameters), wider)


def _regardless(cx: Context, result: Object, given: Object) -> Object:
    return result


def _in_c_order(cx: Context, result: Object, order: Object) -> Object:
    if order != "C":
        raise cx.error("compiled code has only `order='C'`", "leave it out, and transpose")
    return result


@_widens(np.sum)
def _sum_where(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False, where: Any = True
) -> Any:
    return np.sum(np.where(where, a, np.zeros_like(a)), axis, dtype, keepdims=keepdims)


@_widens(np.copyto)
def _copyto_where(dst: Any, src: Any, *, where: Any = True) -> None:
    dst[...] = np.where(where, src, dst)


@_widens(np.diff)
def _diff_with_ends(
    a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None
) -> Any:
    middle = np.moveaxis(a, axis, 0)

    def end(given: Any) -> Any:
        if np.ndim(given):
            return np.moveaxis(given, axis, 0)
        return np.full((1, *middle.shape[1:]), given)

    before, after = ([] if given is None else [end(given)] for given in (prepend, append))
    return np.moveaxis(np.diff(np.concatenate([*before, middle, *after]), n, 0), 0, axis)


@_widens(np.interp)
def _interp_with_ends(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x = np.asarray(x)
    inside = np.interp(x, xp, fp)
    inside = inside if left is None else np.where(x < xp[0], left, inside)[()]
    return inside if right is None else np.where(x > xp[-1], right, inside)[()]


@_widens(np.take)
def _take_with_mode(a: Any, indices: Any, axis: Any = None, *, mode: Any = "raise") -> Any:
    length = np.size(a) if axis is None else np.shape(a)[axis]
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError("the mode of np.take is 'raise', 'wrap' or 'clip'")
    if mode != "raise":
        indices = np.mod(indices, length) if mode == "wrap" else np.clip(indices, 0, length - 1)
    return np.take(a, indices, axis)


@_widens(np.cross)
def _cross_along(a: Any, b: Any, *, axis: Any = -1) -> Any:
    product = np.cross(np.moveaxis(a, axis, -1), np.moveaxis(b, axis, -1))
    return np.moveaxis(product, -1, axis) if np.ndim(product) >= np.ndim(a) else product


@_widens(np.linspace)
def _linspace_with_step(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: Any = True,
    retstep: Any = False,
    dtype: Any = None,
) -> Any:
    points, gaps = np.linspace(start, stop, num, endpoint, dtype=dtype), num - endpoint
    return (points, (stop - start) / gaps if gaps > 0 else np.nan) if retstep else points


_function: object
_ACCEPT_OUT = (np.sum, np.prod, np.mean, np.max, np.min, np.cumsum, np.cumprod, np.dot, np.einsum)
for _function in (*_ACCEPT_OUT, np.take, np.concatenate, np.stack):
    _add_keyword(_function, "out", deliver)
for _function in (np.zeros, np.ones, np.empty, np.full, np.array, np.asarray, np.copy):
    _add_keyword(_function, "order", _in_c_order)
for _function in (np.sort, np.argsort):  # Every sort is stable.
    _add_keyword(_function, "kind", _regardless)
    _add_keyword(_function, "stable", _regardless)
_add_keyword(np.einsum, "optimize", _regardless)
