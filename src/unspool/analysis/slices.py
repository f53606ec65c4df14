"""Program slices: what each number is computed from, through values, memory or the tape."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable

import numpy as np

from unspool.analysis.aliases import Aliases
from unspool.analysis.graphs import inverted, reachable
from unspool.ir import nodes, ops
from unspool.ir.core import Apply, Function, Op, Primitive, Value, const, is_const
from unspool.ir.effects import Via
from unspool.ir.traverse import definitions
from unspool.ir.types import F32

# Floats to floats, with a jump or with an edge of the domain that exact operands often reach.
_ABRUPT = {
    *(*ops.ROUNDINGS, ops.fmod, ops.remainder, ops.copysign),
    *(ops.asin, ops.acos, ops.acosh, ops.atanh),
}
_CHOICES = {ops.minimum, ops.maximum, ops.select}
LARGEST = const(F32, np.finfo(np.float32).max)


def _applies(op: Op, primitive: Primitive) -> bool:
    return isinstance(op, Apply) and op.primitive is primitive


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
        the tests `x != 0` that may only guard a product with a slope do not count, nor do those
        that only choose the greater or the lesser of two numbers, or find that a sum is finite.
        """
        ignored = set() if guards else self._zero_guards() | self._harmless_tests()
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
        tests = (op for op in self._ops if _applies(op, ops.ne))
        return {
            op
            for op in tests
            if any(is_const(value, 0) for value in op.operands) and op.result not in ending
        }

    def _harmless_tests(self) -> set[Op]:
        bounds = (op for op in self._ops if _applies(op, ops.le) and op.operands[1] is LARGEST)
        tests = {op.result: op for op in self._ops if _applies(op, ops.lt)}
        for op in self._ops:
            yields = (value for block in op.blocks for value in block.yields)
            for value in tests.keys() & {*op.operands, *yields}:
                if not (
                    _applies(op, ops.select) and {*op.operands[1:]} == {*tests[value].operands}
                ):
                    del tests[value]
        return {*bounds, *tests.values()}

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

    def upstream_in(self, loop: nodes.Loop, values: Iterable[Value]) -> set[Hashable]:
        """As `upstream`, within one run of `loop`."""
        inside = definitions(loop.body.ops).keys() | loop.body.params
        found, pending = set[Hashable](), list[Hashable](values)
        for node in pending:
            is_outside = isinstance(node, Value) and not node.is_array and node not in inside
            if not is_outside and node not in found:
                found.add(node)
                pending += self._sources.get(node, ())
        return found

    def downstream(self, values: Iterable[Value]) -> set[Hashable]:
        return reachable(values, inverted(self._sources))
