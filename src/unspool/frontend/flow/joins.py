"""Joins (phi merges): where paths meet, and how objects pass there as IR values."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from unspool.frontend.flow.paths import Row
from unspool.frontend.symbolic.assumptions import Need
from unspool.frontend.symbolic.copies import Copy
from unspool.frontend.symbolic.values import (
    ANYTHING,
    Bound,
    Composite,
    Key,
    Maybe,
    Number,
    Object,
    OneOf,
    Owner,
    Shared,
    Struct,
)
from unspool.frontend.symbolic.views import IndexMap, View
from unspool.frontend.variables.state import Closure, Frame, Path, Tracer
from unspool.ir.core import Op, Value
from unspool.ir.types import Type

Label: TypeAlias = tuple[Hashable, ...]  # A variable's name, then a way to a part of it.
Part: TypeAlias = "Object | Value | IndexMap | Frame"


def parts(thing: Part) -> Sequence[Part]:
    """The objects and IR values that `thing` is made of."""
    match thing:
        case Number():
            return [thing.value]
        case View():
            return [*thing.shape, thing.tag, *thing.maps]
        case IndexMap():
            return [thing.base, *thing.numbers]
        case tuple() | list():
            return thing
        case dict():
            return list(thing.values())
        case slice():
            return [thing.start, thing.stop, thing.step]
        case Maybe():
            return [thing.present, thing.content]
        case OneOf():
            return [thing.tag, *thing.options]
        case Shared():
            return [thing.term]
        case Bound():
            return [thing.function, *thing.args, *thing.kwargs.values()]
        case Closure():
            return [thing.frame, *thing.defaults.values()]
        case Composite():
            return list(vars(thing).values())
    return ()


class Join:
    """A phi merge. Objects made since `birth`, and the values `inside`, go out of scope at it."""

    at_loop_head = False
    conditions: Sequence[Value] = ()  # That tell its paths apart.

    def __init__(self, cx: Tracer, birth: int, inside: set[Value]) -> None:
        self.cx, self.birth, self.inside = cx, birth, inside
        self.site = cx.site
        self.path: Path = cx.path  # The path whose objects are being flattened.
        self.returning = False  # Whether that path ends a trip.
        self._sources: dict[tuple[Label, bool], list[Value]] = defaultdict(list)
        self.views: dict[Label, list[View]] = defaultdict(list)  # Those that have arrived.

    def survives(self, thing: Part) -> bool:
        if isinstance(thing, Value):
            return thing not in self.inside
        if isinstance(thing, Owner):
            return thing.birth < self.birth or (isinstance(thing, Struct) and thing.external)
        return all(map(self.survives, parts(thing)))

    def stand_in(self, struct: Struct, sources: Sequence[Struct]) -> Struct:
        """`struct` has come out of the join, where `sources` went in."""
        return struct.standing_for(sources)

    def may_copy(self, label: Label) -> bool:
        return not self.cx.assumptions.has(Need.REFERENCE, (self.site, label))

    def note_source(self, label: Label, view: View) -> None:
        self._sources[label, self.returning].extend(m.base for m in view.maps)

    def note_merged(self, label: Label, merged: View) -> None:
        """Remember where lengths and handles come from, for specialising the arguments."""
        arrived = [view for view in self.views[label] if view.rank == merged.rank]
        first_values = self.cx.first_values
        for axis, length in enumerate(merged.shape):
            if arrived and all(length is not view.shape[axis] for view in arrived):
                first_values[length] = tuple(view.shape[axis] for view in arrived)
        if merged.whole:
            self.cx.lengths_of[merged.maps[0].base] = merged.shape
        bases = tuple(m.base for view in arrived for m in view.maps)
        first_values.update({p.base: bases for p in merged.maps if p.base not in bases})

    def note_conversion(self, label: Label, view: View, copy: View, filled_by: Op) -> None:
        sources = [m.base for m in view.maps]
        self.cx.copies.append(Copy((self.site, label), copy.maps[0].base, filled_by, sources))

    def note_copy(self, label: Label, copy: View, filled_by: Op) -> None:
        """The lists are shared, since the head of a loop is built before its sources are known."""
        first, later = self._sources[label, False], self._sources[label, True]
        handle, site = copy.maps[0].base, (self.site, label)
        self.cx.parameters.taints.merged(handle, [*first, *later])
        if self.at_loop_head:
            self.cx.copies.append(Copy(site, handle, filled_by, first, later))
        else:
            self.cx.copies.append(Copy(site, handle, filled_by, [*first, *later]))


@dataclass(frozen=True)
class Arrival:
    """An object as one path brings it to a join."""

    thing: Object
    path: Path
    key: Key


class AbstractType(ABC):
    """What the objects at a join have in common. Their differences become phi operands."""

    @property
    @abstractmethod
    def types(self) -> Sequence[Type]: ...

    @abstractmethod
    def _flatten(self, join: Join, thing: Object) -> Row: ...

    @abstractmethod
    def build(self, join: Join, values: Iterator[Value]) -> Object: ...

    def as_guess(self, first: Object) -> AbstractType | None:
        """This type, from an earlier trace of a loop, for a variable that now starts as `first`.

        None if it holds values of that trace, which have been discarded.
        """
        return self

    def flatten(self, join: Join, thing: Object) -> Row:
        return [None] * len(self.types) if thing is ANYTHING else self._flatten(join, thing)


AbstractTypes: TypeAlias = dict[Key, AbstractType]
