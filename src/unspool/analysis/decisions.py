"""Control dependence: results that an input moves only by deciding comparisons, as in bisection.

Calls are followed into their callees, with all the sites of one callee merged.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TypeGuard

from unspool.analysis.graphs import inverted, reachable
from unspool.analysis.summaries import effects_of
from unspool.ir import nodes, ops
from unspool.ir.core import Apply, Block, Const, Op, Value, is_const
from unspool.ir.effects import Flow, Via, pairwise
from unspool.ir.traverse import walk, walk_module
from unspool.ir.types import holds_floats

_Edges = dict[Hashable, list[Hashable]]
COMPARISONS = (ops.lt, ops.le, ops.eq, ops.ne)
_KEEPS_WHOLE = {
    *(ops.add, ops.sub, ops.mul, ops.neg, ops.absolute, ops.cast, ops.copysign),
    *(ops.select, ops.minimum, ops.maximum, ops.split_tie),
}


class Decisions:
    """How the `results` of a block depend on its values. Nothing passes a `stop_gradient`."""

    def __init__(self, block: Block, results: Sequence[Value]) -> None:
        self._block, self._results = block, results
        self._ops = list(walk_module(block.ops))
        self._data: _Edges = defaultdict(list)
        for op in self._ops:
            if isinstance(op, Apply) and op.primitive is ops.stop_gradient:
                continue
            for via, target, sources in _flows(op):
                self._data[target] += sources
                if via in (Via.COPY, Via.VIEW) and isinstance(target, Value) and target.is_array:
                    for source in sources:
                        self._data[source].append(target)
        self._floats = {
            target: list(filter(_is_float, sources))
            for target, sources in self._data.items()
            if _is_float(target)
        }
        self._signs = [
            op for op in self._ops if isinstance(op, Apply) and op.primitive is ops.copysign
        ]
        self._floats.update({op.result: [op.operands[0]] for op in self._signs})
        # The floats from which the results are computed by arithmetic alone.
        self.computing = reachable(results, self._floats)

    def computed_from(self, inputs: Iterable[Value]) -> set[Hashable]:
        return reachable(inputs, self._float_uses)

    def comparisons_of(self, inputs: Iterable[Value]) -> list[Apply]:
        """Those of floats computed from `inputs`, on whose outcome the results depend."""
        compared = self.computed_from(inputs)
        found = [op for op in self._comparisons if not compared.isdisjoint(op.operands)]
        found += (op for op in self._signs if op.operands[1] in compared)  # It compares with zero.
        return [op for op in found if op.result in self._deciding]

    def is_search(self, comparison: Apply) -> bool:
        """Whether it chooses what it compares in a later trip."""
        return comparison.result in reachable(comparison.operands, self._with_branches)

    def blind_searches(self, inputs: Sequence[Value]) -> Iterator[Apply]:
        """The comparisons that steer a loop to a point, if no trip computes it from `inputs`.

        The inputs may still give the first bracket, or reach the results by another way.
        """
        moving = self.computed_from(inputs)
        for loop in self._ops:
            if not isinstance(loop, nodes.Loop) or self.computing.isdisjoint(loop.body.params):
                continue
            body = list(walk_module(loop.body.ops))
            tests = list(filter(_is_comparison, body))
            inside: set[Hashable] = {v for op in body for v in _defined_by(op)} if tests else set()
            uses = inverted({value: self._floats.get(value, []) for value in inside})
            used = {*uses, *(operand for op in tests for operand in op.operands)}
            given = reachable((used & moving) - inside.union(loop.body.params), uses)
            if not self.computing.isdisjoint(given & inside):
                continue
            tried = reachable(self.computing.intersection(self._converging(loop)), uses)
            for op in tests:
                if (
                    not (given.isdisjoint(op.operands) or tried.isdisjoint(op.operands))
                    and self.is_search(op)
                    and op not in self.tolerance_tests(inputs)
                    and not self._is_polished(loop, inputs)
                ):
                    yield op

    def _converging(self, loop: nodes.Loop) -> Iterator[Value]:
        """The ends of a bracket, and the variables that move by a step that every trip halves.

        Others, such as a step size or a bouncing ball, do not follow a small change of the inputs.
        """
        behind = {c.param: reachable([c.next], self._floats) for c in loop.carries}
        kept = {c.param for c in loop.carries if c.param in reachable([c.next], self._choices)}
        steps = {c.param for c in loop.carries if _halves(self._applies.get(c.next), c.param)}
        for param, sources in behind.items():
            others = sources - {param}
            is_end = param in kept and any(param in behind[other] for other in kept & others)
            if is_end or not steps.isdisjoint(others):
                yield param

    def _is_polished(self, loop: nodes.Loop, inputs: Sequence[Value]) -> bool:
        """Whether a Newton step may follow, as `f(x, input) / slope(x)` of its result `x`."""
        carried = {*loop.body.params, *loop.results}
        around = {
            node: [use for use in uses if use not in carried]
            for node, uses in self._float_uses.items()
        }
        later, direct = reachable(loop.results, around), reachable(inputs, around)
        return any(
            isinstance(op, Apply)
            and op.primitive is ops.div
            and op.result in self.computing
            and op.operands[0] in direct
            and later.issuperset(op.operands)
            for op in self._ops
        )

    def tolerance_tests(self, inputs: Iterable[Value]) -> list[Apply]:
        """The comparisons that end a loop, of floats that the loop itself computes."""
        candidates, found = set(self.comparisons_of(inputs)), []
        flags = {node: given for node, given in self._with_branches.items() if not _is_float(node)}
        for loop in self._ops:
            if isinstance(loop, nodes.Loop):
                ending = reachable([loop.stop], flags)
                found += [op for op in walk([loop]) if op in candidates and op.result in ending]
        return [op for op in dict.fromkeys(found) if isinstance(op, Apply)]

    @cached_property
    def results_are_whole(self) -> bool:
        """Whether the results are whole numbers, such as counts, that only have a float's type."""
        applies = {value: op.primitive for value, op in self._applies.items()}
        whole = {value for value, primitive in applies.items() if primitive in ops.ROUNDINGS}
        edges = {node: given for node, given in self._floats.items() if node not in whole}
        inside = {value for op in self._ops for value in _defined_by(op)}

        def may_be_whole(value: Value) -> bool:
            if isinstance(value, Const):
                return float(value.value).is_integer()
            return value in inside and (value not in applies or applies[value] in _KEEPS_WHOLE)

        behind = reachable(self._results, edges) - whole
        return all(may_be_whole(node) for node in behind if isinstance(node, Value))

    @cached_property
    def _applies(self) -> dict[Value, Apply]:
        return {op.result: op for op in self._ops if isinstance(op, Apply)}

    @cached_property
    def _choices(self) -> _Edges:
        """The flow of floats, where no arithmetic changes them."""
        computed = {value for value, op in self._applies.items() if op.primitive is not ops.select}
        return {node: given for node, given in self._floats.items() if node not in computed}

    @cached_property
    def _float_uses(self) -> dict[Hashable, list[Hashable]]:
        return inverted(self._floats)

    @cached_property
    def _with_branches(self) -> _Edges:
        return self._with_control(nodes.If)

    @cached_property
    def _comparisons(self) -> list[Apply]:
        return list(filter(_is_comparison, self._ops))

    @cached_property
    def _deciding(self) -> set[Hashable]:
        return reachable(self._results, self._with_control(nodes.If, nodes.Repeat))

    def _with_control(self, *kinds: type[Op]) -> _Edges:
        """The data flow, and from what these operations give or write to the operations."""
        edges = defaultdict(list, {node: list(given) for node, given in self._data.items()})
        for op in self._ops:
            if isinstance(op, kinds):
                written = (array for inner in walk([op]) for array in effects_of(inner).writes)
                for target in (*op.results, *written):
                    edges[target].append(op)
        return edges


def _flows(op: Op) -> Sequence[Flow]:
    if not isinstance(op, nodes.Call):
        return op.flows()
    body = op.callee.body
    return [
        *pairwise(Via.COPY, body.params, op.operands),
        *pairwise(Via.COPY, op.results, body.yields),
    ]


def _defined_by(op: Op) -> Iterator[Value]:
    yield from op.results
    for block in (op.callee.body,) if isinstance(op, nodes.Call) else op.blocks:
        yield from block.params


def _halves(op: Apply | None, value: Value) -> bool:
    if op is None or op.primitive not in (ops.mul, ops.div) or value not in op.operands:
        return False
    return any(is_const(factor, 0.5 if op.primitive is ops.mul else 2) for factor in op.operands)


def _is_comparison(op: Op) -> TypeGuard[Apply]:
    compares = isinstance(op, Apply) and op.primitive in COMPARISONS
    return compares and all(map(_is_finite_float, op.operands))


def _is_float(node: Hashable) -> bool:
    return isinstance(node, Value) and holds_floats(node.type)


def _is_finite_float(value: Value) -> bool:
    is_infinity = isinstance(value, Const) and abs(value.value) == float("inf")
    return value.scalar.is_float and not is_infinity
