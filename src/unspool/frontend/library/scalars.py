"""Python's own functions of numbers: casts, `round`, and the `math` module."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from unspool.frontend.library import formulas, ufuncs
from unspool.frontend.library.broadcasting import (
    as_array,
    as_operand,
    converted,
    elementwise,
    sample,
)
from unspool.frontend.library.operands import as_element, as_integer, as_literal, as_number
from unspool.frontend.library.promotion import common_type, convert, nonzero, require_fit
from unspool.frontend.library.registry import FUNCTIONS, implements
from unspool.frontend.library.signs import cast_with_sign
from unspool.frontend.symbolic.context import Context
from unspool.frontend.symbolic.values import ArrayValue, Number, Object, Operand, integer
from unspool.ir import build, ops
from unspool.ir.core import Primitive, Value, const, is_const
from unspool.ir.nodes import Failure
from unspool.ir.types import BOOL, ELEMENTS, I64, U64, Scalar

_NAN = Failure(ValueError, "cannot convert float NaN to integer")
_HUGE = Failure(OverflowError, "cannot convert float {0} to a 64-bit integer")
_ON_ARRAYS = "use NumPy's function of the same name, or `.astype`, on an array"


def truth(cx: Context, thing: Object) -> Value:
    if isinstance(thing, ArrayValue) and all(is_const(length, 1) for length in thing.shape):
        return nonzero(thing.at([build.i64(0)] * thing.rank))
    if isinstance(thing, ArrayValue):
        reason = "the truth value of an array is ambiguous"
        raise cx.misuse(thing, reason, "use `.any()` or `.all()`")
    return nonzero(thing.value) if isinstance(thing, Number) else const(BOOL, bool(thing))


@implements(bool, operator.truth)
def _bool(cx: Context, x: Object = False, /) -> Number:
    return Number(truth(cx, x), weak=True)


@implements(operator.not_)
def _not(cx: Context, x: Object, /) -> Number:
    return Number(~truth(cx, x), weak=True)


@implements(float)
def _float(cx: Context, x: Object = 0.0, /) -> Number:
    if isinstance(x, str):
        try:
            return cx.literal(float(x))
        except ValueError as error:
            raise cx.misuse(x, str(error), "write a number, 'inf' or 'nan'") from None
    return _python(cx, cast_with_sign(cx, as_number(cx, x, _ON_ARRAYS), cx.precision))


@implements(int)
def _int(cx: Context, x: Object = 0, /) -> Number:
    number = as_number(cx, x, _ON_ARRAYS)
    if number.type is U64 and number.weak:
        return number
    if number.type is U64:
        require_fit(number.value, I64)
    if number.type.is_float:
        build.check(~ops.isnan(number.value), _NAN)
        build.check(ops.absolute(number.value) < 2.0**63, _HUGE, number.value)
    return integer(build.cast(number.value, I64))


@implements(operator.index)
def _index(cx: Context, x: Object, /) -> Number:
    return integer(as_integer(cx, x, "an index"))


@implements(method="item")
def _item(cx: Context, x: Object, /) -> Number:
    number = as_number(cx, x, "index the array first")
    if number.type.is_complex:
        return Number(build.cast(number.value, cx.precision.complex), weak=True)
    return _int(cx, number) if number.type.is_integer else _python(cx, number.value)


def _python(cx: Context, value: Value) -> Number:
    return Number(build.cast(value, cx.precision) if value.scalar.is_float else value, weak=True)


def _to_int(primitive: Primitive, cx: Context, x: Object, /) -> Number:
    value = as_number(cx, x, _ON_ARRAYS).value
    return _int(cx, Number(primitive(value) if value.scalar.is_float else value))


implements(math.floor)(partial(_to_int, ops.floor))
implements(math.ceil)(partial(_to_int, ops.ceil))
implements(math.trunc)(partial(_to_int, ops.trunc))


@implements(round)
def _round(cx: Context, number: Object, ndigits: Object = None) -> Number:
    if ndigits is None:
        return _to_int(ops.rint, cx, number)
    x = as_number(cx, number, _ON_ARRAYS)
    return Number(formulas.rounded(cx, x.value, as_number(cx, ndigits)), x.weak)


implements(abs)(FUNCTIONS[operator.abs].implementation)
implements(pow)(FUNCTIONS[operator.pow].implementation)


def _cast(to: Scalar, cx: Context, x: Object = 0, /) -> Operand:
    if isinstance(x, str) and to.is_float:
        x = _float(cx, x)
    operand = as_operand(cx, x)
    if isinstance(operand, Number):
        return Number(convert(operand, to))
    return converted(cx, operand, to)


for _dtype, _scalar in ELEMENTS.items():
    implements(_dtype.type)(partial(_cast, _scalar))


@implements(np.astype, method="astype")
def _astype(cx: Context, x: Object, dtype: Object, *, copy: Object = True) -> Operand:
    to = as_element(cx, dtype, cx.precision)
    if isinstance(x, ArrayValue) and x.element is to and not as_literal(cx, copy, "`copy`"):
        return x
    cast = elementwise(cx, lambda cx, number: Number(build.cast(number.value, to)), x)
    return as_array(cx, cast) if isinstance(x, ArrayValue) else cast


@implements(np.dtype)
def _dtype_of(cx: Context, dtype: Object, /) -> np.dtype[Any]:
    return as_element(cx, dtype, cx.precision).dtype


@implements(np.result_type)
def _result_type(cx: Context, first: Object, /, *rest: Object) -> np.dtype[Any]:
    def typed(thing: Object) -> Number:
        if isinstance(thing, Number | ArrayValue):
            return sample(thing)
        return Number(Value(as_element(cx, thing, cx.precision)))

    return common_type(cx, [typed(thing) for thing in (first, *rest)]).dtype


def _limits(describe: Callable[[Any], Object], cx: Context, dtype: Object, /) -> Object:
    try:
        return describe(as_element(cx, dtype, cx.precision).dtype)
    except ValueError as error:
        raise cx.error(str(error), "`np.finfo` takes floats, and `np.iinfo` integers") from None


implements(np.finfo)(partial(_limits, np.finfo))
implements(np.iinfo)(partial(_limits, np.iinfo))


def _floats(cx: Context, *things: Object) -> list[Value]:
    """The operands of a `math` function, in the working precision unless one is wider."""
    values = [as_number(cx, thing, _ON_ARRAYS).value for thing in things]
    types = [cx.precision, *(value.scalar for value in values if value.scalar.is_float)]
    return [build.cast(value, max(types, key=lambda type: type.bits)) for value in values]


def _register(function: Callable[..., Any], formula: Callable[..., Value]) -> None:
    def implementation(cx: Context, *operands: Object) -> Number:
        return _python(cx, formula(*_floats(cx, *operands)))

    parameters = inspect.signature(function).parameters.values()
    required = [parameter for parameter in parameters if parameter.default is parameter.empty]
    implements(function, signature=inspect.Signature(required))(implementation)


for _function in formulas.FORMULAS:
    if _function.math is not None:
        _register(_function.math, _function.formula)


@implements(math.log)
def _log(cx: Context, x: Object, base: Object = None, /) -> Number:
    logarithms = map(ops.log, _floats(cx, x) if base is None else _floats(cx, x, base))
    return _python(cx, reduce(operator.truediv, logarithms))


@implements(math.hypot)
def _hypot(cx: Context, *coordinates: Object) -> Number:
    first, *rest = _floats(cx, *(coordinates or (0.0,)))
    if len(rest) < 2:
        return _python(cx, ops.hypot(first, *rest) if rest else ops.absolute(first))
    # Nested calls of `hypot` would have a kink wherever two of the coordinates are zero.
    largest = ops.stop_gradient(reduce(ops.maximum, map(ops.absolute, (first, *rest))))
    shift = ops.exponent(largest)
    scaled = [ops.ldexp(x, -shift) for x in (first, *rest)]
    return _python(cx, ops.ldexp(ops.sqrt(reduce(operator.add, (x * x for x in scaled))), shift))


@implements(math.modf)
def _modf(cx: Context, x: Object, /) -> tuple[Number, ...]:
    (value,) = _floats(cx, x)
    return _python(cx, formulas.fraction(value)), _python(cx, ops.trunc(value))


@implements(math.frexp)
def _frexp(cx: Context, x: Object, /) -> tuple[Number, ...]:
    (value,) = _floats(cx, x)
    return _python(cx, formulas.mantissa(value)), integer(ops.exponent(value))


@implements(math.ldexp)
def _ldexp(cx: Context, x: Object, i: Object, /) -> Number:
    return _python(cx, ops.ldexp(_floats(cx, x)[0], as_integer(cx, i, "the exponent")))


@implements(math.isclose)
def _isclose(
    cx: Context, a: Object, b: Object, *, rel_tol: Object = 1e-9, abs_tol: Object = 0.0
) -> Number:
    x, y, relative, absolute = _floats(cx, a, b, rel_tol, abs_tol)
    gap, size = ops.absolute(x - y), ops.maximum(ops.absolute(x), ops.absolute(y))
    near = (gap <= ops.maximum(relative * size, absolute)) & formulas.isfinite(size)
    return _python(cx, near | ops.eq(x, y))


def _on_integers(rule: Callable[..., Number], start: int, cx: Context, *numbers: Object) -> Number:
    values = [integer(as_integer(cx, number, "each argument")) for number in numbers]
    return integer(reduce(partial(rule, cx), values, integer(start)).value)


implements(math.gcd)(partial(_on_integers, ufuncs.gcd, 0))
implements(math.lcm)(partial(_on_integers, ufuncs.lcm, 1))


@implements(math.isqrt)
def _isqrt(cx: Context, n: Object, /) -> Number:
    square = as_integer(cx, n, "the argument of `isqrt`")
    build.check(square >= 0, Failure(ValueError, "isqrt() argument must be nonnegative"))

    def newton(root: Value) -> Value:
        return (root + square // root) >> 1

    start = ops.minimum(square, math.isqrt(2**63 - 1))
    return integer(build.while_(lambda r: newton(r) < r, [start], lambda r: [newton(r)])[0])


@implements(math.factorial)
def _factorial(cx: Context, n: Object, /) -> Number:
    count = as_integer(cx, n, "the argument of `factorial`")
    build.check(count >= 0, Failure(ValueError, "factorial() not defined for negative values"))
    too_large = Failure(OverflowError, "{0}! does not fit in 64 bits", "use `math.gamma(n + 1)`")
    build.check(count <= 20, too_large, count)
    return integer(build.for_(count, [build.i64(1)], lambda k, product: [product * (k + 1)])[0])


@implements(math.comb)
def _comb(cx: Context, n: Object, k: Object, /) -> Number:
    total, chosen = (as_integer(cx, x, "each argument of `comb`") for x in (n, k))
    build.check((total >= 0) & (chosen >= 0), Failure(ValueError, "comb() of a negative number"))
    too_large = Failure(OverflowError, "comb({0}, {1}) overflows 64 bits", "use `math.lgamma`")

    def step(j: Value, ways: Value) -> list[Value]:
        build.check(ways <= (2**63 - 1) // (total - j), too_large, total, chosen)
        return [ways * (total - j) // (j + 1)]

    start = build.cast(chosen <= total, I64)
    return integer(build.for_(ops.minimum(chosen, total - chosen), [start], step)[0])
