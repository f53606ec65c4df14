"""Copy propagation for arrays: an iteration need not copy a shared array that stays as it is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from unspool.analysis.aliases import Aliases
from unspool.analysis.effects import written_roots
from unspool.analysis.summaries import effects_of
from unspool.ir import nodes
from unspool.ir.core import Function, Op, Value, is_const
from unspool.ir.traverse import definitions, walk
from unspool.passes.editing import rename


def borrow_shared_arrays(function: Function) -> Function:
    """parallel i: c = copy(x); y[i] = c[k[i]]   ->   parallel i: y[i] = x[k[i]]

    A pullback keeps such copies, and each would cost an iteration as much as the whole array.
    """
    kernels = [op for op in walk(function.body.ops) if isinstance(op, nodes.Parallel)]
    copies = {kernel: found for kernel in kernels if (found := dict(_copies(kernel)))}
    if not copies:
        return function
    aliases, renamed = Aliases(function), {}
    for kernel, found in copies.items():
        written, inner = written_roots([kernel], aliases), list(walk([kernel]))
        effects = list(map(effects_of, inner))
        writes = Counter(r for each in effects for v in each.writes for r in aliases.roots(v))
        # The derivatives of a rule read its arrays long after the loop.
        ruled = (v for op in inner if isinstance(op, nodes.Custom) for v in op.operands)
        kept = {root for value in ruled if value.is_array for root in aliases.roots(value)}
        for handle, source in found.items():
            (root,) = aliases.roots(handle)
            if writes[root] == 1 and root not in kept and written.isdisjoint(aliases.roots(source)):
                renamed[handle] = source
    return rename(function, renamed)


def _copies(kernel: nodes.Parallel) -> Iterator[tuple[Value, Value]]:
    """Each handle of a new array that is filled from one outside the loop, of the same type."""
    inside = definitions([kernel])
    for block in (block for op in walk([kernel]) for block in op.blocks):
        for place, op in enumerate(block.ops[1:], 1):
            source = _source(block.ops[place - 1], op, inside)
            if source is not None and source not in inside:
                after = block.ops[place + 1 : place + 2]
                copy = block.ops[place - 1].result
                retyped = [
                    o.result for o in after if isinstance(o, nodes.Retype) and copy in o.operands
                ]
                yield from ((v, source) for v in (copy, *retyped) if v.type == source.type)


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
