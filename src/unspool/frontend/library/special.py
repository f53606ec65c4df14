"""`scipy.special`, for programs that import it. unspool itself does not need SciPy."""

from __future__ import annotations

import sys
from collections.abc import Callable

import numpy as np

from unspool.frontend.library.registry import Entry
from unspool.frontend.library.ufuncs import on_arrays, on_floats
from unspool.ir import ops
from unspool.ir.core import Value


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


def special_function(function: object) -> Entry | None:
    if not isinstance(function, np.ufunc):
        return None
    module, arity = sys.modules.get("scipy.special"), function.nin
    for name, formula in FORMULAS.items():
        if function is getattr(module, name, None):
            return Entry(f"scipy.special.{name}", on_arrays(on_floats(formula), arity))
    return None
