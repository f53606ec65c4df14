"""The acceptance programs on CUDA, and the PTX that is made for them."""

import json
import re
import shutil
import subprocess
from types import SimpleNamespace

import corpus
import numpy as np
import pytest
from check import check, narrow, rebuild
from support.tools import require

import unspool

CASES = {case.name: case for case in corpus.load()}
WITHOUT_LIBRARIES = [name for name, case in CASES.items() if case.tier != "library"]
BY_VALUE = CASES["gradient_goes_to_a_by_value_argument"]
QUICK = {
    "loop_starts_at_a_runtime_value",
    "redefined_operand_in_every_thread",
    "time_steps_rotate_three_buffers",
    BY_VALUE.name,
}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def each(names):
    marks = {name: () if name in QUICK else pytest.mark.exhaustive for name in names}
    cases = [pytest.param(CASES[name], id=name, marks=marks[name]) for name in marks]
    return pytest.mark.parametrize("case", cases)


@each(CASES)
def test_cuda_gives_right_first_and_second_derivatives(case, cuda):
    check(case, SimpleNamespace(seed=0, device=cuda, memory=None, order=2))


# Checkpoints are lowered alike for all GPUs, and Vulkan's tests take the other half of the corpus.
@each([*sorted(QUICK), *WITHOUT_LIBRARIES[1::2]])
def test_the_least_memory_gives_the_same_derivatives_on_cuda(case, erratic_cuda):
    check(case, SimpleNamespace(seed=0, device=erratic_cuda, memory=1, order=2))


def exported(case, precision=lambda leaf: leaf):
    arguments = rebuild(precision, case.args(np.random.default_rng(0)))
    return unspool.value_and_grad(case.function, wrt=case.wrt).export(*arguments, target="ptx")


def assemble(ptx, architecture, folder):
    """What ptxas says of each kernel."""
    require(shutil.which("ptxas"), "NVIDIA's ptxas")
    source = folder / "kernels.ptx"
    source.write_text(ptx)
    command = ["ptxas", "--verbose", "-arch", architecture, "-o", folder / "kernels.cubin", source]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


@each(WITHOUT_LIBRARIES)
def test_the_ptx_assembles_and_holds_the_kernels_that_the_manifest_names(case, tmp_path):
    files = exported(case)
    for architecture in ("sm_75", "sm_90"):
        report = assemble(files["kernels.ptx"], architecture, tmp_path)
        kernels = re.findall(r"Compiling entry function '(\w+)'", report)
        assert sorted(kernels) == sorted(json.loads(files["manifest.json"])["kernels"])


def test_a_struct_is_not_copied_to_local_memory(tmp_path):
    ptx = exported(BY_VALUE)["kernels.ptx"]
    assert ".local" not in ptx
    assert not re.search(r"\.param[^\n]*\[\d+\]", ptx)  # An aggregate parameter.
    frames = re.findall(r"(\d+) bytes stack frame", assemble(ptx, "sm_90", tmp_path))
    assert set(frames) == {"0"}


def test_the_gradient_of_a_scalar_field_costs_no_atomic(driver):
    inflow, rows = BY_VALUE.args(np.random.default_rng(0))
    faces = 4000
    rows = type(rows)(np.arange(faces + 1) * 3, np.arange(faces * 3) % 6)
    before = driver.atomics
    (gradient,) = unspool.grad(BY_VALUE.function, wrt=BY_VALUE.wrt, device="cuda")(inflow, rows)
    assert driver.atomics - before <= len(rows.columns)  # One for each read of `profile`.
    wanted = 2 * inflow.gain * np.sum(inflow.profile[rows.columns] ** 2)
    np.testing.assert_allclose(gradient.gain, wanted, rtol=1e-12)


def test_a_warp_that_adds_to_one_element_issues_one_atomic(driver):
    def project(w, u):
        total = 0.0
        for i in unspool.parallel(len(w)):
            for t in range(len(u)):
                total += (w[i] * u[t]) ** 2
        return total

    w, u = np.linspace(0, 1, 640), np.linspace(1, 2, 9)
    before = driver.atomics
    _, du = unspool.grad(project, wrt=("w", "u"), device="cuda")(w, u)
    assert driver.atomics - before <= len(u) * len(w) // 32
    np.testing.assert_allclose(du, 2 * u * np.sum(w * w), rtol=1e-12)


def test_a_float32_program_uses_no_float64():
    assert ".f64" not in exported(CASES["redefined_operand_in_every_thread"], narrow)["kernels.ptx"]
