"""Array privatisation for checkpoints: an iteration works on a copy of a row that is its own.

    parallel i:                        parallel i:
        loop: u[i, j] = f(u[i, k])  ->     row = u[i].copy()
                                           loop: row[j] = f(row[k])
                                           u[i] = row

An iteration can wind a local array back to a checkpoint, but not a shared one. Copying long rows at
each of many launches could take quadratic time. So the copy is only of the range that the loop can
reach, and a launch whose trips are known to be few beside that range is taped instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from unspool.ad.reverse import tape_sizes
from unspool.ad.reverse.regions import span
from unspool.analysis.affine import Affine, before_wrapping
from unspool.analysis.dependence import Dependences
from unspool.analysis.effects import touched
from unspool.analysis.single_assignment import single_assignment_arrays
from unspool.ir import build, nodes, ops
from unspool.ir.core import TRUE, Function, Op, Value, collect
from unspool.ir.traverse import Rewriter, definitions, edited, outermost_loops
from unspool.passes.editing import edit, in_bounds
from unspool.passes.lowering.bounds import Bounds, Measuring
from unspool.passes.lowering.inspector import Inspector

_TRIPS_PER_ELEMENT = 4  # The tape of fewer is smaller than the checkpoints of the row would be.
_VERY_MANY = 2**31  # Counts of trips stop here, so that their products fit.

_Row = dict[int, Affine]  # The index on each axis that is fixed within an iteration.


def copy_own_rows(function: Function) -> Function:
    known, lasting = Dependences(function), single_assignment_arrays(function)

    def change(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, nodes.Parallel):
            return None
        arrays = (a for a in known.footprint(op).written if a not in lasting)
        rows = {a: row for a in arrays if _is_reworked(op, a) and (row := _own_row(op, a, known))}
        if not rows:
            return None
        bounds, copying, size = Bounds(Inspector(op, lambda _: True), ()), op, build.i64(0)
        for array, row in rows.items():
            free = (axis for axis in range(array.array.rank) if axis not in row)
            accesses = known.footprint(op).accesses[array]
            spans = {k: span(array, k, build.dim(array, k), accesses, bounds) for k in free}
            size += build.product([length for _, length in spans.values()])
            copying = _with_copy(copying, array, row, spans)
        trips = _most_trips(op.body.ops, bounds)
        pays = (
            TRUE if trips is None else trips >= ops.minimum(size * _TRIPS_PER_ELEMENT, _VERY_MANY)
        )
        return build.if_(pays, lambda: Rewriter().copy(copying), lambda: Rewriter().copy(op))

    return edit(function, change)


def _most_trips(code: Sequence[Op], bounds: Bounds) -> Value | None:
    """Emit a bound on the trips of all its loops, plus one. None if there is none."""
    total = build.i64(1)
    for loop in outermost_loops(code):
        own, inner = bounds.upper(loop.limit, Measuring.NONE), _most_trips(loop.body.ops, bounds)
        if own is None or inner is None:
            return None
        total = ops.minimum(total + ops.minimum(own, _VERY_MANY) * inner, _VERY_MANY)
    return total


def _is_reworked(kernel: nodes.Parallel, array: Value) -> bool:
    """Whether a loop reads and overwrites it, and may tape more than a few copies of it."""
    return any(
        array in touched([loop], nodes.Load)
        and array in touched([loop], nodes.Write)
        and not tape_sizes.sweeps_over(loop, [array])
        for loop in outermost_loops(kernel.body.ops)
    )


def _own_row(kernel: nodes.Parallel, array: Value, known: Dependences) -> _Row | None:
    footprint, inside = known.footprint(kernel), definitions([kernel])
    if array in inside or array.array.gradient or not footprint.is_only_route_to(array):
        return None
    row: _Row = {}
    told_apart: set[Value] = set()
    columns = zip(*(access.indices for access in footprint.accesses[array]), strict=True)
    for axis, column in enumerate(columns):
        if len(set(column)) == 1 and column[0] not in inside:
            row[axis] = Affine({column[0]: 1})
            continue
        form, *others = (known.forms[before_wrapping(k, inside, modulo=False)[0]] for k in column)
        is_fixed = all((each.terms, each.offset) == (form.terms, form.offset) for each in others)
        steps = [step for atom, step in form.terms.items() if atom in kernel.counters]
        if is_fixed and len(steps) == len(form.terms) == 1 and min(steps[0], form.offset + 1) > 0:
            row[axis] = form
            told_apart.update(form.terms)
    return row if told_apart.issuperset(kernel.counters) and len(row) < array.array.rank else None


def _with_copy(
    kernel: nodes.Parallel, array: Value, row: _Row, spans: dict[int, tuple[Value, Value]]
) -> nodes.Parallel:
    """`spans` has the start and the length of the copy on each of the other axes."""
    starts, lengths = zip(*spans.values(), strict=True)
    with collect() as opening:
        local = build.alloc(array.array.element, lengths, name=array.name)
        fixed = {axis: form.emit() for axis, form in row.items()}

    def move(is_back: bool, *indices: Value) -> None:
        places = fixed | dict(zip(spans, map(ops.add, indices, starts), strict=True))
        whole = [places[axis] for axis in sorted(places)]
        if is_back:
            build.store(array, whole, build.load(local, indices))
        else:
            build.store(local, indices, build.load(array, whole))

    def copying(is_back: bool) -> list[Op]:
        with collect() as code:  # An iteration that never touches the array may have no row.
            indices = [fixed.get(axis, build.i64(0)) for axis in range(array.array.rank)]
            exists = in_bounds(array, indices, list(row))
            build.if_(exists, lambda: build.each(lengths, partial(move, is_back), in_kernel=True))
        return code

    def redirect(op: Op) -> list[Op] | None:
        if not (isinstance(op, nodes.Access) and op.array is array):
            return None
        term = op.operands[1 + len(op.indices) :]
        with collect() as code:
            indices = [op.indices[axis] - start for axis, (start, _) in spans.items()]
        return [*code, replace(op, operands=(local, *indices, *term))]

    code = (*opening, *copying(False), *edited(kernel.body.ops, redirect), *copying(True))
    return replace(kernel, blocks=(replace(kernel.body, ops=code),))
