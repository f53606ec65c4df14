"""Sampling of float32 additions in compiled code, for `native.hot_elements`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from operator import add

from unspool.analysis.hot_additions import Regions
from unspool.backends.cpu.codegen.group import Group, fold
from unspool.backends.cpu.codegen.memory import LaneAddresses, LaneWrites
from unspool.backends.cpu.codegen.views import ArrayDescriptor
from unspool.backends.cpu.native import hot_elements
from unspool.backends.cpu.native.contexts import ThreadContext
from unspool.backends.cpu.native.hot_elements import HotElements, Key, SamplingState
from unspool.backends.cpu.schedule.facts import FunctionFacts
from unspool.backends.llvm import flow
from unspool.backends.llvm.instructions import convert, lane
from unspool.backends.llvm.values import TRUE, Operand, Reg, i64, select, splat
from unspool.ir import nodes
from unspool.ir.core import Op, Value
from unspool.ir.traverse import walk
from unspool.ir.types import I64


class Sampler:
    """One for each native function. An addition that is not in `regions` costs nothing.

    If a region is one of the `launchers`, a loop of many launches, each part goes on where it left
    off in the last one. It uses its lasting clock, and for what it adds to the array itself, rather
    than to a private buffer, its lasting tables.
    """

    def __init__(
        self, context: ThreadContext, facts: FunctionFacts, regions: Regions, launchers: Set[Op]
    ) -> None:
        self.context, self.facts, self.regions, self.launchers = context, facts, regions, launchers
        self.is_direct: dict[Op, Reg] = {}  # For those that may go to a private buffer instead.
        self.local: set[Op] = set()  # Those to an array that the kernel itself makes.
        if regions:
            resumes = not launchers.isdisjoint(regions.values())
            self.clock = (SamplingState(context.lasting) if resumes else context.sampling).clock
            self.countdown = flow.variable(self.clock.countdown)
            self.arrays: dict[Op, dict[Value, None]] = defaultdict(dict)  # Of each region.
            for op, region in (facts.hot | regions).items():
                self.arrays[region][op.operands[0]] = None

    @classmethod
    def of_kernel(
        cls,
        context: ThreadContext,
        facts: FunctionFacts,
        kernel: nodes.Parallel,
        bursts: Iterable[Op] = (),
    ) -> Sampler:
        inside, hot = set(walk([kernel])), dict.fromkeys(bursts, kernel) | facts.hot
        regions = {op: region for op, region in hot.items() if op in inside}
        sampler = cls(context, facts, regions, set(regions.values()) - inside)
        sampler.local = {op for op in regions if facts.is_local(kernel, op.operands[0])}
        return sampler

    @classmethod
    def of_host(
        cls, context: ThreadContext, facts: FunctionFacts, kernels: Iterable[Op]
    ) -> Sampler:
        hot = facts.hot
        inside = set(walk(kernels if hot else ()))
        regions = {op: region for op, region in hot.items() if op not in inside}
        return cls(context, facts, regions, {hot[op] for op in hot if op in inside} - inside)

    def level(self, region: nodes.Repeat) -> int:
        """The end of an inner region must leave the spills of those round it where they are."""
        others = set(self.facts.hot.values()) - {region}
        around = sum(not self.facts.footprint(o).inside.isdisjoint(region.counters) for o in others)
        return min(around, hot_elements.LEVELS - 1)

    def _table_number(self, op: Op) -> int:
        return self.level(self.regions[op]) + hot_elements.LEVELS * (op in self.local)

    def publish(self) -> None:
        if self.regions:
            self.clock.countdown = self.countdown.get()

    def after_loop(self, loop: nodes.Loop) -> None:
        if loop in self.launchers:
            self.context.restore_lasting(self.level(loop))
        for number in {self._table_number(op) for op in self.regions if self.regions[op] is loop}:
            hot_elements.restore(self.context.sampling.table(number))

    def adjacent(self, op: Op, view: ArrayDescriptor, address: Reg, terms: Reg) -> None:
        """An addition to one element, or to a vector of them."""
        if op in self.regions:
            with self._when_due(1):
                self._look(op, view, address, terms)

    def across_lanes(self, op: Op, place: LaneAddresses, terms: Reg) -> None:
        if op not in self.regions:
            return
        group, view, terms = place.group, place.view, splat(terms, place.group.lanes)
        if place.step is None and not view.interleaved:
            self.scattered(
                [[op]], group, lambda k: iter([(0, view, place.exact(k), lane(terms, k))])
            )
            return

        def lane_by_lane() -> None:
            with group.each() as which:
                self._look(op, view, place.exact(which), lane(terms, which))

        def at_once() -> None:
            live = place.ordered(group.blend(terms, 0))
            self._look(op, view, place.start(), live if place.step else fold(add, live))

        # Where the usual spacing fails, as it does for a broadcast, all lanes may collide.
        with self._when_due(select(place.guard(), i64(1), group.lanes)):
            flow.if_(~place.guard() if place.compact else TRUE, lane_by_lane, at_once)

    def scattered(self, runs: Sequence[Sequence[Op]], group: Group, writes: LaneWrites) -> None:
        """Lanes that may collide count as an addition each. A sample starts from any of them."""
        sampled = {k: op for k, run in enumerate(runs) for op in run if op in self.regions}
        if not sampled:
            return
        count = min(-(-hot_elements.LOOKS // len(sampled)), group.lanes)
        additions = group.lanes * hot_elements.LOOKS // count  # So each lane has the usual chance.
        self.countdown.set(left := self.countdown.get() - additions)
        with flow.when(left <= -hot_elements.LOOKS, rare=True):
            drawn = self.clock.draw()
            with flow.count(0, count) as step:
                which = (drawn >> 16) + step & group.lanes - 1
                with flow.when((group.bits() >> which & 1).ne(0)):
                    for k, view, address, terms in writes(which):
                        if k in sampled:
                            self._look(sampled[k], view, address, terms)
            self.countdown.set(self.clock.next_gap(drawn))

    @contextmanager
    def _when_due(self, additions: Operand) -> Iterator[None]:
        """Count them, and run the `with` if they are part of a sample."""
        self.countdown.set(left := self.countdown.get() - additions)
        with flow.when(left < 0, rare=True):
            yield
            with flow.when(left <= -hot_elements.LOOKS):
                self.countdown.set(self.clock.next_gap(self.clock.draw()))

    def _table(self, op: Op) -> HotElements:
        state = self.context.sampling
        if self.regions[op] in self.launchers:
            is_direct = self.is_direct.get(op, TRUE)
            state = SamplingState(select(is_direct, self.context.lasting, state.address))
        return state.table(self._table_number(op))

    def _look(self, op: Op, view: ArrayDescriptor, first: Reg, terms: Reg) -> None:
        arrays = list(self.arrays[self.regions[op]])
        place = convert(first, I64) - convert(view.data, I64) >> 2
        key = Key(place, arrays.index(op.operands[0]), len(arrays))
        hot_elements.look(self._table(op), self.clock, first, terms, key)
