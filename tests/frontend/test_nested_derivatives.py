"""Derivatives that compiled code makes and calls, under any further derivatives."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import pytest
from support.counting import counted
from support.diagnostics import Refusal
from support.tracing import Programs, assert_same

import unspool
from unspool import CompileError, custom_gradient, grad, hessian, hvp, jacobian, jvp, parallel, vjp

X = np.array([0.3, -0.7, 1.1, 0.5, -0.2])
V = np.array([0.6, 0.2, -0.9, 0.4, 0.8])
STEP = 1e-5


def run(transform, f, *args, **kwargs):
    return transform(f, device="interpreter")(*args, **kwargs)


def central(f, x, v):
    return (np.asarray(f(x + STEP * v)) - np.asarray(f(x - STEP * v))) / (2 * STEP)


def spring(x, k):
    return k * np.sum((x[1:] - x[:-1]) ** 4)


def spring_slope(x, k):
    pull = 4 * k * (x[1:] - x[:-1]) ** 3
    return np.append(0.0, pull) - np.append(pull, 0.0)


def iterated(a, n):
    """Its reverse sweep needs a tape."""
    for _ in range(n):
        a = math.sin(a) * 1.3
    return a


def iterated_slope(a, n):
    slope = 1.0
    for _ in range(n):
        a, slope = math.sin(a) * 1.3, slope * math.cos(a) * 1.3
    return slope


def smoothed(u, n):
    """So does this one's, and the tape holds arrays."""
    for _ in range(n):
        u = np.sin(u) * 1.3
    return u.sum()


def squared_in_place(u):
    for i in range(len(u)):
        u[i] = u[i] * u[i - 1] if i else u[i]
    return u[-1]


@dataclass
class Body:
    position: np.ndarray
    mass: float
    count: int


def weight(body):
    return body.mass * np.sum(body.position**3) * body.count


def _root_rule(a, root, cotangent):
    return cotangent / grad(lambda r: r * r * r + r)(root)


@custom_gradient(_root_rule)
def root_of(a):
    r = a
    for _ in range(40):
        r -= (r * r * r + r - a) / (3 * r * r + 1)
    return r


# Each program gives its loss with a derivative inside, or if `plain` with that written out.
programs = Programs()
force = grad(spring)


@programs
def forces_in_a_time_loop(x, plain):
    k = x[0] + 1
    for _ in range(len(x) - 2):
        x = x - 0.01 * (spring_slope(x, k) if plain else force(x, k))
    return np.sum(x**2)


@programs
def a_taped_derivative_in_a_parallel_loop(x, plain):
    total = 0.0
    for i in parallel(len(x)):
        total += (iterated_slope(x[i], i) if plain else grad(iterated)(x[i], i)) ** 2
    return total


@programs
def a_tape_of_arrays_in_a_time_loop(x, plain):
    for step in range(len(x) - 3):
        if plain:
            slope = np.zeros_like(x)
            for i in range(len(x)):
                slope[i] = iterated_slope(x[i], step + 1)
        else:
            slope = grad(smoothed)(x, step + 1)
        x = x * slope
    return np.sum(x**2)


@programs
def a_tape_of_arrays_in_a_parallel_loop(x, plain):
    total = 0.0
    for i in parallel(len(x) - 1):
        part = x[i:]
        last = iterated_slope(part[1], i) if plain else grad(smoothed)(part, i)[1]
        total += last * x[i]
    return total


@programs
def a_closure_over_the_outer_variable(x, plain):
    a = x[0] * x[1]
    inner = 2 * a * a + x[2] if plain else grad(lambda y: a * y * y + x[2] * y + a)(a)
    return a * inner


@programs
def the_same_array_twice(x, plain):
    slope = np.sin(x) if plain else grad(lambda a, b: np.sum(a * np.sin(b)))(x, x)
    return np.sum(slope * x)


@programs
def a_product_with_the_hessian(x, plain):
    n = len(x) - 2
    if plain:
        return (math.exp(x[0]) * (x[0] + 2) * x[1]) ** n
    return hvp(lambda a: a * math.exp(a))(x[0], tangents=x[1]) ** n


