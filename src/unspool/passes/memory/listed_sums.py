"""Sampled, compensated summation for float32 elements that only one thread adds to.

    loop: a[k] += v    ->    loop: a[k] += v
                                 one time in 128:
                                     totals[k], a[k] = totals[k] + a[k], what that rounded off
                                     put k on a list, unless it is there
                             for k on the list: a[k] += totals[k]

So the cost goes by the terms, however large the array is. The list is linked through a second
array, which the last step leaves clear. A sample is drawn from the counters of the loop and of
those inside it, so every run of the loop rounds alike.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce

from unspool.analysis.dependence import Dependences
from unspool.analysis.hot_additions import Loops, Regions, float32_additions, launches
from unspool.analysis.replays import Replays
from unspool.ir import build, nodes, ops
from unspool.ir.core import FALSE, Block, Const, Function, Op, Value, at, collect, emit
from unspool.ir.traverse import Rewriter, definitions, walk
from unspool.passes.memory import listed_totals
from unspool.passes.memory.draws import UNKNOWN_TRIPS, drawn, is_chosen
from unspool.passes.memory.listed_totals import GpuOperations


def list_replayed_sums(function: Function) -> Function:
    """A GPU's back end does this itself, once it has chosen its threads."""
    if function.for_gpu:
        return function
    known = Dependences(function)
    return list_sums(function, replayed_regions(function, known), known)


def replayed_regions(function: Function, known: Dependences) -> Regions:
    """The additions that a back end's own sampling must leave, as it cannot repeat its draws."""
    replays = Replays(function, known)
    found: Regions = {}
    for op, around in float32_additions(function.body.ops):
        for loop in around:
            footprint = known.footprint(loop)
            if launches(loop) or op.array in footprint.inside:
                continue
            if not footprint.only_adds_to(op.array):
                continue
            if isinstance(loop, nodes.Parallel) or not replays.must_repeat(loop, op.array):
                break
            if replays.is_summed_whole(loop, op.array):
                found[op] = loop
                break
    return found


def list_sums(
    function: Function,
    regions: Mapping[Op, nodes.Repeat],
    known: Dependences,
    gpu: GpuOperations | None = None,
) -> Function:
    """Each region is a serial loop. Only on a `gpu` are arguments and shared elements sampled."""
    if not regions or not (lister := _Lister(function, regions, known, gpu)).additions:
        return function
    return replace(function, body=lister.block(function.body))


