"""Vectorised primitives, which keep linear indices scalar and other indices in 32 bits.

Indices are i64, which takes twice the registers of a float and lacks many vector instructions. So
they stay `BaseOffsets` for as long as they can: a scalar for a linear value, else 32-bit lanes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import and_
from typing import NamedTuple

from unspool import maths
from unspool.analysis.uniformity import Linear, Variation
from unspool.backends.cpu.codegen.group import BaseOffsets, Group, Lanes, Pieces, at
from unspool.backends.cpu.codegen.pieces import pieces_after
from unspool.backends.llvm import flow, primitives
from unspool.backends.llvm.instructions import below, concatenate, convert, intrinsic, shuffle
from unspool.backends.llvm.values import TRUE, Reg, alike, i64, literal, pure, select, splat
from unspool.ir import ops
from unspool.ir.core import Primitive
from unspool.ir.types import BOOL, F32, F64, I32, I64, U64, Scalar

SMALL = 28  # A number of this many bits leaves room for some additions in an i32.
_DEEPEST = 6  # Beyond this, a value is made a vector, so that rare paths stay short.
_LARGEST_DIVISOR = 2**48
NATIVE_TO_AVX512 = (maths.scale, ops.rsqrt)
_COMPARISONS = (ops.eq, ops.ne, ops.lt, ops.le)
_DIVISIONS = (ops.floordiv, ops.mod)


def is_outlined(primitive: Primitive) -> bool:
    return primitive in maths.EXPANSIONS and primitive not in NATIVE_TO_AVX512


def apply_to_registers(primitive: Primitive, operands: Sequence[Reg], to: Scalar) -> Reg:
    if primitive is maths.scale:
        return _avx512("mask.scalef", *alike(*operands))
    if primitive is ops.rsqrt:
        return _rsqrt(*operands)
    return primitives.apply(primitive, operands, to)


def _rsqrt(x: Reg) -> Reg:
    """Newton's steps from an estimate of 14 bits, which is exact where the result is 0 or inf."""
    estimate = found = _avx512("rsqrt14", x)
    for _ in range(x.scalar.bits // 32):
        error = intrinsic("fma", *alike(-(x * found), found, 1))
        found = intrinsic("fma", found * 0.5, error, found)
    root = x * estimate  # It is NaN just where `found` is, and is known sooner.
    return select(root.eq(root), found, estimate)


def _avx512(name: str, *operands: Reg) -> Reg:
    """An instruction on floats that LLVM has no portable name for, at any number of lanes."""
    x = operands[0]
    bits = x.lanes * x.scalar.bits
    if bits > 512:
        halves = range(x.lanes // 2), range(x.lanes // 2, x.lanes)
        return concatenate(*(_avx512(name, *(shuffle(v, h) for v in operands)) for h in halves))
    if x.lanes == 1:
        return at(_avx512(name, *(splat(v, 128 // x.scalar.bits) for v in operands)), i64(0))
    function = f"llvm.x86.avx512.{name}.{'ps' if x.scalar is F32 else 'pd'}.{bits}"
    rounding = ["i32 4"] * (bits == 512 and len(operands) == 2)
    given = ", ".join([*map(str, operands), str(x), f"i{max(x.lanes, 8)} -1", *rounding])
    return pure(x.scalar, x.lanes, f"call {x.type} @{function}({given})", *operands)


def is_small(scalar: Reg, bits: int = SMALL) -> Reg:
    return below(scalar + 2**bits - 1, 2 ** (bits + 1) - 1)


class Narrow(NamedTuple):
    """An i64 as i32, in one lane or all, if `guard` holds. Its size is below 2**bits."""

    value: Reg
    bits: int
    guard: Reg


def narrowed(group: Group, value: Lanes) -> Narrow | None:
    if isinstance(value, Reg):
        if value.lanes > 1:
            return None
        bits = SMALL if value.number is None else int(value.number).bit_length()
        return Narrow(convert(value, I32), bits, is_small(value, bits)) if bits < 32 else None
    if value.base.number == 0:
        return Narrow(group.offsets(value), value.bits, value.guard)
    base = narrowed(group, value.base)
    if base is None or max(base.bits, value.bits) >= 31:
        return None
    total = group.offsets(value) + base.value
    return Narrow(total, max(base.bits, value.bits) + 1, value.guard & base.guard)


def _base_offsets(value: Lanes) -> BaseOffsets | None:
    if isinstance(value, BaseOffsets):
        return value
    return BaseOffsets(value, bits=0) if value.lanes == 1 else None


def _guards(values: Sequence[BaseOffsets | Narrow]) -> Reg:
    return reduce(and_, [value.guard for value in values], TRUE)


@dataclass(frozen=True)
class VectorApply:
    """One primitive on operands that are not all uniform."""

    group: Group
    primitive: Primitive
    operands: Sequence[Lanes]
    to: Scalar

    def result(self, variation: Variation) -> Lanes:
        if variation is not None:
            return self.linear(variation)
        found = None
        if self.primitive is ops.cast:
            found = self._cast(self.operands[0])
        elif any(isinstance(operand, BaseOffsets) for operand in self.operands):
            found = self._sum() or self._unwrapped() or self._in_32_bits()
        if isinstance(found, BaseOffsets) and found.depth > _DEEPEST:
            return self.group.vector(found)
        return self._on_vectors() if found is None else found

    def exact(self, which: Reg) -> Reg:
        return primitives.apply(self.primitive, [at(v, which) for v in self.operands], self.to)

    def guarded(
        self, likely: BaseOffsets, guard: Reg, pieces: Callable[[], Pieces] | None = None
    ) -> BaseOffsets:
        depth = 1 + max(v.depth if isinstance(v, BaseOffsets) else 0 for v in self.operands)
        depth = 0 if guard.number else depth
        return replace(likely, guard=guard, exact=self.exact, depth=depth, pieces=pieces)

    def _usually(self, guard: Reg, likely: Reg) -> Reg:
        likely = splat(likely, self.group.lanes)
        return flow.usually(guard, lambda: likely, lambda: self.group.by_lane(self.to, self.exact))

    def _on_vectors(self) -> Reg:
        divisor = self.operands[-1]
        if self.primitive in _DIVISIONS and not (
            isinstance(divisor, Reg) and divisor.number is not None
        ):
            return self._divided()
        registers = [self.group.register(operand) for operand in self.operands]
        return splat(apply_to_registers(self.primitive, registers, self.to), self.group.lanes)

    def _divided(self) -> Reg:
        """No processor divides integer vectors. A mask, or else floats, serve for most divisors."""
        group, to, place = self.group, self.to, _DIVISIONS.index(self.primitive)
        wide = U64 if to is U64 else I64
        a = convert(group.vector(self.operands[0]), wide)
        b = convert(group.register(self.operands[1]), wide)

        def in_floats() -> list[Reg]:
            return [convert(_divmod_in_floats(a, b)[place], to)]

        def by_a_power_of_two() -> list[Reg]:
            return [convert(a & b - 1 if place else a >> intrinsic("cttz", b, TRUE), to)]

        def likely() -> Reg:
            is_a_power = (b & b - 1).eq(0) if b.lanes == 1 else ~TRUE
            return flow.if_(is_a_power, by_a_power_of_two, in_floats)[0]

        suits = group.all(below(b - 1, _LARGEST_DIVISOR))
        return flow.usually(suits, likely, lambda: group.by_lane(to, self.exact))

    def linear(self, variation: Linear) -> BaseOffsets:
        chooses = self.primitive is ops.select
        parts = [part for operand in self.operands[chooses:] if (part := _base_offsets(operand))]
        guard = _guards(parts)
        if chooses:
            choice = self.group.register(self.operands[0])
            if parts[0].step == parts[1].step:
                base = select(choice, parts[0].base, parts[1].base)
            else:
                first = parts[0].step == variation.step
                base = parts[not first].base
                guard &= self.group.all(choice if first else ~choice)
        elif self.primitive in (ops.wrap, ops.minimum, ops.maximum, *_DIVISIONS):
            # These have one slope in each piece, so what holds at both ends holds between.
            ends = (self.group.first(), self.group.last())
            base, other = (
                primitives.apply(self.primitive, [p.likely_at(end) for p in parts], I64)
                - end * variation.step
                for end in ends
            )
            guard &= base.eq(other)
        else:
            base = primitives.apply(self.primitive, [part.base for part in parts], I64)
        pieces = pieces_after(self.primitive, parts, self.group)
        return self.guarded(BaseOffsets(base, variation.step), guard, pieces)

    def _cast(self, value: Lanes) -> Lanes | None:
        if isinstance(value, BaseOffsets):
            if self.to.is_integer and self.to.bits <= 32:
                low = self.group.offsets(value) + convert(value.base, I32)
                return self._usually(value.guard, convert(low, self.to))
            small = narrowed(self.group, value)
            return small and self._usually(small.guard, convert(small.value, self.to))
        source = value.scalar
        if self.to is I64 and source.is_float:
            fits = self.group.all(intrinsic("fabs", value) < 2.0**SMALL)
            return self.guarded(BaseOffsets(i64(0), narrow=convert(value, I32), bits=SMALL), fits)
        if self.to is I64 and (source is I32 or source.bits < 32):
            bits = 1 if source is BOOL else min(source.bits, 31)
            return BaseOffsets(i64(0), narrow=convert(value, I32), bits=bits)
        return None

    def _sum(self) -> BaseOffsets | None:
        """Sums keep their uniform part in the base, so that `i` and `i + 1` share a vector."""
        if self.primitive not in (ops.add, ops.sub):
            return None
        a, b = map(_base_offsets, self.operands)
        if a is None or b is None:
            return None
        base = primitives.apply(self.primitive, [a.base, b.base], I64)
        if b.bits == 0 or (a.bits == 0 and self.primitive is ops.add):
            return self.guarded(replace(b if b.bits else a, base=base), _guards([a, b]))
        if max(a.bits, b.bits) >= 31:
            return None
        narrow = primitives.apply(self.primitive, [self.group.offsets(v) for v in (a, b)], I32)
        total = BaseOffsets(base, narrow=narrow, bits=max(a.bits, b.bits) + 1)
        return self.guarded(total, _guards([a, b]))

    def _unwrapped(self) -> BaseOffsets | None:
        """An index is seldom negative, and left as it is it goes on sharing its vector."""
        index = self.operands[0]
        if self.primitive is not ops.wrap or not isinstance(index, BaseOffsets):
            return None
        small = narrowed(self.group, index)
        return small and self.guarded(index, small.guard & self.group.all(small.value >= 0))

    def _in_32_bits(self) -> Lanes | None:
        primitive, chooses = self.primitive, self.primitive is ops.select
        if self.to is not (BOOL if primitive in _COMPARISONS else I64):
            return None
        parts = [p for value in self.operands[chooses:] if (p := narrowed(self.group, value))]
        if len(parts) < len(self.operands) - chooses:
            return None
        values, guard = [part.value for part in parts], _guards(parts)
        if primitive in _COMPARISONS:
            return self._usually(guard, primitives.apply(primitive, values, BOOL))
        bits = _result_bits(primitive, parts)
        if bits is None or bits > 31:
            return None
        if primitive in _DIVISIONS and values[1].number is None:
            guard &= self.group.all(values[1] > 0)
            a, b = alike(*values)
            narrow = _modulo(self.group, a, b) if primitive is ops.mod else _quotient(a, b)
        else:
            choice = [self.group.register(self.operands[0])] * chooses
            narrow = primitives.apply(primitive, choice + values, I32)
        likely = BaseOffsets(i64(0), narrow=splat(narrow, self.group.lanes), bits=max(bits, 1))
        return self.guarded(likely, guard)


def _result_bits(primitive: Primitive, parts: Sequence[Narrow]) -> int | None:
    """A bound on the size of the result, where 32-bit arithmetic can give it."""
    a, b = parts[0], parts[-1]
    known = b.value.number
    if primitive in (ops.select, ops.minimum, ops.maximum):
        return max(a.bits, b.bits)
    if primitive in (ops.neg, ops.absolute, ops.floordiv, ops.or_, ops.xor):
        return max(a.bits, b.bits) + 1
    if primitive is ops.and_:
        return b.bits if known is not None and known >= 0 else max(a.bits, b.bits) + 1
    if primitive is ops.mod:
        return b.bits
    if primitive is ops.mul:
        return a.bits + b.bits
    if primitive in (ops.shl, ops.shr) and isinstance(known, int) and 0 <= known < 32:
        return a.bits + known if primitive is ops.shl else a.bits
    return None


def _quotient(a: Reg, b: Reg) -> Reg:
    """A quotient of 32-bit integers in float64 never rounds across a whole number."""
    return convert(intrinsic("floor", convert(a, F64) / convert(b, F64)), I32)


def _divmod_in_floats(a: Reg, b: Reg) -> tuple[Reg, Reg]:
    """Floor division of 64-bit integers, for 0 < b <= `_LARGEST_DIVISOR`.

    The first quotient is a little too small in size, and leaves a rest that a float64 holds. Half
    is added to that, so that no rounding carries the second quotient across a whole number.
    """
    inverse = literal(F64, 1) / convert(b, F64)
    rough = convert(convert(a, F64) * (inverse * (1 - 2.0**-50)), a.scalar)
    rest = (a - rough * b).viewed(I64)
    more = convert(intrinsic("floor", (convert(rest, F64) + 0.5) * inverse), I64).viewed(a.scalar)
    return rough + more, rest.viewed(a.scalar) - more * b


def _modulo(group: Group, a: Reg, b: Reg) -> Reg:
    """A periodic index is mostly within one period of its range."""
    near = select(a < 0, a + b, select(a < b, a, a - b))
    far = ~group.all(below(near, b))
    return flow.if_(far, lambda: [a - _quotient(a, b) * b], lambda: [near])[0]


def checked_index(
    group: Group, position: Lanes, length: Lanes, variation: Variation
) -> tuple[Lanes, Reg]:
    """The wrapped index, and a test that passes only if all running lanes are in bounds."""
    wrapping = VectorApply(group, ops.wrap, (position, length), I64)
    if variation is not None:
        assert isinstance(position, BaseOffsets) and isinstance(length, Reg)
        return _checked_linear(wrapping, position, length, variation)
    if isinstance(length, BaseOffsets) or length.lanes > 1:
        wrapped, lengths = group.vector(wrapping.result(None)), group.vector(length)
        return wrapped, group.all((wrapped >= 0) & (wrapped < lengths))
    # A test in 32 bits is exact for short axes. On others it always fails, as the bound is 0.
    bound = select(below(length, 2**SMALL), length, 0)
    if isinstance(position, Reg):
        guard = group.all(below(position, bound))
        likely = BaseOffsets(i64(0), narrow=convert(position, I32))
    else:
        low = group.offsets(position) + convert(position.base, I32)
        inside_bound = group.all(below(low, convert(bound, I32)))
        guard = position.guard & is_small(position.base) & inside_bound
        keeps_base = position.base.number is not None and position.narrow is not None
        likely = position if keeps_base else BaseOffsets(i64(0), narrow=low)
    return wrapping.guarded(replace(likely, bits=SMALL + 1), guard), guard


def _checked_linear(
    wrapping: VectorApply, position: BaseOffsets, length: Reg, variation: Linear
) -> tuple[BaseOffsets, Reg]:
    """Only the first and the last running lane need a look."""
    group = wrapping.group
    first, last = (position.likely_at(end) for end in (group.first(), group.last()))

    def with_wrapping() -> list[Reg]:
        wrapped = wrapping.linear(variation)
        inside = [below(select(end < 0, end + length, end), length) for end in (first, last)]
        return [wrapped.base, wrapped.guard, position.guard & inside[0] & inside[1]]

    plain = position.guard & below(first, length) & below(last, length)
    base, guard, fine = flow.if_(
        ~plain, with_wrapping, lambda: [position.base, TRUE, TRUE], rare=True
    )
    pieces = pieces_after(ops.wrap, [position, BaseOffsets(length)], group)
    return wrapping.guarded(BaseOffsets(base, variation.step), guard, pieces), fine


def identity(combiner: Primitive, scalar: Scalar, lanes: int = 1) -> Reg:
    if combiner is ops.add:
        return literal(scalar, -0.0, lanes)
    if scalar.is_float:
        return literal(scalar, float("inf" if combiner is ops.minimum else "-inf"), lanes)
    lowest = -(2 ** (scalar.bits - 1)) if scalar.kind == "i" else 0
    return literal(scalar, lowest - (combiner is ops.minimum), lanes)
