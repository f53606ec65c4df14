"""Abstract types: what the objects that one variable holds on several paths have in common.

`common_type` finds the type. Each path then flattens its object to a row of IR values, the phi
operands, and after the join the type builds one object from them:

    x = 1 if c else 2.5          `AbstractNumber`: one float passes the join
    p = (a, k) if c else None    `AbstractMaybe` of `AbstractItems`: a flag and the items pass it
"""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from unspool.frontend.flow.abstract_arrays import common_array_type
from unspool.frontend.flow.abstract_references import common_reference_type
from unspool.frontend.flow.joins import AbstractType, Arrival, Join, Label
from unspool.frontend.flow.paths import Row
from unspool.frontend.library.unsigned import (
    UNBOUNDED,
    as_choice,
    bound_of_choice,
    is_signed_mixture,
)
from unspool.frontend.symbolic.assumptions import Need
from unspool.frontend.symbolic.context import Context
from unspool.frontend.symbolic.lists import Reference, is_dynamic
from unspool.frontend.symbolic.values import (
    ANYTHING,
    Absent,
    Bound,
    Invalid,
    Key,
    Maybe,
    Number,
    Object,
    OneOf,
    Shared,
    Struct,
    all_are,
    class_of,
    expect,
    items_by_key,
    kind_of,
)
from unspool.frontend.symbolic.views import View
from unspool.frontend.variables import list_sites
from unspool.frontend.variables.reductions import (
    contribution,
    not_a_reduction,
    note_read,
    private_to_iteration,
)
from unspool.frontend.variables.state import RESULT, Closure, Path
from unspool.ir import build, ops
from unspool.ir.core import FALSE, TRUE, Primitive, Value, is_const
from unspool.ir.types import BOOL, I64, U64, Scalar, Type, scalar_of


def same(a: Object, b: Object) -> bool:
    comparable = type(a) is type(b) and isinstance(a, Number | View | Closure | str | np.dtype)
    if isinstance(a, Bound) and isinstance(b, Bound) and not (a.kwargs or b.kwargs):
        pairs = zip((a.function, *a.args), (b.function, *b.args), strict=False)
        return len(a.args) == len(b.args) and all(same(*pair) for pair in pairs)
    return a is b or (comparable and bool(a == b))


@dataclass(frozen=True, eq=False)
class Fixed(AbstractType):
    """The same object on every path."""

    thing: Object

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fixed):
            return False
        things = (self.thing, other.thing)
        unset = all(isinstance(thing, Absent) and thing is not ANYTHING for thing in things)
        return unset or all(isinstance(thing, Invalid) for thing in things) or same(*things)

    @property
    def types(self) -> Sequence[Type]:
        return ()

    def as_guess(self, first: Object) -> AbstractType | None:
        if first is not ANYTHING:
            return Fixed(first)
        is_literal = isinstance(self.thing, Number) and self.thing.known is not None
        return self if is_literal or self.thing is None or self.thing is ANYTHING else None

    def _flatten(self, join: Join, thing: Object) -> Row:
        return ()

    def build(self, join: Join, values: Iterator[Value]) -> Object:
        return self.thing


@dataclass(frozen=True)
class AbstractNumber(AbstractType):
    type: Scalar
    weak: bool
    greatest: int = UNBOUNDED  # Of a Python int that is held unsigned.

    @property
    def types(self) -> Sequence[Type]:
        return (self.type,)

    def _flatten(self, join: Join, thing: Object) -> Row:
        number = Number(thing.at(())) if isinstance(thing, View) else expect(Number, thing)
        return (as_choice(join.cx, number, self.type),)

    def build(self, join: Join, values: Iterator[Value]) -> Number:
        value = next(values)
        if self.greatest < UNBOUNDED:
            join.cx.bounds[value] = self.greatest
        return Number(value, self.weak)


def common_number_type(cx: Context, numbers: Sequence[Number]) -> AbstractNumber:
    """A type that holds the value from every path. An int that meets a float becomes one."""
    floats = [number for number in numbers if number.type.is_float]
    integers = [number for number in numbers if number.type.is_integer]
    deciding = floats or integers or numbers
    strong = [number.type.dtype for number in deciding if not number.weak]
    weak = [number for number in deciding if number.weak]
    is_complex = any(number.type.is_complex for number in floats)
    precision = cx.precision.complex if is_complex else cx.precision
    if not strong and is_complex:
        return AbstractNumber(precision, True)
    if not strong:
        if all(number.type is not U64 for number in weak):
            return AbstractNumber(weak[0].type, True)
        if is_signed_mixture(cx, weak):
            return AbstractNumber(I64, True)
        return AbstractNumber(U64, True, bound_of_choice(cx, weak))
    common = np.result_type(*strong, *[1j] * is_complex)
    type = scalar_of(common) if floats or common.kind != "f" else I64
    if type.part.bits == 64 or all(_fits(number, type) for number in weak):
        return AbstractNumber(type, False)
    # Weak, it narrows again where Python's number would. Strong, it cannot overflow instead.
    return AbstractNumber(precision if floats else I64, type.kind != "i")


