"""Unboxing: a framework's array without axes is a number, unless the function writes it."""

from __future__ import annotations

from unspool.frontend.symbolic.context import Context
from unspool.frontend.symbolic.values import Number, Object


class Boxed(Number):
    """An argument that could be passed as an array instead."""


class NeedsArray(Exception):
    """Asks the bridge to trace again, with its boxed numbers as arrays."""


def ask_for_array(cx: Context, target: Object) -> None:
    """Call this before refusing a write to something that is no array, as in `total[()] += v`."""
    is_scalar = isinstance(target, Number) and not target.weak
    if is_scalar and any(isinstance(argument, Boxed) for _, argument in cx.passed):
        raise NeedsArray
