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
    Loops,
    estimated_terms,
    float32_additions,
    hot_additions,
    launches,
)
from unspool.backends.gpu.kernel import AtomicClaim, AtomicTake, Cleanup, Features, ThreadIndex
from unspool.backends.gpu.lower.cascade import (
    Cascade,
    Element,
    StandInCascade,
    allocate_keys,
    sample,
)
from unspool.backends.gpu.lower.contention import scatters, shared_additions
from unspool.ir import build, nodes, ops
from unspool.ir.core import Function, Op, Value, at, collect, emit
from unspool.ir.traverse import definitions, edited, walk
from unspool.ir.types import F32, I64
from unspool.passes.memory.draws import UNKNOWN_TRIPS
from unspool.passes.memory.listed_sums import list_sums, replayed_regions
from unspool.passes.memory.listed_totals import GpuOperations

_NEIGHBOUR_BITS = 7  # So many iterations in a row, as a power of two, share a copy.
_COUNTS = (16, 128, 1024, 8192, 65536)
_COUNTS_FOR_GROUPS = _COUNTS[:2]
_MOST_ELEMENTS = 2**20  # Of all copies together.
_SUMMED_IN_TURN = 256
_OPERATIONS = GpuOperations(
    clean_up=lambda extents, body: emit(Cleanup(operands=extents, blocks=(body,))),
    take=lambda *element: emit(AtomicTake(operands=element, results=(Value(F32),))).result,
    claim=lambda *operands: emit(AtomicClaim(operands=operands)),
)


def shard_sums(function: Function, features: Features, frugal: bool = False) -> Function:
    """If `frugal`, no kernel comes to need more buffers than it did."""
    function = _sample_inside_threads(function, frugal)
    changed = edited(function.body.ops, _Sharder(function, features, frugal).change)
    return replace(function, body=replace(function.body, ops=changed))


def _sample_inside_threads(function: Function, frugal: bool) -> Function:
    """A cascade needs a kernel after its region. These regions end while their thread goes on."""
    known = Dependences(function)
    around: dict[Op, Loops] = dict(float32_additions(function.body.ops))
    hot = hot_additions(function, known)
    regions = {
        op: region for op, region in hot.items() if not _ends_on_the_host(region, around[op])
    }
    regions |= replayed_regions(function, known)
    if frugal:  # Only an array that the thread makes has its totals in a buffer that is bound.
        regions = {
            op: region
            for op, region in regions.items()
            if op.operands[0] in known.footprint(_thread(around[op])).inside
        }
    return list_sums(function, regions, known, _OPERATIONS)


def _thread(around: Loops) -> nodes.Repeat:
    return next(loop for loop in around if not launches(loop))


def _ends_on_the_host(region: nodes.Repeat, around: Loops) -> bool:
    return launches(region) or region is _thread(around)


