"""Recognition of updates to array elements, which other systems write as atomic operations.

An *update* combines a term into an element: `a[k] += v`, `a[k] = a[k] + v`, `a[k] = max(a[k], v)`.
A *fetch* reads the element that the same iteration updates, as `slot = count[k]` does. Iterations
of a parallel loop may meet at both, and then they take effect in the order of iteration.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

from unspool.analysis.chunks import Chunk
from unspool.analysis.dataflow import underlying
from unspool.analysis.graphs import reachable
from unspool.analysis.reductions import LINKS, Chain
from unspool.analysis.summaries import effects_of
from unspool.ir import nodes, ops
from unspool.ir.core import Apply, Block, Const, Op, Primitive, Value, const
from unspool.ir.effects import Via
from unspool.ir.traverse import definitions, walk
from unspool.ir.types import I64

_WITH_STATE = (nodes.Call, nodes.Callback, nodes.NextTicket, nodes.Pop)
_BITWISE = (ops.or_, ops.and_)  # Of bools, these are the maximum and the minimum.


@dataclass(frozen=True)
class Update:
    combiner: Primitive
    load: nodes.Load | None = None  # Where a `Store` got the old value. An `AddTo` needs none.


class Updates:
    """The updates and fetches that one iteration makes of arrays from outside it."""

    def __init__(self, body: Block) -> None:
        self._inside = definitions(body.ops)
        self._stored: dict[Value, list[Value]] = defaultdict(list)  # In each local array.
        self._guards: dict[Op, Value] = {}  # The condition of the branch that has each operation.
        shared = []
        for op in walk(body.ops):
            if isinstance(op, nodes.If):
                self._guards.update(dict.fromkeys(op.blocks[0].ops, op.condition))
            elif isinstance(op, nodes.Access) and not self._is_local(op.array):
                shared.append(op)
            elif isinstance(op, nodes.Write):
                self._stored[underlying(op.array, self._inside)].append(op.value)
        # A row may be read in one inner loop and written in the next.
        numbering = _HopefulNumbering(body)
        loads: dict[Hashable, list[nodes.Load]] = defaultdict(list)
        for op in shared:
            if isinstance(op, nodes.Load):
                loads[numbering.address(op)].append(op)
        self.writes: dict[nodes.Write, Update] = {}
        self.accesses: set[nodes.Access] = set()  # The writes, and the loads of their elements.
        for op in shared:
            olds = loads[numbering.address(op)]
            if isinstance(op, nodes.Write) and (update := self._update(op, olds, numbering)):
                self.writes[op] = update
                self.accesses.update((op, *olds))

    def _is_local(self, array: Value) -> bool:
        return isinstance(self._inside.get(underlying(array, self._inside)), nodes.Alloc)

    def _update(
        self, write: nodes.Write, olds: Sequence[nodes.Load], numbering: Numbering
    ) -> Update | None:
        if olds and write.value.scalar.is_float and self._feeds_back(write, olds):
            return None
        if isinstance(write, nodes.AddTo):
            return Update(ops.add)
        pending: list[tuple[Value, Primitive | None]] = [(write.value, None)] if olds else []
        seen = set(pending)
        for value, combiner in pending:
            op = self._inside.get(value)
            if combiner and isinstance(op, nodes.Load) and op in olds:
                return Update(combiner, op)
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
        test = self._inside.get(self._guards[write]) if write in self._guards else None
        if isinstance(test, Apply) and test.primitive in (ops.lt, ops.le):
            sides = list(map(numbering.number, test.operands))
            for load in olds if write.value in self._inside else ():
                if (old := numbering.number(load.result)) in sides:
                    is_ceiling = old == sides[1]
                    if test.operands[not is_ceiling] in self._inside:
                        return Update(ops.minimum if is_ceiling else ops.maximum, load)
        return None

    def _links(
        self, value: Value, numbering: Numbering
    ) -> Iterator[tuple[Value, Primitive | None]]:
        """The values that `value` can carry on, each with its combiner if it has one."""
        op = self._inside.get(value)
        if isinstance(op, nodes.Load):
            yield from ((v, None) for v in self._stored.get(underlying(op.array, self._inside), ()))
        elif isinstance(op, Apply) and op.primitive in LINKS:
            combiner, places = LINKS[op.primitive]
            yield from ((op.operands[place], combiner) for place in places)
        elif isinstance(op, Apply) and op.primitive in _BITWISE:
            yield from ((operand, op.primitive) for operand in op.operands)
        elif isinstance(op, Apply) and op.primitive is ops.select:
            extreme = _extreme(op, self._inside.get(op.operands[0]), numbering.number)
            yield from ((option, extreme) for option in op.operands[1:])
        elif isinstance(op, Apply) and _keeps_value(op):
            yield op.operands[0], None
        elif isinstance(op, nodes.Parallel) and value in op.results:
            yield op.inits[place := op.results.index(value)], op.reductions[place]
        elif isinstance(op, nodes.If | nodes.Loop):
            for via, target, sources in op.flows():
                if via is Via.COPY and target is value:
                    yield from ((v, None) for v in sources if isinstance(v, Value))

    def _feeds_back(self, write: nodes.Write, olds: Sequence[nodes.Load]) -> bool:
        """Whether the term is a function of the element, as in `x[k] += dt * f(x[k])`."""
        users: dict[Value, list[Value]] = defaultdict(list)
        pending = [write.value]
        for value in pending:
            if isinstance(op := self._inside.get(value), Apply):
                pending += [operand for operand in op.operands if operand not in users]
                for operand in op.operands:
                    users[operand].append(value)
        found = reachable((load.result for load in olds), users)
        if isinstance(write, nodes.AddTo):
            return write.value in found
        steps = (op for op in map(self._inside.get, found) if isinstance(op, Apply))
        return not all(
            op.primitive in (*LINKS, ops.select, ops.lt) or _keeps_value(op) for op in steps
        )


def _keeps_value(op: Apply) -> bool:
    if op.primitive is ops.cast:
        before, after = op.operands[0].scalar, op.result.scalar
        return before.is_float == after.is_float and before.is_integer == after.is_integer
    return op.primitive is ops.split_tie


def _extreme(
    select: Op, test: Op | None, name: Callable[[Value], Hashable] = lambda value: value
) -> Primitive | None:
    """Python's `max` and `min` of floats are a comparison and a choice."""
    if not isinstance(test, Apply) or test.primitive is not ops.lt:
        return None
    options, sides = list(map(name, select.operands[1:])), list(map(name, test.operands))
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
        elif op.primitive is ops.select and running == [True, False, True]:
            # With the old value in the other place, a NaN would discard the terms before it.
            self.combiners.add(_extreme(op, self._tests.get(op.operands[0])))
        elif not (_keeps_value(op) and running[0]):
            return super().step(op)
        self.running.add(op.result)
        return True


