"""Values, operations, blocks and functions, and the point at which new operations land.

Arithmetic on values emits operations, so IR is written as ordinary expressions:

    with collect() as emitted:
        slope = 1 - out * out
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, ClassVar, Self, TypeVar, Union
from weakref import WeakValueDictionary

import numpy as np

from unspool.errors import Location
from unspool.ir.effects import NO_EFFECTS, Effects, Flow, Via
from unspool.ir.notes import Note
from unspool.ir.types import BOOL, I64, Array, Scalar, Type

Operand = Union["Value", bool, int, float]
_Operator = Callable[["Value", Operand], "Value"]


def _operator(name: str, swapped: bool = False) -> _Operator:
    def apply(left: Value, right: Operand) -> Value:
        return PRIMITIVES[name](right, left) if swapped else PRIMITIVES[name](left, right)

    return apply


class Value:
    """An SSA value. `==` is identity; `ops.eq` compares at run time."""

    __slots__ = ("__weakref__", "name", "type")

    def __init__(self, type: Type, name: str = "") -> None:
        self.type = type
        self.name = name  # The user's name for it, for people only: never emitted as code.

    def __repr__(self) -> str:
        return f"%{self.name or hex(id(self))[-5:]}: {self.type}"

    def __bool__(self) -> bool:
        raise TypeError("an IR value has no truth value while compiling")

    @property
    def scalar(self) -> Scalar:
        assert isinstance(self.type, Scalar), f"{self} is not a scalar"
        return self.type

    @property
    def array(self) -> Array:
        assert isinstance(self.type, Array), f"{self} is not an array"
        return self.type

    @property
    def is_array(self) -> bool:
        return isinstance(self.type, Array)

    def fresh(self) -> Value:
        return Value(self.type, self.name)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)

    def __neg__(self) -> Value:
        return PRIMITIVES["neg"](self)

    def __invert__(self) -> Value:
        return PRIMITIVES["not"](self)


class Const(Value):
    """A literal, in scope everywhere. Equal literals are one object: make them with `const`."""

    __slots__ = ("value",)

    def __init__(self, type: Scalar, value: Any) -> None:
        super().__init__(type)
        self.value = value  # A NumPy scalar of the type's dtype.

    def __repr__(self) -> str:
        return f"{self.value}:{self.type}"


_literals: WeakValueDictionary[tuple[Scalar, bytes], Const] = WeakValueDictionary()


def const(type: Scalar, value: Any) -> Const:
    """The literal `value` of `type`. Integers wrap around and floats round."""
    if type.is_integer:
        return _integer(type, int(value))
    if value.__class__ is float and not math.isnan(value):
        return _float(type, value.hex())  # As keys, 0.0 and -0.0 would be equal.
    return _rounded(type, value)


@lru_cache(1024)
def _float(type: Scalar, digits: str) -> Const:
    return _rounded(type, float.fromhex(digits))


def _rounded(type: Scalar, value: Any) -> Const:
    with np.errstate(over="ignore"):
        return _interned(type, type.dtype.type(value))


@lru_cache(1024)
def _integer(type: Scalar, value: int) -> Const:
    return _interned(type, np.uint64(value % 2**64).astype(type.dtype))


def _interned(type: Scalar, number: Any) -> Const:
    key = type, number.tobytes()
    found = _literals.get(key)
    return _literals.setdefault(key, Const(type, number)) if found is None else found


def all_const(values: Iterable[Value]) -> bool:
    for value in values:  # noqa: SIM110  (A generator would cost more than the test.)
        if not isinstance(value, Const):
            return False
    return True


def is_const(value: Value, number: float) -> bool:
    return isinstance(value, Const) and bool(value.value == number)


TRUE, FALSE = const(BOOL, True), const(BOOL, False)


@dataclass(frozen=True, eq=False)
class Block:
    """A region: it sees the values of the blocks around it, and hands out only `yields`."""

    params: tuple[Value, ...]
    ops: tuple[Op, ...]
    yields: tuple[Value, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Op:
    """All values of an operation are in these fields, so passes can treat any of them alike."""

    operands: tuple[Value, ...] = ()
    results: tuple[Value, ...] = ()
    blocks: tuple[Block, ...] = ()
    location: Location | None = field(default_factory=lambda: _cursor.location)

    # Whether it may be moved, repeated or dropped, as long as its operands are in scope.
    pure: ClassVar[bool] = False

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    def fresh(self, operands: tuple[Value, ...], blocks: tuple[Block, ...]) -> Self:
        """A copy with new results. Passes make so many that `dataclasses.replace` is too slow."""
        made, fields = object.__new__(type(self)), self.__dict__.copy()
        fields["operands"], fields["blocks"] = operands, blocks
        fields["results"] = tuple([Value(v.type, v.name) for v in self.results])
        object.__setattr__(made, "__dict__", fields)
        return made

    # Neither has a default: one that was forgotten would be a zero gradient or a lost write.
    def flows(self) -> Sequence[Flow]:
        """What its results, its blocks' parameters and the arrays that it writes depend on."""
        raise NotImplementedError(f"{type(self).__name__} does not declare its flows")

    def effects(self) -> Effects:
        raise NotImplementedError(f"{type(self).__name__} does not declare its effects")


