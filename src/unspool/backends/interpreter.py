"""The reference meaning of the IR: a plain, serial interpreter on NumPy values."""

from __future__ import annotations

import contextvars
import itertools
import math
import sys
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from unspool import ad
from unspool.errors import HistoryOverflow, Location
from unspool.ir import nodes
from unspool.ir.array_ops import Window, windows_of
from unspool.ir.core import Apply, Block, Const, Function, Op, Value
from unspool.ir.traverse import walk_module

_FRAMES_PER_CALL = 300  # Three for each of the blocks round a call, which Python nests to 100.
# Python's calls take C stack once a tool hooks its frames, as `torch.compile` does.
_CALLS_PER_STACK = 200


def interpret(function: Function, arguments: Sequence[Any], memory: int = sys.maxsize) -> list[Any]:
    """Run `function` on arrays and numbers, and return what it yields."""
    if any(isinstance(op, nodes.Derive) for op in walk_module(function.body.ops)):
        function = ad.carry_out(function, checkpointed=True)  # `ad` is what gives it a meaning.
    typed = [
        argument if param.is_array else param.scalar.dtype.type(argument)
        for param, argument in zip(function.body.params, arguments, strict=True)
    ]
    with np.errstate(all="ignore"):
        return Interpreter(memory, function.checkpointed).block(function.body, typed)


