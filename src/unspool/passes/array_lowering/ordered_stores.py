"""A long scatter of stores, of which the last to each element counts, shared among a GPU's threads.

loop(n) k:                   if n is large: the checks of the first trip that fails any
    y[at[k]] = f(k)    ->                   order = a stable sort of the trips by element
                                            parallel(n) p: if it ends a run: trip order[p]
                             else: as it was

An axis that a loop of the nest has to itself, as in `y[at] = rows`, takes no part in the sort.
`np.minimum.at` and `np.maximum.at` are logged and played, as such updates in a parallel loop are.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

from unspool.analysis.congruence import congruent
from unspool.analysis.dependence import Dependences, separates
from unspool.ir import build, nodes, ops
from unspool.ir.array_ops import Ranking, Window
from unspool.ir.build import Values
from unspool.ir.core import FALSE, TRUE, Apply, Block, Function, Op, Value, at, collect, emit
from unspool.ir.traverse import Rewriter, block_captures, definitions, edited, walk
from unspool.ir.types import I64
from unspool.passes.array_lowering.long_products import is_long, on_the_host, only_reads
from unspool.passes.dead_code import prune
from unspool.passes.editing import unchecked
from unspool.passes.lowering.logs import AccessLog, LogPlayer


def sort_ordered_stores(function: Function) -> Function:
    known, changed = Dependences(function), list[Op]()

    def change(op: Op) -> Sequence[Op]:
        if not isinstance(op, nodes.Loop) or (scatter := _scatter_in(op, known)) is None:
            return [op]
        with at(op.location), collect() as emitted:
            if (pays := is_long(op, op, [loop.limit for loop in scatter.nest])) is FALSE:
                return [op]
            arms = (partial(_all_at_once, scatter), partial(Rewriter().copy, op))
            blocks = tuple(build.block((), arm) for arm in arms)
            emit(nodes.If(operands=(pays,), blocks=blocks, results=op.results, equivalent=True))
        changed.append(op)
        return emitted

    code = edited(function.body.ops, partial(on_the_host, change))
    return replace(function, body=replace(function.body, ops=code)) if changed else function


@dataclass(frozen=True)
class _OrderedStores:
    nest: Sequence[nodes.Loop]
    code: Sequence[Op]  # All that a trip of the nest does besides its stores.
    stores: Sequence[nodes.Store]
    sorted_loops: Sequence[nodes.Loop]  # Those whose trips may meet in one element.
    key: Block  # From their counters to the indices that they decide.
    key_axes: Sequence[int]
    update: Apply | None  # The extreme of the old element and a term, if that is what it stores.

    @property
    def grid(self) -> tuple[Values, Values]:
        return tuple(each.counter for each in self.nest), tuple(each.limit for each in self.nest)


def _scatter_in(loop: nodes.Loop, known: Dependences) -> _OrderedStores | None:
    """If it is a nest that only stores an element or a short row, at a place that data decides."""
    nest, footprint = [loop], known.footprint(loop)
    while nest[-1].body.ops and isinstance(inner := nest[-1].body.ops[-1], nodes.Loop):
        nest.append(inner)
    if any(each.carries or each.stop is not FALSE or each.descending for each in nest):
        return None
    stores = [op for op in nest[-1].body.ops if isinstance(op, nodes.Store)]
    code = [op for each in nest for op in each.body.ops if op not in nest and op not in stores]
    if len({store.array for store in stores}) != 1:
        return None
    if not footprint.inside.isdisjoint([stores[0].array, *(each.limit for each in nest)]):
        return None
    made = definitions(code)
    # An element that an outer loop loaded would not have the updates since.
    if update := len(stores) == 1 and _update_by(stores[0], definitions(nest[-1].body.ops)):
        code = list(prune(Block((), tuple(code), (update.operands[1], *stores[0].indices))).ops)
    if not only_reads([op for op in code if not isinstance(op, nodes.Index)]):
        return None
    if any(footprint.may_write(op.array) for op in walk(code) if isinstance(op, nodes.Load)):
        return None

    def giving(indices: Sequence[Value]) -> Block:
        return prune(Block((), unchecked(code), tuple(indices)))

    counters = {each.counter for each in nest}
    columns = list(zip(*(store.indices for store in stores), strict=True))
    needs = [counters.intersection(block_captures(giving(column))) for column in columns]
    apart = {
        counter
        for counter in counters
        if sum(counter in each for each in needs) == 1
        if separates([counter], stores, footprint.inside, known.forms)
    }
    axes = [axis for axis, each in enumerate(needs) if each and apart.isdisjoint(each)]
    loops = [each for each in nest if each.counter not in apart]
    key = giving([columns[axis][0] for axis in axes])
    pairs = (pair for axis in axes for pair in pairwise(columns[axis]))
    if not all(congruent(a, b, made, footprint) for a, b in pairs):
        return None
    if not any(isinstance(op, nodes.Load) for op in walk(key.ops)):
        return None
    key = replace(key, params=tuple(each.counter for each in loops))
    return _OrderedStores(nest, code, stores, loops, key, axes, update or None)


def _update_by(store: nodes.Store, made: Mapping[Value, Op]) -> Apply | None:
    link = made.get(store.value)
    if store.value.scalar.is_float:  # Its ties must share the gradient, as those of a log do.
        splits = isinstance(link, Apply) and link.primitive is ops.split_tie
        link = made.get(link.operands[0]) if link and splits else None
    if not isinstance(link, Apply) or link.primitive not in (ops.minimum, ops.maximum):
        return None
    old = made.get(link.operands[0])
    return link if isinstance(old, nodes.Load) and old.operands == store.operands[:-1] else None


def _all_at_once(scatter: _OrderedStores) -> Values:
    _check_in_order(scatter)
    if scatter.update:
        _by_a_log(scatter, scatter.update)
    else:
        _by_sorting(scatter)
    return (scatter.nest[0].limit,)


def _by_a_log(scatter: _OrderedStores, update: Apply) -> None:
    counters, extents = scatter.grid
    (store,), count = scatter.stores, build.product(extents)
    fields = (*store.indices, update.operands[1])
    arrays = [build.alloc(field.scalar, [count]) for field in fields]

    def record(*trip: Value) -> None:
        values = Rewriter().inline(Block(counters, unchecked(scatter.code), fields), trip)
        for array, value in zip(arrays, values, strict=True):
            build.store(array, [build.flat_index(trip, extents)], value)

    build.parallel(extents, record)
    log = AccessLog(tuple(arrays[:-1]), arrays[-1], reached=None, is_load=False)
    LogPlayer(store.array, update.primitive, [log], count).emit(for_gpu=True)


def _by_sorting(scatter: _OrderedStores) -> None:
    extents = [loop.limit for loop in scatter.sorted_loops]
    others = [loop for loop in scatter.nest if loop not in scatter.sorted_loops]
    lengths = [build.dim(scatter.stores[0].array, axis) for axis in scatter.key_axes]
    count = build.product(extents)
    keys = Window.new(I64, (count,))

    def enter(*trip: Value) -> None:
        key = build.flat_index(Rewriter().inline(scatter.key, trip), lengths)
        keys.store([build.flat_index(trip, extents)], key)

    def deliver(place: Value, *rest: Value) -> None:
        def store() -> None:
            copier = Rewriter({loop.counter: k for loop, k in zip(others, rest, strict=True)})
            copier.bind(scatter.key.params, build.unflatten(entry, extents))
            copier.run([*unchecked(scatter.code), *scatter.stores])

        entry, following = order.load([place]), order.load([ops.minimum(place + 1, count - 1)])
        is_last = ops.eq(entry, following) | ops.ne(keys.load([entry]), keys.load([following]))
        build.if_(is_last, store)

    build.parallel(extents, enter)
    order = Ranking()(keys)[0]
    build.parallel([count, *(loop.limit for loop in others)], deliver)


def _check_in_order(scatter: _OrderedStores) -> None:
    """Raise the error that the loop would. The host need not wait to learn if there is one."""
    counters, extents = scatter.grid
    checks, count = prune(Block(counters, tuple(scatter.code), ())), build.product(extents)
    if not checks.ops:
        return

    def passes(code: Sequence[Op], copier: Rewriter) -> list[Value]:
        place = next((k for k, op in enumerate(code) if isinstance(op, nodes.Index)), None)
        if place is None:
            return [TRUE]
        copier.run(code[:place])
        index, length = copier.map(code[place].operands)

        def onward() -> list[Value]:
            return passes([*unchecked([code[place]]), *code[place + 1 :]], copier)

        return list(build.if_((index >= -length) & (index < length), onward, lambda: [FALSE]))

    def candidate(*trip: Value) -> list[Value]:
        (is_fine,) = passes(checks.ops, Rewriter(dict(zip(counters, trip, strict=True))))
        return [ops.select(is_fine, count, build.flat_index(trip, extents))]

    (first,) = build.parallel(extents, candidate, [(ops.minimum, count)])
    build.if_(first < count, lambda: Rewriter().inline(checks, build.unflatten(first, extents)))
