"""The arrays that are part of a loop's state, which a checkpoint has to copy or keep alive."""

from __future__ import annotations

from unspool.analysis.aliases import Aliases
from unspool.ir import nodes
from unspool.ir.core import Block, Op, Value
from unspool.ir.traverse import uses, walk


def is_stack(op: Op | None) -> bool:
    return isinstance(op, nodes.Alloc) and op.stack


def empty_stacks(scope: Block, loop: nodes.Loop) -> dict[Value, Op]:
    """The stacks that nothing has used when `loop` starts, with their allocations."""
    blocks = (scope, *(block for op in walk(scope.ops) for block in op.blocks))
    before = next((block.ops[: block.ops.index(loop)] for block in blocks if loop in block.ops), ())
    used = {value for op in before for value in uses(op)}
    stacks = (op for op in before if is_stack(op) and op.result not in used)
    return {op.result: op for op in stacks if not op.result.array.gradient}


def fresh(loop: nodes.Loop, aliases: Aliases) -> list[int]:
    """The places of the carried values that can be arrays which a trip allocates."""
    made = {op.result for op in walk(loop.body.ops) if isinstance(op, nodes.Alloc)}
    return [
        place
        for place, carry in enumerate(loop.carries)
        if carry.param.is_array and not made.isdisjoint(aliases.roots(carry.param))
    ]


def regrown(loop: nodes.Loop, aliases: Aliases) -> list[int]:
    """Those of the `fresh` places that only some trips replace, as they do a list's buffer."""
    carries = loop.carries
    places = fresh(loop, aliases)
    return [k for k in places if aliases.may_alias(carries[k].next, carries[k].param)]
