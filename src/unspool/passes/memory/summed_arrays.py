"""Gives a float32 sum over launches the form that blocking knows: additions to an outer array."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from unspool.analysis.dependence import Dependences
from unspool.analysis.hot_additions import launches
from unspool.analysis.replays import Replays
from unspool.ir import build, nodes, ops
from unspool.ir.core import Apply, Block, Const, Function, Op, Value, at, collect, emit
from unspool.ir.traverse import captures, edited, uses, walk
from unspool.ir.types import F32
from unspool.passes.editing import in_bounds, load_or_zero


def hoist_summed_views(function: Function) -> Function:
    """Reshape a float32 array before the launches that add to it, which can then be blocked.

    A loop with no trips has not checked the lengths. So nothing may speculate after this.
    """
    added_to = (array for op in walk(function.body.ops) for array in op.effects().adds)
    summed = {array for array in added_to if array.array.element is F32}

    def change(op: Op) -> list[Op] | None:
        if not isinstance(op, nodes.Loop) or not launches(op):
            return None
        inner = edited(op.body.ops, change)
        varying = {*op.body.params, *(result for each in inner for result in each.results)}
        views = [
            each
            for each in inner
            if isinstance(each, nodes.Reshape)
            and each.result in summed
            and varying.isdisjoint(each.operands)
        ]
        moved.extend(views)
        body = replace(op.body, ops=tuple(each for each in inner if each not in views))
        return [*views, replace(op, blocks=(body,))]

    moved: list[Op] = []
    body = replace(function.body, ops=edited(function.body.ops, change))
    return replace(function, body=body) if moved else function


class _Rebinding(NamedTuple):
    """The operations of `total = total + term`, where `total` is an array that a loop carries."""

    alloc: nodes.Alloc
    load: nodes.Load
    addition: Apply
    store: nodes.Store


def sum_in_place(function: Function) -> Function:
    """Add to one copy of an array, in place of making a new array on each trip.

    loop(a = a0):                                   b = copy(a0)
        b = alloc                            ->     loop: parallel i: b[i] += f(i)
        parallel i: b[i] = a[i] + f(i)              a = b if trips > 0 else a0
        a = b
    """
    known = Dependences(function)
    replays = Replays(function, known)

    def may_copy(loop: nodes.Loop, carry: nodes.Carry) -> bool:
        footprint = known.footprint(loop)
        if any(footprint.reaches(v, carry.init) for v in footprint.written if v is not carry.next):
            return False
        # A replay that reads the sum on the way would round it differently.
        return not (function.checkpointed and replays.must_repeat(loop, carry.next))

    def change(op: Op) -> Sequence[Op] | None:
        if not isinstance(op, nodes.Loop) or not launches(op):
            return None
        loop = replace(op, blocks=(replace(op.body, ops=edited(op.body.ops, change)),))
        used = Counter(uses(loop))
        sums = {
            carry: rebinding
            for carry in loop.carries
            if (rebinding := _rebinding(loop, carry, used)) and may_copy(op, carry)
        }
        found.extend(sums)
        with collect() as emitted, at(op.location):
            _emit_in_place(loop, sums)
        return emitted

    found: list[nodes.Carry] = []
    body = replace(function.body, ops=edited(function.body.ops, change))
    return replace(function, body=body) if found else function


def _rebinding(loop: nodes.Loop, carry: nodes.Carry, used: Counter[Value]) -> _Rebinding | None:
    old, new = carry.param, carry.next
    if not (old.is_array and old.array.element is F32 and old.type == new.type == carry.init.type):
        return None
    # The old array is only loaded, and the new one only stored to and yielded.
    if old.array.gradient or (used[old], used[new]) != (1, 2):
        return None
    alloc = next((op for op in loop.body.ops if new in op.results), None)
    if not isinstance(alloc, nodes.Alloc):
        return None
    if not set(captures([alloc])) <= set(captures([loop])):
        return None
    for kernel in loop.body.ops:
        if not isinstance(kernel, nodes.Parallel) or not _same(kernel.extents, alloc.operands):
            continue
        own = {
            op.array: op
            for op in kernel.body.ops
            if isinstance(op, nodes.Access) and _same(op.indices, kernel.counters)
        }
        load, store = own.get(old), own.get(new)
        if not (isinstance(load, nodes.Load) and isinstance(store, nodes.Store)):
            continue
        addition = next((op for op in kernel.body.ops if store.value in op.results), None)
        if not isinstance(addition, Apply) or (used[load.result], used[store.value]) != (1, 1):
            continue
        places = {ops.add: 2, ops.sub: 1}.get(addition.primitive, 0)
        if any(operand is load.result for operand in addition.operands[:places]):
            return _Rebinding(alloc, load, addition, store)
    return None


def _same(first: Sequence[Value], second: Sequence[Value]) -> bool:
    return len(first) == len(second) and all(a is b for a, b in zip(first, second, strict=True))


def _emit_in_place(loop: nodes.Loop, sums: Mapping[nodes.Carry, _Rebinding]) -> None:
    changes: dict[Op, Sequence[Op]] = {}
    for carry, (alloc, load, addition, store) in sums.items():
        _emit_copy(alloc, carry.init)
        with collect() as added, at(store.location):
            (term,) = (operand for operand in addition.operands if operand is not load.result)
            build.add_to(
                alloc.result, store.indices, -term if addition.primitive is ops.sub else term
            )
        changes |= {alloc: (), load: (), addition: (), store: added}
    summed = {carry.param for carry in sums}
    kept = [k for k, param in enumerate(loop.body.params) if param not in summed]

    def rest(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(values[k] for k in kept)

    body = loop.body
    body = replace(
        body, params=rest(body.params), ops=edited(body.ops, changes.get), yields=rest(body.yields)
    )
    emit(replace(loop, operands=rest(loop.operands), blocks=(body,), results=rest(loop.results)))
    for carry in sums:
        arms = Block((), (), (carry.next,)), Block((), (), (carry.init,))
        emit(nodes.If(operands=(loop.trips > 0,), blocks=arms, results=(carry.result,)))


def _emit_copy(alloc: nodes.Alloc, source: Value) -> None:
    """The loop has yet to check that the lengths agree."""

    def copy(*indices: Value) -> None:
        build.store(
            alloc.result, indices, load_or_zero(in_bounds(source, indices), source, indices)
        )

    emit(
        replace(
            alloc,
            operands=tuple(
                n if isinstance(n, Const) else ops.maximum(n, 0) for n in alloc.operands
            ),
        )
    )
    build.parallel(alloc.operands, copy)
