"""The call graph, and its strongly connected components by Kosaraju's algorithm."""

from __future__ import annotations

from collections.abc import Iterator

from unspool.analysis.graphs import inverted, postorder
from unspool.ir import nodes
from unspool.ir.core import Block
from unspool.ir.traverse import callees, walk


def calls_in(block: Block) -> Iterator[nodes.Call]:
    return (op for op in walk(block.ops) if isinstance(op, nodes.Call))


def components(body: Block) -> list[list[nodes.Callee]]:
    """The callees that `body` reaches, in groups that call each other. Callers come later."""
    graph = {f: [call.callee for call in calls_in(f.body)] for f in callees(body.ops)}
    callers = inverted(graph)
    seen: set[nodes.Callee] = set()
    groups = [postorder([f], callers, seen) for f in reversed(postorder(graph, graph))]
    return [group for group in reversed(groups) if group]


def is_recursive(component: list[nodes.Callee]) -> bool:
    return any(call.callee in component for call in calls_in(component[0].body))
