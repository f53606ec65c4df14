"""A Vulkan or Metal device, which runs kernels as WGSL through wgpu."""

from __future__ import annotations

import json
import os
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import wgpu

from unspool.backends.gpu.device import DeviceError, Gpu, Limits, Player
from unspool.backends.gpu.driver.commands import decoding_player
from unspool.backends.gpu.kernel import Kernel, Signature
from unspool.backends.gpu.shader.arrange import arrange
from unspool.backends.gpu.shader.batches import Memory, Pipeline, Queue
from unspool.backends.gpu.shader.dialects import WGSL
from unspool.backends.gpu.shader.link import Binding, link, uniform_bytes
from unspool.backends.gpu.shader.machine import Abilities
from unspool.backends.gpu.shader.translate import FEATURES, Shader, translate

_LARGEST_INDEXED = 2**32 - 8  # Shaders index with 32 bits.
_HARDWARE_THREADS = 1 << 17
_SOFTWARE_THREADS_PER_CORE = 1 << 10


@dataclass(eq=False)
class ShaderKernel:
    """A kernel, and its pipelines by the ways in which its buffers have been arranged."""

    shader: Shader
    pipelines: dict[tuple[Binding, ...], Pipeline] = field(default_factory=dict)
    usual: tuple[Binding, ...] | None = None  # For distinct memories that all fit.


