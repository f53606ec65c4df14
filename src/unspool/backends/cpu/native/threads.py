"""A fork-join thread pool. Results depend on how work is cut into parts, not on who runs them.

The caller runs any part that a worker has not yet claimed, and all of them if another call is
using the pool. So a worker that is asleep holds nobody up. With several parts for each thread, one
that is slow or loses its processor keeps only the part that it has begun.
"""

from __future__ import annotations

from unspool.backends.cpu.native import contexts, system
from unspool.backends.cpu.native.system import atomic_load, atomic_store, routine, swapped
from unspool.backends.cpu.records import WORD, Field, Record
from unspool.backends.llvm import flow
from unspool.backends.llvm.instructions import Symbol, below, clear, minimum
from unspool.backends.llvm.values import FALSE, NULL, PTR, TRUE, Reg, effect, i64
from unspool.ir.types import BOOL, I32, I64

MOST_THREADS = 256
# Takes its job, the number of a part, and the caller's context, or null on a worker.
TASK = Symbol("task", None, (PTR, I64, PTR))

_IDLE, _OFFERED, _RUNNING = range(3)
_SPINS_PER_CLOCK = 64
_YIELD_AFTER, _PARK_AFTER, _NAP_AFTER, _NAP = 20, 500, 2000, 200  # In microseconds.

# Python's locks are portable semaphores, and need no GIL.
_new_semaphore = Symbol("PyThread_allocate_lock", PTR, ())
_acquire = Symbol("PyThread_acquire_lock", I32, (PTR, I32))
_release = Symbol("PyThread_release_lock", None, (PTR,))


class _Worker(Record):
    state = Field()
    task = Field(PTR)
    job = Field(PTR)
    part = Field()
    asleep = Field()
    semaphore = Field(PTR, words=11)  # The padding keeps workers off each other's cache lines.


class _ThreadPool(Record):
    busy = Field()
    started = Field()


class _Shares(Record):
    task = Field(PTR)
    job = Field(PTR)
    each = Field()  # Parts for each thread.
    parts = Field()
    claimed = Field(PTR)  # A word for each part.


def _pool() -> _ThreadPool:
    return _ThreadPool(system.global_("pool", _ThreadPool.size))


def _workers() -> _Worker:
    """The worker of part n is at place n. Part 0 is the caller's."""
    return _Worker(system.global_("workers", _Worker.size * MOST_THREADS))


@routine(BOOL, PTR, I64, I64)
def _spin_until(state: Reg, wanted: Reg, patience: Reg) -> Reg:
    began = flow.variable(i64(0))
    with flow.loop() as leave_if:
        with flow.count(0, _SPINS_PER_CLOCK):
            with flow.when(atomic_load(state).eq(wanted)):
                flow.return_(TRUE)
            system.relax()
        now = system.microseconds()
        with flow.when(began.get().eq(0)):
            began.set(now)
        leave_if(~below(now - began.get(), patience))
        with flow.when(now - began.get() > _YIELD_AFTER):
            system.yield_processor()
    return FALSE


def _park(worker: _Worker) -> None:
    """Sleep on the semaphore, unless work is offered meanwhile.

    The worker and the caller race to clear `asleep`. If the caller wins it releases the semaphore,
    so the worker must acquire it even if it has seen the offer. No wake-up is lost or left over.
    """
    asleep = _Worker.asleep.of(worker)
    system.atomic("xchg", asleep, 1)
    offered = atomic_load(_Worker.state.of(worker)).eq(_OFFERED)
    (excused,) = flow.if_(offered, lambda: [swapped(asleep, 1, 0)], lambda: [FALSE])
    with flow.when(~excused):
        _acquire(worker.semaphore, 1)


@routine(PTR, PTR)
def _work(address: Reg) -> Reg:
    worker = _Worker(address)
    state = _Worker.state.of(worker)
    with flow.loop():
        with flow.when(~_spin_until(state, _OFFERED, _PARK_AFTER)):
            _park(worker)
        with flow.when(swapped(state, _OFFERED, _RUNNING)):
            TASK.call_at(worker.task, worker.job, worker.part, NULL)
            atomic_store(state, _IDLE)
    return NULL


@routine(BOOL, I64, rare=True)
def _start(part: Reg) -> Reg:
    worker = _workers()[part]
    worker.part = part
    worker.semaphore = _new_semaphore()
    with flow.when(worker.semaphore.eq(0)):
        flow.return_(FALSE)
    _acquire(worker.semaphore, 1)
    return system.start_thread(_work.address, worker.address)


