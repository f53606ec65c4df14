"""`unspool.random` in compiled code: the same Python, with its words held as uint32."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from unspool import random
from unspool.frontend.library.broadcasting import elementwise
from unspool.frontend.library.registry import implements
from unspool.frontend.symbolic.context import Context
from unspool.frontend.symbolic.values import Number, Object, Operand, expect, integer
from unspool.ir import build
from unspool.ir.types import I64, U32


@implements(random._word)
def _word(cx: Context, number: Number) -> Number:
    return Number(build.cast(number.value, U32))


def _draw(function: Callable[..., Any], cx: Context, *numbers: Number) -> Number:
    if any(number.type.is_float for number in numbers):
        raise cx.error("`unspool.random` takes integers, not floats", "convert with `int(...)`")
    drawn = cx.call(function, *(integer(build.cast(n.value, I64)) for n in numbers))
    return Number(expect(Number, drawn).value, weak=True)


@implements(random.uniform)
def _uniform(cx: Context, seed: Object, counter: Object) -> Operand:
    return elementwise(cx, partial(_draw, random._uniform), seed, counter)


@implements(random.normal)
def _normal(cx: Context, seed: Object, counter: Object) -> Operand:
    return elementwise(cx, partial(_draw, random._normal), seed, counter)


@implements(random.integers)
def _integers(cx: Context, seed: Object, counter: Object, low: Object, high: Object) -> Operand:
    return elementwise(cx, partial(_draw, random._integer), seed, counter, low, high)