@programs
def a_tangent_in_a_loop(x, plain):
    total = 0.0
    for i in range(len(x)):
        if plain:
            value, tangent = iterated(x[i], i), iterated_slope(x[i], i) * x[0]
        else:
            value, tangent = jvp(iterated)(x[i], i, tangents=x[0])
        total += value * tangent
    return total


@programs
def a_pullback_that_outlives_its_arguments(x, plain):
    u = x.copy()
    if plain:
        return np.sum(np.cos(x) * x * x) + np.sum(np.cos(x) * x * np.sin(x))
    y, pullback = vjp(lambda a: np.sin(a) * x)(u)
    u[:] = 7.0
    return pullback(x).sum() + pullback(y / x).sum()


@programs
def a_small_jacobian_for_each_element(x, plain):
    total = 0.0
    for i in parallel(len(x) - 1):
        p = np.array([x[i], x[i + 1]])
        if plain:
            matrix = np.array([[p[1], p[0]], [np.cos(p[0]), 2 * p[1]]])
        else:
            matrix = jacobian(lambda q: np.array([q[0] * q[1], np.sin(q[0]) + q[1] ** 2]))(p)
        total += np.linalg.det(matrix) + matrix[0, 1]
    return total


@programs
def a_hessian_of_a_slice_for_each_element(x, plain):
    total = 0.0
    for i in parallel(len(x) - 1):
        ends = x[i : i + 2]
        corner = (
            -12 * x[0] * (ends[1] - ends[0]) ** 2 if plain else hessian(spring)(ends, x[0])[0, 1]
        )
        total += corner * x[i]
    return total


@programs
def a_struct_and_two_names(x, plain):
    if plain:
        return 2 * np.sum(x**3) * np.sum(6 * x[0] * x**2)
    _, (found,) = unspool.value_and_grad(weight, wrt=("body",))(Body(x, x[0], 2))
    return found.mass * found.position.sum()


@programs
def a_function_that_writes_its_argument(x, plain):
    u = x.copy()
    if plain:
        slope = np.prod(x[1:]) / x[2]
        squared_in_place(u[1:])
    else:
        slope = grad(squared_in_place)(u[1:])[1]
    return slope * u.sum()


@programs
def a_derivative_in_a_rule(x, plain):
    return (root_of.__wrapped__(x[0]) if plain else root_of(x[0])) * x[1]


def discounted_squares(u):
    """Its reverse sweep is a loop with no tape."""
    running, total = 0.0, 0.0
    for i in range(len(u)):
        running = 0.5 * running + u[i] ** 2
        total += running
    return total


@programs
def a_reversed_loop_is_reversed_again(x, plain):
    weights = 2 - 0.5 ** np.arange(len(x))[::-1]
    return np.sum((2 * weights * x if plain else grad(discounted_squares)(x)) ** 3)


def waves(p, speed):
    return np.sin(p * speed)


@programs
def a_pullback_reads_only_its_own_row(x, plain):
    points, speeds = np.outer(x, x[:2]), np.outer(x, x[2:4])
    for i in parallel(len(x)):
        if plain:
            y = waves(points[i], speeds[i])
            speeds[i] = y + y * np.cos(points[i] * speeds[i]) * speeds[i]
        else:
            y, pullback = vjp(waves)(points[i], speeds[i])
            speeds[i] = y
            speeds[i] += pullback(y)
    return np.sum(speeds**2)


def cubes_in(p, work):
    work[:] = work * p**3
    return work.sum()


@programs
def a_hessian_writes_only_its_own_row(x, plain):
    points, work = np.outer(x, x[:2]), np.outer(x, x[2:4])
    if plain:
        return np.sum(6 * points * work) * np.sum(work * points**3)
    return unspool.vmap(hessian(cubes_in), over=("p", "work"))(points, work).sum() * work.sum()


@programs
def a_tangent_that_the_function_overwrites(x, plain):
    work = x**2
    if plain:
        return np.sum(3 * x**2 * work**2)
    return jvp(cubes_in)(x, work, tangents=work)[1]


