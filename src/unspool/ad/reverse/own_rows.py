"""Array privatisation for checkpoints: an iteration works on a copy of a row that is its own.

    parallel i:                        parallel i:
        loop: u[i, j] = f(u[i, k])  ->     row = u[i].copy()
                                           loop: row[j] = f(row[k])
                                           u[i] = row

An iteration can wind a local array back to a checkpoint, but not a shared one. A parallel loop
that is launched repeatedly is left alone, since copying long rows could take quadratic time.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from unspool.ad.reverse import tape_sizes
from unspool.analysis.affine import Affine, before_wrapping
from unspool.analysis.dependence import Dependences
from unspool.analysis.effects import touched
from unspool.ir import build, nodes
from unspool.ir.core import Function, Op, Value, at, collect
from unspool.ir.traverse import definitions, edited, outermost_loops
from unspool.passes.editing import in_bounds

_Row = dict[int, Affine]  # The index on each axis that is fixed within an iteration.


def copy_own_rows(function: Function) -> Function:
    known, copied = Dependences(function), list[Value]()

    def change(op: Op) -> Sequence[Op] | None:
        if not isinstance(op, nodes.Parallel):
            return [op] if isinstance(op, nodes.Loop) else None
        arrays = known.footprint(op).written
        rows = {a: row for a in arrays if _is_reworked(op, a) and (row := _own_row(op, a, known))}
        with collect() as before, at(op.location):
            for array, row in rows.items():
                op = _with_copy(op, array, row)
        copied.extend(rows)
        return [*before, op]

    body = replace(function.body, ops=edited(function.body.ops, change))
    return replace(function, body=body) if copied else function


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


def _with_copy(kernel: nodes.Parallel, array: Value, row: _Row) -> nodes.Parallel:
    free = [axis for axis in range(array.array.rank) if axis not in row]
    lengths = [build.dim(array, axis) for axis in free]
    with collect() as opening:
        local = build.alloc(array.array.element, lengths, name=array.name)
        fixed = {axis: form.emit() for axis, form in row.items()}

    def move(is_back: bool, *indices: Value) -> None:
        places = fixed | dict(zip(free, indices, strict=True))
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
        return [replace(op, operands=(local, *(op.indices[axis] for axis in free), *term))]

    code = (*opening, *copying(False), *edited(kernel.body.ops, redirect), *copying(True))
    return replace(kernel, blocks=(replace(kernel.body, ops=code),))
