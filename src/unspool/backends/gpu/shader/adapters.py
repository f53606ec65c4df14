"""Finds and opens the best device of a graphics interface."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from typing import Any

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from unspool.backends.gpu.device import DeviceError
from unspool.backends.gpu.shader.device import WgpuDevice, refuse_after_fork
from unspool.backends.gpu.shader.machine import Abilities
from unspool.backends.gpu.shader.probe import measure

_WAYS_OUT = {
    "vulkan": "install your GPU's Vulkan driver and the Vulkan loader, or use device='cpu'",
    "metal": "Metal exists only on Apple's systems; elsewhere use device='vulkan'",
}
_PREFERENCE = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")
_FEATURES = {
    "int64": {"shader-int64"},
    "int64_atomics": {"shader-int64", "shader-int64-atomic-all-ops"},
    "float64": {"shader-int64", "shader-f64"},
    "float32_atomics": {"shader-float32-atomic"},
    "subgroups": {"subgroup"},
}


@functools.cache
def _start_wgpu() -> int:
    """Gives the process that did it."""
    # Looking for OpenGL is slow and noisy. If the program has started wgpu already, so be it.
    with contextlib.suppress(RuntimeError):
        set_instance_extras(backends=["Primary"])
    return os.getpid()


def _best_adapter(name: str) -> Any:
    refuse_after_fork(_start_wgpu())
    adapters = wgpu.gpu.enumerate_adapters_sync()
    found = [adapter for adapter in adapters if adapter.info["backend_type"] == name.title()]
    if not found:
        raise DeviceError(f"no {name.title()} device was found\nhint: {_WAYS_OUT[name]}")
    rank = {kind: place for place, kind in enumerate(_PREFERENCE)}
    return min(found, key=lambda adapter: rank.get(adapter.info["adapter_type"], rank["Unknown"]))


def open_device(name: str) -> WgpuDevice:
    adapter = _best_adapter(name)
    offered = {ability: needs <= adapter.features for ability, needs in _FEATURES.items()}
    wanted = {feature for ability, has in offered.items() if has for feature in _FEATURES[ability]}
    try:
        native = adapter.request_device_sync(required_features=sorted(wanted))
    except (RuntimeError, wgpu.GPUError) as error:
        raise DeviceError(f"{adapter.info['device']} cannot be opened: {error}") from error
    device = WgpuDevice(name, native, Abilities(**offered, rounded_division=True))
    device.abilities = measure(device)
    # Never close it, even at exit. Closing waits for the driver's threads, which a forked child
    # lacks, and for any kernel that Ctrl-C left running.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(device))
    return device
