"""The part of an array that a parallel loop reads, such as row `t`, and snapshots of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from unspool.ir import build
from unspool.ir.core import TRUE, Value


@dataclass(frozen=True)
class ArrayRegion:
    """For each axis an index that all iterations share, or None for the whole axis."""

    array: Value
    fixed: tuple[Value | None, ...]

    @classmethod
    def whole(cls, array: Value) -> ArrayRegion:
        return cls(array, (None,) * array.array.rank)

    def free(self, indices: Sequence[Value]) -> list[Value]:
        return [index for index, fixed in zip(indices, self.fixed, strict=True) if fixed is None]

    def save(self) -> Value:
        lengths = self.free(build.shape(self.array))
        snapshot = build.alloc(self.array.array.element, lengths, name=self.array.name)
        self._each(lambda full, free: build.store(snapshot, free, build.load(self.array, full)))
        return snapshot

    def restore(self, snapshot: Value) -> None:
        self._each(lambda full, free: build.store(self.array, full, build.load(snapshot, free)))

    def _each(self, visit: Callable[[list[Value], Sequence[Value]], None]) -> None:
        shape = build.shape(self.array)

        def element(*free: Value) -> None:
            remaining = iter(free)
            visit([next(remaining) if i is None else i for i in self.fixed], free)

        # A guard in the loop may have kept it from ever using a fixed index.
        valid: Value = TRUE
        for index, length in zip(self.fixed, shape, strict=True):
            if index is not None:
                valid &= (index >= 0) & (index < length)
        build.if_(valid, lambda: build.each(self.free(shape), element, in_kernel=False))
