"""Stacking what the iterations of a parallel loop compute, which is all there is to `vmap`.

parallel(n) i: y = f(i)   ->   ys = alloc(n, *shape(y)); parallel(n) i: ys[i] = f(i)

If the shape of `y` is known only once `f` has run, the first iteration is peeled off to find it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from unspool.analysis.lengths import Axis, Lengths, Origin
from unspool.ir import build, nodes, ops
from unspool.ir.build import Values
from unspool.ir.core import Apply, Block, Const, Function, Value, collect, emit, emit_all
from unspool.ir.traverse import Rewriter, block_captures, definitions
from unspool.ir.types import I64, Array, Scalar, Type, element_of, rank_of
from unspool.staging.derivatives import Positions

_UNEVEN = nodes.Failure(
    ValueError,
    "the results of `vmap` must have one shape, but an axis has length {0} and then {1}",
    "pad them to one length, and return that length as well",
)
_EMPTY = nodes.Failure(
    ValueError,
    "the batch is empty, and only a run of the function would tell the shape of its result",
    "test for an empty batch before the call",
)


def stacked(loop: nodes.Parallel, members: Sequence[Value]) -> Values:
    """Emit `loop`, and give an array for each of `members`, which its one index tells apart."""
    hoister = _LengthHoister(loop.body)
    with collect() as hoisted:
        shapes = [
            [hoister.length(Axis(v, axis)) for axis in range(rank_of(v.type))] for v in members
        ]
    known = [[length for length in shape if length is not None] for shape in shapes]
    if list(map(len, known)) != list(map(len, shapes)):
        return _peeled(loop, members)
    emit_all(hoisted)
    stacks = _allocated(loop, members, known)
    emit(replace(loop, blocks=(_storing(loop.body, members, stacks),)))
    return stacks


def _peeled(loop: nodes.Parallel, members: Sequence[Value]) -> Values:
    (count,), (index,) = loop.extents, loop.body.params
    build.check(count > 0, _EMPTY)
    copier = Rewriter()
    terms = copier.inline(loop.body, [build.i64(0)])
    first = copier.map(members)
    stacks = _allocated(loop, first, [build.shape(v) if v.is_array else () for v in first])
    for stack, member in zip(stacks, first, strict=True):
        _store(stack, build.i64(0), member)
    body, k = _storing(loop.body, members, stacks), Value(I64)
    shift = Apply(primitive=ops.add, operands=(k, build.i64(1)), results=(index,))
    inits = (f(a, b) for f, a, b in zip(loop.reductions, loop.inits, terms, strict=True))
    rest = Block((k,), (shift, *body.ops), body.yields)
    emit(replace(loop, operands=(count - 1, *inits), blocks=(rest,)))
    return stacks


def _allocated(
    loop: nodes.Parallel, members: Sequence[Value], shapes: Sequence[Sequence[Value]]
) -> Values:
    pairs = zip(members, shapes, strict=True)
    return tuple(build.alloc(element_of(v.type), (*loop.extents, *shape)) for v, shape in pairs)


def _storing(body: Block, members: Sequence[Value], stacks: Sequence[Value]) -> Block:
    with collect(list(body.ops)) as code:
        for stack, member in zip(stacks, members, strict=True):
            _store(stack, body.params[0], member)
    return replace(body, ops=tuple(code))


def _store(stack: Value, index: Value, member: Value) -> None:
    if not member.is_array:
        build.store(stack, [index], member)
        return
    lengths = build.shape(stack)[1:]
    for room, length in zip(lengths, build.shape(member), strict=True):
        build.check(ops.eq(room, length), _UNEVEN, room, length)
    build.over(lengths, lambda *at: build.store(stack, (index, *at), build.load(member, at)))


class _LengthHoister:
    """Computes before a block the lengths that do not depend on its parameters."""

    def __init__(self, body: Block) -> None:
        outer = tuple(block_captures(body))
        self.lengths = Lengths(Function("", replace(body, params=outer)))
        self.inside = definitions(body.ops)
        self.known: dict[Origin, Value | None] = dict.fromkeys(body.params)
        self.known |= {value: value for value in outer}

    def length(self, origin: Origin) -> Value | None:
        if isinstance(origin, Const):
            return origin
        if origin not in self.known:
            self.known[origin] = None
            self.known[origin] = self._hoisted(origin)
        return self.known[origin]

    def _hoisted(self, origin: Origin) -> Value | None:
        sources = self.lengths.origins(origin)
        if sources != [origin]:
            found = {self.length(source) for source in sources}
            length = found.pop() if len(found) == 1 else None
            # The block may refuse a negative length, but it does not run if the batch is empty.
            is_axis = isinstance(origin, Axis)
            return ops.maximum(length, 0) if length is not None and is_axis else length
        if isinstance(origin, Axis):
            return build.dim(*origin)
        op = self.inside[origin]
        operands = [v for v in map(self.length, op.operands) if v is not None]
        if not isinstance(op, Apply) or len(operands) < len(op.operands):
            return None
        return op.primitive(*operands, to=op.result.scalar)


def batched(function: Function, over: Positions) -> Function:
    """`function`, which has no effects, for each row of the parameters `over`."""
    params = function.body.params

    def body(*given: Value) -> Values:
        members: list[Value] = []

        def iteration(index: Value) -> None:
            rows = [
                _row(value, index, param.type) if place in over else value
                for place, (value, param) in enumerate(zip(given, params, strict=True))
            ]
            members.extend(Rewriter().inline(function.body, rows))

        count = build.dim(given[over[0]], 0)
        blocks = (build.block([Value(I64)], iteration),)
        return stacked(nodes.Parallel(operands=(count,), blocks=blocks), members)

    batch = [
        Value(_with_batch(param.type), param.name) if place in over else param.fresh()
        for place, param in enumerate(params)
    ]
    return replace(function, body=build.block(batch, body))


def _with_batch(type: Type) -> Array:
    return Array(element_of(type), (None, *(type.shape if isinstance(type, Array) else ())))


def _row(batch: Value, index: Value, type: Type) -> Value:
    if isinstance(type, Scalar):
        return build.load(batch, [index])
    lengths = build.shape(batch)[1:]
    row = build.alloc(type.element, lengths, name=batch.name)
    build.over(lengths, lambda *at: build.store(row, at, build.load(batch, (index, *at))))
    return build.retype(row, type)
