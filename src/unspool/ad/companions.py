"""Give values a companion that follows them through branches, loops and the tape.

A tangent is such a companion, and so is the gradient array of an array that is swapped.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from unspool.ir import build, nodes
from unspool.ir.core import Block, Op, Value, emit
from unspool.ir.traverse import Rewriter
from unspool.ir.types import Array


class Accompanied(Rewriter):
    """Copies IR, and keeps in `companions` the companion of each old value in `chosen`.

    A chosen scalar without an entry has the companion zero.
    """

    def __init__(self, chosen: set[Value]) -> None:
        super().__init__()
        self.chosen = chosen
        self.companions: dict[Value, Value] = {}

    def array_type(self, primal: Array) -> Array:
        return replace(primal, strided=False)

    def companion(self, value: Value) -> Value:
        if value in self.companions:
            return self.companions[value]
        return build.zero(value.scalar)

    def fresh_companion(self, value: Value) -> Value:
        type = self.array_type(value.array) if value.is_array else value.type
        return Value(type, value.name)

    def marks(self, values: Sequence[Value]) -> list[bool]:
        return [value in self.chosen for value in values]

    def use_with(self, values: Sequence[Value], marks: Sequence[bool]) -> tuple[Value, ...]:
        """The copies of `values`, then the companions of the marked ones."""
        return (*self.map(values), *map(self.companion, compress(values, marks)))

    def define_with(self, values: Sequence[Value], marks: Sequence[bool]) -> tuple[Value, ...]:
        """Fresh copies of `values`, then fresh companions for the marked ones."""
        self.bind(values, build.fresh(values))
        self.companions.update({v: self.fresh_companion(v) for v in compress(values, marks)})
        return self.use_with(values, marks)

    def block_with(self, block: Block, params: Sequence[Value], marks: Sequence[bool]) -> Block:
        def body(*_: Value) -> Sequence[Value]:
            self.run(block.ops)
            return self.use_with(block.yields, marks)

        return build.block(params, body)

    def rewrite(self, op: Op) -> Sequence[Value]:
        marks = self.marks(op.results)
        if isinstance(op, nodes.Loop):
            marks = self.marks(op.body.params)
            operands = self.use_with(op.operands, marks)
            body = self.block_with(op.body, self.define_with(op.body.params, marks), marks)
            results = self.define_with(op.results, marks)
            emit(replace(op, operands=operands, blocks=(body,), results=results))
        elif isinstance(op, nodes.If):
            arms = tuple(self.block_with(arm, (), marks) for arm in op.blocks)
            results = self.define_with(op.results, marks)
            emit(replace(op, operands=self.map(op.operands), blocks=arms, results=results))
        elif isinstance(op, nodes.Alloc | nodes.Reshape | nodes.Retype) and any(marks):
            primal, companion = self.define_with(op.results, marks)
            emit(replace(op, operands=self.map(op.operands), results=(primal,)))
            emit(self.companion_handle(op, companion))
        else:
            return self.copy(op)
        return self.map(op.results)

    def companion_handle(self, op: Op, companion: Value) -> Op:
        operands = [self.companion(v) if v.is_array else self[v] for v in op.operands]
        return replace(op, operands=tuple(operands), results=(companion,))
