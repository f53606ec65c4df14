"""The front end's entry point: from a Python function and its arguments' types to IR."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unspool.ir.core import Function, Value
from unspool.ir.types import Scalar
from unspool.structure import Leaf, Structure


@dataclass(frozen=True)
class Trace:
    """A function as IR, and the conditions under which that IR is right.

    The IR takes the leaves of the arguments and then the captured values, which come from globals,
    closures and defaults. Leaves are numbered in that order. It yields the leaves of `result`.
    """

    function: Function
    result: Structure
    captures: tuple[tuple[str, Leaf], ...]  # The user's name and the type of each.
    # The captured values as they are now, or None if code or a type has changed since tracing.
    captured: Callable[[], tuple[Any, ...] | None]
    lengths: tuple[tuple[int, int, int], ...]  # (leaf, axis, length) that are compiled in.
    dense: tuple[int, ...]  # Leaves that were offered strided, and must be passed in C order.
    # The counter of each loop written with `parallel`, and the index that the user sees.
    parallels: Mapping[Value, Value]


def trace(
    function: Callable[..., Any],
    parameters: Mapping[str, Structure],
    shapes: Sequence[tuple[int, ...]],
    precision: Scalar,
) -> Trace:
    """`parameters` follows the signature; `shapes` has an example for each leaf, () if a number."""
    raise NotImplementedError
