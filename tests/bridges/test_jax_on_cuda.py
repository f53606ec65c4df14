"""JAX's calls on CUDA. xla_gpu.c hands them to the real handler, with the stand-in for a GPU."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
import pytest
import stand_in
from numpy.testing import assert_allclose, assert_array_equal
from support.bridged import relax, roughness
from support.tools import require

import unspool

jax = pytest.importorskip("jax")

import jax.numpy as jnp  # noqa: E402

from unspool.bridges import jax_operations, xla, xla_cuda, xla_frames  # noqa: E402
from unspool.jax import function  # noqa: E402

X = np.random.default_rng(0).random(300, np.float32)


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    require(not stand_in.missing(), stand_in.missing())
    path, source = tmp_path_factory.mktemp("xla") / "gpu.so", Path(__file__).with_name("xla_gpu.c")
    flags = ["-shared", "-fPIC", "-I", jax.ffi.include_dir()]
    subprocess.run(["cc", *flags, "-o", path, source, stand_in.library()._name], check=True)
    library = ctypes.CDLL(str(path))
    handler = ctypes.cast(xla_frames.handler, ctypes.c_void_p).value
    ctypes.c_void_p.in_dll(library, "handler").value = handler
    jax.ffi.register_ffi_target("as_if_on_a_gpu", jax.ffi.pycapsule(library.on_gpu))
    return library


@pytest.fixture
def driver(runtime, monkeypatch):
    call = xla.call
    monkeypatch.setattr(xla, "call", lambda *given: call(*given[:3], "cuda"))
    monkeypatch.setattr(xla_frames, "_target", lambda platform: "as_if_on_a_gpu")
    with stand_in.installed() as facts:
        unspool.to_device(X, "cuda")  # This starts the driver.
        before = facts.launches
        yield facts
        assert facts.launches > before
        assert facts.last_stream == ctypes.c_void_p.in_dll(runtime, "stream").value


def test_a_lowering_for_cuda_calls_the_handler_that_is_registered_for_it(monkeypatch):
    targets = {}
    monkeypatch.setattr(xla_frames, "_target", xla_frames._target.__wrapped__)
    monkeypatch.setattr(
        jax.ffi, "register_ffi_target", lambda name, _, platform: targets.update({platform: name})
    )
    traced = jax.jit(jax.grad(function(roughness))).trace(X, 1.5, 2)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert f"@{targets['CUDA']}(" in text and "@unspool(" not in text


def waits_of_each_call(monkeypatch, driver):
    """A list that gets the waits of each run of the handler. None may be for another stream."""
    found, original = [], xla_cuda.CudaRunner.__call__

    def counted(runner, call):
        before = driver.waits, driver.context_waits
        original(runner, call)
        assert driver.context_waits == before[1]
        found.append(driver.waits - before[0])

    monkeypatch.setattr(xla_cuda.CudaRunner, "__call__", counted)
    return found


def damped(x, rate, shift, steps):
    for _ in range(steps):
        x = np.sin(x) * rate
    return x[::2] * x[shift], np.arange(len(x)) + shift


def test_a_call_waits_once_unless_a_traced_number_steers_the_host(driver, monkeypatch):
    waits, bridged = waits_of_each_call(monkeypatch, driver), function(damped)
    wanted, counts = damped(X, 0.5, -3, 2)
    for steps, count in ((), 1), ((2,), 2):
        got = jax.jit(lambda x, rate, k, n=2: bridged(x, rate, k, n))(X, 0.5, -3, *steps)
        assert_allclose(got[0], wanted, 1e-5), assert_array_equal(got[1], counts)
        assert waits.pop() <= count + 1  # The first variant takes no negative index.
        got = jax.jit(lambda x, rate, k, n=2: bridged(x, rate, k, n))(X, 0.5, 3, *steps)
        assert_allclose(got[0], damped(X, 0.5, 3, 2)[0], 1e-5)
        assert waits == [count]
        waits.clear()


def test_numbers_that_keep_changing_compile_no_more_calls(driver, monkeypatch):
    monkeypatch.setattr(xla_cuda, "_MOST_CONSTANTS", 2)
    waits, scaled = waits_of_each_call(monkeypatch, driver), function(lambda x, gain: gain * x)
    before = len(xla_frames._runners)
    for gain in (0.0, -0.0, 2.0, 3.0, 4.0):
        got = scaled(jnp.asarray(X), gain)
        assert np.asarray(got).tobytes() == (gain * X).tobytes()
    assert len(xla_frames._runners) - before == 3 and waits == [1] * 5


def test_each_pass_of_a_large_loss_waits_once(driver, monkeypatch):
    monkeypatch.setattr(jax_operations, "_WORK_WORTH_A_TICKET", 0)
    monkeypatch.setattr(jax_operations, "SMALL_BYTES", 0)
    waits, loss = waits_of_each_call(monkeypatch, driver), function(lambda x: np.sum(np.sin(x)))
    assert_allclose(jax.jit(jax.grad(loss))(X), np.cos(X), 1e-5)
    assert waits == [1, 1]


def test_a_gradient_with_traced_and_constant_numbers(driver):
    both = jax.jit(jax.value_and_grad(lambda x, gain: function(roughness)(x, gain, 2), (0, 1)))
    value, gradients = both(X, 1.5)
    wanted, (dx, dgain) = unspool.value_and_grad(roughness, wrt=("x", "gain"))(X, 1.5, 2)
    assert_allclose([value, *gradients[0], gradients[1]], [wanted, *dx, dgain], 1e-4, 1e-5)


def test_two_passes_in_a_graph(driver, monkeypatch):
    monkeypatch.setattr(jax_operations, "_WORK_WORTH_A_TICKET", 0)
    waits = waits_of_each_call(monkeypatch, driver)
    got = jax.jit(jax.grad(lambda x: jnp.sum(function(relax)(x, 3) ** 2)))(X)
    assert_allclose(got, unspool.grad(lambda x: np.sum(relax(x, 3) ** 2))(X), rtol=1e-5)
    assert waits == [1, 1]


def test_results_are_narrowed_and_errors_are_raised(driver):
    def picked(x, k):
        return np.arange(len(x)) * k, x[k] > 0, x[:0] * 2

    numbers, is_positive, empty = function(picked)(jnp.asarray(X), 7)
    assert numbers.dtype == np.int32 and is_positive and empty.shape == (0,)
    assert_array_equal(numbers, 7 * np.arange(300))
    with pytest.raises(Exception, match=r"IndexError(?s:.*)test_jax_on_cuda.py"):
        jax.block_until_ready(function(picked)(jnp.asarray(X), 300))


def test_a_member_that_fails_gives_nan(driver):
    total = function(lambda m: np.linalg.cholesky(m).sum(), errors="nan")
    assert_array_equal(jax.vmap(total)(jnp.stack([-jnp.eye(2), jnp.eye(2)])), [np.nan, 2])
