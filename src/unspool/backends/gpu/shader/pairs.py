"""64-bit integers as pairs of 32-bit words, for browsers and phones, which have no others."""

from __future__ import annotations

from collections.abc import Callable

from unspool.backends.gpu.shader import machine
from unspool.backends.gpu.shader.floats import bits
from unspool.backends.gpu.shader.machine import Definition, instruction, relabel, with_bits
from unspool.ir import build, ops
from unspool.ir.core import Value, const
from unspool.ir.types import F32, I32, U32, U64, Scalar


def _low(x: Value) -> Value:
    return instruction("low", U32, x)


def _high(x: Value) -> Value:
    return instruction("high", U32, x)


def _top(x: Value) -> Value:
    """The high word, with the sign of x."""
    return machine.convert(_high(x), with_bits(x.scalar, 32))


def _pair(like: Scalar, low: Value, high: Value) -> Value:
    return instruction("pair", like, low, machine.convert(high, U32))


def _add(a: Value, b: Value) -> Value:
    low = _low(a) + _low(b)
    return _pair(a.scalar, low, _high(a) + _high(b) + build.cast(low < _low(a), U32))


def _sub(a: Value, b: Value) -> Value:
    borrow = build.cast(_low(a) < _low(b), U32)
    return _pair(a.scalar, _low(a) - _low(b), _high(a) - _high(b) - borrow)


def _mul(a: Value, b: Value) -> Value:
    x, y = _low(a), _low(b)
    x0, x1, y0, y1 = x & 0xFFFF, x >> 16, y & 0xFFFF, y >> 16
    inner = x1 * y0 + (x0 * y0 >> 16)
    carried = x1 * y1 + (inner >> 16) + (x0 * y1 + (inner & 0xFFFF) >> 16)
    return _pair(a.scalar, x * y, carried + x * _high(b) + _high(a) * y)


def _less(a: Value, b: Value) -> Value:
    return ops.select(ops.eq(_high(a), _high(b)), _low(a) < _low(b), _top(a) < _top(b))


def _shift_left(x: Value, count: Value) -> Value:
    low = _low(x) << count
    high = (_high(x) << count) | (_low(x) >> 1 >> ~count)
    return _pair(x.scalar, ops.select(count < 32, low, 0), ops.select(count < 32, high, low))


def _shift_right(x: Value, count: Value) -> Value:
    top = _top(x)
    high = top >> machine.convert(count, top.scalar)
    low = (_low(x) >> count) | (_high(x) << 1 << ~count)
    low = ops.select(count < 32, low, machine.convert(high, U32))
    return _pair(x.scalar, low, ops.select(count < 32, high, top >> 31 >> 1))


def _quotient(a: Value, b: Value) -> Value:
    def step(_: Value, rest: Value, digits: Value) -> tuple[Value, Value]:
        # The dividend leaves `digits` at the top while the quotient enters at the bottom.
        doubled = (rest << 1) | (digits >> 63)
        fits = (doubled >= b) | (_high(rest) >= 2**31)
        return ops.select(fits, doubled - b, doubled), (digits << 1) | build.cast(fits, U64)

    (quotient,) = build.if_(
        ops.eq(_high(a) | _high(b), 0),
        lambda: [build.cast(instruction("divide", U32, _low(a), _low(b)), U64)],
        lambda: build.for_(64, (const(U64, 0), a), step)[1:],
    )
    return quotient


def _to_float(x: Value) -> Value:
    size = relabel(ops.absolute(x), U64)
    # Keep the leading 31 or 32 bits, and whether any other is set: that decides the rounding.
    length = (bits(build.cast(_high(size), F32)) >> 23) - 126
    dropped = ops.select(ops.eq(_high(size), 0), const(U32, 0), length)
    kept = size >> build.cast(dropped, U64)
    sticky = ops.ne(kept << build.cast(dropped, U64), size)
    scale = ops.bitcast(dropped + 127 << 23, to=F32)
    rounded = build.cast(_low(kept) | build.cast(sticky, U32), F32) * scale
    return ops.select(x < 0, -rounded, rounded)


def _from_float(x: Value, to: Scalar) -> Value:
    size = ops.absolute(x)
    high = ops.floor(size * 2.0**-32)
    whole = _pair(to, machine.convert(size - high * 2.0**32, U32), machine.convert(high, U32))
    return ops.select(x < 0, -whole, whole)


def convert(x: Value, to: Scalar) -> Value:
    if to.is_float:
        return _to_float(x)
    if x.scalar.is_float:
        return _from_float(x, to)
    if x.scalar.bits == to.bits:
        return relabel(x, to)
    if x.scalar.bits == 64:
        return machine.convert(_low(x), to)
    return _pair(to, machine.convert(x, U32), x >> 31 if x.type is I32 else const(U32, 0))


def _by_words(combine: Callable[..., Value]) -> Definition:
    return lambda *xs: _pair(xs[0].scalar, combine(*map(_low, xs)), combine(*map(_high, xs)))


DEFINITIONS: dict[str, Definition] = {
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "divide": _quotient,
    "equal": lambda a, b: ops.eq((_low(a) ^ _low(b)) | (_high(a) ^ _high(b)), 0),
    "unequal": lambda a, b: ~ops.eq(a, b),
    "less": _less,
    "less_equal": lambda a, b: ~(b < a),
    "and": _by_words(ops.and_),
    "or": _by_words(ops.or_),
    "xor": _by_words(ops.xor),
    "not": _by_words(ops.not_),
    "shift_left": _shift_left,
    "shift_right": _shift_right,
}
