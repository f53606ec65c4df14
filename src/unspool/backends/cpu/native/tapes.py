"""Growing a tape, and keeping history within its budget."""

from __future__ import annotations

from unspool.backends.cpu.abi import Invocation, Status
from unspool.backends.cpu.native import buffers
from unspool.backends.cpu.native.contexts import ThreadContext, abandon
from unspool.backends.cpu.native.system import routine
from unspool.backends.llvm import flow
from unspool.backends.llvm.instructions import convert, maximum, minimum
from unspool.backends.llvm.values import FALSE, NULL, PTR, TRUE, Reg, i64, select
from unspool.ir.types import BOOL, I64

_SMALLEST = 1 << 14


def used(context: ThreadContext, top: Reg | None = None) -> Reg:
    return convert(context.top if top is None else top, I64) - convert(context.tape, I64)


def _capacity(tape: Reg) -> Reg:
    return flow.if_(tape.ne(0), lambda: [buffers.header(tape).capacity], lambda: [i64(0)])[0]


def _limit(context: ThreadContext) -> Reg:
    return select(Invocation(context.call).checkpointed.ne(0), buffers.LARGEST, context.allowance)


def _mark_end(context: ThreadContext) -> None:
    context.end = context.tape + minimum(_capacity(context.tape), _limit(context))


@routine(PTR, PTR, PTR, I64, rare=True)
def grow(address: Reg, top: Reg, size: Reg) -> Reg:
    """Make room for `size` more bytes. Gives the new top, or null once the call has failed."""
    context = ThreadContext(address)
    held = used(context, top)
    with flow.when(held + size > _limit(context)):
        abandon(context, Status.HISTORY_OVERFLOW)
        flow.return_(NULL)
    with flow.when(context.tape.eq(0)):
        context.tape = buffers.take_tape()
    with flow.when(held + size > _capacity(context.tape)):
        roomy = minimum(maximum(2 * (held + size), _SMALLEST), _limit(context))
        moved = buffers.resize_tape(context.tape, held, roomy)
        with flow.when(moved.eq(0)):
            abandon(context, Status.NO_MEMORY)
            flow.return_(NULL)
        context.tape = moved
    _mark_end(context)
    return context.tape + held


@routine(BOOL, PTR, I64)
def charge(address: Reg, size: Reg) -> Reg:
    """Count an array against the host's budget, and tell whether the call can go on."""
    context = ThreadContext(address)
    call = Invocation(context.call)
    with flow.when(used(context) + size > _limit(context)):
        abandon(context, Status.HISTORY_OVERFLOW)
        flow.return_(FALSE)
    refund(context, -size)
    _mark_end(context)
    note_peak(call, used(context))
    return TRUE


def refund(context: ThreadContext, size: Reg) -> None:
    Invocation(context.call).history -= size
    context.allowance += size


def note_peak(call: Invocation, on_tapes: Reg) -> None:
    call.peak_history = maximum(call.peak_history, call.history + on_tapes)


def close(context: ThreadContext) -> None:
    with flow.when(context.tape.ne(0)):
        buffers.recycle(context.tape)
