"""The sign of a Python int that is held as a uint64, as a 65th bit of two's complement.

d = g - h      the low 64 bits, and whether `g < h`
abs(d) % 7     arithmetic, comparisons and floats take the sign into account
return d       any other use must find that it is not negative: see `sign_checks`
"""

from __future__ import annotations

from collections.abc import Callable

from unspool.frontend.library.sign_checks import NegativeInt
from unspool.frontend.symbolic.context import Context
from unspool.frontend.symbolic.values import Number
from unspool.ir import build, ops
from unspool.ir.core import FALSE, TRUE, Apply, Primitive, Value, emit
from unspool.ir.types import U64, Scalar

_NEGATIVE_RESULT = NegativeInt(
    OverflowError,
    "this result is negative, but is made from an int that needs all 64 bits",
    "mask it with `% 2**64`, make it a float, or first make that int small with `>>` or `%`",
)


def bits_and_sign(cx: Context, number: Number) -> tuple[Value, Value]:
    """Of any integer: its low 64 bits, and whether it is negative."""
    if number.value in cx.signs:
        return cx.signs[number.value]
    is_negative = number.value < 0 if number.type.kind == "i" else FALSE
    return build.cast(number.value, U64), is_negative


def held_unsigned(value: Value) -> Value:
    """A uint64 of its own even for a literal, so that a check can follow its uses."""
    return emit(Apply(primitive=ops.cast, operands=(value,), results=(Value(U64),))).result


def with_sign(cx: Context, bits: Value, is_negative: Value) -> Number:
    if is_negative is FALSE:
        return Number(bits, weak=True)
    held = held_unsigned(bits)
    cx.signs[held] = bits, is_negative
    build.check(~is_negative, _NEGATIVE_RESULT, held)
    return Number(held, weak=True)


def magnitude(bits: Value, is_negative: Value) -> Value:
    return bits if is_negative is FALSE else ops.select(is_negative, -bits, bits)


def cast_with_sign(cx: Context, number: Number, to: Scalar) -> Value:
    if not (to.is_float and number.value in cx.signs):
        return build.cast(number.value, to)
    bits, is_negative = cx.signs[number.value]
    size = build.cast(magnitude(bits, is_negative), to.part)
    return build.cast(ops.select(is_negative, -size, size), to)


def _both(p: Value, q: Value) -> Value:
    return FALSE if p is FALSE or q is FALSE else q if p is TRUE else p if q is TRUE else p & q


# From the bits of the first operand and of the result, and the signs of both operands.
SIGN_OF: dict[Primitive, Callable[[Value, Value, Value, Value], Value]] = {
    ops.add: lambda x, r, p, q: ops.select(p ^ q, r >= x, p),
    ops.sub: lambda x, r, p, q: ops.select(p ^ q, p, r > x),
    ops.mul: lambda x, r, p, q: (p ^ q) & ops.ne(r, 0),
    ops.and_: lambda x, r, p, q: _both(p, q),
    ops.or_: lambda x, r, p, q: p | q,
    ops.xor: lambda x, r, p, q: p ^ q,
}
