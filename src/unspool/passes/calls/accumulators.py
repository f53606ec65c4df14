"""A float32 sum that a recursion passes along starts again in each call, and so keeps its digits.

    total = visit(node, total)    ->    total = total + visit(node, -0.0)

That is pairwise summation for a tree, and a loop round the call has a sum that can be blocked.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from dataclasses import replace

from unspool.analysis.reductions import Chain
from unspool.ir import nodes, ops
from unspool.ir.core import Apply, Block, Function, Op, Value
from unspool.ir.traverse import callees, edited, edited_module, walk
from unspool.ir.types import F32
from unspool.passes.editing import empty_sum

# For each callee, from the place of a parameter to that of the result which is it plus some terms.
_Sums = Mapping[nodes.Callee, Mapping[int, int]]


def restart_sums(function: Function, recursive: Container[nodes.Callee]) -> Function:
    sums = {callee: dict(_guesses(callee.body)) for callee in callees(function.body.ops)}
    # Each guess is proved by induction on the depth: it may rely on those about its calls.
    while (proved := {callee: _proved(callee, sums) for callee in sums}) != sums:
        sums = proved
    chosen = {callee: found for callee, found in sums.items() if found and callee in recursive}

    def change(body: Block) -> Block:
        # A tail call needs no frame, and would add its terms one by one either way.
        return _restarted(body, chosen, () if body is function.body else _returned(body))

    return edited_module(function, change) if chosen else function


def _guesses(body: Block) -> Iterator[tuple[int, int]]:
    floats = [k for k, value in enumerate(body.yields) if value.type is F32]
    for place, param in enumerate(body.params):
        namesakes = [k for k in floats if body.yields[k].name == param.name]
        if param.type is F32 and len(results := namesakes or floats) == 1:
            yield place, results[0]


def _proved(callee: nodes.Callee, sums: _Sums) -> dict[int, int]:
    def holds(place: int, result: int) -> bool:
        chain = Chain(body.params[place])
        if not chain.follow(body) or not chain.combiners <= {ops.add}:
            return False
        return [k for k, value in enumerate(body.yields) if value in chain.running] == [result]

    body = _restarted(callee.body, sums) if sums[callee] else callee.body
    return {place: result for place, result in sums[callee].items() if holds(place, result)}


def _restarted(body: Block, sums: _Sums, kept: Container[Value] = ()) -> Block:
    def change(op: Op) -> list[Op] | None:
        if not isinstance(op, nodes.Call):
            return None
        operands, results, additions = list(op.operands), list(op.results), list[Op]()
        for place, result in sums.get(op.callee, {}).items():
            if op.results[result] not in kept:
                before, after = operands[place], results[result]
                operands[place], results[result] = empty_sum(before), Value(F32, after.name)
                terms = (before, results[result])
                addition = Apply(primitive=ops.add, operands=terms, results=(after,))
                additions.insert(0, replace(addition, location=op.location))
        return [replace(op, operands=tuple(operands), results=tuple(results)), *additions]

    return replace(body, ops=edited(body.ops, change))


def _returned(body: Block) -> set[Value]:
    """Its yields, and what they are in each arm of a branch."""
    found = set(body.yields)
    for op in walk(body.ops):
        if isinstance(op, nodes.If):
            for arm in op.blocks:
                found.update(
                    v for v, end in zip(arm.yields, op.results, strict=True) if end in found
                )
    return found
