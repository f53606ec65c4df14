"""From a fixed list to one of run-time length, and from that to an array or a result."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from unspool.frontend.library.broadcasting import anywhere
from unspool.frontend.semantics.lists import columns, methods
from unspool.frontend.semantics.lists.heap import heap_of, storage_of, table_of
from unspool.frontend.semantics.lists.storage import Column, ListStorage, Pooled
from unspool.frontend.symbolic.lists import (
    DynamicList,
    Reference,
    Traffic,
    is_dynamic,
)
from unspool.frontend.symbolic.values import (
    ArrayValue,
    Lazy,
    Maybe,
    Number,
    Object,
    OneOf,
    Struct,
    expect,
    integer,
)
from unspool.frontend.symbolic.views import ZERO, View, plus
from unspool.frontend.variables import list_sites
from unspool.frontend.variables.state import Tracer
from unspool.ir import build, nodes, ops
from unspool.ir.build import Values, i64
from unspool.ir.core import Value
from unspool.ir.types import I64, Array
from unspool.packed_lists import Packing
from unspool.structure import Leaf, Node, Structure

_UNEVEN = nodes.Failure(ValueError, "the arrays of this list have different shapes")
_HAS_NONE = nodes.Failure(TypeError, "an item of this list is None")


def made_at(cx: Tracer, site: Hashable, items: list[Object]) -> Object:
    """The new list of these items, which is of run-time length if an earlier trace needed that."""
    if list_sites.learned(cx, site) is None:
        return list_sites.record(cx, items, [site])
    made = columns.new_list(cx, site)
    storage = storage_of(cx, made)
    for item in items:
        storage.admit(item)
    if items:
        storage.reserve(plus(storage.head, i64(len(items))))
    for row, item in enumerate(items):
        columns.store(cx, made, plus(storage.head, i64(row)), item, is_new=True)
        storage.lengthen(i64(row + 1))
    storage.lengthen(i64(len(items)))
    return made


def _count(storage: ListStorage) -> Value:
    """In a kernel the room for an array that is made of the list needs a bound."""
    if storage.is_stack and storage.rows:
        return ops.minimum(storage.count, storage.rows[0].shape[0])
    return storage.count


def _in_use(storage: ListStorage, rows: View) -> Lazy:
    head = storage.head
    shape = (_count(storage), *rows.shape[1:])
    return Lazy(
        shape, rows.element, lambda at: rows.at([plus(head, at[0]), *at[1:]]), anywhere(rows)
    )


def as_array(cx: Tracer, listed: Struct) -> ArrayValue:
    """What `np.array` makes of it."""
    storage = storage_of(cx, listed)
    if storage.layout.item is None:
        return cx.allocate(cx.precision, [ZERO])
    if _inner_lists(storage.layout.item):
        return expect(View, cx.force(cx.call(_nested_array, listed)))
    storage.mark_all(Traffic.GATHER)
    return _stacked(storage, storage.layout.item, iter(storage.columns))


def _inner_lists(form: Structure | None) -> list[Node]:
    if not isinstance(form, Node):
        return []
    return (
        [form] if form.cls is DynamicList else [n for c in form.children for n in _inner_lists(c)]
    )


def _nested_array(rows: Any) -> Any:
    return np.array([np.array(row) for row in rows])


def _stacked(storage: ListStorage, form: Structure, rest: Iterator[Column]) -> ArrayValue:
    cx = storage.cx
    if isinstance(form, Leaf):
        column = next(rest)
        if isinstance(column, View):
            return _in_use(storage, column)
        assert isinstance(form.type, Array)
        return _from_pool(storage, column, form.type)
    if isinstance(form, Node) and form.cls is Maybe:
        present = cx.call(np.all, _stacked(storage, form.children[0], rest))
        build.check(expect(Number, present).value, _HAS_NONE)
        return _stacked(storage, form.children[1], rest)
    if not (isinstance(form, Node) and issubclass(form.cls, tuple | list)):
        hint = "take numbers out of its items first, as in `np.array([p.mass for p in items])`"
        raise cx.error("the items of this list are not numbers, arrays or tuples of them", hint)
    parts = tuple(_stacked(storage, child, rest) for child in form.children)
    return expect(View, cx.force(cx.call(np.stack, parts, 1)))


def _from_pool(storage: ListStorage, column: Pooled, type: Array) -> Lazy:
    places, count = _in_use(storage, column.places), _count(storage)

    def common_length(axis: int) -> Value:
        def at(k: Value) -> Value:
            return places.at([k, i64(1 + axis)])

        (first,) = build.if_(count > 0, lambda: [at(ZERO)], lambda: [ZERO])
        (odd,) = build.parallel(
            [count], lambda k: [build.cast(ops.ne(at(k), first), I64)], [(ops.add, ZERO)]
        )
        build.check(ops.eq(odd, 0), _UNEVEN)
        return first

    shape = [common_length(axis) if n is None else i64(n) for axis, n in enumerate(type.shape)]

    def element(at: Values) -> Value:
        flat = ZERO
        for index, length in zip(at[1:], shape, strict=True):
            flat = flat * length + index
        return column.pool.at([places.at([at[0], ZERO]) + flat])

    return Lazy((count, *shape), type.element, element, (*places.reads, *anywhere(column.pool)))


def _has_loans(form: Structure | None) -> bool:
    return isinstance(form, Node) and (form.cls is Reference or any(map(_has_loans, form.children)))


def packed(cx: Tracer, listed: Struct, container: type) -> dict[Hashable, Object]:
    """The parts of a `PackedList`: the rows in use of each column, after its pool if it has one."""
    storage = storage_of(cx, listed)
    if _has_loans(storage.layout.item):
        list_sites.share_instances(cx)
        reason = "this list cannot be returned, as its objects are in another where they change"
        raise cx.error(reason, "return their indices, or a list of a `copy.copy` of each")
    storage.mark_all(Traffic.GATHER)
    arrays: list[Object] = []
    for column, rows in zip(storage.columns, storage.rows, strict=True):
        if isinstance(column, Pooled):
            arrays.append(Lazy([column.used.value], column.pool.element, column.pool.at))
        arrays.append(_in_use(storage, rows))
    for inner in _inner_lists(storage.layout.item):
        layout = list_sites.learned(cx, next(iter(list_sites.inner_sites(inner))))
        arrays += [table_of(cx), heap_of(cx, layout.item if layout else None)]
    pooled = tuple(isinstance(column, Pooled) for column in storage.columns)
    packing = Packing(storage.layout.item, pooled, container, Maybe, DynamicList, OneOf)
    first: dict[Hashable, Object] = {packing: integer(storage.count)}
    return first | {"maxlen": listed.fields.get("maxlen")} | dict(enumerate(arrays))


def _as_rows(part: Any) -> Any:
    return part if part.ndim > 1 else part[None]


def _as_columns(part: Any) -> Any:
    return part if part.ndim > 1 else part[:, None]


def _itself(part: Any) -> Any:
    return part


def _concatenate(parts: Any, /, axis: Any = 0) -> Any:
    return methods.concatenated(np.ravel if axis is None else _itself, parts, axis or 0)


def _hstack(parts: Any, /) -> Any:
    return methods.concatenated(_itself, parts, int(parts[0].ndim > 1))


_JOINS: Mapping[object, Any] = {
    np.concatenate: _concatenate,
    np.hstack: _hstack,
    np.vstack: lambda parts, /: methods.concatenated(_as_rows, parts, 0),
    np.column_stack: lambda parts, /: methods.concatenated(_as_columns, parts, 1),
}


def ragged_join(cx: Tracer, function: Object, args: Sequence[Object]) -> Object:
    """What stands for `function`, if it joins a list of arrays whose shapes can differ."""
    if not (args and is_dynamic(args[0]) and function in _JOINS):
        return None
    item = storage_of(cx, args[0]).layout.item
    is_ragged = isinstance(item, Leaf) and isinstance(item.type, Array) and None in item.type.shape
    join: Object = _JOINS[function] if is_ragged else None
    return join
