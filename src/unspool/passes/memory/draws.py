"""Pseudo-random draws from loop counters, which choose the additions that are sampled."""

from __future__ import annotations

from collections.abc import Iterable

from unspool.ir import build, nodes
from unspool.ir.core import Value, const
from unspool.ir.types import U32

UNKNOWN_TRIPS = nodes.Flush.TRIPS + 1  # A guess that is enough for one such loop to be sampled.
GOLDEN, _MIXER = const(U32, 0x9E3779B9), const(U32, 0x85EBCA6B)
_LEVEL_BITS = 7


def drawn(loops: Iterable[nodes.Repeat]) -> Value:
    """A u32 for each iteration and trip."""
    number: Value = GOLDEN
    for loop in loops:
        for counter in loop.counters:
            number = mixed(number, build.cast(counter, U32))
    return number


def is_chosen(number: Value, level: int) -> Value:
    """One draw in 128 is at level 0, one in 128 of those at level 1 as well, and so on."""
    return number < 1 << 32 - _LEVEL_BITS * (level + 1)


def mixed(number: Value, other: Value) -> Value:
    number = (number + other) * GOLDEN
    return (number ^ number >> 15) * _MIXER
