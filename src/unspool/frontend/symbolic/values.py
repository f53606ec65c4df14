"""What a Python expression stands for while it is being compiled.

Numbers and arrays are the classes below. Tuples, lists, dicts and slices are Python's own, with
such objects inside, and are never changed. None, strings, dtypes, classes, modules and functions
stand for themselves.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from unspool.errors import CompileError
from unspool.ir.build import Values
from unspool.ir.core import Const, Primitive, Value, const
from unspool.ir.types import I64, Scalar

if TYPE_CHECKING:
    from unspool.frontend.symbolic.views import View

Object: TypeAlias = Any

SMALL = 36  # Arrays of a fixed size up to this many elements are handled element by element.


@dataclass(frozen=True)
class Number:
    """A scalar. A `weak` one is a Python number, and the others are NumPy scalars."""

    value: Value
    weak: bool = False

    @property
    def type(self) -> Scalar:
        return self.value.scalar

    @property
    def known(self) -> Any:
        """The Python number, if it is known while compiling, and otherwise None."""
        return self.value.value.item() if isinstance(self.value, Const) else None


def integer(value: Value | int) -> Number:
    """A Python int."""
    return Number(value if isinstance(value, Value) else const(I64, value), weak=True)


def known_length(length: Value) -> int | None:
    return int(length.value) if isinstance(length, Const) else None


def small_shape(shape: Sequence[Value]) -> tuple[int, ...] | None:
    """The lengths, if all are known and they make a small array."""
    lengths = tuple(n for n in map(known_length, shape) if n is not None)
    return lengths if len(lengths) == len(shape) and math.prod(lengths) <= SMALL else None


def positions(lengths: Sequence[int]) -> Iterator[Values]:
    """The indices of every element, in C order."""
    return itertools.product(*([const(I64, i) for i in range(n)] for n in lengths))


class ArrayValue(ABC):
    """An array, with or without memory of its own. Its lengths are i64 and never negative."""

    shape: Values

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    @abstractmethod
    def element(self) -> Scalar: ...

    @property
    @abstractmethod
    def reads(self) -> tuple[View, ...]:
        """The memory that `at` reads."""

    @abstractmethod
    def at(self, indices: Sequence[Value]) -> Value:
        """Emit the code for one element. The indices are already known to be in range."""


class Lazy(ArrayValue):
    """An array expression. It is consumed or forced before the memory that it reads can change.

    If in Python it may share memory with a view, it `stands_for` that, with the error to raise
    should the program be able to tell.
    """

    stands_for: tuple[View, CompileError] | None = None

    def __init__(
        self,
        shape: Sequence[Value],
        element: Scalar,
        at: Callable[[Values], Value],
        reads: Sequence[View] = (),
    ) -> None:
        self.shape = tuple(shape)
        self._element, self._at, self._reads = element, at, tuple(reads)

    @property
    def element(self) -> Scalar:
        return self._element

    @property
    def reads(self) -> tuple[View, ...]:
        return self._reads

    def at(self, indices: Sequence[Value]) -> Value:
        return self._at(tuple(indices))


clock = itertools.count()


@dataclass(eq=False)
class Owner:
    """Something that has variables: a call in progress, or a struct."""

    birth: int = field(default_factory=lambda: next(clock), kw_only=True)


Key: TypeAlias = tuple[Owner, str]


@dataclass(eq=False)
class Struct(Owner):
    """An instance of a dataclass, a named tuple or a plain class, with the fields it began with.

    An `external` one belongs to Python. One that comes out of a join is a stand-in, which may be
    any of its `originals`.
    """

    cls: type
    fields: Mapping[str, Object]
    external: bool = False
    originals: tuple[Struct, ...] = ()
    stand_ins: list[Struct] = field(default_factory=list)

    def standing_for(self, sources: Iterable[Struct]) -> Struct:
        self.originals = tuple(dict.fromkeys(o for s in sources for o in s.originals or [s]))
        for original in self.originals:
            original.stand_ins.append(self)
        return self

    def twins(self) -> list[Struct]:
        """The other structs that may be this one."""
        every = (twin for o in self.originals or [self] for twin in (o, *o.stand_ins))
        return [twin for twin in dict.fromkeys(every) if twin is not self]


@dataclass(frozen=True, eq=False)
class Bound:
    """A callable with some of its arguments given: a method, or a `functools.partial`."""

    function: Object
    args: tuple[Object, ...]
    kwargs: Mapping[str, Object] = field(default_factory=dict)


class Composite:
    """Any other object that holds IR values, or objects, in its attributes."""


@dataclass(frozen=True, eq=False)
class Text(Composite):
    """Literal strings, and objects with the format to show each in."""

    pieces: tuple[str | tuple[Object, str], ...]


@dataclass(frozen=True, eq=False)
class Intrinsic:
    """A callable of the compiler's own: `implementation(context, *args, **kwargs)`."""

    implementation: Callable[..., Object]


@dataclass(frozen=True, eq=False)
class Invalid:
    """The content of a variable that has no meaning. Only reading it is an error.

    `remedy` starts the trace again, if unrolling a loop would give the variable a meaning.
    """

    error: Callable[[], CompileError]
    remedy: Callable[[], None] = lambda: None

    def refuse(self) -> NoReturn:
        self.remedy()
        raise self.error()


@dataclass(frozen=True, eq=False)
class Absent:
    """The content of a variable that is not set. `error` refuses a read that is sure to find it."""

    error: Callable[[], CompileError] | None = None


UNBOUND = Absent()
ANYTHING = Absent()  # On a path where nothing will look at it.


@dataclass(frozen=True, eq=False)
class Maybe:
    """`content` where `present` is true, and elsewhere `otherwise`, which is None or absent."""

    present: Value
    content: Object
    otherwise: Absent | None


@dataclass(frozen=True, eq=False)
class OneOf:
    """A function, a string, or a struct of one of several classes: `options[tag]`."""

    tag: Value
    options: tuple[Object, ...]


@dataclass(frozen=True, eq=False)
class Shared:
    """An outer variable inside a parallel loop that assigns it. Only a reduction may read it.

    `term` is what this iteration has so far contributed to the `outer` value.
    """

    key: Key
    outer: Object
    combiner: Primitive | None = None
    term: Number | None = None


def with_article(noun: str) -> str:
    return f"{'an' if noun[0].lower() in 'aeio' else 'a'} {noun}"


def kind_of(thing: Object) -> str:
    """A phrase for messages, such as "an array of float32 with 2 axes"."""
    if isinstance(thing, Number):
        if not thing.weak:
            return f"a number of type {thing.type.dtype.name}"
        return {"b": "a bool", "f": "a float"}.get(thing.type.kind, "an int")
    if isinstance(thing, ArrayValue):
        axes = "1 axis" if thing.rank == 1 else f"{thing.rank} axes"
        return f"an array of {thing.element.dtype.name} with {axes}"
    if isinstance(thing, Struct):
        return with_article(thing.cls.__name__)
    if isinstance(thing, tuple | list):
        return f"a {type(thing).__name__} of {len(thing)}"
    if isinstance(thing, Maybe):
        return kind_of(thing.content)
    if isinstance(thing, OneOf):
        return f"{kind_of(thing.options[0])} that is chosen at run time"
    if isinstance(thing, type):
        return f"the class {thing.__name__}"
    if isinstance(thing, Bound | Intrinsic) or callable(thing):
        return "a function"
    return "None" if thing is None else with_article(type(thing).__name__.lower())
