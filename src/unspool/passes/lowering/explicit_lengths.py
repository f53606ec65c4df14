"""Scalar replacement of array lengths: each travels beside its handle, and no `Dim` asks for it.

v = loop(n, u) v: alloc(dim(v) - 1)   ->   v, m = loop(n, u, dim(u)) v, m: alloc(m - 1), m - 1

After this, an array can be given more room than its lengths say, and nothing notices.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from unspool.analysis.aliases import Aliases
from unspool.ir import build, nodes
from unspool.ir.build import Values
from unspool.ir.core import Block, Function, Op, Value, collect, emit, emit_all
from unspool.ir.traverse import Rewriter, walk
from unspool.ir.types import I64
from unspool.passes.loops.serialize import all_serial


def with_explicit_lengths(code: Block) -> tuple[Block, dict[Value, Values]]:
    """The new code, and the lengths of each array that it makes, reshapes, chooses or carries."""
    rewriter = _ExplicitLengths(code)
    return rewriter.block(code), rewriter.lengths


def serial_copy(array: Value, lengths: Sequence[Value]) -> Value:
    """Emit a new array in C order with the same elements."""
    copy = Value(replace(array.array, strided=False), array.name)
    emit(nodes.Alloc(operands=tuple(lengths), results=(copy,)))
    with collect() as loops:
        build.over(lengths, lambda *at: build.store(copy, at, build.load(array, at)))
    emit_all(all_serial(loops))
    return copy


def rules_of(op: nodes.Custom) -> Iterator[tuple[Block, Values, Values]]:
    """Each rule, the operands whose shapes its seeds have, and those whose shapes it yields."""
    return zip(op.blocks, (op.outputs, op.inputs), (op.inputs, op.outputs), strict=False)


def _open_axes(values: Iterable[Value]) -> list[tuple[int, int]]:
    """The position and the axis of each length that the types of these values leave open."""
    arrays = ((place, value.array) for place, value in enumerate(values) if value.is_array)
    return [(place, axis) for place, a in arrays for axis, n in enumerate(a.shape) if n is None]


class _ExplicitLengths(Rewriter):
    def __init__(self, code: Block) -> None:
        super().__init__()
        self.lengths: dict[Value, Values] = {}
        aliases = Aliases(Function("", code))
        loops = (op for op in walk(code.ops) if isinstance(op, nodes.Loop))
        handles = (value for loop in loops for value in loop.results if value.is_array)
        self.carried = {root for handle in handles for root in aliases.roots(handle)}

    def shape(self, array: Value) -> Values:
        return self.lengths[array] if array in self.lengths else build.shape(array)

    def rewrite(self, op: Op) -> Sequence[Value]:
        operands = self.map(op.operands)
        if isinstance(op, nodes.Dim) and operands[0] in self.lengths:
            return [self.lengths[operands[0]][op.axis]]
        if isinstance(op, nodes.If | nodes.Loop) and any(v.is_array for v in op.results):
            return self.merge(op, operands)
        if isinstance(op, nodes.Custom):
            return self.custom(op, operands)
        results = self.copy(op)
        if isinstance(op, nodes.Alloc | nodes.Reshape):
            self.lengths[results[0]] = operands[isinstance(op, nodes.Reshape) :]
        elif isinstance(op, nodes.Retype) and operands[0] in self.lengths:
            self.lengths[results[0]] = self.lengths[operands[0]]
        return results

    def merge(self, op: nodes.If | nodes.Loop, operands: Values) -> Values:
        def body(block: Block) -> Block:
            params, extra = self.define(block.params)
            return build.block(params + extra, lambda *_: self.send(self.inline(block, params)))

        operands = self.send(operands)
        blocks = tuple(map(body, op.blocks))
        results, extra = self.define(op.results)
        emit(replace(op, operands=operands, blocks=blocks, results=results + extra))
        return results

    def send(self, values: Values) -> Values:
        return (*values, *(self.shape(values[place])[axis] for place, axis in _open_axes(values)))

    def define(self, old: Values) -> tuple[Values, Values]:
        values = build.fresh(old)
        extra = tuple(Value(I64) for _ in _open_axes(values))
        given = iter(extra)
        for value in values:
            if value.is_array:
                shape = value.array.shape
                self.lengths[value] = tuple(
                    next(given) if n is None else build.i64(n) for n in shape
                )
        return values, extra

    def custom(self, op: nodes.Custom, operands: Values) -> Values:
        """A rule needs its outputs whole, so what goes on into a rotating buffer is a copy."""

        def copied(rule: Block, seeded: Values) -> Block:
            params = build.fresh(rule.params)
            for seed, operand in zip(params, self.map(seeded), strict=False):
                if operand.is_array:
                    self.lengths[seed] = self.shape(operand)
            return build.block(params, lambda *_: self.inline(rule, params))

        blocks = tuple(copied(rule, seeded) for rule, seeded, _ in rules_of(op))
        new = emit(replace(op, operands=operands, blocks=blocks, results=build.fresh(op.results)))
        for output in op.outputs:
            if output in self.carried:
                lengths = self.shape(self[output])
                self.mapping[output] = copy = serial_copy(self[output], lengths)
                self.lengths[copy] = lengths
        return new.results
