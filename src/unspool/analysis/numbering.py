"""Value numbering: which indices and loads of one iteration are equal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from unspool.analysis.chunks import Chunk
from unspool.analysis.summaries import effects_of
from unspool.ir import nodes, ops
from unspool.ir.core import Apply, Block, Const, Op, Value, const
from unspool.ir.traverse import walk
from unspool.ir.types import I64

_WITH_STATE = (nodes.Call, nodes.Callback, nodes.NextTicket, nodes.Pop)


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


class HopefulNumbering(Numbering):
    """Also equates indices that loops count or find, or that local arrays hold.

    That only suggests an update: its loop runs serially unless the exact one confirms it.
    """

    def __init__(self, body: Block) -> None:
        self._locals = {op.result for op in walk(body.ops) if isinstance(op, nodes.Alloc)}
        self._counters: set[Hashable] = set()
        self._offsets: dict[Value, tuple[Value, Hashable]] = {}  # From a start, by a small step.
        super().__init__(body)

    def start(self, op: nodes.Access) -> Hashable:
        """The address of a slice that it may be part of."""
        starts = (self._offsets[k][0] if k in self._offsets else k for k in op.indices)
        return tuple(map(self.number, (op.array, *starts)))

    def sweeps(self, op: nodes.Access) -> bool:
        return any(self._offsets[k][1] in self._counters for k in op.indices if k in self._offsets)

    def _visit(self, op: Op) -> None:
        if isinstance(op, nodes.Repeat):
            self._numbers.update({k: ("counter", n) for n, k in enumerate(op.counters)})
            self._counters.update(map(self.number, op.counters))
        super()._visit(op)
        if isinstance(op, Apply) and op.primitive is ops.add:
            for start, step in (op.operands, op.operands[::-1]):
                if isinstance(offset := self.number(step), Const) or offset in self._counters:
                    self._offsets[op.result] = start, offset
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
