"""How many bytes a trip of a loop leaves on the tape, as IR that works it out before the loop."""

from __future__ import annotations

from collections.abc import Sequence

from unspool.analysis.aliases import Aliases
from unspool.ir import build, nodes
from unspool.ir.core import Block, Function, Op, Value
from unspool.ir.traverse import Rewriter, definitions, walk

_FIELD_BYTES = 8


def record_bytes(fields: Sequence[Value]) -> int:
    return _FIELD_BYTES * len(fields)


def array_bytes(array: Value, lengths: Sequence[Value]) -> Value:
    return build.product(lengths) * array.array.element.bytes


def bytes_per_trip(loop: nodes.Loop, inits: Sequence[Value]) -> Value | None:
    """None if the size depends on the trip. Carried arrays are taken to keep their lengths."""
    inner = list(walk(loop.body.ops))
    nested = walk(op for op in inner if isinstance(op, nodes.Loop))
    if any(isinstance(op, nodes.Push) for op in nested):
        return None
    fields = [value for op in inner if isinstance(op, nodes.Push) for value in op.operands]
    aliases = Aliases(Function("", Block((), (loop,), ())))
    kept = {root for value in fields if value.is_array for root in aliases.roots(value)}
    allocations = [op for op in inner if isinstance(op, nodes.Alloc) and op.result in kept]

    carried = {c.param: init for c, init in zip(loop.carries, inits, strict=True) if init.is_array}
    lengths = [length for op in allocations for length in op.operands]
    recipe = _recipe(lengths, definitions([loop]), carried)
    if recipe is None:
        return None
    before = Rewriter(carried)
    before.run(op for op in inner if op in recipe)
    sizes = (array_bytes(op.result, before.map(op.operands)) for op in allocations)
    return sum(sizes, build.i64(record_bytes(fields)))


def _recipe(
    values: Sequence[Value], inside: dict[Value, Op], known: dict[Value, Value]
) -> set[Op] | None:
    """The pure operations that give `values` from what is `known` or defined outside."""
    recipe: set[Op] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value in inside and value not in known and inside[value] not in recipe:
            if not inside[value].pure:
                return None
            recipe.add(inside[value])
            pending += inside[value].operands
    return recipe
