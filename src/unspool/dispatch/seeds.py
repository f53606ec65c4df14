"""Tangents and cotangents, from the form in which users give them to a program's arguments."""

from __future__ import annotations

import itertools
import operator
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from unspool import records, sparse_formats, structure, trees
from unspool.dispatch.devices import Device, adopted, copy_before_call
from unspool.errors import describe
from unspool.ir.types import Array, element_of, holds_floats, rank_of
from unspool.labelled import Table, columns_of
from unspool.packed_lists import PackedList, Packing
from unspool.pairs import as_pairs
from unspool.staging.steps import in_words
from unspool.structure import Leaf, Node, Static, Structure


def seeds(
    given: Any, form: Structure, shapes: Sequence[tuple[int, ...]], name: str, device: Device
) -> list[Any]:
    """One for each float leaf of `form`, whose shapes these are. Other leaves are ignored."""
    found = zip(matched(given, form, name), shapes, strict=True)
    return [_converted(value, leaf, shape, path, device) for (value, leaf, path), shape in found]


def require_patterns(given: Any, form: Structure, primal: Iterator[Any], path: str) -> None:
    """A seed for a sparse matrix must store the same entries. `primal` has the leaves of `form`."""
    has_floats = any(holds_floats(leaf.type) for _, leaf in structure.leaves(form))
    if isinstance(form, Node) and has_floats and not sparse_formats.is_sparse(form.cls):
        children = _children(given, form, path)
        for key, child, part in zip(form.keys, children, form.children, strict=True):
            require_patterns(child, part, primal, trees.path_of(path, form.cls, key))
        return
    own = [next(primal) for _ in structure.leaves(form)]
    if isinstance(form, Node) and has_floats:
        pattern = trees.flatten(given)[0][1:]
        if not all(map(np.array_equal, pattern, own[1:])):
            hint = "take a `.copy()` of the matrix, and set its `.data`"
            raise ValueError(describe(f"`{path}` must have the pattern of its matrix", hint=hint))


def matched(given: Any, form: Structure, path: str) -> Iterator[tuple[Any, Leaf, str]]:
    if isinstance(form, Leaf):
        if holds_floats(form.type):
            yield given, form, path
    elif isinstance(form, Node) and any(holds_floats(x.type) for _, x in structure.leaves(form)):
        children = _children(given, form, path)
        for key, child, part in zip(form.keys, children, form.children, strict=True):
            yield from matched(child, part, trees.path_of(path, form.cls, key))


def _children(given: Any, form: Node, path: str) -> Sequence[Any]:
    if issubclass(form.cls, tuple | list):
        if isinstance(given, tuple | list) and len(given) == len(form.keys):
            return given
    elif form.cls is PackedList:
        if trees.is_list(given) or isinstance(given, tuple | deque):
            return _columns(given, form.keys[0], path)
    elif issubclass(form.cls, records.Records):
        if (fields := records.split(given)) is not None and vars(fields).keys() >= set(form.keys):
            return [vars(fields)[key] for key in form.keys]
    elif form.cls is dict:
        if isinstance(given, dict) and given.keys() == set(form.keys):
            return [given[key] for key in form.keys]
    elif form.cls is Table:
        if (columns := columns_of(given)) is not None:
            return [columns.get(key) for key in form.keys]
        if np.shape(given)[1:] == (len(form.keys),):
            return list(np.transpose(given))
    elif isinstance(given, form.cls):
        return [getattr(given, key, None) for key in form.keys]
    raise TypeError(
        f"`{path}` must match {in_words(form)}, and this {type(given).__name__} does not"
    )


def _columns(items: Sequence[Any], packing: Packing, path: str) -> list[Any]:
    """The children of a `PackedList`, with None for all but the floats."""
    item = packing.item or Static(None)
    rows = [[x for x, _, _ in matched(each, item, f"{path}[{k}]")] for k, each in enumerate(items)]
    places = itertools.count()
    children: list[Any] = [None, None]
    for (_, leaf), is_pooled in zip(structure.leaves(item), packing.pooled, strict=True):
        column: Any = None
        if holds_floats(leaf.type):
            column = list(map(operator.itemgetter(next(places)), rows))
            column = np.concatenate([[], *column], axis=None) if is_pooled else np.array(column)
        children += [column, None] if is_pooled else [column]
    return children


def _converted(value: Any, leaf: Leaf, shape: tuple[int, ...], path: str, device: Device) -> Any:
    dtype = element_of(leaf.type).dtype
    shape = shape[: rank_of(leaf.type)]  # A complex result has one more axis, for its parts.
    if type(value) not in (np.ndarray, float, tuple, list):
        _, found = trees.flatten(value, path=path)
        if not isinstance(found, Leaf):
            raise TypeError(f"`{path}` must be {in_words(leaf)}, not {in_words(found)}")
        if trees.on_device(value):
            value = _shaped(adopted(value, path), shape, path)
            if isinstance(leaf.type, Array) and value.dtype == dtype and not device.is_host:
                return as_pairs(value) if value.dense else copy_before_call(as_pairs(value))
    array = _shaped(trees.as_numpy(value), shape, path)
    if array.dtype.kind not in "biuf" + dtype.kind:
        numbers = "numbers" if dtype.kind == "c" else "real numbers"
        raise TypeError(f"`{path}` must hold {numbers}, not {array.dtype}")
    if not isinstance(leaf.type, Array):
        return as_pairs(dtype.type(array[()]))
    usable = array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned
    return as_pairs(array if usable else np.array(array, dtype, order="C"))


def _shaped(array: Any, shape: tuple[int, ...], path: str) -> Any:
    if tuple(array.shape) != shape:
        raise ValueError(f"`{path}` must have shape {shape}, not {tuple(array.shape)}")
    return array
