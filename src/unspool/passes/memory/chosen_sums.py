"""Unswitching on array handles, so that a float32 sum over trips names the array that it goes to.

    loop:                          ->    loop:
        v = if c: g else: h                  v, tag = if c: (g, 0) else: (h, 1)
        parallel i: v[i] += x                if tag == 0: parallel i: g[i] += x
                                             else:        parallel i: h[i] += x

A tag follows its handle through branches, loops and the tape. That of an array which a loop makes
holds the trip too, so a kernel can find the array among the handles that are in scope.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain
from typing import NamedTuple

from unspool.analysis.dependence import Dependences
from unspool.analysis.hot_additions import only_adds_in, summed_arrays
from unspool.ir import build, nodes, ops
from unspool.ir.core import Block, Function, Op, Value, emit
from unspool.ir.shadows import ShadowRewriter
from unspool.ir.traverse import Rewriter, captures
from unspool.ir.types import I64
from unspool.passes.loops.blocked_sums import is_one_block

Loops = tuple[nodes.Loop, ...]

_MOST_COPIES = 32  # Of one kernel.
_TRIP_BITS = 48  # Of a tag. If the trips need more it is negative, and stands for many arrays.


class _Switch(NamedTuple):
    """Handles that are chosen together, and the arrays that they are in each case."""

    handles: Sequence[Value]
    cases: Sequence[Sequence[Value]]
    is_exhaustive: bool


def unswitch_sums(function: Function) -> Function:
    if not summed_arrays(function.body.ops):
        return function
    finder = _SwitchFinder(function)
    switches = {op: found for op in finder.scopes if (found := finder.switches(op))}
    return _Unswitcher(switches, finder).function(function) if switches else function


class _SwitchFinder:
    def __init__(self, function: Function) -> None:
        self.known = Dependences(function)
        self.around: dict[Op | Value, Loops] = {}  # The serial loops round operations and arrays.
        self.scopes: dict[Op, list[Value]] = {}  # The arrays that each kernel or addition can name.
        self.visit(function.body, (), [])

    def visit(self, block: Block, around: Loops, outer: Sequence[Value]) -> None:
        def define(values: Sequence[Value]) -> None:
            arrays = [value for value in values if value.is_array]
            scope.extend(arrays)
            self.around.update(dict.fromkeys(arrays, around))

        scope = list(outer)
        define(block.params)
        for op in block.ops:
            self.around[op] = around
            if not (isinstance(op, nodes.Parallel) or op.effects().adds):
                for inner in op.blocks:
                    self.visit(
                        inner, (*around, op) if isinstance(op, nodes.Loop) else around, scope
                    )
            elif around:
                self.scopes[op] = list(scope)
            define(op.results)

    def switches(self, op: Op) -> list[_Switch]:
        aliases = self.known.aliases
        together: dict[tuple[Op, int], dict[Value, list[Value]]] = defaultdict(dict)
        for handle in filter(summed_arrays([op]).__contains__, captures([op])):
            if chosen := aliases.graph.handles.get(aliases.underlying(handle)):
                behind = aliases.graph.behind(handle)
                roots = [root for root in behind if self.is_case(root, handle, op)]
                if cases := roots + self.outer_handles(handle, op, roots):
                    together[chosen.op, len(cases)][handle] = cases
        found: list[_Switch] = []
        for roots_of in together.values():
            first, *others = handles = list(roots_of)
            is_named = (self.is_case(root, first, op) for root in aliases.roots(first))
            is_exhaustive = not others and all(is_named)
            switch = _Switch(handles, list(zip(*roots_of.values(), strict=True)), is_exhaustive)
            if math.prod(len(each.cases) for each in (*found, switch)) <= _MOST_COPIES:
                found.append(switch)
        return found

    def is_case(self, root: Value, handle: Value, op: Op) -> bool:
        """Whether `op` may add to it trip after trip through `handle`, and can name it instead."""
        aliases = self.known.aliases
        if root not in aliases.roots(handle) or root not in self.scopes[op]:
            return False
        if root.array.strided and aliases.graph.is_reshaped(handle):
            return False
        # One that is made on each trip has one tag for many arrays.
        passers = (each.op for each in aliases.graph.passes(handle))
        if (own := self.around[root]) and any(
            isinstance(k, nodes.Pop) or k in own for k in passers
        ):
            return False
        loops = self.around[aliases.underlying(handle)]
        is_summed = any(only_adds_in(loop, root, self.known) for loop in loops)
        return is_summed and self.recurs(root, handle)

    def outer_handles(self, handle: Value, op: Op, named: Sequence[Value]) -> list[Value]:
        """Those from before the loop that chooses `handle`, which may be its other arrays."""
        aliases = self.known.aliases
        whole, is_reshaped = aliases.underlying(handle), aliases.graph.is_reshaped(handle)
        loops = self.around[whole]
        if not loops or is_one_block(loops[-1]) or (is_reshaped and whole.array.strided):
            return []
        older = (root for root in aliases.roots(handle) if len(self.around[root]) < len(loops))
        others = {root for root in older if root not in named and self.recurs(root, handle)}
        found = [
            outer
            for outer in self.scopes[op]
            if aliases.underlying(outer) is outer and not others.isdisjoint(aliases.roots(outer))
            if outer.type == whole.type and (is_reshaped or not aliases.graph.is_reshaped(outer))
            if only_adds_in(loops[-1], outer, self.known)
        ]
        # Those of loops further out are mostly earlier states and checkpoints.
        return [outer for outer in found if self.around[outer] == self.around[found[-1]]]

    def recurs(self, root: Value, handle: Value) -> bool:
        """Not if it is only the first of the arrays that a loop goes through."""
        aliases, depth = self.known.aliases, len(self.around[root])
        if all(len(self.around[other]) <= depth for other in aliases.roots(handle)):
            return True
        return any(
            len(self.around[each.op]) > depth and root in map(aliases.underlying, each.sources)
            for each in aliases.graph.passes(handle)
        )


class _Unswitcher(ShadowRewriter):
    """The shadow of a handle is its tag."""

    def __init__(self, switches: Mapping[Op, Sequence[_Switch]], finder: _SwitchFinder) -> None:
        graph = finder.known.aliases.graph
        every = (each for found in switches.values() for each in found)
        handles = (handle for each in every for handle in chain(each.handles, *each.cases))
        behind = dict.fromkeys(value for handle in handles for value in graph.behind(handle))
        passed = {v: graph.handles[v].op for v in behind if v in graph.handles}
        merges = nodes.If | nodes.Loop | nodes.Pop
        super().__init__({value for value, op in passed.items() if isinstance(op, merges)})
        self.switches, self.known, self.around = switches, finder.known, finder.around
        self.tags = {value: build.i64(tag) for tag, value in enumerate(behind)}
        self.records: dict[nodes.Slot, set[int]] = defaultdict(set)  # The fields that have tags.
        for value, op in passed.items():
            if isinstance(op, nodes.Pop):
                self.records[op.slot].add(op.results.index(value))

    def shadow(self, value: Value) -> Value:
        whole = self.known.aliases.underlying(value)
        return self.shadows[whole] if whole in self.shadows else self.tags[whole]

    def fresh_shadow(self, value: Value) -> Value:
        return Value(I64, value.name)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op in self.switches:
            return self.unswitched(op, self.switches[op], {})
        for new in filter(self.tags.__contains__, op.results):
            if self.around.get(new) and new not in self.chosen:
                self.tags[new] = self.with_trips(self.tags[new], self.around[new])
        if not isinstance(op, nodes.Push | nodes.Pop):
            return super().rewrite(op)
        marks = [k in self.records[op.slot] for k in range(len(op.operands + op.results))]
        if isinstance(op, nodes.Push):
            emit(replace(op, operands=self.use_with(op.operands, marks)))
        else:
            emit(replace(op, results=self.define_with(op.results, marks)))
        return self.map(op.results)

    def with_trips(self, tag: Value, loops: Loops) -> Value:
        room = build.i64(1 << _TRIP_BITS // len(loops))
        trips = [self[loop.counters[0]] for loop in loops]
        unique = tag + len(self.tags) * build.flat_index(trips, [room] * len(trips))
        return ops.select(reduce(ops.maximum, trips) < room, unique, -1 - tag)

    def unswitched(
        self, op: Op, switches: Sequence[_Switch], named: Mapping[Value, Value]
    ) -> Sequence[Value]:
        if not switches:
            views = {handle: self.as_handle(root, handle) for handle, root in named.items()}
            return Rewriter({**{v: self[v] for v in captures([op])}, **views}).copy(op)
        switch, *rest = switches
        if not switch.cases:
            return self.unswitched(op, rest, named)
        case = dict(zip(switch.handles, switch.cases[0], strict=True))

        def taken() -> Sequence[Value]:
            return self.unswitched(op, rest, {**named, **case})

        if switch.is_exhaustive and len(switch.cases) == 1:
            return taken()
        tags = [(self.shadow(handle), self.shadow(root)) for handle, root in case.items()]
        tests = [ops.eq(*pair) for pair in tags]
        tests += [] if switch.is_exhaustive else [tag >= 0 for _, tag in tags]
        others = [switch._replace(cases=switch.cases[1:]), *rest]
        return build.if_(reduce(ops.and_, tests), taken, lambda: self.unswitched(op, others, named))

    def as_handle(self, root: Value, handle: Value) -> Value:
        if self.known.aliases.graph.is_reshaped(handle):
            return build.reshape(self[root], build.shape(self[handle]))
        return self[root]