def _offer(worker: _Worker, task: Reg, job: Reg) -> None:
    worker.task, worker.job = task, job
    atomic_store(_Worker.state.of(worker), _OFFERED, "seq_cst")
    asleep = _Worker.asleep.of(worker)
    with flow.when(atomic_load(asleep).ne(0)), flow.when(swapped(asleep, 1, 0)):
        _release(worker.semaphore)


def _join(worker: _Worker, context: Reg) -> None:
    state = _Worker.state.of(worker)
    with flow.when(~_spin_until(state, _IDLE, _NAP_AFTER)), flow.loop() as leave_if:
        system.sleep(_NAP)
        contexts.poll(context)
        leave_if(atomic_load(state).eq(_IDLE))


@routine(None, PTR, PTR, I64, I64, PTR)
def run_here(task: Reg, job: Reg, first: Reg, parts: Reg, context: Reg) -> None:
    with flow.count(first, parts) as part:
        TASK.call_at(task, job, part, context)


@routine(None, PTR, PTR, I64, PTR)
def spread(task: Reg, job: Reg, parts: Reg, context: Reg) -> None:
    """Run each part of a job once, and return when all are done."""
    pool, workers = _pool(), _workers()
    (shared,) = flow.if_(
        parts > 1, lambda: [swapped(_ThreadPool.busy.of(pool), 0, 1)], lambda: [FALSE]
    )
    with flow.when(~shared):
        run_here(task, job, 0, parts, context)
        flow.return_()
    with flow.loop() as leave_if:
        leave_if(pool.started + 1 >= parts)
        leave_if(~_start(pool.started + 1))
        pool.started += 1
    manned = minimum(parts, pool.started + 1)
    with flow.count(1, manned) as part:
        _offer(workers[part], task, job)
    TASK.call_at(task, job, 0, context)
    with flow.count(1, manned) as part:
        state = _Worker.state.of(workers[part])
        with flow.when(atomic_load(state).eq(_OFFERED)), flow.when(swapped(state, _OFFERED, _IDLE)):
            TASK.call_at(task, job, part, context)
    run_here(task, job, manned, parts, context)
    with flow.count(1, manned) as part:
        _join(workers[part], context)
    atomic_store(_ThreadPool.busy.of(pool), 0)


@routine(None, *TASK.params)
def _run_share(address: Reg, thread: Reg, context: Reg) -> None:
    """A thread's own parts, whose data its cache may hold, and then the others' from the end."""
    shares = _Shares(address)

    def attempt(part: Reg) -> None:
        claim = shares.claimed + WORD * part
        with flow.when(atomic_load(claim).eq(0)), flow.when(swapped(claim, 0, 1)):
            TASK.call_at(shares.task, shares.job, part, context)

    with flow.count(thread * shares.each, (thread + 1) * shares.each) as part:
        attempt(part)
    with flow.count(1, shares.parts) as from_end:  # Part 0 stays the caller's.
        attempt(shares.parts - from_end)


@routine(None, PTR, PTR, I64, I64, PTR)
def share(task: Reg, job: Reg, parts: Reg, each: Reg, context: Reg) -> None:
    """As `spread`, with `each` parts for every thread. One that is done steals from the others."""
    with flow.when(each.eq(1)):
        spread(task, job, parts, context)
        flow.return_()
    shares = _Shares.on_stack()
    shares.task, shares.job, shares.each, shares.parts = task, job, each, parts
    shares.claimed = effect(PTR, 1, f"alloca i64, {parts}, align {WORD}")
    clear(shares.claimed, WORD * parts)
    spread(_run_share.address, shares.address, parts // each, context)


@routine(I64, I64)
def count_work(cycles: Reg) -> Reg:
    """Add to the estimated cycles of all the threads of the process, and give them as they were."""
    return system.atomic("add", system.global_("work_done", WORD), cycles)


@routine(None)
def forget_threads() -> None:
    """The child of a fork has none of the workers."""
    clear(_pool().address, _ThreadPool.size)
    clear(_workers().address, _Worker.size * MOST_THREADS)


def portion(total: Reg, part: Reg, parts: Reg) -> tuple[Reg, Reg]:
    """Where one of `parts` nearly equal stretches of `range(total)` begins and ends."""
    each, extra = total // parts, total % parts
    return each * part + minimum(part, extra), each * (part + 1) + minimum(part + 1, extra)
