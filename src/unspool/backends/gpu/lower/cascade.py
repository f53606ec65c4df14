"""Cascaded summation by sampling, for float32 elements that may take very many terms.

    a[k] += v    ->    a[k] += v
                       one time in 128:        totals[0, k] += take(a[k])
                           one time in 128:    totals[1, k] += take(totals[0, k])

`take` is an atomic exchange with zero. However the terms are spread, an element takes about 128 of
them before its value moves on. A second kernel adds the totals back.

If the terms are few for the array, the totals are a hash table whose size goes by the terms. A
sample tries one of 16 slots that its element may have, and moves nothing if that is another's.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Literal

from unspool.analysis.hot_additions import Loops
from unspool.backends.gpu.kernel import AtomicClaim, AtomicTake, Cleanup
from unspool.ir import build, nodes, ops
from unspool.ir.core import TRUE, Value, const, emit
from unspool.ir.types import F32, I64, U32

_LEVELS, _LEVEL_BITS = 2, 7
_MOST_ELEMENTS_PER_TERM = 4
_TERMS_PER_SLOT, _LEAST_SLOTS = 16, 4096  # So samples fill at most an eighth of a hash table.
_CHOICE_BITS = 4
_LAST_KEY = 2**32 - 1
_GOLDEN, _MIXER = const(U32, 0x9E3779B9), const(U32, 0x85EBCA6B)

Elements = Sequence[Sequence[Value]]  # Each is an array or its copies, and then the indices.


class Cascade(ABC):
    """Made before the loop that it samples. `used` says whether it does."""

    array: Value
    used: Value
    totals: Value  # Its indices are a level and then a place.

    @abstractmethod
    def at_place(self, indices: Sequence[Value], number: Value, body: build.Body) -> None:
        """Run `body(*place)` for the totals of an element, if it can have any."""

    @abstractmethod
    def add_back(self) -> None: ...

    def move(self, number: Value, elements: Elements) -> None:
        def down(source: Sequence[Value], level: int, *place: Value) -> None:
            build.add_to(self.totals, (level, *place), _take(*source))
            if level + 1 < _LEVELS:
                total = self.totals, build.i64(level), *place
                build.if_(_is_chosen(number, level + 1), lambda: down(total, level + 1, *place))

        for element in elements:
            indices = element[len(element) - self.array.array.rank :]
            self.at_place(indices, number, partial(down, element, 0))


class LocalCascade(Cascade):
    """For a thread's own array, to which the loop adds about so many `terms`."""

    def __init__(self, array: Value, lengths: Sequence[Value], terms: Value) -> None:
        self.array, self.lengths = array, lengths
        self.used = (terms > nodes.Flush.TRIPS) & _is_dense(terms, build.product(lengths))
        self.totals = build.alloc(F32, (_LEVELS, *lengths), name=f"{array.name}_totals")
        self._if_used((build.i64(_LEVELS), *lengths), lambda *at: build.store(self.totals, at, 0.0))

    def _if_used(self, extents: Sequence[Value], body: build.Body) -> None:
        build.if_(self.used, lambda: build.each(extents, body, in_kernel=True))

    def at_place(self, indices: Sequence[Value], number: Value, body: build.Body) -> None:
        body(*indices)

    def add_back(self) -> None:
        def one(*indices: Value) -> None:
            first, *others = (build.load(self.totals, (k, *indices)) for k in range(_LEVELS))
            build.store(self.array, indices, sum(others, first) + build.load(self.array, indices))

        self._if_used(self.lengths, one)


