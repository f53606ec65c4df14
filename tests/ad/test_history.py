"""What reverse mode saves, measured in bytes on the interpreter, and what a budget does to it."""

import math

import numpy as np
import pytest

from unspool import ad, frontend, parallel, passes
from unspool.backends.interpreter import Interpreter
from unspool.ir import ops
from unspool.ir.types import F64, I64, Array
from unspool.structure import Leaf


class Meter(Interpreter):
    peak = sines = 0

    def hold(self, size):
        super().hold(size)
        self.peak = max(self.peak, self.history)

    def execute(self, op, operands):
        self.sines += getattr(op, "primitive", None) is ops.sin
        return super().execute(op, operands)


def measure(function, x, steps, memory=None):
    """The gradient for `x`, and the meter that watched it being taken."""
    parameters = {"x": Leaf(Array(F64, (None,))), "steps": Leaf(I64, weak=True)}
    traced = frontend.trace(function, parameters, [x.shape, ()], F64).function
    gradient = passes.finish(ad.gradient(passes.optimize(traced), [0], 0, memory is not None))
    meter = Meter(memory or 2**40, gradient.checkpointed)
    return meter.block(gradient.body, [x.copy(), np.int64(steps)])[-1], meter


def swapped_stencil(x, steps):
    u, other = x.copy(), x.copy()
    for _ in range(steps):
        for i in parallel(1, len(u) - 1):
            other[i] = u[i] + x[i] * (u[i - 1] - 2.0 * u[i] + u[i + 1])
        u, other = other, u
    return u[3] * u[4]


def rows_of_one_array(x, steps):
    u = np.ones((steps + 1, len(x)))
    for t in range(steps):
        for i in parallel(len(x)):
            pull = 0.0
            for j in range(len(x)):
                pull += u[t, j] * u[t, i - j]
            u[t + 1, i] = math.tanh(x[i] * pull)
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
    ],
)
def test_checkpoints_keep_to_the_budget_and_change_no_gradient(function, steps, memory):
    wanted, unbounded = measure(function, X, steps)
    gradient, bounded = measure(function, X, steps, memory)
    assert bounded.peak <= memory < unbounded.peak / 2
    np.testing.assert_allclose(gradient, wanted, rtol=1e-12)


def test_the_least_history_is_logarithmic_and_costs_few_sweeps():
    _, meter = measure(counted, X, 1024, memory=1)
    assert meter.peak <= 12 * 16
    assert 1024 < meter.sines <= 6 * 1024
