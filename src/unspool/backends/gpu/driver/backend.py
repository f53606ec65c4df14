"""The back end for any `Gpu`."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import llvmlite.binding as llvm
import numpy as np

from unspool.backends.gpu.device import Gpu
from unspool.backends.gpu.driver.arrays import DeviceArray
from unspool.backends.gpu.driver.executable import GpuExecutable, staged
from unspool.backends.gpu.driver.host import HostProgram, compile_host
from unspool.backends.gpu.driver.pool import DevicePool, allocate
from unspool.backends.gpu.lower.program import MANIFEST_VERSION, explain, lower
from unspool.backends.protocol import Artifact
from unspool.ir import build
from unspool.ir.core import Function, Value
from unspool.ir.notes import Note
from unspool.ir.types import Array, scalar_of

_DLPACK_DEVICES = {"cuda": 2, "vulkan": 7, "metal": 8}


class GpuBackend:
    """Fits `protocol.Backend`. A subclass adds the exchange of arrays with other libraries."""

    has_libraries: ClassVar[bool] = False
    default_memory = 2**28
    ordinal = 0

    def __init__(self, device: Gpu) -> None:
        self.device = device
        self.name, self.description = device.name, device.description
        self._copies = DevicePool(device)  # Each `vjp` takes copies of its arguments.
        self._gatherers: dict[Array, GpuExecutable] = {}

    def identity(self) -> str:
        host = llvm.get_process_triple()
        return f"gpu {MANIFEST_VERSION} {host} {self.device.features} {self.device.identity()}"

    def compile(self, function: Function) -> Artifact:
        program = lower(function, self.device.features)
        host = base64.b64encode(compile_host(program.manifest)).decode()
        return Artifact(self.device.compile(program.kernels), program.manifest | {"native": host})

    def load(self, artifact: Artifact, referents: Mapping[str, Any]) -> GpuExecutable:
        """The manifest of an export comes without the host's native code."""
        manifest = artifact.manifest
        if manifest["version"] > MANIFEST_VERSION:
            raise ValueError(f"a manifest of version {manifest['version']} cannot be run")
        code = base64.b64decode(manifest.get("native", "")) or compile_host(manifest)
        return GpuExecutable(self, artifact, HostProgram(code), referents)

    def explain(self, function: Function) -> Sequence[Note]:
        return explain(function, self.device.features)

    def to_device(self, array: np.ndarray) -> DeviceArray:
        with self.device.session():
            moved, data = staged(self, array, None)
            self.device.upload(moved.allocation.memory, data)
        return moved

    def adopt(self, array: Any) -> DeviceArray | None:
        """An argument as an array of this device, or None if it lives on the host."""
        if not isinstance(array, DeviceArray):
            return None
        if array.backend is not self:
            raise ValueError(
                f"one argument is on {array.backend.device.description} and another is on "
                f"{self.description}\nhint: put all arrays of a call on one device"
            )
        return array

    def duplicate(self, array: DeviceArray, wait: bool = True) -> DeviceArray:
        if not array.dense:
            gather = self._gatherer(array)
            with self.device.session(array.stream, wait=wait):
                gathered: DeviceArray = gather([array], 0)[0]
                self.device.keep(array)
            return gathered
        with self.device.session(array.stream, wait=wait):
            allocation = allocate(self.device, array.nbytes, self._copies)
            self._copies.call += 1
            self._copies.trim()
            if array.size:
                self.device.copy(allocation.memory, array.allocation.memory, array.allocation.size)
        return DeviceArray(self, allocation, array.dtype, array.shape)

    def _gatherer(self, array: DeviceArray) -> GpuExecutable:
        """A function that gives a dense copy of a strided array."""
        type = Array(scalar_of(array.dtype), (None,) * array.ndim, strided=True)

        def gather(source: Value) -> list[Value]:
            return [build.dense_copy(source)]

        if type not in self._gatherers:
            gatherer = self.load(self.compile(build.function("copy", [type], gather)), {})
            gatherer.can_fail = False
            self._gatherers[type] = gatherer
        return self._gatherers[type]

    def dlpack_device(self) -> tuple[int, int]:
        return _DLPACK_DEVICES[self.name], self.ordinal

    def lend(self, array: DeviceArray, **request: Any) -> object:
        raise BufferError(
            f"an array on {self.name} cannot be shared through DLPack\n"
            "hint: `np.asarray` copies it to the host"
        )
