"""Blocked, compensated summation for a float32 array that launch after launch adds to.

    loop t:                       ->    loop t:
        parallel i: g[k] += f(t, i)         parallel i: g[k] += f(t, i)
                                            flush if enough terms have come:
                                                parallel e: move g[e] to totals[e]
                                        if anything was moved: parallel e: g[e] += totals[e]

The loop does not read the array, so it cannot tell. Only the box round the latest additions is
moved, and never before it has had 16 terms for each element. It waits for 256 terms for each, or
256 launches, unless a scatter may have given them all to a few.

What this does not reach in time is sampled: see `analysis.hot_additions`. So is an argument, which
cannot be emptied here, since the call may be interrupted.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import NamedTuple

from unspool.analysis.affine import Affine
from unspool.analysis.dependence import Dependences
from unspool.analysis.hot_additions import estimated_terms
from unspool.analysis.replays import Replays
from unspool.ir import build, nodes, ops
from unspool.ir.array_ops import Window, windows_of
from unspool.ir.core import FALSE, Block, Const, Function, Op, Value, emit
from unspool.ir.traverse import definitions, walk
from unspool.ir.types import F32, I64, Array
from unspool.passes.editing import empty_sum
from unspool.passes.loops.blocked_sums import compensated_add
from unspool.passes.memory.cells import Cell, CellRewriter

_ZERO, _ONE = build.i64(0), build.i64(1)
_FEW_LAUNCHES = 16
_UNKNOWN_TRIPS = 8
_TERMS_PER_MOVE = 16  # The fewest, for each element of a box, that pay for moving it.
_SHORT_AXIS = 8

_Ends = Callable[[int], Sequence[Value] | None]  # Indices that enclose a launch's, by axis.


def block_array_sums(function: Function) -> Function:
    known = Dependences(function)
    arguments = {v for v in function.body.params if v.is_array and not v.array.gradient}
    replays = Replays(function, known)

    def summed_by(loop: nodes.Loop) -> Iterator[Value]:
        footprint = known.footprint(loop)
        kernels = [op for op in walk([loop]) if isinstance(op, nodes.Parallel | nodes.ArrayOp)]
        for array in dict.fromkeys(
            a for kernel in kernels for a in known.footprint(kernel).written
        ):
            type, roots = array.array, known.aliases.roots(array)
            if type.element is not F32 or type.strided or array in footprint.inside:
                continue
            if not (footprint.only_gains(array) and (type.gradient or arguments.isdisjoint(roots))):
                continue
            if not replays.must_repeat(loop, array) or replays.is_summed_whole(loop, array):
                yield array

    loops = (op for op in walk(function.body.ops) if isinstance(op, nodes.Loop))
    summed: dict[Op, list[Value]] = {
        loop: list(summed_by(loop)) for loop in loops if not _is_short(loop)
    }
    return _ArrayBlocker(summed, known).function(function) if any(summed.values()) else function


def _new_cell() -> Cell:
    return (Value(I64),)


def _is_short(loop: nodes.Loop) -> bool:
    return isinstance(loop.limit, Const) and bool(loop.limit.value <= _FEW_LAUNCHES)


def _boxed_axes(type: Array) -> int:
    """How many have a range in a box. The short ones after them are moved whole."""
    is_long = [n is None or n > _SHORT_AXIS for n in type.shape]
    return max((axis + 1 for axis in range(type.rank) if is_long[axis]), default=0)


def _fills_its_box(array: Value, steps: nodes.Loop, known: Dependences) -> bool:
    """Whether the additions of a loop all sweep much the same box, and leave few gaps in it."""
    footprint, inside, rank = known.footprint(steps), definitions([steps]), _boxed_axes(array.array)

    def sweep(index: Affine) -> Hashable | None:
        """Its fixed part and, for each counter, the factor and the count, but for literals."""
        parts: Counter[Hashable] = Counter()
        for atom, factor in index.terms.items():
            if atom not in footprint.inside:
                parts[atom] = factor
            elif isinstance(loop := inside[atom], nodes.Repeat) and atom in loop.counters:
                count = known.forms[loop.counts[loop.counters.index(atom)]]
                if not footprint.inside.isdisjoint(count.terms):
                    return None
                parts[factor, Affine(count.terms) if count.terms else count] += 1
            else:
                return None
        return frozenset(parts.items())

    places = [[known.forms[i] for i in op.indices[:rank]] for op in footprint.accesses[array]]
    for place in places:
        counters = [atom for index in place for atom in index.terms if atom in footprint.inside]
        if len(counters) > len(set(counters)):  # As on a diagonal.
            return False
    # The most elements that the box can have for each iteration.
    room = math.prod(n or 1 for n in array.array.shape[rank:])
    for indices in zip(*places, strict=True):
        sweeps, offsets = set(map(sweep, indices)), [index.offset for index in indices]
        if len(sweeps) > 1 or None in sweeps:
            return False
        strides = (abs(k) for atom, k in indices[0].terms.items() if atom in footprint.inside)
        room *= max(strides, default=1) + max(offsets) - min(offsets)
    return room <= _TERMS_PER_MOVE * len(places)


def _ends_of(window: Window, axis: int) -> list[Value]:
    """Emit its least and its greatest index along an axis."""
    reaches = [(n - 1) * step[axis] for n, step in zip(window.shape, window.steps, strict=True)]
    sides = (ops.minimum, ops.maximum)
    return [sum((side(reach, 0) for reach in reaches), window.origin[axis]) for side in sides]


class _TouchedAxis(NamedTuple):
    """An axis of an array, and the range of it that the latest terms fell in."""

    length: Value
    stride: Value
    begin: Cell
    end: Cell


@dataclass(frozen=True)
class _Box:
    """Where the terms have fallen since it was last moved. The loop carries its cells."""

    axes: Sequence[_TouchedAxis]
    period: int  # In launches, or in terms for each element.
    in_time: bool
    terms: Cell = field(default_factory=_new_cell)  # About how many.
    launches: Cell = field(default_factory=_new_cell)

    @property
    def empty(self) -> dict[Cell, Value]:
        """The contents of its cells after a move."""
        begins = {axis.begin: axis.length for axis in self.axes}
        ends = (axis.end for axis in self.axes)
        return begins | dict.fromkeys((self.terms, self.launches, *ends), _ZERO)


@dataclass(frozen=True)
class _BlockedArray:
    flat: Value
    totals: Value  # It holds nothing until the first move.
    boxes: Mapping[Op | None, _Box]  # One for each array operation, and one for all the kernels.
    moved: Cell = field(default_factory=_new_cell)

    @property
    def cells(self) -> list[Cell]:
        return [self.moved, *(cell for box in self.boxes.values() for cell in box.empty)]


def _move(
    each: _BlockedArray,
    axes: Sequence[_TouchedAxis],
    ranges: Sequence[tuple[Value, Value]],
    row: Value,
    moved: Value,
) -> None:
    """Emit the kernel. The first move takes the whole array, which gives every total a value."""
    first: Value = _ZERO
    lengths = []
    for axis, (begin, end) in zip(axes, ranges, strict=True):
        first += ops.select(moved, begin * axis.stride, 0)
        lengths.append(ops.select(moved, ops.maximum(end - begin, 0), axis.length))
    *extents, run = lengths or [_ONE]
    run *= row
    for k in reversed(range(len(extents))):  # Whole rows are one run.
        is_whole = ops.eq(run, axes[k].stride)
        run *= ops.select(is_whole, extents[k], 1)
        extents[k] = ops.select(is_whole, 1, extents[k])

    def move(*indices: Value) -> None:
        rows = (k * axis.stride for k, axis in zip(indices[:-1], axes, strict=False))
        e = sum(rows, first) + indices[-1]
        (old,) = build.if_(
            moved, lambda: [build.load(each.totals, [e])], lambda: [empty_sum(each.flat)]
        )
        total, lost = compensated_add(old, build.load(each.flat, [e]))
        build.store(each.totals, [e], total)
        build.store(each.flat, [e], lost)

    build.parallel([*extents, run], move)


class _ArrayBlocker(CellRewriter):
    """`summed` has the arrays of each loop."""

    def __init__(self, summed: Mapping[Op, Sequence[Value]], known: Dependences) -> None:
        super().__init__({})
        self.summed, self.known = summed, known
        self.blocked: dict[Value, _BlockedArray] = {}

    def rewrite(self, op: Op) -> Sequence[Value]:
        if isinstance(op, nodes.ArrayOp):
            self.copy(op)
            for array, window in zip(op.outputs, windows_of(op, self.__getitem__)[1], strict=True):
                if array in self.blocked:
                    each, terms = self.blocked[array], build.product(window.shape)
                    self.count(each, each.boxes[op], terms, partial(_ends_of, window), evenly=True)
            return ()
        if not isinstance(op, nodes.If | nodes.Repeat):
            return self.copy(op)
        opened = [array for array in self.summed.get(op, ()) if array not in self.blocked]
        for array in opened:
            assert isinstance(op, nodes.Loop)
            self.open(array, op)
        added_to = {array for inner in walk([op]) for array in inner.effects().adds}
        arrays = {array: each for array, each in self.blocked.items() if array in added_to}
        if isinstance(op, nodes.Parallel):
            around, self.blocked = self.blocked, {}  # Nothing is counted inside a kernel.
            results = self.copy(op)
            self.blocked = around
            for array, each in arrays.items():
                terms = estimated_terms(op, array, _UNKNOWN_TRIPS, self.__getitem__)
                ends, evenly = partial(self.ends, op, array), self.known.owns(op, array)
                self.count(each, each.boxes[None], terms, ends, evenly)
            return results
        results = self.region(op, [cell for each in arrays.values() for cell in each.cells])
        for array in opened:
            self.close(array)
        return results

    def open(self, array: Value, loop: nodes.Loop) -> None:
        # The lengths of a view that was hoisted have yet to be checked.
        lengths, whole = build.shape(self[array]), self[self.known.aliases.underlying(array)]
        size = build.product(build.shape(whole))
        flat, totals = build.reshape(self[array], [size]), build.alloc(F32, [size], name="totals")

        def box(period: int, in_time: bool) -> _Box:
            axes = [
                _TouchedAxis(lengths[k], build.product(lengths[k + 1 :]), _new_cell(), _new_cell())
                for k in range(_boxed_axes(array.array))
            ]
            self.contents.update((made := _Box(axes, period, in_time)).empty)
            return made

        products = [
            op for op in walk([loop]) if isinstance(op, nodes.ArrayOp) and array in op.outputs
        ]
        # Their windows may coincide, and an element then gets the terms of all of them.
        period = max(nodes.Flush.TRIPS // max(len(products), 1), _TERMS_PER_MOVE)
        boxes: dict[Op | None, _Box] = {op: box(period, False) for op in products}
        if self.known.footprint(loop).accesses[array]:
            boxes[None] = box(nodes.Flush.TRIPS, _fills_its_box(array, loop, self.known))
        self.blocked[array] = each = _BlockedArray(flat, totals, boxes)
        self.contents[each.moved] = FALSE

    def ends(self, kernel: nodes.Parallel, array: Value, axis: int) -> list[Value] | None:
        """Emit indices that enclose those of its additions along an axis, if those are affine."""
        footprint, forms = self.known.footprint(kernel), self.known.forms
        loops = (op for op in walk([kernel]) if isinstance(op, nodes.Repeat))
        counts = {k: n for op in loops for k, n in zip(op.counters, op.counts, strict=True)}
        ends = []
        for access in footprint.accesses[array]:
            low = high = forms[access.indices[axis]]
            for counter in [atom for atom in low.terms if atom in counts]:
                factor, last = low.factor(counter), forms[counts[counter]] - 1
                low = low.without(counter) + last * min(factor, 0)
                high = high.without(counter) + last * max(factor, 0)
            ends += [low, high]
        if not ends or any(atom in footprint.inside for end in ends for atom in end.terms):
            return None
        renamed = (Affine({self[v]: k for v, k in end.terms.items()}, end.offset) for end in ends)
        return [end.emit() for end in dict.fromkeys(renamed)]

    def widened(self, axis: _TouchedAxis, ends: Sequence[Value] | None) -> tuple[Value, Value]:
        if ends is None:
            return _ZERO, axis.length
        begin = reduce(ops.minimum, ends, self.contents[axis.begin])
        end = ops.maximum(reduce(ops.maximum, ends) + 1, self.contents[axis.end])
        return ops.maximum(begin, 0), ops.minimum(end, axis.length)

    def count(
        self, each: _BlockedArray, box: _Box, added: Value, ends: _Ends, evenly: bool
    ) -> None:
        terms, launches = self.contents[box.terms] + added, self.contents[box.launches] + 1
        ranges = [self.widened(axis, ends(k)) for k, axis in enumerate(box.axes)]
        row = box.axes[-1].stride if box.axes else build.dim(each.flat, 0)
        span = build.product([*(ops.maximum(end - begin, 0) for begin, end in ranges), row])
        due = terms > span * _TERMS_PER_MOVE + nodes.Flush.TRIPS
        if evenly:
            due = (due & (launches >= box.period)) | (terms > span * box.period)
        moved = self.contents[each.moved]
        move = build.block((), partial(_move, each, box.axes, ranges, row, moved))
        emit(nodes.Flush(operands=(due,), blocks=(move, Block((), (), ())), in_time=box.in_time))
        so_far = {box.terms: terms, box.launches: launches}
        for axis, (begin, end) in zip(box.axes, ranges, strict=True):
            so_far |= {axis.begin: begin, axis.end: end}
        self.contents.update({c: ops.select(due, v, so_far[c]) for c, v in box.empty.items()})
        self.contents[each.moved] = moved | due

    def close(self, array: Value) -> None:
        each = self.blocked.pop(array)

        def add(e: Value) -> None:
            build.add_to(each.flat, [e], build.load(each.totals, [e]))

        size = build.dim(each.flat, 0)
        build.if_(self.contents[each.moved], lambda: build.parallel([size], add))
