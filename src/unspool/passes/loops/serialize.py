"""Serialisation of parallel loops.

parallel(m, n, add s) i, j: f(i, j)   ->   loop(m, s) i: loop(n, s) j: s + f(i, j)
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from unspool.ir import build, nodes
from unspool.ir.array_ops import emit_body
from unspool.ir.build import Values
from unspool.ir.core import FALSE, Op, Value, at, collect, emit, emit_all
from unspool.ir.traverse import edited
from unspool.ir.types import I64


def serial_loops(loop: nodes.Parallel) -> nodes.Loop:
    """The nest that runs the iterations in order, with the same indices, body and results."""

    def nest(axis: int, inits: Values, results: Values) -> nodes.Loop:
        def trip(_: Value, *totals: Value) -> Values:
            if axis + 1 < len(loop.extents):
                return (FALSE, *emit(nest(axis + 1, totals, build.fresh(totals))).results[1:])
            emit_all(loop.body.ops)
            triples = zip(loop.reductions, totals, loop.body.yields, strict=True)
            return (FALSE, *(combine(total, term) for combine, total, term in triples))

        body = build.block((loop.body.params[axis], *build.fresh(inits)), trip)
        operands = (loop.extents[axis], *inits)
        return nodes.Loop(operands=operands, blocks=(body,), results=(Value(I64), *results))

    with at(loop.location), collect():
        return nest(0, loop.inits, loop.results)


def all_serial(ops: Iterable[Op]) -> tuple[Op, ...]:
    """`ops`, with every parallel loop and array operation, at any depth, made serial loops."""

    def change(op: Op) -> list[Op] | None:
        if isinstance(op, nodes.ArrayOp):
            with at(op.location), collect() as body:
                emit_body(op, in_kernel=True)
            return body
        return [serial_loops(serial_inside(op))] if isinstance(op, nodes.Parallel) else None

    return edited(ops, change)


def serial_inside(loop: nodes.Parallel) -> nodes.Parallel:
    return replace(loop, blocks=(replace(loop.body, ops=all_serial(loop.body.ops)),))
