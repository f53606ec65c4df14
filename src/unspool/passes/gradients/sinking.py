"""Code sinking: skip the reverse code of the terms that the forward code skipped."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from unspool.analysis.dependence import only_adds
from unspool.ir import build, nodes, ops
from unspool.ir.core import Apply, Block, Const, Function, Op, Value, collect, is_const
from unspool.ir.traverse import Rewriter, walk

_LOOK_AHEAD = 200  # In operations.


def sink_into_branches(function: Function) -> Function:
    """If one arm of a branch makes a gradient zero, move its linear uses into the other arm.

    g = if skipped: 0 else: f()          if not skipped:
    d[j] += mulz(g, slope)         ->        d[j] += mulz(f(), slope)
    """
    branches = (op for op in walk(function.body.ops) if isinstance(op, nodes.If))
    if all(_idle_arm(branch) is None for branch in branches):
        return function
    return replace(function, body=_block(function.body))


def _zeros(branch: nodes.If, arm: Block) -> set[Value]:
    pairs = zip(branch.results, arm.yields, strict=True)
    return {result for result, value in pairs if is_const(value, 0) and result.scalar.is_float}


def _idle_arm(branch: nodes.If) -> int | None:
    counts = [len(_zeros(branch, arm)) for arm in branch.blocks]
    return counts.index(max(counts)) if any(counts) else None


def _block(block: Block) -> Block:
    moved: set[Op] = set()
    kept = []
    for place, op in enumerate(block.ops):
        if op in moved:
            continue
        if isinstance(op, nodes.If) and (idle := _idle_arm(op)) is not None:
            later = [
                each for each in block.ops[place + 1 : place + _LOOK_AHEAD] if each not in moved
            ]
            followers = list(_followers(_zeros(op, op.blocks[idle]), later))
            moved.update(followers)
            op = _with_followers(op, idle, followers)
        kept.append(replace(op, blocks=tuple(map(_block, op.blocks))) if op.blocks else op)
    return replace(block, ops=tuple(kept))


def _followers(zeros: set[Value], later: Sequence[Op]) -> Iterator[Op]:
    """The operations that give or add zero when `zeros` are, and that can run earlier."""
    out_of_reach: set[Value] = set()
    adds_can_pass = True
    for op in later:
        if isinstance(op, nodes.Accumulate):
            follows = adds_can_pass and op.value in zeros
        else:
            follows = isinstance(op, Apply) and _keeps_zero(op, zeros)
        if follows and out_of_reach.isdisjoint(op.operands):
            zeros.update(op.results)
            yield op
        else:
            out_of_reach.update(op.results)
            accesses = (each for each in walk([op]) if isinstance(each, nodes.Access))
            adds_can_pass &= only_adds(each for each in accesses if each.array.array.gradient)


def _keeps_zero(op: Apply, zeros: set[Value]) -> bool:
    first, last = op.operands[0], op.operands[-1]
    if op.primitive is ops.mul:
        return first in zeros and isinstance(last, Const) and math.isfinite(last.value)
    if op.primitive in ops.ZERO_WINS:
        return first in zeros or (op.primitive is ops.mulzz and last in zeros)
    return op.primitive in (ops.add, ops.sub, ops.neg) and zeros.issuperset(op.operands)


def _with_followers(branch: nodes.If, idle: int, followers: Sequence[Op]) -> nodes.If:
    results = tuple(result for op in followers for result in op.results)
    arms = list(branch.blocks)
    nothing = _when_idle(branch, arms[idle], followers)
    arms[idle] = replace(arms[idle], yields=arms[idle].yields + nothing)
    busy = arms[1 - idle]
    copier = Rewriter(dict(zip(branch.results, busy.yields, strict=True)))
    with collect(list(busy.ops)) as extended:
        copier.run(followers)
    arms[1 - idle] = Block((), tuple(extended), busy.yields + copier.map(results))
    return replace(branch, blocks=tuple(arms), results=branch.results + results)


def _when_idle(branch: nodes.If, arm: Block, followers: Sequence[Op]) -> tuple[Value, ...]:
    """What each of those operations gives when the gradient is zero: 0.0 or -0.0."""
    folder = Rewriter(dict(zip(branch.results, arm.yields, strict=True)))
    applies = [op for op in followers if isinstance(op, Apply)]
    for op in applies:
        if op.primitive in ops.ZERO_WINS:
            folder.bind(op.results, [build.zero(op.result.scalar)])
        else:
            folder.run([op])
    return folder.map(op.result for op in applies)
