"""Coalescing across trips, for a loop in which each lane walks along a row of its own.

loop(n) k: use(a[i, k])   ->   loop(n) k: if k % 4 == 0: buffer = a[i, k : k + 4], transposed
                                          use(buffer[k % 4])
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from unspool.backends.cpu.codegen import runs
from unspool.backends.cpu.codegen.group import Lanes, at, spill
from unspool.backends.cpu.codegen.memory import LaneAddresses, interleaved
from unspool.backends.cpu.records import CACHE_LINE
from unspool.backends.cpu.schedule.coalescing import LONGEST_RUN
from unspool.backends.llvm import flow
from unspool.backends.llvm.instructions import load, stack, store
from unspool.backends.llvm.values import Reg, offset, splat

RunWriter = Callable[[LaneAddresses, Sequence[Reg]], None]


class RowBuffer:
    """For one access in one trip. The last few trips, which make no whole run, go without."""

    def __init__(self, place: LaneAddresses, counter: Reg, limit: Reg, descending: bool) -> None:
        self.place, self.turn = place, counter & LONGEST_RUN - 1
        self.counter, self.end, self.descending = counter, limit & -LONGEST_RUN, descending
        self.in_a_run = counter < self.end
        self.first, self.last = (LONGEST_RUN - 1, 0) if descending else (0, LONGEST_RUN - 1)
        self.lanes = place.group.lanes
        self.memory = stack(LONGEST_RUN * self.lanes * place.element.bytes, CACHE_LINE)

    def _vector(self, turn: Reg | int) -> Reg:
        return offset(self.memory, self.place.element, turn * self.lanes)

    def load(self) -> Reg:
        def buffered() -> list[Reg]:
            with flow.when(self.turn.eq(self.first)):
                for turn, found in enumerate(runs.load_run(self.place, -self.first, LONGEST_RUN)):
                    store(self._vector(turn), found)
            return [load(self.place.element, self._vector(self.turn), self.lanes)]

        return flow.if_(self.in_a_run, buffered, lambda: [self.place.load()])[0]

    def write(self, value: Reg, singly: Callable[[], None], together: RunWriter) -> None:
        def buffered() -> None:
            store(self._vector(self.turn), splat(value, self.lanes))
            with flow.when(self.turn.eq(self.last)):
                values = [
                    load(value.scalar, self._vector(k), self.lanes) for k in range(LONGEST_RUN)
                ]
                *row, along = self.place.given
                together(replace(self.place, given=[*row, _earlier(along, self.last)]), values)

        flow.if_(self.in_a_run, buffered, singly)

    def store_by_lines(self, value: Reg, singly: Callable[[], None]) -> None:
        """As `write`, for a store in an ascending loop, but a lane stores a cache line at a time.

        Rows that are a power of two apart would evict each other's lines between runs.
        """
        place, element = self.place, self.place.element
        per_line = CACHE_LINE // element.bytes
        transposed = stack(self.lanes * CACHE_LINE, CACHE_LINE)
        along = self.counter & per_line - 1

        def lines() -> None:
            guard, likely = place.guard(), place.likely()
            with place.group.each() as which:
                last = flow.usually(guard, lambda: likely(which), lambda: place.exact(which))
                with flow.count(0, along, LONGEST_RUN) as first:
                    own = offset(transposed, element, first * self.lanes + which * LONGEST_RUN)
                    store(offset(last, element, first - along), load(element, own, LONGEST_RUN))

        def buffered() -> None:
            store(self._vector(self.turn), splat(value, self.lanes))
            with flow.when(self.turn.eq(self.last)):
                values = [load(element, self._vector(k), self.lanes) for k in range(LONGEST_RUN)]
                start = offset(transposed, element, (along - self.last) * self.lanes)
                spill(start, interleaved(values))
                with flow.when(along.eq(per_line - 1) | (self.counter + 1).eq(self.end)):
                    lines()

        flow.if_(self.in_a_run, buffered, singly)


def _earlier(index: Lanes, steps: int) -> Lanes:
    if isinstance(index, Reg):
        return index - steps
    return replace(
        index, base=index.base - steps, exact=lambda k: at(index, k) - steps, pieces=None
    )
