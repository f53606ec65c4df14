"""Loop splitting for checkpoints, so that a short run of an inner loop copies no long array.

    loop: body   ->   loop, until its tape is a share of the arrays: body
                      if trips are left: loop: body

A loop is checkpointed from a copy of the arrays that it reads and that are overwritten later. For
each row of a sparse sweep, that would take quadratic time. The first part is taped instead, so
the second only starts once the work has paid for its copy. Where the two meet changes no value.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from unspool.ad.reverse import schedule, state, tape_sizes
from unspool.analysis.aliases import Aliases
from unspool.analysis.effects import touched
from unspool.analysis.overwrites import Overwrites
from unspool.analysis.single_assignment import single_assignment_arrays
from unspool.ir import build, nodes, ops
from unspool.ir.core import Apply, Block, Function, Op, Value, emit
from unspool.ir.traverse import Rewriter, definitions, edited, walk

_COPY_PER_TAPE = 4  # Bytes that may be copied, for each that the first part has taped.
_FEW_BYTES = 2048  # Arrays that are known to be this small are not worth a second loop.


class SplitFunction(NamedTuple):
    function: Function
    taped: Collection[Value] = ()  # The counters of the loops that must not be checkpointed.
    assigned_once: Collection[Value] = ()  # Found before, since a split loop would hide them.


def split_inner_loops(function: Function, active: set[Value], in_kernel: bool) -> SplitFunction:
    splitter = _LoopSplitter(function, active, in_kernel)
    split = splitter.function(function) if splitter.copied else function
    return SplitFunction(split, splitter.taped, splitter.assigned_once)


def loops_to_split(function: Function, active: set[Value], in_kernel: bool) -> Collection[Op]:
    return _LoopSplitter(function, active, in_kernel).copied


def _loops(block: Block) -> list[nodes.Loop]:
    return [op for op in walk(block.ops) if isinstance(op, nodes.Loop)]


class _LoopSplitter(Rewriter):
    def __init__(self, function: Function, active: set[Value], in_kernel: bool) -> None:
        super().__init__()
        self.active = active
        self.aliases, self.definitions = Aliases(function), definitions(function.body.ops)
        self.assigned_once = set(() if in_kernel else single_assignment_arrays(function))
        self.taped: set[Value] = set()
        self.copied: dict[Op, list[Value]] = {}  # By each start of each loop that is to be split.
        self.scan_scope(function.body, function.body if in_kernel else None)

    def scan_scope(self, scope: Block, kernel: Block | None) -> None:
        overwrites = Overwrites(scope.ops, self.aliases, self.assigned_once)
        self.scan(scope, overwrites, None, kernel)

    def scan(
        self, block: Block, overwrites: Overwrites, outer: nodes.Loop | None, kernel: Block | None
    ) -> None:
        for op in block.ops:
            if isinstance(op, nodes.Parallel):
                if _loops(op.body):
                    self.scan_scope(op.body, op.body)
            elif isinstance(op, nodes.If):
                for arm in op.blocks:
                    self.scan(arm, overwrites, outer, kernel)
            elif isinstance(op, nodes.Loop) and self.is_reversed(op):
                stale = [a for a in touched([op], nodes.Load) if overwrites.since(op, a)]
                if tape_sizes.sweeps_over(op, stale):
                    self.taped.update(each.counter for each in _loops(op.body))
                    continue
                copied = stale + [op.carries[k].init for k in state.regrown(op, self.aliases)]
                if self.can_wind_back(stale, kernel) and self.is_unpaid(copied, block, op, outer):
                    self.copied[op] = list(dict.fromkeys(copied))
                inside = overwrites
                if outer is None and kernel is None:  # A rerun of it starts from a copy.
                    inside = Overwrites([op], self.aliases, self.assigned_once)
                self.scan(op.body, inside, op, kernel)

    def is_reversed(self, loop: nodes.Loop) -> bool:
        """A descending loop belongs to an inner derivative, whose rules stand in for it."""
        changed = [*loop.results, *touched([loop], nodes.Write)]
        return not loop.descending and not self.active.isdisjoint(changed)

    def can_wind_back(self, arrays: Sequence[Value], kernel: Block | None) -> bool:
        return kernel is None or all(self.is_made_in(kernel, array) for array in arrays)

    def is_made_in(self, block: Block, array: Value) -> bool:
        made = {result for op in walk(block.ops) for result in op.results}
        return self.aliases.roots(array) <= made

    def is_unpaid(
        self, arrays: Sequence[Value], block: Block, loop: nodes.Loop, outer: nodes.Loop | None
    ) -> bool:
        """Whether a copy at each start of `loop` may cost more than making the arrays did."""
        empty = state.empty_stacks(block, loop)
        return any(
            state.is_stack(self.definitions.get(array))
            or (outer is not None and not self.is_made_in(outer.body, array))
            for array in arrays
            if array not in empty and not tape_sizes.is_within(array, _FEW_BYTES)
        )

    def bind(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        super().bind(old, new)
        for marked in (self.assigned_once, self.taped):
            marked.update([copy for value, copy in zip(old, new, strict=True) if value in marked])

    def rewrite(self, op: Op) -> Sequence[Value]:
        if not isinstance(op, nodes.Loop) or op not in self.copied:
            return self.copy(op)
        limit, zero = self[op.limit], build.i64(0)
        ceiling = schedule.history_used()
        ceiling += tape_sizes.total_bytes(self.map(self.copied[op])) // _COPY_PER_TAPE

        def taped_trip(k: Value, *carried: Value) -> list[Value]:
            self.taped.add(k)
            stop, *updated = self.inline(op.body, [k, *carried[:-1]])
            is_full = schedule.history_exceeds(ceiling)
            return [stop | is_full, *updated, ops.select(is_full & ~stop, limit - k - 1, 0)]

        def part(operands: Sequence[Value], body: Block) -> Sequence[Value]:
            results = build.fresh(body.params)
            return emit(replace(op, operands=(*operands,), blocks=(body,), results=results)).results

        first = build.block(build.fresh([*op.body.params, zero]), taped_trip)
        done, *carried, left = part([*self.map(op.operands), zero], first)

        def later_trip(k: Value, *carried: Value) -> Sequence[Value]:
            return self.inline(op.body, [done + k, *carried])

        def rest() -> list[Value]:
            second = build.block(build.fresh(op.body.params), later_trip)
            trips, *results = part([left, *carried], second)
            return [done + trips, *results]

        return build.if_(left > 0, rest, lambda: [done, *carried])


def rejoin_untaped_loops(function: Function) -> Function:
    """In a copy of a split loop that tapes nothing, let the first part make all the trips."""
    used = {op.result for op in walk(function.body.ops) if isinstance(op, nodes.HistoryUsed)}

    def never_full(op: Op) -> list[Op] | None:
        if isinstance(op, Apply) and op.primitive is ops.lt and op.operands[1] in used:
            return [replace(op, operands=(build.i64(0), build.i64(0)))]
        return None

    def in_untaped(op: Op) -> Sequence[Op] | None:
        if isinstance(op, nodes.Loop) and not any(isinstance(o, nodes.Push) for o in walk([op])):
            return edited([op], never_full)
        return None

    if not used:
        return function
    return replace(function, body=replace(function.body, ops=edited(function.body.ops, in_untaped)))
