"""Reverse mode of a whole function: one function that sweeps forward and then back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from unspool.ad import arrays
from unspool.ad.reverse.own_rows import copy_own_rows
from unspool.ad.reverse.program import ShadowedFunction
from unspool.ad.reverse.splitting import rejoin_untaped_loops
from unspool.ad.reverse.sweep import Setting, Sweep
from unspool.ad.winners import replay_winners
from unspool.analysis.aliases import Aliases
from unspool.analysis.effects import written_roots
from unspool.ir import build, nodes
from unspool.ir.core import Block, Function, Op, Value, collect, const, emit_all
from unspool.ir.traverse import Rewriter, edited, walk
from unspool.ir.types import dense
from unspool.passes.dead_code import remove_dead_code


def gradient(function: Function, wrt: Sequence[int], of: int, checkpointed: bool) -> Function:
    """Yields the results, and then the gradient of result `of` for each parameter in `wrt`."""
    seed = const(function.body.yields[of].scalar, 1)
    function = replay_winners(function, wrt, [of])
    function = copy_own_rows(function) if checkpointed else function
    return _reverse(ShadowedFunction(function, wrt, [of], checkpointed), wrt, {of: seed}, ())


def pullback(
    function: Function,
    wrt: Sequence[int],
    of: Sequence[int],
    checkpointed: bool,
    in_kernel: bool = False,
) -> Function:
    """As `gradient`, with a further parameter for the cotangent of each result in `of`."""
    results = [function.body.yields[place] for place in of]
    cotangents = tuple(Value(dense(v.type), "cotangent") for v in results)
    function = replay_winners(function, wrt, of)
    function = copy_own_rows(function) if checkpointed and not in_kernel else function
    seeds = dict(zip(of, cotangents, strict=True))
    return _reverse(
        ShadowedFunction(function, wrt, of, checkpointed, in_kernel), wrt, seeds, cotangents
    )


def _reverse(
    program: ShadowedFunction,
    wrt: Sequence[int],
    seeds: dict[int, Value],
    cotangents: tuple[Value, ...],
) -> Function:
    source = program.function.body
    inputs = [source.params[place] for place in wrt]
    scalars = [value for value in inputs if not value.is_array]
    seeded = [(source.yields[place], seed) for place, seed in seeds.items()]
    reversal = Sweep(program, source, Setting(program.in_kernel)).reverse(
        [(result, seed) for result, seed in seeded if not result.is_array], scalars
    )
    with collect() as backward:
        for result, seed in seeded:
            if result.is_array and result in program.active:
                arrays.add_into(program.shadows[result], seed)
        emit_all(reversal.backward)
    gradients = program.shadows | dict(zip(scalars, reversal.adjoints, strict=True))
    yields = (*reversal.yields, *(gradients[value] for value in inputs))
    body = _keeping_outputs(source.params + cotangents, reversal.forward, backward, yields)
    notes = program.function.notes + tuple(dict.fromkeys(program.notes))
    derivative = Function(program.function.name, body, program.checkpointed, notes)
    return _count_history(rejoin_untaped_loops(remove_dead_code(derivative)))


def _keeping_outputs(
    params: tuple[Value, ...],
    forward: Sequence[Op],
    backward: Sequence[Op],
    yields: tuple[Value, ...],
) -> Block:
    """Reverse code may wind arrays back, but the caller must find them as one call leaves them."""
    aliases = Aliases(Function("", Block(params, (*forward, *backward), yields)))
    wound_back, written = written_roots(backward, aliases), written_roots(forward, aliases)
    visible = [
        value
        for value in dict.fromkeys(params + yields)
        if value.is_array and not value.array.gradient and aliases.roots(value) & wound_back
    ]
    if not visible:
        return Block(params, (*forward, *backward), yields)
    # An argument that the function only reads may be read-only, or in use elsewhere.
    borrowed = [value for value in visible if value in params and value not in written]

    def body(*_: Value) -> list[Value]:
        copier = Rewriter({array: arrays.copy_of(array, build.shape(array)) for array in borrowed})
        copier.run(forward)
        outputs = copier.map(value for value in visible if value not in borrowed)
        finals = [arrays.copy_of(array, build.shape(array)) for array in outputs]
        copier.run(backward)
        for array, final in zip(outputs, finals, strict=True):
            build.copy_into(array, final)
        return [value if value in borrowed else copier[value] for value in yields]

    return build.block(params, body)


def _count_history(function: Function) -> Function:
    """Mark the arrays that pile up: those made in a loop and kept alive by the tape."""
    aliases, everything = Aliases(function), list(walk(function.body.ops))
    pushed = (v for op in everything if isinstance(op, nodes.Push) for v in op.operands)
    kept = {root for value in pushed if value.is_array for root in aliases.roots(value)}

    def mark(op: Op) -> list[Op] | None:
        if isinstance(op, nodes.Alloc) and op.result in kept:
            return [replace(op, history=True)]
        return None

    def mark_in_loops(op: Op) -> tuple[Op, ...] | None:
        return edited([op], mark) if isinstance(op, nodes.Loop) else None

    body = replace(function.body, ops=edited(function.body.ops, mark_in_loops))
    return replace(function, body=body)
