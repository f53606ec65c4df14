"""Reading and writing `thing[index]` and `thing.name`."""

from __future__ import annotations

import enum
import functools
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import FunctionType, ModuleType

import numpy as np

from unspool import numba_objects
from unspool.analysis.effects import touched
from unspool.frontend import library
from unspool.frontend.flow import merging
from unspool.frontend.library.complexes import PARTS, assign_part
from unspool.frontend.library.rearranging import rearranged
from unspool.frontend.semantics import (
    containers,
    dataframes,
    hints,
    keyed_dicts,
    numba_code,
    operators,
    records,
    structs,
    text,
)
from unspool.frontend.semantics.iteration import Range, as_sequence, owner_of_shape
from unspool.frontend.semantics.lists import building, columns, hashing, methods
from unspool.frontend.symbolic.boxed import ask_for_array
from unspool.frontend.symbolic.indexing import as_index, escaped, selection, slice_of, subscript
from unspool.frontend.symbolic.lists import is_dynamic
from unspool.frontend.symbolic.unions import is_union
from unspool.frontend.symbolic.values import (
    ArrayValue,
    Bound,
    Intrinsic,
    Lazy,
    Number,
    Object,
    OneOf,
    Shared,
    Struct,
    all_are,
    integer,
    kind_of,
    known_length,
)
from unspool.frontend.symbolic.views import IndexMap, View, times
from unspool.frontend.variables import list_sites, objects
from unspool.frontend.variables.captures import adopt
from unspool.frontend.variables.reductions import ask_for_array_sum
from unspool.frontend.variables.state import Tracer
from unspool.ir import build, nodes, ops
from unspool.ir.build import i64
from unspool.ir.core import FALSE, Op, collect, emit_all


def _way_out(container: Object) -> str:
    """What to do instead of changing a container that compiled code cannot change."""
    if isinstance(container, list):
        return "change a copy, made with `list(...)`, and return that"
    if isinstance(container, dict):
        return "change a copy, made with `dict(...)`, and return that"
    return "keep values that change in an array, or in variables of their own"


def _indices(cx: Tracer, index: Object) -> tuple[Object, ...]:
    entries = as_sequence(cx, index) if isinstance(index, tuple | Struct) else None
    return tuple(_as_operand(cx, entry) for entry in ([index] if entries is None else entries))


def _as_operand(cx: Tracer, thing: Object) -> Object:
    """Beside an array, a list of run-time length stands for one."""
    thing = objects.all_ready(cx, thing)
    return building.as_array(cx, thing) if is_dynamic(thing) else thing


def get_item(cx: Tracer, container: Object, index: Object, name: str) -> Object:
    if records.is_records(container):
        return records.get_item(cx, container, index, name)
    is_scalar = isinstance(container, Number) and not container.weak
    if is_scalar and all(i is None or i is Ellipsis for i in _indices(cx, index)):
        container = cx.call(np.asarray, container)
    if dataframes.is_table(container) and isinstance(index, str):
        return dataframes.column(cx, container, index)
    if dataframes.is_table(container) and isinstance(index, list) and all_are(index, str):
        return Struct(container.cls, {key: dataframes.column(cx, container, key) for key in index})
    if isinstance(container := dataframes.as_matrix(cx, container), ArrayValue):
        indices, taints = _indices(cx, index), cx.parameters.taints
        taint = taints.indexed(container, indices)
        item = taints.untracked(functools.partial(_item_of_array, cx, container, indices, name))
        return item if item is container else taints.mark(item, taint)
    if numba_objects.is_type(container):
        return container  # Such as `float64[:]`, which only says what a typed list will hold.
    if indexer := library.subscript(container):
        return indexer(cx, container, index)
    method = structs.special(cx, container, "__getitem__")
    if method is not None:
        return cx.call(method, index)
    if isinstance(index, OneOf):
        return merging.for_each_option(
            cx, [index], lambda one: get_item(cx, container, one[0], name)
        )
    if isinstance(container, dict):
        is_number = isinstance(index, Number) and index.known is None
        if container and (is_number or not objects.is_constant(cx, index)):
            return _item_by_value(cx, container, index, name)
        if not objects.is_constant(cx, index) or objects.constant(cx, index, "") not in container:
            list_sites.make_hashed(
                cx, None if container else container
            )  # A later line may fill it.
        key = objects.constant(cx, index, f"a key of `{name}`")
        if key not in container:
            hint = f"its keys are {', '.join(map(repr, container))}"
            raise cx.misuse(container, f"`{name}` has no key {key!r}", hint)
        entry: Object = container[key]
        return entry
    if isinstance(container, Range):
        count = ops.maximum(container.count, 0)
        if isinstance(index, slice):
            first, step, length = slice_of(cx, index, count)
            return Range(container.at(first), times(step, container.step), length)
        return integer(
            container.at(build.index(as_index(cx, index), count, containers.out_of_range(name)))
        )
    items = as_sequence(cx, container)
    if items is None:
        reason = f"`{name}` is {kind_of(container)}, and cannot be indexed"
        raise cx.misuse(container, reason, "only arrays, tuples, lists and dicts can")
    if isinstance(index, slice):
        bounds = objects.constant(cx, (index.start, index.stop, index.step), "a slice of a tuple")
        assert isinstance(bounds, tuple)
        if any(isinstance(bound, float) for bound in bounds) or bounds[2] == 0:
            raise cx.error("this is not a valid slice", "use integers, and a step other than 0")
        return (list if isinstance(container, list) else tuple)(items[slice(*bounds)])
    return _item_of_sequence(cx, items, index, name)


