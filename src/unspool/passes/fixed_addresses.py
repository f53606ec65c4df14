"""Promotion of the elements that a loop updates again and again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from unspool.analysis.affine import Affines
from unspool.analysis.aliases import Aliases
from unspool.analysis.dependence import Footprint, apart, only_adds
from unspool.ir import build, nodes
from unspool.ir.core import Block, Function, Op, Value
from unspool.ir.traverse import walk
from unspool.passes.cells import Cell, CellRewriter, cell_of, empty_sum
from unspool.passes.editing import in_bounds, load_or_zero

_MOST_CELLS = 32  # For one array in one loop.


def carry_fixed_addresses(function: Function) -> Function:
    """Keep an element in a carried value while a loop updates it, and write it once afterwards.

    loop k: x[i] *= w[k]          ->   x[i] = loop(v = x[i]) k: v * w[k]
    parallel i: g[0] += f(i)      ->   g[0] += parallel i: sum of f(i)

    Beside saving memory traffic, this lets a long loop in a kernel be checkpointed.
    """
    planner = _Planner(function)
    planner.visit(function.body, None)
    return _Promoter(planner).function(function) if planner.promoted else function


@dataclass(frozen=True)
class _Promotion:
    cell: Cell
    is_sum: bool  # The loop only adds to it, so its old value is not needed.
    needs_a_trip: bool  # Unless the loop runs, the element may be another iteration's.


class _Planner:
    def __init__(self, function: Function) -> None:
        self.aliases = Aliases(function)
        self.forms = Affines(function)
        self.promoted: dict[Op, Cell] = {}
        self.plans: dict[Op, list[_Promotion]] = defaultdict(list)
        self.footprints: dict[Op, Footprint] = {}

    def visit(self, block: Block, kernel: nodes.Parallel | None) -> None:
        for op in block.ops:
            if isinstance(op, nodes.Repeat):
                footprint = self.footprints[op] = Footprint(op, self.aliases)
                for array in footprint.written:
                    if array not in footprint.inside:
                        self.plan(op, array, kernel)
            for inner in op.blocks:
                self.visit(inner, op if isinstance(op, nodes.Parallel) else kernel)

    def fixed_cells(self, loop: Op, array: Value) -> Iterator[tuple[Cell, list[nodes.Access]]]:
        footprint = self.footprints[loop]
        groups: dict[Cell, list[nodes.Access]] = defaultdict(list)
        for access in footprint.accesses.get(array, ()):
            if access not in self.promoted and footprint.inside.isdisjoint(access.indices):
                groups[cell_of(access)].append(access)
        if 0 < len(groups) <= _MOST_CELLS and footprint.is_only_route_to(array):
            yield from groups.items()

    def plan(self, loop: nodes.Repeat, array: Value, kernel: nodes.Parallel | None) -> None:
        for cell, group in self.fixed_cells(loop, array):
            writes = [access for access in group if isinstance(access, nodes.Write)]
            rivals = [
                access
                for access in self.footprints[loop].accesses[array]
                if cell_of(access) != cell and not apart(access.indices, cell[1:], self.forms)
            ]
            in_kernels = set(_inside_kernels(loop)).intersection(writes)
            reorderable = array.array.gradient or bool(in_kernels) or self.is_shared(array, kernel)
            is_sum = reorderable and only_adds(group + rivals)
            if not writes or (not is_sum and (rivals or in_kernels)):
                continue
            needs_a_trip = not self.is_ours(array, kernel)
            claims = [write for write in writes if is_sum or isinstance(write, nodes.Store)]
            if not needs_a_trip or not set(claims).isdisjoint(loop.body.ops):
                self.plans[loop].append(_Promotion(cell, is_sum, needs_a_trip))
                self.promoted.update(dict.fromkeys(group, cell))

    def is_shared(self, array: Value, kernel: nodes.Parallel | None) -> bool:
        return (
            kernel is not None and not self.aliases.roots(array) <= self.footprints[kernel].inside
        )

    def is_ours(self, array: Value, kernel: nodes.Parallel | None) -> bool:
        """Whether an access that the program would not have made can do no harm."""
        if kernel is None or not self.is_shared(array, kernel):
            return True
        footprint = self.footprints[kernel]
        if only_adds(footprint.accesses[array]) and footprint.is_only_route_to(array):
            return True
        return footprint.owns(array, kernel.body.params, self.forms)


def _inside_kernels(loop: Op) -> Iterator[Op]:
    return walk(op for op in walk([loop]) if isinstance(op, nodes.Parallel))


class _Promoter(CellRewriter):
    def __init__(self, planner: _Planner) -> None:
        super().__init__(planner.promoted)
        self.plans = planner.plans

    def rewrite(self, op: Op) -> Sequence[Value]:
        plans = self.plans.get(op, ())
        guards = [self.open(plan, op) for plan in plans]
        results = super().rewrite(op)
        for plan, guard in zip(plans, guards, strict=True):
            self.close(plan, guard)
        return results

    def open(self, plan: _Promotion, loop: Op) -> Value:
        array, *indices = self.map(plan.cell)
        guard = in_bounds(array, indices)
        if plan.needs_a_trip:
            guard = guard & (self[loop.operands[0]] > 0)
        old = empty_sum(array) if plan.is_sum else load_or_zero(guard, array, indices)
        self.contents[plan.cell] = old
        return guard

    def close(self, plan: _Promotion, guard: Value) -> None:
        array, *indices = self.map(plan.cell)
        write = build.add_to if plan.is_sum else build.store
        final = self.contents.pop(plan.cell)
        build.if_(guard, lambda: write(array, indices, final))
