"""Launching kernels: threads, scratch memory and arguments."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from unspool.backends.gpu.device import Entry
from unspool.backends.gpu.driver.arrays import c_order
from unspool.backends.gpu.driver.pool import Allocation, DevicePool, allocate
from unspool.backends.gpu.driver.state import Cell, State
from unspool.backends.gpu.driver.tapes import Layout, Tape
from unspool.backends.gpu.kernel import GROUP_SIZE, SCALAR_BYTES, Signature
from unspool.backends.gpu.words import CELL_WORDS, WORD_BYTES

_MOST_GROUPS = 65_535
_LOCALS_BYTES = 2**28  # Threads are given up before local arrays take more than this.
_QUEUED = 512  # The host waits after so many launches, so that failures and Ctrl-C come soon.
_CODES = {"int32": "i", "uint32": "I", "int64": "q", "uint64": "Q", "float32": "f", "float64": "d"}


class Loaded:
    """A kernel that is ready to launch."""

    def __init__(self, entry: Entry, signature: Signature, tape: Tape) -> None:
        self.entry, self.tape = entry, tape
        codes = [_CODES[scalar["type"]] for scalar in signature["scalars"]]
        slots = (f"{code}{SCALAR_BYTES - struct.calcsize('<' + code)}x" for code in codes)
        self.pack = struct.Struct("<" + "".join(slots)).pack


@dataclass
class Launcher:
    """The launches of one call. `variables` belongs to the host program."""

    kernels: Mapping[str, Loaded]
    pool: DevicePool
    state: State
    variables: dict[str, Any]
    memory: int
    checkpointed: bool
    serial_tape: Tape
    stack_rows: int
    serial_words: Allocation | None = None  # That tape's memory, which outlasts each kernel.
    queued: int = 0
    scratch: dict[str, Allocation] = field(default_factory=dict)

    def serial(self, step: Mapping[str, Any], held: int) -> list[Cell]:
        """`held` is the bytes of history that the host holds."""
        layout = self.serial_tape.layout(1, self.memory)
        if ["tape"] in step["buffers"]:
            self.serial_words = self.serial_words or self._words(layout.room)
            self.scratch["tape"] = self.serial_words
        results = [self.state.cell() for _ in step["results"]]
        facts = self._facts(step, layout, results) | {"history_used": held}
        self._launch(step, 1, facts)
        self.scratch.clear()
        return results

    def parallel(self, step: Mapping[str, Any], held: int) -> list[Cell]:
        iterations = self._count(step["extents"])
        if not iterations and not step["results"]:
            return []
        layout = self._layout(step, iterations, held)
        groups = -(-layout.threads // GROUP_SIZE)
        results = [self.state.cell() for _ in step["results"]]
        if ["tape"] in step["buffers"]:
            self.scratch["tape"] = self._words(layout.threads * layout.room)
        if results:
            self.scratch["partials"] = self._words(groups * len(results) * CELL_WORDS)
        facts = self._facts(step, layout, results) | {"groups": groups}
        facts["rounds"], facts["remainder"] = divmod(iterations, layout.threads)
        self._launch(step, groups, facts)
        if results and groups > 1:
            self._launch(step["combine"], 1, facts)
        self.scratch.clear()
        return results

    def release(self) -> None:
        self.scratch.clear()
        self.serial_words = None

    def _count(self, lengths: Sequence[str]) -> int:
        return math.prod(max(int(self.variables[name]), 0) for name in lengths)

    def _local_words(self, step: Mapping[str, Any]) -> list[int]:
        return [
            array["words"] * self.stack_rows * self._count(array["lengths"][1:])
            if array.get("stack")
            else array["words"] * self._count(array["lengths"])
            for array in step["locals"]
        ]

    def _layout(self, step: Mapping[str, Any], iterations: int, held: int) -> Layout:
        limits = self.pool.device.limits
        threads = min(iterations, limits.threads, _MOST_GROUPS * GROUP_SIZE)
        if local_bytes := sum(self._local_words(step)) * WORD_BYTES:
            threads = min(threads, min(limits.buffer_bytes, _LOCALS_BYTES) // local_bytes)
        threads = max(threads, 1)
        allowance = self.memory - held
        if self.checkpointed:  # The host fills the budget with snapshots, whatever kernels need.
            allowance = max(allowance, self.memory // 4)
        if ["tape"] in step["buffers"] or ["history_budget"] in step["scalars"]:
            return self.kernels[step["kernel"]].tape.layout(threads, allowance)
        return Layout(threads)

    def _facts(
        self, step: Mapping[str, Any], layout: Layout, results: list[Cell]
    ) -> dict[str, Any]:
        """The scalars that come from no variable of the host."""
        sizes = [size * layout.threads for size in self._local_words(step)]
        if ["locals"] in step["buffers"]:
            self.scratch["locals"] = self._words(sum(sizes))
        return {
            "threads": layout.threads,
            "stack_rows": self.stack_rows,
            "tape_number": layout.tape,
            "tape_room": layout.room,
            "history_budget": layout.budget,
            "local": list(itertools.accumulate(sizes, initial=0)),
            "result": [cell.address for cell in results],
        }

    def _words(self, count: int) -> Allocation:
        return allocate(self.pool.device, count * WORD_BYTES, self.pool)

    def _launch(self, call: Mapping[str, Any], groups: int, facts: Mapping[str, Any]) -> None:
        kernel = self.kernels[call["kernel"]]
        buffers = [self._buffer(*source).memory for source in call["buffers"]]
        scalars = kernel.pack(*[self._scalar(source, facts) for source in call["scalars"]])
        self.state.seen = None
        self.pool.device.launch(kernel.entry, groups, buffers, scalars)
        self.queued += 1
        if self.queued % _QUEUED == 0:
            self.state.wait()

    def _buffer(self, kind: str, variable: str = "") -> Allocation:
        if kind == "array":
            allocation: Allocation = self.variables[variable].allocation
            return allocation
        if kind == "log":
            assert self.state.log is not None
            return self.state.log.buffer
        return self.state.buffer if kind == "state" else self.scratch[kind]

    def _scalar(self, source: Sequence[Any], facts: Mapping[str, Any]) -> Any:
        kind = source[0]
        if kind in facts:
            return facts[kind][source[1]] if len(source) > 1 else facts[kind]
        held = self.variables[source[1]]
        match kind:
            case "length":
                return held.shape[source[2]]
            case "value":
                return 0 if isinstance(held, Cell) else held.item()
            case "cell":
                return held.address if isinstance(held, Cell) else -1
            case "stride":
                return (held.steps or c_order(held.shape))[source[2]]
        return held.offset
