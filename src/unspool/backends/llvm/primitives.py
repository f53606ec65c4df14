"""The basic primitives of the IR as instructions, at any lane count."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from unspool.backends.llvm.instructions import bitcast, convert, intrinsic, maximum, minimum
from unspool.backends.llvm.values import Reg, alike, compare, select
from unspool.ir import ops
from unspool.ir.core import Primitive
from unspool.ir.types import Scalar


def apply(primitive: Primitive, operands: Sequence[Reg], to: Scalar) -> Reg:
    """Scalar operands are spread over the lanes of the others."""
    if primitive is ops.cast:
        return cast(operands[0], to)
    if primitive is ops.bitcast:
        return bitcast(operands[0], to)
    return _RULES[primitive](*operands)


def binary(primitive: Primitive) -> Callable[[Reg, Reg], Reg]:
    return _RULES[primitive]


def cast(value: Reg, to: Scalar) -> Reg:
    if not (value.scalar.is_float and to.is_integer):
        return convert(value, to)
    if value.lanes == 1:
        return intrinsic("fptosi.sat" if to.kind == "i" else "fptoui.sat", value, to=to)
    limits = np.iinfo(to.dtype)  # LLVM would take a saturating cast lane by lane.
    clamped = select(value >= limits.max + 1, limits.max, convert(value, to))
    return select(value.eq(value), select(value <= limits.min, limits.min, clamped), 0)


def floor_divmod(a: Reg, b: Reg) -> tuple[Reg, Reg]:
    """Python's `divmod`, with (0, 0) for a divisor of zero and no trap on overflow."""
    if isinstance(b.number, int) and b.number > 0 and b.number.bit_count() == 1:
        return a >> b.number.bit_length() - 1, a & b.number - 1
    if a.scalar.kind == "u":
        divisor = select(b.eq(0), 1, b)
        return select(b.eq(0), 0, a // divisor), a % divisor
    traps = b.eq(0) | b.eq(-1)
    divisor = select(traps, 1, b)
    quotient = a // divisor
    rest = a - quotient * divisor
    overshot = rest.ne(0) & ((rest ^ b) < 0)
    quotient = select(traps, a * b, quotient - convert(overshot, a.scalar))
    return quotient, select(overshot, rest + b, rest)


def _absolute(x: Reg) -> Reg:
    return (
        intrinsic("fabs", x) if x.scalar.is_float else maximum(x, -x) if x.scalar.kind == "i" else x
    )


def _intrinsic(name: str) -> Callable[..., Reg]:
    return lambda *operands: intrinsic(name, *alike(*operands))


_RULES: dict[Primitive, Callable[..., Reg]] = {
    ops.add: operator.add,
    ops.sub: operator.sub,
    ops.mul: operator.mul,
    ops.neg: operator.neg,
    ops.div: operator.truediv,
    ops.floordiv: lambda a, b: floor_divmod(a, b)[0],
    ops.mod: lambda a, b: floor_divmod(a, b)[1],
    ops.absolute: _absolute,
    ops.mulz: lambda gradient, slope: select(gradient.ne(0), gradient * slope, 0),
    ops.minimum: minimum,
    ops.maximum: maximum,
    **{test: partial(compare, test.name) for test in (ops.eq, ops.ne, ops.lt, ops.le)},
    ops.isnan: lambda x: compare("uno", x, x),
    ops.select: select,
    ops.and_: operator.and_,
    ops.or_: operator.or_,
    ops.xor: operator.xor,
    ops.not_: operator.invert,
    ops.shl: lambda x, count: x << (count & x.scalar.bits - 1),
    ops.shr: lambda x, count: x >> (count & x.scalar.bits - 1),
    ops.wrap: lambda i, n: select(i < 0, i + n, i),
    ops.stop_gradient: lambda x: x,
    **{
        primitive: _intrinsic(primitive.name)
        for primitive in (ops.fma, ops.sqrt, ops.floor, ops.ceil, ops.trunc, ops.rint, ops.copysign)
    },
}
