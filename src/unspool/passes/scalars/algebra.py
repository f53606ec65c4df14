"""Algebraic simplification. Each identity holds for every operand, NaN and infinities included.

A rule gets the operands and gives a simpler value, or None. Of commutative operands, a literal
comes last.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from unspool.analysis.ranges import Ranges
from unspool.ir import build, ops
from unspool.ir.core import FALSE, TRUE, Const, Primitive, Value, const, is_const
from unspool.ir.types import BOOL, I64, Scalar

Rule = Callable[..., Value | None]
RULES: dict[Primitive, Rule] = {}
COMMUTATIVE = {ops.add, ops.mul, ops.and_, ops.or_, ops.xor, ops.eq, ops.ne}
COMMUTATIVE_ON_INTEGERS = {ops.minimum, ops.maximum}

_LOOK_BACK = 3  # How many operations deep a property of a float is traced.


def rule(primitive: Primitive) -> Callable[[Rule], Rule]:
    return lambda function: RULES.setdefault(primitive, function)


def simpler(
    known: Ranges, primitive: Primitive, operands: tuple[Value, ...], result: Scalar
) -> Value | None:
    if primitive is ops.cast:
        return _cast(known, operands[0], result)
    return RULES[primitive](known, *operands)


def _made_by(known: Ranges, value: Value, primitive: Primitive) -> tuple[Value, ...]:
    op = known.producers.get(value)
    return op.operands if op and op.primitive is primitive else ()


def _exponent_of_two(value: Value) -> int | None:
    if not isinstance(value, Const) or not 0 < value.value < math.inf:
        return None
    exponent = math.frexp(value.value)[1] - 1
    return exponent if value.value.item() == 2**exponent else None


def _is_finite(known: Ranges, x: Value, depth: int = _LOOK_BACK) -> bool:
    if isinstance(x, Const):
        return bool(np.isfinite(x.value))
    op = known.producers.get(x)
    if op is None or not depth:
        return False
    if op.primitive is ops.cast:
        return not op.operands[0].scalar.is_float
    keeps_finite = op.primitive in (ops.neg, ops.absolute, ops.select, ops.minimum, ops.maximum)
    return keeps_finite and all(_is_finite(known, v, depth - 1) for v in op.operands[-2:])


def _is_never_minus_zero(known: Ranges, x: Value, depth: int = _LOOK_BACK) -> bool:
    op = known.producers.get(x)
    if op is None or not depth:
        return False
    if op.primitive is ops.add:
        return any(_is_never_minus_zero(known, v, depth - 1) for v in op.operands)
    square = op.primitive is ops.mul and op.operands[0] is op.operands[1]
    return square or op.primitive in (ops.absolute, ops.exp)


@rule(ops.add)
def _(known: Ranges, a: Value, b: Value) -> Value | None:
    if is_const(b, 0):
        neutral = not a.scalar.is_float or b is const(a.scalar, -0.0)
        return a if neutral or _is_never_minus_zero(known, a) else None
    if negated := _made_by(known, b, ops.neg):
        return a - negated[0]
    if (negated := _made_by(known, a, ops.neg)) and a.scalar.is_float:
        return b - negated[0]
    return None


@rule(ops.sub)
def _(known: Ranges, a: Value, b: Value) -> Value | None:
    if b is const(b.scalar, 0):
        return a
    negated = _made_by(known, b, ops.neg)
    return a + negated[0] if negated else None


@rule(ops.neg)
def _(known: Ranges, x: Value) -> Value | None:
    return next(iter(_made_by(known, x, ops.neg)), None)


@rule(ops.mul)
def _(known: Ranges, a: Value, b: Value) -> Value | None:
    if is_const(b, 1):
        return a
    if is_const(b, -1):
        return -a
    if is_const(b, 0) and not b.scalar.is_float:
        return b
    if a is b and (signed := _made_by(known, a, ops.absolute)):
        return signed[0] * signed[0]  # Which has its second derivative at 0 too.
    negated = _made_by(known, a, ops.neg)
    if negated and (isinstance(b, Const) or _made_by(known, b, ops.neg)):
        return negated[0] * -b
    return None


@rule(ops.mulz)
def _(known: Ranges, gradient: Value, slope: Value) -> Value | None:
    if is_const(gradient, 0):
        return gradient
    if isinstance(gradient, Const) or _is_finite(known, slope):
        return gradient * slope
    # Signs move outwards, where they turn an addition into a subtraction.
    if negated := _made_by(known, gradient, ops.neg):
        return -ops.mulz(negated[0], slope)
    negated = _made_by(known, slope, ops.neg)
    return -ops.mulz(gradient, negated[0]) if negated else None


@rule(ops.mulzz)
def _(known: Ranges, a: Value, b: Value) -> Value | None:
    """A factor needs no test for zero if it is a literal, or if the other is finite."""
    for tested, other in ((a, b), (b, a)):
        if is_const(other, 0):
            return other
        if isinstance(other, Const) or _is_finite(known, tested):
            return ops.mulz(tested, other)
    return None


@rule(ops.div)
def _(known: Ranges, a: Value, b: Value) -> Value | None:
    exponent = _exponent_of_two(b)
    return a * 2.0**-exponent if exponent is not None and abs(exponent) < 100 else None


@rule(ops.floordiv)
def _(known: Ranges, a: Value, b: Value) -> Value | None:
    exponent = _exponent_of_two(b)
    return None if exponent is None else a >> exponent


@rule(ops.mod)
def _(known: Ranges, a: Value, n: Value) -> Value | None:
    if _exponent_of_two(n) is not None:
        return a & (n - 1)
    if a.type is not I64:
        return None
    # The neighbours on a periodic grid need no division: (i - 1) % n, (i + 1) % n, (i + n - 1) % n.
    dividend, divisor = known.exact(a), known.exact(n)
    if known.proves(divisor - dividend - 1) and known.proves(dividend + divisor):
        return ops.wrap(a, n)
    if known.proves(dividend) and known.proves(divisor * 2 - dividend - 1):
        return ops.wrap(a - n, n)
    return None


@rule(ops.wrap)
def _(known: Ranges, i: Value, n: Value) -> Value | None:
    negative = known.compare(ops.lt, (i, const(i.scalar, 0)))
    return None if negative is None else i + n if negative else i


@rule(ops.shl)
@rule(ops.shr)
def _(known: Ranges, x: Value, count: Value) -> Value | None:
    return x if is_const(count, 0) else None


@rule(ops.absolute)
def _(known: Ranges, x: Value) -> Value | None:
    return x if x.type is I64 and known.proves(known.exact(x)) else None


def _in_order(known: Ranges, a: Value, b: Value) -> tuple[Value, Value] | None:
    if a is b or (a.type is I64 and known.proves(known.exact(b) - known.exact(a))):
        return a, b
    return (b, a) if a.type is I64 and known.proves(known.exact(a) - known.exact(b)) else None


@rule(ops.minimum)
def _(known: Ranges, a: Value, b: Value) -> Value | None:
    pair = _in_order(known, a, b)
    return pair[0] if pair else None


@rule(ops.maximum)
def _(known: Ranges, a: Value, b: Value) -> Value | None:
    pair = _in_order(known, a, b)
    return pair[1] if pair else None


def _comparison(relation: Primitive) -> Rule:
    def decide(known: Ranges, a: Value, b: Value) -> Value | None:
        if a is b and not a.scalar.is_float:
            return const(BOOL, relation in (ops.eq, ops.le))
        if a.type is BOOL and isinstance(b, Const):
            return a if (b is TRUE) == (relation is ops.eq) else ~a
        verdict = known.compare(relation, (a, b))
        return None if verdict is None else const(BOOL, verdict)

    return decide


RULES.update({relation: _comparison(relation) for relation in (ops.eq, ops.ne, ops.lt, ops.le)})


@rule(ops.not_)
def _(known: Ranges, x: Value) -> Value | None:
    return next(iter(_made_by(known, x, ops.not_)), None)


@rule(ops.and_)
def _(known: Ranges, a: Value, b: Value) -> Value | None:
    return a if a is b or b is TRUE else b if is_const(b, 0) else None


@rule(ops.or_)
def _(known: Ranges, a: Value, b: Value) -> Value | None:
    return a if a is b or is_const(b, 0) else b if b is TRUE else None


@rule(ops.xor)
def _(known: Ranges, a: Value, b: Value) -> Value | None:
    return a if is_const(b, 0) else ~a if b is TRUE else None


@rule(ops.select)
def _(known: Ranges, choice: Value, yes: Value, no: Value) -> Value | None:
    verdict = True if yes is no else known.decide(choice)
    if verdict is not None:
        return yes if verdict else no
    if negated := _made_by(known, choice, ops.not_):
        return ops.select(negated[0], no, yes)
    if yes.type is BOOL:
        if no is FALSE or no is choice:
            return choice & yes
        if yes is TRUE or yes is choice:
            return choice | no
        return ~choice & no if yes is FALSE else ~choice | yes if no is TRUE else None
    # For floats this would move a NaN, and the gradient at a tie.
    compared = _made_by(known, choice, ops.lt) or _made_by(known, choice, ops.le)
    if yes.scalar.is_integer and set(compared) == {yes, no}:
        return (ops.minimum if compared[0] is yes else ops.maximum)(yes, no)
    return None


def _cast(known: Ranges, x: Value, to: Scalar) -> Value | None:
    """Skip a first cast that loses nothing and stays among the floats, or among the rest."""
    if x.type is to:
        return x
    for source in _made_by(known, x, ops.cast):
        same_family = source.scalar.is_float == x.scalar.is_float
        if same_family and np.can_cast(source.scalar.dtype, x.scalar.dtype):
            return build.cast(source, to)
    return None
