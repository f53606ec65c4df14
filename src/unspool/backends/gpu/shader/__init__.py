"""Kernels as WGSL, GLSL, HLSL or Metal text, and a device that runs the WGSL through wgpu.

Writing a shader:

    machine                        the instructions that all shading languages share
    definitions                    each primitive in those, from `integers`, `pairs` and `floats`
    printer, layout, dialects      those instructions as readable text in one language
    translate, storage, link       a kernel, its accesses to buffers, and the two together
    targets                        the exported files

Running one:

    adapters, probe                finding a device, and trying its driver
    device, arrange, batches       launches, their bindings, and their submission
"""

from __future__ import annotations

import functools
import importlib.util
import sys
import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from unspool.backends.gpu.driver.backend import GpuBackend
    from unspool.backends.gpu.kernel import Features
    from unspool.backends.gpu.lower.program import GpuProgram

_opening = threading.Lock()


def backend(name: str) -> GpuBackend:
    """The back end for "vulkan", "metal", or "gpu", which is the system's own of the two."""
    native = "metal" if sys.platform == "darwin" else "vulkan"
    with _opening:
        opened, is_software = _open(native if name == "gpu" else name)
    if name == "gpu" and is_software:
        message = f"no GPU was found, so device='gpu' is the software driver {opened.description}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return opened


@functools.cache
def _open(name: str) -> tuple[GpuBackend, bool]:
    from unspool.backends.gpu.device import DeviceError
    from unspool.backends.gpu.driver.backend import GpuBackend

    if importlib.util.find_spec("wgpu") is None:
        raise DeviceError(
            f"device={name!r} needs the package wgpu, which is not installed"
            "\nhint: install unspool with its extra `gpu`, or run `pip install wgpu`"
        )
    from unspool.backends.gpu.shader.adapters import open_device

    device = open_device(name)
    return GpuBackend(device), device.is_software


def export(lowered: Callable[[Features], GpuProgram], target: str) -> dict[str, str | bytes]:
    """The files for "wgsl", "spirv", "hlsl" or "metal". It needs no device."""
    from unspool.backends.gpu.shader.targets import export_program

    return export_program(lowered, target)
