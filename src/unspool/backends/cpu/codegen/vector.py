"""SPMD vectorisation, as in ISPC: divergent code runs under masks, uniform code as scalars."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from itertools import groupby
from operator import and_

from unspool.analysis.reductions import combiner, flush_of
from unspool.analysis.uniformity import UNIFORM, Variation
from unspool.backends.cpu.codegen import arithmetic, runs
from unspool.backends.cpu.codegen.accessors import Accessor
from unspool.backends.cpu.codegen.group import BaseOffsets, Group, Lanes, at, fold
from unspool.backends.cpu.codegen.memory import LaneAddresses
from unspool.backends.cpu.codegen.row_buffers import RowBuffer
from unspool.backends.cpu.codegen.serial import ScalarEmitter
from unspool.backends.cpu.schedule.coalescing import AccessRun
from unspool.backends.cpu.schedule.costs import VectorPlan
from unspool.backends.cpu.schedule.facts import FunctionFacts
from unspool.backends.llvm import flow, primitives
from unspool.backends.llvm.code import current
from unspool.backends.llvm.instructions import maximum, minimum
from unspool.backends.llvm.values import TRUE, Reg, i64, literal, select
from unspool.ir import nodes, ops
from unspool.ir.core import FALSE, Apply, Block, Op, Primitive, Value, is_const
from unspool.ir.traverse import walk
from unspool.ir.types import I64

_MOST_COST_UNSKIPPED = 12  # So short an arm costs less than asking whether any lane takes it.


class VectorEmitter:
    def __init__(
        self, serial: ScalarEmitter, vectors: VectorPlan, facts: FunctionFacts, memory: Accessor
    ) -> None:
        self.serial = serial
        self.services = serial.services
        self.vectors = vectors
        self.uniformity = vectors.uniformity
        self.facts = facts
        self.memory = memory
        self.group = Group(facts.target, vectors.lanes)
        self.values: dict[Value, Lanes] = {}
        current().mask_bits = 1 if facts.target.has_mask_registers else vectors.element_bits

    def __getitem__(self, value: Value) -> Lanes:
        return self.serial[value] if self.uniformity.uniform(value) else self.values[value]

    def register(self, value: Value) -> Reg:
        return self.group.register(self[value])

    def carried(self, value: Value, variation: Variation) -> Reg:
        """The register that stands for a value across control flow or on the tape."""
        held = self[value]
        if variation is None:
            return self.group.vector(held)
        return held if isinstance(held, Reg) else held.base

    def bind(self, values: Sequence[Value], regs: Sequence[Reg]) -> None:
        """The inverse of `carried`."""
        for value, reg in zip(values, regs, strict=True):
            variation = self.uniformity[value]
            if variation == UNIFORM:
                self.serial.regs[value] = reg
            else:
                self.values[value] = reg if variation is None else BaseOffsets(reg, variation.step)

    @contextmanager
    def under(self, group: Group) -> Iterator[None]:
        outer, self.group = self.group, group
        yield
        self.group = outer

    def sweep(
        self,
        index: Value,
        begin: Reg,
        end: Reg,
        body: Callable[[], None],
        descending: bool = False,
        rest: Callable[[Reg], None] | None = None,
    ) -> None:
        """Run `body` for groups that cover `range(begin, end)`, with `index` bound in each.

        If full groups are peeled, `rest` can take over from where they end.
        """
        lanes = self.group.lanes

        def run(start: Reg, masked: bool) -> None:
            self.bind([index], [start])
            left = minimum(end - start, lanes)
            with self.under(self.group.first_lanes(left) if masked else self.group):
                body()

        def main(stop: Reg, masked: bool) -> None:
            with flow.count(begin, stop, lanes) as start:
                if not isinstance(self.vectors.loops[0], nodes.Parallel):
                    self.services.during_trip(end, start, lanes)
                last = begin + (stop - begin - 1 & -lanes)
                run(begin + last - start if descending else start, masked)

        def tail(start: Reg) -> None:
            with flow.when(start < end):
                run(start, True)

        if not self.vectors.peeled:
            main(end, True)
            return
        split = begin + (maximum(end - begin, 0) & -lanes)
        steps = [partial(main, split, False), partial(rest or tail, split)]
        for step in steps[::-1] if descending else steps:
            step()

    def across(self, op: nodes.Loop) -> None:
        """Run the trips of a serial loop across lanes, each lane with its own partial results."""
        lanes, limit = self.group.lanes, self.serial[op.limit]
        if op.descending:
            self.services.note_depth()
        partials = PartialResults(
            op, self.facts, lambda kind, c: arithmetic.identity(kind, c.param.scalar, lanes)
        )

        def trip() -> None:
            before = [held.get() for _, _, held in partials.reductions]
            self.bind([carry.param for _, carry, _ in partials.reductions], before)
            self.block(partials.body)
            for (_, carry, held), old in zip(partials.reductions, before, strict=True):
                held.set(self.group.blend(self.register(carry.next), old))
            partials.after_step(self)

        self.sweep(op.counter, i64(0), limit, trip, op.descending)
        self.serial.bind(op.results[1:], self.serial.read(op.operands[1:]))
        for kind, carry, held in partials.reductions:
            combine = primitives.binary(kind)
            total = fold(combine, partials.with_total(carry, held))
            self.serial.regs[carry.result] = combine(self.serial[carry.init], total)
        self.serial.regs[op.trips] = maximum(limit, 0)
        self.serial.sampler.after_loop(op)
        self.services.after_loop(self.serial[op.trips])

    def block(self, block: Block) -> None:
        with self.memory.batch():
            for _, run in groupby(block.ops, lambda op: isinstance(op, Apply | nodes.Check)):
                checks = []
                for op in run:
                    if isinstance(op, nodes.Check):
                        checks.append(op)
                    else:
                        self.lower(op)
                self.check(checks)

    def lower(self, op: Op) -> None:
        self.services.instrumenter.enter(op.location)
        match op:
            case nodes.If():
                (self.uniform_if if self.uniformity.uniform(op.condition) else self.divergent_if)(
                    op
                )
            case nodes.Loop():
                self.loop(op)
            case nodes.Push():
                fields = zip(op.operands, self.uniformity.record(op.slot), strict=True)
                self.services.push([self.carried(value, variation) for value, variation in fields])
            case nodes.Pop():
                layout = [
                    (v.scalar, 1 if self.uniformity[v] else self.group.lanes) for v in op.results
                ]
                self.bind(op.results, self.services.pop(layout))
            case nodes.Write():
                self.write(op)
            case nodes.Alloc() | nodes.Dim() | nodes.Reshape() | nodes.Retype():
                self.serial.lower(op)
            case _ if self.uniformity.uniform(*op.operands):
                self.serial.lower(op)
            case Apply() if arithmetic.is_outlined(op.primitive):
                registers = [self.register(value) for value in op.operands]
                self.define(op.result, self.services.elementary(op.primitive, registers))
            case Apply():
                operands = [self[value] for value in op.operands]
                applied = arithmetic.VectorApply(
                    self.group, op.primitive, operands, op.result.scalar
                )
                self.define(op.result, result := applied.result(self.uniformity[op.result]))
                self.services.instrumenter.computed(result)
            case nodes.Load():
                self.load(op)
            case nodes.Index():
                self.index(op)
            case nodes.Lockstep():
                self.serial.regs[op.result] = self.greatest(op.operands[0])
            case _:
                raise NotImplementedError(f"{type(op).__name__} cannot run across lanes")

    def coalescing(self, op: nodes.Access) -> AccessRun | RowBuffer | None:
        if not self.memory.takes_runs(op):
            return None
        if run := self.vectors.run_of(op, self.facts):
            return run
        if loop := self.vectors.loop_along(op, self.facts):
            counter, limit = self.serial.read([loop.counter, loop.limit])
            return RowBuffer(self.place(op), counter, limit, loop.descending)
        return None

    def load(self, op: nodes.Load) -> None:
        match self.coalescing(op):
            case None:
                self.define(op.result, self.memory.load(op, self.place(op)))
            case RowBuffer() as buffer:
                self.define(op.result, buffer.load())
            case AccessRun(accesses=loads, anchor=anchor) if op is anchor:
                found = runs.load_run(self.place(op), -loads.index(op), len(loads))
                for each, value in zip(loads, found, strict=True):
                    self.define(each.result, value)

    def write(self, op: nodes.Write) -> None:
        def singly() -> None:
            self.memory.write(op, self.place(op), self.register(op.value))

        def singly_and_now() -> None:
            with self.memory.batch():
                singly()

        def for_several_trips(place: LaneAddresses, values: Sequence[Reg]) -> None:
            with self.memory.batch():
                self.memory.write_run([op] * len(values), place, values)

        match self.coalescing(op):
            case None:
                singly()
            case RowBuffer(descending=False) as buffer if isinstance(op, nodes.Store):
                buffer.store_by_lines(self.register(op.value), singly_and_now)
            case RowBuffer() as buffer:
                buffer.write(self.register(op.value), singly_and_now, for_several_trips)
            case AccessRun(accesses=accesses, anchor=anchor) if op is anchor:
                writes = [each for each in accesses if isinstance(each, nodes.Write)]
                values = [self.group.vector(self[each.value]) for each in writes]
                self.memory.write_run(writes, self.place(writes[0]), values)

    def define(self, value: Value, held: Lanes) -> None:
        if self.uniformity.uniform(value) and isinstance(held, BaseOffsets):  # Such as `i - i`.
            self.serial.regs[value] = held.base
        else:
            self.values[value] = held

    def place(self, op: nodes.Access) -> LaneAddresses:
        place = LaneAddresses(
            self.group, self.serial.views[op.array], [self[i] for i in op.indices]
        )
        if place.step == 1 and self.facts.is_history(op.array):
            place.prefetch()
        elif op in self.vectors.ragged_loads:
            turn = self[self.vectors.ragged_loads[op]]  # Across iterations, the lanes take turns.
            place.prefetch(turn & self.group.lanes - 1 if isinstance(turn, Reg) else None)
        elif op in self.vectors.row_walks:
            place.prefetch_next_rows()
        return place

    def greatest(self, value: Value) -> Reg:
        vector = self.group.vector(self[value])
        return fold(maximum, self.group.blend(vector, -(2**63)))

    def index(self, op: nodes.Index) -> None:
        position, length = self[op.operands[0]], self[op.operands[1]]
        wrapped, fine = arithmetic.checked_index(
            self.group, position, length, self.uniformity[op.result]
        )
        with flow.when(~fine, rare=True), self.group.each() as which:
            self.serial.index(op, at(position, which), at(length, which))
        self.define(op.result, wrapped)

    def check(self, checks: Sequence[nodes.Check]) -> None:
        """Arithmetic cannot trap, so the checks among a run of it can wait and share one branch."""
        if not checks:
            return
        conditions = [self.register(op.operands[0]) for op in checks]
        failed = ~reduce(and_, conditions)
        with flow.when(self.group.any(failed), rare=True):
            which = self.group.where(failed).first()
            for op, condition in zip(checks, conditions, strict=True):
                with flow.when(~at(condition, which), rare=True):
                    self.services.fail(op, [at(self[detail], which) for detail in op.operands[1:]])

    def yields(self, block: Block, like: Sequence[Value]) -> list[Reg]:
        self.block(block)
        pairs = zip(block.yields, like, strict=True)
        return [self.carried(value, self.uniformity[result]) for value, result in pairs]

    def uniform_if(self, op: nodes.If) -> None:
        rare = isinstance(op, nodes.Flush)
        then, otherwise = (partial(self.yields, arm, op.results) for arm in op.blocks)
        self.bind(op.results, flow.if_(self.serial[op.condition], then, otherwise, rare))

    def divergent_if(self, op: nodes.If) -> None:
        condition = self.register(op.condition)
        arms = sorted(
            zip(op.blocks, (condition, ~condition), strict=True), key=lambda arm: self.turn(arm[0])
        )
        results = [flow.variable(literal(v.scalar, 0, self.group.lanes)) for v in op.results]
        for arm, taken in arms:
            with self.if_any(taken, arm):
                for result, given in zip(results, self.yields(arm, op.results), strict=True):
                    result.set(given if arm is arms[0][0] else select(taken, given, result.get()))
        self.bind(op.results, [result.get() for result in results])

    def turn(self, arm: Block) -> tuple[int, int]:
        """Both arms run, so they pop in the order opposite to the one in which they pushed."""
        inside = list(walk(arm.ops))
        pushed = {op.slot for op in inside if isinstance(op, nodes.Push)}
        popped = {op.slot for op in inside if isinstance(op, nodes.Pop)}
        order = self.facts.slot_order
        place = min((order[slot] + 1 for slot in pushed ^ popped), default=0)
        return -place if popped - pushed else place, len(inside)

    @contextmanager
    def if_any(self, taken: Reg, arm: Block) -> Iterator[None]:
        if self.is_plain(arm):
            yield
        else:
            with flow.when(self.group.any(taken)), self.under(self.group.where(taken)):
                yield

    def is_plain(self, arm: Block) -> bool:
        """Whether it costs little and does no harm to run it for lanes that did not take it."""
        applied = [op for op in arm.ops if isinstance(op, Apply) and op.result.type is not I64]
        cost = sum(op.primitive.cost for op in applied)
        return len(applied) == len(arm.ops) and cost <= _MOST_COST_UNSKIPPED

    def loop(self, op: nodes.Loop) -> None:
        if op.descending:
            self.services.note_depth()
        _MaskedLoop(self, op).run()


class PartialResults:
    """The reductions of a loop whose trips are spread over lanes, with a vector for each.

    A lane makes only some of the trips, so the loop's `Flush` is left out of `body`, and runs
    after every so many steps of the whole group instead.
    """

    def __init__(
        self,
        loop: nodes.Loop,
        facts: FunctionFacts,
        start: Callable[[Primitive, nodes.Carry], Reg],
    ) -> None:
        self.flush, self.steps = flush_of(loop), flow.variable(i64(0))
        before = self.flush.before if self.flush else {}
        self.body = replace(loop.body, ops=tuple(facts.own_work(loop.body.ops)))
        self.reductions: list[tuple[Primitive, nodes.Carry, flow.Variable]] = []
        self.totals: dict[Value, flow.Variable] = {}  # By the part that is flushed into each.
        self.held: dict[Value, flow.Variable] = {}  # By what a trip yields, before any flush.
        parts = {total: part for part, total in self.flush.pairs} if self.flush else {}
        for carry in loop.carries:
            kind, carry = (
                combiner(loop, carry),
                replace(carry, next=before.get(carry.next, carry.next)),
            )
            assert kind is not None
            self.held[carry.next] = held = flow.variable(start(kind, carry))
            if carry.param in parts:
                self.totals[parts[carry.param]] = held
            else:
                self.reductions.append((kind, carry, held))

    def after_step(self, vector: VectorEmitter) -> None:
        if self.flush is None:
            return
        self.steps.set(self.steps.get() + 1)
        inputs = list(self.flush.before.values())
        with flow.when((self.steps.get() & self.flush.TRIPS - 1).eq(0), rare=True):
            vector.bind(inputs, [self.held[value].get() for value in inputs])
            outputs = vector.yields(self.flush.blocks[0], inputs)
            for value, output in zip(inputs, outputs, strict=True):
                self.held[value].set(output)

    def with_total(self, carry: nodes.Carry, held: flow.Variable) -> Reg:
        total = self.totals.get(carry.next)
        return total.get() + held.get() if total else held.get()


class _MaskedLoop:
    """An inner loop. The group makes as many trips as its busiest lane, and others sit some out."""

    def __init__(self, vector: VectorEmitter, op: nodes.Loop) -> None:
        self.vector, self.op, self.carries = vector, op, op.carries
        uniformity, group = vector.uniformity, vector.group
        self.diverges = uniformity.diverges(op)
        self.entering, limit = self._entry()
        self.limits = vector.register(limit)
        self.limit = self.limits if self.limits.lanes == 1 else vector.greatest(limit)
        self.done = flow.variable(i64(0))
        self.state = [
            flow.variable(vector.carried(c.init, uniformity[c.param])) for c in self.carries
        ]
        # What each lane leaves with: the state itself, unless the running lanes agree on that.
        self.results = [
            flow.variable(vector.carried(c.init, None))
            if uniformity[c.param] != uniformity[c.result]
            else held
            for c, held in zip(self.carries, self.state, strict=True)
        ]
        self.stops = self.diverges and op.stop is not FALSE
        if self.stops:
            self.running = flow.variable(self.entering.where(self.limits > 0).mask)
            self.trips = flow.variable(literal(I64, 0, group.lanes))

    def _entry(self) -> tuple[Group, Value]:
        """A `while` has the limit `select(condition, ENDLESS, 0)`, which is only a mask."""
        vector, limit = self.vector, self.op.limit
        source = vector.facts.producers.get(limit)
        if source and source.primitive is ops.select and not vector.uniformity.uniform(limit):
            condition, common, other = source.operands
            if vector.uniformity.uniform(common) and is_const(other, 0):
                return vector.group.where(vector.register(condition)), common
        return vector.group, limit

    def run(self) -> None:
        vector, op = self.vector, self.op
        anyone = self.entering.any() if self.entering is not vector.group else TRUE
        with flow.when(anyone & (self.limit > 0)), flow.loop() as leave_if:
            done = self.done.get()
            vector.services.during_trip(self.limit, done)
            counter = self.limit - 1 - done if op.descending else done
            vector.bind(op.body.params, [counter, *(held.get() for held in self.state)])
            with vector.under(self.taking(counter)):
                vector.block(op.body)
                self.carry()
                stop = self.stop(done + 1)
            self.done.set(done + 1)
            leave_if(
                stop if self.limit.number == nodes.ENDLESS else stop | (done + 1).eq(self.limit)
            )
        vector.serial.sampler.after_loop(op)
        vector.services.after_loop(self.done.get())
        trips = self.trips.get() if self.stops else maximum(vector.register(op.limit), 0)
        results = [result.get() for result in self.results]
        vector.bind(op.results, [trips if self.diverges else self.done.get(), *results])

    def taking(self, counter: Reg) -> Group:
        """The lanes that make this trip."""
        group = self.entering
        if self.stops:
            return Group(group.target, group.lanes, self.running.get())
        return group.where(self.limits > counter) if self.limits.lanes > 1 else group

    def carry(self) -> None:
        vector, uniformity = self.vector, self.vector.uniformity
        for carry, held, result in zip(self.carries, self.state, self.results, strict=True):
            given = vector.carried(carry.next, uniformity[carry.param])
            # The lanes of a descending loop that have yet to start must keep their inits.
            outlasts = self.op.descending or vector.facts.uses[carry.result]
            if self.diverges and outlasts:
                result.set(vector.group.blend(vector.carried(carry.next, None), result.get()))
            if not (self.diverges and outlasts and result is held):
                held.set(given)

    def stop(self, done: Reg) -> Reg:
        """Whether no lane goes on."""
        group, stop = self.vector.group, self.vector.register(self.op.stop)
        if not self.stops:
            return stop
        self.trips.set(group.blend(done, self.trips.get()))
        going = group.where(~stop & (self.limits > done) if self.limits.lanes > 1 else ~stop)
        self.running.set(going.mask)
        return ~going.any()
