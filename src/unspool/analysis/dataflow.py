"""The data-flow graph: the edges that operations declare, through blocks, calls and the tape."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, cast

from unspool.analysis.summaries import effects_of, flows_of
from unspool.ir import nodes
from unspool.ir.core import Apply, Op, Value
from unspool.ir.effects import Via
from unspool.ir.traverse import walk

_COMPUTING = (Apply, nodes.Access)  # Most operations are these, and they pass no value on.


class PassedOn(NamedTuple):
    """How a value is only passed on: the operation that does it, and the values that it can be."""

    op: Op
    is_view: bool
    sources: tuple[Value, ...]


class DataFlow:
    """The nodes are those of `ir.effects.Flow`. A push and a pop meet at the fields of a slot."""

    def __init__(self, ops: Iterable[Op]) -> None:
        self.ops = list(walk(ops))

    def sources(
        self, *vias: Via, memory: Callable[[Value], Iterable[Value]] | None = None
    ) -> dict[Hashable, list[Hashable]]:
        """For each node, those that flow into it in one of these ways.

        With `memory` the graph is one of numbers: no handle is passed on, and the elements of an
        array are the nodes that `memory` gives for it.
        """
        edges: dict[Hashable, list[Hashable]] = defaultdict(list)
        for op in self.ops:
            for via, target, sources in flows_of(op):
                if via not in vias:
                    continue
                if memory is None or isinstance(op, Apply):
                    edges[target] += sources
                elif via not in (Via.COPY, Via.VIEW):
                    numbers = [node for source in sources for node in _numbers(source, memory)]
                    for node in _numbers(target, memory):
                        edges[node] += numbers
                elif not any(map(is_array, (target, *sources))):
                    edges[target] += sources
        return edges

    @cached_property
    def copies(self) -> dict[Value, PassedOn]:
        """The values that are only passed on, in program order. A pop's sources are its pushes'."""
        found: dict[Value, PassedOn] = {}
        pushed: dict[Hashable, tuple[Value, ...]] = defaultdict(tuple)
        for op in self.ops:
            if isinstance(op, _COMPUTING):
                continue
            for via, target, sources in flows_of(op):
                if via is Via.COPY or via is Via.VIEW:
                    values = tuple(cast(Sequence[Value], sources))
                    if isinstance(target, Value):
                        found[target] = PassedOn(op, via is Via.VIEW, values)
                    else:
                        pushed[target] += values
        for value, copy in list(found.items()):
            if isinstance(copy.op, nodes.Pop):
                if copy.sources[0] in pushed:
                    found[value] = copy._replace(sources=pushed[copy.sources[0]])
                else:
                    del found[value]  # It comes from outside, as a parameter does.
        return found

    @cached_property
    def handles(self) -> dict[Value, PassedOn]:
        return {value: copy for value, copy in self.copies.items() if value.is_array}

    def behind(self, handle: Value) -> list[Value]:
        """`handle`, and all the handles that it can be, nearest first."""
        found, seen = [handle], {handle}
        for current in found:
            for source in self.handles[current].sources if current in self.handles else ():
                if source not in seen:
                    seen.add(source)
                    found.append(source)
        return found

    def passes(self, handle: Value) -> list[PassedOn]:
        """Each step by which an array can have been passed on to `handle`."""
        return [self.handles[value] for value in self.behind(handle) if value in self.handles]

    def is_reshaped(self, handle: Value) -> bool:
        """Whether it can have other lengths than the array behind it."""
        return any(isinstance(each.op, nodes.Reshape) for each in self.passes(handle))


def underlying(handle: Value, definitions: Mapping[Value, Op]) -> Value:
    """The handle of which `handle` is certainly a view, as far as `definitions` show."""
    while (op := definitions.get(handle)) and handle not in effects_of(op).allocates:
        views = (
            given for via, target, given in flows_of(op) if via is Via.VIEW and target is handle
        )
        match next(views, ()):
            case [Value() as source]:
                handle = source
            case _:
                break
    return handle


def is_array(node: Hashable) -> bool:
    """Of a node of the graph, which need not be a value."""
    return isinstance(node, Value) and node.is_array


def _numbers(node: Hashable, memory: Callable[[Value], Iterable[Value]]) -> Iterable[Hashable]:
    return memory(node) if isinstance(node, Value) and node.is_array else (node,)
