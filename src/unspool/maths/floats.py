"""The anatomy of a float, and the small steps that all the functions are made of.

Whole numbers stay in floats, and cross to and from integers by their bits: a `cast` saturates,
which costs several instructions, and AVX2 has none for 64 bits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unspool.ir import build, ops
from unspool.ir.core import Operand, Primitive, Value, as_value, const
from unspool.ir.types import F32, F64, U32, U64, Scalar


@dataclass(frozen=True)
class Format:
    word: Scalar  # The unsigned integer of the same width.
    fraction_bits: int
    bias: int

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def reach(self) -> int:
        """The largest exponent that `scale` takes: far enough to overflow or underflow."""
        return 2 * self.bias - 8

    @property
    def shifter(self) -> float:
        """Adding this rounds a float to a whole number, and leaves that in the low bits."""
        return 1.5 * 2.0**self.fraction_bits


_FORMATS = {F32: Format(U32, 23, 127), F64: Format(U64, 52, 1023)}


def format_of(x: Value) -> Format:
    return _FORMATS[x.scalar]


def bits(x: Value) -> Value:
    return ops.bitcast(x, to=format_of(x).word)


def from_bits(word: Value) -> Value:
    return ops.bitcast(word, to=F32 if word.type is U32 else F64)


def sign_bit(x: Value) -> Value:
    return bits(x) & 1 << x.scalar.bits - 1


def flip_sign(x: Value, sign: Value) -> Value:
    return from_bits(bits(x) ^ sign)


def choose(condition: Value, yes: float, no: float, like: Value) -> Value:
    return ops.select(condition, const(like.scalar, yes), no)


def at_most(x: Value, limit: float) -> Value:
    """Keeps a NaN, as `ops.minimum` does, but is one instruction on x86."""
    return ops.select(x > limit, limit, x)


def at_least(x: Value, limit: float) -> Value:
    return ops.select(x < limit, limit, x)


def within(x: Value, limit: float) -> Value:
    return at_most(at_least(x, -limit), limit)


def is_finite_and_positive(x: Value) -> Value:
    return bits(x) - 1 < bits(const(x.scalar, math.inf)) - 1


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule. A long one takes two terms a step, which halves the chain of latencies."""
    terms: list[Operand] = list(coefficients)
    if len(terms) > 6:
        pairs = [_horner(x, terms[k : k + 2]) for k in range(2, len(terms), 2)]
        terms[2:] = [_horner(x * x, pairs)]
    return _horner(x, terms)


def _horner(x: Value, terms: Sequence[Operand]) -> Value:
    total = as_value(terms[-1], x.scalar)
    for term in reversed(terms[:-1]):
        total = ops.fma(total, x, term)
    return total


def odd_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """x + x^3 P(x^2)"""
    square = x * x
    return ops.fma(x * square, polynomial(square, coefficients), x)


def nearest_whole(x: Value, factor: float, offset: int = 0) -> tuple[Value, Value]:
    """A whole n next to x * factor, and a word with n + offset in its low bits."""
    shifter = format_of(x).shifter + offset
    shifted = ops.fma(x, factor, shifter)
    return shifted - shifter, bits(shifted)


def power_of_two(biased: Value) -> Value:
    """The float whose exponent field is the low bits of the word."""
    return from_bits(biased << _FORMATS[F32 if biased.type is U32 else F64].fraction_bits)


# x * 2**n, rounded once. Either x is NaN, or n is whole and within the format's `reach` and the
# product with half of that power is a normal number or exact.
scale = Primitive("scale", "TTT", "f", lambda x, n: np.ldexp(x, np.nan_to_num(n).astype(np.int32)))


def scale_in_two_steps(x: Value, n: Value) -> Value:
    form = format_of(x)
    both = bits(n + (form.shifter + 2 * form.bias))
    half = both >> 1
    return x * power_of_two(half) * power_of_two(both - half)


def decompose(x: Value) -> tuple[Value, Value]:
    """(m, e) with x = m * 2**e and sqrt(1/2) <= m < sqrt(2).

    Where there are none, m is still in that range and e is log2(x): infinite or NaN.
    """
    form = format_of(x)
    whole = 2.0**form.fraction_bits

    def word(number: float) -> Value:
        return bits(const(x.scalar, number))

    def unusual() -> tuple[Value, Value]:
        offset = choose(ops.eq(x, 0), math.inf, math.nan, x)
        offset = ops.select(x > 0, whole + form.bias + form.fraction_bits, offset)
        offset = ops.select(ops.eq(x, math.inf), -math.inf, offset)
        return x * whole, offset

    lowest = word(form.smallest_normal)
    normal, offset = build.if_(
        bits(x) - lowest >= word(math.inf) - lowest,
        unusual,
        lambda: (x, const(x.scalar, whole + form.bias)),
    )
    moved = bits(normal) + (word(1) - word(math.sqrt(0.5)))
    mantissa = from_bits((moved & lowest - 1) + word(math.sqrt(0.5)))
    return mantissa, from_bits(moved >> form.fraction_bits | word(whole)) - offset
