"""Type promotion by NumPy 2's rules (NEP 50), with Python floats in the working precision."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from unspool.frontend.symbolic.context import Context
from unspool.frontend.symbolic.values import Number
from unspool.ir import build, ops
from unspool.ir.core import Apply, Const, Primitive, Value, const
from unspool.ir.nodes import Failure
from unspool.ir.types import BOOL, I64, U64, Scalar, scalar_of

# From the greatest values of two operands, and the least of the second.
_BOUNDS: dict[Primitive, Callable[[int, int, int], int]] = {
    ops.add: lambda a, b, _: a + b,
    ops.mul: lambda a, b, _: a * b,
    ops.and_: lambda a, b, _: min(a, b),
    ops.select: lambda a, b, _: max(a, b),
    ops.mod: lambda a, b, _: min(a, b - 1),
    ops.floordiv: lambda a, _, least: a // max(least, 1),
    ops.shr: lambda a, _, least: a >> least % 64,
}


def common_type(cx: Context, numbers: Sequence[Number]) -> Scalar:
    """A Python number adopts the type of NumPy operands, unless it is of a higher kind."""
    strong = [number.type for number in numbers if not number.weak]
    if any(number.type.is_float for number in numbers):
        floats = [type.part for type in strong if type.is_float]
        widest = max(floats, key=lambda type: type.bits, default=cx.precision)
        return widest.complex if any(number.type.is_complex for number in numbers) else widest
    integers = [type.dtype for type in strong if type.is_integer]
    if integers:
        joined = scalar_of(np.result_type(*integers))
        return cx.precision if joined.is_float else joined  # Nothing holds both int64 and uint64.
    types = {number.type for number in numbers}
    return U64 if U64 in types else I64 if I64 in types else BOOL


def float_type(cx: Context, numbers: Sequence[Number]) -> Scalar:
    type = common_type(cx, numbers)
    return type if type.is_float else cx.precision


def holds(type: Scalar, number: Number) -> bool:
    """Whether an integer type is sure to hold the integer `number`."""
    if number.known is None:
        return bool(np.can_cast(number.type.dtype, type.dtype))
    limits = np.iinfo(type.dtype)
    return bool(limits.min <= number.known <= limits.max)


def choice_type(cx: Context, numbers: Sequence[Number]) -> tuple[Scalar, bool]:
    """The type, and the weakness, of a number that may be any one of `numbers`."""
    type, weak = common_type(cx, numbers), all(number.weak for number in numbers)
    if type.is_integer and type.bits < 64 and not all(holds(type, n) for n in numbers):
        return I64, True
    return type, weak


def convert(number: Number, to: Scalar) -> Value:
    """As NumPy casts: a Python int must fit, and the others wrap around."""
    if number.weak and number.type.is_integer and to.is_integer and not holds(to, number):
        require_fit(number.value, to)
    return build.cast(number.value, to)


def as_choice(cx: Context, number: Number, to: Scalar) -> Value:
    """One of several numbers that must share a type. No integer type holds both -1 and 2**63."""
    may_change = number.type.is_integer and to.is_integer and not holds(to, number)
    if may_change and not (number.weak and to is U64 and _is_hashed(cx, number.value)):
        hint = "it shares a variable with such an integer: use `math.inf` or `sys.maxsize` as a "
        require_fit(number.value, to, hint + "bound, and `% 2**64` for a seed")
    return build.cast(number.value, to)


def _is_hashed(cx: Context, value: Value) -> bool:
    """Whether it comes of a product that is meant to wrap round, so that its sign says nothing."""
    pending, seen = [value], set[Apply]()
    while pending:
        if isinstance(op := cx.definitions.get(pending.pop()), Apply) and op not in seen:
            seen.add(op)
            factors = op.operands if op.primitive is ops.mul and op.result.type is I64 else ()
            if any(isinstance(v, Const) and abs(int(v.value)) >= 2**31 for v in factors):
                return True
            pending += [v for v in op.operands if v.type is I64]
    return False


def signed(cx: Context, *numbers: Number, below: int = 2**62) -> Sequence[Number]:
    """Operands for a result that may be negative, as `hash % 3 - 1` is.

    Python ints that are held unsigned become signed, if they are all evidently `below` a bound.
    """
    unsigned = [number for number in numbers if number.type is U64]
    if not unsigned or not all(number.weak and number.type.is_integer for number in numbers):
        return numbers
    if any(_greatest(cx, number.value) >= below for number in unsigned):
        return numbers
    return [Number(build.cast(number.value, I64), weak=True) for number in numbers]


def may_be_negative(*numbers: Number) -> bool:
    return any(n.type is I64 and (n.known is None or n.known < 0) for n in numbers)


def _greatest(cx: Context, value: Value, depth: int = 6) -> int:
    """A bound on a uint64, from the last few operations that made it."""
    if isinstance(value, Const):
        return int(value.value)
    op, most = cx.definitions.get(value), 2**64 - 1
    if not (isinstance(op, Apply) and op.primitive in _BOUNDS and depth):
        return most
    a, b = (_greatest(cx, operand, depth - 1) for operand in op.operands[-2:])
    least = int(op.operands[-1].value) if isinstance(op.operands[-1], Const) else 0
    source = cx.definitions.get(op.operands[-1])
    if op.primitive is ops.mod and source and [v.type for v in source.operands] == [I64]:
        b = 2**31  # A modulus that is an ordinary int gives one.
    return min(_BOUNDS[op.primitive](a, b, least), most)


def require_fit(
    value: Value,
    type: Scalar,
    hint: str = "convert the narrower operand first, for example with `int(...)`",
) -> None:
    inner, outer = np.iinfo(type.dtype), np.iinfo(value.scalar.dtype)
    low, high = max(inner.min, outer.min), min(inner.max, outer.max)
    failure = Failure(
        OverflowError, f"Python integer {{0}} out of bounds for {type.dtype.name}", hint
    )
    build.check((value >= low) & (value <= high), failure, value)


def unify(cx: Context, *numbers: Number, to: Scalar | None = None) -> list[Value]:
    """The operands of one operation, in their common type or in the one given."""
    type = to or common_type(cx, numbers)
    if all(number.weak for number in numbers):
        return [build.cast(number.value, type) for number in numbers]
    return [convert(number, type) for number in numbers]


def result_of(value: Value, *operands: Number) -> Number:
    return Number(value, all(operand.weak for operand in operands))


def nonzero(value: Value) -> Value:
    return value if value.type is BOOL else ops.ne(value, const(value.scalar, 0))
