"""Stream compaction: a parallel loop appends to an outer list, which gets CPython's order.

                                    total = parallel(n, sum) i: x[i] > 0
    for i in parallel(n):           reserve(kept, count + total)
        if x[i] > 0:          ->    parallel(n) i:
            kept.append(x[i])           if x[i] > 0: kept[count] = x[i]; count += 1

`count` is then a counter like any other. The first loop is the second without its effects, so it
must not read what it writes. If it does, or uses the list in another way, it runs in order.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

from unspool.analysis.effects import outward_effects
from unspool.frontend.evaluation.parallel_loops import run_parallel
from unspool.frontend.semantics.iteration import ParallelRange
from unspool.frontend.semantics.lists.storage import ListStorage
from unspool.frontend.symbolic.assumptions import Need, Site
from unspool.frontend.symbolic.lists import Appender
from unspool.frontend.symbolic.values import Invalid, Struct
from unspool.frontend.symbolic.views import IndexMap, View, plus
from unspool.frontend.variables import list_sites
from unspool.frontend.variables.state import Tracer
from unspool.ir import build, nodes, ops
from unspool.ir.core import Op, Value, collect, emit, emit_all
from unspool.ir.traverse import Rewriter, walk
from unspool.ir.types import I64, Array


def run_appending(cx: Tracer, node: ast.For, grid: ParallelRange) -> None:
    """Any parallel loop. A first trace of it finds the lists that it appends to."""
    if cx.in_parallel:
        run_parallel(cx, node, grid)
        return
    start, before, size = cx.path, dict(cx.path.variables), (cx.steps, cx.calls)
    appenders = cx.lists.appenders
    try:
        while True:
            code: list[Op] = cx.new_path({}).ops
            with collect(code):
                run_parallel(cx, node, grid)
            if None not in appenders.values():
                break
            cx.path, start.variables, (cx.steps, cx.calls) = start, dict(before), size
            for listed in appenders:
                appenders[listed] = appenders[listed] or _appender(cx, listed)
                hidden = Invalid(partial(_run_in_order, cx, cx.site))
                start.variables[listed, "<count>"] = hidden
        found = {listed: appender for listed, appender in appenders.items() if appender}
    finally:
        appenders.clear()
    for listed in found:
        key = (listed, "<count>")
        start.variables[key] = before.get(key, listed.fields["<count>"])
    if found:
        _emit_with_room(cx, code, found)
    else:
        emit_all(code)


def _run_in_order(cx: Tracer, site: Site) -> NoReturn:
    cx.assumptions.require(Need.ORDER, [site])
    raise AssertionError("a loop that runs in order is not traced as a parallel one")


def _appender(cx: Tracer, listed: Struct) -> Appender:
    """Its arrays are defined once it is known how much the loop appends."""
    columns = []
    for rows in ListStorage(cx, listed).rows:
        type = rows.maps[0].base.array
        handle = Value(Array(type.element, (None, *type.shape[1:]), strided=type.strided))
        columns.append(View.of(handle, rows.shape))
    grown = Struct(listed.cls, {**cx.path.fields(listed), "<columns>": tuple(columns)})
    list_sites.record(cx, grown, list_sites.sites_of(cx, listed))
    return Appender(grown, Value(Array(I64, ()), "count"))


def _emit_with_room(cx: Tracer, code: Sequence[Op], found: dict[Struct, Appender]) -> None:
    loops = [op for op in code if isinstance(op, nodes.Parallel)]
    if not loops:
        _run_in_order(cx, cx.site)
    place = code.index(loops[-1])
    emit_all(code[:place])
    totals = _counted(cx, loops[-1], [appender.cursor for appender in found.values()])
    for (listed, appender), total in zip(found.items(), totals, strict=True):
        storage = ListStorage(cx, listed)
        end = plus(storage.head, storage.count)
        storage.reserve(end + total)
        for rows, named in zip(storage.rows, ListStorage(cx, appender.grown).rows, strict=True):
            emit(nodes.Retype(operands=(rows.maps[0].base,), results=(named.maps[0].base,)))
        emit(nodes.Alloc(results=(appender.cursor,)))
        build.store(appender.cursor, (), end)
        storage.lengthen(storage.count + total)
    emit_all(code[place:])


def _counted(cx: Tracer, loop: nodes.Parallel, cursors: Sequence[Value]) -> Sequence[Value]:
    """How often `loop` advances each cursor."""
    effects = outward_effects([loop])
    written = {array for array in effects.writes if array not in cursors}
    views = {array: View((), (IndexMap(array, ()),)) for array in (*effects.reads, *written)}
    reads = [array for array in effects.reads if array not in cursors]
    if any(cx.overlaps(views[a], views[b]) for a in written for b in reads):
        _run_in_order(cx, cx.site)
    counter = _AppendCounter(cx, loop, written)

    def iteration(*indices: Value) -> list[Value]:
        counter.tallies = {cursor: build.alloc(I64, (), zeroed=True) for cursor in cursors}
        counter.inline(loop.body, indices)
        return [build.load(tally, ()) for tally in counter.tallies.values()]

    return build.parallel(loop.extents, iteration, [(ops.add, build.i64(0))] * len(cursors))


class _AppendCounter(Rewriter):
    """Copies an iteration, with a private tally for each cursor and no effect outside it."""

    def __init__(self, cx: Tracer, loop: nodes.Parallel, written: set[Value]) -> None:
        super().__init__()
        self.tallies: dict[Value, Value] = {}
        self.dropped: set[Op] = set()
        for op in walk(loop.body.ops):
            if isinstance(op, nodes.Print) or (isinstance(op, nodes.Write) and op.array in written):
                self.dropped.add(op)
                continue
            passes_on = not isinstance(op, nodes.Dim) and not written.isdisjoint(op.operands)
            if passes_on or (isinstance(op, nodes.Call) and outward_effects([op]).prints):
                _run_in_order(cx, cx.site)
            if any(not written.isdisjoint(block.yields) for block in op.blocks):
                _run_in_order(cx, cx.site)

    def rewrite(self, op: Op) -> Sequence[Value]:
        self.mapping.update(self.tallies)
        return () if op in self.dropped else self.copy(op)
