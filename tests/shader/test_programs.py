"""Whole programs on Vulkan, on lesser devices, and from exported files."""

import copy
import math
from types import SimpleNamespace

import corpus
import numpy as np
import pytest
from check import check, expect, narrow, rebuild
from support.shaders import vulkan, vulkan_means

import unspool
from unspool import parallel

EVERY_CASE = corpus.load()
CASES = [case for case in EVERY_CASE if case.tier != "library"]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def topic(case):
    return case.function.__module__


FOUNDING = [case for case in CASES if topic(case).endswith("founding")]
ONE_OF_EACH_TOPIC = [*{topic(case): case for case in reversed(CASES)}.values()]
SAMPLE = [*FOUNDING, *(case for case in ONE_OF_EACH_TOPIC if case not in FOUNDING)]


def each(cases, quick):
    marks = [() if case in quick else pytest.mark.exhaustive for case in cases]
    pairs = zip(cases, marks, strict=True)
    return pytest.mark.parametrize("case", [pytest.param(c, marks=m, id=c.name) for c, m in pairs])


@each(EVERY_CASE, quick=FOUNDING)
def test_vulkan_gives_right_first_and_second_derivatives(case):
    vulkan()
    check(case, SimpleNamespace(seed=0, device="vulkan", memory=None, order=2))


# Checkpoints are lowered alike for all GPUs, and CUDA's tests take the other half of the corpus.
@each([*SAMPLE, *(case for case in CASES[::2] if case not in SAMPLE)], quick=FOUNDING[2:4])
def test_the_least_memory_gives_the_same_derivatives_on_vulkan(case):
    vulkan()
    order = 2 if case in FOUNDING else 1
    check(case, SimpleNamespace(seed=1, device="vulkan", memory=1, order=order))


def assert_matches_the_cpu(case, arguments, tolerance):
    results = [
        unspool.value_and_grad(case.function, wrt=case.wrt, device=device)(
            *copy.deepcopy(arguments)
        )
        for device in ("vulkan", "cpu")
    ]
    for what, got, wanted in zip(("value", "gradient"), *results, strict=True):
        expect(what, got, wanted, tolerance)


@pytest.mark.parametrize("target", ["spirv", "hlsl"])
@each(SAMPLE, quick=FOUNDING[-1:])
def test_exported_files_give_right_gradients(case, target, monkeypatch):
    vulkan_means(monkeypatch, target)
    assert_matches_the_cpu(case, case.args(np.random.default_rng(0)), 1e-9)


def in_float32(case):
    """A call is in float32 only if it is given a float32 array, so each gets a spare one."""
    arguments = rebuild(narrow, case.args(np.random.default_rng(0)))
    function = case.function

    def with_array(wanted, spare):
        return function(*wanted)

    return case._replace(function=with_array, wrt="wanted"), (arguments, np.zeros(1, np.float32))


@pytest.mark.parametrize("platform", ["metal", "bare"])
@each(SAMPLE, quick=FOUNDING[-2:])
def test_float32_programs_need_no_optional_feature(case, platform, monkeypatch):
    vulkan_means(monkeypatch, platform, **{"bindings": 8} if platform == "bare" else {})
    assert_matches_the_cpu(*in_float32(case), 1e-4)


def test_a_million_trips_are_reversed_within_a_small_budget():
    def relax(x, trips):
        total = 0.0
        for i in parallel(len(x)):
            state = x[i]
            for _ in range(trips):
                state -= 1e-6 * state * state
            total += state
        return total

    vulkan()
    x = np.linspace(0.5, 2, 8)
    gradient = unspool.grad(relax, device="vulkan", memory=16 << 20)(x, 10**6)
    np.testing.assert_allclose(gradient, unspool.grad(relax)(x, 10**6), rtol=1e-9)
    np.testing.assert_allclose(gradient, 1 / (1 + x) ** 2, rtol=1e-5)  # Of y' = -y * y.


@pytest.mark.parametrize("platform", ["wgsl", "bare"])
@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint16])
def test_neighbours_write_narrow_elements_of_one_word(platform, dtype, monkeypatch):
    def flip(out, source, spare):
        for i in parallel(1, len(out) - 1):
            out[i] = ~source[i]

    vulkan_means(monkeypatch, platform)
    source = np.random.default_rng(0).integers(0, 2 if dtype is np.bool_ else 127, 1001)
    source, spare = source.astype(dtype), np.zeros(0, np.float32)
    got, wanted = source.copy(), source.copy()
    unspool.jit(flip, device="vulkan")(got, source, spare)
    flip(wanted, source, spare)
    np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("same", [False, True])
def test_two_names_may_turn_out_to_be_one_array(same):
    def twice(x, same):
        a, b = x.copy(), x.copy()
        if same:
            b = a
        total = 0.0
        for i in parallel(len(x)):
            before = b[i]
            a[i] = math.sin(before)
            total += b[i] * before
        return total

    vulkan()
    case = corpus.Case("twice", twice, lambda rng: (rng.random(300), same), ("x",), "core")
    check(case, SimpleNamespace(seed=0, device="vulkan", memory=None, order=1))
