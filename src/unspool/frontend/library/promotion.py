"""Type promotion by NumPy 2's rules (NEP 50), with Python floats in the working precision."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from unspool.frontend.library.signs import cast_with_sign
from unspool.frontend.symbolic.context import Context
from unspool.frontend.symbolic.values import Number
from unspool.ir import build, ops
from unspool.ir.core import Value, const
from unspool.ir.nodes import Failure
from unspool.ir.types import BOOL, I64, U64, Scalar, scalar_of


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
    if type.is_float or all(number.weak for number in numbers):
        return [cast_with_sign(cx, number, type) for number in numbers]
    return [convert(number, type) for number in numbers]


def result_of(value: Value, *operands: Number) -> Number:
    return Number(value, all(operand.weak for operand in operands))


def nonzero(value: Value) -> Value:
    return value if value.type is BOOL else ops.ne(value, const(value.scalar, 0))
