"""Program slices: what each number is computed from, through values, memory or the tape."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable

from unspool.analysis.aliases import Aliases
from unspool.analysis.graphs import inverted, reachable
from unspool.ir import nodes, ops
from unspool.ir.core import Apply, Function, Op, Primitive, Value, is_const
from unspool.ir.effects import Via

# Floats to floats, with a jump or with an edge of the domain that exact operands often reach.
_ABRUPT = {
    *(*ops.ROUNDINGS, ops.fmod, ops.remainder, ops.copysign),
    *(ops.asin, ops.acos, ops.acosh, ops.atanh),
}
_CHOICES = {ops.minimum, ops.maximum, ops.select}


class Slices:
    """The nodes are values, root arrays standing for their contents, and fields of records."""

    def __init__(self, function: Function) -> None:
        self.aliases = Aliases(function)
        self._ops = self.aliases.graph.ops
        vias = (Via.COPY, Via.COMPUTE, Via.VALUE_ONLY)
        self._sources = self.aliases.graph.sources(*vias, memory=self.aliases.roots)

    def affecting_control(
        self, apart_from: Container[Primitive] = (), guards: bool = True
    ) -> set[Hashable]:
        """The floats that affect control flow: a comparison, an integer or a jump is computed.

        A pass that changes how only the other values round leaves every branch, index and trip
        count as it was. So a replay takes the path of the run that it repeats. Without `guards`,
        the tests `x != 0` that may only guard a product with a slope do not count.
        """
        ignored = set() if guards else self._zero_guards()
        applies = (
            op
            for op in self._ops
            if isinstance(op, Apply) and op.primitive not in apart_from and op not in ignored
        )
        abrupt = (op for op in applies if op.primitive in _ABRUPT or not op.result.scalar.is_float)
        return self.upstream(v for op in abrupt for v in op.operands if v.scalar.is_float)

    def _zero_guards(self) -> set[Op]:
        loops = (op for op in self._ops if isinstance(op, nodes.Loop))
        ending = self.upstream(value for loop in loops for value in (loop.limit, loop.stop))
        tests = (op for op in self._ops if isinstance(op, Apply) and op.primitive is ops.ne)
        return {
            op
            for op in tests
            if any(is_const(value, 0) for value in op.operands) and op.result not in ending
        }

    def chosen_from(self, values: Iterable[Value]) -> set[Hashable]:
        """What may be one of `values` to the bit by way of a choice, as their maximum is."""
        sources, choices = dict(self._sources), set[Hashable]()
        for op in self._ops:
            if isinstance(op, nodes.Parallel):
                pairs = zip(op.results, op.reductions, strict=True)
                choices.update(result for result, combiner in pairs if combiner in _CHOICES)
            elif isinstance(op, Apply) and op.primitive in _CHOICES:
                choices.add(op.result)
            elif isinstance(op, Apply):
                sources.pop(op.result, None)
        copies = inverted(sources)
        return reachable(choices & reachable(values, copies), copies)

    def upstream(self, values: Iterable[Value]) -> set[Hashable]:
        return reachable(values, self._sources)

    def downstream(self, values: Iterable[Value]) -> set[Hashable]:
        return reachable(values, inverted(self._sources))