def _item_of_array(cx: Tracer, array: ArrayValue, indices: Sequence[Object], name: str) -> Object:
    if library.is_fancy(indices):
        return library.gather(cx, array, indices, name)
    view = _part(cx, array, indices, name)
    if view.rank and any(isinstance(i, ArrayValue) for i in indices):
        return cx.copy(view)  # Even with no axes, an array of indices gives a copy.
    return view if view.rank or any(i is Ellipsis for i in indices) else Number(view.at(()))


def _item_by_value(cx: Tracer, table: dict[Object, Object], key: Object, name: str) -> Object:
    if isinstance(key, Number) and not all(isinstance(item, Number) for item in table.values()):
        cx.unroll_for(key.value)
    position = i64(-1)
    for place, known in enumerate(table):
        matches = operators.apply(cx, operator.eq, key, adopt(cx, known))
        position = ops.select(operators.truth(cx, matches), place, position)
    shown, details = text.template(cx, key if all_are(_indices(cx, key), Number) else "like this")
    failure = nodes.Failure(KeyError, f"`{escaped(name)}` has no key {shown}")
    build.check(position >= 0, failure, *details)
    return merging.choose_among(cx, position, list(table.values()))


def _part(cx: Tracer, array: ArrayValue, indices: Sequence[Object], name: str) -> ArrayValue:
    """Of an array expression, only the part that is asked for is computed."""
    part = rearranged(array, *selection(cx, array, indices, name))
    if isinstance(part, Lazy) and isinstance(array, Lazy):
        part.stands_for = array.stands_for
    return part


def _item_of_sequence(cx: Tracer, items: Sequence[Object], index: Object, name: str) -> Object:
    position = as_index(cx, index, f"an index of `{name}`")
    known = known_length(position)
    if known is not None or not items:
        if known is None or not -len(items) <= known < len(items):
            failure = containers.out_of_range(name)
            if (array := owner_of_shape(cx, items)) is not items:
                message = f"{escaped(cx.blame(array) or '')}: {failure.message}"
                failure = replace(failure, kind=TypeError, message=message)
            cx.fail(failure, position, i64(len(items)))
        return items[known]
    if not all(isinstance(item, Number) for item in items):
        cx.unroll_for(position)
    if len(items) > list_sites.MOST_FIXED:
        list_sites.prefer_dynamic(cx, items)
    position = build.index(position, i64(len(items)), containers.out_of_range(name))
    return merging.choose_among(cx, position, items)


def set_item(cx: Tracer, container: Object, index: Object, value: Object, name: str) -> None:
    if is_union(value) and isinstance(container, View):
        merging.for_each_option(
            cx, [value], lambda one: set_item(cx, container, index, one[0], name)
        )
        return
    if records.is_records(container):
        records.set_item(cx, container, index, value, name)
        return
    keyed_dicts.ask_for_struct(cx, container, index)
    method = structs.special(cx, container, "__setitem__")
    if method is not None:
        cx.call(method, index, value)
        return
    array, indices = _writable(cx, container, name), _indices(cx, index)
    value = numba_code.truncated(cx, _as_operand(cx, value), array)
    cx.parameters.taints.indexed(array, indices)
    if library.is_fancy(indices):
        library.scatter(cx, array, indices, value, None, name)
    else:
        library.assign(cx, subscript(cx, array, indices, name), value)


