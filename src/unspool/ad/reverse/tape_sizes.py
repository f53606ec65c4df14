"""How much a loop leaves on the tape, known before it runs."""

from __future__ import annotations

import math
from collections.abc import Sequence

from unspool.analysis.affine import before_wrapping
from unspool.analysis.aliases import Aliases
from unspool.ir import build, nodes, ops
from unspool.ir.core import Apply, Block, Function, Op, Value
from unspool.ir.traverse import Rewriter, definitions, outermost_loops, walk

_FIELD_BYTES = 8


def record_bytes(fields: Sequence[Value]) -> int:
    return _FIELD_BYTES * len(fields)


def array_bytes(array: Value, lengths: Sequence[Value]) -> Value:
    return build.product(lengths) * array.array.element.bytes


def total_bytes(arrays: Sequence[Value]) -> Value:
    return sum((array_bytes(array, build.shape(array)) for array in arrays), build.i64(0))


def is_within(array: Value, size: int) -> bool:
    """Whether its type says that it has at most `size` bytes."""
    lengths = [size + 1 if length is None else length for length in array.array.shape]
    return math.prod(lengths) * array.array.element.bytes <= size


def is_uneven(loop: nodes.Loop) -> bool:
    """Whether one trip may tape far more than another."""
    inside = definitions([loop])
    nested = walk(op for op in loop.body.ops if isinstance(op, nodes.If | nodes.Loop))
    lengths = [n for op in loop.body.ops if isinstance(op, nodes.Alloc) for n in op.operands]
    carried = {carry.param: carry.init for carry in loop.carries if carry.param.is_array}
    is_conditional = any(isinstance(op, nodes.Push | nodes.Alloc) for op in nested)
    return is_conditional or _recipe(lengths, inside, carried) is None


def bytes_per_trip(loop: nodes.Loop, inits: Sequence[Value]) -> Value | None:
    """Emit the size, unless it depends on the trip. Carried arrays count at their first lengths."""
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


def sweeps_over(loop: nodes.Loop, arrays: Sequence[Value]) -> bool:
    """Whether the trips of a loop nest are bounded by the elements of one of `arrays`.

    The whole tape of `for y: for x: u[y, x] = ...` is then no larger than a few copies of `u`.
    """
    inside = definitions([loop])

    def counter_behind(index: Value) -> Value:
        index, _ = before_wrapping(index, inside, modulo=False)
        op = inside.get(index)
        if isinstance(op, Apply) and op.primitive in (ops.add, ops.sub):
            varying = [operand for operand in op.operands if operand in inside]
            return counter_behind(varying[0]) if len(varying) == 1 else index
        return index

    def is_bounded(nest: nodes.Loop, counters: set[Value]) -> bool:
        counters = counters | {nest.counter}
        if inner := list(outermost_loops(nest.body.ops)):
            return all(is_bounded(op, counters) for op in inner)
        accesses = (op for op in nest.body.ops if isinstance(op, nodes.Access))
        return any(
            op.array in arrays and counters <= set(map(counter_behind, op.indices))
            for op in accesses
        )

    saves_arrays = any(
        isinstance(op, nodes.Parallel | nodes.ArrayOp | nodes.Alloc) for op in walk([loop])
    )
    return not saves_arrays and is_bounded(loop, set())
