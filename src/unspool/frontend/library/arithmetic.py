"""Python's operators on two numbers, or on one, with the meaning that CPython and NumPy give."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from unspool.frontend.library.promotion import common_type, float_type, holds, result_of, unify
from unspool.frontend.library.signs import bits_and_sign, magnitude, with_sign
from unspool.frontend.library.unsigned import (
    are_unsigned,
    combined,
    held,
    is_signed_mixture,
    may_be_negative,
    natural_divisor,
    remainder,
    signed,
)
from unspool.frontend.symbolic.complexes import part_of
from unspool.frontend.symbolic.context import Context
from unspool.frontend.symbolic.values import Number, kind_of
from unspool.ir import build, ops
from unspool.ir.core import Const, Primitive, Value, const
from unspool.ir.nodes import Failure
from unspool.ir.types import BOOL, I8, I64, U64, Scalar

Rule = Callable[..., Number]  # Takes the context, then numbers.

_LONGEST_PRODUCT = 16  # A float to a greater literal power would gather too much rounding.
_DIVISION_BY_ZERO = Failure(ZeroDivisionError, "integer division or modulo by zero")
_NEGATIVE_SHIFT = Failure(ValueError, "negative shift count {0}")
_NEGATIVE_POWER = Failure(
    ValueError,
    "an integer is raised to the negative power {0}",
    "make the base a float, as in `2.0 ** k`",
)


def _operands(cx: Context, *numbers: Number, bools: Scalar = I8) -> list[Value]:
    """Python's bools count as ints, and NumPy's as `bools`."""
    type = common_type(cx, numbers)
    if type is BOOL:
        type = I64 if all(number.weak for number in numbers) else bools
    return unify(cx, *numbers, to=type)


def _numeric(cx: Context, symbol: str, *numbers: Number) -> list[Value]:
    values = _operands(cx, *numbers, bools=BOOL)
    if values[0].type is BOOL:
        hint = "use `^` or `~`, or convert with `int(...)` or `.astype(...)`"
        raise cx.error(f"NumPy does not define `{symbol}` on bools", hint)
    return values


def _require_bits(cx: Context, symbol: str, *numbers: Number) -> None:
    if common_type(cx, numbers).is_float:
        found = " and ".join(map(kind_of, numbers))
        raise cx.error(f"`{symbol}` is not defined for {found}", "convert with `int(...)` first")


def add(cx: Context, a: Number, b: Number) -> Number:
    if may_be_negative(a, b):
        a, b = signed(cx, a, b)
    if are_unsigned((a, b)):
        return combined(cx, ops.add, a, b)
    x, y = _operands(cx, a, b, bools=BOOL)
    return result_of(x | y if x.type is BOOL else x + y, a, b)


def subtract(cx: Context, a: Number, b: Number) -> Number:
    a, b = signed(cx, a, b)
    if are_unsigned((a, b)):
        return combined(cx, ops.sub, a, b)
    x, y = _numeric(cx, "-", a, b)
    return result_of(x - y, a, b)


def multiply(cx: Context, a: Number, b: Number) -> Number:
    if is_signed_mixture(cx, (a, b)):
        a, b = signed(cx, a, b)
    if are_unsigned((a, b)):
        return combined(cx, ops.mul, a, b)
    x, y = _operands(cx, a, b, bools=BOOL)
    return result_of(x & y if x.type is BOOL else x * y, a, b)


def negative(cx: Context, a: Number) -> Number:
    if are_unsigned([a]):
        return subtract(cx, cx.literal(0), a)
    return result_of(-_numeric(cx, "-", a)[0], a)


def positive(cx: Context, a: Number) -> Number:
    return result_of(_numeric(cx, "+", a)[0], a)


def modulus(x: Value) -> Value:
    return ops.hypot(part_of(x, 0), part_of(x, 1)) if x.scalar.is_complex else ops.absolute(x)


def absolute(cx: Context, a: Number) -> Number:
    if are_unsigned([a]):
        return result_of(magnitude(*bits_and_sign(cx, a)), a)
    (x,) = _operands(cx, a, bools=BOOL)
    return result_of(x if x.scalar.kind in "bu" else modulus(x), a)


def divide(cx: Context, a: Number, b: Number) -> Number:
    x, y = unify(cx, a, b, to=float_type(cx, (a, b)))
    return result_of(x / y, a, b)


def _against_divisor(rest: Value, divisor: Value) -> tuple[Value, Value, Value]:
    """Whether the remainder's sign opposes the divisor's; the divisor's sign; `rest` times it."""
    sign = ops.copysign(1.0, ops.stop_gradient(divisor))
    aligned = rest * sign
    return aligned < 0.0, sign, aligned


