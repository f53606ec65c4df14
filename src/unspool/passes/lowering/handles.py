"""Defunctionalisation of array handles, so that each access in a kernel names its array.

A chosen handle becomes a tag, and the arrays that it can be are allocated before the choice:

    p = if c: a else: alloc(n)   ->   b = alloc(n); tag = if c: 0 else: 1
    p[i]                              if tag == 0: a[i] else: b[i]

A carried handle becomes a slot of a rotating buffer (double buffering). An `Alloc` takes a slot
that no variable of a loop holds, so nothing is ever copied:

    u = alloc(n)                      buffer = alloc(3, n)
    loop(m, u) v:                ->   loop(m, 0) slot:
        w = alloc(n); ...; w              free = 2 if slot == 1 else 1; ...; free

An array with room to spare uses a corner of it. If it is ever reshaped it has one axis instead, and
its accesses do their own address arithmetic.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from unspool.ir import build, nodes, ops
from unspool.ir.build import Values, i64
from unspool.ir.core import Block, Const, Op, Value, collect, emit, emit_all
from unspool.ir.traverse import Rewriter
from unspool.ir.types import I64, Array
from unspool.passes.loops.serialize import all_serial
from unspool.passes.lowering.capacities import Capacity
from unspool.passes.lowering.explicit_lengths import rules_of
from unspool.passes.lowering.layout import RootStorage, RotatingBuffer

_OUTGROWN = nodes.Failure(ValueError, "this size is {0}, but was foreseen to be at most {1}")


def without_merged_handles(
    code: Block, lengths: Mapping[Value, Values], capacities: Mapping[Value, Capacity]
) -> Block:
    """`code` has explicit `lengths`, and `capacities` covers the arrays of its nested blocks."""
    return _HandleTagger(RootStorage(code, capacities), lengths).block(code)


class _TaggedHandle(NamedTuple):
    """What stands for a handle: which root or buffer it is, and which slot."""

    tag: Value
    slot: Value = i64(0)


class _HandleTagger(Rewriter):
    def __init__(self, layout: RootStorage, lengths: Mapping[Value, Values]) -> None:
        super().__init__()
        self.layout, self.lengths = layout, lengths
        self.references: dict[Value, _TaggedHandle] = {}
        self.unsized: dict[Op, list[RotatingBuffer]] = defaultdict(list)  # By kernel.
        for buffer in dict.fromkeys(layout.buffers.values()):
            self.unsized[layout.kernels[buffer.name]].append(buffer)
        self.rooms: dict[RotatingBuffer, Values] = {}
        self.due: dict[Op, list[Value]] = defaultdict(list)  # What is allocated before each.
        for root, home in layout.homes.items():
            if root not in layout.buffers or layout.buffers[root].name is root:
                self.due[home].append(root)

    def reference(self, handle: Value) -> _TaggedHandle:
        behind = self.layout.aliases.underlying(handle)
        return self.references.get(behind) or _TaggedHandle(i64(self.layout.tags[behind]))

    def rewrite(self, op: Op) -> Sequence[Value]:
        layout = self.layout
        for buffer in self.unsized.get(op, ()):
            axes = zip(*(self.map(layout.room(root)) for root in buffer.first_slots), strict=True)
            self.rooms[buffer] = (i64(buffer.slots), *(reduce(ops.maximum, n) for n in axes))
        for root in self.due.get(op, ()):
            self.mapping[root] = self.allocate(root)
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
                blocks = tuple(self.rule(rule, seeded) for rule, seeded, _ in rules_of(op))
                operands, results = self.map(op.operands), build.fresh(op.results)
                return emit(replace(op, operands=operands, blocks=blocks, results=results)).results
        return self.copy(op)

    def rule(self, rule: Block, seeded: Values) -> Block:
        params = build.fresh(self.map(seeded) + rule.params[len(seeded) :])
        return build.block(params, lambda *_: self.inline(rule, params))

    # Allocation

    def allocate(self, root: Value) -> Value:
        layout, type = self.layout, root.array
        op, buffer = layout.definitions[root], layout.buffers.get(root)
        assert isinstance(op, nodes.Alloc)
        room = self.map(layout.capacities[root].lengths)
        if layout.is_rebuilt(root):
            room = self.map(layout.room(root)) if buffer is None else self.rooms[buffer]
            shape = tuple(int(n.value) if isinstance(n, Const) else None for n in room)
            type = Array(type.element, shape, gradient=type.gradient)
        # A rule's gradient is added to that of its input, spare room and all.
        zeroed = root in layout.twins or (op.zeroed and buffer is None)
        results = (Value(type, root.name),)
        return emit(replace(op, operands=room, results=results, zeroed=zeroed)).result

    def alloc(self, op: nodes.Alloc) -> Value:
        layout, root = self.layout, op.result
        capacity, lengths = layout.capacities[root], self.map(op.operands)
        for length, room in zip(lengths, self.map(capacity.lengths), strict=True):
            if not capacity.exact and not isinstance(length, Const):
                build.check(length <= room, _OUTGROWN, length, room)
        buffer = layout.buffers.get(root)
        if buffer is None:
            return self[root]
        taken = [self.references[param].slot for param in layout.holders[root]]
        slot = i64(buffer.first_slots[root])
        for _ in taken:
            slot += build.cast(reduce(ops.or_, [ops.eq(slot, other) for other in taken]), I64)
        self.references[root] = _TaggedHandle(i64(layout.tags[buffer.name]), slot)
        if op.zeroed:
            used = [build.product(lengths)] if root in layout.reshaped else lengths
            _clear(self[buffer.name], slot, used)
        return self[buffer.name]

    # Access

    def access(self, op: nodes.Access) -> Values:
        tag, slot = self.reference(op.array)
        indices, value = self.map(op.indices), self.map(op.operands[1 + len(op.indices) :])

        def through(root: Value) -> Values:
            array, at = self[root], indices
            if root in self.layout.reshaped:
                at = (build.flat_index(indices, self.map(self.lengths[op.array])),)
                if not self.layout.is_rebuilt(root) and array.array.rank != 1:
                    array = build.reshape(array, [build.product(build.shape(array))])
            at = (slot, *at) if root in self.layout.buffers else at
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

    def fields(self, handle: Value) -> tuple[bool, bool]:
        """Whether a merged handle needs a tag, and whether it needs a slot."""
        options = self.layout.options(handle)
        return len(options) > 1, any(root in self.layout.buffers for root in options)

    def send(self, values: Values, targets: Values) -> Iterator[Value]:
        for value, target in zip(values, targets, strict=True):
            if value.is_array:
                pairs = zip(self.reference(value), self.fields(target), strict=True)
                yield from (field for field, needed in pairs if needed)
            else:
                yield self[value]

    def receive(self, values: Values) -> Iterator[Value]:
        for value in values:
            if not value.is_array:
                self.mapping[value] = value.fresh()
                yield self[value]
                continue
            tagged, slotted = self.fields(value)
            only = [self.layout.tags[root] for root in self.layout.options(value)] or [0]
            tag = Value(I64, value.name) if tagged else i64(only[0])
            slot = Value(I64, value.name) if slotted else i64(0)
            self.references[value] = _TaggedHandle(tag, slot)
            yield from (field for field in (tag, slot) if not isinstance(field, Const))


def _clear(buffer: Value, slot: Value, lengths: Sequence[Value]) -> None:
    with collect() as loops:
        build.over(lengths, lambda *at: build.store(buffer, (slot, *at), 0))
    emit_all(all_serial(loops))
