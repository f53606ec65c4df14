"""Finding norms: the arithmetic that leads up to a root, as `d * d` does in `sqrt(d * d + e * e)`.

At zero the root's slope is infinite, and the squares' slopes are zero. Forward mode meets the zero
first, and gives 0. Reverse mode agrees with it if a zero slope wins in this arithmetic, and only
there does it pay for that test.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import TypeGuard

from unspool.ad.activity import derivative_flows
from unspool.analysis.graphs import reachable
from unspool.ir import ops
from unspool.ir.core import Apply, Const, Function, Value, is_const
from unspool.ir.traverse import walk

_DEPTH = 4  # How many curved operations are followed, as in `sqrt(c * sum(w * d**2) / n)`.
_PIECEWISE_LINEAR = {
    *(ops.add, ops.sub, ops.neg, ops.cast, ops.absolute, ops.ldexp),
    *(ops.select, ops.minimum, ops.maximum, ops.split_tie, ops.replayed),
}


class Radicands:
    """The roots of a function that may be taken of zero, and the values under them."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self.producers = {op.result: op for op in walk(function.body.ops) if isinstance(op, Apply)}
        self.roots = [op for op in self.producers.values() if self._may_be_steep(op)]

    def under(self, roots: Iterable[Apply]) -> Mapping[Hashable, list[Hashable]]:
        """The data flow into these roots, from each value to its sources. It ends at squares."""
        level: set[Hashable] = {op.operands[0] for op in roots}
        flows = derivative_flows(self._function) if level else {}
        curved = {node for node in flows if _is_curved(self._producer(node))}
        straight = {node: sources for node, sources in flows.items() if node not in curved}
        found: dict[Hashable, list[Hashable]] = {}
        for _ in range(_DEPTH):
            reached = reachable(level, straight) - found.keys()
            for node in reached:
                found[node] = [] if _is_power(self._producer(node)) else flows.get(node, [])
            level = {source for node in reached & curved for source in found[node]}
        return found

    def _producer(self, node: Hashable) -> Apply | None:
        return self.producers.get(node) if isinstance(node, Value) else None

    def _may_be_steep(self, op: Apply) -> bool:
        if op.primitive is ops.pow_:
            exponent = op.operands[1]
            if isinstance(exponent, Const) and not 0 < exponent.value < 1:
                return False
        elif op.primitive not in (ops.sqrt, ops.root):
            return False
        total = self.producers.get(op.operands[0])
        terms = total.operands if total and total.primitive is ops.add else ()
        return not any(isinstance(term, Const) and term.value > 0 for term in terms)


def is_product(op: Apply | None) -> TypeGuard[Apply]:
    """Whether it multiplies two values, neither of them a literal."""
    if op is None or op.primitive is not ops.mul:
        return False
    return not any(isinstance(operand, Const) for operand in op.operands)


def is_clamp_at_zero(op: Apply) -> bool:
    """As in `sqrt(max(a @ a + b @ b - 2 * a @ b, 0))`, whose terms cancel where `a` is `b`."""
    return op.primitive is ops.split_tie and any(is_const(side, 0) for side in op.operands[1:3])


def _is_curved(op: Apply | None) -> bool:
    if op is None or op.primitive in _PIECEWISE_LINEAR:
        return False
    return op.primitive is not ops.mul or is_product(op)


def _is_power(op: Apply | None) -> bool:
    is_square = is_product(op) and op.operands[0] is op.operands[1]
    return is_square or (op is not None and op.primitive is ops.pow_)
