"""Inlining.

y = call[f] x;  f(a): yield a * a   ->   y = x * x
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from copy import copy
from dataclasses import replace

from unspool.errors import Location
from unspool.ir import build, nodes, ops
from unspool.ir.core import Op, Value, at, emit
from unspool.ir.traverse import Rewriter


class SiteLoop(nodes.Loop):
    """A loop over call sites. Its counter picks among the `choices` of the locations inside it."""


def called_from(op: Op, site: Location | None) -> Op:
    """`op`, with a location that is no longer relative to its callee."""
    if site is None:
        return op
    return replace(op, location=site if op.location is None else op.location.called_from(site))


class Inliner(Rewriter):
    """Copies code with each call replaced by its callee, unless that is to be `kept`."""

    def __init__(self, kept: Container[nodes.Callee] = ()) -> None:
        super().__init__()
        self.kept = kept
        self.site: Location | None = None
        self.counters: tuple[Value, ...] = ()  # Of the enclosing site loops, innermost first.
        self.repeats = False  # Whether another loop stands inside those.

    def rewrite(self, op: Op) -> Sequence[Value]:
        op = called_from(op, self.site)
        match op:
            case nodes.Call() if op.callee not in self.kept:
                callee = copy(self)
                callee.mapping, callee.site = {}, op.location
                return callee.inline(op.callee.body, self.map(op.operands))
            case SiteLoop():
                return self.site_loop(op)
            case nodes.Repeat() if self.counters:
                inside = copy(self)
                inside.repeats = True
                return inside.copy(op)
            case nodes.Check() if self.counters:
                self.check(op, *self.map(op.operands))
                return ()
            case nodes.Index() if self.counters and not self.repeats:
                # In a loop it stays as it is, for the optimiser to remove, and names all its sites.
                position, length = self.map(op.operands)
                self.check(op, (position >= -length) & (position < length), position, length)
                return [ops.wrap(position, length)]
        return self.copy(op)

    def site_loop(self, op: SiteLoop) -> Sequence[Value]:
        def trip(counter: Value, *carried: Value) -> Sequence[Value]:
            inside = copy(self)
            inside.counters = (counter, *self.counters)
            return inside.inline(op.body, (counter, *carried))

        body = build.block(build.fresh(op.body.params), trip)
        operands, results = self.map(op.operands), build.fresh(op.results)
        with at(op.location):
            return emit(
                nodes.Loop(operands=operands, blocks=(body,), results=results, rolled=True)
            ).results

    def check(self, op: nodes.Check | nodes.Index, condition: Value, *details: Value) -> None:
        failure = replace(op.failure, selectors=op.failure.selectors + len(self.counters))
        with at(op.location):
            build.check(condition, failure, *details, *self.counters)
