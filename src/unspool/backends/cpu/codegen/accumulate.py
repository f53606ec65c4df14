"""Scatter-adds in a kernel: how terms get from SIMD lanes into a thread's private buffers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial, reduce
from operator import add, or_

from unspool.backends.cpu.codegen import memory, runs
from unspool.backends.cpu.codegen.group import fold, stashed
from unspool.backends.cpu.codegen.memory import LaneAddresses, update
from unspool.backends.cpu.codegen.sampling import Sampler
from unspool.backends.cpu.codegen.serial import ScalarEmitter
from unspool.backends.cpu.codegen.views import ArrayDescriptor
from unspool.backends.cpu.native.privatization import PrivateBuffers
from unspool.backends.cpu.schedule import costs
from unspool.backends.cpu.schedule.choices import Schedule
from unspool.backends.cpu.schedule.sharing import SharedArray
from unspool.backends.llvm import flow
from unspool.backends.llvm.values import NULL, Reg, i64, literal, offset, splat
from unspool.ir import nodes
from unspool.ir.core import Op, Value

_MOST_IN_ONE_PASS = 8


class AddStrategy(Enum):
    REGISTER = "in a register, for each row"
    PER_LANE = "in a register's worth of memory for each element"
    ACROSS = "by a sum across lanes"
    SIDE_BY_SIDE = "as whole vectors"
    SCATTER = "lane by lane"
    SCALAR = "one term at a time"


def strategies(schedule: Schedule) -> dict[nodes.Access, AddStrategy]:
    """How the terms of each addition to a shared array leave their lanes."""
    nest, vectors = schedule.nest, schedule.vectors
    per_row = nest.computed_from(nest.loop.body.params[axis] for axis in schedule.order[:-1])

    def strategy(op: nodes.Access, shared: SharedArray) -> AddStrategy:
        if vectors is None or op not in vectors.ops:
            return AddStrategy.SCALAR
        uniformity = vectors.uniformity_at(op)
        step = costs.array_step(op, uniformity)
        if step != 0:
            return AddStrategy.SIDE_BY_SIDE if step in (-1, 1) else AddStrategy.SCATTER
        if not shared.can_wait or schedule.lanes == 1 or not uniformity.uniform(*op.indices):
            return AddStrategy.ACROSS
        if all(index in per_row or nest.invariant(index) for index in op.indices):
            return AddStrategy.REGISTER
        return (
            AddStrategy.ACROSS
            if shared.band or shared.array.array.strided
            else AddStrategy.PER_LANE
        )

    return {op: strategy(op, shared) for shared in schedule.shared for op in shared.additions}


def lanes_kept(schedule: Schedule, shared: SharedArray) -> int:
    return min(
        schedule.lanes,
        schedule.nest.facts.target.register_bits // shared.array.array.element.bits,
    )


@dataclass
class _DeferredAdds:
    """Additions deferred to the end of a block, so that they share one branch or lane loop."""

    sampler: Sampler
    scattered: dict[Sequence[Op], memory.RunWrite] = field(default_factory=dict)
    # Each addition, with its place, its terms, its per-lane buffer and the elements before that.
    per_lane: list[tuple[Op, LaneAddresses, Reg, Reg, Reg]] = field(default_factory=list)

    def defer(self, run: Sequence[Op], place: LaneAddresses, terms: Sequence[Reg]) -> None:
        stashed(memory.interleaved(terms))
        self.scattered[tuple(run)] = place, terms
        if len(self.scattered) == _MOST_IN_ONE_PASS:
            self.scatter()

    def scatter(self) -> None:
        writes = list(self.scattered.values())
        sample = partial(self.sampler.scattered, list(self.scattered), writes[0][0].group)
        memory.scatter(writes, adds=True, afterwards=sample)
        self.scattered.clear()

    def add_per_lane(self) -> None:
        for op, place, terms, buffer, skipped in self.per_lane:
            strides = tuple(stride * terms.lanes for stride in place.view.strides)
            origin = offset(buffer, terms.scalar, -skipped * terms.lanes)
            spaced = replace(place.view, data=origin, strides=strides)
            self._add(op, spaced, spaced.address([index.base for index in place.indices]), terms)

    def add_across_lanes(self) -> None:
        for op, place, terms, *_ in self.per_lane:
            self._add(op, place.view, place.start(), fold(add, terms))

    def _add(self, op: Op, view: ArrayDescriptor, address: Reg, terms: Reg) -> None:
        update(address, terms, adds=True)
        self.sampler.adjacent(op, view, address, terms)


class Accumulator:
    """A kernel's `Accessor`. It is made at the kernel's start."""

    def __init__(self, schedule: Schedule, serial: ScalarEmitter) -> None:
        self.schedule, self.serial = schedule, serial
        self.strategies = strategies(schedule)
        private_buffers = PrivateBuffers(serial.services.context.private_buffers)
        self.shared = {
            op: each for each in schedule.shared for op in (*each.additions, *each.others)
        }
        self.private = {each: private_buffers[k].private for k, each in enumerate(schedule.shared)}
        self.starts = {each: private_buffers[k].start for k, each in enumerate(schedule.shared)}
        self.per_lane = {
            each: private_buffers[k].per_lane for k, each in enumerate(schedule.shared)
        }
        self.skipped = {
            each: private_buffers[k].skipped if each.window else i64(0)
            for k, each in enumerate(schedule.shared)
        }
        self.registers = {
            op: (flow.variable(NULL), flow.variable(self._zeros(op)))
            for op, strategy in self.strategies.items()
            if strategy is AddStrategy.REGISTER
        }
        self.batches: list[_DeferredAdds] = []
        for op, each in self.shared.items():
            if op in serial.sampler.regions:
                direct = self.private[each].eq(self.starts[each])
                if self.strategies[op] is AddStrategy.PER_LANE:
                    direct &= self.per_lane[each].eq(0)
                serial.sampler.is_direct[op] = direct

    def _zeros(self, op: Op) -> Reg:
        return literal(op.operands[-1].scalar, 0, self.schedule.lanes)

    def own_part(self, op: nodes.Access) -> tuple[ArrayDescriptor, Sequence[Value]]:
        """Where this thread keeps its terms for the element of an access to a shared array."""
        shared, view = self.shared[op], self.serial.views[op.array]
        skipped = len(shared.prefix)
        return view.part(
            skipped, offset(self.private[shared], view.element, -self.skipped[shared])
        ), op.indices[skipped:]

    def has_copy(self, op: nodes.Access) -> Reg:
        """Whether the element of a load or store can have terms that are not yet in the array."""
        shared, view = self.shared[op], self.serial.views[op.array]
        skipped = len(shared.prefix)
        start = view.address(self.serial.read(op.indices[:skipped]))
        return start.eq(self.starts[shared]) & self.private[shared].ne(start)

    def _own_place(self, op: nodes.Access, place: LaneAddresses) -> LaneAddresses:
        view, indices = self.own_part(op)
        return LaneAddresses(place.group, view, place.given[len(op.indices) - len(indices) :])

    def load(self, op: nodes.Load, place: LaneAddresses) -> Reg:
        value = place.load()
        if op not in self.shared:
            return value
        own = self._own_place(op, place)
        return flow.usually(~self.has_copy(op), lambda: value, lambda: value + own.load())

    def write(self, op: nodes.Write, place: LaneAddresses, value: Reg) -> None:
        sampler = self.serial.sampler
        if op not in self.shared:
            place.write(value, isinstance(op, nodes.AddTo))
            sampler.across_lanes(op, place, value)
            return
        shared, own, strategy = self.shared[op], self._own_place(op, place), self.strategies.get(op)
        if strategy is None:
            place.write(value, adds=False)
            with flow.when(self.has_copy(op), rare=True):
                own.write(literal(value.scalar, 0), adds=False)
        elif strategy is AddStrategy.REGISTER:
            address, total = self.registers[op]
            address.set(own.start())
            total.set(place.group.blend(total.get() + value, total.get()))
        elif strategy is AddStrategy.PER_LANE:
            terms = fold(add, place.group.blend(value, 0), lanes_kept(self.schedule, shared))
            self.batches[-1].per_lane.append(
                (op, own, terms, self.per_lane[shared], self.skipped[shared])
            )
        elif shared.can_wait and not own.compact:
            self.batches[-1].defer([op], own, [splat(value, place.group.lanes)])
        else:
            own.write(value, adds=True)
            sampler.across_lanes(op, own, value)

    def takes_runs(self, op: nodes.Access) -> bool:
        return op not in self.shared or self.shared[op].can_wait

    def write_run(
        self, run: Sequence[nodes.Write], place: LaneAddresses, values: Sequence[Reg]
    ) -> None:
        if run[0] in self.shared:
            self.batches[-1].defer(run, self._own_place(run[0], place), values)
        else:
            runs.write_run(run, place, values, self.serial.sampler)

    @contextmanager
    def batch(self) -> Iterator[None]:
        self.batches.append(batch := _DeferredAdds(self.serial.sampler))
        yield
        self.batches.pop()
        if batch.scattered:
            batch.scatter()
        if batch.per_lane:
            missing = reduce(or_, [per_lane.eq(0) for *_, per_lane, _ in batch.per_lane])
            flow.if_(missing, batch.add_across_lanes, batch.add_per_lane)

    def end_row(self) -> None:
        for op, (address, total) in self.registers.items():
            with flow.when(address.get().ne(0)):
                update(address.get(), term := fold(add, total.get()), adds=True)
                view, _ = self.own_part(op)
                self.serial.sampler.adjacent(op, view, address.get(), term)
            address.set(NULL)
            total.set(self._zeros(op))
