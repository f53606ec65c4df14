"""Flattening of ragged inner loops: the trips of several iterations fill one vector.

Each lane of a *pack* makes one trip for the iteration that *owns* it. It borrows that iteration's
values by a permutation, and hands its terms back through a sum over the lanes with the same owner.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from operator import add

from unspool.backends.cpu.codegen.arithmetic import identity
from unspool.backends.cpu.codegen.group import BaseOffsets, Group, Lanes, at, fold
from unspool.backends.cpu.codegen.permute import permute
from unspool.backends.cpu.codegen.vector import PartialResults, VectorEmitter
from unspool.backends.cpu.schedule.packing import pooled_sums, row_start
from unspool.backends.llvm import flow, primitives
from unspool.backends.llvm.code import current
from unspool.backends.llvm.instructions import convert, lane, maximum, minimum, shuffle
from unspool.backends.llvm.values import Reg, literal, select
from unspool.ir import nodes, ops
from unspool.ir.core import Op, Primitive, Value
from unspool.ir.types import I32, I64

# A round takes at most 2**_ROUND_BITS trips from each iteration, so that it can count in 32 bits.
_ROUND_BITS = 24

Combine = Callable[[Reg, Reg], Reg]


def _scan(group: Group, combine: Combine, vector: Reg, nothing: Reg, owners: Reg | None) -> Reg:
    """Combine each lane with all before it, or with those before it that have its owner."""
    lanes, distance = group.lanes, 1
    while distance < lanes:
        picks = [k - distance if k >= distance else lanes for k in range(lanes)]
        earlier = shuffle(vector, picks, nothing)
        if owners is not None:
            earlier = select(owners.eq(shuffle(owners, picks)), earlier, nothing)
        vector, distance = combine(earlier, vector), 2 * distance
    return vector


class _PackedTrips:
    """The trips of a group's iterations laid end to end: each lane's go from `begins` to `ends`."""

    def __init__(self, group: Group, limits: Reg, skipped: Reg) -> None:
        self.skipped = skipped
        counts = convert(minimum(maximum(limits - skipped, 0), 2**_ROUND_BITS), I32)
        self.ends = _scan(group, add, counts, literal(I32, 0, group.lanes), None)
        self.begins = self.ends - counts
        self.busy = Group(group.target, group.lanes).where(counts > 0)
        self.total = convert(lane(self.ends, group.lanes - 1), I64)


class _Pack(VectorEmitter):
    """The trips of a round from `position` on."""

    def __init__(
        self, around: VectorEmitter, loop: nodes.Loop, round: _PackedTrips, position: Reg
    ) -> None:
        assert around.vectors.packed
        super().__init__(around.serial, around.vectors.packed, around.facts, around.memory)
        self.around, self.op, self.round, self.position = around, loop, round, position
        self.whole, self.permute = self.group, partial(permute, self.facts.target)
        self.group = self.whole.first_lanes(minimum(round.total - position, self.whole.lanes))
        self.places = self.whole.numbers() + convert(position, I32)
        self.owners = self._find_owners()
        counters = self.places - self.permute(round.begins, self.owners)
        self.values[loop.counter] = BaseOffsets(round.skipped, narrow=counters, bits=_ROUND_BITS)

    def __getitem__(self, value: Value) -> Lanes:
        if self.uniformity.uniform(value) or value in self.values:
            return super().__getitem__(value)
        return current().once((self, value), lambda: self._borrowed(self.around[value]))

    def _find_owners(self) -> Reg:
        """A binary search for the first iteration that ends after each lane's place."""
        owners, half = literal(I32, 0, self.whole.lanes), self.whole.lanes
        while half := half // 2:
            is_over = self.permute(self.round.ends, owners + (half - 1)) <= self.places
            owners = select(is_over, owners + half, owners)
        return owners

    def _borrowed(self, held: Lanes) -> Lanes:
        if isinstance(held, Reg):
            return self.permute(held, self.owners)
        offsets = self.permute(self.whole.offsets(held), self.owners)
        return replace(
            held,
            step=0,
            narrow=offsets,
            exact=lambda which: at(held, convert(lane(self.owners, which), I64)),
        )

    def lower(self, op: Op) -> None:
        start = row_start(op, self.op)
        if start is None or self.uniformity[op.result] is None:
            super().lower(op)
        else:
            self.values[op.result] = self._consecutive(start)

    def _consecutive(self, start: Value) -> BaseOffsets:
        """`start + counter`, which goes on from row to row if each starts where the last ended."""
        round = self.round
        origins = self.around.group.vector(self.around[start]) - convert(round.begins, I64)
        origin = lane(origins, round.busy.first())
        return BaseOffsets(
            origin + round.skipped + self.position,
            step=1,
            guard=round.busy.all(origins.eq(origin)),
            exact=lambda which: at(self[start], which) + at(self[self.op.counter], which),
        )


