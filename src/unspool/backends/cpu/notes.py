"""Optimisation remarks: the scheduler's decisions, for `explain`."""

from __future__ import annotations

from collections.abc import Iterator

from unspool.backends.cpu.codegen import accumulate
from unspool.backends.cpu.schedule import costs
from unspool.backends.cpu.schedule.choices import Schedule, Schedules
from unspool.backends.cpu.schedule.costs import VectorPlan
from unspool.ir import nodes
from unspool.ir.core import Value
from unspool.ir.notes import Accumulation, Note, Vectorization


def notes(schedules: Schedules) -> list[Note]:
    found: list[Note] = []
    for loop, (schedule, *for_few) in schedules.kernels.items():
        found += _kernel_notes(schedule)
        if for_few:
            how = "with inner loops vectorised" if for_few[0].vectors else "as scalar code"
            which = (
                Vectorization.LONG_ROWS if schedule.packed_arrays else Vectorization.FEW_ITERATIONS
            )
            found.append(which.at(loop.location, how))
    for serial, vectors in schedules.host_loops.items():
        found.append(Vectorization.SERIAL_LOOP.at(serial.location, _width(vectors)))
    return list(dict.fromkeys(found))


def _width(vectors: VectorPlan) -> str:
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
        yield Vectorization.ACROSS_ITERATIONS.at(loop.location, axis, _width(vectors))
        yield from _lane_notes(schedule, vectors)
    else:
        reason = (
            "it prints" if schedule.nest.holds(nodes.Print) else "that is estimated to be faster"
        )
        yield Vectorization.SCALAR.at(loop.location, reason)
        for inner in vectors.loops if vectors else ():
            assert vectors is not None
            yield Vectorization.INNER_LOOP.at(inner.location, _width(vectors))
    yield from _addition_notes(schedule)


def _lane_notes(schedule: Schedule, vectors: VectorPlan) -> Iterator[Note]:
    for op in schedule.nest.ops:
        uniformity = vectors.uniformity_at(op)
        if vectors.packs(op):
            yield Vectorization.PACKED.at(op.location)
        elif op in vectors.walks:
            yield Vectorization.PACKETS.at(op.location)
        elif isinstance(op, nodes.Loop) and uniformity.diverges(op):
            yield Vectorization.MASKED.at(op.location)
        elif isinstance(op, nodes.Load) and costs.array_step(op, uniformity) not in (-1, 0, 1):
            yield Vectorization.GATHER.at(op.location, _name(op.array))


def _addition_notes(schedule: Schedule) -> Iterator[Note]:
    strategies = accumulate.strategies(schedule)
    shared = {op: each for each in schedule.shared for op in each.additions}
    for accesses in schedule.nest.accesses.values():
        for op in accesses:
            if op in shared:
                is_banded = shared[op].band is not None
                where = Accumulation.BANDS if is_banded else Accumulation.PRIVATE_COPIES
                yield where.at(op.location, _name(op.array), strategies[op].value)
            elif isinstance(op, nodes.AddTo):
                yield Accumulation.IN_PLACE.at(op.location, _name(op.array))
