"""Dirty-range tracking: the kernels that write part of a new grid also say which rows they reached.

    g = zeros(n, n)                        g = zeros(n, n)
    parallel p: g[i[p], j[p]] += 1    ->   first, last = parallel[min, max] p: ...; yield i[p], i[p]

The other rows are still zero, so they need not be merged, searched, or cleared for the next step.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from unspool.backends.cpu.schedule.facts import FunctionFacts, TouchedRows
from unspool.ir import build, nodes, ops
from unspool.ir.core import Block, Op, Value, at, collect, emit
from unspool.ir.traverse import uses, walk
from unspool.ir.types import I64

_SHORT_AXIS = 16
_NO_ROWS = TouchedRows(build.i64(nodes.ENDLESS), build.i64(-1))


def track_touched_rows(facts: FunctionFacts) -> FunctionFacts:
    """The values of the function stay as they are."""
    touched: dict[Value, list[TouchedRows]] = {}

    def on_host(block: Block, repeats: bool) -> Block:
        code = [
            op
            if isinstance(op, nodes.Parallel) or not op.blocks
            else replace(
                op,
                blocks=tuple(on_host(b, repeats or isinstance(op, nodes.Loop)) for b in op.blocks),
            )
            for op in block.ops
        ]
        for grid in [op.result for op in code if repeats and _is_new_grid(op)]:
            if grid not in block.yields and (places := _writers(code, grid)):
                rows, touched[grid] = _NO_ROWS, []
                for place in places:
                    code[place], rows = _reporting(code[place], grid, rows)
                    touched[grid].append(rows)
        return replace(block, ops=tuple(code))

    if not any(map(_is_new_grid, facts.ops)):
        return facts
    body = on_host(facts.function.body, repeats=False)
    if not touched:
        return facts
    return FunctionFacts(replace(facts.function, body=body), facts.target, touched)


def _is_new_grid(op: Op) -> bool:
    """A list of points or of small matrices is seldom sparse, so it does not pay for tracking."""
    if not (isinstance(op, nodes.Alloc) and op.zeroed):
        return False
    is_long = [length is None or length > _SHORT_AXIS for length in op.result.array.shape]
    return sum(is_long) > 1 and is_long[0]


def _writers(code: Sequence[Op], grid: Value) -> list[int]:
    """The places of the kernels that write it, or none if they are not all that can."""
    users = [place for place, op in enumerate(code) if grid in uses(op)]
    if users and isinstance(code[users[-1]], nodes.Push):
        users.pop()
    found = [place for place in users if not _only_reads(code[place], grid)]
    return found if all(_can_report(code[place], grid) for place in found) else []


def _only_reads(op: Op, grid: Value) -> bool:
    return all(
        (isinstance(inner, nodes.Load | nodes.Dim) or grid not in inner.operands)
        and not any(grid in block.yields for block in inner.blocks)
        for inner in walk([op])
    )


def _writes(op: Op, grid: Value) -> bool:
    return isinstance(op, nodes.Write) and op.array is grid


def _can_report(kernel: Op, grid: Value) -> bool:
    """Not from an inner loop, which would no longer run across lanes if it carried the rows."""

    def is_plain(op: Op) -> bool:
        if isinstance(op, nodes.If):
            return all(is_plain(inner) for arm in op.blocks for inner in arm.ops)
        return _writes(op, grid) or _only_reads(op, grid)

    if not isinstance(kernel, nodes.Parallel):
        return False
    writes = (op for op in kernel.body.ops if isinstance(op, nodes.Write) and op.array is grid)
    fills = any(op.indices[0] in kernel.counters for op in writes)
    return not fills and all(map(is_plain, kernel.body.ops))


def _reporting(kernel: Op, grid: Value, before: TouchedRows) -> tuple[Op, TouchedRows]:
    assert isinstance(kernel, nodes.Parallel)
    after = TouchedRows(Value(I64), Value(I64))
    with at(kernel.location):
        body = _yielding_rows(kernel.body, grid)
    return replace(
        kernel,
        operands=kernel.operands + before,
        blocks=(body,),
        results=kernel.results + after,
        reductions=(*kernel.reductions, ops.minimum, ops.maximum),
    ), after


def _yielding_rows(block: Block, grid: Value) -> Block:
    found: dict[TouchedRows, None] = {}
    with collect() as code:
        for op in block.ops:
            if isinstance(op, nodes.Write) and op.array is grid:
                found[TouchedRows(op.indices[0], op.indices[0])] = None
            elif any(_writes(inner, grid) for inner in walk([op])):
                found[rows := TouchedRows(Value(I64), Value(I64))] = None
                arms = tuple(_yielding_rows(arm, grid) for arm in op.blocks)
                op = replace(op, blocks=arms, results=op.results + rows)
            emit(op)
        firsts, lasts = zip(*found or [_NO_ROWS], strict=True)
        yields = (*block.yields, reduce(ops.minimum, firsts), reduce(ops.maximum, lasts))
    return replace(block, ops=tuple(code), yields=yields)
