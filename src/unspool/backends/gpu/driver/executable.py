"""A loaded program: moves arguments and results, and starts a call again if a tape was short."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from unspool import foreign
from unspool.backends import sites
from unspool.backends.gpu import words
from unspool.backends.gpu.driver.arrays import ArrayOwner, DeviceArray
from unspool.backends.gpu.driver.host import HostProgram
from unspool.backends.gpu.driver.pool import Allocation, DevicePool, allocate, padded
from unspool.backends.gpu.driver.tapes import Tapes, TapeTooShort
from unspool.backends.gpu.driver.workspace import LoadedProgram, Workspace
from unspool.backends.protocol import Artifact
from unspool.dlpack import c_order
from unspool.errors import HistoryOverflow, ListOverflow

_MOST_MEMORY = sys.maxsize // 2

_Arrays = Mapping[int, DeviceArray]  # By the place of the argument.


class Mover(ArrayOwner, Protocol):
    """What an executable asks of its `GpuBackend`."""

    def adopt(self, array: Any) -> DeviceArray | None: ...


class GpuExecutable:
    """Fits `protocol.Executable`. After a `HistoryOverflow` the arguments are as they were."""

    def __init__(
        self, backend: Mover, artifact: Artifact, host: HostProgram, referents: Mapping[str, Any]
    ) -> None:
        self.backend, self.manifest = backend, artifact.manifest
        device, manifest = backend.device, artifact.manifest
        kernels = manifest["kernels"]
        with device.session():
            play = device.player(device.load(artifact.code, kernels), kernels)
        tapes = Tapes(len(kernels), manifest["checkpointed"])
        self.program = LoadedProgram(backend, manifest, referents, host, play, tapes)
        self.idle: list[Workspace] = []  # There are several only if a callback calls this again.
        self.params = [
            (k, _number_type(param), param) for k, param in enumerate(manifest["parameters"])
        ]
        self.arrays = [place for place, number, _ in self.params if number is None]
        self.can_fail = True  # If not, and it gives only device arrays, it need not wait.
        self.written = [place for place, _, param in self.params if param["written"]]
        self.may_restart = manifest["keeps_history"] or any(
            site.get("kind") == words.FULL_STACK or sites.raises(site, ListOverflow)
            for site in manifest["sites"]
        )

    def __call__(self, arguments: Sequence[Any], memory: int) -> list[Any]:
        backend, resident, streams = self.backend, {}, []
        for place in self.arrays:
            array = arguments[place]
            is_ours = type(array) is DeviceArray and array.backend is backend
            if is_ours or (array := backend.adopt(array)) is not None:
                resident[place] = array
                if array.stream:
                    streams.append(array.stream)
        with backend.device.session(*streams, wait=self.can_fail):
            space = self.idle.pop() if self.idle else Workspace(self.program)
            space.lines_written = 0
            try:
                run = self._until_it_fits if self.may_restart else self._attempt
                return run(space, arguments, resident, min(memory, _MOST_MEMORY))
            finally:
                space.uploads.clear()
                self.idle.append(space)
                space.pool.trim()

    def _until_it_fits(
        self, space: Workspace, arguments: Sequence[Any], resident: _Arrays, memory: int
    ) -> list[Any]:
        written = (resident[place] for place in self.written if place in resident)
        backups = [self._backup(space.pool, array) for array in written if array.size]
        while True:
            try:
                return self._attempt(space, arguments, resident, memory)
            except (TapeTooShort, HistoryOverflow, ListOverflow) as reason:
                for original, backup in backups:
                    self.backend.device.copy(original.memory, backup.memory, original.size)
                space.pool.clear()  # The history that was too small would count twice.
                if not isinstance(reason, TapeTooShort):
                    raise
            foreign.start_over()

    def _attempt(
        self, space: Workspace, arguments: Sequence[Any], resident: _Arrays, memory: int
    ) -> list[Any]:
        frame: list[Any] = []
        placed = {}
        for place, number, param in self.params:
            if number is not None:
                frame += 0, number(arguments[place])
                continue
            array = resident.get(place)
            if array is None or array.steps is not None or not array.writeable:
                array = self._place(space, param, arguments[place], array)
            placed[place] = array
            frame.append(array.allocation.handle)
            frame += array.shape
            if param["strided"]:
                frame += *(array.steps or c_order(array.shape)), array.offset
        results = space.run(frame, placed, memory)
        if not resident or space.shares_memory or (self.written and len(resident) < len(placed)):
            self._finish_on_the_host(space, results, arguments, placed, resident)
        elif self.can_fail:
            space.finish(results)
        return results

    def _finish_on_the_host(
        self,
        space: Workspace,
        results: list[Any],
        arguments: Sequence[Any],
        placed: _Arrays,
        resident: _Arrays,
    ) -> None:
        """Bring back what belongs on the host, in the one wait, and give each memory one object."""
        copies = {k: _fetched(placed[k]) for k in self.written if k not in resident}
        known = {array.allocation: arguments[place] for place, array in placed.items()}
        reshaped = []
        for k, result in enumerate(results):
            if type(result) is DeviceArray:
                if result.allocation not in known:
                    known[result.allocation] = result if resident else _fetched(result)
                results[k] = whole = known[result.allocation]
                if whole is not result and tuple(whole.shape) != result.shape:
                    reshaped.append((k, result))
        space.finish(results)
        for place in copies:
            np.copyto(arguments[place], copies[place])
        for k, result in reshaped:  # Only now, since this may copy an argument.
            whole = results[k]
            results[k] = result if type(whole) is DeviceArray else whole.reshape(result.shape)

    def _backup(self, pool: DevicePool, array: DeviceArray) -> tuple[Allocation, Allocation]:
        device, original = self.backend.device, array.allocation
        backup = allocate(device, original.size, pool)
        device.copy(backup.memory, original.memory, original.size)
        return original, backup

    def _place(
        self,
        space: Workspace,
        param: Mapping[str, Any],
        argument: Any,
        resident: DeviceArray | None,
    ) -> DeviceArray:
        if resident is None:
            array, data = staged(self.backend, np.asarray(argument, param["type"]), space.pool)
            space.uploads.append((array.allocation, data))
            return array
        fits = resident.dense or param["strided"]
        if param["written"] and not (resident.writeable and fits):
            fault = "not contiguous" if resident.writeable else "read-only"
            raise ValueError(
                f"`{param['name']}` is {fault}, but the function writes to it\nhint: pass a copy"
            )
        return resident if fits else resident.copy()


def staged(
    owner: ArrayOwner, array: np.ndarray, pool: DevicePool | None
) -> tuple[DeviceArray, np.ndarray]:
    """Room for a dense copy of `array`, and the bytes to upload there."""
    dtype = array.dtype.newbyteorder("=")
    allocation = allocate(owner.device, array.nbytes, pool)
    data = np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8)
    if data.size < allocation.size:
        data = np.concatenate([data, np.zeros(allocation.size - data.size, np.uint8)])
    return DeviceArray(owner, allocation, dtype, array.shape), data


def _number_type(param: Mapping[str, Any]) -> Any:
    return None if "shape" in param else np.dtype(param["type"]).type


def _fetched(array: DeviceArray) -> np.ndarray:
    """A host array that has the elements of a dense one after the next wait."""
    if not array.size:
        return np.empty(array.shape, array.dtype)
    device, size = array.backend.device, padded(array.nbytes)
    data = device.download(array.allocation.memory, 0, size, wait=False)
    return np.ndarray(array.shape, array.dtype, data)
