"""Putting the rules of a `Custom` to use."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from unspool.ir import nodes
from unspool.ir.core import Op, Value
from unspool.ir.traverse import Rewriter


class RuleInliner(Rewriter):
    """A copy gets slots of its own, since a later derivative adds fields to it, not to the rule."""

    def __init__(self, mapping: Mapping[Value, Value]) -> None:
        super().__init__(mapping)
        self.slots: dict[nodes.Slot, nodes.Slot] = defaultdict(nodes.Slot)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if isinstance(op, nodes.Push | nodes.Pop):
            op = replace(op, slot=self.slots[op.slot])
        return self.copy(op)
