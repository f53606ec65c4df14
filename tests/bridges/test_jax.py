"""Kernels under JAX's transformations, against JAX's own operations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.bridged import Law, Spring, fill, gather, relax, roughness, steps, stretched
from support.diagnostics import Refusal

import unspool

jax = pytest.importorskip("jax")

import jax.numpy as jnp  # noqa: E402
from jax.test_util import check_grads  # noqa: E402

from unspool.jax import function  # noqa: E402

rough = function(roughness)
X = np.random.default_rng(0).random(8, np.float32)


def test_both_modes_to_second_order():
    with jax.enable_x64():
        x = jnp.asarray(X, jnp.float64)
        check_grads(jax.jit(lambda x, gain: rough(x, gain, 2)), (x, 1.5), order=2)


def test_traced_numbers_under_jit_and_grad():
    value, gradients = jax.jit(jax.value_and_grad(rough, (0, 1)))(X, 1.5, 2)
    wanted, (dx, dgain) = unspool.value_and_grad(roughness, wrt=("x", "gain"))(X, 1.5, 2)
    assert value.dtype == jnp.float32
    assert_allclose([value, *gradients[0], gradients[1]], [wanted, *dx, dgain], rtol=1e-5)


def test_structs_under_vmap_and_scan():
    def ours(x, gain):
        return function(steps)(x, Law(gain, X[1:], 2)).weights

    def theirs(x, gain):
        return gain * X[1:] * jnp.diff(x) ** 2

    def loss(f, batch, gain):
        def trip(gain, rows):
            return gain + jax.vmap(f, (0, None))(rows, gain).mean(), None

        return jax.lax.scan(trip, gain, batch)[0]

    batch = jnp.asarray(np.random.default_rng(1).random((3, 2, 8), np.float32))
    got, wanted = (jax.grad(loss, (1, 2))(f, batch, jnp.float32(2)) for f in (ours, theirs))
    assert_allclose(got[0], wanted[0], atol=1e-6)
    assert_allclose(got[1], wanted[1], rtol=1e-5)


def test_arrays_are_never_written():
    x, out = jnp.asarray(X), jnp.ones(8)
    result, pullback = jax.vjp(function(fill), x, out)
    cotangent = jnp.ones(8)
    assert_allclose((result, *pullback(cotangent)), (X**2 + 2, 2 * X, 2 * out), rtol=1e-6)
    assert_array_equal((out, cotangent), 1)


def test_numbers_that_are_not_jaxs_keep_their_64_bits():
    low_bits = function(lambda x, seed: x[0] + (seed >> 40))
    assert low_bits(jnp.zeros(1), 5 << 40) == 5


def test_outgrowing_the_budget_changes_nothing():
    def slopes(memory):
        return jax.grad(lambda x: function(relax, memory=memory)(x, 2000).sum())(jnp.asarray(X))

    assert_allclose(slopes(8192), slopes(None), rtol=1e-5)


def test_an_index_error_surfaces_and_the_next_call_works():
    f = jax.jit(function(gather))
    with pytest.raises(Exception, match=r"(?s)IndexError.*x\[idx\[i\]\]"):
        f(X, jnp.array([8])).block_until_ready()
    assert f(X, jnp.array([-1])) == X[-1]


def test_subnormal_numbers_are_not_flushed():
    assert jax.jit(function(lambda x: x[0] * 1e-30 * 1e-10 > 0))(jnp.ones(1))


def test_a_shape_that_depends_on_data_is_refused_with_its_line():
    def first(x, count):
        return np.zeros(count[0]) + x[0]

    with Refusal(unspool.CompileError, "shape", at="np.zeros(count[0])"):
        function(first)(jnp.ones(1), jnp.array([2]))


def test_the_gradient_of_a_python_float():
    wanted = unspool.grad(roughness, wrt="gain")(X, 1.5, 2)
    assert_allclose(jax.grad(rough, 1)(X, 1.5, 2), wanted, rtol=1e-6)
    assert jax.grad(function(lambda a, b: a * b), (0, 1))(2.0, 3.0) == (3.0, 2.0)


def test_a_function_whose_writes_would_be_lost_is_refused():
    def clear(out):
        out[0] = 0.0

    with Refusal(TypeError, "`out`", at="out[0] = 0.0", hint="`return out`"):
        function(clear)(X)


def test_the_hessian_of_a_batch():
    def theirs(x):
        return jnp.sum(X[1:3] * jnp.diff(x) ** 3)

    def ours(x):
        return function(steps)(x, Law(1.0, X[1:3], 3)).weights.sum()

    batch = jnp.asarray(X[:6].reshape(2, 3))
    assert_allclose(*(jax.vmap(jax.hessian(f))(batch) for f in (ours, theirs)), atol=1e-6)


def test_second_derivatives_through_a_scan():
    def twice(f):
        return lambda k: jax.lax.scan(lambda state, _: (f(state), None), k, length=2)[0]

    ours, theirs = twice(function(lambda k: np.sin(k))), twice(jnp.sin)
    assert_allclose(*(jax.grad(jax.grad(f))(0.5) for f in (ours, theirs)), rtol=1e-5)


def test_a_batch_is_one_call_in_either_order_with_grad():
    rows = jnp.asarray(np.random.default_rng(2).random((5, 8), np.float32))
    one = jax.grad(lambda x: rough(x, 1.5, 2))
    whole = jax.grad(lambda batch: jax.vmap(lambda x: rough(x, 1.5, 2))(batch).sum())
    for slopes in (jax.vmap(one), whole):
        assert_allclose(slopes(rows), np.stack(list(map(one, rows))), rtol=1e-4, atol=1e-5)
        assert "scan" not in str(jax.make_jaxpr(slopes)(rows))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_halves_are_computed_in_float32(dtype):
    x = X.astype(dtype)
    value, gradient = jax.value_and_grad(rough)(jnp.asarray(x), 1.5, 2)
    wanted, slopes = jax.value_and_grad(rough)(x.astype(np.float32), 1.5, 2)
    assert (value.dtype, gradient.dtype, value) == (jnp.float32, dtype, wanted)
    assert_array_equal(gradient, slopes.astype(dtype))
    assert_allclose(rough(x, 1.5, 2), wanted, rtol=1e-6)


def test_explain_covers_both_passes():
    assert rough.explain(jnp.asarray(X), 1.5, 2) == unspool.value_and_grad(roughness).explain(
        X, 1.5, 2
    )


@pytest.mark.parametrize(
    ("body", "name"), [(lambda x: jnp.exp(x), "exp"), (lambda x: jnp.add(x, x), "add")]
)
def test_a_function_of_jax_in_the_body_names_numpys(body, name):
    with pytest.raises(unspool.CompileError, match=rf"(?s)`jnp\.{name}`.*`np\.{name}`"):
        function(body)(X)


def test_a_list_of_like_objects_with_traced_numbers():
    def theirs(x, springs):
        return sum(s.stiffness * jnp.sum((x - s.ends) ** 2) for s in springs)

    springs = [Spring(jnp.asarray(X[:3] * k), 1.0 + k, 2) for k in range(6)]
    with jax.enable_x64():
        ours, wanted = (
            jax.jit(jax.value_and_grad(f, 1, allow_int=True))(X[3:6], springs)
            for f in (function(stretched), theirs)
        )
    assert ours[0].dtype == jnp.float32
    assert_allclose(*([y, g[4].stiffness, *g[4].ends] for y, g in (ours, wanted)), rtol=1e-5)
