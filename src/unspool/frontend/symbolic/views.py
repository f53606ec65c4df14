"""Arrays that have memory: an IR array seen through an affine map of indices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from unspool.frontend.symbolic.values import ArrayValue
from unspool.ir import build, ops
from unspool.ir.build import Values, i64
from unspool.ir.core import Value, is_const
from unspool.ir.types import Scalar

ZERO, ONE = i64(0), i64(1)


def plus(a: Value, b: Value) -> Value:
    return b if is_const(a, 0) else a if is_const(b, 0) else a + b


def minus(a: Value, b: Value) -> Value:
    return a if is_const(b, 0) else a - b


def times(a: Value, b: Value) -> Value:
    if is_const(a, 0) or is_const(b, 0):
        return ZERO
    return b if is_const(a, 1) else a if is_const(b, 1) else a * b


@dataclass(frozen=True)
class AffineIndex:
    """An index as `offset + step * indices[axis]`, or just `offset` if there is no axis.

    Where a reshape has split an axis, there are `more` such terms, each an axis and its step.
    """

    offset: Value = ZERO
    axis: int | None = None
    step: Value = ONE
    more: tuple[tuple[int, Value], ...] = ()

    @staticmethod
    def summing(offset: Value, terms: Sequence[tuple[int, Value]]) -> AffineIndex:
        return AffineIndex(offset, *terms[0], tuple(terms[1:])) if terms else AffineIndex(offset)

    @property
    def terms(self) -> tuple[tuple[int, Value], ...]:
        return () if self.axis is None else ((self.axis, self.step), *self.more)

    def at(self, indices: Sequence[Value]) -> Value:
        total = self.offset
        for axis, step in self.terms:
            total = plus(total, times(step, indices[axis]))
        return total

    def after(self, affines: Sequence[AffineIndex]) -> AffineIndex:
        terms = [(a, times(step, s)) for axis, step in self.terms for a, s in affines[axis].terms]
        return AffineIndex.summing(self.at([affine.offset for affine in affines]), terms)


@dataclass(frozen=True)
class IndexMap:
    """An IR array, and an affine index for each of its axes."""

    base: Value
    affines: tuple[AffineIndex, ...]

    def locate(self, indices: Sequence[Value]) -> list[Value]:
        return [affine.at(indices) for affine in self.affines]

    @property
    def axes(self) -> tuple[tuple[int, ...], ...]:
        """Which axes each index depends on. `numbers` has the offsets and the steps."""
        return tuple(tuple(axis for axis, _ in affine.terms) for affine in self.affines)

    @property
    def numbers(self) -> list[Value]:
        return [v for t in self.affines for v in (t.offset, *(step for _, step in t.terms))]


@dataclass(frozen=True)
class View(ArrayValue):
    """If control flow chose among several `maps`, `tag` is the position of the one in use.

    A `whole` view is its one base, unchanged.
    """

    shape: Values
    maps: tuple[IndexMap, ...]
    tag: Value = ZERO
    whole: bool = False

    @staticmethod
    def of(base: Value, shape: Sequence[Value] | None = None) -> View:
        """All of an IR array. `shape` must be its lengths."""
        affines = tuple(AffineIndex(axis=axis) for axis in range(base.array.rank))
        lengths = build.shape(base) if shape is None else tuple(shape)
        return View(lengths, (IndexMap(base, affines),), whole=True)

    @property
    def element(self) -> Scalar:
        return self.maps[0].base.array.element

    @property
    def reads(self) -> tuple[View, ...]:
        return (self,)

    def through(self, shape: Sequence[Value], affines: Sequence[AffineIndex]) -> View:
        """Another view of the same memory. `affines` has the index of each axis of this one."""
        if tuple(shape) == self.shape and list(affines) == [
            AffineIndex(axis=a) for a in range(self.rank)
        ]:
            return self
        maps = tuple(
            replace(index_map, affines=tuple(affine.after(affines) for affine in index_map.affines))
            for index_map in self.maps
        )
        return View(tuple(shape), maps, self.tag)

    def item(self, *indices: Value) -> View:
        """The view with its first axes fixed, at indices that are known to be in range."""
        rest = [AffineIndex(axis=axis) for axis in range(self.rank - len(indices))]
        return self.through(self.shape[len(indices) :], [*map(AffineIndex, indices), *rest])

    def at(self, indices: Sequence[Value]) -> Value:
        return self._access(indices, lambda base, at: (build.load(base, at),))[0]

    def store(self, indices: Sequence[Value], value: Value) -> None:
        self._access(indices, lambda base, at: build.store(base, at, value))

    def add_to(self, indices: Sequence[Value], value: Value) -> None:
        self._access(indices, lambda base, at: build.add_to(base, at, value))

    def _access(
        self,
        indices: Sequence[Value],
        action: Callable[[Value, list[Value]], Values | None],
        first: int = 0,
    ) -> Values:
        index_map = self.maps[first]

        def here() -> Values:
            return action(index_map.base, index_map.locate(indices)) or ()

        if first == len(self.maps) - 1:
            return here()
        chosen = ops.eq(self.tag, first)
        return build.if_(chosen, here, lambda: self._access(indices, action, first + 1))
