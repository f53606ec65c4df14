"""Runs hand-made kernels in every shading language."""

import copy
import functools
import importlib.util
import shutil
from dataclasses import replace

import numpy as np
from engines import ENGINES

from tools import require
from unspool.backends.gpu.device import DeviceError
from unspool.backends.gpu.kernel import GROUP_SIZE, Buffer, Kernel, ThreadIndex
from unspool.backends.shader.machine import Abilities
from unspool.backends.shader.targets import export_kernel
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
    require(importlib.util.find_spec("wgpu"), "wgpu")
    from unspool.backends.shader.adapters import open_device

    try:
        return open_device("vulkan")
    except DeviceError as error:
        require(False, f"a sound Vulkan driver: {error}")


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
