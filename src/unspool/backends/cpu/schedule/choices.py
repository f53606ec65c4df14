"""Choosing a loop's schedule: the axis to vectorise, the unrolling, and the shared arrays."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from unspool.analysis.uniformity import UNIFORM, Linear, Uniformity, tile_numbers
from unspool.backends.cpu.schedule import costs, independence, packing
from unspool.backends.cpu.schedule.costs import Estimator, VectorPlan, Work
from unspool.backends.cpu.schedule.facts import FunctionFacts, Nest, has_effects
from unspool.backends.cpu.schedule.sharing import SharedArray, bursts, overlaps, shared_arrays
from unspool.backends.cpu.schedule.walks import TreeWalk, tree_walks
from unspool.ir import nodes
from unspool.ir.core import FALSE, Const, Op, Value
from unspool.ir.traverse import walk
from unspool.ir.types import F32, F64

_MOST_DIVERGING_LANES = 16
_MOST_OPS_TO_PEEL = 120
_MOST_OPS_TO_REPEAT = 400  # In a second kernel for few iterations.
_MOST_INSTRUCTIONS = 2400  # From widening and peeling. LLVM's time grows faster than the code.
_MOST_LOCAL_ELEMENTS = 2048  # With more, the arrays of a wide group would outgrow the cache.
_MOST_GATHERS_AND_SCATTERS = 24
_SHORTEST_CHAIN = 40  # The processor overlaps the groups of a shorter kernel by itself.
_WORTH_A_CHANGE = 0.9  # Against the default, a choice must win by more than the model's noise.


@dataclass(frozen=True, eq=False)
class Schedule:
    nest: Nest
    order: Sequence[int]  # Of the axes, from the slowest to the fastest.
    vectors: VectorPlan | None  # For the fastest axis, or for inner loops.
    work: Work  # Of one unit.
    shared: Sequence[SharedArray] = ()
    samples_overlaps: bool = False

    @property
    def lanes(self) -> int:
        """Iterations in a unit."""
        return self.vectors.lanes if self.vectors and self.nest.loop in self.vectors.loops else 1

    @property
    def bursts(self) -> list[Op]:
        """The additions that this schedule samples, whether or not they are hot in any other."""
        found = bursts(self.nest, self.order, self.shared)
        return [*found, *self.overlaps] if self.samples_overlaps else found

    @property
    def overlaps(self) -> dict[Op, list[list[Value]]]:
        return overlaps(self.nest, self.shared)

    @property
    def packed_arrays(self) -> list[Value]:
        """Those that packed loops step along. Their length is that of all the rows together."""
        packed = self.vectors and self.vectors.packed
        return [op.operands[0] for op in packed.ragged_loads if op in packed.ops] if packed else []


def schedule_kernel(loop: nodes.Parallel, facts: FunctionFacts) -> list[Schedule]:
    """The usual schedule, and perhaps one for few iterations, long rows or little memory."""
    nest = Nest(loop, facts)
    options = [each for each in _options(loop, nest) if _lanes_share_shapes(each.vectors)]
    chosen = [_cheapest(options, loop)]
    extent_is_known = isinstance(loop.extents[chosen[0].order[-1]], Const)
    if chosen[0].lanes > 1 and len(nest.ops) <= _MOST_OPS_TO_REPEAT:
        inner = [schedule for schedule in options if schedule.vectors and schedule.lanes == 1]
        if inner and chosen[0].packed_arrays:
            chosen += inner
        elif not extent_is_known:
            for_few = [schedule for schedule in inner if _has_long_inner_vectors(schedule)]
            chosen += for_few or options[-1:] * _has_long_tape(nest)
    if chosen[-1].lanes > 1 and facts.function.checkpointed and tapes_large_arrays(nest):
        narrow = [schedule for schedule in options if schedule.lanes == 1]
        chosen += [_cheapest(narrow, loop)] if narrow else []
    return [_completed(schedule, loop) for schedule in chosen]


def tapes_large_arrays(nest: Nest) -> bool:
    """Whether each lane may need much memory for its local arrays, and more for their history."""
    arrays = (op.result.array for op in nest.ops if isinstance(op, nodes.Alloc) and not op.stack)
    may_be_large = any(None in array.shape for array in arrays)
    return nest.holds(nodes.Push) and (may_be_large or _local_elements(nest) > _MOST_LOCAL_ELEMENTS)


def _lanes_share_shapes(vectors: VectorPlan | None) -> bool:
    """A view has one set of lengths for a whole group."""
    views = (op for op in vectors.ops if isinstance(op, nodes.Reshape)) if vectors else ()
    return all(vectors and vectors.uniformity_at(op).uniform(*op.operands[1:]) for op in views)


def _cheapest(options: Sequence[Schedule], loop: nodes.Parallel) -> Schedule:
    best, best_cycles = options[0], float("inf")
    for option in options:
        extent = loop.extents[option.order[-1]]
        busy: float = option.lanes
        if isinstance(extent, Const) and extent.value > 0:
            busy = int(extent.value) / -(-int(extent.value) // option.lanes)
        if (cycles := option.work.typical() / busy) < best_cycles * _WORTH_A_CHANGE:
            best, best_cycles = option, cycles
    return best


def _has_long_inner_vectors(schedule: Schedule) -> bool:
    loops = schedule.vectors.loops if schedule.vectors else ()
    inner = [loop for loop in loops if isinstance(loop, nodes.Loop)]
    return any(costs.usual_trips(op, schedule.nest) >= costs.REGULAR_TRIPS for op in inner)


def _has_long_tape(nest: Nest) -> bool:
    """A tape record has room for all lanes, so a few iterations tape less as scalar code."""
    loops = (op for op in nest.ops if isinstance(op, nodes.Loop))
    long = (op for op in loops if costs.usual_trips(op, nest) >= costs.OPEN_TRIPS)
    return any(isinstance(op, nodes.Push) for op in walk(long))


def _completed(schedule: Schedule, loop: nodes.Parallel) -> Schedule:
    nest = schedule.nest
    vectors = schedule.vectors and _tuned(schedule.vectors, nest, loop.extents[schedule.order[-1]])
    shared = shared_arrays(nest, loop.body.params[schedule.order[0]])
    return Schedule(nest, schedule.order, vectors, Estimator(nest, vectors).unit(), shared)


def _options(loop: nodes.Parallel, nest: Nest) -> Iterator[Schedule]:
    axes = range(len(loop.extents))

    def option(order: Sequence[int], vectors: VectorPlan | None) -> Schedule:
        return Schedule(nest, order, vectors, Estimator(nest, vectors).unit())

    if not nest.holds(nodes.Print):
        for axis in reversed(axes):
            vectors = _vectors([loop], [loop.body.params[axis]], nest.facts)
            order = [*(a for a in axes if a != axis), axis]
            yield option(order, vectors)
            if packed := _packing(vectors, nest):
                yield option(order, replace(vectors, packed=packed))
            if walks := tree_walks(nest, vectors.uniformity):
                yield option(order, _vectors([loop], [loop.body.params[axis]], nest.facts, walks))
        inner = independence.independent_loops(loop.body.ops, nest.facts)
        if inner and _may_reorder(inner, nest):
            yield option(axes, _vectors(inner, [each.counter for each in inner], nest.facts))
    yield option(axes, None)


def _packing(vectors: VectorPlan, nest: Nest) -> VectorPlan | None:
    rows = packing.packable_loops(nest, vectors.uniformity)
    if not rows or not _may_reorder(rows, nest):
        return None
    uniformity = packing.packed_uniformity(rows, nest, vectors.uniformity)
    packed = replace(vectors, loops=rows, uniformity=uniformity, ragged_loads=nest.ragged_loads())
    return packed if _repays_packing(packed) else None


def _repays_packing(packed: VectorPlan) -> bool:
    """Packing pays only if rows follow each other in memory, so that it avoids gathers."""
    loads = (op for op in packed.ops if isinstance(op, nodes.Load))
    return any(costs.array_step(op, packed.uniformity) not in (None, 0) for op in loads)


def _may_reorder(loops: Sequence[nodes.Loop], nest: Nest) -> bool:
    return not (independence.sums_floats(loops) and _must_replay_exactly(nest))


def _must_replay_exactly(nest: Nest) -> bool:
    """History that one kernel saves in a branch is read by another, which must branch alike."""
    counted = {op for op in nest.ops if isinstance(op, nodes.Loop) and op.stop is FALSE}
    branches = [op for op in nest.ops if op.blocks and op not in counted]
    return any(map(nest.facts.is_history, nest.accesses)) and has_effects(branches)


def schedule_host_loops(facts: FunctionFacts) -> dict[nodes.Loop, VectorPlan]:
    """The serial loops of the host that gain from lanes. A loop and its reverse decide together."""

    def may_reorder(loop: nodes.Loop) -> bool:
        """A replay from checkpoints must round as the first run did."""
        return not (facts.function.checkpointed and independence.sums_floats([loop]))

    schedules = {}
    found = independence.independent_loops(facts.function.body.ops, facts, may_reorder)
    for loops in independence.sharing_records(found):
        vectors = _vectors(loops, [loop.counter for loop in loops], facts)
        nests = [Nest(loop, facts) for loop in loops]
        across, alone = (
            sum(Estimator(nest, choice).unit().typical() for nest in nests)
            for choice in (vectors, None)
        )
        if 2 * across < alone * vectors.lanes and _lanes_share_shapes(vectors):
            schedules.update(dict.fromkeys(loops, vectors))
    return schedules


def _vectors(
    loops: Sequence[nodes.Repeat],
    indices: Sequence[Value],
    facts: FunctionFacts,
    walks: Mapping[nodes.Loop, TreeWalk] = {},
) -> VectorPlan:
    register_bits = facts.target.register_bits
    tiles = tile_numbers(loops, indices, register_bits // 32)
    agreed = [
        *tiles,
        *(value for each in walks.values() for value in (each.depth, each.top.result)),
    ]
    given = dict.fromkeys(indices, Linear(1)) | dict.fromkeys(agreed, UNIFORM)
    uniformity = Uniformity(loops, given, walks)
    types = [v.type for op in walk(loops) for v in op.results if uniformity[v] is None]
    bits = 64 if types.count(F64) > types.count(F32) else 32
    return VectorPlan(
        loops, uniformity, bits, register_bits // bits, tile=math.gcd(*tiles.values()), walks=walks
    )


def _tuned(vectors: VectorPlan, nest: Nest, extent: Value) -> VectorPlan:
    size = len(nest.facts.own_work(walk(vectors.loops)))
    registers = _registers(vectors, nest) if nest.loop in vectors.loops else 1
    while registers > 1 and (
        size * registers > _MOST_INSTRUCTIONS
        or vectors.tile % (registers * vectors.width)
        or (isinstance(extent, Const) and extent.value < 2 * registers * vectors.width)
    ):
        registers //= 2
    vectors = replace(vectors, registers=registers, ragged_loads=nest.ragged_loads())
    return replace(vectors, peeled=_repays_peeling(vectors, nest, size))


def _registers(vectors: VectorPlan, nest: Nest) -> int:
    """The unroll factor. More registers hide latency, and amortise a trip's scalar work."""
    loops = [op for op in nest.ops if isinstance(op, nodes.Loop) and has_effects([op])]
    if diverging := [op for op in loops if vectors.uniformity.diverges(op)]:
        # The more lanes, the longer they wait for the slowest.
        only_stop = not vectors.walks and all(op.stop is not FALSE for op in diverging)
        return 2 if only_stop and vectors.width < _MOST_DIVERGING_LANES else 1
    if _local_elements(nest) > _MOST_LOCAL_ELEMENTS:
        return 1
    if _gathers_and_scatters(vectors, nest) > _MOST_GATHERS_AND_SCATTERS:
        return 1  # Their code grows with the lanes, and they have no latency to hide.
    if not loops and not _has_overlapping_additions(vectors, nest):
        return 1 if len(nest.ops) < _SHORTEST_CHAIN else 2
    return 4


