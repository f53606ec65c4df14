"""Copy propagation for arrays: an iteration need not copy a shared array that stays as it is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from unspool.analysis.aliases import Aliases
from unspool.analysis.effects import written_roots
from unspool.analysis.summaries import effects_of
from unspool.ir import nodes
from unspool.ir.core import Function, Op, Value, is_const
from unspool.ir.traverse import definitions, edited, walk
from unspool.passes.editing import rename


def borrow_shared_arrays(function: Function) -> Function:
    """parallel i: c = copy(x); y[i] = c[k[i]]   ->   parallel i: y[i] = x[k[i]]

    A pullback keeps such copies, and each would cost an iteration as much as the whole array.
    """
    kernels = [op for op in walk(function.body.ops) if isinstance(op, nodes.Parallel)]
    copies = {kernel: found for kernel in kernels if (found := list(_copies(kernel)))}
    if not copies:
        return function
    aliases, renamed, dropped = Aliases(function), {}, set()
    for kernel, found in copies.items():
        written, inner = written_roots([kernel], aliases), list(walk([kernel]))
        effects = list(map(effects_of, inner))
        writes = Counter(r for each in effects for v in each.writes for r in aliases.roots(v))
        # The derivatives of a rule read its arrays long after the loop.
        ruled = [v for op in inner if isinstance(op, nodes.Custom) for v in op.operands]
        kept = {root for value in ruled if value.is_array for root in aliases.roots(value)}
        for loop, handle, source in found:
            (root,) = aliases.roots(handle)
            if writes[root] == 1 and root not in kept and written.isdisjoint(aliases.roots(source)):
                renamed[handle] = source
                dropped.add(loop)
    code = edited(function.body.ops, lambda op: [] if op in dropped else None)
    return rename(replace(function, body=replace(function.body, ops=code)), renamed)


def _copies(kernel: nodes.Parallel) -> Iterator[tuple[Op, Value, Value]]:
    """Each loop that copies an array from outside, the handle of the copy, and its source."""
    inside = definitions([kernel])
    for block in (block for op in walk([kernel]) for block in op.blocks):
        for alloc, loop in pairwise(block.ops):
            source = _source(alloc, loop, inside)
            if source is None or source in inside:
                continue
            # The copy of a strided array is dense, and can serve only if it is used as strided.
            users = [op for op in walk(block.ops) if alloc.result in op.operands][1:]
            retyped = len(users) == 1 and isinstance(users[0], nodes.Retype)
            for handle in [alloc.result, *(users[0].results if retyped else ())]:
                if handle.type == source.type:
                    yield loop, handle, source


def _source(alloc: Op, loop: Op, inside: dict[Value, Op]) -> Value | None:
    """The array that `loop` copies whole into the one that `alloc` makes."""
    if not (isinstance(alloc, nodes.Alloc) and isinstance(loop, nodes.Parallel)):
        return None
    match loop.body.ops:
        case (nodes.Load() as load, nodes.Store() as store):
            same = store.operands == (alloc.result, *loop.body.params, load.result)
            whole = loop.extents == alloc.operands and _are_lengths(
                loop.extents, load.array, inside
            )
            return load.array if same and whole and load.indices == loop.body.params else None
    return None


def _are_lengths(lengths: Sequence[Value], array: Value, inside: dict[Value, Op]) -> bool:
    def is_length(axis: int, length: Value) -> bool:
        op, static = inside.get(length), array.array.shape[axis]
        if isinstance(op, nodes.Dim):
            return op.operands == (array,) and op.axis == axis
        return static is not None and is_const(length, static)

    return all(is_length(*pair) for pair in enumerate(lengths))
