"""The part of an array that a parallel loop reads, such as the last few rows, and a copy of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from unspool.analysis.affine import Affine, before_wrapping
from unspool.ir import build, nodes, ops
from unspool.ir.core import TRUE, Value, is_const
from unspool.passes.lowering.bounds import Bounds, Measuring


@dataclass(frozen=True)
class ArrayRegion:
    """For each axis an index that all iterations share, or None if the axis is free."""

    array: Value
    fixed: tuple[Value | None, ...]

    @classmethod
    def whole(cls, array: Value) -> ArrayRegion:
        return cls(array, (None,) * array.array.rank)

    @property
    def free(self) -> list[int]:
        return [axis for axis, index in enumerate(self.fixed) if index is None]


def span(
    array: Value, axis: int, length: Value, accesses: Sequence[nodes.Access], bounds: Bounds
) -> tuple[Value, Value]:
    """Emit the first index that `accesses` can reach along `axis`, and how many follow."""
    everything = build.i64(0), length
    if array.array.shape[axis] is not None or any(op.array is not array for op in accesses):
        return everything
    inside = bounds.inspector.definitions
    written = (before_wrapping(op.indices[axis], inside, modulo=False)[0] for op in accesses)
    ends, rests = [], []
    for index in dict.fromkeys(map(bounds.form, written)):
        end = bounds.upper(index + 1, Measuring.NONE)
        rest = bounds.upper(Affine({length: 1}) - index, Measuring.NONE)
        if end is None or rest is None:
            return everything
        ends.append(end)
        rests.append(rest)
    start, end = length - reduce(ops.maximum, rests), reduce(ops.maximum, ends)
    end = ops.select(start < 0, length, ops.minimum(end, length))  # A negative index wraps.
    start = ops.maximum(start, 0)
    return start, ops.maximum(end - start, 0)


class Snapshot:
    """A copy of the part of a region that `loads` can reach. Making one emits the copying."""

    def __init__(self, region: ArrayRegion, loads: Sequence[nodes.Load], bounds: Bounds) -> None:
        self.region, self.shape = region, build.shape(region.array)
        spans = [span(region.array, axis, self.shape[axis], loads, bounds) for axis in region.free]
        self.starts, self.lengths = [start for start, _ in spans], [length for _, length in spans]
        self.save()

    def save(self) -> None:
        self.copy_part(self.lengths)

    def copy_part(self, lengths: Sequence[Value]) -> None:
        array, self._copied = self.region.array, lengths
        self.copy = build.alloc(array.array.element, lengths, name=array.name)
        self._each(lambda full, own: build.store(self.copy, own, build.load(array, full)))

    def contents(self) -> Value:
        """Emit the array that a replay is to read, at the indices which `locate` gives."""
        return self.copy

    @property
    def is_whole(self) -> bool:
        return tuple(self.lengths) == self.shape

    def locate(self, indices: Sequence[Value]) -> list[Value]:
        """Where the copy has an element of the array."""
        pairs = zip(self.region.free, self.starts, strict=True)
        return [indices[k] if is_const(start, 0) else indices[k] - start for k, start in pairs]

    def restore(self) -> None:
        array = self.region.array
        self._each(lambda full, own: build.store(array, full, build.load(self.copy, own)))

    def in_array(self, own: Sequence[Value]) -> list[Value]:
        """The inverse of `locate`."""
        free = map(ops.add, own, self.starts)
        return [next(free) if index is None else index for index in self.region.fixed]

    def _each(self, visit: Callable[[list[Value], Sequence[Value]], None]) -> None:
        def element(*own: Value) -> None:
            visit(self.in_array(own), own)

        self.if_it_exists(lambda: build.over(self._copied, element))

    def if_it_exists(self, code: Callable[[], None]) -> None:
        """A guard in the loop may have kept it from ever using a fixed index."""
        valid: Value = TRUE
        for index, length in zip(self.region.fixed, self.shape, strict=True):
            if index is not None:
                valid &= (index >= 0) & (index < length)
        build.if_(valid, code)
