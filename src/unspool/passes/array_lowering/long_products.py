"""A long product as a scan, which a GPU shares among threads in both directions.

loop(n, p = 1) k: p * f(k)   ->   if n is large: parallel(n) k: terms[k] = f(k)
                                                 p = cumprod(terms)[-1]
                                  else: as it was

The same is done for a product in each iteration of a short parallel loop.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial

from unspool.analysis.dependence import Dependences
from unspool.analysis.slices import Slices
from unspool.ir import build, nodes, ops
from unspool.ir.array_ops import Scan, Window
from unspool.ir.build import Values
from unspool.ir.core import FALSE, Apply, Function, Op, Value, at, collect, emit, is_const
from unspool.ir.traverse import Rewriter, definitions, edited, uses, walk
from unspool.passes.editing import outermost_kernels

_LONGEST_SERIAL, _ENOUGH_ROWS, _MOST_TERMS = 1024, 2**15, 2**27
_READING = (Apply, nodes.Dim, nodes.Load, nodes.If, nodes.Loop)


def scan_long_products(function: Function) -> Function:
    if not any(map(_is_product, walk(function.body.ops))):
        return function
    scanner = _ProductScanner(function)
    changed = edited(function.body.ops, partial(on_the_host, scanner.change))
    if not scanner.has_changed:
        return function
    # The kernel that makes the terms may have a product over the next axis.
    return scan_long_products(replace(function, body=replace(function.body, ops=changed)))


def on_the_host(change: Callable[[Op], Sequence[Op]], op: Op) -> Sequence[Op] | None:
    """For `edited`: it offers `change` the operations in whose place the host could launch."""
    if isinstance(op, nodes.If) and op.equivalent:  # Its second block is to stay as it is.
        code = edited(op.blocks[0].ops, partial(on_the_host, change))
        return [replace(op, blocks=(replace(op.blocks[0], ops=code), op.blocks[1]))]
    if isinstance(op, nodes.If) or (isinstance(op, nodes.Loop) and outermost_kernels([op])):
        return None
    return change(op)


def _is_product(op: Op) -> bool:
    """Whether it is a loop that multiplies up terms from 1, and does nothing else."""
    if not isinstance(op, nodes.Loop) or op.stop is not FALSE or len(op.carries) != 1:
        return False
    (carry,) = op.carries
    last = next((each for each in op.body.ops if carry.next in each.results), None)
    if not (isinstance(last, Apply) and last.primitive is ops.mul and carry.param in last.operands):
        return False
    is_used_once = sum(value is carry.param for value in uses(op)) == 1
    return is_used_once and is_const(carry.init, 1) and not op.descending and only_reads([op])


def only_reads(code: Sequence[Op]) -> bool:
    return all(isinstance(op, _READING) for op in walk(code))


class _ProductScanner:
    def __init__(self, function: Function) -> None:
        self.function, self.known = function, Dependences(function)
        self.has_changed = False

    @cached_property
    def deciding(self) -> set[Hashable]:
        """These keep their order, as the sums do that `parallelize_host_loops` leaves."""
        return Slices(self.function).affecting_control(apart_from=[ops.isnan])

    def change(self, op: Op) -> Sequence[Op]:
        code = op.body.ops if isinstance(op, nodes.Parallel) else (op,)
        loop = next(filter(_is_product, code), None)
        if not isinstance(loop, nodes.Loop) or not self.can_lift(loop, op):
            return [op]
        if loop.results[1].scalar.is_float and loop.results[1] in self.deciding:
            return [op]
        with at(loop.location), collect() as emitted:
            limits = [each.operands[0] for each in filter(_is_product, walk([loop]))]
            if (pays := is_long(loop, op, limits)) is FALSE:
                return [op]
            arms = (partial(_by_scan, loop, op), partial(Rewriter().copy, op))
            blocks = tuple(build.block((), arm) for arm in arms)
            emit(nodes.If(operands=(pays,), blocks=blocks, results=op.results, equivalent=True))
        self.has_changed = True
        return emitted

    def can_lift(self, loop: nodes.Loop, op: Op) -> bool:
        """Whether all its terms can be computed before `op`, which is it or the kernel round it."""
        footprint, needed = self.known.footprint(op), [*ops_before(loop, op), loop]
        loads = (each for each in walk(needed) if isinstance(each, nodes.Load))
        changes = any(footprint.may_write(load.array) for load in loads)
        return loop.limit not in footprint.inside and only_reads(needed) and not changes


def ops_before(loop: nodes.Loop, op: Op) -> Sequence[Op]:
    return op.body.ops[: op.body.ops.index(loop)] if isinstance(op, nodes.Parallel) else ()


def grid_of(op: Op) -> tuple[Values, Values]:
    """Its counters and its extents. A loop of the host has none."""
    return (op.counters, op.extents) if isinstance(op, nodes.Parallel) else ((), ())


def is_long(loop: nodes.Loop, op: Op, limits: Sequence[Value]) -> Value:
    """A product over several axes counts the terms of them all, which have these `limits`."""

    def count(lengths: Sequence[Value]) -> Value:
        total = build.i64(1)
        for length in lengths:  # It saturates, so that nothing overflows.
            total = ops.minimum(total * ops.minimum(ops.maximum(length, 0), 2**30), 2**30)
        return total

    inside, extents = definitions([op]), grid_of(op)[1]
    has_many = count([limit for limit in limits if limit not in inside]) > _LONGEST_SERIAL
    if has_many is FALSE:
        return FALSE
    fits = count([*extents, loop.limit]) <= _MOST_TERMS
    return has_many & fits & (count(extents) < _ENOUGH_ROWS)


def _by_scan(loop: nodes.Loop, op: Op) -> Sequence[Value]:
    (counters, extents), one = grid_of(op), loop.carries[0].init
    terms = Window.new(one.scalar, [*(ops.maximum(n, 0) for n in extents), loop.limit])

    def term(*indices: Value) -> Values:
        copier = Rewriter(dict(zip(counters, indices, strict=False)))
        copier.run(ops_before(loop, op))
        terms.store(indices, copier.inline(loop.body, [indices[-1], one])[1])
        return ()

    build.parallel(terms.shape, term)
    (products,) = Scan(ops.mul)(terms)

    class ProductReader(Rewriter):
        def rewrite(self, op: Op) -> Sequence[Value]:
            if op is not loop:
                return self.copy(op)
            return [loop.limit, products.load([*self.map(counters), loop.limit - 1])]

    return ProductReader().rewrite(op)
