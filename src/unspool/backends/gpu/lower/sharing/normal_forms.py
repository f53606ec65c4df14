"""Loops in the forms in which reductions and searches are recognised.

loop(m, best) j: loop(n, best) k: ...   ->   loop(m * n, best) t: j, k = divmod(t, n); ...
loop(m, seen) j: seen | f(j)            ->   loop(m, int(seen)) j: max(seen, int(f(j)))
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from unspool.analysis.dependence import Dependences
from unspool.analysis.reductions import only_reduces
from unspool.analysis.searches import search_in
from unspool.ir import build, nodes, ops
from unspool.ir.build import Values
from unspool.ir.core import FALSE, Apply, Block, Function, Op, Primitive, Value, at, collect, emit
from unspool.ir.traverse import Rewriter, captures, definitions, edited, outermost_loops, uses, walk
from unspool.ir.types import BOOL, I32
from unspool.passes.array_lowering.long_products import only_reads
from unspool.passes.editing import edit, rename

_OF_INTEGERS = {ops.or_: ops.maximum, ops.and_: ops.minimum}


def normalize_loops(function: Function) -> Function:
    """Of a function that is one kernel."""
    for counter in [loop.counter for loop in outermost_loops(function.body.ops)]:
        loop = next(op for op in outermost_loops(function.body.ops) if op.counter is counter)
        function = _with_coalesced_search(function, loop) or function
    return edit(function, _with_integer_flags)


def _with_coalesced_search(function: Function, outer: nodes.Loop) -> Function | None:
    nest = [outer]
    while inner := _sole_inner_loop(nest[-1]):
        nest.append(inner)
    if len(nest) == 1 or only_reduces(outer):
        return None
    footprint = Dependences(function).footprint(outer)
    lead_in = [op for loop in nest[:-1] for op in loop.body.ops[:-1]]
    if any(
        loop.stop is not FALSE or loop.descending or loop.limit in footprint.inside for loop in nest
    ):
        return None
    loads = (op for op in walk(lead_in) if isinstance(op, nodes.Load))
    if not only_reads(lead_in) or any(footprint.may_write(op.array) for op in loads):
        return None

    def trip(flat: Value, *state: Value) -> Values:
        copier = Rewriter()
        for loop, k in zip(nest, build.unflatten(flat, lengths), strict=True):
            inits = state if loop is outer else copier.map(loop.operands[1:])
            copier.bind(loop.body.params, [k, *inits])
            copier.run(loop.body.ops if loop is nest[-1] else loop.body.ops[:-1])
        for loop in reversed(nest[1:]):
            copier.bind(loop.results[1:], copier.map(loop.body.yields[1:]))
        return copier.map(outer.body.yields[1:])

    with at(outer.location), collect() as code:
        lengths = [ops.maximum(loop.limit, 0) for loop in nest]
        finals = build.for_(build.product(lengths), outer.operands[1:], trip)
    (whole,), replaced = outermost_loops(code), dict[Op, Sequence[Op]]({outer: code})
    body = replace(function.body, ops=edited(function.body.ops, replaced.get))
    renamed = dict(zip(outer.results, (lengths[0], *finals), strict=True))
    trial = rename(replace(function, body=body), renamed)
    whole = next(op for op in outermost_loops(trial.body.ops) if op.counter is whole.counter)
    return trial if search_in(whole, Dependences(trial)) else None


def _sole_inner_loop(outer: nodes.Loop) -> nodes.Loop | None:
    """The loop that ends its body, if the variables of `outer` only pass through that."""
    inner = outer.body.ops[-1] if outer.body.ops else None
    if not isinstance(inner, nodes.Loop) or len(inner.carries) != len(outer.carries):
        return None
    passed = {(carry.init, carry.result) for carry in inner.carries}
    others = captures([*outer.body.ops[:-1], Op(blocks=inner.blocks)])
    fits = all((c.param, c.next) in passed and c.param not in others for c in outer.carries)
    return inner if fits else None


def _with_integer_flags(loop: Op) -> Sequence[Value] | None:
    """If it carries flags that only gather conditions, and nothing else that is a bool."""
    if not isinstance(loop, nodes.Loop) or all(c.param.type is not BOOL for c in loop.carries):
        return None
    made, used = definitions(loop.body.ops), list(uses(loop))
    links: dict[Op, Primitive] = {}
    for carry in loop.carries:
        if carry.param.type is BOOL:
            link = made.get(carry.next)
            if not isinstance(link, Apply) or link.primitive not in _OF_INTEGERS:
                return None
            if (
                carry.param not in link.operands
                or used.count(carry.param) + used.count(carry.next) > 2
            ):
                return None
            links[link] = _OF_INTEGERS[link.primitive]

    def widened(value: Value) -> Value:
        return build.cast(value, I32) if value.type is BOOL else value

    # Nothing is copied, since `edit` has yet to rename the results of the loops inside.
    wide = {param: Value(I32) for param in loop.body.params if param.type is BOOL}
    with collect() as code:
        for op in loop.body.ops:
            if op in links:
                wide[op.result] = links[op](*(widened(wide.get(v, v)) for v in op.operands))
            else:
                emit(op)
    params, nexts = (
        tuple(wide.get(v, v) for v in values) for values in (loop.body.params, loop.body.yields)
    )
    operands, body = tuple(map(widened, loop.operands)), Block(params, tuple(code), nexts)
    results = build.fresh(params)
    emit(replace(loop, operands=operands, blocks=(body,), results=results))
    return [
        new if new.type == old.type else ops.ne(new, 0)
        for new, old in zip(results, loop.results, strict=True)
    ]
