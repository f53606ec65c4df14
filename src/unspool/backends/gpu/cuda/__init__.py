"""NVIDIA GPUs: PTX from LLVM, run through the driver API. Users need a driver and nothing else.

Writing PTX:

    ptx                 a kernel as an LLVM function
    warps, additions    atomics and reductions, and several additions in one reduction
    loads, scatters     cached and vector loads; a cache in shared memory for a block's additions
    elementary          float32 functions on the special-function unit

Running it:

    driver, device      the driver API, and one GPU
    graphs              batches of launches, replayed as CUDA graphs
    interop             the back end, with arrays from and for other libraries
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unspool.backends.gpu.cuda.interop import CudaBackend
    from unspool.backends.gpu.driver.arrays import DeviceArray
    from unspool.backends.gpu.kernel import Features
    from unspool.backends.gpu.lower.program import GpuProgram

__all__ = ["backend", "borrow", "export"]


def backend(ordinal: int = 0) -> CudaBackend:
    """Raises `DeviceError` if there is no such GPU."""
    return _backend(ordinal)


@functools.cache
def _backend(ordinal: int) -> CudaBackend:
    from unspool.backends.gpu.cuda.interop import CudaBackend

    return CudaBackend(ordinal)


def borrow(array: Any) -> DeviceArray:
    """Another library's CUDA array, without a copy."""
    return backend(array.__dlpack_device__()[1]).borrow(array)


def export(lowered: Callable[[Features], GpuProgram]) -> dict[str, str | bytes]:
    """The files for "ptx". The module starts with the whole of the one that a call would load."""
    from unspool.backends.gpu.cuda import ptx
    from unspool.backends.gpu.lower.program import manifest_text

    program = lowered(ptx.FEATURES)
    module = ptx.assembly(ptx.module_text(program.kernels))
    return {
        "kernels.ptx": ptx.extended(module, program.fallback),
        "manifest.json": manifest_text(program, target="ptx", file="kernels.ptx"),
    }
