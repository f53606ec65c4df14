"""Removing `Derive`, innermost first.

    y, g = derive[reverse] x, c (x) { ... a ... }   ->   the operations of pullback(f)(x, a, c)

The block is closed over what it captures, which makes a function `f`. That is expanded in turn,
optimised and differentiated, and the result is inlined. Only its parameters are perturbed, and an
outer derivative sees nothing but ordinary code, so the two cannot be confused.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import dropwhile

from unspool import passes
from unspool.ad import arrays, kinks, symmetry
from unspool.ad.closures import hoist_loads
from unspool.ad.completion import completed
from unspool.ad.forward import forward
from unspool.ad.jacobian import jacobian
from unspool.ad.reverse import pullback
from unspool.analysis.aliases import Aliases
from unspool.analysis.effects import written_parameters, written_roots
from unspool.ir import build, nodes
from unspool.ir.core import Apply, Block, Function, Op, Value, emit
from unspool.ir.nodes import Mode
from unspool.ir.notes import Legalization, Note
from unspool.ir.traverse import Rewriter, block_captures, captures, definitions, walk
from unspool.passes.loops.serialize import serial_loops
from unspool.passes.lowering import as_kernel_code
from unspool.passes.memory.snapshots import borrow_shared_arrays
from unspool.staging.derivatives import differentiated

_NEEDS_HOST = "a derivative in it needs arrays that a kernel cannot have"


@dataclass(frozen=True)
class _Surroundings:
    checkpointed: bool
    optimistic: bool = False  # Whether nothing has happened yet, so that the call can start again.
    in_kernel: bool = False
    outer: tuple[Mode, ...] = ()  # The derivatives that are still to come, the next one first.
    direct: bool = False  # Whether the next derivative takes this one's results as they are.
    few_arrays: bool = True  # Whether a kernel can have only so many.
    past_kinks: bool = True  # Whether second derivatives are taken as `kinks` describes.
    for_gpu: bool = False

    def has_work_in(self, code: Sequence[Op]) -> bool:
        kinds = (nodes.Derive, nodes.Custom) if self.outer else nodes.Derive
        return any(isinstance(op, kinds) for op in walk(code))

    def under(self, mode: Mode) -> _Surroundings:
        return replace(self, outer=(mode, *self.outer))

    def after(self, mode: Mode) -> _Surroundings:
        """For a rule, which the first such derivative puts to use and the later ones meet."""
        return replace(self, optimistic=False, outer=self.outer[self.outer.index(mode) + 1 :])


class _NeedsHost(Exception):
    """A derivative cannot be written as the code of a kernel."""


def carry_out(
    function: Function,
    checkpointed: bool,
    optimistic: bool = False,
    few_arrays: bool = True,
    past_kinks: bool = True,
) -> Function:
    """`function` without `Call` or `Derive`, and ready for `passes.finish`."""
    around = _Surroundings(
        checkpointed,
        optimistic,
        few_arrays=few_arrays,
        past_kinks=past_kinks,
        for_gpu=function.for_gpu,
    )
    function = passes.remove_calls(function)
    if any(_is_derive(op) and op.location for op in walk(function.body.ops)):
        function = borrow_shared_arrays(function)
    # Optimising a plain derivative again would find little that `finish` does not.
    return _expanded(function, around) if _only_derives(function) else _prepared(function, around)


def _only_derives(function: Function) -> bool:
    """Whether it is a derivative that Python calls, with none of the user's code around it."""
    code = function.body.ops
    return all(op.location is None for op in code) and any(map(_is_derive, code))


def _ends_in_derivative(function: Function) -> bool:
    """Whether it has one derivative, and computes no float from that."""
    code = function.body.ops
    first = next((k for k, op in enumerate(code) if any(map(_is_derive, walk([op])))), None)
    if first is None:
        return False
    computes = (
        _is_derive(op) or (isinstance(op, Apply) and op.result.scalar.is_float)
        for op in walk(code[first + 1 :])
    )
    return _is_derive(code[first]) and not any(computes)


def _is_derive(op: Op) -> bool:
    return isinstance(op, nodes.Derive)


