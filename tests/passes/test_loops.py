"""Loops are merged, fused and made parallel only where their trips cannot meet."""

import math

import numpy as np
import pytest
from support.optimizer import Optimized, count, loops, numbers
from support.tracing import traced

import unspool
from unspool import ad, parallel, passes
from unspool.analysis.dependence import Dependences
from unspool.backends.interpreter import interpret
from unspool.errors import InfiniteSlope
from unspool.ir import nodes, ops


def kernels(function):
    return loops(function, nodes.Parallel)


def assert_no_iterations_add_to_one_element(function):
    known = Dependences(function)
    for kernel in kernels(function):
        assert all(known.owns(kernel, add.array) for add in loops(kernel, nodes.AddTo))


def wave(c, start, steps):
    height, width = c.shape
    old, now, new = start.copy(), start.copy(), np.zeros_like(start)
    for _ in range(steps):
        for y in parallel(1, height - 1):
            for x in range(1, width - 1):
                around = now[y - 1, x] + now[y + 1, x] + now[y, x - 1] + now[y, x + 1]
                new[y, x] = 2.0 * now[y, x] - old[y, x] + c[y, x] * (around - 4.0 * now[y, x])
        old, now, new = now, new, old
    return np.sum(now * now)


def test_rows_merge_into_one_grid_whose_adjoint_is_a_gather():
    program = Optimized(wave, numbers(5, 6), numbers(5, 6, seed=1), 3)
    for variant in (program.exact, program.optimistic):
        assert count(nodes.Loop, kernels(variant)) == 0
    assert_no_iterations_add_to_one_element(program.gradient)
    for shape in [(2, 7), (3, 5), (0, 5)]:
        program.check(numbers(*shape), numbers(*shape, seed=1), 2)


def running(a):
    for y in parallel(a.shape[0]):
        for x in range(1, a.shape[1]):
            a[y, x] = a[y, x - 1] * a[y, x]
    return np.sum(a)


def ragged(a):
    for y in parallel(a.shape[0]):
        for x in range(y):
            a[y, x] = a[y, x] ** 2
    return np.sum(a)


def last_wins(a):
    out = np.zeros(len(a))
    for y in parallel(a.shape[0]):
        for x in range(a.shape[1]):
            out[y] = a[y, x] * 2.0
    return np.sum(out)


def pivot(a):
    for y in parallel(a.shape[0]):
        first = a[y, 0]
        for x in range(a.shape[1]):
            a[y, x] = a[y, x] / first
    return np.sum(a)


@pytest.mark.parametrize("f", [running, ragged, last_wins, pivot])
def test_rows_whose_trips_depend_on_each_other_stay_serial(f):
    assert count(nodes.Loop, kernels(Optimized(f, numbers(5, 6)).optimistic)) == 1


def test_an_independent_serial_loop_runs_in_parallel():
    def plain(a):
        out = np.empty_like(a)
        total = 0.0
        for y in range(a.shape[0]):
            for x in range(a.shape[1]):
                out[y, x] = math.sin(a[y, x])
                total += out[y, x] * a[y, x]
        return total

    program = Optimized(plain, numbers(5, 6))
    assert count(nodes.Loop, program.optimistic) == 0


def shifted(x):
    for i in range(1, len(x)):
        x[i] = x[i - 1] * x[i]
    return x[-1]


def product(x):
    total = 1.0
    for i in range(len(x)):
        total = total * 0.5 + x[i]
    return total


def compared(x):
    total = 0.0
    for i in range(len(x)):
        total += x[i]
    return x[0] if total == 3.0 else x[1]


def raising(x):
    total = 0.0
    for i in range(len(x)):
        assert x[i] < 2.0
        total += x[i]
    return total


@pytest.mark.parametrize("f", [shifted, product, compared, raising])
def test_a_serial_loop_whose_order_matters_stays_serial(f):
    assert not kernels(Optimized(f, numbers(6)).optimistic)