def delete_item(cx: Tracer, container: Object, index: Object) -> None:
    if isinstance(container, list | View):
        list_sites.make_dynamic(cx, container)
    list_sites.make_hashed(cx, container)
    method = structs.special(cx, container, "__delitem__")
    if method is None:
        reason = f"compiled code cannot delete an item of {kind_of(container)}"
        raise cx.error(reason, _way_out(container))
    cx.call(method, index)


def _writable(cx: Tracer, container: Object, name: str) -> View:
    if isinstance(container, list):
        list_sites.make_dynamic(cx, container)
    list_sites.make_hashed(cx, container)
    if not isinstance(container, ArrayValue):
        ask_for_array(cx, container)
        reason = f"`{name}` is {kind_of(container)}, whose items compiled code cannot assign"
        raise cx.misuse(container, reason, _way_out(container))
    return cx.force(container)


def update_item(
    cx: Tracer,
    container: Object,
    index: Object,
    function: operators.Operator,
    operand: Callable[[], Object],
    name: str,
) -> None:
    """`container[index] += operand()`, and likewise for other operators."""
    if records.is_records(container) and (view := records.array_of_field(cx, container, index)):
        container, index = view, Ellipsis
    if not isinstance(container, ArrayValue):
        old = get_item(cx, container, index, name)
        new = updated(cx, old, function, operand())
        if new is not old or isinstance(container, tuple):
            set_item(cx, container, index, new, name)
        return
    array, indices = _writable(cx, container, name), _indices(cx, index)
    cx.parameters.taints.indexed(array, indices)
    if library.is_fancy(indices):
        library.scatter(cx, array, indices, _as_operand(cx, operand()), function, name)
        return
    target = subscript(cx, array, indices, name)
    code: list[Op] = cx.new_path({}).ops
    try:
        with collect(code):
            value = _as_operand(cx, operand())
        # Python reads an element before it evaluates the operand, which may write it.
        is_read = _writes(cx, code, target) or numba_code.truncates(cx, value, target, function)
        old = Number(target.at(())) if is_read and not target.rank else None
    finally:
        emit_all(code)
    if old is None:
        library.update(cx, target, function, value)
    else:
        new = operators.apply(cx, function, old, value)
        library.assign(cx, target, numba_code.truncated(cx, new, target))


def _writes(cx: Tracer, code: Sequence[Op], target: View) -> bool:
    written = touched(code, nodes.Write)
    return any(cx.overlaps(target, View((), (IndexMap(base, ()),))) for base in written)


def updated(cx: Tracer, old: Object, function: operators.Operator, operand: Object) -> Object:
    """What `old += operand` leaves in its variable."""
    if is_union(old) or is_union(operand):
        return merging.for_each_option(
            cx, [old, operand], lambda pair: updated(cx, pair[0], function, pair[1])
        )
    if isinstance(old, Shared) and function in (operator.add, operator.sub):
        ask_for_array_sum(old, operand)
    old = old if isinstance(old, Shared) else objects.ready(cx, old)
    if isinstance(old, View):
        operators.ask_for_lists(cx, function, old, operand)
        cx.parameters.taints.updated(old, operand)
        library.update(cx, old, function, _as_operand(cx, operand))
        return old
    if isinstance(old, list):
        list_sites.make_dynamic(cx, old)
        raise cx.error("compiled code cannot change a list that it has not made", _way_out(old))
    method = structs.special(cx, old, operators.method_name(function, "i"))
    return (
        operators.apply(cx, function, old, operand) if method is None else cx.call(method, operand)
    )