class _HandOver:
    """Gives the terms of each pack to their owners one pack late.

    A segmented sum is a long chain. So delayed, it runs while the next pack waits for its gathers.
    """

    def __init__(
        self,
        whole: Group,
        round: _PackedTrips,
        reductions: Sequence[tuple[Primitive, flow.Variable]],
    ) -> None:
        self.whole, self.round, self.reductions = whole, round, reductions
        self.first = flow.variable(convert(round.total, I32))
        self.owners = flow.variable(literal(I32, 0, whole.lanes))
        self.terms = [flow.variable(literal(v.scalar, 0, v.lanes)) for _, v in reductions]

    def take(self, pack: _Pack, terms: Sequence[Reg]) -> None:
        self.settle()
        self.first.set(convert(pack.position, I32))
        self.owners.set(pack.owners)
        for waiting, each in zip(self.terms, terms, strict=True):
            waiting.set(each)

    def settle(self) -> None:
        """Combine what waits into each iteration's own."""
        round, lanes = self.round, self.whole.lanes
        first, owners = self.first.get(), self.owners.get()
        ends = minimum(round.ends - first, lanes)
        has_trips = ends > maximum(round.begins - first, 0)
        for (kind, held), terms in zip(self.reductions, self.terms, strict=True):
            combine, nothing = primitives.binary(kind), identity(kind, held.scalar, lanes)
            scanned = _scan(self.whole, combine, terms.get(), nothing, owners)
            own = permute(self.whole.target, scanned, ends - 1 & lanes - 1)
            held.set(combine(held.get(), select(has_trips, own, nothing)))


class PackingEmitter(VectorEmitter):
    def loop(self, op: nodes.Loop) -> None:
        if not self.vectors.packs(op):
            super().loop(op)
            return
        if op.descending:
            self.services.note_depth()
        lanes = self.group.lanes
        pooled = pooled_sums(op, self.vectors.loops[0], self.facts)

        def start(kind: Primitive, carry: nodes.Carry) -> Reg:
            init, nothing = self.carried(carry.init, None), identity(kind, carry.init.scalar)
            return self.group.blend(init, nothing) if carry.result in pooled else init

        partials = PartialResults(op, self.facts, start)
        owned = [each for each in partials.reductions if each[1].result not in pooled]
        limits = self.group.blend(maximum(self.group.vector(self[op.limit]), 0), 0)
        with _steps(fold(maximum, limits), 2**_ROUND_BITS, op.descending) as (skipped, _):
            round = _PackedTrips(self.group, limits, skipped)
            whole = Group(self.group.target, lanes)
            late = _HandOver(whole, round, [(kind, held) for kind, _, held in owned])
            with _steps(round.total, lanes, op.descending) as (position, done):
                self.services.during_trip(round.total, done, lanes)
                pack = _Pack(self, op, round, position)
                for kind, carry, _ in partials.reductions:
                    pack.define(carry.param, identity(kind, carry.param.scalar, lanes))
                pack.block(partials.body)
                for _, carry, held in partials.reductions:
                    if carry.result in pooled:
                        old = held.get()
                        held.set(pack.group.blend(old + pack.carried(carry.next, None), old))
                late.take(pack, [pack.carried(carry.next, None) for _, carry, _ in owned])
                partials.after_step(pack)
            late.settle()
            self.services.after_loop(round.total)
        self.serial.sampler.after_loop(op)
        self.bind([op.trips], [limits])
        for result, held in zip(op.results[1:], partials.held.values(), strict=True):
            self.bind([result], [self._in_one_lane(held.get()) if result in pooled else held.get()])

    def _in_one_lane(self, terms: Reg) -> Reg:
        """Their sum, in a lane that runs. Idle lanes have made trips too."""
        is_first = self.group.numbers().eq(convert(self.group.first(), I32))
        return select(is_first, fold(add, terms), identity(ops.add, terms.scalar))


@contextmanager
def _steps(count: Reg, step: int, descending: bool) -> Iterator[tuple[Reg, Reg]]:
    """Each of `range(0, count, step)` in the order asked for, and how far the loop has come."""
    last = count - 1 >> step.bit_length() - 1
    with flow.count(0, last + 1) as k:
        yield (last - k if descending else k) * step, k * step
