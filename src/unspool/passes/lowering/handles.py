"""Defunctionalisation of array handles, so that each access in a kernel names its array.

A chosen handle becomes a tag, and the arrays that it can be are allocated before the choice:

    p = if c: a else: alloc(n)   ->   b = alloc(n); tag = if c: 0 else: 1
    p[i]                              if tag == 0: a[i] else: b[i]

An array that outlives the trip which makes it gets a rotating buffer (double buffering). Each time
its `Alloc` runs, it takes a slot that no variable of a loop holds, so nothing is ever copied:

    loop(k, u) v:                ->   buffer = alloc(2, n)
        w = alloc(n); ...; w          loop(k, tag, slot): free = 1 - slot; ...; 1, free

An array with room to spare uses a corner of it. If it is ever reshaped it has one axis instead, and
its accesses do their own address arithmetic.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from unspool.analysis.aliases import Aliases
from unspool.ir import build, nodes, ops
from unspool.ir.build import Values, i64
from unspool.ir.core import Block, Const, Function, Op, Value, collect, emit, emit_all, is_const
from unspool.ir.traverse import Rewriter, block_captures, definitions, walk
from unspool.ir.types import I64, Array
from unspool.passes.loops.serialize import all_serial
from unspool.passes.lowering.capacities import Capacity, Illegal

_OUTGROWN = nodes.Failure(ValueError, "this size is {0}, but was foreseen to be at most {1}")
_UNDERSTOOD = nodes.Access | nodes.Reshape | nodes.Retype | nodes.If | nodes.Loop | nodes.Custom


def without_merged_handles(
    code: Block, lengths: Mapping[Value, Values], capacities: Mapping[Value, Capacity]
) -> Block:
    """`code` has explicit `lengths`, and `capacities` covers the arrays of its nested blocks."""
    return _HandleTagger(_RootStorage(code, capacities), lengths).block(code)


class _RootStorage:
    """Where each *root*, an array that is allocated or comes from outside, keeps its elements."""

    def __init__(self, code: Block, capacities: Mapping[Value, Capacity]) -> None:
        self.aliases = Aliases(Function("", code))
        self.capacities = dict(capacities)
        self.definitions = definitions(code.ops)
        every = (*block_captures(code), *code.params, *self.definitions)
        self.tags = {array: tag for tag, array in enumerate(v for v in every if v.is_array)}
        self.lifted: dict[Op, list[nodes.Alloc]] = defaultdict(list)  # To before these operations.
        self.holders: dict[Value, list[Value]] = {}  # What can hold the older arrays of a buffer.
        self.merged: set[Value] = set()
        self.reshaped: set[Value] = set()
        self.twins: dict[Value, Value] = {}  # A rule's arrays are laid out as its operands are.
        self._visit(code.ops, ())
        for op in walk(code.ops):
            if isinstance(op, nodes.Custom):
                self._tie(op)
        for op in walk(code.ops):
            arrays = (value for value in op.operands if value.is_array)
            if not isinstance(op, _UNDERSTOOD) and not all(map(self.is_plain, arrays)):
                raise Illegal(op, "an array whose size or identity varies is needed whole")

    def _visit(self, code: Sequence[Op], around: tuple[Op, ...]) -> None:
        for op in code:
            if isinstance(op, nodes.If | nodes.Loop):
                self.merged.update(v for v in (*op.results, *op.blocks[0].params) if v.is_array)
            elif isinstance(op, nodes.Reshape):
                self.reshaped |= self.aliases.roots(op.result)
            elif isinstance(op, nodes.Alloc):
                self._place(op, around)
            elif any(v.is_array for v in op.results) and not isinstance(op, nodes.Retype):
                raise Illegal(op, "an array outlives its block")
            for block in op.blocks:
                self._visit(block.ops, (*around, op))

    def _place(self, alloc: nodes.Alloc, around: Sequence[Op]) -> None:
        def holding(values: Values) -> list[Value]:
            return [v for v in values if v.is_array and alloc.result in self.options(v)]

        left = [op for op in around if holding(op.results)]
        if left:
            self.lifted[left[0]].append(alloc)
        loops = (op for op in left if isinstance(op, nodes.Loop))
        if holders := [param for loop in loops for param in holding(loop.body.params)]:
            self.holders[alloc.result] = holders

    def _tie(self, op: nodes.Custom) -> None:
        pairs = [*zip(op.cotangents, op.outputs, strict=True)]
        for twin, operand in (*pairs, *zip(op.rule.yields, op.inputs, strict=True)):
            if not operand.is_array or (self.is_plain(operand) and self.is_plain(twin)):
                continue
            whole = twin in op.cotangents or twin in self.capacities
            if not (whole and operand in self.capacities) or {twin, operand} & self.holders.keys():
                raise Illegal(op, "a custom gradient takes an array whose size or identity varies")
            self.twins[twin] = operand
            self.capacities[twin] = self.capacities[operand]
            if not self.reshaped.isdisjoint([twin, operand]):
                self.reshaped |= {twin, operand}

    def options(self, handle: Value) -> list[Value]:
        """The roots that an access through `handle` can reach."""

        def is_empty(root: Value) -> bool:
            made = self.definitions.get(root)
            return isinstance(made, nodes.Alloc) and any(is_const(n, 0) for n in made.operands)

        roots = (root for root in self.aliases.roots(handle) if not is_empty(root))
        return sorted(roots, key=self.tags.__getitem__)

    def is_rebuilt(self, root: Value) -> bool:
        return root in self.holders or (root in self.capacities and not self.capacities[root].exact)

    def is_plain(self, handle: Value) -> bool:
        """Whether the handle can stay as it is."""
        behind = self.aliases.underlying(handle)
        return behind not in self.merged and not self.is_rebuilt(behind)

    def fields(self, handle: Value) -> tuple[bool, bool]:
        """Whether a merged handle needs a tag, and whether it needs a slot."""
        options = self.options(handle)
        return len(options) > 1, any(root in self.holders for root in options)


class _Reference(NamedTuple):
    """What stands for a handle: which root it is, and where in that root's rotating buffer."""

    tag: Value
    slot: Value = i64(0)


