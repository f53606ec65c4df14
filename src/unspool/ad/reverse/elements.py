"""The adjoints of scalar arithmetic and of element accesses."""

from __future__ import annotations

import math
from collections import Counter

from unspool.ad.norms import is_clamp_at_zero
from unspool.ad.partials import root_adjoint, scaled, slopes
from unspool.ad.reverse.sweep import Sweep
from unspool.ir import build, nodes, ops
from unspool.ir.core import Apply, Op, Value, collect, emit_all


@Sweep.rule(Apply)
def _apply(sweep: Sweep, op: Apply) -> None:
    adjoint = sweep.adjoints.pop(op.result)
    with collect() as emitted:
        primals = {value: sweep.primal(value) for value in (*op.operands, op.result)}
        found = slopes(op, [primals[value] for value in op.operands], primals[op.result])
        # x * x has one slope twice. Doubling the adjoint serves all the squares of a sum at once.
        repeats = Counter(zip(op.operands, found, strict=True))
        is_under_root = op.result in sweep.program.under_roots
        times = ops.mulzz if is_under_root else ops.mulz
        if is_under_root and is_clamp_at_zero(op):
            # At the tie one side is infinitely steep, so take the flat one.
            is_steep = ops.eq(primals[op.result], 0) & ops.eq(ops.absolute(adjoint), math.inf)
            adjoint = ops.select(is_steep, 0, adjoint)
        terms = [
            (operand, scaled(adjoint * n if n > 1 else adjoint, slope, operand.scalar, times))
            for (operand, slope), n in repeats.items()
            if slope is not None and operand in sweep.program.active
        ]
        if op.primitive is ops.root:
            rate = primals[op.operands[1]]
            terms = [(total, root_adjoint(adjoint, rate, usual)) for total, usual in terms]
    emit_all(_needed_for({term for _, term in terms}, emitted))
    for operand, term in terms:
        sweep.accumulate(operand, term)


def _needed_for(values: set[Value], straight_line: list[Op]) -> list[Op]:
    """A rule gives every slope, but only those that are used may ask for forward values."""
    needed = []
    for op in reversed(straight_line):
        if op.result in values:
            needed.append(op)
            values.update(op.operands)
    return needed[::-1]


@Sweep.rule(nodes.Load)
def _load(sweep: Sweep, op: nodes.Load) -> None:
    indices = [sweep.primal(index) for index in op.indices]
    build.add_to(sweep.shadow(op.array), indices, sweep.adjoints.pop(op.result))


@Sweep.rule(nodes.Store, nodes.AddTo)
def _write(sweep: Sweep, op: nodes.Write) -> None:
    shadow, indices = sweep.shadow(op.array), [sweep.primal(index) for index in op.indices]
    if op.value in sweep.program.active:
        sweep.accumulate(op.value, build.load(shadow, indices))
    if isinstance(op, nodes.Store) and not sweep.program.initialises(op):
        build.store(shadow, indices, 0)
