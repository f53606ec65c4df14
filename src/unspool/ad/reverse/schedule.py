"""Binomial checkpointing (Griewank and Walther's Revolve), as IR that decides at run time.

Half of the free budget holds checkpoints, placed binomially. The other half holds the tape of one
*stretch* of trips, whose length adapts to the bytes that the last stretch took.
"""

from __future__ import annotations

from unspool.ir import build, nodes, ops
from unspool.ir.core import Op, Value, emit
from unspool.ir.types import I64

_MOST_CHECKPOINTS = 1024  # More would save no sweep: these cover 10**8 trips in three.
_GROWTH = 4  # A stretch that happened to tape little says little about the next.


def _query(op: type[Op], *operands: Value) -> Value:
    return emit(op(operands=operands, results=(Value(I64),))).result


def history_used() -> Value:
    return _query(nodes.HistoryUsed)


def history_exceeds(ceiling: Value) -> Value:
    return ops.lt(ceiling, history_used())


def lockstep(trips: Value) -> Value:
    return _query(nodes.Lockstep, trips)


def half_of_free_budget(leave_for_inner_loops: bool) -> Value:
    free = ops.maximum(_query(nodes.HistoryBudget) - history_used(), 0)
    return free >> (2 if leave_for_inner_loops else 1)


def least_checkpoints(trips: Value) -> Value:
    """The logarithm of the trips."""
    return build.while_(
        lambda left, _: left > 1, [trips, build.i64(1)], lambda left, n: [left >> 1, n + 1]
    )[1]


def checkpoint_count(least: Value, room: Value, state_bytes: Value) -> Value:
    """As many as fit beside the running state."""
    return ops.maximum(least, ops.minimum(room // state_bytes - 1, _MOST_CHECKPOINTS))


def stretch_that_fits(room: Value, bytes_per_trip: Value) -> Value:
    return ops.maximum(room // ops.maximum(bytes_per_trip, 1), 1)


def next_stretch(stretch: Value, room: Value, bytes_per_trip: Value) -> Value:
    grown = ops.minimum(stretch, nodes.ENDLESS // _GROWTH) * _GROWTH
    return ops.minimum(grown, stretch_that_fits(room, bytes_per_trip))


def trips_to_advance(trips: Value, stretch: Value, free: Value, most_sweeps: Value) -> Value:
    """How far to run past a new checkpoint, with `trips` left to reverse.

    With s checkpoints and r sweeps, C(s + r, r) stretches can be reversed, and the share
    r / (s + r) of them lies before the second checkpoint. If stretches have become shorter, too few
    checkpoints may be left. Bisection then takes a logarithmic number more.
    """
    free = ops.maximum(free, 1)
    stretches = (trips - 1) // stretch + 1
    sweeps, _ = build.while_(
        lambda r, reach: (reach < stretches) & (r <= most_sweeps),
        [build.i64(1), free + 1],
        lambda r, reach: [r + 1, reach * (free + r + 1) // (r + 1)],
    )
    share = ops.select(sweeps > most_sweeps, stretches >> 1, stretches * sweeps // (free + sweeps))
    return ops.maximum(share, 1) * stretch
