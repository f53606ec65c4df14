"""The operations on a list that are built directly as IR. `methods` is written on top of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from unspool.frontend.flow import merging
from unspool.frontend.semantics.lists import columns
from unspool.frontend.semantics.lists.heap import storage_of
from unspool.frontend.semantics.lists.storage import ListStorage
from unspool.frontend.symbolic.indexing import as_index
from unspool.frontend.symbolic.lists import DynamicDeque, ListLayout, Traffic, is_dynamic
from unspool.frontend.symbolic.values import Intrinsic, Number, Object, Struct, integer, kind_of
from unspool.frontend.symbolic.views import ZERO, plus
from unspool.frontend.variables import list_sites, objects
from unspool.frontend.variables.state import Tracer
from unspool.ir import build, nodes, ops
from unspool.ir.core import Value

_SLACK = 16  # Free rows before the head, beyond as many as there are items.

STORING: list[Callable[..., Object]] = []  # Those that take an item which may be None.


def _primitive(implementation: Callable[..., Object]) -> Any:
    return Intrinsic(implementation)


def _storing(implementation: Callable[..., Object]) -> Any:
    STORING.append(implementation)
    return Intrinsic(implementation)


def _noun(listed: Struct) -> str:
    return "deque" if listed.cls is DynamicDeque else "list"


def _row(cx: Tracer, listed: Struct, index: Object, what: str) -> Value:
    storage = storage_of(cx, listed)
    failure = nodes.Failure(
        IndexError, f"{what} out of range: it is {{0}}, and the length is {{1}}"
    )
    position = as_index(cx, objects.ready(cx, index), f"an index of a {_noun(listed)}")
    return plus(storage.head, build.index(position, storage.count, failure))


@_primitive
def new(cx: Tracer, count: Object = None) -> Object:
    """A list that is empty, or whose `count` items are about to be set by `put_new`."""
    return columns.new_list(cx, cx.site, None if count is None else as_index(cx, count))


@_primitive
def new_like(cx: Tracer, example: Number) -> Object:
    """An empty list for such numbers. To say so spares the trace that would find it out."""
    layout = ListLayout(list_sites.form_of(cx, example), grows=True)
    cx.assumptions.layouts.setdefault(cx.site, layout)
    return columns.new_list(cx, cx.site)


@_primitive
def new_deque(cx: Tracer, maxlen: Object) -> Object:
    return columns.new_list(cx, cx.site, None, DynamicDeque, maxlen=maxlen)


@_primitive
def changeable(cx: Tracer, thing: Object) -> Object:
    if not is_dynamic(thing):
        list_sites.make_dynamic(cx, thing)
        reason = f"compiled code cannot change {kind_of(thing)} that it has not made"
        raise cx.error(reason, "change a copy, made with `list(...)`, and return that")
    return thing


@_primitive
def length(cx: Tracer, listed: Struct) -> Object:
    return integer(storage_of(cx, listed).count)


@_primitive
def get(cx: Tracer, listed: Struct, index: Object) -> Object:
    return columns.load(cx, listed, _row(cx, listed, index, f"{_noun(listed)} index"))


@_storing
def put(cx: Tracer, listed: Struct, index: Object, thing: Object) -> None:
    columns.store(cx, listed, _row(cx, listed, index, "list assignment index"), thing)


@_storing
def put_new(cx: Tracer, listed: Struct, position: Number, thing: Object) -> None:
    row = plus(storage_of(cx, listed).head, position.value)
    columns.store(cx, listed, row, thing, is_new=True)


@_storing
def push(cx: Tracer, listed: Struct, thing: Object) -> None:
    storage = storage_of(cx, listed)
    storage.admit(thing)
    if _is_compacted(cx, storage):
        if appender := cx.lists.appenders.setdefault(listed, None):
            row = build.load(appender.cursor, ())
            columns.store(cx, appender.grown, row, thing, is_new=True)
            build.store(appender.cursor, (), row + 1)
        return
    storage.reserve(plus(storage.head, storage.count) + 1)
    columns.store(cx, listed, plus(storage.head, storage.count), thing, is_new=True)
    storage.lengthen(storage.count + 1)


def _is_compacted(cx: Tracer, storage: ListStorage) -> bool:
    """Whether a parallel loop can append to it by stream compaction.

    It must be older than the one such loop in progress, and have only plain columns.
    """
    listed = storage.struct
    is_shared = len(cx.grids) == 1 and listed.birth < cx.grids[0][0] and not storage.is_stack
    is_plain = storage.slides and not listed.twins()
    return is_shared and is_plain and storage.columns == storage.rows


@_storing
def push_left(cx: Tracer, listed: Struct, thing: Object) -> None:
    """With no room before the head, the items move up by more than their number."""
    storage = storage_of(cx, listed)
    storage.admit(thing)

    def make_room() -> None:
        head = storage.count + _SLACK // 2
        storage.reserve(head + storage.count)
        _slide(storage, head)

    merging.choose(cx, ops.eq(storage.head, 0), make_room, lambda: None)
    columns.store(cx, listed, storage.head - 1, thing, is_new=True)
    storage.assign("<head>", storage.head - 1)
    storage.assign("<count>", storage.count + 1)


def _taken(cx: Tracer, listed: Struct, row: Value) -> Object:
    storage = storage_of(cx, listed)
    message = "pop from an empty deque" if listed.cls is DynamicDeque else "pop from empty list"
    build.check(storage.count > 0, nodes.Failure(IndexError, message))
    found = columns.load(cx, listed, row, popped=True)
    storage.assign("<count>", storage.count - 1)
    storage.mark_all(Traffic.OVERWRITE)
    return found


@_primitive
def pop(cx: Tracer, listed: Struct) -> Object:
    storage = storage_of(cx, listed)
    return _taken(cx, listed, plus(storage.head, storage.count - 1))


@_primitive
def pop_left(cx: Tracer, listed: Struct) -> Object:
    """The items move down once the free rows far outnumber them, so a pop takes constant time."""
    storage = storage_of(cx, listed)
    found = _taken(cx, listed, storage.head)
    storage.assign("<head>", storage.head + 1)
    if storage.slides:
        is_far = storage.head > 2 * storage.count + _SLACK
        merging.choose(cx, is_far, lambda: _slide(storage, ZERO), lambda: None)
    return found


def _slide(storage: ListStorage, head: Value) -> None:
    """The old rows and the new ones do not overlap."""
    old = storage.head
    build.for_(storage.count, (), lambda k: storage.move_row(plus(head, k), plus(old, k)))
    storage.assign("<head>", head)
    storage.mark_all(Traffic.OVERWRITE)


@_primitive
def truncate(cx: Tracer, listed: Struct, count: Number) -> None:
    storage = storage_of(cx, listed)
    storage.assign("<count>", as_index(cx, count))
    storage.mark_all(Traffic.OVERWRITE)


@_primitive
def swap(cx: Tracer, listed: Struct, a: Number, b: Number) -> None:
    """The two positions are in range."""
    storage = storage_of(cx, listed)
    storage.swap_rows(*(plus(storage.head, as_index(cx, position)) for position in (a, b)))
    storage.mark_all(Traffic.OVERWRITE)