class _Lister:
    def __init__(
        self,
        function: Function,
        regions: Mapping[Op, nodes.Repeat],
        known: Dependences,
        gpu: GpuOperations | None,
    ) -> None:
        self.function, self.regions, self.known, self.gpu = function, regions, known, gpu
        self.around: dict[Op, Loops] = dict(float32_additions(function.body.ops))
        self.definitions = definitions(function.body.ops)
        # The additions to sample, by their region, and by where their array is given its totals.
        self.additions: dict[Op, dict[Value, list[Op]]] = defaultdict(lambda: defaultdict(list))
        self.sites: dict[Op, dict[Value, list[Op]]] = defaultdict(lambda: defaultdict(list))
        self.divided: dict[Op, dict[Value, None]] = defaultdict(dict)  # The host's, by thread.
        for op, region in regions.items():
            array = op.operands[0]
            thread = next(loop for loop in self.around[op] if not launches(loop))
            if self.may_be_deep(op) and (site := self.site(op, thread)):
                self.additions[region][array].append(op)
                self.sites[site][array].append(op)
                if not isinstance(site, nodes.Alloc):
                    self.divided[thread][array] = None
        self.listed: dict[Value, listed_totals.ListedTotals] = {}
        self.owned: Iterable[Value] = ()  # The divided arrays of the current kernel.
        self.lists: dict[Op, tuple[Value, Value]] = {}  # For each addition: `used`, and a head.

    def is_argument(self, array: Value) -> bool:
        return not self.known.aliases.roots(array).isdisjoint(self.function.body.params)

    def may_share(self, thread: nodes.Repeat, array: Value) -> bool:
        return isinstance(thread, nodes.Parallel) and not self.known.owns(thread, array)

    def site(self, op: Op, thread: nodes.Repeat) -> Op | None:
        """The allocation after which, or the loop before which, the totals can be made."""
        array, is_kernel = op.operands[0], isinstance(thread, nodes.Parallel)
        is_inside = array in self.known.footprint(thread).inside
        if is_inside and isinstance(made := self.definitions[array], nodes.Alloc):
            return made
        if is_kernel and is_inside:
            return None
        if self.may_share(thread, array):
            return thread if self.gpu else None
        if self.is_argument(array):  # After an error it must get its totals back.
            calls_back = any(isinstance(inner, nodes.Callback) for inner in walk([thread]))
            if is_inside or calls_back or self.gpu is None:
                return None
        return next(k for k in self.around[op] if array not in self.known.footprint(k).inside)

    def repeaters(self, op: Op) -> list[nodes.Loop]:
        """The loops of its region whose trips may come back to an element."""
        loops, found = self.around[op], []
        axes = [self.known.forms[index].terms for index in op.operands[1:-1]]
        for loop in loops[loops.index(self.regions[op]) :]:
            assert isinstance(loop, nodes.Loop)
            inside = self.known.footprint(loop).inside
            if not any(inside.intersection(atoms) == {loop.counter} for atoms in axes):
                found.append(loop)
        return found

    def may_be_deep(self, op: Op) -> bool:
        limits = [loop.limit for loop in self.repeaters(op)]
        if not all(isinstance(limit, Const) for limit in limits):
            return True
        literals = (int(limit.value) for limit in limits if isinstance(limit, Const))
        return math.prod(literals) > nodes.Flush.TRIPS

    def depth(self, additions: Iterable[Op], start: Op) -> Value:
        """Emit, before `start`, about how many terms a region may give one element."""
        unknown = self.known.footprint(start).inside

        def trips(loop: nodes.Loop) -> Value:
            is_known = loop.stop is FALSE and loop.limit not in unknown
            return ops.maximum(loop.limit, 0) if is_known else build.i64(UNKNOWN_TRIPS)

        depths = (build.product(list(map(trips, self.repeaters(op)))) for op in additions)
        return reduce(ops.add, depths)

    def block(self, block: Block) -> Block:
        """Additions that follow each other share a draw."""
        sampled = [op for op in block.ops if op in self.lists]
        with collect() as emitted:
            for op in block.ops:
                with at(op.location):
                    self.operation(op)
                    if op in sampled[-1:]:
                        for region in dict.fromkeys(map(self.regions.__getitem__, sampled)):
                            self.sample([each for each in sampled if self.regions[each] is region])
        return replace(block, ops=tuple(emitted))

    def copy(self, op: Op) -> Op:
        return replace(op, blocks=tuple(map(self.block, op.blocks))) if op.blocks else op

    def operation(self, op: Op) -> None:
        if isinstance(op, nodes.AddTo) and op.array in self.owned:
            # Once a thread follows a list, nothing shows any more that it needs no atomics.
            build.store(op.array, op.indices, op.value + build.load(op.array, op.indices))
        elif isinstance(op, nodes.Alloc) and op in self.sites:
            self.listed[emit(op).result] = listed_totals.beside(op)
        elif isinstance(op, nodes.Repeat):
            self.loop(op)
        else:
            emit(self.copy(op))

    def loop(self, loop: nodes.Repeat) -> None:
        outer = dict(self.listed)
        for array, additions in self.sites.get(loop, {}).items():
            wanted = self.depth(additions, loop) > nodes.Flush.TRIPS
            if self.gpu and self.may_share(loop, array):
                self.listed[array] = listed_totals.for_one_launch(array, wanted, loop, self.gpu)
            else:
                self.listed[array] = listed_totals.on_the_host(array, wanted)
        divided = self.divided.get(loop, {})
        if loop in self.additions:
            self.region(loop)
        elif isinstance(loop, nodes.Parallel):
            self.owned = [array for array in divided if not self.may_share(loop, array)]
            emit(self.copy(loop))
            self.owned = ()
        else:
            emit(self.copy(loop))
        for array in filter(self.is_argument, divided):
            if self.gpu and any(op.effects().raises or op.effects().tapes for op in walk([loop])):
                self.listed[array].add_all_back(self.gpu)
        self.listed = outer

    def region(self, loop: nodes.Repeat) -> None:
        arrays = self.additions[loop]
        used = {
            array: self.listed[array].exist & (self.depth(additions, loop) > nodes.Flush.TRIPS)
            for array, additions in arrays.items()
        }

        def sampled(put: Callable[[Op], Sequence[Value]]) -> Sequence[Value]:
            heads = {array: listed_totals.new_list() for array in arrays}
            for array, head in heads.items():
                self.lists |= dict.fromkeys(arrays[array], (used[array], head))
            results = put(self.copy(loop))
            for array, head in heads.items():
                self.listed[array].add_list_back(head)
                for op in arrays[array]:
                    del self.lists[op]
            return results

        # Sampling keeps the CPU from spreading inner trips over lanes, so a short run goes without.
        # Lanes that share a tape must stay in one loop.
        wanted = reduce(ops.or_, used.values())
        tapes = any(op.effects().tapes for op in walk([loop]))
        if self.gpu or tapes or isinstance(wanted, Const):
            sampled(lambda op: emit(op).results)
            return
        arms = partial(sampled, Rewriter().copy), lambda: Rewriter().copy(self.copy(loop))
        blocks = tuple(build.block((), arm) for arm in arms)
        emit(nodes.If(operands=(wanted,), blocks=blocks, results=loop.results))

    def sample(self, additions: Sequence[Op]) -> None:
        loops = self.around[additions[0]]

        def move(op: Op) -> None:
            array, *element, _ = op.operands
            self.listed[array].move(element, self.lists[op][1])

        def move_all() -> None:
            for op in additions:
                build.if_(self.lists[op][0], partial(move, op))

        def draw() -> None:
            number = drawn(loops[loops.index(self.regions[additions[0]]) :])
            build.if_(is_chosen(number, 0), move_all)

        build.if_(reduce(ops.or_, dict.fromkeys(self.lists[op][0] for op in additions)), draw)
