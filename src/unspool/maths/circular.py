"""Circular functions and their inverses.

An argument is reduced to whole quarter turns and a small angle, by Cody and Waite's method or, if
it is huge, by Payne and Hanek's.
"""

from __future__ import annotations

from collections.abc import Callable

from unspool.ir import build
from unspool.ir.core import Primitive, Value, const
from unspool.ir.ops import absolute, copysign, eq, fma, ne, rint, select, sqrt
from unspool.ir.types import F32, F64, I32
from unspool.maths import exact
from unspool.maths.coefficients import ASIN, ATAN, COS, PI, SIN, TWO_OVER_PI
from unspool.maths.floats import (
    bits,
    choose,
    flip_sign,
    format_of,
    nearest_whole,
    odd_polynomial,
    polynomial,
    sign_bit,
)

# Up to here, three floats hold enough of pi to reduce an angle.
_MODERATE = {F32: 2.0**17, F64: 2.0**40}

Reduction = Callable[[Value], tuple[Value, Value]]

# The results of `reduce_huge`, for a back end that calls it. A literal's sine is folded before.
huge_angle, huge_turns = (
    Primitive(name, "TT", "f", NotImplemented, cost=350) for name in ("huge_angle", "huge_turns")
)


def _quarter_turns(size: Value, if_huge: Reduction) -> tuple[Value, ...]:
    """(r, word) with size = r + n pi / 2, |r| <= pi / 4, and n in the low bits of the word."""
    n, word = nearest_whole(size, float(2 / PI))
    high, middle, low = exact.pieces(-PI / 2, size, 3)
    r = fma(n, low, fma(n, middle, fma(n, high, size)))

    def exactly() -> tuple[Value, Value]:
        angle, shifted_turns = if_huge(size)
        return angle, bits(shifted_turns)

    return build.if_(size > _MODERATE[size.scalar], exactly, lambda: (r, word))


def reduce_huge(size: Value) -> tuple[Value, Value]:
    """Multiply by 2 / pi a float's worth of digits at a time, dropping whole turns exactly."""
    form = format_of(size)
    width = form.fraction_bits + 1
    digits, length = int(TWO_OVER_PI, 16), 4 * len(TWO_OVER_PI)
    chunks = [
        (digits >> length - end) % 2**width / 2**width
        for end in range(width, form.bias + 4 * width, width)
    ]

    def add_chunk(k: Value, factor: Value, n: Value, high: Value, low: Value) -> list[Value]:
        place, chunk = build.cast(k, I32), build.zero(size.scalar)
        for candidate, number in enumerate(chunks):
            chunk = select(eq(place, candidate), number, chunk)
        for term in exact.two_product(chunk, factor):
            high, error = exact.two_sum(high, fma(rint(0.25 * term), -4, term))
            whole = rint(high)
            n += whole
            high, low = exact.two_sum(high - whole, low + error)
        return [factor * 2.0**-width, n, high, low]

    zero = build.zero(size.scalar)
    _, n, high, low = build.for_(len(chunks), [size, zero, zero, zero], add_chunk)
    quarter, quarter_low = exact.pieces(PI / 2, size)
    return fma(high, quarter, fma(high, quarter_low, low * quarter)), n + form.shifter


def _sin_cos_after(r: Value, turns: Value) -> tuple[Value, Value]:
    """The sine and cosine of r plus the quarter turns in the low bits of a word."""
    sine, cosine = odd_polynomial(r, SIN[r.scalar]), polynomial(r * r, [1, *COS[r.scalar]])
    odd = ne(turns & 1, 0)

    def negated_in_lower_half(value: Value, quarter: Value) -> Value:
        return flip_sign(value, quarter << r.scalar.bits - 2 & 1 << r.scalar.bits - 1)

    return (
        negated_in_lower_half(select(odd, cosine, sine), turns),
        negated_in_lower_half(select(odd, sine, cosine), turns + 1),
    )


def sin_cos(x: Value, if_huge: Reduction = reduce_huge) -> tuple[Value, Value]:
    sine, cosine = _sin_cos_after(*_quarter_turns(absolute(x), if_huge))
    return flip_sign(sine, sign_bit(x)), cosine


def short_sin_cos(x: Value) -> tuple[Value, Value]:
    """A third as long, since it leaves the reduction of a huge argument to primitives."""
    return sin_cos(x, lambda size: (huge_angle(size), huge_turns(size)))


def sin_cos_of_half_turns(x: Value) -> tuple[Value, Value]:
    """The sine and cosine of pi x, for small x."""
    n, word = nearest_whole(x, 2)
    rest = fma(n, -0.5, x)
    high, low = exact.pieces(PI, x)
    return _sin_cos_after(fma(rest, high, rest * low), word)


def tan(x: Value) -> Value:
    sine, cosine = sin_cos(x)
    return sine / cosine


def _plus_eighth_turns(angle: Value, count: Value) -> Value:
    high, low = exact.pieces(PI / 4, angle)
    return fma(count, high, fma(count, low, angle))


def _arcsine(x: Value) -> tuple[Value, Value]:
    """Whether |x| > 1/2; and if so acos |x|, by the half-angle formula, or else asin |x|."""
    size = absolute(x)
    steep = size > 0.5
    square = select(steep, fma(size, -0.5, 0.5), x * x)
    sine = select(steep, 2 * sqrt(square), size)
    return steep, fma(sine * square, polynomial(square, ASIN[x.scalar]), sine)


def asin(x: Value) -> Value:
    steep, angle = _arcsine(x)
    return copysign(select(steep, _plus_eighth_turns(-angle, const(x.scalar, 2)), angle), x)


def acos(x: Value) -> Value:
    steep, angle = _arcsine(x)
    angle = copysign(angle, x)
    count = select(steep, choose(x < 0, 4, 0, x), 2)
    return _plus_eighth_turns(select(steep, angle, -angle), count)


def _first_quadrant(rise: Value, run: Value) -> tuple[Value, Value]:
    """The direction of a point with no negative coordinate: a small angle, and eighth turns."""
    steep = rise > run
    short, long = select(steep, run, rise), select(steep, rise, run)
    diagonal = (short >= 0.5 * long) & (short > 0)
    shrink = choose(long > 1, 0.5, 1, long)  # So that the sum cannot overflow.
    top = select(diagonal, (short - long) * shrink, short)
    bottom = select(diagonal, fma(short, shrink, long * shrink), long)
    angle = odd_polynomial(select(eq(rise, run), 0, top / bottom), ATAN[rise.scalar])
    return select(steep, -angle, angle), select(diagonal, 1, choose(steep, 2, 0, rise))


def atan(x: Value) -> Value:
    return copysign(_plus_eighth_turns(*_first_quadrant(absolute(x), const(x.scalar, 1))), x)


def atan2(y: Value, x: Value) -> Value:
    angle, count = _first_quadrant(absolute(y), absolute(x))
    left = ne(sign_bit(x), 0)
    turned = _plus_eighth_turns(select(left, -angle, angle), select(left, 4 - count, count))
    return copysign(turned, y)
