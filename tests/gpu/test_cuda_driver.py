"""The calls into NVIDIA's driver, its errors, and arrays shared through DLPack."""

import contextlib
import copy
import ctypes
import os
import re
import shutil
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import stand_in
from numpy.testing import assert_allclose, assert_array_equal
from support.diagnostics import Refusal
from support.tools import require

import unspool
from unspool import dlpack, parallel
from unspool.backends.gpu import cuda as cuda_backends
from unspool.backends.gpu.cuda import driver as binding
from unspool.backends.gpu.device import DeviceError
from unspool.backends.protocol import Artifact
from unspool.ir import build
from unspool.ir.types import F64, Array


def scale(m, factor):
    for i, j in parallel(m.shape):
        m[i, j] *= factor


def energy(m):
    return np.sum(m * m)


@pytest.fixture(scope="module")
def header():
    ptxas = shutil.which("ptxas")
    toolkits = [Path(ptxas).resolve().parents[1]] if ptxas else []
    found = [
        p for root in [*toolkits, Path("/usr/local/cuda")] for p in root.glob("include/cuda.h")
    ]
    require(found, "NVIDIA's cuda.h")
    return re.sub(r"/\*.*?\*/", "", found[0].read_text(errors="replace"), flags=re.S)


def machine_type(declaration):
    """How C passes a parameter: as a pointer to something, or as a number of some width."""
    words = re.findall(r"\w+|\*", declaration.replace("const", ""))[:-1]
    name = " ".join(word for word in words if word != "*")
    handles = re.findall(r"CU(?:context|stream|module|function|event|graph(?:Exec|Node)?)$", name)
    width = {"void": None, "char": 1, "unsigned char": 1, "size_t": 8, "CUdeviceptr": 8}
    return words.count("*") + (name in handles), None if name in handles else width.get(name, 4)


def ctypes_type(type):
    if hasattr(type, "contents"):
        depth, width = ctypes_type(type._type_)
        return depth + 1, width
    return {ctypes.c_void_p: (1, None), ctypes.c_char_p: (1, 1)}.get(type, (0, ctypes.sizeof(type)))


@pytest.mark.parametrize("symbol", binding.PROTOTYPES)
def test_each_prototype_is_the_one_in_nvidias_header(symbol, header):
    name = symbol.removesuffix("_v2")
    renamed = re.search(rf"#define {name}\s+(?:__CUDA_API_PT\w+\()?(\w+)", header)
    if symbol != (renamed[1] if renamed else name):
        name = symbol  # An older form, which drivers keep.
        assert symbol.endswith("_v2")
    params = re.search(rf"CUresult CUDAAPI {name}\((.*?)\);", header, re.S)[1]
    wanted = [machine_type(param) for param in params.split(",") if param != "void"]
    ours = list(map(ctypes_type, binding.PROTOTYPES[symbol]))
    assert len(ours) == len(wanted)
    assert all(a == b or (a, b) == ((1, 1), (1, None)) for a, b in zip(ours, wanted, strict=True))


def test_each_constant_is_the_one_in_nvidias_header(header):
    for name, value in binding.CONSTANTS.items():
        assert int(re.search(rf"\b{name}\s*=\s*(\w+)", header)[1], 0) == value, name
    assert all(re.search(rf"\b{name}\s*=", header) for name in binding._HINTS)


def test_a_missing_driver_is_named(driver, monkeypatch, tmp_path):
    monkeypatch.setattr(binding, "_LIBRARY", str(tmp_path / "absent.so"))
    with Refusal(RuntimeError, "NVIDIA", "absent.so", hint='device="cpu"'):
        unspool.jit(energy, device="cuda")(np.ones(3))


def test_a_driver_without_a_gpu_is_named(driver):
    driver.fail_next = 100
    with pytest.raises(RuntimeError, match=r"cuInit.*CUDA_ERROR_NO_DEVICE(?s:.*)nvidia-smi"):
        unspool.to_device(np.ones(3), "cuda")


def test_a_gpu_that_is_too_old_is_refused(driver):
    driver.capability = 61
    with Refusal(RuntimeError, 6.1, 7.0, hint='device="vulkan"'):
        unspool.to_device(np.ones(3), "cuda")


def test_a_full_device_is_a_memory_error_and_the_next_call_works(driver):
    compiled = unspool.jit(energy, device="cuda")
    assert compiled(np.ones(3)) == 3
    driver.capacity = driver.bytes + 2**20
    with pytest.raises(MemoryError, match="CUDA_ERROR_OUT_OF_MEMORY"):
        compiled(np.ones(2**18))
    assert compiled(np.ones(100_000)) == 100_000
    assert compiled(np.ones(120_000)) == 120_000  # Only if the pool gives back what is idle.


def unchecked_load():
    return build.function("load", [Array(F64, (None,))], lambda x: [build.load(x, [1000])])


def test_ptx_that_the_driver_rejects_comes_with_its_log(driver):
    backend = cuda_backends.backend()
    with pytest.raises(DeviceError, match=r"CUDA_ERROR_INVALID_PTX(?s:.*)cannot read this"):
        backend.load(Artifact(b"nonsense", backend.compile(unchecked_load()).manifest), {})


