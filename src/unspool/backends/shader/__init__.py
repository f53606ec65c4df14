"""Kernels as WGSL, GLSL, HLSL or Metal text, and a device that runs the WGSL through wgpu."""

from __future__ import annotations

import functools
import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from unspool.backends.gpu.backend import GpuBackend
    from unspool.ir.core import Function


@functools.cache
def backend(name: str) -> GpuBackend:
    """The back end for "vulkan", "metal", or "gpu", which is either. Raises `DeviceError`."""
    from unspool.backends.gpu.backend import GpuBackend
    from unspool.backends.gpu.device import DeviceError

    if importlib.util.find_spec("wgpu") is None:
        raise DeviceError(
            f"device={name!r} needs the package wgpu, which is not installed"
            "\nhint: install unspool with its extra `gpu`, or run `pip install wgpu`"
        )
    from unspool.backends.shader.adapters import open_device

    return GpuBackend(open_device(name))


def export(function: Function, target: str) -> dict[str, str | bytes]:
    """The files for "wgsl", "spirv", "hlsl" or "metal". It needs no device."""
    from unspool.backends.shader.targets import export_function

    return export_function(function, target)
