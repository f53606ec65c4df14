"""Reference-counted arrays. A call also lists its arrays, to free those left when it fails."""

from __future__ import annotations

from unspool.backends.cpu.abi import Invocation, Status
from unspool.backends.cpu.native import buffers, system, tapes, threads
from unspool.backends.cpu.native.buffers import header
from unspool.backends.cpu.native.contexts import ThreadContext, abandon, poll
from unspool.backends.cpu.native.system import routine
from unspool.backends.cpu.records import CACHE_LINE, WORD, Field, Record
from unspool.backends.llvm import flow
from unspool.backends.llvm.instructions import (
    below,
    clear,
    convert,
    load,
    maximum,
    minimum,
    store,
)
from unspool.backends.llvm.values import NULL, PTR, Reg, select
from unspool.ir.types import BOOL, I64

_BYTES_PER_PART = 1 << 16
_PREFAULT_FROM = 1 << 14
_BYTES_PER_FUEL = 256


class Spares(Record):
    """Small arrays that host code has released, which it takes again without the pool's lock.

    They stay on the call's list. Each size class has a stack, linked through their first words.
    """

    stacks = Field(PTR, words=64)

    def stack(self, size_class: Reg) -> tuple[Reg, Reg]:
        """Its address, and whether the class is small enough to have one."""
        return self.address + size_class * WORD, size_class < Spares.stacks.words


class MemoryPass(Record):
    """The job of a task that passes over the memory of an array."""

    subject = Field(PTR)
    bytes = Field()
    parts = Field()

    def stretch(self, part: Reg) -> tuple[Reg, Reg]:
        """The address and size of a part, if the subject is the memory."""
        lines = (self.bytes + (CACHE_LINE - 1)) // CACHE_LINE
        begin, end = (line * CACHE_LINE for line in threads.portion(lines, part, self.parts))
        return self.subject + begin, minimum(end, self.bytes) - begin


@routine(None, PTR, PTR, PTR, I64)
def sweep(address: Reg, task: Reg, subject: Reg, size: Reg) -> None:
    """Each thread gets the stretch that it is likely to work on, and so has it in its cache."""
    context, job = ThreadContext(address), MemoryPass.on_stack()
    job.subject, job.bytes = subject, size
    job.parts = maximum(minimum(size // _BYTES_PER_PART, Invocation(context.call).threads), 1)
    threads.spread(task, job.address, job.parts, address)
    context.fuel -= size // _BYTES_PER_FUEL
    with flow.when(context.fuel < 0):
        poll(address)


@routine(None, *threads.TASK.params)
def _clear_part(job: Reg, part: Reg, _: Reg) -> None:
    clear(*MemoryPass(job).stretch(part))


@routine(None, *threads.TASK.params)
def _prefault_part(job: Reg, part: Reg, _: Reg) -> None:
    system.prefault(*MemoryPass(job).stretch(part))


@routine(PTR, PTR, PTR, I64, BOOL, BOOL)
def allocate(address: Reg, spares: Reg, size: Reg, zeroed: Reg, history: Reg) -> Reg:
    """An array with one reference, or null once the call has failed."""
    context = ThreadContext(address)
    call = Invocation(context.call)
    with flow.when(~below(size, buffers.LARGEST)):
        abandon(context, Status.NO_MEMORY)
        flow.return_(NULL)
    with flow.when(history), flow.when(~tapes.charge(address, size)):
        flow.return_(NULL)
    stack, is_small = Spares(spares).stack(buffers.size_class(size)[0])
    with flow.when(is_small), flow.when((spare := load(PTR, stack)).ne(0)):
        store(stack, load(PTR, spare))
        header(spare).references, header(spare).history = 1, select(history, size, 0)
        with flow.when(zeroed):
            clear(spare, size)
        flow.return_(spare)
    data = buffers.take(size, zeroed)
    with flow.when(data.eq(0)):
        abandon(context, Status.NO_MEMORY)
        flow.return_(NULL)
    buffer = header(data)
    # A first call spends more on the page faults of its history than on writing it.
    is_new = buffer.references.eq(buffers.NEVER_USED)
    with flow.when(history & is_new & (size >= _PREFAULT_FROM) & (size < buffers.HUGE_FROM)):
        sweep(address, _prefault_part.address, data, size)
    with flow.when(zeroed & buffer.zeroed.eq(0)):
        sweep(address, _clear_part.address, data, size)
    buffer.zeroed, buffer.references, buffer.history = 0, 1, select(history, size, 0)
    buffer.next, buffer.link = call.buffers, Invocation.buffers.of(call)
    with flow.when(call.buffers.ne(0)):
        header(call.buffers).link = buffers.Header.next.of(buffer)
    call.buffers = data
    return select(call.status.eq(Status.DONE), data, NULL)


def mark_zero(data: Reg, size: Reg) -> None:
    """For an array that is all zero, and about to be released."""
    clear(data + size, header(data).capacity - size)
    header(data).zeroed = 1


@routine(None, PTR, PTR, I64, I64, I64)
def wipe(context: Reg, data: Reg, begin: Reg, end: Reg, size: Reg) -> None:
    """Before its release, clear an array that is zero outside these bytes, if they are few."""
    with flow.when((size >= _BYTES_PER_PART) & (end - begin <= size // 2)):
        sweep(context, _clear_part.address, data + begin, end - begin)
        mark_zero(data, size)


def is_buffer(owner: Reg) -> Reg:
    return (convert(owner, I64) & 1).eq(0)


@routine(None, PTR)
def retain(owner: Reg) -> None:
    with flow.when(is_buffer(owner)):
        header(owner).references += 1


@routine(None, PTR)
def hand_over(owner: Reg) -> None:
    """Take an array off the call's list, if it is still on it."""
    buffer = header(owner)
    with flow.when(is_buffer(owner)), flow.when(buffer.link.ne(0)):
        store(buffer.link, buffer.next)
        with flow.when(buffer.next.ne(0)):
            header(buffer.next).link = buffer.link
        buffer.link = NULL


@routine(None, PTR, PTR, PTR)
def release(context: Reg, spares: Reg, owner: Reg) -> None:
    buffer = header(owner)
    with flow.when(is_buffer(owner)):
        buffer.references -= 1
        with flow.when(buffer.references.eq(0)):
            # History can be as large as the budget, so the pool must be free to evict it.
            stack, is_small = Spares(spares).stack(buffer.bin >> 1)
            with flow.when(is_small & buffer.history.eq(0)):
                store(owner, load(PTR, stack))
                store(stack, owner)
                flow.return_()
            tapes.refund(ThreadContext(context), buffer.history)
            hand_over(owner)
            buffers.recycle(owner)


def release_all(call: Invocation) -> None:
    with flow.loop() as leave_if:
        data = call.buffers
        leave_if(data.eq(0))
        call.buffers = header(data).next
        buffers.recycle(data)
