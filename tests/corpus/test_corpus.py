"""Every acceptance program agrees with CPython: values, side effects and derivatives."""

from types import SimpleNamespace

import pytest
from check import check
from corpus import load

CASES = load()
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@each_case
def test_the_cpu_gives_right_first_and_second_derivatives(case):
    check(case, SimpleNamespace(seed=0, device="cpu", memory=None, order=2))


@each_case
def test_the_least_memory_gives_the_same_gradient(case):
    check(case, SimpleNamespace(seed=1, device="cpu", memory=1, order=1))


@pytest.mark.exhaustive
@each_case
def test_the_least_memory_gives_the_same_second_derivatives(case):
    check(case, SimpleNamespace(seed=2, device="cpu", memory=1, order=2))
