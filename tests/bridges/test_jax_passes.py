"""What JAX's forward pass keeps for its backward pass, and what a failure in either gives."""

import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.bridged import clipped, count_sweeps, relax, roughness, with_callbacks
from support.diagnostics import Refusal

import unspool
from unspool import solvers

jax = pytest.importorskip("jax")

import jax.numpy as jnp  # noqa: E402

from unspool.bridges import tickets  # noqa: E402
from unspool.jax import function  # noqa: E402

X = jnp.linspace(0.1, 0.7, 8)
relaxed = function(relax)


def long_run(x):
    return relaxed(x, 10_000)


def wanted_slopes(x):
    return unspool.vjp(relax)(np.asarray(x), 10_000)[1](np.ones(8, np.float32))


def calls_in(f, *args):
    return jax.jit(f).lower(*args).as_text().count("custom_call @unspool")


def test_a_loss_is_one_call_with_its_gradient():
    rough = function(roughness)
    assert calls_in(jax.value_and_grad(lambda x: rough(x, 1.5, 2) ** 2), X) == 1


def test_a_scan_does_not_stack_the_gradients_of_a_large_argument(monkeypatch):
    rough, x = function(roughness), jnp.linspace(0, 9, 50_000)

    def total(x):
        return jax.lax.map(lambda gain: gain * rough(x, gain, 2), jnp.arange(1.0, 4)).sum()

    slopes = unspool.grad(roughness)
    wanted = sum(gain * slopes(np.asarray(x), gain, 2) for gain in (1.0, 2.0, 3.0))
    sweeps = count_sweeps(monkeypatch)
    assert_allclose(jax.grad(total)(x), wanted, rtol=1e-4, atol=1e-6)
    assert sweeps == ["forward"] * 3
    assert "[3,50000]" not in str(jax.make_jaxpr(jax.grad(total))(x))


def test_the_cotangent_of_a_loss_reaches_rules_and_infinite_slopes():
    assert jax.grad(lambda x: 5 * function(lambda x: clipped(2 * x))(x))(1.0) == 2
    assert jax.grad(lambda x: 0 * function(math.sqrt)(x))(0.0) == 0


def test_the_backward_pass_resumes_the_forward_pass(monkeypatch):
    wanted, sweeps = wanted_slopes(X), count_sweeps(monkeypatch)
    found = jax.jit(jax.grad(lambda x: long_run(x).sum()))(X)
    assert_allclose(found, wanted, rtol=1e-4)
    _, pullback = jax.vjp(long_run, X)
    for _ in range(2):
        assert_array_equal(pullback(jnp.ones(8))[0], found)
    assert sweeps == ["forward", "resumed", "forward", "resumed", "forward"]


def test_a_short_run_stays_native(monkeypatch):
    sweeps = count_sweeps(monkeypatch)
    jax.grad(lambda x: relaxed(x, 3).sum())(X).block_until_ready()
    assert sweeps == []


def test_dropped_histories_are_evicted_until_one_is_missed(monkeypatch):
    monkeypatch.setattr(tickets, "_FIRST_ALLOWANCE", 0)
    monkeypatch.setattr(tickets, "_histories", tickets._TicketCache())
    twice = jax.jit(jax.grad(lambda x: long_run(x).sum() + long_run(x + 1).sum()))
    for _ in range(5):
        jax.vjp(long_run, X)[0].block_until_ready()
    assert len(tickets._histories._items) == 1
    first = twice(X).block_until_ready()
    sweeps = count_sweeps(monkeypatch)
    assert_array_equal(twice(X), first)
    assert sorted(sweeps) == ["forward", "forward", "resumed", "resumed"]


@pytest.mark.exhaustive
def test_a_kept_pass_under_other_transformations():
    def in_jax(x):
        return jax.lax.fori_loop(0, 10_000, lambda _, x: x + 0.01 * jnp.sin(x), x)

    def total(f):
        return lambda x: jax.lax.scan(lambda x, _: (f(x / 8 + 2), None), x, length=2)[0].sum()

    with jax.enable_x64():
        x = jnp.asarray(X, jnp.float64)
        for transform in (
            lambda f: jax.jacrev(f)(x),
            lambda f: jax.vmap(jax.grad(total(f)))(jnp.stack([x, 2 * x])),
            lambda f: jax.hessian(total(f))(x),
            lambda f: jax.grad(lambda x: jax.grad(total(f))(x).sum())(x),
            lambda f: jax.linearize(f, x)[1](x),
        ):
            assert_allclose(transform(long_run), transform(in_jax), rtol=1e-6)


def test_no_later_pass_calls_back_again():
    noisy, drawn = with_callbacks()
    for derivative in (jax.jacrev, jax.jacfwd):
        drawn.clear()
        found = jax.jit(derivative(function(noisy)))(X).block_until_ready()
        assert len(drawn) == 3
        assert_allclose(found, np.diag(4 * math.prod(drawn) * X**3), rtol=1e-5)


def solved(S, b):
    return np.linalg.solve(S, b).sum()


SINGULAR_FIRST = jnp.stack([jnp.ones((2, 2)), jnp.eye(2), 2 * jnp.eye(2)])


def test_a_failed_factorisation_names_the_way_to_nans():
    with Refusal(Exception, "LinAlgError", at="np.linalg.solve", hint='errors="nan"'):
        function(solved)(SINGULAR_FIRST[0], X[:2]).block_until_ready()
    with Refusal(ValueError, "`errors`", '"raise"', '"nan"', "'ignore'"):
        function(solved, errors="ignore")


def test_only_the_members_that_fail_are_nan():
    f, b = pickle.loads(pickle.dumps(function(solved, errors="nan"))), jnp.ones(2)
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(f, 1), (0, None)))(SINGULAR_FIRST, b)
    assert_array_equal(values, [np.nan, 2, 1])
    assert_array_equal(slopes, [[np.nan] * 2, [1, 1], [0.5, 0.5]])
    whole = jax.grad(lambda S, b: jax.vmap(f, (0, None))(S, b).sum(), (0, 1))
    by_matrix, shared = whole(SINGULAR_FIRST, b)
    assert_array_equal(by_matrix[:, 0, 0], [np.nan, -1, -0.25])
    assert np.isnan(shared).all()


@pytest.mark.exhaustive
def test_nans_in_nested_batches_and_from_solvers():
    def square_root(a, shift):
        return solvers.root(lambda x: x * x - a - shift, 0.0, 10.0)

    f = function(square_root, errors="nan")
    grid = jax.vmap(jax.vmap(f, (0, None)), (None, 0))
    a, shifts = jnp.array([4.0, -1.0, 9.0]), jnp.array([0.0, 5.0])
    assert_allclose(grid(a, shifts), jnp.sqrt(a + shifts[:, None]), rtol=1e-5)
    slopes = jax.grad(lambda a: grid(a, shifts).sum())(a)
    assert_allclose(slopes, (0.5 / jnp.sqrt(a + shifts[:, None])).sum(0), rtol=1e-4)


@pytest.mark.exhaustive
def test_other_errors_are_still_raised_with_nans():
    with Refusal(Exception, "LinAlgError", 9, 8, at="np.linalg.solve"):
        function(solved, errors="nan")(jnp.ones((9, 8)), jnp.ones(9)).block_until_ready()
