"""What each number is computed from, by whatever route: values, memory or the tape."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence

from unspool.analysis.aliases import Aliases
from unspool.analysis.graphs import reachable
from unspool.ir import nodes, ops
from unspool.ir.core import Apply, Function, Op, Primitive, Value
from unspool.ir.traverse import walk

# Floats to floats, with a jump or with an edge of the domain that exact operands often reach.
_ABRUPT = {
    *(ops.floor, ops.ceil, ops.trunc, ops.rint, ops.fmod, ops.remainder, ops.copysign),
    *(ops.asin, ops.acos, ops.acosh, ops.atanh),
}


class Flows:
    """The nodes are values, root arrays standing for their contents, and fields of records."""

    def __init__(self, function: Function) -> None:
        self.aliases = Aliases(function)
        self._ops = list(walk(function.body.ops))
        self._edges = [flow for op in self._ops for flow in _flows(op, self.aliases)]

    def decisive(self, apart_from: Container[Primitive] = ()) -> set[Hashable]:
        """Everything from which a comparison, an integer or a jump is computed.

        A pass that changes how only the other values round leaves every branch, index and trip
        count as it was. So a replay takes the path of the run that it repeats.
        """
        applies = (
            op for op in self._ops if isinstance(op, Apply) and op.primitive not in apart_from
        )
        abrupt = (op for op in applies if op.primitive in _ABRUPT or not op.result.scalar.is_float)
        return self.upstream(value for op in abrupt for value in op.operands)

    def upstream(self, values: Iterable[Value]) -> set[Hashable]:
        return _follow(values, self._edges)

    def downstream(self, values: Iterable[Value]) -> set[Hashable]:
        edges = ((source, [target]) for target, sources in self._edges for source in sources)
        return _follow(values, edges)


def _follow(
    starts: Iterable[Hashable], edges: Iterable[tuple[Hashable, Sequence[Hashable]]]
) -> set[Hashable]:
    neighbours: dict[Hashable, list[Hashable]] = defaultdict(list)
    for node, others in edges:
        neighbours[node] += others
    return reachable(starts, neighbours)


def _flows(op: Op, aliases: Aliases) -> Iterator[tuple[Hashable, Sequence[Hashable]]]:
    """Each node that `op` feeds, with what it feeds it from."""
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