@dataclass(frozen=True, eq=False)
class Function:
    """A whole program. Its calls hold their callees.

    Array arguments do not overlap unless neither is written. If a function is not `checkpointed`,
    running it raises `HistoryOverflow` once its history outgrows the budget. An `optimistic` one
    has another to fall back on, so a back end may make it raise `WrongAssumption` on entry.
    """

    name: str
    body: Block
    checkpointed: bool = False
    notes: tuple[Note, ...] = ()
    optimistic: bool = False
    for_gpu: bool = False  # Whether to choose the methods that suit very many threads.


@dataclass(frozen=True, eq=False)
class Primitive:
    """A pure function of scalars, defined for all operands: it never traps."""

    name: str
    # A letter for each operand and then the result: T is the shared type, which is of one of the
    # `kinds`; b is bool, i is i64, and * is whatever type the caller asks for.
    signature: str
    kinds: str
    numpy: Callable[..., Any]
    cost: int = 1  # In additions, roughly.

    def __post_init__(self) -> None:
        PRIMITIVES[self.name] = self

    def __repr__(self) -> str:
        return self.name

    @property
    def arity(self) -> int:
        return len(self.signature) - 1

    def types(self, shared: Scalar, asked: Scalar | None = None) -> tuple[Scalar, ...]:
        """The types of the operands and then of the result."""
        return _types(self.signature, shared, asked)

    def evaluate(self, result: Scalar, *operands: Any) -> Any:
        """Compute on NumPy scalars. Callers silence NumPy's floating-point warnings."""
        if self.signature[-1] == "*":
            return self.numpy(*operands, result.dtype)
        return result.dtype.type(self.numpy(*operands))

    def __call__(self, *operands: Operand, to: Scalar | None = None) -> Value:
        """Emit this primitive, or fold it. Python numbers take the type of the other operands."""
        shared = self._shared_type(operands)
        types = _types(self.signature, shared, to)
        values, result = tuple(map(as_value, operands, types)), Value(types[-1])
        if all_const(values) and not shared.is_complex:
            literals = [v.value for v in values if isinstance(v, Const)]
            with np.errstate(all="ignore"):
                return const(types[-1], self.evaluate(types[-1], *literals))
        emit(Apply(primitive=self, operands=values, results=(result,)))
        return result

    def _shared_type(self, operands: Sequence[Operand]) -> Scalar:
        if len(operands) == len(self.signature) - 1:
            for place, operand in enumerate(operands):
                if isinstance(operand, Value) and self.signature[place] == "T":
                    return operand.scalar
        raise TypeError(f"{self} cannot take {operands}")


@cache
def _types(signature: str, shared: Scalar, asked: Scalar | None) -> tuple[Scalar, ...]:
    known = {"T": shared, "b": BOOL, "i": I64, "*": asked or shared}
    return tuple(known[letter] for letter in signature)


PRIMITIVES: dict[str, Primitive] = {}


@dataclass(frozen=True, eq=False, kw_only=True)
class Apply(Op):
    """result = primitive(*operands)"""

    primitive: Primitive
    pure: ClassVar[bool] = True

    def flows(self) -> Sequence[Flow]:
        return ((Via.COMPUTE, self.results[0], self.operands),)

    def effects(self) -> Effects:
        return NO_EFFECTS


def as_value(operand: Operand, type: Scalar) -> Value:
    return operand if isinstance(operand, Value) else const(type, operand)


class _Cursor(threading.local):
    ops: list[Op] | None = None
    location: Location | None = None


_cursor: _Cursor = _Cursor()
_AnyOp = TypeVar("_AnyOp", bound=Op)


def emit(op: _AnyOp) -> _AnyOp:
    assert _cursor.ops is not None, "operations can be emitted only inside `collect`"
    _cursor.ops.append(op)
    return op


def emit_all(ops: Sequence[Op]) -> None:
    for op in ops:
        emit(op)


class collect:
    """Gather the operations emitted inside the `with`, in a new list or at the end of `into`."""

    def __init__(self, into: list[Op] | None = None) -> None:
        self.ops = [] if into is None else into

    def __enter__(self) -> list[Op]:
        self.outer, _cursor.ops = _cursor.ops, self.ops
        return self.ops

    def __exit__(self, *_: object) -> None:
        _cursor.ops = self.outer


class at:
    """Attribute the operations made inside the `with` to a line of the user's program."""

    def __init__(self, location: Location | None) -> None:
        self.location = location

    def __enter__(self) -> Self:
        self.outer, _cursor.location = _cursor.location, self.location
        return self

    def __exit__(self, *_: object) -> None:
        _cursor.location = self.outer

    def each(self, ops: Iterable[Op]) -> Iterator[Op]:
        """Move to the line of each of `ops` in turn."""
        for op in ops:
            _cursor.location = op.location
            yield op