def _stretches(op: Op) -> bool:
    """Whether it has the form of an index into an axis that broadcasting may stretch."""
    return isinstance(op, Apply) and op.primitive is ops.select and op.operands[1] is const(I64, 0)


def _only_computes(loop: Op, written: set[Value]) -> bool:
    """Whether running it again gives the same numbers, if the arrays that it reads are the same."""
    inside = list(walk([loop]))
    own = {op.result for op in inside if isinstance(op, nodes.Alloc)}
    return written <= own and not any(isinstance(op, _WITH_STATE) for op in inside)


class Numbering:
    """Value numbering of one iteration, through memory too. It takes distinct handles as apart."""

    def __init__(self, body: Block) -> None:
        self.forwarded: dict[Op, Value] = {}  # For some loads, the value that was just stored.
        self._numbers: dict[Value, Hashable] = {}
        self._table: dict[Hashable, int] = {}
        self._versions: dict[Value, int] = defaultdict(int)
        self._contents: dict[Hashable, Value] = {}
        for op in body.ops:
            self._visit(op)

    def number(self, value: Value) -> Hashable:
        return value if isinstance(value, Const) else self._numbers.get(value, value)

    def address(self, op: nodes.Access) -> Hashable:
        return tuple(map(self.number, (op.array, *op.indices)))

    def _visit(self, op: Op) -> None:
        written = {array for inner in walk([op]) for array in effects_of(inner).writes}
        for block in op.blocks:
            self._forget(written)
            for inner in block.ops:
                self._visit(inner)
        self._forget(written)
        if isinstance(op, nodes.Access):
            cell = self.address(op), self._versions[op.array]
            if isinstance(op, nodes.Store):
                self._contents[cell] = op.value
            elif isinstance(op, nodes.Load) and cell in self._contents:
                self.forwarded[op] = self._contents[cell]
                self._numbers[op.result] = self.number(self._contents[cell])
            elif isinstance(op, nodes.Load):
                self._name(op.result, cell)
        elif op.pure or isinstance(op, nodes.Index):
            kind = getattr(op, "primitive", type(op)), getattr(op, "axis", None), op.result.type
            self._name(op.result, (kind, *map(self.number, op.operands)))
        elif isinstance(op, nodes.If | nodes.Repeat):
            self._name_results(op, [v for v in op.results if not v.is_array], written)

    def _name_results(
        self, op: nodes.If | nodes.Repeat, results: Sequence[Value], written: set[Value]
    ) -> None:
        """An index may be worked out twice by a branch, a search or a helper with a loop."""
        if isinstance(op, nodes.If):
            for result in results:
                ends = (arm.yields[op.results.index(result)] for arm in op.blocks)
                self._name(result, (nodes.If, *map(self.number, (op.condition, *ends))))
        elif results and _only_computes(op, written):
            chunk = Chunk([op])
            inputs = tuple((self.number(value), self._versions[value]) for value in chunk.inputs)
            for result in results:
                self._name(result, (chunk.key, inputs, op.results.index(result)))

    def _name(self, value: Value, key: Hashable) -> None:
        self._numbers[value] = self._table.setdefault(key, len(self._table))

    def _forget(self, arrays: set[Value]) -> None:
        for array in arrays:
            self._versions[array] += 1


class _HopefulNumbering(Numbering):
    """Also equates indices that loops count or find, or that local arrays hold.

    That only suggests an update: its loop runs serially unless the exact one confirms it.
    """

    def __init__(self, body: Block) -> None:
        self._locals = {op.result for op in walk(body.ops) if isinstance(op, nodes.Alloc)}
        super().__init__(body)

    def _visit(self, op: Op) -> None:
        if isinstance(op, nodes.Repeat):
            self._numbers.update({k: ("counter", n) for n, k in enumerate(op.counters)})
        super()._visit(op)
        if _stretches(op):
            self._numbers[op.result] = self.number(op.operands[-1])
        elif isinstance(op, nodes.Load) and op.array in self._locals and op not in self.forwarded:
            self._equate_integers(op.results)

    def _name_results(
        self, op: nodes.If | nodes.Repeat, results: Sequence[Value], written: set[Value]
    ) -> None:
        others = op.results if isinstance(op, nodes.If) else self._equate_integers(results)
        super()._name_results(op, others, written)

    def _equate_integers(self, found: Sequence[Value]) -> list[Value]:
        """Gives the rest."""
        self._numbers.update({value: "found" for value in found if value.scalar.is_integer})
        return [value for value in found if not value.scalar.is_integer]
