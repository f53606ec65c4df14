"""Exported PTX is the code that runs, and the manual's page is enough to run it."""

import re

import corpus
import numpy as np
import pytest
import stand_in
from check import expect, parts
from stand_in.loader import modules
from support.manifest_reader import FailedSite, Reader

import unspool
from unspool import parallel

CASES = {case.name: case for case in corpus.load()}
WITH_STACKS = ("recursion_of_uneven_depth_in_a_kernel", "lists_grow_inside_and_outside_a_kernel")
QUICK = ("time_steps_rotate_three_buffers", WITH_STACKS[0])
SLOW = (
    WITH_STACKS[1],
    "counters_give_ranks_in_order",
    "products_overwrite_their_operand",
    "sort_scan_and_compaction",
    "forces_are_derivatives_in_a_time_loop",
    "neighbours_in_a_periodic_grid",
)
pytestmark = pytest.mark.usefixtures("driver")


def shifted(x, y, shift):
    total = 0.0
    for i in parallel(len(x)):
        total += x[i] * y[i + shift]
    return total


def roots(x, y, shift):
    """With a weight of 0 at a root of 0, the first variant gets NaN."""
    total = 0.0
    for i in parallel(len(x)):
        for k in range(shift):
            total += x[i] * np.sqrt(y[i + k])
    return total


def launched_by(compiled, *arguments):
    """A call's results, and the names of its kernels in order."""
    with stand_in.recording() as grids:
        results = compiled(*arguments)
    return results, [grid.name for grid in grids]


def assert_holds_what_is_loaded(files, prefix=""):
    """The module that the driver was last given, and after it only the kernels of the fallback."""
    loaded, exported = modules[-1].ptx, files[f"{prefix}kernels.ptx"]
    assert exported[: len(loaded)] == loaded
    further = re.findall(r"\.entry (\w+)", exported[len(loaded) :])
    assert all(name.endswith("_general") or name == "finite_slopes" for name in further)


X, Y = np.linspace(0, 1, 500), np.linspace(1, 3, 600)


@pytest.mark.parametrize(
    ("function", "unusual"), [(shifted, (X, Y, -3)), (roots, (X, Y - 1, 1))], ids=["index", "slope"]
)
def test_an_export_launches_exactly_what_a_call_does(function, unusual):
    compiled = unspool.value_and_grad(function, wrt="y", device="cuda")
    wanted, names = launched_by(compiled, X, Y, 3)
    running, files = modules[-1].ptx, compiled.export(X[:9], Y[:9], 0, target="ptx")
    assert_holds_what_is_loaded(files)
    run = Reader(files)
    assert run.manifest["version"] == 1 and set(files) == {"kernels.ptx", "manifest.json"}
    names += ["finite_slopes"] * (function is roots)
    expect("results", tuple(run(X, Y, 3)), wanted, 1e-12)
    assert run.launched == names

    # Where a call compiles another variant, the export has one ready.
    wanted, _ = launched_by(compiled, *unusual)
    assert np.isfinite(wanted[1]).all() and modules[-1].ptx != running
    expect("results", tuple(run(*unusual)), wanted, 1e-12)
    assert run.launched[-1].endswith("_general")
    with pytest.raises(FailedSite, match="IndexError"):
        run(X, Y, 102)


def test_an_export_that_needs_no_fallback_is_the_loaded_module():
    compiled = unspool.grad(lambda x, y: np.sin(x) * y, device="cuda")
    compiled(0.5, 2.0)
    assert compiled.export(0.0, 0.0, target="ptx")["kernels.ptx"] == modules[-1].ptx


def test_an_export_with_a_budget_is_what_a_call_turns_to_when_its_history_overflows():
    def relaxed(x, steps):
        for _ in range(steps):
            x = np.sin(x)
        return np.sum(x)

    compiled = unspool.value_and_grad(relaxed, memory=2**15, device="cuda")
    wanted, files = compiled(X, 12), compiled.export(X, 12, target="ptx")
    assert_holds_what_is_loaded(files)
    run = Reader(files)
    assert run.manifest["checkpointed"]
    expect("results", tuple(run(X, 12)), wanted, 1e-12)


