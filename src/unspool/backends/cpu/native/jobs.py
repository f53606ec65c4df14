"""Static scheduling of a parallel loop: some parts for each thread, cut into blocks.

The unit of work is one group of lanes. Every choice here follows from sizes and the thread count
alone, so results repeat to the bit.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from unspool.backends.cpu.abi import Invocation, Status
from unspool.backends.cpu.native import buffers, contexts, privatization, system, tapes, threads
from unspool.backends.cpu.native.contexts import ThreadContext
from unspool.backends.cpu.native.hot_elements import SamplingState
from unspool.backends.cpu.native.privatization import PrivateBuffers, ReductionTarget
from unspool.backends.cpu.native.system import routine
from unspool.backends.cpu.records import CACHE_LINE, Field, Record
from unspool.backends.llvm import flow
from unspool.backends.llvm.instructions import Symbol, below, convert, maximum, minimum
from unspool.backends.llvm.values import PTR, Reg, effect, i64, select
from unspool.ir.types import F32, F64, I64

# Takes the captured values and a context, and runs the units from begin to end.
KERNEL = Symbol("kernel", None, (PTR, PTR, I64, I64))
# Combines the second row of partial reductions into the first.
COMBINE = Symbol("combine", None, (PTR, PTR))

# Work is in estimated cycles.
WORK_PER_PART = 5000
_WORK_PER_BLOCK = 50_000
_MERGE_WORK = 2  # For each element of a copy.
_COPIES_WORK = 60_000  # A small scatter loses more by moving its data between caches than it gains.
_PER_LANE_WORK = 40  # The least, for each element and part, that pays for a `per_lane` buffer.
_TOTALS_WORK = 200  # Likewise for `totals`.
_PATIENCE_IF_SAMPLED = 8
_DRAINED_PER_TRIP = 8  # The most elements, for each trip that a part has really made.
_TOTALS_FROM = 2**9  # Iterations.
_MOST_PER_LANE_BYTES = 2 << 20
# All private buffers together get this many times their arrays, and this share of the budget.
_COPIES, _SHARE_OF_BUDGET, _MOST_FROM_BUDGET = 6, 8, 1 << 30
_STRIPES = 16
# A thread gets several parts, for others to steal, if each has this much work: in all, and for each
# element of its copies.
_MOST_PARTS_EACH, _WORK_TO_STEAL, _COPY_WORK_TO_STEAL = 8, 400_000, 4000
_MERGED_PER_PART, _SHORTEST_MERGE = 4096, 256  # Elements.
_PART_WORK, _BUFFER_WORK = 1000, 200  # To start and join one, and to open and close the other.


class Job(Record):
    # Given by the host.
    kernel = Field(PTR)
    captures = Field(PTR)
    units = Field()
    lanes = Field()
    unit_work = Field(F64)
    most_parts = Field()
    block = Field()  # The most units whose terms a float32 register may sum.
    stripes = Field()  # 1 if units differ in work, so that parts should take them in turns.
    scratch_bytes = Field()
    partials = Field(PTR)  # They hold the identities, and in the end the reductions.
    partial_bytes = Field()
    combine = Field(PTR)
    targets = Field(PTR)
    target_count = Field()
    resumes = Field()  # 1 if its parts go on sampling where those of the last launch left off.
    # The runtime's own.
    call = Field(PTR)
    host = Field(PTR)  # Its context.
    parts = Field()
    parts_each = Field()  # For each thread.
    seam = Field()  # Units that each part leaves until the others have done the rest.
    on_seams = Field()
    rows = Field(PTR)  # For each part, its partial reductions and then its private buffers.
    row_bytes = Field()
    mergers = Field()  # The parts of the merge.
    allowance = Field()
    tape_bytes = Field()

    def row(self, part: Reg) -> Reg:
        return self.rows + part * self.row_bytes

    def private_buffers(self, part: Reg) -> PrivateBuffers:
        return PrivateBuffers(self.row(part) + self.partial_bytes)

    @contextmanager
    def each_target(self) -> Iterator[tuple[ReductionTarget, Reg]]:
        with flow.count(0, self.target_count) as k:
            yield ReductionTarget(self.targets)[k], k


@routine(None, PTR, PTR)
def _settle(address: Reg, private_buffers: Reg) -> None:
    target, own = ReductionTarget(address), PrivateBuffers(private_buffers)
    privatization.settle(target, own)
    with flow.when((drained := privatization.drained_to_settle(target, own)).ne(0)):
        threads.count_work(_MERGE_WORK * drained)


def _settle_if_due(job: Job, context: ThreadContext) -> None:
    """After a block. Each array has its own period, so a small one never waits for a large one."""
    with job.each_target() as (target, k), flow.when(target.settle_every.ne(0)):
        own = job.private_buffers(context.part)[k]
        own.blocks += 1
        # An estimate of work may count loops that hardly ever run.
        is_repaid = context.trips - own.first_trip >= target.count // _DRAINED_PER_TRIP
        with flow.when((own.blocks >= target.settle_every) & is_repaid):
            own.blocks, own.first_trip = 0, context.trips
            _settle(target.address, own.address)


def _run_blocks(job: Job, context: ThreadContext, begin: Reg, end: Reg) -> None:
    next_unit = flow.variable(begin)
    with flow.loop() as leave_if:
        first = next_unit.get()
        leave_if((first >= end) | contexts.must_stop(context))
        next_unit.set(minimum(first + job.block, end))
        KERNEL.call_at(job.kernel, job.captures, context.address, first, next_unit.get())
        context.fuel -= job.block
        _settle_if_due(job, context)
        with flow.when(context.fuel < 0):
            contexts.poll(context.address)


def _take_scratch(job: Job, context: ThreadContext) -> None:
    with flow.when(job.scratch_bytes.ne(0)):
        with flow.when(below(job.scratch_bytes, buffers.LARGEST)):
            context.scratch = buffers.take(job.scratch_bytes, False)
        with flow.when(context.scratch.eq(0)):
            contexts.abandon(context, Status.NO_MEMORY)


@routine(None, *threads.TASK.params)
def _run_part(address: Reg, part: Reg, caller: Reg) -> None:
    job, context = Job(address), ThreadContext.on_stack()
    context.start(job.call, job.allowance)
    host = ThreadContext(job.host)
    later = SamplingState(host.later_parts)[part - 1].address
    context.part, context.lasting = part, select(part.eq(0), host.sampling.address, later)
    context.partials, context.private_buffers = job.row(part), job.private_buffers(part).address
    with flow.when(caller.ne(0)):  # Many short loops add up to a poll as well.
        context.fuel = ThreadContext(caller).fuel
    _take_scratch(job, context)
    with job.each_target() as (_, k):
        job.private_buffers(part)[k].first_trip = context.trips
    with flow.count(0, job.stripes) as stripe:
        begin, end = threads.portion(job.units, stripe * job.parts + part, job.stripes * job.parts)
        late, seam = job.on_seams.ne(0), end - job.seam
        _run_blocks(job, context, select(late, seam, begin), select(late, end, seam))
    context.finish_sampling()
    with flow.when(job.on_seams.ne(0) | job.seam.eq(0)), job.each_target() as (target, k):
        _settle(target.address, job.private_buffers(part)[k].address)
    with flow.when(context.scratch.ne(0)):
        buffers.recycle(context.scratch)
    with flow.when(context.tape.ne(0)):
        system.atomic("add", Job.tape_bytes.of(job), context.deepest)
        tapes.close(context)
    with flow.when(caller.ne(0)):
        ThreadContext(caller).fuel = context.fuel


@routine(None, *threads.TASK.params)
def _merge_part(address: Reg, part: Reg, _: Reg) -> None:
    job = Job(address)
    with job.each_target() as (target, k):
        first, last = target.touched(job.partials)
        begin, end = (first + n for n in threads.portion(last - first, part, job.mergers))
        with flow.when(begin < end), flow.count(0, job.parts) as source:
            own_begin, own_end = target.touched(job.row(source))
            own_begin, own_end = maximum(own_begin, begin), minimum(own_end, end)
            with flow.when(own_begin < own_end):
                privatization.merge(target, job.private_buffers(source)[k], own_begin, own_end)


def _merge(job: Job, context: ThreadContext) -> None:
    """Each merger visits every copy, so there are only as many as have a long stretch of them."""
    merged, copies = flow.variable(i64(0)), flow.variable(i64(0))
    with _each_private(job) as (target, own, part), flow.when(own.private.ne(target.data)):
        begin, end = target.touched(job.row(part))
        privatization.sample_merge(target, own, begin, end, context.sampling.clock)
        merged.set(merged.get() + (end - begin))
        copies.set(copies.get() + 1)
    threads.count_work(_MERGE_WORK * merged.get() + _BUFFER_WORK * copies.get())
    with flow.when(merged.get() > 0):
        each = maximum(_SHORTEST_MERGE * copies.get(), _MERGED_PER_PART)
        job.mergers = maximum(minimum(merged.get() // each, job.parts // job.parts_each), 1)
        threads.spread(_merge_part.address, job.address, job.mergers, context.address)


def _choose_parts(job: Job, work: Reg, room: Reg) -> None:
    """Set the parts and the seam."""
    wanted = maximum(minimum(minimum(job.most_parts, job.units), work // WORK_PER_PART), 1)
    copied, copied_bytes = flow.variable(i64(0)), flow.variable(i64(1))
    part_bytes = flow.variable(i64(1))
    with job.each_target() as (target, _):
        with flow.when(target.reach > job.units // (4 * wanted)):
            target.reach = -1
        job.seam = maximum(job.seam, target.reach)
        count = select(target.reach < 0, target.count, 0)
        copied.set(copied.get() + count)
        copied_bytes.set(copied_bytes.get() + count * target.element_bytes)
        totals = select(work // _TOTALS_WORK >= count, target.has_totals * F64.bytes, 0)
        part_bytes.set(part_bytes.get() + count * (target.element_bytes + totals))
    merging = select(copied.get() > 0, _COPIES_WORK + _MERGE_WORK * copied.get(), 0)
    # However many threads there are, merging their copies costs little more than the loop.
    repaid = minimum(
        (work - merging) // WORK_PER_PART, 2 + work // maximum(_MERGE_WORK * copied.get(), 1)
    )
    affordable = (room + _COPIES * copied_bytes.get()) // part_bytes.get()
    affordable = select(copied.get() > 0, minimum(affordable, job.units), job.units)
    used = maximum(minimum(wanted, minimum(repaid, affordable)), 1)
    job.seam = select(used > 1, job.seam, 0)
    divisible = job.seam.eq(0) & (used > 1)
    worthwhile = work // (_WORK_TO_STEAL + _COPY_WORK_TO_STEAL * copied.get())
    each = minimum(minimum(worthwhile, affordable) // used, _MOST_PARTS_EACH)
    job.parts_each = select(divisible, maximum(each, 1), 1)
    job.parts = used * job.parts_each
    job.stripes = select(job.stripes.ne(0) & divisible, i64(_STRIPES) // job.parts_each, 1)


def _choose_layers(job: Job, work: Reg, block_work: Reg, room: Reg) -> None:
    """Give parts `per_lane` buffers and float64 totals only if the work pays for draining them."""
    most_per_lane_bytes = minimum(room // job.parts, _MOST_PER_LANE_BYTES)
    with job.each_target() as (target, _):
        spare = work // job.parts // maximum(target.count, 1)
        small = target.count * target.per_lane_bytes <= most_per_lane_bytes
        with flow.when(~small | (spare < _PER_LANE_WORK) | (target.reach >= 0)):
            target.per_lane_bytes = 0
        few = job.units * job.lanes < _TOTALS_FROM
        patience = select(target.is_sampled.ne(0), i64(_PATIENCE_IF_SAMPLED), 1)
        with flow.when(few | (spare < _TOTALS_WORK * patience) | (target.reach >= 0)):
            target.has_totals = 0
        is_float32 = target.element_bytes.eq(F32.bytes)
        with flow.when(target.has_totals.ne(0) | (target.per_lane_bytes.ne(0) & is_float32)):
            work_each = select(target.per_lane_bytes.ne(0), i64(_TOTALS_WORK), _TOTALS_WORK // 2)
            target.settle_every = 1 + work_each * patience * target.count // block_work


@contextmanager
def _each_private(job: Job) -> Iterator[tuple[ReductionTarget, PrivateBuffers, Reg]]:
    with flow.count(0, job.parts) as part, job.each_target() as (target, k):
        yield target, job.private_buffers(part)[k], part


def _keep_sampling_states(job: Job, host: ThreadContext) -> None:
    with flow.when(host.later_parts.eq(0)):
        most = Invocation(job.call).threads * _MOST_PARTS_EACH
        host.later_parts = buffers.take_zeroed(most * SamplingState.size)
    host.later_count = select(host.later_parts.ne(0), job.parts - 1, 0)
    with flow.when(host.later_parts.eq(0)):
        contexts.abandon(host, Status.NO_MEMORY)


def _run_seams(job: Job, context: ThreadContext, in_parallel: Reg) -> None:
    job.on_seams = 1
    with flow.when(in_parallel):
        threads.share(_run_part.address, job.address, job.parts, job.parts_each, context.address)
    with flow.when(~in_parallel):
        threads.run_here(_run_part.address, job.address, 0, job.parts, context.address)


@routine(None, PTR, PTR)
def launch(context_address: Reg, address: Reg) -> None:
    """Run a job of at least one unit."""
    context, job = ThreadContext(context_address), Job(address)
    call = Invocation(context.call)
    work = convert(minimum(job.unit_work * convert(job.units, F64), 2.0**56), I64)
    unit_work = maximum(work // job.units, 1)
    job.block = minimum(job.block, 1 + i64(_WORK_PER_BLOCK) // unit_work)
    room = minimum(call.memory // _SHARE_OF_BUDGET, _MOST_FROM_BUDGET)
    _choose_parts(job, work, room)
    threads.count_work(work + _PART_WORK * job.parts)
    _choose_layers(job, work, job.block * unit_work, room)
    job.call, job.host = call.address, context_address
    with flow.when(job.resumes.ne(0) & (job.parts - 1 > context.later_count)):
        _keep_sampling_states(job, context)
    at_once = job.parts // job.parts_each
    job.allowance = maximum(context.allowance - tapes.used(context), 0) // at_once
    row_bytes = job.partial_bytes + job.target_count * PrivateBuffers.size
    job.row_bytes = (row_bytes + CACHE_LINE - 1) & -CACHE_LINE
    job.rows = effect(PTR, 1, f"alloca i8, {job.parts * job.row_bytes}, align {CACHE_LINE}")
    with flow.count(0, job.parts) as part:
        system.memmove(job.row(part), job.partials, job.partial_bytes)
    with _each_private(job) as (target, own, part):
        privatization.open_buffers(target, own, part, job.parts, context)

    with flow.when(call.status.eq(Status.DONE)):
        threads.share(_run_part.address, address, job.parts, job.parts_each, context_address)
    with flow.when(call.status.eq(Status.DONE) & job.seam.ne(0)):
        _run_seams(job, context, job.seam * unit_work > WORK_PER_PART)
    with flow.when(job.partial_bytes.ne(0)), flow.count(0, job.parts) as part:
        COMBINE.call_at(job.combine, job.partials, job.row(part))
    with flow.when(call.status.eq(Status.DONE) & job.target_count.ne(0)):
        _merge(job, context)

    with _each_private(job) as (target, own, _):
        privatization.close_buffers(target, own, call)
    with flow.when(job.tape_bytes.ne(0)):
        tapes.note_peak(call, tapes.used(context) + job.tape_bytes // job.parts_each)
