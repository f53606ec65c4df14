"""Runs hand-made kernels, and whole programs, in every shading language."""

import copy
import functools
import io
import json
import shutil
import zipfile
from dataclasses import replace

import numpy as np
from engines import ENGINES

from support.tools import require
from unspool.backends.gpu import shader
from unspool.backends.gpu.device import DeviceError
from unspool.backends.gpu.driver.backend import GpuBackend
from unspool.backends.gpu.kernel import GROUP_SIZE, Buffer, Kernel, ThreadIndex
from unspool.backends.gpu.lower.program import lower
from unspool.backends.gpu.shader.machine import Abilities
from unspool.backends.gpu.shader.targets import export_kernel
from unspool.backends.protocol import Artifact
from unspool.ir import build
from unspool.ir.core import Block, Value, emit
from unspool.ir.types import I64, Array, scalar_of

# "bare" is WGSL for a device with nothing optional, and "modest" adds only float64.
PLATFORMS = ["wgsl", "bare", "modest", *ENGINES]
WITHOUT_FLOAT64 = {"bare", "metal"}
_BARE = Abilities(fused_multiply_add=False)
_ABILITIES = {"bare": _BARE, "modest": replace(_BARE, int64=True, int64_atomics=True, float64=True)}
_NOTHING = Block((), (), ())


@functools.cache
def vulkan():
    try:
        return shader.backend("vulkan").device
    except DeviceError as error:
        require(False, f"Vulkan: {error}")


def wgpu_device(platform="wgsl", **changes):
    """The Vulkan device, passed off as a lesser one."""
    device = copy.copy(vulkan())
    device.abilities = _ABILITIES.get(platform, device.abilities)
    vars(device).update(changes)
    return device


def require_glslang():
    require(shutil.which("glslangValidator"), "glslangValidator")


def thread():
    return emit(ThreadIndex(results=(Value(I64),))).result


def kernel_of(body, arrays, atomic=(), combiners=(), finish=None):
    """`body` takes the buffers, and `finish` takes them and then the totals."""
    values = [Value(Array(scalar_of(array.dtype), (None,))) for array in arrays]
    buffers = tuple(Buffer(v, True, k in atomic, False) for k, v in enumerate(values))
    block = build.block((), lambda: body(*values))
    last = _NOTHING
    if finish:
        last = build.block(build.fresh(block.yields), functools.partial(finish, *values))
    return Kernel("under_test", None, GROUP_SIZE, buffers, (), (), block, combiners, last, _NOTHING)


def launch(platform, kernel, arrays, groups=1, **changes):
    """Run `kernel` on copies of `arrays`, and give them as they end up."""
    if platform in ENGINES:
        if platform == "spirv":
            require_glslang()
        files, details = export_kernel(kernel, platform)
        device, code = ENGINES[platform](files), b""
    else:
        device, details = wgpu_device(platform, **changes), {}
        code = device.compile([kernel])
    with device.session():
        entry = device.load(code, {kernel.name: kernel.signature() | details})[kernel.name]
        memories = {id(array): device.allocate(array.nbytes) for array in arrays}
        for array in arrays:
            device.upload(memories[id(array)], array)
        device.launch(entry, groups, [memories[id(array)] for array in arrays], b"")
        results = [device.download(memories[id(array)], 0, array.nbytes) for array in arrays]
    return [np.frombuffer(got, array.dtype) for got, array in zip(results, arrays, strict=True)]


def embed(files, raisable=None):
    """A callable program from nothing but the files of an export."""
    manifest = json.loads(files["manifest.json"])
    backend = GpuBackend(ENGINES[manifest["target"]](files))
    return backend.load(Artifact(b"", manifest), raisable or {})


class Exporting:
    """A back end that exports each function, and runs the files."""

    default_memory = GpuBackend.default_memory
    has_libraries = GpuBackend.has_libraries

    def __init__(self, target):
        self.target = target

    def identity(self):
        return f"exported to {self.target}"

    def compile(self, function):
        code, files = io.BytesIO(), shader.export(functools.partial(lower, function), self.target)
        with zipfile.ZipFile(code, "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return Artifact(code.getvalue(), {})

    def load(self, artifact, raisable):
        with zipfile.ZipFile(io.BytesIO(artifact.code)) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        files = {name: x if name.endswith(".spv") else x.decode() for name, x in files.items()}
        return embed(files, raisable)


def vulkan_means(monkeypatch, platform, **changes):
    """Make `device="vulkan"` mean `platform`."""
    if platform == "spirv":
        require_glslang()
    exported = platform in ENGINES
    backend = Exporting(platform) if exported else GpuBackend(wgpu_device(platform, **changes))
    monkeypatch.setattr(shader, "backend", lambda name: backend)
