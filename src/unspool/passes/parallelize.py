"""Finding the serial loops whose trips are independent."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property

from unspool.analysis.affine import Affines
from unspool.analysis.aliases import Aliases
from unspool.analysis.dependence import Footprint, only_adds, scattered_accesses
from unspool.analysis.flows import Flows
from unspool.analysis.sums import is_sum
from unspool.ir import build, nodes, ops
from unspool.ir.core import FALSE, Const, Function, Op, Value, emit_all, is_const
from unspool.ir.traverse import Rewriter, walk
from unspool.passes.cells import empty_sum
from unspool.passes.editing import edit, noted

_FEWEST_TRIPS = 16  # A shorter loop cannot fill the lanes of a vector.
_ORDERED = (
    *(nodes.Print, nodes.Parallel, nodes.Push, nodes.Pop),
    *(nodes.HistoryUsed, nodes.HistoryBudget, nodes.Lockstep),
)


def parallelize_host_loops(function: Function) -> Function:
    """loop(n, s) i: y[i] = f(x[i]); s + y[i]   ->   parallel(n, add s) i: y[i] = f(x[i]); y[i]

    A loop that can raise stays serial, so that its first error stays the first. So does a loop in
    a serial nest that launches nothing else, since a launch for each outer trip would not pay.
    """
    analysis = _Analysis(function)
    chosen = {loop.counter: loop for loop in analysis.host_candidates(function.body.ops)}

    def change(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, nodes.Loop) or op.counter not in chosen:
            return None
        sums = [(ops.add, carry.init) for carry in op.carries]
        results = build.parallel([op.limit], lambda k: _one_trip(Rewriter(), op, k), sums)
        return [ops.maximum(op.limit, 0), *results]

    text = "the trips of this loop are independent, so it runs in parallel"
    return noted(edit(function, change), [(loop.location, text) for loop in chosen.values()])


def collapse_nests(function: Function) -> Function:
    """parallel(h) y: loop(w) x: b[y, x] = f(a[y, x])   ->   parallel(h, w) y, x: ...

    Back ends lay lanes along the last index, so this is done where it makes more accesses
    contiguous. It also lets differentiation treat each element as an iteration of its own.
    """
    analysis = _Analysis(function)
    notes = []

    def change(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, nodes.Parallel) or not (inner := analysis.collapsible(op)):
            return None
        notes.append((inner.location, "this loop is merged into the parallel loop around it"))
        return _collapse(op, inner)

    collapsed = edit(function, change)
    return collapse_nests(noted(collapsed, notes)) if notes else function


def _one_trip(copier: Rewriter, loop: nodes.Loop, k: Value) -> Sequence[Value]:
    """Emit trip `k` alone, and give what it adds to each running sum."""
    return copier.inline(loop.body, [k, *map(empty_sum, loop.body.params[1:])])[1:]


def _split_prefix(outer: nodes.Parallel) -> tuple[list[Op], list[Op]]:
    """What precedes the inner loop: the part that all iterations share, and the rest."""
    shared, own = [], []
    varying = set(outer.body.params)
    for op in outer.body.ops[:-1]:
        if op.pure and varying.isdisjoint(op.operands):
            shared.append(op)
        else:
            own.append(op)
            varying.update(op.results)
    return shared, own


def _collapse(outer: nodes.Parallel, inner: nodes.Loop) -> Sequence[Value]:
    shared, own = _split_prefix(outer)

    def body(*indices: Value) -> Sequence[Value]:
        copier = Rewriter(dict(zip(outer.body.params, indices[:-1], strict=True)))
        copier.run(own)
        copier.bind(inner.results[1:], _one_trip(copier, inner, indices[-1]))
        return copier.map(outer.body.yields)

    emit_all(shared)
    reductions = list(zip(outer.reductions, outer.inits, strict=True))
    return build.parallel([*outer.extents, inner.limit], body, reductions)


class _Analysis:
    def __init__(self, function: Function) -> None:
        self.function = function

    @cached_property
    def aliases(self) -> Aliases:
        return Aliases(self.function)

    @cached_property
    def forms(self) -> Affines:
        return Affines(self.function)

    @cached_property
    def decisive(self) -> set[Hashable]:
        return Flows(self.function).decisive()

    def host_candidates(self, block: Sequence[Op]) -> list[nodes.Loop]:
        found = []
        for op in block:
            if isinstance(op, nodes.Loop) and self.suits_a_kernel(op):
                found.append(op)
            elif isinstance(op, nodes.If) or (isinstance(op, nodes.Loop) and _launches(op)):
                found += [loop for inner in op.blocks for loop in self.host_candidates(inner.ops)]
        return found

    def suits_a_kernel(self, loop: nodes.Loop) -> bool:
        if not _carries_only_sums(loop):
            return False
        footprint = Footprint(loop, self.aliases)
        for op in walk([loop]):
            merges_arrays = bool(op.blocks) and any(result.is_array for result in op.results)
            own_lengths = isinstance(op, nodes.Alloc) and not footprint.inside.isdisjoint(
                op.operands
            )
            if merges_arrays or own_lengths or isinstance(op, nodes.Check | nodes.Index):
                return False
        if self.shared_writes(loop, footprint):
            return False
        return not any(sum.scalar.is_float and sum in self.decisive for sum in loop.results)

    def shared_writes(self, loop: nodes.Loop, footprint: Footprint) -> list[Value]:
        """The arrays of which one trip may write an element that another touches."""
        return [
            array
            for array in footprint.written
            if not self.aliases.roots(array) <= footprint.inside
            and not footprint.owns(array, [loop.counter], self.forms)
        ]

    def collapsible(self, outer: nodes.Parallel) -> nodes.Loop | None:
        inner = outer.body.ops[-1] if outer.body.ops else None
        if not isinstance(inner, nodes.Loop) or not _carries_only_sums(inner):
            return None
        kernel = Footprint(outer, self.aliases)
        shared, own = _split_prefix(outer)
        repeatable = all(
            op.pure or (isinstance(op, nodes.Load) and not kernel.may_write(op.array)) for op in own
        )
        rectangular = inner.limit not in kernel.inside or any(
            inner.limit in op.results for op in shared
        )
        sums = {carry.result for carry in inner.carries if is_const(carry.init, 0)}
        sums_pass_through = sums.issuperset(outer.body.yields) and set(outer.reductions) <= {
            ops.add
        }
        if not (repeatable and rectangular and sums_pass_through):
            return None
        for array in self.shared_writes(inner, Footprint(inner, self.aliases)):
            reduced = only_adds(kernel.accesses[array]) and kernel.is_only_route_to(array)
            if not reduced or kernel.owns(array, outer.body.params, self.forms):
                return None
        lanes = inner.counter, outer.body.params[-1]
        merged, as_it_is = (len(scattered_accesses(outer, lane, self.forms)) for lane in lanes)
        return inner if merged < as_it_is else None


def _launches(op: Op) -> bool:
    return any(isinstance(inner, nodes.Parallel) for inner in walk([op]))


def _carries_only_sums(loop: nodes.Loop) -> bool:
    short = isinstance(loop.limit, Const) and loop.limit.value < _FEWEST_TRIPS
    if short or loop.stop is not FALSE or loop.descending:
        return False
    numbers = all(not v.is_array and v.scalar.kind != "b" for v in loop.results)
    if not numbers or any(isinstance(op, _ORDERED) for op in walk(loop.body.ops)):
        return False
    return all(is_sum(loop, carry) for carry in loop.carries)
