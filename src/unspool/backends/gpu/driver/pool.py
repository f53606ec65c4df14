"""Device memory that returns to a pool when its last user lets go."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable

from unspool.backends.gpu.device import DeviceError, Gpu, Memory

_SMALLEST = 256


class Allocation:
    """`size` bytes of device memory. `release` is called once nothing refers to them."""

    __slots__ = ("__weakref__", "memory", "release", "size")

    def __init__(self, memory: Memory, size: int, release: Callable[[], None]) -> None:
        self.memory, self.size, self.release = memory, size, release

    def __del__(self) -> None:
        self.release()


def padded(size: int) -> int:
    """The size in which `size` bytes move to and from a device."""
    return max(size + -size % 4, 4)


def _size_class(size: int) -> int:
    """Round up by at most an eighth, so that arrays of nearly one size share memory."""
    step = max(_SMALLEST, 1 << max(size.bit_length() - 4, 0))
    return size + -size % step


def allocate(device: Gpu, size: int, pool: DevicePool | None = None) -> Allocation:
    """Memory that goes back to `pool` if that still exists by then, and otherwise to the device."""
    size, limit = padded(size), device.limits.buffer_bytes
    if size > limit:
        raise BufferTooLarge(
            f"an array of {size:,} bytes is over this {device.name} device's limit of {limit:,} "
            'bytes for one buffer\nhint: split the array, or use device="cpu"'
        )
    if pool is None:
        memory = device.allocate(size)
        return Allocation(memory, size, lambda: device.free(memory))
    capacity = min(_size_class(size), limit)
    memory, home = pool.take(capacity), weakref.ref(pool)

    def release() -> None:
        if (pool := home()) is None:
            device.free(memory)
        else:
            pool.recent[capacity].append(memory)

    return Allocation(memory, size, release)


class BufferTooLarge(DeviceError, MemoryError):
    """An array is larger than the device lets a kernel see."""


class DevicePool:
    """The idle memory of one compiled function. Commands run in order, so reuse needs no wait."""

    def __init__(self, device: Gpu) -> None:
        self.device = device
        self.recent: dict[int, list[Memory]] = defaultdict(list)
        self.older: dict[int, list[Memory]] = defaultdict(list)

    def take(self, capacity: int) -> Memory:
        if idle := self.recent[capacity] or self.older[capacity]:
            return idle.pop()
        try:
            return self.device.allocate(capacity)
        except MemoryError:
            self.clear()
            return self.device.allocate(capacity)

    def age(self) -> None:
        """Free what has stood idle since the last time this was called."""
        stale, self.older, self.recent = self.older, self.recent, defaultdict(list)
        for idle in stale.values():
            while idle:
                self.device.free(idle.pop())

    def clear(self) -> None:
        self.age()
        self.age()

    def __del__(self) -> None:
        self.clear()
