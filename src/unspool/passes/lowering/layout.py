"""Storage assignment: where the arrays of a kernel keep their elements.

A *root* is an array that is allocated, or that comes from outside. One that leaves its block is
allocated before the outermost branch or loop that it leaves. Those that a loop carries share a
rotating buffer, in which each has a slot for itself and one for each variable that can still hold
what it was on an earlier trip.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from unspool.analysis.aliases import Aliases
from unspool.analysis.graphs import reachable
from unspool.ir import nodes
from unspool.ir.core import Block, Const, Function, Op, Value, is_const
from unspool.ir.traverse import block_captures, definitions, walk
from unspool.passes.lowering.capacities import Capacity, Illegal
from unspool.passes.lowering.explicit_lengths import rules_of
from unspool.passes.memory.local_arrays import MOST_ELEMENTS

_UNDERSTOOD = nodes.Access | nodes.Reshape | nodes.Retype | nodes.If | nodes.Loop | nodes.Custom


@dataclass(eq=False)
class RotatingBuffer:
    """An array with a first axis of slots. It goes by the name of its first root."""

    first_slots: dict[Value, int] = field(default_factory=dict)  # By root.
    slots: int = 0

    @property
    def name(self) -> Value:
        return next(iter(self.first_slots))


class RootStorage:
    def __init__(self, code: Block, capacities: Mapping[Value, Capacity]) -> None:
        self.aliases = Aliases(Function("", code))
        self.capacities = dict(capacities)
        self.definitions = definitions(code.ops)
        every = (*block_captures(code), *code.params, *self.definitions)
        self.tags = {array: tag for tag, array in enumerate(v for v in every if v.is_array)}
        self.homes: dict[Value, Op] = {}  # The operation before which a root is allocated.
        self.kernels: dict[Value, Op] = {}  # The outermost operation around its `Alloc`.
        self.holders: dict[Value, list[Value]] = {}  # The variables that can hold it from earlier.
        self.buffers: dict[Value, RotatingBuffer] = {}
        self.merged: set[Value] = set()
        self.reshaped: set[Value] = set()
        self.twins: set[Value] = set()  # A rule's arrays that are laid out as its operands are.
        self._visit(code.ops, ())
        everything = list(walk(code.ops))
        self._assign_buffers(everything)
        for op in everything:
            if isinstance(op, nodes.Custom):
                self._tie(op)
        for op in everything:
            arrays = (value for value in op.operands if value.is_array)
            if not isinstance(op, _UNDERSTOOD) and not all(map(self.is_plain, arrays)):
                raise Illegal(op, "an array whose size or identity varies is needed whole")

    def options(self, handle: Value) -> list[Value]:
        """The roots and buffers that an access through `handle` can reach."""
        roots = (root for root in self.aliases.roots(handle) if not self._is_empty(root))
        names = {self.buffers[root].name if root in self.buffers else root for root in roots}
        return sorted(names, key=self.tags.__getitem__)

    def is_rebuilt(self, root: Value) -> bool:
        return root in self.buffers or (root in self.capacities and not self.capacities[root].exact)

    def is_plain(self, handle: Value) -> bool:
        """Whether the handle can stay as it is."""
        behind = self.aliases.underlying(handle)
        return behind not in self.merged and not self.is_rebuilt(behind)

    def room(self, root: Value) -> tuple[Value, ...]:
        """The lengths of the memory of a root that is rebuilt."""
        capacity = self.capacities[root]
        return (capacity.size,) if root in self.reshaped else capacity.lengths

    def _is_empty(self, root: Value) -> bool:
        made = self.definitions.get(root)
        return isinstance(made, nodes.Alloc) and any(is_const(n, 0) for n in made.operands)

    def _visit(self, code: Sequence[Op], around: tuple[Op, ...]) -> None:
        for op in code:
            if isinstance(op, nodes.If | nodes.Loop):
                self.merged.update(v for v in (*op.results, *op.blocks[0].params) if v.is_array)
            elif isinstance(op, nodes.Reshape):
                self.reshaped |= self.aliases.roots(op.result)
            elif isinstance(op, nodes.Alloc) and op.result in self.capacities:
                self._place(op, around)
            elif around and not op.pure and any(value.is_array for value in op.results):
                raise Illegal(op, "an array outlives its block")
            for block in op.blocks:
                self._visit(block.ops, (*around, op))

    def _place(self, alloc: nodes.Alloc, around: Sequence[Op]) -> None:
        def holding(values: Sequence[Value]) -> list[Value]:
            return [v for v in values if v.is_array and alloc.result in self.options(v)]

        left = [op for op in around if holding(op.results)]
        self.homes[alloc.result] = left[0] if left else alloc
        self.kernels[alloc.result] = around[0]
        self.holders[alloc.result] = [v for op in left for v in holding(op.blocks[0].params)]

    def _assign_buffers(self, everything: Sequence[Op]) -> None:
        partners = self._partners([op for op in everything if isinstance(op, nodes.Loop)])
        order = {op: place for place, op in enumerate(everything)}
        for root in self.homes:
            if root in self.buffers:
                continue
            group = [*reachable([root], partners)]
            sharing = len(group) > 1 and not all(map(self._fits_registers, group))
            if sharing or any(self.holders[member] for member in group):
                buffer = RotatingBuffer()
                for member in sorted(group, key=lambda r: (order[self.homes[r]], self.tags[r])):
                    self.buffers[member], buffer.first_slots[member] = buffer, buffer.slots
                    buffer.slots += len(self.holders[member]) + 1
                if not self.reshaped.isdisjoint(group):
                    self.reshaped.update(group)

    def _partners(self, loops: Sequence[nodes.Loop]) -> dict[Value, list[Value]]:
        """The roots that one variable of a loop can be, if one array can hold them.

        A root that the loop also reads by its own name stays apart. In a buffer it would count as
        overwritten, and a gradient would tape it.
        """
        partners: dict[Value, list[Value]] = {}
        for loop in loops:
            handles = [value for value in loop.results if value.is_array]
            loads = (
                op for op in walk(loop.body.ops if handles else ()) if isinstance(op, nodes.Load)
            )
            read = {self.aliases.underlying(load.array) for load in loads}
            for handle in handles:
                local = (root for root in self.options(handle) if root in self.homes)
                roots = [root for root in local if self.holders[root] or root not in read]
                for root in roots:
                    alike = (other for other in roots if self._kind(other) == self._kind(root))
                    partners.setdefault(root, []).extend(alike)
        return partners

    def _kind(self, root: Value) -> tuple[Op, int, bool]:
        made = self.definitions[root]
        history = isinstance(made, nodes.Alloc) and made.history
        return self.kernels[root], len(self.room(root)), history

    def _fits_registers(self, root: Value) -> bool:
        lengths = [int(n.value) for n in self.room(root) if isinstance(n, Const)]
        return len(lengths) == len(self.room(root)) and math.prod(lengths) <= MOST_ELEMENTS

    def _tie(self, op: nodes.Custom) -> None:
        twins: dict[Value, list[Value]] = {value: [] for value in op.operands if value.is_array}
        seeds = {param for rule in op.blocks for param in rule.params}
        for rule, seeded, yielded in rules_of(op):
            pairs = (
                *zip(rule.params, seeded, strict=False),
                *zip(rule.yields, yielded, strict=True),
            )
            for twin, operand in pairs:
                if operand.is_array:
                    twins[operand].append(twin)
        for operand, others in twins.items():
            family = {operand, *others}
            if all(map(self.is_plain, family)):
                continue
            whole = operand in self.capacities and family - seeds <= self.capacities.keys()
            if not whole or not family.isdisjoint(self.buffers):
                raise Illegal(op, "a custom gradient takes an array whose size or identity varies")
            self.twins.update(others)
            self.capacities.update(dict.fromkeys(others, self.capacities[operand]))
            if not self.reshaped.isdisjoint(family):
                self.reshaped |= family