def _fits(number: Number, type: Scalar) -> bool:
    type = type.part
    if number.type.part is type or number.known is None:
        return number.type.part is type or (number.type.is_complex and is_const(number.value, 0))
    return bool(Number(build.cast(number.value, type)).known == number.known)


@dataclass(frozen=True)
class AbstractMaybe(AbstractType):
    """A flag, then the content. What lacks it is None if `of_none`, and otherwise unassigned."""

    content: AbstractType
    of_none: bool
    otherwise: Absent | None = field(default=None, compare=False)

    @property
    def types(self) -> Sequence[Type]:
        return (BOOL, *self.content.types)

    def as_guess(self, first: Object) -> AbstractType | None:
        content = self.content.as_guess(_split(first, self.of_none)[1])
        return content and replace(self, content=content)

    def _flatten(self, join: Join, thing: Object) -> Row:
        present, content = _split(thing, self.of_none)
        return (present, *self.content.flatten(join, content))

    def build(self, join: Join, values: Iterator[Value]) -> Object:
        return Maybe(next(values), self.content.build(join, values), self.otherwise)


def _missing(thing: Object) -> Object:
    return thing.otherwise if isinstance(thing, Maybe) else thing


def _split(thing: Object, of_none: bool) -> tuple[Value, Object]:
    """Whether `thing` is there, and what it is if so."""
    missing = _missing(thing)
    if not (missing is None if of_none else isinstance(missing, Absent | Shared)):
        return TRUE, thing
    return (thing.present, thing.content) if isinstance(thing, Maybe) else (FALSE, ANYTHING)


@dataclass(frozen=True)
class AbstractItems(AbstractType):
    """A tuple, a list, a dict or a struct. `sources` are the structs that it stands for.

    Only the `lasting` ones are the same each time that a loop is traced.
    """

    cls: type
    keys: tuple[Any, ...]
    items: tuple[AbstractType, ...]
    lasting: frozenset[Struct]
    sources: tuple[Struct, ...] = field(default=(), compare=False)
    sites: frozenset[Hashable] = field(default=frozenset(), compare=False)  # Of lists.

    @property
    def types(self) -> Sequence[Type]:
        return [type for item in self.items for type in item.types]

    def as_guess(self, first: Object) -> AbstractType | None:
        """The old sources stay, so that variables that shared one are still known as twins."""
        structs = [first] if isinstance(first, Struct) else []
        content = first.fields if isinstance(first, Struct) else items_by_key(first) or {}
        pairs = zip(self.keys, self.items, strict=True)
        items = [
            guess for key, item in pairs if (guess := item.as_guess(content.get(key, ANYTHING)))
        ]
        if len(items) < len(self.items):
            return None
        sources = (*structs, *self.sources) if self.sources else ()
        return replace(self, items=tuple(items), lasting=frozenset(structs), sources=sources)

    def _flatten(self, join: Join, thing: Object) -> Row:
        content = _contents(thing, join.path)
        assert content is not None
        pairs = zip(self.keys, self.items, strict=True)
        return [value for key, item in pairs for value in item.flatten(join, content[key])]

    def build(self, join: Join, values: Iterator[Value]) -> Object:
        items: dict[Any, Object] = {
            key: item.build(join, values) for key, item in zip(self.keys, self.items, strict=True)
        }
        if not self.sources:
            made = items if self.cls is dict else self.cls(items.values())
            return list_sites.record(join.cx, made, self.sites)
        return join.stand_in(Struct(self.cls, items), self.sources)


@dataclass(frozen=True)
class AbstractOneOf(AbstractType):
    """A tag, then the type of each kind of option."""

    kinds: tuple[object, ...]
    options: tuple[AbstractType, ...]

    @property
    def types(self) -> Sequence[Type]:
        return [I64, *(type for option in self.options for type in option.types)]

    def as_guess(self, first: Object) -> AbstractType | None:
        return None

    def _flatten(self, join: Join, thing: Object) -> Row:
        held = {self.kinds.index(_kind(option)): option for option in _options(thing)}
        *others, tag = map(build.i64, held)
        for position, other in enumerate(others):
            tag = ops.select(ops.eq(expect(OneOf, thing).tag, position), other, tag)
        rows = (
            abstract.flatten(join, held.get(n, ANYTHING)) for n, abstract in enumerate(self.options)
        )
        return [tag, *(value for row in rows for value in row)]

    def build(self, join: Join, values: Iterator[Value]) -> OneOf:
        return OneOf(next(values), tuple(option.build(join, values) for option in self.options))


