"""A loop that appends to a list is rerun in the arrays that the list has when the loop ends.

    loop(items): items = if full: longer copy, else items      loop: items[count] = y
                 items[count] = y                         ->

Those hold every item already, so they are single-assignment arrays, and no checkpoint copies them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress

from unspool.analysis.aliases import Aliases
from unspool.ir import nodes
from unspool.ir.core import Block, Op, Value
from unspool.ir.traverse import captures, definitions, edited, uses, walk


def at_final_length(loop: nodes.Loop, aliases: Aliases) -> tuple[nodes.Loop, list[nodes.Carry]]:
    """The loop without the carries that are columns of append-only lists, and those carries.

    It keeps its values. The parameter of each such carry is left free, to stand for the column.
    """
    growths = [op for op in walk(loop.body.ops) if _is_growth(op)]
    if not growths:
        return loop, []
    inside = definitions([loop])
    columns = {c: _handles(c, inside) for c in loop.carries if c.param.is_array}
    columns = {c: own for c, own in columns.items() if _is_alone(c, own, loop, aliases)}
    # The columns of one list grow together, so they go together or not at all.
    groups = [{v for v in op.results if v.is_array} for op in growths]
    while True:
        names = {handle: carry.param for carry, own in columns.items() for handle in own}
        whole = {v for group in groups if group <= names.keys() for v in group}
        broken = {v for group in groups for v in group} - whole
        kept = {c: own for c, own in columns.items() if own & whole and not own & broken}
        if kept == columns:
            break
        columns = kept
    if not columns:
        return loop, []
    (repeated,) = _renamed([loop], names)
    assert isinstance(repeated, nodes.Loop)
    return repeated, list(columns)


def _is_growth(op: Op) -> bool:
    return isinstance(op, nodes.If) and op.grows_list and not op.blocks[1].ops


def _handles(carry: nodes.Carry, inside: Mapping[Value, Op]) -> set[Value]:
    """The names that the array has during a trip. Empty if more than growth can replace it."""
    found, pending = {carry.param, carry.result}, [carry.next]
    while pending:
        handle = pending.pop()
        if handle in found:
            continue
        found.add(handle)
        op = inside.get(handle)
        if isinstance(op, nodes.If):
            arms = op.blocks[1:] if _is_growth(op) else op.blocks
            pending += [arm.yields[op.results.index(handle)] for arm in arms]
        elif isinstance(op, nodes.Loop) and carry.result not in op.results:
            (inner,) = (c for c in op.carries if handle in (c.param, c.result))
            pending += [inner.init, inner.param, inner.next, inner.result]
        else:
            return set()
    return found


def _is_alone(carry: nodes.Carry, handles: set[Value], loop: nodes.Loop, aliases: Aliases) -> bool:
    """Whether the loop has no other way to the array, and only stores into it."""
    roots = aliases.roots(carry.param)

    def shares(value: Value) -> bool:
        return value.is_array and not roots.isdisjoint(aliases.roots(value))

    others = [c.param for c in loop.carries if c.param is not carry.param]
    code = edited(loop.body.ops, lambda op: [] if _is_growth(op) else None)
    writes = (op for op in walk(code) if any(map(shares, op.effects().writes)))
    return not any(map(shares, (*others, *captures([Op(blocks=loop.blocks)])))) and all(
        isinstance(op, nodes.Store) and op.array in handles for op in writes
    )


def _renamed(ops: Sequence[Op], names: dict[Value, Value]) -> tuple[Op, ...]:
    """Use the values of `names` for its keys, which branches and loops then need not pass on."""

    def named(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(names.get(value, value) for value in values)

    def block(old: Block) -> Block:
        return Block(old.params, _renamed(old.ops, names), named(old.yields))

    found: list[Op] = []
    for op in ops:
        kept = [result not in names for result in op.results]
        if _is_growth(op) and not all(kept):
            names.update(zip(op.results, named(op.blocks[1].yields), strict=True))
            continue
        if not names.keys().isdisjoint(uses(op)):
            op = replace(op, operands=named(op.operands), blocks=tuple(map(block, op.blocks)))
        found.append(op if all(kept) else _narrowed(op, kept))
    return tuple(found)


def _narrowed(op: Op, kept: Sequence[bool]) -> Op:
    """A branch or a loop, with only some of its results."""

    def some(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(compress(values, kept))

    operands = some(op.operands) if isinstance(op, nodes.Loop) else op.operands
    blocks = tuple(Block(some(old.params), old.ops, some(old.yields)) for old in op.blocks)
    return replace(op, operands=operands, blocks=blocks, results=some(op.results))