class WgpuDevice(Gpu):
    """Fits `gpu.device.Gpu`."""

    features = FEATURES

    def __init__(self, name: str, native: Any, abilities: Abilities) -> None:
        self.name = name
        self.abilities = abilities
        info, limits = native.adapter_info, native.limits
        self.description = f"{info['device']} ({info['description'] or info['backend_type']})"
        self.is_software = info["adapter_type"] == "CPU"
        self.bindings = limits["max-storage-buffers-per-shader-stage"]
        if name == "metal":
            self.bindings -= 2  # The parameters and wgpu's table of sizes take the same slots.
        largest = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"])
        software_threads = _SOFTWARE_THREADS_PER_CORE * (os.cpu_count() or 1)
        self.limits = Limits(
            buffer_bytes=min(largest, _LARGEST_INDEXED) // 8 * 8,
            threads=software_threads if self.is_software else _HARDWARE_THREADS,
        )
        self._native = native
        self._queue = Queue(native)
        self._lock = threading.RLock()
        self._depth = 0
        self._process = os.getpid()

    def identity(self) -> str:
        return f"wgsl {self.abilities}"

    def compile(self, kernels: Sequence[Kernel]) -> bytes:
        return json.dumps([translate(kernel, WGSL, self.abilities) for kernel in kernels]).encode()

    @contextmanager
    def session(self, *streams: int | None, wait: bool = True) -> Iterator[None]:
        refuse_after_fork(self._process)
        with self._lock:
            self._depth += 1
            try:
                yield
                if self._depth == 1:
                    self._queue.submit()
            except KeyboardInterrupt:
                self._queue.start_batch()  # The one in hand may end in half a command.
                raise
            except wgpu.GPUOutOfMemoryError as error:
                raise MemoryError(f"{self.description} is out of memory") from error
            except wgpu.GPUError as error:
                raise DeviceError(f"{self.description} failed: {error}") from error
            finally:
                self._depth -= 1
                if not self._depth:
                    self._queue.drop_downloads()

    def load(self, code: bytes, signatures: Mapping[str, Signature]) -> Mapping[str, ShaderKernel]:
        return {shader["name"]: ShaderKernel(shader) for shader in json.loads(code)}

    def player(
        self, entries: Mapping[str, ShaderKernel], signatures: Mapping[str, Signature]
    ) -> Player:
        return decoding_player(self, entries, signatures)

    def allocate(self, size: int) -> Memory:
        try:
            return self._queue.allocate(size + -size % 8)
        except wgpu.GPUError as error:
            raise MemoryError(f"{self.description} cannot allocate {size:,} bytes") from error

    def free(self, memory: Memory) -> None:
        if os.getpid() == self._process:
            self._queue.forget(memory)

    def keep(self, owner: object) -> None:
        """No memory is borrowed here."""

    def upload(self, memory: Memory, data: np.ndarray) -> None:
        self._queue.upload(memory, data)

    def download(self, memory: Memory, offset: int, size: int, wait: bool = True) -> np.ndarray:
        data = self._queue.download(memory, offset, size)
        if wait:
            self._queue.wait()
        return data

    def flush(self) -> None:
        self._queue.submit()

    def zero(self, memory: Memory, size: int) -> None:
        self._queue.zero(memory, size)

    def copy(self, target: Memory, source: Memory, size: int) -> None:
        self._queue.copy(target, 0, source, 0, size)

    def launch(
        self, entry: ShaderKernel, groups: int, buffers: Sequence[Memory], scalars: bytes
    ) -> None:
        bindings = self._arrange(entry, buffers)
        if bindings not in entry.pipelines:
            entry.pipelines[bindings] = self._pipeline(entry.shader, bindings, len(scalars))
        uses = entry.shader["buffers"]
        packs = {b: self._pack([buffers[k] for k in b.buffers]) for b in bindings if b.packed}
        starts = [
            offsets[buffers[k]] // np.dtype(uses[k]["type"]).itemsize
            for binding, (_, offsets) in packs.items()
            for k in binding.buffers
        ]
        bound = [packs[b][0] if b.packed else buffers[b.buffers[0]] for b in bindings]
        parameters = scalars + struct.pack(f"<4x{len(starts)}I", *starts)
        self._queue.dispatch(entry.pipelines[bindings], groups, bound, parameters)
        for binding, (pack, offsets) in packs.items():
            for memory in {buffers[k] for k in binding.buffers if uses[k]["written"]}:
                self._queue.copy(memory, 0, pack, offsets[memory], memory.size)
            self._queue.forget(pack)

    def _arrange(self, entry: ShaderKernel, buffers: Sequence[Memory]) -> tuple[Binding, ...]:
        usual = len(set(buffers)) == len(buffers) <= self.bindings
        if usual and entry.usual is not None:
            return entry.usual
        serials, sizes = [m.serial for m in buffers], [m.size for m in buffers]
        bindings = arrange(entry.shader["buffers"], serials, sizes, self.bindings)
        if usual:
            entry.usual = bindings
        return bindings

    def _pack(self, memories: Sequence[Memory]) -> tuple[Memory, dict[Memory, int]]:
        """Copies of `memories` side by side, and the offset of each."""
        offsets, total = {}, 0
        for memory in dict.fromkeys(memories):
            offsets[memory] = total
            total += memory.size
        if total > self.limits.buffer_bytes:
            raise DeviceError(
                f"one loop uses more than the {self.bindings} arrays that {self.description} can "
                f"bind, and the rest exceed the {self.limits.buffer_bytes:,} bytes of one binding"
                "\nhint: split the loop into several that each use fewer arrays"
            )
        pack = self.allocate(total)
        for memory, offset in offsets.items():
            self._queue.copy(pack, offset, memory, 0, memory.size)
        return pack, offsets

    def _pipeline(self, shader: Shader, bindings: Sequence[Binding], scalar_bytes: int) -> Pipeline:
        kinds: list[dict[str, Any]] = [
            {"type": "storage" if binding.written else "read-only-storage"} for binding in bindings
        ]
        kinds.append({"type": "uniform", "has_dynamic_offset": True})
        native = self._native
        layout = native.create_bind_group_layout(
            entries=[
                {"binding": k, "visibility": "COMPUTE", "buffer": kind}
                for k, kind in enumerate(kinds)
            ]
        )
        module = native.create_shader_module(code=link(shader, WGSL, self.abilities, bindings))
        handle = native.create_compute_pipeline(
            layout=native.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": module, "entry_point": shader["name"]},
        )
        starts = sum(len(binding.buffers) for binding in bindings if binding.packed)
        return Pipeline(handle, layout, uniform_bytes(scalar_bytes, starts))


def refuse_after_fork(opened_by: int) -> None:
    if os.getpid() != opened_by:
        raise DeviceError(
            "the GPU driver was opened before this process was forked, and does not survive that"
            "\nhint: start workers with multiprocessing's 'spawn' method, or fork before the first "
            "use of the GPU"
        )
