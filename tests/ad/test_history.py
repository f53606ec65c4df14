"""What reverse mode saves, measured in bytes on the interpreter, and what a budget does to it."""

import math

import numpy as np
import pytest
from support.history import assert_is_the_slope, exhaustive, measure

from unspool import parallel


def swapped_stencil(x, steps):
    u, other = x.copy(), x.copy()
    for _ in range(steps):
        for i in parallel(1, len(u) - 1):
            other[i] = u[i] + x[i] * (u[i - 1] - 2.0 * u[i] + u[i + 1])
        u, other = other, u
    return u[3] * u[4]


def filled_rows(x, steps):
    u = np.ones((steps + 1, len(x)))
    for t in range(steps):
        for i in parallel(len(x)):
            pull = 0.0
            for j in range(len(x)):
                pull += u[t, j] * u[t, i - j]
            u[t + 1, i] = math.tanh(x[i] * pull)
    return u


def rows_of_one_array(x, steps):
    u = filled_rows(x, steps)
    u *= 2.0  # So the rows do not last.
    return u[steps, 0]


def fresh_array_each_step(x, steps):
    for _ in range(steps):
        x = x + 0.01 * np.cos(x)
    return x[0] * x[1]


def plain_sum(x, steps):
    total = 0.0
    for k in range(steps):
        total += math.exp(x[k % 4] * x[0])
    return 2.0 * total


def counted(x, steps):
    v = x[0]
    for _ in range(steps):
        v += 0.01 * math.sin(v * x[1])
    return v


def uncounted(x, steps):
    v = x[0]
    while steps > 0:
        v += 0.01 * math.sin(v * x[1])
        steps -= 1
    return v


def in_place_in_a_kernel(x, steps):
    for i in parallel(2):
        for _ in range(steps):
            x[i] += 0.01 * math.sin(x[i])
    return x[0] * x[1]


def rows_in_place_in_a_kernel(x, steps):
    u = np.outer(x[:3], x[: 3 + steps % 2])
    for i in parallel(4):
        if i < 2:
            for t in range(steps):
                k = t % u.shape[1]
                u[i + 1, k] += 0.01 * math.sin(u[i + 1, k - 1] * x[i])
    return np.sum(u * u)


def rows_at_each_time_step(x, steps):
    u = np.ones((3, 2, 3 + len(x) % 2))
    for t in range(2):
        for i in parallel(2):
            for s in range(steps):
                k = s % u.shape[2]
                u[t + 1, i, k] += 0.01 * math.sin(u[t + 1, i, k - 1] * x[i] + u[t, i, k])
    return np.sum(u * u)


def sweeps_in_place(x, steps):
    for _ in range(steps):
        for i in range(1, len(x)):
            x[i] = math.sin(x[i] * x[i - 1] + 1.0)
    return x[-1]


X = np.linspace(0.1, 0.4, 16)


@pytest.mark.parametrize("function", [swapped_stencil, rows_of_one_array])
def test_a_time_step_saves_about_one_grid(function):
    steps = 12
    assert steps * X.nbytes * 0.8 < measure(function, X, steps)[1].peak < steps * X.nbytes * 2.5


def test_a_plain_sum_needs_no_history():
    assert measure(plain_sum, X, 100)[1].peak == 0


@pytest.mark.parametrize(
    ("function", "steps", "memory"),
    [
        (swapped_stencil, 100, 6000),
        (fresh_array_each_step, 60, 6000),
        (sweeps_in_place, 40, 4000),
        (counted, 600, 1000),
        (uncounted, 600, 1000),
        (in_place_in_a_kernel, 600, 1000),
        (rows_in_place_in_a_kernel, 600, 1000),
    ],
)
def test_checkpoints_keep_to_the_budget_and_change_no_gradient(function, steps, memory):
    wanted, unbounded = measure(function, X, steps)
    gradient, bounded = measure(function, X, steps, memory)
    assert bounded.peak <= memory < unbounded.peak / 2
    np.testing.assert_allclose(gradient, wanted, rtol=1e-12)


def test_rows_that_are_reworked_at_each_time_step_keep_to_the_budget():
    for steps in (30, 300):
        gradient, meter = measure(rows_at_each_time_step, X, steps, memory=2000)
        assert meter.peak <= 2000
    assert_is_the_slope(gradient, rows_at_each_time_step, X, 300)


