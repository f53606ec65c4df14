"""Heavy-hitter sampling: float32 elements that take very many terms move to float64 totals.

A scatter cannot afford a total for each element of a large table, and does not know which are hot.
So about one addition in `GAP` looks at its element. If that holds far more than the term, its value
is *spilled* into a small hash table and it starts again from zero. Whatever the table's size, an
element thus takes about `GAP` terms between spills. `restore` adds the totals back.

Most scatters have no hot element, so sampling backs off until one is spilled again and again.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from unspool.backends.cpu.native import buffers
from unspool.backends.cpu.native.system import routine
from unspool.backends.cpu.records import Field, Record
from unspool.backends.llvm import flow
from unspool.backends.llvm.instructions import convert, intrinsic, load, store
from unspool.backends.llvm.values import NULL, PTR, Reg, i64, literal, select
from unspool.ir.types import F32, F64, I64

GAP = 256
_HEAVY = 5  # Spills of one element that show a heavy hitter.
# Samples at the full rate, at the start and after each sign of a heavy hitter.
_FIRST_SAMPLES, _ALERT_SAMPLES = 256, 1024
_BACK_OFF = 16
_SLOT_BITS = 16
_MOST_ENTRIES = 1 << _SLOT_BITS - 1  # Further elements stay where they are.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64  # For Fibonacci hashing, and as a congruential generator.


class SpillTable(Record):
    """Open addressing with linear probing. All zero, it is empty and has no memory yet."""

    slots = Field(PTR)
    entries = Field()
    newest = Field(PTR)


class _SpillEntry(Record):
    element = Field(PTR)
    total = Field(F64)
    spills = Field()
    older = Field(PTR)


class SampleClock(Record):
    countdown = Field()  # Terms to add before the next sample.
    alert = Field()  # Samples to take before backing off.
    random = Field()  # A fixed gap could always miss a periodic index.

    def start(self) -> None:
        self.countdown, self.alert = GAP, _FIRST_SAMPLES

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """For a kernel too short to need samples, after which nothing restores its spills."""
        left, self.countdown = self.countdown, 2**62
        yield
        self.countdown = left

    def gap(self) -> Reg:
        return select(self.alert > 0, i64(GAP), GAP * _BACK_OFF)

    def next_gap(self) -> Reg:
        self.random = number = self.random * _GOLDEN + 1
        self.alert -= 1
        return (gap := self.gap()) // 2 + (number >> 40 & gap - 1)

    def is_hot(self, element: Reg, term: Reg) -> Reg:
        """Whether the element holds at least half a gap's worth of such terms."""
        held, size = intrinsic("fabs", load(F32, element)), intrinsic("fabs", term)
        return (size > 0.0) & (held > size * convert(self.gap() // 2, F32))


@routine(None, PTR, PTR, F32, PTR, rare=True)
def spill_if_hot(address: Reg, element: Reg, term: Reg, clock: Reg) -> None:
    with flow.when(~SampleClock(clock).is_hot(element, term)):
        flow.return_()
    table = SpillTable(address)
    with flow.when(table.slots.eq(0)):
        table.slots = buffers.take_zeroed(_SpillEntry.size << _SLOT_BITS)
    with flow.when(table.slots.eq(0)):
        flow.return_()
    probe = flow.variable(convert(element, I64) * _GOLDEN >> 64 - _SLOT_BITS)
    with flow.loop():
        entry = _SpillEntry(table.slots)[probe.get() & 2**_SLOT_BITS - 1]
        with flow.when(entry.element.eq(0)):
            with flow.when(table.entries >= _MOST_ENTRIES):
                flow.return_()
            entry.element, entry.older, table.newest = element, table.newest, entry.address
            table.entries += 1
        with flow.when(entry.element.eq(element)):
            entry.total += convert(load(F32, element), F64)
            store(element, literal(F32, 0))
            entry.spills += 1
            with flow.when(entry.spills >= _HEAVY):
                SampleClock(clock).alert = _ALERT_SAMPLES
            flow.return_()
        probe.set(probe.get() + 1)


@routine(None, PTR, rare=True)
def _restore(address: Reg) -> None:
    table = SpillTable(address)
    with flow.loop() as leave_if:
        entry = _SpillEntry(table.newest)
        leave_if(entry.address.eq(0))
        store(entry.element, convert(entry.total + convert(load(F32, entry.element), F64), F32))
        table.newest = entry.older
        entry.element, entry.total, entry.spills, entry.older = NULL, 0, 0, NULL
    buffers.header(table.slots).zeroed = 1
    buffers.recycle(table.slots)
    table.slots, table.entries = NULL, 0


def restore(table: SpillTable) -> None:
    """Add each total back to its element, and leave the table empty."""
    with flow.when(table.slots.ne(0), rare=True):
        _restore(table.address)
