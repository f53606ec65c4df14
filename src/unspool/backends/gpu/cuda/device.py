"""One NVIDIA GPU, in the primary context that PyTorch and CuPy use too."""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from unspool.backends.gpu.cuda import ptx
from unspool.backends.gpu.cuda.driver import CONSTANTS, driver
from unspool.backends.gpu.device import DeviceError, Limits
from unspool.backends.gpu.kernel import SCALAR_BYTES, Kernel, Signature

_TEXT_BYTES = 4096


@dataclass(eq=False)
class _CudaModule:
    device: CudaDevice
    handle: int

    def __del__(self) -> None:
        self.device.once_idle("cuModuleUnload", self.handle)


class _CudaKernel:
    """A kernel, with a slot for each of its parameters. The driver copies them at a launch."""

    def __init__(self, module: _CudaModule, function: int, signature: Signature) -> None:
        self.module, self.function = module, function
        self.group_size = signature["group_size"]
        self.pack_addresses = struct.Struct(f"<{len(signature['buffers'])}Q").pack
        count = len(signature["buffers"]) + len(signature["scalars"])
        self.slots = ctypes.create_string_buffer(count * SCALAR_BYTES)
        first = ctypes.addressof(self.slots)
        self.parameters = (ctypes.c_void_p * count)(
            *(first + k * SCALAR_BYTES for k in range(count))
        )


class CudaDevice:
    """Fits `gpu.device.Device`. Memory is an address, and a session ends with a wait."""

    name = "cuda"
    features = ptx.FEATURES

    def __init__(self, ordinal: int) -> None:
        self._driver = cuda = driver()
        if ordinal >= (count := cuda.get("cuDeviceGetCount")):
            raise DeviceError(
                f"there is no CUDA device {ordinal}: the driver sees {count}\n"
                'hint: check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use device="cpu"'
            )
        self._device = cuda.get("cuDeviceGet", ordinal)
        self._model = self._name()
        capability = self._capability()
        major, minor = divmod(cuda.get("cuDriverGetVersion") // 10, 100)
        self.description = f"{self._model} (device {ordinal}, {capability}, CUDA {major}.{minor})"
        resident = self._attribute("MAX_THREADS_PER_MULTIPROCESSOR")
        self.limits = Limits(
            buffer_bytes=cuda.get("cuDeviceTotalMem_v2", self._device),
            threads=self._attribute("MULTIPROCESSOR_COUNT") * resident,
        )
        self._context = cuda.get("cuDevicePrimaryCtxRetain", self._device)
        with self._current():
            # It waits for the default stream, where a borrower of our arrays may be writing them.
            self.own_stream: int = cuda.get("cuStreamCreate", CONSTANTS["CU_STREAM_DEFAULT"])
        self._stream: int | None = None  # Of the session that is open.
        self._lock = threading.RLock()

    def _attribute(self, name: str) -> int:
        code = CONSTANTS[f"CU_DEVICE_ATTRIBUTE_{name}"]
        return int(self._driver.get("cuDeviceGetAttribute", code, self._device))

    def _name(self) -> str:
        name = ctypes.create_string_buffer(_TEXT_BYTES)
        self._driver.call("cuDeviceGetName", name, _TEXT_BYTES, self._device)
        return name.value.decode(errors="replace")

    def _capability(self) -> str:
        found = tuple(self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        text = "compute capability {}.{}".format(*found)
        if found < ptx.CAPABILITY:
            needed = "{}.{}".format(*ptx.CAPABILITY)
            raise DeviceError(
                f"{self._model} has {text}, and unspool needs {needed}\n"
                'hint: use device="vulkan" on this GPU'
            )
        return text

    def identity(self) -> str:
        return f"ptx {ptx.CAPABILITY} {self._model}"

    def compile(self, kernels: Sequence[Kernel]) -> bytes:
        return ptx.assembly(ptx.module_text(kernels)).encode()

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        if os.getpid() != self._driver.process:
            raise DeviceError(
                "CUDA was started before this process was forked, and does not survive that\n"
                "hint: start workers with multiprocessing's 'spawn' method"
            )
        self._driver.call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._driver.get("cuCtxPopCurrent_v2")

    @contextlib.contextmanager
    def session(self, stream: int | None = None) -> Iterator[None]:
        with self._current(), self._lock:
            if self._stream is not None:
                yield
                return
            try:
                self._stream = stream or self.own_stream
                yield
            finally:
                last, self._stream = self._stream, None
                self._driver.call("cuStreamSynchronize", last)

    def once_idle(self, function: str | None = None, *arguments: int) -> None:
        """Wait for every stream, then call `function`. For finalisers, so it never raises."""
        with contextlib.suppress(DeviceError), self._current():
            self._driver.call("cuCtxSynchronize")
            if function is not None:
                self._driver.call(function, *arguments)

    def load(self, code: bytes, signatures: Mapping[str, Signature]) -> Mapping[str, _CudaKernel]:
        if not signatures:
            return {}
        log = ctypes.create_string_buffer(_TEXT_BYTES)
        options = {
            CONSTANTS["CU_JIT_ERROR_LOG_BUFFER"]: ctypes.addressof(log),
            CONSTANTS["CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES"]: _TEXT_BYTES,
        }
        keys = (ctypes.c_int * len(options))(*options)
        values = (ctypes.c_void_p * len(options))(*options.values())
        try:
            handle = self._driver.get("cuModuleLoadDataEx", bytes(code), len(options), keys, values)
        except DeviceError as error:
            raise DeviceError(f"{error}\n{log.value.decode(errors='replace')}".strip()) from None
        module = _CudaModule(self, handle)
        return {
            name: _CudaKernel(
                module, self._driver.get("cuModuleGetFunction", handle, name.encode()), form
            )
            for name, form in signatures.items()
        }

    def allocate(self, size: int) -> int:
        return int(self._driver.get("cuMemAlloc_v2", size))

    def free(self, memory: int) -> None:
        self.once_idle("cuMemFree_v2", memory)

    def upload(self, memory: int, data: np.ndarray) -> None:
        self._driver.call(
            "cuMemcpyHtoDAsync_v2", memory, data.ctypes.data, data.nbytes, self._stream
        )
        self._driver.call("cuStreamSynchronize", self._stream)  # Pinned memory is read late.

    def download(self, memory: int, offset: int, size: int) -> np.ndarray:
        data = np.empty(size, np.uint8)
        try:
            self._driver.call(
                "cuMemcpyDtoHAsync_v2", data.ctypes.data, memory + offset, size, self._stream
            )
        finally:
            self._driver.call("cuStreamSynchronize", self._stream)
        return data

    def zero(self, memory: int, size: int) -> None:
        self._driver.call("cuMemsetD8Async", memory, 0, size, self._stream)

    def copy(self, target: int, source: int, size: int) -> None:
        self._driver.call("cuMemcpyDtoDAsync_v2", target, source, size, self._stream)

    def launch(
        self, entry: _CudaKernel, groups: int, buffers: Sequence[int], scalars: bytes
    ) -> None:
        entry.slots.raw = entry.pack_addresses(*buffers) + scalars
        grid, block, shared_bytes = (groups, 1, 1), (entry.group_size, 1, 1), 0
        shape = (*grid, *block, shared_bytes)
        self._driver.call(
            "cuLaunchKernel", entry.function, *shape, self._stream, entry.parameters, None
        )
