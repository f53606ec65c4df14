"""Coalesced accesses: a lane moves its adjacent elements at once, and shuffles transpose them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from unspool.backends.cpu.codegen.group import Group
from unspool.backends.cpu.codegen.memory import LaneAddresses, interleaved, joined, scatter, update
from unspool.backends.cpu.codegen.sampling import Sampler
from unspool.backends.llvm import flow
from unspool.backends.llvm.instructions import (
    load,
    masked_load,
    masked_store,
    shuffle,
    stack,
    store,
)
from unspool.backends.llvm.values import TRUE, Reg, literals, offset
from unspool.ir import nodes
from unspool.ir.types import I32


def load_run(place: LaneAddresses, first: int, count: int) -> list[Reg]:
    """The `count` elements that start `first` places from each lane's own."""
    group, element = place.group, place.element

    def one_by_one() -> list[Reg]:
        slots = [stack(group.lanes * element.bytes) for _ in range(count)]
        with group.each() as which:
            for k, slot in enumerate(slots):
                found = load(element, offset(place.exact(which), element, first + k))
                store(offset(slot, element, which), found)
        return [load(element, slot, group.lanes) for slot in slots]

    def whole() -> list[Reg]:
        start, lanes = offset(place.start(), element, first), group.lanes * count
        wide = (
            load(element, start, lanes)
            if group.full
            else masked_load(element, start, _repeated(group, count))
        )
        return [shuffle(wide, range(k, lanes, count)) for k in range(count)]

    def by_lanes() -> list[Reg]:
        start = offset(address, element, first)
        rows = (offset(start, element, distance) for distance in distances)
        return _transposed([_row(place, row, count) for row in rows])[:count]

    if is_dense(place, count):
        return flow.if_(~place.guard(), one_by_one, whole, rare=True)
    address, distances = place.safely_scattered()
    return flow.if_(~place.guard(), one_by_one, by_lanes, rare=True)


def is_dense(place: LaneAddresses, count: int) -> bool:
    """Whether the runs of all lanes make one stretch of memory, which can be moved as such."""
    return place.step == count and (place.group.full or place.group.target.has_mask_registers)


def write_run(
    run: Sequence[nodes.Write], place: LaneAddresses, values: Sequence[Reg], sampler: Sampler
) -> None:
    """Store or add `values` at the elements from each lane's own on."""
    adds = isinstance(run[0], nodes.AddTo)

    def whole() -> None:
        start, wide = place.start(), interleaved(values)
        if place.group.full:
            update(start, wide, adds)
            return
        mask = _repeated(place.group, len(values))
        masked_store(start, wide + masked_load(wide.scalar, start, mask) if adds else wide, mask)

    def lane_by_lane() -> None:
        scatter([(place, values)], adds, partial(sampler.scattered, [run], place.group))

    is_whole = is_dense(place, len(values)) and run[0] not in sampler.regions
    flow.if_(~place.guard() if is_whole else TRUE, lane_by_lane, whole, rare=True)


def _repeated(group: Group, count: int) -> Reg:
    """The mask, with each lane `count` times over."""
    return shuffle(group.mask, [k // count for k in range(group.lanes * count)])


def _row(place: LaneAddresses, address: Reg, count: int) -> Reg:
    """So many elements, in a vector whose length is a power of two."""
    if count != 3:
        return load(place.element, address, count)
    if place.group.target.has_mask_registers:
        return masked_load(place.element, address, literals(I32, range(4)) < 3)
    return shuffle(load(place.element, address, 3), [0, 1, 2, 2])


def _transposed(rows: Sequence[Reg]) -> list[Reg]:
    """The columns. Square blocks are transposed side by side, so no shuffle leaves its block."""
    width, lanes = rows[0].lanes, len(rows)
    if lanes < width:
        return [shuffle(joined(rows), range(k, lanes * width, width)) for k in range(width)]
    vectors, half = [joined(rows[k::width]) for k in range(width)], width // 2
    unpack = [k - k % width + k % width // 2 + k % 2 * lanes for k in range(lanes)]
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [
            shuffle(a, [k + high for k in unpack], b) for a, b in pairs for high in (0, half)
        ]
    return vectors