def test_a_kernel_that_faults_is_reported(driver):
    backend = cuda_backends.backend()
    run = backend.load(backend.compile(unchecked_load()), {})
    try:
        with Refusal(DeviceError, "CUDA_ERROR_ILLEGAL_ADDRESS", hint="CUDA"):
            run([np.ones(3)], 0)
    finally:
        stand_in.library().stand_in_recover()


def test_a_forked_process_is_told_why_it_cannot_use_cuda(driver, monkeypatch):
    x = unspool.to_device(np.ones(3), "cuda")
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="'spawn'"):
        patch.setattr(os, "getpid", lambda: -1)
        np.asarray(x)


class Foreign:
    """It speaks only DLPack. The stand-in's memory is the host's, so NumPy can take views."""

    def __init__(self, values, view=lambda whole: whole, ordinal=0):
        self.owner, self.ordinal = cuda_backends.backend(ordinal).to_device(values), ordinal
        memory = (ctypes.c_byte * values.nbytes).from_address(self.owner.allocation.memory)
        self.view = view(np.frombuffer(memory, values.dtype).reshape(values.shape))

    def __dlpack_device__(self):
        return dlpack.CUDA, self.ordinal

    def __dlpack__(self, stream, max_version=None):
        self.asked_for = stream
        capsule = dlpack.capsule_of(self.view, max_version)
        tensor, _ = dlpack.contents(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        return capsule


@pytest.mark.parametrize("start", [0, 1, 2])
def test_rows_of_four_may_start_at_any_element(start, driver):
    def squares(rows):
        out = np.empty(len(rows), np.float32)
        for i in unspool.parallel(len(rows)):
            out[i] = np.dot(rows[i], rows[i])
        return out

    rows = Foreign(np.arange(50, dtype=np.float32), lambda v: v[start:][:48].reshape(12, 4))
    np.testing.assert_array_equal(np.asarray(unspool.jit(squares)(rows)), squares(rows.view))


@pytest.mark.parametrize(
    "view", [lambda m: m, lambda m: m.T, lambda m: m[::-1, 1::2], lambda m: m[2:], lambda m: m[:0]]
)
def test_a_borrowed_array_is_used_where_it_lies(view, driver):
    wanted = np.arange(20.0).reshape(4, 5)
    array = Foreign(wanted, view)
    before = driver.uploads
    unspool.jit(scale)(array, 3.0)
    _, pullback = unspool.vjp(energy)(cuda_backends.borrow(array))
    assert driver.uploads == before
    scale(view(wanted), 3.0)
    assert_array_equal(np.asarray(array.owner), wanted)
    assert_array_equal(np.asarray(cuda_backends.borrow(array)), view(wanted))
    assert_allclose(np.asarray(pullback(1.0)), 2 * view(wanted))


def test_copies_of_strided_arrays_add_no_wait(driver):
    def doubled_squares(m):
        m *= 2.0
        return m * m

    values, forward = np.arange(20.0).reshape(4, 5), unspool.vjp(doubled_squares)
    cotangent = Foreign(values + 1, np.transpose)
    for _ in range(2):
        array, before = Foreign(values, np.transpose), driver.waits
        _, pullback = forward(array)
        gradient = pullback(cotangent)
        waits = driver.waits - before
        assert_allclose(np.asarray(gradient), (8 * values * (values + 1)).T)
    assert waits == 2
    copied = cuda_backends.borrow(cotangent).copy()  # The user's own copy is complete at once.
    memory = (ctypes.c_double * 20).from_address(copied.allocation.memory)
    assert_array_equal(memory, cotangent.view.ravel())


def add_sines(target, source):
    for i in parallel(len(target)):
        target[i] += np.sin(source[i])
    return np.sum(target * target)


def test_one_column_of_a_matrix_is_written_from_another(driver):
    wanted = np.arange(900.0).reshape(300, 3)
    target = Foreign(wanted, lambda m: m[:, 0])
    source, reversed_target = copy.copy(target), copy.copy(target)
    source.view, reversed_target.view = target.view.base.reshape(-1, 3)[:, 2], target.view[::-1]
    gradient = unspool.grad(add_sines, wrt="source")(target, source)
    add_sines(wanted[:, 0], wanted[:, 2])
    assert_allclose(np.asarray(target.owner), wanted)
    assert_allclose(np.asarray(gradient), 2 * wanted[:, 0] * np.cos(wanted[:, 2]))
    with Refusal(ValueError, "`target`", "`source`", at="target[i] +="):
        unspool.jit(add_sines)(target, reversed_target)


@pytest.mark.parametrize("strides", [(0, 8), (8, 8)])
def test_an_array_with_repeated_elements_is_read_but_not_written(strides, driver):
    array = Foreign(np.arange(6.0), lambda x: np.lib.stride_tricks.as_strided(x, (3, 3), strides))
    assert unspool.jit(energy)(array) == energy(array.view)
    with Refusal(ValueError, "`m`", at="m[i, j] *= factor"):
        unspool.jit(scale)(array, 2.0)
    assert_array_equal(np.asarray(array.owner), np.arange(6.0))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, np.float32, np.complex64])
