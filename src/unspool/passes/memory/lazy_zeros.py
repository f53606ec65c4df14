"""Lazy zeroing of stacks, up to a high-water mark, so that unused rows cost nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from unspool.ir import build, nodes, ops
from unspool.ir.core import Block, Function, Op, Value, at, collect, emit
from unspool.ir.traverse import definitions, walk
from unspool.ir.types import I64


def zero_stacks_lazily(function: Function) -> Function:
    """Clear a row of a stack when it is first reached.

    g = zeros(n, 2)          g = empty(n, 2); mark = 0
    g[top, 1] += x     ->    g[mark : top + 1] = 0; mark = max(mark, top + 1); g[top, 1] += x
    """
    everything = list(walk(function.body.ops))
    allocs = (op for op in everything if isinstance(op, nodes.Alloc))
    stacks = {op.result: op.operands for op in allocs if op.stack and op.zeroed}
    if not stacks:
        return function
    for op in [Op(blocks=(function.body,)), *everything]:
        passed_on = () if isinstance(op, nodes.Access | nodes.Dim) else op.operands
        for value in (*passed_on, *(v for block in op.blocks for v in block.yields)):
            stacks.pop(value, None)
    return replace(function, body=_Clearer(stacks).block(function.body, set()))


class _Clearer:
    def __init__(self, lengths: dict[Value, tuple[Value, ...]]) -> None:
        self.lengths = lengths
        self.marks: dict[Value, Value] = {}  # For each stack, a cell that counts its cleared rows.

    def block(self, block: Block, cleared: set[tuple[Value, Value]]) -> Block:
        """`cleared` holds the stacks and rows that have been reached on the way here."""
        cleared = set(cleared)
        with collect() as code:
            for op in block.ops:
                with at(op.location):
                    for stack, row in self.rows(op):
                        if (stack, row) not in cleared:
                            self.clear(stack, row)
                            cleared.add((stack, row))
                    self.copy(op, cleared)
        return replace(block, ops=tuple(code))

    def copy(self, op: Op, cleared: set[tuple[Value, Value]]) -> None:
        if isinstance(op, nodes.Alloc) and op.result in self.lengths:
            emit(replace(op, zeroed=False))
            self.marks[op.result] = build.alloc(I64, (), zeroed=True)
            return
        outer = self.marks
        if isinstance(op, nodes.Parallel):
            self.marks = {}
        emit(replace(op, blocks=tuple(self.block(inner, cleared) for inner in op.blocks)))
        self.marks = outer

    def rows(self, op: Op) -> Sequence[tuple[Value, Value]]:
        """What to clear before `op`. The iterations of a parallel loop cannot share a mark."""
        if not isinstance(op, nodes.Access | nodes.Parallel):
            return ()
        accesses = [a for a in walk([op]) if isinstance(a, nodes.Access) and a.array in self.marks]
        inside = definitions([op]) if accesses else {}
        return [
            (a.array, self.lengths[a.array][0] if a.indices[0] in inside else a.indices[0])
            for a in accesses
        ]

    def clear(self, stack: Value, row: Value) -> None:
        rows, *others = self.lengths[stack]
        start = build.load(self.marks[stack], ())
        end = ops.minimum(row + 1, rows)

        def element(k: Value, *rest: Value) -> None:
            build.store(stack, (start + k, *rest), 0)

        build.each((end - start, *others), element, in_kernel=True)
        build.store(self.marks[stack], (), ops.maximum(start, end))
