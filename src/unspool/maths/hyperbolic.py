"""Hyperbolic functions, by their addition formulas at multiples of log(2), and their inverses."""

from __future__ import annotations

import math

from unspool.ir.core import Value
from unspool.ir.ops import absolute, copysign, fma, log1p, select, sqrt
from unspool.maths.coefficients import EXPM1, LN2, TANH
from unspool.maths.exponential import LOG2_E, reduced, saturation
from unspool.maths.floats import (
    at_least,
    at_most,
    bits,
    choose,
    format_of,
    nearest_whole,
    odd_polynomial,
    polynomial,
    power_of_two,
    scale,
)

_FLAT = 20  # From here on, tanh rounds to 1.


def tanh(x: Value) -> Value:
    """tanh(a + r) = (tanh a + tanh r) / (1 + tanh a tanh r), with tanh a = (2^n - 1) / (2^n + 1)"""
    size = at_most(absolute(x), _FLAT)
    n, biased = nearest_whole(size, 2 * LOG2_E, format_of(x).bias)
    t = odd_polynomial(fma(n, float(-LN2 / 2), size), TANH[x.scalar])
    power = power_of_two(biased)
    below, above = power - 1, power + 1
    return copysign(fma(above, t, below) / fma(below, t, above), x)


def sinh_cosh(x: Value) -> tuple[Value, Value]:
    """With u = 4^-n, sinh and cosh of n log(2) are 2^(n - 1) times 1 - u and 1 + u."""
    form = format_of(x)
    size = at_most(absolute(x), saturation(x))
    n, _ = nearest_whole(size, LOG2_E)
    r = reduced(size, n)
    sinh_r = odd_polynomial(r, EXPM1[x.scalar][1::2])
    cosh_r_excess = r * r * polynomial(r * r, EXPM1[x.scalar][::2])
    u = power_of_two(bits(at_least(-2 * n, -64) + (form.shifter + form.bias)))
    below, above = 1 - u, 1 + u

    def combined(first: Value, second: Value) -> Value:
        return scale(first + fma(second, sinh_r, first * cosh_r_excess), n - 1)

    return copysign(combined(below, above), x), combined(above, below)


def _log_of_sum(x: Value, excess: Value) -> Value:
    """log(1 + excess), where 1 + excess tends to 2 x and may have overflowed on the way."""
    large = x > 2.0 ** (format_of(x).fraction_bits + 1)
    return log1p(select(large, x, excess)) + choose(large, float(LN2), 0, x)


def asinh(x: Value) -> Value:
    size = absolute(x)
    return copysign(_log_of_sum(size, fma(size, size / (1 + sqrt(fma(x, x, 1))), size)), x)


def acosh(x: Value) -> Value:
    t = x - 1
    return select(x < 1, math.nan, _log_of_sum(x, t + sqrt(fma(t, t, t + t))))


def atanh(x: Value) -> Value:
    size = absolute(x)
    return copysign(0.5 * log1p(2 * (size / (1 - size))), x)
