"""Shape propagation: where the length of an array comes from, through branches and the tape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from unspool.analysis.dataflow import DataFlow
from unspool.ir import nodes, ops
from unspool.ir.core import Apply, Const, Function, Value, const
from unspool.ir.derivative_types import shaped_like
from unspool.ir.types import I64, rank_of


class Axis(NamedTuple):
    array: Value
    number: int


Origin = Value | Axis


class Lengths:
    def __init__(self, function: Function) -> None:
        self._parameters = set(function.body.params)
        self._computed_once = {result for op in function.body.ops for result in op.results}
        self._computed_once |= self._parameters
        self._made_with: dict[Value, Sequence[Origin]] = {}
        self._copies: dict[Value, list[Origin]] = {}  # Integers that are one of these lengths.
        self._origins: dict[Origin, list[Origin]] = {}
        graph = DataFlow(function.body.ops)
        self._handles = graph.handles
        for op in graph.ops:
            if isinstance(op, Apply):
                if op.primitive is ops.select:
                    self._copies[op.result] = list(op.operands[1:])
            elif isinstance(op, nodes.Alloc | nodes.Reshape):
                self._made_with[op.result] = op.operands[isinstance(op, nodes.Reshape) :]
            elif isinstance(op, nodes.Derive):
                models = shaped_like(op.mode, op.body, op.of)
                for array, values in zip(op.derivatives, models, strict=True):
                    axes = (Axis(v, axis) for v in values for axis in range(rank_of(v.type)))
                    self._made_with[array] = list(axes)
            elif isinstance(op, nodes.Dim):
                self._copies[op.result] = [Axis(op.operands[0], op.axis)]

    def origins(self, axis: Origin) -> list[Origin]:
        """The i64 values and axes of parameters that the length can be; none if that is unknown.

        If they are all equal, that value is in scope wherever the array is, and is the length.
        """
        if axis not in self._origins:
            self._origins[axis] = self._search(axis)
        return self._origins[axis]

    def _search(self, axis: Origin) -> list[Origin]:
        found: list[Origin] = []
        reached: dict[Origin, None] = {axis: None}
        pending: list[Origin] = [axis]
        while pending:
            steps = self._steps_back(place := pending.pop())
            if steps is None:
                found.append(place)
            elif not steps:
                return []
            for step in steps or ():
                if step not in reached:
                    reached[step] = None
                    pending.append(step)
        # An array can outlive the trip that made it, through the tape or beside another origin.
        copies = (self._handles.get(place.array) for place in reached if isinstance(place, Axis))
        taped = any(copy and isinstance(copy.op, nodes.Pop) for copy in copies)
        lasting = all(isinstance(o, Axis | Const) or o in self._computed_once for o in found)
        return found if lasting or (len(found) == 1 and not taped) else []

    def _steps_back(self, place: Origin) -> list[Origin] | None:
        """The immediate sources of a length: None at an origin, and empty if they are unknown."""
        if isinstance(place, Value):
            return self._copies.get(place)
        array, number = place
        if (static := array.array.shape[number]) is not None:
            return [const(I64, static)]
        if array in self._parameters:
            return None
        if array in self._made_with:
            return [self._made_with[array][number]]
        copy = self._handles.get(array)
        if copy is None or (copy.is_view and not isinstance(copy.op, nodes.Retype | nodes.Derive)):
            return []
        return [Axis(source, number) for source in copy.sources]
