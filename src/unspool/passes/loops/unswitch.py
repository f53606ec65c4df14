"""Loop unswitching, on the conditions that the front end has marked as seldom true."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from unspool.ir import build, nodes
from unspool.ir.core import FALSE, Apply, Function, Op, Value, at, collect, emit
from unspool.ir.traverse import Rewriter, captures, edited, walk


def unswitch_unlikely(function: Function) -> Function:
    """Give each outermost parallel loop a version for the usual case, and drop the marks.

    odd = unlikely(len(x) != n)              if not odd: parallel(n) i: x[i]
    parallel(n) i: x[0 if odd else i]   ->   else: parallel(n) i: x[0 if odd else i]
    """
    marked = {op.result for op in walk(function.body.ops) if isinstance(op, nodes.Unlikely)}
    if not marked:
        return function

    def unmarked(op: Op) -> list[Op] | None:
        return [Apply(**vars(op))] if isinstance(op, nodes.Unlikely) else None

    def versioned(op: Op) -> list[Op] | None:
        if not isinstance(op, nodes.Parallel):
            return None
        flags = [value for value in captures([op]) if value in marked]
        if not flags:
            return [op]

        def general() -> Sequence[Value]:
            return emit(replace(op, results=build.fresh(op.results))).results

        with at(op.location), collect() as emitted:
            usual = Rewriter(dict.fromkeys(flags, FALSE))
            build.if_(~reduce(operator.or_, flags), lambda: usual.copy(op), general)
        return [*emitted[:-1], replace(emitted[-1], results=op.results)]

    ops = edited(edited(function.body.ops, unmarked), versioned)
    return replace(function, body=replace(function.body, ops=ops))
