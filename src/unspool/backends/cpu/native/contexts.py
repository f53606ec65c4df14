"""Thread contexts: the state of host code or of one part of a loop, and how a call is aborted."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from unspool.backends.cpu.abi import Invocation, Status
from unspool.backends.cpu.native import buffers, system
from unspool.backends.cpu.native.hot_elements import SamplingState, restore
from unspool.backends.cpu.native.system import routine
from unspool.backends.cpu.records import WORD, Field, Record
from unspool.backends.llvm import flow
from unspool.backends.llvm.instructions import Symbol, below, load, store
from unspool.backends.llvm.values import NULL, PTR, Reg
from unspool.ir.types import BOOL, I32, I64

FUEL = 2**14  # Loop trips between polls.
NO_PART = 2**62
_SIGNAL_CHECK_MICROSECONDS = 100_000

_take_gil = Symbol("PyGILState_Ensure", I32, ())
_drop_gil = Symbol("PyGILState_Release", None, (I32,))
_check_signals = Symbol("PyErr_CheckSignals", I32, ())
python_error = Symbol("PyErr_Occurred", PTR, ())
_fetch_exception = Symbol("PyErr_Fetch", None, (PTR, PTR, PTR))


class ThreadContext(Record):
    """Host code, or one part of a parallel loop."""

    call = Field(PTR)
    part = Field()
    fuel = Field()
    burnt = Field()  # Fuel, up to the last poll.
    tape = Field(PTR)
    top = Field(PTR)  # Compiled code keeps this in a register, and stores it for the runtime.
    end = Field(PTR)
    allowance = Field()  # Bytes that the tape should not exceed.
    deepest = Field()  # The most that it has held.
    scratch = Field(PTR)  # Room for local arrays.
    partials = Field(PTR)  # A word for each reduction.
    private_buffers = Field(PTR)  # One for each array that is added to.
    _sampling = Field(words=SamplingState.size // WORD)
    lasting = Field(PTR)  # The sampling state that outlives a launch. The host has it.
    # Of the host: those states for all parts but the first, which uses the host's own.
    later_parts = Field(PTR)
    later_count = Field()

    @property
    def sampling(self) -> SamplingState:
        return SamplingState(ThreadContext._sampling.of(self))

    @property
    def trips(self) -> Reg:
        """A count that rises by the trips of each loop that ends."""
        return self.burnt + FUEL - self.fuel

    def start(self, call: Reg, allowance: Reg) -> None:
        self.call, self.allowance, self.fuel = call, allowance, FUEL
        self.lasting = self.sampling.address
        self.sampling.clock.start()

    def restore_lasting(self, level: int) -> None:
        restore(self.sampling.table(level))
        with flow.count(0, self.later_count) as k:
            restore(SamplingState(self.later_parts)[k].table(level))

    def finish_sampling(self) -> None:
        """A loop that failed has not restored its own spills."""
        self.sampling.finish()
        with flow.when(self.later_parts.ne(0)):
            with flow.count(0, self.later_count) as k:
                SamplingState(self.later_parts)[k].finish()
            buffers.header(self.later_parts).zeroed = 0
            buffers.recycle(self.later_parts)


def _main_thread() -> Reg:
    return system.global_("main_thread", WORD)


@routine(None, I64)
def set_main_thread(ident: Reg) -> None:
    store(_main_thread(), ident)


@routine(None, PTR, I64, PTR, I64, rare=True)
def fail(address: Reg, status: Reg, details: Reg, size: Reg) -> None:
    """End the call. Of several failures, that of the lowest part is reported."""
    context = ThreadContext(address)
    call = Invocation(context.call)
    part = flow.variable(context.part)
    with flow.when(status < Status.FAILED):
        part.set(-status)  # These stop every part at once.
    with system.holding(Invocation.lock.of(call)), flow.when(part.get() < call.failed):
        call.status = status
        system.memmove(call.details, details, size)
        system.atomic_store(Invocation.failed.of(call), part.get())


def abandon(context: ThreadContext, status: Status) -> None:
    fail(context.address, status, NULL, 0)


def must_stop(context: ThreadContext) -> Reg:
    return system.atomic_load(Invocation.failed.of(Invocation(context.call))) <= context.part


@routine(BOOL, PTR, rare=True)
def poll(address: Reg) -> Reg:
    """Refuel, let Python handle its signals now and then, and tell whether to stop."""
    context = ThreadContext(address)
    call = Invocation(context.call)
    context.burnt, context.fuel = context.trips, FUEL
    with flow.when(system.thread_id().eq(load(I64, _main_thread()))):
        now = system.microseconds()
        with flow.when(call.last_signal_check.eq(0)):
            call.last_signal_check = now
        due = ~below(now - call.last_signal_check, _SIGNAL_CHECK_MICROSECONDS)
        with flow.when(due & call.status.ne(Status.INTERRUPTED)):
            call.last_signal_check = now
            with in_python(context):
                _check_signals()
    return must_stop(context)


@contextmanager
def in_python(context: ThreadContext) -> Iterator[None]:
    """Hold the GIL. An exception that is left set ends the call."""
    state = _take_gil()
    yield
    with flow.when(python_error().ne(0)):
        exception = Invocation.exception.of(Invocation(context.call))
        _fetch_exception(exception, exception + WORD, exception + 2 * WORD)
        abandon(context, Status.INTERRUPTED)
    _drop_gil(state)