def one_pass_over_each_row(x, steps):
    u = np.outer(x[:2], x)
    for i in parallel(2):
        for s in range(steps):
            u[i, s * 7 % len(x)] = math.sin(u[i, s * 3 % len(x)])
    return np.sum(u * u)


def test_a_row_is_not_checkpointed_where_its_tape_is_smaller():
    for length in (20, 200):
        x = np.linspace(0.1, 0.9, length)
        assert measure(one_pass_over_each_row, x, length, memory=1)[1].peak <= 2 * x.nbytes


def a_window_of_each_row(x, steps):
    u = np.outer(x[:2], x)
    for t in range(steps):
        for i in parallel(2):
            s = 0
            while s < 9 + u[i, t]:
                k = t + min(s, 2)
                u[i, k + 1] += 0.1 * math.sin(u[i, k])
                s += 1
    return np.sum(u * u)


def a_few_places_of_each_row(x, steps):
    u = np.outer(x[:3], x)
    for t in range(steps):
        for i in parallel(2):
            for s in range(2 + t % 2):
                k = (t + s) * 7919 % len(x)
                u[i, k] += 0.1 * math.sin(u[i, k - 1])
    return np.sum(u * u)


@pytest.mark.exhaustive
@pytest.mark.parametrize("function", [a_window_of_each_row, a_few_places_of_each_row])
def test_a_launch_that_reworks_little_of_a_long_row_does_not_copy_it(function):
    x = np.sin(np.arange(1.0, 601.0))
    (gradient, few), (_, more) = (measure(function, x, n, memory=10**7) for n in (22, 42))
    assert_is_the_slope(gradient, function, x, 22)
    assert (more.stores - few.stores) / 20 < len(x) / 2


def test_the_least_history_is_logarithmic_and_costs_few_sweeps():
    _, meter = measure(counted, X, 1024, memory=1)
    assert meter.peak <= 12 * 16
    assert 1024 < meter.sines <= 6 * 1024


def delay_equation(x, steps):
    y = np.zeros((steps + 3, len(x)))
    y[:3] = x
    for t in range(3, steps + 3):
        for i in parallel(len(x)):
            for k in range(1, min(len(x), 4)):
                y[t, i] += math.sin(y[t - k, i]) * x[k]
            y[t, i] *= 0.9
    return y.sum()


def block_filter(x, steps):
    y = np.ones(4 * steps + 8 + len(x))
    for start in range(len(x), len(x) + 4 * steps, 4):
        for i in parallel(4):
            total = y[start + i]
            for k in range(len(x)):
                total += x[k] * y[start - 1 - k]
            y[start + i] = math.tanh(total)
    return y.sum()


def recorded_series(x, steps):
    y, a = np.zeros(steps + 1), 0.1
    for t in range(1, steps + 1):
        for k in range(3):
            a = math.sin(a * x[k] + y[t - 1]) + 0.1
        y[t] += a
    return y.sum()


def all_pairs(x, steps):
    u = x.copy()
    for _ in range(steps):
        pull = np.zeros(len(u))
        for i, j in parallel((len(u), len(u))):
            pull[i] += math.sin(u[j] - u[i])
        u += 0.01 * pull
    return u @ u


def closest_pair(x, steps):
    least = 9.0
    for i, j in parallel((len(x), len(x) - 1)):
        least = min(least, (x[i] - 1.3 * x[j] + 0.1) ** 2)
    return least * steps


@pytest.mark.parametrize("function", [delay_equation, block_filter])
def test_a_loop_saves_only_the_range_that_it_reads(function):
    x = np.linspace(-0.4, 0.5, 5)
    (_, short), (gradient, long) = (measure(function, x, steps) for steps in (6, 60))
    assert_is_the_slope(gradient, function, x, 60)
    assert long.peak <= 11 * short.peak


def solved_by_levels(x, steps):
    u, columns = x.copy(), np.arange(len(x)) * 7919
    for level in range(1, steps):
        for i in parallel(2):
            row, total = 2 * level + i, 0.0
            for e in range(row - 1 - row % 2, row):
                total += math.sin(u[columns[e] % (2 * level)])
            u[row] += total * u[row]
    return u @ u


