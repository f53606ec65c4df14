"""Automatic parallelisation of the host's serial loops, where their trips are independent."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from unspool.analysis.dependence import Dependences
from unspool.analysis.reductions import is_sum, only_reduces
from unspool.analysis.slices import Slices
from unspool.ir import build, nodes, ops
from unspool.ir.core import Apply, Const, Function, Op, Value
from unspool.ir.notes import Optimization
from unspool.ir.traverse import Rewriter, walk
from unspool.passes.editing import edit, empty_sum, noted
from unspool.passes.loops.serialize import all_serial

_FEWEST_TRIPS = 16  # A shorter loop cannot fill the lanes of a vector.


def parallelize_host_loops(function: Function) -> Function:
    """loop(n, s) i: y[i] = f(x[i]); s + y[i]   ->   parallel(n, add s) i: y[i] = f(x[i]); y[i]

    A loop that can raise stays serial, so that its first error stays the first. So does a loop in
    a serial nest that launches nothing else, since a launch for each outer trip would not pay, and
    a sum whose rounding decides something. Parallel loops inside it become serial, if they are no
    longer than it is.
    """
    loops = dict(_independent_loops(function.body.ops, Dependences(function)))
    if not loops:
        return function
    affects_control = Slices(function).affecting_control()
    chosen = {
        loop: serial
        for loop, serial in loops.items()
        if not any(total.scalar.is_float and total in affects_control for total in loop.results)
    }

    def change(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, nodes.Loop) or op not in chosen:
            return None
        sums = [(ops.add, carry.init) for carry in op.carries]
        results = build.parallel([op.limit], partial(trip_alone, Rewriter(), chosen[op]), sums)
        return [ops.maximum(op.limit, 0), *results]

    notes = [Optimization.PARALLELIZED.at(loop.location) for loop in chosen]
    return noted(edit(function, change), notes)


def could_be_parallel(loop: nodes.Loop) -> bool:
    """Whether the loop is long enough for SIMD, uses no tape, and carries only sums."""
    short = isinstance(loop.limit, Const) and loop.limit.value < _FEWEST_TRIPS
    if short or loop.descending or loop.is_endless or not only_reduces(loop):
        return False
    tapes = any(op.effects().tapes for op in walk(loop.body.ops))
    return not tapes and all(is_sum(loop, carry) for carry in loop.carries)


def trip_alone(copier: Rewriter, loop: nodes.Loop, k: Value) -> Sequence[Value]:
    """Emit trip `k` of such a loop, and give what it adds to each running sum."""
    return copier.inline(loop.body, [k, *map(empty_sum, loop.body.params[1:])])[1:]


def _independent_loops(block: Sequence[Op], known: Dependences) -> Iterator[tuple[Op, nodes.Loop]]:
    """Each with its form for a kernel."""
    for op in block:
        serial = _without_short_launches(op, known) if isinstance(op, nodes.Loop) else None
        if serial and _suits_a_kernel(serial) and known.trips_commute(serial):
            yield op, serial
        elif isinstance(op, nodes.If) or (isinstance(op, nodes.Loop) and _launches(op)):
            for inner in op.blocks:
                yield from _independent_loops(inner.ops, known)


def _without_short_launches(loop: nodes.Loop, known: Dependences) -> nodes.Loop:
    """The loop as serial code, if it has as many trips as each loop that it launches has."""
    inside = list(walk(loop.body.ops))
    launched = [op for op in inside if isinstance(op, nodes.Parallel)]
    if not launched or any(isinstance(op, nodes.ArrayOp) for op in inside):
        return loop
    bounds = {op.counter: [op.limit] for op in (loop, *inside) if isinstance(op, nodes.Loop)}
    for op in inside:
        if isinstance(op, Apply) and op.primitive is ops.minimum:
            bounds[op.result] = list(op.operands)

    def is_short(length: Value) -> bool:
        """Whether it is at most the loop's limit, give or take a few."""
        form = known.forms[length]
        if not (excess := form - known.forms[loop.limit]).terms:
            return excess.offset < _FEWEST_TRIPS
        is_near_one = list(form.terms.values()) == [1] and form.offset < _FEWEST_TRIPS
        return is_near_one and any(map(is_short, bounds.get(next(iter(form.terms)), ())))

    if not all(len(op.extents) == 1 and is_short(op.extents[0]) for op in launched):
        return loop
    return replace(loop, blocks=(replace(loop.body, ops=all_serial(loop.body.ops)),))


def _suits_a_kernel(loop: nodes.Loop) -> bool:
    return could_be_parallel(loop) and not any(
        isinstance(op, nodes.Check | nodes.Index) or any(value.is_array for value in op.results)
        for op in walk([loop])
    )


def _launches(op: Op) -> bool:
    return any(isinstance(inner, nodes.Parallel | nodes.ArrayOp) for inner in walk([op]))
