"""Stencil recognition: a kernel that adds to an array at literal offsets from its own indices."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from unspool.analysis.affine import Affine, before_wrapping
from unspool.analysis.dependence import Dependences
from unspool.ir import nodes, ops
from unspool.ir.core import Apply, Block, Const, Op, Value
from unspool.ir.traverse import definitions, walk

_WIDEST = 65  # The span of the offsets along one axis.


@dataclass(frozen=True)
class StencilAxis:
    """How one axis of the array is indexed: `base`, plus a loop index, plus one of `offsets`.

    With a `period`, the index runs over all of it and its neighbours wrap round, so between them
    they reach no further than offset 0 does.
    """

    index: int | None  # The position of the loop index. With none, the axis holds components.
    base: Affine
    offsets: range
    period: Value | None = None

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
    axes: list[StencilAxis]
    terms: list[Term]

    @property
    def grid(self) -> list[int]:
        """The axis along which each loop index runs."""
        indices = [axis.index for axis in self.axes]
        return [indices.index(index) for index in range(len(self.terms[0].shifts))]


def stencils_of(kernel: nodes.Parallel, known: Dependences) -> Iterator[Stencil]:
    """The stencils of a kernel in which two iterations can add to one element."""
    footprint = known.footprint(kernel)
    for array in footprint.written:
        if array not in footprint.inside and footprint.only_adds_to(array):
            stencil = _Reader(kernel, known).stencil(array, footprint.accesses[array])
            if stencil and len({term.shifts for term in stencil.terms}) > 1:
                yield stencil


class _Reader:
    def __init__(self, kernel: nodes.Parallel, known: Dependences) -> None:
        self.kernel = kernel
        self.forms = known.forms
        self.inside = definitions([kernel])
        self.extents = dict(zip(kernel.body.params, kernel.extents, strict=True))

    def stencil(self, array: Value, writes: Sequence[nodes.Access]) -> Stencil | None:
        axes = [axis for number in range(array.array.rank) if (axis := self.axis(writes, number))]
        indices = sorted(axis.index for axis in axes if axis.index is not None)
        if len(axes) < array.array.rank or indices != list(range(len(self.extents))):
            return None
        homes = (block for op in walk([self.kernel]) for block in op.blocks)
        terms = [
            self.term(write, axes, home)
            for home in homes
            for write in home.ops
            if isinstance(write, nodes.AddTo) and write.array is array
        ]
        return Stencil(array, axes, terms)

    def unwrapped(self, write: nodes.Access, number: int) -> tuple[Affine, Value | None]:
        """An index as `i + c` and `n`, if it is that modulo `n`, the extent of `i`."""
        written, period = before_wrapping(write.indices[number], self.inside, modulo=False)
        if period is not None:
            position = self.forms[written]
            for form, sign in ((position, -1), (position + self.forms[period], 1)):
                whole = [(self.extents.get(i), k) for i, k in form.terms.items()] == [(period, 1)]
                # Only a write that every iteration makes shows that the period is long enough.
                furthest = _WIDEST if write in self.kernel.body.ops else 1
                if whole and 0 < form.offset * sign <= furthest:
                    return form, period
        return self.forms[write.indices[number]], None

    def axis(self, writes: Sequence[nodes.Access], number: int) -> StencilAxis | None:
        column = [self.unwrapped(write, number) for write in writes]
        base = Affine(column[0][0].terms)
        period = next((period for _, period in column if period is not None), None)
        straight = [form.offset for form, wraps in column if wraps is None] or [0]
        offsets = range(min(straight), max(straight) + 1)
        too_wide = max(straight) - min(straight) > _WIDEST if period is None else any(straight)
        if too_wide or any(form.terms != base.terms for form, _ in column):
            return None
        match [atom for atom in base.terms if atom in self.inside]:
            case []:
                return StencilAxis(None, base, offsets)
            case [i] if i in self.extents and base.factor(i) == 1:
                return StencilAxis(list(self.extents).index(i), base.without(i), offsets, period)
        return None

    def term(self, write: nodes.AddTo, axes: Sequence[StencilAxis], home: Block) -> Term:
        placed = [(axis, self.unwrapped(write, n)[0].offset) for n, axis in enumerate(axes)]
        below = {axis.index: axis.offsets[-1] - offset for axis, offset in placed}
        shifts = tuple(below[index] for index in range(len(self.extents)))
        component = tuple(offset for axis, offset in placed if axis.index is None)
        return Term(write, shifts, component, *_unscaled(write.value, self.inside), home)


def _unscaled(value: Value, inside: dict[Value, Op]) -> tuple[Value, tuple[Apply, ...]]:
    scaling: tuple[Apply, ...] = ()
    while isinstance(op := inside.get(value), Apply):
        factor = op.operands[-1]
        finite = isinstance(factor, Const) and math.isfinite(factor.value)
        scales = {
            ops.neg: True,
            ops.mul: finite,
            **dict.fromkeys(ops.ZERO_WINS, factor not in inside),
        }
        if not scales.get(op.primitive):
            break
        value, scaling = op.operands[0], (op, *scaling)
    return value, scaling
