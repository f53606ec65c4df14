"""Binding-time analysis: which literal arguments a helper can take at run time instead.

    def f(x, a, k, p): return (a * x[k]) ** p

`a` and `k` only meet run-time values, so one trace serves for all their values. Knowing `p` gives
other code. A literal that chooses a branch or passes a join can even give other types.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from unspool.ir import nodes, ops
from unspool.ir.core import Apply, Block, Const, Op, Value
from unspool.ir.traverse import walk

_LARGEST = 2**24  # Python's products of literals are exact, and so are products of two of these.
_INDIFFERENT = (ops.add, ops.sub, ops.mul, ops.div, ops.floordiv, ops.mod, ops.wrap)
_COMPARISONS = (ops.lt, ops.le, ops.eq, ops.ne)


def can_vary(literal: Const) -> bool:
    return literal.scalar.is_float or (literal.scalar.is_integer and _is_modest(literal))


def _is_modest(value: Value) -> bool:
    return isinstance(value, Const) and abs(int(value.value)) < _LARGEST


def needed(
    body: Block,
    literals: Iterable[int],
    needed_by: Callable[[nodes.Callee, frozenset[int]], frozenset[int]],
) -> frozenset[int]:
    """Of the parameters at these positions, those that would change the trace as literals."""
    # The values that would be literals, and the parameters that they come from.
    known = {body.params[place]: frozenset([place]) for place in literals}
    found = []
    for op in walk(body.ops):
        places = frozenset(n for n, value in enumerate(op.operands) if value in known)
        if not places:
            continue
        folds = all(value in known or isinstance(value, Const) for value in op.operands)
        if isinstance(op, nodes.Call):
            places = needed_by(op.callee, places)
        sources = frozenset().union(*(known[op.operands[n]] for n in places))
        if folds and _folds_alike(op, body):
            known[op.result] = sources
        elif (folds and isinstance(op, Apply)) or not _is_indifferent(op):
            found.append(sources)
    blocks = (body, *(block for op in walk(body.ops) for block in op.blocks))
    found += [known[value] for block in blocks for value in block.yields if value in known]
    return frozenset().union(*found)


def _folds_alike(op: Op, body: Block) -> bool:
    """Whether it gives at run time what it would give while compiling."""
    if not isinstance(op, Apply):
        return isinstance(op, nodes.Index)
    if op.primitive is ops.mul and op.result.scalar.is_integer:
        return all(value in body.params or _is_modest(value) for value in op.operands)
    return op.primitive not in (ops.pow_, ops.shl)


def _is_indifferent(op: Op) -> bool:
    """Whether the tracer emits it, with the same types, whether or not an operand is a literal."""
    if not isinstance(op, Apply):
        return isinstance(op, nodes.Access | nodes.Index | nodes.Check | nodes.Print)
    extreme = op.primitive in (ops.minimum, ops.maximum) and op.result.scalar.is_float
    return extreme or op.primitive in (*_INDIFFERENT, *_COMPARISONS)
