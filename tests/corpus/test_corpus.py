"""Every acceptance program agrees with CPython: values, side effects and derivatives."""

from types import SimpleNamespace

import pytest
from check import check
from corpus import load, without_libraries

CASES = load()
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def slow_if_tested_elsewhere(case):
    is_slow = case.tier == "library" or case.function.__module__.endswith(
        ("whole_arrays", "wider_python")
    )
    return pytest.param(case, id=case.name, marks=pytest.mark.exhaustive if is_slow else ())


@pytest.mark.parametrize("case", list(map(slow_if_tested_elsewhere, CASES)))
def test_the_cpu_gives_right_first_and_second_derivatives(case):
    check(case, SimpleNamespace(seed=0, device="cpu", memory=None, order=2))


def slow_unless_about_history(case):
    topics = ("founding", "history")
    is_quick = case.function.__module__.endswith(topics)
    return pytest.param(case, id=case.name, marks=() if is_quick else pytest.mark.exhaustive)


@pytest.mark.parametrize("case", list(map(slow_unless_about_history, without_libraries())))
def test_the_least_memory_gives_the_same_derivatives(case):
    check(case, SimpleNamespace(seed=1, device="cpu", memory=1, order=2))
