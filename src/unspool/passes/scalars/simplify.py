"""Constant folding, value numbering and the removal of checks that cannot fail, in one sweep."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from unspool.analysis.affine import Affine
from unspool.analysis.lengths import Axis, Lengths
from unspool.analysis.ranges import Ranges
from unspool.analysis.scoped_table import Scoped
from unspool.ir import build, nodes, ops
from unspool.ir.core import (
    FALSE,
    TRUE,
    Apply,
    Block,
    Const,
    Function,
    Op,
    Value,
    all_const,
    collect,
    emit,
    is_const,
)
from unspool.ir.traverse import Rewriter
from unspool.ir.types import I64
from unspool.passes.scalars import algebra

_ZERO = build.i64(0)


def simplify(function: Function) -> Function:
    """Compute each value once, in its simplest form, and drop what is known without running.

    loop(len(x) - 1) k:                    loop(len(x) - 1) k:
        i = index(k + 1, len(x))     ->        i = k + 1
        y = x[i] * 1.0 + x[i]                  y = x[i] + x[i]
    """
    return _Simplifier(function).function(function)


class _Simplifier(Rewriter):
    """Its tables and facts are all keyed by the rewritten values, never the original ones."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        self.known = Ranges()
        self.old = function
        self.lengths: dict[Value, tuple[Value, ...]] = {}
        self.untyped: dict[Value, Value] = {}  # The array behind a `Retype`.
        self.computed: Scoped[Hashable, Value] = Scoped()
        self.equals: Scoped[Value, Value] = Scoped()

    @cached_property
    def old_lengths(self) -> Lengths:
        return Lengths(self.old)

    def map(self, values: Iterable[Value]) -> tuple[Value, ...]:
        found = []
        for old in values:
            new = self.mapping.get(old, old)
            found.append(new if self.equals.get(new) is None else self.canonical(new))
        return tuple(found)

    def canonical(self, value: Value) -> Value:
        while (equal := self.equals.get(value)) is not None:
            value = equal
        return value

    def rewrite(self, op: Op) -> Sequence[Value]:
        operands = self.map(op.operands)
        match op:
            case Apply():
                return [self.arithmetic(op, operands)]
            case nodes.Access():
                array = self.untyped.get(operands[0], operands[0])
                return self.keep(op, (array, *operands[1:])).results
            case nodes.Index():
                return [self.index(op, *operands)]
            case nodes.Check():
                self.check(op, operands)
                return ()
            case nodes.Dim():
                return [self.length(op, operands[0])]
            case nodes.Alloc() | nodes.Reshape() | nodes.Retype():
                return [self.handle(op, operands)]
            case nodes.If():
                return self.branch(op, operands[0])
            case nodes.Loop():
                return self.loop(op, self.trip_limit(operands[0]))
            case nodes.Parallel():
                return self.parallel(op, operands)
        return self.keep(op, operands, tuple(map(self.block, op.blocks))).results

    def keep(self, op: Op, operands: tuple[Value, ...], blocks: tuple[Block, ...] = ()) -> Op:
        new = emit(op.fresh(operands, blocks))
        self.known.learn(new)
        return new

    def once(self, key: Hashable, op: Op, operands: tuple[Value, ...]) -> Value:
        value = self.computed.get(key)
        if value is None:
            value = self.computed[key] = self.keep(op, operands).result
        return value

    def derived(self, expression: Callable[[], Value]) -> Value:
        """Emit an expression of new values, itself simplified."""
        with collect() as emitted:
            value = expression()
        self.run(emitted)
        return self[value]

    # Values

    def arithmetic(self, op: Apply, operands: tuple[Value, ...]) -> Value:
        primitive, type = op.primitive, op.result.scalar
        if all_const(operands):
            return primitive(*operands, to=type)
        commutes = primitive in algebra.COMMUTATIVE or (
            primitive in algebra.COMMUTATIVE_ON_INTEGERS and type.is_integer
        )
        if commutes and isinstance(operands[0], Const):
            operands = operands[::-1]
        if type is I64 and (form := self.known.forms.combine(primitive, operands)):
            return self.sum(op, operands, form)
        if primitive in algebra.RULES or primitive is ops.cast:
            with collect() as emitted:
                simpler = algebra.simpler(self.known, primitive, operands, type)
            if simpler is not None:
                self.run(emitted)
                return self[simpler]
        key = (primitive, type, frozenset(operands) if commutes else operands)
        return self.once(key, op, operands)

    def sum(self, op: Apply, operands: tuple[Value, ...], form: Affine) -> Value:
        """Give equal affine sums one value, however written, and drop the terms that cancel."""
        parts = [self.known.forms[value] for value in operands]
        cancels = any(atom not in form.terms for part in parts for atom in part.terms)
        two_literals = op.primitive is not ops.mul and sum(part.offset != 0 for part in parts) == 2
        bare = list(form.terms.values()) == [1] and not form.offset
        if cancels or two_literals or bare:
            return self.derived(form.emit)
        for operand, part in zip(operands, parts, strict=True):
            if part == form:
                return operand
        return self.once(form, op, operands)

    def index(self, op: nodes.Index, position: Value, length: Value) -> Value:
        i, n = self.known.exact(position), self.known.exact(length)
        natural = self.known.proves(i)
        key = (nodes.Index, position, length)
        checked = self.computed.get(key)
        if checked is None:
            if self.known.proves(n - i - 1) and (natural or self.known.proves(i + n)):
                return position if natural else self.derived(lambda: ops.wrap(position, length))
            checked = self.once(key, op, (position, length))
        return position if natural else checked

    def check(self, op: nodes.Check, operands: tuple[Value, ...]) -> None:
        if self.known.decide(operands[0]):
            return
        self.keep(op, operands)
        test = self.known.producers.get(operands[0])
        if test and test.primitive is ops.eq and test.operands[0].type is I64:
            self.identify(*self.map(test.operands))

    def identify(self, first: Value, second: Value) -> None:
        """From here on, use the older name for two equal integers.

        So a length from before a kernel stays one, and no name can lead back to itself.
        """
        gap = self.known.forms[first] - self.known.forms[second]
        if sorted(gap.terms.values()) == [-1, 1] and not gap.offset:
            first, second = self.map(gap.terms)
        named = {value: 1 for value in (first, second) if not isinstance(value, Const)}
        if named and first is not second:
            goes = self.known.newest(Affine(named))
            stays = second if goes is first else first
            self.equals[goes] = stays

    def length(self, op: nodes.Dim, array: Value) -> Value:
        if array in self.lengths:
            return self.map(self.lengths[array])[op.axis]
        origins = self.old_lengths.origins(Axis(op.operands[0], op.axis))
        candidates = self.map(
            self.lengths[self[origin.array]][origin.number] if isinstance(origin, Axis) else origin
            for origin in origins
        )
        if len(set(candidates)) == 1:
            return candidates[0]
        return self.once((nodes.Dim, array, op.axis), op, (array,))

    def handle(self, op: Op, operands: tuple[Value, ...]) -> Value:
        if isinstance(op, nodes.Alloc):
            array = self.keep(op, operands).result
            self.lengths[array] = operands
            return array
        source, lengths = operands[0], operands[1:]
        same_lengths = not lengths or self.map(self.lengths.get(source, ())) == lengths
        if source.type == op.result.type and same_lengths:
            return source
        array = self.once((op.result.type, operands), op, operands)
        if isinstance(op, nodes.Reshape):
            self.lengths[array] = lengths
        else:
            self.untyped[array] = self.untyped.get(source, source)
            if source in self.lengths:
                self.lengths[array] = self.lengths[source]
        return array

    # Regions

    def region(self, params: Sequence[Value], body: build.Body) -> Block:
        with self.known.scope(params), self.computed, self.equals:
            return build.block(params, body)

    def block(self, block: Block) -> Block:
        return self.region(build.fresh(block.params), lambda *params: self.inline(block, params))

    def function(self, function: Function) -> Function:
        def body(*params: Value) -> Sequence[Value]:
            for array in params:
                if array.is_array:
                    with collect() as measured:
                        self.lengths[array] = build.shape(array)
                    for op in measured:
                        self.known.learn(emit(op))
            return self.inline(function.body, params)

        return replace(function, body=self.region(build.fresh(function.body.params), body))

    def branch(self, op: nodes.If, condition: Value) -> Sequence[Value]:
        verdict = self.known.decide(condition)
        if verdict is not None:
            return self.inline(op.blocks[0 if verdict else 1])

        def arm(block: Block, truth: bool) -> Block:
            def body() -> Sequence[Value]:
                self.known.assume(condition, truth)
                return self.inline(block)

            return self.region((), body)

        arms = (arm(op.blocks[0], True), arm(op.blocks[1], False))
        results = self.keep(op, (condition,), arms).results
        return [
            yes if yes is no else condition if (yes, no) == (TRUE, FALSE) else result
            for result, yes, no in zip(results, arms[0].yields, arms[1].yields, strict=True)
        ]

    def trip_limit(self, limit: Value) -> Value:
        """A negative limit means no trips, so it need not be raised to 0."""
        op = self.known.producers.get(limit)
        raised = op and op.primitive is ops.maximum and is_const(op.operands[1], 0)
        return op.operands[0] if op and raised else limit

    def loop(self, op: nodes.Loop, limit: Value) -> Sequence[Value]:
        inits = self.map(op.operands[1:])
        reach = self.known.interval(limit)
        if reach.high <= 0:
            return [_ZERO, *inits]
        if reach.low >= 1 and (reach.high == 1 or op.stop is TRUE):
            return [build.i64(1), *self.inline(op.body, [_ZERO, *inits])[1:]]
        carries, steps = op.carries, _steps(op)

        def after(carry: nodes.Carry, trips: Callable[[], Value]) -> Value:
            init, step = self[carry.init], steps[carry.param]
            return init if step is None else self.derived(lambda: init + trips() * self[step])

        def body(k: Value, *params: Value) -> Sequence[Value]:
            self.known.count(k, limit, serial=not op.descending)
            state = [
                after(carry, lambda: limit - 1 - k if op.descending else k)
                if carry.param in steps
                else param
                for carry, param in zip(carries, params, strict=True)
            ]
            stop, *nexts = self.inline(op.body, [k, *state])
            return [
                FALSE if self.known.decide(stop) is False else stop,
                *(
                    param if carry.param in steps else updated
                    for carry, param, updated in zip(carries, params, nexts, strict=True)
                ),
            ]

        block = self.region(build.fresh(op.body.params), body)
        trips, *results = self.keep(op, (limit, *inits), (block,)).results
        if block.yields[0] is FALSE:
            trips = self.derived(lambda: ops.maximum(limit, 0))
        for place, carry in enumerate(carries):
            init, last = inits[place], block.yields[place + 1]
            if carry.param in steps:
                results[place] = after(carry, lambda: trips)
            elif isinstance(last, Const):
                results[place] = self.unless_empty(limit, last, init)
        return [trips, *results]

    def unless_empty(self, limit: Value, value: Value, otherwise: Value) -> Value:
        return self.derived(lambda: ops.select(limit > 0, value, otherwise))

    def parallel(self, op: nodes.Parallel, operands: tuple[Value, ...]) -> Sequence[Value]:
        rank = len(op.body.params)
        extents, inits = tuple(map(self.trip_limit, operands[:rank])), operands[rank:]
        if any(self.known.interval(extent).high <= 0 for extent in extents):
            return inits

        def body(*indices: Value) -> Sequence[Value]:
            for index, extent in zip(indices, extents, strict=True):
                self.known.count(index, extent, serial=False)
            return self.inline(op.body, indices)

        block = self.region(build.fresh(op.body.params), body)
        return self.keep(op, (*extents, *inits), (block,)).results


def _steps(loop: nodes.Loop) -> dict[Value, Value | None]:
    """The carried values that never change (None), and the i64 ones that grow by a fixed step."""
    producers = {result: op for op in loop.body.ops for result in op.results}
    steps: dict[Value, Value | None] = {}
    for carry in loop.carries:
        op = producers.get(carry.next)
        if carry.next is carry.param or carry.next is carry.init:
            steps[carry.param] = None
        elif isinstance(op, Apply) and carry.param.type is I64 and op.operands[0] is carry.param:
            step = op.operands[-1]
            if op.primitive is ops.add and step not in producers and step not in loop.body.params:
                steps[carry.param] = step
            elif op.primitive is ops.sub and isinstance(step, Const):
                steps[carry.param] = -step
    return steps
