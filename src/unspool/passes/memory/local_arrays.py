"""Scalar replacement of small arrays."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from unspool.ir import build, nodes
from unspool.ir.core import Block, Const, Function, Op, Value
from unspool.ir.traverse import walk
from unspool.passes.memory.cells import CellRewriter, cell_of

MOST_ELEMENTS = 81


def dissolve_small_arrays(function: Function) -> Function:
    """Hold in values each small array that is only ever indexed with literals.

    v = alloc(2); v[0] = a; if c: v[0] += b; yield v[0]   ->   yield (if c: a + b else: a)
    """
    allocs = (op for op in walk(function.body.ops) if isinstance(op, nodes.Alloc))
    shapes = {op.result: shape for op in allocs if (shape := _small_shape(op)) is not None}
    if shapes:
        _drop_unsuitable(function.body, shapes, None)
    if not shapes:
        return function
    return _Dissolver(function, shapes).function(function)


def _small_shape(alloc: nodes.Alloc) -> list[int] | None:
    shape = [int(length.value) for length in alloc.operands if isinstance(length, Const)]
    return (
        shape if len(shape) == len(alloc.operands) and math.prod(shape) <= MOST_ELEMENTS else None
    )


def _drop_unsuitable(block: Block, shapes: dict[Value, list[int]], own: set[Value] | None) -> None:
    """`own` holds the arrays that the enclosing kernel or derivative allocated, if there is one."""
    for op in block.ops:
        if isinstance(op, nodes.Alloc) and own is not None:
            own.add(op.result)
        if isinstance(op, nodes.Access) and op.array in shapes:
            shared = isinstance(op, nodes.Write) and own is not None and op.array not in own
            axes = zip(op.indices, shapes[op.array], strict=True)
            if not shared and all(isinstance(i, Const) and 0 <= i.value < n for i, n in axes):
                continue
        for value in op.operands:
            shapes.pop(value, None)
        for inner in op.blocks:
            _drop_unsuitable(
                inner, shapes, set() if isinstance(op, nodes.Parallel | nodes.Derive) else own
            )
    for value in block.yields:
        shapes.pop(value, None)


class _Dissolver(CellRewriter):
    def __init__(self, function: Function, shapes: dict[Value, list[int]]) -> None:
        accesses = (op for op in walk(function.body.ops) if isinstance(op, nodes.Access))
        super().__init__({op: cell_of(op) for op in accesses if op.array in shapes})
        self.shapes = shapes

    def rewrite(self, op: Op) -> Sequence[Value]:
        if not isinstance(op, nodes.Alloc) or op.result not in self.shapes:
            return super().rewrite(op)
        nothing = build.zero(op.result.array.element)
        for indices in itertools.product(*map(range, self.shapes[op.result])):
            self.contents[op.result, *map(build.i64, indices)] = nothing
        return op.results
