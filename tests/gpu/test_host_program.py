"""What a call asks of CUDA's driver, by count: waits, allocations, launches and graphs."""

import contextlib
import gc
import math

import numpy as np
import pytest
import stand_in
from numpy.testing import assert_allclose, assert_array_equal
from support.diagnostics import Refusal

import unspool
from unspool import parallel
from unspool.backends.gpu import cuda as cuda_backends
from unspool.backends.gpu.cuda import driver as binding
from unspool.backends.gpu.driver.workspace import Workspace


class Since:
    """How far each of the driver's counters has moved."""

    def __init__(self, driver):
        self.driver, self.before = driver, type(driver).from_buffer_copy(driver)

    def __getattr__(self, name):
        return getattr(self.driver, name) - getattr(self.before, name)


def relax(u, visits, picks, steps):
    for _ in range(steps):
        for i in parallel(len(u)):
            u[i] = math.sin(u[i]) + 0.1
            visits[picks[i]] += 1
    return np.sum(u), u * u, np.max(u)


def inputs(count):
    return np.linspace(0, 1, count), np.zeros(3, np.int64), np.arange(count) % 3


def test_a_call_waits_once_and_a_steady_state_allocates_nothing(driver):
    compiled = unspool.jit(relax, device="cuda")
    for turn in range(3):
        during = Since(driver)
        for count in (5, 3000, 700):
            got, wanted = inputs(count), inputs(count)
            call = Since(driver)
            for a, b in zip(compiled(*got, 4), relax(*wanted, 4), strict=True):
                assert_allclose(a, b)
            assert_array_equal(got[1], wanted[1])
            assert call.waits == 1 or turn == 0
        assert during.allocations == 0 or turn == 0

    resident, call = unspool.to_device(inputs(700)[:2], "cuda"), Since(driver)
    with Refusal(IndexError, 3):
        compiled(*resident, np.full(700, 3), 4)
    assert call.waits == 1
    del compiled, resident
    gc.collect()
    assert during.context_waits == 0


def test_a_vjp_waits_once_and_in_a_steady_state_allocates_nothing(driver):
    forward, x = unspool.vjp(lambda a: np.sum(a * a)), unspool.to_device(np.ones(500), "cuda")
    for _ in range(2):
        during = Since(driver)
        _, pullback = forward(x)
        assert during.waits == 1
        assert_array_equal(np.asarray(pullback(1.0)), 2)
        del pullback
    assert during.allocations == 0


def test_time_steps_are_replayed_as_graphs_with_the_data_of_each_call(driver):
    def spin(u, rate, steps):
        for _ in range(steps):
            for i in parallel(len(u)):
                u[i] += rate

    compiled, u = unspool.jit(spin), unspool.to_device(np.zeros(3), "cuda")
    first, total = Since(driver), 0
    for rate, captures, replays in (1, 0, 0), (1, 2, 2), (1, 0, 2), (2, 0, 0), (1, 0, 2):
        call = Since(driver)
        compiled(u, float(rate), 700)
        assert (call.captures, call.graph_launches, call.launches) == (captures, replays, 700)
        assert_array_equal(np.asarray(u), total := total + 700 * rate)

    call = Since(driver)
    compiled(u, 3.0, 512 * 9)  # The batches of one call repeat too.
    assert (call.captures, call.graph_launches, call.waits) == (1, 7, 1)
    del compiled, spin
    gc.collect()
    assert first.graphs <= 0


def test_a_clock_steers_the_host_without_a_wait(driver):
    def until(u, end, dt):
        t = 0.0
        while t < end:
            for i in parallel(len(u)):
                u[i] += math.sin(t)
            t += dt * math.exp(-t)
        return t

    got, wanted, compiled = np.zeros(3), np.zeros(3), unspool.jit(until, device="cuda")
    compiled(got, 0.0, 0.1)
    call = Since(driver)
    assert_allclose(compiled(got, 1.0, 0.1), until(wanted, 1.0, 0.1))
    assert_allclose(got, wanted)
    assert call.waits == 1


