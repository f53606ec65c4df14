"""Which arrays need privatisation, since several iterations add to them, and over what region."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from unspool.analysis.affine import Affine, before_wrapping
from unspool.analysis.dependence import separates
from unspool.backends.cpu.schedule.facts import Nest
from unspool.ir import nodes
from unspool.ir.core import Const, Op, Value
from unspool.ir.types import F32

_MOST_RANGES = 8


@dataclass(frozen=True)
class Band:
    """On some axis, each addition lands within a fixed distance of a multiple of the outer index.

    That distance is `literals`, plus the trips of each of `loops` times its factor. If there is a
    `period`, the axis wraps round at that length.
    """

    slope: int
    literals: int
    loops: Sequence[tuple[Value, int]]
    period: Value | None


@dataclass(frozen=True)
class IndexRange:
    """The indices `base + literal + sum(k * factor)`, for each `k` below its loop's count."""

    base: Affine
    literals: range
    loops: Sequence[tuple[Value, int]]


@dataclass(frozen=True, eq=False)
class SharedArray:
    array: Value
    additions: Sequence[nodes.Access]
    others: Sequence[nodes.Access]  # Loads and stores, each of an iteration's own element.
    prefix: Sequence[Value]  # Leading indices that are the same for all additions.
    window: Sequence[IndexRange]  # If any, all that they reach of the axis after those.
    band: Band | None
    can_wait: bool  # Nothing in the kernel looks at the array, so terms may arrive late.


def shared_arrays(nest: Nest, outer: Value) -> list[SharedArray]:
    """`outer` is the index that changes most slowly."""
    found = []
    for array, accesses in nest.accesses.items():
        additions = [op for op in accesses if isinstance(op, nodes.AddTo)]
        others = [op for op in accesses if not isinstance(op, nodes.AddTo)]
        plain = all(op.array is array for op in accesses)
        indices, forms = nest.loop.body.params, nest.facts.forms
        if additions and not (plain and separates(indices, accesses, nest.inside, forms)):
            prefix = _prefix(nest, additions, others) if plain else ()
            band = _band(nest, additions, outer) if plain else None
            can_wait = not others and not nest.twins(array)
            window = _window(nest, additions, len(prefix)) if plain and can_wait else ()
            found.append(SharedArray(array, additions, others, prefix, window, band, can_wait))
    return found


def bursts(nest: Nest, order: Sequence[int], shared: Sequence[SharedArray]) -> list[Op]:
    """The float32 additions like `g[i] += v` in `parallel((n, m))`, with `order` the axes' order.

    An element gets all its terms in one stretch of the loop, so no draining comes often enough.
    """
    counters, counts = ([v[axis] for axis in order] for v in (nest.loop.counters, nest.loop.counts))
    is_long = [not isinstance(n, Const) or n.value > nodes.Flush.TRIPS for n in counts]

    def comes_in_bursts(op: nodes.Access) -> bool:
        written = (before_wrapping(index, nest.inside)[0] for index in op.indices)
        atoms = {atom for index in written for atom in nest.facts.forms[index].terms}
        first = next((k for k, counter in enumerate(counters) if counter in atoms), len(counters))
        return any(is_long[k] and counters[k] not in atoms for k in range(first, len(counters)))

    return [op for op in _float32_sums(shared) if comes_in_bursts(op)]


def overlaps(nest: Nest, shared: Sequence[SharedArray]) -> dict[Op, list[list[Value]]]:
    """The float32 additions like `g[i + j] += v`, with the counts of the loops that share an axis.

    An element may get a term for each trip of all of them but the longest, all in one stretch.
    """
    loops = (op for op in (nest.loop, *nest.ops) if isinstance(op, nodes.Repeat))
    counts = {k: n for loop in loops for k, n in zip(loop.counters, loop.counts, strict=True)}

    def shared_axes(op: nodes.Access) -> list[list[Value]]:
        written = (before_wrapping(index, nest.inside)[0] for index in op.indices)
        axes = [[k for k in nest.facts.forms[index].terms if k in counts] for index in written]
        pinned = {axis[0] for axis in axes if len(axis) == 1}
        free = ([counts[k] for k in axis if k not in pinned] for axis in axes)
        return [axis for axis in free if len(axis) > 1]

    def may_be_deep(axes: list[list[Value]]) -> bool:
        most = ([n.value if isinstance(n, Const) else math.inf for n in axis] for axis in axes)
        return math.prod(n for axis in most for n in sorted(axis)[:-1]) > nodes.Flush.TRIPS

    found = {op: shared_axes(op) for op in _float32_sums(shared) if op not in nest.facts.hot}
    return {op: axes for op, axes in found.items() if may_be_deep(axes)}