class Interpreter:
    """One run. Tools that watch a run override `execute` or `iterations`."""

    def __init__(self, memory: int = sys.maxsize, checkpointed: bool = False) -> None:
        self.memory = memory
        self.checkpointed = checkpointed
        self.values: dict[Value, Any] = {}
        self.tape: list[tuple[nodes.Slot, list[Any]]] = []
        self.history = 0
        # Of each running callee: how many of its calls are running, and the place of the first.
        self.running: dict[nodes.Callee, tuple[int, Location | None]] = {}
        self.site: Location | None = None

    def read(self, values: Sequence[Value]) -> list[Any]:
        known = self.values
        return [value.value if isinstance(value, Const) else known[value] for value in values]

    def block(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        self.values.update(zip(block.params, arguments, strict=True))
        for op in block.ops:
            results = self.execute(op, self.read(op.operands))
            self.values.update(zip(op.results, results, strict=True))
        return self.read(block.yields)

    def execute(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        match op:
            case Apply():
                return [op.primitive.evaluate(op.result.scalar, *operands)]
            case nodes.Access():
                return self.access(op, operands)
            case nodes.ArrayOp():
                self.array_op(op)
            case nodes.Index():
                position, length = operands
                if not -length <= position < length:
                    raise op.failure.exception(operands, self.location(op))
                return [position % length]
            case nodes.Check():
                if not operands[0]:
                    raise op.failure.exception(operands[1:], self.location(op))
            case nodes.If():
                return self.block(op.blocks[0 if operands[0] else 1], ())
            case nodes.Loop():
                return self.loop(op, int(operands[0]), operands[1:])
            case nodes.Parallel():
                return self.parallel(op, operands)
            case nodes.Call():
                return self.call(op, operands)
            case nodes.Alloc():
                return [self.alloc(op, operands)]
            case nodes.Dim():
                return [np.int64(operands[0].shape[op.axis])]
            case nodes.Reshape():
                array, *lengths = operands
                fits = math.prod(map(int, lengths)) == array.size and min(lengths, default=0) >= 0
                return [
                    array.reshape(lengths) if fits else np.empty([0] * len(lengths), array.dtype)
                ]
            case nodes.Retype() | nodes.Lockstep():
                return operands
            case nodes.Custom():
                outputs = operands[len(op.inputs) :]
                return [v for v, out in zip(outputs, op.outputs, strict=True) if not out.is_array]
            case nodes.Print():
                print(op.template.format(*operands), end="")
            case nodes.Callback():
                op.call(int(operands[0]), operands[1 : 1 + op.inputs], operands[1 + op.inputs :])
            case nodes.Push():
                self.tape.append((op.slot, operands))
                self.hold(_record_bytes(op.operands))
            case nodes.Pop():
                slot, record = self.tape.pop()
                assert slot is op.slot, "a pop does not mirror its push"
                self.hold(-_record_bytes(op.results))
                return record
            case nodes.HistoryUsed():
                return [np.int64(self.history)]
            case nodes.HistoryBudget():
                return [np.int64(self.memory)]
            case _:
                raise NotImplementedError(f"{type(op).__name__} has no meaning at run time")
        return ()

    def location(self, op: Op) -> Location | None:
        return op.location.called_from(self.site) if op.location else self.site

    def call(self, op: nodes.Call, operands: list[Any]) -> list[Any]:
        outer = self.values, self.running, self.site
        count, self.site = self.running.get(op.callee) or (0, self.location(op))
        if count == nodes.MAX_DEPTH:
            raise nodes.TOO_DEEP.exception((), op.location and op.location.called_from(outer[2]))
        self.values, self.running = {}, {**self.running, op.callee: (count + 1, self.site)}
        sys.setrecursionlimit(sys.getrecursionlimit() + _FRAMES_PER_CALL)
        try:
            if (count + 1) % _CALLS_PER_STACK:
                return self.block(op.callee.body, operands)
            with ThreadPoolExecutor(1) as fresh:
                same = contextvars.copy_context()
                return fresh.submit(same.run, self.block, op.callee.body, operands).result()
        finally:
            self.values, self.running, self.site = outer
            sys.setrecursionlimit(sys.getrecursionlimit() - _FRAMES_PER_CALL)

    def access(self, op: nodes.Access, operands: list[Any]) -> Sequence[Any]:
        array = operands[0]
        element = tuple(operands[1 : 1 + array.ndim])
        inside = all(0 <= i < n for i, n in zip(element, array.shape, strict=True))
        assert inside, f"unchecked access to {element} of {array.shape} at {op.location}"
        if isinstance(op, nodes.Load):
            return [array[element]]
        array[element] = (
            operands[-1] + array[element] if isinstance(op, nodes.AddTo) else operands[-1]
        )
        return ()

    def array_op(self, op: nodes.ArrayOp) -> None:
        inputs, outputs = (list(map(self.elements, windows)) for windows in windows_of(op))
        results = op.operation.numpy(*(array[indices] for array, indices in inputs))
        for (array, indices), result in zip(outputs, results, strict=True):
            if op.operation.adds:
                np.add.at(array, indices, result)
            else:
                array[indices] = result

    def elements(self, window: Window) -> tuple[np.ndarray, tuple[Any, ...]]:
        """Its array, and the indices in that of all its elements."""
        (array,), grid = self.read([window.array]), np.indices(self.read(window.shape))
        axes = map(self.read, zip(window.origin, *window.steps, strict=True))
        return array, tuple(origin + np.tensordot(steps, grid, 1) for origin, *steps in axes)

    def loop(self, op: nodes.Loop, limit: int, carried: list[Any]) -> list[Any]:
        trips = 0
        for k in reversed(range(limit)) if op.descending else range(limit):
            stop, *carried = self.block(op.body, [np.int64(k), *carried])
            trips += 1
            if stop:
                break
        return [np.int64(trips), *carried]

    def iterations(self, op: nodes.Parallel, extents: list[Any]) -> Iterator[tuple[Any, ...]]:
        return itertools.product(*map(np.arange, extents))

    def parallel(self, op: nodes.Parallel, operands: list[Any]) -> list[Any]:
        rank = len(op.extents)
        columns = [[init] for init in operands[rank:]]
        for indices in self.iterations(op, operands[:rank]):
            for column, term in zip(columns, self.block(op.body, indices), strict=True):
                column.append(term)
        return [
            combiner.numpy.reduce(column, dtype=result.scalar.dtype)  # type: ignore[attr-defined]
            for combiner, column, result in zip(op.reductions, columns, op.results, strict=True)
        ]

    def alloc(self, op: nodes.Alloc, lengths: list[Any]) -> np.ndarray:
        element = op.result.array.element
        # NaN shows up any pass that relies on what an unwritten array holds.
        unwritten = np.nan if element.is_float and not op.zeroed else 0
        array = np.full(lengths, unwritten, element.dtype)
        if op.history:
            weakref.finalize(array, self.hold, -array.nbytes)
            self.hold(array.nbytes)
        return array

    def hold(self, size: int) -> None:
        self.history += size
        if size > 0 and self.history > self.memory and not self.checkpointed:
            raise HistoryOverflow


def _record_bytes(fields: Sequence[Value]) -> int:
    return sum(8 if field.is_array else field.scalar.bytes for field in fields)
