"""Names, views and copies share memory exactly where NumPy's do."""

import itertools

import numpy as np
import pytest
from support.tracing import Programs, assert_matches_python, run, traced

from unspool import CompileError, parallel, stop_gradient
from unspool.backends.interpreter import interpret
from unspool.ir import nodes
from unspool.ir.traverse import walk

program = Programs()


@program
def alias_sees_only_the_first_trip(x, y):
    total = 0.0
    for i in parallel(len(x)):
        v = x[i] * 0.5
        alias = v
        for k in range(i):
            v += y[k]
            v = v * 0.5
        total += np.dot(v, alias)
    return total


@program
def carried_row_writes_through(x, y):
    for i in parallel(len(x)):
        v = x[i]
        for k in range(i):
            v[0] += 1.0
            v = y[i] if k % 2 else v * 2.0
        v[1] = 7.0


@program
def two_names_for_an_array_made_in_a_trip(x, y):
    total = 0.0
    for i in parallel(len(x)):
        a, b = np.zeros_like(x[i]), np.ones_like(x[i])
        for k in range(i):
            a += y[k]
            if k % 3 == 0:
                a = b = a * b
            elif k % 3 == 1:
                a, b = b + 1.0, a
        total += np.sum(a * b)
    return total


@program
def source_is_written_while_the_choice_lives(x, y):
    total = 0.0
    for i in parallel(len(x)):
        v = x[i] if i % 2 else y[i] * 2.0
        x[i] *= 3.0
        total += np.sum(v)
    return total


@program
def state_is_replaced_on_every_trip(x, y):
    out = np.zeros_like(x)
    for i in parallel(len(x)):
        old = h = x[i]
        for k in range(i):
            old, h = h, np.tanh(h + y[k] - old)
        out[i] = h - old
    return out


def scaled_or_same(v, scale):
    for k in range(3):
        if scale == k + 2:
            return v * scale
    return v


@program
def helper_returns_its_argument_or_a_new_array(x, y):
    for i in parallel(len(x)):
        v = scaled_or_same(x[i], i)
        v += 1.0
        y[i] = v


@program
def host_views_of_other_ranks_are_chosen(x, y):
    flat = x[:, 0].copy()
    for t in range(5):
        part = flat[1:] if t % 3 == 0 else y[t] if t % 3 == 1 else x[::-1, 1]
        part[0] += part[-1]
    return flat


@program
def window_shrinks_on_every_trip(x, y):
    rest, total = x[:, 1], 0.0
    while len(rest) > 0:
        total = 0.5 * total + rest[0]
        rest[-1] += 1.0
        rest = rest[2:]
    return total


@program
def rotating_buffers_sometimes_coincide(x, y):
    a, b = x, y
    for t in range(4):
        a[1:] = b[:-1] * 0.5 + 1.0
        a, b = (b, a) if t != 1 else (a, a)
    return a + b


@program
def operand_is_computed_before_a_later_call_writes(x, y):
    def bump(a):
        a += 1.0
        return a[0, 0]

    x[0, 0] += bump(x)
    y[0] += bump(y)
    return x * 2.0 + bump(x), (y * 3.0, bump(y))


@program
def reshapes_are_views(x, y):
    n, m = x.shape
    x.reshape(-1)[1] = 5.0
    x[2:4].ravel()[m + 1] = 6.0
    y[:, 1].reshape(2, n // 2)[1, ::2] += 1.0
    for i in parallel(n):
        column = y[i].reshape(m, 1) if i % 2 else x[i].reshape(m, 1)
        column[0, 0] *= 2.0
    return x.T.reshape(-1) * 2.0, x.reshape(2, n // 2, m)[1].T


@program
def windows_of_uneven_length_are_computed_with(x, y):
    total = 0.0
    for i in parallel(len(x)):
        gap = x[i : i + 3, 0] - y[i : i + 3, 1]
        ramp = np.cumsum(x[:i, 1]) if i % 2 else gap
        total += np.dot(gap, gap) + np.sum(ramp)
    return total


@program
def local_sizes_come_from_memory_or_have_a_bound(x, y):
    sizes, total = np.array([2, len(x)]), 0.0
    for i in parallel(len(x)):
        total += np.sum(np.full(sizes[1] * 2, x[i, 0])) + np.sum(np.arange(i % 3 + 1).copy())
        if len(x) > 9:
            total += np.sum(np.ones(len(x) - 9).copy()) + len(np.zeros(sizes[7]))
        rest = y[i]
        while len(rest) > 1:
            rest = rest[1:] - rest[:-1]
        total += rest[0]
    return total


@program
def copy_of_a_reshape_is_its_own(x, y):
    kept = x.T.reshape(-1).copy(), stop_gradient(y).copy(), np.array(x[:, 1:].ravel())
    x += 1.0
    y += 1.0
    return kept


@program
def integer_vector_becomes_float(x, y):
    v, u = np.array([1, 2]), np.arange(len(x))
    for k in range(len(x)):
        v, u = v + x[k, :2], u * 0.5
    return v, u


@pytest.mark.parametrize("width", [3, 7])
@pytest.mark.parametrize("function", program.all)
def test_sharing_matches_numpy(function, width):
    assert_matches_python(function, *np.random.default_rng(width).standard_normal((2, 6, width)))


def test_every_slice_takes_the_elements_that_python_takes():
    def sliced(x, a, b, c):
        return x[a:b:c], x[a::c], x[:b:c], x[::c], x[a:b], x[a:], x[:b], x[a:b:-1], x[2:b], x[a:-2]

    found, _ = traced(sliced, np.zeros(4), 0, 0, 1)
    x, bounds = np.arange(4.0), (-6, -4, -1, 0, 1, 3, 4, 6)
    for a, b, c in itertools.product(bounds, bounds, (-3, -1, 1, 2)):
        for got, wanted in zip(
            interpret(found.function, [x, a, b, c]), sliced(x, a, b, c), strict=True
        ):
            np.testing.assert_array_equal(got, wanted)


def test_carried_vectors_need_no_choice_of_memory():
    def spin(x, n):
        total = 0.0
        for i in parallel(len(x)):
            v = x[i]
            for k in range(n):
                v = 0.4 * np.cross(v, x[k]) + 0.7 * v
                v /= 1.5
            total += v[0]
        return total

    found, _ = traced(spin, np.ones((5, 3)), 2)
    assert not any(isinstance(op, nodes.If) for op in walk(found.function.body.ops))


def test_rotating_buffers_need_no_temporary():
    def diffuse(now, new, steps):
        for _ in range(steps):
            new[1:-1] = now[2:] + now[:-2]
            now, new = new, now

    found, _ = traced(diffuse, np.ones(50), np.ones(50), 2)
    assert not any(isinstance(op, nodes.Alloc) for op in walk(found.function.body.ops))


def test_only_vectors_have_their_length_compiled_in():
    def energy(x, w):
        total = 0.0
        for i in parallel(len(x)):
            total += np.dot(x[i], x[i]) * w[i]
        return total

    assert traced(energy, np.ones((2, 3)), np.ones(2))[0].lengths == ((0, 1, 3),)


@pytest.mark.parametrize("share", [stop_gradient, lambda a: a[:, :2].reshape(-1)])
def test_a_copy_that_could_be_noticed_is_refused(share):
    def stale(x):
        kept = share(x)
        x[0, 0] = 9.0
        return np.sum(kept)

    with pytest.raises(CompileError, match=r"copy\(\)"):
        run(stale, np.ones((7, 7)))
