"""Staging the row that an iteration goes through many times."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from unspool.analysis.affine import Affine, Affines
from unspool.analysis.aliases import Aliases
from unspool.analysis.dependence import Footprint, only_adds, scattered_accesses
from unspool.errors import Location
from unspool.ir import build, nodes, ops
from unspool.ir.core import Function, Op, Value, at, collect, emit_all
from unspool.ir.traverse import Rewriter, definitions, edited, walk
from unspool.passes.editing import edit, in_bounds, load_or_zero, noted

_LONGEST = 256  # Each lane has a copy of its own, so the rest of a longer row stays where it is.


def stage_rows(function: Function) -> Function:
    """Copy such a row to a local array, which back ends lay out for vector loads.

    parallel p:                               parallel p:
        loop k:                                   row = a[p, :n]
            loop(n) j: f(a[p, j], k)     ->       loop k: loop(n) j: f(row[j], k)

    Likewise, additions to the row are summed locally and added once.
    """
    kernels = [op for op in walk(function.body.ops) if isinstance(op, nodes.Parallel)]
    nests = {
        kernel: [loop for loop in _outermost_loops(kernel) if _is_nest(loop)] for kernel in kernels
    }
    if not any(nests.values()):
        return function
    forms, aliases = Affines(function), Aliases(function)
    notes: list[tuple[Location | None, str]] = []

    def change(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, nodes.Parallel) or not nests[op]:
            return None
        finder = _Finder(op, forms, aliases)
        staged: dict[Op, Sequence[Op]] = {}
        for nest in nests[op]:
            if rows := finder.rows_in(nest):
                staged[nest] = _stage(nest, rows)
                notes.extend(
                    (nest.location, f"a row of `{row.array.name}` is staged") for row in rows
                )
        if not staged:
            return None
        emit_all([replace(op, blocks=(replace(op.body, ops=edited(op.body.ops, staged.get)),))])
        return op.results

    return noted(edit(function, change), notes)


@dataclass(frozen=True)
class _Row:
    """The elements at `first`, and `length` steps from there along `axis`."""

    array: Value
    first: tuple[Affine, ...]
    axis: int
    length: Affine
    adds: bool

    def element(self, step: Value) -> list[Value]:
        return [
            (form + Affine({step: 1}) * (axis == self.axis)).emit()
            for axis, form in enumerate(self.first)
        ]


_Rows = dict[_Row, dict[Op, Value]]  # The accesses to each row, with their step along it.


class _Finder:
    def __init__(self, kernel: nodes.Parallel, forms: Affines, aliases: Aliases) -> None:
        self.forms = forms
        self.kernel = Footprint(kernel, aliases)
        self.scattered = set(scattered_accesses(kernel, kernel.body.params[-1], forms))

    def rows_in(self, nest: nodes.Loop) -> _Rows:
        inside = definitions([nest])
        rows: _Rows = {}
        for inner in _outermost_loops(nest):
            for op in walk([inner]):
                if (
                    isinstance(op, nodes.Access)
                    and self.suits(op)
                    and (found := self.row(op, inside))
                ):
                    rows.setdefault(found[0], {})[op] = found[1]
        return rows

    def suits(self, access: nodes.Access) -> bool:
        array = access.array
        if access not in self.scattered or array in self.kernel.inside:
            return False
        summed = only_adds(self.kernel.accesses[array]) and self.kernel.is_only_route_to(array)
        return summed or not self.kernel.may_write(array)

    def row(self, access: nodes.Access, inside: dict[Value, Op]) -> tuple[_Row, Value] | None:
        first = [self.forms[index] for index in access.indices]
        moving = [
            (axis, atom) for axis, form in enumerate(first) for atom in form.terms if atom in inside
        ]
        if len(moving) != 1:
            return None
        ((axis, step),) = moving
        length = self.greatest_limit(step, inside)
        if length is None or first[axis].factor(step) != 1:
            return None
        first[axis] = first[axis].without(step)
        return _Row(access.array, tuple(first), axis, length, isinstance(access, nodes.AddTo)), step

    def greatest_limit(self, counter: Value, inside: dict[Value, Op]) -> Affine | None:
        """How far a counter can go, in terms that all iterations share. A guess will do."""
        loop = inside.get(counter)
        if not isinstance(loop, nodes.Loop) or counter is not loop.counter:
            return None
        limit = self.forms[loop.limit]
        for atom, factor in limit.terms.items():
            if atom in self.kernel.inside:
                if (outer := self.greatest_limit(atom, inside)) is None:
                    return None
                limit = limit.without(atom) + outer * max(factor, 0)
        return limit


def _outermost_loops(op: Op) -> Iterator[nodes.Loop]:
    for inner in (inner for block in op.blocks for inner in block.ops):
        yield from [inner] if isinstance(inner, nodes.Loop) else _outermost_loops(inner)


def _is_nest(loop: nodes.Loop) -> bool:
    return any(_outermost_loops(loop))


def _stage(nest: nodes.Loop, rows: _Rows) -> list[Op]:
    """The lengths are emitted here, before the kernel. Gives what replaces the nest."""
    lengths = [ops.minimum(ops.maximum(row.length.emit(), 0), _LONGEST) for row in rows]
    before: list[Op] = []
    after: list[Op] = []
    redirected: dict[Op, list[Op]] = {}
    for (row, accesses), length in zip(rows.items(), lengths, strict=True):
        with collect(before):
            local = build.alloc(row.array.array.element, [length], zeroed=row.adds)
        with collect(after if row.adds else before):
            build.for_(length, (), partial(_flush if row.adds else _fill, row, local))
        for access, step in accesses.items():
            with at(access.location), collect() as redirected[access]:
                _redirect(access, local, step, length)
    return [*before, *edited([nest], redirected.get), *after]


def _fill(row: _Row, local: Value, step: Value) -> None:
    element = row.element(step)
    build.store(local, [step], load_or_zero(in_bounds(row.array, element), row.array, element))


def _flush(row: _Row, local: Value, step: Value) -> None:
    element = row.element(step)
    build.if_(
        in_bounds(row.array, element),
        lambda: build.add_to(row.array, element, build.load(local, [step])),
    )


def _redirect(access: Op, local: Value, step: Value, length: Value) -> None:
    def staged() -> Sequence[Value]:
        if isinstance(access, nodes.Write):
            build.add_to(local, [step], access.value)
            return ()
        return [build.load(local, [step])]

    arms = build.block((), staged), build.block((), lambda: Rewriter().copy(access))
    emit_all([nodes.If(operands=(step < length,), blocks=arms, results=access.results)])
