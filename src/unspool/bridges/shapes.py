"""Shape inference: the shapes of a function's results, and its work, without running it.

Only what a shape depends on is evaluated, and with Python's operators where they serve, so the
lengths given may be a framework's symbols.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unspool.errors import CompileError
from unspool.ir import nodes, ops
from unspool.ir.array_ops import windows_of
from unspool.ir.core import FALSE, Apply, Const, Function, Op, Primitive, Value
from unspool.ir.derivative_types import shaped_like
from unspool.ir.traverse import callees, definitions
from unspool.ir.types import BOOL, I64, rank_of

Shape = tuple[Any, ...]

_USUAL_COUNT = 64  # Of a loop or a length that depends on data.
_PASSES = 8  # That an array operation is taken to make over its elements.

_ON_INTS: dict[Primitive, Callable[..., Any]] = {
    ops.add: operator.add,
    ops.sub: operator.sub,
    ops.mul: operator.mul,
    ops.neg: operator.neg,
    ops.floordiv: lambda a, b: a // b if b != 0 else 0,
    ops.mod: lambda a, b: a % b if b != 0 else 0,
    ops.minimum: min,
    ops.maximum: max,
    ops.lt: lambda a, b: bool(a < b),
    ops.le: lambda a, b: bool(a <= b),
    ops.eq: lambda a, b: bool(a == b),
    ops.ne: lambda a, b: bool(a != b),
    ops.select: lambda choice, yes, no: yes if choice else no,
}


class _Unknown(Exception):
    """Its argument is the value that cannot be known."""


def result_shapes(function: Function, known: Sequence[Any]) -> list[Shape]:
    """`known` has a shape for each array parameter, and a number or None for each other."""
    function = _without_calls(function)
    evaluator = _ShapeEvaluator(function, known)
    shapes = []
    for result in function.body.yields:
        try:
            rank = result.array.rank if result.is_array else 0
            shapes.append(tuple(max(evaluator.of(result, axis), 0) for axis in range(rank)))
            evaluator.confirm()
        except _Unknown as unknown:
            made = evaluator.definitions.get(unknown.args[0]) or evaluator.definitions.get(result)
            raise CompileError(
                "the shape of a result depends on traced values, but must be known in advance",
                None if made is None else made.location,
                hint="make it depend only on shapes and Python ints, or pass in an array to fill",
            ) from None
    return shapes


def has_known_shapes(function: Function, known: Sequence[Any]) -> bool:
    """Whether `result_shapes` would find them."""
    function = _without_calls(function)
    evaluator = _ShapeEvaluator(function, known)
    try:
        for result in function.body.yields:
            for axis in range(rank_of(result.type)):
                evaluator.of(result, axis)
        evaluator.confirm()
    except _Unknown:
        return False
    return True


def estimated_work(function: Function, known: Sequence[Any]) -> int:
    """In operations. `known` is as for `result_shapes`, without symbols."""
    function = _without_calls(function)
    evaluator = _ShapeEvaluator(function, known)

    def count(value: Value) -> int:
        try:
            return max(int(evaluator.of(value)), 0)
        except _Unknown:
            return _USUAL_COUNT

    def work(op: Op) -> int:
        if isinstance(op, nodes.ArrayOp):
            windows = (window for side in windows_of(op) for window in side)
            return _PASSES * sum(math.prod(map(count, window.shape)) for window in windows)
        inside = sum(work(inner) for block in op.blocks for inner in block.ops)
        if not isinstance(op, nodes.Repeat):
            return 1 + inside
        trips = math.prod(map(count, op.counts))
        stops = isinstance(op, nodes.Loop) and op.stop is not FALSE
        return inside * (min(trips, _USUAL_COUNT) if stops else trips)

    return sum(map(work, function.body.ops))


def _without_calls(function: Function) -> Function:
    if not callees(function.body.ops):
        return function
    from unspool import passes

    return passes.remove_calls(function, share=False)


class _ShapeEvaluator:
    def __init__(self, function: Function, known: Sequence[Any]) -> None:
        self.definitions = definitions(function.body.ops)
        self.params = dict(zip(function.body.params, known, strict=True))
        self.found: dict[tuple[Value, int | None], Any] = {}
        self.assumed: list[tuple[Value, int | None, Any]] = []

    def of(self, value: Value, axis: int | None = None) -> Any:
        """A scalar's value, or an array's length along `axis`."""
        if isinstance(value, Const):
            return value.value.item()
        if (value, axis) not in self.found:
            self.found[value, axis] = self.derive(value, axis)
        return self.found[value, axis]

    def confirm(self) -> None:
        """What a loop carries was taken to stay as it starts. By induction, one trip proves it."""
        while self.assumed:
            value, axis, start = self.assumed.pop()
            if self.of(value, axis) != start:
                raise _Unknown(value)

    def derive(self, value: Value, axis: int | None) -> Any:
        match op := self.definitions.get(value):
            case None if self.params[value] is not None:
                return self.params[value] if axis is None else self.params[value][axis]
            case Apply():
                return _evaluate(op, [self.of(operand) for operand in op.operands])
            case nodes.Index():
                position, length = map(self.of, op.operands)
                return position + length if position < 0 else position
            case nodes.Dim():
                return self.of(op.operands[0], op.axis)
            case nodes.Retype():
                return self.of(op.operands[0], axis)
            case nodes.Alloc() | nodes.Reshape() if axis is not None:
                return self.of(op.operands[axis + isinstance(op, nodes.Reshape)])
            case nodes.If():
                return self.chosen(op, op.results.index(value), axis)
            case nodes.Loop():
                return self.carried(op, value, axis)
            case nodes.Derive():
                return self.derived(op, value, axis)
        raise _Unknown(value)

    def chosen(self, op: nodes.If, place: int, axis: int | None) -> Any:
        yes, no = (arm.yields[place] for arm in op.blocks)
        try:
            condition = self.of(op.condition)
        except _Unknown:
            if self.of(yes, axis) != self.of(no, axis):
                raise
            condition = True
        return self.of(yes if condition else no, axis)

    def derived(self, op: nodes.Derive, value: Value, axis: int | None) -> Any:
        same = dict(zip(op.body.params + op.results, op.inputs + op.body.yields, strict=False))
        if value in same:
            return self.of(same[value], axis)
        if axis is None:
            raise _Unknown(value)
        models = shaped_like(op.mode, op.body, op.of)[op.derivatives.index(value)]
        return self.of(*[(v, k) for v in models for k in range(rank_of(v.type))][axis])

    def carried(self, op: nodes.Loop, value: Value, axis: int | None) -> Any:
        if value is op.trips and op.stop is FALSE:
            return max(self.of(op.limit), 0)
        for carry in op.carries:
            if value in (carry.param, carry.result):
                start = self.of(carry.init, axis)
                self.assumed.append((carry.next, axis, start))
                return start
        raise _Unknown(value)


def _evaluate(op: Apply, operands: list[Any]) -> Any:
    if op.primitive in _ON_INTS and all(value.type in (I64, BOOL) for value in op.operands):
        return _ON_INTS[op.primitive](*operands)
    numbers = (
        value.scalar.dtype.type(float(number) if value.scalar.is_float else int(number))
        for value, number in zip(op.operands, operands, strict=True)
    )
    with np.errstate(all="ignore"):
        return op.primitive.evaluate(op.result.scalar, *numbers).item()
