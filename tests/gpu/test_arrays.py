"""Arrays that stay on a device, and the memory behind them."""

import copy
import gc
import pickle
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.diagnostics import Refusal

import unspool
from unspool import parallel


def double(x):
    for i in parallel(len(x)):
        x[i] *= 2.0
    return x, x + 1.0


def energy(x):
    return np.sum(np.sin(x) * x)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6.0).reshape(2, 3).T,
        np.arange(3, dtype=np.int8),
        np.array([True, False, True, True, False]),
        np.arange(4, dtype=">f4")[::-1],
        np.zeros((0, 3)),
        np.array(1.5),
    ],
    ids=lambda array: f"{array.dtype}{list(array.shape)}",
)
def test_an_array_comes_back_as_it_went(array, device):
    there = unspool.to_device(array, device)
    assert (there.shape, there.dtype, there.device) == (array.shape, array.dtype.name, device)
    assert_array_equal(np.asarray(there), array)
    assert_array_equal(np.asarray(there.copy()), array)


def test_device_arrays_are_written_in_place_and_results_stay_beside_them(device):
    x = unspool.to_device(np.arange(5.0), device)
    compiled = unspool.jit(double)
    same, first = compiled(x)
    _, second = compiled(x)
    assert same is x and first.device == device
    assert_array_equal(np.asarray(x), 4 * np.arange(5))
    assert_array_equal(np.asarray(first), 2 * np.arange(5) + 1)
    assert_array_equal(np.asarray(second), 4 * np.arange(5) + 1)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_has_memory_of_its_own_and_a_pickle_is_refused(duplicate, device):
    x = unspool.to_device(np.arange(5.0), device)
    other = duplicate(x)
    unspool.jit(double)(x)
    assert_array_equal(np.asarray(other), np.arange(5))
    with pytest.raises(TypeError, match="asarray"):
        pickle.dumps(x)


def test_a_numpy_view_is_copied_there_and_back(device):
    whole = np.arange(10.0)
    view = whole[::-2]
    same, other = unspool.jit(double, device=device)(view)
    assert same is view and isinstance(other, np.ndarray)
    assert_array_equal(whole, np.arange(10) * np.tile([1, 2], 5))


def test_a_pullback_uses_the_values_that_a_device_array_had(device):
    values = np.linspace(0, 1, 7)
    x = unspool.to_device(values, device)
    _, pullback = unspool.vjp(energy)(x)
    unspool.jit(double)(x)
    assert_allclose(np.asarray(pullback(1.0)), np.sin(values) + values * np.cos(values))


def test_one_device_array_may_not_be_written_under_two_names(device):
    def shift(a, b):
        for i in parallel(len(a)):
            a[i] = b[i - 1]

    x = unspool.to_device(np.arange(5.0), device)
    with pytest.raises(ValueError, match=r"`a`.*`b`"):
        unspool.jit(shift)(x, x)


def test_an_array_over_the_limit_is_refused_with_a_way_out(device, monkeypatch):
    gpu = unspool.to_device(np.zeros(1), device).backend.device
    monkeypatch.setattr(gpu, "limits", replace(gpu.limits, buffer_bytes=4096))
    with Refusal(MemoryError, "8,000", "4,096", hint='device="cpu"'):
        unspool.jit(energy, device=device)(np.zeros(1000))


def test_calls_on_device_arrays_neither_copy_nor_allocate(driver):
    compiled, x = unspool.grad(energy), unspool.to_device(np.ones(5000), "cuda")
    compiled(x)
    before = driver.allocations, driver.uploads
    for _ in range(5):
        compiled(x)
    assert (driver.allocations, driver.uploads) == before


def test_memory_is_freed_with_the_function_and_its_results(driver):
    def cube(x):
        return x * x * x

    gc.collect()
    before = driver.bytes, driver.modules
    compiled = unspool.jit(cube)
    for count in (100_000, 1000, 100, 10):
        result = compiled(unspool.to_device(np.full(count, 2.0), "cuda"))
    for _ in range(512):
        result = compiled(unspool.to_device(np.full(10, 2.0), "cuda"))
    assert driver.bytes - before[0] < 100_000
    del compiled, cube
    gc.collect()
    assert_array_equal(np.asarray(result), 8)
    del result
    assert (driver.bytes, driver.modules) == before
