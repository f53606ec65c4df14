"""Conversions, intrinsics, memory, calls, and operations across lanes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from unspool.backends.llvm.code import Code, Module, current, writing
from unspool.backends.llvm.values import (
    PTR,
    UNSIGNED,
    Operand,
    Pointer,
    Reg,
    alike,
    as_bits,
    compare,
    effect,
    i64,
    literal,
    literals,
    pure,
    select,
    spell,
)
from unspool.ir.types import BOOL, I32, U8, U64, Scalar


def conversion(name: str, value: Reg, to: Scalar) -> Reg:
    source = as_bits(value) if value.scalar is BOOL else value
    return pure(to, value.lanes, f"{name} {source} to {spell(to, value.lanes)}", value)


def convert(value: Reg, to: Scalar) -> Reg:
    """A cast as in C. A float that does not fit its integer type gives any number."""
    source = value.scalar
    if source is to:
        return value
    if to is BOOL:
        return value.ne(0)
    if value.number is not None and not source.is_float and not to.is_float:
        return literal(to, value.number, value.lanes)
    if isinstance(source, Pointer) or isinstance(to, Pointer):
        return conversion("inttoptr" if isinstance(to, Pointer) else "ptrtoint", value, to)
    if source.is_float and to.is_float:
        return conversion("fpext" if to.bits > source.bits else "fptrunc", value, to)
    if source.is_float:
        loose = conversion("fptosi" if to.kind == "i" else "fptoui", value, to)
        return pure(to, value.lanes, f"freeze {loose}", loose)
    if to.is_float:
        return conversion("sitofp" if source.kind == "i" else "uitofp", value, to)
    if source is BOOL or to.bits > source.bits:
        return conversion("sext" if source.kind == "i" else "zext", value, to)
    return value.viewed(to) if to.bits == source.bits else conversion("trunc", value, to)


def opaque(value: Reg) -> Reg:
    """The same number, of which the optimiser knows nothing."""
    if value.number is not None:
        return value
    cell = stack(8, 8)
    store(cell, value)
    return effect(value.scalar, 1, f"load volatile {spell(value.scalar, 1)}, {cell}, align 8")


def bitcast(value: Reg, to: Scalar) -> Reg:
    if value.scalar.is_float == to.is_float:
        return value if to.is_float else value.viewed(to)
    return conversion("bitcast", value, to)


def intrinsic(name: str, *operands: Reg, to: Scalar | None = None) -> Reg:
    """A pure `llvm.<name>`, of the first operand's type unless `to` is given.

    LLVM's parser declares an intrinsic, and completes its name, from the call.
    """
    scalar, lanes = to or operands[0].scalar, operands[0].lanes
    text = f"call {spell(scalar, lanes)} @llvm.{name}({', '.join(map(str, operands))})"
    return pure(scalar, lanes, text, *operands)


def _extreme(name: str, left: Operand, right: Operand) -> Reg:
    a, b = alike(left, right)
    if b.number is not None and b.number == b.number:
        a, b = b, a
    if not a.scalar.is_float and b.number is None:
        return intrinsic(("s" if a.scalar.kind == "i" else "u") + name, b, a)
    chosen = select(a < b if name == "min" else a > b, a, b)  # One instruction; it passes b's NaN.
    known = a.number is not None and a.number == a.number
    return chosen if known else select(compare("uno", a, a), a, chosen)


def minimum(a: Operand, b: Operand) -> Reg:
    return _extreme("min", a, b)


def maximum(a: Operand, b: Operand) -> Reg:
    return _extreme("max", a, b)


def below(index: Reg, length: Operand) -> Reg:
    """Whether 0 <= index < length, for a length that is not negative."""
    a, b = alike(index, length)
    return a.viewed(UNSIGNED[a.scalar.bits]) < b.viewed(UNSIGNED[a.scalar.bits])


def load(scalar: Scalar, pointer: Reg, lanes: int = 1) -> Reg:
    """Read adjacent elements. A bool in memory is a byte."""
    if scalar is BOOL:
        return load(U8, pointer, lanes).ne(0)
    return effect(scalar, lanes, f"load {spell(scalar, lanes)}, {pointer}, align {scalar.bytes}")


def store(pointer: Reg, value: Reg, volatile: bool = False) -> None:
    """LLVM does not merge a `volatile` store with its neighbours."""
    value = convert(value, U8) if value.scalar is BOOL else value
    current().write(f"store {'volatile ' * volatile}{value}, {pointer}, align {value.scalar.bytes}")


def masked_load(scalar: Scalar, pointer: Reg, mask: Reg) -> Reg:
    """Adjacent elements, or a gather if `pointer` is a vector. Lanes outside `mask` get zero."""
    name, type = "load" if pointer.lanes == 1 else "gather", spell(scalar, mask.lanes)
    # LLVM 20 needs the alignment as an operand, and later versions still read it there.
    place = f"{pointer}, i32 {scalar.bytes}"
    call = f"call {type} @llvm.masked.{name}({place}, {as_bits(mask)}, {type} zeroinitializer)"
    return effect(scalar, mask.lanes, call)


def masked_store(pointer: Reg, value: Reg, mask: Reg) -> None:
    place = f"{pointer}, i32 {value.scalar.bytes}"
    current().write(f"call void @llvm.masked.store({value}, {place}, {as_bits(mask)})")


def prefetch(pointer: Reg) -> None:
    current().write(f"call void @llvm.prefetch({pointer}, i32 0, i32 3, i32 1)")


def stack(size: int, align: int = 8) -> Reg:
    """`size` bytes that last until the function returns."""
    code = current()
    name = code.name()
    code.allocas.append(f"{name} = alloca [{size} x i8], align {align}")
    return Reg(PTR, 1, name)


def clear(pointer: Reg, size: Operand) -> None:
    current().write(f"call void @llvm.memset({pointer}, i8 0, {i64(size)}, i1 false)")


def shuffle(value: Reg, picks: Sequence[int], second: Reg | None = None) -> Reg:
    """The lanes `picks` of `value`, and after its own those of `second`."""
    second = value if second is None else second
    text = f"shufflevector {value}, {second}, {literals(I32, picks)}"
    return pure(value.scalar, len(picks), text, value, second)


def concatenate(low: Reg, high: Reg) -> Reg:
    return shuffle(low, range(2 * low.lanes), high)


def vector_of(scalars: Sequence[Reg]) -> Reg:
    scalar, lanes = scalars[0].scalar, len(scalars)
    vector = Reg(scalar, lanes, "poison")
    for k, each in enumerate(scalars):
        vector = pure(scalar, lanes, f"insertelement {vector}, {each}, i64 {k}", vector, each)
    return vector


def lane(value: Reg, which: Operand) -> Reg:
    if value.lanes == 1:
        return value
    if value.scalar is BOOL:
        return lane(convert(value, U8), which).ne(0)
    which = i64(which)
    return pure(value.scalar, 1, f"extractelement {value}, {which}", value, which)


def lane_bits(mask: Reg) -> Reg:
    """A number whose bit n is lane n."""
    bits = pure(U64, 1, f"bitcast {as_bits(mask)} to i{mask.lanes}", mask)
    if mask.lanes == 64:
        return bits
    return pure(U64, 1, f"zext i{mask.lanes} {bits.text} to i64", bits)


@dataclass(frozen=True)
class Symbol:
    """A function. It is declared in each module that calls it and does not define it."""

    name: str
    result: Scalar | None
    params: tuple[Scalar, ...]
    attributes: str = "nounwind"

    def _head(self, params: Sequence[object]) -> str:
        result = "void" if self.result is None else spell(self.result)
        return f"{result} @{self.name}({', '.join(map(str, params))}) {self.attributes}"

    @property
    def address(self) -> Reg:
        declaration = "declare " + self._head([spell(param) for param in self.params])
        current().module.entities.setdefault(self.name, declaration)
        return Reg(PTR, 1, f"@{self.name}")

    def __call__(self, *arguments: Operand) -> Reg:
        return self.call_at(self.address, *arguments)

    def call_at(self, address: Reg, *arguments: Operand) -> Reg:
        """Call any function of this type. With no result, it gives the address."""
        pairs = zip(arguments, self.params, strict=True)
        typed = ", ".join(str(v if isinstance(v, Reg) else literal(t, v)) for v, t in pairs)
        if self.result is not None:
            return effect(self.result, 1, f"call {spell(self.result)} {address.text}({typed})")
        current().write(f"call void {address.text}({typed})")
        return address

    @contextmanager
    def define(self, module: Module, linkage: str = "") -> Iterator[list[Reg]]:
        """Write the body inside the `with`, which gives the parameters."""
        module.on_progress(module)
        code = Code(module)
        params = [Reg(scalar, 1, code.name()) for scalar in self.params]
        with writing(code):
            yield params
        if self.result is None:
            code.end_block("ret void")
        module.entities[self.name] = f"define {linkage} {self._head(params)} {{\n{code.text()}\n}}"
