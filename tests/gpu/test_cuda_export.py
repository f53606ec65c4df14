"""Exported PTX is the code that runs, and the manual's page is enough to run it."""

import json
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


def entries(ptx):
    return dict(re.findall(r"\.entry (\w+)(.*?)\n\}\n", ptx, re.S))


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


X, Y = np.linspace(0, 1, 500), np.linspace(1, 3, 600)


@pytest.mark.parametrize(
    ("function", "unusual"), [(shifted, (X, Y, -3)), (roots, (X, Y - 1, 1))], ids=["index", "slope"]
)
def test_an_export_launches_exactly_what_a_call_does(function, unusual):
    compiled = unspool.value_and_grad(function, wrt="y", device="cuda")
    wanted, names = launched_by(compiled, X, Y, 3)
    running = entries(modules[-1].ptx)
    files = compiled.export(X[:9], Y[:9], 0, target="ptx")
    exported, run = entries(files["kernels.ptx"]), Reader(files)
    assert run.manifest["version"] == 1
    names += ["finite_slopes"] * (function is roots)
    own = {name: text for name, text in exported.items() if not name.endswith("_general")}
    assert own | {"finite_slopes": ""} == running | {"finite_slopes": ""}
    expect("results", tuple(run(X, Y, 3)), wanted, 1e-12)
    assert run.launched == names

    # Where a call compiles another variant, the export has one ready.
    wanted, _ = launched_by(compiled, *unusual)
    assert np.isfinite(wanted[1]).all() and entries(modules[-1].ptx) != running
    expect("results", tuple(run(*unusual)), wanted, 1e-12)
    assert run.launched[-1].endswith("_general")
    with pytest.raises(FailedSite, match="IndexError"):
        run(X, Y, 102)


def leaves(value):
    children = parts(value)
    return [value] if children is None else [leaf for child in children for leaf in leaves(child)]


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in SLOW)]
)
def test_a_reader_of_the_manual_gets_the_gradient(name):
    case = CASES[name]
    compiled = unspool.value_and_grad(case.function, wrt=case.wrt)
    first, second = (case.args(np.random.default_rng(0)) for _ in range(2))
    run = Reader(compiled.export(*first, target="ptx"))
    assert run.manifest["version"] == 1 + (name in WITH_STACKS)
    expect("results", tuple(run(*leaves(first))), compiled(*second), 1e-9)


def test_a_clock_asks_no_float_arithmetic_of_a_reader():
    def until(u, end, dt):
        u, t = u.copy(), 0.0
        while t < end:
            u += dt * np.sin(u + t)
            t += dt
        return u

    arguments = np.linspace(0, 1, 9), 0.55, 0.1
    ptx, wgsl = (unspool.jit(until).export(*arguments, target=name) for name in ("ptx", "wgsl"))
    for files in ptx, wgsl:
        manifest = json.loads(files["manifest.json"])
        assert manifest["version"] == 1
        kinds = {manifest["variables"][name]["type"] for name in applied(manifest["host"])}
        assert not any(kind.startswith("float") for kind in kinds)
    np.testing.assert_allclose(Reader(ptx)(*arguments)[0], until(*arguments))


def test_what_can_be_unrolled_asks_no_stack_of_a_reader():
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

    x = np.linspace(0, 1, 5)
    run = Reader(unspool.jit(listed).export(x, target="ptx"))
    assert run.manifest["version"] == 1
    np.testing.assert_allclose(run(x)[0], listed(x))


def applied(block):
    for step in block["steps"]:
        if step["op"] == "apply":
            yield from step["operands"] + step["results"]
        for inner in step.keys() & {"then", "else", "body"}:
            yield from applied(step[inner])


def test_complex_numbers_are_pairs_on_a_last_axis():
    z = np.array([1 + 2j, 3 - 1j])
    files = unspool.jit(lambda z: z * z).export(z, target="ptx")
    (pairs,) = Reader(files)(z.view(float).reshape(-1, 2))
    np.testing.assert_allclose(pairs @ [1, 1j], z * z)
