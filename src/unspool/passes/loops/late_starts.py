"""Regularises a float32 sum whose first trip differs from the others.

If it starts as `None`, or as a number that arrays are added to, its loop carries a tag and a
placeholder, which the first term replaces. So does the loop of `sum(arrays)`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from unspool.analysis.dataflow import DataFlow, underlying
from unspool.analysis.first_terms import are_first_terms
from unspool.analysis.lengths import Axis, Lengths
from unspool.analysis.reductions import RunningSums
from unspool.ir import build, nodes, ops
from unspool.ir.build import Values
from unspool.ir.core import (
    FALSE,
    Apply,
    Block,
    Const,
    Function,
    Op,
    Value,
    at,
    collect,
    const,
    emit,
    is_const,
)
from unspool.ir.traverse import Rewriter, definitions, edited, walk
from unspool.ir.types import BOOL, F32
from unspool.passes.editing import edit


def add_first_terms(function: Function) -> Function:
    """Add the first term of a scalar to its placeholder, which is -0.0. Then it is a plain sum.

    s = x if is_first else s + x   ->   s = s + x if is_first else s + x
    """
    starts: dict[Block, dict[int, Value]] = {}
    for loop in (op for op in walk(function.body.ops) if isinstance(op, nodes.Loop)):
        for carry in loop.carries:
            if carry.init is const(F32, -0.0):
                for arm, place, total in _late_starts(loop, carry):
                    starts.setdefault(arm, {})[place] = total

    def change(op: Op) -> list[Op] | None:
        if not any(arm in starts for arm in op.blocks):
            return None
        with at(op.location):
            return [replace(op, blocks=tuple(added(b, starts.get(b, {})) for b in op.blocks))]

    def added(arm: Block, totals: Mapping[int, Value]) -> Block:
        with collect() as sums:
            yields = tuple(totals[k] + v if k in totals else v for k, v in enumerate(arm.yields))
        return Block((), (*edited(arm.ops, change), *sums), yields)

    if not starts:
        return function
    return replace(function, body=replace(function.body, ops=edited(function.body.ops, change)))


def _late_starts(loop: nodes.Loop, carry: nodes.Carry) -> list[tuple[Block, int, Value]]:
    """Each arm that yields a first term, its place there, and the variable as the trip found it."""
    path = RunningSums(loop).path(carry)
    additions: list[Op] = []

    def search(block: Block, total: Value) -> Iterator[tuple[Block, int, Value]]:
        for op in block.ops:
            places = [k for k, result in enumerate(op.results) if result in path]
            if isinstance(op, nodes.If):
                for arm in op.blocks:
                    yield from ((arm, k, total) for k in places if arm.yields[k] not in path)
                    yield from search(arm, total)
            elif isinstance(op, nodes.Loop) and places:
                yield from search(op.body, op.body.params[places[0]])
            elif places:
                additions.append(op)

    inner = (c for op in walk(loop.body.ops) if isinstance(op, nodes.Loop) for c in op.carries)
    if any(c.result in path and not path.issuperset((c.init, c.next)) for c in inner):
        return []
    found = list(search(loop.body, carry.param))
    return found if are_first_terms({arm for arm, _, _ in found}, loop, additions) else []


def size_placeholders(function: Function) -> Function:
    """Give an empty placeholder the lengths of the arrays that follow it, which are then known.

    loop(a = alloc(0)): ...; a = alloc(n)   ->   loop(a = alloc(n)): ...; a = alloc(n)
    """
    graph = DataFlow(function.body.ops)
    dims = (op for op in graph.ops if isinstance(op, nodes.Dim))
    measured = {handle for op in dims for handle in graph.behind(op.operands[0])}
    empty = {
        op.result: op
        for op in graph.ops
        if isinstance(op, nodes.Alloc) and op.placeholder and op.result in measured
        if op.result.array.element is F32 and 0 in op.result.array.shape
    }
    if not empty:
        return function
    lengths, inside = Lengths(function), definitions(function.body.ops)

    def sized(init: Value, param: Value) -> Value:
        if (blank := empty.get(underlying(init, inside))) is None:
            return init
        sizes = []
        for axis in range(param.array.rank):
            origin = next((o for o in lengths.origins(Axis(param, axis)) if not _is_zero(o)), None)
            if origin is None:
                return init
            sizes.append(build.dim(*origin) if isinstance(origin, Axis) else ops.maximum(origin, 0))
        array = Value(replace(init.array, strided=False))
        emit(replace(blank, operands=tuple(sizes), results=(array,)))
        return build.retype(array, init.array)

    def change(op: Op) -> list[Op] | None:
        if not isinstance(op, nodes.Loop):
            return None
        with collect() as code, at(op.location):
            operands = tuple(map(sized, op.operands, op.body.params))
        body = replace(op.body, ops=edited(op.body.ops, change))
        return [*code, replace(op, operands=operands, blocks=(body,))]

    return replace(function, body=replace(function.body, ops=edited(function.body.ops, change)))


def _is_zero(origin: Value | Axis) -> bool:
    return isinstance(origin, Value) and is_const(origin, 0)


def peel_first_trips(function: Function) -> Function:
    """Loop peeling, where an array starts as a view, or under a test for the first trip.

    loop(n, a = v) k: f(k, a)   ->   if n > 0: loop(n - 1, a = f(0, v)) k: f(k + 1, a)
    """
    found = {op for op in walk(function.body.ops) if isinstance(op, nodes.Loop) and _settles(op)}
    innermost = {loop for loop in found if found.isdisjoint(walk(loop.body.ops))}

    def change(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, nodes.Loop) or op not in innermost:
            return None

        def trip(k: Value, *carried: Value) -> Values:
            return Rewriter().inline(op.body, (k, *carried))[1:]

        def trips() -> Values:
            first = trip(build.i64(0), *op.operands[1:])
            return (op.limit, *build.for_(op.limit - 1, first, lambda k, *v: trip(k + 1, *v)))

        return build.if_(op.limit > 0, trips, lambda: (build.i64(0), *op.operands[1:]))

    return edit(function, change)


def _settles(loop: nodes.Loop) -> bool:
    """Whether it loads from a float32 array variable, and something holds from the second trip."""
    arrays = {v for v in loop.body.params if v.is_array and v.array.element is F32}
    if loop.stop is not FALSE or loop.descending or not arrays:
        return False
    code = list(walk(loop.body.ops))
    compared = (op.operands for op in code if isinstance(op, Apply) and op.result.type is BOOL)
    return any(isinstance(op, nodes.Load) and op.array in arrays for op in code) and (
        any(isinstance(c.next, Const) and c.next is not c.init for c in loop.carries)
        or any(set(sides) == {loop.counter, build.i64(0)} for sides in compared)
    )
