"""The memory that a host program runs in, and Python's answers to its requests."""

from __future__ import annotations

import ctypes
import itertools
import math
import struct
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unspool.backends import sites
from unspool.backends.cpu.records import WORD
from unspool.backends.gpu import words
from unspool.backends.gpu.device import Limits, Memory, Player
from unspool.backends.gpu.driver import runtime
from unspool.backends.gpu.driver.arrays import ArrayOwner, DeviceArray
from unspool.backends.gpu.driver.commands import BATCH_COMMANDS, HEADER_WORDS
from unspool.backends.gpu.driver.frames import HostFrame
from unspool.backends.gpu.driver.host import HostProgram
from unspool.backends.gpu.driver.pool import (
    CAPACITIES,
    Allocation,
    BlockFields,
    DevicePool,
    PooledAllocation,
    allocate,
    padded,
)
from unspool.backends.gpu.driver.records import CELL_CLASS, HostRun, Request, mirror
from unspool.backends.gpu.driver.state import Log, Pending, State
from unspool.backends.gpu.driver.tapes import Tapes, TapeTooShort, most_words
from unspool.dlpack import c_order
from unspool.errors import HistoryOverflow
from unspool.ir.nodes import MAX_DEPTH

_RunFields = mirror(HostRun)
_unpack_word = struct.Struct("<q").unpack_from
_FIRST_STACK_ROWS, _STACK_GROWTH = 32, 8
_RUN_AHEAD = 8192  # The host waits after so many launches, so that failures and Ctrl-C get through.
_TRIALS = 1024  # In one call. Each costs a wait.
_TRIALS_FOR_A_FULL_BUFFER = 128  # Backups count too, as a loop may write one large array often.


@dataclass
class LoadedProgram:
    """What all runs of one program share."""

    owner: ArrayOwner
    manifest: Mapping[str, Any]
    referents: Mapping[str, Any]
    host: HostProgram
    play: Player
    tapes: Tapes
    stack_rows: int = _FIRST_STACK_ROWS  # What has proved enough so far.
    trials: int = _TRIALS  # For the next call. There are none once the sizes have proved enough.

    def failure(self, number: int, details: np.ndarray) -> BaseException:
        site = self.manifest["sites"][number]
        values = words.decode(details, site["details"])
        if site["kind"] not in (words.FULL_STACK, words.FULL_TAPE):
            return sites.exception_at(site, values, self.referents)
        self.trials = _TRIALS
        if site["kind"] == words.FULL_STACK:
            rows = self.stack_rows * _STACK_GROWTH  # Only a list goes past a recursion's depth.
            self.stack_rows = rows if self.stack_rows >= MAX_DEPTH else min(rows, MAX_DEPTH)
            return TapeTooShort()
        tape, room, budget = map(int, values)
        return self.tapes.filled(tape, room, budget, self.owner.device.limits)


