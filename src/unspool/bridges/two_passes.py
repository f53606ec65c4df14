"""What the forward pass of an operation keeps, so that its backward pass need not repeat it.

A loss keeps its gradient: see `Operation.with_gradient`. Any other operation is run as a
coroutine, which is suspended between its sweeps. If the history cannot be kept, or has been used,
the same code runs from the start, so the gradients are the same to the bit.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from unspool import foreign
from unspool.backends.cpu import Cpu
from unspool.backends.cpu.suspension import Suspension
from unspool.bridges.operations import Executor, Operation, Runner
from unspool.bridges.reservations import Reservation, reserve
from unspool.dispatch.arguments import snapshot
from unspool.errors import HistoryOverflow, WrongAssumption
from unspool.ir import nodes
from unspool.ir.core import Apply, Op
from unspool.ir.traverse import walk
from unspool.ir.types import Array
from unspool.staging.coroutines import suspended_pullback
from unspool.staging.derivatives import Positions

_SUSPEND, _RUN_THROUGH = 0, -1  # In place of a history.


class KeptHistory(NamedTuple):
    reservation: Reservation
    suspension: Suspension | None  # None for a loss.
    arrays: list[Any]  # The arguments, whose addresses its tape has, or the gradients of a loss.


class Kept(NamedTuple):
    journal: foreign.Journal | None = None
    history: KeptHistory | None = None


class TwoPasses:
    """For the derivatives by the inputs `wrt`. With none, it keeps only the journal."""

    def __init__(self, operation: Operation, wrt: Positions) -> None:
        self.operation, self.wrt = operation, wrt
        self._coroutine: Operation | None = None
        if wrt and not operation.is_loss:
            function = suspended_pullback(operation.function_for(1), wrt)
            self._coroutine = Operation(lambda _: function, operation.recipe, is_derivative=True)
        self._no_cotangents = [
            np.empty((0,) * type.rank, type.element.dtype) if isinstance(type, Array) else 0.0
            for type in map(operation.outputs.__getitem__, operation.float_outputs)
        ]

    @property
    def pullback(self) -> Operation | None:
        """The later pass that uses the history. It needs every cotangent, and a loss's is 1."""
        if self._coroutine is None and not self.operation.is_loss:
            return None
        return self.operation.pullback(self.wrt, self.operation.float_outputs)

    def first(self, arguments: list[Any], home: Hashable, lasting: bool) -> tuple[list[Any], Kept]:
        """The outputs, and what to keep. `lasting` arguments stay where they are, as they are."""
        if self.operation.is_loss:
            outputs, gradients = self._with_gradients(arguments, home)
            return outputs, Kept(None, self._history(None, gradients, gradients))
        journal = foreign.Journal() if self.operation.stage.calls_back else None
        with foreign.recording(journal):
            if runner := self._runner(arguments, home):
                outputs, history = self._start(runner, arguments, lasting)
                return outputs, Kept(journal, history)
            return self.operation.run(arguments, home), Kept(journal)

    def later(self, derivative: Operation, kept: Kept, arguments: list[Any], home: Hashable) -> Any:
        if self.operation.is_loss and derivative is self.pullback:
            if kept.history is not None:
                return kept.history.arrays
            return self._with_gradients(arguments[:-1], home)[1]
        with foreign.recording(kept.journal and kept.journal.for_pullback()):
            runner = self._runner(arguments, home) if derivative is self.pullback else None
            if runner is None:
                return derivative.run(arguments, home)
            _, suspension, inputs = kept.history or (None, None, [])
            if suspension is not None:
                given, _ = runner.marshaller.admit([*inputs, *arguments[len(inputs) :], 0.0])
                try:
                    if (gradients := suspension.resume(given, runner.program.memory)) is not None:
                        return gradients
                except (HistoryOverflow, MemoryError, WrongAssumption):
                    foreign.start_over()  # The program will meet it too, and change its variant.
            return runner([*arguments, 0.0, _RUN_THROUGH])

    def _runner(self, arguments: Sequence[Any], home: Hashable) -> Runner | None:
        if (coroutine := self._coroutine) is None or isinstance(home, Executor):
            return None
        runner = coroutine.runner([*arguments, *self._no_cotangents], home)
        if isinstance(runner.program.device.backend, Cpu):
            return runner
        self._coroutine = None
        return None

    def _with_gradients(self, arguments: list[Any], home: Hashable) -> tuple[list[Any], list[Any]]:
        found = self.operation.with_gradient(self.wrt).run(arguments, home)
        return found[: -len(self.wrt)], found[-len(self.wrt) :]

    def _history(
        self, suspension: Suspension | None, arrays: list[Any], own: Sequence[Any]
    ) -> KeptHistory | None:
        size = sum(getattr(array, "nbytes", 0) for array in own)
        room = reserve(self.operation.recipe.memory, size + (suspension.bytes if suspension else 0))
        return None if room is None else KeptHistory(room, suspension, arrays)

    def _start(
        self, runner: Runner, arguments: list[Any], lasting: bool
    ) -> tuple[list[Any], KeptHistory | None]:
        inputs = self._own(arguments, lasting)
        given, _ = runner.marshaller.admit([*inputs, *self._no_cotangents, 0.0, _SUSPEND])
        try:
            runner.program(given)
        except Suspension as suspension:
            suspension.__traceback__ = suspension.__context__ = None  # They would keep frames.
            outputs, suspension.shown = suspension.shown, []
            copies = [new for new, old in zip(given, arguments, strict=False) if new is not old]
            return outputs, self._history(suspension, given[: len(inputs)], copies)
        raise AssertionError("the coroutine was not suspended")

    def _own(self, arguments: list[Any], lasting: bool) -> list[Any]:
        """The reverse sweep checks no index, and a framework can miss a write, as to `.data`."""
        if not lasting or self._floats_become_indices:
            return list(map(snapshot, arguments))
        is_index = (isinstance(v, np.ndarray) and v.dtype.kind != "f" for v in arguments)
        return [snapshot(v) if copied else v for v, copied in zip(arguments, is_index, strict=True)]

    @cached_property
    def _floats_become_indices(self) -> bool:
        arithmetic = (op for op in self.operation.stage.operations if isinstance(op, Apply))
        return any(
            op.result.scalar.is_integer and op.operands[-1].scalar.is_float for op in arithmetic
        )