def counted(x, trips):
    total = 0.0
    for i in parallel(len(x)):
        state = x[i]
        for _ in range(trips):
            state -= 1e-4 * state * state
        total += state
    return total


def open_ended(x, trips):
    total = 0.0
    for i in parallel(len(x)):
        state = x[i]
        while state > 1 / trips:
            state -= state * state
        total += state
    return total


def serial(x, trips):
    state = x[0]
    for _ in range(3):
        for _ in range(50 * trips):
            state -= 1e-6 * state * state
        for i in parallel(len(x)):
            x[i] *= state
    return x[1]


@pytest.mark.parametrize("function", [counted, open_ended, serial])
def test_a_first_call_does_not_run_twice_for_want_of_tape(function, driver):
    compiled, x = unspool.grad(function, device="cuda"), np.linspace(0.1, 0.9, 400)
    trips, launches = 900 if function is open_ended else 2000, []
    for _ in range(2):
        call = Since(driver)
        got = compiled(x.copy(), trips)
        launches.append(call.launches)
    assert launches[0] == launches[1]
    assert_allclose(got, unspool.grad(function)(x.copy(), trips), rtol=1e-9)


def outcomes(monkeypatch, method):
    """A list that gets what each call of a workspace's method gives."""
    found, original = [], getattr(Workspace, method)

    def recorded(*arguments):
        found.append(None)
        found[-1] = original(*arguments)
        return found[-1]

    monkeypatch.setattr(Workspace, method, recorded)
    return found


def visited(x, visits, trips):
    """Iteration 0 is short, so its additions land before another fills its tape."""
    total = 0.0
    for step in range(2):
        for i in parallel(len(x)):
            visits[i % 2] += 1
            state = x[i] * x[0]
            while state > 1 / (1 + i * step * trips):
                state -= state * state
            total += state
    return total


def visited_serially(x, visits, trips):
    state = x[0]
    for step in range(3):
        visits[step % 2] += 1
        while state > 1 / (3 + step * trips):
            state -= state * state
        for i in parallel(len(x)):
            x[i] += state
    return state * x[1]


def depth_first(state, depth):
    if depth <= 0:
        return state
    return math.sin(depth_first(state, depth - 1)) * depth_first(state, 0) + 0.1 * state


