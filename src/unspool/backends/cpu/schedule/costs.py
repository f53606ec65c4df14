"""The cost model: rough cycle counts, for choosing vectorisation and the number of threads."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from unspool.analysis.reductions import flush_of
from unspool.analysis.uniformity import UNIFORM, Linear, Uniformity
from unspool.backends.cpu.schedule.coalescing import AccessRun
from unspool.backends.cpu.schedule.facts import FunctionFacts, Nest, has_effects
from unspool.backends.cpu.schedule.walks import TreeWalk
from unspool.ir import nodes, ops
from unspool.ir.core import FALSE, Apply, Const, Op, Value
from unspool.ir.traverse import definitions, walk

_ARITHMETIC = 0.4  # For each addition that a primitive is worth.
_LOAD, _WRITE = 0.6, 1.2
_GATHER, _SCATTER = 1.2, 2.5  # For each lane.
_COALESCED = 1.3  # What a whole run costs, in gathers or scatters.
_ACROSS_LANES = 6.0
_LOOP, _MISPREDICTION = 3.0, 12.0
_FINDING_OWNERS = 6.0  # Of the lanes of a pack.
_FINDING_A_PACKET = 12.0
# A divergent loop runs so many times the trips of its average lane. Row lengths are often skewed.
_IDLE_LANES, _IDLE_LANES_IF_RAGGED = 1.5, 2.5
_RARE = 0.2  # Arithmetic behind a branch is mostly the rare path of an elementary function.
REGULAR_TRIPS, OPEN_TRIPS, _TRIANGULAR_TRIPS, _RAGGED_TRIPS = 64, 32, 16, 8


@dataclass(frozen=True, eq=False)
class VectorPlan:
    """How some loops run across lanes."""

    loops: Sequence[nodes.Repeat]
    uniformity: Uniformity
    element_bits: int  # Of the numbers that most of the work is on.
    width: int  # How many of those fit in a register.
    registers: int = 1  # In a group.
    peeled: bool = False  # Full groups have a copy of the code to themselves, without masks.
    tile: int = 0  # `uniformity` holds for groups whose width divides this.
    ragged_loads: Mapping[Op, Value] = field(default_factory=dict)  # See `Nest.ragged_loads`.
    packed: VectorPlan | None = None  # Inner loops that share out their trips among the same lanes.
    walks: Mapping[nodes.Loop, TreeWalk] = field(default_factory=dict)  # They run as packets.

    @property
    def lanes(self) -> int:
        return self.width * self.registers

    def packs(self, op: Op) -> bool:
        return self.packed is not None and op in self.packed.loops

    def uniformity_at(self, op: Op) -> Uniformity:
        return self.packed.uniformity if self.packed and op in self.packed.ops else self.uniformity

    def run_of(self, op: nodes.Access, facts: FunctionFacts) -> AccessRun | None:
        """The run with which a gather or a scatter is coalesced."""
        return facts.runs.get(op) if self._is_gather_or_scatter(op) else None

    def loop_along(self, op: nodes.Access, facts: FunctionFacts) -> nodes.Loop | None:
        """The inner loop across whose trips a gather or a scatter is coalesced."""
        loop = facts.row_steps.get(op) if self._is_gather_or_scatter(op) else None
        in_step = loop in self.ops and loop and not self.uniformity.diverges(loop)
        return loop if in_step else None

    def _is_gather_or_scatter(self, op: nodes.Access) -> bool:
        uniformity = self.uniformity_at(op)
        return uniformity.uniform(op.array) and array_step(op, uniformity) not in (-1, 0, 1)

    @cached_property
    def row_walks(self) -> set[Op]:
        """The accesses by which inner loops go along a row in each lane."""
        inner = [op for op in self.ops if isinstance(op, nodes.Loop)]
        inside, uniformity = definitions(inner), self.uniformity
        return {
            op
            for op in walk(inner)
            if isinstance(op, nodes.Access)
            and uniformity.uniform(op.array, *op.indices[1:])
            and any(index in inside for index in op.indices[1:])
            and uniformity[op.indices[0]] == Linear(1)
            and not op.array.array.strided
        }

    @cached_property
    def ops(self) -> set[Op]:
        """Those that run across the lanes."""
        return {op for loop in self.loops for op in walk(loop.body.ops)}


@dataclass
class Work:
    cycles: float = 0.0
    loops: list[TripEstimate] = field(default_factory=list)

    def typical(self) -> float:
        return self.cycles + sum(
            loop.steps(loop.guess) * loop.body.typical() for loop in self.loops
        )


@dataclass
class TripEstimate:
    limit: Value | None  # If the host can know the trips.
    guess: float
    lanes: int
    body: Work

    def steps(self, trips: float) -> float:
        return trips if self.lanes == 1 else max(trips / self.lanes, 1)


def array_step(op: nodes.Access, uniformity: Uniformity) -> int | None:
    """The usual distance between the elements of neighbouring lanes, if it is constant."""
    total, stride = 0, None if op.array.array.strided else 1
    for index, length in zip(op.indices[::-1], op.array.array.shape[::-1], strict=True):
        variation = uniformity[index]
        if variation is None or (variation.step and stride is None):
            return None
        total += variation.step * (stride or 0)
        stride = None if stride is None or length is None else stride * length
    if uniformity[op.array] is None:
        return None if total else 1
    return total


class Estimator:
    def __init__(self, nest: Nest, vectors: VectorPlan | None) -> None:
        self.nest = nest
        self.vectors = vectors

    def unit(self) -> Work:
        """The work of one iteration of the nest, or of one group if it runs across lanes."""
        work = Work(1.0)
        self._add(work, self.nest.loop.body.ops, self._entered(self.nest.loop, None))
        return work

    def _entered(self, loop: nodes.Repeat, around: VectorPlan | None) -> VectorPlan | None:
        return self.vectors if self.vectors and loop in self.vectors.loops else around

    def _add(
        self, work: Work, block: Sequence[Op], vectors: VectorPlan | None, share: float = 1
    ) -> None:
        for op in self.nest.facts.own_work(block):
            if isinstance(op, nodes.Loop) and vectors and vectors.packs(op):
                self._add_packed(work, op, vectors.packed, share)
            elif isinstance(op, nodes.Loop):
                self._add_loop(work, op, vectors, share)
            elif isinstance(op, nodes.If):
                work.cycles += share * _LOOP
                apart = vectors is not None and not vectors.uniformity.uniform(op.condition)
                taken = _RARE if not has_effects([op]) else 1.0 if apart else 0.6
                for arm, often in zip(
                    op.blocks, (1, 0) if op.likely else (taken, taken), strict=True
                ):
                    self._add(work, arm.ops, vectors, share * often)
            elif isinstance(op, nodes.Access) and vectors:
                work.cycles += share * self._access(op, vectors)
            else:
                work.cycles += share * _cycles(op, vectors)

    def _access(self, op: nodes.Access, vectors: VectorPlan) -> float:
        run = vectors.run_of(op, self.nest.facts)
        if run is None:
            return _cycles(op, vectors)
        count = len(run.accesses)
        if self.nest.loop in vectors.loops and array_step(op, vectors.uniformity) == count:
            return (_WRITE + _ARITHMETIC * count) * vectors.registers  # The runs are one stretch.
        return _COALESCED / count * _cycles(op, vectors)

    def _add_loop(
        self, work: Work, op: nodes.Loop, around: VectorPlan | None, share: float
    ) -> None:
        vectors, regular = self._entered(op, around), self.nest.is_regular(op)
        body = Work(share)
        self._add(body, op.body.ops, vectors, share)
        guess: float = usual_trips(op, self.nest)
        lanes = 1
        if vectors is not around and vectors is not None:
            lanes = vectors.lanes
            work.cycles += share * _ACROSS_LANES * _reductions(op)
        elif around is not None and op in around.walks:
            body.cycles += share * _FINDING_A_PACKET
            guess *= math.sqrt(around.lanes)  # Between one packet for all lanes, and one for each.
        elif (
            around is not None and around.uniformity.diverges(op) and not self.nest.window_trips(op)
        ):
            guess *= _IDLE_LANES if op.stop is not FALSE else _IDLE_LANES_IF_RAGGED
        surprising = not regular and guess >= lanes
        work.cycles += share * (_LOOP + _MISPREDICTION * surprising)
        work.loops.append(TripEstimate(op.limit if regular else None, guess, lanes, body))

    def _add_packed(
        self, work: Work, op: nodes.Loop, packs: VectorPlan | None, share: float
    ) -> None:
        body = Work(share * (_FINDING_OWNERS + _ACROSS_LANES * _reductions(op)))
        self._add(body, op.body.ops, packs, share)
        work.cycles += share * (2 * _ACROSS_LANES + _LOOP + _MISPREDICTION)
        work.loops.append(TripEstimate(None, usual_trips(op, self.nest) + 0.5, 1, body))


def usual_trips(op: nodes.Loop, nest: Nest) -> int:
    if isinstance(op.limit, Const):
        limit = max(int(op.limit.value), 0)
        return limit if op.stop is FALSE else min(limit, OPEN_TRIPS)
    if op.stop is not FALSE:
        return OPEN_TRIPS
    if window := nest.window_trips(op):
        return _RAGGED_TRIPS if window.terms else max(window.offset, 0)
    if nest.is_ragged(op):
        return _RAGGED_TRIPS
    source = nest.facts.producers.get(op.limit)
    in_blocks = source is not None and source.primitive is ops.minimum
    return REGULAR_TRIPS if in_blocks or nest.invariant(op.limit) else _TRIANGULAR_TRIPS


def _cycles(op: Op, vectors: VectorPlan | None) -> float:
    if vectors is None or vectors.uniformity.uniform(*op.operands, *op.results):
        if isinstance(op, Apply):
            return _ARITHMETIC * op.primitive.cost * (1.0 if op.result.scalar.is_float else 0.5)
        return _WRITE if isinstance(op, nodes.Write) else _LOAD
    uniformity, registers = vectors.uniformity, vectors.registers
    if isinstance(op, Apply):
        scalar = uniformity[op.result] not in (None, UNIFORM)
        return _ARITHMETIC * (0.5 if scalar else op.primitive.cost * registers)
    if not isinstance(op, nodes.Access):
        return _LOAD * registers * max(len(op.operands), len(op.results))
    step = array_step(op, uniformity)
    if isinstance(op, nodes.Load):
        return _LOAD * registers if step in (-1, 0, 1) else _GATHER * vectors.lanes
    if step == 0:
        return _ACROSS_LANES / 2 + _ARITHMETIC * registers
    return _WRITE * registers if step in (-1, 1) else _SCATTER * vectors.lanes


def _reductions(loop: nodes.Loop) -> int:
    flush = flush_of(loop)
    return len(loop.carries) - (len(flush.pairs) if flush else 0)
