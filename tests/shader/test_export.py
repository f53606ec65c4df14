"""What `.export` promises about its files."""

import json
import re
import shutil
import subprocess

import corpus
import numpy as np
import pytest
from check import narrow, rebuild
from support.diagnostics import Refusal
from support.shaders import embed, require_glslang, vulkan, vulkan_means
from support.tools import require

import unspool
from unspool import parallel
from unspool.backends.gpu.shader import device
from unspool.backends.gpu.shader.layout import comment
from unspool.backends.gpu.shader.targets import TARGETS

CASES = corpus.without_libraries()
EACH_CASE = [
    pytest.param(case, id=case.name, marks=pytest.mark.exhaustive if k % 48 else ())
    for k, case in enumerate(CASES)
]
X = np.linspace(0.1, 2, 300, dtype=np.float32)


def energy(x, gain):
    total = 0.0
    for i in parallel(len(x)):
        total += np.tanh(gain * x[i]) * x[i - 1]
    return total


def code_of(files):
    texts = (text for name, text in files.items() if not name.endswith((".json", ".spv")))
    return re.sub("//.*", "", "\n".join(texts))


@pytest.mark.parametrize("target", ["spirv", "hlsl", "metal"])
def test_the_files_alone_compute_the_gradient(target):
    if target == "spirv":
        require_glslang()
    compiled = unspool.value_and_grad(energy, wrt=("x", "gain"))
    results = embed(compiled.export(X, 0.7, target=target))([X, 0.7], 1 << 20)
    value, gradients = compiled(X, 0.7)
    for got, wanted in zip(results, (value, *gradients), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5)


def roots(x, y, shift, width):
    total = 0.0
    for i in parallel(len(x)):
        for k in range(width):
            total += x[i] * np.sqrt(y[i + k + shift])
    return total


def test_exported_wgsl_is_what_a_device_with_its_abilities_compiles(monkeypatch):
    vulkan_means(monkeypatch, "wgsl", abilities=TARGETS["wgsl"].abilities)
    texts, link = [], device.link
    monkeypatch.setattr(device, "link", lambda *given: texts.append(link(*given)) or texts[-1])
    compiled = unspool.jit(lambda x: np.cumsum(x), device="vulkan")
    np.testing.assert_allclose(compiled(X), np.cumsum(X), rtol=1e-5)
    assert len(texts) > 1 and set(texts) <= set(compiled.export(X, target="wgsl").values())


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["spirv", "hlsl", "metal"])
def test_the_files_alone_fall_back_on_a_negative_index_or_an_infinite_slope(target):
    if target == "spirv":
        require_glslang()
    compiled, x = unspool.value_and_grad(roots, wrt="y"), np.float32([0, 0, 1, 2])
    files = compiled.export(x, X[:5], 0, 1, target=target)
    assert "finite_slopes" in json.loads(files["manifest.json"])["kernels"]
    run = embed(files)
    for arguments in (x, X[:5], 0, 2), (x, X[:5], -2, 2), (x, X[:5] - X[0], 0, 2):
        for got, wanted in zip(run(list(arguments), 1 << 20), compiled(*arguments), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-5, equal_nan=False)


def regularised(a):
    return np.linalg.solve(a @ a.T + np.eye(len(a), dtype=a.dtype), a)


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["hlsl", "metal"])
def test_the_files_alone_multiply_and_solve_in_groups(target):
    a = np.random.default_rng(0).random((20, 20), np.float32)
    (got,) = embed(unspool.jit(regularised).export(a, target=target))([a], 1 << 20)
    np.testing.assert_allclose(got, regularised(a), atol=1e-4)


def test_wgsl_has_no_barrier_in_the_work_of_a_thread():
    """A browser cannot prove that the whole group comes to one there."""
    code = code_of(unspool.jit(regularised).export(X[:100].reshape(10, 10), target="wgsl"))
    bodies = re.findall(r"\nfn body\(.*?\n}", code, re.S)
    assert bodies and not any("Barrier" in body for body in bodies)


def binned(table, terms, x, seen):
    total = 0.0
    for i in parallel(len(x)):
        value = table[int(x[i])]
        for term in terms:
            value = value * x[i] + term
        seen[i] = value > 2
        total += value
    return total


