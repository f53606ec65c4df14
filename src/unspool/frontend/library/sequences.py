"""Python's builtins over sequences: `sum`, `min`, `max`, `sorted`, `any` and `all`."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from unspool.frontend.library.broadcasting import anywhere
from unspool.frontend.library.operands import as_number, specialise
from unspool.frontend.library.promotion import choice_type
from unspool.frontend.library.reductions import extreme, quantified, total
from unspool.frontend.library.registry import FUNCTIONS, implements
from unspool.frontend.library.scalars import truth
from unspool.frontend.library.unsigned import as_choice, is_signed_mixture, signed
from unspool.frontend.symbolic.context import Context
from unspool.frontend.symbolic.values import ArrayValue, Lazy, Number, Object, expect, kind_of
from unspool.ir import build, ops
from unspool.ir.build import Values
from unspool.ir.core import Primitive, Value, const
from unspool.ir.types import BOOL

LONGEST_SORTED = 16  # By a sorting network, whose code grows with the square of the length.


def _items(cx: Context, sequence: Object) -> Sequence[Object]:
    if not isinstance(sequence, tuple | list):
        hint = "pass an array, a tuple or a comprehension"
        raise cx.misuse(sequence, f"cannot iterate over {kind_of(sequence)}", hint)
    return sequence


def _vector(cx: Context, array: ArrayValue, name: str) -> ArrayValue:
    if array.rank != 1:
        raise cx.error(f"`{name}` needs an array with one axis", f"use `np.{name}`")
    return array


def _total(combiner: Primitive, cx: Context, iterable: Object, /, start: Object = None) -> Object:
    combine = FUNCTIONS[operator.add if combiner is ops.add else operator.mul]
    first: Object = cx.literal(int(combiner is ops.mul)) if start is None else start
    if not isinstance(iterable, ArrayValue):
        items = _items(cx, iterable)
        if start is None and items and isinstance(items[0], Number) and items[0].type.is_float:
            first, *items = items
        return reduce(partial(combine, cx), items, first)
    # Python adds element by element, so narrow integers stay narrow.
    dtype = None if iterable.element is BOOL else iterable.element.dtype
    result = total(combiner, cx, iterable, 0, dtype)
    return result if start is None else combine(cx, start, result)


implements(sum)(partial(_total, ops.add))
implements(math.prod)(partial(_total, ops.mul))


def less(a: Any, b: Any) -> Any:
    """Python's `<`, which orders tuples by their first items that differ."""
    if not isinstance(a, (tuple, list)):
        return a < b
    if len(a) == 0 or len(b) == 0:
        return len(a) < len(b)
    return less(a[1:], b[1:]) if a[0] == b[0] else less(a[0], b[0])


def _itself(item: Any) -> Any:
    return item


def _best(items: Any, key: Any, greatest: bool) -> Any:
    best, best_rank = items[0], key(items[0])
    for item in items[1:]:
        rank = key(item)
        if less(best_rank, rank) if greatest else less(rank, best_rank):
            best, best_rank = item, rank
    return best


def _in_order(a: Any, b: Any, key: Any, reverse: Any) -> Any:
    misplaced = less(key(a), key(b)) if reverse else less(key(b), key(a))
    return (b, a) if misplaced else (a, b)


@implements(sorted)
def _sorted(
    cx: Context, iterable: Object, /, *, key: Object = None, reverse: Object = False
) -> list[Object]:
    if isinstance(iterable, ArrayValue):
        specialise(cx, iterable.shape)
    items = list(expect(tuple, cx.call(tuple, iterable)))
    for end in reversed(range(len(items))):
        for k in range(end):
            pair = cx.call(_in_order, *items[k : k + 2], key or _itself, reverse)
            items[k : k + 2] = expect(tuple, pair)
    return items


def _past_nans(vector: ArrayValue) -> ArrayValue:
    """Python's `min` and `max` pass over a NaN, unless it comes first."""

    def at(indices: Values) -> Value:
        value = vector.at(indices)
        return ops.select(ops.isnan(value), vector.at([build.i64(0)]), value)

    is_float = vector.element.is_float
    return Lazy(vector.shape, vector.element, at, anywhere(vector)) if is_float else vector


def _extreme(
    combiner: Primitive, cx: Context, first: Object, /, *rest: Object, key: Object = None
) -> Object:
    items = (first, *rest) if rest else first
    if isinstance(items, ArrayValue) and key is None:
        return extreme(combiner, cx, _past_nans(_vector(cx, items, combiner.name[:3])))
    if isinstance(items, tuple | list) and not items:
        raise cx.error("an empty sequence has no least or greatest item", "give it an item")
    if key is not None or isinstance(_items(cx, items)[0], tuple | list):
        return cx.call(_best, cx.force(items), key or _itself, combiner is ops.maximum)
    hint = f"use `np.{combiner.name}` on arrays"
    numbers = [as_number(cx, item, hint) for item in _items(cx, items)]
    if is_signed_mixture(cx, numbers):
        numbers = [*signed(cx, *numbers)]
    type, weak = choice_type(cx, numbers)

    def pick(held: Value, challenger: Value) -> Value:
        """Python keeps what it holds unless that is beaten, which decides NaNs and -0.0."""
        if type is BOOL:
            return held | challenger if combiner is ops.maximum else held & challenger
        if type.is_integer:
            return combiner(held, challenger)
        beaten = challenger > held if combiner is ops.maximum else challenger < held
        chosen = ops.select(beaten, challenger, held)
        return ops.split_tie(chosen, held, challenger, combiner is ops.maximum)

    return Number(reduce(pick, [as_choice(cx, number, type) for number in numbers]), weak)


implements(min)(partial(_extreme, ops.minimum))
implements(max)(partial(_extreme, ops.maximum))


def _quantified(every: bool, cx: Context, iterable: Object, /) -> Number:
    if isinstance(iterable, ArrayValue):
        vector = _vector(cx, iterable, "all" if every else "any")
        iterable = [quantified(ops.minimum if every else ops.maximum, cx, vector)]
    truths = [truth(cx, item) for item in _items(cx, iterable)]
    joined = reduce(ops.and_ if every else ops.or_, truths) if truths else const(BOOL, every)
    return Number(joined, weak=True)


implements(all)(partial(_quantified, True))
implements(any)(partial(_quantified, False))
