"""`scipy.special`, for programs that import it. unspool itself does not need SciPy."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from unspool.frontend.library.registry import Builtin, inlined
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


def _logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: Any = False) -> Any:
    rest, peak = _shifted(a if b is None else np.where(np.equal(b, 0), -np.inf, a), axis)
    total = np.sum(np.exp(rest) if b is None else b * np.exp(rest), axis, keepdims=keepdims)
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


def special_function(function: object) -> Builtin | None:
    module = sys.modules.get("scipy.special")
    for name, source in COMPOSED.items():
        if module is not None and function is getattr(module, name):
            return Builtin(f"scipy.special.{name}", inlined(source), inspect.signature(source))
    if not isinstance(function, np.ufunc):
        return None
    arity = function.nin
    for name, formula in FORMULAS.items():
        if function is getattr(module, name, None):
            return Builtin(f"scipy.special.{name}", on_arrays(on_floats(formula), arity))
    return None
