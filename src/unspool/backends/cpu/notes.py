"""Optimisation remarks: the scheduler's decisions, for `explain`."""

from __future__ import annotations

from collections.abc import Iterator

from unspool.backends.cpu.codegen import accumulate
from unspool.backends.cpu.schedule import costs
from unspool.backends.cpu.schedule.choices import Schedule, Schedules
from unspool.backends.cpu.schedule.costs import Vectors
from unspool.ir import nodes
from unspool.ir.core import Note, Value


def notes(schedules: Schedules) -> list[Note]:
    found: list[Note] = []
    for loop, (schedule, *for_few) in schedules.kernels.items():
        found += _kernel_notes(schedule)
        if for_few:
            how = "with inner loops vectorised" if for_few[0].vectors else "as scalar code"
            which = (
                "long rows" if schedule.packed_arrays else "too few iterations to fill the lanes"
            )
            found.append(Note(loop.location, f"{which} run {how}"))
    for serial, vectors in schedules.host_loops.items():
        found.append(Note(serial.location, f"serial loop vectorised, {_width(vectors)}"))
    return list(dict.fromkeys(found))


def _width(vectors: Vectors) -> str:
    return f"{vectors.lanes} lanes wide" + f" in {vectors.registers} registers" * (
        vectors.registers > 1
    )


def _name(array: Value) -> str:
    if not array.name:
        return "a temporary gradient" if array.array.gradient else "a temporary array"
    return f"the gradient `{array.name}`" if array.array.gradient else f"`{array.name}`"


def _kernel_notes(schedule: Schedule) -> Iterator[Note]:
    loop, vectors = schedule.nest.loop, schedule.vectors
    if vectors and schedule.lanes > 1:
        axis = f" along axis {schedule.order[-1]}" * (len(schedule.order) > 1)
        yield Note(loop.location, f"parallel loop vectorised{axis}, {_width(vectors)}")
        yield from _lane_notes(schedule, vectors)
    else:
        reason = (
            "it prints" if schedule.nest.holds(nodes.Print) else "that is estimated to be faster"
        )
        yield Note(loop.location, f"parallel loop runs one iteration at a time: {reason}")
        for inner in vectors.loops if vectors else ():
            assert vectors is not None
            yield Note(inner.location, f"inner loop vectorised, {_width(vectors)}")
    yield from _addition_notes(schedule)


def _lane_notes(schedule: Schedule, vectors: Vectors) -> Iterator[Note]:
    for op in schedule.nest.ops:
        uniformity = vectors.uniformity_at(op)
        if vectors.packs(op):
            yield Note(op.location, "the trips of all lanes are packed into full vectors")
        elif isinstance(op, nodes.Loop) and uniformity.diverges(op):
            yield Note(op.location, "lanes make different numbers of trips, under a mask")
        elif isinstance(op, nodes.Load) and costs.array_step(op, uniformity) not in (-1, 0, 1):
            yield Note(op.location, f"{_name(op.array)} is gathered lane by lane")


def _addition_notes(schedule: Schedule) -> Iterator[Note]:
    ways = accumulate.ways(schedule)
    shared = {op: each for each in schedule.shared for op in each.additions}
    for accesses in schedule.nest.accesses.values():
        for op in accesses:
            if op in shared:
                where = "a copy for each thread, merged in a fixed order"
                if shared[op].band is not None:
                    where = "the array itself, threads taking turns where they overlap"
                text = f"{_name(op.array)} is accumulated {ways[op].value}, into {where}"
                yield Note(op.location, text)
            elif isinstance(op, nodes.AddTo):
                text = (
                    f"{_name(op.array)} is accumulated in place: each iteration owns its elements"
                )
                yield Note(op.location, text)
