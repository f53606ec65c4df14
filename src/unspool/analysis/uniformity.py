"""Uniformity analysis, as in ISPC: which values differ between lanes that run in step, and how.

The lanes are those of a SIMD register or of a GPU's warp. A value is uniform, linear in the lane's
number, or varying. It varies if it is computed from one that does, or if lanes disagree on the
branch or the number of trips that gave it.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from unspool.ir import nodes, ops
from unspool.ir.core import Apply, Const, Op, Value
from unspool.ir.traverse import uses, walk
from unspool.ir.types import BOOL, I64

_LARGEST_STEP = 2**20


class Linear(NamedTuple):
    """Each running lane holds `step` more than the one before: always if `sure`, else mostly."""

    step: int
    sure: bool = True


Variation = Linear | None  # None is varying: the lanes may differ in any way.
UNIFORM = Linear(0)


def _join(*variations: Variation) -> Variation:
    first = variations[0]
    return (
        first
        if first and first.sure and all(variation == first for variation in variations)
        else None
    )


class Uniformity:
    """How the values inside `loops` vary, from those `given`. All else outside is uniform.

    Lanes take turns at the trips of the inner loops `in_turns`, so they agree on no carried value
    but those given.
    """

    def __init__(
        self,
        loops: Sequence[nodes.Repeat],
        given: Mapping[Value, Variation],
        in_turns: Container[nodes.Loop] = (),
    ) -> None:
        self._given, self._in_turns = given, in_turns
        self._found = dict(given)
        self._edges: dict[Value, bool] = {}  # Whether a bool only compares linear indices.
        self._records: dict[nodes.Slot, list[Variation]] = {}
        for loop in loops:
            if isinstance(loop, nodes.Loop):  # Each lane has its own partial sum.
                self._found.update(dict.fromkeys(loop.body.params[1:]))
        self._changed = True
        while self._changed:
            self._changed = False
            for loop in loops:
                self._visit(loop.body.ops)

    def __getitem__(self, value: Value) -> Variation:
        """An array that is not uniform has a copy for each lane."""
        return self._found.get(value, UNIFORM)

    def uniform(self, *values: Value) -> bool:
        for value in values:  # noqa: SIM110  (A generator would cost more than the test.)
            if self._found.get(value, UNIFORM) != UNIFORM:
                return False
        return True

    def diverges(self, loop: nodes.Loop) -> bool:
        return loop in self._in_turns or not self.uniform(loop.limit, loop.stop)

    def record(self, slot: nodes.Slot) -> list[Variation]:
        return self._records[slot]

    def _visit(self, block: Sequence[Op]) -> None:
        for op in block:
            match op:
                case nodes.Loop():
                    self._loop(op)
                case nodes.If():
                    self._if(op)
                case nodes.Push():
                    self._push(op)
                case nodes.Pop():
                    self._found.update(
                        zip(op.results, self._records.get(op.slot, ()), strict=False)
                    )
                case nodes.Alloc():
                    self._found[op.result] = None
                case nodes.Dim() | nodes.Lockstep():
                    pass
                case Apply() | nodes.Index():
                    if op.result not in self._given:
                        self._found[op.result] = self._result(op)
                case _ if not self.uniform(*uses(op)):
                    self._found.update((v, None) for v in op.results if v not in self._given)

    def _if(self, op: nodes.If) -> None:
        for arm in op.blocks:
            self._visit(arm.ops)
        for result, *yielded in zip(op.results, *(arm.yields for arm in op.blocks), strict=True):
            together = self.uniform(op.condition)
            self._found[result] = _join(*[self[v] for v in yielded]) if together else None

    def _loop(self, op: nodes.Loop) -> None:
        if op in self._in_turns:
            apart = (value for value in (*op.body.params, *op.results) if value not in self._given)
            self._found.update(dict.fromkeys(apart))
            self._visit(op.body.ops)
            return
        carries = op.carries
        # The lanes of a descending loop join it at different trips.
        staggered = op.descending and not self.uniform(op.limit)
        for carry in carries:
            before = self._found.get(carry.param, self[carry.init])
            self._found[carry.param] = None if staggered else _join(before, self[carry.init])
        self._visit(op.body.ops)
        for carry in carries:
            variation = _join(self[carry.param], self[carry.next])
            self._changed |= variation != self[carry.param]
            self._found[carry.param] = variation
            self._found[carry.result] = None if self.diverges(op) else variation
        self._found[op.trips] = None if self.diverges(op) else UNIFORM

    def _push(self, op: nodes.Push) -> None:
        pushed = [self[value] for value in op.operands]
        joined = list(map(_join, self._records.get(op.slot, pushed), pushed))
        self._changed |= joined != self._records.get(op.slot)
        self._records[op.slot] = joined

    def _is_regular(self, value: Value) -> bool:
        return self[value] is not None or self._edges.get(value, False)

    def _result(self, op: Apply | nodes.Index) -> Variation:
        if self.uniform(*op.operands):
            return UNIFORM
        if op.result.type is BOOL:
            self._edges[op.result] = all(map(self._is_regular, op.operands))
        if op.result.type is not I64:
            return None
        primitive = op.primitive if isinstance(op, Apply) else ops.wrap
        chooses = primitive is ops.select
        known = [variation for value in op.operands[chooses:] if (variation := self[value])]
        if len(known) < len(op.operands) - chooses or not self._is_regular(op.operands[0]):
            return None
        a, b, sure = known[0], known[-1], all(variation.sure for variation in known)
        if chooses and self.uniform(op.operands[0]) and a.step == b.step:
            return Linear(a.step, sure)
        if primitive in (ops.select, ops.minimum, ops.maximum):  # A clamp seldom bites.
            return Linear(a.step or b.step, False) if bool(a.step) != bool(b.step) else None
        if primitive in (ops.wrap, ops.mod, ops.floordiv):
            divisor = op.operands[1]
            short = isinstance(divisor, Const) and divisor.value < 256 * max(abs(a.step), 1)
            if b != UNIFORM or (short and primitive is not ops.wrap):
                return None
            return Linear(0 if primitive is ops.floordiv else a.step, False)
        step = _step(primitive, op.operands, a.step, b.step)
        return None if step is None or abs(step) > _LARGEST_STEP else Linear(step, sure)


def _step(primitive: object, operands: Sequence[Value], a: int, b: int) -> int | None:
    first, last = operands[0], operands[-1]
    if primitive is ops.add or primitive is ops.sub:
        return a + b if primitive is ops.add else a - b
    if primitive is ops.neg:
        return -a
    if primitive is ops.shl and isinstance(last, Const):
        return a << int(last.value) % 64
    if primitive is not ops.mul:
        return None
    if isinstance(last, Const):
        return a * int(last.value)
    return b * int(first.value) if isinstance(first, Const) else None if a or b else 0


def tile_numbers(loops: Sequence[Op], indices: Sequence[Value], lanes: int) -> dict[Value, int]:
    """Values such as `x // 16`, each with its tile's size, which is a multiple of `lanes`.

    A group starts at a multiple of its width, so all its lanes are in one tile.
    """
    sizes = {}
    for op in walk(loops):
        if isinstance(op, Apply) and op.primitive in (ops.floordiv, ops.shr):
            index, by = op.operands
            if index in indices and isinstance(by, Const) and by.value > 0:
                number = int(by.value)
                sizes[op.result] = number if op.primitive is ops.floordiv else 1 << number % 64
    return {value: size for value, size in sizes.items() if size % lanes == 0}


def scattered_accesses(kernel: nodes.Parallel, index: Value) -> list[nodes.Access]:
    """The accesses that are neither uniform nor contiguous, with the lanes along `index`."""
    lanes = Uniformity([kernel], {index: Linear(1)})

    def is_compact(indices: Sequence[Value]) -> bool:
        return lanes.uniform(*indices[:-1]) and lanes[indices[-1]] in (UNIFORM, Linear(1))

    accesses = (op for op in walk(kernel.body.ops) if isinstance(op, nodes.Access))
    return [op for op in accesses if op.indices and not is_compact(op.indices)]
