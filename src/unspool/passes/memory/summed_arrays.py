"""Gives a float32 sum the form that blocking and sampling know: additions to an outer array."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain

from unspool.analysis.array_sums import ArraySum, Lifetimes, updates
from unspool.analysis.dependence import Dependences
from unspool.analysis.effects import keeps_history
from unspool.analysis.replays import Replays
from unspool.ir import build, nodes, ops
from unspool.ir.core import Block, Function, Op, Value, const, emit
from unspool.ir.traverse import Rewriter, walk
from unspool.ir.types import F32
from unspool.passes.dead_code import remove_dead_code
from unspool.passes.editing import empty_sum, in_bounds, outermost_kernels
from unspool.passes.loops.blocked_sums import is_one_block
from unspool.passes.loops.late_starts import peel_first_trips
from unspool.passes.scalars.simplify import simplify


def sum_in_place(function: Function) -> Function:
    """Turn the sums of `analysis.array_sums` into additions to one array.

    loop(a = a0):                                   b = copy(a0)
        b = alloc                            ->     loop(a = a0):
        parallel i: b[i] = a[i] + f(i)                  parallel i: b[i] += f(i)
        a = b                                           a = b

    loop: a[k] = a[k] + v                    ->     loop: a[k] += v

    Peeling doubles a loop's code, so it is kept only if it shows another sum.
    """
    function = _in_place(function, function.body.ops)
    if keeps_history(function) or (peeled := peel_first_trips(function)) is function:
        return function
    peeled = remove_dead_code(simplify(peeled))
    return function if (summed := _in_place(peeled, peeled.body.ops)) is peeled else summed


def sum_in_place_in_kernels(function: Function) -> Function:
    """This comes before they are legalised, which puts the arrays in rotating buffers."""
    kernels = outermost_kernels(function.body.ops)
    return _in_place(function, [op for kernel in kernels for op in kernel.body.ops])


def _in_place(function: Function, code: Sequence[Op]) -> Function:
    known = Dependences(function)
    replays, lifetimes = Replays(function, known), cache(partial(Lifetimes, function))
    rewriter, taken = _Adder(), set[Value]()
    for loop in walk(code):
        if not isinstance(loop, nodes.Loop):
            continue
        for carry in loop.carries:
            if not _is_summable(carry.param) or carry.param in taken:
                continue
            found = ArraySum(loop, carry, known, lifetimes())
            # A replay that reads the sum on the way would round it differently.
            if found.is_valid and not replays.must_repeat(loop, carry.next):
                taken |= found.versions
                rewriter.expect(loop, found)
        if not is_one_block(loop) or any(isinstance(op, nodes.Loop) for op in walk(loop.body.ops)):
            for array in filter(_is_summable, known.footprint(loop).written):
                accesses = _updated_elements(loop, array, known)
                if accesses and not replays.must_repeat(loop, array):
                    rewriter.updates.update(accesses)
    return rewriter.function(function) if rewriter.sums or rewriter.updates else function


def _is_summable(value: Value) -> bool:
    return value.is_array and value.array.element is F32 and not value.array.gradient


def _updated_elements(loop: nodes.Loop, array: Value, known: Dependences) -> list[nodes.Access]:
    """The updates of an outer array that trip after trip adds to, and does nothing else with."""
    footprint = known.footprint(loop)
    others = [op for op in footprint.accesses.get(array, ()) if not isinstance(op, nodes.AddTo)]
    if not others or 2 * sum(isinstance(op, nodes.Load) for op in others) != len(others):
        return []
    if (
        array in footprint.inside
        or known.owns(loop, array)
        or not footprint.is_only_route_to(array)
    ):
        return []
    blocks = (block for op in walk([loop]) for block in op.blocks)
    found = [access for block in blocks for access in updates(block, array, array, known)]
    return found if len(found) == len(others) else []


class _Adder(Rewriter):
    """A variable still passes through its loop, so it is its start until it has had a term."""

    def __init__(self) -> None:
        super().__init__()
        self.sums: dict[Op, list[ArraySum]] = defaultdict(list)
        self.updates: set[Op] = set()
        self.totals: dict[Value, Value] = {}  # The array that holds each version of a sum.

    def expect(self, loop: nodes.Loop, found: ArraySum) -> None:
        self.sums[loop].append(found)
        self.updates.update(found.updates)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if isinstance(op, nodes.Alloc) and op.result in self.totals:
            return [self.totals[op.result]]
        if isinstance(op, nodes.Access) and op in self.updates:
            if not isinstance(op, nodes.Store):
                return [empty_sum(op.result)]
            total = self.totals.get(op.array, self[op.array])
            build.add_to(total, self.map(op.indices), self[op.value])
            return ()
        if isinstance(op, nodes.AddTo | nodes.ArrayOp):
            return self.copy(
                replace(op, operands=tuple(self.totals.get(v, v) for v in op.operands))
            )
        ends = {each.carry.result: self.begin(each) for each in self.sums.get(op, ())}
        results = zip(op.results, self.copy(op), strict=True)
        return [new if (end := ends.get(old)) is None else end for old, new in results]

    def begin(self, found: ArraySum) -> Value | None:
        """Emit the array of a sum. Give it, if the variable is sure to end as that."""
        init, model = found.carry.init, found.model
        total = self[init]
        if init not in found.owned:
            # The loop has yet to check the lengths.
            lengths = tuple(ops.maximum(n, 0) for n in self.map(model.operands))
            total = emit(replace(model.fresh(lengths, ()), zeroed=False)).result
        if found.late_starts or init not in found.owned:
            start = None if found.late_starts else self[init]
            build.parallel(build.shape(total), lambda *k: build.store(total, k, _term(start, k)))
        self.totals.update(dict.fromkeys(found.versions, total))
        return total if found.owned.issuperset(found.starts) else None

    def inline(self, block: Block, arguments: Sequence[Value] = ()) -> tuple[Value, ...]:
        yields = list(super().inline(block, arguments))
        for found in chain.from_iterable(self.sums.values()):
            if (place := found.late_starts.get(block)) is not None:
                total = self.totals[found.carry.param]
                build.parallel(build.shape(total), partial(_add, total, yields[place]))
                if block.yields[place] in found.owned:
                    yields[place] = total
        return tuple(yields)


def _add(total: Value, start: Value, *indices: Value) -> None:
    build.add_to(total, indices, _term(start, indices))


def _term(start: Value | None, indices: Sequence[Value]) -> Value:
    nothing = const(F32, -0.0)
    if start is None:
        return nothing
    inside = in_bounds(start, indices)
    return build.if_(inside, lambda: [build.load(start, indices)], lambda: [nothing])[0]
