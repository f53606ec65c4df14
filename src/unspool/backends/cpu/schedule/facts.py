"""Cached analyses of a function and of one loop nest, for the scheduler."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from unspool.analysis.affine import Affine, Affines, before_wrapping
from unspool.analysis.dataflow import underlying
from unspool.analysis.dependence import Dependences
from unspool.analysis.hot_additions import Regions, hot_additions
from unspool.backends.cpu.schedule.coalescing import AccessRun, row_steps_in, runs_in
from unspool.backends.cpu.target import Target
from unspool.ir import nodes, ops
from unspool.ir.core import FALSE, Apply, Const, Function, Op, Value
from unspool.ir.traverse import definitions, walk


class TouchedRows(NamedTuple):
    """Two results of a kernel, which writes no other rows. With none, `last` is -1."""

    array: Value
    first: Value
    last: Value


class FunctionFacts(Dependences):
    def __init__(
        self,
        function: Function,
        target: Target,
        touched: Mapping[Value, TouchedRows] | None = None,
    ) -> None:
        super().__init__(function)
        self.touched = touched or {}  # By `first`. If an array has any, nothing else writes it.
        self.function = function
        self.target = target
        self.ops = list(walk(function.body.ops))
        self.producers = {op.result: op for op in self.ops if isinstance(op, Apply)}
        self.uses = Counter(function.body.yields)
        for op in self.ops:
            self.uses.update(op.operands)
            for block in op.blocks:
                self.uses.update(block.yields)

    @cached_property
    def slot_order(self) -> dict[nodes.Slot, int]:
        slots = (op.slot for op in self.ops if isinstance(op, nodes.Push | nodes.Pop))
        return {slot: place for place, slot in enumerate(dict.fromkeys(slots))}

    @cached_property
    def runs(self) -> dict[Op, AccessRun]:
        found = runs_in(self.function.body.ops, self)
        return {op: run for run in found for op in run.accesses}

    @cached_property
    def row_steps(self) -> dict[Op, nodes.Loop]:
        """The accesses that can be coalesced across the trips of a loop, each with that loop."""
        loops = (op for op in self.ops if isinstance(op, nodes.Loop))
        return {op: loop for loop in loops for op in row_steps_in(loop, self)}

    @cached_property
    def history(self) -> set[Value]:
        return {op.result for op in self.ops if isinstance(op, nodes.Alloc) and op.history}

    @cached_property
    def tracked(self) -> set[Value]:
        """The new arrays whose touched rows are known."""
        return {self.aliases.underlying(rows.array) for rows in self.touched.values()}

    @cached_property
    def hot(self) -> Regions:
        return hot_additions(self.function, self, inner_views=True)

    @cached_property
    def _flushing(self) -> set[Op]:
        """Each `Flush` of scalars, its contents, and its test of the counter."""
        flushes = [op for op in self.ops if isinstance(op, nodes.Flush) and op.results]
        tests = [self.producers[op.condition] for op in flushes]
        return {*walk(flushes), *tests, *(self.producers[test.operands[0]] for test in tests)}

    def own_work(self, ops: Iterable[Op]) -> list[Op]:
        """`ops` without those that block sums. These cost little, and must not sway a schedule."""
        return [op for op in ops if op not in self._flushing]

    def is_history(self, array: Value) -> bool:
        return not self.history.isdisjoint(self.aliases.roots(array))


class Nest:
    """A loop and everything inside it."""

    def __init__(self, loop: nodes.Repeat, facts: FunctionFacts) -> None:
        self.loop = loop
        self.facts = facts
        self.ops = facts.own_work(walk(loop.body.ops))
        self.inside = definitions([loop])
        self._invariant = self.computed_from(())

    def computed_from(self, indices: Iterable[Value]) -> set[Value]:
        """The values inside that follow by arithmetic from `indices` and from values outside."""
        found = set(indices)
        for op in self.ops:
            repeatable = op.pure or isinstance(op, nodes.Index)
            if repeatable and all(v in found or v not in self.inside for v in op.operands):
                found.update(op.results)
        return found

    def invariant(self, value: Value) -> bool:
        """Whether the host can work it out before the loop."""
        return value in self._invariant or value not in self.inside

    def root(self, array: Value) -> Value:
        """The captured or local array behind a handle."""
        return underlying(array, self.inside)

    @cached_property
    def accesses(self) -> dict[Value, list[nodes.Access]]:
        """By root, for the captured arrays."""
        found = defaultdict(list)
        for op in self.ops:
            if isinstance(op, nodes.Access) and self.root(op.array) not in self.inside:
                found[self.root(op.array)].append(op)
        return dict(found)

    def twins(self, array: Value) -> list[Value]:
        """The other captured handles that can be the same array."""
        aliases = self.facts.aliases
        return [v for v in self.accesses if v is not array and aliases.may_alias(array, v)]

    def holds(self, kind: type[Op]) -> bool:
        return any(isinstance(op, kind) for op in self.ops)

    def is_regular(self, loop: nodes.Loop) -> bool:
        """Whether every run of an inner loop makes the same trips."""
        return isinstance(loop.stop, Const) and self.invariant(loop.limit)

    def is_uneven(self) -> bool:
        """Whether some iterations can take much longer than others."""
        guarded = walk(op for op in self.ops if isinstance(op, nodes.If) and has_effects([op]))
        loops = (op for op in self.ops if isinstance(op, nodes.Loop) and has_effects([op]))
        return not all(map(self.is_regular, loops)) or any(
            isinstance(op, nodes.Loop) for op in guarded
        )

    def is_ragged(self, loop: nodes.Loop) -> bool:
        """Whether the limit of an inner loop comes from data, as a sparse row's length does."""
        return not self.invariant(loop.limit) and loop.limit not in self._counted

    def window_trips(self, loop: nodes.Loop) -> Affine | None:
        """The usual trips of a loop like `range(max(i - r, 0), min(i + r + 1, n))`."""
        if loop.stop is not FALSE or self.invariant(loop.limit):
            return None
        limit = self._usual_forms[loop.limit]
        return limit if all(map(self.invariant, limit.terms)) else None

    @cached_property
    def _usual_forms(self) -> Affines:
        """Of the integers inside, if no clamp bites and no narrow type overflows."""
        forms, pushed = Affines(), {}
        for op in self.ops:
            if isinstance(op, nodes.Push):
                pushed[op.slot] = op.operands
            elif isinstance(op, nodes.Pop) and op.slot in pushed:
                for value, source in zip(op.results, pushed[op.slot], strict=True):
                    if value.scalar.is_integer:
                        forms.equate(value, forms[source])
            elif isinstance(op, Apply) and all(v.scalar.is_integer for v in op.operands):
                moving = [value for value in op.operands if not self.invariant(value)]
                if op.primitive in (ops.minimum, ops.maximum, ops.cast) and len(moving) == 1:
                    forms.equate(op.result, forms[moving[0]])
                elif moving and (form := forms.combine(op.primitive, op.operands)):
                    forms.equate(op.result, form)
        return forms

    def ragged_loads(self) -> dict[Op, Value]:
        """The loads that step along a ragged row, each with the counter of its loop."""
        found: dict[Op, Value] = {}
        for loop in self.ops:
            if isinstance(loop, nodes.Loop) and loop.stop is FALSE and self.is_ragged(loop):
                for op in loop.body.ops:
                    if isinstance(op, nodes.Load) and op.indices and op.array in self.accesses:
                        position, _ = before_wrapping(op.indices[0], self.inside)
                        if self.facts.forms[position].factor(loop.counter) == 1:
                            found[op] = loop.counter
        return found

    @cached_property
    def _counted(self) -> set[Value]:
        counters = [op.counter for op in self.ops if isinstance(op, nodes.Loop)]
        return self.computed_from([*self.loop.body.params, *counters])


def has_effects(block: Sequence[Op]) -> bool:
    return not all(op.pure or op.blocks for op in walk(block))
