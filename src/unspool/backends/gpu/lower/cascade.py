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

from collections.abc import Iterable, Mapping, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Literal, NamedTuple

from unspool.analysis.hot_additions import Loops
from unspool.backends.gpu.kernel import AtomicClaim, AtomicTake, Cleanup
from unspool.ir import build, nodes, ops
from unspool.ir.core import TRUE, Value, emit
from unspool.ir.types import F32, I64, U32
from unspool.passes.memory.draws import GOLDEN, drawn, is_chosen, mixed

_LEVELS = 2
_MOST_ELEMENTS_PER_TERM = 4  # So few that the terms pay for a pass over all of them.
_TERMS_PER_SLOT, _LEAST_SLOTS = 16, 4096  # So samples fill at most an eighth of a hash table.
_CHOICE_BITS = 4
_LAST_KEY = 2**32 - 1


class Element(NamedTuple):
    """That which an addition names."""

    indices: Sequence[Value]
    address: Sequence[Value]  # Where its terms go: the array or its copies, and indices into that.


class Cascade:
    """For an array of the host, of which an element may take `depth` of about so many `terms`.

    It is made before the loop that it samples. `used` says whether it does.
    """

    # `allocate_keys` gives these. A slot's key is one more than its element's flat index, or zero.
    keys: Value
    first_key: Value
    stands_by = False
    is_reused = False  # Whether its loop may run again with the same totals.
    levels = range(_LEVELS)  # The rows of `totals` that take samples.

    def __init__(self, array: Value, terms: Value, depth: Value) -> None:
        self.array, self.lengths = array, build.shape(array)
        size = build.product(self.lengths)
        hashed = ops.maximum(terms // _TERMS_PER_SLOT, _LEAST_SLOTS)
        self.is_dense = (terms >= size // _MOST_ELEMENTS_PER_TERM) | (size <= hashed)
        self.used = (depth > nodes.Flush.TRIPS) & (self.is_dense | (size <= _LAST_KEY))
        self.slots = ops.select(self.used, ops.select(self.is_dense, size, hashed), 0)
        self.totals = build.alloc(
            F32, (_LEVELS, self.slots), zeroed=True, name=f"{array.name}_totals"
        )

    def key(self, slot: Value) -> Value:
        return build.load(self.keys, [self.first_key + slot])

    def move(self, number: Value, elements: Sequence[Element]) -> None:
        """Take a sample. `number` is the draw that chose it."""

        def down(source: Sequence[Value], step: int, slot: Value) -> None:
            total = self.totals, build.i64(self.levels[step]), slot
            build.add_to(self.totals, total[1:], _take(*source))
            if step + 1 < _LEVELS:
                build.if_(is_chosen(number, step + 1), lambda: down(total, step + 1, slot))

        for element in elements:
            self.at_slot(element.indices, number, partial(down, element.address, 0))

    def free(self, slot: Value) -> None:
        build.store(self.keys, [self.first_key + slot], 0)

    def at_slot(self, indices: Sequence[Value], number: Value, body: build.Body) -> None:
        """Run `body(slot)` for the totals of an element, if it can have any."""
        flat = build.flat_index(indices, self.lengths)

        def claim() -> list[Value]:
            key = build.cast(flat + 1, U32)
            choice = mixed(number, GOLDEN) >> 32 - _CHOICE_BITS
            # The xor comes first, or strength reduction would update the product on every trip.
            scattered = mixed(mixed(key ^ key >> 16, GOLDEN), choice)
            slot = build.cast(scattered % build.cast(self.slots, U32), I64)
            emit(AtomicClaim(operands=(self.keys, self.first_key + slot, key)))
            return [slot, ops.eq(self.key(slot), key)]

        slot, is_own = build.if_(self.is_dense, lambda: [flat, TRUE], claim)
        build.if_(is_own, lambda: body(slot))

    def stand_by(self) -> None:
        """From here the host may leave by an exception, and yet the totals come back."""
        self.stands_by = True
        self._return_totals("begin")

    def stand_down(self) -> None:
        self._return_totals("end")

    def add_back(self) -> None:
        self._return_totals("end" if self.stands_by and not self.is_reused else None)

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

            for level in range(self.levels.stop):
                holds = ops.ne(build.load(self.totals, (level, slot)), 0.0)
                build.if_(holds, partial(deliver, level))
            if self.is_reused:
                build.if_(~self.is_dense, lambda: self.free(slot))

        def launch() -> None:
            """After an error too, since the totals may hold what an argument had before."""
            body = build.block([Value(I64)], one)
            emit(Cleanup(operands=(self.slots,), blocks=(body,), standby=standby))

        build.if_(self.used, launch)


class StandInCascade(Cascade):
    """Its first level takes the terms in place of the array, so a kernel binds no further buffer.

    That costs a pass over all the elements, however few the terms are.
    """

    levels = range(1, 1 + _LEVELS)

    def __init__(self, array: Value) -> None:
        self.array, self.lengths = array, build.shape(array)
        self.used = self.is_dense = TRUE
        self.slots = build.product(self.lengths)
        shape = (self.levels.stop, self.slots)
        self.totals = build.alloc(F32, shape, zeroed=True, name=f"{array.name}_totals")

    def address(self, indices: Sequence[Value]) -> Sequence[Value]:
        return self.totals, build.i64(0), build.flat_index(indices, self.lengths)


def allocate_keys(cascades: Iterable[Cascade]) -> None:
    """Those of a loop share one array, since a shader can bind only so many."""
    shared = [cascade for cascade in cascades if cascade.is_dense is not TRUE]
    if not shared:
        return
    counts = [ops.select(cascade.is_dense, 0, cascade.slots) for cascade in shared]
    starts = [build.i64(0), *accumulate(counts)]
    keys = build.alloc(U32, (starts.pop(),), zeroed=True, name="keys")
    for cascade, start in zip(shared, starts, strict=True):
        cascade.keys, cascade.first_key = keys, start


def _take(*element: Value) -> Value:
    return emit(AtomicTake(operands=element, results=(Value(F32),))).result


def sample(additions: Mapping[Cascade, Sequence[Element]], around: Loops) -> None:
    """Follow the additions of one block. All of them share a draw."""

    def draw() -> None:
        def move() -> None:
            for cascade, elements in additions.items():
                build.if_(cascade.used, partial(cascade.move, number, elements))

        build.if_(is_chosen(number := drawn(around), 0), move)

    build.if_(reduce(ops.or_, (cascade.used for cascade in additions)), draw)
