"""The float values whose last bit can matter, because something discontinuous depends on them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from unspool.analysis.aliases import Aliases
from unspool.ir import nodes, ops
from unspool.ir.core import Apply, Function, Op, Value
from unspool.ir.traverse import walk

# Floats to floats, with a jump or with an edge of the domain that exact operands often reach.
_ABRUPT = {
    *(ops.floor, ops.ceil, ops.trunc, ops.rint, ops.fmod, ops.remainder, ops.copysign),
    *(ops.asin, ops.acos, ops.acosh, ops.atanh),
}


def decisive_values(function: Function) -> set[Hashable]:
    """Every value from which a comparison, an integer or a jump is computed, by whatever route.

    A pass that changes how only the other values round leaves every branch, index and trip count
    as it was. So a replay still takes the path of the run that it repeats, and both take Python's.
    """
    aliases = Aliases(function)
    feeders: dict[Hashable, list[Hashable]] = defaultdict(list)
    pending: list[Hashable] = []
    for op in walk(function.body.ops):
        if isinstance(op, Apply) and (op.primitive in _ABRUPT or not op.result.scalar.is_float):
            pending += op.operands
        for target, sources in _flows(op, aliases):
            feeders[target] += sources
    decisive = set()
    while pending:
        if (node := pending.pop()) not in decisive:
            decisive.add(node)
            pending += feeders.get(node, ())
    return decisive


def _flows(op: Op, aliases: Aliases) -> Iterator[tuple[Hashable, Sequence[Hashable]]]:
    """Numbers flow between values, the contents of root arrays, and the fields of records."""
    match op:
        case Apply():
            yield op.result, op.operands
        case nodes.Load():
            yield op.result, list(aliases.roots(op.array))
        case nodes.Write():
            yield from ((root, [op.value]) for root in aliases.roots(op.array))
        case nodes.Push():
            yield from (((op.slot, n), [field]) for n, field in enumerate(op.operands))
        case nodes.Pop():
            yield from ((field, [(op.slot, n)]) for n, field in enumerate(op.results))
        case nodes.If():
            for arm in op.blocks:
                yield from _pairs(op.results, arm.yields)
        case nodes.Loop():
            for carry in op.carries:
                yield carry.param, [carry.init, carry.next]
                yield carry.result, [carry.param]
        case nodes.Parallel():
            yield from _pairs(op.results, op.inits)
            yield from _pairs(op.results, op.body.yields)
        case nodes.Custom():
            yield from _pairs(op.results, [value for value in op.outputs if not value.is_array])


def _pairs(
    targets: Sequence[Value], sources: Sequence[Value]
) -> Iterator[tuple[Hashable, Sequence[Hashable]]]:
    return ((target, [source]) for target, source in zip(targets, sources, strict=True))
