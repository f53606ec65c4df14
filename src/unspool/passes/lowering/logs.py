"""The logs of a split loop's updates to one array, and their replay in parallel.

Each chunk of a log combines into its own copy of the array, and a scan gives each its start. A GPU
sorts the entries by key instead, if they are sums of integers or the chunks would be too few.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

from unspool.ir import build, nodes, ops
from unspool.ir.array_ops import Ranking, Scan, Window
from unspool.ir.array_ops.chunks import Chunks
from unspool.ir.build import Values
from unspool.ir.core import FALSE, TRUE, Primitive, Value
from unspool.ir.traverse import Rewriter
from unspool.ir.types import I64, Scalar
from unspool.passes.editing import empty_sum

_SHORTEST_CHUNK = 512
_SHORTEST_SORTED, _ENOUGH_CHUNKS = 128, 256  # On a GPU.


@dataclass(frozen=True)
class AccessLog:
    """What one access did, with a row for each iteration."""

    keys: Values  # An array for each axis.
    values: Value  # The terms of a write, or the answers to a load.
    reached: Value | None  # Which rows it has filled. None if all.
    is_load: bool

    def record(self, row: Value, op: nodes.Access, copier: Rewriter) -> None:
        for keys, index in zip(self.keys, op.indices, strict=True):
            build.store(keys, [row], copier[index])
        if isinstance(op, nodes.Write):
            build.store(self.values, [row], copier[op.value])
        if self.reached is not None:
            build.store(self.reached, [row], TRUE)


@dataclass(frozen=True)
class LogPlayer:
    """Applies the logged updates of one array in order, and answers its fetches."""

    array: Value
    combiner: Primitive
    logs: Sequence[AccessLog]
    count: Value

    def emit(self, for_gpu: bool) -> None:
        if for_gpu and self.combiner is ops.add and self.array.array.element.is_integer:
            build.if_(self.count > _SHORTEST_SORTED, self._by_running_sums, self._serially)
            return
        # Each chunk has a copy of the array, so together they are no larger than a log.
        shape = build.shape(self.array)
        chunks = Chunks.of(self.count, ops.maximum(build.product(shape), _SHORTEST_CHUNK))
        too_few: Value = FALSE
        if for_gpu and shape:
            too_few = (chunks.length > _SHORTEST_CHUNK) & (chunks.count < _ENOUGH_CHUNKS)
            too_few &= self.count > _SHORTEST_SORTED
        in_chunks = partial(self._in_chunks, shape, chunks)
        build.if_(
            too_few,
            self._key_by_key,
            lambda: build.if_(chunks.count > 2, in_chunks, self._serially),
        )

    def _serially(self) -> None:
        self._run(self.logs, self.array, (), build.i64(0), self.count)

    def _by_running_sums(self) -> None:
        """Among the sorted entries, a key has gained what the running sum has since its first."""
        entries = _SortedEntries(self)
        element, grid = self.array.array.element, [entries.count]
        terms, starts = Window.new(element, tuple(grid)), build.alloc(element, entries.shape)
        build.parallel(grid, lambda place: terms.store([place], entries.term(place)))
        (sums,) = Scan(ops.add)(terms)

        def before(place: Value) -> Value:
            return sums.load([place]) - terms.load([place])

        def start(place: Value) -> None:
            cell = entries.cell(place)
            build.store(starts, cell, build.load(self.array, cell) - before(place))

        def finish(place: Value) -> None:
            held = build.load(starts, cell := entries.cell(place))
            entries.answer(place, held + before(place))
            last = partial(build.store, self.array, cell, held + sums.load([place]))
            build.if_(entries.is_edge(place, 1), last)

        build.parallel(grid, lambda p: build.if_(entries.is_first(p), lambda: start(p)))
        build.parallel(grid, lambda p: build.if_(entries.is_reached(p), lambda: finish(p)))

    def _key_by_key(self) -> None:
        """The first of the sorted entries of each key goes through them all."""
        entries = _SortedEntries(self)

        def walk(first: Value) -> None:
            def trip(k: Value, held: Value) -> Values:
                entries.answer(place := first + k, held)
                combined = self._combined(held, entries.term(place))
                return entries.is_edge(place, 1), ops.select(entries.fetches(place), held, combined)

            cell = entries.cell(first)
            _, last = build.loop(entries.count - first, [build.load(self.array, cell)], trip)
            build.store(self.array, cell, last)

        build.parallel([entries.count], lambda p: build.if_(entries.is_first(p), lambda: walk(p)))

    def _in_chunks(self, shape: Values, chunks: Chunks) -> None:
        element = self.array.array.element
        table = build.alloc(element, [chunks.count, *shape])
        nothing = neutral(self.combiner, element)

        def sweep(logs: Sequence[AccessLog]) -> None:
            build.parallel([chunks.count], lambda c: self._run(logs, table, (c,), *chunks.span(c)))

        def joined(_: Value, held: Value, own: Value) -> Value:
            """A chunk with no term must not tie with an infinity, and take half its gradient."""
            total = self._combined(held, own)
            return ops.select(ops.eq(own, nothing), held, total) if self._has_ties else total

        def scan(*key: Value) -> None:
            end = chunks.scan(table, key, build.load(self.array, key), joined)
            build.store(self.array, key, end)

        build.parallel([chunks.count, *shape], lambda *cell: build.store(table, cell, nothing))
        sweep([log for log in self.logs if not log.is_load])
        build.each(shape, scan, in_kernel=False)
        if any(log.is_load for log in self.logs):
            sweep(self.logs)

    def _run(
        self, logs: Sequence[AccessLog], array: Value, row: Values, first: Value, count: Value
    ) -> None:
        def apply(log: AccessLog, position: Value) -> None:
            cell = [*row, *(build.load(keys, [position]) for keys in log.keys)]
            held = build.load(array, cell)
            if log.is_load:
                build.store(log.values, [position], held)
            else:
                build.store(array, cell, self._combined(held, build.load(log.values, [position])))

        def trip(k: Value) -> None:
            for log in logs:
                reached = TRUE if log.reached is None else build.load(log.reached, [first + k])
                build.if_(reached, lambda log=log: apply(log, first + k))

        build.for_(count, (), trip)

    @property
    def _has_ties(self) -> bool:
        return self.combiner in (ops.minimum, ops.maximum) and self.array.array.element.is_float

    def _combined(self, held: Value, term: Value) -> Value:
        total, is_max = self.combiner(held, term), self.combiner is ops.maximum
        return ops.split_tie(total, held, term, is_max) if self._has_ties else total


class _SortedEntries:
    """An entry for each row of each log, in the order of their keys and then of their making.

    Those that were not reached come last. The methods take a place in that order.
    """

    def __init__(self, player: LogPlayer) -> None:
        self.logs, self.shape = player.logs, build.shape(player.array)
        self.count, self.nowhere = player.count * len(self.logs), build.product(self.shape)
        nothing = neutral(player.combiner, player.array.array.element)
        self.keys, self.terms = (Window.new(t, (self.count,)) for t in (I64, nothing.scalar))

        def enter(log: AccessLog, row: Value) -> Values:
            indices = [build.load(keys, [row]) for keys in log.keys]
            key = build.flat_index(indices, self.shape)
            return key, nothing if log.is_load else build.load(log.values, [row])

        def one_row(row: Value) -> None:
            for number, log in enumerate(self.logs):
                reached = TRUE if log.reached is None else build.load(log.reached, [row])
                key, term = build.if_(
                    reached, partial(enter, log, row), lambda: (self.nowhere, nothing)
                )
                self.keys.store([row * len(self.logs) + number], key)
                self.terms.store([row * len(self.logs) + number], term)

        if not self.shape:  # With one key the entries are in order, and an idle one does no harm.
            self.nowhere = build.i64(0)
        build.parallel([player.count], one_row)
        self.order = Ranking()(self.keys)[0] if self.shape else None

    def entry(self, place: Value) -> Value:
        return place if self.order is None else self.order.load([place])

    def key(self, place: Value) -> Value:
        return self.keys.load([self.entry(place)])

    def term(self, place: Value) -> Value:
        return self.terms.load([self.entry(place)])

    def cell(self, place: Value) -> Values:
        indices = [self.key(place)] if self.shape else []
        for length in reversed(self.shape[1:]):
            indices[:1] = indices[0] // length, indices[0] % length
        return tuple(indices)

    def is_reached(self, place: Value) -> Value:
        return self.key(place) < self.nowhere if self.shape else TRUE

    def is_edge(self, place: Value, step: int) -> Value:
        """Whether its key's entries end here, on the side of `step`."""
        other = ops.minimum(ops.maximum(place + step, 0), self.count - 1)
        return ops.eq(other, place) | ops.ne(self.key(other), self.key(place))

    def is_first(self, place: Value) -> Value:
        return self.is_reached(place) & self.is_edge(place, -1)

    def fetches(self, place: Value) -> Value:
        number = self.entry(place) % len(self.logs)
        loads = (ops.eq(number, k) for k, log in enumerate(self.logs) if log.is_load)
        return reduce(ops.or_, [FALSE, *loads])

    def answer(self, place: Value, held: Value) -> None:
        entry = self.entry(place)
        for k, log in enumerate(self.logs):
            if log.is_load:
                store = partial(build.store, log.values, [entry // len(self.logs)], held)
                build.if_(ops.eq(entry % len(self.logs), k), store)


def neutral(combiner: Primitive, type: Scalar) -> Value:
    return empty_sum(build.zero(type)) if combiner is ops.add else build.neutral(combiner, type)
