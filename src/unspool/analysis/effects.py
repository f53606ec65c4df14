"""Which arrays a piece of code reads and writes, and whether it keeps history."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from unspool.analysis.aliases import Aliases, handle_flows
from unspool.ir import nodes
from unspool.ir.core import Function, Op, Value
from unspool.ir.traverse import definitions, walk


def touched(ops: Sequence[Op], kind: type[nodes.Access]) -> list[Value]:
    """The handles from outside `ops` through which they can make an access of this kind."""
    inner = list(walk(ops))
    sources = dict(flow for op in inner for flow in handle_flows(op))
    found = list(dict.fromkeys(op.array for op in inner if isinstance(op, kind)))
    for handle in found:
        found += [
            source for source in dict.fromkeys(sources.get(handle, ())) if source not in found
        ]
    inside = definitions(ops)
    return [handle for handle in found if handle not in inside]


def written_roots(ops: Iterable[Op], aliases: Aliases) -> set[Value]:
    writes = (op for op in walk(ops) if isinstance(op, nodes.Write))
    return {root for op in writes for root in aliases.roots(op.array)}


def saves_history(op: Op) -> bool:
    return isinstance(op, nodes.Push) or (isinstance(op, nodes.Alloc) and op.history)


def keeps_history(function: Function) -> bool:
    return any(map(saves_history, walk(function.body.ops)))


def written_parameters(function: Function) -> list[int]:
    """The positions of the arguments that a call can change."""
    written = written_roots(function.body.ops, Aliases(function))
    return [place for place, param in enumerate(function.body.params) if param in written]
