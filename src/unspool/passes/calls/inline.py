"""Inlining.

y = call[f] x;  f(a): yield a * a   ->   y = x * x
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from unspool.errors import Location
from unspool.ir import nodes
from unspool.ir.core import Op, Value
from unspool.ir.traverse import Rewriter


class Inliner(Rewriter):
    """Copies code that was called from `site`, and the callees of its calls in their places."""

    def __init__(self, site: Location | None = None) -> None:
        super().__init__()
        self.site = site

    def rewrite(self, op: Op) -> Sequence[Value]:
        if self.site is not None:
            place = self.site if op.location is None else op.location.called_from(self.site)
            op = replace(op, location=place)
        if isinstance(op, nodes.Call):
            return Inliner(op.location).inline(op.callee.body, self.map(op.operands))
        return self.copy(op)
