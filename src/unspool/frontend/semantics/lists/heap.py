"""Lists that need a run-time identity: those inside another list, or swapped and then changed.

Such a list is a number. A table has the rows that it takes in a heap, which is one long list for
all of them that have the same kind of item. A list that is full moves to the end of the heap, and
nothing is freed before the call ends.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from unspool.frontend.flow import merging
from unspool.frontend.semantics.lists.storage import ListStorage, allocated
from unspool.frontend.symbolic.lists import DynamicList, ListLayout, Traffic
from unspool.frontend.symbolic.values import Number, Object, Struct, expect, integer
from unspool.frontend.symbolic.views import ZERO
from unspool.frontend.variables import list_sites
from unspool.frontend.variables.state import Tracer
from unspool.ir import build
from unspool.ir.core import Value, collect
from unspool.ir.types import I64
from unspool.structure import Leaf, Node, Structure

_SPAN = ("<head>", "<count>", "<end>")
_TABLE = Node(tuple, _SPAN, (Leaf(I64, True),) * len(_SPAN))


def storage_of(cx: Tracer, listed: Struct) -> ListStorage:
    return _HeapStorage(cx, listed) if "<id>" in listed.fields else ListStorage(cx, listed)


def heap_of(cx: Tracer, item: Structure | None) -> Struct:
    return lasting_list(cx, ("<heap>", item), item)


def lasting_list(cx: Tracer, site: Hashable, item: Structure | None) -> Struct:
    """It is made before the function starts, so it is older than any loop."""
    if site not in cx.lists.heaps:
        cx.assumptions.layouts.setdefault(site, ListLayout(item, grows=True))
        private, cx.private = cx.private, None
        with collect(cx.parameters.prologue):
            made = allocated(cx, site, None, DynamicList, {"<changes>": integer(0)})
        made.birth, cx.private, cx.lists.heaps[site] = -1, private, made
    return cx.lists.heaps[site]


def table_of(cx: Tracer) -> Struct:
    return heap_of(cx, _TABLE)


def in_heap(cx: Tracer, sites: Iterable[Hashable], number: Object) -> Struct:
    """The list that has this number. Its sites have one layout."""
    sites = frozenset(sites)
    fields = {"<layout>": list_sites.learned(cx, next(iter(sites))), "<id>": number}
    return list_sites.record(cx, Struct(DynamicList, fields), sites)


def new_in_heap(cx: Tracer, site: Hashable, count: Value | None) -> Struct:
    table = ListStorage(cx, table_of(cx))
    number = table.count
    table.reserve(number + 1)
    table.assign("<count>", number + 1)
    for column in table.rows:
        column.store([number], ZERO)
    made = in_heap(cx, [site], integer(number))
    if count is not None:
        storage = _HeapStorage(cx, made)
        storage.move(count)
        storage.assign("<count>", count)
    return made


class _HeapStorage(ListStorage):
    slides = False

    def __init__(self, cx: Tracer, struct: Struct) -> None:
        super().__init__(cx, struct)
        self.number = expect(Number, self.field("<id>")).value
        self.table = ListStorage(cx, table_of(cx))
        self.heap = ListStorage(cx, heap_of(cx, self.layout.item))

    def field(self, name: str) -> Object:
        if name in _SPAN:
            return integer(self.table.rows[_SPAN.index(name)].at([self.number]))
        return super().field(name) if name in self.struct.fields else self.heap.field(name)

    @property
    def version(self) -> tuple[Object, ...]:
        return (self.table.field("<changes>"),)

    def _set(self, name: str, thing: Object | Value) -> None:
        assert isinstance(thing, Value)
        self.table.assign("<changes>", expect(Number, self.table.field("<changes>")).value + 1)
        self.table.rows[_SPAN.index(name)].store([self.number], thing)

    def reserve(self, end: Value) -> None:
        is_full = end > expect(Number, self.field("<end>")).value
        merging.choose(self.cx, is_full, lambda: self.move(2 * (end - self.head)), lambda: None)

    def move(self, room: Value) -> None:
        heap, old = self.heap, self.head
        start = heap.count
        heap.reserve(start + room)
        heap.clear_rows(start, room)
        build.for_(self.count, (), lambda k: heap.move_row(start + k, old + k))
        heap.assign("<count>", start + room)
        self.assign("<head>", start)
        self.assign("<end>", start + room)

    def mark(self, traffic: Traffic, place: int, array: Value) -> Value:
        return self.heap.mark(traffic, place, array)

    def load_leaf(self, place: int, leaf: Leaf, row: Value, popped: bool) -> Object:
        return self.heap.load_leaf(place, leaf, row, popped)

    def store_leaf(self, place: int, row: Value, thing: Object, is_new: bool) -> None:
        self.heap.store_leaf(place, row, thing, is_new)
