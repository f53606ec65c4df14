"""NVIDIA's driver API through ctypes, with its errors as exceptions."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from typing import Any

from unspool.backends.gpu.device import DeviceError

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

# The parameters of each function, by its symbol in the library.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (POINTER(c_int),),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDeviceTotalMem_v2": (POINTER(c_size_t), c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuCtxSynchronize": (),
    "cuCtxRecordEvent": (c_void_p, c_void_p),
    "cuStreamCreate": (POINTER(c_void_p), c_uint),
    "cuStreamSynchronize": (c_void_p,),
    "cuEventCreate": (POINTER(c_void_p), c_uint),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventQuery": (c_void_p,),
    "cuStreamWaitEvent": (c_void_p, c_void_p, c_uint),
    "cuStreamBeginCapture_v2": (c_void_p, c_int),
    "cuStreamEndCapture": (c_void_p, POINTER(c_void_p)),
    "cuGraphInstantiate_v2": (POINTER(c_void_p), c_void_p, POINTER(c_void_p), c_char_p, c_size_t),
    "cuGraphLaunch": (c_void_p, c_void_p),
    "cuGraphDestroy": (c_void_p,),
    "cuGraphExecDestroy": (c_void_p,),
    "cuModuleLoadDataEx": (POINTER(c_void_p), c_char_p, c_uint, POINTER(c_int), POINTER(c_void_p)),
    "cuModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "cuModuleUnload": (c_void_p,),
    "cuMemAlloc_v2": (POINTER(c_uint64), c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemAllocAsync": (POINTER(c_uint64), c_size_t, c_void_p),
    "cuMemFreeAsync": (c_uint64, c_void_p),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, c_void_p),
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_uint64, c_size_t, c_void_p),
    "cuMemcpyDtoDAsync_v2": (c_uint64, c_uint64, c_size_t, c_void_p),
    "cuMemsetD8Async": (c_uint64, c_ubyte, c_size_t, c_void_p),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)),
}
_OPTIONAL = {"cuCtxRecordEvent"}  # It came with CUDA 12.5.

CONSTANTS = {
    "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT": 16,
    "CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR": 39,
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": 75,
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": 76,
    "CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED": 115,
    "CU_EVENT_DISABLE_TIMING": 2,
    "CU_JIT_ERROR_LOG_BUFFER": 5,
    "CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES": 6,
    "CU_STREAM_DEFAULT": 0,
    "CU_STREAM_NON_BLOCKING": 1,
    "CU_STREAM_CAPTURE_MODE_RELAXED": 2,
    "CUDA_ERROR_OUT_OF_MEMORY": 2,
    "CUDA_ERROR_NOT_READY": 600,
}

_USE_THE_CPU = 'or use device="cpu"'
_NEW_PROCESS = "CUDA cannot be used again until the process is restarted"
_HINTS = {
    "CUDA_ERROR_NO_DEVICE": f"check `nvidia-smi` and CUDA_VISIBLE_DEVICES, {_USE_THE_CPU}",
    "CUDA_ERROR_STUB_LIBRARY": "take the toolkit's `stubs` folder off the library path",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "reboot if the NVIDIA driver has just been updated",
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": "update the NVIDIA driver",
    "CUDA_ERROR_OUT_OF_MEMORY": "use smaller arrays, or a smaller `memory=`",
    "CUDA_ERROR_LAUNCH_TIMEOUT": f"a GPU that drives a display ends long kernels; {_NEW_PROCESS}",
    "CUDA_ERROR_ILLEGAL_ADDRESS": _NEW_PROCESS,
    "CUDA_ERROR_LAUNCH_FAILED": _NEW_PROCESS,
}


class Driver:
    def __init__(self) -> None:
        try:
            library = ctypes.CDLL(_LIBRARY)
            names = (name for name in PROTOTYPES if name not in _OPTIONAL or hasattr(library, name))
            self._functions = {name: getattr(library, name) for name in names}
        except (OSError, AttributeError) as error:
            raise DeviceError(
                f"no NVIDIA driver for CUDA 11.2 or later was found: {error}\n"
                f"hint: install one, {_USE_THE_CPU}"
            ) from None
        for name, function in self._functions.items():
            function.argtypes, function.restype = PROTOTYPES[name], c_int
        self.process = os.getpid()
        self.call("cuInit", 0)

    def call(self, name: str, *arguments: Any) -> None:
        if status := self._functions[name](*arguments):
            raise self.error(name, status)

    def has(self, name: str) -> bool:
        return name in self._functions

    def is_complete(self, event: int) -> bool:
        status = self._functions["cuEventQuery"](event)
        if status and status != CONSTANTS["CUDA_ERROR_NOT_READY"]:
            raise self.error("cuEventQuery", status)
        return not status

    def address(self, name: str) -> int:
        return ctypes.cast(self._functions[name], c_void_p).value or 0

    def get(self, name: str, *arguments: Any) -> Any:
        """Call a function whose first parameter is where it puts its result."""
        result = PROTOTYPES[name][0]._type_()
        self.call(name, byref(result), *arguments)
        return result.value or 0

    def error(self, function: str, status: int) -> Exception:
        name, meaning = (self._text(f, status) for f in ("cuGetErrorName", "cuGetErrorString"))
        message = f"CUDA's {function.removesuffix('_v2')} failed with {name}: {meaning}"
        if name in _HINTS:
            message += f"\nhint: {_HINTS[name]}"
        out_of_memory = status == CONSTANTS["CUDA_ERROR_OUT_OF_MEMORY"]
        return MemoryError(message) if out_of_memory else DeviceError(message)

    def _text(self, function: str, status: int) -> str:
        text = c_char_p()
        self._functions[function](status, byref(text))
        return text.value.decode() if text.value else f"error {status}"


@functools.cache
def driver() -> Driver:
    return Driver()