def _options(thing: Object) -> Sequence[Object]:
    return thing.options if isinstance(thing, OneOf) else [thing]


def _kind(option: Object) -> object:
    """Structs of one class are one option, and each constant is its own."""
    if isinstance(option, Number | View):
        return option.rank if isinstance(option, View) else 0
    return option.cls if isinstance(option, Struct) else Fixed(option)


def _is_number_or_array(arrivals: Sequence[Arrival]) -> bool:
    """Whether some are numbers, and the others arrays of one rank."""
    kinds = {
        _kind(o) if isinstance(o, Number | View) else None
        for a in arrivals
        for o in _options(a.thing)
    }
    return len(kinds) == 2 and 0 in kinds and None not in kinds


def _common_one_of_type(
    join: Join, label: Label, arrivals: Sequence[Arrival]
) -> AbstractType | None:
    spread = [replace(a, thing=option) for a in arrivals for option in _options(a.thing)]
    kinds: list[object] = []
    is_union = join.cx.assumptions.has(Need.UNIONS, None) and _is_number_or_array(arrivals)
    if is_union:
        spread.sort(key=lambda arrival: _kind(arrival.thing) != 0)
    for option in (arrival.thing for arrival in spread):
        constant = callable(option) or isinstance(option, Bound | str | enum.Enum)
        if not (is_union or isinstance(option, Struct) or (constant and join.survives(option))):
            return None
        if _kind(option) not in kinds:
            kinds.append(_kind(option))
    if len(kinds) == 1:
        return None
    groups = [[arrival for arrival in spread if _kind(arrival.thing) == kind] for kind in kinds]
    options = tuple(common_type(join, (*label, n), group) for n, group in enumerate(groups))
    if is_union and isinstance(last := options[1], Fixed) and isinstance(last.thing, Invalid):
        return last
    return AbstractOneOf(tuple(kinds), options)


@dataclass(frozen=True)
class AbstractShared(AbstractType):
    """A reduction in progress."""

    variable: Shared = field(compare=False)
    key: Key
    combiner: Primitive
    term: AbstractNumber

    @property
    def types(self) -> Sequence[Type]:
        return self.term.types

    def as_guess(self, first: Object) -> AbstractType | None:
        return replace(self, variable=first, key=first.key) if isinstance(first, Shared) else None

    def _flatten(self, join: Join, thing: Object) -> Row:
        return self.term.flatten(join, contribution(expect(Shared, thing), self.combiner))

    def build(self, join: Join, values: Iterator[Value]) -> Shared:
        return replace(self.variable, combiner=self.combiner, term=self.term.build(join, values))


def class_and_parts(abstract: AbstractType) -> tuple[type | None, Iterable[AbstractType]]:
    if isinstance(abstract, AbstractItems):
        return abstract.cls, abstract.items
    if isinstance(abstract, AbstractMaybe):
        return None, [abstract.content]
    return None, abstract.options if isinstance(abstract, AbstractOneOf) else ()


def common_type(join: Join, label: Label, arrivals: Sequence[Arrival]) -> AbstractType:
    """Objects with no common type give an `Invalid`, which is an error only if it is used."""
    arrivals = [arrival for arrival in arrivals if arrival.thing is not ANYTHING]
    things = [arrival.thing for arrival in arrivals]
    if not things:
        return Fixed(ANYTHING)
    if all(same(things[0], thing) for thing in things) and join.survives(things[0]):
        return Fixed(things[0])
    for thing in things:
        if isinstance(thing, Invalid):
            return Fixed(thing)
    if any(isinstance(thing, Shared) and thing.combiner for thing in things):
        return _common_shared_type(join, things)
    abstract = _common_maybe_type(join, label, arrivals) or _common_plain_type(
        join, label, arrivals
    )
    return abstract or Fixed(_conflict(join, arrivals))


def _common_shared_type(join: Join, things: Sequence[Object]) -> AbstractType:
    first = next(thing for thing in things if isinstance(thing, Shared) and thing.combiner)
    if not all_are(things, Shared) or any(
        thing.key != first.key or thing.combiner not in (None, first.combiner) for thing in things
    ):
        error = not_a_reduction(join.cx, first)
        return Fixed(Invalid(lambda: error))
    assert first.combiner is not None
    terms = [contribution(thing, first.combiner) for thing in things]
    return AbstractShared(first, first.key, first.combiner, common_number_type(join.cx, terms))


