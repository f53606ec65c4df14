"""Privatisation: each thread adds into its own buffers, which are merged in a fixed order.

So shared arrays need no atomics, and results repeat to the bit. A part has up to three buffers
for each array, and terms move down this list:

    per_lane    a vector for each element, for additions in which all lanes have one address
    private     a copy of the array that starts at zero, or for the first part the array itself
    totals      float64 sums, into which a float32 `private` is drained now and then

Draining leaves zeros behind, so the buffers go back to the pool ready for the next loop.
"""

from __future__ import annotations

from unspool.backends.cpu.abi import Invocation, Status
from unspool.backends.cpu.native import buffers, hot_elements
from unspool.backends.cpu.native.contexts import ThreadContext, abandon
from unspool.backends.cpu.native.hot_elements import HotElements, Key, SampleClock
from unspool.backends.cpu.native.system import routine
from unspool.backends.cpu.records import WORD, Field, Record
from unspool.backends.llvm import flow
from unspool.backends.llvm.instructions import Symbol, convert, load, maximum, minimum, store
from unspool.backends.llvm.values import NULL, PTR, Reg, i64, literal, offset, select
from unspool.ir.types import F32, F64, I64, Scalar

# Adds `count` elements of the second array to the first, and zeroes them.
DRAIN = Symbol("drain", None, (PTR, PTR, I64))
_VECTORS_PER_TEST = 4
_FOLDING = 5  # A sum across lanes takes about as long as draining so many elements.


class ReductionTarget(Record):
    """An array that several iterations of a loop add to."""

    data = Field(PTR)  # The part of the array that the loop can touch.
    count = Field()
    skipped = Field()  # Elements before it, which the indices of the loop count too.
    element_bytes = Field()
    drain = Field(PTR)
    per_lane_bytes = Field()  # For each element; 0 for no `per_lane` buffer.
    drain_per_lane = Field(PTR)
    has_totals = Field()
    settle_every = Field()  # Blocks, or 0 for only at the end.
    is_sampled = Field()  # 1 if sampling moves its hot elements aside, so that totals can wait.
    hot = Field(PTR)  # If it is sampled over many launches, the host's hot elements.
    # 1 if iterations also load elements that they own. No other part has terms for those.
    is_read = Field()
    # Units further apart than this touch no common element. Parts then need no copy, if each runs
    # its last `reach` units in a second pass. It is negative if no such distance is known.
    reach = Field()
    # If not 0, the elements of a row. Two of the loop's reductions, at this offset among them, are
    # then the first and the last row that it has touched.
    row_length = Field()
    rows_offset = Field()

    def touched(self, partials: Reg) -> tuple[Reg, Reg]:
        """Where the elements that may have got terms begin and end."""

        def by_rows() -> list[Reg]:
            first, last = (load(I64, partials + self.rows_offset + WORD * k) for k in range(2))
            end = maximum(last + 1, 0)
            places = (row * self.row_length - self.skipped for row in (minimum(first, end), end))
            return [minimum(maximum(place, 0), self.count) for place in places]

        begin, end = flow.if_(self.row_length.ne(0), by_rows, lambda: [i64(0), self.count])
        return begin, end


class PrivateBuffers(Record):
    """One part's buffers for one target. Those that it does without are null."""

    start = Field(PTR)  # The target's `data`.
    skipped = Field()
    private = Field(PTR)
    per_lane = Field(PTR)
    totals = Field(PTR)
    # Since they were last drained: the blocks, and where the part's count of trips stood.
    blocks = Field()
    first_trip = Field()


def write_drain(to: Scalar, source: Scalar, lanes: int, into: Reg, terms: Reg, count: Reg) -> None:
    """The body of a `DRAIN`. It only reads the stretches that got no terms."""
    common = max(to, source, key=lambda scalar: scalar.bits)

    def move(k: Reg, width: int) -> None:
        target, origin = offset(into, to, k), offset(terms, source, k)
        old, term = load(to, target, width), load(source, origin, width)
        store(target, convert(convert(old, common) + convert(term, common), to))
        store(origin, literal(source, 0, width))

    stretch = _VECTORS_PER_TEST * lanes
    tested, whole = count & -stretch, count & -lanes
    with flow.count(0, tested, stretch) as k:
        is_zero = buffers.is_zero(offset(terms, source, k), stretch * source.bytes)
        with flow.when(~is_zero):
            move(k, stretch)
    for begin, end, width in ((tested, whole, lanes), (whole, count, 1)):
        with flow.count(begin, end, width) as k:
            move(k, width)