def _float32_sums(shared: Sequence[SharedArray]) -> list[nodes.Access]:
    summed = (each for each in shared if each.can_wait and each.array.array.element is F32)
    return [op for each in summed for op in each.additions]


def _prefix(
    nest: Nest, additions: Sequence[nodes.Access], others: Sequence[nodes.Access]
) -> Sequence[Value]:
    forms, first = nest.facts.forms, additions[0].indices
    for axis, index in enumerate(first):
        same = all(forms[op.indices[axis]] == forms[index] for op in additions)
        if not same or not all(nest.invariant(op.indices[axis]) for op in (*additions, *others)):
            return first[:axis]
    return first


def _window(nest: Nest, additions: Sequence[nodes.Access], axis: int) -> Sequence[IndexRange]:
    """For a kernel that uses a slice, as one layer of a model does of a vector of parameters."""
    if axis == len(additions[0].indices):
        return ()
    offsets = defaultdict(list)
    for op in additions:
        index = op.indices[axis]
        if not nest.invariant(index):
            index, _ = before_wrapping(index, nest.inside, modulo=False)
        form, loops = nest.facts.forms[index], []
        for atom, factor in form.terms.items():
            loop = nest.inside.get(atom)
            if isinstance(loop, nodes.Loop) and atom is loop.counter and nest.invariant(loop.limit):
                loops.append((loop.limit, factor))
                form = form.without(atom)
            elif atom in nest.loop.counters:
                loops.append((nest.loop.counts[nest.loop.counters.index(atom)], factor))
                form = form.without(atom)
            elif not nest.invariant(atom):
                return ()
        if any(factor < 0 for _, factor in loops):
            return ()
        offsets[Affine(form.terms), tuple(loops)].append(form.offset)
    found = offsets.items() if len(offsets) <= _MOST_RANGES else ()
    return [IndexRange(base, range(min(ks), max(ks) + 1), loops) for (base, loops), ks in found]


def _band(nest: Nest, additions: Sequence[nodes.Access], outer: Value) -> Band | None:
    columns = zip(*(op.indices for op in additions), strict=True)
    return next((band for column in columns if (band := _band_of(nest, column, outer))), None)


def _band_of(nest: Nest, column: Sequence[Value], outer: Value) -> Band | None:
    forms = nest.facts.forms
    periods: dict[Affine, Value] = {}
    fixed_parts, literals, loops = set(), [], {}
    for position, period in (before_wrapping(index, nest.inside) for index in column):
        if period is not None:
            periods[forms[period]] = period
        form = forms[position]
        for atom, factor in form.terms.items():
            loop = nest.inside.get(atom)
            if isinstance(loop, nodes.Loop) and atom is loop.counter and nest.invariant(loop.limit):
                loops[atom, factor] = (loop.limit, abs(factor))
                form = form.without(atom)
            elif atom is not outer and not nest.invariant(atom):
                return None
        fixed_parts.add(Affine(form.terms))
        literals.append(form.offset)
    if len(fixed_parts) > 1 or len(periods) > 1 or not all(map(nest.invariant, periods.values())):
        return None
    slope, period = abs(fixed_parts.pop().factor(outer)), next(iter(periods.values()), None)
    spread = max(literals) - min(literals)
    return Band(slope, spread, list(loops.values()), period) if slope and spread < 2**31 else None
