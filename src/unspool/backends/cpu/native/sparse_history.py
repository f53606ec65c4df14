"""Zero suppression: of an array on the tape that is mostly zero, only the other lines are kept.

A simulation that fills a small part of a new grid at each step then works on one grid, which stays
in cache. Only the lines that it touched are cleared for the next step. No bit of the array changes,
and it counts against the budget as before, so no result depends on whether it was compressed.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from unspool.backends.cpu.abi import Invocation
from unspool.backends.cpu.native import arrays, buffers, threads
from unspool.backends.cpu.native.buffers import header
from unspool.backends.cpu.native.contexts import ThreadContext
from unspool.backends.cpu.native.system import routine
from unspool.backends.cpu.records import CACHE_LINE, WORD, Field, Record
from unspool.backends.llvm import flow
from unspool.backends.llvm.instructions import clear, convert, intrinsic, load, store
from unspool.backends.llvm.values import FALSE, NULL, PTR, Reg, i64, literal
from unspool.ir.types import BOOL, I64

_LINES = 64  # Of a page, so that a word has a bit for each.
_PAGE = _LINES * CACHE_LINE
_SMALLEST = 8 * _PAGE  # Above this, the capacity of a buffer is a whole number of pages.
_IN_CACHE = 8 << 20  # So much history is left as it is.
_PROBES, _MOST_HITS = 16, 4
_GOLDEN = 40503  # Steps of this over 2**16 spread evenly, and keep in step with no grid.
_TAG = 2  # On the tape, it tells a compressed array from an `owner`.


class _Page(Record):
    present = Field()  # A bit for each line that is not zero.
    start = Field()  # The number of such lines before this page.


class _CompressedArray(Record):
    """A `_Page` for each page of the array follows it."""

    bytes = Field()
    dense = Field(PTR)
    begin = Field(PTR)  # The stretch of it that is searched.
    end = Field(PTR)
    lines = Field(PTR)  # Those that are not zero, or null when they are no longer needed.

    def page(self, number: Reg) -> _Page:
        return _Page(self.address + _CompressedArray.size)[number]


def _pages(size: Reg) -> Reg:
    return (size + (_PAGE - 1)) // _PAGE


@contextmanager
def _each_page(job: Reg, part: Reg) -> Iterator[tuple[_CompressedArray, _Page, Reg]]:
    sweep = arrays.MemoryPass(job)
    array = _CompressedArray(sweep.subject)
    with flow.count(*threads.portion(_pages(sweep.bytes), part, sweep.parts)) as number:
        yield array, array.page(number), array.dense + number * _PAGE


@contextmanager
def _each_line(job: Reg, part: Reg) -> Iterator[tuple[_CompressedArray, Reg, Reg]]:
    """Those that are present, with their places in the dense array and among the `lines`."""
    with _each_page(job, part) as (array, page, data):
        left, kept = flow.variable(page.present), flow.variable(page.start)
        with flow.loop() as leave_if:
            leave_if((bits := left.get()).eq(0))
            line = data + intrinsic("cttz", bits, FALSE) * CACHE_LINE
            yield array, line, array.lines + kept.get() * CACHE_LINE
            left.set(bits & bits - 1)
            kept.set(kept.get() + 1)


@routine(None, *threads.TASK.params)
def _find_lines(job: Reg, part: Reg, _: Reg) -> None:
    with _each_page(job, part) as (array, page, data):
        present = flow.variable(i64(0))
        is_touched = (data + _PAGE > array.begin) & (data < array.end)
        with flow.when(is_touched), flow.count(0, _LINES, 4) as four:
            are_zero = buffers.is_zero(data + four * CACHE_LINE, 4 * CACHE_LINE)
            with flow.when(~are_zero), flow.count(four, four + 4) as line:
                is_zero = buffers.is_zero(data + line * CACHE_LINE, CACHE_LINE)
                present.set(present.get() | convert(~is_zero, I64) << line)
        page.present = present.get()


@routine(None, *threads.TASK.params)
def _take_lines(job: Reg, part: Reg, _: Reg) -> None:
    """Leave the dense array all zero."""
    with _each_line(job, part) as (array, line, kept):
        with flow.when(array.lines.ne(0)):
            store(kept, load(I64, line, CACHE_LINE // WORD))
        store(line, literal(I64, 0, CACHE_LINE // WORD))


@routine(None, *threads.TASK.params)
def _put_lines(job: Reg, part: Reg, _: Reg) -> None:
    with _each_line(job, part) as (_array, line, kept):
        store(line, load(I64, kept, CACHE_LINE // WORD))


def _leave_if_dense(data: Reg, size: Reg) -> None:
    """A few probes tell, so an array that is not worth it costs next to nothing."""
    hits = flow.variable(i64(0))
    with flow.count(1, _PROBES + 1) as k:
        line = (k * _GOLDEN & 0xFFFF) * (size // CACHE_LINE) >> 16
        hits.set(hits.get() + convert(~buffers.is_zero(data + line * CACHE_LINE, CACHE_LINE), I64))
        with flow.when(hits.get() > _MOST_HITS):
            flow.return_(data)


def _empty(context: Reg, array: _CompressedArray) -> None:
    arrays.sweep(context, _take_lines.address, array.address, array.bytes)
    arrays.mark_zero(array.dense, array.bytes)


@routine(PTR, PTR, PTR, PTR, I64, I64)
def compress(context: Reg, spares: Reg, owner: Reg, begin: Reg, end: Reg) -> Reg:
    """What the tape should hold for an array whose reference it has been given.

    Only the bytes from `begin` to `end` can be other than zero. An array that anything else refers
    to is left alone. It gives null once the call has failed.
    """
    with flow.when(~arrays.is_buffer(owner)):
        flow.return_(owner)
    dense, held = header(owner), Invocation(ThreadContext(context).call).history
    size = dense.history
    with flow.when((size <= _SMALLEST) | dense.references.ne(1) | (held <= _IN_CACHE)):
        flow.return_(owner)
    _leave_if_dense(owner, size)

    def allocate(size: Reg) -> Reg:
        data = arrays.allocate(context, spares, size, False, False)
        with flow.when(data.eq(0)):
            flow.return_(NULL)
        return data

    pages = _pages(size)
    array = _CompressedArray(allocate(_CompressedArray.size + pages * _Page.size))
    array.bytes, array.dense, array.begin, array.end = size, owner, owner + begin, owner + end
    clear(owner + size, pages * _PAGE - size)
    arrays.sweep(context, _find_lines.address, array.address, size)
    count = flow.variable(i64(0))
    with flow.count(0, pages) as number:
        page = array.page(number)
        page.start = count.get()
        count.set(count.get() + intrinsic("ctpop", page.present))
    with flow.when(count.get() > pages * (_LINES // 2)):
        arrays.release(context, spares, array.address)
        flow.return_(owner)
    array.lines = allocate(count.get() * CACHE_LINE)
    _empty(context, array)
    dense.history = 0
    arrays.release(context, spares, owner)
    return array.address + _TAG


def is_compressed(taped: Reg) -> Reg:
    return (convert(taped, I64) & 2 * _TAG - 1).eq(_TAG)


@routine(PTR, PTR, PTR, PTR)
def expand(context: Reg, spares: Reg, taped: Reg) -> Reg:
    """The array again, or null once the call has failed. `forget` must follow."""
    array = _CompressedArray(taped - _TAG)
    array.dense = dense = arrays.allocate(context, spares, array.bytes, True, False)
    with flow.when(dense.ne(0)):
        header(dense).history = array.bytes
        arrays.sweep(context, _put_lines.address, array.address, array.bytes)
        arrays.release(context, spares, array.lines)
        array.lines = NULL
    return dense


@routine(None, PTR, PTR, PTR, BOOL)
def forget(context: Reg, spares: Reg, taped: Reg, wipes: Reg) -> None:
    """Free what is left of an array that was compressed, if it was.

    If nothing has written it and nothing will read it, it `wipes` the lines that were put back, so
    that the next array need not be cleared.
    """
    with flow.when(is_compressed(taped)):
        array = _CompressedArray(taped - _TAG)
        with flow.when(wipes):
            _empty(context, array)
        arrays.release(context, spares, array.address)