class _Sharder:
    def __init__(self, function: Function, features: Features, frugal: bool) -> None:
        self.known, self.features, self.frugal = Dependences(function), features, frugal
        self.params = function.body.params
        self.hot = hot_additions(function, self.known)
        self.scattered = set(self.hot)  # `arrays_of` adds others.
        self.around: dict[Op, Loops] = dict(float32_additions(function.body.ops))
        self.definitions = definitions(function.body.ops)
        self.regions: dict[nodes.Repeat, dict[Value, None]] = defaultdict(dict)  # With arrays.
        for addition, region in self.hot.items():
            if _ends_on_the_host(region, self.around[addition]):
                self.regions[region][addition.operands[0]] = None
        self.last_additions: dict[Op, Op] = {}  # For each, the last float32 one of its block.
        for block in (function.body, *(b for op in walk(function.body.ops) for b in op.blocks)):
            additions = [op for op in block.ops if op in self.around]
            self.last_additions |= {op: additions[-1] for op in additions}
        self.unsampled: dict[Op, dict[Cascade, list[Element]]] = defaultdict(dict)
        self.places: dict[Value, tuple[Value, Value]] = {}  # The copies, and which to add to.
        self.stand_ins: dict[Value, StandInCascade] = {}
        self.cascades: dict[tuple[nodes.Repeat, Value], Cascade] = {}  # By region and array.

    def is_argument(self, array: Value) -> bool:
        return not self.known.aliases.roots(array).isdisjoint(self.params)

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
        address: Sequence[Value] = (*self.places.get(op.array, (op.array,)), *op.indices)
        if op.array in self.stand_ins:
            address = self.stand_ins[op.array].address(op.indices)
        emit(replace(op, operands=(*address, op.value)))
        if op in self.hot and (cascade := self.cascades.get((self.hot[op], op.array))):
            elements = self.unsampled[self.last_additions[op]].setdefault(cascade, [])
            elements.append(Element(op.indices, address))
        if op in self.unsampled:  # Additions that follow each other can share their work.
            sample(self.unsampled.pop(op), self.around[op])

    def loop(self, loop: nodes.Repeat) -> None:
        reused = self.open_ahead(loop) if launches(loop) and not self.frugal else []
        self.open([(loop, array) for array in self.arrays_of(loop)])
        cascades = [each for (region, _), each in self.cascades.items() if region is loop]
        outer = self.stand_ins
        self.stand_ins = outer | {c.array: c for c in cascades if isinstance(c, StandInCascade)}
        copies = {array: _copies(array, count) for array, count in self.copy_counts(loop).items()}
        with collect() as prologue:
            if isinstance(loop, nodes.Parallel) and copies:
                self.places = _places(loop, copies, self.cached(loop))
        body = replace(loop.body, ops=(*prologue, *edited(loop.body.ops, self.change)))
        emit(replace(loop, blocks=(body,)))
        if copies:
            self.places = {}
        self.stand_ins = outer
        for array, held in copies.items():
            _merge(array, held)
        for cascade in cascades:
            cascade.add_back()
        for each in reused:
            each.stand_down()

    def open_ahead(self, steps: nodes.Repeat) -> list[Cascade]:
        """Give totals now to the arguments that inner regions sample, where their sizes are known.

        A standby for each step would cut the host's batches short.
        """
        inside, found = self.known.footprint(steps).inside, []
        for region in walk(steps.body.ops):
            if isinstance(region, nodes.Repeat) and region in self.regions:
                loops = (op for op in walk([region]) if isinstance(op, nodes.Repeat))
                counts = {n for loop in loops for n in loop.counts}
                if inside.isdisjoint(counts - self.known.footprint(region).inside):
                    arrays = (array for array in self.regions[region] if array not in inside)
                    found += [(region, array) for array in arrays if self.is_argument(array)]
        return self.open(found, ahead=True)

    def open(
        self, wanted: Sequence[tuple[nodes.Repeat, Value]], ahead: bool = False
    ) -> list[Cascade]:
        """Make the host's cascades for those of these regions and arrays that have none yet."""
        made = {key: self.cascade(*key) for key in wanted if key not in self.cascades}
        self.cascades |= made
        allocate_keys(made.values())
        for cascade in reversed(made.values()):
            cascade.is_reused = ahead
            # Its launch also parts a stand-in from earlier serial work, which binds the array.
            if self.is_argument(cascade.array) or self.frugal:
                cascade.stand_by()
        return list(made.values())

    def cascade(self, loop: nodes.Repeat, array: Value) -> Cascade:
        if self.frugal:
            return StandInCascade(array)
        depth = terms = estimated_terms(loop, array, UNKNOWN_TRIPS)
        if array not in self.regions.get(loop, ()):
            depth = build.product([ops.maximum(n, 0) for n in self.ignored_extents(loop, array)])
        if array in self.copied(loop) and array not in self.cached(loop):
            depth //= _copy_count(array, loop, _COUNTS)
        return Cascade(array, terms, depth)

    def arrays_of(self, loop: nodes.Repeat) -> list[Value]:
        """Additions that ignore an index of a kernel are sampled too, if it has too few copies."""
        arrays = list(self.regions.get(loop, ()))
        for array in self.copied(loop):
            additions = self.known.footprint(loop).accesses[array]
            if self.hot.keys().isdisjoint(additions) and self.ignored_extents(loop, array):
                self.hot.update(dict.fromkeys(additions, loop))
                arrays.append(array)
        return arrays

    def copied(self, loop: nodes.Repeat) -> list[Value]:
        if not isinstance(loop, nodes.Parallel):
            return []
        return _only_added_to(loop, self.known.aliases, self.known.forms)

    def copy_counts(self, loop: nodes.Repeat) -> dict[Value, Value]:
        cached = self.cached(loop)
        return {
            array: _copy_count(array, loop, _COUNTS_FOR_GROUPS if array in cached else _COUNTS)
            for array in self.copied(loop)
            if array not in self.stand_ins
        }

    def cached(self, loop: nodes.Repeat) -> set[Value]:
        """The arrays whose terms its groups gather, and a cascade samples."""
        if not (self.features.caches and isinstance(loop, nodes.Parallel)):
            return set()
        arrays = (each.array for each in scatters(loop, self.known.forms, self.known.aliases))
        accesses = self.known.footprint(loop).accesses
        return {array for array in arrays if self.scattered.issuperset(accesses[array])}

    def ignored_extents(self, loop: nodes.Repeat, array: Value) -> list[Value]:
        additions = self.known.footprint(loop).accesses[array]
        axes = zip(loop.counters, loop.counts, strict=True)
        return [n for index, n in axes if any(self.ignores(op, index) for op in additions)]

    def ignores(self, op: nodes.Access, index: Value) -> bool:
        written = (before_wrapping(each, self.definitions)[0] for each in op.indices)
        return not any(self.known.forms[each].factor(index) for each in written)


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


def _copy_count(array: Value, loop: nodes.Repeat, counts: Sequence[int]) -> Value:
    """Clearing and summing them costs less than the loop does."""
    iterations = build.product([ops.maximum(extent, 0) for extent in loop.counts])
    size = ops.maximum(build.product(build.shape(array)), 1)
    room = ops.minimum(iterations // ops.maximum(size, 2**_NEIGHBOUR_BITS), _MOST_ELEMENTS // size)
    count = build.i64(1)
    for larger in counts:
        count = ops.select(room >= larger, larger, count)
    return count


def _copies(array: Value, count: Value) -> Value:
    lengths = build.shape(array)
    type = replace(array.array, shape=(None, *array.array.shape))

    def many() -> list[Value]:
        options = {"zeroed": True, "gradient": type.gradient}
        return [build.retype(build.alloc(F32, (count, *lengths), name=array.name, **options), type)]

    def one() -> list[Value]:
        return [build.retype(build.reshape(array, (1, *lengths)), type)]

    return build.if_(count > 1, many, one)[0]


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