def two_passes(operation: Operation, wrt: Positions) -> TwoPasses | None:
    """None if there is nothing worth keeping for the derivatives by `wrt`."""
    known: dict[Positions, TwoPasses | None] = operation.passes
    if wrt not in known:
        keeps = wrt and (operation.is_loss or _has_history_to_keep(operation))
        keeps = keeps and _has_derivatives(operation, wrt)
        kept_for = wrt if keeps else ()
        needed = kept_for or (operation.stage.calls_back and not operation.is_derivative)
        known[wrt] = TwoPasses(operation, kept_for) if needed else None
    return known[wrt]


def _has_history_to_keep(operation: Operation) -> bool:
    """A reverse sweep replays a last parallel loop anyway, and elementwise code costs little."""
    stage = operation.stage
    if operation.is_derivative or stage.prints or not operation.float_outputs:
        return False
    steps = [op for op in stage.function.body.ops if any(map(_does_work, walk([op])))]
    if steps and isinstance(steps[-1], nodes.Parallel):
        steps.pop()
    return any(
        not isinstance(op, nodes.Parallel) or any(map(_does_work, walk(op.body.ops)))
        for op in steps
    )


def _has_derivatives(operation: Operation, wrt: Positions) -> bool:
    """A result that comes from a callback has none, which matters only if it gets a cotangent."""
    if not operation.stage.calls_back:
        return True
    from unspool import passes
    from unspool.ad.activity import active_values

    function = passes.remove_calls(operation.stage.function, share=False)
    body = function.body
    active = active_values(function, [body.params[place] for place in wrt], body.yields)
    calls = (op for op in walk(body.ops) if isinstance(op, nodes.Callback))
    return not any(all(map(active.intersection, op.sides)) for op in calls)


def _does_work(op: Op) -> bool:
    return isinstance(op, nodes.Repeat | nodes.ArrayOp | nodes.Call | nodes.Callback)
