"""Recognition of updates to array elements, which other systems write as atomic operations.

An *update* combines a term into an element: `a[k] += v`, `a[k] = a[k] + v`, `a[k] = max(a[k], v)`.
A *fetch* reads the element that the same iteration updates, as `slot = count[k]` does. Iterations
of a parallel loop may meet at both, and then they take effect in the order of iteration.

Other atomic idioms, such as `a[k] *= v` or an exchange, are *informal* updates. The language does
not promise them, so a conflict that shows in the indices is an error. One that no test before the
loop can find is put in order, since it would give a wrong number.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from unspool.analysis.dataflow import underlying
from unspool.analysis.graphs import reachable
from unspool.analysis.numbering import HopefulNumbering, Numbering
from unspool.analysis.reductions import LINKS, Chain
from unspool.ir import nodes, ops
from unspool.ir.core import FALSE, TRUE, Apply, Block, Op, Primitive, Value
from unspool.ir.effects import Via
from unspool.ir.traverse import definitions, walk
from unspool.ir.types import BOOL

_BITWISE = (ops.or_, ops.and_)  # Of bools, these are the maximum and the minimum.
_PRODUCTS = {ops.mul: (ops.mul, (0, 1)), ops.div: (ops.mul, (0,)), ops.xor: (ops.xor, (0, 1))}
_CHAINING = {*LINKS, ops.select, ops.lt}
_CHOOSING = {ops.minimum, ops.maximum, ops.select, ops.lt, ops.le, ops.isnan}


@dataclass(frozen=True)
class Update:
    combiner: Primitive
    load: nodes.Load | None = None  # Where a `Store` got the old value. An `AddTo` needs none.
    is_informal: bool = False


class Updates:
    """The updates and fetches that one iteration makes of arrays from outside it."""

    def __init__(self, body: Block) -> None:
        self._inside = definitions(body.ops)
        self._stored: dict[Value, list[Value]] = defaultdict(list)  # In each local array.
        self._counters = body.params
        self._branches: dict[Op, nodes.If] = {}  # That have each operation in an arm.
        shared = []
        for op in walk(body.ops):
            if isinstance(op, nodes.If):
                self._branches.update({inner: op for arm in op.blocks for inner in arm.ops})
            elif isinstance(op, nodes.Access) and not self._is_local(op.array):
                shared.append(op)
            elif isinstance(op, nodes.Write):
                self._stored[underlying(op.array, self._inside)].append(op.value)
        # A row may be read in one inner loop and written in the next.
        numbering = HopefulNumbering(body)
        loads: dict[Hashable, list[nodes.Load]] = defaultdict(list)
        slices: dict[Hashable, list[nodes.Load]] = defaultdict(list)
        for op in shared:
            if isinstance(op, nodes.Load):
                loads[numbering.address(op)].append(op)
                slices[numbering.start(op)].append(op)
        self.writes: dict[nodes.Write, Update] = {}
        parts: dict[nodes.Write, list[nodes.Access]] = {}
        for op in (op for op in shared if isinstance(op, nodes.Write)):
            olds = loads[numbering.address(op)]
            is_unrolled = not olds and isinstance(op, nodes.Store) and numbering.sweeps(op)
            if is_unrolled:  # A short slice is loaded by elements, and stored by a loop.
                olds = slices[numbering.start(op)]
            if update := self._update(op, olds, numbering) or self._exchange(op, olds, shared):
                self.writes[op] = replace(update, is_informal=True) if is_unrolled else update
                parts[op] = [op, *olds]
        # Where the array has other uses too, the iterations are likelier to own their elements.
        mixed = self._mixed_arrays(set(shared).difference(*parts.values()))
        self.writes = {
            op: u for op, u in self.writes.items() if not (u.is_informal and op.array in mixed)
        }
        self.accesses = {part for op in self.writes for part in parts[op]}  # With their loads.
        self.formal = {p for op, u in self.writes.items() if not u.is_informal for p in parts[op]}

    def _mixed_arrays(self, others: set[nodes.Access]) -> set[Value]:
        """Those that have more than one kind of update, or `others` among their accesses."""
        kinds = {op.array: update.combiner for op, update in self.writes.items()}
        odd = (op for op, update in self.writes.items() if update.combiner is not kinds[op.array])
        return {op.array for op in (*others, *odd)}

    def _is_local(self, array: Value) -> bool:
        return isinstance(self._inside.get(underlying(array, self._inside)), nodes.Alloc)

    def _update(
        self, write: nodes.Write, olds: Sequence[nodes.Load], numbering: Numbering
    ) -> Update | None:
        steps = self._steps(write, olds) if olds and write.value.scalar.is_float else None
        if isinstance(write, nodes.AddTo):
            return Update(ops.add) if steps is None else None
        steps = steps or set()
        if not (steps <= _CHAINING or steps <= _CHOOSING or steps <= _PRODUCTS.keys()):
            return None  # The term is a function of the element, as in `x[k] += dt * f(x[k])`.
        pending: list[tuple[Value, Primitive | None]] = [(write.value, None)] if olds else []
        seen = set(pending)
        for value, combiner in pending:
            op = self._inside.get(value)
            if combiner and isinstance(op, nodes.Load) and op in olds:
                if combiner not in _PRODUCTS:
                    return Update(combiner, op, not steps <= _CHAINING)
                if len(olds) == 1:
                    return Update(combiner, op, is_informal=True)
            for source, link in self._links(value, numbering):
                step = source, combiner or link
                if link in (None, step[1]) and step not in seen:
                    seen.add(step)
                    pending.append(step)
        return self._guarded_extreme(write, olds, numbering)

    def _guarded_extreme(
        self, write: nodes.Write, olds: Sequence[nodes.Load], numbering: Numbering
    ) -> Update | None:
        """`if v < a[k]: a[k] = v`, where `v` differs between iterations.

        The `v` that is stored may be worked out anew, so it need not be the one that is compared.
        """
        if not olds or write.value not in self._inside:
            return None
        for test in self._tests(write):
            sides = list(map(numbering.number, test.operands))
            for load in olds:
                if (old := numbering.number(load.result)) in sides:
                    is_ceiling, branch = old == sides[1], self._branches[write]
                    if test.operands[not is_ceiling] in self._inside:
                        is_plain = test.result is branch.condition and write in branch.blocks[0].ops
                        combiner = ops.minimum if is_ceiling else ops.maximum
                        return Update(combiner, load, not is_plain)
        return None

    def _tests(self, op: Op) -> Iterator[Apply]:
        """The comparisons in the conditions round `op`, innermost first."""
        conditions: list[Value] = []
        while op in self._branches:
            op = self._branches[op]
            conditions.append(op.operands[0])
        for condition in conditions:
            test, parts = self._inside.get(condition), list[Value]()
            if isinstance(test, Apply) and test.primitive in (ops.lt, ops.le):
                yield test
            elif isinstance(test, Apply | nodes.If):
                parts = [*test.operands, *(v for arm in test.blocks for v in arm.yields)]
            conditions += [v for v in parts if v.type is BOOL and v not in conditions]

    def _exchange(
        self, write: nodes.Write, olds: Sequence[nodes.Load], order: Sequence[nodes.Access]
    ) -> Update | None:
        """`after[i] = head[k]; head[k] = i`, or a claim: `if owner[k] < 0: owner[k] = key[i]`."""
        if not (olds and isinstance(write, nodes.Store)):
            return None
        parts = [write.value]
        for value in parts:
            op = self._inside.get(value)
            is_given = isinstance(op, nodes.Load) and op in order and op.array is not write.array
            if op and (is_given or isinstance(op, Apply | nodes.Index | nodes.Dim)):
                parts += [operand for operand in op.operands if operand not in parts]
            elif op is not None:
                return None
        is_own = any(counter in parts for counter in self._counters)
        is_later = order.index(olds[0]) < order.index(write)
        return Update(ops.select, olds[0], is_informal=True) if is_own and is_later else None

    def _links(
        self, value: Value, numbering: Numbering
    ) -> Iterator[tuple[Value, Primitive | None]]:
        """The values that `value` can carry on, each with its combiner if it has one."""
        op = self._inside.get(value)
        if isinstance(op, nodes.Load):
            yield from ((v, None) for v in self._stored.get(underlying(op.array, self._inside), ()))
        elif isinstance(op, Apply) and op.primitive in (links := LINKS | _PRODUCTS):
            combiner, places = links[op.primitive]
            yield from ((op.operands[place], combiner) for place in places)
        elif isinstance(op, Apply) and op.primitive in _BITWISE:
            yield from ((operand, op.primitive) for operand in op.operands)
        elif isinstance(op, Apply) and op.primitive is ops.select:
            extreme = _extreme(op.operands[1:], self._inside.get(op.operands[0]), numbering.number)
            yield from ((option, extreme) for option in op.operands[1:])
        elif isinstance(op, Apply) and _keeps_value(op):
            yield op.operands[0], None
        elif isinstance(op, nodes.Parallel) and value in op.results:
            yield op.inits[place := op.results.index(value)], op.reductions[place]
        elif isinstance(op, nodes.If):
            ends = [arm.yields[op.results.index(value)] for arm in op.blocks]
            extreme = _extreme(ends, self._inside.get(op.condition), numbering.number)
            yield from ((end, extreme) for end in ends)
            if value.type is BOOL and ends[0] in (TRUE, op.condition):
                yield from ((operand, ops.or_) for operand in (op.condition, ends[1]))
            elif value.type is BOOL and ends[1] in (FALSE, op.condition):
                yield from ((operand, ops.and_) for operand in (op.condition, ends[0]))
        elif isinstance(op, nodes.Loop):
            for via, target, sources in op.flows():
                if via is Via.COPY and target is value:
                    yield from ((v, None) for v in sources if isinstance(v, Value))

    def _steps(self, write: nodes.Write, olds: Sequence[nodes.Load]) -> set[Primitive] | None:
        """The arithmetic that leads from the element to what is written. None if nothing does."""
        users: dict[Value, list[Value]] = defaultdict(list)
        pending = [write.value]
        for value in pending:
            if isinstance(op := self._inside.get(value), Apply):
                pending += [operand for operand in op.operands if operand not in users]
                for operand in op.operands:
                    users[operand].append(value)
        found = reachable((load.result for load in olds), users)
        steps = (op for op in map(self._inside.get, found) if isinstance(op, Apply))
        arithmetic = {op.primitive for op in steps if not _keeps_value(op)}
        return arithmetic if write.value in found else None


def _keeps_value(op: Apply) -> bool:
    if op.primitive is ops.cast:
        before, after = op.operands[0].scalar, op.result.scalar
        return before.is_float == after.is_float and before.is_integer == after.is_integer
    return op.primitive is ops.split_tie


def _extreme(
    choices: Sequence[Value], test: Op | None, name: Callable[[Value], Hashable] = lambda v: v
) -> Primitive | None:
    """Python's `max` and `min` of floats are a comparison and a choice."""
    if not isinstance(test, Apply) or test.primitive not in (ops.lt, ops.le):
        return None
    options, sides = list(map(name, choices)), list(map(name, test.operands))
    return ops.minimum if sides == options else ops.maximum if sides[::-1] == options else None


