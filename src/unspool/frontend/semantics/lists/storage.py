"""The storage of a list: a struct of arrays, with a column for each number or array in an item.

On the host a full column is copied into one twice as long. In a kernel, which cannot allocate as it
goes, a column is a stack like that of a recursion; if it fills, the call starts again with more.
Arrays whose shapes are not fixed lie end to end in a pool, and their column has offsets and shapes.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from unspool.errors import ListOverflow
from unspool.frontend.library.broadcasting import as_array, converted, fill, same_shape
from unspool.frontend.library.promotion import convert
from unspool.frontend.symbolic.assumptions import Need
from unspool.frontend.symbolic.lists import ListEvent, ListLayout, Traffic
from unspool.frontend.symbolic.values import (
    ArrayValue,
    Invalid,
    Number,
    Object,
    Struct,
    expect,
    integer,
    known_length,
)
from unspool.frontend.symbolic.views import ZERO, AffineIndex, IndexMap, View, plus
from unspool.frontend.variables import identity, list_sites, objects
from unspool.frontend.variables.state import Tracer
from unspool.ir import build, nodes
from unspool.ir.build import Values, i64
from unspool.ir.core import Op, Value, collect, emit, emit_all
from unspool.ir.traverse import edited
from unspool.ir.types import I64, Array, Scalar
from unspool.structure import Leaf, Node, Structure, leaves

_FIRST_ROWS = 16
_FULL = nodes.Failure(ListOverflow, "a list in a parallel loop has outgrown its {0} elements")
_UNLIKE = "the arrays of this list have the shape {}, but this one has {}"


class Pooled(NamedTuple):
    """A row of `places` has the offset of an array in `pool`, and then its lengths."""

    pool: View
    used: Number
    places: View


Column = View | Pooled


class ListStorage:
    """The fields of a list, as they are on the current path."""

    slides = True  # Whether the items may move into the rows before the head.

    def __init__(self, cx: Tracer, struct: Struct) -> None:
        self.cx, self.struct = cx, struct

    def field(self, name: str) -> Object:
        struct = self.struct
        return objects.ready(
            self.cx, self.cx.path.variables.get((struct, name), struct.fields[name])
        )

    @property
    def layout(self) -> ListLayout:
        return expect(ListLayout, self.field("<layout>"))

    @property
    def count(self) -> Value:
        return expect(Number, self.field("<count>")).value

    @property
    def head(self) -> Value:
        return expect(Number, self.field("<head>")).value

    @property
    def version(self) -> tuple[Object, ...]:
        """A token that changes when the length does. Reading it emits no code."""
        return self.field("<head>"), self.field("<count>")

    @property
    def is_stack(self) -> bool:
        return self.field("<is_stack>") is True

    @property
    def columns(self) -> list[Column]:
        held = expect(tuple, self.field("<columns>"))
        return [column if isinstance(column, View) else Pooled(*column) for column in held]

    @property
    def rows(self) -> list[View]:
        """Of each column, the array that has a row for each item."""
        return [c if isinstance(c, View) else c.places for c in self.columns]

    def assign(self, name: str, thing: Object | Value) -> None:
        """After any change to the rows in use but `lengthen`, one may be written again."""
        self._note_edit()
        self._set(name, thing)

    def lengthen(self, count: Value) -> None:
        """Take the rows that have been appended into use."""
        self._set("<count>", count)

    def _set(self, name: str, thing: Object | Value) -> None:
        """A parallel loop that changes the length of an outer list runs in order."""
        cx, struct = self.cx, self.struct
        birth = min(each.birth for each in struct.originals or [struct])
        grids = cx.grids[self.is_stack :]  # A stack is made inside the outermost one.
        cx.assumptions.require(Need.ORDER, [site for start, site in grids if start > birth])
        cx.store((struct, name), integer(thing) if isinstance(thing, Value) else thing)
        notes = [(cx.location, "this changes a list that was chosen at run time")]
        reason = "this list may have been changed under another name"
        hint = "make a new one where the two names are swapped or chosen"
        for twin in struct.twins():
            remedy = partial(list_sites.put_in_heap, cx, struct, twin)
            cx.store((twin, name), Invalid(lambda: cx.error(reason, hint, notes), remedy))

    def set_columns(self, columns: Sequence[Column]) -> None:
        self._set("<columns>", _held(columns))

    def learn(self, **changes: Any) -> None:
        sites = list_sites.sites_of(self.cx, self.struct)
        list_sites.learn(self.cx, sites, replace(self.layout, **changes))

    def admit(self, thing: Object, way: Sequence[Hashable] = ()) -> None:
        """Restart the trace if the layout is too narrow for `thing`."""
        cx, item = self.cx, self.layout.item
        self.learn(item=_widened(cx, item, way, list_sites.form_of(cx, thing)))

    # Events

    def mark(self, traffic: Traffic, place: int, array: Value) -> Value:
        """Tell the check on aliases what happens here. Gives a new handle to `array`."""
        cx = self.cx
        op = emit(nodes.Retype(operands=(array,), results=(array.fresh(),)))
        columns = frozenset((site, place) for site in list_sites.sites_of(cx, self.struct))
        cx.lists.events[op] = ListEvent(traffic, columns, cx.location)
        return op.result

    def mark_all(self, traffic: Traffic) -> None:
        """What is in a pool is never overwritten."""
        if traffic is Traffic.OVERWRITE:
            identity.replace_at(self.cx, self.struct, ())
        for place, column in enumerate(self.columns):
            if isinstance(column, Pooled):
                kind = Traffic.MOVE if traffic is Traffic.OVERWRITE else traffic
                self.mark(kind, place, _base(column.pool))
            elif column.rank > 1:
                self.mark(traffic, place, _base(column))

    def _note_edit(self) -> None:
        """The list is not append-only."""
        pools = [column.pool for column in self.columns if isinstance(column, Pooled)]
        self.cx.lists.edited.update(map(_base, (*self.rows, *pools)))

    # Growth

    def reserve(self, end: Value) -> None:
        """Make room for the rows up to `end`."""
        if self.cx.in_parallel and not self.is_stack:
            self.learn(grows=True)
        columns, rows = self.columns, self.rows
        if not rows:
            return
        if self.is_stack:
            build.check(end <= rows[0].shape[0], _FULL, rows[0].shape[0])
            return
        used = plus(self.head, self.count)

        def larger(old: View) -> Value:
            new = _growable(old.element, (end + used, *old.shape[1:]), name=_base(old).name)
            self.cx.each((used, *old.shape[1:]), lambda at: new.store(at, old.at(at)))
            return _base(new)

        handles = build.if_(
            end > rows[0].shape[0],
            lambda: [larger(view) for view in rows],
            lambda: [_of_any_length(view) for view in rows],
        )
        self.cx.lists.grown.update(handles)
        grown = [
            View.of(h, (build.dim(h, 0), *v.shape[1:])) for h, v in zip(handles, rows, strict=True)
        ]
        self.set_columns(
            [
                g if isinstance(c, View) else c._replace(places=g)
                for c, g in zip(columns, grown, strict=True)
            ]
        )
        self.mark_all(Traffic.MOVE)

    def _with_room(self, column: Pooled, size: Value) -> Pooled:
        """On the host a full pool is garbage-collected: its live arrays go to a new one."""
        pool, used, places = column.pool, column.used.value, column.places
        if self.is_stack:
            build.check(used + size <= pool.shape[0], _FULL, pool.shape[0])
            return column
        head, count = self.head, self.count

        def size_at(k: Value) -> Value:
            return build.product(_place(places, head + k)[1:])

        def compact() -> Values:
            (live,) = build.for_(count, [size], lambda k, total: [total + size_at(k)])
            new = _growable(pool.element, [2 * live + count], name=_base(pool).name)

            def move(k: Value, end: Value) -> Values:
                start, length = places.at([head + k, ZERO]), size_at(k)
                self.cx.each(
                    [length], lambda at: new.store([end + at[0]], pool.at([start + at[0]]))
                )
                places.store([head + k, ZERO], end)
                return (end + length,)

            return _base(new), *build.for_(count, [ZERO], move)

        handle, used = build.if_(
            used + size > pool.shape[0], compact, lambda: (_of_any_length(pool), used)
        )
        self.cx.lists.grown.add(handle)
        return Pooled(View.of(handle), integer(used), places)

    # Rows

    def clear_rows(self, start: Value, count: Value) -> None:
        """Rows that have no item yet are still read, as when a pool is collected."""
        self._note_edit()
        for rows in self.rows:

            def clear(at: Values, rows: View = rows) -> None:
                rows.store([plus(start, at[0]), *at[1:]], build.zero(rows.element))

            self.cx.each((count, *rows.shape[1:]), clear)

    def move_row(self, target: Value, source: Value) -> None:
        self._note_edit()
        for rows in self.rows:
            fill(self.cx, rows.item(target), rows.item(source))

    def swap_rows(self, a: Value, b: Value) -> None:
        self._note_edit()
        for rows in self.rows:

            def swap(at: Values, rows: View = rows) -> None:
                first, second = rows.at([a, *at]), rows.at([b, *at])
                rows.store([a, *at], second)
                rows.store([b, *at], first)

            self.cx.each(rows.shape[1:], swap)

    def load_leaf(self, place: int, leaf: Leaf, row: Value, popped: bool) -> Object:
        column = self.columns[place]
        if isinstance(column, View) and not isinstance(leaf.type, Array):
            return Number(column.at([row]), leaf.weak)
        if isinstance(column, Pooled):
            assert isinstance(leaf.type, Array)
            offset, *found = _place(column.places, row)
            shape = [
                n if k is None else i64(k) for n, k in zip(found, leaf.type.shape, strict=True)
            ]
            base = self.mark(Traffic.VIEW, place, _base(column.pool))
            view = _in_pool(base, offset, shape)
        else:
            base = self.mark(Traffic.VIEW, place, _base(column))
            view = replace(column, maps=(replace(column.maps[0], base=base),)).item(row)
        if not popped and place not in self.layout.copied:
            return view
        copy = self.cx.copy(view) if isinstance(column, View) or not self.is_stack else view
        if copy is not view:
            self.mark(Traffic.POP if popped else Traffic.COPY, place, _base(copy))
        return copy

    def store_leaf(self, place: int, row: Value, thing: Object, is_new: bool) -> None:
        cx, columns = self.cx, self.columns
        column = columns[place]
        if not is_new:
            self._note_edit()
        if isinstance(column, View) and isinstance(thing, Number):
            column.store([row], convert(thing, column.element))
            return
        assert isinstance(thing, ArrayValue)
        array = thing
        if isinstance(column, Pooled):
            size = build.product(array.shape)
            column = self._with_room(column, size)
            offset, pool = column.used.value, column.pool
            fill(cx, _in_pool(_base(pool), offset, array.shape), converted(cx, array, pool.element))
            for axis, number in enumerate((offset, *array.shape)):
                column.places.store([row, i64(axis)], number)
            columns[place] = column._replace(used=integer(offset + size))
            self.set_columns(columns)
            self.mark(Traffic.MOVE, place, _base(pool))
        else:
            target = column.item(row)
            same_shape(cx, [target, as_array(cx, array)], _UNLIKE)
            fill(cx, target, converted(cx, array, column.element))
            if not is_new:
                self.mark(Traffic.OVERWRITE, place, _base(column))
        for index_map in array.maps if isinstance(array, View) else ():
            self.mark(Traffic.PUT, place, index_map.base)


def _base(view: View) -> Value:
    return view.maps[0].base


def _held(columns: Sequence[Column]) -> Object:
    return tuple(column if isinstance(column, View) else tuple(column) for column in columns)


def _place(places: View, row: Value) -> list[Value]:
    def marked(op: Op) -> list[Op] | None:
        return [replace(op, placing=True)] if isinstance(op, nodes.Load) else None

    with collect() as code:
        place = [places.at([row, i64(k)]) for k in range(_base(places).array.shape[1] or 0)]
    emit_all(edited(code, marked))
    return place


def _in_pool(pool: Value, offset: Value, shape: Sequence[Value]) -> View:
    steps = [(axis, build.product(shape[axis + 1 :])) for axis in range(len(shape))]
    return View(tuple(shape), (IndexMap(pool, (AffineIndex.summing(offset, steps),)),))


def _of_any_length(view: View) -> Value:
    type = _base(view).array
    return build.retype(_base(view), replace(type, shape=(None, *type.shape[1:])))


def _growable(
    element: Scalar, shape: Sequence[Value], is_stack: bool = False, name: str = ""
) -> View:
    """An array whose type does not say how many rows it has."""
    handle = Value(Array(element, (None, *map(known_length, shape[1:]))), name)
    emit(nodes.Alloc(operands=tuple(shape), results=(handle,), stack=is_stack, elastic=is_stack))
    return View.of(handle, (build.dim(handle, 0), *shape[1:]))


def leaves_of(form: Structure | None) -> list[Leaf]:
    return [] if form is None else [leaf for _, leaf in leaves(form)]


def allocated(
    cx: Tracer, site: Hashable, count: Value | None, cls: type, more: dict[str, Object]
) -> Struct:
    layout = list_sites.learned(cx, site) or cx.lists.layouts.setdefault(ListLayout(), ListLayout())
    in_kernel = cx.in_parallel
    is_stack = in_kernel and (layout.grows or count is None)

    def rows(element: Scalar, *shape: Value) -> View:
        if count is not None and not is_stack:
            return cx.allocate(element, (count, *shape))
        first = i64(nodes.LIST_ROWS if is_stack else _FIRST_ROWS)
        return _growable(element, (first, *shape), is_stack)

    def column(leaf: Leaf) -> Column:
        if not isinstance(leaf.type, Array):
            return rows(leaf.type)
        if None not in leaf.type.shape:
            return rows(leaf.type.element, *(i64(n or 0) for n in leaf.type.shape))
        pool = _growable(leaf.type.element, [i64(nodes.LIST_ROWS if is_stack else 0)], is_stack)
        return Pooled(pool, integer(0), rows(I64, i64(1 + leaf.type.rank)))

    columns = [column(leaf) for leaf in leaves_of(layout.item)]
    made = list_struct(
        cx, site, cls, layout, columns, ZERO if count is None else count, is_stack, more
    )
    storage = ListStorage(cx, made)
    if count is not None:
        has_pools = storage.columns != storage.rows
        if in_kernel and has_pools:
            storage.learn(grows=True)
        if is_stack:
            storage.reserve(count)
        if has_pools:
            storage.clear_rows(ZERO, count)
    storage.mark_all(Traffic.NEW)
    return made


def list_struct(
    cx: Tracer,
    site: Hashable,
    cls: type,
    layout: ListLayout,
    columns: Sequence[Column],
    count: Value,
    is_stack: bool,
    more: dict[str, Object],
) -> Struct:
    fields: dict[str, Object] = {
        "<layout>": layout,
        "<is_stack>": is_stack,
        "<columns>": _held(columns),
    }
    fields |= {"<head>": integer(0), "<count>": integer(count), **more}
    return list_sites.record(cx, Struct(cls, fields), [site])


def _widened(
    cx: Tracer, form: Structure | None, way: Sequence[Hashable], part: Structure
) -> Structure | None:
    if not way:
        return list_sites.widest(cx, form, part)
    assert isinstance(form, Node)
    children = list(form.children)
    place = form.keys.index(way[0])
    children[place] = _widened(cx, children[place], way[1:], part) or part
    return replace(form, children=tuple(children))
