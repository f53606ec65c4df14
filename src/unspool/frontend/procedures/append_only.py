"""Finding the lists of run-time length whose items, once appended, stay as they are.

The branches that make room in them get `grows_list`, so that checkpoints can leave them out.
"""

from __future__ import annotations

from dataclasses import replace

from unspool.analysis.aliases import Aliases
from unspool.frontend.symbolic.lists import Traffic
from unspool.frontend.variables.state import Tracer
from unspool.ir import nodes
from unspool.ir.core import Function, Op
from unspool.ir.traverse import edited, walk


def mark_append_only(cx: Tracer, function: Function) -> Function:
    if not cx.lists.grown:
        return function
    aliases, everything = Aliases(function), list(walk(function.body.ops))
    events = cx.lists.events
    items = {op.result for op, event in events.items() if event.traffic is Traffic.VIEW}
    # What a callee does to a list is not followed, and one from Python may have gaps in its pool.
    changed = {*cx.lists.edited, *function.body.params}
    for op in everything:
        if isinstance(op, nodes.Call):
            changed.update(op.operands, op.results)
        else:
            writes = op.effects().writes
            changed.update(v for v in writes if not items.isdisjoint(aliases.graph.behind(v)))
    roots = {root for value in changed if value.is_array for root in aliases.roots(value)}

    def mark(op: Op) -> list[Op] | None:
        if not isinstance(op, nodes.If) or cx.lists.grown.isdisjoint(op.results):
            return None
        arrays = (result for result in op.results if result.is_array)
        return [replace(op, grows_list=all(roots.isdisjoint(aliases.roots(v)) for v in arrays))]

    return replace(function, body=replace(function.body, ops=edited(function.body.ops, mark)))
