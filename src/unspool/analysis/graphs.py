"""Reachability and order in directed graphs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeVar

_Node = TypeVar("_Node")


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


def postorder(
    starts: Iterable[_Node], edges: Mapping[_Node, Iterable[_Node]], seen: set[_Node] | None = None
) -> list[_Node]:
    """The nodes as a depth-first search leaves them. It avoids those `seen`, and adds to them."""
    seen = set() if seen is None else seen
    found = []
    path: list[_Node] = []
    pending = [iter(starts)]
    while pending:
        for node in pending[-1]:
            if node not in seen:
                seen.add(node)
                path.append(node)
                pending.append(iter(edges.get(node, ())))
                break
        else:
            pending.pop()
            found += [path.pop()] if path else []
    return found


def inverted(edges: Mapping[_Node, Iterable[_Node]]) -> dict[_Node, list[_Node]]:
    found: dict[_Node, list[_Node]] = defaultdict(list)
    for node, others in edges.items():
        for other in others:
            found[other].append(node)
    return found