def updated_by_batches(x, steps):
    table = np.outer(x, np.arange(1.0, 3 + steps % 2))
    for t in range(steps):
        for i, j in parallel((2, 1)):
            for k in range(2 * table.shape[1]):
                row = int(8.5 * math.sin(t + 2 * i + j) ** 2)
                table[row, k // 2] = math.sin(2.0 * table[row, k // 2])
    return np.sum(table * table)


@pytest.mark.parametrize("function", [solved_by_levels, exhaustive(updated_by_batches)])
def test_a_small_loop_saves_only_the_elements_that_data_makes_it_read(function):
    x = np.sin(np.arange(1.0, 1301.0))
    (gradient, small), (_, large) = (measure(function, x[:n], 4) for n in (260, 1300))
    assert_is_the_slope(gradient, function, x[:260], 4)
    assert large.peak == small.peak
    assert_is_the_slope(measure(function, x[:9], 4)[0], function, x[:9], 4)  # From a plain copy.


def test_rows_that_are_never_overwritten_are_not_saved():
    def last(x, steps):
        return filled_rows(x, steps)[steps, 0]

    x = np.linspace(0.1, 0.3, 4)
    gradient, meter = measure(last, x, 9)
    assert_is_the_slope(gradient, last, x, 9)
    assert meter.peak == 0


def test_a_series_that_is_read_back_is_checkpointed_without_copies_of_it():
    x = np.linspace(0.3, 0.9, 3)
    (_, short), (gradient, long) = (measure(recorded_series, x, n, memory=2000) for n in (60, 600))
    assert_is_the_slope(gradient, recorded_series, x, 600)
    assert max(short.peak, long.peak) <= 2000


def sparse_sweeps(x, steps):
    u = x.copy()
    for _ in range(min(steps, 2)):
        for i in range(len(u)):
            total = 0.0
            for k in range(1 + i % 3):
                for j in range(1 + (i + k) % 2):
                    total = math.sin(total + u[(i + 7 * k + j) % len(u)])
            u[i] = total * x[i]
    return np.sum(u * u)


def walks(x, steps):
    u = x.copy()
    for i in range(steps):
        at, total = i, 0.0
        while at % 4 or (i == 9 and at > -len(u) // 2):  # One walk is long enough for checkpoints.
            total = math.sin(total + u[at])
            at -= 1
        u[i * 7 % len(u)] += total
    return np.sum(u * u)


def walks_in_a_kernel(x, steps):
    total = 0.0
    for _ in parallel(1):
        total += walks(x, steps)
    return total


def substeps(x, steps):
    u = np.ones((steps + 1, 2))
    for t in range(steps):
        for _ in range(1 + t % 2):
            for i in parallel(2):
                u[t + 1, i] = math.sin(u[t + 1, i] * u[t, i] + x[t])
    return u.sum()


def growing_list(x, steps):
    series = [x[0]]
    for t in range(steps):
        for _ in range(t % 3):
            series.append(math.sin(series[-1] + series[t // 2] * x[t]))
    return sum(series)


@pytest.mark.parametrize(
    "function",
    [walks, *map(exhaustive, [sparse_sweeps, walks_in_a_kernel, substeps, growing_list])],
)
def test_a_short_inner_loop_does_not_copy_the_array_that_it_reads(function):
    x = np.sin(np.arange(1.0, 161.0))
    (gradient, few), (_, many) = (measure(function, x[:n], n, memory=1) for n in (16, 160))
    assert_is_the_slope(gradient, function, x[:16], 16)
    assert many.stores <= 20 * few.stores
    assert many.peak <= 25 * few.peak  # The checkpoints grow as the logarithm too.


@pytest.mark.parametrize("function", [all_pairs, closest_pair])
def test_a_loop_over_all_pairs_keeps_nothing_for_each_pair(function):
    x = np.sin(np.arange(40.0))
    (_, few), (gradient, many) = (measure(function, part, 2, memory=2000) for part in (x[:4], x))
    assert_is_the_slope(gradient, function, x, 2)
    assert many.peak <= 11 * few.peak
    assert many.largest <= 40
