"""A group of SIMD lanes (ISPC's gang): its execution mask, and the values that it holds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from unspool.backends.cpu.target import Target
from unspool.backends.llvm import flow
from unspool.backends.llvm.code import current
from unspool.backends.llvm.instructions import (
    convert,
    intrinsic,
    lane,
    lane_bits,
    load,
    shuffle,
    stack,
    store,
)
from unspool.backends.llvm.values import TRUE, Reg, i64, literals, offset, select, splat
from unspool.ir.types import I32, I64, Scalar

# Bytes. On Intel's processors, a load from the upper half of a wider store waits until it is done.
_WIDEST_FORWARDED = 32


class LinearPiece(NamedTuple):
    """The remaining lanes before `stop` hold `base` plus their number times `step`."""

    stop: Reg
    base: Reg
    step: int


Pieces = tuple[Reg, list[LinearPiece]]  # They hold if the first is true.


@dataclass(frozen=True, eq=False)
class BaseOffsets:
    """An i64 that differs between lanes, in a form that is cheaper than a vector of i64.

    If `guard` holds, a running lane has `base` plus either its number times `step`, or its element
    of `narrow`. If not, which should be rare, `exact` works out any one lane in scalar code.
    """

    base: Reg
    step: int = 0
    narrow: Reg | None = None  # Of i32.
    bits: int = 27  # What is added to the base is below 2**bits in size.
    guard: Reg = TRUE
    exact: Callable[[Reg], Reg] | None = None
    depth: int = 0  # Of calls in `exact`.
    pieces: Callable[[], Pieces] | None = None  # What holds more often than `guard` does.

    def likely_at(self, which: Reg) -> Reg:
        if self.narrow is None:
            return self.base + which * self.step
        return self.base + convert(lane(self.narrow, which), I64)


Lanes = Reg | BaseOffsets  # A register of one lane stands for all.


def at(value: Lanes, which: Reg) -> Reg:
    """What one running lane holds."""
    if isinstance(value, Reg):
        return lane(value, which)
    if value.exact is None or value.guard.number:
        return value.likely_at(which)
    return value.exact(which)


def fold(combine: Callable[[Reg, Reg], Reg], vector: Reg, lanes: int = 1) -> Reg:
    """Combine the halves of a vector until only `lanes` are left."""
    while vector.lanes > lanes:
        half = vector.lanes // 2
        if half == 1:
            return combine(lane(vector, 0), lane(vector, 1))
        vector = combine(shuffle(vector, range(half)), shuffle(vector, range(half, 2 * half)))
    return vector


def spill(address: Reg, vector: Reg) -> None:
    """Store it in pieces from which narrower loads can be forwarded."""
    step, lanes = _WIDEST_FORWARDED // vector.scalar.bytes, range(vector.lanes)
    if vector.lanes <= step:
        store(address, vector)
        return
    for first in lanes[::step]:
        piece = shuffle(vector, lanes[first : first + step])
        store(offset(address, vector.scalar, first), piece, volatile=True)


def stashed(vector: Reg) -> Reg:
    """The address of a copy of `vector`, from which single lanes are cheap to read."""

    def write() -> Reg:
        size = vector.lanes * vector.scalar.bytes
        slot = stack(size, min(size & -size, 64))
        spill(slot, vector)
        return slot

    return current().once(("stash", vector.text), write)


@dataclass(frozen=True, eq=False)
class Group:
    """Code runs only while some lane of its `mask` is set. Other lanes may hold anything."""

    target: Target
    lanes: int
    mask: Reg = TRUE
    count: Reg | None = None  # If it is known that just so many first lanes run.

    @property
    def full(self) -> bool:
        return bool(self.mask.number)

    def where(self, condition: Reg) -> Group:
        return Group(self.target, self.lanes, splat(self.mask & condition, self.lanes))

    def first_lanes(self, count: Reg) -> Group:
        return replace(self.where(self.numbers() < convert(count, I32)), count=count)

    def numbers(self, step: int = 1) -> Reg:
        return literals(I32, [k * step for k in range(self.lanes)])

    def any(self, condition: Reg = TRUE) -> Reg:
        chosen = self.mask & condition
        return chosen if chosen.lanes == 1 else lane_bits(chosen).ne(0)

    def all(self, condition: Reg) -> Reg:
        return ~self.any(~condition)

    def bits(self) -> Reg:
        return i64(2**self.lanes - 1) if self.full else lane_bits(self.mask).viewed(I64)

    def first(self) -> Reg:
        return (
            i64(0) if self.full or self.count is not None else intrinsic("cttz", self.bits(), TRUE)
        )

    def last(self) -> Reg:
        if self.count is not None:
            return self.count - 1
        return i64(self.lanes - 1) if self.full else 63 - intrinsic("ctlz", self.bits(), TRUE)

    def blend(self, new: Reg, old: Reg | int) -> Reg:
        return splat(select(self.mask, new, old), self.lanes)

    @contextmanager
    def each(self) -> Iterator[Reg]:
        """Run the `with` for the number of each running lane, in order."""
        left = flow.variable(self.bits())
        with flow.loop() as leave_if:
            bits = left.get()
            yield intrinsic("cttz", bits, TRUE)
            left.set(bits & bits - 1)
            leave_if((bits & bits - 1).eq(0))

    def by_lane(self, scalar: Scalar, compute: Callable[[Reg], Reg]) -> Reg:
        """The vector of what `compute` gives for each running lane."""
        slot = stack(self.lanes * scalar.bytes, min(self.lanes * scalar.bytes, 64))
        with self.each() as which:
            store(offset(slot, scalar, which), compute(which))
        return load(scalar, slot, self.lanes)

    def offsets(self, value: BaseOffsets) -> Reg:
        return self.numbers(value.step) if value.narrow is None else value.narrow

    def vector(self, value: Lanes) -> Reg:
        if isinstance(value, Reg):
            return splat(value, self.lanes)
        return current().once(
            value,
            lambda: flow.usually(
                value.guard,
                lambda: convert(self.offsets(value), I64) + value.base,
                lambda: self.by_lane(I64, lambda which: at(value, which)),
            ),
        )

    def register(self, value: Lanes) -> Reg:
        """A scalar if the value is uniform, and otherwise a vector."""
        return value if isinstance(value, Reg) else self.vector(value)
