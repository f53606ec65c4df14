"""The host's side of the `state` and `log` buffers: cells, failures and printed output."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unspool.backends.gpu import words
from unspool.backends.gpu.device import Gpu
from unspool.backends.gpu.driver.pool import allocate
from unspool.backends.gpu.words import CELL_WORDS, LOG_WORDS, WORD_BYTES
from unspool.backends.sites import Site

_FIRST_CELLS = 128
_READ_AT_ONCE = 1024  # Words. Reading a few more costs nothing beside the wait.
_unpack_count = struct.Struct("<I").unpack_from


class Pending:
    """A number in the cell at an address, and the `Struct.unpack_from` for its type."""

    __slots__ = ("address", "unpack")

    def __init__(self, address: int, unpack: Callable[..., tuple[Any, ...]]) -> None:
        self.address, self.unpack = address, unpack


class State:
    def __init__(self, device: Gpu, first_cell: int) -> None:
        self.device = device
        self.first_cell = self.top = self.near = first_cell  # A read takes the words below `near`.
        self.buffer = allocate(device, (first_cell + CELL_WORDS * _FIRST_CELLS) * WORD_BYTES)
        self.seen = np.empty(0, np.uint8)
        self.far: dict[int, np.ndarray] = {}  # The other cells of the last read.

    @property
    def is_full(self) -> bool:
        return (self.top + CELL_WORDS) * WORD_BYTES > self.buffer.size

    def grow(self) -> None:
        larger = allocate(self.device, 2 * self.top * WORD_BYTES)
        self.device.copy(larger.memory, self.buffer.memory, self.buffer.size)
        self.buffer = larger

    def new_cell(self) -> int:
        self.top += CELL_WORDS
        self.near = min(self.top, self.first_cell + _READ_AT_ONCE)
        return self.top - CELL_WORDS

    def read(self, wanted: Sequence[object]) -> bool:
        """Wait once for the first words, and any `Pending` cells. Tell whether a thread failed."""
        download, memory, self.far = self.device.download, self.buffer.memory, {}
        for cell in wanted if self.top > self.near else ():
            if type(cell) is Pending and cell.address >= self.near:
                span = cell.address * WORD_BYTES, CELL_WORDS * WORD_BYTES
                self.far[cell.address] = download(memory, *span, wait=False)
        self.seen = download(memory, 0, self.near * WORD_BYTES)
        return bool(_unpack_count(self.seen.data, words.FAILED * WORD_BYTES)[0])

    def failures(self) -> np.ndarray:
        """An array that, after the next wait, is not zero if a thread had failed by now."""
        span = words.FAILED * WORD_BYTES, WORD_BYTES
        return self.device.download(self.buffer.memory, *span, wait=False)

    def has(self, cell: Pending) -> bool:
        return cell.address * WORD_BYTES < len(self.seen) or cell.address in self.far

    def value(self, cell: Pending) -> Any:
        if cell.address in self.far:
            return cell.unpack(self.far[cell.address])[0]
        return cell.unpack(self.seen, cell.address * WORD_BYTES)[0]


class Log:
    """What kernels print."""

    def __init__(self, device: Gpu, sites: Sequence[Site]) -> None:
        self.device, self.sites = device, sites
        longest = 1 + CELL_WORDS * max(len(site["details"]) for site in sites)
        self.buffer = allocate(device, (1 + LOG_WORDS + longest) * WORD_BYTES)

    def clear(self) -> None:
        self.device.zero(self.buffer.memory, WORD_BYTES)

    def length(self) -> np.ndarray:
        """An array that holds it after the next wait."""
        return self.device.download(self.buffer.memory, 0, WORD_BYTES, wait=False).view(np.uint32)

    def drain(self, length: int, write: Callable[[str], None]) -> None:
        if not length:
            return
        size = min(length * WORD_BYTES, self.buffer.size - WORD_BYTES)
        records = self.device.download(self.buffer.memory, WORD_BYTES, size).view(np.uint32)
        self.clear()
        start = 0
        while start < min(length, LOG_WORDS):
            site = self.sites[records[start]]
            write(site["message"].format(*words.decode(records[start + 1 :], site["details"])))
            start += 1 + CELL_WORDS * len(site["details"])
        if start < length:
            write("[unspool: the device printed more than its buffer holds]\n")
