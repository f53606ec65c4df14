"""Complex lowering: a number becomes two reals, and an array gains a last axis of 2.

    %z: c128 = load %a[%i]          %x = load %a[%i, 0]; %y = load %a[%i, 1]
    %w = mul %z, %z           ->    %u = %x * %x - %y * %y; %v = %x * %y + %y * %x

Parameters and results keep their positions, so there a number is an array of 2. An operation that
has no rule here is refused: no imaginary part can be lost in silence.
"""

from __future__ import annotations

import operator
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from unspool.errors import CompileError
from unspool.frontend.complexes.arithmetic import Pair, select
from unspool.frontend.complexes.elementary import ELEMENTARY
from unspool.frontend.symbolic.complexes import MakeComplex, TakePart, ViewAsPairs, paired_type
from unspool.frontend.symbolic.context import Context
from unspool.ir import build, nodes, ops
from unspool.ir.array_ops import Contraction, Window, emit_body, windows_of
from unspool.ir.build import Values, i64
from unspool.ir.core import Apply, Block, Const, Function, Op, Primitive, Value, at, collect, emit
from unspool.ir.derivative_types import derivative_types, shaped_like
from unspool.ir.traverse import walk_module
from unspool.ir.types import BOOL, element_of, rank_of
from unspool.staging.complex_blocks import parts_last

_RULES: Mapping[Primitive, Callable[..., Pair | Value]] = {
    **ELEMENTARY,
    ops.add: operator.add,
    ops.sub: operator.sub,
    ops.mul: operator.mul,
    ops.mulz: lambda z, w: z.times(w, ops.mulz),
    ops.div: operator.truediv,
    ops.neg: operator.neg,
    ops.select: select,
    ops.eq: lambda z, w: ops.eq(z.real, w.real) & ops.eq(z.imag, w.imag),
    ops.ne: lambda z, w: ops.ne(z.real, w.real) | ops.ne(z.imag, w.imag),
    ops.isnan: lambda z: ops.isnan(z.real) | ops.isnan(z.imag),
    ops.rint: lambda z: Pair(ops.rint(z.real), ops.rint(z.imag)),
    ops.stop_gradient: lambda z: Pair(ops.stop_gradient(z.real), ops.stop_gradient(z.imag)),
}
# These only pass values on, so two reals can stand wherever one complex number did.
_STRUCTURAL = (
    nodes.If,
    nodes.Loop,
    nodes.Call,
    nodes.Custom,
    nodes.Dim,
    nodes.Retype,
    nodes.Callback,
)
_TAKE_A_PART = "take `.real`, `.imag` or `abs` of it first"


def lower_complex(cx: Context, function: Function) -> Function:
    """Real values stay the very same, so what the tracer knows of them still holds."""
    body = function.body
    inside = (value for op in walk_module(body.ops) for value in op.operands + op.results)
    if not any(map(_is_complex, (*body.params, *body.yields, *inside))):
        return function
    return replace(function, body=_ComplexLowering(cx).boundary(body))


def _is_complex(value: Value) -> bool:
    return element_of(value.type).is_complex


