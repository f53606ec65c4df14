"""Blocked, compensated summation for a float32 array that launch after launch adds to.

    loop t:                       ->    loop t:
        parallel i: g[k] += f(t, i)         parallel i: g[k] += f(t, i)
                                            flush if enough terms have come:
                                                parallel e: move g[e] to totals[e]
                                        if anything was moved: parallel e: g[e] += totals[e]

The loop does not read the array, so it cannot tell. Moving is due when the box that it adds to
has had 256 terms for each element, or sooner after a scatter, in which a few may have had all.

An argument is never emptied, since the call may be interrupted. If it is going to get that many
terms, they go to an array of zeros, which is added to it after the loop.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

from unspool.analysis.affine import Affine
from unspool.analysis.dependence import Dependences
from unspool.analysis.hot_additions import estimated_terms
from unspool.analysis.slices import Slices
from unspool.ir import build, nodes, ops
from unspool.ir.array_ops import Window, windows_of
from unspool.ir.core import FALSE, Block, Const, Function, Op, Value, emit
from unspool.ir.traverse import walk
from unspool.ir.types import F32, I64
from unspool.passes.editing import load_or_zero
from unspool.passes.loops.blocked_sums import compensated_add
from unspool.passes.memory.cells import Cell, CellRewriter

_ZERO, _ONE = build.i64(0), build.i64(1)
_FEW_LAUNCHES = 16
_UNKNOWN_TRIPS = 8
_SCATTERED_TERMS = 16  # For each element, between moves.

_Ends = Callable[[int], Sequence[Value] | None]  # Indices that enclose a launch's, by axis.


def block_array_sums(function: Function) -> Function:
    known = Dependences(function)
    arguments = {v for v in function.body.params if v.is_array and not v.array.gradient}
    # A replay must take the same branches.
    exact = Slices(function).affecting_control() if function.checkpointed else set()

    def summed_by(loop: nodes.Loop) -> Iterator[tuple[Value, bool]]:
        footprint = known.footprint(loop)
        kernels = [op for op in walk([loop]) if isinstance(op, nodes.Parallel | nodes.ArrayOp)]
        for array in dict.fromkeys(
            a for kernel in kernels for a in known.footprint(kernel).written
        ):
            type, roots = array.array, known.aliases.roots(array)
            if type.element is not F32 or type.strided or array in footprint.inside:
                continue
            if not (footprint.only_gains(array) and (type.gradient or exact.isdisjoint(roots))):
                continue
            is_argument = not (type.gradient or arguments.isdisjoint(roots))
            # After an error an argument must hold the terms so far.
            if not is_argument or (footprint.accesses[array] and _runs_unseen(loop)):
                yield array, is_argument

    loops = (op for op in walk(function.body.ops) if isinstance(op, nodes.Loop))
    summed: dict[Op, dict[Value, bool]] = {
        loop: dict(summed_by(loop)) for loop in loops if not _is_short(loop)
    }
    return _ArrayBlocker(summed, known).function(function) if any(summed.values()) else function


def _new_cell() -> Cell:
    return (Value(I64),)


def _is_short(loop: nodes.Loop) -> bool:
    return isinstance(loop.limit, Const) and bool(loop.limit.value <= _FEW_LAUNCHES)


def _runs_unseen(loop: nodes.Loop) -> bool:
    return not any(op.effects().is_observable for op in walk([loop]))


def _ends_of(window: Window, axis: int) -> list[Value]:
    """Emit its least and its greatest index along an axis."""
    reaches = [(n - 1) * step[axis] for n, step in zip(window.shape, window.steps, strict=True)]
    sides = (ops.minimum, ops.maximum)
    return [sum((side(reach, 0) for reach in reaches), window.origin[axis]) for side in sides]


class _TouchedAxis(NamedTuple):
    """One of the first two axes of an array, and the range of it that the latest terms fell in."""

    length: Value
    stride: Value
    begin: Cell
    end: Cell


@dataclass(frozen=True)
class _BlockedArray:
    given: Value
    stands_in: Value | None  # For an argument, whether another array takes its terms.
    flat: Value  # That which takes them.
    totals: Value  # It holds nothing until the first move.
    axes: Sequence[_TouchedAxis]
    # The keys of the values that the loop carries.
    terms: Cell  # About how many were added since the last move.
    moved: Cell

    @property
    def cells(self) -> list[Cell]:
        return [self.terms, self.moved, *(c for axis in self.axes for c in (axis.begin, axis.end))]


class _ArrayBlocker(CellRewriter):
    """`summed` has the arrays of each loop, and for each whether it may be an argument."""

    def __init__(self, summed: Mapping[Op, Mapping[Value, bool]], known: Dependences) -> None:
        super().__init__({})
        self.summed, self.known = summed, known
        self.blocked: dict[Value, _BlockedArray] = {}

    def rewrite(self, op: Op) -> Sequence[Value]:
        if isinstance(op, nodes.ArrayOp):
            self.copy(op)
            for array, window in zip(op.outputs, windows_of(op, self.__getitem__)[1], strict=True):
                if array in self.blocked:
                    terms = build.product(window.shape)
                    self.count(self.blocked[array], terms, partial(_ends_of, window), evenly=True)
            return ()
        if not isinstance(op, nodes.If | nodes.Repeat):
            return self.copy(op)
        summed = self.summed.get(op, {})
        opened = [array for array in summed if array not in self.blocked]
        for array in opened:
            assert isinstance(op, nodes.Loop)
            self.open(array, op, summed[array])
        added_to = {array for inner in walk([op]) for array in inner.effects().adds}
        arrays = {array: each for array, each in self.blocked.items() if array in added_to}
        if isinstance(op, nodes.Parallel):
            around, self.blocked = self.blocked, {}  # Nothing is counted inside a kernel.
            results = self.copy(op)
            self.blocked = around
            for array, each in arrays.items():
                terms = estimated_terms(op, array, _UNKNOWN_TRIPS, self.__getitem__)
                self.count(each, terms, partial(self.ends, op, array), self.known.owns(op, array))
            return results
        results = self.region(op, [cell for each in arrays.values() for cell in each.cells])
        for array in opened:
            self.close(array)
        return results

    def open(self, array: Value, loop: nodes.Loop, is_argument: bool) -> None:
        given, stands_in = self[array], None
        size = build.product(lengths := build.shape(given))
        if is_argument:
            terms = estimated_terms(loop, array, _UNKNOWN_TRIPS, self.__getitem__)
            stands_in = (terms > size * nodes.Flush.TRIPS) & (self[loop.limit] > nodes.Flush.TRIPS)
            (self.mapping[array],) = build.if_(
                stands_in,
                lambda: [build.retype(build.alloc(F32, lengths, zeroed=True), given.array)],
                lambda: [given],
            )
        flat, totals = build.reshape(self[array], [size]), build.alloc(F32, [size], name="totals")
        # Rows of a fixed length are short, so they are moved whole.
        rank = 2 if given.array.shape[1:2] == (None,) else min(len(lengths), 1)
        axes = [
            _TouchedAxis(lengths[k], build.product(lengths[k + 1 :]), _new_cell(), _new_cell())
            for k in range(rank)
        ]
        each = _BlockedArray(given, stands_in, flat, totals, axes, _new_cell(), _new_cell())
        self.blocked[array] = each
        empty = (end for axis in axes for end in (axis.length, _ZERO))
        self.contents.update(zip(each.cells, (_ZERO, FALSE, *empty), strict=True))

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

    def count(self, each: _BlockedArray, added: Value, ends: _Ends, evenly: bool) -> None:
        terms, moved = self.contents[each.terms] + added, self.contents[each.moved]
        ranges = [self.widened(axis, ends(k)) for k, axis in enumerate(each.axes)]
        # The box is `rows` runs of `run` elements, which start `pitch` apart.
        start, rows, run, pitch = _ZERO, _ONE, _ONE, _ZERO
        for k, (axis, (begin, end)) in enumerate(zip(each.axes, ranges, strict=True)):
            start, length = start + begin * axis.stride, ops.maximum(end - begin, 0)
            if k + 1 < len(ranges):
                rows, pitch = length, axis.stride
            else:
                run = length * axis.stride
        span, block = rows * run, nodes.Flush.TRIPS
        due = terms > (span * block if evenly else span * _SCATTERED_TERMS + block)
        if each.stands_in is not None:
            due &= each.stands_in
        # The first move takes the whole array, which gives every total a value.
        first, size = ops.select(moved, start, 0), build.dim(each.flat, 0)
        extents = [ops.select(moved, span, size)]
        if len(ranges) > 1:  # Whole rows are one run.
            has_gaps = moved & (run < pitch)
            extents = [ops.select(has_gaps, rows, 1), ops.select(has_gaps, run, extents[0])]

        def move(*indices: Value) -> None:
            e = first + build.flat_index(indices, [pitch] * len(indices))
            old = load_or_zero(moved, each.totals, [e])
            total, lost = compensated_add(old, build.load(each.flat, [e]))
            build.store(each.totals, [e], total)
            build.store(each.flat, [e], lost)

        arms = build.block((), lambda: build.parallel(extents, move)), Block((), (), ())
        emit(nodes.Flush(operands=(due,), blocks=arms))
        self.contents[each.terms], self.contents[each.moved] = (
            ops.select(due, 0, terms),
            moved | due,
        )
        for axis, (begin, end) in zip(each.axes, ranges, strict=True):
            self.contents[axis.begin] = ops.select(due, axis.length, begin)
            self.contents[axis.end] = ops.select(due, 0, end)

    def close(self, array: Value) -> None:
        each = self.blocked.pop(array)
        self.mapping[array], size = each.given, build.dim(each.flat, 0)

        def add(target: Value, terms: Value) -> None:
            build.parallel([size], lambda e: build.add_to(target, [e], build.load(terms, [e])))

        build.if_(self.contents[each.moved], lambda: add(each.flat, each.totals))
        if each.stands_in is not None:
            build.if_(each.stands_in, lambda: add(build.reshape(each.given, [size]), each.flat))
