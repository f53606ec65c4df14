"""Small stand-ins for the engines that embed exported shaders.

Each is a GPU device for the host driver, and knows a kernel only by its exported file and by its
entry in the manifest.
"""

import contextlib
import ctypes
import functools
import importlib.util
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from support.tools import require

from unspool.backends.gpu.device import Gpu, Limits
from unspool.backends.gpu.driver.commands import decoding_player
from unspool.backends.gpu.shader.translate import FEATURES

HERE = Path(__file__).parent


class Engine:
    """Memory is on the host. A subclass's `prepare` gives a function that runs one kernel."""

    name = "exported"
    description = "exported shaders"
    features = FEATURES
    limits = Limits(buffer_bytes=1 << 27, threads=256)

    def __init__(self, files):
        self.files = files

    def session(self, *streams, wait=True):
        return contextlib.nullcontext()

    def load(self, code, signatures):
        return {name: (self.prepare(kernel), kernel) for name, kernel in signatures.items()}

    player, read = decoding_player, Gpu.read

    def allocate(self, size):
        return np.full(size + -size % 8, 0xFF, np.uint8)

    def free(self, memory):
        pass

    def upload(self, memory, data):
        memory[: data.nbytes] = np.frombuffer(data, np.uint8)

    def download(self, memory, offset, size, wait=True):
        return memory[offset : offset + size].copy()

    def flush(self):
        pass

    def zero(self, memory, size):
        memory[:size] = 0

    def copy(self, target, source, size):
        target[:size] = source[:size]

    def launch(self, entry, groups, buffers, scalars):
        run, kernel = entry
        assert [b["binding"] for b in (*kernel["buffers"], kernel["uniform"])] == [
            *range(len(buffers) + 1)
        ]
        uniform = np.zeros(kernel["uniform"]["bytes"], np.uint8)
        self.upload(uniform, np.frombuffer(scalars, np.uint8))
        run(groups, [*buffers, uniform])


def distinct(arrays):
    """The arrays without repeats, and the place of each among those."""
    found = {id(array): array for array in arrays}
    return list(found.values()), [list(found).index(id(array)) for array in arrays]


def addresses(arrays):
    return (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))


def build(source, folder, options=(), libraries=()):
    require(shutil.which("g++"), "g++")
    unit, library = Path(folder, "unit.o"), Path(folder, "unit.so")
    subprocess.run(["g++", "-std=c++20", "-fPIC", *options, "-c", source, "-o", unit], check=True)
    # Linked apart, because linking with -ffast-math would flush subnormals in the whole process.
    subprocess.run(["g++", "-shared", unit, "-o", library, *libraries], check=True)
    return ctypes.CDLL(str(library))


class Metal(Engine):
    """Compiles with fast mathematics, as Apple's compiler does by default."""

    def load(self, code, signatures):
        unit = ["#include <metal_stdlib>"]
        for name, kernel in signatures.items():
            text = re.sub(r"threadgroup (\w+ \w+\[)", r"static \1", self.files[kernel["file"]])
            count = len(kernel["buffers"])
            bound = "".join(f"engine::Pointer{{bound[{k}]}}, " for k in range(count))
            unit.append(f"""
                namespace of_{name} {{
                {text}
                extern "C" void launch_{kernel["entry_point"]}(uint groups, void** bound) {{
                    engine::dispatch(groups, {kernel["group_size"]}, [&](uint id) {{
                        {kernel["entry_point"]}({bound}*(Params*)bound[{count}], id);
                    }});
                }}
                }}""")
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "unit.cpp")
            source.write_text("\n".join(unit))
            options = ["-O1", "-ffast-math", "-fno-gnu-unique", "-Wno-attributes", f"-I{HERE}"]
            self.library = build(source, folder, options)
        return super().load(code, signatures)

    def prepare(self, kernel):
        launch = self.library[f"launch_{kernel['entry_point']}"]
        return lambda groups, bound: launch(groups, addresses(bound))


@functools.cache
def vulkan_library():
    require(shutil.which("g++"), "g++")
    headers = ["g++", "-E", HERE / "vulkan.cpp"]
    require(subprocess.run(headers, capture_output=True).returncode == 0, "the Vulkan headers")
    with tempfile.TemporaryDirectory() as folder:
        library = build(HERE / "vulkan.cpp", folder, libraries=["-l:libvulkan.so.1"])
    library.open_device.restype = ctypes.c_bool
    library.load.restype = ctypes.c_void_p
    require(library.open_device(), "a Vulkan device")
    return library


class Spirv(Engine):
    def prepare(self, kernel):
        library, code = vulkan_library(), self.files[kernel["file"]]
        count = len(kernel["buffers"]) + 1
        entry = kernel["entry_point"].encode()
        pipeline = ctypes.c_void_p(library.load(code, ctypes.c_size_t(len(code)), entry, count))
        assert pipeline

        def run(groups, bound):
            arrays, which = distinct(bound)
            places = (ctypes.c_size_t * count)(*which)
            sizes = (ctypes.c_size_t * len(arrays))(*(array.nbytes for array in arrays))
            library.launch(pipeline, groups, count, places, len(arrays), addresses(arrays), sizes)

        return run


@functools.cache
def slang_device():
    require(importlib.util.find_spec("slangpy"), "slangpy")
    import slangpy

    require(slangpy.Device.enumerate_adapters(slangpy.DeviceType.vulkan), "a Vulkan device")
    return slangpy.Device(type=slangpy.DeviceType.vulkan, enable_hot_reload=False)


class Hlsl(Engine):
    def prepare(self, kernel):
        device, text = slang_device(), self.files[kernel["file"]]
        import slangpy

        # Slang finds an entry point only by an attribute that Direct3D's compiler does not need.
        text = text.replace("[numthreads", '[shader("compute")] [numthreads')
        module = device.load_module_from_source(f"unit{abs(hash(text))}", text)
        program = device.link_program([module], [module.entry_point(kernel["entry_point"])])
        pipeline = device.create_compute_pipeline(program)
        usage = slangpy.BufferUsage.unordered_access | slangpy.BufferUsage.shader_resource

        def run(groups, bound):
            *bound, uniform = bound
            arrays, which = distinct(bound)
            copies = [device.create_buffer(data=array, usage=usage) for array in arrays]
            encoder = device.create_command_encoder()
            with encoder.begin_compute_pass() as compute:
                cursor = slangpy.ShaderCursor(compute.bind_pipeline(pipeline))
                for binding, place in enumerate(which):
                    cursor[f"array{binding}"] = copies[place]
                cursor["params"].dereference().set_data(uniform)
                compute.dispatch_compute([groups, 1, 1])
            device.submit_command_buffer(encoder.finish())
            for array, copy in zip(arrays, copies, strict=True):
                array[:] = copy.to_numpy()

        return run


ENGINES = {"spirv": Spirv, "hlsl": Hlsl, "metal": Metal}
