"""The rewrites that change the last bit of a result. None touches what affects control flow."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from unspool.analysis.slices import Slices
from unspool.ir import ops
from unspool.ir.core import Apply, Function, Op, Primitive, Value, const
from unspool.ir.traverse import uses, walk
from unspool.passes.editing import edit

_POSITIVE = (ops.sqrt, ops.rsqrt, ops.log, ops.log2, ops.log10, ops.pow_)  # By their domain.


def cancel_squared_roots(function: Function) -> Function:
    """sqrt(y) ** 2   ->   y, so that a squared length has its second derivative at 0 too."""
    roots = _results_of(function, ops.sqrt, ops.hypot)
    products = _results_of(function, ops.mul).values()
    squares = {op for op in products if op.operands[0] is op.operands[1] in roots}
    if not squares:
        return function
    affects_control = Slices(function).affecting_control()

    def change(op: Op) -> Sequence[Value] | None:
        if op not in squares or op.result in affects_control:
            return None
        root = roots[op.operands[0]]
        if root.primitive is ops.hypot:
            a, b = root.operands
            either = ops.eq(ops.absolute(a), math.inf) | ops.eq(ops.absolute(b), math.inf)
            total = a * a + b * b  # An infinity beats a NaN, as it does in `hypot`.
            return [ops.select(either & ops.isnan(total), math.inf, total)]
        (y,) = root.operands
        return [(y + 0.0) * ops.select(y < 0, const(y.scalar, math.nan), 1)]

    return edit(function, change)


def multiply_by_inverse_roots(function: Function) -> Function:
    """x / sqrt(y)   ->   x * rsqrt(y), whose derivative needs no further division."""
    roots = _results_of(function, ops.sqrt)
    by_roots = [op for op in _results_of(function, ops.div).values() if op.operands[1] in roots]
    if not by_roots:
        return function
    # A root that is needed anyway is better divided by, unless that happens more than once.
    divisions = Counter(op.operands[1] for op in by_roots)
    all_uses = Counter(value for op in function.body.ops for value in uses(op))
    inverted = {root for root, count in divisions.items() if count > 1 or all_uses[root] == 1}
    quotients = {op for op in by_roots if op.operands[1] in inverted}
    affects_control = Slices(function).affecting_control()

    def change(op: Op) -> Sequence[Value] | None:
        if op not in quotients or op.result in affects_control:
            return None
        return [op.operands[0] * ops.rsqrt(*roots[op.operands[1]].operands)]

    return edit(function, change)


def fuse_multiply_adds(function: Function) -> Function:
    """a * b + c   ->   fma(a, b, c)

    Whether a product has other uses plays no part, so a replay that records more than the first
    run still rounds alike. Fused, `a * b - c` is not 0 when `c` is that product rounded. So it
    stays as it is if `c` is evidently a product too, or a choice among them as in `t - t.max()`,
    or if a root or logarithm depends on it.
    """
    products = _results_of(function, ops.mul, *ops.ZERO_WINS)
    if not products:
        return function
    slices = Slices(function)
    # No last bit makes a NaN of a number.
    affects_control = slices.affecting_control(apart_from=[ops.isnan])
    restricted = _results_of(function, *_POSITIVE).values()
    sign_matters = slices.upstream(op.operands[0] for op in restricted)
    chosen = slices.chosen_from(products)

    def change(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, Apply) or op.primitive not in (ops.add, ops.sub):
            return None
        left, right = op.operands
        if op.result in affects_control or (left not in products and right not in products):
            return None
        if op.primitive is ops.add:
            product, other = (right, left) if right in products else (left, right)
            return [_fused(products[product], other)]
        cancels = all(value in products or value in chosen for value in op.operands)
        if cancels or op.result in sign_matters:
            return None
        if left in products:
            return [_fused(products[left], -right)]
        return [_fused(products[right], left, negated=True)]

    return edit(function, change)


def _fused(product: Apply, addend: Value, negated: bool = False) -> Value:
    a, b = product.operands
    total = ops.fma(a, -b if negated else b, addend)
    if product.primitive is ops.mulzz:
        return ops.select(ops.ne(a, 0) & ops.ne(b, 0), total, addend)
    return ops.select(ops.ne(a, 0), total, addend) if product.primitive is ops.mulz else total


def _results_of(function: Function, *primitives: Primitive) -> dict[Value, Apply]:
    applies = (op for op in walk(function.body.ops) if isinstance(op, Apply))
    return {
        op.result: op for op in applies if op.primitive in primitives and op.result.scalar.is_float
    }