def only_combines(block: Block, old: Value, combiner: Primitive, sink: Op) -> bool:
    """Whether all that `block` does with `old` is to combine terms into it, for `sink` to store.

    Then it stores just the terms if `old` is neutral.
    """
    chain = _UpdateChain(old, sink)
    intact = chain.follow(block) and chain.running.isdisjoint(block.yields)
    return intact and chain.is_stored and chain.combiners <= {combiner}


class _UpdateChain(Chain):
    def __init__(self, start: Value, sink: Op) -> None:
        super().__init__(start)
        self.sink, self.is_stored = sink, False
        self._tests: dict[Value, Op] = {}

    def step(self, op: Op) -> bool:
        running = [value in self.running for value in op.operands]
        if op is self.sink:
            self.is_stored = running[-1]
            return not any(running[:-1])
        if not (isinstance(op, Apply) and any(running)):
            return super().step(op)
        if op.primitive is ops.lt and not all(running):
            self._tests[op.result] = op
        elif op.primitive in _BITWISE and not all(running):
            self.combiners.add(op.primitive)
        elif op.primitive in _PRODUCTS and not all(running):
            combiner, places = _PRODUCTS[op.primitive]
            self.combiners.add(combiner if running.index(True) in places else None)
        elif op.primitive is ops.select and running == [True, False, True]:
            # With the old value in the other place, a NaN would discard the terms before it.
            self.combiners.add(_extreme(op.operands[1:], self._tests.get(op.operands[0])))
        elif not (_keeps_value(op) and running[0]):
            return super().step(op)
        self.running.add(op.result)
        return True