def _gathers_and_scatters(vectors: VectorPlan, nest: Nest) -> int:
    accesses = (op for group in nest.accesses.values() for op in group)
    return sum(costs.array_step(op, vectors.uniformity) not in (-1, 0, 1) for op in accesses)


def _local_elements(nest: Nest) -> int:
    """In the local arrays of one lane whose sizes are known."""
    shapes = (op.result.array.shape for op in nest.ops if isinstance(op, nodes.Alloc))
    return sum(math.prod(length or 0 for length in shape) for shape in shapes)


def _has_overlapping_additions(vectors: VectorPlan, nest: Nest) -> bool:
    """Whether store forwarding will fail. That stall comes once a group, so wide ones gain."""
    for accesses in nest.accesses.values():
        additions = (op for op in accesses if isinstance(op, nodes.AddTo))
        side_by_side = (op for op in additions if costs.array_step(op, vectors.uniformity) == 1)
        if len({nest.facts.forms[op.indices[-1]] for op in side_by_side}) > 1:
            return True
    return False


def _repays_peeling(vectors: VectorPlan, nest: Nest, size: int) -> bool:
    """Whether full groups get unmasked code. With mask registers, only small loops gain."""
    inner = [op for op in walk(vectors.loops) if isinstance(op, nodes.Loop)]
    if any(vectors.uniformity.diverges(op) and has_effects([op]) for op in inner):
        return False  # It runs under a mask anyway.
    if any(nest.is_ragged(op) for op in inner if op in vectors.loops):
        return False  # Few of its groups are full.
    if nest.facts.target.has_mask_registers:
        return size <= _MOST_OPS_TO_PEEL and all(op in vectors.loops for op in inner)
    return 2 * size * vectors.registers <= _MOST_INSTRUCTIONS


class Schedules:
    def __init__(self, facts: FunctionFacts) -> None:
        loops = (op for op in facts.ops if isinstance(op, nodes.Parallel))
        self.kernels = {loop: schedule_kernel(loop, facts) for loop in loops}
        self.host_loops = schedule_host_loops(facts)
