"""A loop that appends to a list keeps to the budget, as one that fills an array does."""

import math
from typing import NamedTuple

import numpy as np
import pytest
from support.history import assert_is_the_slope, exhaustive, measure

import unspool

X = np.array([0.3, 0.5, 0.7, 0.9, 0.2, 0.1, 0.4, 0.6, 0.8])


class Sample(NamedTuple):
    step: int
    value: float
    point: np.ndarray


def step(v, x):
    return v + 0.01 * math.sin(v * x[1] + math.cos(v * x[2]))


def numbers(x, steps):
    v, trace = x[0], []
    for _ in range(steps):
        v = step(v, x)
        trace.append(v)
    return np.sum(np.array(trace) ** 2)


def numbers_that_are_read_back(x, steps):
    trace = [x[0], x[3]]
    for t in range(steps):
        trace.append(0.7 * step(trace[-1], x) + 0.3 * trace[t // 2] * x[2])
    return sum(trace)


def states(x, steps):
    trace = [x.copy()]
    for _ in range(steps):
        trace.append(trace[-1] + 0.01 * np.sin(trace[-1] * x))
    return np.sum(np.stack(trace) ** 2)


def copies_of_one_state(x, steps):
    u, trace = x.copy(), []
    for _ in range(steps):
        u += 0.01 * np.sin(u * x)
        trace.append(u.copy())
    return np.sum(np.array(trace) ** 2)


def records_of_some_steps(x, steps):
    v, trace = x[0], []
    while steps > 0:
        v, steps = step(v, x), steps - 1
        if steps % 3:
            trace.append(Sample(steps, v, np.array([v * v, x[3]])))
    return sum(each.value * each.point[0] / (1 + each.step) + each.point[1] for each in trace)


def tuples_from_nested_loops(x, steps):
    v, trace = x[0], [(x[3], x[2])]
    for t in range(steps):
        for _ in range(t % 3):
            v = step(v, x) + 0.01 * trace[-1][1]
            trace.append((v, math.sin(v)))
    return sum(a * b for a, b in trace)


def two_phases(x, steps):
    trace, energies = [x[0]], []
    for _ in range(steps // 2):
        trace.append(step(trace[-1], x))
    for _ in range(steps - steps // 2):
        trace.append(step(trace[-1] * 0.99, x))
        energies.append(trace[-1] ** 2)
    return sum(trace) + sum(energies)


@pytest.mark.parametrize(
    "function",
    [
        *(numbers, numbers_that_are_read_back, states, records_of_some_steps),
        *map(exhaustive, [copies_of_one_state, tuples_from_nested_loops, two_phases]),
    ],
)
def test_no_checkpoint_copies_a_list_that_only_grows(function):
    (_, few), (gradient, many) = (measure(function, X, n, memory=2000) for n in (20, 200))
    assert_is_the_slope(gradient, function, X, 200)
    assert max(few.peak, many.peak) <= 2000
    assert many.stores <= 15 * few.stores


def a_list_for_each_run(x, steps):
    v = x[0]
    for _ in range(2 + steps % 2):
        trace = [v]
        for _ in range(steps):
            trace.append(step(trace[-1], x))
        v = np.mean(np.array(trace))
    return v


def popped(x, steps):
    trace = [x[0]]
    for t in range(steps):
        last = trace.pop() if t % 3 == 2 else trace[-1]
        trace.append(math.sin(last * x[3]) + x[2])
    return sum(trace)


def replaced(x, steps):
    trace = [x[0]]
    for t in range(steps):
        trace.append(step(trace[-1] * trace[t // 2], x))
        trace[t // 2] = math.cos(trace[t // 2])
    return sum(trace)


def cleared(x, steps):
    v, trace = x[0], []
    for t in range(steps):
        if t % 19 == 18:
            trace.clear()
        trace.append(step(v, x))
        v = trace[-1] * trace[len(trace) // 2] + 0.2
    return v + sum(trace)


def turned_round(x, steps):
    trace = [x[0]]
    for t in range(steps):
        trace.append(math.cos(trace[-1] * trace[t // 2]))
        trace.reverse()
    return sum(trace)


def written_through_an_item(x, steps):
    trace = [x.copy()]
    for _ in range(steps):
        trace.append(np.cos(trace[-1] * x))
        trace[-2][0] = 2.0
    return np.sum(np.stack(trace) ** 2)


def with_an_item_kept(x, steps):
    trace = [x * 2.0]
    first = trace[0]
    for _ in range(steps):
        trace.append(np.cos(trace[-1] * first))
    return np.sum(np.stack(trace) ** 2)


def scaled_afterwards(x, steps):
    trace = [x[0]]
    for _ in range(steps):
        trace.append(step(trace[-1], x))
    values = np.array(trace)
    values *= values
    return values.sum()


@pytest.mark.parametrize(
    "function",
    [
        *(popped, replaced, written_through_an_item),
        *map(exhaustive, [cleared, turned_round]),
        *map(exhaustive, [a_list_for_each_run, with_an_item_kept, scaled_afterwards]),
    ],
)
def test_checkpoints_are_right_whatever_else_happens_to_the_list(function):
    assert_is_the_slope(measure(function, X, 40, memory=1)[0], function, X, 40)


@pytest.mark.exhaustive
@pytest.mark.parametrize("function", [states, tuples_from_nested_loops])
def test_a_compiled_second_derivative_is_the_same_from_checkpoints(function):
    products = [unspool.hvp(function, memory=memory) for memory in (None, 1)]
    for steps in (100, 3, 0):
        wanted, found = (product(X, steps, tangents=X[::-1]) for product in products)
        np.testing.assert_allclose(found, wanted, rtol=1e-10)
