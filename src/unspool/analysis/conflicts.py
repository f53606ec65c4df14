"""The dependence test: when two iterations of a parallel loop can reach one element.

Two copies of the iteration, with their bounds, guards and indices, make one formula in integers.
Eliminating all that varies leaves a condition on the values that the loop shares:

    parallel(n - k) i: x[i + k] = x[i]     can conflict only if   1 <= k < n - k,  or k is negative

What the formula cannot express, such as a load or `i ^ j`, is an unknown of its own. So a
condition is necessary for a conflict, but may not suffice. Integers are taken not to overflow.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from itertools import islice

from unspool.analysis.affine import Affine
from unspool.analysis.constraints import AllOf, AnyOf, Formula, Solver, System, Zero, atoms_of
from unspool.analysis.dependence import varying_in
from unspool.ir import nodes, ops
from unspool.ir.core import Apply, Block, Const, Op, Value
from unspool.ir.types import BOOL, I64

# These bound the time of a test.
_STEPS_PER_PAIR = 400
_STEPS_PER_LOOP = 6_000
_DEPTH = 24

_ALWAYS, _NEVER = AllOf(), AnyOf()

Pairs = tuple[tuple[Value, Value], ...]  # Of an integer in one iteration, and one in the other.


class Conflicts:
    """`producers` has the definitions of the whole function."""

    def __init__(self, loop: nodes.Parallel, producers: Mapping[Value, Op]) -> None:
        self._loop, self._producers = loop, producers
        self._varying = varying_in(loop)
        self._nests = dict(_nests(loop.body, ((loop, loop.body),)))
        self._forms: dict[tuple[Value, int], Affine] = {}
        self._unknowns: dict[Hashable, Value] = {}
        self._shared: set[Value] = set()  # The atoms that can be computed before the loop.
        self._facts: dict[Value, list[Formula]] = defaultdict(list)
        self._products: dict[Value, tuple[Value, Value]] = {}  # An atom times a shared one.
        self._twins: dict[Value, tuple[Hashable, int]] = {}
        self._answers: dict[Hashable, list[System]] = {}
        self._steps = _STEPS_PER_LOOP

    def when(
        self, first: nodes.Access, second: nodes.Access, equal: Pairs, exact: bool = True
    ) -> list[System]:
        """Systems of which one holds if the accesses meet in different iterations.

        Where they meet, the pairs are `equal`. With no systems they never do. Unless `exact`, that
        is all that the answer says.
        """
        places = (first.indices, self._nests[first], second.indices, self._nests[second])
        if (key := (places, equal, exact)) not in self._answers:
            solver = Solver(allowed := min(self._steps, _STEPS_PER_PAIR))
            cases = self._solve(solver, first, second, equal)
            self._answers[key] = list(cases) if exact else [() for _ in islice(cases, 1)]
            self._steps -= allowed - solver.steps
        return self._answers[key]

    def _solve(
        self, solver: Solver, first: nodes.Access, second: nodes.Access, equal: Pairs
    ) -> Iterator[System]:
        steps = [self._form(k, 1) - self._form(k, 0) for k in self._loop.counters]
        orders = [
            AllOf(*map(Zero, steps[:axis]), step * sign - 1)
            for axis, step in enumerate(steps)
            for sign in ((1,) if first is second else (1, -1))
        ]
        parts: list[Formula] = [*self._reached(first, 0), *self._reached(second, 1)]
        for a, b in equal:
            parts.append(Zero(self._form(a, 0) - self._form(b, 1)))
            parts += self._multiples(self._unwrapped(a, 0) - self._unwrapped(b, 1))
        parts.append(AnyOf(*orders))
        # Choices among shared values would only multiply the cases, so they are tried last.
        context: list[Formula] = []
        for fact in self._facts_about(parts):
            is_context = not isinstance(fact, Affine) and self._shared.issuperset(atoms_of(fact))
            (context if is_context else parts).append(fact)
        for system in solver.cases(AllOf(*parts), self._shared):
            if not context or solver.may_hold(AllOf(*system, *context)):
                yield system

    def _reached(self, access: nodes.Access, side: int) -> Iterator[Formula]:
        for op, block in self._nests[access]:
            if isinstance(op, nodes.If):
                yield self._truth(op.condition, block is op.blocks[0], side)
            elif isinstance(op, nodes.Repeat):
                for counter, count in zip(op.counters, op.counts, strict=True):
                    yield _below(self._form(counter, side), self._form(count, side))
        for index in access.indices:
            yield self._form(index, side)
            if isinstance(check := self._producers.get(index), nodes.Index):
                yield _below(self._form(index, side), self._form(check.operands[1], side))

    def _facts_about(self, formulas: list[Formula]) -> list[Formula]:
        facts: list[Formula] = []
        atoms = list(dict.fromkeys(atoms_of(AllOf(*formulas))))
        for atom in atoms:
            facts += self._facts[atom]
            mentioned = dict.fromkeys(atoms_of(AllOf(*self._facts[atom])))
            atoms += [other for other in mentioned if other not in atoms]
        for atom in atoms:
            key, side = self._twins.get(atom, (None, 0))
            if side and atom in self._products and (twin := self._unknowns.get((key, 0))) in atoms:
                facts += self._multiples(Affine({atom: 1, twin: -1}))
        return facts

    # Values as forms

    def _unknown(self, key: Hashable, side: int) -> Value:
        if (key, side) not in self._unknowns:
            atom = self._unknowns[key, side] = Value(I64)
            self._twins[atom] = key, side
        return self._unknowns[key, side]

    def _atom(self, value: Value, side: int) -> Value:
        if value in self._varying:
            return self._unknown(value, side)
        self._shared.add(value)
        return value

    def _unwrapped(self, index: Value, side: int) -> Affine:
        op = self._producers.get(index)
        return self._form(op.operands[0] if isinstance(op, nodes.Index) else index, side)

    def _form(self, value: Value, side: int, depth: int = _DEPTH) -> Affine:
        if isinstance(value, Const):
            return Affine({}, int(value.value))
        side = side if value in self._varying else 0
        if (value, side) not in self._forms:
            op = self._producers.get(value) if depth else None
            form = self._linear(op, side, depth - 1) if isinstance(op, Apply) else None
            self._forms[value, side] = form or Affine({self._atom(value, side): 1})
            if op is not None and form is None:
                fact = self._definition(op, value, side, depth - 1)
                self._facts[self._atom(value, side)].append(fact)
        return self._forms[value, side]

    def _linear(self, op: Apply, side: int, depth: int) -> Affine | None:
        linear = op.primitive in (ops.add, ops.sub, ops.neg, ops.mul, ops.cast)
        if not (linear and _is_wide(op.result) and op.operands[0].scalar.is_integer):
            return None
        a, b = (self._form(op.operands[place], side, depth) for place in (0, -1))
        if op.primitive is not ops.mul:
            return {ops.add: a + b, ops.sub: a - b, ops.neg: -a, ops.cast: a}[op.primitive]
        for factor, other in ((a, b), (b, a)):
            if not factor.terms:
                return other * factor.offset
        for factor, other in ((a, b), (b, a)):
            if op.result in self._varying and self._shared.issuperset(factor.terms):
                return self._product(other, factor)
        return None

    def _product(self, form: Affine, shared: Affine) -> Affine:
        total = form * shared.offset + Affine(shared.terms) * form.offset
        for atom, j in form.terms.items():
            key, side = self._twins.get(atom, (atom, 0))
            for multiplier, k in shared.terms.items():
                product = self._unknown((key, multiplier), side)
                if product not in self._products:
                    self._products[product] = atom, multiplier
                    self._facts[product] += self._multiples(Affine({product: 1}))
                total += Affine({product: j * k})
        return total

    def _multiples(self, form: Affine) -> Iterator[Formula]:
        """A multiple of m is 0, or at least m away from it. That tells `i * m + j` apart."""
        products = {atom: self._products[atom] for atom in form.terms if atom in self._products}
        for multiplier in dict.fromkeys(multiplier for _, multiplier in products.values()):
            m, times = Affine({multiplier: 1}), Affine({}, form.factor(multiplier))
            multiple = m * times.offset
            for product, (atom, other) in products.items():
                if other is multiplier:
                    times += Affine({atom: form.terms[product]})
                    multiple += Affine({product: form.terms[product]})
            yield AnyOf(
                -m - 1,
                AllOf(Zero(times), Zero(multiple)),
                AllOf(m, times - 1, multiple - m),
                AllOf(m, -times - 1, -multiple - m),
            )
            yield from self._multiples(times)

    def _definition(self, op: Op, value: Value, side: int, depth: int) -> Formula:
        """What holds of an atom whether or not `op` is reached."""
        out = self._form(value, side)

        def form(operand: Value) -> Affine:
            return self._form(operand, side, depth)

        if isinstance(op, nodes.Dim):
            return out
        if isinstance(op, nodes.Repeat) and value in op.counters:
            return _below(out, form(op.counts[op.counters.index(value)]))
        if (choice := _choice(op, value)) and value.scalar.is_integer:
            condition, *options = choice
            taken = (self._truth(condition, truth, side, depth) for truth in (True, False))
            return AnyOf(*map(AllOf, taken, (Zero(out - form(option)) for option in options)))
        primitive = op.primitive if isinstance(op, Apply) else None
        if not (primitive or isinstance(op, nodes.Index)) or not all(map(_is_wide, op.operands)):
            return _ALWAYS
        a, b = form(op.operands[0]), form(op.operands[-1])
        if primitive in (None, ops.wrap):
            return AnyOf(AllOf(a, Zero(out - a)), AllOf(-a - 1, Zero(out - a - b)))
        if primitive in (ops.minimum, ops.maximum, ops.absolute):
            b, sign = -a if primitive is ops.absolute else b, -1 if primitive is ops.minimum else 1
            return AllOf((out - a) * sign, (out - b) * sign, AnyOf(Zero(out - a), Zero(out - b)))
        if primitive is ops.shl:
            return _unless(-a - 1, out - a)
        if primitive is ops.shr and not b.terms:
            primitive, b = ops.floordiv, Affine({}, 1 << b.offset % op.result.scalar.bits)
        elif primitive is ops.and_ and not b.terms and b.offset >= 0 == b.offset & b.offset + 1:
            primitive, b = ops.mod, b + 1
        if primitive not in (ops.floordiv, ops.mod) or not self._shared.issuperset(b.terms):
            return _ALWAYS
        quotient = Affine({self._unknown((op.operands[0], b), side): 1})
        remainder = a - self._product(quotient, b)
        result = Zero(out - (remainder if primitive is ops.mod else quotient))
        return _unless(-b, AllOf(result, _below(remainder, b)))

    def _truth(self, condition: Value, truth: bool, side: int, depth: int = _DEPTH) -> Formula:
        def of(value: Value, wanted: bool = truth) -> Formula:
            return self._truth(value, wanted, side, depth // 2)

        if isinstance(condition, Const):
            return _ALWAYS if bool(condition.value) == truth else _NEVER
        op = self._producers.get(condition) if depth else None
        primitive = op.primitive if isinstance(op, Apply) else None
        if op and (choice := _choice(op, condition)):
            test, yes, no = choice
            return AnyOf(AllOf(of(test, True), of(yes)), AllOf(of(test, False), of(no)))
        if op and primitive is ops.not_:
            return self._truth(op.operands[0], not truth, side, depth)
        if op and primitive in (ops.and_, ops.or_):
            return (AllOf if (primitive is ops.and_) == truth else AnyOf)(*map(of, op.operands))
        if op and primitive and op.operands[0].scalar.is_integer:
            gap = self._form(op.operands[-1], side, depth)
            gap -= self._form(op.operands[0], side, depth) if primitive is not ops.cast else 0
            if primitive in (ops.lt, ops.le):
                gap -= primitive is ops.lt
                return gap if truth else -gap - 1
            return Zero(gap) if (primitive is ops.eq) == truth else AnyOf(gap - 1, -gap - 1)
        assert condition.type is BOOL
        return Zero(Affine({self._atom(condition, side): 1}) - truth)


_Nest = tuple[tuple[Op, Block], ...]


def _nests(block: Block, nest: _Nest) -> Iterator[tuple[Op, _Nest]]:
    for op in block.ops:
        yield op, nest
        for inner in op.blocks:
            yield from _nests(inner, (*nest, (op, inner)))


def _is_wide(value: Value) -> bool:
    """Narrower integers, and unsigned ones, are often meant to wrap round."""
    return value.scalar.dtype.kind == "i" and value.scalar.bits >= 32


def _below(form: Affine, limit: Affine) -> Formula:
    return AllOf(form, limit - form - 1)


def _unless(exception: Affine, rule: Formula) -> Formula:
    return rule if not exception.terms and exception.offset < 0 else AnyOf(exception, rule)


def _choice(op: Op, value: Value) -> tuple[Value, ...] | None:
    """The condition and the two options from which `value` comes."""
    if isinstance(op, nodes.If):
        return op.condition, *(arm.yields[op.results.index(value)] for arm in op.blocks)
    return op.operands if isinstance(op, Apply) and op.primitive is ops.select else None