class _ComplexLowering:
    def __init__(self, cx: Context) -> None:
        self.cx = cx
        self.lowered: dict[Value, Pair | Value] = {}
        self.callees: dict[nodes.Callee, nodes.Callee] = {}

    def __getitem__(self, value: Value) -> Any:
        """A `Pair` for a complex number, and else a `Value`. Definitions get new ones."""
        if value not in self.lowered and _is_complex(value):
            if isinstance(value, Const):
                self.lowered[value] = Pair.of_literal(value)
            elif value.is_array:
                self.lowered[value] = Value(paired_type(value.type), value.name)
            else:
                part = Value(value.scalar.part, value.name)
                self.lowered[value] = Pair(part, part.fresh())
        return self.lowered.get(value, value)

    def flat(self, values: Iterable[Value]) -> Values:
        found = map(self.__getitem__, values)
        return tuple(v for one in found for v in (one.parts if isinstance(one, Pair) else [one]))

    def packed(self, value: Value) -> Value:
        """One value for one: a number goes into an array."""
        if not isinstance(number := self[value], Pair):
            return self.flat([value])[0]
        array = build.alloc(value.scalar.part, [2])
        for index, part in enumerate(number.parts):
            build.store(array, [index], part)
        return array

    def container(self, value: Value) -> Value:
        """A definition for `unpack`."""
        return Value(paired_type(value.type), value.name) if _is_complex(value) else value

    def unpack(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        for value, held in zip(old, new, strict=True):
            is_number = held.is_array and not value.is_array
            self.lowered[value] = _loaded(held, ()) if is_number else held

    def boundary(self, block: Block) -> Block:
        def body(*params: Value) -> Values:
            self.unpack(block.params, params)
            self.run(block.ops)
            return tuple(map(self.packed, block.yields))

        return build.block([*map(self.container, block.params)], body)

    def block(self, block: Block) -> Block:
        params = self.flat(block.params)
        with collect() as code:
            self.run(block.ops)
        return Block(params, tuple(code), self.flat(block.yields))

    def run(self, code: Sequence[Op]) -> None:
        for op in code:
            with at(op.location):
                if isinstance(op, nodes.Derive):
                    self.derive(op)
                elif isinstance(op, _STRUCTURAL) or not any(
                    map(_is_complex, op.operands + op.results)
                ):
                    self.copy(op)
                elif (result := self.rewrite(op)) is not None:
                    self.lowered[op.result] = result

    def copy(self, op: Op, *more: Value) -> None:
        if isinstance(op, nodes.Call):
            if op.callee not in self.callees:
                self.callees[op.callee] = nodes.Callee(op.callee.name)
                self.callees[op.callee].body = self.block(op.callee.body)
            op = replace(op, callee=self.callees[op.callee])
        operands, blocks = (*self.flat(op.operands), *more), tuple(map(self.block, op.blocks))
        emit(replace(op, operands=operands, blocks=blocks, results=self.flat(op.results)))

    def rewrite(self, op: Op) -> Pair | Value | None:
        match op:
            case Apply():
                return self.apply(op)
            case MakeComplex():
                return Pair(*map(self.__getitem__, op.operands))
            case TakePart():
                return self.flat(op.operands)[op.index]
            case ViewAsPairs():
                return self.flat(op.operands)[0]
            case nodes.Alloc() | nodes.Reshape():
                self.copy(op, *[i64(2)] * _is_complex(op.result))
            case nodes.Load():
                array, *indices = self.flat(op.operands)
                return _loaded(array, indices)
            case nodes.Write():
                place = self.flat(op.operands[:-1])
                for index, part in enumerate(self[op.value].parts):
                    emit(replace(op, operands=(*place, i64(index), part)))
            case nodes.Parallel():
                pairs = list(zip(op.reductions, op.results, strict=True))
                if any(f is not ops.add and _is_complex(total) for f, total in pairs):
                    raise self.refusal(op, "complex numbers have no order")
                reductions = tuple(f for f, total in pairs for _ in self.flat([total]))
                self.copy(replace(op, reductions=reductions))
            case nodes.ArrayOp(operation=Contraction() as product):
                inputs, (output,) = windows_of(op)
                _contract(product, [*map(self.window, inputs)], self.window(output))
            case nodes.ArrayOp():
                self.run(build.block((), lambda: emit_body(op, in_kernel=True)).ops)
            case _:
                raise self.refusal(op, "this operation cannot take complex numbers")
        return None

    def apply(self, op: Apply) -> Pair | Value:
        operands = [self[operand] for operand in op.operands]
        if op.primitive in _RULES:
            return _RULES[op.primitive](*operands)
        if op.primitive is not ops.cast:
            is_order = op.primitive in (ops.lt, ops.le, ops.minimum, ops.maximum)
            reason = "complex numbers have no order" if is_order else None
            raise self.refusal(op, reason or "this operation is not defined on complex numbers")
        (source,), to = operands, op.result.scalar
        if not isinstance(source, Pair):
            return Pair.of_real(build.cast(source, to.part))
        if to is BOOL:
            return ~source.is_zero
        if not to.is_complex:
            raise self.refusal(op, f"a cast to {to.dtype.name} would drop an imaginary part")
        real, imag = (build.cast(part, to.part) for part in source.parts)
        return replace(source, real=real, imag=imag)

    def window(self, window: Window) -> Window:
        steps = [(*self.flat(step), i64(0)) for step in window.steps]
        steps.append((*[i64(0)] * len(window.origin), i64(1)))
        shape, origin = (*self.flat(window.shape), i64(2)), (*self.flat(window.origin), i64(0))
        return Window(self[window.array], shape, origin, tuple(steps))

    def derive(self, op: nodes.Derive) -> None:
        operands, block = tuple(map(self.packed, op.operands)), self.boundary(op.body)
        results = [*map(self.container, op.results)]
        axes = {}  # Of the parts, in each Jacobian of a complex result.
        if op.mode is nodes.Mode.JACOBIAN:
            types = derivative_types(op.mode, block, op.of)
            models = shaped_like(op.mode, op.body, op.of)
            for place, (type, (y, _)) in enumerate(
                zip(types, models, strict=True), len(block.yields)
            ):
                if _is_complex(y):
                    results[place], axes[place] = Value(type), rank_of(y.type)
        emit(replace(op, operands=operands, blocks=(block,), results=tuple(results)))
        moved = [parts_last(v, axes[k]) if k in axes else v for k, v in enumerate(results)]
        self.unpack(op.results, moved)

    def refusal(self, op: Op, reason: str) -> Exception:
        return self.cx.refusal(CompileError(reason, op.location, hint=_TAKE_A_PART))


def _loaded(array: Value, indices: Sequence[Value]) -> Pair:
    return Pair(build.load(array, (*indices, 0)), build.load(array, (*indices, 1)))


def _contract(product: Contraction, inputs: Sequence[Window], output: Window) -> None:
    """One real product. Each element of the lesser operand becomes the matrix [[a, b], [-b, a]]."""
    *terms, out = product.terms
    unused = [letter for letter in string.ascii_letters if letter not in product.subscripts]
    inner, outer = unused[:2]
    lesser = int(len(terms[1]) <= len(terms[0]))
    term, source = terms[lesser], inputs[lesser]
    # Its new summed axis follows the others, as in the other operand, so that they can merge.
    cut = max((place + 1 for place, letter in enumerate(term) if letter not in out), default=0)
    lengths = source.shape[:-1]
    blocks = Window.new(source.element, (*lengths[:cut], i64(2), *lengths[cut:], i64(2)))

    def expand(*indices: Value) -> None:
        a, b = (source.load((*indices, i64(part))) for part in range(2))
        for row, entries in enumerate(((a, b), (-b, a))):
            for column, entry in enumerate(entries):
                blocks.store((*indices[:cut], i64(row), *indices[cut:], i64(column)), entry)

    build.over(lengths, expand)
    subscripts = f"{terms[1 - lesser]}{inner},{term[:cut]}{inner}{term[cut:]}{outer}->{out}{outer}"
    replace(product, subscripts=subscripts).emit([inputs[1 - lesser], blocks], [output])
