"""Functions that emit operations. Bodies are Python callables from parameters to yields."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from unspool.ir import nodes, ops
from unspool.ir.core import (
    FALSE,
    TRUE,
    Block,
    Const,
    Function,
    Operand,
    Primitive,
    Value,
    as_value,
    collect,
    const,
    emit,
    is_const,
)
from unspool.ir.types import I64, Array, Scalar, Type

_MOST_UNROLLED = 36

Values = tuple[Value, ...]
Body = Callable[..., Sequence[Value] | None]


def i64(number: Operand) -> Value:
    return as_value(number, I64)


def zero(type: Scalar) -> Value:
    return const(type, 0)


def neutral(combiner: Primitive, type: Scalar) -> Value:
    """Where a reduction by add, mul, minimum, maximum or a bitwise operation starts."""
    if combiner is ops.and_:
        return ~zero(type)
    if combiner in (ops.add, ops.mul, ops.or_, ops.xor):
        return const(type, combiner is ops.mul)
    if type.is_float:
        return const(type, np.inf if combiner is ops.minimum else -np.inf)
    limits = np.iinfo(type.dtype)
    return const(type, limits.max if combiner is ops.minimum else limits.min)


def cast(value: Value, to: Scalar) -> Value:
    return value if value.type is to else ops.cast(value, to=to)


def fresh(values: Sequence[Value]) -> Values:
    return tuple(value.fresh() for value in values)


def block(params: Sequence[Value], body: Body) -> Block:
    with collect() as emitted:
        yields = body(*params)
    return Block(tuple(params), tuple(emitted), () if yields is None else tuple(yields))


def function(name: str, types: Sequence[Type], body: Body) -> Function:
    return Function(name, block([Value(type) for type in types], body))


def check(condition: Value, failure: nodes.Failure, *details: Value) -> None:
    if condition is not TRUE:
        emit(nodes.Check(failure=failure, operands=(condition, *details)))


def index(position: Value, length: Value, failure: nodes.Failure) -> Value:
    known = isinstance(position, Const) and isinstance(length, Const)
    if known and (position >= -length) & (position < length) is TRUE:
        return ops.wrap(position, length)
    operands = (position, length)
    return emit(nodes.Index(failure=failure, operands=operands, results=(Value(I64),))).result


def _static(lengths: Values) -> tuple[int | None, ...]:
    return tuple(int(n.value) if isinstance(n, Const) else None for n in lengths)


def alloc(
    element: Scalar,
    lengths: Sequence[Operand],
    *,
    zeroed: bool = False,
    gradient: bool = False,
    history: bool = False,
    name: str = "",
) -> Value:
    operands = tuple(map(i64, lengths))
    array = Value(Array(element, _static(operands), gradient=gradient), name)
    emit(nodes.Alloc(operands=operands, results=(array,), zeroed=zeroed, history=history))
    return array


def dim(array: Value, axis: int) -> Value:
    known = array.array.shape[axis]
    if known is not None:
        return i64(known)
    return emit(nodes.Dim(axis=axis, operands=(array,), results=(Value(I64),))).result


def shape(array: Value) -> Values:
    return tuple(dim(array, axis) for axis in range(array.array.rank))


def reshape(array: Value, lengths: Sequence[Operand]) -> Value:
    operands = tuple(map(i64, lengths))
    type = Array(array.array.element, _static(operands), gradient=array.array.gradient)
    results = (Value(type, array.name),)
    return emit(nodes.Reshape(operands=(array, *operands), results=results)).result


def retype(array: Value, to: Array) -> Value:
    if array.type == to:
        return array
    return emit(nodes.Retype(operands=(array,), results=(Value(to, array.name),))).result


def load(array: Value, indices: Sequence[Operand]) -> Value:
    results = (Value(array.array.element),)
    return emit(nodes.Load(operands=(array, *map(i64, indices)), results=results)).result


def store(array: Value, indices: Sequence[Operand], value: Operand) -> None:
    emit(nodes.Store(operands=(array, *map(i64, indices), as_value(value, array.array.element))))


def add_to(array: Value, indices: Sequence[Operand], value: Operand) -> None:
    node = nodes.Accumulate if array.array.gradient else nodes.AddTo
    emit(node(operands=(array, *map(i64, indices), as_value(value, array.array.element))))


def if_(condition: Value, then: Body, otherwise: Body = lambda: ()) -> Values:
    if isinstance(condition, Const):
        return tuple((then if condition.value else otherwise)() or ())
    arms = (block((), then), block((), otherwise))
    return emit(nodes.If(operands=(condition,), blocks=arms, results=fresh(arms[0].yields))).results


def loop(limit: Operand, inits: Sequence[Value], body: Body, descending: bool = False) -> Values:
    """`body(k, *carried)` gives (stop, *carried), and the loop gives (trips, *carried)."""
    operands = (i64(limit), *inits)
    blocks = (block(fresh(operands), body),)
    results = fresh(operands)
    emit(nodes.Loop(operands=operands, blocks=blocks, results=results, descending=descending))
    return results


def for_(count: Operand, inits: Sequence[Value], body: Body, descending: bool = False) -> Values:
    """A loop that never stops early: `body(k, *carried)` and the loop give only the carried."""
    return loop(count, inits, lambda *params: (FALSE, *(body(*params) or ())), descending)[1:]


def while_(condition: Callable[..., Value], inits: Sequence[Value], body: Body) -> Values:
    """`condition` and `body` both take the carried values."""

    def trip(_: Value, *carried: Value) -> Values:
        updated = tuple(body(*carried) or ())
        return (~condition(*updated), *updated)

    return loop(ops.select(condition(*inits), i64(nodes.ENDLESS), 0), inits, trip)[1:]


def parallel(
    extents: Sequence[Operand], body: Body, reductions: Sequence[tuple[Primitive, Value]] = ()
) -> Values:
    """`reductions` holds (combiner, init) for each term that `body(*indices)` yields."""
    inits = tuple(init for _, init in reductions)
    op = nodes.Parallel(
        operands=(*map(i64, extents), *inits),
        blocks=(block([Value(I64) for _ in extents], body),),
        results=fresh(inits),
        reductions=tuple(combiner for combiner, _ in reductions),
    )
    return emit(op).results


def each(extents: Sequence[Operand], body: Body, in_kernel: bool) -> None:
    """Run `body(*indices)` over a grid: in parallel on the host, as nested loops in a kernel."""
    if not extents:
        body()
    elif in_kernel:
        for_(extents[0], (), lambda i: each(extents[1:], lambda *rest: body(i, *rest), True))
    else:
        over(tuple(map(i64, extents)), body)


def over(lengths: Sequence[Value], body: Body) -> None:
    """Run `body(*indices)` over a grid in parallel. A small one is unrolled, so arrays dissolve."""
    known = [n for n in _static(tuple(lengths)) if n is not None]
    if len(known) < len(lengths) or math.prod(known) > _MOST_UNROLLED:
        parallel(lengths, body)
        return
    for indices in itertools.product(*map(range, known)):
        body(*map(i64, indices))


def copy_into(target: Value, source: Value, in_kernel: bool = False) -> None:
    each(shape(source), lambda *at: store(target, at, load(source, at)), in_kernel)


def dense_copy(array: Value) -> Value:
    """A new array in C order with the same elements. For host code."""
    lengths = shape(array)
    copy = alloc(array.array.element, lengths, name=array.name)
    over(lengths, lambda *at: store(copy, at, load(array, at)))
    return copy


def product(factors: Sequence[Value]) -> Value:
    total = i64(1)
    for factor in factors:
        total = factor if is_const(total, 1) else total * factor
    return total


def flat_index(indices: Sequence[Value], lengths: Sequence[Value]) -> Value:
    """The place in C order of an element in its array, or of an iteration in its grid."""
    flat = indices[0] if indices else i64(0)
    for index, length in zip(indices[1:], lengths[1:], strict=True):
        flat = flat * length + index
    return flat


def unflatten(flat: Value, extents: Sequence[Value]) -> list[Value]:
    """Grid indices, with the last axis running fastest."""
    indices: list[Value] = []
    for extent in reversed(extents[1:]):
        outer = flat // extent
        indices.insert(0, flat - outer * extent)
        flat = outer
    return [flat, *indices]


def call(callee: nodes.Callee, operands: Sequence[Value], results: Sequence[Type]) -> Values:
    """The types of the results are given, since a recursive callee has no body yet."""
    made = tuple(map(Value, results))
    return emit(nodes.Call(callee=callee, operands=tuple(operands), results=made)).results


def push(slot: nodes.Slot, values: Sequence[Value]) -> None:
    emit(nodes.Push(slot=slot, operands=tuple(values)))


def pop(slot: nodes.Slot, like: Sequence[Value]) -> Values:
    return emit(nodes.Pop(slot=slot, results=fresh(like))).results
