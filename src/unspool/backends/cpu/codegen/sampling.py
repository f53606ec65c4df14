"""Sampling of float32 additions in compiled code, for `native.hot_elements`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from unspool.analysis.hot_additions import Regions
from unspool.backends.cpu.codegen.group import Group
from unspool.backends.cpu.codegen.memory import LaneAddresses, LaneWrites
from unspool.backends.cpu.native import hot_elements
from unspool.backends.cpu.native.contexts import ThreadContext
from unspool.backends.llvm import flow
from unspool.backends.llvm.instructions import lane
from unspool.backends.llvm.values import Reg, offset, splat
from unspool.ir import nodes
from unspool.ir.core import Op
from unspool.ir.types import F32


class Sampler:
    """One for each native function. An addition that is not in `regions` costs nothing."""

    def __init__(self, context: ThreadContext, regions: Regions) -> None:
        self.context, self.regions = context, regions
        if regions:
            self.countdown = flow.variable(context.clock.countdown)

    def publish(self) -> None:
        if self.regions:
            self.context.clock.countdown = self.countdown.get()

    def after_loop(self, loop: nodes.Loop) -> None:
        if loop in self.regions.values():
            hot_elements.restore(self.context.spills(of_kernel=False))

    def adjacent(self, op: Op, address: Reg, terms: Reg) -> None:
        """An addition to one element, or to a vector of them."""
        if op in self.regions:
            with self._when_due(1), flow.count(0, terms.lanes) as which:
                self._spill_if_hot(op, offset(address, F32, which), lane(terms, which))

    def across_lanes(self, op: Op, place: LaneAddresses, terms: Reg) -> None:
        if op not in self.regions:
            return
        terms = splat(terms, place.group.lanes)
        if place.step is None and not place.view.interleaved:
            self.scattered([op], place.group, lambda k: iter([(place.exact(k), lane(terms, k))]))
        else:
            with self._when_due(1), place.group.each() as which:
                self._spill_if_hot(op, place.exact(which), lane(terms, which))

    def scattered(self, ops: Sequence[Op], group: Group, writes: LaneWrites) -> None:
        """Lanes that may collide count as a term each, and a sample is then just one of them."""
        if self.regions.keys().isdisjoint(ops):
            return
        with self._when_due(group.lanes) as which, flow.when((group.bits() >> which & 1).ne(0)):
            for op, (element, term) in zip(ops, writes(which), strict=True):
                if op in self.regions:
                    self._spill_if_hot(op, element, term)

    @contextmanager
    def _when_due(self, terms: int) -> Iterator[Reg]:
        """Count `terms`. If a sample falls among them, run the `with` for its place."""
        self.countdown.set(left := self.countdown.get() - terms)
        with flow.when(left < 0, rare=True):
            self.countdown.set(left + self.context.clock.next_gap())
            yield left + terms

    def _spill_if_hot(self, op: Op, element: Reg, term: Reg) -> None:
        table = self.context.spills(of_kernel=isinstance(self.regions[op], nodes.Parallel))
        with flow.when(self.context.clock.is_hot(element, term)):
            hot_elements.spill(table.address, element, self.context.clock.address)
