"""Privatisation of float32 atomics: copies of a small array keep long sums accurate.

Atomics add one term at a time: a million like terms in one element come out 1% off.

    parallel(n): a[k] += v    ->    parallel(n): copies[(i >> 7) % count, k] += v
                                    parallel(a.shape): a[e] += sum(copies[:, e])

The host chooses `count` from the sizes. If that is 1, `copies` is `a` and nothing is summed.
Copies cannot help a large array, or terms that come from few iterations: `cascade` does.

A group that gathers a scatter in a cache keeps to one copy. The cascade then sees to the accuracy
of its terms, and the copies to that of the groups' totals, which may all arrive at once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from unspool.analysis.affine import Affines, before_wrapping
from unspool.analysis.aliases import Aliases
from unspool.analysis.dependence import Dependences
from unspool.analysis.hot_additions import (
    estimated_terms,
    float32_additions,
    hot_additions,
    launches,
)
from unspool.backends.gpu.kernel import Features, ThreadIndex
from unspool.backends.gpu.lower.cascade import (
    Cascade,
    LocalCascade,
    SharedCascade,
    allocate_keys,
    sample,
)
from unspool.backends.gpu.lower.contention import scatters, shared_additions
from unspool.ir import build, nodes, ops
from unspool.ir.build import Values
from unspool.ir.core import Function, Op, Value, at, collect, emit
from unspool.ir.traverse import definitions, edited, walk
from unspool.ir.types import F32, I64

_NEIGHBOUR_BITS = 7  # So many iterations in a row, as a power of two, share a copy.
_COUNTS = (16, 128, 1024, 8192, 65536)
_COUNTS_FOR_GROUPS = _COUNTS[:2]
_MOST_ELEMENTS = 2**20  # Of all copies together.
_SUMMED_IN_TURN = 256
_UNKNOWN_TRIPS = 256


def shard_sums(function: Function, features: Features) -> Function:
    changed = edited(function.body.ops, _Sharder(function, features).change)
    return replace(function, body=replace(function.body, ops=changed))


class _Sharder:
    def __init__(self, function: Function, features: Features) -> None:
        self.known, self.features = Dependences(function), features
        self.params = function.body.params
        self.hot = hot_additions(function, self.known)
        self.around = dict(float32_additions(function.body.ops))
        self.regions: dict[Op, dict[Value, None]] = defaultdict(dict)  # Each with its arrays.
        for addition, region in self.hot.items():
            self.regions[region][addition.operands[0]] = None
        self.definitions = definitions(function.body.ops)
        self.last_additions: dict[Op, Op] = {}  # For each, the last float32 one of its block.
        for block in (function.body, *(b for op in walk(function.body.ops) for b in op.blocks)):
            additions = [op for op in block.ops if op in self.around]
            self.last_additions |= {op: additions[-1] for op in additions}
        self.unsampled: dict[Op, dict[Cascade, list[Values]]] = defaultdict(
            lambda: defaultdict(list)
        )
        self.outer: list[nodes.Repeat] = []  # The loops around the operation being changed.
        self.places: dict[Value, tuple[Value, Value]] = {}  # The copies, and which to add to.
        self.cascades: dict[tuple[nodes.Repeat, Value], Cascade] = {}  # By region and array.

    def change(self, op: Op) -> Sequence[Op] | None:
        if not isinstance(op, nodes.AddTo | nodes.Repeat):
            return None
        with collect() as emitted, at(op.location):
            if isinstance(op, nodes.AddTo):
                self.addition(op)
            else:
                self.loop(op)
        return emitted

    def addition(self, op: nodes.AddTo) -> None:
        place = self.places.get(op.array, (op.array,))
        emit(replace(op, operands=(*place, *op.operands[1:])))
        if op in self.hot and (cascade := self.cascades.get((self.hot[op], op.array))):
            self.unsampled[self.last_additions[op]][cascade].append((*place, *op.indices))
        if op in self.unsampled:  # Additions that follow each other can share their work.
            sample(self.unsampled.pop(op), self.around[op])

    def loop(self, loop: nodes.Repeat) -> None:
        cached = self.cached(loop)
        copies = _copies_for(loop, self.known, cached) if isinstance(loop, nodes.Parallel) else {}
        cascades = {
            (loop, array): cascade
            for array in self.regions[loop]
            if (
                cascade := self.cascade(loop, array, None if array in cached else copies.get(array))
            )
        }
        if isinstance(loop, nodes.Parallel):
            for array, held in copies.items():
                if cascade := self.uniform_cascade(loop, array, held):
                    cascades[loop, array] = cascade
        allocate_keys(cascades.values())
        self.cascades |= cascades
        for each in reversed(cascades.values()) if launches(loop) else ():
            is_argument = not self.known.aliases.roots(each.array).isdisjoint(self.params)
            if is_argument and isinstance(each, SharedCascade):
                each.stand_by()
        with collect() as prologue:
            if isinstance(loop, nodes.Parallel) and copies:
                self.places = _places(loop, copies, cached)
        self.outer.append(loop)
        body = replace(loop.body, ops=(*prologue, *edited(loop.body.ops, self.change)))
        self.outer.pop()
        emit(replace(loop, blocks=(body,)))
        if copies:
            self.places = {}
        for array, held in copies.items():
            _merge(array, held)
        for cascade in cascades.values():
            cascade.add_back()

    def cached(self, loop: nodes.Repeat) -> set[Value]:
        """The arrays whose terms its groups gather, and a cascade samples."""
        if not (self.features.caches and isinstance(loop, nodes.Parallel)):
            return set()
        arrays = (each.array for each in scatters(loop, self.known.forms, self.known.aliases))
        accesses = self.known.footprint(loop).accesses
        return {array for array in arrays if all(op in self.hot for op in accesses[array])}

    def cascade(self, loop: nodes.Repeat, array: Value, copies: Value | None) -> Cascade | None:
        """A thread has room for the totals of its own arrays only."""
        thread = next((op for op in self.outer if not launches(op)), None)
        made = self.definitions.get(array)
        if thread is None:
            terms = estimated_terms(loop, array, _UNKNOWN_TRIPS)
            depth = terms if copies is None else terms // build.dim(copies, 0)
            return SharedCascade(array, terms, depth)
        if array in self.known.footprint(thread).inside and isinstance(made, nodes.Alloc):
            return LocalCascade(array, made.operands, estimated_terms(loop, array, _UNKNOWN_TRIPS))
        return None

    def uniform_cascade(self, loop: nodes.Parallel, array: Value, copies: Value) -> Cascade | None:
        """For additions that ignore an index of the loop, if there are too few copies for them."""
        additions = self.known.footprint(loop).accesses[array]
        if not self.hot.keys().isdisjoint(additions):
            return None
        ignored = {
            index: ops.maximum(extent, 0)
            for index, extent in zip(loop.body.params, loop.extents, strict=True)
            if any(self.ignores(addition, index) for addition in additions)
        }
        if not ignored:
            return None
        self.hot.update(dict.fromkeys(additions, loop))
        terms = estimated_terms(loop, array, _UNKNOWN_TRIPS)
        depth = build.product(list(ignored.values())) // build.dim(copies, 0)
        return SharedCascade(array, terms, depth)

    def ignores(self, op: nodes.Access, index: Value) -> bool:
        written = (before_wrapping(each, self.definitions)[0] for each in op.indices)
        return not any(self.known.forms[each].factor(index) for each in written)


def _copies_for(
    loop: nodes.Parallel, known: Dependences, cached: Collection[Value]
) -> dict[Value, Value]:
    if not (arrays := _only_added_to(loop, known.aliases, known.forms)):
        return {}
    iterations = build.product([ops.maximum(extent, 0) for extent in loop.extents])
    return {
        array: _copies(array, iterations, _COUNTS_FOR_GROUPS if array in cached else _COUNTS)
        for array in arrays
    }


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


def _copies(array: Value, iterations: Value, counts: Sequence[int]) -> Value:
    """Clearing and summing them costs less than the loop does."""
    lengths = build.shape(array)
    size = ops.maximum(build.product(lengths), 1)
    type = replace(array.array, shape=(None, *array.array.shape))
    room = ops.minimum(iterations // ops.maximum(size, 2**_NEIGHBOUR_BITS), _MOST_ELEMENTS // size)

    def many() -> list[Value]:
        count = build.i64(counts[0])
        for larger in counts[1:]:
            count = ops.select(room >= larger, larger, count)
        options = {"zeroed": True, "gradient": type.gradient}
        return [build.retype(build.alloc(F32, (count, *lengths), name=array.name, **options), type)]

    def one() -> list[Value]:
        return [build.retype(build.reshape(array, (1, *lengths)), type)]

    return build.if_(room >= counts[0], many, one)[0]


def _places(
    loop: nodes.Parallel, copies: Mapping[Value, Value], cached: Collection[Value]
) -> dict[Value, tuple[Value, Value]]:
    flat, *indices = loop.body.params
    for index, extent in zip(indices, loop.extents[1:], strict=True):
        flat = flat * extent + index
    places = {}
    for array, held in copies.items():
        number = emit(ThreadIndex(results=(Value(I64),))).result if array in cached else flat
        places[array] = held, (number >> _NEIGHBOUR_BITS) & (build.dim(held, 0) - 1)
    return places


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
