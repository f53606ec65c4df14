"""What tracing has learned so far. It guesses the cheap case, and starts again if that is wrong."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from typing import Any, TypeAlias

# A place in the program once calls are inlined: the calls that lead to a node, then the node.
Site: TypeAlias = tuple[ast.AST | int, ...]


class Restart(Exception):
    """The assumptions have changed, so the function must be traced again."""


@dataclass
class Assumptions:
    lengths: dict[tuple[Any, int], int] = field(default_factory=dict)  # By leaf and axis.
    dense: set[Any] = field(default_factory=set)  # Leaves that must arrive in C order.
    overlapping: set[Site] = field(default_factory=set)  # Assignments that need a temporary.
    by_reference: set[Any] = field(default_factory=set)  # Merges that must not copy arrays.
    unsettled: set[Site] = field(default_factory=set)  # Loops that write what sizes come from.
    unrolled: set[ast.For] = field(default_factory=set)  # Loops whose counter must be a literal.
    carried: dict[Site, Any] = field(default_factory=dict)  # The forms found for loops' variables.
