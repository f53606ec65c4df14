"""Python ints that are held as uint64, as a 64-bit hash is, and where they become signed again.

h = h * K % 2**64    unsigned
r = h >> 40          unsigned still, so that `r << 40` fits, but evidently small
r - 2**24            signed, since a small operand fits and the result may be negative
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence

from unspool.analysis.dataflow import DataFlow
from unspool.analysis.graphs import reachable
from unspool.frontend.library.promotion import holds, require_fit
from unspool.frontend.library.sign_checks import NegativeInt
from unspool.frontend.library.signs import (
    SIGN_OF,
    bits_and_sign,
    cast_with_sign,
    held_unsigned,
    with_sign,
)
from unspool.frontend.symbolic.context import Context
from unspool.frontend.symbolic.values import Number
from unspool.ir import build, ops
from unspool.ir.core import FALSE, Apply, Const, Primitive, Value
from unspool.ir.effects import Via
from unspool.ir.types import BOOL, I64, U64, Scalar

UNBOUNDED = 2**64 - 1
_FACTOR = 2**31 - 1  # Times any 32-bit number, it fits in an int64.
_TERM = 2**62 - 1  # The sum of two fits.
_ORDINARY = 2**61  # Stands for an int that is no likelier to overflow than an int64 is.
_INCREMENT = 2**40  # A total that grows by no more at a time counts as ordinary.

# From the greatest values of two operands, and the least of the second.
_BOUNDS: dict[Primitive, Callable[[int, int, int], int]] = {
    ops.add: lambda a, b, _: a + b,
    ops.mul: lambda a, b, _: a * b,
    ops.shl: lambda a, b, _: a << min(b, 64),
    ops.mod: lambda a, b, _: min(a, b - 1),
    ops.floordiv: lambda a, _, least: a // max(least, 1),
    ops.shr: lambda a, _, least: a >> least % 64,
    **dict.fromkeys((ops.and_, ops.minimum), lambda a, b, _: min(a, b)),
    **dict.fromkeys((ops.select, ops.maximum), lambda a, b, _: max(a, b)),
    **dict.fromkeys((ops.or_, ops.xor), lambda a, b, _: min(a + b, 2 ** (a | b).bit_length() - 1)),
}


def may_be_negative(*numbers: Number) -> bool:
    return any(n.type is I64 and (n.known is None or n.known < 0) for n in numbers)


def signed(cx: Context, *numbers: Number) -> Sequence[Number]:
    """Operands for a result that may be negative, as `hash % 3 - 1` is."""
    if not _are_within(cx, numbers, _TERM):
        return numbers
    return [Number(build.cast(number.value, I64), weak=True) for number in numbers]


def is_signed_mixture(cx: Context, numbers: Sequence[Number]) -> bool:
    """Whether a product of `numbers`, or a choice among them, is better held as an int64."""
    is_negative = any(may_be_negative(n) and n.known is not None for n in numbers)
    return may_be_negative(*numbers) and _are_within(cx, numbers, _TERM if is_negative else _FACTOR)


def are_unsigned(numbers: Sequence[Number]) -> bool:
    """Whether these are Python ints, and some are held unsigned."""
    are_ints = all(number.weak and not number.type.is_float for number in numbers)
    return are_ints and any(number.type is U64 for number in numbers)


def combined(cx: Context, primitive: Primitive, a: Number, b: Number) -> Number:
    """For operands that `are_unsigned`, and a primitive of `SIGN_OF`."""
    (x, p), (y, q) = _operand(cx, a), _operand(cx, b)
    bits = primitive(x, y)
    is_natural = p is FALSE and q is FALSE and primitive is not ops.sub
    return with_sign(cx, bits, FALSE if is_natural else SIGN_OF[primitive](x, bits, p, q))


def natural_divisor(cx: Context, number: Number) -> Value:
    hint = "it divides a 64-bit hash: first make the hash small with `>>`, or divide by `abs(...)`"
    return _as_unsigned(cx, number, hint)


def remainder(cx: Context, a: Number, divisor: Value) -> Number:
    bits, is_negative = _operand(cx, a)
    is_mask = isinstance(divisor, Const) and int(divisor.value).bit_count() == 1
    if is_negative is FALSE or is_mask:
        return Number(bits % divisor, weak=True)
    rest = ops.select(is_negative, ~bits, bits) % divisor
    mirrored = divisor - 1 - rest
    cx.bounds[mirrored] = _greatest(cx, rest)
    return Number(ops.select(is_negative, mirrored, rest), weak=True)


def held(cx: Context, number: Number) -> Number:
    """As a uint64, for an operation that is right only if it is not negative."""
    return number if number.type is U64 else with_sign(cx, *_operand(cx, number))


def as_choice(cx: Context, number: Number, to: Scalar) -> Value:
    """One of several numbers that must share a type. No integer type holds both -1 and 2**63."""
    if number.type.is_integer and to.is_integer and not holds(to, number):
        hint = "it shares a variable with such an integer: use `math.inf` or `sys.maxsize` as a "
        hint += "bound, and `% 2**64` for a seed"
        if number.weak and number.type is I64 and to is U64:
            return _as_unsigned(cx, number, hint)
        require_fit(number.value, to, hint)
    return cast_with_sign(cx, number, to)


def bound_of_choice(cx: Context, numbers: Sequence[Number]) -> int:
    """For a uint64 that is one of `numbers`, rounded up so that it settles in a loop."""

    def bound(number: Number) -> int:
        if number.type is BOOL:
            return 1
        if number.type is U64 or number.known is not None:
            return _greatest(cx, number.value)
        return UNBOUNDED if _is_hashed(cx, number.value) else _ORDINARY

    most = max(map(bound, numbers))
    if most <= _FACTOR:
        return _FACTOR
    return _ORDINARY if most <= _ORDINARY + _INCREMENT else UNBOUNDED


def _are_within(cx: Context, numbers: Sequence[Number], bound: int) -> bool:
    """Whether these are Python ints, some are held unsigned, and those are at most `bound`."""
    unsigned = (number.value for number in numbers if number.type is U64)
    return are_unsigned(numbers) and all(_greatest(cx, value) <= bound for value in unsigned)


def _greatest(cx: Context, value: Value, depth: int = 6) -> int:
    """A bound on a uint64, from the last few operations that made it."""
    if isinstance(value, Const):
        return int(value.value)
    op = cx.definitions.get(value)
    if not (isinstance(op, Apply) and op.primitive in _BOUNDS and depth):
        return cx.bounds.get(value, UNBOUNDED)
    a, b = (_greatest(cx, operand, depth - 1) for operand in op.operands[-2:])
    least = int(op.operands[-1].value) if isinstance(op.operands[-1], Const) else 0
    source = cx.definitions.get(op.operands[-1])
    if op.primitive is ops.mod and source and [v.type for v in source.operands] == [I64]:
        b = _FACTOR + 1  # A modulus that is an ordinary int gives one.
    return min(_BOUNDS[op.primitive](a, b, least), UNBOUNDED)


def _operand(cx: Context, number: Number) -> tuple[Value, Value]:
    """As `bits_and_sign`, but the sign of an int64 may only say that a product has wrapped."""
    bits, is_negative = bits_and_sign(cx, number)
    if number.type is I64 and _is_hashed(cx, number.value):
        return bits, FALSE
    # A small multiplier, as in `h * 31 + c`, may wrap or not.
    if number.type is I64 and _products_behind(cx, number.value):
        is_negative &= number.value >= -_FACTOR
    return bits, is_negative


def _as_unsigned(cx: Context, number: Number, hint: str) -> Value:
    if not may_be_negative(number):
        return build.cast(number.value, U64)
    is_negative, value = _operand(cx, number)[1], held_unsigned(number.value)
    failure = NegativeInt(OverflowError, "Python integer {0} out of bounds for uint64", hint)
    build.check(~is_negative, failure, number.value, value)
    return value


def _is_hashed(cx: Context, value: Value) -> bool:
    """Whether it comes of a product that is meant to wrap round."""
    factors = (v for op in _products_behind(cx, value) for v in op.operands)
    return any(isinstance(v, Const) and abs(int(v.value)) > _FACTOR for v in factors)


def _products_behind(cx: Context, value: Value) -> list[Apply]:
    """The multiplications and left shifts of int64s that lead to `value`, also in past loops."""
    found, seen, products = [value], {value}, []
    for current in found:
        op = cx.definitions.get(current)
        sources: Iterable[Hashable] = ()
        if isinstance(op, Apply):
            sources = op.operands
            products += [op] if op.primitive in (ops.mul, ops.shl) else []
        elif op and op.blocks:
            sources = reachable([current], DataFlow([op]).sources(Via.COPY))
        for source in sources:
            if isinstance(source, Value) and source.type is I64 and source not in seen:
                seen.add(source)
                found.append(source)
    return products
