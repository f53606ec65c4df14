"""Dirty-range tracking: the kernels that write part of a new grid also say which rows they reached.

    g = zeros(n, n)                        g = zeros(n, n)
    parallel p: g[i[p], j[p]] += 1    ->   first, last = parallel[min, max] p: ...; yield i[p], i[p]

The other rows are still zero, so they need not be merged, searched, or cleared for the next step.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from functools import reduce

from unspool.backends.cpu.schedule.facts import FunctionFacts, TouchedRows
from unspool.ir import build, nodes, ops
from unspool.ir.core import Block, Op, Value, at, collect, emit
from unspool.ir.traverse import definitions, edited, uses, walk
from unspool.ir.types import I64

_SHORT_AXIS = 16
_NO_ROWS = (build.i64(nodes.ENDLESS), build.i64(-1))


def track_touched_rows(facts: FunctionFacts) -> FunctionFacts:
    """The values of the function stay as they are."""
    function, tracked, touched = facts.function, set[Value](), dict[Value, TouchedRows]()
    for block in _repeated_blocks(function.body.ops, repeats=False):
        for grid in (op.result for op in block.ops if _is_new_grid(op)):
            arrays = (v for v in definitions(block.ops) if v.is_array)
            handles = {v for v in arrays if facts.aliases.underlying(v) is grid}
            if _can_track(block, handles):
                tracked |= handles

    def report(op: Op) -> list[Op] | None:
        if not isinstance(op, nodes.Parallel):
            return None
        written = (inner.array for inner in walk([op]) if isinstance(inner, nodes.Write))
        for array in dict.fromkeys(filter(tracked.__contains__, written)):
            op = _reporting(op, array)
            touched[op.results[-2]] = TouchedRows(array, *op.results[-2:])
        return [op]

    code = edited(function.body.ops, report) if tracked else ()
    if not touched:
        return facts
    reporting = replace(function, body=replace(function.body, ops=code))
    return FunctionFacts(reporting, facts.target, touched)


def _repeated_blocks(code: Sequence[Op], repeats: bool) -> Iterator[Block]:
    """Those of the host that are in a loop."""
    for op in code:
        for block in () if isinstance(op, nodes.Parallel) else op.blocks:
            if in_loop := repeats or isinstance(op, nodes.Loop):
                yield block
            yield from _repeated_blocks(block.ops, in_loop)


def _is_new_grid(op: Op) -> bool:
    """A list of points or of small matrices is seldom sparse, so it does not pay for tracking."""
    if not (isinstance(op, nodes.Alloc) and op.zeroed):
        return False
    is_long = [length is None or length > _SHORT_AXIS for length in op.result.array.shape]
    return sum(is_long) > 1 and is_long[0]


def _can_track(block: Block, handles: Set[Value]) -> bool:
    """Whether only kernels write the array, and nothing gets it but the tape at the very end."""
    users = [op for op in block.ops if not handles.isdisjoint(uses(op))]
    if users and isinstance(users[-1], nodes.Push):
        users.pop()
    blocks = [block, *(inner for op in walk(users) for inner in op.blocks)]
    kernels = (op for op in walk(users) if isinstance(op, nodes.Parallel))
    reported = {write for kernel in kernels for write in _reportable(kernel)}

    def is_followed(op: Op) -> bool:
        if isinstance(op, nodes.Load | nodes.Dim) or op in reported:
            return True
        if isinstance(op, nodes.Reshape | nodes.Retype) and op.result in handles:
            return True
        return handles.isdisjoint(op.outputs if isinstance(op, nodes.ArrayOp) else op.operands)

    stays = all(handles.isdisjoint(each.yields) for each in blocks)
    return stays and all(map(is_followed, walk(users)))


def _reportable(kernel: nodes.Parallel) -> Iterator[Op]:
    """Not a write that fills its array, nor one in an inner loop.

    Such a loop would no longer run across lanes if it carried the rows.
    """
    inside, pending = definitions([kernel]), [kernel.body]
    for block in pending:
        for op in block.ops:
            if isinstance(op, nodes.If):
                pending += op.blocks
            elif isinstance(op, nodes.Write) and op.indices and op.array not in inside:
                fills = block is kernel.body and op.indices[0] in kernel.counters
                yield from () if fills else [op]


def _reporting(kernel: nodes.Parallel, array: Value) -> nodes.Parallel:
    with at(kernel.location):
        body = _yielding_rows(kernel.body, array)
    return replace(
        kernel,
        operands=kernel.operands + _NO_ROWS,
        blocks=(body,),
        results=(*kernel.results, Value(I64), Value(I64)),
        reductions=(*kernel.reductions, ops.minimum, ops.maximum),
    )


def _yielding_rows(block: Block, array: Value) -> Block:
    found: dict[tuple[Value, Value], None] = {}
    with collect() as code:
        for op in block.ops:
            if isinstance(op, nodes.Write) and op.array is array:
                found[op.indices[0], op.indices[0]] = None
            elif any(isinstance(o, nodes.Write) and o.array is array for o in walk([op])):
                found[rows := (Value(I64), Value(I64))] = None
                arms = tuple(_yielding_rows(arm, array) for arm in op.blocks)
                op = replace(op, blocks=arms, results=op.results + rows)
            emit(op)
        firsts, lasts = zip(*found or [_NO_ROWS], strict=True)
        yields = (*block.yields, reduce(ops.minimum, firsts), reduce(ops.maximum, lasts))
    return replace(block, ops=tuple(code), yields=yields)
