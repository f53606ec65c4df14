"""Heavy-hitter sampling: float32 elements that take very many terms move to float64 totals.

A scatter cannot afford a total for each element of a large table, and does not know which are hot.
So about one addition in 56 *looks* at its element. If that holds 256 such terms it is spilled, and
starts again from zero. Whatever the table's size, an element thus takes about 300 terms at a time.

A small term, or what an element held before, can make it seem hot. Besides, a sum drifts only if
its terms round alike; other errors mostly cancel. So a look at a *warm* element leaves a *mark*, a
hash of its term, and a spill needs a mark from an earlier look to agree. A sum of like terms is
spilled at its second look, and one of varied terms at about every eighth.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from unspool.backends.cpu.native import buffers, spills, system
from unspool.backends.cpu.native.spills import SpillTable
from unspool.backends.cpu.native.system import routine
from unspool.backends.cpu.records import CACHE_LINE, WORD, Field, Record
from unspool.backends.llvm import flow
from unspool.backends.llvm.instructions import (
    below,
    bitcast,
    clear,
    convert,
    intrinsic,
    lane_bits,
    load,
    masked_load,
    maximum,
    minimum,
    stack,
    store,
)
from unspool.backends.llvm.values import (
    NULL,
    PTR,
    TRUE,
    Operand,
    Reg,
    i64,
    literals,
    offset,
    select,
)
from unspool.ir.types import F32, I64, U8, U32

ADDITIONS_PER_LOOK = 56
LOOKS = 8  # In a row. They make a *sample*, and share the cost of a mispredicted branch.
LEVELS = 3  # Of nested regions, each with its own hot elements. Deeper ones share the last.
_MOST_LANES = 64  # Of a look. Its marks may start at the last, so that many more follow.
_JITTER = 256  # A fixed gap between samples could always miss a periodic index.
_SHORTEST_GAP = LOOKS * ADDITIONS_PER_LOOK - _JITTER // 2
# If the looks of a sample find one element with one term, so many gaps are so much shorter.
_HURRIED_GAPS, _HURRY_BITS = 16, 2
# A new mark costs time and mostly leads nowhere, so it lengthens the next gap, up to a limit.
# A mark that recurs makes up for two.
_DELAY, _MOST_DELAY = 64, 448
_WARM, _HOT = 96.0, 256.0  # An element over its term: for a mark, and for a spill.
_IGNORED_BITS = 13  # Terms that differ only in so many last bits have one mark.
_PRESENT = 0x80  # It is set in every mark.
_AGREED = _PRESENT | 7  # The bits that must agree for a spill.
_FIRST_PLACES, _PLACES_PER_MARK = 4096, 8
_SHARE_BITS = 8


class Key(NamedTuple):
    """Names an element without its address, on which results must not depend."""

    place: Reg  # In its array.
    array: int = 0  # Among those of its region,
    arrays: int = 1  # which has so many.


class HotElements(Record):
    """Those of one region. All zero, it has none and no memory yet."""

    _spills = Field(words=SpillTable.size // WORD)
    marks = Field(PTR)  # A byte for each place modulo `length`, which is a power of two.
    length = Field()
    room = Field()  # For new marks, before it may have to grow.

    @property
    def spills(self) -> SpillTable:
        return SpillTable(HotElements._spills.of(self))


class SampleClock(Record):
    countdown = Field()  # Additions before the next sample. It is negative during one.
    random = Field()
    spilled = Field()  # The `_name` of the first element of the latest spill.
    hurry = Field()  # Short gaps to come.
    delay = Field()  # Of the next sample.

    def start(self) -> None:
        self.countdown = _SHORTEST_GAP

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """For a kernel too short to need samples, after which nothing restores its spills."""
        left, self.countdown = self.countdown, 2**62
        yield
        self.countdown = left

    def draw(self) -> Reg:
        """24 random bits, from a fixed seed."""
        self.random = number = self.random * spills.GOLDEN + 1
        return number >> 40 & 2**24 - 1

    def next_gap(self, drawn: Reg) -> Reg:
        gap = _SHORTEST_GAP + (drawn & _JITTER - 1) + minimum(maximum(self.delay, 0), _MOST_DELAY)
        self.hurry, self.delay = (hurry := self.hurry - 1), 0
        return select(hurry >= 0, gap >> _HURRY_BITS, gap)


class SamplingState(Record):
    """Of the host, or of one part. The later tables are for arrays that a kernel itself makes."""

    _clock = Field(words=SampleClock.size // WORD)
    _tables = Field(words=2 * LEVELS * HotElements.size // WORD)
    _padding = Field(words=CACHE_LINE // WORD)  # Those of a loop's parts lie side by side.

    @property
    def clock(self) -> SampleClock:
        return SampleClock(SamplingState._clock.of(self))

    def table(self, number: Operand) -> HotElements:
        return HotElements(SamplingState._tables.of(self))[number]

    def finish(self) -> None:
        """Restore what is left. After an error, the arrays of a kernel have gone with its stack."""
        with flow.count(0, 2 * LEVELS) as number:
            table = self.table(number)
            with flow.when(number >= LEVELS):
                table.spills.count = 0
            restore(table)


@routine(None, PTR, I64, rare=True)
def _make_room(address: Reg, places: Reg) -> None:
    """Keep the marks sparse, until so many places each have their own. Growing loses them."""
    table = HotElements(address)
    with flow.when(places >= table.length):
        length = maximum(2 * table.length, _FIRST_PLACES)
        with flow.when((marks := buffers.take(length + _MOST_LANES, False)).ne(0)):
            clear(marks, length + _MOST_LANES)
            with flow.when(table.marks.ne(0)):
                buffers.recycle(table.marks)
            table.marks, table.length = marks, length
    table.room = table.length // _PLACES_PER_MARK


@routine(None, PTR, PTR, I64)
def _spill_lanes(address: Reg, first: Reg, lanes: Reg) -> None:
    left = flow.variable(lanes)
    with flow.loop() as leave_if:
        bits = left.get()
        element = offset(first, F32, intrinsic("cttz", bits, TRUE))
        spills.spill(HotElements(address).spills.address, element)
        left.set(bits & bits - 1)
        leave_if(left.get().eq(0))


def _lanes(mask: Reg) -> Reg:
    return lane_bits(mask).viewed(I64) if mask.lanes > 1 else convert(mask, I64)


def _exceeds(times: float, first: Reg, terms: Reg) -> Reg:
    """Which elements hold so many of their terms. Where a term is zero, there may be none."""
    size = intrinsic("fabs", terms)
    held = masked_load(F32, first, size > 0.0) if terms.lanes > 1 else load(F32, first)
    return (size > 0.0) & (intrinsic("fabs", held) > size * times)


def _name(place: Reg, share: Operand) -> Reg:
    return place + (i64(share) + 1 << 48)


def _is_at_spill(clock: SampleClock, name: Reg, width: int) -> Reg:
    """Whether so many elements overlap those of the latest spill."""
    return below(name - clock.spilled + (width - 1), 2 * width - 1)


def _marks_of(terms: Reg, place: Reg) -> Reg:
    """They depend on the element too, since others may share its byte."""
    places = (
        convert(place, U32) + literals(U32, range(terms.lanes))
        if terms.lanes > 1
        else convert(place, U32)
    )
    mixed = (places * 0x85EBCA6B ^ bitcast(terms, U32) >> _IGNORED_BITS) * 0x9E3779B9
    return convert(mixed >> 25, U8) | _PRESENT


def _write_mark(
    width: int, address: Reg, timer: Reg, first: Reg, slot: Reg, place: Reg, share: Reg, arrays: Reg
) -> None:
    table, clock, terms = HotElements(address), SampleClock(timer), load(F32, slot, width)
    with flow.when(table.room <= 0, rare=True):
        _make_room(address, maximum(place, -place) * arrays)
    with flow.when(table.marks.eq(0), rare=True):
        flow.return_()
    # Each time that places wrap round they start somewhere else, or a column would share one byte.
    start = (table.length * share >> _SHARE_BITS) + ((place & -table.length) * spills.GOLDEN >> 32)
    own = table.marks + (start + place & table.length - 1)
    old, new = load(U8, own, width), _marks_of(terms, place)
    is_warm = _exceeds(_WARM, first, terms)
    store(own, select(is_warm, new, old))
    table.room -= intrinsic("ctpop", _lanes(is_warm & old.ne(new)))
    recurs, name = _lanes(old.eq(new)).ne(0), _name(place, share)
    clock.delay += select(recurs, i64(-2 * _DELAY), _DELAY)
    clock.hurry = select(recurs & _is_at_spill(clock, name, width), i64(_HURRIED_GAPS), clock.hurry)
    hot = _lanes(((old ^ new) & _AGREED).eq(0) & _exceeds(_HOT, first, terms))
    with flow.when(hot.ne(0), rare=True):
        clock.spilled = name
        _spill_lanes(address, first, hot)


@routine(None, PTR, PTR, PTR, PTR, I64, I64, I64)
def _mark(*arguments: Reg) -> None:
    """Of one element. Code for vectors is written for the target, in the program's own module."""
    _write_mark(1, *arguments)


def look(table: HotElements, clock: SampleClock, first: Reg, terms: Reg, key: Key) -> None:
    """At the adjacent elements that have just got `terms`."""
    assert terms.lanes <= _MOST_LANES
    is_warm = _lanes(_exceeds(_WARM, first, terms)).ne(0)
    share = (key.array << _SHARE_BITS) // key.arrays  # Where the marks of its array start.
    with flow.when(is_warm | _is_at_spill(clock, _name(key.place, share), terms.lanes), rare=True):
        code = (
            _mark.address
            if terms.lanes == 1
            else system.helper(_mark, f"mark.{terms.lanes}", partial(_write_mark, terms.lanes))
        )
        store(slot := stack(terms.lanes * F32.bytes), terms)
        _mark.call_at(code, table.address, clock.address, first, slot, key.place, share, key.arrays)


@routine(None, PTR, rare=True)
def _restore(address: Reg) -> None:
    table = HotElements(address)
    spills.restore(table.spills)
    spills.release(table.spills)
    buffers.recycle(table.marks)
    table.marks, table.length, table.room = NULL, 0, 0


def restore(table: HotElements) -> None:
    """Add each total back to its element, and forget them all."""
    with flow.when(table.marks.ne(0), rare=True):
        _restore(table.address)
