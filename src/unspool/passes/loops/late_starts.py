"""Regularises a float32 sum that starts as `None`, or as a number that arrays are added to.

Its loop carries a tag and a placeholder, and the first term replaces the placeholder. So does the
loop of `sum(arrays)`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from unspool.analysis.dataflow import DataFlow, underlying
from unspool.analysis.first_terms import are_first_terms
from unspool.analysis.lengths import Axis, Lengths
from unspool.analysis.reductions import RunningSums
from unspool.ir import build, nodes, ops
from unspool.ir.core import Block, Function, Op, Value, at, collect, const, emit, is_const
from unspool.ir.traverse import definitions, edited, walk
from unspool.ir.types import F32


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
