"""What the tracer records of a callee and of each call, beyond the IR.

A small array is passed as its elements, so the IR does not show which array it was. These records
do, for the check that the program cannot notice the copy.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from unspool.frontend.symbolic.copies import Copy
from unspool.ir import nodes
from unspool.ir.core import Block, Op, Value


@dataclass(eq=False)
class Procedure:
    """A helper that is traced out of line. `site` and a label name an array that goes by value."""

    callee: nodes.Callee
    site: Hashable
    # The body as it was traced: what it takes from around it is among its parameters, not renamed.
    traced: Block = field(init=False)
    lifted: tuple[Value, ...] = ()
    # For each array that comes in by value, a handle that stands for the caller's array.
    originals: dict[Hashable, Value] = field(default_factory=dict)
    # For each array that goes out by value, the arrays that it can be read from.
    returned: Mapping[Hashable, Sequence[Value]] = field(default_factory=dict)

    def receive(self, label: Hashable, handle: Value, filled_by: Op) -> Copy:
        """The record of `handle` being the callee's copy of an argument."""
        self.originals[label] = handle.fresh()
        return Copy((self.site, label), handle, filled_by, [self.originals[label]])


@dataclass(frozen=True)
class Passing:
    """The arrays that one `Call` passes by value, under the labels of its `procedure`."""

    procedure: Procedure
    arguments: Mapping[Hashable, Sequence[Value]]  # The arrays that each can be read from.
    results: Mapping[Hashable, tuple[Value, Op]]  # The caller's copy, and what finishes it.
