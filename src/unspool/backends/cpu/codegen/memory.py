"""Vector memory access: contiguous loads and stores if possible, else gathers and scatters."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from operator import add, and_

from unspool.backends.cpu.codegen.group import BaseOffsets, Group, Lanes, at, fold, stashed
from unspool.backends.cpu.codegen.pieces import with_lanes
from unspool.backends.cpu.codegen.views import ArrayDescriptor
from unspool.backends.cpu.records import CACHE_LINE
from unspool.backends.llvm import flow
from unspool.backends.llvm.code import current
from unspool.backends.llvm.instructions import (
    below,
    concatenate,
    convert,
    lane,
    load,
    masked_load,
    masked_store,
    maximum,
    prefetch,
    shuffle,
    store,
    vector_of,
)
from unspool.backends.llvm.values import (
    TRUE,
    Reg,
    effect,
    i64,
    literal,
    offset,
    splat,
)
from unspool.ir.types import BOOL, I32, I64, U8, Scalar

# Offsets are 32-bit within an array that spans fewer elements than this, even if small literals
# are left out of the indices so that neighbouring elements share one vector of offsets.
_NARROW_SPAN = 2**27
_MOST_LEFT_OUT = 15
_LONGEST_SHUFFLED_STEP = 4
_MOST_LANES_UNROLLED = 16
_PREFETCH_BYTES = 4096


def _every(step: int, element: Scalar, address: Reg, lanes: int) -> Reg:
    """Each `step`th element, picked from whole vectors. The last of them ends at the last one."""
    picked = load(element, address, lanes)
    picked = shuffle(picked, [min(k * step, lanes - 1) for k in range(lanes)])
    for part in range(1, step):
        start = min(part * lanes, (lanes - 1) * (step - 1))
        picks = [k * step - start for k in range(lanes)]
        picks = [lanes + pick if 0 <= pick < lanes else k for k, pick in enumerate(picks)]
        picked = shuffle(picked, picks, load(element, offset(address, element, start), lanes))
    return picked


def joined(vectors: Sequence[Reg]) -> Reg:
    """End to end. They are as many as a power of two."""
    half = len(vectors) // 2
    return concatenate(joined(vectors[:half]), joined(vectors[half:])) if half else vectors[0]


def interleaved(vectors: Sequence[Reg]) -> Reg:
    """The first lane of each of up to four vectors, then the second lane of each, and so on."""
    count, lanes = len(vectors), vectors[0].lanes
    if count == 1:
        return vectors[0]
    padded = joined([*vectors, *vectors[: count % 2]])
    return shuffle(padded, [k // count + k % count * lanes for k in range(lanes * count)])


def update(address: Reg, value: Reg, adds: bool) -> None:
    store(address, value + load(value.scalar, address, value.lanes) if adds else value)


def _as_base_offsets(index: Lanes) -> BaseOffsets:
    """An index is in bounds, so in an array of narrow span its low 32 bits are all of it."""
    if isinstance(index, BaseOffsets):
        return index
    return (
        BaseOffsets(index) if index.lanes == 1 else BaseOffsets(i64(0), narrow=convert(index, I32))
    )


@dataclass(frozen=True)
class LaneAddresses:
    """One element for each running lane."""

    group: Group
    view: ArrayDescriptor
    given: Sequence[Lanes]

    @cached_property
    def indices(self) -> list[BaseOffsets]:
        own_copy = [BaseOffsets(i64(0), step=1)] * self.view.interleaved
        return [*map(_as_base_offsets, self.given), *own_copy]

    @cached_property
    def step(self) -> int | None:
        """The distance from each lane's element to the next one's, if that is a known constant."""
        total = 0
        for index, stride in zip(self.indices, self.view.strides, strict=True):
            if index.narrow is not None or (index.step and stride.number is None):
                return None
            total += index.step * int(stride.number or 0)
        # Only in one row of a local array does each lane, idle or not, meet its own copy.
        return None if self.view.interleaved and total != 1 else total

    @property
    def compact(self) -> bool:
        return self.step in (-1, 0, 1)

    @property
    def element(self) -> Scalar:
        """As it is in memory."""
        return U8 if self.view.element is BOOL else self.view.element

    def guard(self) -> Reg:
        guard = TRUE
        for index in self.indices:
            guard &= index.guard
        if self.compact:
            return guard
        pairs = zip(self.view.lengths, self.view.strides, strict=True)
        span = sum((length * maximum(stride, -stride) for length, stride in pairs), i64(0))
        return guard & below(span, _NARROW_SPAN)

    def exact(self, which: Reg) -> Reg:
        """The address of one lane's element."""
        indices = [at(index, which) for index in self.given] + [which] * self.view.interleaved
        return self.view.address(indices)

    def start(self) -> Reg:
        """Lane 0's address, or the lowest of lanes that lie side by side in reverse."""
        address = self.view.address([index.base for index in self.indices])
        return offset(address, self.element, 1 - self.group.lanes) if self.step == -1 else address

    def scattered(self) -> tuple[Reg, Reg]:
        """An address, and each lane's offset from it as an i32."""
        bases, offsets, room = [], splat(convert(i64(0), I32), self.group.lanes), _MOST_LEFT_OUT
        for index, stride in zip(self.indices, self.view.strides, strict=True):
            base = index.base
            if index.narrow is not None or index.step:
                if index.narrow is None:
                    left_out = self.group.first().number == 0  # Then the base is in bounds.
                elif left_out := base.number is not None and abs(base.number) <= room:
                    room -= abs(int(base.number or 0))
                part = self.group.offsets(index)
                if not left_out:
                    part, base = part + convert(base, I32), i64(0)
                offsets += part * convert(stride, I32)
            bases.append(base)
        return self.view.address(bases), offsets

    def likely(self) -> Callable[[Reg], Reg]:
        """As `exact`, but quicker, and right only if the guard holds."""
        address, offsets = self.scattered()
        slot = stashed(offsets)
        return lambda which: offset(address, self.element, _offset(slot, which))

    def prefetch(self, which: Reg | None = None) -> None:
        """Ask for what lies a page beyond the group, or beyond one lane's element.

        This is for streams from far memory, where the processor stops at each page's end.
        """
        if which is None:
            lines = range(0, self.group.lanes * self.element.bytes, CACHE_LINE)
            addresses = [self.start() + line for line in lines]
        else:
            addresses = [self.view.address([index.likely_at(which) for index in self.indices])]
        for address in addresses:
            prefetch(address + _PREFETCH_BYTES)

    def prefetch_next_rows(self) -> None:
        """With a row in each lane, ask for the next group's rows, as far as these have been read.

        The processor cannot follow so many short streams, but together those rows are one block.
        """
        lanes, (row, *rest) = self.group.lanes, [index.base for index in self.indices]
        along = self.view.offset([i64(0), *rest])
        start = offset(self.view.address([row + lanes]), self.element, along * lanes)
        for line in range(0, lanes * self.element.bytes, CACHE_LINE):
            prefetch(start + line)

    def ordered(self, vector: Reg) -> Reg:
        """From the order of the lanes to that of memory, or back."""
        if self.step != -1 or vector.number is not None:
            return vector
        return shuffle(vector, range(vector.lanes)[::-1])

    @property
    def _mask(self) -> Reg:
        return splat(self.group.mask, self.group.lanes)

    def _can_mask(self) -> bool:
        target = self.group.target
        return target.has_mask_registers or (target.has_masked_memory and self.element.bits >= 32)

    def _one_by_one(self) -> Reg:
        return self.group.by_lane(self.element, lambda which: load(self.element, self.exact(which)))

    def load(self) -> Reg:
        likely = self._load_compact if self.compact else self._gatherer()
        loaded = flow.usually(self.guard(), likely, self._load_unusual)
        return loaded.ne(0) if self.view.element is BOOL else loaded

    def _in_pieces(self) -> tuple[Reg, list[LaneAddresses]]:
        """Whether the lanes fall into a few groups that each make a plain access, and those."""
        *row, last = self.indices or [BaseOffsets(i64(0))]
        is_along_a_row = last.step == self.step == 1 and not any(index.step for index in row)
        if not (last.pieces and is_along_a_row and self._can_mask()):
            return ~TRUE, []
        guard, pieces = last.pieces()
        return reduce(and_, [index.guard for index in row], guard), [
            LaneAddresses(self.group.where(lanes), self.view, [*row, index])
            for lanes, index in with_lanes(pieces, self.group)
        ]

    def _load_unusual(self) -> Reg:
        is_split, pieces = self._in_pieces()

        def in_pieces() -> list[Reg]:
            found = flow.variable(literal(self.element, 0, self.group.lanes))
            for piece in pieces:
                with flow.when(piece.group.any()):
                    found.set(piece.group.blend(piece._load_compact(), found.get()))
            return [found.get()]

        return flow.if_(is_split, in_pieces, lambda: [self._one_by_one()])[0]

    def _write_unusual(self, value: Reg, adds: bool) -> None:
        is_split, pieces = self._in_pieces()

        def in_pieces() -> None:
            for piece in pieces:
                with flow.when(piece.group.any()):
                    (piece._write_masked if piece.step else piece._write_compact)(value, adds)

        flow.if_(is_split, in_pieces, lambda: self._write_one_by_one(value, adds))

    def _load_compact(self) -> Reg:
        group, start = self.group, self.start()
        if self.step == 0:
            return splat(load(self.element, start), group.lanes)

        def whole() -> Reg:
            return self.ordered(load(self.element, start, group.lanes))

        if group.full or self.view.interleaved:
            return whole()
        if not self._can_mask():
            return flow.usually(self._all_in_bounds(), whole, self._one_by_one)
        return self.ordered(masked_load(self.element, start, self.ordered(self._mask)))

    def _all_in_bounds(self) -> Reg:
        """Whether even the idle lanes have elements of the array."""
        inside = TRUE
        for index, length in zip(self.indices, self.view.lengths, strict=True):
            for end in (0, self.group.lanes - 1) if index.step else ():
                inside &= below(index.likely_at(i64(end)), length)
        return inside

    def _gatherer(self) -> Callable[[], Reg]:
        """The offsets are made ready outside the guard, where other gathers can share them."""
        group, element = self.group, self.element
        address, offsets = self.scattered()
        step = self.step if group.full else None
        if step is not None and 0 < step <= _LONGEST_SHUFFLED_STEP:
            return lambda: _every(step, element, address, group.lanes)
        if self._alternates() and self._can_mask():
            return self._load_alternate
        if group.target.gathers_fast(element.bits, group.lanes):
            return lambda: masked_load(element, offset(address, element, offsets), self._mask)
        _, distances = self.safely_scattered()
        return lambda: vector_of([load(element, offset(address, element, k)) for k in distances])

    def safely_scattered(self) -> tuple[Reg, Iterator[Reg]]:
        """An address, and a scalar offset for every lane, which is fetched when it is asked for.

        Idle lanes read what a running one does, which spares a branch each.
        """
        group, (address, offsets), step = self.group, self.scattered(), self.step
        if group.full and step is not None:
            return address, (i64(k * step) for k in range(group.lanes))
        slot = stashed(group.blend(offsets, lane(offsets, group.first())))
        return address, (_offset(slot, i64(k)) for k in range(group.lanes))

    def _alternates(self) -> bool:
        """Whether the lanes have every other element, as in one part of a complex array."""
        return self.step == 2 and self.element.bits >= 32

    def _twice_as_wide(self) -> Reg:
        """A mask for that stretch of memory, in which the odd elements are idle."""
        lanes = self.group.lanes
        picks = [lanes if k % 2 else k // 2 for k in range(2 * lanes)]
        return shuffle(self._mask, picks, splat(~TRUE, lanes))

    def _load_alternate(self) -> Reg:
        wide = self._twice_as_wide()
        return shuffle(masked_load(self.element, self.start(), wide), range(0, wide.lanes, 2))

    def _write_alternate(self, value: Reg, adds: bool) -> None:
        wide, start = self._twice_as_wide(), self.start()
        value = shuffle(value, [k // 2 for k in range(wide.lanes)])
        if adds:
            value += masked_load(self.element, start, wide)
        masked_store(start, value, wide)

    def write(self, value: Reg, adds: bool) -> None:
        """Store `value`, or add it to what is there. Lanes that collide take turns."""
        value = splat(convert(value, self.element), self.group.lanes)
        evenly_spaced = self.step is not None and self.group.full
        if self.compact:
            likely = self._write_compact
        elif self._alternates() and self.group.target.has_mask_registers:
            likely = self._write_alternate
        elif evenly_spaced and self.group.lanes <= _MOST_LANES_UNROLLED:
            likely = self._write_spaced
        else:
            scatter([(self, [value])], adds)
            return
        flow.if_(
            ~self.guard(),
            lambda: self._write_unusual(value, adds),
            lambda: likely(value, adds),
            rare=True,
        )

    def _write_one_by_one(self, value: Reg, adds: bool) -> None:
        with self.group.each() as which:
            update(self.exact(which), lane(value, which), adds)

    def _write_spaced(self, value: Reg, adds: bool) -> None:
        for k in range(self.group.lanes):
            update(offset(self.start(), self.element, k * (self.step or 0)), lane(value, k), adds)

    def _write_compact(self, value: Reg, adds: bool) -> None:
        group, start = self.group, self.start()
        if self.step == 0:
            one = fold(add, group.blend(value, 0)) if adds else lane(value, group.last())
            update(start, one, adds)
        elif group.full:
            update(start, self.ordered(value), adds)
        elif self.view.interleaved:
            old = load(self.element, start, group.lanes)
            store(start, group.blend(value + old if adds else value, old))
        elif group.target.has_mask_registers:
            self._write_masked(value, adds)
        else:  # A masked store is slow or missing.
            some = self._write_masked if self._can_mask() else self._write_one_by_one
            if group.count is not None and self.step == 1:
                some = partial(self._write_first, group.count)
            flow.if_(
                group.bits().eq(i64(2**group.lanes - 1)),
                lambda: update(start, self.ordered(value), adds),
                lambda: some(value, adds),
            )

    def _write_first(self, count: Reg, value: Reg, adds: bool) -> None:
        """In pieces of halving size. Each row ends alike, so the branches are predicted."""
        slot, size = stashed(value), self.group.lanes
        while size := size // 2:
            with flow.when((count & size).ne(0)):
                done = count & -2 * size
                piece = load(self.element, offset(slot, self.element, done), size)
                update(offset(self.start(), self.element, done), piece, adds)

    def _write_masked(self, value: Reg, adds: bool) -> None:
        mask, start = self.ordered(self._mask), self.start()
        value = self.ordered(value)
        if adds:
            value += masked_load(self.element, start, mask)
        masked_store(start, value, mask)


# Gives the pieces of a lane's writes: the number of the write, its array, an address and values.
LaneWrites = Callable[[Reg], Iterator[tuple[int, ArrayDescriptor, Reg, Reg]]]
RunWrite = tuple[LaneAddresses, Sequence[Reg]]  # Values for the adjacent elements from there on.


def scatter(
    writes: Sequence[RunWrite],
    adds: bool,
    afterwards: Callable[[LaneWrites], None] = lambda _: None,
) -> None:
    """Make several writes of one group in one pass over its lanes."""
    group, guard = writes[0][0].group, TRUE
    for place, _ in writes:
        guard &= place.guard()
    slots = [stashed(interleaved(values)) for _, values in writes]

    def write_all(addresses: Sequence[Callable[[Reg], Reg]], unrolled: int = 1) -> None:
        def of_lane(which: Reg) -> Iterator[tuple[int, ArrayDescriptor, Reg, Reg]]:
            for k, (place, values) in enumerate(writes):
                element, start, done = place.element, addresses[k](which), 0
                own = offset(slots[k], element, which * len(values))
                while done < len(values):
                    width = next(n for n in (4, 2, 1) if done + n <= len(values))
                    terms = load(element, offset(own, element, done), width)
                    yield k, place.view, offset(start, element, done), terms
                    done += width

        def write_lane(which: Reg) -> None:
            for *_, address, terms in of_lane(which):
                update(address, terms, adds)

        if unrolled > 1:
            with flow.count(0, group.lanes, unrolled) as first:
                for k in range(unrolled):
                    write_lane(first + k)
        else:
            with group.each() as which:
                write_lane(which)
        afterwards(of_lane)

    # For one write, the loop itself would be a third of the work.
    lanes_per_trip = min(group.lanes, 4) if group.full and len(writes) == 1 else 1
    flow.if_(
        ~guard,
        lambda: write_all([place.exact for place, _ in writes]),
        lambda: write_all([place.likely() for place, _ in writes], lanes_per_trip),
        rare=True,
    )


def _offset(slot: Reg, which: Reg) -> Reg:
    """One lane of stashed offsets. Left to itself, LLVM would use slower shuffles for the load."""
    instruction = f"load volatile i32, {offset(slot, I32, which)}"
    return convert(current().once(instruction, lambda: effect(I32, 1, instruction)), I64)
