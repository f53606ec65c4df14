"""Room for the local arrays of a kernel, worked out before it starts.

A length that is the same in all iterations is hoisted. Any other gets a capacity that is enough for
them all: a small literal if one will do, else what an inspector loop finds, else a symbolic bound.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from unspool.analysis.affine import Affine
from unspool.ir import build, nodes, ops
from unspool.ir.build import Values
from unspool.ir.core import Const, Op, Value, at
from unspool.ir.traverse import walk
from unspool.passes.lowering.bounds import AFFORDABLE, Bounds, Measuring
from unspool.passes.lowering.inspector import Inspector, Nest


class Capacity(NamedTuple):
    """The lengths with which an array is allocated. Unless `exact`, it uses only a corner."""

    lengths: Values
    size: Value  # Their product.
    exact: bool
    doubtful: bool  # Whether it is a product of estimates, and so can be vastly too large.


class Illegal(Exception):
    """The code has no kernel form. `reason` is for `explain`."""

    def __init__(self, op: Op, reason: str) -> None:
        self.op, self.reason = op, reason


def capacities(
    kernel: Op, is_written: Callable[[Value], bool], lengths: Iterable[Value]
) -> dict[Value, Capacity]:
    """Emit what each array inside `kernel` is allocated with. `lengths` are never negative."""
    inspector = Inspector(kernel, is_written)
    bounds = Bounds(inspector, lengths)
    found = {}
    for op in walk(op for block in kernel.blocks for op in block.ops):
        if isinstance(op, nodes.Alloc):
            with at(op.location):
                known = [_known_room(bounds, op, length) for length in op.operands]
                rooms = [
                    _estimated_room(bounds, op, length) if room is None else room
                    for length, room in zip(op.operands, known, strict=True)
                ]
                # The kernel may refuse a negative length, or never reach the array.
                shape = tuple(ops.maximum(room, 0) for room in rooms)
                estimates = (n for n, room in zip(rooms, known, strict=True) if room is None)
                found[op.result] = Capacity(
                    shape,
                    build.product(shape),
                    exact=inspector.counters(op.operands) == frozenset(),
                    doubtful=sum(map(bounds.degree, estimates)) > 1,
                )
    return found


def _known_room(bounds: Bounds, alloc: nodes.Alloc, length: Value) -> Value | None:
    """The length itself, a small literal, or the greatest value that the length takes."""
    inspector = bounds.inspector
    hoisted = inspector.hoist(length)
    if hoisted is not None:
        return hoisted
    bound = bounds.upper(length, Measuring.NONE)
    if isinstance(bound, Const) and bound.value <= AFFORDABLE:
        return bound
    plan = inspector.plan(bounds.form(length), inspector.nests[alloc.result])
    return None if plan is None or plan.may_give_up else inspector.greatest(plan)


def _estimated_room(bounds: Bounds, alloc: nodes.Alloc, length: Value) -> Value:
    bound = bounds.upper(length, Measuring.ANY)
    if bound is None:
        facts = _facts(bounds, bounds.inspector.nests[alloc.result], alloc)
        bound = bounds.upper(length, Measuring.ANY, tuple(facts))
    if bound is None:
        array = f"`{alloc.result.name}`" if alloc.result.name else "an array"
        raise Illegal(alloc, f"the size of {array} cannot be bounded before the loop")
    return bound


def _facts(bounds: Bounds, nest: Nest, alloc: nodes.Alloc) -> Iterator[Affine]:
    """What the branches and checks on the way to `alloc` have established."""
    onward = [*(op for op, _ in nest[1:]), alloc]
    for (owner, block), until in zip(nest, onward, strict=True):
        if isinstance(owner, nodes.If):
            yield from bounds.facts(owner.condition, block is owner.blocks[0])
        for op in block.ops[: block.ops.index(until)]:
            if isinstance(op, nodes.Check):
                yield from bounds.facts(op.operands[0], True)
