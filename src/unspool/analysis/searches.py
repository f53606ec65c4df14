"""Recognition of searches: loops that keep an extreme term, and other facts about its trip.

    loop(best, at) k: if ok[k] and f(k) < best: best, at = f(k), k

A search has many spellings, so it is told by what it does. A trip is evaluated for each way in
which its term can compare with the best so far, and for each outcome of its other conditions. Each
time, every variable must either keep its value, or take one that owes nothing to earlier trips.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from unspool.analysis.congruence import congruent
from unspool.analysis.dependence import Dependences
from unspool.analysis.reductions import combiner
from unspool.ir import nodes, ops
from unspool.ir.core import FALSE, TRUE, Apply, Const, Op, Primitive, Value, const
from unspool.ir.traverse import definitions, walk
from unspool.ir.types import BOOL, F64

_COMPARISONS = (ops.lt, ops.le, ops.eq, ops.ne)
_EXTREMES = (ops.minimum, ops.maximum)
_MOST_GUARDS = 5

_Case = tuple[float, float]  # A term, and the best so far.
_LESS, _EQUAL, _GREATER = (0.0, 1.0), (1.0, 1.0), (2.0, 1.0)
_NAN_TERM, _NAN_BEST, _BOTH_NAN = (np.nan, 1.0), (1.0, np.nan), (np.nan, np.nan)


@dataclass(frozen=True)
class ExtremeSearch:
    """Only the first and the last of the trips with the extreme term affect its `carries`."""

    carries: Sequence[nodes.Carry]  # The best term comes first.
    extreme: Primitive
    set_by_a_tie: Sequence[nodes.Carry]
    # If it has this flag, the earliest trip to take part wins in any case, and so counts too.
    started: nodes.Carry | None


def search_in(loop: nodes.Loop, known: Dependences) -> ExtremeSearch | None:
    """The loop may do other things too. A plain minimum or maximum is a reduction instead."""
    if loop.stop is not FALSE or loop.descending or any(v.is_array for v in loop.results):
        return None
    candidates = (c for c in loop.carries if c.param.type is not BOOL and not combiner(loop, c))
    return next(filter(None, (_Trip(loop, best, known).search() for best in candidates)), None)


class _Trip:
    def __init__(self, loop: nodes.Loop, best: nodes.Carry, known: Dependences) -> None:
        self.best, self.made = best, definitions([loop])
        self.is_same = partial(congruent, made=self.made, footprint=known.footprint(loop))
        self.running = _dependents(loop, {best.param})
        flags = (c for c in loop.carries if c.init is FALSE and c.param in self.guards())
        self.started = next(flags, None)
        if self.started:
            self.running = _dependents(loop, {best.param, self.started.param})
        given = [best.param, self.started and self.started.param]
        self.carries = [
            best,
            *(c for c in loop.carries if c.param in self.running and c.param not in given),
        ]
        self.users = [op for op in walk(loop.body.ops) if not self.running.isdisjoint(op.operands)]
        self.terms = [
            operand
            for op in self.users
            if isinstance(op, Apply) and op.primitive in (*_COMPARISONS, *_EXTREMES)
            for operand in op.operands
            if operand not in self.running
        ]

    def search(self) -> ExtremeSearch | None:
        if not self.terms or not all(map(self.is_term, self.terms)):
            return None
        if any(isinstance(op, nodes.Write) for op in walk(self.users)):
            return None
        guards = [value for value in self.guards() if not self.is_nan_test(value)]
        if len(guards) > _MOST_GUARDS:
            return None
        cases = [_LESS, _EQUAL, _GREATER]
        cases += [_NAN_TERM, _NAN_BEST, _BOTH_NAN] if self.best.param.scalar.is_float else []
        none, every = ((changed,) * len(self.carries) for changed in (False, True))
        tables = set[tuple[tuple[bool, ...] | None, ...]]()
        for truths in product((FALSE, TRUE), repeat=len(guards)):
            given = dict(zip(guards, truths, strict=True))
            table = tuple(self.changes(case, given, TRUE, TRUE) for case in cases)
            takes_part = any(changes != none for changes in table)
            tables |= {table} if takes_part else set()
            after, wanted = (TRUE, every) if takes_part else (FALSE, none)
            if self.started and any(self.changes(c, given, FALSE, after) != wanted for c in cases):
                return None
        if len(tables) != 1:
            return None
        less, equal, greater, *unordered = tables.pop()
        if {less, greater} != {none, every} or equal is None:
            return None
        if unordered not in ([], [none, none, none], [every, none, none]):
            return None
        tied = [carry for carry, changed in zip(self.carries, equal, strict=True) if changed]
        carries = [*self.carries, self.started] if self.started else self.carries
        return ExtremeSearch(
            carries, ops.minimum if less == every else ops.maximum, tied, self.started
        )

    def is_term(self, value: Value) -> bool:
        return self.is_same(value, self.terms[0])

    def is_nan_test(self, value: Value) -> bool:
        op = self.made.get(value)
        return isinstance(op, Apply) and op.primitive is ops.isnan and self.is_term(op.operands[0])

    def guards(self) -> list[Value]:
        """The conditions on the way to its variables that they do not affect."""
        found: dict[Value, None] = {}
        for value, op in self.made.items():
            if value in self.running and not isinstance(op, nodes.Loop):
                for source in (*op.operands, *(v for arm in op.blocks for v in arm.yields)):
                    if source.type is BOOL and source not in self.running:
                        found[source] = None
        return [value for value in found if not isinstance(value, Const)]

    def changes(
        self, case: _Case, guards: Mapping[Value, Value], before: Value, after: Value
    ) -> tuple[bool, ...] | None:
        """Whether each variable takes a new value or keeps its own. None if one does neither.

        It is None too unless the flag `started`, if it is `before`, comes out as `after`.
        """
        term, best = (const(F64, number) for number in case)
        found: dict[Value, Value | None] = dict(guards)
        if self.started:
            found[self.started.param] = before

        def resolved(value: Value) -> Value | None:
            """The variable, or the value from outside the search, that it is a copy of."""
            if value not in found:
                op = self.made.get(value)
                if self.is_nan_test(value):
                    return ops.isnan(term)
                if op is None or value not in self.running or value not in op.results:
                    return value
                found[value] = result_of(op, value)
            return found[value]

        def result_of(op: Op, value: Value) -> Value | None:
            if isinstance(op, nodes.If):
                sides = [arm.yields[op.results.index(value)] for arm in op.blocks]
                return chosen(op.condition, *sides)
            if not isinstance(op, Apply):
                return None
            if op.primitive is ops.select:
                return chosen(*op.operands)
            if value.type is BOOL and op.primitive in (ops.and_, ops.or_, ops.not_):
                return _logical(op.primitive, list(map(resolved, op.operands)))
            if not all(v is self.best.param or self.is_term(v) for v in op.operands):
                return None
            numbers = [best if v is self.best.param else term for v in op.operands]
            if op.primitive in _EXTREMES:
                stays = ops.isnan(best) is TRUE or op.primitive(*numbers) is best
                return self.best.param if stays else self.terms[0]
            return op.primitive(*numbers) if op.primitive in (*_COMPARISONS, ops.isnan) else None

        def chosen(condition: Value, yes: Value, no: Value) -> Value | None:
            truth = resolved(condition)
            return resolved(yes if truth is TRUE else no) if isinstance(truth, Const) else None

        if self.started and resolved(self.started.next) is not after:
            return None
        changes = []
        for carry in self.carries:
            if (new := resolved(carry.next)) is None:
                return None
            if new is not carry.param and (
                new in self.running or (carry is self.best and not self.is_term(new))
            ):
                return None
            changes.append(new is not carry.param)
        return tuple(changes)


def _logical(primitive: Primitive, operands: Sequence[Value | None]) -> Value | None:
    if primitive is ops.not_:
        return ~operands[0] if isinstance(operands[0], Const) else None
    decisive, neutral = (FALSE, TRUE) if primitive is ops.and_ else (TRUE, FALSE)
    if any(operand is decisive for operand in operands):
        return decisive
    first, second = operands
    return second if first is neutral else first if second is neutral else None


def _dependents(loop: nodes.Loop, variables: set[Value]) -> set[Value]:
    """The variables of the loop, and the results in its body, that these variables affect."""
    running, count = set(variables), 0
    while count != (count := len(running)):
        for op in walk(loop.body.ops):
            if isinstance(op, nodes.If) and op.condition not in running:
                for result, *sides in zip(op.results, *(a.yields for a in op.blocks), strict=True):
                    if not running.isdisjoint(sides):
                        running.add(result)
            elif not running.isdisjoint([*op.operands, *(v for b in op.blocks for v in b.yields)]):
                running.update(op.results, *(block.params for block in op.blocks))
        running.update(carry.param for carry in loop.carries if carry.next in running)
    return running
