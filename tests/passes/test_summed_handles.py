"""A long float32 sum is right to 1e-5 through a view or a choice of arrays that its loop makes."""

import numpy as np
import pytest
from support.shaders import vulkan

from unspool import grad, jit, parallel

STEPS = 3000  # Added one by one, so many tenths are 3e-5 off.
DEVICES = ["cpu", pytest.param("vulkan", marks=pytest.mark.exhaustive)]
TENTHS = np.full(40, 0.1, np.float32)


def on(device):
    if device == "vulkan":
        vulkan()
    return device


def ones(*shape):
    return np.ones(shape, np.float32)


def by_the_result(w, u, x, n):
    s = 0.0
    for _ in range(2 * n):
        v = w if s < 6 * n - 3 else u
        s += 1.5 * np.sum(v * x)
    return s / 1.5


def swapped(w, u, x, n):
    s = 0.0
    for _ in range(2 * n):
        s += np.sum(w * x)
        w, u = u, w
    return s


def with_a_bias(w, u, x, n):
    s, layers = 0.0, [(w[:20], u), (u[:20], w)]
    for t in range(2 * n):
        weight, bias = layers[t % 2]
        s += np.sum(weight * x[:20]) + np.sum(bias[20:] * x[20:])
    return s


def or_a_new_one(w, u, x, n):
    s = 0.0
    for t in range(3 * n):
        v = w if t % 3 == 0 else u if t % 3 == 1 else np.cos(x)
        s += np.sum(v * x)
    return s


def reshaped(w, u, x, n):
    s = 0.0
    for t in range(2 * n):
        s += np.sum((w if t % 2 else u).reshape(4, -1) * x[0])
    return s


def as_first_states(w, u, x, n):
    s = 0.0
    for k in range(2 * n):
        state = w if k % 2 else u
        for _ in range(k % 3):
            state = state * np.cos(0 * state)
        s += np.sum(state * x)
    return s


def chosen_twice(w, u, x, n):
    s, first = 0.0, w if n < 0 else np.abs(w)
    for t in range(2 * n):
        s += np.sum((first if t % 2 else u) * x)
    return s


def renewed_in_rounds(w, u, x, n):
    s = 0.0
    for _ in range(2):
        w = np.abs(w)
        for t in range(2 * n):
            s += np.sum((w if t % 2 else u) * x)
    return s / 2


LOSSES = [
    by_the_result,
    swapped,
    with_a_bias,
    or_a_new_one,
    reshaped,
    as_first_states,
    chosen_twice,
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("loss", LOSSES)
def test_the_gradients_of_arrays_that_a_loop_chooses_between(loss, device):
    slopes = grad(loss, wrt=("w", "u"), device=on(device))(ones(40), ones(40), TENTHS, STEPS)
    np.testing.assert_allclose(slopes, np.full((2, 40), 0.1 * STEPS), rtol=1e-5)


@pytest.mark.parametrize("memory", [None, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_the_gradient_of_a_chosen_array_that_an_outer_loop_renews(memory):
    compiled = grad(renewed_in_rounds, wrt=("w", "u"), memory=memory)
    np.testing.assert_allclose(compiled(ones(40), ones(40), TENTHS, 30_000), 3000, rtol=1e-5)


def test_an_array_from_an_earlier_trip_is_not_taken_for_the_latest():
    def staggered(x, rounds, n):
        kept, s = np.zeros_like(x), 0.0
        for _ in range(rounds):
            new = np.zeros_like(x)
            for t in range(n):
                target = kept if t % 3 else new
                target += x
            s = 2 * s + np.sum(kept) - np.sum(new)
            kept = new
        return s

    compiled = jit(staggered)
    assert compiled(ones(40), 4, 30) == staggered(ones(40), 4, 30)
    expected = staggered(TENTHS.astype(float), 3, 2 * STEPS)
    assert compiled(TENTHS, 3, 2 * STEPS) == pytest.approx(expected, rel=1e-5)


def through_views(w, picks, widths):
    s = 0.0
    for i in parallel(len(picks)):
        s += 0.1 * w.reshape(-1, widths[i])[picks[i], 0]
    return s


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_a_hot_entry_of_a_view_that_each_iteration_makes(device):
    picks, widths = np.ones(100_000, int), np.tile([4, 8], 50_000)
    slopes = grad(through_views, device=on(device))(ones(1000, 1000), picks, widths)
    np.testing.assert_allclose(slopes[0, [4, 8]], 5000, rtol=1e-5)
    assert np.count_nonzero(slopes) == 2


def test_views_of_other_lengths_in_neighbouring_iterations_and_trips():
    def in_turn(w, picks, widths):
        s = 0.0
        for i in range(len(picks)):
            s += np.exp(np.sin(w.reshape(-1, widths[i])[picks[i], 0]))
        return s

    arguments = np.arange(240.0), np.arange(50) % 7, np.arange(50) % 6 + 1
    for function in (through_views, in_turn):
        assert jit(function)(*arguments) == pytest.approx(function(*arguments), rel=1e-12)
