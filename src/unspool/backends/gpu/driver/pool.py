"""Device memory, and the pool in which a compiled function keeps it between calls.

During a call, `runtime` takes blocks from the pool's lists and releases them. This side adds
blocks, frees them, and lends them to arrays in Python.
"""

from __future__ import annotations

import bisect
import ctypes
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from unspool.backends.gpu.device import DeviceError, Gpu, Memory
from unspool.backends.gpu.driver.commands import handle
from unspool.backends.gpu.driver.records import (
    CELL_CLASS,
    SIZE_CLASSES,
    PoolBlock,
    SizeClass,
    mirror,
)

BlockFields, _ClassFields = mirror(PoolBlock), mirror(SizeClass)

_SMALLEST = 256
_CALLS_KEPT = 256  # A block that so many calls have left alone is freed.
# Blocks that only other calls use may take one part in so many of the device, or these bytes.
_SPARE_SHARE, _LEAST_SPARE = 8, 2**27


def _capacities() -> list[int]:
    """Sizes are rounded up by at most an eighth, so that arrays of nearly one size share memory."""
    sizes = [0]
    while len(sizes) < SIZE_CLASSES:
        step = max(_SMALLEST, 1 << max(sizes[-1].bit_length() - 4, 0))
        sizes.append(min(sizes[-1] + step, 2**63 - 1))
    return sizes


_CAPACITIES = _capacities()
CAPACITIES = np.array(_CAPACITIES, np.int64)

_pools: weakref.WeakSet[DevicePool] = weakref.WeakSet()


class Allocation:
    """`size` bytes of device memory. `release` is called once nothing refers to them."""

    __slots__ = ("__weakref__", "handle", "memory", "release", "size")

    def __init__(self, memory: Memory, size: int, release: Callable[[], None]) -> None:
        self.memory, self.size, self.release = memory, size, release
        self.handle = handle(memory)

    def __del__(self) -> None:
        self.release()


class PooledAllocation(Allocation):
    """A block, which goes back to its pool if that still exists, and otherwise to the device."""

    __slots__ = ("block", "device", "home")

    def __init__(self, pool: DevicePool, block: Any, size: int) -> None:
        self.block, self.device, self.home = block, pool.device, weakref.ref(pool)
        self.handle = word = block.memory
        self.memory, self.size, block.held = pool.memories[word], size, True

    def __del__(self) -> None:
        if self.home() is None:
            self.device.free(self.memory)
        else:
            self.block.held = False


class BufferTooLarge(DeviceError, MemoryError):
    """An array is larger than the device lets a kernel see."""


def padded(size: int) -> int:
    """The size in which `size` bytes move to and from a device."""
    return max(size + -size % 4, 4)


def allocate(device: Gpu, size: int, pool: DevicePool | None = None) -> Allocation:
    """A `pool` serves this only before its host program starts."""
    size = padded(size)
    _check_size(device, size)
    if pool is not None:
        return pool.take(size)
    memory = _new_memory(device, size)
    return Allocation(memory, size, lambda: device.free(memory))


def _check_size(device: Gpu, size: int) -> None:
    if size > (limit := device.limits.buffer_bytes):
        raise BufferTooLarge(
            f"an array of {size:,} bytes is over this {device.name} device's limit of {limit:,} "
            'bytes for one buffer\nhint: split the array, or use device="cpu"'
        )


def _new_memory(device: Gpu, size: int) -> Memory:
    try:
        return device.allocate(size)
    except MemoryError:
        for pool in list(_pools):
            if pool.device is device:
                pool.clear()
        return device.allocate(size)


class DevicePool:
    """Everything but a finaliser uses it inside a session of its device."""

    def __init__(self, device: Gpu) -> None:
        self.device = device
        self.classes = (_ClassFields * SIZE_CLASSES)()
        self.blocks: dict[int, list[Any]] = defaultdict(list)  # By size class.
        self.at: dict[int, Any] = {}  # The same, by their own addresses.
        self.memories: dict[int, Memory] = {}  # By handle.
        self.sizes: dict[int, int] = {}  # Likewise.
        self.call = 0
        self.flush: Callable[[], None] | None = None  # During a run: submits what it has recorded.
        self._grown = False
        _pools.add(self)

    def add(self, size_class: int, size: int) -> Any:
        _check_size(self.device, size)
        memory = _new_memory(self.device, self._capacity(size_class))
        self.memories[handle(memory)] = memory
        self.sizes[handle(memory)] = self._capacity(size_class)
        self._grown = True
        return self.link(size_class, handle(memory))

    def link(self, size_class: int, memory: int) -> Any:
        block, older = BlockFields(memory=memory, size_class=size_class), self.blocks[size_class]
        older.append(block)
        self.at[ctypes.addressof(block)] = block
        if len(older) > 1:
            older[-2].next = ctypes.addressof(block)
        else:
            self.classes[size_class].first = ctypes.addressof(block)
        return block

    def take(self, size: int) -> Allocation:
        size_class = bisect.bisect_left(_CAPACITIES, size)
        idle = (block for block in self.blocks[size_class] if not block.held)
        block = next(idle, None) or self.add(size_class, size)
        block.call, block.references = self.call + 1, 0
        return PooledAllocation(self, block, size)

    def trim(self) -> None:
        """After a call, free what other calls have left if it is old, or if there is much of it."""
        if not self._grown and self.call % _CALLS_KEPT:
            return
        self._grown = False
        spare = max(self.device.limits.buffer_bytes // _SPARE_SHARE, _LEAST_SPARE)
        total = sum(self._capacity(number) * len(blocks) for number, blocks in self.blocks.items())
        if total <= spare and self.call % _CALLS_KEPT:
            return
        others = [block for block in self._arrays() if block.call < self.call and not block.held]
        unwanted = set()
        for block in sorted(others, key=lambda block: -block.call):
            spare -= self._capacity(block.size_class)
            if spare < 0 or block.call <= self.call - _CALLS_KEPT:
                unwanted.add(block.memory)
        self._free(unwanted)

    def clear(self) -> None:
        """Free all that is idle. This may happen in the middle of a run."""
        if self.flush is not None:
            self.flush()
        running = self.call if self.flush else None
        idle = (b for b in self._arrays() if not (b.held or (b.call == running and b.references)))
        self._free({block.memory for block in idle})

    def _capacity(self, size_class: int) -> int:
        return min(_CAPACITIES[size_class], self.device.limits.buffer_bytes)

    def _arrays(self) -> list[Any]:
        return [b for number, blocks in self.blocks.items() if number != CELL_CLASS for b in blocks]

    def _free(self, unwanted: set[int]) -> None:
        if not unwanted:
            return
        for number in self.blocks.keys() - {CELL_CLASS}:
            kept = self.blocks[number] = [
                b for b in self.blocks[number] if b.memory not in unwanted
            ]
            addresses = [0, *map(ctypes.addressof, kept), 0]
            for block, following in zip(kept, addresses[2:], strict=True):
                block.next = following
            self.classes[number] = _ClassFields(first=addresses[1], last_taken=addresses[-2])
        self.at = {ctypes.addressof(b): b for blocks in self.blocks.values() for b in blocks}
        for memory in unwanted:
            del self.sizes[memory]
            self.device.free(self.memories.pop(memory))

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_exiting():  # The modules that a device needs may be gone.
            return
        held = {block.memory for blocks in self.blocks.values() for block in blocks if block.held}
        for word in self.memories.keys() - held:
            self.device.free(self.memories[word])
