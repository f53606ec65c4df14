"""The devices by name, and the one that a call runs on."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from unspool import trees
from unspool.backends.cpu import Cpu
from unspool.backends.cpu.target import thread_count
from unspool.backends.protocol import Backend
from unspool.dispatch import code
from unspool.dispatch.stages import Stage, Variant

if TYPE_CHECKING:
    from unspool.backends.gpu.driver.backend import GpuBackend

NAMES = ("cpu", "cuda", "vulkan", "metal", "gpu")
INTERPRETER = "interpreter"  # Slow, and there only for the project's own tests.

_ASSUMED_MEMORY = 2**33
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SHARE_FOR_HISTORY = 8  # One part in so many of the machine's memory.


class Device:
    """Where code runs. Without a back end, that is the interpreter."""

    backend: Backend | None = None
    is_host = True

    def code(self, stage: Stage, variant: Variant) -> code.LoadedVariant:
        if self.backend is None:
            return code.interpreted(stage, variant)
        return code.load(stage, variant, self.backend)

    @property
    def host(self) -> Device:
        """Where the checks for this device run, as they are serial."""
        return self

    @property
    def description(self) -> str:
        return INTERPRETER

    @property
    def default_memory(self) -> int:
        return _host_memory() // _SHARE_FOR_HISTORY

    def put(self, array: np.ndarray) -> Any:
        return array


class _CpuDevice(Device):
    backend: Cpu

    def __init__(self) -> None:
        self.backend = Cpu()

    @property
    def description(self) -> str:
        return f"{self.backend.target.cpu}, {thread_count()} threads"


class _GpuDevice(Device):
    backend: GpuBackend
    is_host = False

    def __init__(self, backend: GpuBackend) -> None:
        self.backend = backend

    @property
    def host(self) -> Device:
        return _cpu()

    @property
    def description(self) -> str:
        return self.backend.description

    @property
    def default_memory(self) -> int:
        return self.backend.default_memory

    def put(self, array: np.ndarray) -> Any:
        return self.backend.to_device(array)


def check_name(name: object) -> None:
    if name not in (*NAMES, INTERPRETER):
        raise ValueError(f"`device` must be one of {', '.join(map(repr, NAMES))}, not {name!r}")


def named(name: str) -> Device:
    """Raises a RuntimeError that gives the cause if the device is missing."""
    check_name(name)
    if name == INTERPRETER:
        return Device()
    if name == "cpu":
        return _cpu()
    return of_backend(_gpu_backend(name))


@functools.cache
def _cpu() -> Device:
    return _CpuDevice()


def _gpu_backend(name: str) -> GpuBackend:
    from unspool.backends.gpu import cuda, shader

    if name == "cuda":
        return cuda.backend()
    if name != "gpu":
        return shader.backend(name)
    try:
        return cuda.backend()
    except RuntimeError as no_cuda:
        try:
            return shader.backend(name)
        except RuntimeError as no_shader:
            raise RuntimeError(f"no GPU was found\n{no_cuda}\n{no_shader}") from None


def of_backend(backend: GpuBackend) -> Device:
    return _GpuDevice(backend)


def for_call(name: str | None, leaves: Sequence[Any], paths: Sequence[str]) -> Device:
    """The device asked for, or else the one where the arguments live."""
    pairs = zip(leaves, paths, strict=True)
    away = [(adopted(leaf, path), path) for leaf, path in pairs if trees.on_device(leaf)]
    if not away:
        return named(name or "cpu")
    array, path = away[0]
    if name not in (None, "gpu", array.device):
        raise ValueError(
            f"`{path}` is on {array.device}, but the function was told to run on {name}\n"
            "hint: leave out `device=`, or move the array with `unspool.to_device`"
        )
    return of_backend(array.backend)


def adopted(array: Any, path: str) -> Any:
    """An array that lives on a device, as unspool's own kind of array. Nothing is copied."""
    from unspool.backends.gpu import cuda
    from unspool.backends.gpu.driver.arrays import DeviceArray

    if isinstance(array, DeviceArray):
        return array
    trees.require_shareable(array, path)
    return cuda.borrow(array)


def copy_before_call(array: Any) -> Any:
    """A dense copy. One on a device is complete only once a call has waited for its own work."""
    if isinstance(array, trees.Resident) and array.dtype.kind != "c":
        return array.backend.duplicate(array, wait=False)
    return array.copy()


@functools.cache
def _host_memory() -> int:
    """Bytes that this process may use: a container's limit counts, and so does `ulimit -v`."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # A `MEMORYSTATUSEX`: its own size, then the memory's.
        ctypes.WinDLL("kernel32").GlobalMemoryStatusEx(status)
        return status[1] or _ASSUMED_MEMORY
    import resource

    sizes = [resource.getrlimit(resource.RLIMIT_AS)[0]]
    with contextlib.suppress(ValueError, OSError):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for limit in _CGROUP_LIMITS:
        with contextlib.suppress(ValueError, OSError):
            sizes.append(int(Path(limit).read_text()))
    return min((size for size in sizes if size > 0), default=_ASSUMED_MEMORY)
