"""Optimisation remarks: each decision that the compiler reports, and how `explain` words it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from unspool.errors import Location


class Decision(Enum):
    def at(self, location: Location | None, *details: object) -> Note:
        return Note(location, self, details)


@dataclass(frozen=True)
class Note:
    location: Location | None
    decision: Decision
    details: tuple[object, ...]  # For the holes in the decision's wording.

    @property
    def text(self) -> str:
        return str(self.decision.value).format(*self.details)


class Legalization(Decision):
    SHARED_CALLS = "this and the next {} calls run as a loop, to share their code"
    STACK_FRAME = "this recursive call is a jump in a loop, and has a frame of {} bytes"
    TAIL_CALL = "this recursive call is a jump in a loop, and needs no frame"
    SERIAL = "this parallel loop runs serially: {}"
    SERIAL_IF_LARGE = (
        "this parallel loop runs serially if the bound on one of its arrays passes {:,} elements"
    )
    RANKED = "the updates of {} are combined in parallel"
    WATCHED = "a test before the loop makes sure that no iterations conflict at `{}`"
    UNTESTED = (
        "whether iterations conflict at `{}` depends on an array's contents: run `check_races`"
    )


class Optimization(Decision):
    CHECKED_ON_ENTRY = "indices are checked once, before the function starts"
    PARALLELIZED = "the trips of this loop are independent, so it runs in parallel"
    COLLAPSED = "this loop is merged into the parallel loop around it"
    STAGED = "a row that this loop revisits is staged locally"
    BATCHED = "the products of many iterations are made as one, between two parallel loops"
    BY_BLAS = "this product goes to BLAS, unless its matrices are tiny"
    GATHERED = "these additions are gathered from neighbouring iterations"


class Recording(Decision):
    STORED = "stores {}"
    TAPED = "stores {} on each trip"
    STORED_BY_ITERATION = "stores {} for each iteration"
    RECOMPUTED = "recomputes {}"
    SNAPSHOT = "copies {}, which is overwritten later"
    PARTIAL_SNAPSHOT = "copies what it reads of {}, which is overwritten later"
    FUSED_SUM = "one loop gives the sum and its gradient, with no history between trips"
    FUSED_KERNEL = "one parallel loop gives the value and its gradient"
    CHECKPOINTED = "reverses this loop from checkpoints"


class Vectorization(Decision):
    ACROSS_ITERATIONS = "parallel loop vectorised{}, {}"
    SCALAR = "parallel loop runs one iteration at a time: {}"
    INNER_LOOP = "inner loop vectorised, {}"
    SERIAL_LOOP = "serial loop vectorised, {}"
    FEW_ITERATIONS = "too few iterations to fill the lanes run {}"
    LONG_ROWS = "long rows run {}"
    PACKED = "the trips of all lanes are packed into full vectors"
    PACKETS = "lanes walk the tree together, while they are at one node"
    MASKED = "lanes make different numbers of trips, under a mask"
    GATHER = "{} is gathered lane by lane"


class Accumulation(Decision):
    IN_PLACE = "{} is accumulated in place: each iteration owns its elements"
    PRIVATE_COPIES = "{} is accumulated {}, into a copy for each thread, merged in a fixed order"
    BANDS = "{} is accumulated {}, into the array itself, threads taking turns where they overlap"


class Offloading(Decision):
    KERNEL = "runs as a kernel, one iteration to a thread"
    SHARED_TRIPS = "threads share the trips of this loop, if the parallel loop around it is short"
    ONE_THREAD = "runs in one thread of the device, as it is not parallel"
    GROUP_REDUCTION = "reductions are combined in each thread, then in each group"
    OWNED = "adds to {} directly, as the thread owns the element"
    ATOMICS = "adds to {} with atomics"
    SUBGROUP_ATOMICS = "adds to {} with atomics, one for a subgroup where it can"
    DEVICE_SCRATCH = "a local array is kept in device memory"
    THREAD_TAPE = "each thread tapes {} bytes here"
