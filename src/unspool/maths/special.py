"""The error function, and the gamma function with its logarithmic derivatives."""

from __future__ import annotations

import math

from unspool.ir import build
from unspool.ir.core import Value
from unspool.ir.ops import absolute, copysign, eq, exp, floor, fma, log, ne, rint, select
from unspool.ir.types import F32, F64, I32, I64
from unspool.maths import coefficients, exact
from unspool.maths.circular import sin_cos_of_half_turns
from unspool.maths.exponential import exp_of_pair
from unspool.maths.floats import at_least, at_most, choose, format_of, polynomial, scale

_ERF_FLAT = {F32: 4, F64: 6}  # From here on, erf rounds to 1.
_ERFC_FLAT = 28  # From here on, erfc rounds to 0.
_MOST_FACTORS = {F32: 44, F64: 190}  # With more, gamma has overflowed or underflowed.
_ASYMPTOTIC = 8  # Where the series in 1 / x take over.


def erf(x: Value) -> Value:
    size = at_most(absolute(x), _ERF_FLAT[x.scalar])
    far = 1 - exp(polynomial(size - 1, coefficients.ERF_TAIL[x.scalar]))
    return copysign(select(size < 1, _erf_near_zero(size), far), x)


def erfc(x: Value) -> Value:
    size = at_most(absolute(x), _ERFC_FLAT)
    m, n = exp_of_pair(*exact.product(-size, size))
    excess = polynomial((size - 3) / (size + 3), coefficients.ERFC[x.scalar])
    tail = scale(fma(m, excess, m) / fma(size, 2, 1), n)
    return select(absolute(x) < 0.25, 1 - _erf_near_zero(x), select(x < 0, 2 - tail, tail))


def _erf_near_zero(x: Value) -> Value:
    return fma(x, polynomial(x * x, coefficients.ERF[x.scalar]), x)


def gamma(x: Value) -> Value:
    """Step from gamma(1 + t), |t| <= 1/2, by a product of exact factors: factorials are exact."""
    n = rint(x)
    t, rising = x - n, n > 0
    count = at_most(select(rising, n - 1, -n), _MOST_FACTORS[x.scalar])
    # Head room, for a product that overflows although its inverse is not yet zero.
    room = choose(count > _ASYMPTOTIC, 2.0 ** -(format_of(x).bias * 5 // 8), 1, x)

    def multiply(_: Value, factor: Value, high: Value, low: Value) -> list[Value]:
        product, error = exact.product(factor, high)
        return [factor + 1, product, fma(low, factor, error)]

    start = [1 + select(rising, t, -t), room * select(rising, 1, absolute(t)), build.zero(x.scalar)]
    _, high, low = build.for_(build.cast(build.cast(count, I32), I64), start, multiply)
    product, excess = high + low, t * polynomial(t, coefficients.GAMMA[x.scalar])
    above = product / (1 + excess) / room
    below = room / fma(product, excess, product)
    below = copysign(below, select(eq(n, 0), x, select(ne(rint(0.5 * n), 0.5 * n), -t, t)))
    result = select(rising, above, select((x < 0) & eq(x, n), math.nan, below))
    return select(eq(x, math.inf), x, result)


def _reflected(x: Value) -> tuple[Value, Value]:
    """The sine and cosine of pi x, but for a common sign."""
    return sin_cos_of_half_turns(x - rint(x))


def lgamma(x: Value) -> Value:
    reflect = x < -0.5
    w = select(reflect, -x, x)
    direct = _lgamma_from_minus_half(w)

    def mirrored() -> list[Value]:
        sine = absolute(_reflected(x)[0])
        return [select(eq(sine, 0), math.inf, -log(sine * (w * (1 / math.pi))) - direct)]

    (result,) = build.if_(reflect, mirrored, lambda: [direct])
    return select(eq(w, math.inf), w, result)


def _lgamma_from_minus_half(x: Value) -> Value:
    # Near its zeros at 1 and 2, lgamma(2 + t) = t P(t) keeps the relative error small.
    n = select((x > 1.25) & (x < 2), 2, rint(x))
    t = x - n
    product = select(n < 1, absolute(fma(x, x, x)), select(n < 2, x, 1))
    for k in range(2, _ASYMPTOTIC):
        product = select(n > k, product * (t + k), product)
    large = x >= _ASYMPTOTIC
    logarithm = log(select(large, x, product))
    near = fma(
        t, polynomial(t, coefficients.LGAMMA[x.scalar]), select(n < 2, -logarithm, logarithm)
    )
    inverse = 1 / x
    series = polynomial(inverse * inverse, coefficients.LGAMMA_TAIL[x.scalar])
    far = fma(x - 0.5, logarithm - 1, fma(inverse, series, (math.log(2 * math.pi) - 1) / 2))
    return select(large, far, near)


def digamma(x: Value) -> Value:
    reflect = x < 0
    direct = _digamma_from_zero(select(reflect, 1 - x, x))

    def mirrored() -> list[Value]:
        sine, cosine = _reflected(x)
        return [select(eq(x, rint(x)), math.nan, fma(cosine / sine, -math.pi, direct))]

    return build.if_(reflect, mirrored, lambda: [direct])[0]


def _digamma_from_zero(x: Value) -> Value:
    inverse = 1 / x
    series = polynomial(inverse * inverse, coefficients.DIGAMMA_TAIL[x.scalar])
    far = fma(inverse, fma(inverse, series, -0.5), log(x))

    # Step to 1 + t in [1, 2), where the zero is factored out.
    t = x - floor(x)
    root, root_low = exact.pieces(coefficients.DIGAMMA_ROOT - 1, x)
    ratio = polynomial(t - 0.5, coefficients.DIGAMMA[x.scalar]) / (1 + t)
    steps = select(x < 1, -inverse, 0)
    for k in reversed(range(1, _ASYMPTOTIC - 1)):
        steps += select(x >= k + 1, 1 / (t + k), 0)
    return select(x < _ASYMPTOTIC, fma(t - root - root_low, ratio, steps), far)


def trigamma(x: Value) -> Value:
    reflect = x < 0
    w = select(reflect, 1 - x, x)
    steps = at_least(_ASYMPTOTIC - floor(w), 0)
    inverse = 1 / (w + steps)
    series = polynomial(inverse * inverse, coefficients.TRIGAMMA_TAIL[x.scalar])
    direct = fma(inverse * inverse, fma(inverse, series, 0.5), inverse)
    for k in reversed(range(_ASYMPTOTIC)):
        inverse = select(steps > k, 1 / (w + k), 0)
        direct = fma(inverse, inverse, direct)

    def mirrored() -> list[Value]:
        ratio = math.pi / _reflected(x)[0]
        return [fma(ratio, ratio, -direct)]

    return build.if_(reflect, mirrored, lambda: [direct])[0]
