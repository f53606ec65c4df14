"""Kernel launch: host code that describes a parallel loop as a job for the runtime."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial, reduce
from operator import add, mul

from unspool.analysis.dependence import separates
from unspool.backends.cpu.codegen import accumulate, kernel, views
from unspool.backends.cpu.codegen.accumulate import AddStrategy
from unspool.backends.cpu.codegen.arithmetic import identity
from unspool.backends.cpu.codegen.group import fold
from unspool.backends.cpu.codegen.memory import update
from unspool.backends.cpu.codegen.serial import ScalarEmitter
from unspool.backends.cpu.native import jobs, privatization, system
from unspool.backends.cpu.records import WORD
from unspool.backends.cpu.schedule.choices import Schedule, tapes_large_arrays
from unspool.backends.cpu.schedule.costs import Work
from unspool.backends.cpu.schedule.sharing import Band, IndexRange, SharedArray
from unspool.backends.llvm import flow, primitives
from unspool.backends.llvm.instructions import (
    below,
    convert,
    load,
    maximum,
    minimum,
    stack,
    store,
)
from unspool.backends.llvm.values import FALSE, TRUE, Reg, i64, literal, offset, select
from unspool.ir import nodes, ops
from unspool.ir.core import Value
from unspool.ir.types import F32, F64, I64, Scalar

# The most terms that a float32 is trusted to sum before they move on to a float64.
_TERMS_PER_BLOCK = 256
# Guessed trips multiply up to this. Deep nests, as of checkpoints, are mostly of a trip or two.
_MOST_GUESSED = 512
_WORTH_A_CHANGE = 1.3  # How much sooner the schedule for few iterations must promise to end.
_SHARE_FOR_SCRATCH = 4  # The checkpoints of local arrays take a few times as much as they do.
_SMALL_SCRATCH = 1 << 18  # Bytes that a thread may take under any budget.


def _write_per_lane_drain(
    element: Scalar, lanes: int, private: Reg, per_lane: Reg, count: Reg
) -> None:
    with flow.count(0, count) as k:
        terms = offset(per_lane, element, k * lanes)
        update(offset(private, element, k), fold(add, load(element, terms, lanes)), adds=True)
        store(terms, literal(element, 0, lanes))


def _words(regs: Sequence[Reg]) -> Reg:
    address = stack(WORD * len(regs))
    for k, reg in enumerate(regs):
        store(address + WORD * k, reg)
    return address


def launch(
    host: ScalarEmitter, loop: nodes.Parallel, schedules: Sequence[Schedule], name: str
) -> None:
    """Run the loop by whichever of its one or two schedules promises to end first."""
    reductions = kernel.partial_reductions(loop)
    partials = _words([identity(*reduction) for reduction in reductions])
    first, *others = (
        _Launch(host, loop, schedule, name + ".few" * k) for k, schedule in enumerate(schedules)
    )

    def run_fastest() -> None:
        if others:
            (few,) = others
            faster = (few.duration() * _WORTH_A_CHANGE < first.duration()) | first.has_long_rows()
            if tapes_large_arrays(first.nest):
                faster |= first.outgrows_budget()
            flow.if_(faster, lambda: few.run(partials), lambda: first.run(partials))
        else:
            first.run(partials)

    if first.schedule.overlaps:
        # Even a countdown that never ends would slow a small window, so that has its own kernel.
        wide = _Launch(host, loop, replace(first.schedule, samples_overlaps=True), name + ".wide")
        flow.if_(first.has_large_window(), lambda: wide.run(partials), run_fastest)
    else:
        run_fastest()
    for k, (combiner, scalar) in enumerate(reductions):
        init, total = convert(host[loop.inits[k]], scalar), load(scalar, partials + WORD * k)
        result = loop.results[k]
        host.regs[result] = convert(primitives.binary(combiner)(init, total), result.scalar)


class _Launch:
    def __init__(
        self, host: ScalarEmitter, loop: nodes.Parallel, schedule: Schedule, name: str
    ) -> None:
        self.host, self.loop, self.schedule, self.name = host, loop, schedule, name
        self.nest = schedule.nest
        self.strategies = accumulate.strategies(schedule)
        hot = {op: self.nest.facts.hot[op] for op in self.nest.ops if op in self.nest.facts.hot}
        # The additions whose region is a loop of launches, and those whose spills it must restore.
        self.lasting = {op: loop for op, loop in hot.items() if loop in host.sampler.launchers}
        self.restored = hot.keys() - self.lasting
        self.stretches = set(schedule.bursts) - hot.keys()
        self.partials = kernel.partial_reductions(loop)
        self.extents = [maximum(host[loop.extents[axis]], 0) for axis in schedule.order]
        self.units_per_axis = [
            *self.extents[:-1],
            (self.extents[-1] - 1 >> schedule.lanes.bit_length() - 1) + 1,
        ]
        self.units = views.saturated_product(self.units_per_axis)
        self.unit_work = self._work(schedule.work)

    def duration(self) -> Reg:
        """In estimated cycles, with the units shared among all threads."""
        turns = (self.units - 1) // self.host.services.call.threads + 1
        return convert(turns, F64) * self.unit_work

    def has_long_rows(self) -> Reg:
        """Whether the average row of a packed loop would fill a vector by itself."""
        lengths = [self.host.views[array].lengths[0] for array in self.schedule.packed_arrays]
        return (
            reduce(minimum, lengths) // self.schedule.lanes**2 >= self.units if lengths else FALSE
        )

    def outgrows_budget(self) -> Reg:
        """Whether the lanes' local arrays, and the fewest checkpoints of them, may not fit."""
        _, scratch = kernel.scratch_layout(self.schedule, self.host)
        call = self.host.services.call
        running = maximum(minimum(call.threads, self.units), 1)
        return scratch > maximum(call.memory // _SHARE_FOR_SCRATCH // running, _SMALL_SCRATCH)

    def has_large_window(self) -> Reg:
        """Whether a convolution may give an element more terms than a float32 is trusted with."""

        def trips(count: Value) -> Reg:
            known = self._early(count) if self.nest.invariant(count) else i64(nodes.ENDLESS)
            return convert(maximum(known, 1), F64)

        def depth(axes: list[list[Value]]) -> Reg:
            counts = (list(map(trips, axis)) for axis in axes)
            return reduce(mul, (reduce(mul, axis) / reduce(maximum, axis) for axis in counts))

        deepest = reduce(maximum, map(depth, self.schedule.overlaps.values()))
        return deepest > float(_TERMS_PER_BLOCK)

    def run(self, partials: Reg) -> None:
        services, context = self.host.services, self.host.services.context
        with flow.when(self.units > 0):
            services.publish()
            code = system.helper(jobs.KERNEL, self.name, self._write_kernel)
            captures = _words(self.host.read(kernel.captured(self.loop, self.schedule)))

            def call() -> None:
                context.partials = partials
                self._add_in_place()
                with context.sampling.clock.stopped() if self.stretches else nullcontext():
                    jobs.KERNEL.call_at(code, captures, context.address, 0, self.units)
                context.fuel -= self.units

            def as_a_job() -> None:
                jobs.launch(context.address, self._job(code, captures, partials).address)

            flow.if_(self._is_slight(), call, as_a_job)
            services.leave_if(services.call.status.ne(0))

    def _is_slight(self) -> Reg:
        """Whether the host can just call the kernel: it is one short block, and needs no memory."""
        nest = self.nest
        _, scratch = kernel.scratch_layout(self.schedule, self.host)
        tapes = any(op.effects().tapes for op in nest.ops)
        if tapes or self.restored or (self.lasting and self.stretches):
            return FALSE
        work = self.unit_work * convert(self.units, F64)
        most = _TERMS_PER_BLOCK // (self.schedule.lanes if self.schedule.shared else 1)
        return scratch.eq(0) & (self.units <= most) & (work < 2 * jobs.WORK_PER_PART)

    def _add_in_place(self) -> None:
        """Let the shared arrays stand for the host's private copies of them."""
        if self.schedule.shared:
            first = privatization.PrivateBuffers.on_stack(len(self.schedule.shared))
            self.host.services.context.private_buffers = first.address
            for k, shared in enumerate(self.schedule.shared):
                prefix = [self._early(index) for index in shared.prefix]
                first[k].start = first[k].private = self.host.views[shared.array].address(prefix)

    def _job(self, code: Reg, captures: Reg, partials: Reg) -> jobs.Job:
        job, schedule, nest = jobs.Job.on_stack(), self.schedule, self.nest
        job.kernel, job.captures = code, captures
        job.units, job.lanes, job.unit_work = self.units, schedule.lanes, self.unit_work
        job.most_parts = select(self._needs_one_thread(), 1, self.host.services.call.threads)
        job.resumes = int(bool(self.lasting))
        unsampled = (each for op, each in self.strategies.items() if op not in nest.facts.hot)
        collides = AddStrategy.SCATTER in unsampled
        job.block = _TERMS_PER_BLOCK // (
            schedule.lanes // 2 if collides and schedule.lanes > 1 else 1
        )
        job.stripes = int(nest.is_uneven())
        _, job.scratch_bytes = kernel.scratch_layout(schedule, self.host)
        if self.partials:
            job.partials, job.partial_bytes = partials, WORD * len(self.partials)
            name = "combine." + ".".join(f"{c}.{scalar}" for c, scalar in self.partials)
            job.combine = system.helper(jobs.COMBINE, name, self._write_combine)
        if schedule.shared:
            first = privatization.ReductionTarget.on_stack(len(schedule.shared))
            job.targets, job.target_count = first.address, len(schedule.shared)
            for k, shared in enumerate(schedule.shared):
                self._describe(first[k], shared)
        return job

    def _write_kernel(self, captures: Reg, context: Reg, begin: Reg, end: Reg) -> None:
        registry = self.host.services.registry
        kernel.KernelEmitter(self.loop, self.schedule, registry, captures, context).run(begin, end)

    def _write_combine(self, into: Reg, terms: Reg) -> None:
        for k, (combiner, scalar) in enumerate(self.partials):
            both = (load(scalar, row + WORD * k) for row in (into, terms))
            store(into + WORD * k, primitives.binary(combiner)(*both))

    def _early(self, value: Value) -> Reg:
        """An invariant of the loop, worked out before it. No index has been checked yet."""
        self._prepare(value, set())
        return self.host[value]

    def _prepare(self, value: Value, known: set[Value]) -> None:
        op = self.nest.inside.get(value)
        if op is None or value in known:
            return
        known.add(value)
        for operand in op.operands:
            self._prepare(operand, known)
        if isinstance(op, nodes.Index):
            self.host.regs[value] = primitives.apply(ops.wrap, self.host.read(op.operands), I64)
        else:
            self.host.lower(op)

    def _work(self, work: Work, most_guessed: float = _MOST_GUESSED) -> Reg:
        total = literal(F64, work.cycles)
        for loop in work.loops:
            guess = min(loop.steps(loop.guess), most_guessed)
            steps, left = literal(F64, guess), most_guessed / max(guess, 1)
            if loop.limit is not None:
                trips = convert(maximum(self._early(loop.limit), 0), F64)
                steps = trips if loop.lanes == 1 else trips / loop.lanes + 1
                left = most_guessed
            total += steps * self._work(loop.body, left)
        return total

    def _needs_one_thread(self) -> Reg:
        """Whether the loop prints, or adds to an array that is strided or has two handles.

        Prints must come in order, and such an array cannot be privatised.
        """
        nest, held = self.nest, self.host.views
        if nest.holds(nodes.Print) or any(
            each.array.array.strided for each in self.schedule.shared
        ):
            return TRUE
        alone = FALSE
        for array, accesses in nest.accesses.items():
            if any(isinstance(op, nodes.AddTo) for op in accesses):
                for twin in nest.twins(array):
                    alone |= held[array].data.eq(held[twin].data)
        return alone

    def _describe(self, target: privatization.ReductionTarget, shared: SharedArray) -> None:
        view, element = self.host.views[shared.array], shared.array.array.element
        prefix = [self._early(index) for index in shared.prefix]
        exists = TRUE
        for index, length in zip(prefix, view.lengths, strict=False):
            exists &= below(index, length)
        target.data = start = view.address(prefix)
        target.count = select(exists, views.product(view.lengths[len(prefix) :]), 0)
        if shared.window:
            length, *rest = view.lengths[len(prefix) :]
            begin, end = self._window(shared.window, length)
            target.skipped = begin * views.product(rest)
            target.data = offset(start, element, target.skipped)
            target.count = select(exists, (end - begin) * views.product(rest), 0)
        for place, rows in enumerate(map(self.nest.facts.touched.get, self.loop.results)):
            if rows and rows.array is shared.array and not prefix:
                target.row_length, target.rows_offset = view.strides[0], WORD * place
        target.element_bytes = element.bytes
        width = self.nest.facts.target.register_bits // element.bits
        write = partial(privatization.write_drain, element, element, width)
        target.drain = system.helper(privatization.DRAIN, f"drain.{element}", write)
        if any(self.strategies[op] is AddStrategy.PER_LANE for op in shared.additions):
            lanes = accumulate.lanes_kept(self.schedule, shared)
            write = partial(_write_per_lane_drain, element, lanes)
            target.per_lane_bytes = lanes * element.bytes
            target.drain_per_lane = system.helper(
                privatization.DRAIN, f"drain.{element}.{lanes}", write
            )
        target.has_totals = int(
            element is F32 and shared.can_wait and not shared.array.array.strided
        )
        target.is_sampled = int(all(map(self._cannot_pile_up, shared.additions)))
        if regions := [self.lasting[op] for op in shared.additions if op in self.lasting]:
            level = self.host.sampler.level(regions[0])
            target.hot = self.host.services.context.sampling.table(level).address
        is_read = FALSE
        for op in shared.others:
            is_read |= view.address([self._early(i) for i in op.indices[: len(prefix)]]).eq(start)
        target.is_read = convert(is_read, I64)
        target.reach = -1 if shared.band is None else self._reach(shared.band)

    def _cannot_pile_up(self, op: nodes.Access) -> bool:
        """Whether it is a sampled scatter, or each iteration makes it at an element of its own."""
        facts = self.nest.facts
        is_sampled = op in facts.hot and self.strategies[op] in (
            AddStrategy.SCATTER,
            AddStrategy.SCALAR,
        )
        return is_sampled or separates(self.loop.body.params, [op], self.nest.inside, facts.forms)

    def _window(self, ranges: Sequence[IndexRange], length: Reg) -> tuple[Reg, Reg]:
        """Where the ranges begin and end, within an axis of this length."""
        begin, end, known = length, i64(0), TRUE
        for each in ranges:
            base = sum((self._early(v) * k for v, k in each.base.terms.items()), i64(0))
            stop = base + each.literals.stop
            for limit, factor in each.loops:
                known &= (trips := maximum(self._early(limit), 1)) < 2**32
                stop += (trips - 1) * factor
            begin, end = minimum(begin, base + each.literals.start), maximum(end, stop)
        known &= begin >= 0  # A negative index counts from the end.
        begin = select(known, begin, 0)
        return begin, select(known, maximum(minimum(end, length), begin), length)

    def _reach(self, band: Band) -> Reg:
        extent, width = self.extents[0], i64(band.literals)
        known = extent < 2**32
        for limit, factor in band.loops:
            trips = maximum(self._early(limit), 1)
            known &= trips < 2**32
            width += (trips - 1) * factor
        if band.period is not None:
            known &= extent * band.slope <= self._early(band.period)
        apart = minimum(width // band.slope, extent)
        if len(self.extents) == 1:
            return select(known, apart // self.schedule.lanes + 1, -1)
        return select(known, (apart + 1) * views.product(self.units_per_axis[1:]), -1)
