"""Alias analysis: which array handles can refer to the same memory."""

from __future__ import annotations

from collections.abc import Sequence

from unspool.analysis.dataflow import DataFlow, underlying
from unspool.analysis.graphs import reachable
from unspool.analysis.summaries import effects_of
from unspool.ir import nodes
from unspool.ir.core import Block, Function, Value


class Aliases:
    """A *root* is a parameter or a new array; other handles only pass roots on.

    The result of a call can be both: a new array on one path, and an argument on another.
    """

    def __init__(self, function: Function) -> None:
        self.graph = DataFlow(function.body.ops)
        self._copies = self.graph.handles
        self._sources = {handle: copy.sources for handle, copy in self._copies.items()}
        self._may_be_new = {
            handle
            for handle, copy in self._copies.items()
            if handle in effects_of(copy.op).allocates
        }
        self._views = {handle: copy.op for handle, copy in self._copies.items() if copy.is_view}
        self._body = function.body
        self._order: dict[Value, int] = {}
        self._roots: dict[Value, frozenset[Value]] = {}
        self._verdicts: dict[tuple[Value, Value], bool] = {}

    def _number(self, block: Block) -> None:
        self._define(block.params)
        for op in block.ops:
            for inner in op.blocks:
                self._number(inner)
            self._define(op.results)

    def _define(self, values: Sequence[Value]) -> None:
        for value in values:
            if value.is_array:
                self._order[value] = len(self._order)

    def underlying(self, handle: Value) -> Value:
        """The handle behind any reshapes and retypes."""
        return underlying(handle, self._views)

    def roots(self, handle: Value) -> frozenset[Value]:
        if handle not in self._roots:
            seen = reachable([handle], self._sources)
            roots = (v for v in seen if v not in self._sources or v in self._may_be_new)
            self._roots[handle] = frozenset(roots)
        return self._roots[handle]

    def is_popped(self, handle: Value) -> bool:
        return handle in self._copies and isinstance(self._copies[handle].op, nodes.Pop)

    def may_alias(self, a: Value, b: Value) -> bool:
        """Whether two handles that are in scope together can be the same array at that moment.

        Buffers that rotate through a loop share all their roots, yet never alias.
        """
        if not self._order:
            self._number(self._body)
        if (a, b) not in self._verdicts:
            self._verdicts[a, b] = not self._distinct(a, b, set())
        return self._verdicts[a, b]

    def _distinct(self, a: Value, b: Value, assumed: set[tuple[Value, Value]]) -> bool:
        """Prove that two handles differ, by induction over trips: a pair met again is assumed."""
        a, b = sorted(map(self.underlying, (a, b)), key=self._order.__getitem__)
        if a is b:
            return False
        if (a, b) in assumed or self.roots(a).isdisjoint(self.roots(b)):
            return True
        if b not in self._sources:
            return True  # It was allocated after `a` got its value.
        assumed.add((a, b))
        if a in self._sources and self._choose_alike(a, b):
            pairs = zip(self._sources[a], self._sources[b], strict=True)
            return all(self._distinct(x, y, assumed) for x, y in pairs)
        if self.is_popped(b):
            return False  # Its sources were in scope at another time than `a` is.
        return all(self._distinct(a, source, assumed) for source in self._sources[b])

    def _choose_alike(self, a: Value, b: Value) -> bool:
        """Whether the same arm, trip or tape record decides the source of both handles."""
        first, second = self._copies[a], self._copies[b]
        together = first.op is second.op and (a in first.op.results) == (b in first.op.results)
        return together and not first.is_view and not second.is_view
