"""Turning a scatter to neighbouring elements, such as the adjoint of a stencil, into a gather."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from unspool.analysis.affine import Affine, Affines
from unspool.analysis.aliases import Aliases
from unspool.analysis.dependence import Footprint, only_adds
from unspool.errors import Location
from unspool.ir import build, nodes, ops
from unspool.ir.core import Apply, Block, Const, Function, Op, Value, at, collect, emit_all
from unspool.ir.traverse import definitions, edited, walk
from unspool.passes.cells import empty_sum
from unspool.passes.editing import in_bounds, noted

_MOST_BUFFERS = 12  # For one array. Beyond that, the scatter moves less memory.
_WIDEST = 65  # The span of the offsets along one axis.


def gather_stencils(function: Function) -> Function:
    """Let each element collect what its neighbours would have added to it.

    parallel(n) i:               t = zeros(n + 4)
        v = f(i)          ->     parallel(n) i: t[i + 2] = f(i)
        g[i] += v                parallel(n + 2) j: g[j] += t[j + 2] - t[j]
        g[i + 2] -= v

    No two iterations then add to one element. The margins of `t` stay zero, so the gather needs
    no tests, and `t` is made once, outside any loop over time steps.
    """
    if not any(isinstance(op, nodes.AddTo) for op in walk(function.body.ops)):
        return function
    gatherer = _Gatherer(function)
    body = gatherer.block(function.body, [])
    return noted(replace(function, body=body), gatherer.notes) if gatherer.notes else function


@dataclass(frozen=True)
class _Axis:
    """How a stencil indexes one axis of its array: `base`, plus a loop index, plus an offset."""

    index: int | None  # The position of the loop index. With none, the axis holds components.
    base: Affine
    offsets: range


@dataclass(frozen=True)
class _Term:
    """One addition of the stencil. Its value is `source` after the operations of `scaling`."""

    write: nodes.AddTo
    offsets: tuple[int, ...]
    source: Value
    scaling: tuple[Apply, ...]
    home: Block

    @property
    def buffer(self) -> tuple[Value, Block]:
        """Terms that run together and have one source share a buffer."""
        return self.source, self.home


@dataclass(frozen=True)
class _Stencil:
    array: Value
    axes: list[_Axis]
    terms: list[_Term]

    @property
    def margins(self) -> list[int]:
        """For each loop index, the distance between the furthest neighbours."""
        spans = {axis.index: len(axis.offsets) - 1 for axis in self.axes if axis.index is not None}
        return [spans[index] for index in range(len(spans))]


class _Gatherer:
    def __init__(self, function: Function) -> None:
        self.aliases = Aliases(function)
        self.forms = Affines(function)
        self.producers = definitions(function.body.ops)
        self.notes: list[tuple[Location | None, str]] = []

    def block(self, block: Block, around: list[tuple[Op, list[Op]]]) -> Block:
        """`around` has each enclosing operation, outermost first, and the operations before it."""
        with collect() as emitted:
            for op in block.ops:
                here = [*around, (op, emitted)]
                if isinstance(op, nodes.Parallel):
                    with at(op.location):
                        self.kernel(op, here)
                else:
                    blocks = tuple(self.block(inner, here) for inner in op.blocks)
                    emitted.append(replace(op, blocks=blocks) if blocks else op)
        return replace(block, ops=tuple(emitted))

    def kernel(self, op: nodes.Parallel, around: list[tuple[Op, list[Op]]]) -> None:
        footprint = Footprint(op, self.aliases)
        stencils = [found for a in footprint.written if (found := self.find(op, footprint, a))]
        if not stencils:
            emit_all([op])
            return
        early = next(
            ops for outer, ops in around if definitions([outer]).keys().isdisjoint(op.extents)
        )
        with collect(early):
            buffers = [_allocate(stencil, op.extents) for stencil in stencils]
        for stencil, own in zip(stencils, buffers, strict=True):
            op = _fill_buffers(op, stencil, own)
        emit_all([op])
        for stencil, own in zip(stencils, buffers, strict=True):
            _gather(stencil, own, op.extents)
            what = "the gradient of " * stencil.array.array.gradient + f"`{stencil.array.name}`"
            text = f"{what} is gathered from neighbouring iterations"
            self.notes.append((stencil.terms[0].write.location, text))

    def find(self, op: nodes.Parallel, footprint: Footprint, array: Value) -> _Stencil | None:
        writes = footprint.accesses.get(array, [])
        if len(writes) < 2 or array in footprint.inside or not only_adds(writes):
            return None
        columns = zip(*(write.indices for write in writes), strict=True)
        axes = [axis for column in columns if (axis := self.axis(column, op, footprint))]
        indices = sorted(axis.index for axis in axes if axis.index is not None)
        if len(axes) < array.array.rank or indices != list(range(len(op.extents))):
            return None
        terms = [
            self.term(write, block, footprint)
            for inner in walk([op])
            for block in inner.blocks
            for write in block.ops
            if isinstance(write, nodes.AddTo) and write.array is array
        ]
        stencil = _Stencil(array, axes, _without_centre(terms, axes))
        affordable = len({term.buffer for term in stencil.terms}) <= _MOST_BUFFERS
        return (
            stencil
            if any(stencil.margins) and affordable and footprint.is_only_route_to(array)
            else None
        )

    def axis(
        self, column: Sequence[Value], op: nodes.Parallel, footprint: Footprint
    ) -> _Axis | None:
        forms = [self.forms[index] for index in column]
        terms = forms[0].terms
        moving = [atom for atom in terms if atom in footprint.inside]
        offsets = range(min(f.offset for f in forms), max(f.offset for f in forms) + 1)
        if any(form.terms != terms for form in forms) or len(offsets) > _WIDEST:
            return None
        if not moving:
            return _Axis(None, Affine(terms), offsets)
        if len(moving) > 1 or moving[0] not in op.body.params or terms[moving[0]] != 1:
            return None
        return _Axis(op.body.params.index(moving[0]), Affine(terms).without(moving[0]), offsets)

    def term(self, write: nodes.AddTo, home: Block, footprint: Footprint) -> _Term:
        """Peel off the factors that all iterations share, as long as they keep a zero zero."""
        source = write.value
        scaling: list[Apply] = []
        while source in footprint.inside and isinstance(op := self.producers[source], Apply):
            factor = op.operands[-1]
            literal = (
                op.primitive is ops.mul
                and isinstance(factor, Const)
                and abs(factor.value) < math.inf
            )
            shared = op.primitive is ops.mulz and factor not in footprint.inside
            if not (literal or shared or op.primitive is ops.neg):
                break
            source = op.operands[0]
            scaling.insert(0, op)
        offsets = tuple(self.forms[index].offset for index in write.indices)
        return _Term(write, offsets, source, tuple(scaling), home)


def _without_centre(terms: list[_Term], axes: list[_Axis]) -> list[_Term]:
    """One offset can stay in the loop, as it meets no other: the one that saves most buffers."""

    def place(term: _Term) -> tuple[int, ...]:
        return tuple(
            o for o, axis in zip(term.offsets, axes, strict=True) if axis.index is not None
        )

    def others(centre: tuple[int, ...] | None) -> list[_Term]:
        return [term for term in terms if place(term) != centre]

    choices = map(others, [None, *dict.fromkeys(map(place, terms))])
    return min(choices, key=lambda rest: len({term.buffer for term in rest}))


_Buffers = dict[tuple[Value, Block], Value]


def _allocate(stencil: _Stencil, extents: Sequence[Value]) -> _Buffers:
    lengths = [
        ops.maximum(n, 0) + 2 * margin for n, margin in zip(extents, stencil.margins, strict=True)
    ]
    keys = dict.fromkeys(term.buffer for term in stencil.terms)
    return {key: build.alloc(stencil.array.array.element, lengths, zeroed=True) for key in keys}


def _fill_buffers(op: nodes.Parallel, stencil: _Stencil, buffers: _Buffers) -> nodes.Parallel:
    """Each iteration clears its own element of each buffer, and adds the sources to it."""
    with collect() as prologue:
        own = [
            index + margin for index, margin in zip(op.body.params, stencil.margins, strict=True)
        ]
        for buffer in buffers.values():
            build.store(buffer, own, empty_sum(buffer))
    first_terms = {term.buffer: term for term in reversed(stencil.terms)}
    replacements: dict[Op, list[Op]] = {term.write: [] for term in stencil.terms}
    for key, term in first_terms.items():
        with collect(replacements[term.write]):
            build.add_to(buffers[key], own, term.source)
    body = replace(op.body, ops=(*prologue, *edited(op.body.ops, replacements.get)))
    return replace(op, blocks=(body,))


def _gather(stencil: _Stencil, buffers: _Buffers, extents: Sequence[Value]) -> None:
    """Visit only what lies in the array: the additions at its edges may have been conditional."""
    starts, counts, corners = {}, {}, {}
    for number, axis in enumerate(stencil.axes):
        if axis.index is not None:
            corner = corners[axis.index] = (axis.base + axis.offsets[0]).emit()
            reach = ops.maximum(extents[axis.index], 0) + (len(axis.offsets) - 1)
            starts[axis.index] = ops.maximum(-corner, 0)
            room = build.dim(stencil.array, number) - corner
            counts[axis.index] = ops.minimum(reach, room) - starts[axis.index]
    components = defaultdict(list)
    for term in stencil.terms:
        pairs = zip(stencil.axes, term.offsets, strict=True)
        components[tuple(offset for axis, offset in pairs if axis.index is None)].append(term)

    def element(*steps: Value) -> None:
        places = [step + starts[index] for index, step in enumerate(steps)]
        for terms in components.values():
            target = [
                (axis.base + offset).emit()
                if axis.index is None
                else places[axis.index] + corners[axis.index]
                for axis, offset in zip(stencil.axes, terms[0].offsets, strict=True)
            ]
            total = reduce(ops.add, [_fetch(term, stencil, buffers, places) for term in terms])
            fixed = [n for n, axis in enumerate(stencil.axes) if axis.index is None]
            exists = in_bounds(stencil.array, target, fixed)
            build.if_(exists, partial(build.add_to, stencil.array, target, total))

    build.parallel([counts[index] for index in range(len(extents))], element)


def _fetch(term: _Term, stencil: _Stencil, buffers: _Buffers, places: Sequence[Value]) -> Value:
    indices = list(places)
    for axis, offset in zip(stencil.axes, term.offsets, strict=True):
        if axis.index is not None:
            indices[axis.index] += axis.offsets[-1] - offset
    value = build.load(buffers[term.buffer], indices)
    for op in term.scaling:
        value = op.primitive(value, *op.operands[1:])
    return value
