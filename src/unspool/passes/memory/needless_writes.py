"""Dead-store elimination, of an array's initial zeros and of writes that nothing reads."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from unspool.analysis.aliases import Aliases
from unspool.ir import build, nodes, ops
from unspool.ir.array_ops import Window, windows_of
from unspool.ir.core import FALSE, Apply, Block, Function, Op, Value, emit, is_const
from unspool.ir.traverse import uses, walk
from unspool.passes.editing import edit

_Raised = Mapping[Value, Value]  # Each `maximum(n, 0)`, with its `n`.


def drop_unread_writes(function: Function) -> Function:
    """t = alloc; t[i] = a; y = t[j]; t[i] = b; yield y   ->   t = alloc; t[i] = a; yield t[j]"""
    aliases = Aliases(function)
    read_later: set[Value] = set()
    unread: set[Op] = set()

    def mark(handles: Iterable[Value]) -> None:
        read_later.update(*(aliases.roots(handle) for handle in handles if handle.is_array))

    def scan(ops: Sequence[Op]) -> None:
        for op in reversed(ops):
            if isinstance(op, nodes.Write) and read_later.isdisjoint(aliases.roots(op.array)):
                unread.add(op)
            for inner in walk([op]):
                effects = inner.effects()
                mark(effects.reads + effects.observes)
            for block in op.blocks:
                scan(block.ops)

    mark(function.body.params + function.body.yields)
    scan(function.body.ops)
    return edit(function, lambda op: () if op in unread else None) if unread else function


def skip_zero_fills(function: Function) -> Function:
    """g = zeros(n); parallel(n) i: g[i] += f(i)   ->   g = empty(n); parallel(n) i: g[i] = f(i)"""
    raised = {  # A negative extent is as good as 0.
        op.result: op.operands[0]
        for op in walk(function.body.ops)
        if isinstance(op, Apply) and op.primitive is ops.maximum and is_const(op.operands[1], 0)
    }
    found = list(_covered_fills(function.body, raised))
    fills, first_writes = {alloc for alloc, _ in found}, {write for _, write in found}

    def change(op: Op) -> Sequence[Value] | None:
        if isinstance(op, nodes.Alloc) and op in fills:
            return emit(replace(op, zeroed=False)).results
        if isinstance(op, nodes.AddTo) and op in first_writes:
            build.store(op.array, op.indices, op.value + 0)  # -0.0 becomes 0.0, as it did.
            return ()
        if isinstance(op, nodes.ArrayOp) and op in first_writes:
            return emit(replace(op, operation=op.operation.filling())).results
        return None

    return edit(function, change) if fills else function


def _covered_fills(block: Block, raised: _Raised) -> Iterable[tuple[Op, Op]]:
    """Each zeroed array whose first use is to write all of it, with each such write."""
    unused: dict[Value, Op] = {}
    for op in block.ops:
        for array in unused.keys() & uses(op) if unused else ():
            alloc = unused.pop(array)
            lengths = tuple(raised.get(length, length) for length in alloc.operands)
            if isinstance(op, nodes.Parallel) and (write := _sweeping_write(op, alloc, raised)):
                yield alloc, write
            elif isinstance(op, nodes.Parallel) and op.extents == lengths[: len(op.extents)]:
                yield from ((alloc, write) for write in _covering_writes(op, array))
            elif isinstance(op, nodes.ArrayOp) and _could_fill(op, alloc, raised):
                yield alloc, op
        if isinstance(op, nodes.Alloc) and op.zeroed:
            unused[op.result] = op
        for inner in op.blocks:
            yield from _covered_fills(inner, raised)


def _spans(axes: Iterable[object], lengths: Iterable[Value], raised: _Raised) -> Counter[object]:
    """Each axis with its length, in no order."""
    return Counter(zip(axes, (raised.get(length, length) for length in lengths), strict=True))


def _could_fill(op: nodes.ArrayOp, alloc: Op, raised: _Raised) -> bool:
    """Whether it adds to all of the array or of its transpose, and has a form that stores."""
    if op.operation.filling() is op.operation or op.operands.count(alloc.result) > 1:
        return False
    (window,), whole = windows_of(op)[1], Window.of(alloc.result, alloc.operands)
    covered, wanted = (_spans(each.steps, each.shape, raised) for each in (window, whole))
    return window.array is whole.array and window.origin == whole.origin and covered == wanted


def _sweeping_write(kernel: nodes.Parallel, alloc: Op, raised: _Raised) -> Op | None:
    """The kernel's one use of the array, if that is a write in a full loop for each axis."""

    def search(block: Block, around: Counter[object]) -> Op | None:
        for op in block.ops:
            if isinstance(op, nodes.Write) and op.array is alloc.result:
                return op if _spans(op.indices, alloc.operands, raised) == around else None
            if not isinstance(op, nodes.Loop) or op.stop is not FALSE:
                continue
            if found := search(op.body, around + _spans([op.counter], [op.limit], raised)):
                return found
        return None

    write = search(kernel.body, _spans(kernel.body.params, kernel.extents, raised))
    return write if write and list(uses(kernel)).count(alloc.result) == 1 else None


def _covering_writes(kernel: nodes.Parallel, array: Value) -> list[Op]:
    """The first use of each element of an iteration's own row, if all are unconditional writes."""
    own, first = kernel.body.params, dict[Sequence[Value], Op]()
    for op in walk(kernel.body.ops):
        if array in op.operands:
            if not isinstance(op, nodes.Access) or op.indices[: len(own)] != own:
                return []
            first.setdefault(op.indices[len(own) :], op)
    row = array.array.shape[len(own) :]
    if math.prod(length or 0 for length in row) != len(first):
        return []
    places = itertools.product(*(map(build.i64, range(length or 0)) for length in row))
    writes = all(isinstance(op, nodes.Write) and op in kernel.body.ops for op in first.values())
    return list(first.values()) if writes and first.keys() == set(places) else []
