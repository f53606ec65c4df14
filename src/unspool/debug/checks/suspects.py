"""The lines that are likely to be why a derivative disagrees with finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from unspool.analysis.decisions import COMPARISONS, Decisions
from unspool.debug.checks.instrumentation import Serializer
from unspool.errors import Location, describe
from unspool.ir import build, nodes, ops
from unspool.ir.core import Apply, Function, Op, Primitive, Value
from unspool.ir.traverse import Rewriter, walk, walk_module
from unspool.ir.types import BOOL
from unspool.passes import remove_calls

# Whether an operation has no derivative at these operands.
_AT_KINK: dict[Primitive, Callable[..., Value]] = {
    **{each: lambda x: ops.eq(x, 0) for each in (ops.absolute, ops.sqrt, ops.cbrt)},
    **{each: lambda x: ops.eq(x, ops.floor(x)) for each in (ops.floor, ops.ceil, ops.trunc)},
    **{each: lambda x, y: ops.eq(x, y) for each in (ops.minimum, ops.maximum, *COMPARISONS)},
    ops.copysign: lambda x, y: ops.eq(x, 0) | ops.eq(y, 0),
    ops.hypot: lambda x, y: ops.eq(x, 0) & ops.eq(y, 0),
}
_KINK = "at these arguments this is at a kink or a tie, where it has no derivative"
_TOLERANCE = "this ends a loop on a tolerance: the value may converge before its derivative does"
_COMPARED = "the result follows it through comparisons, such as this one, which have no slope"
_POLISH = "give a search a `custom_gradient`, or follow it with one Newton step"


def diagnosis(
    reason: str, function: Function, place: int, run: Callable[[Function], Sequence[Any]]
) -> str:
    """The message for a wrong derivative by parameter `place`. `run` takes the same arguments."""
    everything = list(walk_module(function.body.ops))
    if any(isinstance(op, nodes.Custom) for op in everything):
        return describe(reason, hint="check the rule given to `custom_gradient`")
    function = Serializer().function(remove_calls(function, share=False))
    decisions = Decisions(function.body, function.body.yields[:1])
    inputs = [function.body.params[place]]
    if searches := list(decisions.blind_searches(inputs)):
        return describe(reason, notes=_notes(searches, _COMPARED), hint=_POLISH)
    tests = decisions.tolerance_tests(inputs)
    deciding = decisions.comparisons_of(inputs)
    active = decisions.computed_from(inputs) & decisions.computing
    sites = [
        op
        for op in walk(function.body.ops)
        if isinstance(op, Apply) and op.primitive in _AT_KINK
        if op.result in active or op in deciding
    ]
    reached = run(_with_flags(function, sites))[0] if sites else []
    kinks = [op for op, is_reached in zip(sites, reached, strict=True) if is_reached]
    if kinks:
        hint = "write it without the kink or the special case, or check at a point nearby"
    elif tests:
        hint = "run some trips more, or give the solver a `custom_gradient`"
    elif deciding and inputs[0] not in active:
        return describe(reason, notes=_notes(deciding, _COMPARED), hint=_POLISH)
    elif any(isinstance(op, Apply) and op.primitive is ops.stop_gradient for op in everything):
        hint = "finite differences do not obey `stop_gradient`"
    else:
        hint = "run `check_races`, and look for a tie in a reduction or a sort"
    return describe(reason, notes=_notes(kinks, _KINK) + _notes(tests, _TOLERANCE), hint=hint)


def _notes(culprits: Sequence[Op], text: str) -> list[tuple[Location, str]]:
    places = dict.fromkeys(op.location for op in culprits if op.location is not None)
    return [(place, text) for place in places][:3]


def _with_flags(function: Function, sites: Sequence[Apply]) -> Function:
    """A program that gives, for each site, whether it was ever at its kink."""

    def body(*params: Value) -> list[Value]:
        flags = build.alloc(BOOL, [build.i64(len(sites))], zeroed=True)
        _Flagger(sites, flags).inline(function.body, params)
        return [flags]

    return replace(function, body=build.block(build.fresh(function.body.params), body))


class _Flagger(Rewriter):
    def __init__(self, sites: Sequence[Apply], flags: Value) -> None:
        super().__init__()
        self.numbers = {op: build.i64(number) for number, op in enumerate(sites)}
        self.flags = flags

    def rewrite(self, op: Op) -> Sequence[Value]:
        if isinstance(op, nodes.Derive):
            return Rewriter(self.mapping).copy(op)
        if isinstance(op, Apply) and op in self.numbers:
            at, here = [self.numbers[op]], _AT_KINK[op.primitive](*self.map(op.operands))
            build.store(self.flags, at, build.load(self.flags, at) | here)
        return self.copy(op)
