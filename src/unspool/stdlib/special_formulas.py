"""Special functions, in terms of the primitives. Each public name becomes `scipy.special`'s.

Each is arranged so that nothing cancels in its tails, in its value or in its slopes. Where it has
two forms, the one that is not chosen still gets an argument at which it is finite.
"""

from __future__ import annotations

import math

from unspool.ir import ops
from unspool.ir.core import Value, const
from unspool.ir.ops import erfc, exp, lgamma, log, log1p, mulz, select
from unspool.ir.special import BERNOULLI

_STIRLING_FROM = 10.0


def expit(x: Value) -> Value:
    """Through the exponential that cannot overflow, so that the slope is finite everywhere."""
    negative = x < 0.0
    small = exp(select(negative, x, -x))
    return select(negative, small, 1.0) / (1.0 + small)


def log_expit(x: Value) -> Value:
    negative = x < 0.0
    return select(negative, x, 0.0) - log1p(exp(select(negative, x, -x)))


def logit(p: Value) -> Value:
    return log(p) - log1p(-p)


def xlogy(x: Value, y: Value) -> Value:
    return select(ops.isnan(y), y, mulz(x, log(y)))


def xlog1py(x: Value, y: Value) -> Value:
    return select(ops.isnan(y), y, mulz(x, log1p(y)))


def entr(x: Value) -> Value:
    return select(x < 0.0, -math.inf, -xlogy(x, x))


def rel_entr(x: Value, y: Value) -> Value:
    close = (2.0 * x > y) & (x < 2.0 * y)
    logarithm = select(close, log1p((x - y) / y), log(x) - log(y))
    value = select((x < 0.0) | (y < 0.0), math.inf, mulz(x, logarithm))
    return select(ops.isnan(x) | ops.isnan(y), math.nan, value)


def exprel(x: Value) -> Value:
    series: Value = const(x.scalar, 1.0)
    for k in reversed(range(2, 18)):
        series = 1.0 + x * series * (1 / k)
    small = ops.absolute(x) < 0.5
    safe = select(small, 1.0, x)
    return select(small, series, select(ops.eq(x, math.inf), x, ops.expm1(safe) / safe))


def ndtr(x: Value) -> Value:
    return 0.5 * erfc(x * -(0.5**0.5))


def log_ndtr(x: Value) -> Value:
    left = x < 0.0
    tail = log(0.5 * ops.erfcx(0, select(left, x, 0.0) * -(0.5**0.5))) - 0.5 * x * x
    return select(left, tail, log1p(-ndtr(-select(left, 0.0, x))))


def ndtri(p: Value) -> Value:
    return 0.0 - 2**0.5 * ops.erfcinv(2.0 * p)


def _stirling_rest(x: Value) -> Value:
    """lgamma(x) less Stirling's formula."""
    inverse = 1.0 / x
    total: Value = const(x.scalar, 0.0)
    for k, number in reversed([*enumerate(BERNOULLI, 1)]):
        total = total * (inverse * inverse) + number / (2 * k * (2 * k - 1))
    return total * inverse


def _log_beta(a: Value, b: Value) -> Value:
    """For a large argument, the great terms of its two gamma functions are cancelled by hand."""
    first = ops.absolute(a) < ops.absolute(b)
    small, large = select(first, a, b), select(first, b, a)
    is_far = (large > _STIRLING_FROM) & (a + b > _STIRLING_FROM)
    p, q = select(is_far, small, 1.0), select(is_far, large, _STIRLING_FROM)
    far = _stirling_rest(q) - _stirling_rest(p + q) - (q - 0.5) * log1p(p / q) + p - p * log(p + q)
    far = select(q < math.inf, far, -math.inf)
    return lgamma(small) + select(is_far, far, lgamma(large) - lgamma(a + b))


def _gamma_is_negative(x: Value) -> Value:
    half = 0.5 * ops.floor(x)
    return (x < 0.0) & ops.ne(half, ops.floor(half))


def _is_pole(x: Value) -> Value:
    return (x <= 0.0) & ops.eq(x, ops.rint(x))


def _sin_pi(x: Value) -> Value:
    """Exactly 0 at the integers."""
    whole = ops.rint(x)
    sine = ops.sin(math.pi * (x - whole))
    return select(_gamma_is_negative(-ops.absolute(whole)), -sine, sine)


def _reflected(a: Value, b: Value) -> tuple[Value, Value, Value]:
    """`p`, `q` and a factor with beta(a, b) = factor * beta(p, q), where p + q is not a pole.

    Far to the left of zero it reflects too, since only a positive argument has its terms cancelled.
    If the poles of gamma(a) and gamma(a + b) cancel, the factor is SciPy's: the limit along `a`.
    """
    first = a < b
    small, large = select(first, a, b), select(first, b, a)
    at_pole, is_far = _is_pole(a + b), (small < -_STIRLING_FROM) & (a + b < 0.0)
    reflects = (at_pole | is_far) & ~_is_pole(large)
    # Whole turns come off first, so that the sum keeps its fraction.
    phase = (a - 2.0 * ops.rint(0.5 * a)) + (b - 2.0 * ops.rint(0.5 * b))
    above, below = _sin_pi(select(at_pole, a + b, phase)), _sin_pi(small)
    cancel = _is_pole(small)
    ratio = above / select(reflects & ~cancel, below, 1.0)
    factor = select(reflects, select(cancel, _sin_pi(large + 0.5), ratio), 1.0)
    return select(reflects, 1.0 - (a + b), small), large, factor


def _unless_pole(value: Value, a: Value, b: Value) -> Value:
    """SciPy's is +inf at a pole, whatever the other argument."""
    cancel = _is_pole(a + b) & (a * b < 0.0)
    return select((_is_pole(a) | _is_pole(b)) & ~cancel, math.inf, value)


def betaln(a: Value, b: Value) -> Value:
    p, q, factor = _reflected(a, b)
    return _unless_pole(_log_beta(p, q) + log(ops.absolute(factor)), a, b)


def beta(a: Value, b: Value) -> Value:
    p, q, factor = _reflected(a, b)
    size = mulz(factor, exp(_log_beta(p, q)))
    negative = _gamma_is_negative(p) ^ _gamma_is_negative(q) ^ _gamma_is_negative(p + q)
    return _unless_pole(select(negative, -size, size), a, b)
