"""The host's side of the `state` and `log` buffers: cells, failures and printed output."""

from __future__ import annotations

import ctypes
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
_FAILED = words.FAILED * WORD_BYTES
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
        self.seen = ctypes.create_string_buffer((first_cell + _READ_AT_ONCE) * WORD_BYTES)
        self.seen_words = 0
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
        memory, near = self.buffer.memory, self.near
        if self.top > near:
            far = (c.address for c in wanted if type(c) is Pending and c.address >= near)
            self.far = {address: self._cell(address) for address in far}
        self.device.read(memory, near * WORD_BYTES, self.seen)
        self.seen_words = near
        return bool(_unpack_count(self.seen, _FAILED)[0])

    def _cell(self, address: int) -> np.ndarray:
        span = address * WORD_BYTES, CELL_WORDS * WORD_BYTES
        return self.device.download(self.buffer.memory, *span, wait=False)

    def failures(self) -> np.ndarray:
        """An array that, after the next wait, is not zero if a thread had failed by now."""
        return self.device.download(self.buffer.memory, _FAILED, WORD_BYTES, wait=False)

    def has(self, cell: Pending) -> bool:
        return cell.address < self.seen_words or cell.address in self.far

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
