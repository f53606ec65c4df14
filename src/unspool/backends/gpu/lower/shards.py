"""Privatisation of float32 atomics: copies of a small array keep long sums accurate.

Atomics add one term at a time: a million like terms in one element come out 1% off.

    parallel(n): a[k] += v    ->    parallel(n): copies[(i >> 7) % count, k] += v
                                    parallel(a.shape): a[e] += sum(copies[:, e])

The host chooses `count` from the sizes. If that is 1, `copies` is `a` and nothing is summed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from unspool.analysis.affine import Affines
from unspool.analysis.aliases import Aliases
from unspool.backends.gpu.lower.contention import shared_additions
from unspool.ir import build, nodes, ops
from unspool.ir.core import Function, Op, Value, at, collect
from unspool.ir.traverse import edited, walk
from unspool.ir.types import F32

_NEIGHBOUR_BITS = 7  # So many iterations in a row, as a power of two, share a copy.
_COUNTS = (16, 128, 1024, 8192, 65536)
_MOST_ELEMENTS = 2**20  # Of all copies together.
_SUMMED_IN_TURN = 256


def shard_sums(function: Function) -> Function:
    aliases, forms = Aliases(function), Affines(function)

    def change(op: Op) -> Sequence[Op] | None:
        if not isinstance(op, nodes.Parallel):
            return None
        arrays = _only_added_to(op, aliases, forms)
        if not arrays:
            return [op]
        with collect() as before, at(op.location):
            iterations = build.product([ops.maximum(extent, 0) for extent in op.extents])
            copies = {array: _copies(array, iterations) for array in arrays}
        with collect() as after, at(op.location):
            for array in arrays:
                _merge(array, copies[array])
        return [*before, _redirected(op, copies), *after]

    return replace(function, body=replace(function.body, ops=edited(function.body.ops, change)))


def _only_added_to(loop: nodes.Parallel, aliases: Aliases, forms: Affines) -> list[Value]:
    inside = list(walk(loop.body.ops))
    local = {result for op in inside for result in op.results}
    accesses = (op for op in inside if isinstance(op, nodes.Access))
    others = {op.array for op in accesses if not isinstance(op, nodes.AddTo)}
    return [
        array
        for array in dict.fromkeys(op.array for op in shared_additions(loop, forms, aliases))
        if array.array.element is F32
        and not array.array.strided
        and array not in local
        and not any(aliases.may_alias(array, other) for other in others)
    ]


def _copies(array: Value, iterations: Value) -> Value:
    """Clearing and summing them costs less than the loop does."""
    lengths = build.shape(array)
    size = ops.maximum(build.product(lengths), 1)
    type = replace(array.array, shape=(None, *array.array.shape))
    room = ops.minimum(iterations // ops.maximum(size, 2**_NEIGHBOUR_BITS), _MOST_ELEMENTS // size)

    def many() -> list[Value]:
        count = build.i64(_COUNTS[0])
        for larger in _COUNTS[1:]:
            count = ops.select(room >= larger, larger, count)
        options = {"zeroed": True, "gradient": type.gradient}
        return [build.retype(build.alloc(F32, (count, *lengths), name=array.name, **options), type)]

    def one() -> list[Value]:
        return [build.retype(build.reshape(array, (1, *lengths)), type)]

    return build.if_(room >= _COUNTS[0], many, one)[0]


def _redirected(loop: nodes.Parallel, copies: Mapping[Value, Value]) -> Op:
    with collect() as prologue, at(loop.location):
        flat, *indices = loop.body.params
        for index, extent in zip(indices, loop.extents[1:], strict=True):
            flat = flat * extent + index
        group = flat >> _NEIGHBOUR_BITS
        chosen = {array: group & (build.dim(held, 0) - 1) for array, held in copies.items()}

    def change(op: Op) -> Sequence[Op] | None:
        if not isinstance(op, nodes.AddTo) or op.array not in copies:
            return None
        return [replace(op, operands=(copies[op.array], chosen[op.array], *op.operands[1:]))]

    body = replace(loop.body, ops=(*prologue, *edited(loop.body.ops, change)))
    return replace(loop, blocks=(body,))


def _merge(array: Value, copies: Value) -> None:
    count = build.dim(copies, 0)

    def batch(number: Value, *element: Value) -> None:
        def trip(k: Value, total: Value) -> list[Value]:
            return [total + build.load(copies, (number * _SUMMED_IN_TURN + k, *element))]

        (total,) = build.for_(ops.minimum(count, _SUMMED_IN_TURN), [build.zero(F32)], trip)
        build.add_to(array, element, total)

    def merge() -> None:
        build.parallel((ops.maximum(count // _SUMMED_IN_TURN, 1), *build.shape(array)), batch)

    build.if_(count > 1, merge)
