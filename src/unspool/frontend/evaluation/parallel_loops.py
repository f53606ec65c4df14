"""Loops over `parallel`, and the reductions that their iterations make of outer variables."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from unspool.analysis.updates import Updates
from unspool.frontend import library
from unspool.frontend.evaluation.arg_reductions import ArgReduction, live_payload
from unspool.frontend.evaluation.races import refuse_races
from unspool.frontend.flow import merging, paths
from unspool.frontend.semantics.iteration import ParallelRange
from unspool.frontend.symbolic.assumptions import Need
from unspool.frontend.symbolic.lists import is_dynamic
from unspool.frontend.symbolic.values import (
    UNBOUND,
    Absent,
    Invalid,
    Key,
    Lazy,
    Number,
    Object,
    Shared,
    clock,
    expect,
    integer,
)
from unspool.frontend.symbolic.views import View
from unspool.frontend.syntax import scopes
from unspool.frontend.syntax.extremes import KeptExtreme, kept_extremes
from unspool.frontend.variables import list_sites, objects
from unspool.frontend.variables.reductions import (
    SumOfArrays,
    contribution,
    not_a_reduction,
    private_to_iteration,
)
from unspool.frontend.variables.state import Exit, Path, Tracer
from unspool.ir import build, nodes, ops
from unspool.ir.build import Values
from unspool.ir.core import Apply, Block, Const, Primitive, Value, collect, emit, emit_all
from unspool.ir.types import I64


@dataclass(frozen=True)
class _Reduction:
    combiner: Primitive
    init: Value
    term: Number


class _Counter:
    """An outer int that iterations read as well as update. It is in memory while the loop runs."""

    def __init__(self, cx: Tracer, key: Key, outer: Object) -> None:
        self.first = expect(Number, objects.ready(cx, outer))
        self.variable = Shared(key, self.first, cx.site)
        self.cell = build.alloc(I64, (), name=key[1])
        build.store(self.cell, (), build.cast(self.first.value, I64))

    def read(self) -> Number:
        return Number(build.cast(build.load(self.cell, ()), self.first.type), self.first.weak)

    def write_back(self, cx: Tracer, iteration: Path) -> None:
        end = merging.content(iteration, self.variable.key)
        if isinstance(end, Number) and end.type.is_integer:
            with collect(iteration.ops):
                build.store(self.cell, (), build.cast(end.value, I64))
        updates = Updates(Block((), tuple(iteration.ops), ()))
        if not any(op.array is self.cell for op in updates.formal):
            raise not_a_reduction(cx, self.variable)


def run_parallel(cx: Tracer, node: ast.For, grid: ParallelRange) -> None:
    start, site, known = cx.path, cx.frame.site, len(cx.definitions)
    try:
        _run(cx, node, grid)
    except SumOfArrays as found:
        outer = merging.content(start, found.key)
        if isinstance(outer, Shared):
            raise  # An enclosing parallel loop shares it too.
        cx.path, cx.frame.site = start, site
        cx.store(found.key, _spread(cx, outer, found, set(list(cx.definitions)[:known])))
        run_parallel(cx, node, grid)


def _spread(cx: Tracer, outer: Object, found: SumOfArrays, earlier: set[Value]) -> Object:
    """`outer` as an array that is shaped like the terms."""

    def before_loop(length: Value) -> Value:
        op = cx.definitions.get(length)
        if isinstance(length, Const) or length in earlier or length in cx.parameters:
            return length
        if not isinstance(op, Apply):
            reason = f"the arrays that this loop adds to `{found.key[1]}` can differ in size"
            raise cx.error(reason, "start the sum from `np.zeros`")
        return op.primitive(*map(before_loop, op.operands), to=length.scalar)

    element = found.term.element
    zeros = Lazy(list(map(before_loop, found.term.shape)), element, lambda _: build.zero(element))
    return merging.for_each_option(
        cx,
        [outer],
        lambda one: (
            one[0] if isinstance(one[0], View) else cx.force(cx.call(np.add, one[0], zeros))
        ),
    )


def _extremes(cx: Tracer, node: ast.For) -> list[KeptExtreme]:
    scope = cx.frame.scope
    return [
        extreme
        for extreme in kept_extremes(node)
        if {extreme.name, *extreme.payload} <= scope.locals - scope.captured
        and isinstance(merging.content(cx.path, (cx.frame, extreme.name)), Number)
    ]


def _run(cx: Tracer, node: ast.For, grid: ParallelRange) -> None:
    start, frame = cx.path, cx.frame
    facts = frame.scope.loops[node]
    cx.leave(Exit.NONE, facts.between)
    rebound = scopes.rebound([node.target, *node.body])
    keys: list[Key] = [
        key
        for key in ((frame, name) for name in sorted(facts.assigned & frame.scope.locals))
        if key[1] in rebound or not _is_updated_in_place(cx, merging.content(start, key))
    ]
    for key in keys:
        if key[1] not in rebound and isinstance(outer := merging.content(start, key), Invalid):
            outer.refuse()
    extremes, birth = _extremes(cx, node), next(clock)
    own: dict[Key, Object] = {}  # What each iteration starts with, and then has to itself.
    for extreme in extremes:
        own[frame, extreme.name] = merging.content(start, (frame, extreme.name))
        own |= {(frame, name): UNBOUND for name in sorted(extreme.payload)}
    keys, arg_reductions = [key for key in keys if key not in own], []
    with cx.iteration():
        indices = tuple(Value(I64) for _ in grid.ranges)
        extents = [axis.count for axis in grid.ranges]
        counters: dict[Key, _Counter] = {}
        root = _iteration(cx, node, grid, indices, start, keys, counters, own)
        cx.path = start
        reductions: dict[Key, _Reduction] = {}
        for extreme in extremes:
            if live_payload(cx, extreme, root):
                arg_reductions.append(ArgReduction(cx, extreme, root, birth, indices, extents))
            else:
                key = (frame, extreme.name)
                term = expect(Number, merging.content(root, key))
                init = library.convert(expect(Number, own[key]), term.type)
                combiner = ops.minimum if extreme.is_minimum else ops.maximum
                reductions[key] = _Reduction(combiner, init, term)
        for key in keys:
            outer, end = merging.content(start, key), merging.content(root, key)
            if key in counters:
                counters[key].write_back(cx, root)
            elif isinstance(end, Shared) and end.combiner is not None:
                reductions[key] = _reduction(cx, key, outer, end)
            elif not (isinstance(end, Shared) and end.key == key):
                invalid = isinstance(end, Invalid) and isinstance(outer, Number | Shared)
                cx.store(key, end if invalid else private_to_iteration(cx, key[1], cx.location))
        body = Block(indices, tuple(root.ops), tuple(r.term.value for r in reductions.values()))
        refuse_races(cx, body, extents)
        results = _emit(body, extents, list(reductions.values()))
    for arg_reduction in arg_reductions:
        arg_reduction.finish()
    for key, counter in counters.items():
        cx.store(key, counter.read())
    for (key, reduction), result in zip(reductions.items(), results, strict=True):
        outer, total = merging.content(start, key), Number(result, reduction.term.weak)
        if isinstance(outer, Shared):  # The enclosing parallel loop goes on reducing it.
            cx.store(key, replace(outer, combiner=reduction.combiner, term=total))
        else:
            cx.store(key, total)


def _is_updated_in_place(cx: Tracer, outer: Object) -> bool:
    if isinstance(outer, list):
        list_sites.make_dynamic(cx, outer)
    return isinstance(outer, View) or is_dynamic(outer)


def _at_entry(cx: Tracer, key: Key, outer: Object) -> Object:
    """The value, at the start of an iteration, of a variable that the loop assigns."""
    if isinstance(outer, Absent | Invalid):
        return UNBOUND
    return Shared(key, outer.outer if isinstance(outer, Shared) else outer, cx.site)


def _iteration(
    cx: Tracer,
    node: ast.For,
    grid: ParallelRange,
    indices: Values,
    start: Path,
    keys: list[Key],
    counters: dict[Key, _Counter],
    own: Mapping[Key, Object],
) -> Path:
    """Trace the body. Variables that it turns out to assign through calls are added to `keys`."""

    def body() -> None:
        seen = [axis.at(index) for axis, index in zip(grid.ranges, indices, strict=True)]
        cx.parallels.update(zip(indices, seen, strict=True))
        numbers = tuple(map(integer, seen))
        for key, counter in counters.items():
            cx.store(key, counter.read())
        cx.bind(node.target, numbers if grid.gives_tuples else numbers[0])
        cx.run(node.body)

    while True:
        for key in keys:
            if key not in counters and cx.assumptions.has(Need.COUNTER, (cx.site, key[1])):
                counters[key] = _Counter(cx, key, merging.content(start, key))
        head = start.variables | {
            key: _at_entry(cx, key, merging.content(start, key)) for key in keys
        }
        root = cx.new_path(head | dict(own))
        cx.loops.append(birth := next(clock))
        cx.grids.append((birth, cx.site))
        try:
            cx.follow(root, body)
        finally:
            cx.loops.pop()
            cx.grids.pop()
        for cx.path in paths.leaves(root):
            cx.leave(Exit.NONE, cx.frame.scope.loops[node].between)
        changed = merging.changed_keys(head, paths.leaves(root), birth)
        others = [key for key in changed if key not in keys and key not in own]
        if not others:
            merging.gather(cx, root)
            return root
        for key in others:
            if isinstance(outer := merging.content(start, key), list):
                list_sites.make_dynamic(cx, outer)
        keys += others


def _reduction(cx: Tracer, key: Key, outer: Object, end: Shared) -> _Reduction:
    assert end.combiner is not None and end.term is not None
    if end.key != key or (isinstance(outer, Shared) and outer.combiner not in (None, end.combiner)):
        raise not_a_reduction(cx, end)
    if isinstance(outer, Shared):
        if outer.key != key:
            raise not_a_reduction(cx, outer)
        outer = contribution(outer, end.combiner)
    return _Reduction(end.combiner, library.convert(expect(Number, outer), end.term.type), end.term)


def _emit(body: Block, extents: Sequence[Value], reductions: Sequence[_Reduction]) -> Values:
    inits = tuple(reduction.init for reduction in reductions)
    combiners = tuple(reduction.combiner for reduction in reductions)
    if not extents:
        emit_all(body.ops)
        return tuple(f(a, b) for f, a, b in zip(combiners, inits, body.yields, strict=True))
    operands, results = (*extents, *inits), build.fresh(inits)
    loop = nodes.Parallel(operands=operands, blocks=(body,), results=results, reductions=combiners)
    emit(replace(loop, unproven=True))
    return results
