"""What a derivative captures: single elements, where it can, rather than their arrays.

    derive (p) { ... x[i] ... }   ->   e = x[i]; derive (p) { ... e ... }

Rules around it read its captures again later, and would otherwise need a copy of all of `x`.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile

from unspool.analysis.effects import written_parameters
from unspool.ir import nodes
from unspool.ir.core import Block, Function, Op
from unspool.ir.traverse import block_captures, definitions, walk


def hoist_loads(op: nodes.Derive) -> tuple[list[Op], nodes.Derive]:
    """The loads that can come before `op`, with their indices and checks, and what is left."""
    body = op.body
    closed = Block((*body.params, *block_captures(body)), body.ops, body.yields)
    inside, hoisted = {*body.params, *definitions(body.ops)}, dict[Op, None]()
    for step in takewhile(_is_silent, body.ops):
        is_index = step.pure and not any(v.is_array or v.scalar.is_float for v in step.results)
        may_move = is_index or isinstance(step, nodes.Load | nodes.Index | nodes.Check)
        if may_move and inside.isdisjoint(step.operands):
            hoisted[step] = None
            inside.difference_update(step.results)
    has_loads = any(isinstance(step, nodes.Load) for step in hoisted)
    if not has_loads or written_parameters(Function("", closed)):
        return [], op
    rest = tuple(step for step in body.ops if step not in hoisted)
    return list(hoisted), replace(op, blocks=(replace(body, ops=rest),))


def _is_silent(op: Op) -> bool:
    return not any(inner.effects().prints for inner in walk([op]))
