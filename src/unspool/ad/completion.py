"""Completing a `custom_gradient`, from the fact that a rule R(c) = J'c is linear in its cotangent.

- Forward mode needs Jt, which is the transpose of the rule: the gradient of R(c).t at any c.
- A rule's tangent is R applied to the tangent of c, plus the change of R with its arguments.
  Differentiating a rule that iterates would give 0 instead, wherever c is 0 and no trip runs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from unspool.ad import arrays, rules
from unspool.ad.activity import active_values
from unspool.analysis.decisions import COMPARISONS
from unspool.analysis.slices import Slices
from unspool.ir import build, nodes, ops
from unspool.ir.core import FALSE, Apply, Block, Const, Function, Value, const, emit
from unspool.ir.nodes import Mode
from unspool.ir.traverse import Rewriter, block_captures, definitions, walk
from unspool.ir.types import BOOL, F32, F64, U64, Scalar, dense, element_of, holds_floats
from unspool.staging.derivatives import differentiated

_FEW_ROWS = 16  # Up to so many elements of the result, running the rule for each is as cheap.
_TOLERANCES = {F32: 1e-3, F64: 1e-6}  # Of the test of a transposed rule, relative to its norm.
_NEGLIGIBLE = 1e-3  # A cotangent that is compared with less is being tested for zero.
_GOLDEN_RATIO = 0x9E3779B97F4A7C15


def completed(op: nodes.Custom, outer: Sequence[Mode]) -> nodes.Custom:
    """`op`, with rules that are right for the derivatives `outer`. They may hold a `Derive`."""
    if op.linear:
        blocks = map(_own_derivative, op.blocks, op.blocks[::-1]) if outer[1:] else op.blocks
        return replace(op, blocks=tuple(blocks))
    linearize = Mode.REVERSE in outer[:-1] and _iterates_on_cotangent(op)
    if len(op.blocks) == 1 and (Mode.FORWARD in outer or linearize):
        op = replace(op, blocks=(op.rule, _Transposer(op).block()))
    return replace(op, blocks=(_linearized(op), *op.blocks[1:])) if linearize else op


def _own_derivative(rule: Block, transpose: Block) -> Block:
    """A constant linear `rule`, under rules that say so. Its code is then never differentiated."""

    def body(*params: Value) -> Sequence[Value]:
        seeds, results = params[: len(transpose.yields)], params[len(transpose.yields) :]

        def running(block: Block) -> rules.Rule:
            return lambda seeds: rules.RuleInliner({}).inline(block, [*seeds, *results])

        made = running(rule)(seeds)
        return rules.attached(seeds, made, running(transpose), running(rule), linear=True)

    return build.block(build.fresh(rule.params), body)


class _Transposer:
    """Writes the forward rule."""

    def __init__(self, op: nodes.Custom) -> None:
        self.op = op
        self.tangents = [Value(dense(value.type)) for value in op.inputs]
        self.results = build.fresh(op.results)

    def block(self) -> Block:
        shapes = (value.array.shape for value in self.op.outputs if value.is_array)
        rows = sum(math.prod(math.inf if n is None else n for n in shape) for shape in shapes)
        body = self.by_rows if rows <= _FEW_ROWS else self.by_transposing
        return build.block([*self.tangents, *self.results], lambda *_: body())

    def rule(self, *cotangents: Value) -> Sequence[Value]:
        return Rewriter().inline(self.op.rule, [*cotangents, *self.results])

    def outputs(self, entry: Callable[[int, Scalar, Sequence[Value]], Value]) -> list[Value]:
        """A value like each output. `entry` takes its number, its element type and an index."""
        return [
            arrays.tabulated(like, lambda *at, k=k, v=like: entry(k, element_of(v.type), at))
            for k, like in enumerate(self.op.outputs)
        ]

    def row(self, output: int, at: Sequence[Value]) -> Value:
        """One row of the Jacobian, times the tangents."""
        basis = self.outputs(lambda k, type, _: const(type, k == output and not at))
        if at:
            build.store(basis[output], at, 1)
        return arrays.dot(self.tangents, self.rule(*basis), element_of(basis[output].type))

    def by_rows(self, into: Sequence[Value] = ()) -> list[Value]:
        found = list(into) or self.outputs(lambda _, type, __: build.zero(type))
        for k, array in enumerate(found):

            def element(*at: Value, k: int = k, array: Value = array) -> None:
                build.store(array, at, self.row(k, at))

            if array.is_array:
                build.each(build.shape(array), element, in_kernel=True)
            else:
                found[k] = self.row(k, ())
        return found

    def by_transposing(self) -> list[Value]:
        """A rule that iterates is only nearly linear. If a test shows it, go by rows after all."""
        point, probe = (self.outputs(_noise(salt)) for salt in (1, 2))
        rule = Function("", build.block(build.fresh(point), self.rule))
        every, gradients = tuple(range(len(point))), tuple(range(len(self.tangents)))
        transpose = differentiated(rule, Mode.REVERSE, every, gradients, quiet=True)
        found = Rewriter().inline(transpose.body, [*point, *self.tangents])[len(gradients) :]
        type = min((element_of(value.type) for value in found), key=lambda type: type.bits)
        error = arrays.dot(probe, found, type) - arrays.dot(self.tangents, self.rule(*probe), type)
        agrees = ops.absolute(error) <= _TOLERANCES[type] * ops.sqrt(arrays.dot(found, found, type))
        scalars = [value for value in found if not value.is_array]
        arms = (
            Block((), (), tuple(scalars)),
            build.block((), lambda: [v for v in self.by_rows(found) if not v.is_array]),
        )
        mended, is_linear = build.fresh(scalars), not _iterates_on_cotangent(self.op)
        emit(nodes.If(operands=(agrees,), blocks=arms, results=mended, equivalent=is_linear))
        return list(Rewriter(dict(zip(scalars, mended, strict=True))).map(found))


def _noise(salt: int) -> Callable[[int, Scalar, Sequence[Value]], Value]:
    """A hash of the place, from -1 to 1. An iterative solver would end early on a pattern."""

    def entry(leaf: int, type: Scalar, at: Sequence[Value]) -> Value:
        mixed: Value = const(U64, salt)
        for index in (build.i64(leaf), *at, build.i64(salt)):
            mixed = (mixed + build.cast(index, U64)) * _GOLDEN_RATIO
            mixed = mixed ^ (mixed >> 29)
        return build.cast(mixed >> 40, type) * 2.0**-23 - 1

    return entry


def _iterates_on_cotangent(op: nodes.Custom) -> bool:
    """Whether the rule ends a loop on its cotangent, divides by it in one, or tests it for zero."""
    rule = Function("", op.rule)
    active, slices = active_values(rule, op.cotangents, op.rule.yields), Slices(rule)
    varied = slices.downstream(op.cotangents)

    def is_varied(value: Value) -> bool:
        return not varied.isdisjoint(slices.aliases.roots(value) if value.is_array else [value])

    for step in walk(op.rule.ops):
        if isinstance(step, Apply) and _is_zero_test(step):
            if not varied.isdisjoint(step.operands):
                return True
        elif isinstance(step, nodes.If) and step.condition in varied:
            # It returns zeros early, as for a norm below some tolerance.
            ends = zip(step.results, *(arm.yields for arm in step.blocks), strict=True)
            if any(end in active and not all(map(is_varied, arms)) for end, *arms in ends):
                return True
        elif isinstance(step, nodes.Loop):
            inner = [each for each in walk([step]) if isinstance(each, Apply)]
            tested = [each.operands[1] for each in inner if each.primitive is ops.div]
            if step.stop is not FALSE:
                tested += [v for each in inner if each.result.type is BOOL for v in each.operands]
            if active.intersection(definitions([step]), slices.upstream(tested)):
                return True
    return False


def _is_zero_test(op: Apply) -> bool:
    if op.primitive not in COMPARISONS or not op.operands[0].scalar.is_float:
        return False
    is_tiny = (isinstance(v, Const) and abs(v.value) < _NEGLIGIBLE for v in op.operands)
    return op.primitive in (ops.eq, ops.ne) or any(is_tiny)


def _linearized(op: nodes.Custom) -> Block:
    """The reverse rule, itself under rules. It is a function of its parameters and its captures."""
    free = [value for value in block_captures(op.rule) if holds_floats(value.type)]
    rule = Function("", replace(op.rule, params=(*op.rule.params, *free)))
    count = len(op.cotangents)
    others = tuple(range(count, len(rule.body.params)))
    gradients = tuple(range(len(op.inputs)))

    def body(*params: Value) -> Sequence[Value]:
        inputs = [*params, *free]

        def by_arguments(mode: Mode, seeds: Sequence[Value]) -> Sequence[Value]:
            derivative = differentiated(rule, mode, others, gradients * (mode is Mode.REVERSE))
            return Rewriter().inline(derivative.body, [*inputs, *seeds])[len(gradients) :]

        def reverse(seeds: Sequence[Value]) -> Sequence[Value]:
            by_cotangents = Rewriter().inline(op.blocks[1], [*seeds, *params[count:]])
            return [*by_cotangents, *by_arguments(Mode.REVERSE, seeds)]

        def forward(tangents: Sequence[Value]) -> Sequence[Value]:
            linear = Rewriter().inline(rule.body, [*tangents[:count], *inputs[count:]])
            return list(map(arrays.added, linear, by_arguments(Mode.FORWARD, tangents[count:])))

        return rules.attached(inputs, Rewriter().inline(rule.body, inputs), reverse, forward)

    return build.block(build.fresh(op.rule.params), body)
