"""The loops behind every reduction of an array."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from unspool.frontend.library.formulas import isfinite
from unspool.frontend.symbolic.context import Context
from unspool.frontend.symbolic.unswitching import unswitched
from unspool.frontend.symbolic.values import ArrayValue, Lazy, known_length, positions, small_shape
from unspool.ir import build, ops
from unspool.ir.build import Values
from unspool.ir.core import Primitive, Value
from unspool.ir.types import F32

_BLOCK = 128  # How many float32 terms can be added one by one with a loss of a few ulp.

_Term = Callable[[Values], Value]


def fold(cx: Context, combiner: Primitive, array: ArrayValue, axes: Sequence[int]) -> ArrayValue:
    """Combine the numbers along `axes` by add, mul, minimum or maximum, at once and not lazily."""
    axes = sorted(axes)
    kept = [axis for axis in range(array.rank) if axis not in axes]
    outer, inner = ([array.shape[axis] for axis in group] for group in (kept, axes))
    start = build.neutral(combiner, array.element)

    def term(place: Values) -> _Term:
        def at(rest: Values) -> Value:
            indices = dict(zip((*kept, *axes), (*place, *rest), strict=True))
            return array.at([indices[axis] for axis in range(array.rank)])

        return at

    few = small_shape(outer)
    if few is None:
        made = cx.allocate(array.element, outer)
        cx.each(outer, lambda at: made.store(at, _serial(combiner, start, inner, term(at))))
        return made
    places = list(positions(few))
    if cx.in_kernel or small_shape(inner) is not None or combiner is ops.mul or not places:
        totals = [_serial(combiner, start, inner, term(place)) for place in places]
    else:
        totals = list(_parallel(cx, combiner, start, inner, [term(place) for place in places]))
    if not outer:
        return Lazy((), array.element, lambda _: totals[0])
    made = cx.allocate(array.element, outer)
    for place, total in zip(places, totals, strict=True):
        made.store(place, total)
    return made


def _parallel(
    cx: Context, combiner: Primitive, start: Value, lengths: Sequence[Value], terms: Sequence[_Term]
) -> Values:
    def loop() -> Values:
        with cx.kernel():
            reductions = [(combiner, start)] * len(terms)
            return build.parallel(lengths, lambda *at: [term(at) for term in terms], reductions)

    return unswitched(loop)


def _serial(combiner: Primitive, start: Value, lengths: Sequence[Value], term: _Term) -> Value:
    small = small_shape(lengths)
    if small is not None:
        terms = [term(indices) for indices in positions(small)]
        return reduce(combiner, terms) if terms else start

    def row(index: Value) -> Value:
        return _serial(combiner, start, lengths[1:], lambda rest: term((index, *rest)))

    short = (known_length(lengths[0]) or _BLOCK + 1) <= _BLOCK
    if combiner is ops.add and start.type is F32 and not short:
        return _sum_in_blocks(lengths[0], row)
    return build.for_(lengths[0], [start], lambda k, total: [combiner(total, row(k))])[0]


def _sum_in_blocks(length: Value, term: Callable[[Value], Value]) -> Value:
    """Add up each block, and then the blocks, keeping what that second sum rounds away."""
    zero = build.zero(F32)

    def add_block(block: Value, total: Value, lost: Value) -> Values:
        first = block * _BLOCK
        count = ops.minimum(length - first, _BLOCK)
        (part,) = build.for_(count, [zero], lambda k, part: [part + term(first + k)])
        updated = total + part
        return updated, lost + ops.stop_gradient(part - (updated - total))

    total, lost = build.for_((length + (_BLOCK - 1)) // _BLOCK, [zero, zero], add_block)
    return total + ops.select(isfinite(lost), lost, 0.0)
