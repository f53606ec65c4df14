"""Checking that the program cannot tell that a list of run-time length holds copies of arrays.

Python's list refers to its arrays. This one copies each into a row, and gives views of the rows:

    path.append(x); x += v           Python's list would change, so this is refused.
    a = rows[0]; rows[0] = b; f(a)   `a` would change, so the next trace reads rows as copies.
    for v in rows: v *= 2            Exact, unless an array is in it twice, or is used outside.

A forward data-flow analysis of the finished IR gives each handle the tags that say what it may be.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

from unspool.analysis.aliases import Aliases
from unspool.analysis.summaries import effects_of
from unspool.errors import Location
from unspool.frontend.symbolic.copies import Copy, ancestry
from unspool.frontend.symbolic.lists import ListEvent, ListLayout, Traffic
from unspool.frontend.symbolic.procedures import Procedure
from unspool.frontend.symbolic.values import Struct
from unspool.frontend.variables import list_sites
from unspool.frontend.variables.state import Tracer
from unspool.ir import nodes
from unspool.ir.core import Apply, Block, Function, Op, Value
from unspool.ir.traverse import definitions, walk


class _ItemRole(enum.Enum):
    SOURCE = enum.auto()  # It has been copied into the column.
    VIEW = enum.auto()
    MOVED = enum.auto()  # A view, and the column may be elsewhere now.
    STALE = enum.auto()  # A view, and its row may have another item now.
    COPY = enum.auto()
    POPPED = enum.auto()


_ColumnName: TypeAlias = tuple[Hashable, int]
_Tags: TypeAlias = frozenset[tuple[_ItemRole, _ColumnName]]
# Under None: the columns with a source that has been written since, and where.
_State: TypeAlias = dict[Value | None, frozenset[tuple[_ItemRole | Location | None, _ColumnName]]]

_ROLES = {Traffic.VIEW: _ItemRole.VIEW, Traffic.COPY: _ItemRole.COPY, Traffic.POP: _ItemRole.POPPED}
_AGES = {Traffic.MOVE: _ItemRole.MOVED, Traffic.OVERWRITE: _ItemRole.STALE}


def _merged(*states: _State) -> _State:
    merged: _State = {}
    for state in states:
        for handle, tags in state.items():
            merged[handle] = merged.get(handle, tags) | tags
    return merged


class _FlowBody:
    """The function, or the body of one callee."""

    def __init__(self, cx: Tracer, body: Block, more: Iterable[Value] = ()) -> None:
        self.body, self.params = body, [v for v in (*body.params, *more) if v.is_array]
        self.aliases = Aliases(Function("", replace(body, params=(*body.params, *more))))
        self.handles = [*self.params, *(v for v in definitions(body.ops) if v.is_array)]
        code = set(walk(body.ops))
        self.copies = {copy.handle: copy for copy in cx.copies if copy.filled_by in code}
        events = ((op, cx.lists.events[op]) for op in code if op in cx.lists.events)
        rows = (op.operands[0] for op, event in events if event.traffic is Traffic.VIEW)
        self.columns = {root for handle in rows for root in self.aliases.roots(handle)}

    def same_arrays(self, handle: Value) -> list[Value]:
        """The handles that can be this array in Python, other than through a list."""
        own = self.aliases.roots(handle) - self.columns
        older = ancestry(own, self.copies, self.aliases) - self.columns
        return [
            other
            for other in self.handles
            if (roots := self.aliases.roots(other)) & (older - own)
            or (roots & own and self.aliases.may_alias(handle, other))
            or (other in self.copies and ancestry([other], self.copies, self.aliases) & older)
        ]


class _ItemFlow:
    def __init__(self, cx: Tracer, function: Function) -> None:
        self.cx, self.events = cx, cx.lists.events
        self.filled: dict[Op, list[Copy]] = defaultdict(list)
        for copy in cx.copies:
            self.filled[copy.filled_by].append(copy)
        self.scopes: dict[Procedure, _FlowBody] = {}
        self.exits: dict[Procedure, _State] = {}  # Of the callees in progress, so far.
        chosen = (each for each, _ in cx.lists.sites.values() if isinstance(each, Struct))
        # Lists that pass a join, so that an old one can outlive the making of the next.
        self.lasting = {
            s for each in chosen if each.stand_ins for s in list_sites.sites_of(cx, each)
        }
        # What is found, with a line for each column.
        self.shared: dict[_ColumnName, Location | None] = {}
        self.seen: dict[_ItemRole, dict[_ColumnName, Location | None]] = defaultdict(dict)  # Reads.
        self.written: dict[_ItemRole, dict[_ColumnName, Location | None]] = defaultdict(dict)
        self.outdated: dict[_ColumnName, Location | None] = {}
        self.handed: set[tuple[_ColumnName, _ColumnName]] = set()  # Popped from, and put into.
        self.scope, self.state = _FlowBody(cx, function.body), _State()
        self.block(function.body)
        for handle in (*self.scope.params, *function.body.yields):
            self.use(handle, self.seen, None)

    def tags(self, *handles: Value) -> _Tags:
        if self.state.keys().isdisjoint(handles):
            return frozenset()
        every = (tag for handle in handles for tag in self.state.get(handle, ()))
        return frozenset((role, column) for role, column in every if isinstance(role, _ItemRole))

    def define(self, handles: Sequence[Value], tags: Sequence[_Tags]) -> None:
        for handle, found in zip(handles, tags, strict=True):
            if found:
                self.state[handle] = found
            else:
                self.state.pop(handle, None)

    def add(
        self, handle: Value | None, tags: Iterable[tuple[_ItemRole | Location | None, _ColumnName]]
    ) -> None:
        if tags := frozenset(tags):
            self.state[handle] = self.state.get(handle, tags) | tags

    def use(
        self,
        handle: Value,
        found: dict[_ItemRole, dict[_ColumnName, Location | None]],
        at: Location | None,
    ) -> None:
        for role, column in self.tags(handle):
            found[role].setdefault(column, at)
            if role is _ItemRole.SOURCE and found is self.written:
                self.add(None, [(at, column)])

    def block(self, block: Block) -> list[_Tags]:
        for op in block.ops:
            if not isinstance(op, Apply):
                self.operation(op)
            for copy in self.filled.get(op, ()):
                self.add(copy.handle, self.tags(*copy.sources, *copy.earlier))
        return [self.tags(value) for value in block.yields]

    def operation(self, op: Op) -> None:
        given = [self.tags(value) for value in op.operands]
        if op in self.events:
            self.event(op, self.events[op])
        elif isinstance(op, nodes.If):
            before, ends, yields = self.state, [], []
            for arm in op.blocks:
                self.state = dict(before)
                yields.append(self.block(arm))
                ends.append(self.state)
            self.state = _merged(*ends)
            self.define(op.results, [a | b for a, b in zip(*yields, strict=True)])
        elif isinstance(op, nodes.Repeat):
            self.loop(op, given)
        elif op in self.cx.passings and self.has_events(self.cx.passings[op].procedure):
            self.call(op)
        else:
            if isinstance(op, nodes.Derive):
                self.define(op.body.params, given[: len(op.body.params)])
            for block in op.blocks:
                self.block(block)
            effects, passing = effects_of(op), self.cx.passings.get(op)
            lent = [v for arrays in passing.arguments.values() for v in arrays] if passing else []
            for handle in (*effects.reads, *lent):
                self.use(handle, self.seen, op.location)
            for handle in effects.writes:
                self.use(handle, self.written, op.location)
            is_new = isinstance(op, nodes.Alloc | nodes.Derive)
            passed = frozenset() if is_new else frozenset().union(*given)
            arrays = [value for value in op.results if value.is_array]
            self.define(arrays, [passed] * len(arrays))

    def loop(self, op: nodes.Repeat, carried: list[_Tags]) -> None:
        params = op.body.params if isinstance(op, nodes.Loop) else ()
        self.define(params, carried[: len(params)])
        while True:
            before = dict(self.state)
            self.define(params, self.block(op.body)[: len(params)])
            self.state = _merged(before, self.state)
            if self.state == before:
                break
        self.define(op.results[: len(params)], [self.tags(param) for param in params])

    def has_events(self, procedure: Procedure) -> bool:
        found = [procedure]
        for each in found:
            for op in walk(each.traced.ops):
                if op in self.events:
                    return True
                if op in self.cx.passings and self.cx.passings[op].procedure not in found:
                    found.append(self.cx.passings[op].procedure)
        return False

    def call(self, op: Op) -> None:
        """A recursion is followed until what it leaves no longer grows."""
        passing = self.cx.passings[op]
        procedure, outer = passing.procedure, self.scope
        body = procedure.traced
        pairs = [(p, [v]) for p, v in zip(body.params, op.operands, strict=True) if v.is_array]
        pairs += [
            (procedure.originals[k], list(v))
            for k, v in passing.arguments.items()
            if k in procedure.originals
        ]
        for param, arrays in pairs:
            self.add(param, self.tags(*arrays))
        if procedure in self.exits:
            self.exits[procedure] = self.state = _merged(self.state, self.exits[procedure])
        else:
            if procedure not in self.scopes:
                self.scopes[procedure] = _FlowBody(self.cx, body, procedure.originals.values())
            self.scope, self.exits[procedure] = self.scopes[procedure], dict(self.state)
            while True:
                before = dict(self.exits[procedure])
                self.block(body)
                self.exits[procedure] = _merged(self.exits[procedure], self.state)
                self.state = dict(self.exits[procedure])
                if self.state == before:
                    break
            del self.exits[procedure]
            self.scope = outer
        self.state = dict(self.state)
        for param, arrays in pairs:
            stored = [tag for tag in self.tags(param) if tag[0] is _ItemRole.SOURCE]
            for handle in (h for array in arrays if stored for h in outer.same_arrays(array)):
                self.add(handle, stored)
        self.define(op.results, [self.tags(value) for value in body.yields])
        for label, (handle, filled_by) in passing.results.items():
            copy = Copy(None, handle, filled_by, procedure.returned.get(label, ()))
            self.filled[filled_by] = [copy]

    def event(self, op: Op, event: ListEvent) -> None:
        (array,), columns, traffic = op.operands, event.columns, event.traffic
        if traffic is Traffic.PUT:
            for role, column in self.tags(array):
                if role is _ItemRole.POPPED:
                    self.handed.update((column, other) for other in columns)
                else:
                    self.shared.update(dict.fromkeys([column, *columns], event.location))
            for handle in self.scope.same_arrays(array):
                self.add(handle, ((_ItemRole.SOURCE, column) for column in columns))
        elif traffic in _AGES:
            for handle in [handle for handle in self.state if handle is not None]:
                viewed = {column for role, column in self.tags(handle) if role is _ItemRole.VIEW}
                self.add(handle, ((_AGES[traffic], column) for column in viewed & columns))
        elif traffic is Traffic.NEW:
            gone = {column for column in columns if column[0] not in self.lasting}
            for owner, marks in list(self.state.items()):
                self.state[owner] = frozenset(
                    (mark, column)
                    for mark, column in marks
                    if column not in gone or (owner is not None and mark is not _ItemRole.SOURCE)
                )
        else:
            for place, column in self.state.get(None, ()):
                if column in columns and not isinstance(place, _ItemRole):
                    self.outdated.setdefault(column, place)
            if traffic in _ROLES:
                tags = frozenset((_ROLES[traffic], column) for column in columns)
                self.define([op.result if traffic is Traffic.VIEW else array], [tags])


def check_list_items(cx: Tracer, function: Function) -> None:
    """Start again if some rows must be read as copies, or refuse what would not be exact."""
    if not any(event.traffic is not Traffic.NEW for event in cx.lists.events.values()):
        return
    flow = _ItemFlow(cx, function)

    def refuse(place: Location | None, reason: str, hint: str) -> Exception:
        cx.location = place or cx.location
        return cx.error(reason, hint)

    for place in flow.outdated.values():
        raise refuse(
            place,
            "this writes an array that is in a list of run-time length, which holds a copy of it",
            "put a copy in the list, as in `path.append(x.copy())`, or make a new array here",
        )
    elsewhere = flow.shared | flow.seen[_ItemRole.SOURCE]
    for _ in flow.handed:
        elsewhere |= {to: elsewhere[source] for source, to in flow.handed if source in elsewhere}
    rebind = "make a new array and assign it, as in `items[i] = items[i] + v`"
    for role in (_ItemRole.VIEW, _ItemRole.POPPED, _ItemRole.COPY):
        for column, place in flow.written[role].items():
            if column in elsewhere:
                reason = (
                    "this writes an item of a list that may be in it twice, or in use outside it"
                )
                raise refuse(place, reason, f"put copies in the list, or {rebind}")
            old = (found[age] for found in (flow.seen, flow.written) for age in _AGES.values())
            if role is _ItemRole.COPY or (
                role is _ItemRole.VIEW and any(column in found for found in old)
            ):
                reason = "this writes an item of a list, and an item is kept while the list changes"
                raise refuse(place, reason, f"take the item again after the change, or {rebind}")
    copied: dict[Hashable, set[int]] = defaultdict(set)
    for site, position in flow.seen[_ItemRole.STALE]:
        copied[site].add(position)
    if copied:
        layouts = {site: list_sites.learned(cx, site) or ListLayout() for site in copied}
        cx.assumptions.revise(
            {site: replace(old, copied=old.copied | copied[site]) for site, old in layouts.items()}
        )