@routine(None, *DRAIN.params)
def _drain_into_totals(*arguments: Reg) -> None:
    write_drain(F64, F32, 4, *arguments)


@routine(None, *DRAIN.params)
def _drain_totals(*arguments: Reg) -> None:
    write_drain(F32, F64, 4, *arguments)


@routine(PTR, PTR, I64)
def _zeros(context: Reg, size: Reg) -> Reg:
    with flow.when(size.eq(0)):
        flow.return_(NULL)
    data = buffers.take_zeroed(size)
    with flow.when(data.eq(0)):
        abandon(ThreadContext(context), Status.NO_MEMORY)
    return data


@routine(None, PTR, PTR, I64)
def _give_back(data: Reg, array: Reg, drained: Reg) -> None:
    with flow.when(data.ne(0) & data.ne(array)):
        buffers.header(data).zeroed = drained
        buffers.recycle(data)


def open_buffers(
    target: ReductionTarget, own: PrivateBuffers, part: Reg, parts: Reg, context: ThreadContext
) -> None:
    first = part.eq(0) & (target.is_read.eq(0) | parts.eq(1))
    direct = (first | (target.reach >= 0)) & target.has_totals.eq(0)
    (own.private,) = flow.if_(
        direct,
        lambda: [target.data],
        lambda: [_zeros(context.address, target.count * target.element_bytes)],
    )
    own.start, own.skipped, own.blocks = target.data, target.skipped, 0
    own.per_lane = _zeros(context.address, target.count * target.per_lane_bytes)
    own.totals = _zeros(context.address, target.count * F64.bytes * target.has_totals)


def drained_to_settle(target: ReductionTarget, own: PrivateBuffers) -> Reg:
    """Elements, with a vector of `per_lane` as several."""
    per_lane = select(own.per_lane.ne(0), i64(_FOLDING), 0)
    return target.count * (per_lane + convert(own.totals.ne(0), I64))


def settle(target: ReductionTarget, own: PrivateBuffers) -> None:
    """Drain a part's `per_lane` into its `private`, and that into its `totals`."""
    with flow.when(own.per_lane.ne(0)):
        DRAIN.call_at(target.drain_per_lane, own.private, own.per_lane, target.count)
    with flow.when(own.totals.ne(0)):
        _drain_into_totals(own.totals, own.private, target.count)


def sample_merge(
    target: ReductionTarget, own: PrivateBuffers, begin: Reg, end: Reg, clock: SampleClock
) -> None:
    """A merge is one more addition to each element, and launch after launch makes one."""
    table, rate = HotElements(target.hot), hot_elements.ADDITIONS_PER_LOOK

    def sum_at(k: Reg) -> list[Reg]:
        return flow.if_(
            own.totals.ne(0),
            lambda: [convert(load(F64, offset(own.totals, F64, k)), F32)],
            lambda: [load(F32, offset(own.private, F32, k))],
        )

    with flow.when(target.hot.ne(0)), flow.when((clock.draw() % rate).eq(0)):
        idle = SampleClock.on_stack()
        with flow.count(begin, end) as k, flow.when((term := sum_at(k)[0]).ne(0)):
            hot_elements.look(
                table, idle, offset(target.data, F32, k), term, Key(target.skipped + k)
            )


def merge(target: ReductionTarget, own: PrivateBuffers, begin: Reg, end: Reg) -> None:
    """Add one part's sums for the elements from `begin` to `end` to the array."""
    skipped = begin * target.element_bytes
    with flow.when(own.totals.ne(0)):
        _drain_totals(target.data + skipped, offset(own.totals, F64, begin), end - begin)
    with flow.when(own.totals.eq(0) & own.private.ne(target.data)):
        DRAIN.call_at(target.drain, target.data + skipped, own.private + skipped, end - begin)


def close_buffers(target: ReductionTarget, own: PrivateBuffers, call: Invocation) -> None:
    drained = convert(call.status.eq(Status.DONE), I64)
    for data in (own.private, own.per_lane, own.totals):
        _give_back(data, target.data, drained)
