"""Conditional constant propagation, to prove that a branch is taken only for a sum's first term.

A variable that starts as `None` or 0 and then holds arrays has a tag, which each addition tests.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from unspool.ir import nodes
from unspool.ir.core import FALSE, TRUE, Apply, Block, Const, Op, Value, all_const
from unspool.ir.traverse import walk

_Facts = dict[Value, Value] | None  # What is constant if the sum has a term. None if it has none.


def are_first_terms(arms: Collection[Block], loop: nodes.Loop, additions: Iterable[Op]) -> bool:
    """Whether, in one run of `loop`, none of the `arms` runs after another or after an addition."""
    gains = {*additions, *(op for op in walk([loop]) if any(arm in arms for arm in op.blocks))}
    verdicts = []

    def through(block: Block, facts: _Facts) -> _Facts:
        for op in block.ops:
            if not gains.isdisjoint(walk([op])):
                facts = across(op, facts)
            elif isinstance(op, Apply) and facts is not None:
                operands = [facts.get(value, value) for value in op.operands]
                if all_const(operands):
                    facts = facts | {op.result: op.primitive(*operands, to=op.result.scalar)}
        return {} if block in arms else facts

    def across(op: Op, facts: _Facts) -> _Facts:
        if isinstance(op, nodes.If):
            after: _Facts = None
            for arm, avoided in zip(op.blocks, (FALSE, TRUE), strict=True):
                if arm in arms and facts is not None:
                    verdicts.append(facts.get(op.condition) is avoided)
                after = _meet(after, _passed(through(arm, facts), arm.yields, op.results))
            return after
        if not isinstance(op, nodes.Loop):
            return {}
        params = op.body.params[1:]
        facts = _passed(facts, op.operands[1:], params)
        while True:
            fewer = _meet(facts, _passed(through(op.body, facts), op.body.yields[1:], params))
            if fewer == facts:
                return _passed(facts, params, op.results[1:])
            facts = fewer

    across(loop, None)
    return all(verdicts)


def _passed(facts: _Facts, sources: Sequence[Value], targets: Sequence[Value]) -> _Facts:
    if facts is None:
        return None
    pairs = zip(targets, (facts.get(value, value) for value in sources), strict=True)
    return {target: value for target, value in pairs if isinstance(value, Const)}


def _meet(first: _Facts, second: _Facts) -> _Facts:
    if first is None or second is None:
        return second if first is None else first
    return dict(first.items() & second.items())
