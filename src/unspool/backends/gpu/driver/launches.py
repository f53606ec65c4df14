"""The native code of a launch: its threads, its scratch memory and its arguments."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from unspool.backends.cpu.records import WORD
from unspool.backends.gpu.driver import runtime
from unspool.backends.gpu.driver.commands import Command
from unspool.backends.gpu.driver.records import HostRun, PoolBlock, Request
from unspool.backends.gpu.driver.runtime import checked, plus, times
from unspool.backends.gpu.driver.variables import Held, HostArray, HostScalar, number_in, to_word
from unspool.backends.gpu.kernel import GROUP_SIZE, Signature
from unspool.backends.gpu.words import CELL_WORDS, WORD_BYTES
from unspool.backends.llvm import flow
from unspool.backends.llvm.instructions import load, maximum, store
from unspool.backends.llvm.values import Reg, i64, literal, select
from unspool.ir.types import BOOL, I64

Step = Mapping[str, Any]

_CLEARED_BYTES = 256  # For each thread of a launch. Beyond that a command of its own is faster.


class LaunchWriter:
    """Writes one `parallel` or `serial` step. `results` holds the cells that it fills."""

    def __init__(
        self,
        run: HostRun,
        signatures: Mapping[str, Signature],
        kernels: Mapping[str, int],
        variables: Mapping[str, Held],
        step: Step,
    ) -> None:
        self.run, self.kernels, self.variables, self.step = run, kernels, variables, step
        self.signature = signatures[step["kernel"]]
        self.results = [checked(runtime.new_cell(run.address)) for _ in step["results"]]
        self.scratch: dict[str, Reg] = {}
        self.facts: dict[str, Any] = {}
        self.local_words: list[Reg] = []
        self.taped = ["tape"] in step["buffers"]
        self.has_stack = ["stack_rows"] in step["scalars"]

    def serial(self) -> None:
        self._until_it_fits(self._serial)

    def parallel(self) -> None:
        iterations = self._count(self.step["extents"])
        if self.results:
            self._until_it_fits(lambda: self._parallel(iterations))
        else:
            with flow.when(iterations > 0):
                self._until_it_fits(lambda: self._parallel(iterations))

    def _until_it_fits(self, attempt: Callable[[], Reg]) -> None:
        """`attempt` tells whether it has been undone."""
        if self.taped or self.has_stack:
            with flow.loop() as leave_if:
                leave_if(~attempt())
        else:
            attempt()

    def _serial(self) -> Reg:
        run = self.run
        self._choose_threads(i64(1))
        if self.taped or ["history_budget"] in self.step["scalars"]:
            runtime.share_tape(run.address, 0, run.memory, 0, 0)
        if self.taped:
            checked(runtime.grow_serial_tape(run.address, *self._tape_estimates()[:2]))
        self._allocate_locals(i64(1), tape=0)
        slots = self._launch(self.step, i64(1))
        # A tape that has all of its budget is full because of earlier launches too.
        undone = self._try(slots, lambda: self._may_fill() & (run.room * WORD_BYTES < run.budget))
        if self.taped:
            run.serial_height = select(undone, run.serial_room, run.serial_height)
        self._release_scratch()
        return undone

    def _parallel(self, iterations: Reg) -> Reg:
        run, step = self.run, self.step
        self._choose_threads(iterations)
        tape = 1 + self.kernels[step["kernel"]]
        if self.taped or ["history_budget"] in step["scalars"]:
            # With checkpoints, the host fills the budget with snapshots whatever kernels need.
            least = select(run.checkpointed.ne(0), run.memory >> 2, 0)
            allowance = maximum(run.memory - run.history, least)
            runtime.share_tape(run.address, tape, allowance, *self._tape_estimates()[:2])
        threads = run.threads
        groups = (threads + (GROUP_SIZE - 1)) // GROUP_SIZE
        if self.taped:
            self._allocate("tape", threads * run.room)
        if self.results:
            self._allocate("partials", groups * (len(self.results) * CELL_WORDS))
        self._allocate_locals(threads, tape)
        rounds, remainder = iterations // threads, iterations % threads
        self.facts |= {"groups": groups, "rounds": rounds, "remainder": remainder}
        slots = self._launch(step, groups)
        if step.get("standby") == "begin":
            runtime.ask(run, Request.BEGIN_STANDBY, slots - Command.size)
        elif step.get("standby") == "end":
            runtime.ask(run, Request.END_STANDBY)
        undone = self._try(slots, self._may_fill)
        if self.results:
            with flow.when((groups > 1) & ~undone):
                self._launch(step["combine"], i64(1))
        self._release_scratch()
        return undone

    def _may_fill(self) -> Reg:
        if self.has_stack:
            return literal(BOOL, True)
        _, guess, is_limit = self._tape_estimates()
        # The estimates leave out the snapshots of a loop that is reversed from checkpoints.
        return is_limit.eq(0) | (self.run.room < guess) | self.run.checkpointed.ne(0)

    def _try(self, slots: Reg, is_in_doubt: Callable[[], Reg]) -> Reg:
        """Make a trial of the launch just recorded, if need be. Tell whether it has been undone."""
        if not (self.taped or self.has_stack):
            return literal(BOOL, False)
        run, buffers = self.run, zip(self.step["buffers"], self.signature["buffers"], strict=True)
        written = [s for s, buffer in buffers if buffer["written"] and s[0] not in self.scratch]
        run.reply = 0
        with flow.when((run.trials > 0) & is_in_doubt(), rare=True):
            memories = [self._buffer(*source) for source in written]
            runtime.ask(run, Request.TRIAL, slots - Command.size, len(memories), *memories)
        return run.reply.ne(0)

    def _count(self, lengths: Sequence[str]) -> Reg:
        return runtime.count(number_in(self.variables[name]) for name in lengths)

    def _local_words(self, array: Step) -> Reg:
        if array.get("stack"):
            return times(array["words"] * self.run.stack_rows, self._count(array["lengths"][1:]))
        return times(array["words"], self._count(array["lengths"]))

    def _tape_estimates(self) -> list[Reg]:
        """A kernel that pushes nothing has none, and its guess of no words is a limit."""
        estimates = [self._count([name]) for name in self.step.get("tape_words", ())]
        return estimates or [i64(0), i64(0), i64(1)]

    def _choose_threads(self, iterations: Reg) -> None:
        self.local_words, total = list(map(self._local_words, self.step["locals"])), i64(0)
        for words in self.local_words:
            total = plus(total, words)
        checked(runtime.choose_threads(self.run.address, iterations, total))

    def _allocate_locals(self, threads: Reg, tape: int) -> None:
        sizes = (words * threads for words in self.local_words)
        starts = list(itertools.accumulate(sizes, initial=i64(0)))
        if ["locals"] in self.step["buffers"]:
            self._allocate("locals", starts[-1])
        self.facts |= {"threads": threads, "tape_number": i64(tape), "local": starts}

    def _allocate(self, kind: str, words: Reg) -> None:
        self.scratch[kind] = checked(runtime.allocate(self.run.address, words * WORD_BYTES, 0))

    def _release_scratch(self) -> None:
        for block in self.scratch.values():
            runtime.release(self.run.address, block)

    def _launch(self, launch: Step, groups: Reg) -> Reg:
        """Give the address of the command's slots."""
        run, buffers, scalars = self.run, launch["buffers"], launch["scalars"]
        kernel, count = self.kernels[launch["kernel"]], len(buffers) + len(scalars)
        slots = checked(runtime.record(run.address, kernel, groups, count))
        for k, source in enumerate(buffers):
            store(slots + WORD * k, self._buffer(*source))
        for k, source in enumerate(scalars, len(buffers)):
            store(slots + WORD * k, self._scalar(*source))
        if clears := launch.get("clears"):
            run.clearer, run.clears_left = run.launches, clears
            run.clear_buffer = slots + WORD * (len(buffers) - clears)
            run.clear_words = slots + WORD * (count - clears)
            run.clear_bytes = groups * (GROUP_SIZE * _CLEARED_BYTES)
        return slots

    def _buffer(self, kind: str, variable: str = "") -> Reg:
        if kind == "array":
            return PoolBlock(self.variables[variable].block).memory
        if kind in self.scratch:
            return PoolBlock(self.scratch[kind]).memory
        if kind == "tape":
            return PoolBlock(self.run.serial_tape).memory
        return self.run.log if kind == "log" else self.run.state

    def _scalar(self, kind: str, subject: Any = None, axis: int = 0) -> Reg:
        if kind in self.facts:
            fact: Reg = self.facts[kind] if subject is None else self.facts[kind][subject]
            return fact
        match kind, self.variables.get(subject):
            case "value", HostScalar(value=value):
                return to_word(value)
            case "cell", HostScalar(block=block):
                cell = flow.if_(block.eq(0), lambda: [i64(-1)], lambda: [PoolBlock(block).memory])
                return cell[0]
            case "length", HostArray(lengths=lengths):
                return lengths[axis]
            case "stride", HostArray(strides=strides):
                return strides[axis]
            case "offset", HostArray(offset=offset):
                return offset
            case "result", _:
                return PoolBlock(self.results[subject]).memory
        return load(I64, _RUN_FIELDS[kind].of(self.run))


_RUN_FIELDS = {
    "stack_rows": HostRun.stack_rows,
    "tape_room": HostRun.room,
    "history_budget": HostRun.budget,
    "history_used": HostRun.history,
}
