"""Unrolling of short loops, which gives small arrays the literal indices that dissolve them."""

from __future__ import annotations

from collections.abc import Sequence

from unspool.ir import build, nodes
from unspool.ir.core import FALSE, Const, Function, Op, Value
from unspool.ir.traverse import Rewriter, walk

_MOST_TRIPS = 9
_LARGEST_RESULT = 400  # In operations. LLVM's time grows faster than the code does.
_INNER_LOOP_WEIGHT = 4  # The trips that we reckon with where we do not know them.


def unroll_short_loops(function: Function) -> Function:
    """loop(3, s) k: s + x[k]   ->   s + x[0] + x[1] + x[2]"""
    short = (op for op in walk(function.body.ops) if isinstance(op, nodes.Loop))
    if any(_is_short(loop, loop.limit) for loop in short):
        return _Unroller().function(function)
    return function


def _is_short(loop: nodes.Loop, limit: Value) -> bool:
    if loop.rolled:
        return False
    if not isinstance(limit, Const) or loop.stop is not FALSE or limit.value > _MOST_TRIPS:
        return False
    return int(limit.value) * sum(map(_size, loop.body.ops)) <= _LARGEST_RESULT


def _size(op: Op) -> int:
    if isinstance(op, nodes.Parallel | nodes.ArrayOp | nodes.Custom | nodes.Call):
        return _LARGEST_RESULT  # A copy of a kernel or a call costs compile time and gains nothing.
    inner = sum(_size(each) for block in op.blocks for each in block.ops)
    if not isinstance(op, nodes.Loop):
        return 1 + inner
    if isinstance(op.limit, Const) and 0 <= op.limit.value <= _MOST_TRIPS:
        return inner * int(op.limit.value)
    return inner * _INNER_LOOP_WEIGHT


class _Unroller(Rewriter):
    def rewrite(self, op: Op) -> Sequence[Value]:
        if not isinstance(op, nodes.Loop) or not _is_short(op, limit := self[op.limit]):
            return self.copy(op)
        assert isinstance(limit, Const)
        trips = range(limit.value)
        carried = self.map(op.operands[1:])
        for k in reversed(trips) if op.descending else trips:
            carried = self.inline(op.body, [build.i64(k), *carried])[1:]
        return [build.i64(len(trips)), *carried]