class SharedCascade(Cascade):
    """For an array of the host, of which an element may take `depth` of about so many `terms`."""

    # `allocate_keys` gives these. A slot's key is one more than its element's flat index, or zero.
    keys: Value
    first_key: Value
    stands_by = False

    def __init__(self, array: Value, terms: Value, depth: Value) -> None:
        self.array, self.lengths = array, build.shape(array)
        size = build.product(self.lengths)
        hashed = ops.maximum(terms // _TERMS_PER_SLOT, _LEAST_SLOTS)
        self.is_dense = _is_dense(terms, size) | (size <= hashed)
        self.used = (depth > nodes.Flush.TRIPS) & (self.is_dense | (size <= _LAST_KEY))
        self.slots = ops.select(self.used, ops.select(self.is_dense, size, hashed), 0)
        self.totals = build.alloc(
            F32, (_LEVELS, self.slots), zeroed=True, name=f"{array.name}_totals"
        )

    def key(self, slot: Value) -> Value:
        return build.load(self.keys, [self.first_key + slot])

    def at_place(self, indices: Sequence[Value], number: Value, body: build.Body) -> None:
        flat = build.flat_index(indices, self.lengths)

        def claim() -> list[Value]:
            key = build.cast(flat + 1, U32)
            choice = _mixed(number, _GOLDEN) >> 32 - _CHOICE_BITS
            # The xor comes first, or strength reduction would update the product on every trip.
            scattered = _mixed(_mixed(key ^ key >> 16, _GOLDEN), choice)
            slot = build.cast(scattered % build.cast(self.slots, U32), I64)
            emit(AtomicClaim(operands=(self.keys, self.first_key + slot, key)))
            return [slot, ops.eq(self.key(slot), key)]

        slot, is_own = build.if_(self.is_dense, lambda: [flat, TRUE], claim)
        build.if_(is_own, lambda: body(slot))

    def stand_by(self) -> None:
        """Before a loop that the host may leave by an exception."""
        self.stands_by = True
        self._return_totals("begin")

    def add_back(self) -> None:
        self._return_totals("end" if self.stands_by else None)

    def _return_totals(self, standby: Literal["begin", "end"] | None) -> None:
        def one(slot: Value) -> None:
            def deliver(level: int) -> None:
                (flat,) = build.if_(
                    self.is_dense,
                    lambda: [slot],
                    lambda: [build.cast(self.key(slot), I64) - 1],
                )
                total = _take(self.totals, build.i64(level), slot)
                indices = build.unflatten(flat, self.lengths) if self.lengths else ()
                build.add_to(self.array, indices, total)

            for level in range(_LEVELS):
                holds = ops.ne(build.load(self.totals, (level, slot)), 0.0)
                build.if_(holds, partial(deliver, level))

        def launch() -> None:
            """After an error too, since the totals may hold what an argument had before."""
            body = build.block([Value(I64)], one)
            emit(Cleanup(operands=(self.slots,), blocks=(body,), standby=standby))

        build.if_(self.used, launch)


def allocate_keys(cascades: Iterable[Cascade]) -> None:
    """Those of a loop share one array, since a shader can bind only so many."""
    shared = [cascade for cascade in cascades if isinstance(cascade, SharedCascade)]
    if not shared:
        return
    counts = [ops.select(cascade.is_dense, 0, cascade.slots) for cascade in shared]
    starts = [build.i64(0), *accumulate(counts)]
    keys = build.alloc(U32, (starts.pop(),), zeroed=True, name="keys")
    for cascade, start in zip(shared, starts, strict=True):
        cascade.keys, cascade.first_key = keys, start


def _is_dense(terms: Value, size: Value) -> Value:
    """Whether the terms pay for a pass over all the elements."""
    return terms >= size // _MOST_ELEMENTS_PER_TERM


def _take(*element: Value) -> Value:
    return emit(AtomicTake(operands=element, results=(Value(F32),))).result


def sample(additions: Mapping[Cascade, Elements], around: Loops) -> None:
    """Follow the additions of one block. All of them share a draw."""

    def draw() -> None:
        def move() -> None:
            for cascade, elements in additions.items():
                build.if_(cascade.used, partial(cascade.move, number, elements))

        build.if_(_is_chosen(number := _hash(around), 0), move)

    build.if_(reduce(ops.or_, (cascade.used for cascade in additions)), draw)


def _is_chosen(number: Value, level: int) -> Value:
    return number < 1 << 32 - _LEVEL_BITS * (level + 1)


def _hash(loops: Loops) -> Value:
    """A pseudo-random u32 for each iteration and trip."""
    number: Value = _GOLDEN
    for loop in loops:
        for counter in loop.counters:
            number = _mixed(number, build.cast(counter, U32))
    return number


def _mixed(number: Value, other: Value) -> Value:
    number = (number + other) * _GOLDEN
    return (number ^ number >> 15) * _MIXER
