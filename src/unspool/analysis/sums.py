"""Recognise the loop variables that are only added to."""

from __future__ import annotations

from unspool.ir import nodes, ops
from unspool.ir.core import Apply, Block, Op, Value
from unspool.ir.traverse import captures


def is_sum(loop: nodes.Loop, carry: nodes.Carry) -> bool:
    """Whether each trip yields the variable plus something else, and makes no other use of it."""
    running = {carry.param}
    if not _follow(loop.body, running):
        return False
    places = [place for place, value in enumerate(loop.body.yields) if value in running]
    return [loop.body.params[place] for place in places] == [carry.param]


def _follow(block: Block, running: set[Value]) -> bool:
    """Add to `running` each value that is the variable plus something. False on any other use."""
    return all(_step(op, running) for op in block.ops)


def _step(op: Op, running: set[Value]) -> bool:
    marks = [operand in running for operand in op.operands]
    if isinstance(op, Apply) and any(marks):
        running.add(op.result)
        return (op.primitive, marks) in (
            (ops.add, [True, False]),
            (ops.add, [False, True]),
            (ops.sub, [True, False]),
            (ops.fma, [False, False, True]),
            (ops.select, [False, True, True]),
        )
    if isinstance(op, nodes.If):
        if not all(_follow(arm, running) for arm in op.blocks):
            return False
        then, otherwise = ([value in running for value in arm.yields] for arm in op.blocks)
        running.update(
            result for result, is_running in zip(op.results, then, strict=True) if is_running
        )
        return then == otherwise
    if isinstance(op, nodes.Loop):
        carries = [carry for carry in op.carries if carry.init in running]
        if not all(is_sum(op, carry) for carry in carries):
            return False
        running.update(carry.result for carry in carries)
    elif isinstance(op, nodes.Parallel):
        for combiner, init, result in zip(op.reductions, op.inits, op.results, strict=True):
            if init in running and combiner is not ops.add:
                return False
            if init in running:
                running.add(result)
    elif any(marks):
        return False
    return running.isdisjoint(captures([Op(blocks=op.blocks)])) if op.blocks else True