class Workspace:
    """Serves one call at a time, inside a session: first `run`, and then `finish`."""

    def __init__(self, program: LoadedProgram) -> None:
        self.program, self.device, manifest = program, program.owner.device, program.manifest
        self.pool, self.frame = DevicePool(self.device), HostFrame(manifest)
        self.state = State(self.device, manifest["first_cell"])
        self.log = Log(self.device, manifest["sites"]) if manifest["prints"] else None
        slots = (len(k["buffers"]) + len(k["scalars"]) for k in manifest["kernels"].values())
        self.batch = np.empty(BATCH_COMMANDS * (HEADER_WORDS + max([2, *slots])), np.int64)
        self.stack = np.empty(0, np.int64)
        self.argument_blocks = blocks = (BlockFields * len(manifest["parameters"]))()  # Kept alive.
        self.argument_places = {ctypes.addressof(block): k for k, block in enumerate(blocks)}
        self.native = _RunFields(
            **runtime.python_functions(),
            frame=ctypes.addressof(self.frame.words),
            arguments=ctypes.addressof(blocks),
            capacities=CAPACITIES.ctypes.data,
            classes=ctypes.addressof(self.pool.classes),
            tapes=ctypes.addressof(program.tapes.sizes),
            checkpointed=manifest["checkpointed"],
            batch=self.batch.ctypes.data,
            state=self.state.buffer.handle,
            log=self.log.buffer.handle if self.log else 0,
        )
        self.address = ctypes.addressof(self.native)
        self.limits: Limits | None = None
        # Put off until the first batch: a program may refuse its arguments before it has one.
        self.uploads: list[tuple[Allocation, np.ndarray]] = []
        self.arrays: Mapping[int, DeviceArray] = {}  # The run's arguments, by their places.
        # Commands for after an exception, each with the `state` of its time.
        self.standbys: list[tuple[np.ndarray, Allocation]] = []
        self.shares_memory = False  # Whether a result does, with an argument or another result.
        self.launches_seen = 0
        self.lines_written = self.lines_reached = 0  # The first counts earlier attempts too.

    def run(
        self, arguments: Sequence[Any], arrays: Mapping[int, DeviceArray], memory: int
    ) -> list[Any]:
        """Submit all the commands, and give the results. One that is in a cell is a `Pending`."""
        native, pool, frame, serve = self.native, self.pool, self.frame, self._serve
        if self.limits is not self.device.limits:
            self._adopt_limits()
        pool.call += 1
        native.serve, native.call, native.memory = id(serve), pool.call, memory
        native.stack_rows, native.trials = self.program.stack_rows, self.program.trials
        frame.arguments.pack_into(frame.words, 0, *arguments)
        self.arrays, self.launches_seen, self.lines_reached = arrays, 0, 0
        if self.log is not None:
            self.log.clear()
        try:
            pool.flush = self._submit
            self.program.host.run(self.address)
            self._submit()
            return self._results()
        except BaseException:
            for command, _ in self.standbys:
                self._submit()
                start = command.ctypes.data
                self.program.play(start, start + command.nbytes, self)
                self.device.flush()
            raise
        finally:
            pool.flush, self.arrays, self.standbys = None, {}, []

    def _adopt_limits(self) -> None:
        self.limits = limits = self.device.limits
        self.native.buffer_bytes, self.native.device_threads = limits.buffer_bytes, limits.threads
        self.native.tape_words = most_words(limits)

    def _results(self) -> list[Any]:
        frame, pool, owner = self.frame, self.pool, self.program.owner
        found, results = frame.results.unpack_from(frame.words), []
        lent: dict[int, Allocation] = {}
        self.shares_memory = False
        for start, lengths, layout, dtype, unpack in frame.places:
            block = found[start]
            if lengths is None:
                results.append(
                    Pending(pool.at[block].memory, unpack) if block else found[start + 1]
                )
                continue
            shape = found[lengths]
            if block in lent or block in self.argument_places:
                self.shares_memory = True
                allocation = lent.get(block) or self.arrays[self.argument_places[block]].allocation
            else:
                size = padded(math.prod(shape) * dtype.itemsize)
                allocation = lent[block] = PooledAllocation(pool, pool.at[block], size)
            results.append(array := DeviceArray(owner, allocation, dtype, shape))
            if layout is not None and found[layout][:-1] != c_order(shape):
                array.steps, array.offset = found[layout][:-1], found[layout][-1]
        return results

    def finish(self, results: list[Any]) -> None:
        """Wait, raise any failure of a kernel, and put the values of cells in their place."""
        self._read_back(results)
        self.program.trials = 0
        for place, result in enumerate(results):
            if type(result) is Pending:
                results[place] = self.state.value(result)

    def __getitem__(self, word: int) -> Memory:
        """The memory that a command names."""
        if word in self.pool.memories:
            return self.pool.memories[word]
        return self._outside_the_pool(word).memory

    def _outside_the_pool(self, word: int) -> Allocation:
        """The largest, if several arguments start at one address."""
        own = (self.state.buffer, *([self.log.buffer] if self.log else ()))
        former = (state for _, state in self.standbys)
        allocations = (*own, *former, *(array.allocation for array in self.arrays.values()))
        found = (each for each in allocations if each.handle == word)
        return max(found, key=lambda each: each.size)

    def _submit(self) -> None:
        native = self.native
        start, end = native.batch, native.command_end
        native.command_end, native.commands, native.clears_left = start, 0, 0
        while self.uploads:
            allocation, data = self.uploads.pop()
            self.device.upload(allocation.memory, data)
        if end > start:
            self.program.play(start, end, self)

    def _submit_before(self, command: int) -> int:
        """Leave out the batch's last command, and give its end."""
        end: int = self.native.command_end
        self.native.command_end = command
        self._submit()
        return end

    def _wait(self, wanted: Sequence[Pending] = ()) -> None:
        """Let all launches end, and raise their failure. `state` then has the `wanted` cells."""
        self._submit()
        if self.native.launches != self.launches_seen or not all(map(self.state.has, wanted)):
            self._read_back(wanted)
            if self.native.serial_tape:  # The latest serial kernel may not be recorded yet.
                self.native.serial_height = self._tape_height() + self.native.serial_growth

    def _read_back(self, wanted: Sequence[object]) -> None:
        printed = self.log.length() if self.log else None
        failed = self.state.read(wanted)
        self.launches_seen = self.native.launches
        if self.log is not None and printed is not None:
            self.log.drain(int(printed[0]), self._write)
        if failed:
            raise self._failure()

    def _failure(self) -> BaseException:
        seen = np.frombuffer(self.state.seen.raw, np.uint32)
        return self.program.failure(int(seen[words.SITE]), seen[words.DETAILS :])

    def _trial(self, command: int, written: Iterable[int]) -> bool:
        """Run the batch's last command. If it lacked room, undo it and ask for it again."""
        native, device = self.native, self.device
        end = self._submit_before(command)
        backups = self._backups(written)
        earlier = self.state.failures()
        self.program.play(command, end, self)
        if not self.state.read(()):
            return False
        if backups is None or earlier.any() or not isinstance(self._failure(), TapeTooShort):
            native.trials = 0
            return False  # The next wait raises it. A `Cleanup` may have to run first.
        for memory, backup in backups:
            device.copy(memory, backup.memory, backup.size)
        native.stack_rows = self.program.stack_rows
        return True

    def _backups(self, written: Iterable[int]) -> list[tuple[Memory, Allocation]] | None:
        """Each memory with a copy of it, or None if the device has no room for those."""
        device = self.device
        sizes = {w: self.pool.sizes.get(w) or self._outside_the_pool(w).size for w in written}
        cost = _TRIALS_FOR_A_FULL_BUFFER * sum(sizes.values()) // device.limits.buffer_bytes
        self.native.trials -= 1 + cost
        backups = []
        for word, size in sizes.items():
            if size:
                try:
                    backups.append((self[word], backup := allocate(device, size)))
                except MemoryError:
                    self.native.trials = 0
                    return None
                backup.size = size  # A borrowed array has no padding.
                device.copy(backup.memory, self[word], size)
        return backups

    def _tape_height(self) -> int:
        return int(self.state.value(Pending(words.TAPE_HEIGHT, _unpack_word)))

    def _write(self, text: str) -> None:
        """To standard output, unless an abandoned attempt has already."""
        self.lines_reached += 1
        if self.lines_reached > self.lines_written:
            self.lines_written = self.lines_reached
            sys.stdout.write(text)

    def _serve(self) -> None:
        native = self.native
        message = (_word(address) for address in itertools.count(native.request, WORD))
        match next(message):
            case Request.ALLOCATE:
                native.reply = ctypes.addressof(self._new_block(*itertools.islice(message, 3)))
            case Request.SUBMIT:
                self._submit()
                if native.launches - self.launches_seen >= _RUN_AHEAD:
                    self._wait()
            case Request.FETCH:
                cell = self.pool.at[next(message)]
                self._wait([wanted := Pending(cell.memory, _unpack_word)])
                cell.value, cell.fetched = self.state.value(wanted), True
            case Request.SITE:
                site = self.program.manifest["sites"][next(message)]
                if native.launches or "callback" in site:
                    self._wait()  # Earlier kernels fail and print first.
                self._at_site(site, message)
            case Request.HISTORY_OVERFLOW:
                self._wait()
                raise HistoryOverflow
            case Request.TAPE_HEIGHT:
                self._wait()
                native.reply = self._tape_height()
            case Request.COPY:
                self._submit()
                target, source, size = itertools.islice(message, 3)
                self.device.copy(self[target], self[source], size)
            case Request.TRIAL:
                command, count = next(message), next(message)
                native.reply = self._trial(command, itertools.islice(message, count))
            case Request.BEGIN_STANDBY:
                end = self._submit_before(command := next(message))
                held = np.frombuffer(ctypes.string_at(command, end - command), np.uint8)
                self.device.flush()  # The totals must be clear before they can be returned.
                self.standbys.append((held, self.state.buffer))
            case Request.END_STANDBY:
                self._submit()
                self.device.flush()
                self.standbys.pop()
            case Request.GROW_STACK:
                self._grow_stack(next(message))
            case Request.LOCALS_TOO_LARGE:
                self._wait()
                raise MemoryError(
                    f"the local arrays of one iteration take {next(message) * words.WORD_BYTES:,} "
                    f"bytes, over this device's limit of {native.tape_words * words.WORD_BYTES:,}\n"
                    'hint: make them outside the loop, or use device="cpu"'
                )

    def _new_block(self, size_class: int, size: int, history: int) -> Any:
        if size_class == CELL_CLASS:
            if self.state.is_full:
                self._submit()
                self.state.grow()
                self.native.state = self.state.buffer.handle
            return self.pool.link(CELL_CLASS, self.state.new_cell())
        try:
            return self.pool.add(size_class, size)
        except MemoryError:
            self._wait()  # The size may be one that a check on the device has refused.
            if history and not self.native.checkpointed:
                raise HistoryOverflow from None
            raise

    def _grow_stack(self, more: int) -> None:
        native = self.native
        used = (native.stack_top - native.stack) // WORD
        larger = np.empty(2 * (used + more), np.int64)
        larger[:used] = self.stack[:used]
        self.stack, native.stack = larger, larger.ctypes.data
        native.stack_top = native.stack + WORD * used
        native.stack_end = native.stack + larger.nbytes

    def _at_site(self, site: sites.Site, operands: Iterator[int]) -> None:
        if "callback" in site:
            self._call_back(site, operands)
            return
        cells = np.fromiter(operands, np.int64, len(site["details"])).view(np.uint32)
        details = words.decode(cells, site["details"])
        if "kind" in site:
            raise sites.exception_at(site, details, self.program.referents)
        self._write(site["message"].format(*details))

    def _call_back(self, site: sites.Site, operands: Iterator[int]) -> None:
        ticket = next(operands)
        arrays = [self._array(operands, np.dtype(type), rank) for type, rank in site["arrays"]]
        inputs, outputs = arrays[: site["inputs"]], arrays[site["inputs"] :]
        memories = [np.zeros(array.allocation.size, np.uint8) for array in outputs]
        pairs = list(zip(outputs, memories, strict=True))
        results = [np.ndarray(array.shape, array.dtype, memory) for array, memory in pairs]
        self.program.referents[site["callback"]](ticket, list(map(np.asarray, inputs)), results)
        for array, memory in pairs:
            self.device.upload(array.allocation.memory, memory)

    def _array(self, operands: Iterator[int], dtype: np.dtype[Any], rank: int) -> DeviceArray:
        """A dense array that lasts as long as the request."""
        memory = self[BlockFields.from_address(next(operands)).memory]
        shape = tuple(itertools.islice(operands, rank))
        allocation = Allocation(memory, padded(math.prod(shape) * dtype.itemsize), lambda: None)
        return DeviceArray(self.program.owner, allocation, dtype, shape)


def _word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value
