"""Where loop fission cuts a kernel, and what becomes of each value.

    uniform      The same in all iterations, so the host works it out.
    repeatable   Arithmetic on the counters, which each piece that needs it does again.
    expanded     Any other that outlives its piece. It gets an element or a row for each iteration.

A *cut* is a product, or a loop or a branch around one.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

from unspool.analysis.aliases import Aliases
from unspool.ir import nodes
from unspool.ir.array_ops import Contraction, Fourier, Window, windows_of
from unspool.ir.core import FALSE, Block, Op, Value
from unspool.ir.traverse import definitions, uses, walk
from unspool.passes.array_lowering.lowering import is_small

VIEWS = (nodes.Retype, nodes.Reshape)
_T = TypeVar("_T")


class KernelPart(NamedTuple):
    """Code that stays in a kernel, and the cut that follows it. None ends the block."""

    ops: Sequence[Op]
    cut: Op | None


def is_product(op: Op) -> bool:
    if not isinstance(op, nodes.ArrayOp):
        return False
    return isinstance(op.operation, Contraction | Fourier) and not is_small(op)


def is_arithmetic(op: Op) -> bool:
    return op.pure or isinstance(op, nodes.Index)


def _chooses_arrays(op: Op) -> bool:
    return isinstance(op, nodes.If) and any(value.is_array for value in op.results)


def plan_for(loop: nodes.Parallel, aliases: Aliases) -> FissionPlan | None:
    everything = list(walk(loop.body.ops))
    if any(isinstance(op, nodes.Custom) or op.effects().prints for op in everything):
        return None
    if not any(map(is_product, everything)):
        return None
    counted = (op for op in everything if isinstance(op, nodes.Loop) and op.stop is FALSE)
    control: set[Op] = {*counted, *(op for op in everything if isinstance(op, nodes.If))}
    wanted = {op for op in control if _chooses_arrays(op) or any(map(is_product, walk([op])))}
    for lifted in (wanted, set[Op]()):
        plan = FissionPlan(loop, lifted, aliases)
        while (kept := set(filter(plan.is_worth_lifting, plan.lifted))) != plan.lifted:
            plan = FissionPlan(loop, kept, aliases)
        if plan.is_possible():
            return plan
    return None


class FissionPlan:
    """The loops and branches that are `lifted` leave the kernel with their products."""

    def __init__(self, loop: nodes.Parallel, lifted: set[Op], aliases: Aliases) -> None:
        self.loop, self.aliases, self.inside = loop, aliases, definitions([loop])
        self.counters = loop.body.params
        self.ops = list(_reached(loop.body, lifted))
        self.lifted = lifted.intersection(self.ops)
        self.varying = set(self.counters)
        self.irregular: set[Value] = set()  # Local arrays that cannot be rows of one array.
        known = 0
        while known < (known := len(self.varying) + len(self.irregular)):
            for op in self.ops:
                self._follow(op)
        self.repeatable = set(self.counters)
        for op in filter(is_arithmetic, self.ops):
            if self.are_uniform(v for v in op.operands if v not in self.repeatable):
                self.repeatable.update(self.varying.intersection(op.results))
        self.cuts = self.lifted.union(filter(self._can_batch, self.ops))
        self.expanded = self._crossing()

    def are_uniform(self, values: Iterable[Value]) -> bool:
        return self.varying.isdisjoint(values)

    def diverges(self, op: Op) -> bool:
        return not self.are_uniform(op.operands[:1])

    def _follow(self, op: Op) -> None:
        if op in self.lifted and not self.diverges(op):
            for value, sources in _merges(op):
                if value.is_array or not self.are_uniform(sources):
                    self.varying.add(value)
                if value.is_array and not all(map(self._can_be_rows, sources)):
                    self.irregular.add(value)
        elif isinstance(op, nodes.Dim):
            if op.operands[0] in self.irregular:
                self.varying.add(op.result)
        elif not (is_arithmetic(op) and self.are_uniform(op.operands)):
            made = [*op.results, *(param for block in op.blocks for param in block.params)]
            self.varying.update(made)
            if not self._is_regular(op):
                self.irregular.update(value for value in made if value.is_array)

    def _is_regular(self, op: Op) -> bool:
        if not isinstance(op, VIEWS):
            return isinstance(op, nodes.Alloc) and self.are_uniform(op.operands)
        array, *lengths = op.operands
        return array in self.varying and array not in self.irregular and self.are_uniform(lengths)

    def _can_be_rows(self, array: Value) -> bool:
        """A shared array is copied to each row, so nothing may write it."""
        if array in self.irregular or self.aliases.underlying(array) in self.inside:
            return array not in self.irregular
        written = (target for op in walk(self.loop.body.ops) for target in op.effects().writes)
        return all(self.aliases.roots(array).isdisjoint(self.aliases.roots(w)) for w in written)

    def varies(self, window: Window) -> bool:
        return not self.are_uniform([window.array, *window.numbers])

    def _can_batch(self, op: Op) -> bool:
        """Whether it is a product that has one shape in all iterations, but not one value."""
        if not isinstance(op, nodes.ArrayOp) or not is_product(op):
            return False
        inputs, (output,) = windows_of(op)
        lengths = [length for window in inputs for length in window.shape]
        is_local = isinstance(self.inside.get(output.array), nodes.Alloc)
        fits = is_local and self.are_uniform([*lengths, *output.numbers])
        return fits and any(map(self.varies, inputs))

    def is_worth_lifting(self, op: Op) -> bool:
        """A launch for each trip is repaid only by a large product that reuses what it reads.

        A choice between arrays must be the host's, if they are to be expanded.
        """
        arrays = [value for value in op.results if value.is_array]
        if self.irregular.intersection(arrays) or (
            isinstance(op, nodes.Loop) and self.diverges(op)
        ):
            return False
        products = (each for each in self.cuts.intersection(walk([op])) if not each.blocks)
        return _chooses_arrays(op) or any(map(self._gains, products))

    def _gains(self, op: Op) -> bool:
        assert isinstance(op, nodes.ArrayOp)
        if not isinstance(product := op.operation, Contraction):
            return True
        letters, pairs = set("".join(product.terms)), zip(product.terms, windows_of(op)[0])  # noqa: B905
        return product.is_heavy and all(set(t) < letters for t, w in pairs if self.varies(w))

    def pieces(self, block: Block) -> Iterator[KernelPart]:
        start = 0
        for place, op in enumerate(block.ops):
            if op in self.cuts:
                yield KernelPart(block.ops[start:place], op)
                start = place + 1
        yield KernelPart(block.ops[start:], None)

    def host_blocks(self, block: Block) -> Iterator[Block]:
        """An arm that only some iterations take becomes a kernel, which is cut up in its turn."""
        yield block
        for op in block.ops:
            for inner in op.blocks if op in self.lifted and not self.diverges(op) else ():
                yield from self.host_blocks(inner)

    def _crossing(self) -> set[Value]:
        found: set[Value] = set()
        for block in self.host_blocks(self.loop.body):
            for piece, cut in self.pieces(block):
                passed = block.yields if cut is None else cut.operands
                used = {*passed, *(value for op in piece for value in uses(op))}
                found |= used - definitions(piece).keys()
                found.update(value for value in passed if value.is_array)
                if isinstance(cut, nodes.If) and self.diverges(cut):
                    found |= {*uses(cut)} - definitions([cut]).keys()
                for op in piece:
                    if isinstance(op, nodes.Dim) and self.are_uniform(op.results):
                        found.update(op.operands)
        found.update(v for op in self.lifted for v, _ in _merges(op) if self._is_on_host(op))
        found = (found & self.varying) - self.repeatable
        views = [{op.operands[0], op.result} for op in self.ops if isinstance(op, VIEWS)]
        while pending := [pair for pair in views if len(pair & found) == 1]:
            found.update(*pending)
        return found

    def _is_on_host(self, op: Op) -> bool:
        return any(op in block.ops for block in self.host_blocks(self.loop.body))

    def is_possible(self) -> bool:
        arrays = {value for value in self.expanded if value.is_array}
        for op in walk(self.loop.body.ops):
            if op in self.lifted and not self.diverges(op) and self._is_on_host(op):
                continue
            passed_on = [value for block in op.blocks for value in block.yields]
            is_view = isinstance(op, VIEWS) and op.result in arrays and self._is_on_host(op)
            if not (is_view or isinstance(op, nodes.Access | nodes.ArrayOp | nodes.Dim)):
                passed_on += op.operands
            if arrays.intersection(passed_on):
                return False
        # The operands of a grid's iterations must be copied, which a light product does not repay.
        products = [
            op for op in self.cuts - self.lifted if len(self.counters) == 1 or self._gains(op)
        ]
        return bool(products) and arrays.isdisjoint(self.irregular)

    @cached_property
    def is_transposed(self) -> bool:
        """Whether the iterations go along the last axis of an expanded array, and not the first.

        SIMD lanes then reach it without gathers. That suits a shared matrix times a vector from
        each iteration, but it would scatter the matrices of a stack, and the lines of an FFT.
        """

        def is_on_vectors(op: Op) -> bool:
            if not isinstance(op, nodes.ArrayOp):
                return not self.diverges(op)
            inputs, (output,) = windows_of(op)
            own = [len(window.shape) for window in (*inputs, output) if self.varies(window)]
            return isinstance(op.operation, Contraction) and own == [1, 1]

        return all(map(is_on_vectors, self.cuts))

    def with_row(self, row: _T, axes: Iterable[_T]) -> tuple[_T, ...]:
        """The lengths or indices of an expanded array, from the iterations' and the others."""
        return (*axes, row) if self.is_transposed else (row, *axes)

    def is_counter(self, index: Value) -> bool:
        """The counter is not negative, so a check that has passed leaves it as it is."""
        op = self.inside.get(index)
        unchecked = op.operands[0] if isinstance(op, nodes.Index) else index
        return len(self.counters) == 1 and unchecked is self.counters[0]

    def needs_copy(self, window: Window) -> bool:
        """Whether the windows of all the iterations are not together a window."""
        moving = [index for index in window.origin if not self.is_counter(index)]
        steps = [number for step in window.steps for number in step]
        return window.array in self.repeatable or not self.are_uniform(moving + steps)


def _reached(block: Block, lifted: set[Op]) -> Iterator[Op]:
    for op in block.ops:
        yield op
        for inner in op.blocks if op in lifted else ():
            yield from _reached(inner, lifted)


def _merges(op: Op) -> Iterator[tuple[Value, Sequence[Value]]]:
    """Each variable of a loop or result of a branch, with the values that it can be given."""
    if isinstance(op, nodes.Loop):
        for carry in op.carries:
            yield carry.param, (carry.init, carry.next)
            yield carry.result, (carry.param,)
    else:
        yield from zip(op.results, zip(*(arm.yields for arm in op.blocks)))  # noqa: B905