@pytest.mark.parametrize("target", ["spirv", "hlsl", "metal"])
def test_the_files_alone_run_many_reductions_and_a_crowded_scatter(target):
    if target == "spirv":
        require_glslang()
    compiled = unspool.value_and_grad(binned, wrt=("table", "terms"))
    table, terms, x = X[:3], (0.1, 0.2, 0.3, 0.4, 0.5), np.tile(X, 7)
    seen = np.zeros((2, len(x)), bool)
    run = embed(compiled.export(table, terms, x, seen[0], target=target))
    results = run([table, *terms, x, seen[0]], 1 << 20)
    value, (slopes, others) = compiled(table, terms, x, seen[1])
    for got, wanted in zip(results, (value, slopes, *others), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5)
    np.testing.assert_array_equal(*seen)


@pytest.mark.parametrize("case", EACH_CASE)
def test_spirv_is_valid(case):
    require_glslang()
    require(shutil.which("spirv-val"), "spirv-val")
    arguments = case.args(np.random.default_rng(0))
    files = unspool.value_and_grad(case.function, wrt=case.wrt).export(*arguments, target="spirv")
    kernels = json.loads(files["manifest.json"])["kernels"].values()
    assert kernels
    for kernel in kernels:
        validator = ["spirv-val", "--target-env", "vulkan1.1", "-"]
        subprocess.run(validator, input=files[kernel["file"]], check=True)


@pytest.mark.parametrize("case", EACH_CASE)
def test_a_float32_program_uses_no_float64(case):
    function = case.function
    compiled = unspool.value_and_grad(lambda arguments, spare: function(*arguments))
    arguments = rebuild(narrow, case.args(np.random.default_rng(0)))
    target = ("wgsl", "hlsl", "metal")[len(case.name) % 3]  # They differ only in spelling.
    code = code_of(compiled.export(arguments, X, target=target))
    assert code and not re.search(r"f64|double|\d(lf|L)\b", code)


def test_float32_wgsl_needs_no_extension():
    native = vulkan()._native.adapter.request_device_sync()
    files = unspool.grad(energy).export(X, 0.7, target="wgsl")
    for kernel in json.loads(files["manifest.json"])["kernels"].values():
        stage = {"module": native.create_shader_module(code=files[kernel["file"]])}
        assert native.create_compute_pipeline(layout="auto", compute=stage)


def deposit(bins, index, weights):
    for i in parallel(len(index)):
        bins[index[i]] += sum(weight[0] for weight in weights)


def deposit_in_turn(bins, index, weights):
    bins[0] = 0
    for k in index:
        bins[k] += sum(weight[k] for weight in weights)
        if k < 0:
            break


@pytest.mark.parametrize(
    "function", [deposit, pytest.param(deposit_in_turn, marks=pytest.mark.exhaustive)]
)
def test_a_kernel_with_all_of_metals_buffers_is_still_sampled(function):
    bins, index = np.float32([0, 7, 0]), np.ones(100_000, np.int32)
    weights = (*(np.zeros(3, np.float32) for _ in range(26)), np.full(3, 0.1, np.float32))
    files = unspool.jit(function).export(bins, index, weights, target="metal")
    kernels = json.loads(files["manifest.json"])["kernels"].values()
    assert max(len(kernel["buffers"]) for kernel in kernels) == 30
    embed(files)([bins, index, *weights], 1 << 20)
    np.testing.assert_allclose(bins, [0, 10_007, 0], rtol=1e-5)


def test_metal_refuses_float64_at_the_users_line():
    with pytest.raises(RuntimeError, match=r"(?s)float64.*test_export.py.*hint: .*float32"):
        unspool.jit(energy).export(X.astype(float), 0.7, target="metal")


def test_spirv_names_the_tool_that_it_lacks(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with Refusal(RuntimeError, "glslangValidator", "PATH", hint="glslang"):
        unspool.jit(energy).export(X, 0.7, target="spirv")


@pytest.mark.parametrize("target", ["wgsl", "hlsl", "metal"])
def test_names_and_strings_stay_out_of_the_code(target):
    def größe(kernel, typedef):
        workgroup = 0.0
        for override in parallel(len(kernel)):
            assert kernel[override] > 0, "}\n#error sentinel \\"
            workgroup += kernel[override] * typedef["*/ sentinel\n\u2028"]
        return workgroup

    files = unspool.jit(größe).export(X, {"*/ sentinel\n\u2028": 2.0}, target=target)
    assert all(text.isascii() for text in files.values())
    assert not re.search("sentinel|typedef|override|#error", code_of(files))


@pytest.mark.parametrize("text", ["a\nb", "a\rb", "a\u2028b", "a\\", "a??/", "/* a", "a */", "\0"])
def test_a_comment_cannot_reach_beyond_its_line(text):
    assert not re.search(r"[^ -~]|\\|\?\?|/\*|\*/", comment(text))
