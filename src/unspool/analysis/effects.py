"""Side-effect analysis: which arrays a piece of code reads and writes, and if it uses the tape."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from unspool.analysis.aliases import Aliases
from unspool.analysis.dataflow import DataFlow
from unspool.analysis.summaries import effects_of
from unspool.errors import Location
from unspool.ir import nodes
from unspool.ir.core import Block, Function, Op, Value
from unspool.ir.effects import Effects, combined
from unspool.ir.traverse import definitions, walk


def outward_effects(ops: Sequence[Op]) -> Effects:
    """All that `ops` do, in their blocks and callees too, by the handles from outside them."""
    graph, inside = DataFlow(ops), definitions(ops)
    behind: dict[Value, list[Value]] = {}

    def outer_handles(array: Value) -> list[Value]:
        if array not in behind:
            behind[array] = [handle for handle in graph.behind(array) if handle not in inside]
        return behind[array]

    return combined(map(effects_of, graph.ops)).through(outer_handles)


def touched(ops: Sequence[Op], kind: type[nodes.Load | nodes.Write]) -> list[Value]:
    """The handles from outside `ops` through which they can read, or write."""
    effects = outward_effects(ops)
    return list(dict.fromkeys(effects.reads if kind is nodes.Load else effects.writes))


def written_roots(ops: Iterable[Op], aliases: Aliases) -> set[Value]:
    written = {array for op in walk(ops) for array in effects_of(op).writes}
    return {root for array in written for root in aliases.roots(array)}


def writing_lines(body: Block) -> dict[Value, Location | None]:
    """For each parameter that `body` can change, the first line that does, in whichever callee."""
    written = touched(body.ops, nodes.Write)
    return {param: _writing_line(body, param, set()) for param in body.params if param in written}


def _writing_line(body: Block, param: Value, entered: set[Value]) -> Location | None:
    graph = DataFlow(body.ops)
    entered.add(param)
    for op in graph.ops:
        for array in effects_of(op).writes:
            if param not in graph.behind(array):
                continue
            if not isinstance(op, nodes.Call):
                return op.location
            for inner, argument in zip(op.callee.body.params, op.operands, strict=True):
                is_new = argument is array and inner not in entered
                if is_new and (line := _writing_line(op.callee.body, inner, entered)):
                    return line.called_from(op.location)
    return None


def saves_history(op: Op) -> bool:
    return isinstance(op, nodes.Push) or (isinstance(op, nodes.Alloc) and op.history)


def keeps_history(function: Function) -> bool:
    return any(map(saves_history, walk(function.body.ops)))


def written_parameters(function: Function) -> list[int]:
    """The positions of the arguments that a call can change."""
    written = written_roots(function.body.ops, Aliases(function))
    return [place for place, param in enumerate(function.body.params) if param in written]