def visited_deeply(x, visits, trips):
    total = 0.0
    for i in parallel(len(x)):
        visits[i % 2] += 1
        total += depth_first(x[i] * x[0], i * trips // 1000)
    return total


@pytest.mark.parametrize(
    "function",
    [visited, visited_serially, pytest.param(visited_deeply, marks=pytest.mark.exhaustive)],
)
def test_a_first_call_repeats_only_the_launch_that_lacked_room(function, device, monkeypatch):
    attempts, undone = outcomes(monkeypatch, "run"), outcomes(monkeypatch, "_trial")
    compiled, x = unspool.grad(function, device=device), np.array([0.5, 0.7, 0.6])
    # A later call that outgrows the first has run ahead, so it starts again, but only once.
    calls = [(25_000, 1), (100_000, 2)] if function is visited else [(80_000, 1)]
    for trips, starts in calls if device == "cuda" else calls[:1]:
        visits, wanted = unspool.to_device(np.zeros(2, np.int32), device), np.zeros(2, np.int32)
        attempts.clear(), undone.clear()
        got = np.asarray(compiled(x.copy(), visits, trips))
        assert len(attempts) == starts and (any(undone) or starts > 1)
        assert_allclose(got, unspool.grad(function)(x.copy(), wanted, trips), rtol=1e-6)
        assert_array_equal(np.asarray(visits), wanted)


def scattered_in_steps(bins, others, keys, x, stop):
    for step in range(5):
        if step == stop:
            raise ValueError("stopped")
        for i in parallel(len(keys)):
            bins[keys[i]] += x[i]
            others[keys[i] // 2] += x[i]


def test_an_exception_of_the_host_leaves_arguments_with_the_terms_so_far(device):
    compiled, x = unspool.jit(scattered_in_steps, device=device), np.ones(4000, np.float32)
    keys = np.arange(len(x)) * 7 % 3000
    for size, stop in (3000, 3), (3000, 9), (200_000, 2):
        got = [unspool.to_device(np.full(size, 1000, np.float32), device) for _ in range(2)]
        with pytest.raises(ValueError, match="stopped") if stop < 5 else contextlib.nullcontext():
            compiled(*got, keys, x, stop)
        for array, places in zip(got, (keys, keys // 2), strict=True):
            wanted = 1000 + min(stop, 5) * np.bincount(places, minlength=size)
            assert_array_equal(np.asarray(array), wanted)


def test_an_error_in_a_trial_leaves_an_argument_with_what_it_had(driver, monkeypatch):
    def scattered(bins, keys, x):
        for i in parallel(len(keys)):
            bins[keys[i]] += np.float32(depth_first(x[i], i % 3))

    bins, tried = (
        unspool.to_device(np.ones(3000, np.float32), "cuda"),
        outcomes(monkeypatch, "_trial"),
    )
    with pytest.raises(IndexError):
        unspool.jit(scattered, device="cuda")(bins, np.arange(3001), np.zeros(3001))
    assert tried
    assert_array_equal(np.asarray(bins), 1)


def test_only_a_first_call_waits_to_see_whether_a_guess_was_enough(driver):
    def bounded(x, most):
        total = 0.0
        for i in parallel(len(x)):
            state = x[i]
            for _ in range(most):
                if (state := state - state * state) < 0.1:
                    break
            total += state
        return total

    x = np.linspace(0.1, 0.9, 9)
    for most, waits in (50, [1, 1]), (5000, [2, 1]):
        compiled = unspool.grad(bounded, device="cuda")
        for wanted in waits:
            call = Since(driver)
            compiled(x, most)
            assert call.waits == wanted
        del compiled
        gc.collect()


def test_a_warm_start_compiles_no_host_program(driver, monkeypatch):
    for _ in range(2):
        with stand_in.installed():  # A new back end finds the code only on the disk.
            assert unspool.jit(counted, device="cuda")(np.ones(3), 0) == 3
        monkeypatch.setattr("unspool.backends.gpu.driver.backend.compile_host", None)


def test_a_callback_may_call_the_function_that_is_running(cuda):
    def deeper(y, depth):
        return compiled(y, depth - 1) if depth else y

    def nested(x, depth):
        doubled = 2 * x
        return doubled + unspool.callback(deeper, x + 1, depth, like=x)

    compiled = unspool.jit(nested, device=cuda)
    assert_array_equal(compiled(np.arange(3.0), 2), 7 * np.arange(3.0) + 9)


def test_a_device_without_memory_pools_frees_only_what_is_idle(driver):
    with stand_in.installed(lacks_memory_pools=1):
        u = unspool.to_device(np.ones((4, 4)), "cuda")
        assert unspool.jit(lambda a: np.sum(a * a))(u.copy()) == 16
        del u
        assert_array_equal(np.asarray(unspool.to_device(np.ones(2), "cuda")), 1)


def test_a_session_follows_other_streams_without_waiting_for_them(driver):
    device, cuda = cuda_backends.backend().device, binding.driver()
    array = unspool.to_device(np.ones(4, np.uint8), "cuda")
    with device.session():
        first, second = (cuda.get("cuStreamCreate", 1) for _ in range(2))
        cuda.call("cuMemsetD8Async", array.allocation.memory, 7, 4, second)
    call = Since(driver)
    with device.session(first, second):
        assert_array_equal(device.download(array.allocation.memory, 0, 4), 7)
    assert (call.waits, call.context_waits) == (1, 0)


def test_work_that_a_session_leaves_running_comes_before_the_next(driver):
    device, cuda = cuda_backends.backend().device, binding.driver()
    array = unspool.to_device(np.ones(4, np.uint8), "cuda")
    with device.session():
        first, second = (cuda.get("cuStreamCreate", 1) for _ in range(2))
    for value, later in enumerate((second, None)):
        call = Since(driver)
        with device.session(first, wait=False):
            device.upload(array.allocation.memory, np.full(4, value, np.uint8))
        with device.session(later):
            assert_array_equal(device.download(array.allocation.memory, 0, 4), value)
        assert (call.waits, call.context_waits) == (1, 0)


@pytest.mark.parametrize("wait", [False, True])
def test_the_stream_of_a_nested_session_sees_its_work(wait, driver):
    """As when a callback uses JAX, which goes on to read the results on its own stream."""
    device, cuda = cuda_backends.backend().device, binding.driver()
    array, seen = unspool.to_device(np.ones(4, np.uint8), "cuda"), np.zeros(4, np.uint8)
    with device.session():
        theirs = cuda.get("cuStreamCreate", 1)
        with device.session(theirs, wait=wait):
            device.upload(array.allocation.memory, np.full(4, 7, np.uint8))
        cuda.call("cuMemcpyDtoHAsync_v2", seen.ctypes.data, array.allocation.memory, 4, theirs)
        cuda.call("cuStreamSynchronize", theirs)
        assert_array_equal(seen, 7)


def in_a_session(name, *arguments, gives=False):
    cuda = binding.driver()
    with cuda_backends.backend().device.session():
        return (cuda.get if gives else cuda.call)(name, *arguments)


def lend_and_drop(result, stream):
    """The borrower's work, which clears it, is still queued afterwards."""
    capsule = result.__dlpack__(stream=stream)
    in_a_session("cuMemsetD8Async", result.allocation.memory, 0, result.nbytes, stream)
    del capsule


@pytest.mark.parametrize("borrower", ["default", "other", "other, on an old driver"])
def test_memory_is_not_reused_ahead_of_a_borrowers_work(borrower, driver, monkeypatch):
    if is_old := "old" in borrower:
        monkeypatch.delitem(binding.driver()._functions, "cuCtxRecordEvent")
    double, x = unspool.jit(lambda a: 2 * a), unspool.to_device(np.ones(4), "cuda")
    stream = 1 if borrower == "default" else in_a_session("cuStreamCreate", 1, gives=True)
    for turn in range(3):
        lend_and_drop(double(x), stream)
        call = Since(driver)
        again = double(x)
        assert (call.waits, call.context_waits) == (1, is_old)
        assert call.allocations == (borrower == "other" and turn == 0)
        in_a_session("cuStreamSynchronize", stream)
        assert_array_equal(np.asarray(again), 2)
        del again


def test_a_session_with_no_work_waits_for_a_borrower_on_its_stream(driver):
    double, x = unspool.jit(lambda a: 2 * a), unspool.to_device(np.ones(4), "cuda")
    stream = in_a_session("cuStreamCreate", 1, gives=True)
    lend_and_drop(double(x), stream)
    with cuda_backends.backend().device.session(stream):
        pass
    again = double(x)
    in_a_session("cuStreamSynchronize", stream)
    assert_array_equal(np.asarray(again), 2)


@pytest.mark.parametrize("is_full", [False, True])
def test_a_slow_borrower_does_not_exhaust_the_device(is_full, driver):
    with stand_in.installed(capacity=driver.bytes + 2**20):
        double, x = unspool.jit(lambda a: 2 * a), unspool.to_device(np.ones(2**12), "cuda")
        stream, during = in_a_session("cuStreamCreate", 1, gives=True), Since(driver)
        for _ in range(40):
            result = double(x)
            assert_array_equal(np.asarray(result), 2)
            lend_and_drop(result, stream)
            del result
            if is_full:
                driver.capacity = driver.bytes
        assert during.context_waits == 0 and during.bytes < 2**18 + driver.capacity // 8
        in_a_session("cuStreamSynchronize", stream)
