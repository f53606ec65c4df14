"""Recognising a kernel that adds to an array at literal offsets from its own indices."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from unspool.analysis.affine import Affine
from unspool.analysis.dependence import Dependences
from unspool.ir import nodes, ops
from unspool.ir.core import Apply, Block, Const, Op, Value
from unspool.ir.traverse import definitions, walk

_WIDEST = 65  # The span of the offsets along one axis.


@dataclass(frozen=True)
class Axis:
    """How one axis of the array is indexed: `base`, plus a loop index, plus one of `offsets`."""

    index: int | None  # The position of the loop index. With none, the axis holds components.
    base: Affine
    offsets: range

    @property
    def span(self) -> int:
        return len(self.offsets) - 1


@dataclass(frozen=True)
class Term:
    """One addition. Its value is `source` after `scaling`, which all iterations do alike."""

    write: nodes.AddTo
    shifts: tuple[int, ...]  # For each loop index, how far its offset is below the greatest.
    component: tuple[int, ...]  # Its offsets along the other axes.
    source: Value
    scaling: tuple[Apply, ...]  # These keep a zero zero.
    home: Block


@dataclass(frozen=True)
class Stencil:
    array: Value
    axes: list[Axis]
    terms: list[Term]

    @property
    def grid(self) -> list[int]:
        """The axis along which each loop index runs."""
        indices = [axis.index for axis in self.axes]
        return [indices.index(index) for index in range(len(self.terms[0].shifts))]


def stencils_of(kernel: nodes.Parallel, known: Dependences) -> Iterator[Stencil]:
    """Those in which two iterations can add to one element."""
    footprint = known.footprint(kernel)
    for array in footprint.written:
        if array in footprint.inside or not footprint.only_adds_to(array):
            continue
        columns = zip(*(write.indices for write in footprint.accesses[array]), strict=True)
        axes = [axis for column in columns if (axis := _axis(column, kernel, known))]
        moving = sorted((axis.index, axis.span) for axis in axes if axis.index is not None)
        one_axis_each = [index for index, _ in moving] == list(range(len(kernel.extents)))
        if len(axes) == array.array.rank and one_axis_each and any(span for _, span in moving):
            yield Stencil(array, axes, list(_terms(kernel, array, axes, known)))


def _axis(column: Sequence[Value], kernel: nodes.Parallel, known: Dependences) -> Axis | None:
    forms = [known.forms[index] for index in column]
    base = Affine(forms[0].terms)
    offsets = range(min(f.offset for f in forms), max(f.offset for f in forms) + 1)
    if any(form.terms != base.terms for form in forms) or offsets.stop - offsets.start > _WIDEST:
        return None
    match [atom for atom in base.terms if atom in known.footprint(kernel).inside]:
        case []:
            return Axis(None, base, offsets)
        case [index] if index in kernel.body.params and base.factor(index) == 1:
            return Axis(kernel.body.params.index(index), base.without(index), offsets)
    return None


def _terms(
    kernel: nodes.Parallel, array: Value, axes: Sequence[Axis], known: Dependences
) -> Iterator[Term]:
    inside = definitions([kernel])
    for home in (block for op in walk([kernel]) for block in op.blocks):
        for write in home.ops:
            if isinstance(write, nodes.AddTo) and write.array is array:
                offsets = (known.forms[index].offset for index in write.indices)
                placed = list(zip(axes, offsets, strict=True))
                below = {axis.index: axis.offsets[-1] - offset for axis, offset in placed}
                shifts = tuple(below[index] for index in range(len(kernel.extents)))
                component = tuple(offset for axis, offset in placed if axis.index is None)
                yield Term(write, shifts, component, *_unscaled(write.value, inside), home)


def _unscaled(value: Value, inside: dict[Value, Op]) -> tuple[Value, tuple[Apply, ...]]:
    scaling: tuple[Apply, ...] = ()
    while isinstance(op := inside.get(value), Apply):
        factor = op.operands[-1]
        finite = isinstance(factor, Const) and math.isfinite(factor.value)
        scales = {ops.neg: True, ops.mul: finite, ops.mulz: factor not in inside}
        if not scales.get(op.primitive):
            break
        value, scaling = op.operands[0], (op, *scaling)
    return value, scaling
