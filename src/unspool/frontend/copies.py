"""Checking that a program cannot tell an array from a copy that tracing put in its place.

Small arrays cross branches and trips by value, so that they can live in registers. That is exact
unless one of two arrays that Python would share is written while the other is still to be read:

    alias = v
    for k in range(n):
        v += w          # On the first trip this must change `alias`, so `v` goes by reference.
        v = v * 2.0
    return alias
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from unspool.analysis.aliases import Aliases
from unspool.ir import nodes
from unspool.ir.core import Block, Function, Op, Value


@dataclass(eq=False)
class Copy:
    """`handle` stands for one of the `sources` once `filled_by` has run.

    At the head of a loop it can also stand for one of the `earlier` arrays, from the last trip.
    `site` names the join that can do without the copy. If nothing can, it is the error to raise.
    """

    site: Hashable
    handle: Value
    filled_by: Op
    sources: Sequence[Value]
    earlier: Sequence[Value] = ()


@dataclass(eq=False)
class _Life:
    """When a handle gets its contents, when it is written, and when it is last needed."""

    birth: int
    writes: list[int] = field(default_factory=list)
    reads: list[tuple[int, tuple[list[int], ...]]] = field(default_factory=list)
    death: float = -1

    def settle(self) -> None:
        """A read in a loop that began after the birth can follow anything in that loop."""
        self.writes = [time for time in self.writes if time > self.birth]
        for time, loops in self.reads:
            until = next((end for start, end in loops if start > self.birth), time)
            self.death = max(self.death, until)

    def disturbs(self, other: _Life) -> bool:
        first = bisect.bisect_right(self.writes, other.birth)
        return first < len(self.writes) and self.writes[first] <= other.death


class _Timeline:
    def __init__(self, function: Function, copies: Sequence[Copy], aliases: Aliases) -> None:
        self.aliases = aliases
        self.filled = {copy.filled_by: copy for copy in copies}
        self.copies: dict[Value, Copy] = {}
        self.lives: dict[Value, _Life] = {}
        self.now = 0
        self._block(function.body, ())
        for handle in (*function.body.params, *function.body.yields):
            if handle.is_array:
                self._life(handle).death = math.inf
        for life in self.lives.values():
            life.settle()

    def _life(self, handle: Value) -> _Life:
        # A handle that control flow passes on counts as having been there from the start.
        return self.lives.setdefault(self.aliases.underlying(handle), _Life(0))

    def _block(self, block: Block, loops: tuple[list[int], ...]) -> None:
        for op in block.ops:
            self.now += 1
            span = [self.now, self.now]
            for inner in op.blocks:
                self._block(inner, (*loops, span) if isinstance(op, nodes.Repeat) else loops)
            span[1] = self.now
            if isinstance(op, nodes.Alloc):
                self.lives[op.result] = _Life(self.now)
            elif isinstance(op, nodes.Load):
                self._life(op.array).reads.append((self.now, loops))
            elif isinstance(op, nodes.Write):
                self._life(op.array).writes.append(self.now)
            if op in self.filled:
                copy = self.filled[op]
                self.copies[copy.handle] = copy
                self.lives[copy.handle].birth = self.now

    def ancestry(self, handle: Value) -> tuple[set[tuple[Value, bool]], set[Copy]]:
        """The arrays that `handle` can stand for, and the copies on the way there.

        An array is marked if its `Alloc` made it on an earlier trip: that is, if it stands after
        a `head`, the earliest copy at the head of a loop through which the array was passed.
        """
        seen = {(root, math.inf) for root in self.aliases.roots(handle)}
        pending, passed = list(seen), set()
        while pending:
            root, head = pending.pop()
            if root in self.copies:
                passed.add(self.copies[root])
                new = set(self._sources(self.copies[root], head)) - seen
                seen |= new
                pending += new
        ends = [(root, head) for root, head in seen if root not in self.copies]
        return {(root, self._life(root).birth > head) for root, head in ends}, passed

    def _sources(self, copy: Copy, head: float) -> Iterator[tuple[Value, float]]:
        crossed = min(head, self.lives[copy.handle].birth)
        for sources, time in ((copy.sources, head), (copy.earlier, crossed)):
            yield from ((root, time) for source in sources for root in self.aliases.roots(source))


def noticeable(function: Function, copies: Sequence[Copy], aliases: Aliases) -> set[Hashable]:
    """The sites of the copies that could change what the function computes."""
    timeline = _Timeline(function, copies, aliases)
    if not timeline.copies:
        return set()
    lives = dict(timeline.lives)
    ancestry = {handle: timeline.ancestry(handle) for handle in lives}
    holders = defaultdict(list)
    for handle, (origins, _) in ancestry.items():
        for origin in origins:
            holders[origin].append(handle)
    sites = set()
    for written, (origins, passed) in ancestry.items():
        twins = {twin for origin in origins for twin in holders[origin] if lives[written].writes}
        for twin in twins:
            one_array = twin is written and aliases.roots(written) == {written}
            if not one_array and lives[written].disturbs(lives[twin]):
                sites |= {copy.site for copy in passed | ancestry[twin][1]}
    return sites
