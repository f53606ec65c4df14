"""Products under the loops and branches of a kernel become products of all its iterations."""

import numpy as np
import pytest
from support.diagnostics import Refusal
from support.optimizer import numbers
from support.tracing import traced

import unspool
from unspool import parallel, passes
from unspool.frontend.library import products
from unspool.ir import nodes
from unspool.ir.array_ops import Compaction, windows_of
from unspool.ir.core import is_const
from unspool.ir.traverse import walk
from unspool.passes.array_lowering import fission


def recurrent(w, x, steps):
    """It starts from a shared array, and sums as it goes."""
    start, total = np.cos(w[0]), 0.0
    for i in parallel(len(x)):
        h, own = start, 0.1 * i
        for t in range(steps):
            h = np.tanh(w @ h + w.T @ x[i, t])
            own += h[t]
        total += own * h.sum()
    return total


def from_a_view(w, x, steps):
    """The state is first a row of an argument, and has a branch and a loop of its own."""
    for i in parallel(len(x)):
        y, gain = x[i, 0], 1.0
        for t in range(steps):
            if t % 2:
                for _ in range(t):
                    y = np.sin(w @ y)
            gain = np.cos(gain + y[0])
            x[i, t + 1] += gain * y
    return np.sum(x**2)


def swapped(w, x, steps):
    total = 0.0
    for i in parallel(len(x)):
        old, new = x[i, 0].copy(), x[i, 1].copy()
        first = old
        for _ in range(steps):
            old += np.sin(w @ new)
            old, new = new, old
        total += first[0] * new[1] + old.reshape(2, -1)[1, 0]
    return total


def routed(w, x, steps):
    """Some iterations would read out of bounds in the first arm, and some take neither."""
    total = 0.0
    for i in parallel(len(x) + 2):
        if i < len(x):
            y = np.sin(x[i, 0])
            if y[0] > 0:
                for _ in range(steps):
                    y[:] = np.sin(w @ y)
                total += y[2]
            elif y[1] > 0:
                total += np.sum((x[i] @ w) ** 2) * y[0]
    return total


def spectral(w, x, steps):
    out = np.zeros(len(x))
    for i in parallel(len(x)):
        z = x[i, 0] + 0j
        for _ in range(steps):
            z = np.fft.fft(z * np.exp(1j * w[0]), norm="ortho")
        out[i] = z[1].real
    return np.sum(out**2)


def on_a_grid(w, x, steps):
    out = np.zeros((len(x), 2, 4))
    for i, j, k in parallel((len(x), 2, steps)):
        out[i, j, k] = np.sum(np.sin(w @ (x[i, k] * j)) * (w.T @ x[i, j]))
    return np.sum(out * np.arange(4))


def uneven(w, x, steps):
    total = 0.0
    for i in parallel(len(x)):
        y = np.sin(w @ x[i, 0])
        for _ in range(i % 3):
            y = np.sin(w @ y)
        total += y[0]
    return total


def written_through(w, x, steps):
    """The state is at first a shared array that one iteration writes, so it cannot be copied."""
    state, total = x[0, 0].copy(), 0.0
    for i in parallel(1 + len(x) // 100):
        y = state
        for _ in range(steps):
            y[i] += 1
            y = np.sin(w @ y)
        total += y[0]
    return total + state[0] ** 2


@pytest.fixture(autouse=True)
def _short_strips(monkeypatch):
    monkeypatch.setattr(products, "_HEAVY", 36)
    monkeypatch.setattr(fission, "_ELEMENTS_PER_STRIP", 1)
    monkeypatch.setattr(fission, "_FEWEST_PER_STRIP", 3)


def products_on_the_host(function, *arguments):
    optimized = passes.optimize(traced(function, *arguments)[0].function)
    whole = [op for op in walk(optimized.body.ops) if isinstance(op, nodes.ArrayOp)]
    return sum(not isinstance(op.operation, Compaction) for op in whole)


@pytest.mark.parametrize(
    ("function", "whole"),
    [
        (recurrent, 2),
        (from_a_view, 1),
        (swapped, 1),
        (routed, 2),
        pytest.param(spectral, 1, marks=pytest.mark.exhaustive),
        (on_a_grid, 2),
        (uneven, 1),
        (written_through, 0),
    ],
)
def test_values_writes_and_gradients_are_cpythons(function, whole):
    w, x = numbers(6, 6) / 2, numbers(5, 5, 6, seed=1)
    dw, dx = 1e-6 * numbers(6, 6, seed=2), 1e-6 * numbers(5, 5, 6, seed=3)
    assert products_on_the_host(function, w, x, 3) == whole
    both = unspool.value_and_grad(function, wrt=("w", "x"), device="interpreter")
    for steps in (0, 4):
        ours, theirs = x.copy(), x.copy()
        value, (gw, gx) = both(w, ours, steps)
        assert value == pytest.approx(function(w, theirs, steps))
        np.testing.assert_allclose(ours, theirs)
        rise = function(w + dw, x + dx, steps) - function(w - dw, x - dx, steps)
        assert np.vdot(gw, dw) + np.vdot(gx, dx) == pytest.approx(rise / 2, rel=1e-5)


@pytest.mark.parametrize(("function", "axis"), [(swapped, -1), (on_a_grid, -1), (routed, 0)])
def test_the_vectors_of_neighbouring_iterations_lie_side_by_side(function, axis):
    trace = traced(function, numbers(6, 6), numbers(5, 5, 6), 3)[0].function
    lifted = fission.batch_products(trace)
    found = [op for op in walk(lifted.body.ops) if isinstance(op, nodes.ArrayOp)]
    (output,) = windows_of(found[-1])[1]
    assert is_const(output.steps[0][axis], 1)


def test_a_light_product_stays_in_its_loop():
    assert products_on_the_host(recurrent, numbers(5, 5), numbers(5, 5, 5), 3) == 0


def test_shapes_that_do_not_fit_matter_only_where_they_meet():
    compiled, w, x = unspool.jit(routed, device="interpreter"), numbers(7, 7), numbers(5, 5, 6)
    assert compiled(w, -np.abs(x) / 9, 2) == 0
    with Refusal(ValueError, (7, 7), (6,), at="w @ y"):
        compiled(w, np.abs(x) / 9, 2)
