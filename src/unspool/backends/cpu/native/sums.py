"""Arrays that several iterations add to, without atomics and in an order that never changes.

Each part adds into its `near` memory: the array itself for the first part, or a copy that starts
at zero. Terms for an address that all lanes share can wait in `wide`, a register for each element.
Where a float32 element takes very many terms, `near` is drained now and then into float64 `totals`.
Draining leaves zeros behind, so the copies go back to the pool ready for the next loop.
"""

from __future__ import annotations

from unspool.backends.cpu.abi import Invocation, Status
from unspool.backends.cpu.native import buffers
from unspool.backends.cpu.native.strands import Strand, abandon
from unspool.backends.cpu.native.system import routine
from unspool.backends.cpu.records import Field, Record
from unspool.backends.llvm import flow
from unspool.backends.llvm.instructions import Symbol, clear, convert, load, store
from unspool.backends.llvm.values import NULL, PTR, Reg, literal, offset
from unspool.ir.types import F32, F64, I64, Scalar

# Adds `count` elements of the second array to the first, and zeroes them.
DRAIN = Symbol("drain", None, (PTR, PTR, I64))


class Sum(Record):
    data = Field(PTR)  # The part of the array that the loop can touch.
    count = Field()
    element_bytes = Field()
    drain = Field(PTR)
    wide_bytes = Field()  # For each element; 0 for no `wide` memory.
    drain_wide = Field(PTR)
    has_totals = Field()
    # Iterations also read elements of their own, which no other part's copy holds terms for.
    is_read = Field()
    # Units of work further apart than this touch no common element, so no copy is needed if each
    # part leaves that many for later. It is negative where nothing is known.
    reach = Field()


class Share(Record):
    start = Field(PTR)  # The sum's `data`.
    near = Field(PTR)
    wide = Field(PTR)
    totals = Field(PTR)


def write_drain(to: Scalar, source: Scalar, lanes: int, into: Reg, terms: Reg, count: Reg) -> None:
    """The body of a `DRAIN`."""
    whole = count & -lanes
    common = max(to, source, key=lambda scalar: scalar.bits)
    for begin, end, width in ((0, whole, lanes), (whole, count, 1)):
        with flow.count(begin, end, width) as k:
            target, origin = offset(into, to, k), offset(terms, source, k)
            old, term = load(to, target, width), load(source, origin, width)
            store(target, convert(convert(old, common) + convert(term, common), to))
            store(origin, literal(source, 0, width))


@routine(None, *DRAIN.params)
def _drain_into_totals(*arguments: Reg) -> None:
    write_drain(F64, F32, 4, *arguments)


@routine(None, *DRAIN.params)
def _drain_totals(*arguments: Reg) -> None:
    write_drain(F32, F64, 4, *arguments)


@routine(PTR, PTR, I64)
def _zeros(strand: Reg, size: Reg) -> Reg:
    with flow.when(size.eq(0)):
        flow.return_(NULL)
    data = buffers.take(size, True)
    with flow.when(data.eq(0)):
        abandon(Strand(strand), Status.NO_MEMORY)
        flow.return_(NULL)
    with flow.when(buffers.header(data).zeroed.eq(0)):
        clear(data, buffers.header(data).capacity)
    return data


@routine(None, PTR, PTR, I64)
def _give_back(data: Reg, array: Reg, drained: Reg) -> None:
    with flow.when(data.ne(0) & data.ne(array)):
        buffers.header(data).zeroed = drained
        buffers.recycle(data)


def open_share(sum: Sum, share: Share, part: Reg, parts: Reg, strand: Strand) -> None:
    first = part.eq(0) & (sum.is_read.eq(0) | parts.eq(1))
    direct = (first | (sum.reach >= 0)) & sum.has_totals.eq(0)
    (share.near,) = flow.if_(
        direct, lambda: [sum.data], lambda: [_zeros(strand.address, sum.count * sum.element_bytes)]
    )
    share.start = sum.data
    share.wide = _zeros(strand.address, sum.count * sum.wide_bytes)
    share.totals = _zeros(strand.address, sum.count * F64.bytes * sum.has_totals)


def settle(sum: Sum, share: Share) -> None:
    """Move a part's terms on from `wide` to `near`, and from there to `totals`."""
    with flow.when(share.wide.ne(0)):
        DRAIN.call_at(sum.drain_wide, share.near, share.wide, sum.count)
    with flow.when(share.totals.ne(0)):
        _drain_into_totals(share.totals, share.near, sum.count)


def merge(sum: Sum, share: Share, begin: Reg, end: Reg) -> None:
    """Add a stretch of one part's settled terms to the array."""
    skipped = begin * sum.element_bytes
    with flow.when(share.totals.ne(0)):
        _drain_totals(sum.data + skipped, offset(share.totals, F64, begin), end - begin)
    with flow.when(share.totals.eq(0) & share.near.ne(sum.data)):
        DRAIN.call_at(sum.drain, sum.data + skipped, share.near + skipped, end - begin)


def close_share(sum: Sum, share: Share, call: Invocation) -> None:
    drained = convert(call.status.eq(Status.DONE), I64)
    for data in (share.near, share.wide, share.totals):
        _give_back(data, sum.data, drained)