class _HandleTagger(Rewriter):
    def __init__(self, layout: _RootStorage, lengths: Mapping[Value, Values]) -> None:
        super().__init__()
        self.layout, self.lengths = layout, lengths
        self.references: dict[Value, _Reference] = {}
        self.early = {alloc for allocs in layout.lifted.values() for alloc in allocs}

    def reference(self, handle: Value) -> _Reference:
        behind = self.layout.aliases.underlying(handle)
        return self.references.get(behind) or _Reference(i64(self.layout.tags[behind]))

    def rewrite(self, op: Op) -> Sequence[Value]:
        layout = self.layout
        for alloc in layout.lifted.get(op, ()):
            self.mapping[alloc.result] = self.allocate(alloc)
        match op:
            case nodes.Alloc() if op.result in layout.capacities:
                return [self.alloc(op)]
            case nodes.Reshape() | nodes.Retype() if not layout.is_plain(op.result):
                return op.results  # Only its lengths are new.
            case nodes.Access() if not layout.is_plain(op.array):
                return self.access(op)
            case nodes.If() | nodes.Loop() if not layout.merged.isdisjoint(op.results):
                return self.merge(op)
            case nodes.Custom():
                for cotangent, output in zip(op.cotangents, op.outputs, strict=True):
                    self.mapping[cotangent] = Value(self[output].type, cotangent.name)
                params = self.map(op.cotangents) + build.fresh(op.results)
                blocks = (build.block(params, lambda *_: self.inline(op.rule, params)),)
                operands, results = self.map(op.operands), build.fresh(op.results)
                return emit(replace(op, operands=operands, blocks=blocks, results=results)).results
        return self.copy(op)

    # Allocation

    def allocate(self, op: nodes.Alloc) -> Value:
        layout, root = self.layout, op.result
        room, type = self.map(layout.capacities[root].lengths), root.array
        if layout.is_rebuilt(root):
            room = (self[layout.capacities[root].size],) if root in layout.reshaped else room
            room = (i64(len(layout.holders[root]) + 1), *room) if root in layout.holders else room
            shape = tuple(int(n.value) if isinstance(n, Const) else None for n in room)
            type = Array(type.element, shape, gradient=type.gradient)
        # A rule's gradient is added to that of its input, spare room and all.
        zeroed = root in layout.twins or (op.zeroed and root not in layout.holders)
        results = (Value(type, root.name),)
        return emit(replace(op, operands=room, results=results, zeroed=zeroed)).result

    def alloc(self, op: nodes.Alloc) -> Value:
        layout, root = self.layout, op.result
        capacity, lengths = layout.capacities[root], self.map(op.operands)
        for length, room in zip(lengths, self.map(capacity.lengths), strict=True):
            if not capacity.exact and not isinstance(length, Const):
                build.check(length <= room, _OUTGROWN, length, room)
        array = self[root] if op in self.early else self.allocate(op)
        if root in layout.holders:
            taken = [self.references[param].slot for param in layout.holders[root]]
            slot = i64(0)
            for _ in taken:
                slot += build.cast(reduce(ops.or_, [ops.eq(slot, other) for other in taken]), I64)
            self.references[root] = _Reference(i64(layout.tags[root]), slot)
            if op.zeroed:
                _clear(
                    array, slot, [build.product(lengths)] if root in layout.reshaped else lengths
                )
        return array

    # Access

    def access(self, op: nodes.Access) -> Values:
        tag, slot = self.reference(op.array)
        indices, value = self.map(op.indices), self.map(op.operands[1 + len(op.indices) :])

        def through(root: Value) -> Values:
            array, at = self[root], indices
            if root in self.layout.reshaped:
                at = (_flat_index(indices, self.map(self.lengths[op.array])),)
                if not self.layout.is_rebuilt(root) and array.array.rank != 1:
                    array = build.reshape(array, [build.product(build.shape(array))])
            at = (slot, *at) if root in self.layout.holders else at
            operands, results = (array, *at, *value), build.fresh(op.results)
            return emit(replace(op, operands=operands, results=results)).results

        return self.dispatch(op, tag, self.layout.options(op.array), through)

    def dispatch(
        self, op: Op, tag: Value, options: Sequence[Value], action: Callable[[Value], Values]
    ) -> Values:
        if not options:
            return tuple(build.zero(result.scalar) for result in op.results)
        *others, last = options
        if not others:
            return action(last)
        chosen = ops.eq(tag, self.layout.tags[last])
        return build.if_(
            chosen, lambda: action(last), lambda: self.dispatch(op, tag, others, action)
        )

    # Branches and loops

    def merge(self, op: nodes.If | nodes.Loop) -> Values:
        def body(block: Block) -> Block:
            def run(*_: Value) -> Values:
                self.run(block.ops)
                return tuple(self.send(block.yields, op.results))

            return build.block(tuple(self.receive(block.params)), run)

        is_loop = isinstance(op, nodes.Loop)
        operands = tuple(self.send(op.operands, op.results)) if is_loop else self.map(op.operands)
        blocks = tuple(map(body, op.blocks))
        emit(replace(op, operands=operands, blocks=blocks, results=tuple(self.receive(op.results))))
        return self.map(op.results)

    def send(self, values: Values, targets: Values) -> Iterator[Value]:
        for value, target in zip(values, targets, strict=True):
            if value.is_array:
                pairs = zip(self.reference(value), self.layout.fields(target), strict=True)
                yield from (field for field, needed in pairs if needed)
            else:
                yield self[value]

    def receive(self, values: Values) -> Iterator[Value]:
        for value in values:
            if not value.is_array:
                self.mapping[value] = value.fresh()
                yield self[value]
                continue
            tagged, slotted = self.layout.fields(value)
            only = [self.layout.tags[root] for root in self.layout.options(value)] or [0]
            tag = Value(I64, value.name) if tagged else i64(only[0])
            slot = Value(I64, value.name) if slotted else i64(0)
            self.references[value] = _Reference(tag, slot)
            yield from (field for field in (tag, slot) if not isinstance(field, Const))


def _flat_index(indices: Values, lengths: Values) -> Value:
    position = indices[0] if indices else i64(0)
    for index, length in zip(indices[1:], lengths[1:], strict=True):
        position = position * length + index
    return position


def _clear(buffer: Value, slot: Value, lengths: Sequence[Value]) -> None:
    with collect() as loops:
        build.each(lengths, lambda *at: build.store(buffer, (slot, *at), 0), in_kernel=False)
    emit_all(all_serial(loops))