def _dividend_and_divisor(cx: Context, a: Number, b: Number) -> list[Value]:
    if may_be_negative(a) or (b.known is not None and may_be_negative(b)):
        a, b = signed(cx, a, b)
    if are_unsigned((a, b)):
        return [held(cx, a).value, natural_divisor(cx, b)]
    return _operands(cx, a, b)


def floor_divide(cx: Context, a: Number, b: Number) -> Number:
    x, y = _dividend_and_divisor(cx, a, b)
    if x.scalar.is_integer:
        build.check(ops.ne(y, 0), _DIVISION_BY_ZERO)
        return result_of(x // y, a, b)
    # The floor of the rounded quotient would disagree with `%` just below a multiple.
    x, y = ops.stop_gradient(x), ops.stop_gradient(y)
    rest, quotient = ops.fmod(x, y), x / y
    whole = ops.rint((x - rest) / y) - build.cast(_against_divisor(rest, y)[0], x.scalar)
    return result_of(ops.select(ops.eq(y, 0.0), quotient, ops.copysign(whole, quotient)), a, b)


def modulo(cx: Context, a: Number, b: Number) -> Number:
    x, y = _dividend_and_divisor(cx, a, b)
    if x.scalar.is_integer:
        build.check(ops.ne(y, 0), _DIVISION_BY_ZERO)
        return (
            remainder(cx, a, y) if x.type is U64 and a.weak and b.weak else result_of(x % y, a, b)
        )
    wrong, sign, aligned = _against_divisor(ops.fmod(x, y), y)
    return result_of((aligned + ops.select(wrong, y * sign, 0.0)) * sign, a, b)


def power(cx: Context, a: Number, b: Number) -> Number:
    if a.type.is_complex or b.type.is_complex:
        z, w = unify(cx, a, b)
        return result_of(_complex_power(z, w, b), a, b)
    if a.weak and b.weak and b.known is not None and b.known < 0:
        a = Number(build.cast(a.value, cx.precision), weak=True)
    if are_unsigned((a, b)):
        a, b = held(cx, a), held(cx, b)
    x, y = _operands(cx, a, b)
    return result_of(float_power(x, y) if x.scalar.is_float else _integer_power(x, y), a, b)


def _complex_power(z: Value, w: Value, exponent: Number) -> Value:
    """Whole powers are products, as in NumPy, so that they are exact and smooth at 0."""
    if exponent.known is not None and float(exponent.known).is_integer():
        product = _repeated_product(z, int(abs(exponent.known)))
        return 1.0 / product if exponent.known < 0 else product
    if not exponent.type.is_float:
        count = build.cast(exponent.value, I64)
        return _integer_power(ops.select(count < 0, 1.0 / z, z), ops.absolute(count))
    return ops.sqrt(z) if exponent.known == 0.5 else ops.pow_(z, w)


def float_power(x: Value, y: Value) -> Value:
    if isinstance(x, Const) and x.value == 2:
        return ops.exp2(y)
    if not isinstance(y, Const) or not abs(y.value) <= _LONGEST_PRODUCT:
        return ops.pow_(x, y)
    exponent = float(y.value)
    if exponent.is_integer():
        product = _repeated_product(x, int(abs(exponent)))
        return 1.0 / product if exponent < 0 else product
    if exponent == 0.5:
        return ops.sqrt(x)
    # Positive half powers are left to `pow`: as products with a root they have no slope at 0.
    if exponent in (-0.5, -1.5, -2.5):
        return _repeated_product(ops.rsqrt(x), int(-2 * exponent))
    return ops.pow_(x, y)


def _repeated_product(x: Value, count: int) -> Value:
    if count < 2:
        return x if count else const(x.scalar, 1)
    half = _repeated_product(x, count // 2)
    return half * half * x if count % 2 else half * half


def _integer_power(x: Value, y: Value) -> Value:
    if y.scalar.kind == "i":
        build.check(y >= 0, _NEGATIVE_POWER, y)
    one = const(x.scalar, 1)
    if isinstance(y, Const):
        return _repeated_product(x, max(int(y.value), 0))
    if x is const(y.scalar, 2):
        return ops.select(y < y.scalar.bits, one << y, 0)

    def halve(rest: Value, square: Value, product: Value) -> tuple[Value, ...]:
        odd = ops.ne(rest & 1, 0)
        return rest >> 1, square * square, ops.select(odd, product * square, product)

    return build.while_(lambda rest, *_: rest > 0, (y, x, one), halve)[2]


def _bitwise(primitive: Primitive, symbol: str) -> Rule:
    def rule(cx: Context, a: Number, b: Number) -> Number:
        _require_bits(cx, symbol, a, b)
        if are_unsigned((a, b)):
            return combined(cx, primitive, a, b)
        return result_of(primitive(*unify(cx, a, b)), a, b)

    return rule


def invert(cx: Context, a: Number) -> Number:
    _require_bits(cx, "~", a)
    (a,) = signed(cx, a)
    if are_unsigned([a]):
        bits, is_negative = bits_and_sign(cx, a)
        return with_sign(cx, ~bits, ~is_negative)
    return result_of(~_operands(cx, a, bools=BOOL)[0], a)


def _shift(primitive: Primitive, symbol: str) -> Rule:
    def rule(cx: Context, a: Number, b: Number) -> Number:
        _require_bits(cx, symbol, a, b)
        if are_unsigned((a, b)):
            a, b = held(cx, a), held(cx, b)
        x, count = _operands(cx, a, b)
        if a.weak and b.weak:
            build.check(count >= 0, _NEGATIVE_SHIFT, count)
        bits = x.scalar.bits
        within = (count >= 0) & (count < bits)
        if isinstance(within, Const) and within.value:
            return result_of(primitive(x, count), a, b)
        keeps_sign = primitive is ops.shr and x.scalar.kind == "i"
        beyond = x >> (bits - 1) if keeps_sign else build.zero(x.scalar)
        return result_of(ops.select(within, primitive(x, count), beyond), a, b)

    return rule


def _comparison(test: Callable[[Value, Value], Value]) -> Rule:
    """Integers compare by their exact values, whatever their types."""

    def rule(cx: Context, a: Number, b: Number) -> Number:
        if a.type.is_float or b.type.is_float:
            return result_of(test(*unify(cx, a, b)), a, b)
        candidates = [t for t in (common_type(cx, (a, b)), I64, U64) if t.is_integer]
        for type in () if a.value in cx.signs or b.value in cx.signs else candidates:
            if holds(type, a) and holds(type, b):
                return result_of(test(build.cast(a.value, type), build.cast(b.value, type)), a, b)
        (x, p), (y, q) = bits_and_sign(cx, a), bits_and_sign(cx, b)
        by_sign = test(build.cast(q, I64), build.cast(p, I64))
        return result_of(ops.select(p ^ q, by_sign, test(x, y)), a, b)

    return rule


@dataclass(frozen=True)
class Operator:
    python: Callable[..., Any]
    ufunc: np.ufunc
    rule: Rule

    def __call__(self, cx: Context, *numbers: Number) -> Number:
        """Literals are worked out by Python, so that `2**63` or `1 << 64` does not wrap unseen."""
        if all(number.weak and number.known is not None for number in numbers):
            exact = _evaluate(self.python, [number.known for number in numbers])
            if exact is not None:
                return cx.literal(exact)
        return self.rule(cx, *numbers)


def _evaluate(function: Callable[..., Any], literals: list[Any]) -> int | float | None:
    """None where Python would raise, which is left to run time, or would take for ever."""
    if function in (operator.pow, operator.lshift) and abs(literals[1]) > 1024:
        return None
    if function is operator.invert:
        literals = [+literals[0]]  # Python deprecates `~` on its bools.
    try:
        result = function(*literals)
    except (ArithmeticError, TypeError, ValueError):
        return None
    return result if isinstance(result, int | float) else None


OPERATORS = {
    entry.python: entry
    for entry in (
        Operator(operator.add, np.add, add),
        Operator(operator.sub, np.subtract, subtract),
        Operator(operator.mul, np.multiply, multiply),
        Operator(operator.truediv, np.divide, divide),
        Operator(operator.floordiv, np.floor_divide, floor_divide),
        Operator(operator.mod, np.remainder, modulo),
        Operator(operator.pow, np.power, power),
        Operator(operator.neg, np.negative, negative),
        Operator(operator.pos, np.positive, positive),
        Operator(operator.abs, np.absolute, absolute),
        Operator(operator.and_, np.bitwise_and, _bitwise(ops.and_, "&")),
        Operator(operator.or_, np.bitwise_or, _bitwise(ops.or_, "|")),
        Operator(operator.xor, np.bitwise_xor, _bitwise(ops.xor, "^")),
        Operator(operator.invert, np.invert, invert),
        Operator(operator.lshift, np.left_shift, _shift(ops.shl, "<<")),
        Operator(operator.rshift, np.right_shift, _shift(ops.shr, ">>")),
        Operator(operator.lt, np.less, _comparison(operator.lt)),
        Operator(operator.le, np.less_equal, _comparison(operator.le)),
        Operator(operator.gt, np.greater, _comparison(operator.gt)),
        Operator(operator.ge, np.greater_equal, _comparison(operator.ge)),
        Operator(operator.eq, np.equal, _comparison(ops.eq)),
        Operator(operator.ne, np.not_equal, _comparison(ops.ne)),
    )
}
