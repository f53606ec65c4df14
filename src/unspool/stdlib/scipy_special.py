"""`scipy.special`, for programs that import it. unspool itself does not need SciPy."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from unspool.frontend.library.registry import OPTIONAL, Builtin, Implementation, implements, inlined
from unspool.frontend.library.ufuncs import on_arrays, on_floats
from unspool.ir import ops
from unspool.ir.core import Value
from unspool.language import stop_gradient


def _expit(x: Value) -> Value:
    """Through the exponential that cannot overflow, so that the slope is finite everywhere."""
    negative = x < 0.0
    small = ops.exp(ops.select(negative, x, -x))
    return ops.select(negative, small, 1.0) / (1.0 + small)


def _xlogy(x: Value, y: Value) -> Value:
    return ops.select(ops.isnan(y), y, ops.mulz(x, ops.log(y)))


FORMULAS: dict[str, Callable[..., Value]] = {
    "erf": ops.erf,
    "erfc": ops.erfc,
    "gamma": ops.gamma,
    "gammaln": ops.lgamma,
    "digamma": ops.digamma,
    "expit": _expit,
    "logit": lambda p: ops.log(p) - ops.log1p(-p),
    "ndtr": lambda x: 0.5 * ops.erfc(x * -(0.5**0.5)),
    "xlogy": _xlogy,
}


def _shifted(x: Any, axis: Any) -> Any:
    """`x` less its peak, and that peak, which no result depends on."""
    peak = np.max(x, axis, keepdims=True)
    peak = stop_gradient(np.where(np.isfinite(peak), peak, 0))
    return x - peak, peak


def _weighted(weight: Any, x: Any) -> Any:
    """A zero weight wins over an infinity or a NaN. Unlike a mask, it keeps the slope `x`."""
    return np.where(np.equal(weight, 0), 0, weight * x)


implements(_weighted)(on_arrays(on_floats(ops.mulz), arity=2))


def _logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: Any = False) -> Any:
    peak = _shifted(a if b is None else np.where(np.equal(b, 0), -np.inf, a), axis)[1]
    terms = np.exp(a - peak)
    total = np.sum(terms if b is None else _weighted(b, terms), axis, keepdims=keepdims)
    return np.log(total) + np.sum(peak, axis, keepdims=keepdims)


def _softmax(x: Any, axis: Any = None) -> Any:
    weights = np.exp(_shifted(x, axis)[0])
    return weights / np.sum(weights, axis, keepdims=True)


def _log_softmax(x: Any, axis: Any = None) -> Any:
    rest = _shifted(x, axis)[0]
    return rest - np.log(np.sum(np.exp(rest), axis, keepdims=True))


COMPOSED: dict[str, Callable[..., Any]] = {
    "logsumexp": _logsumexp,
    "softmax": _softmax,
    "log_softmax": _log_softmax,
}


def _register(
    name: str, implementation: Implementation, signature: inspect.Signature | None = None
) -> None:
    OPTIONAL["scipy.special", name] = Builtin(f"scipy.special.{name}", implementation, signature)


for _name, _formula in FORMULAS.items():
    _register(_name, on_arrays(on_floats(_formula), arity=2 if _formula is _xlogy else 1))
for _name, _source in COMPOSED.items():
    _register(_name, inlined(_source), inspect.signature(_source))