@programs
def a_batch_of_cotangents(x, plain):
    if plain:
        return np.sum((np.cos(x * x) * x) ** 2)
    _, pullback = vjp(waves)(x, x)
    return np.sum(unspool.vmap(pullback)(np.eye(len(x))) * jacobian(pullback)(x))


def versions(program):
    return (lambda x: program(x, False)), (lambda x: program(x, True))


@pytest.mark.parametrize("program", programs.all)
def test_the_value_and_two_orders_are_those_of_the_derivative_written_out(program):
    nested, plain = versions(program)
    assert_same(run(unspool.jit, nested, X), plain(X))
    slope = central(plain, X, V)
    assert run(jvp, nested, X, tangents=V)[1] == pytest.approx(slope, rel=1e-6)
    assert run(grad, nested, X) @ V == pytest.approx(slope, rel=1e-6)
    curvature = central(grad(plain, device="interpreter"), X, V)
    np.testing.assert_allclose(run(hvp, nested, X, tangents=V), curvature, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("program", programs.all[:4])
@pytest.mark.parametrize("memory", [None, 1])
def test_the_cpu_agrees_with_and_without_checkpoints(program, memory):
    nested, plain = versions(program)
    x = np.linspace(-0.9, 1.1, 21)
    assert_same(grad(nested, memory=memory)(x), run(grad, plain, x))


def by_reverse(f):
    return lambda a, n: grad(f)(a, n)


def by_forward(f):
    return lambda a, n: jvp(f)(a, n, tangents=1.0)[1]


def doubled_wave(a, n):
    b = a
    for _ in range(n):
        b = b * b / a * 2  # Twice b * b / a, which needs a tape.
    return math.sin(b)


@pytest.mark.parametrize("order", [2, 3])
def test_any_mode_of_any_mode(order):
    slope = 8.0  # Two trips give 8 * a.
    wanted = slope**order * math.sin(slope * 0.3 + order * math.pi / 2)
    for modes in itertools.product([by_forward, by_reverse], repeat=order):
        f = doubled_wave
        for mode in modes:
            f = mode(f)
        assert run(unspool.jit, f, 0.3, 2) == pytest.approx(wanted, rel=1e-9), modes


def test_a_hessian_whose_shape_comes_out_of_a_tape():
    def trimmed(u, n):
        for _ in range(n):
            u = np.sin(u[1:]) * u[0]
        return u.sum()

    def trace(x, n):
        return np.trace(hessian(trimmed)(x, n))

    slope = grad(trimmed, device="interpreter")
    expected = sum(central(lambda x: slope(x, 2), X, unit) @ unit for unit in np.eye(len(X)))
    assert run(unspool.jit, trace, X, 2) == pytest.approx(expected, rel=1e-6)


@pytest.mark.exhaustive
def test_four_gradients_in_a_row():
    fourth = grad(grad(grad(grad(doubled_wave))), device="interpreter")
    assert fourth(0.3, 2) == pytest.approx(8**4 * math.sin(2.4), rel=1e-9)


def test_the_gradient_of_a_product_with_the_hessian():
    third = grad(hvp(doubled_wave), device="interpreter")
    assert third(0.3, 2, tangents=1.0) == pytest.approx(-(8**3) * math.cos(2.4), rel=1e-9)


def test_a_derivative_can_be_chosen_at_run_time():
    def either(a):
        first, second = grad(np.sin), grad(np.exp)
        return (first if a > 0 else second)(a)

    assert run(grad, either, 0.5) == pytest.approx(-math.sin(0.5))
    assert run(grad, either, -0.5) == pytest.approx(math.exp(-0.5))


def test_a_pullback_prints_nothing_again(capsys):
    def noisy(a):
        print("once")
        return a * a

    def outer(a):
        _, pullback = vjp(noisy)(a)
        return pullback(1.0) + pullback(2.0) + jacobian(noisy)(a)

    assert run(grad, outer, 3.0) == 8.0
    assert capsys.readouterr().out == "once\n" * 2


def local_recurrence(a, x, i):
    for k in range(i % 3 + 1):
        a = math.sin(a * x[i - k])
    return a


def by_gradient(x, i):
    return grad(local_recurrence)(x[i], x, i)


def by_pullback(x, i):
    return vjp(local_recurrence)(x[i], x, i)[1](1.0)


@pytest.mark.parametrize("slope", [by_gradient, by_pullback])
def test_an_iteration_does_not_pay_for_all_of_a_shared_array(slope):
    def total(x):
        found = 0.0
        for i in parallel(len(x)):
            found += slope(x, i) ** 2
        return found

    def steps(n):
        x = np.linspace(0.5, 1.5, n)
        (gradient,), steps = counted(grad(total), x)
        assert gradient @ x == pytest.approx(central(unspool.jit(total), x, x), rel=1e-6)
        return steps

    assert steps(120) < 11 * steps(12)


def test_races_are_found_in_a_function_that_is_differentiated():
    def scattered(x, places):
        out = np.zeros(len(x))
        for i in parallel(len(x)):
            out[places[i]] = x[i] ** 2
        return out.sum()

    checked = unspool.check_races(lambda x, places: grad(scattered)(x, places) * 2)
    assert_same(checked(X, np.arange(5)), 4 * X)
    with Refusal(unspool.CheckError, 1, 3, "`out[1]`", at="out[places[i]] ="):
        checked(X, np.array([0, 1, 2, 1, 4]))


def assigns_outside(x):
    count = 0.0

    def counted(a):
        nonlocal count
        count += a
        return a

    return grad(counted)(x[0]) + count


def writes_through_another_name(x):
    def mixed(a, b):
        b[0] = 2.0
        return a[0] * a[1]

    return grad(mixed)(x, x)


@pytest.mark.parametrize(
    ("function", "error", "terms"),
    [
        (assigns_outside, CompileError, ["`count`"]),
        (writes_through_another_name, CompileError, ["`x`", "`a`"]),
        (lambda x: grad(spring, wrt="y")(x, 1.0), CompileError, ["`wrt`", "'y'"]),
        (lambda x: grad(iterated, wrt="n")(x[0], 2), TypeError, ["`n`"]),
        (lambda x: grad(np.sin)(x), TypeError, [1, "float64"]),
        (lambda x: jvp(spring)(x, 1.0), CompileError, ["`tangents`"]),
        (lambda x: jvp(spring)(x, 1.0, tangents=1.0), CompileError, ["`tangents`", "float64"]),
        (lambda x: jvp(spring)(x, 1.0, tangents=x[1:]), ValueError, ["`tangents`", 5, 4]),
        (lambda x: grad(spring, has_aux=True)(x, 1.0), CompileError, ["`grad`", "`has_aux`"]),
    ],
)
def test_a_misuse_is_refused_at_its_line(function, error, terms):
    with Refusal(error, *terms) as caught:
        run(unspool.jit, function, X.copy())
    assert __file__ in str(caught.value)


def closing_over_an_element(x):
    for i in parallel(len(x)):
        x[i] += grad(lambda p: max(np.sin(p * x[i]), -p) ** 2)(0.3)  # noqa: B023
    return np.sum(x * x)


def closing_over_an_element_in_a_loop(x):
    for i in parallel(len(x)):

        def iterated(p, i=i):
            for _ in range(len(x)):
                p = np.sin(p * x[i]) + 0.5
            return p

        x[i] += grad(iterated)(0.3)
    return np.sum(x * x)


@pytest.mark.parametrize("function", [closing_over_an_element, closing_over_an_element_in_a_loop])
def test_an_iteration_overwrites_what_its_derivative_read(function):
    x = np.linspace(0.2, 1.1, 9)
    value = unspool.jit(function, device="interpreter")
    steps = 1e-6 * np.eye(len(x))
    wanted = [(value(x + step) - value(x - step)) / 2e-6 for step in steps]
    np.testing.assert_allclose(grad(function, device="interpreter")(x), wanted, 1e-6)
