"""Interprocedural summaries: what a call does to its arguments, by a fixed point for recursion.

Ask `flows_of` and `effects_of` wherever calls may be. Of any other operation they give its own
declaration, and so they do of a call whose callee has no body yet.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from unspool.analysis.graphs import inverted, reachable
from unspool.ir import nodes
from unspool.ir.core import Block, Op, Value
from unspool.ir.effects import NO_EFFECTS, Effects, Flow, Via, combined
from unspool.ir.traverse import walk


def flows_of(op: Op) -> Sequence[Flow]:
    if isinstance(op, nodes.Call) and (summary := _summary_of(op.callee)):
        return summary.flows(op)
    return op.flows()


def effects_of(op: Op) -> Effects:
    if isinstance(op, nodes.Call) and (summary := _summary_of(op.callee)):
        return summary.effects(op)
    return op.effects()


@dataclass(frozen=True)
class _Summary:
    params: tuple[Value, ...]
    on_params: Effects = NO_EFFECTS
    # By their places among the operands and then the results: an array result, and an argument or
    # an earlier result that it can be.
    views: tuple[tuple[int, int], ...] = ()
    new: tuple[int, ...] = ()  # The results that can be new arrays.

    def effects(self, call: Op) -> Effects:
        arguments = dict(zip(self.params, call.operands, strict=True))
        effects = self.on_params.through(lambda param: [arguments[param]])
        return effects._replace(allocates=tuple(call.results[place] for place in self.new))

    def flows(self, call: Op) -> list[Flow]:
        values = call.operands + call.results
        views = defaultdict(list)
        for result, source in self.views:
            views[values[result]].append(values[source])
        effects = self.effects(call)
        computed = call.results + effects.writes + effects.derives
        return [
            *((Via.COMPUTE, target, call.operands) for target in computed),
            *((Via.VIEW, result, sources) for result, sources in views.items()),
        ]


_Known = Mapping[nodes.Callee, _Summary]
_finished: WeakKeyDictionary[Block, _Summary] = WeakKeyDictionary()


def _has_body(callee: nodes.Callee) -> bool:
    return hasattr(callee, "body")


def _summary_of(callee: nodes.Callee) -> _Summary | None:
    if not _has_body(callee):
        return None
    return _finished.get(callee.body) or _solve(callee)[callee]


def _solve(start: nodes.Callee) -> _Known:
    """Summarise `start` and what it reaches. Each starts from nothing, and can only grow."""
    known: dict[nodes.Callee, _Summary] = {}
    calls: dict[nodes.Callee, list[nodes.Callee]] = {}
    reached = [start]
    for callee in reached:
        if callee in known or not _has_body(callee):
            continue
        if callee.body in _finished:
            known[callee] = _finished[callee.body]
        else:
            known[callee] = _Summary(callee.body.params)
            calls[callee] = [c.callee for c in walk(callee.body.ops) if isinstance(c, nodes.Call)]
            reached += calls[callee]
    callers, pending = inverted(calls), dict.fromkeys(calls)
    recursive = {callee for callee in calls if callee in reachable(calls[callee], calls)}
    while pending:
        callee, _ = pending.popitem()
        summary = _summarise(callee.body, known)
        if callee in recursive:  # It may go too deep.
            summary = replace(summary, on_params=summary.on_params._replace(raises=True))
        if summary != known[callee]:
            known[callee] = summary
            pending.update(dict.fromkeys(callers[callee]))
    provisional = reachable((callee for callee in reached if not _has_body(callee)), callers)
    _finished.update({callee.body: known[callee] for callee in calls if callee not in provisional})
    return known


def _summarise(body: Block, known: _Known) -> _Summary:
    sources: dict[Hashable, list[Hashable]] = defaultdict(list)
    parts = []
    for op in walk(body.ops):
        callee = known.get(op.callee) if isinstance(op, nodes.Call) else None
        parts.append(callee.effects(op) if callee else op.effects())
        for via, target, given in callee.flows(op) if callee else op.flows():
            if via is Via.COPY or via is Via.VIEW:
                sources[target] += given
    effects = combined(parts)

    def params_behind(array: Value) -> list[Value]:
        return list(filter(reachable([array], sources).__contains__, body.params))

    # In the order of the parameters, so that equal summaries compare equal.
    found = effects.through(params_behind)
    on_params = Effects._make(
        part if isinstance(part, bool) else tuple(p for p in body.params if p in part)
        for part in found
    )
    places = {param: place for place, param in enumerate(body.params)}
    made = [reachable([value], sources).intersection(effects.allocates) for value in body.yields]
    views = []
    for k, value in enumerate(body.yields):
        if value.is_array:
            shared = [len(places) + j for j in range(k) if made[j] & made[k]]
            behind = [places[param] for param in params_behind(value)]
            views += [(len(places) + k, source) for source in behind + shared]
    new = tuple(k for k, arrays in enumerate(made) if arrays)
    return _Summary(body.params, on_params, tuple(views), new)