def test_the_capsule_gives_the_type_and_the_layout(dtype, driver):
    array = Foreign(np.arange(12).reshape(3, 4).astype(dtype), lambda m: m[:, ::-2])
    assert_array_equal(np.asarray(unspool.jit(lambda m: m * m)(array)), array.view * array.view)


def test_the_gradient_of_a_borrowed_array_can_be_checked(driver):
    assert unspool.check_grad(energy)(Foreign(np.ones((2, 3)), np.transpose)).value == 6


def test_a_borrowed_array_of_halves_is_refused_by_name(driver):
    with Refusal(TypeError, "`m`", "float16"):
        unspool.jit(energy)(Foreign(np.ones((2, 2), np.float16)))


def test_an_array_whose_memory_does_not_hold_its_values_is_refused(driver):
    class Unallocated(Foreign):
        def __dlpack__(self, **request):
            capsule = super().__dlpack__(**request)
            dlpack.contents(capsule)[0].data = None
            return capsule

    negated = type("Tensor", (Foreign,), {"__module__": "torch", "is_neg": lambda _: True})
    for kind in Unallocated, negated:
        with Refusal(TypeError, "`m`", kind.__name__, hint="`unspool.torch.function(f)`"):
            unspool.jit(energy)(kind(np.ones((2, 2))))


def speaking_only_dlpack(export):
    methods = {"__dlpack__": lambda _, **request: export(**request)}
    return type("Mute", (), methods | {"__dlpack_device__": lambda _: (1, 0)})()


def test_an_array_on_the_host_may_speak_only_dlpack():
    m = np.arange(6.0).reshape(2, 3)
    array = speaking_only_dlpack(m.T.__dlpack__)
    assert unspool.jvp(energy)(array, tangents=array) == (55, 110)
    if np.from_dlpack(array).flags.writeable:  # Not with NumPy 2.0.
        unspool.jit(scale)(array, 2.0)
        assert m[1, 2] == 10


def test_a_borrowed_array_is_held_while_in_use_and_then_given_back(driver):
    array = Foreign(np.ones((2, 2)))
    borrowed, memory = cuda_backends.borrow(array), weakref.ref(array.view)
    array.view = None
    assert memory() is not None
    del borrowed
    assert memory() is None


@pytest.mark.skipif(np.__version__.startswith("2.0."), reason="its capsules cannot be read-only")
def test_a_read_only_array_is_not_written(driver):
    array = Foreign(np.ones((2, 2)))
    array.view.flags.writeable = False
    with Refusal(ValueError, "`m`", at="m[i, j] *= factor"):
        unspool.jit(scale)(array, 2.0)


def test_an_array_of_jax_is_not_written(driver):
    array = type("ArrayImpl", (Foreign,), {"__module__": "jaxlib._jax"})(np.ones((2, 2)))
    with Refusal(ValueError, "`m`", at="m[i, j] *= factor"):
        unspool.jit(scale)(array, 2.0)


@pytest.mark.parametrize("library", ["torch", "cupy"])
@pytest.mark.parametrize("default", [False, True])
def test_kernels_run_on_the_lenders_stream(library, default, driver, monkeypatch):
    array = type("Tensor", (Foreign,), {"__module__": library})(np.ones((2, 2)))
    with array.owner.backend.device.session():
        stream = 0 if default else binding.driver().get("cuStreamCreate", 1)
    current = SimpleNamespace(cuda_stream=stream, ptr=stream)
    functions = {"device": contextlib.nullcontext, "current_stream": lambda: current}
    if library == "cupy":
        functions = {"Device": contextlib.nullcontext, "get_current_stream": lambda: current}
    monkeypatch.setitem(sys.modules, library, SimpleNamespace(cuda=SimpleNamespace(**functions)))
    assert unspool.jit(energy)(array) == 4
    assert driver.last_stream == array.asked_for == (stream or 1)


def test_a_call_runs_on_the_gpu_that_holds_its_arrays(driver):
    first, second = (Foreign(np.ones((2, 2)), ordinal=ordinal) for ordinal in (0, 1))
    assert unspool.grad(energy)(second).__dlpack_device__() == (dlpack.CUDA, 1)
    with Refusal(ValueError, "device 1", "device 0", hint=()):
        unspool.jit(lambda a, b: a[0, 0] + b[0, 0])(first, second)


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_a_lent_array_outlives_our_handle_and_is_freed_by_the_borrower(max_version, driver):
    values, before = np.arange(6, dtype=np.float32).reshape(2, 3), driver.bytes
    capsule = unspool.to_device(values, "cuda").__dlpack__(stream=1, max_version=max_version)
    tensor, _ = dlpack.contents(capsule)
    assert (tensor.device_type, tensor.device_id) == (dlpack.CUDA, 0)
    tensor.device_type = 1  # So that NumPy will play the borrower.
    borrowed = np.from_dlpack(speaking_only_dlpack(lambda **_: capsule))
    assert_array_equal(borrowed, values)
    assert driver.bytes > before
    del borrowed
    assert driver.bytes <= before
