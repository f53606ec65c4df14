"""Symbolic range propagation (Blume and Eigenmann): an upper bound in values from before a kernel.

The newest atom of an affine form is replaced by what it can be, until none from the kernel is left.
What cancels on the way makes a window as short as its width, wherever it lies:

    min(j + 3, n) - j   <=   j + 3 - j   =   3

A variable of a loop is bounded by induction: by where it starts, and by what each trip can add.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from functools import reduce
from typing import NamedTuple

from unspool.analysis.affine import Affine, Affines
from unspool.analysis.graphs import reachable
from unspool.ir import build, nodes, ops
from unspool.ir.core import FALSE, Apply, Const, Value, collect, emit
from unspool.ir.types import BOOL, I64
from unspool.passes.lowering.inspector import Inspector

AFFORDABLE = 64  # A literal bound up to this is not worth improving on.
_LIKELY_TRIPS = 4096  # A higher limit says little about a loop that can stop early.
_VAST = 2**31  # Stands in for a bound that turns out, at run time, not to exist.

# These bound the time and the stack of a search.
_MOST_STEPS = 3000
_MOST_DEPTH = 100

_ZERO = Affine({})
_Limits = list[Affine]  # The bound is the greatest of these. With none, the case cannot arise.
_Facts = tuple[Affine, ...]  # Forms that are not negative.


class Measuring(IntEnum):
    """Which inspector loops a bound may rest on."""

    NONE = 0
    SURE = 1
    ANY = 2  # Even those that may give up.


class _Query(NamedTuple):
    form: Affine
    measuring: Measuring
    facts: _Facts = ()
    kept: frozenset[Value] = frozenset()  # Variables of loops, which an induction is waiting for.


class _Case(NamedTuple):
    """What an atom does not go beyond, and what is known if this case is the one that arises."""

    form: Affine
    facts: _Facts = ()


class Bounds:
    """Its methods emit code that is to stand just before the inspector's kernel."""

    def __init__(self, inspector: Inspector, lengths: Iterable[Value]) -> None:
        """`lengths` are values that are never negative."""
        self.inspector, self.lengths = inspector, set(lengths)
        self.forms = Affines()
        for value in inspector.ages:
            self.forms.learn(inspector.definitions[value])
        self._found: dict[_Query, _Limits | None] = {}
        self._degrees: dict[Value, int] = {}
        self._steps_left = self._depth = 0

    def upper(
        self, value: Value | Affine, measuring: Measuring, facts: _Facts = ()
    ) -> Value | None:
        """Emit what is at least `value`, and at least 0. `facts` hold wherever that matters."""
        self._steps_left = _MOST_STEPS
        with collect() as emitted:
            form = value if isinstance(value, Affine) else self.form(value)
            bound = self._ceiling(_Query(form, measuring, facts))
        for op in emitted:
            if isinstance(op, Apply):
                combine = sum if op.primitive is ops.mul else max
                self._degrees.setdefault(op.result, combine(map(self.degree, op.operands)))
            emit(op)
        return bound

    def degree(self, bound: Value) -> int:
        """How many run-time values it multiplies together. From 2 up, it may well be useless."""
        return 0 if isinstance(bound, Const) else self._degrees.get(bound, 1)

    def form(self, value: Value) -> Affine:
        """`value` as a sum, in which the atoms that do not vary have been hoisted."""
        form = self.forms[value]
        total = Affine({}, form.offset)
        for atom, factor in form.terms.items():
            hoisted = self.inspector.hoist(atom)
            total += _atom(atom if hoisted is None else hoisted) * factor
        return total

    def facts(self, condition: Value, truth: bool) -> _Facts:
        op = self.inspector.definitions.get(condition)
        if not isinstance(op, Apply):
            return ()
        if op.primitive is ops.not_:
            return self.facts(op.operands[0], not truth)
        if op.primitive is (ops.and_ if truth else ops.or_):
            return tuple(fact for side in op.operands for fact in self.facts(side, truth))
        if len(op.operands) != 2 or op.operands[0].type is not I64:
            return ()
        gap = self.form(op.operands[1]) - self.form(op.operands[0])
        if op.primitive in (ops.lt, ops.le):
            gap -= op.primitive is ops.lt
            return (gap if truth else -gap - 1,)
        return (gap, -gap) if (op.primitive is ops.eq) == truth else ()

    # The search

    def _ceiling(self, query: _Query) -> Value | None:
        limits = self._limits(query)
        if limits is None:
            return None
        for length in query.kept & self.lengths:
            limits = [form.without(length) if form.factor(length) < 0 else form for form in limits]
        return _greatest([*limits, _ZERO]) if self._is_outside(limits) else None

    def _inside(self, form: Affine) -> list[Value]:
        return [atom for atom in form.terms if atom in self.inspector.ages]

    def _is_outside(self, limits: _Limits) -> bool:
        return not any(map(self._inside, limits))

    def _is_steady(self, limits: _Limits) -> bool:
        """Whether none of them adds anything to a variable that an induction is waiting for."""
        waiting = (form for form in limits if self._inside(form))
        return all(len(form.terms) == 1 and form.offset <= 0 for form in waiting)

    def _limits(self, query: _Query) -> _Limits | None:
        for fact in query.facts if not query.kept.isdisjoint(query.form.terms) else ():
            wider = query.form + fact
            if wider.terms and wider.terms.keys() <= query.kept and self._is_steady([wider]):
                return [wider]
        ages = self.inspector.ages
        varying = [atom for atom in self._inside(query.form) if atom not in query.kept]
        if not varying:
            return [query.form]
        newest = max(map(ages.__getitem__, varying))
        facts = (f for f in query.facts if all(ages[atom] <= newest for atom in self._inside(f)))
        query = query._replace(facts=tuple(facts))
        if query not in self._found:
            self._steps_left -= 1
            if self._steps_left < 0 or self._depth > _MOST_DEPTH:
                return None
            self._depth += 1
            found = self._measured(query, varying)
            self._depth -= 1
            if found is None and self._steps_left < 0:
                return None  # A later search may get further.
            self._found[query] = found
        return self._found[query]

    def _measured(self, query: _Query, varying: Sequence[Value]) -> _Limits | None:
        """Measure the form if it can be foreseen. Otherwise replace an atom that cannot."""
        inspector, form = self.inspector, query.form
        hidden = [atom for atom in varying if inspector.counters([atom]) is None]
        atom = max(
            hidden if hidden and query.measuring else varying, key=inspector.ages.__getitem__
        )
        waiting = Affine({a: k for a, k in form.terms.items() if a in query.kept})
        if waiting.terms and query.measuring and not hidden:
            # An inspector knows none of the facts, which may show that nothing is added.
            derived = self._limits(query._replace(measuring=Measuring.NONE))
            if derived is not None and self._is_steady(derived):
                return derived
        plan = inspector.plan(form - waiting) if query.measuring and not hidden else None
        if plan is not None and not plan.may_give_up:
            return [waiting + _atom(inspector.greatest(plan))]
        if plan is None or query.measuring is not Measuring.ANY or waiting.terms:
            return self._without(atom, query)
        loose = self._without(atom, query._replace(measuring=Measuring.SURE))
        return loose and [_atom(ops.minimum(inspector.greatest(plan), _greatest(loose)))]

    def _without(self, atom: Value, query: _Query) -> _Limits | None:
        factor, rest = query.form.terms[atom], query.form.without(atom)
        sign = 1 if factor > 0 else -1
        ways = list(self._ways(atom, sign, query))
        ways += ([_Case(f.without(atom) * sign)] for f in query.facts if f.factor(atom) == -sign)
        unused = tuple(fact for fact in query.facts if atom not in fact.terms)
        found = []
        for cases in ways:
            limits: _Limits = []
            for case in cases:
                form = rest + case.form * factor
                more = self._assuming(case.facts, query._replace(form=form, facts=unused))
                if more is None:
                    break
                limits += more
            else:
                found.append(_pruned(limits))
        return self._tightest(found) if found else None

    def _assuming(self, facts: _Facts, query: _Query) -> _Limits | None:
        """What the facts say of values from outside can rule the case out, now or at run time."""
        implied = [*facts, *(new + old for new in facts for old in query.facts)]
        conditions = [fact for fact in implied if not self._inside(fact)]
        if any(not fact.terms and fact.offset < 0 for fact in conditions):
            return []
        limits = self._limits(query._replace(facts=query.facts + facts))
        conditions = [fact for fact in conditions if fact.terms]
        if not (limits and conditions and self._is_outside(limits)) or _is_affordable(limits):
            return limits
        arises = reduce(ops.and_, [fact.emit() >= 0 for fact in conditions])
        return [_atom(ops.select(arises, _greatest(limits), 0))]

    def _tightest(self, found: Sequence[_Limits]) -> _Limits:
        """One of several bounds. An induction is best served by one that does not grow."""
        if literal := [limits for limits in found if _is_affordable(limits)]:
            return min(literal, key=lambda limits: [form.offset for form in limits])
        outside = [limits for limits in found if self._is_outside(limits)]
        for limits in found:
            if self._is_steady(limits) and not self._is_outside(limits):
                return limits
        if len(outside) > 1:
            return [_atom(reduce(ops.minimum, map(_greatest, outside)))]
        return (outside or found)[0]

    # What an atom can be

    def _ways(self, atom: Value, sign: int, query: _Query) -> Iterator[list[_Case]]:
        """Each way gives cases, in one of which `sign * atom <= sign * form`."""
        op = self.inspector.definitions[atom]
        if sign < 0 and atom in self.lengths:
            yield [_Case(_ZERO)]
        elif isinstance(op, Apply):
            yield from self._arithmetic(op, sign, query)
        elif isinstance(op, nodes.If):
            yes, no = (arm.yields[op.results.index(atom)] for arm in op.blocks)
            yield self._choice(op.condition, yes, no)
        elif isinstance(op, nodes.Index):
            yield [_Case(self.form(op.operands[1]) - 1 if sign > 0 else _ZERO)]
        elif isinstance(op, nodes.Repeat):
            yield from self._loop_value(op, atom, sign, query)

    def _choice(self, condition: Value, yes: Value, no: Value) -> list[_Case]:
        arms = ((yes, True), (no, False))
        return [_Case(self.form(value), self.facts(condition, truth)) for value, truth in arms]

    def _arithmetic(self, op: Apply, sign: int, query: _Query) -> Iterator[list[_Case]]:
        primitive = op.primitive
        if primitive is ops.cast:
            if op.operands[0].type is BOOL:
                yield [_Case(_ZERO + (sign > 0))]
            return
        if primitive is ops.select:
            yield self._choice(*op.operands)
            return
        if op.operands[0].type is not I64:
            return
        a, b = self.form(op.operands[0]), self.form(op.operands[-1])
        natural = not b.terms and b.offset >= 0
        if primitive in (ops.minimum, ops.maximum, ops.absolute):
            sides = [_Case(a), _Case(-a if primitive is ops.absolute else b)]
            either = (primitive is ops.minimum) == (sign > 0)
            yield from ([side] for side in sides) if either else [sides]
        elif primitive is ops.mod:
            yield [_Case(b - sign), _Case(_ZERO)]
        elif primitive is ops.wrap or (primitive is ops.and_ and natural):
            yield [_Case(b if sign > 0 else _ZERO)]
        elif primitive is ops.shr or (primitive is ops.floordiv and natural):
            yield [_Case(a), _Case(_ZERO)]
            if natural and sign > 0 and (most := self._ceiling(query._replace(form=a))) is not None:
                yield [_Case(_atom(primitive(most, b.offset)))]
        elif primitive is ops.floordiv:
            yield [_Case(a), _Case(-a)]
        elif primitive is ops.mul:
            yield from self._product(a, b * sign, sign, query)

    def _product(self, a: Affine, b: Affine, sign: int, query: _Query) -> Iterator[list[_Case]]:
        """A product is positive where both factors are, or neither."""
        cases = []
        for side in (1, -1):
            ends = [self._ceiling(query._replace(form=factor * side)) for factor in (a, b)]
            if any(isinstance(end, Const) and end.value == 0 for end in ends):
                cases.append(_Case(_ZERO))
            elif ends[0] is not None and ends[1] is not None:
                cases.append(_Case(_atom(ends[0] * ends[1]) * sign))
            else:
                return
        yield cases

    def _loop_value(
        self, loop: nodes.Repeat, atom: Value, sign: int, query: _Query
    ) -> Iterator[list[_Case]]:
        values = loop.results if atom in loop.results else loop.body.params
        place, counts = values.index(atom), loop.counts
        if isinstance(loop, nodes.Loop) and place > 0:
            limits = self._induction(loop, place, sign, query._replace(facts=()))
            if limits is not None:
                yield [_Case(form * sign) for form in limits]
        elif sign < 0:
            yield [_Case(_ZERO)]
        elif self._limit_is_telling(loop):
            limit = self.form(counts[place])
            yield [_Case(limit), _Case(_ZERO)] if values is loop.results else [_Case(limit - 1)]

    def _limit_is_telling(self, loop: nodes.Repeat) -> bool:
        if not isinstance(loop, nodes.Loop) or loop.stop is FALSE:
            return True
        return isinstance(loop.limit, Const) and bool(loop.limit.value <= _LIKELY_TRIPS)

    def _induction(self, loop: nodes.Loop, place: int, sign: int, query: _Query) -> _Limits | None:
        """Bound `sign` times a variable, along with the variables whose values it takes over."""
        params = loop.body.params
        starts: _Limits = []
        steps: list[tuple[int, int, Affine]] = []  # A variable, its source, and what it adds.
        reached = [place]
        for each in reached:
            first = self._limits(query._replace(form=self.form(loop.operands[each]) * sign))
            updated = self.form(loop.body.yields[each]) * sign
            later = self._limits(query._replace(form=updated, kept=query.kept | set(params[1:])))
            if first is None or later is None:
                return None
            starts += first
            for form in later:
                own = [atom for atom in form.terms if atom in params]
                if not own:
                    starts.append(form)
                elif len(own) > 1 or form.terms[own[0]] != sign:
                    return None
                else:
                    steps.append((each, params.index(own[0]), form.without(own[0])))
                    reached += {params.index(own[0])} - set(reached)
        growths = self._growth(loop, steps, query)
        return growths and _pruned([form + growth for form in starts for growth in growths])

    def _growth(
        self, loop: nodes.Loop, steps: Sequence[tuple[int, int, Affine]], query: _Query
    ) -> _Limits | None:
        """What the steps can add in all. Only one that leads back to its own source can repeat."""
        rising = [(to, source, step) for to, source, step in steps if step.terms or step.offset > 0]
        amounts = [_ZERO, *(step for _, _, step in rising)]
        if not self._is_outside(amounts):
            return None
        most, sources = _greatest(amounts), defaultdict(list)
        for to, source, _ in steps:
            sources[to].append(source)
        if not any(to in reachable([source], sources) for to, source, _ in rising):
            return [_atom(most) * len({to for to, _, _ in rising})]
        if not self._limit_is_telling(loop):
            if isinstance(most, Const):
                return None
            growth = ops.select(most > 0, build.i64(_VAST), 0)
            self._degrees[growth] = 2  # So that a kernel runs only if the steps add nothing.
            return [_atom(growth)]
        count = query._replace(form=self.form(loop.limit))
        if isinstance(most, Const):
            counts = self._limits(count)
            return None if counts is None else [_ZERO, *(n * int(most.value) for n in counts)]
        trips = self._ceiling(count)
        return None if trips is None else [_atom(trips * most)]


def _atom(value: Value) -> Affine:
    return Affine({}, int(value.value)) if isinstance(value, Const) else Affine({value: 1})


def _is_affordable(limits: _Limits) -> bool:
    return all(not form.terms and form.offset <= AFFORDABLE for form in limits)


def _pruned(limits: _Limits) -> _Limits:
    """Of the forms that differ by a literal, only the greatest."""
    ascending = sorted(limits, key=lambda form: form.offset)
    return list({form - form.offset: form for form in ascending}.values())


def _greatest(limits: _Limits) -> Value:
    return reduce(ops.maximum, [form.emit() for form in _pruned(limits)])
