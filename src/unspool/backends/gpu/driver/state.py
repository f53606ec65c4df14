"""The host's side of the `state` and `log` buffers: cells, failures and printed output."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unspool.backends.gpu import words
from unspool.backends.gpu.driver.pool import Allocation, DevicePool, allocate
from unspool.backends.gpu.words import CELL_WORDS, LOG_WORDS, WORD_BYTES
from unspool.backends.sites import Site

_FIRST_CELLS = 128
_READ_AT_ONCE = 1024  # Words. Reading a few more costs nothing beside the wait.


class Cell:
    """A scalar in device memory. It is written once, so its value is read back at most once."""

    __slots__ = ("address", "vacant", "value")

    def __init__(self, address: int, vacant: list[int]) -> None:
        self.address, self.vacant = address, vacant
        self.value: Any = None

    def __del__(self) -> None:
        self.vacant.append(self.address)


class State:
    """`failure(site, words)` makes the exception to raise when a kernel has reported one."""

    def __init__(
        self, pool: DevicePool, first_cell: int, failure: Callable[[int, np.ndarray], BaseException]
    ) -> None:
        self.pool, self.device, self.failure = pool, pool.device, failure
        self.first_cell = self.top = first_cell
        self.vacant: list[int] = []
        self.buffer = self._allocate(first_cell + CELL_WORDS * _FIRST_CELLS)
        self.device.zero(self.buffer.memory, first_cell * WORD_BYTES)
        self.seen: np.ndarray | None = np.zeros(first_cell, np.uint32)  # None after a launch.
        self.log: Log | None = None

    def _allocate(self, count: int) -> Allocation:
        return allocate(self.device, count * WORD_BYTES, self.pool)

    def cell(self) -> Cell:
        if self.vacant:
            return Cell(self.vacant.pop(), self.vacant)
        if (self.top + CELL_WORDS) * WORD_BYTES > self.buffer.size:
            larger = self._allocate(2 * self.top)
            self.device.copy(larger.memory, self.buffer.memory, self.buffer.size)
            self.buffer = larger
        self.top += CELL_WORDS
        return Cell(self.top - CELL_WORDS, self.vacant)

    def wait(self) -> np.ndarray:
        """Let all launches end, raise their failure, and give the first words of the state."""
        if self.seen is None:
            self.seen = self._download(0, min(self.top, self.first_cell + _READ_AT_ONCE))
            if self.log is not None:
                self.log.drain()
        if self.seen[words.FAILED]:
            raise self.failure(int(self.seen[words.SITE]), self.seen[words.DETAILS :])
        return self.seen

    def read(self, address: int, dtype: Any) -> Any:
        found = self.wait()[address : address + CELL_WORDS]
        if len(found) < CELL_WORDS:
            found = self._download(address, CELL_WORDS)
        return words.decode(found, [dtype])[0]

    def number(self, scalar: Any, dtype: Any) -> Any:
        """The value of a host variable, which may be a cell."""
        if not isinstance(scalar, Cell):
            return scalar
        if scalar.value is None:
            scalar.value = self.read(scalar.address, dtype)
        return scalar.value

    def _download(self, address: int, count: int) -> np.ndarray:
        data = self.device.download(self.buffer.memory, address * WORD_BYTES, count * WORD_BYTES)
        return data.view(np.uint32)


class Log:
    """What kernels print. It reaches `write` whenever the host waits for the device."""

    def __init__(
        self, pool: DevicePool, sites: Sequence[Site], write: Callable[[str], None]
    ) -> None:
        self.device, self.sites, self.write = pool.device, sites, write
        longest = 1 + CELL_WORDS * max(len(site["details"]) for site in sites)
        self.buffer = allocate(self.device, (1 + LOG_WORDS + longest) * WORD_BYTES, pool)
        self.device.zero(self.buffer.memory, WORD_BYTES)

    def drain(self) -> None:
        memory = self.buffer.memory
        length = int(self.device.download(memory, 0, WORD_BYTES).view(np.uint32)[0])
        if not length:
            return
        size = min(length * WORD_BYTES, self.buffer.size - WORD_BYTES)
        records = self.device.download(memory, WORD_BYTES, size).view(np.uint32)
        self.device.zero(memory, WORD_BYTES)
        start = 0
        while start < min(length, LOG_WORDS):
            site = self.sites[records[start]]
            self.write(site["message"].format(*words.decode(records[start + 1 :], site["details"])))
            start += 1 + CELL_WORDS * len(site["details"])
        if start < length:
            self.write("[unspool: the device printed more than its buffer holds]\n")