def test_a_producer_and_its_consumer_fuse_and_need_no_array_between_them():
    def chain(x):
        t = np.empty(len(x))
        for i in parallel(len(x)):
            t[i] = math.exp(x[i])
        total = 0.0
        for j in parallel(len(x)):
            total += t[j] * x[j]
        return total

    program = Optimized(chain, numbers(6))
    assert len(kernels(program.value)) == 1 and count(nodes.Alloc, program.value) == 0


def reads_neighbour(x):
    t = x.copy()
    for i in parallel(len(x) - 1):
        t[i] = x[i] ** 2
    total = 0.0
    for i in parallel(len(x) - 1):
        total += t[i + 1] * t[i]
    return total


def overwrites_neighbour(x):
    total = 0.0
    for i in parallel(len(x) - 1):
        total += x[i] * x[i]
    for i in parallel(len(x) - 1):
        x[i + 1] = 2.0
    return total


def needs_the_sum(x):
    mean = np.mean(x)
    return np.sum((x - mean) ** 2)


@pytest.mark.parametrize("f", [reads_neighbour, overwrites_neighbour, needs_the_sum])
def test_loops_that_meet_across_iterations_do_not_fuse(f):
    Optimized(f, numbers(6))


def boundaries(x):
    total = 0.0
    for i in parallel(len(x)):
        left = x[i - 1] if i > 0 else 0.0
        right = x[i + 2] if i + 2 < len(x) else 0.0
        total += math.sin(left * x[i] + right)
    return total


def weighted(x):
    total = 0.0
    for i in parallel(len(x) - 2):
        total += math.tanh(0.25 * x[i] - x[i + 1] + 3.0 * x[i + 2])
    return total


def scattered(x):
    out = np.zeros(len(x) + 1)
    for i in parallel(len(x)):
        out[i] -= x[i] ** 2
        out[i + 1] += x[i] ** 2
    return np.sum(out**3)


def ring(x):
    total = 0.0
    for i in parallel(len(x)):
        total += math.sin(x[i - 1] - 2.0 * x[i] + x[(i + 1) % len(x)] * x[i - 2])
        if x[i] > 1.0:
            total += x[i - 1] ** 2
    return total


@pytest.mark.parametrize("f", [boundaries, weighted, scattered, ring])
def test_neighbours_are_gathered_up_to_the_edges(f):
    program = Optimized(f, numbers(7))
    assert_no_iterations_add_to_one_element(program.gradient)
    for length in range(4):
        program.check(numbers(length))


def test_a_cylinder_is_gathered_round_one_axis_and_up_to_the_edges_of_the_other():
    def cylinder(u, width):
        total = 0.0
        for y, x in parallel((len(u) - 2, width)):
            around = u[y + 1, (x + 1) % width] + u[y + 1, (x - 1) % width]
            total += math.sin(around + u[y, x] + u[y + 2, x] - 4.0 * u[y + 1, x])
        return total

    program = Optimized(cylinder, numbers(5, 6), 6)
    assert_no_iterations_add_to_one_element(program.gradient)
    for width in (-1, 0, 1, 2, 4, 7):
        program.check(numbers(5, 6), width)


def test_a_stencil_of_vectors_is_gathered_by_component():
    def curl(v):
        total = 0.0
        for y, x in parallel((v.shape[0] - 1, v.shape[1] - 1)):
            total += math.sin(v[y + 1, x, 0] - v[y, x, 0] - v[y, x + 1, 1] + v[y, x, 1])
        return total

    program = Optimized(curl, numbers(5, 6, 7))
    assert_no_iterations_add_to_one_element(program.gradient)
    program.check(numbers(1, 5, 0))


