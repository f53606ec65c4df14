"""Range analysis: proving inequalities between integers, by Fourier-Motzkin elimination.

A *fact* is an affine form that is known to be at least 0. Facts are indexed by the atom that was
defined last. A proof replaces the goal's latest atom by a bound from one of its facts, and so works
from the innermost loop outwards. Given the fact `k <= n - 2`,

    n - (k + 1) - 1 >= 0   follows from   n - (n - 2 + 1) - 1 >= 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from unspool.analysis.affine import Affine, Affines
from unspool.analysis.scoped_table import Scoped
from unspool.ir import nodes, ops
from unspool.ir.core import FALSE, Apply, Block, Const, Function, Op, Primitive, Value, is_const
from unspool.ir.types import BOOL, I64

_LONGEST = 2**56  # No array is longer, and no loop gets further by counting up from 0.

# These bound the time of a proof.
_PROOF_STEPS = 40
_NESTED_CHOICES = 4
_FACTS_PER_ATOM = 12
_CONDITION_DEPTH = 6


class Interval(NamedTuple):
    low: int
    high: int

    def within(self, other: Interval) -> bool:
        return other.low <= self.low and self.high <= other.high


_ANY = Interval(-(2**63), 2**63 - 1)
Assumable = Callable[[Affine], bool]


class Ranges:
    """The facts at one point of a walk. Enter blocks with `inside`, and `learn` each operation."""

    def __init__(self) -> None:
        self.forms = Affines()
        self.producers: dict[Value, Apply] = {}
        self._age: dict[Value, int] = {}
        self._cases: dict[Value, tuple[Affine, Affine]] = {}  # The atom equals one of these.
        self._nesting: dict[Value, int] = {}
        self._implied: dict[tuple[Value, bool], tuple[Value, bool]] = {}
        self._intervals: Scoped[Value, Interval] = Scoped()
        self._facts: Scoped[Value, tuple[Affine, ...]] = Scoped()
        self._truths: Scoped[Value, bool] = Scoped()
        self._steps_left = 0

    # Questions

    def bounds(self, form: Affine) -> Interval:
        return Interval(*self._ends(form))

    def _ends(self, form: Affine) -> tuple[int, int]:
        """The bounds as a plain pair, which is several times as quick to make."""
        low = high = form.offset
        for atom, factor in form.terms.items():
            least, greatest = self._intervals.get(atom, _ANY)
            low += factor * (least if factor > 0 else greatest)
            high += factor * (greatest if factor > 0 else least)
        return low, high

    def exact(self, value: Value) -> Affine:
        """A form that equals `value` as a whole number, and not only modulo 2**64."""
        form = self.forms[value]
        low, high = self._ends(form)
        return form if _ANY.low <= low and high <= _ANY.high else Affine({value: 1})

    def interval(self, value: Value) -> Interval:
        return self.bounds(self.exact(value))

    def proves(self, goal: Affine) -> bool:
        """Whether `goal >= 0` is certain."""
        return self.premises(goal, None) is not None

    def premises(self, goal: Affine, assumable: Assumable | None) -> list[Affine] | None:
        """Assumable facts from which `goal >= 0` would follow, or None if none are found."""
        self._steps_left = _PROOF_STEPS
        return self._derive(goal, assumable)

    def decide(self, condition: Value, depth: int = _CONDITION_DEPTH) -> bool | None:
        """The value of a bool, if it is certain."""
        if isinstance(condition, Const):
            return bool(condition.value)
        known, op = self._truths.get(condition), self.producers.get(condition)
        if known is not None or op is None or not depth:
            return known
        if op.primitive is ops.not_:
            inner = self.decide(op.operands[0], depth - 1)
            return None if inner is None else not inner
        if op.primitive in (ops.and_, ops.or_):
            wins = op.primitive is ops.or_
            sides = [self.decide(side, depth - 1) for side in op.operands]
            return wins if wins in sides else None if None in sides else not wins
        return self.compare(op.primitive, op.operands)

    def compare(self, relation: Primitive, operands: Sequence[Value]) -> bool | None:
        if operands[0].type is not I64 or len(operands) != 2:
            return None
        gap = self.exact(operands[1]) - self.exact(operands[0])
        if relation in (ops.lt, ops.le):
            gap -= relation is ops.lt
            return True if self.proves(gap) else False if self.proves(-gap - 1) else None
        if self.proves(gap - 1) or self.proves(-gap - 1):
            return relation is ops.ne
        return relation is ops.eq if self.proves(gap) and self.proves(-gap) else None

    def _derive(self, goal: Affine, assumable: Assumable | None) -> list[Affine] | None:
        low, high = self._ends(goal)
        self._steps_left -= 1
        if low >= 0:
            return []
        if high < 0 or self._steps_left < 0:
            return None
        if assumable and assumable(goal):
            return [goal]
        atom = self.newest(goal)
        factor, rest = goal.terms[atom], goal.without(atom)
        for fact in reversed(self._facts.get(atom, ())):
            if fact.terms[atom] * factor > 0:
                stronger = tighten(goal * abs(fact.terms[atom]) - fact * abs(factor))
                if (found := self._derive(stronger, assumable)) is not None:
                    return found
        if atom in self._cases:
            either, other = (rest + case * factor for case in self._cases[atom])
            first = self._derive(either, assumable)
            if first is not None and (second := self._derive(other, assumable)) is not None:
                return first + second
        # An interval may be far wider than the atom's real range, so assume nothing from it.
        least, _ = self._ends(Affine({atom: factor}))
        return self._derive(rest + least, None)

    def newest(self, form: Affine) -> Value:
        return max(form.terms, key=self._age.__getitem__)

    # Learning

    def walk(self, function: Function) -> Iterator[Op]:
        """Each operation in order. When one is given, the facts are those that hold before it."""
        with self.inside(None, function.body):
            yield from self._walk(function.body)

    def _walk(self, block: Block) -> Iterator[Op]:
        for op in block.ops:
            yield op
            for inner in op.blocks:
                with self.inside(op, inner):
                    yield from self._walk(inner)
            self.learn(op)

    @contextmanager
    def scope(self, params: Sequence[Value] = ()) -> Iterator[None]:
        with self._intervals, self._facts, self._truths:
            self._define(params)
            yield

    @contextmanager
    def inside(self, op: Op | None, block: Block) -> Iterator[None]:
        with self.scope(block.params):
            if isinstance(op, nodes.If):
                self.assume(op.condition, block is op.blocks[0])
            elif isinstance(op, nodes.Loop):
                self.count(op.counter, op.limit, serial=not op.descending)
            elif isinstance(op, nodes.Parallel):
                for index, extent in zip(block.params, op.extents, strict=True):
                    self.count(index, extent, serial=False)
            yield

    def count(self, counter: Value, limit: Value, serial: bool) -> None:
        """Learn that `0 <= counter < limit`."""
        self.know(self.exact(counter))
        if serial:
            self.narrow(counter, Interval(0, _LONGEST))
        for bound in self._when_positive(limit):
            self.know(self.exact(bound) - 1)
            self.narrow(counter, Interval(0, self.interval(bound).high - 1))
            if not is_const(bound, nodes.ENDLESS):
                self.know(self.exact(bound) - self.exact(counter) - 1)

    def _when_positive(self, limit: Value) -> Iterator[Value]:
        """Values that equal `limit`, given that it is above 0."""
        yield limit
        op = self.producers.get(limit)
        if op and op.primitive in (ops.maximum, ops.select) and is_const(op.operands[-1], 0):
            if op.primitive is ops.select:
                self.assume(op.operands[0], True)
            yield from self._when_positive(op.operands[-2])

    def assume(self, condition: Value, truth: bool, depth: int = _CONDITION_DEPTH) -> None:
        self._truths[condition] = truth
        if depth and (condition, truth) in self._implied:
            self.assume(*self._implied[condition, truth], depth - 1)
        op = self.producers.get(condition)
        if op is None or not depth:
            return
        if op.primitive is ops.not_:
            self.assume(op.operands[0], not truth, depth - 1)
        elif op.primitive is (ops.and_ if truth else ops.or_):
            for side in op.operands:
                self.assume(side, truth, depth - 1)
        elif op.operands[0].type is I64 and len(op.operands) == 2:
            gap = self.exact(op.operands[1]) - self.exact(op.operands[0])
            if op.primitive in (ops.lt, ops.le):
                gap -= op.primitive is ops.lt
                self.know(gap if truth else -gap - 1)
                return
            for side_gap in (gap, -gap):
                if (op.primitive is ops.eq) == truth:
                    self.know(side_gap)
                elif self.proves(side_gap):
                    self.know(side_gap - 1)

    def know(self, fact: Affine) -> None:
        """Learn that `fact >= 0`."""
        if not fact.terms:
            return
        fact = tighten(fact)
        atom = self.newest(fact)
        filed = self._facts.get(atom, ())
        if fact not in filed:
            self._facts[atom] = (*filed[-_FACTS_PER_ATOM:], fact)
        factor, (_, most) = fact.terms[atom], self._ends(fact.without(atom))
        if factor > 0:
            self.narrow(atom, Interval(-(most // factor), _ANY.high))
        else:
            self.narrow(atom, Interval(_ANY.low, most // -factor))

    def narrow(self, atom: Value, to: Interval) -> None:
        low, high = self._intervals.get(atom, _ANY)
        self._intervals[atom] = Interval(max(low, to.low), min(high, to.high))

    def _define(self, values: Sequence[Value]) -> None:
        for value in values:
            if value.type is I64:
                self._age[value] = len(self._age)

    def learn(self, op: Op) -> None:
        """Take in what holds once `op` has run."""
        if isinstance(op, Apply):
            self.producers[op.results[0]] = op
            if op.results[0].type is not I64:
                return
        self._define(op.results)
        if isinstance(op, Apply):
            self._learn_arithmetic(op)
        elif isinstance(op, nodes.Index):
            self.learn_index(op)
        elif isinstance(op, nodes.Check):
            self.assume(op.operands[0], True)
        elif isinstance(op, nodes.If):
            self._learn_short_circuits(op)
        elif isinstance(op, nodes.Dim):
            self.narrow(op.result, Interval(0, _LONGEST))
        elif isinstance(op, nodes.Loop):
            self.narrow(op.trips, Interval(0, _LONGEST))
            if op.stop is not FALSE and self.proves(self.exact(op.limit)):
                self.know(self.exact(op.limit) - self.exact(op.trips))

    def _learn_short_circuits(self, op: nodes.If) -> None:
        """For `r = x if c else False`, note that r implies c. Likewise for other literal arms."""
        for arm, taken in zip(op.blocks, (True, False), strict=True):
            for result, yielded in zip(op.results, arm.yields, strict=True):
                if isinstance(yielded, Const) and yielded.type is BOOL:
                    self._implied[result, not yielded.value] = (op.condition, not taken)

    def learn_index(self, op: nodes.Index) -> None:
        position, length = map(self.exact, op.operands)
        for fact in (length - 1, length - position - 1, position + length):
            self.know(fact)
        self._below(op.result, length)

    def _below(self, value: Value, limit: Affine) -> None:
        self.know(self.exact(value))
        self.know(limit - self.exact(value) - 1)

    def _learn_arithmetic(self, op: Apply) -> None:
        if form := self.forms.combine(op.primitive, op.operands):
            self.forms.equate(op.result, form)
        elif op.primitive is ops.cast:
            source = op.operands[0].scalar
            if source is BOOL:
                self.narrow(op.result, Interval(0, 1))
            elif source.is_integer and source.bits < 64:
                limits = np.iinfo(source.dtype)
                self.narrow(op.result, Interval(limits.min, limits.max))
        elif operands := [self.exact(value) for value in op.operands if value.type is I64]:
            self._learn_integer(op.primitive, op.result, operands[0], operands[-1])

    def _learn_integer(self, primitive: Primitive, result: Value, a: Affine, b: Affine) -> None:
        out = self.exact(result)
        if primitive in (ops.select, ops.minimum, ops.maximum):
            self._choose(result, a, b)
            for side in (a, b) if primitive is not ops.select else ():
                self.know(out - side if primitive is ops.maximum else side - out)
        elif primitive is ops.absolute and self.bounds(a).low > _ANY.low:
            self._choose(result, a, -a)
            self.know(out)
        elif primitive is ops.mul:
            corners = [x * y for x in self.bounds(a) for y in self.bounds(b)]
            if (product := Interval(min(corners), max(corners))).within(_ANY):
                self.narrow(result, product)
        elif primitive is ops.mod and self.proves(b - 1):
            self._below(result, b)
        elif primitive is ops.wrap:
            if self.proves(a + b) and self.proves(b - a - 1):
                self._below(result, b)
        elif primitive is ops.and_ and self.proves(b):
            self._below(result, b + 1)
        elif primitive is ops.shr and not b.terms:
            self._learn_quotient(out, a, 1 << b.offset % 64)
        elif primitive is ops.floordiv and not b.terms and b.offset > 0:
            self._learn_quotient(out, a, b.offset)
        elif primitive is ops.floordiv and self.proves(a) and self.proves(b):
            self._below(result, a + 1)

    def _learn_quotient(self, quotient: Affine, dividend: Affine, divisor: int) -> None:
        remainder = dividend - quotient * divisor
        self.know(remainder)
        self.know(-remainder + divisor - 1)

    def _choose(self, atom: Value, *cases: Affine) -> None:
        inner = (self._nesting.get(each, 0) for case in cases for each in case.terms)
        self._nesting[atom] = 1 + max(inner, default=0)
        if self._nesting[atom] <= _NESTED_CHOICES:
            self._cases[atom] = cases[0], cases[1]
        lows, highs = zip(*map(self.bounds, cases), strict=True)
        self.narrow(atom, Interval(min(lows), max(highs)))


def tighten(fact: Affine) -> Affine:
    """Divide out the common factor, rounding as whole numbers allow: 2n >= 1 gives n >= 1."""
    common = math.gcd(*fact.terms.values())
    if common <= 1:
        return fact
    return Affine({atom: k // common for atom, k in fact.terms.items()}, fact.offset // common)
