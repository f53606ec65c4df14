"""A hash table of float64 totals, into which float32 elements are *spilled* for a while.

An entry is for a whole cache line, and the table doubles as it fills. So it takes a few times the
memory of the lines that have a hot element, whether those are few or all.
"""

from __future__ import annotations

from unspool.backends.cpu.native import buffers, system
from unspool.backends.cpu.native.system import routine
from unspool.backends.cpu.records import CACHE_LINE, WORD, Field, Record
from unspool.backends.llvm import flow
from unspool.backends.llvm.instructions import clear, convert, load, maximum, store
from unspool.backends.llvm.values import NULL, PTR, Reg, literal, offset
from unspool.ir.types import BOOL, F32, F64, I64

GOLDEN = 0x9E3779B97F4A7C15 - 2**64  # For Fibonacci hashing, and as a congruential generator.
_FIRST_CAPACITY = 64


class _SpilledLine(Record):
    start = Field(PTR)
    next = Field(PTR)  # In its bucket.
    totals = Field(F64, words=CACHE_LINE // F32.bytes)

    def total(self, distance: Reg) -> Reg:
        """The address of that for the element so many bytes into the line."""
        return offset(_SpilledLine.totals.of(self), F64, distance // F32.bytes)


class SpillTable(Record):
    """Separate chaining. All zero, it is empty and has no memory yet."""

    lines = Field(PTR)  # Room for `capacity` of them, and then as many buckets.
    count = Field()
    capacity = Field()

    def bucket(self, start: Reg) -> Reg:
        number = convert(start, I64) * GOLDEN >> 32 & self.capacity - 1
        return _SpilledLine(self.lines)[self.capacity].address + number * WORD

    def link(self, line: _SpilledLine) -> None:
        line.next = load(PTR, bucket := self.bucket(line.start))
        store(bucket, line.address)


@routine(BOOL, PTR, rare=True)
def _grow_spills(address: Reg) -> Reg:
    table = SpillTable(address)
    capacity = maximum(2 * table.capacity, _FIRST_CAPACITY)
    lines = _SpilledLine(buffers.take(capacity * (_SpilledLine.size + WORD), False))
    with flow.when(lines.address.eq(0)):
        flow.return_(literal(BOOL, False))
    with flow.when(table.lines.ne(0)):
        system.memmove(lines.address, table.lines, table.count * _SpilledLine.size)
        buffers.recycle(table.lines)
    table.lines, table.capacity = lines.address, capacity
    clear(lines[capacity].address, capacity * WORD)
    with flow.count(0, table.count) as k:
        table.link(lines[k])
    return literal(BOOL, True)


@routine(None, PTR, PTR)
def spill(address: Reg, element: Reg) -> None:
    """Move its value to its total. If memory has run out, it stays where it is."""
    table = SpillTable(address)
    with flow.when(table.count.eq(table.capacity), rare=True), flow.when(~_grow_spills(address)):
        flow.return_()
    distance = convert(element, I64) & CACHE_LINE - F32.bytes
    found = flow.variable(load(PTR, table.bucket(start := element - distance)))
    with flow.loop() as leave_if:
        with flow.when(found.get().eq(0)):
            new = _SpilledLine(table.lines)[table.count]
            clear(new.address, _SpilledLine.size)
            new.start = start
            table.link(new)
            table.count += 1
            found.set(new.address)
        leave_if((line := _SpilledLine(found.get())).start.eq(start))
        found.set(line.next)
    total = _SpilledLine(found.get()).total(distance)
    store(total, load(F64, total) + convert(load(F32, element), F64))
    store(element, literal(F32, 0))


def restore(table: SpillTable) -> None:
    """Add each total back to its element. The rest of a line may belong to someone else."""
    with flow.count(0, table.count) as k, flow.count(0, CACHE_LINE, F32.bytes) as distance:
        line = _SpilledLine(table.lines)[k]
        with flow.when((total := load(F64, line.total(distance))).ne(0)):
            element = line.start + distance
            store(element, convert(total + convert(load(F32, element), F64), F32))


def release(table: SpillTable) -> None:
    with flow.when(table.lines.ne(0)):
        buffers.recycle(table.lines)
    table.lines, table.count, table.capacity = NULL, 0, 0
