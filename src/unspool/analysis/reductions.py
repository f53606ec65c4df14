"""Reduction recognition: the variables of a loop into which each trip only combines terms.

A reduction is by add, minimum or maximum. It may pass through branches and inner loops.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress

from unspool.analysis.graphs import inverted, reachable
from unspool.ir import nodes, ops
from unspool.ir.core import FALSE, Apply, Block, Op, Primitive, Value
from unspool.ir.traverse import block_captures, definitions, walk
from unspool.ir.types import BOOL

# A primitive, the reduction that it continues, and the operands that may hold the running value.
LINKS = {
    ops.add: (ops.add, (0, 1)),
    ops.sub: (ops.add, (0,)),
    ops.fma: (ops.add, (2,)),
    ops.minimum: (ops.minimum, (0, 1)),
    ops.maximum: (ops.maximum, (0, 1)),
}
_ORDERED = (
    *(nodes.Print, nodes.Callback, nodes.Parallel, nodes.ArrayOp, nodes.Routine),
    *(nodes.Lockstep, nodes.HistoryUsed),
)


def combiner(loop: nodes.Loop, carry: nodes.Carry) -> Primitive | None:
    """How each trip combines its terms into the variable, if it makes no other use of it.

    A variable that never changes is a sum of no terms.
    """
    chain = Chain(carry.param)
    if not chain.follow(loop.body) or len(chain.combiners) > 1:
        return None
    places = [place for place, value in enumerate(loop.body.yields) if value in chain.running]
    if [loop.body.params[place] for place in places] != [carry.param]:
        return None
    return next(iter(chain.combiners), ops.add)


def is_sum(loop: nodes.Loop, carry: nodes.Carry) -> bool:
    return combiner(loop, carry) is ops.add


class RunningSums:
    """The variables of a loop to which each trip adds, whatever else reads them on the way."""

    def __init__(self, loop: nodes.Loop) -> None:
        self._inside = definitions(loop.body.ops)
        self._earlier = {v: _continued_by(v, op) for v, op in self._inside.items()}
        self._later = inverted(self._earlier)

    def path(self, carry: nodes.Carry) -> set[Value]:
        """The values through which additions lead from the variable to its next value."""
        return reachable([carry.next], self._earlier) & reachable([carry.param], self._later)

    def stages(self, carry: nodes.Carry) -> dict[Value, Sequence[Value]]:
        """Each value that the sum has during a trip, with the terms that it has just gained.

        It is empty if the variable is no such sum. A term may still depend on the sum itself.
        """
        path = self.path(carry)
        found: dict[Value, Sequence[Value]] = {carry.param: ()} if path else {}
        for value in path - {carry.param}:
            op = self._inside[value]
            if isinstance(op, Apply) and op.primitive is not ops.select:
                found[value] = [operand for operand in op.operands if operand not in path]
                is_stage = len(found[value]) == len(op.operands) - 1
            else:
                found[value] = op.body.yields if isinstance(op, nodes.Parallel) else ()
                is_stage = path.issuperset(self._earlier[value])
            if isinstance(op, nodes.Loop) and value in op.body.params:
                is_stage &= op.results[op.body.params.index(value)] in path
            if not is_stage:
                return {}
        return found


def _continued_by(value: Value, op: Op) -> Sequence[Value]:
    """The values that may hold a sum just before it is `value`, which `op` defines."""
    match op:
        case Apply() if op.primitive is ops.select:
            return op.operands[1:]
        case Apply():
            kind, places = LINKS.get(op.primitive, (None, ()))
            return [op.operands[place] for place in places if kind is ops.add]
        case nodes.If():
            return [arm.yields[op.results.index(value)] for arm in op.blocks]
        case nodes.Loop() if value in op.results[1:]:
            return [op.body.params[op.results.index(value)]]
        case nodes.Loop() if value in op.body.params[1:]:
            place = op.body.params.index(value)
            return [op.operands[place], op.body.yields[place]]
        case nodes.Parallel() if value in op.results:
            place = op.results.index(value)
            return [op.inits[place]] if op.reductions[place] is ops.add else ()
    return ()


def only_reduces(loop: nodes.Loop) -> bool:
    """Whether nothing but arrays, the tape and errors can make one trip depend on another."""
    if loop.stop is not FALSE or any(v.is_array or v.type is BOOL for v in loop.results):
        return False
    ordered = any(isinstance(op, _ORDERED) for op in walk(loop.body.ops))
    return not ordered and all(combiner(loop, carry) for carry in loop.carries)


def flush_of(loop: nodes.Loop) -> nodes.Flush | None:
    return next(
        (op for op in loop.body.ops[-1:] if isinstance(op, nodes.Flush) and op.results), None
    )


class Chain:
    """The `running` values: the variable, combined with some of a trip's terms."""

    def __init__(self, start: Value) -> None:
        self.running = {start}
        self.combiners: set[Primitive | None] = set()

    def follow(self, block: Block) -> bool:
        """Extend the chain through a block. False if that makes any other use of it."""
        return all(map(self.step, block.ops))

    def step(self, op: Op) -> bool:
        places = [place for place, value in enumerate(op.operands) if value in self.running]
        match op:
            case Apply() if places:
                self.running.add(op.result)
                if op.primitive is ops.select:
                    return places == [1, 2]
                kind, allowed = LINKS.get(op.primitive, (None, ()))
                self.combiners.add(kind)
                return len(places) == 1 and places[0] in allowed
            case nodes.Flush():
                self.running.update(after for after, v in op.before.items() if v in self.running)
                return True
            case nodes.If():
                return not places and self._branch(op)
            case nodes.Loop() if places:
                if 0 in places:
                    return False
                self.combiners.update(combiner(op, op.carries[place - 1]) for place in places)
                self.running.update(op.results[place] for place in places)
            case nodes.Parallel() if places:
                rank = len(op.extents)
                if places[0] < rank:
                    return False
                self.combiners.update(op.reductions[place - rank] for place in places)
                self.running.update(op.results[place - rank] for place in places)
            case _ if places:
                return False
        return all(self.running.isdisjoint(block_captures(block)) for block in op.blocks)

    def _branch(self, op: nodes.If) -> bool:
        if not all(map(self.follow, op.blocks)):
            return False
        then, otherwise = ([value in self.running for value in arm.yields] for arm in op.blocks)
        self.running.update(compress(op.results, then))
        return then == otherwise
