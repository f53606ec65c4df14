"""Kernels: the body of a parallel loop, outlined as a function that runs a range of units.

A unit is one group of lanes, or one iteration of scalar code.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from unspool.backends.cpu.codegen import views
from unspool.backends.cpu.codegen.accumulate import Accumulator
from unspool.backends.cpu.codegen.arithmetic import identity
from unspool.backends.cpu.codegen.group import fold
from unspool.backends.cpu.codegen.memory import update
from unspool.backends.cpu.codegen.packets import PacketEmitter
from unspool.backends.cpu.codegen.packing import PackingEmitter
from unspool.backends.cpu.codegen.sampling import Sampler
from unspool.backends.cpu.codegen.serial import ScalarEmitter
from unspool.backends.cpu.codegen.services import Registry, Services
from unspool.backends.cpu.codegen.vector import VectorEmitter
from unspool.backends.cpu.records import CACHE_LINE, WORD
from unspool.backends.cpu.schedule.choices import Schedule
from unspool.backends.llvm import flow, primitives
from unspool.backends.llvm.instructions import (
    clear,
    convert,
    load,
    maximum,
    minimum,
    opaque,
    stack,
    store,
)
from unspool.backends.llvm.values import Reg, i64, literal
from unspool.ir import nodes, ops
from unspool.ir.core import Const, Op, Primitive, Value
from unspool.ir.traverse import uses
from unspool.ir.types import F32, F64, Scalar

_MOST_STACK_BYTES = 1 << 16


def captured(loop: nodes.Parallel, schedule: Schedule) -> list[Value]:
    used = [*loop.extents, *(v for op in loop.body.ops for v in uses(op)), *loop.body.yields]
    return [
        v for v in dict.fromkeys(used) if v not in schedule.nest.inside and not isinstance(v, Const)
    ]


def partial_reductions(loop: nodes.Parallel) -> list[tuple[Primitive, Scalar]]:
    """Float32 sums go on in float64 after each block."""
    return [
        (combiner, F64 if combiner is ops.add and result.scalar is F32 else result.scalar)
        for combiner, result in zip(loop.reductions, loop.results, strict=True)
    ]


def scratch_layout(schedule: Schedule, serial: ScalarEmitter) -> tuple[dict[Op, Reg], Reg]:
    """Where each local array that is too large for the stack starts, and where they end."""
    offsets: dict[Op, Reg] = {}
    end, stacked = i64(0), 0
    for op in schedule.nest.ops:
        if isinstance(op, nodes.Alloc):
            size = _local_bytes(op, schedule, serial)
            if size.number is not None and stacked + size.number <= _MOST_STACK_BYTES:
                stacked += int(size.number)
            else:
                offsets[op], end = end, minimum(end + (size + CACHE_LINE - 1 & -CACHE_LINE), 2**57)
                # Loop strength reduction takes exponential time over a chain of such sums.
                end = opaque(end)
    return offsets, end


def _local_bytes(op: nodes.Alloc, schedule: Schedule, serial: ScalarEmitter) -> Reg:
    lengths = [maximum(length, 0) for length in serial.read(op.operands)]
    return views.saturated_product([*lengths, i64(schedule.lanes * op.result.array.element.bytes)])


class KernelEmitter(ScalarEmitter):
    def __init__(
        self,
        loop: nodes.Parallel,
        schedule: Schedule,
        registry: Registry,
        captures: Reg,
        context: Reg,
    ) -> None:
        facts = schedule.nest.facts
        grain = facts.target.register_bits // 8 if schedule.lanes > 1 else WORD
        services = Services(context, registry, grain)
        sampler = Sampler.of_kernel(services.context, facts, loop, schedule.bursts)
        super().__init__(services, sampler)
        self.op, self.schedule = loop, schedule
        outside = captured(loop, schedule)
        types = enumerate(views.types_of(outside))
        self.bind(outside, [load(scalar, captures + WORD * k) for k, scalar in types])
        self.scratch, _ = scratch_layout(schedule, self)
        self.memory = Accumulator(schedule, self)
        emitter = PacketEmitter if schedule.vectors and schedule.vectors.walks else PackingEmitter
        self.vector = schedule.vectors and emitter(self, schedule.vectors, facts, self.memory)
        reductions = zip(loop.reductions, loop.results, strict=True)
        self.totals = [flow.variable(identity(c, v.scalar, schedule.lanes)) for c, v in reductions]

    def run(self, begin: Reg, end: Reg) -> None:
        """A row is a run of the fastest axis. The first and the last may be cut short."""
        *slow, fast = [
            (self.op.body.params[a], self[self.op.extents[a]]) for a in self.schedule.order
        ]
        (index, extent), lanes = fast, self.schedule.lanes
        if slow:
            per_row = (extent - 1) // lanes + 1
            with flow.count(begin // per_row, (end - 1) // per_row + 1) as row:
                self._bind_row(slow, row)
                start, stop = (
                    maximum(begin - row * per_row, 0),
                    minimum(end - row * per_row, per_row),
                )
                self._row(index, start * lanes, minimum(stop * lanes, extent))
        else:
            self._row(index, begin * lanes, minimum(end * lanes, extent))
        self.services.instrumenter.enter(self.op.location)
        self._hand_in_totals()
        self.services.publish()
        self.sampler.publish()

    def _bind_row(self, axes: Sequence[tuple[Value, Reg]], row: Reg) -> None:
        for index, extent in axes[:0:-1]:
            self.regs[index], row = row % extent, row // extent
        self.regs[axes[0][0]] = row

    def _row(self, index: Value, begin: Reg, end: Reg) -> None:
        if self.vector and self.schedule.lanes > 1:
            rest = partial(self._by_registers, index, end) if self._can_narrow() else None
            self.vector.sweep(index, begin, end, self._group, rest=rest)
        else:
            with flow.count(begin, end) as self.regs[index]:
                terms = self.block(self.op.body)
                for total, combiner, term in zip(
                    self.totals, self.op.reductions, terms, strict=True
                ):
                    total.set(primitives.binary(combiner)(total.get(), term))
        self.memory.end_row()

    def _can_narrow(self) -> bool:
        """Whether a group has several registers, and nothing is kept for each of its lanes."""
        schedule, nest = self.schedule, self.schedule.nest
        has_state = self.totals or schedule.shared or nest.holds(nodes.Alloc)
        tapes = any(op.effects().tapes for op in nest.ops)
        return bool(
            schedule.vectors and schedule.vectors.registers > 1 and not (has_state or tapes)
        )

    def _by_registers(self, index: Value, end: Reg, begin: Reg) -> None:
        """The end of a row, which may be all of a short one, takes only the registers it needs."""
        assert self.vector
        narrow = replace(self.vector.vectors, registers=1, peeled=False)
        vector = VectorEmitter(self, narrow, self.vector.facts, self.memory)
        vector.sweep(index, begin, end, partial(vector.block, self.op.body))

    def _group(self) -> None:
        assert self.vector
        self.vector.block(self.op.body)
        terms = map(self.vector.register, self.op.body.yields)
        for total, combiner, term in zip(self.totals, self.op.reductions, terms, strict=True):
            old = total.get()
            total.set(self.vector.group.blend(primitives.binary(combiner)(old, term), old))

    def _hand_in_totals(self) -> None:
        for k, (combiner, scalar) in enumerate(partial_reductions(self.op)):
            combine, address = (
                primitives.binary(combiner),
                self.services.context.partials + WORD * k,
            )
            total = convert(fold(combine, self.totals[k].get()), scalar)
            store(address, combine(load(scalar, address), total))

    def lower(self, op: Op) -> None:
        match op:
            case nodes.Alloc():
                self.views[op.result] = self._local(op)
            case nodes.HistoryUsed():
                self.regs[op.result] = self.services.used() // self.schedule.lanes
            case nodes.HistoryBudget():
                self.regs[op.result] = self.services.context.allowance // self.schedule.lanes
            case nodes.Loop() if self.vector and op in self.vector.vectors.loops:
                self.vector.across(op)
            case _:
                super().lower(op)

    def _local(self, op: nodes.Alloc) -> views.ArrayDescriptor:
        size, lanes = _local_bytes(op, self.schedule, self), self.schedule.lanes
        if op in self.scratch:
            data = self.services.context.scratch + self.scratch[op]
        else:
            data = stack(int(size.number or 0), CACHE_LINE)
        if op.zeroed:
            clear(data, size)
        lengths = self.read(op.operands) + [i64(lanes)] * (lanes > 1)
        return replace(views.dense(op.result.array.element, data, lengths), interleaved=lanes > 1)

    def _own_address(self, op: nodes.Access) -> Reg:
        view, indices = self.memory.own_part(op)
        return view.address(self.read(indices))

    def load(self, op: nodes.Load) -> Reg:
        value = super().load(op)
        if op not in self.memory.shared:
            return value
        return flow.usually(
            ~self.memory.has_copy(op),
            lambda: value,
            lambda: value + load(value.scalar, self._own_address(op)),
        )

    def write(self, op: nodes.Write) -> None:
        if op in self.memory.strategies:
            update(address := self._own_address(op), self[op.value], adds=True)
            self.sampler.adjacent(op, self.memory.own_part(op)[0], address, self[op.value])
            return
        super().write(op)
        if op in self.memory.shared:
            with flow.when(self.memory.has_copy(op), rare=True):
                store(self._own_address(op), literal(op.value.scalar, 0))
