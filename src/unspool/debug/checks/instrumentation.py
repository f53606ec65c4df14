"""What instrumented programs share: they run serially, and keep a record beside each element."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from unspool.analysis.effects import touched
from unspool.ir import build, nodes
from unspool.ir.array_ops import emit_body
from unspool.ir.core import Function, Op, Value
from unspool.ir.shadows import ShadowRewriter
from unspool.ir.traverse import Rewriter, walk_module
from unspool.ir.types import Array, Scalar
from unspool.passes.loops.serialize import serial_loops


class Serializer(Rewriter):
    """Makes each parallel loop a nest of serial ones, and drops prints and derivative rules."""

    def rewrite(self, op: Op) -> Sequence[Value]:
        match op:
            case nodes.Parallel():
                return self.copy(serial_loops(op))[1:]
            case nodes.ArrayOp():
                emit_body(op, True, self.__getitem__)
                return ()
            case nodes.Custom():
                return self.map(output for output in op.outputs if not output.is_array)
            case nodes.Print():
                return ()
            case nodes.Derive():
                return self.derive(op)
        return self.copy(op)

    def derive(self, op: nodes.Derive) -> Sequence[Value]:
        """The derivatives come from a run on copies, which nothing watches. Then the block runs."""
        copier = Rewriter(self.mapping)
        for array in touched([op], nodes.Write):
            copier.mapping[array] = build.retype(build.dense_copy(self[array]), array.array)
        derivatives = copier.copy(replace(op, quiet=True))[len(op.body.yields) :]
        return [*self.inline(op.body, self.map(op.inputs)), *derivatives]


class Shadowed(ShadowRewriter):
    """Each chosen array has a shadow, zero at first, with `width` integers for each element."""

    element: Scalar
    width: int

    def array_type(self, primal: Array) -> Array:
        return Array(self.element, (*primal.shape, self.width))

    def shadow(self, value: Value) -> Value:
        return self.shadows.get(value, build.zero(self.element))

    def fresh_shadow(self, value: Value) -> Value:
        return Value(self.array_type(value.array) if value.is_array else self.element)

    def shadow_handle(self, op: Op, shadow: Value) -> Op:
        made = super().shadow_handle(op, shadow)
        if isinstance(made, nodes.Retype):
            return made
        made = replace(made, operands=(*made.operands, build.i64(self.width)))
        return replace(made, zeroed=True, history=False) if isinstance(made, nodes.Alloc) else made

    def enter(self, function: Function, params: Sequence[Value]) -> None:
        self.begin(function.body.params, params)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if not isinstance(op, nodes.Derive):
            return super().rewrite(op)
        results = Rewriter(self.mapping).copy(op)
        self.begin(op.results, results)
        return results

    def begin(self, values: Sequence[Value], copies: Sequence[Value]) -> None:
        for old, new in zip(values, copies, strict=True):
            if old.is_array and old in self.chosen:
                lengths = (*build.shape(new), build.i64(self.width))
                self.shadows[old] = build.alloc(self.element, lengths, zeroed=True)

    def record(self, op: nodes.Access, field: int) -> tuple[Value, tuple[Value, ...]]:
        """The array and the indices at which the accessed element's record has this field."""
        return self.shadow(op.array), (*self.map(op.indices), build.i64(field))


def all_values(function: Function) -> list[Value]:
    found = list(function.body.params)
    for op in walk_module(function.body.ops):
        found += (*op.results, *(param for block in op.blocks for param in block.params))
    return found
