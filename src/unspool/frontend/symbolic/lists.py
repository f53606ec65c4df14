"""Lists of run-time length: what one is made of, and what tracing records about them.

Such a list is a `Struct` of the class `DynamicList`, so it has an identity, and its length passes
joins as any assigned field does. Its items are the rows `head` to `head + count` of its `columns`,
one for each number or array in an item: a struct of arrays.
"""

from __future__ import annotations

import collections
import enum
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import ClassVar, TypeGuard

from unspool.errors import Location
from unspool.frontend.symbolic.values import Composite, Object, Struct
from unspool.ir.core import Op, Value
from unspool.ir.notes import Note
from unspool.packed_lists import ListUse, Way
from unspool.structure import Structure


class DynamicList:
    """The class of the struct. Its methods are in `semantics.lists`."""

    __python__: ClassVar[type] = list  # What the program takes it for.


class DynamicDeque(DynamicList):
    __python__ = collections.deque


class DynamicDict:
    """The class of a struct of lists. Its methods are in `semantics.lists.hashing`."""

    __python__: ClassVar[type] = dict


class DynamicSet:
    __python__: ClassVar[type] = set


class KeyedDict:
    """A dict whose keys are the fields of a struct. Its methods are in `semantics.keyed_dicts`."""

    __python__: ClassVar[type] = dict


@functools.cache
def keyed_class(keys: tuple[str, ...]) -> type:
    return type("dict", (KeyedDict,), {"__match_args__": keys})


def is_keyed(thing: Object) -> TypeGuard[Struct]:
    return isinstance(thing, Struct) and issubclass(thing.cls, KeyedDict)


def is_hashed(thing: Object) -> TypeGuard[Struct]:
    return isinstance(thing, Struct) and thing.cls in (DynamicDict, DynamicSet)


def is_dynamic(thing: Object) -> TypeGuard[Struct]:
    return isinstance(thing, Struct) and issubclass(thing.cls, DynamicList)


@dataclass(eq=False, kw_only=True)
class Reference(Struct):
    """The struct at `way` into a `row` of a list. Its `fields` are loaded at each read."""

    listed: Struct
    row: Value
    way: Way
    assign: Callable[[str, Object], None]
    moved: Callable[[Value], Reference]  # Gives the like of it in another row.


@dataclass(frozen=True)
class ListLayout(Composite):
    """What earlier traces have learned about the lists that one place makes. It only widens."""

    item: Structure | None = None  # None until an item has been stored.
    grows: bool = False
    copied: frozenset[int] = frozenset()  # The columns whose arrays are read as copies.
    in_heap: bool = False


class Traffic(enum.Enum):
    """What happens to a column of arrays."""

    PUT = enum.auto()  # The operand is copied into a row.
    VIEW = enum.auto()  # The result is a row.
    COPY = enum.auto()  # The operand is a copy of a row.
    POP = enum.auto()  # The same, of a row that has left the list.
    GATHER = enum.auto()  # All its rows are read.
    MOVE = enum.auto()  # Its rows may go to new memory, and the old memory stays as it is.
    OVERWRITE = enum.auto()  # A row may get another item.
    NEW = enum.auto()  # A list is made.


@dataclass(frozen=True)
class ListEvent:
    traffic: Traffic
    columns: frozenset[tuple[Hashable, int]]  # Where the list can have been made, and a position.
    location: Location


@dataclass(frozen=True)
class Appender:
    """How the iterations of a parallel loop reach an outer list."""

    grown: Struct  # The list, with room for all that they append.
    cursor: Value  # A cell that holds the next free row.


@dataclass
class ListRecords:
    # The lists that the parallel loop in progress appends to. None until it is traced again.
    appenders: dict[Struct, Appender | None] = field(default_factory=dict)
    # By its identity, each list that compiled code has made, and where it can have been made.
    sites: dict[int, tuple[Object, frozenset[Hashable]]] = field(default_factory=dict)
    events: dict[Op, ListEvent] = field(default_factory=dict)  # At a `Retype`, which costs nothing.
    grown: set[Value] = field(default_factory=set)  # The results of branches that make room.
    edited: set[Value] = field(default_factory=set)  # Columns whose rows may be written again.
    structs: set[Struct] = field(default_factory=set)  # Those that are copies of items, or copied.
    copies: dict[Struct, tuple[Struct, Way]] = field(default_factory=dict)  # Where each is from.
    references: list[Reference] = field(default_factory=list)
    stored: set[tuple[Hashable, Way]] = field(default_factory=set)  # By site: the parts replaced.
    lent: set[tuple[Hashable, Way]] = field(default_factory=set)  # And those in other lists.
    passed: dict[Struct, ListUse] = field(default_factory=dict)  # The lists from Python.
    layouts: dict[ListLayout, ListLayout] = field(default_factory=dict)  # Equal ones are one.
    # By the site of a list, the sites of the fixed lists that are in its items.
    contents: dict[Hashable, set[Hashable]] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)  # For `explain`.
    heaps: dict[Hashable, Struct] = field(default_factory=dict)  # That of a class is under it.
    made: set[type] = field(default_factory=set)  # The classes that compiled code has called.

    def is_in_heap(self, thing: Object) -> bool:
        return (
            isinstance(thing, Reference)
            and not thing.way
            and self.heaps.get(thing.cls) is thing.listed
        )