def test_rounding_changes_only_where_no_decision_depends_on_it():
    def mixed(x, buffer):
        buffer[0] = x[0] * x[1] - x[2]
        total = x[3] * x[4] + x[0] / math.sqrt(x[1])
        for i in range(int(x[4])):
            total += 1.0 if buffer[i] == 0.0 else 100.0
        return total

    third = 1 / 3  # Rounded, its product with 3 is 1. Fused, it is not.
    program = Optimized(mixed, np.array([third, 3.0, 1.0, 0.7, 1.0]), np.zeros(1))
    assert count(ops.fma, program.value) == count(ops.rsqrt, program.value) == 1


def test_equal_products_cancel_exactly():
    def cross(x):
        return x[0] * x[1] - x[2] * x[3]

    def deviation(x):
        return math.sqrt(x[1] - x[0] * x[0]), x[0]

    for a in (0.1, 0.7, 1.1):
        assert interpret(Optimized(cross, numbers(5)).value, [np.array([a, 0.3, 0.3, a])]) == [0]
        program = Optimized(deviation, np.array([1.0, 2.0, 0, 0, 0]))
        assert interpret(program.value, [np.array([a, a * a])])[0] == 0


def test_a_skipped_term_costs_nothing_in_reverse():
    def sparse(x, w):
        total = 0.0
        for i in parallel(len(x)):
            for j in range(len(w)):
                power = w[j] * x[i]
                if power < 1.0:
                    total += math.exp(-power) * math.sin(power)
        return total

    program = Optimized(sparse, numbers(5), numbers(6, seed=1))
    (loop,) = loops(program.gradient, nodes.Loop)
    assert count(nodes.Accumulate, [loop]) == count(nodes.Accumulate, loops(loop, nodes.If)) == 1


def test_slopes_are_taken_as_finite_only_while_no_nan_shows():
    def roots(x, w):
        total = 0.0
        for i in parallel(len(w)):
            for j in range(len(x)):
                total += w[i] * math.sqrt(x[j])
        return total

    program = Optimized(roots, numbers(5), numbers(6))
    hasty = passes.finish(ad.gradient(program.optimistic, [0], 0, False), finite_slopes=True)
    assert count(ops.mulz, loops(hasty, nodes.Loop)) == 0
    assert count(ops.fma, hasty) >= 1
    x, w = np.array([1.0, 4.0]), np.array([0.0, 2.0])
    assert interpret(hasty, [x, w])[1].tolist() == [1.0, 0.5]
    with pytest.raises(InfiniteSlope):
        interpret(hasty, [x * [0, 1], w])


def test_only_an_outermost_loop_gets_a_version_for_equal_lengths():
    def on_the_host(x, y):
        return np.sin(x * y)

    def in_a_kernel(x, y):
        total = 0.0
        for i in parallel(len(x)):
            total += np.sin(x[i] * y).sum()
        return total

    for function, x, versions in ((on_the_host, numbers(9), 2), (in_a_kernel, numbers(3, 9), 1)):
        once = passes.optimize(traced(function, x, numbers(9))[0].function)
        assert len(kernels(once)) == len(kernels(passes.optimize(once))) == versions
        for y in (numbers(9), numbers(1)):
            np.testing.assert_allclose(interpret(once, [x, y])[0], function(x, y))


def differences(u):
    slope = u[1:] - u[:-1]
    bend = slope[1:] - slope[:-1]
    return np.sum(bend * bend * u[2:])


def costly_twice(u):
    wave = np.sin(u) * np.exp(u)
    return np.sum(wave[1:] * wave[:-1])


def read_across(u):
    doubled = 2 * u
    return np.sum(np.sin(doubled[:, None] * u))


def changed_meanwhile(u):
    slope = u[1:] - u[:-1]
    u[1] = 0.0
    return np.sum(slope[1:] * slope[:-1])


def changed_by_its_reader(u):
    slope = u[1:] - u[:-1]
    for i in parallel(len(u) - 2):
        u[i + 1] += slope[i + 1] - slope[i]
    return np.sum(u * u)


