"""Reverse mode over reverse mode, by the symmetry of second derivatives.

The tape has no adjoint. So a pullback that uses one is hidden from the derivatives around it, under
a `Custom` whose rules are pullbacks again. With g = J'c, each reverses the tangent Jv:

    reverse    for a cotangent v of g, v.g = c.(Jv), whose gradient is wanted
    forward    for tangents v of x and d of c, that of g is the gradient of c.(Jv) + d.y

The outer sweep then stores only the arguments of the inner one, and none of its history.
A derivative that meets ties is hidden too, in any mode, so that its rules can break them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from unspool.ad import arrays, rules
from unspool.analysis.effects import written_parameters
from unspool.ir import build, nodes, ops
from unspool.ir.core import Apply, Block, Function, Op, Value, emit
from unspool.ir.nodes import Mode
from unspool.ir.traverse import Rewriter, walk
from unspool.staging.derivatives import Positions, differentiated, float_places
from unspool.staging.purity import without_effects


def is_needed(function: Function, pullback: Function) -> bool:
    """Whether reverse mode cannot simply go through `pullback`, which was made of `function`."""
    # Second derivatives at repeated singular values are right only if forward mode comes first.
    reads_tangents = any(
        isinstance(op, Apply) and op.primitive is ops.tangent for op in walk(function.body.ops)
    )
    return reads_tangents or any(isinstance(op, nodes.Push) for op in walk(pullback.body.ops))


def as_ordinary_code(pullback: Function) -> Function:
    """A pullback with no tape, in a form that reverse mode can go through."""
    return _Ascending().function(as_inactive_code(pullback))


def as_inactive_code(pullback: Function) -> Function:
    """Any pullback, in a form that other derivatives can run so long as they pass it by."""
    return _PlainArrays().function(pullback)


class _Ascending(Rewriter):
    """A sweep takes every loop to count up: it pops, and replays, from the last counter down."""

    def rewrite(self, op: Op) -> Sequence[Value]:
        if not (isinstance(op, nodes.Loop) and op.descending):
            return self.copy(op)
        limit, *inits = self.map(op.operands)
        return build.loop(
            limit, inits, lambda k, *carried: self.inline(op.body, [limit - 1 - k, *carried])
        )


class _PlainArrays(Rewriter):
    """Gradient arrays become plain ones, so that no other sweep takes them as its own."""

    def block(self, block: Block) -> Block:
        return build.block(_plain(block.params), lambda *params: self.inline(block, params))

    def rewrite(self, op: Op) -> Sequence[Value]:
        operands, blocks = self.map(op.operands), tuple(map(self.block, op.blocks))
        if isinstance(op, nodes.Accumulate):
            return emit(nodes.AddTo(operands=operands)).results
        results = _plain(op.results)
        return emit(replace(op, operands=operands, blocks=blocks, results=results)).results


def _plain(values: Sequence[Value]) -> tuple[Value, ...]:
    return tuple(
        Value(replace(v.array, gradient=False) if v.is_array else v.type, v.name) for v in values
    )


@dataclass(frozen=True)
class Rules:
    """Makes pullbacks that the derivatives `outer` can pass. `expand` readies a rule for a mode."""

    outer: tuple[Mode, ...]
    in_kernel: bool
    expand: Callable[[Function, Mode], Function]

    def pullback(
        self,
        function: Function,
        wrt: Positions,
        of: Positions,
        made: Function,
        make: Callable[[Function], Function],
    ) -> Function:
        """`made` is the plain pullback of `function`, and `make` gives that of any other."""
        body, written = function.body, written_parameters(function)
        if written:
            function = without_effects(function, [*body.yields, *(body.params[k] for k in written)])
        hidden = as_inactive_code(make(function) if written else made)

        count = len(body.params)

        def writer(given: Sequence[Value]) -> _RuleWriter:
            return _RuleWriter(function, wrt, of, given[:count], given[count:], self.expand)

        return self.calling(hidden, writer, written, len(body.yields))

    def opaque(self, function: Function, make: Callable[[Function], Function]) -> Function:
        """`function` under rules that are its plain derivatives. `make` gives its own code."""
        body, written = function.body, written_parameters(function)
        if written:
            function = without_effects(function, [*body.yields, *(body.params[k] for k in written)])
        writer = partial(_PlainRuleWriter, function, self.expand)
        return self.calling(as_inactive_code(make(function)), writer, written, len(body.yields))

    def calling(
        self,
        hidden: Function,
        writer_for: Callable[[Sequence[Value]], _RuleWriter | _PlainRuleWriter],
        written: Collection[int],
        count: int,
    ) -> Function:
        """After `count` results, `hidden` gives what the `written` parameters are to hold."""

        # Arrays that can take each other's place are active together, so host code gets its own.
        code = [] if self.in_kernel else list(walk(hidden.body.ops))
        indexed = (nodes.Load, nodes.Dim, nodes.ArrayOp)
        passed_on = {v for op in code if not isinstance(op, indexed) for v in op.operands}
        passed_on.update(v for op in code for block in op.blocks for v in block.yields)

        def with_rules(*params: Value) -> list[Value]:
            pairs = zip(hidden.body.params, params, strict=True)
            apart = [rules.stopped(v) if v.is_array and old in passed_on else v for old, v in pairs]
            made, given = Rewriter().inline(hidden.body, apart), list(params)
            if Mode.REVERSE in self.outer[:-1]:  # A later derivative may meet it in a replay.
                given = [arrays.copy_of(v, build.shape(v)) if v.is_array else v for v in given]
            writer = writer_for(given)
            forward = writer.forward if Mode.FORWARD in self.outer else None
            unused = [given[place] for place in float_places(given)]
            reverse = writer.reverse if Mode.REVERSE in self.outer else lambda _: unused
            results = rules.attached(given, made, reverse, forward)
            for place, content in zip(written, results[count:], strict=False):
                build.copy_into(params[place], content)
            return [*results[:count], *results[count + len(written) :]]

        return replace(hidden, body=build.block(build.fresh(hidden.body.params), with_rules))


@dataclass(frozen=True)
class _PlainRuleWriter:
    function: Function
    expand: Callable[[Function, Mode], Function]
    arguments: Sequence[Value]

    def run(self, mode: Mode, of: Positions, seeds: Sequence[Value]) -> Sequence[Value]:
        body = self.function.body
        derivative = differentiated(self.function, mode, float_places(body.params), of, quiet=True)
        results = Rewriter().inline(self.expand(derivative, mode).body, [*self.arguments, *seeds])
        return results[len(body.yields) :]

    def reverse(self, seeds: Sequence[Value]) -> Sequence[Value]:
        return self.run(Mode.REVERSE, float_places(self.function.body.yields), seeds)

    def forward(self, tangents: Sequence[Value]) -> Sequence[Value]:
        return self.run(Mode.FORWARD, (), tangents)


@dataclass(frozen=True)
class _RuleWriter:
    """For the pullback of `function` at `arguments`, with `cotangents` for the results `of`."""

    function: Function
    wrt: Positions
    of: Positions
    arguments: Sequence[Value]
    cotangents: Sequence[Value]
    expand: Callable[[Function, Mode], Function]

    @property
    def tangents_of(self) -> Positions:
        """Where forward mode puts the tangents of the results `of`."""
        yields = self.function.body.yields
        return tuple(len(yields) + float_places(yields).index(place) for place in self.of)

    def run(
        self, mode: Mode, along: Positions, wrt: Positions, of: Positions, seeds: Sequence[Value]
    ) -> Sequence[Value]:
        """Emit the pullback of the tangents `along` some parameters."""
        tangents = differentiated(self.function, Mode.FORWARD, along)
        both = differentiated(tangents, Mode.REVERSE, wrt, (*of, *self.tangents_of), quiet=True)
        arguments = [*self.arguments, *seeds, *self.cotangents]
        return Rewriter().inline(self.expand(both, mode).body, arguments)

    def reverse(self, seeds: Sequence[Value]) -> list[Value]:
        body = self.function.body
        inputs, values = float_places(body.params), float_places(body.yields)
        of_values, of_gradients = seeds[: len(values)], seeds[len(values) :]
        results = self.run(Mode.REVERSE, self.wrt, inputs, values, [*of_gradients, *of_values])
        return [*results[len(results) - len(inputs) :], *(results[k] for k in self.tangents_of)]

    def forward(self, tangents: Sequence[Value]) -> Sequence[Value]:
        body = self.function.body
        results = self.run(Mode.FORWARD, float_places(body.params), self.wrt, self.of, tangents)
        return results[len(body.yields) :]
