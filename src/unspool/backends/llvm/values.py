"""Typed operands. Arithmetic on them writes instructions, and folds what it can.

A Python number takes the type of the other operand, and a scalar is spread over the other's lanes.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Union

from unspool.backends.llvm.code import current
from unspool.ir.types import BOOL, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, Scalar

Number = bool | int | float
Operand = Union["Reg", Number]


@dataclass(frozen=True, eq=False, repr=False)
class Pointer(Scalar):
    space: int = 0


PTR = Pointer("p", 64)
SIGNED = {t.bits: t for t in (I8, I16, I32, I64)}
UNSIGNED = {t.bits: t for t in (U8, U16, U32, U64)}


def spell(scalar: Scalar, lanes: int = 1) -> str:
    is_mask = scalar is BOOL and lanes > 1
    return _spelling(scalar, lanes, current().mask_bits if is_mask else 1)


@cache
def _spelling(scalar: Scalar, lanes: int, mask_bits: int) -> str:
    if isinstance(scalar, Pointer):
        name = f"ptr addrspace({scalar.space})" if scalar.space else "ptr"
    elif scalar is BOOL:
        name = f"i{mask_bits}"
    else:
        name = {F32: "float", F64: "double"}.get(scalar) or f"i{scalar.bits}"
    return name if lanes == 1 else f"<{lanes} x {name}>"


def _operator(name: str, swapped: bool = False) -> Callable[[Reg, Operand], Reg]:
    return lambda a, b: binary(name, b, a) if swapped else binary(name, a, b)


def _comparison(name: str) -> Callable[[Reg, Operand], Reg]:
    return lambda a, b: compare(name, a, b)


class Reg:
    """An SSA value or a literal. `==` is identity; `eq` compares at run time.

    `//` and `%` truncate, and must not be given a divisor of zero.
    """

    __slots__ = ("depth", "lanes", "number", "scalar", "text")

    def __init__(
        self, scalar: Scalar, lanes: int, text: str, depth: int = 0, number: Number | None = None
    ) -> None:
        self.scalar = scalar
        self.lanes = lanes
        self.text = text
        self.depth = depth  # Of the scope that defines it.
        self.number = number  # What every lane of a literal holds.

    @property
    def type(self) -> str:
        return spell(self.scalar, self.lanes)

    def __str__(self) -> str:
        return f"{spell(self.scalar, self.lanes)} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a register has no truth value while compiling")

    def viewed(self, scalar: Scalar) -> Reg:
        """The same integer under the other signedness."""
        if self.number is not None:
            return literal(scalar, self.number, self.lanes)
        return Reg(scalar, self.lanes, self.text, self.depth)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__ = __floordiv__ = _operator("div")
    __mod__ = _operator("rem")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rlshift__, __rshift__ = _operator("shl"), _operator("shl", True), _operator("shr")
    __lt__, __le__, __gt__, __ge__, eq, ne = map(_comparison, ("lt", "le", "gt", "ge", "eq", "ne"))

    def __neg__(self) -> Reg:
        return (
            pure(self.scalar, self.lanes, f"fneg {self}", self)
            if self.scalar.is_float
            else 0 - self
        )

    def __invert__(self) -> Reg:
        return self ^ -1


def _wrapped(scalar: Scalar, number: Number) -> Number:
    if scalar is BOOL:
        return bool(number)
    if scalar.is_float:
        return float(scalar.dtype.type(number))
    low = -1 << scalar.bits - 1 if scalar.kind == "i" else 0
    return (int(number) - low) % (1 << scalar.bits) + low


def literal(scalar: Scalar, number: Number, lanes: int = 1) -> Reg:
    number = _wrapped(scalar, number)
    if scalar.is_float:
        text = "0x" + struct.pack(">d", number).hex()
    elif isinstance(scalar, Pointer):
        text = f"inttoptr (i64 {number} to {spell(scalar)})" if number else "null"
    else:
        text = str(-number if scalar is BOOL else number)
    if lanes > 1:
        text = f"splat ({spell(scalar, lanes).split(' x ')[1][:-1]} {text})"
    return Reg(scalar, lanes, text, 0, number)


def literals(scalar: Scalar, numbers: Sequence[Number]) -> Reg:
    spelled = _integers if scalar.is_integer else _elements
    return Reg(scalar, len(numbers), spelled(scalar, *numbers))


def _elements(scalar: Scalar, *numbers: Number) -> str:
    return f"<{', '.join(str(literal(scalar, n)) for n in numbers)}>"


_integers = lru_cache(1024)(_elements)  # Shuffles repeat a few long patterns.


def i64(number: Operand) -> Reg:
    return number if isinstance(number, Reg) else literal(I64, number)


TRUE, FALSE, NULL = literal(BOOL, True), literal(BOOL, False), literal(PTR, 0)


def effect(scalar: Scalar, lanes: int, instruction: str) -> Reg:
    """Write an instruction that stays where it is."""
    code = current()
    name = code.name()
    code.write(f"{name} = {instruction}")
    return Reg(scalar, lanes, name, code.depth)


def pure(scalar: Scalar, lanes: int, instruction: str, *operands: Reg) -> Reg:
    """Write an instruction that may be shared, and run where the program would not have run it."""
    code = current()
    key = (scalar, instruction)
    result: Reg | None = code.find(key)
    if result is None:
        floor = 0
        for operand in operands:
            if operand.depth > floor:
                floor = operand.depth
        scope = code.scopes[depth := code.home(floor)]
        result = scope.known[key] = Reg(scalar, lanes, code.name(), depth)
        scope.block.lines.append(f"{result.text} = {instruction}")
    return result


def splat(value: Reg, lanes: int) -> Reg:
    if value.lanes == lanes:
        return value
    assert value.lanes == 1, "vectors of different lengths meet"
    if value.number is not None:
        return literal(value.scalar, value.number, lanes)
    if value.scalar is BOOL and current().mask_bits > 1:
        wide = SIGNED[current().mask_bits]
        return splat(pure(wide, 1, f"sext {value} to {spell(wide)}", value), lanes).viewed(BOOL)
    type = spell(value.scalar, lanes)
    first = pure(value.scalar, lanes, f"insertelement {type} poison, {value}, i64 0", value)
    spread = f"shufflevector {first}, {type} poison, <{lanes} x i32> zeroinitializer"
    return pure(value.scalar, lanes, spread, first)


def alike(*operands: Operand) -> list[Reg]:
    """The operands as registers of one lane count."""
    lanes, scalar = 1, I64
    for operand in reversed(operands):
        if isinstance(operand, Reg):
            scalar = operand.scalar
            if operand.lanes > 1:
                lanes = operand.lanes
    return [splat(v, lanes) if isinstance(v, Reg) else literal(scalar, v, lanes) for v in operands]


_FOLDS: dict[str, Callable[..., Number]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "and": -1, "or": 0, "xor": 0, "shl": 0}
_ABSORBING = {"mul": 0, "and": 0, "or": -1}
_COMMUTATIVE = {"add", "mul", "and", "or", "xor"}


def _folded(name: str, a: Reg, b: Reg) -> Reg | None:
    if b.number is None:
        return None
    if a.number is not None and name in _FOLDS:
        return literal(a.scalar, _FOLDS[name](a.number, b.number), a.lanes)
    if name in _NEUTRAL and b.number == _wrapped(b.scalar, _NEUTRAL[name]):
        return a
    if name in _ABSORBING and b.number == _wrapped(b.scalar, _ABSORBING[name]):
        return b
    return None


def binary(name: str, left: Operand, right: Operand) -> Reg:
    if isinstance(left, Reg) and isinstance(left.scalar, Pointer):
        return offset(left, U8, -right if name == "sub" else right)
    a, b = alike(left, right)
    if a.scalar.is_float:
        return pure(a.scalar, a.lanes, f"f{name} {a}, {b.text}", a, b)
    if a.number is not None and name in _COMMUTATIVE:
        a, b = b, a
    folded = _folded(name, a, b)
    if folded is not None:
        return folded
    signed = a.scalar.kind == "i"
    if name in ("div", "rem"):  # These can trap, so they are shared but never lifted.
        text = f"{'s' if signed else 'u'}{name} {a}, {b.text}"
        return current().once(text, lambda: effect(a.scalar, a.lanes, text))
    name = {"shr": "ashr" if signed else "lshr"}.get(name, name)
    return pure(a.scalar, a.lanes, f"{name} {a}, {b.text}", a, b)


def offset(pointer: Reg, element: Scalar, count: Operand) -> Reg:
    """The address `count` elements on."""
    count = i64(count)
    if count.number == 0:
        return pointer
    text = f"getelementptr [{element.bytes} x i8], {pointer}, {count}"
    return pure(pointer.scalar, max(pointer.lanes, count.lanes), text, pointer, count)


def compare(name: str, left: Operand, right: Operand) -> Reg:
    """Only `ne` holds for a NaN. `uno` asks whether either operand is one."""
    a, b = alike(left, right)
    if a.number is not None and b.number is not None and name != "uno":
        return literal(BOOL, getattr(operator, name)(a.number, b.number), a.lanes)
    if a.scalar.is_float:
        test = "fcmp " + {"ne": "une", "uno": "uno"}.get(name, f"o{name}")
    else:
        test = (
            "icmp " + ("" if name in ("eq", "ne") else "s" if a.scalar.kind == "i" else "u") + name
        )
    return from_bits(f"{test} {a}, {b.text}", a.lanes, a, b)


def from_bits(instruction: str, lanes: int, *operands: Reg) -> Reg:
    """The bools that an instruction gives as `i1`."""
    bits = pure(BOOL, lanes, instruction, *operands)
    if lanes == 1 or current().mask_bits == 1:
        return bits
    return pure(BOOL, lanes, f"sext <{lanes} x i1> {bits.text} to {bits.type}", bits)


def as_bits(condition: Reg) -> str:
    """Bools as an operand of type `i1`. LLVM sinks this comparison into each block that uses it."""
    if condition.lanes == 1 or current().mask_bits == 1:
        return str(condition)
    if condition.number is not None:
        return f"<{condition.lanes} x i1> splat (i1 {int(condition.number)})"
    bits = pure(BOOL, condition.lanes, f"icmp slt {condition}, zeroinitializer", condition)
    return f"<{condition.lanes} x i1> {bits.text}"


def select(condition: Reg, yes: Operand, no: Operand) -> Reg:
    a, b = alike(yes, no)
    if condition.lanes > 1:
        a, b = splat(a, condition.lanes), splat(b, condition.lanes)
    if condition.number is not None or a.text == b.text:
        return a if condition.number else b
    if a.scalar is BOOL and a.lanes > 1:
        return (condition & a) | (~condition & b)
    return pure(a.scalar, a.lanes, f"select {as_bits(condition)}, {a}, {b}", condition, a, b)