def get_attribute(cx: Tracer, owner: Object, name: str) -> Object:
    if dataframes.is_table(owner):
        if name == "shape":
            return dataframes.shape(cx, owner)
        if name in owner.fields:
            return dataframes.column(cx, owner, name)
        owner = dataframes.as_matrix(cx, owner)
    taints = cx.parameters.taints
    if name in ("values", "to_numpy") and taints.of(owner):
        plain = taints.stripped(owner)
        return plain if name == "values" else Bound(np.asarray, (plain,))
    if records.is_records(owner):
        return records.attribute(cx, owner, name)
    if isinstance(owner, Struct):
        return structs.attribute(cx, owner, name)
    if isinstance(owner, structs.Parent):
        return owner.attribute(cx, name)
    attribute, method = library.attribute(owner, name), library.method(owner, name)
    if attribute is not None:
        return taints.turned(owner, adopt(cx, attribute(cx, owner)))
    if method is not None:
        return Bound(method, (owner,))
    if isinstance(owner, Number) and name == "value" and owner.weak and owner.type.is_integer:
        return owner  # A member of an `IntEnum` is held as its int.
    if isinstance(owner, dict) and name in ("get", "copy"):
        return Bound(hashing.found_in if name == "get" else dict, (owner,))
    if isinstance(owner, dict) and name in _DICT_METHODS:
        return Intrinsic(functools.partial(_DICT_METHODS[name], owner))
    if isinstance(owner, str) and name == "format":
        return Intrinsic(functools.partial(text.formatted, owner))
    if isinstance(owner, str) and name in _STR_METHODS:
        return Intrinsic(functools.partial(_on_constants, getattr(owner, name)))
    if isinstance(owner, OneOf):
        return _attribute_of_each(cx, owner, name)
    namespace = owner if isinstance(owner, ModuleType | type | FunctionType) else None
    if namespace is not None and hasattr(namespace, name):
        return objects.bound(cx, cx.captures.attribute(namespace, name), name)
    if isinstance(owner, _PLAIN) and hasattr(owner, name):
        return adopt(cx, getattr(owner, name))
    if isinstance(owner, list) and name in ("index", "count", "copy"):
        return Bound(list if name == "copy" else getattr(methods.ListMethods, name), (owner,))
    if isinstance(owner, list | View) and hasattr(list, name):
        list_sites.make_dynamic(cx, owner)
    if isinstance(owner, list | dict) and hasattr(owner, name):
        list_sites.make_hashed(cx, owner)
        raise cx.error(f"compiled code cannot use `.{name}` of {kind_of(owner)}", _way_out(owner))
    subject = kind_of(owner) if namespace is None else f"`{namespace.__name__}`"
    reason = f"{subject} has no attribute `{name}` in compiled code"
    hint = "the manual's page on functions lists what is supported"
    is_listlike = hasattr(list, name)
    if isinstance(owner, ArrayValue) and is_listlike:
        hint = "if it was a list in Python, it is an array here: use a copy, made with `list(...)`"
    if isinstance(owner, Number | ArrayValue) and (habit := hints.for_attribute(name)):
        raise cx.error(reason, hint if is_listlike else habit)
    if isinstance(owner, Number | ArrayValue) and hasattr(np.ndarray, name):
        raise cx.error(reason, hint)
    raise cx.misuse(owner, reason, hint)


def _attribute_of_each(cx: Tracer, owner: OneOf, name: str) -> Object:
    """The program may have made sure of the class, so those that lack it fail at run time."""
    classes = [option for option in owner.options if isinstance(option, Struct)]
    lacking = [each for each in classes if structs.has_attribute(cx, each, name) is FALSE]

    def attribute(one: Sequence[Object]) -> Object:
        if len(lacking) < len(classes) and isinstance(one[0], Struct) and one[0] in lacking:
            cx.fail(columns.no_attribute(one[0].cls, name))
        return get_attribute(cx, one[0], name)

    return merging.for_each_option(cx, [owner], attribute)


def _on_constants(method: Callable[..., Object], cx: Tracer, /, *args: Object) -> Object:
    return method(*(objects.constant(cx, thing, "an argument of this method") for thing in args))


_STR_METHODS = ("lower", "upper", "strip", "startswith", "endswith")
# Constants whose attributes are read while compiling.
_PLAIN = (np.dtype, np.finfo, np.iinfo, np.ufunc, enum.Enum, range, slice, type(sys.float_info))

_DICT_METHODS: dict[str, Callable[..., Object]] = {
    "keys": lambda table, cx: adopt(cx, tuple(table)),
    "values": lambda table, cx: tuple(table.values()),
    "items": lambda table, cx: tuple((adopt(cx, key), item) for key, item in table.items()),
}


def set_attribute(cx: Tracer, owner: Object, name: str, value: Object) -> None:
    if isinstance(owner, ArrayValue) and name in PARTS:
        assign_part(cx, cx.force(owner), name, objects.all_ready(cx, value))
        return
    if isinstance(owner, OneOf):
        merging.for_each_option(cx, [owner], lambda one: set_attribute(cx, one[0], name, value))
        return
    if not isinstance(owner, Struct):
        reason = f"compiled code cannot assign to an attribute of {kind_of(owner)}"
        raise cx.error(reason, "keep the value in a variable or an array, or return it")
    if records.is_records(owner):
        records.set_item(cx, owner, name, value, name)
    else:
        structs.assign(cx, owner, name, value)