def leaves(value):
    children = parts(value)
    return [value] if children is None else [leaf for child in children for leaf in leaves(child)]


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in SLOW)]
)
def test_a_reader_of_the_manual_gets_the_gradient(name):
    case = CASES[name]
    compiled = unspool.value_and_grad(case.function, wrt=case.wrt, device="cuda")
    first, second = (case.args(np.random.default_rng(0)) for _ in range(2))
    wanted, files = compiled(*second), compiled.export(*first, target="ptx")
    assert_holds_what_is_loaded(files, "v2_" * ("v2_manifest.json" in files))
    run = Reader(files)
    assert run.manifest["version"] == 1 + (name in WITH_STACKS)
    expect("results", tuple(run(*leaves(first))), wanted, 1e-9)


@pytest.mark.exhaustive
def test_a_reader_of_version_1_runs_the_methods_for_large_arrays():
    def mixed(a, keys):
        count, ranks = np.zeros(7, np.int64), np.zeros(len(keys))
        for i in parallel(len(keys)):
            ranks[i] = count[keys[i]]
            count[keys[i]] += 1
        solved = np.linalg.solve(a @ a.T + np.eye(len(a)), a).ravel()
        spectrum = np.fft.fft(np.cumsum(np.sort(solved)) * ranks)
        return np.sum(np.abs(spectrum[:9]))

    rng = np.random.default_rng(0)
    arguments = rng.random((20, 20)), rng.integers(7, size=400)
    compiled = unspool.value_and_grad(mixed, device="cuda")
    wanted, names = launched_by(compiled, *arguments)
    files = compiled.export(*arguments, target="ptx")
    assert_holds_what_is_loaded(files)
    run = Reader(files)
    expect("results", tuple(run(*arguments)), wanted, 1e-9)
    assert run.manifest["version"] == 1 and set(names) <= set(run.launched)
    assert wanted[0] == pytest.approx(mixed(*arguments))


def assert_both_versions_run(function, *arguments):
    compiled, wanted = unspool.jit(function, device="cuda"), function(*arguments)
    np.testing.assert_allclose(compiled(*arguments), wanted)
    files = compiled.export(*arguments, target="ptx")
    assert_holds_what_is_loaded(files, "v2_")
    for version, prefix in enumerate(("", "v2_"), 1):
        run = Reader(files, prefix)
        assert run.manifest["version"] == version
        np.testing.assert_allclose(run(*arguments)[0], wanted)


def test_a_clock_asks_no_float_arithmetic_of_a_reader_of_version_1():
    def until(u, end, dt):
        u, t = u.copy(), 0.0
        while t < end:
            u += dt * np.sin(u + t)
            t += dt
        return u

    assert_both_versions_run(until, np.linspace(0, 1, 9), 0.55, 0.1)


def test_what_can_be_unrolled_asks_no_stack_of_a_reader_of_version_1():
    def branching(x, depth):
        return x if depth < 2 else branching(0.5 * x, depth - 1) + branching(x, depth - 2)

    def listed(x):
        out = np.empty(len(x))
        for i in parallel(len(x)):
            terms = [branching(x[i], 9)]
            for k in range(40):
                terms.append(terms[-1] * x[i] + k)
            out[i] = sum(terms)
        return out

    assert_both_versions_run(listed, np.linspace(0, 1, 5))


def test_complex_numbers_are_pairs_on_a_last_axis():
    z = np.array([1 + 2j, 3 - 1j])
    files = unspool.jit(lambda z: z * z).export(z, target="ptx")
    (pairs,) = Reader(files)(z.view(float).reshape(-1, 2))
    np.testing.assert_allclose(pairs @ [1, 1j], z * z)
