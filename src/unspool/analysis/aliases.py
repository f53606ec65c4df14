"""Which array handles can refer to the same memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from unspool.analysis.graphs import merges, reachable
from unspool.ir import nodes
from unspool.ir.core import Block, Function, Op, Value
from unspool.ir.traverse import walk


def handle_flows(op: Op) -> Iterator[tuple[Value, tuple[Value, ...]]]:
    """Each handle that `op` defines without allocating, and the handles that it can be."""
    if isinstance(op, nodes.Reshape | nodes.Retype):
        yield op.result, op.operands[:1]
    elif op.blocks:
        yield from ((value, sources) for value, sources in merges(op) if value.is_array)


class Aliases:
    """A *root* is a parameter or the result of an `Alloc`; other handles only pass roots on."""

    def __init__(self, function: Function) -> None:
        self._sources: dict[Value, tuple[Value, ...]] = {}
        # Where each handle is merged. Those merged at one place choose their source as one.
        self._merges: dict[Value, Op | Block] = {}
        self._same: dict[Value, Value] = {}
        self._order: dict[Value, int] = {}
        self._roots: dict[Value, frozenset[Value]] = {}
        self._verdicts: dict[tuple[Value, Value], bool] = {}
        self._popped: set[Value] = set()
        self._number(function.body)
        self._connect(function.body.ops)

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

    def _connect(self, ops: Sequence[Op]) -> None:
        pushes: dict[nodes.Slot, list[Op]] = defaultdict(list)
        pops = []
        for op in walk(ops):
            for handle, sources in handle_flows(op):
                self._sources[handle] = sources
                if op.blocks:
                    self._merges[handle] = op if handle in op.results else op.blocks[0]
                else:
                    self._same[handle] = self.underlying(sources[0])
            if isinstance(op, nodes.Push):
                pushes[op.slot].append(op)
            elif isinstance(op, nodes.Pop):
                pops.append(op)
        for pop in pops:
            for field, handle in enumerate(pop.results):
                if handle.is_array:
                    self._sources[handle] = tuple(push.operands[field] for push in pushes[pop.slot])
                    self._merges[handle] = pop
                    self._popped.add(handle)

    def underlying(self, handle: Value) -> Value:
        """The handle behind any reshapes and retypes."""
        return self._same.get(handle, handle)

    def roots(self, handle: Value) -> frozenset[Value]:
        if handle not in self._roots:
            seen = reachable([handle], self._sources)
            self._roots[handle] = frozenset(seen - self._sources.keys())
        return self._roots[handle]

    def may_alias(self, a: Value, b: Value) -> bool:
        """Whether two handles that are in scope together can be the same array at that moment.

        Buffers that rotate through a loop share all their roots, yet never alias.
        """
        if (a, b) not in self._verdicts:
            self._verdicts[a, b] = not self._distinct(a, b, set())
        return self._verdicts[a, b]

    def _distinct(self, a: Value, b: Value, assumed: set[tuple[Value, Value]]) -> bool:
        """A proof by induction over trips: a pair met again holds if all else does."""
        a, b = sorted(map(self.underlying, (a, b)), key=self._order.__getitem__)
        if a is b:
            return False
        if (a, b) in assumed or self.roots(a).isdisjoint(self.roots(b)):
            return True
        if b not in self._merges:
            return True  # It was allocated after `a` got its value.
        assumed.add((a, b))
        if self._merges.get(a) is self._merges[b]:
            pairs = zip(self._sources[a], self._sources[b], strict=True)
            return all(self._distinct(x, y, assumed) for x, y in pairs)
        if b in self._popped:
            return False  # Its sources were in scope at another time than `a` is.
        return all(self._distinct(a, source, assumed) for source in self._sources[b])
