"""Tools that the passes share. An edit that changes nothing gives back the same function."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from unspool.ir import build, nodes, ops
from unspool.ir.build import Values
from unspool.ir.core import TRUE, Apply, Block, Function, Op, Value, at, collect, const, emit
from unspool.ir.notes import Note
from unspool.ir.traverse import Rewriter, edited
from unspool.ir.types import Type


def edit(function: Function, change: Callable[[Op], Sequence[Value] | None]) -> Function:
    """Offer each operation to `change`, inner ones first, keeping all values that stay.

    `change` gives None to keep the operation, or emits a replacement and gives its results.
    """
    renamed: dict[Value, Value] = {}

    def visit(block: Block) -> Block:
        with collect() as kept:
            for op in block.ops:
                if op.blocks and (blocks := tuple(map(visit, op.blocks))) != op.blocks:
                    op = replace(op, blocks=blocks)
                with at(op.location):
                    results = change(op)
                if results is None:
                    kept.append(op)
                else:
                    renamed.update(zip(op.results, results, strict=True))
        return block if tuple(kept) == block.ops else replace(block, ops=tuple(kept))

    body = visit(function.body)
    return function if body is function.body else rename(replace(function, body=body), renamed)


def rename(function: Function, renamed: Mapping[Value, Value]) -> Function:
    """Point each use of a key at its value, which may be a key in turn."""

    def current(value: Value) -> Value:
        while renamed.get(value, value) is not value:
            value = renamed[value]
        return value

    def visit(block: Block) -> Block:
        changed = []
        for op in block.ops:
            if op.blocks or not renamed.keys().isdisjoint(op.operands):
                operands, blocks = tuple(map(current, op.operands)), tuple(map(visit, op.blocks))
                op = replace(op, operands=operands, blocks=blocks)
            changed.append(op)
        return Block(block.params, tuple(changed), tuple(map(current, block.yields)))

    return replace(function, body=visit(function.body)) if renamed else function


def unchecked(forward: Sequence[Op]) -> tuple[Op, ...]:
    """Forward code for a second run: its checks have passed, and its output is printed."""

    def change(op: Op) -> list[Op] | None:
        if isinstance(op, nodes.Index):
            wrap = Apply(primitive=ops.wrap, operands=op.operands, results=op.results)
            return [replace(wrap, location=op.location)]
        if isinstance(op, nodes.Check | nodes.Print):
            return []
        return [op] if isinstance(op, nodes.Custom) else None

    return edited(forward, change)


def noted(function: Function, notes: Sequence[Note]) -> Function:
    """`function`, with these further notes for `explain`."""
    new = dict.fromkeys((*function.notes, *notes))
    return replace(function, notes=tuple(new)) if notes else function


def outermost_kernels(code: Sequence[Op]) -> list[nodes.Parallel]:
    """The parallel loops, at any depth, that no other parallel loop of `code` encloses."""
    found = []
    for op in code:
        if isinstance(op, nodes.Parallel):
            found.append(op)
        else:
            found += [kernel for block in op.blocks for kernel in outermost_kernels(block.ops)]
    return found


def empty_sum(like: Value) -> Value:
    """Adding to -0.0 changes no float, not even a zero, so `simplify` drops that addition."""
    return const(like.array.element if like.is_array else like.scalar, -0.0)


def in_bounds(array: Value, indices: Sequence[Value], axes: Sequence[int] | None = None) -> Value:
    """Emit the test that makes an access safe wherever it stands. `simplify` often proves it."""
    inside: Value = TRUE
    for axis in range(len(indices)) if axes is None else axes:
        inside = inside & (indices[axis] >= 0) & (indices[axis] < build.dim(array, axis))
    return inside


def load_or_zero(condition: Value, array: Value, indices: Sequence[Value]) -> Value:
    nothing = build.zero(array.array.element)
    return build.if_(condition, lambda: [build.load(array, indices)], lambda: [nothing])[0]


class CompanionRewriter(Rewriter, ABC):
    """Sends further values through branches and loops, beside some of their own."""

    @abstractmethod
    def passed_on(self, value: Value) -> Values:
        """Emit what goes in the place of an old value, and then its companions."""

    @abstractmethod
    def received(self, value: Value, parts: Values) -> Value:
        """Take the `parts` that were passed on, and give what stands for the old `value`."""

    def region(
        self, op: Op, places: Sequence[int], types: Sequence[Type], operands: Values = ()
    ) -> Values:
        """Copy a branch or a loop. The results at `places` get companions, which go at the end."""

        def passed(old: Values) -> Values:
            new = list(self.map(old))
            for k in places:
                new[k], *companions = self.passed_on(old[k])
                new += companions
            return tuple(new)

        def fresh(old: Values) -> Values:
            companions = (Value(type, old[k].name) for k in places if old for type in types)
            return (*build.fresh(old), *companions)

        def arrived(old: Values, new: Values) -> Values:
            whole, rest = list(new[: len(old)]), iter(new[len(old) :])
            for k in places if old else ():
                whole[k] = self.received(old[k], (whole[k], *(next(rest) for _ in types)))
            return tuple(whole)

        def extended(block: Block) -> Block:
            def body(*params: Value) -> Values:
                self.inline(block, arrived(block.params, params))
                return passed(block.yields)

            return build.block(fresh(block.params), body)

        operands = operands or (passed if isinstance(op, nodes.Loop) else self.map)(op.operands)
        blocks, results = tuple(map(extended, op.blocks)), fresh(op.results)
        emit(replace(op, operands=operands, blocks=blocks, results=results))
        return arrived(op.results, results)
