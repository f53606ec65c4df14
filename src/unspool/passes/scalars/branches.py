"""If-conversion."""

from __future__ import annotations

from collections.abc import Sequence

from unspool.ir import nodes, ops
from unspool.ir.core import Apply, Function, Op, Value, emit_all
from unspool.passes.editing import edit

_AFFORDABLE = 16  # The cost of both arms together, in additions.


def flatten_branches(function: Function) -> Function:
    """Compute both arms of a branch that does only a little arithmetic.

    y = if c: a * 2 else: b   ->   y = select(c, a * 2, b)

    The arm that is not chosen gets a gradient of zero, which wins over whatever its slopes are.
    """
    return edit(function, _flatten)


def _flatten(op: Op) -> Sequence[Value] | None:
    if not isinstance(op, nodes.If) or any(result.is_array for result in op.results):
        return None
    then, otherwise = op.blocks
    inner = then.ops + otherwise.ops
    if not all(isinstance(each, Apply | nodes.Dim) for each in inner):
        return None
    if sum(each.primitive.cost for each in inner if isinstance(each, Apply)) > _AFFORDABLE:
        return None
    emit_all(inner)
    pairs = zip(then.yields, otherwise.yields, strict=True)
    return [ops.select(op.condition, yes, no) for yes, no in pairs]
