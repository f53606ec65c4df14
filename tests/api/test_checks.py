"""`check_grad` and `check_races` find what is wrong, say where, and pass what is right."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.diagnostics import Diagnostic, Refusal, code_in

from unspool import CheckError, check_grad, check_races, custom_gradient, grad, parallel


def smooth(x, gain):
    total = 0.0
    for i in parallel(1, len(x)):
        total += math.tanh(gain * (x[i] - x[i - 1])) ** 2 + math.log(x[i])
    return total


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("count", [7, 20_000])
def test_a_right_gradient_passes_at_every_element(dtype, count):
    x = np.random.default_rng(0).uniform(0.01, 1, count).astype(dtype)
    report = check_grad(smooth, wrt=("x", "gain"))(x, 2.0)
    assert (report.elements, report.kinks, report.unchecked) == (count + 1, [], 0)


@custom_gradient(lambda v, result, g: g * 2 * v * (1.01 if v > 5 else 1.0))
def flawed_square(v):
    return v * v


def flawed(m):
    total = 0.0
    for i, j in parallel(m.shape):
        total += flawed_square(m[i, j])
    return total


@pytest.mark.parametrize("rows", [3, 5000])
def test_one_wrong_element_is_named(rows):
    m = np.random.default_rng(0).random((rows, 6))
    m[rows - 2, 4] = 6.0
    with Refusal(CheckError, f"`m[{rows - 2}, 4]`", 12.12, 12, hint="`custom_gradient`"):
        check_grad(flawed)(m)


def rough(x):
    return abs(x[0]) + max(x[1], 1.0) + math.floor(x[2]) + x[3] ** 2 + abs(x[4])


def test_kinks_and_jumps_are_reported_and_not_blamed():
    report = check_grad(rough)(np.array([0.0, 1.0, 2.0, 0.0, 1e-9]))
    assert [kink.split("`")[1] for kink in report.kinks] == ["x[0]", "x[1]", "x[2]"]
    assert report.elements == 2
    Diagnostic(report.kinks[0]).assert_shows("`x[0]`", -1, 1)
    assert report.kinks[0] in str(report)


def test_a_branch_that_hides_the_slope_is_a_wrong_derivative():
    with Refusal(CheckError, "`x`", 0, 3):
        check_grad(lambda x: 0.0 if x == 0 else 3 * x)(0.0)


def spread(x):
    lengths = np.zeros(len(x))
    for i in parallel(len(x)):
        unused = math.log(x[i] - 10.0)
        lengths[i] = math.cbrt(x[i] * x[i])
        if x[i] > 20.0:
            lengths[i] = unused
    total = 0.0
    for i in parallel(len(x)):
        total += 2.0 * lengths[i]
    return total


def test_a_gradient_that_is_not_finite_is_traced_to_its_line():
    with Refusal(CheckError, "`x[1]`", "nan", at="= math.cbrt(x[i] * x[i])"):
        check_grad(spread)(np.array([1.0, 0.0, 2.0]))


def test_a_nan_in_the_forward_sweep_is_traced_to_where_it_began():
    def drift(x):
        v = x[0]
        for _ in range(3):
            v = math.acos(v)
            v = v * v
        return v

    with pytest.raises(CheckError, match=r"v = math\.acos\(v\)"):
        check_grad(drift)(np.array([0.1]))


def test_a_nan_among_the_arguments_is_named_as_such():
    with Refusal(CheckError, "`x[0]`", "nan", at="x[0] * x[1]") as caught:
        check_grad(lambda x: x[0] * x[1])(np.array([1.0, np.nan]))
    assert code_in(Diagnostic(caught.value).hint) == ["if"]  # Not the cure for a singular point.


@check_races
def scatter(x, idx, out):
    for i in parallel(2, len(x)):
        out[idx[i]] = x[i]
    return out


def test_a_race_names_the_element_and_the_users_iterations():
    count = 200_000
    x, idx, out = np.arange(float(count)), np.arange(count)[::-1].copy(), np.zeros(count)
    assert scatter(x, idx, out) is out
    assert_array_equal(out[:-2], x[:1:-1])
    idx[150_000] = idx[7]
    with Refusal(CheckError, 7, 150_000, f"`out[{count - 8}]`"):
        scatter(x, idx, out)


def test_a_race_names_both_lines():
    def chase(a, b, idx, steps):
        for _ in range(steps):
            for i in parallel(len(a)):
                seen = b[idx[i]]
                b[i] += seen + a[i]
            a, b = b, a

    check_races(chase)(np.ones(3), np.ones(3), np.arange(3), 3)
    with Refusal(CheckError, 0, 2, "`b[2]`", 2, at=["b[i] += seen", "seen = b[idx[i]]"]):
        check_races(chase)(np.ones(3), np.ones(3), np.array([2, 1, 2]), 3)


def test_additions_to_one_element_are_no_race():
    def histogram(idx):
        counts = np.zeros(2)
        for i in parallel(len(idx)):
            counts[idx[i]] += 1.0
        return counts

    assert_array_equal(check_races(histogram)(np.array([0, 1, 1])), [1, 2])


def test_races_in_a_nested_loop_are_found():
    def rows(idx, out):
        for i in parallel(len(idx)):
            for j in parallel(1, idx.shape[1]):
                out[i, idx[i, j]] = 1.0

    check_races(rows)(np.array([[0, 0, 1], [0, 1, 0]]), np.zeros((2, 2)))
    with Refusal(CheckError, (1, 1), (1, 2), "`out[1, 0]`"):
        check_races(rows)(np.array([[0, 0, 1], [0, 0, 0]]), np.zeros((2, 2)))


def test_a_derivative_of_a_checked_function_is_checked_too():
    def total(x, idx):
        return np.sum(scatter(x, idx, np.zeros(4)))

    f = grad(check_races(total))
    assert_array_equal(f(np.ones(4), np.arange(4)), [0, 0, 1, 1])
    with pytest.raises(CheckError):
        f(np.ones(4), np.zeros(4, int))


def logistic(rate):
    state = 0.3
    for _ in range(40):
        state = rate * state * (1 - state)
    return state


SPREAD = np.random.default_rng(0).random(40) + 0.5


@pytest.mark.parametrize(
    ("function", "at"),
    [
        (lambda x: np.sum(np.sin(1e4 * x)), SPREAD),
        (lambda x: np.sum(np.sin(1e6 * x)), SPREAD),
        (lambda x: (1e8 + np.sum(x * x)) - 1e8, SPREAD),
        (logistic, 3.9),
    ],
)
def test_a_steep_or_noisy_function_is_not_blamed(function, at):
    check_grad(function)(at)