def _prepared(function: Function, around: _Surroundings) -> Function:
    """`function`, ready to be differentiated."""
    optimistic = around.optimistic and not _only_derives(function)
    function = _expanded(function, around)
    if not around.in_kernel:
        function = passes.optimize(replace(function, for_gpu=around.for_gpu), optimistic)
    elif (code := as_kernel_code(function)) is not None:
        function = passes.optimize_kernel_code(code)
    else:
        raise _NeedsHost
    if len(around.outer) < 2 or not around.past_kinks:
        return function
    # Other code that uses the first derivative must get the same one as it does without a second.
    return kinks.give_norms_rates(kinks.break_ties(function) if around.direct else function)


def _expanded(function: Function, around: _Surroundings) -> Function:
    if not around.has_work_in(function.body.ops):
        return function
    optimistic = around.optimistic and _only_derives(function)
    around = replace(around, optimistic=optimistic, direct=_ends_in_derivative(function))
    expander = _Expander(function, around)
    body = expander.block(function.body)
    notes = tuple(dict.fromkeys([*function.notes, *expander.notes]))
    return Function(function.name, body, function.checkpointed or expander.checkpointed, notes)


class _Expander(Rewriter):
    def __init__(self, function: Function, around: _Surroundings) -> None:
        super().__init__()
        self.around = around
        self.notes: list[Note] = []
        self.checkpointed = False
        self.passed_on = _handles_passed_on(function.body)
        self.aliases = cache(lambda: Aliases(function))
        self.kernel: nodes.Parallel | None = None
        self.reads_stale = False  # Of the derivative at hand.

    def rewrite(self, op: Op) -> Sequence[Value]:
        if isinstance(op, nodes.Derive):
            loads, rest = hoist_loads(op) if self.around.outer else ([], op)
            self.run(loads)
            self.reads_stale = self.is_overwritten_in_kernel(op, rest)
            pairs = zip(op.results, self.derive(rest), strict=True)
            return [arrays.as_type(v, old.type) if old in self.passed_on else v for old, v in pairs]
        if isinstance(op, nodes.Parallel | nodes.Custom) and self.around.has_work_in([op]):
            return self.parallel(op) if isinstance(op, nodes.Parallel) else self.custom(op)
        return self.copy(op)

    @contextmanager
    def within(self, around: _Surroundings) -> Iterator[None]:
        before, self.around = self.around, around
        try:
            yield
        finally:
            self.around = before

    def parallel(self, op: nodes.Parallel) -> Sequence[Value]:
        if self.around.in_kernel:
            return self.copy(op)
        self.kernel = op
        try:
            with self.within(replace(self.around, in_kernel=True)):
                return self.copy(op)
        except _NeedsHost:
            self.notes.append(Legalization.SERIAL.at(op.location, _NEEDS_HOST))
            return self.rewrite(serial_loops(op))[1:]

    def is_overwritten_in_kernel(self, op: nodes.Derive, rest: nodes.Derive) -> bool:
        """Whether the iteration goes on to write a shared array that the `rest` of `op` uses."""
        if not (self.kernel and self.around.in_kernel and Mode.REVERSE in self.around.outer):
            return False
        later = list(dropwhile(lambda step: op not in walk([step]), self.kernel.body.ops))
        shared = written_roots(later, self.aliases()) - definitions([self.kernel]).keys()
        used = (value for value in captures([rest]) if value.is_array)
        return any(not shared.isdisjoint(self.aliases().roots(array)) for array in used)

    def custom(self, op: nodes.Custom) -> Sequence[Value]:
        """Ready the rules that a derivative is going to use, and leave out the others."""
        if not self.around.outer:
            return self.map(output for output in op.outputs if not output.is_array)
        op, operands = completed(op, self.around.outer), self.map(op.operands)
        blocks = [Block(build.fresh(op.rule.params), (), operands[: len(op.inputs)])]  # Never used.
        for place, mode in enumerate((Mode.REVERSE, Mode.FORWARD)):
            if mode in self.around.outer:
                with self.within(self.around.after(mode)):
                    blocks[place:] = [self.block(op.blocks[place])]
        results = build.fresh(op.results)
        return emit(replace(op, operands=operands, blocks=tuple(blocks), results=results)).results

    def derive(self, op: nodes.Derive) -> Sequence[Value]:
        captured = block_captures(op.body)
        body = Rewriter().block(Block((*op.body.params, *captured), op.body.ops, op.body.yields))
        function, wrt = Function("", body), tuple(range(len(op.inputs)))
        with self.within(replace(self.around, outer=()) if op.frozen else self.around):
            if op.mode is Mode.REVERSE:
                made = self.reverse(function, wrt, op.of)
            else:
                prepared = _prepared(function, self.around.under(Mode.FORWARD))
                if self.loses_curvature(prepared, wrt):
                    made = self.under_rules(differentiated(function, op.mode, wrt, op.of))
                elif op.mode is Mode.FORWARD:
                    made = forward(prepared, wrt)
                else:
                    made = self.jacobian(function, prepared, wrt, op.of)
        if op.frozen and Mode.REVERSE in self.around.outer:
            made = symmetry.as_inactive_code(made)
        self.notes += made.notes
        self.checkpointed |= made.checkpointed
        pairs = zip(self.map([*op.inputs, *captured, *op.seeds]), made.body.params, strict=True)
        arguments = [arrays.as_type(value, param.type) for value, param in pairs]
        return Rewriter().inline((passes.strip_prints(made) if op.quiet else made).body, arguments)

    def loses_curvature(self, prepared: Function, wrt: tuple[int, ...]) -> bool:
        """Whether ties stay split for the code that uses a derivative, and another passes that.

        It is then hidden under rules. Those are direct second derivatives, which break ties.
        """
        around = self.around
        is_used = bool(around.outer) and around.past_kinks and not around.direct
        return is_used and kinks.has_ties(prepared, wrt)

    def rules(self, function: Function) -> symmetry.Rules:
        around = self.around
        if around.in_kernel and (self.reads_stale or written_parameters(function)):
            raise _NeedsHost  # It is going to copy an array that other iterations write too.
        return symmetry.Rules(
            around.outer, around.in_kernel, lambda f, mode: _expanded(f, around.after(mode))
        )

    def under_rules(self, derivative: Function) -> Function:
        alone = replace(self.around, outer=(), optimistic=False)
        return self.rules(derivative).opaque(derivative, lambda pure: _expanded(pure, alone))

    def reverse(self, function: Function, wrt: tuple[int, ...], of: tuple[int, ...]) -> Function:
        around = self.around

        def pullback_of(function: Function) -> tuple[Function, bool]:
            prepared = _prepared(function, around.under(Mode.REVERSE))
            made = pullback(prepared, wrt, of, around.checkpointed, around.in_kernel)
            is_opaque = Mode.REVERSE in around.outer and symmetry.is_needed(prepared, made)
            return made, is_opaque or self.loses_curvature(prepared, wrt)

        made, needs_rules = pullback_of(function)
        if not needs_rules:
            return symmetry.as_ordinary_code(made) if Mode.REVERSE in around.outer else made
        rules = self.rules(function)
        return rules.pullback(function, wrt, of, made, lambda pure: pullback_of(pure)[0])

    def jacobian(
        self, function: Function, prepared: Function, wrt: tuple[int, ...], of: tuple[int, ...]
    ) -> Function:
        """By rows only where that puts no reverse sweep inside another."""
        around = self.around
        nested = Mode.REVERSE in around.outer or any(
            map(nodes.may_reverse, walk(function.body.ops))
        )

        def by_rows() -> Function:
            has_rules = any(isinstance(op, nodes.Custom) for op in walk(function.body.ops))
            source = _prepared(function, around.under(Mode.REVERSE)) if has_rules else prepared
            return pullback(source, wrt, of, around.checkpointed, around.in_kernel)

        return jacobian(prepared, wrt, of, None if nested else by_rows, around.few_arrays)


def _handles_passed_on(body: Block) -> set[Value]:
    """The arrays whose exact type matters, since more is done with them than reading them."""
    found: set[Value] = set()
    for op in walk(body.ops):
        if not isinstance(op, nodes.Load | nodes.Dim):
            found.update(op.operands, *(block.yields for block in op.blocks))
        if isinstance(op, nodes.Derive):
            found.update(block_captures(op.body))
    return found
