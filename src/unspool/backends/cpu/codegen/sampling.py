"""Sampling of float32 additions in compiled code, for `native.hot_elements`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import contextmanager

from unspool.analysis.hot_additions import Regions
from unspool.backends.cpu.codegen.group import Group
from unspool.backends.cpu.codegen.memory import LaneAddresses, LaneWrites
from unspool.backends.cpu.native import hot_elements
from unspool.backends.cpu.native.contexts import ThreadContext
from unspool.backends.llvm import flow
from unspool.backends.llvm.instructions import lane
from unspool.backends.llvm.values import TRUE, Operand, Reg, i64, offset, select, splat
from unspool.ir import nodes
from unspool.ir.core import Op
from unspool.ir.traverse import walk
from unspool.ir.types import F32


class Sampler:
    """One for each native function. An addition that is not in `regions` costs nothing.

    Spills go to the `loop_spills` of a serial loop, or to the `kernel_spills` of a part. If the
    region is a loop of many launches, the first part goes on where it left off in the last one: it
    uses the host's clock, and for what it adds to the array itself the host's `kernel_spills`.
    """

    def __init__(self, context: ThreadContext, regions: Regions, launchers: Set[Op]) -> None:
        self.context, self.regions, self.launchers = context, regions, launchers
        self.is_direct: dict[Op, Reg] = {}  # For those that may go to a private buffer instead.
        if regions:
            resumes = not launchers.isdisjoint(regions.values())
            self.clock = self._host_if(TRUE).clock if resumes else context.clock
            self.countdown = flow.variable(self.clock.countdown)

    @classmethod
    def of_kernel(cls, context: ThreadContext, hot: Regions, kernel: nodes.Parallel) -> Sampler:
        inside = set(walk([kernel]))
        regions = {op: region for op, region in hot.items() if op in inside}
        return cls(context, regions, set(regions.values()) - inside)

    @classmethod
    def of_host(cls, context: ThreadContext, hot: Regions, kernels: Iterable[Op]) -> Sampler:
        inside = set(walk(kernels if hot else ()))
        regions = {op: region for op, region in hot.items() if op not in inside}
        return cls(context, regions, {hot[op] for op in hot if op in inside} - inside)

    def _host_if(self, condition: Reg) -> ThreadContext:
        host = self.context.host
        return ThreadContext(select(condition & host.ne(0), host, self.context.address))

    def publish(self) -> None:
        if self.regions:
            self.clock.countdown = self.countdown.get()

    def after_loop(self, loop: nodes.Loop) -> None:
        if loop in self.launchers or loop in self.regions.values():
            hot_elements.restore(self.context.spills(of_kernel=loop in self.launchers))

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
            # Where the usual spacing fails, as it does for a broadcast, all lanes may collide.
            weight = select(place.guard(), i64(1), terms.lanes)
            with self._when_due(weight), place.group.each() as which:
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
    def _when_due(self, terms: Operand) -> Iterator[Reg]:
        """Count `terms`. If a sample falls among them, run the `with` for its place."""
        self.countdown.set(left := self.countdown.get() - terms)
        with flow.when(left < 0, rare=True):
            self.countdown.set(left + self.clock.next_gap())
            yield left + terms

    def _spill_if_hot(self, op: Op, element: Reg, term: Reg) -> None:
        if (region := self.regions[op]) in self.launchers:
            table = self._host_if(self.is_direct.get(op, TRUE)).spills(of_kernel=True)
        else:
            table = self.context.spills(of_kernel=isinstance(region, nodes.Parallel))
        hot_elements.spill_if_hot(table.address, element, term, self.clock.address)
