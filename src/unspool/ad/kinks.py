"""Second derivatives at kinks, taken just beyond them: lexicographic differentiation (Nesterov).

`exp(-norm(x) ** 2)` and `max(s, 0) + log1p(exp(-abs(s)))` are smooth at zero, but the chain rule
loses their curvature there. A second derivative has a direction, which `tangent` reads. An
infinitesimal step along it leaves the kink, and changes no derivative of a smooth function.

    abs(x)             ->   x * sign(tangent(x))              where x is 0
    max(x, y)          ->   the one with the greater tangent  where they are equal
    sqrt(x*x + y*y)    ->   root(x*x + y*y, rate)             rate = hypot(tangent(x), tangent(y))

`rate` is how fast a norm grows from zero. Each mode has its rule for `root` in `partials`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from unspool.ad.activity import active_values
from unspool.ad.extremes import select_extremes
from unspool.ad.forward import Tangents
from unspool.ad.norms import Radicands, is_product
from unspool.ad.partials import sign
from unspool.analysis.graphs import inverted, reachable
from unspool.ir import build, ops
from unspool.ir.core import Apply, Function, Op, Value
from unspool.ir.traverse import walk
from unspool.passes.dead_code import remove_dead_code
from unspool.passes.editing import edit

_TIES = (ops.absolute, ops.split_tie)


def has_ties(function: Function, wrt: Sequence[int]) -> bool:
    """Whether its derivative by the parameters `wrt` can meet a tie."""
    applies = (op for op in walk(function.body.ops) if isinstance(op, Apply))
    ties = {op.result for op in applies if op.primitive in _TIES and op.result.scalar.is_float}
    inputs = [function.body.params[place] for place in wrt]
    return bool(ties and ties & active_values(function, inputs, function.body.yields))


def break_ties(function: Function) -> Function:
    """This changes the first derivative too, at a real kink: it becomes that of one side."""
    if not any(isinstance(op, Apply) and op.primitive in _TIES for op in walk(function.body.ops)):
        return function
    active = _varying(function)

    def change(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, Apply) or op.primitive not in _TIES or op.result not in active:
            return None
        usual = op.primitive(*op.operands)
        if op.primitive is ops.absolute:
            (x,) = op.operands
            return [ops.select(ops.eq(x, 0), x * sign(ops.tangent(x)) + 0.0, usual)]
        _, x, y, is_max = op.operands
        lead = ops.tangent(x) - ops.tangent(y)
        winner = ops.select(ops.eq(lead > 0, is_max), x, y)
        return [ops.select(ops.eq(x, y) & ops.ne(lead, 0), winner, usual)]

    return edit(function, change)


def give_norms_rates(function: Function) -> Function:
    function = _with_rates_of_hypots(function)
    if not (squares := _sums_of_squares(function)):
        return function
    function = select_extremes(function, squares)
    source, rates = function.body, _Rates(function, _sums_of_squares(function))

    def body(*params: Value) -> Sequence[Value]:
        for old, new in zip(source.params, params, strict=True):
            if old in rates.chosen:
                rates.enter(old, new, None, is_written=False)
        return rates.inline(source, params)

    return remove_dead_code(replace(function, body=build.block(build.fresh(source.params), body)))


def _varying(function: Function) -> set[Value]:
    return active_values(function, function.body.params, function.body.yields)


def _with_rates_of_hypots(function: Function) -> Function:
    def change(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, Apply) or op.primitive is not ops.hypot:
            return None
        x, y = op.operands
        length, rate = ops.hypot(x, y), ops.hypot(ops.tangent(x), ops.tangent(y))
        at_zero = ops.root(x * x + y * y, ops.select(ops.eq(length, 0), rate, 0))
        return [ops.select(ops.eq(length, 0), at_zero, length)]

    return edit(function, change)


def _sums_of_squares(function: Function) -> set[Value]:
    """The values on the way from a product to a square root."""
    radicands = Radicands(function)
    roots = [op for op in radicands.roots if op.primitive is ops.sqrt]
    if not roots:
        return set()
    active = _varying(function)
    flows = radicands.under(op for op in roots if op.result in active)
    products = [
        value
        for value, op in radicands.producers.items()
        if value in flows and is_product(op) and active.issuperset(op.operands)
    ]
    return {node for node in reachable(products, inverted(flows)) if isinstance(node, Value)}


class _Rates(Tangents):
    """A shadow is the value's term of second order along the direction: `t * t` for `x * x`."""

    def rewrite(self, op: Op) -> Sequence[Value]:
        if not isinstance(op, Apply):
            return super().rewrite(op)
        if op.primitive is ops.sqrt and op.operands[0] in self.shadows:
            total, square = self[op.operands[0]], self.shadows[op.operands[0]]
            is_least = ops.eq(total, 0) & ops.eq(ops.tangent(total), 0) & (square > 0)
            return [ops.root(total, ops.stop_gradient(ops.sqrt(ops.select(is_least, square, 0))))]
        if op.result not in self.chosen:
            return self.copy(op)
        result = self.apply(op)
        if is_product(op):
            left, right = map(ops.tangent, self.map(op.operands))
            self.shadows[op.result] = self.shadow(op.result) + left * right
        return [result]
