"""Activity analysis: which values vary with the inputs and matter to the outputs."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from unspool.ad.partials import FLAT
from unspool.analysis.dataflow import DataFlow
from unspool.analysis.graphs import inverted, reachable
from unspool.ir.core import Apply, Const, Function, Value
from unspool.ir.effects import Via
from unspool.ir.types import holds_floats


def active_values(
    function: Function, inputs: Iterable[Value], outputs: Iterable[Value]
) -> set[Value]:
    edges = derivative_flows(function)
    active = reachable(inputs, inverted(edges)) & reachable(outputs, edges)
    return {node for node in active if isinstance(node, Value)}


def derivative_flows(function: Function) -> dict[Hashable, list[Hashable]]:
    """Where each derivative comes from. Handles that can be the same array lead to each other."""
    graph = DataFlow(function.body.ops)
    sources = graph.sources(Via.COPY, Via.VIEW, Via.COMPUTE, Via.DERIVATIVE_ONLY)
    for handle, copy in graph.handles.items():
        for source in copy.sources:
            sources[source].append(handle)
    flat = {op.result for op in graph.ops if isinstance(op, Apply) and op.primitive in FLAT}
    return {
        target: list(filter(_can_vary, given))
        for target, given in sources.items()
        if _can_vary(target) and target not in flat
    }


def _can_vary(node: Hashable) -> bool:
    if isinstance(node, Value):
        return holds_floats(node.type) and not isinstance(node, Const)
    return True