def _common_maybe_type(
    join: Join, label: Label, arrivals: Sequence[Arrival]
) -> AbstractType | None:
    for of_none in (False, True):
        contents = [replace(a, thing=_split(a.thing, of_none)[1]) for a in arrivals]
        lacking = [
            a.thing for a, c in zip(arrivals, contents, strict=True) if c.thing is not a.thing
        ]
        if not lacking:
            continue
        otherwise = _missing(lacking[0])
        if isinstance(otherwise, Shared):
            if label[0] != otherwise.key[1]:
                note_read(join.cx, otherwise)
            otherwise = private_to_iteration(join.cx, otherwise.key[1], join.cx.location)
        assert otherwise is None or isinstance(otherwise, Absent)
        content = common_type(join, label, contents)
        if isinstance(content, Fixed) and isinstance(content.thing, Invalid):
            return content
        if content == Fixed(ANYTHING) and not of_none:
            return Fixed(otherwise)
        return AbstractMaybe(content, of_none, otherwise)
    return None


def _common_plain_type(
    join: Join, label: Label, arrivals: Sequence[Arrival]
) -> AbstractType | None:
    things = [arrival.thing for arrival in arrivals]
    if any(isinstance(thing, Reference) for thing in things):
        return common_reference_type(join, arrivals) or _common_one_of_type(join, label, arrivals)
    if all_are(things, View) and len({view.rank for view in things}) == 1:
        return common_array_type(join, label, things)
    numbers = [
        Number(Value(t.element)) if isinstance(t, View) and not t.rank else t for t in things
    ]
    if all_are(numbers, Number):
        return common_number_type(join.cx, numbers)
    return _common_items_type(join, label, arrivals) or _common_one_of_type(join, label, arrivals)


def _common_items_type(
    join: Join, label: Label, arrivals: Sequence[Arrival]
) -> AbstractType | None:
    pairs = [(a, held) for a in arrivals if (held := _contents(a.thing, a.path)) is not None]
    layouts = {(class_of(arrival.thing), tuple(held)) for arrival, held in pairs}
    if len(pairs) < len(arrivals) or len(layouts) > 1:
        return None
    cls, keys = class_of(arrivals[0].thing), tuple(pairs[0][1])
    if is_dynamic(arrivals[0].thing) and len({held["<layout>"] for _, held in pairs}) > 1:
        return None
    items = tuple(
        common_type(
            join, (*label, key), [replace(arrival, thing=held[key]) for arrival, held in pairs]
        )
        for key in keys
    )
    sources = tuple(dict.fromkeys(a.thing for a in arrivals if isinstance(a.thing, Struct)))
    sites = frozenset().union(*(list_sites.sites_of(join.cx, a.thing) for a in arrivals))
    lasting = frozenset(filter(join.survives, sources))
    return AbstractItems(cls, keys, items, lasting, sources, sites)


def _contents(thing: Object, path: Path) -> Mapping[Any, Object] | None:
    return path.fields(thing) if isinstance(thing, Struct) else items_by_key(thing)


def _conflict(join: Join, arrivals: Sequence[Arrival]) -> Invalid:
    cx, met_at = join.cx, join.cx.location
    name = arrivals[0].key[1]
    subject = f"the result of `{cx.frame.name}`" if name == RESULT else f"`{name}`"
    if not name.isidentifier() and name != RESULT:
        subject = "this expression"
    kinds = {kind_of(arrival.thing): arrival for arrival in arrivals}
    notes = []
    for kind, arrival in kinds.items():
        _, place = cx.assignments.get((arrival.key, id(arrival.thing)), (None, met_at))
        notes.append((place, f"here it is {kind}"))
    things = [arrival.thing for arrival in arrivals]
    are_lists = list_sites.are_lists(things)
    if are_lists:
        reason = f"{subject} can be a list from Python, and its length would change at run time"
        hint = "start from a copy, made with `list(...)`"
    elif all(isinstance(arrival.thing, dict) for arrival in arrivals):
        reason = f"{subject} is a dict whose keys would depend on run-time values"
        hint = "give it all its keys, in one order, before the branch or the loop"
    elif len(kinds) > 1:
        reason = f"{subject} is {' on one path and '.join(list(kinds)[:2])} on another"
        hint = "give it one kind of value on every path (start a sum of arrays from `np.zeros`)"
    else:
        reason = f"{subject} is {next(iter(kinds))} that would have to be chosen at run time"
        hint = "choose it outside the compiled function, or use it inside each branch"

    def remedy() -> None:
        for condition in join.conditions:
            cx.unroll_for(condition)
        # A sum starts from a literal, which a loop may carry. Any other number is a mistake.
        starts = {thing.value for thing in things if isinstance(thing, Number)}
        if _is_number_or_array(arrivals) and any(v not in cx.definitions for v in starts):
            cx.assumptions.require(Need.UNIONS, [None])
        if are_lists:
            list_sites.make_dynamic(cx, *things)
        list_sites.make_hashed(cx, *things)
        if all_are(things, Struct):
            list_sites.share_instances(cx, *(thing.cls for thing in things))

    return Invalid(lambda: cx.error(reason, hint, notes), remedy)
