"""Deoptimisation: the variants of a stage on a device, each compiled or loaded on first use."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from unspool import foreign
from unspool.backends.protocol import Executable
from unspool.dispatch.code import LoadedVariant
from unspool.dispatch.devices import Device
from unspool.dispatch.stages import Stage, Variant
from unspool.errors import HistoryOverflow, InfiniteSlope, ListOverflow, WrongAssumption, describe
from unspool.ir import nodes

# Hardly any history fits a budget below this, so storing it all is not worth a compilation.
_TINY_BUDGET = 4096
_EMERGENCY_BUDGET = 64 << 20
_LIST_GROWTH = 32  # Each step is a compilation, and room that is not used is never touched.


def first_variant(stage: Stage, memory: int | None, is_host: bool) -> Variant:
    """The one that a call tries before any other."""
    # A second attempt would print again.
    cautious = (memory is not None and memory < _TINY_BUDGET) or stage.prints
    return Variant(
        checkpointed=cautious and stage.reverses,
        optimistic=True,
        finite_slopes=True,
        few_arrays=not is_host,
        for_gpu=not is_host,
    )


class Program:
    """Runs the leanest variant that works: one that stores all history, until that overflows."""

    def __init__(self, stage: Stage, device: Device, memory: int | None) -> None:
        self.stage = stage
        self.device = device
        memory = stage.memory if memory is None else memory
        self.memory = device.default_memory if memory is None else memory
        self.variant = first_variant(stage, self.memory, device.is_host)
        self._attempts: dict[Variant, _Attempt] = {}
        self._first: _Attempt | None = None
        # A GPU starts over if the stack of a recursion was too short.
        restarts = not device.is_host and any(isinstance(op, nodes.Call) for op in stage.operations)
        self._replays_callbacks = stage.calls_back and (
            stage.reverses or stage.has_elastic_arrays or restarts
        )

    def __call__(self, arguments: list[Any]) -> list[Any]:
        if self._replays_callbacks and not foreign.is_recording():
            with foreign.recording(foreign.Journal()):
                return self(arguments)
        attempt = self._first or self._prefer(self.variant)
        while True:
            try:
                return attempt.run(arguments, self.memory)
            except (HistoryOverflow, ListOverflow, WrongAssumption) as failure:
                variant = self.variant_after(failure, attempt.variant)
            except MemoryError as failure:
                if foreign.entry_of_callback(failure):
                    raise
                variant = self._variant_with_less_memory(failure, attempt)
            attempt = self._attempt(variant)
            foreign.start_over()

    def _variant_with_less_memory(self, failure: MemoryError, failed: _Attempt) -> Variant:
        """The budget is more than the machine has free, so checkpoint within a part of it."""
        if failed.code.overflows and self.device.is_host:
            self.memory = min(self.memory // 8, _EMERGENCY_BUDGET)
            return self.variant_after(HistoryOverflow(), failed.variant)
        if not self.stage.reverses or not self.device.is_host:
            raise failure
        hint = f"a `memory=` below {self.memory:,} bytes stores less history, and recomputes more"
        raise MemoryError(describe(str(failure), hint=hint)) from None

    def variant_after(self, failure: Exception, failed: Variant) -> Variant:
        """A wrong assumption shows at once. Other failures waste a run, so they are remembered.

        Only the first variant bets on finite slopes, which gains too little to compile again for.
        """
        change: dict[str, Any]
        if isinstance(failure, ListOverflow):
            change = {"list_rows": _LIST_GROWTH * failed.list_rows}
        elif isinstance(failure, InfiniteSlope):
            change = {"finite_slopes": False}
        elif isinstance(failure, HistoryOverflow):
            change = {"checkpointed": True, "finite_slopes": False}
        else:
            return replace(failed, optimistic=False, finite_slopes=False)
        self.variant, self._first = replace(self.variant, **change), None
        return replace(failed, **change)

    def code(self, variant: Variant) -> LoadedVariant:
        return self._attempt(variant).code

    def _prefer(self, variant: Variant) -> _Attempt:
        self._first = attempt = self._attempt(variant)
        return attempt

    def _attempt(self, variant: Variant) -> _Attempt:
        if variant not in self._attempts:
            self._attempts[variant] = _Attempt(self.stage, variant, self.device)
        return self._attempts[variant]


class _Attempt:
    """A run that leaves the arguments as they were if another variant has to take over."""

    def __init__(self, stage: Stage, variant: Variant, device: Device) -> None:
        self.variant = variant
        self.code = code = device.code(stage, variant)
        # For its history, a GPU's driver keeps its own backups.
        backed_up = (code.overflows or stage.has_elastic_arrays) and device.is_host
        self.restored = code.written if backed_up else []
        self.run: Executable = self._guarded if self.restored else code.run

    def _guarded(self, arguments: Sequence[Any], memory: int) -> list[Any]:
        saved = [arguments[place].copy() for place in self.restored]
        try:
            return self.code.run(arguments, memory)
        except (HistoryOverflow, MemoryError):
            for place, content in zip(self.restored, saved, strict=True):
                np.copyto(arguments[place], content)
            raise