@pytest.mark.parametrize(
    "function", [differences, costly_twice, read_across, changed_meanwhile, changed_by_its_reader]
)
def test_readers_compute_a_cheap_temporary_whose_inputs_stay(function):
    program = Optimized(function, numbers(20))
    assert (count(nodes.Alloc, program.value) == 0) == (function is differences)
    for length in (2, 3, 9):
        program.check(numbers(length))


def test_the_components_of_short_rows_share_an_iteration():
    def springs(x, ends):
        d = x[ends] - x
        length = np.sqrt((d * d).sum(axis=1, keepdims=True) + 1)
        return np.sum(d / length * x) + np.max(x * length)

    program = Optimized(springs, numbers(9, 3), np.arange(9)[::-1].copy())
    assert {len(kernel.extents) for kernel in kernels(program.value)} == {1}
    program.check(numbers(8, 3), np.array([0, -1, 2, 2, 7, -8, 1, 3]))


def below_the_peak(x, gain):
    scaled = x * gain
    return scaled - scaled.max()


def below_the_peak_of_each_row(x, gain):
    scaled = x * gain
    return scaled - scaled.max(axis=1, keepdims=True)


def below_the_peak_in_one_kernel(x, gain):
    scaled = x * np.full((len(x), 1), gain)
    return scaled - scaled.max(axis=1, keepdims=True)


def below_the_peak_in_loops(x, gain):
    peak, below = -math.inf, np.empty(len(x))
    for i in range(len(x)):
        peak = max(peak, x[i, 1] * gain)
    for i in range(len(x)):
        below[i] = x[i, 1] * gain - peak
    return below


def compared_and_then_used(x, gain):
    margin = x * gain + -0.7 * gain
    return margin * ((margin > 0).sum() == 0)


@pytest.mark.parametrize(
    "function",
    [
        below_the_peak,
        below_the_peak_of_each_row,
        below_the_peak_in_one_kernel,
        below_the_peak_in_loops,
        compared_and_then_used,
    ],
)
def test_the_uses_of_a_product_see_it_rounded_alike(function):
    x = np.array([[0.1, 0.7, 0.3]])
    for gain in (1.1, 1e30 / 3):
        assert unspool.jit(function)(x, gain).max() == 0


@pytest.mark.parametrize("start", [0, -3])
def test_a_power_of_the_counter_is_a_running_product(start):
    def powers(t, out):
        for i in parallel(len(t)):
            for j in range(out.shape[1]):
                out[i, j] = t[i] ** (j + start) + t[0] * j
            out[i, 0] += out[i, 1]
        return t[0]

    t = np.array([0.0, -0.0, 1.01, -0.99, 1e-200, -1e200, np.inf, np.nan])
    program = Optimized(powers, t, np.zeros((8, 300)))
    assert any(op.likely for op in loops(program.value, nodes.If))


def test_a_nest_of_short_array_statements_is_launched_once_if_its_trips_are_independent():
    def triangle(a, out):
        for i in range(len(a)):
            for j in range(len(a)):
                out[i, j] = np.dot(a[i, :j], a[j, :j])
        return np.sum(out**2)

    def in_order(a, out):
        for i in range(len(a)):
            out[i, 0] = np.dot(a[i, :i], out[:i, 0])
        return out[0, 0]

    def long_rows(a, out):
        for i in range(len(a)):
            out[i, 0] = np.dot(a[i], a[i])
        return out[0, 0]

    for function, launches_in_a_loop in [(triangle, False), (in_order, True), (long_rows, True)]:
        program = Optimized(function, numbers(7, 7), numbers(7, 7))
        on_the_host = [op for op in program.optimistic.body.ops if isinstance(op, nodes.Loop)]
        assert bool(count(nodes.Parallel, on_the_host)) == launches_in_a_loop
        program.check(numbers(7, 3), numbers(8, 8))
        program.check(numbers(0, 3), numbers(1, 1))
