"""Give values a shadow that follows them through branches, loops and the tape.

A tangent is such a shadow, and so is the gradient array of an array that is swapped.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from unspool.ir import build, nodes
from unspool.ir.core import Block, Op, Value, emit
from unspool.ir.traverse import Rewriter
from unspool.ir.types import Array


class ShadowRewriter(Rewriter):
    """Copies IR, and keeps in `shadows` the shadow of each old value in `chosen`.

    A chosen scalar without an entry has the shadow zero.
    """

    def __init__(self, chosen: set[Value]) -> None:
        super().__init__()
        self.chosen = chosen
        self.shadows: dict[Value, Value] = {}

    def array_type(self, primal: Array) -> Array:
        return replace(primal, strided=False)

    def shadow(self, value: Value) -> Value:
        if value in self.shadows:
            return self.shadows[value]
        return build.zero(value.scalar)

    def fresh_shadow(self, value: Value) -> Value:
        type = self.array_type(value.array) if value.is_array else value.type
        return Value(type, value.name)

    def marks(self, values: Sequence[Value]) -> list[bool]:
        return [value in self.chosen for value in values]

    def use_with(self, values: Sequence[Value], marks: Sequence[bool]) -> tuple[Value, ...]:
        """The copies of `values`, then the shadows of the marked ones."""
        return (*self.map(values), *map(self.shadow, compress(values, marks)))

    def define_with(self, values: Sequence[Value], marks: Sequence[bool]) -> tuple[Value, ...]:
        """Fresh copies of `values`, then fresh shadows for the marked ones."""
        self.bind(values, build.fresh(values))
        self.shadows.update({v: self.fresh_shadow(v) for v in compress(values, marks)})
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
            primal, shadow = self.define_with(op.results, marks)
            emit(replace(op, operands=self.map(op.operands), results=(primal,)))
            emit(self.shadow_handle(op, shadow))
        elif isinstance(op, nodes.Custom):
            return Rewriter(self.mapping).copy(op)  # Its rules do not run, and so have no shadows.
        else:
            return self.copy(op)
        return self.map(op.results)

    def shadow_handle(self, op: Op, shadow: Value) -> Op:
        operands = [self.shadow(v) if v.is_array else self[v] for v in op.operands]
        return replace(op, operands=tuple(operands), results=(shadow,))
