"""Values as the nodes of a graph: the edges that control flow makes, and what edges lead to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from unspool.ir import nodes
from unspool.ir.core import Op, Value

_Node = TypeVar("_Node")


def merges(op: Op) -> Iterator[tuple[Value, tuple[Value, ...]]]:
    """Each value that a branch or a serial loop only passes on, and the values that it can be."""
    if isinstance(op, nodes.If):
        for result, *yielded in zip(op.results, *(arm.yields for arm in op.blocks), strict=True):
            yield result, tuple(yielded)
    elif isinstance(op, nodes.Loop):
        for carry in op.carries:
            yield carry.param, (carry.init, carry.next)
            yield carry.result, (carry.init, carry.next)


def reachable(starts: Iterable[_Node], edges: Mapping[_Node, Iterable[_Node]]) -> set[_Node]:
    """`starts`, and all that `edges` lead to from them."""
    seen = set(starts)
    pending = list(seen)
    while pending:
        for node in edges.get(pending.pop(), ()):
            if node not in seen:
                seen.add(node)
                pending.append(node)
    return seen


def inverted(edges: Mapping[_Node, Iterable[_Node]]) -> dict[_Node, list[_Node]]:
    found: dict[_Node, list[_Node]] = defaultdict(list)
    for node, others in edges.items():
        for other in others:
            found[other].append(node)
    return found
