"""If-conversion of the branches that hold loops, so that those loops can become kernels.

if c:                         a = if c: load x, i
    a = load x, i       ->    s = loop(c ? m : 0) j: f(a, j)
    s = loop(m) j: f(a, j)    if c: store y, i, s
    store y, i, s
"""

from __future__ import annotations

from collections.abc import Collection, Container, Sequence
from dataclasses import replace
from itertools import groupby

from unspool.backends.gpu.lower.sharing.distribution import kernel_of
from unspool.ir import build, nodes, ops
from unspool.ir.core import TRUE, Block, Function, Op, Value, at, collect, emit
from unspool.ir.traverse import Rewriter, definitions, outermost_loops, walk
from unspool.passes.editing import rename


def lift_loops(function: Function, loops: Collection[nodes.Loop]) -> Function:
    """Of a function that is one kernel, and arithmetic before it. The loops keep their results."""
    kernel = kernel_of(function)
    lifter = _Lifter(loops, definitions([kernel]))
    with collect() as code:
        lifter.run(kernel.body.ops, TRUE)
    flat = replace(kernel, blocks=(replace(kernel.body, ops=tuple(code)),))
    changed = tuple(flat if op is kernel else op for op in function.body.ops)
    return rename(replace(function, body=replace(function.body, ops=changed)), lifter.merged)


class _Lifter:
    def __init__(self, loops: Collection[nodes.Loop], inside: Container[Value]) -> None:
        self.loops, self.inside = loops, inside
        self.merged: dict[Value, Value] = {}  # What stands for the results of the branches.

    def run(self, code: Sequence[Op], guard: Value) -> None:
        for needs_guard, stretch in groupby(code, self.needs_guard):
            if needs_guard and guard is not TRUE:
                _emit_guarded(tuple(stretch), guard)
            else:
                for op in stretch:
                    with at(op.location):
                        self.lift(op, guard)

    def needs_guard(self, op: Op) -> bool:
        return not (op.pure or isinstance(op, nodes.Alloc) or op in self.loops or self.opens(op))

    def opens(self, op: Op) -> bool:
        """Whether it is a branch to take apart. Its arrays need lengths from the host."""
        if not isinstance(op, nodes.If) or set(outermost_loops([op])).isdisjoint(self.loops):
            return False
        return all(
            isinstance(inner, nodes.Alloc) and not any(n in self.inside for n in inner.operands)
            for inner in walk([op])
            if any(value.is_array for value in inner.results)
        )

    def lift(self, op: Op, guard: Value) -> None:
        if isinstance(op, nodes.If) and self.opens(op):
            for arm, condition in zip(op.blocks, (op.condition, ~op.condition), strict=True):
                self.run(arm.ops, condition if guard is TRUE else guard & condition)
            for result, *sides in zip(op.results, *(arm.yields for arm in op.blocks), strict=True):
                self.merged[result] = ops.select(op.condition, *sides)
        elif isinstance(op, nodes.Loop) and guard is not TRUE:
            emit(replace(op, operands=(ops.select(guard, op.limit, 0), *op.operands[1:])))
        else:
            emit(op)


def _emit_guarded(stretch: tuple[Op, ...], guard: Value) -> None:
    """Its results are zero if it does not run."""
    results = tuple(value for op in stretch for value in op.results)
    copier = Rewriter()

    def then() -> Sequence[Value]:
        copier.run(stretch)
        return copier.map(results)

    nothing = Block((), (), tuple(build.zero(value.scalar) for value in results))
    emit(nodes.If(operands=(guard,), blocks=(build.block((), then), nothing), results=results))
