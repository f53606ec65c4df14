"""Choosing a device, keeping arrays on it, and exporting code."""

import json

import llvmlite.binding as llvm
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.diagnostics import Refusal
from support.shaders import vulkan

from unspool import check_grad, check_races, grad, jit, jvp, parallel, to_device, vjp

X = np.float32([1, 2, 3])


def square_into(x, out):
    for i in parallel(len(x)):
        out[i] = x[i] * x[i]
    return out


def squares(x):
    return np.sum(x * x)


@pytest.fixture
def x():
    vulkan()
    return to_device(X, "vulkan")


def test_a_call_runs_where_its_arguments_live(x):
    out = to_device(np.zeros_like(X), "vulkan")
    result, pullback = vjp(square_into)(x, out)
    assert result is out
    gradient = pullback(x)
    assert (gradient.device, to_device(gradient, "vulkan")) == ("vulkan", gradient)
    assert_array_equal(np.asarray(out), X**2)
    assert_array_equal(to_device(gradient, "cpu"), 2 * X**2)


def test_numpy_arguments_travel_there_and_back(x):
    out = np.zeros(6, np.float32)
    jit(square_into, device="vulkan")(X, out[::2])
    assert_array_equal(out, [1, 0, 4, 0, 9, 0])


def test_the_checks_take_arrays_on_a_device(x):
    assert check_grad(squares)(x).elements == 3
    assert_array_equal(np.asarray(check_races(square_into)(x, x.copy())), X**2)


def test_an_array_on_a_device_never_reaches_code_for_the_cpu(x):
    with Refusal(ValueError, "`x`", "vulkan", "cpu", hint="`unspool.to_device`"):
        jit(squares, device="cpu")(x)
    with Refusal(ValueError, "`x`", "vulkan", hint="`device=`"):
        jit(lambda y: y[0] * x[0])(X)
    with Refusal(ValueError, "`x`", "`out`", at="out[i] = x[i] * x[i]"):
        jit(square_into)(x, x)
    assert_allclose(jvp(squares)(X, tangents=x), (14, 28))


@pytest.mark.parametrize("target", ["ptx", "wgsl", "hlsl", "metal"])
def test_an_export_has_a_manifest_and_needs_no_device(target):
    files = grad(squares, device="metal").export(X, target=target)
    assert json.loads(files["manifest.json"])["target"] == target
    assert len(files) > 1


def test_the_export_of_a_vjp_has_both_passes_as_valid_llvm():
    files = vjp(square_into).export(X, X.copy(), target="llvm")
    assert 2 * sum(name.startswith("pullback_") for name in files) == len(files) > 0
    for text in files.values():
        llvm.parse_assembly(text).verify()


def test_an_unknown_target_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match="'wgsl'"):
        jit(squares).export(X, target="glsl")
