"""A budget changes the time of a derivative, and nothing else."""

import math
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from unspool import grad, jit, parallel, value_and_grad
from unspool.ir.notes import Recording

START = np.linspace(0.1, 1.0, 64)


def relax(x, steps):
    for _ in range(steps):
        for i in parallel(len(x)):
            x[i] = x[i] + 0.01 * math.sin(x[i])
    return np.sum(x)


def exact(steps):
    x, slope = START.copy(), 1.0
    for _ in range(steps):
        x, slope = x + 0.01 * np.sin(x), slope * (1 + 0.01 * np.cos(x))
    return x, slope


def test_outgrowing_the_budget_changes_neither_gradient_nor_arguments():
    f = grad(relax, memory=8192)
    for steps in (3, 200, 200, 3):
        x = START.copy()
        gradient = f(x, steps)
        assert_allclose((x, gradient), exact(steps), rtol=1e-12)


def test_outgrowing_the_budget_does_not_print_twice(capsys):
    def noisy(x, steps):
        print("steps", steps)
        return relax(x, steps)

    value_and_grad(noisy, memory=8192)(START.copy(), 200)
    assert capsys.readouterr().out == "steps 200\n"


def history_bytes(text):
    return int(re.search(r"history: (\d+) bytes", text)[1])


def test_explain_measures_the_history_and_leaves_the_arguments_alone():
    f, x = grad(relax), START.copy()
    short, long = (history_bytes(f.explain(x, steps)) for steps in (100, 1000))
    assert 100 * x.nbytes <= short <= 200 * x.nbytes
    assert 9 * short < long < 11 * short
    assert_array_equal(x, START)


def test_explain_says_when_it_checkpoints():
    text = grad(relax, memory=2**15).explain(START.copy(), 1000)
    assert Recording.CHECKPOINTED.value in text
    assert history_bytes(text) <= 2**15


def busy_at_first(x, steps):
    u, level = x.copy(), 0.1
    for t in range(steps):
        if t < steps // 8:
            u += 0.001 * np.sin(u * level)
        level = 0.9 * math.sin(level + u[t % len(u)])
    return level + u @ u


def busy_at_first_in_a_kernel(x, steps):
    total = 0.0
    for i in parallel(5):
        level = x[i]
        for t in range(steps // (1 + i % 2)):
            if t < steps // 8:
                for k in range(8):
                    level += 0.001 * math.sin(level * math.tanh(level + x[k]))
            level += 0.001 * x[i]
        total += level
    return total


def test_the_budget_holds_where_late_trips_tape_little():
    x, budget = np.linspace(0.1, 0.9, 50), 2**14
    f = grad(busy_at_first, memory=budget)
    assert max(history_bytes(f.explain(x, steps)) for steps in (8000, 80_000)) <= budget


def busier_and_busier(x, steps):
    u, level = x.copy(), 0.2
    for t in range(steps):
        if t < steps // 3 and t * t % (steps // 3) < t:
            u = u + 0.001 * np.sin(u * level)
        level = math.sin(level + u[t % len(u)])
    return level + u @ u


@pytest.mark.exhaustive
@pytest.mark.parametrize("copies", [0, 32, 64, 256])
def test_history_is_within_the_budget_or_a_logarithmic_number_of_copies(copies):
    x = np.linspace(0.1, 0.9, 256)
    f = grad(busier_and_busier, memory=max(copies * x.nbytes, 1))
    for steps in (8000, 80_000):
        assert history_bytes(f.explain(x, steps)) <= max(copies, 3 * math.log2(steps)) * x.nbytes


@pytest.mark.exhaustive
@pytest.mark.parametrize("function", [busy_at_first, busy_at_first_in_a_kernel])
def test_a_stretch_that_ends_early_changes_no_gradient(function):
    x = np.linspace(0.1, 0.9, 50)
    assert_allclose(grad(function, memory=4000)(x, 8000), grad(function)(x, 8000), rtol=1e-10)


def test_explain_goes_by_source_line():
    text = jit(relax).explain(START.copy(), 1)
    assert history_bytes(text) == 0
    assert re.search(r"test_history\.py:\d+: for i in parallel\(len\(x\)\):\n    \w", text)


def test_an_infinite_slope_under_a_zero_gradient_changes_nothing():
    def roots(x, w):
        total = 0.0
        for i in parallel(len(x)):
            for j in range(len(x)):
                total += w[j] * math.sqrt(x[i] * w[j])
        return total

    f, w = grad(roots), np.linspace(0, 1, len(START))
    for weights in (w + 1, w, w):
        assert_allclose(f(START, weights), 0.5 * np.sum(weights**1.5) / np.sqrt(START))
    assert history_bytes(f.explain(START, w)) == 0
