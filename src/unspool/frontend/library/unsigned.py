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
from unspool.frontend.symbolic.context import Context
from unspool.frontend.symbolic.values import Number
from unspool.ir import build, ops
from unspool.ir.core import Apply, Const, Primitive, Value, emit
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


def as_factors(cx: Context, *numbers: Number) -> Sequence[Number]:
    """A product of part of a hash may need all 64 bits, and then it cannot be negative too."""
    if is_signed_mixture(cx, numbers):
        return signed(cx, *numbers)
    if _are_within(cx, numbers, _TERM):
        hint = "it multiplies part of a 64-bit hash: write that part as `int(np.int64(...))`"
        for number in filter(may_be_negative, numbers):
            _require_natural(cx, number.value, hint)
    return numbers


def as_choice(cx: Context, number: Number, to: Scalar) -> Value:
    """One of several numbers that must share a type. No integer type holds both -1 and 2**63."""
    if number.type.is_integer and to.is_integer and not holds(to, number):
        hint = "it shares a variable with such an integer: use `math.inf` or `sys.maxsize` as a "
        hint += "bound, and `% 2**64` for a seed"
        if number.weak and number.type is I64 and to is U64:
            _require_natural(cx, number.value, hint)
            if (number.known or 0) < 0:  # Folded, the cast would be lost to `defer_sign_checks`.
                cast = Apply(primitive=ops.cast, operands=(number.value,), results=(Value(to),))
                return emit(cast).result
        else:
            require_fit(number.value, to, hint)
    return build.cast(number.value, to)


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
    unsigned = [number.value for number in numbers if number.type is U64]
    if not unsigned or not all(number.weak and not number.type.is_float for number in numbers):
        return False
    return all(_greatest(cx, value) <= bound for value in unsigned)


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


def _require_natural(cx: Context, value: Value, hint: str) -> None:
    """Refuse a negative int64, unless its sign only says that a product has wrapped round."""
    if _is_hashed(cx, value):
        return
    is_natural = value >= 0
    if _products_behind(cx, value):  # A small multiplier, as in `h * 31 + c`, may wrap or not.
        is_natural |= value < -_FACTOR
    message = "Python integer {0} out of bounds for uint64"
    build.check(is_natural, NegativeInt(OverflowError, message, hint), value)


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
