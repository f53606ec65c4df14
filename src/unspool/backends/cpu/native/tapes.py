"""Growing a tape, and keeping history within its budget."""

from __future__ import annotations

from unspool.backends.cpu.abi import Invocation, Status
from unspool.backends.cpu.native import buffers
from unspool.backends.cpu.native.strands import Strand, abandon
from unspool.backends.cpu.native.system import routine
from unspool.backends.llvm import flow
from unspool.backends.llvm.instructions import convert, maximum, minimum
from unspool.backends.llvm.values import FALSE, NULL, PTR, TRUE, Reg, i64, select
from unspool.ir.types import BOOL, I64

_SMALLEST = 1 << 14


def used(strand: Strand, top: Reg | None = None) -> Reg:
    return convert(strand.top if top is None else top, I64) - convert(strand.tape, I64)


def _capacity(tape: Reg) -> Reg:
    return flow.if_(tape.ne(0), lambda: [buffers.header(tape).capacity], lambda: [i64(0)])[0]


def _limit(strand: Strand) -> Reg:
    return select(Invocation(strand.call).checkpointed.ne(0), buffers.LARGEST, strand.allowance)


def _mark_end(strand: Strand) -> None:
    strand.end = strand.tape + minimum(_capacity(strand.tape), _limit(strand))


@routine(PTR, PTR, PTR, I64, rare=True)
def grow(address: Reg, top: Reg, size: Reg) -> Reg:
    """Make room for `size` more bytes. Gives the new top, or null once the call has failed."""
    strand = Strand(address)
    held = used(strand, top)
    with flow.when(held + size > _limit(strand)):
        abandon(strand, Status.HISTORY_OVERFLOW)
        flow.return_(NULL)
    with flow.when(strand.tape.eq(0)):
        strand.tape = buffers.take_tape()
    with flow.when(held + size > _capacity(strand.tape)):
        roomy = minimum(maximum(2 * (held + size), _SMALLEST), _limit(strand))
        moved = buffers.resize_tape(strand.tape, held, roomy)
        with flow.when(moved.eq(0)):
            abandon(strand, Status.NO_MEMORY)
            flow.return_(NULL)
        strand.tape = moved
    _mark_end(strand)
    return strand.tape + held


@routine(BOOL, PTR, I64)
def charge(address: Reg, size: Reg) -> Reg:
    """Count an array against the host's budget, and tell whether the call can go on."""
    strand = Strand(address)
    call = Invocation(strand.call)
    with flow.when(used(strand) + size > _limit(strand)):
        abandon(strand, Status.HISTORY_OVERFLOW)
        flow.return_(FALSE)
    refund(strand, -size)
    _mark_end(strand)
    note_peak(call, used(strand))
    return TRUE


def refund(strand: Strand, size: Reg) -> None:
    Invocation(strand.call).history -= size
    strand.allowance += size


def note_peak(call: Invocation, on_tapes: Reg) -> None:
    call.peak_history = maximum(call.peak_history, call.history + on_tapes)


def close(strand: Strand) -> None:
    with flow.when(strand.tape.ne(0)):
        buffers.recycle(strand.tape)
