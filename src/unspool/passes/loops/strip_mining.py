"""Strip mining: a parallel loop as a series of shorter ones, in the order of its iterations.

parallel(n) i: f(i)   ->   loop(n / most) s: parallel(most) k: f(s * most + k)

A strip of a grid is a box: some whole rows, or part of one.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from unspool.ir import build, nodes, ops
from unspool.ir.build import Values
from unspool.ir.core import Apply, Value


def strip_mine(
    loop: nodes.Parallel, most: Value, launch: Callable[[nodes.Parallel, Value], Values]
) -> Values:
    """Emit strips of at most `most` iterations, and give what stands for the results of `loop`.

    `launch` emits one strip, and is told how many iterations precede it. The strip has the very
    operations of `loop`, so what is known of those still holds.
    """
    extents = [ops.maximum(extent, 0) for extent in loop.extents]
    behind = (ops.maximum(build.product(extents[k + 1 :]), 1) for k in range(len(extents)))
    sides = [ops.maximum(most // iterations, 1) for iterations in behind]
    counts = [(extent + side - 1) // side for extent, side in zip(extents, sides, strict=True)]

    def trip(number: Value, *totals: Value) -> Values:
        corner = list(map(ops.mul, build.unflatten(number, counts), sides))
        lengths = map(ops.minimum, sides, map(ops.sub, extents, corner))
        offsets = build.fresh(loop.counters)
        shifts = (
            Apply(primitive=ops.add, operands=(start, offset), results=(counter,))
            for start, offset, counter in zip(corner, offsets, loop.counters, strict=True)
        )
        body = replace(loop.body, params=offsets, ops=(*shifts, *loop.body.ops))
        strip = replace(loop, operands=(*lengths, *totals), blocks=(body,))
        return launch(strip, build.flat_index(corner, extents))

    return build.for_(build.product(counts), loop.inits, trip)
