"""What each public transformation gives, against closed forms."""

import inspect
import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.diagnostics import Refusal

import unspool
from unspool import grad, hvp, jacobian, jit, jvp, parallel, value_and_grad, vjp

X = np.array([0.5, -1.0, 2.0])
V = np.array([1.0, 2.0, -3.0])


def cubes(x, gain=2.0, *, shift=0.0):
    """A sum of cubes."""
    total = shift
    for i in parallel(len(x)):
        total += gain * x[i] ** 3
    return total


def square_into(x, out):
    for i in parallel(len(x)):
        out[i] = x[i] * x[i]
    return out


def square_in_place(x):
    total = 0.0
    for i in range(len(x)):
        x[i] = x[i] * x[i]
        total += x[i] * x[i]
    return total


def outer(x, y):
    out = np.zeros((len(x), len(y)))
    for i, j in parallel((len(x), len(y))):
        out[i, j] = x[i] * math.sin(y[j])
    return out


@dataclass(frozen=True)
class Law:
    gain: float
    weights: np.ndarray
    count: int
    label: str = "law"

    def __post_init__(self):
        assert self.count > 0 and self.gain > 0


class Pair(NamedTuple):
    total: float
    count: int


def lawful(law):
    total = 0.0
    for i in range(law.count):
        total -= law.gain * law.weights[i] ** 2
    return total


def test_calls_take_keywords_and_defaults():
    f = jit(cubes)
    assert f(X) == cubes(X)
    assert f(X, 3.0) == cubes(X, 3.0)
    assert f(shift=1.0, gain=0.5, x=X) == cubes(X, 0.5, shift=1.0)
    assert f(X, shift=4.0) == cubes(X, shift=4.0)
    with pytest.raises(TypeError, match=r"cubes.*'x'"):
        f()


def test_variadic_parameters_are_tuples_and_dicts():
    def blend(*terms, **weights):
        return terms[0] * weights["a"] + terms[1] * weights["b"]

    assert grad(blend, wrt=("terms", "weights"))(2.0, 3.0, a=5.0, b=7.0) == (
        (5.0, 7.0),
        {"a": 2.0, "b": 3.0},
    )


@pytest.mark.parametrize(
    "transform",
    [jit, grad, value_and_grad, vjp, jacobian, unspool.check_grad, unspool.check_races],
)
def test_decorators_keep_the_name_docstring_and_signature(transform):
    for made in (transform(cubes), transform(device="cpu")(cubes)):
        assert (made.__name__, made.__doc__) == ("cubes", "A sum of cubes.")
        assert inspect.signature(made) == inspect.signature(cubes)


def test_the_gradient_has_the_form_of_wrt():
    assert_allclose(grad(cubes)(X), 6 * X**2)
    value, (dgain, dx) = value_and_grad(wrt=("gain", "x"))(cubes)(X, 3.0)
    assert (value, dgain) == (cubes(X, 3.0), (X**3).sum())
    assert type(dgain) is float
    assert_allclose(dx, 9 * X**2)


def test_a_gradient_has_its_arguments_dtype_and_belongs_to_the_caller():
    f = grad(cubes, wrt=("x", "gain"))
    first, dgain = f(X.astype(np.float32), np.float32(2))
    second, _ = f(np.ones(3, np.float32), np.float32(2))
    assert (first.dtype, type(dgain)) == (np.float32, np.float32)
    assert_allclose(first, 6 * X**2)
    assert not np.shares_memory(first, second)


def test_a_structs_gradient_skips_its_checks_and_has_none_for_other_fields():
    gradient = grad(lawful)(Law(2.0, X, 3))
    assert (type(gradient), gradient.gain, gradient.count, gradient.label) == (
        Law,
        -5.25,
        None,
        None,
    )
    assert_allclose(gradient.weights, -4 * X)


def test_results_keep_their_python_form():
    def summary(x, out):
        out[0] = x[0]
        return Pair(float(x[1]), len(x)), out, x[2], x[0] > 0, None

    out = np.zeros(2)
    pair, same, element, positive, nothing = jit(summary)(X, out)
    assert pair == Pair(-1.0, 3)
    assert (type(pair), type(pair.total), type(pair.count)) == (Pair, float, int)
    assert same is out
    assert (type(element), type(positive), nothing) == (np.float64, np.bool_, None)


def test_aux_is_part_of_the_value():
    def with_aux(x):
        return cubes(x), (len(x), x[0])

    (loss, aux), gradient = value_and_grad(with_aux, has_aux=True)(X)
    assert (loss, aux) == (cubes(X), (3, 0.5))
    assert_allclose(gradient, 6 * X**2)


def test_written_arguments_end_as_after_one_call():
    for transform in (grad, vjp, jacobian, unspool.check_grad, unspool.check_races):
        x = X.copy()
        transform(square_in_place)(x)
        assert_array_equal(x, X**2)


def test_a_pullback_can_be_repeated_and_ignores_later_changes():
    x, out, cotangent = X.copy(), np.zeros(3), V.copy()
    result, pullback = vjp(square_into)(x, out)
    assert result is out
    x[:], out[:] = 9.0, 7.0
    for _ in range(2):
        assert_allclose(pullback(cotangent), 2 * X * V)
    assert_array_equal(cotangent, V)
    assert_array_equal(out, 7.0)


def test_a_pullback_keeps_the_integers_that_bound_its_loops():
    def head(x, count):
        total = 0.0
        for i in range(count[0]):
            total += x[i]
        return total

    count = np.array([2])
    _, pullback = vjp(head)(X, count)
    count[0] = 3
    assert_array_equal(pullback(1.0), [1, 1, 0])


def test_derivatives_of_the_identity_do_not_alias_their_seeds():
    def identity(x):
        return x

    for derived in (vjp(identity)(X)[1](V), jvp(identity)(X, tangents=V)[1]):
        assert_array_equal(derived, V)
        assert not np.shares_memory(derived, V)


def test_forward_mode_leaves_its_tangents_alone():
    tangents = V.copy()
    value, slope = jvp(square_in_place)(X.copy(), tangents=tangents)
    assert_allclose((value, slope), ((X**4).sum(), 4 * X**3 @ V))
    assert_array_equal(tangents, V)


def test_tangents_take_the_form_of_a_gradient():
    law = Law(2.0, X, 3)
    gradient = grad(lawful)(law)
    product = hvp(lawful)(law, tangents=gradient)
    assert_allclose(product.gain, -2 * X @ gradient.weights)
    assert_allclose(product.weights, -4 * gradient.weights - 2 * X * gradient.gain)


@pytest.mark.parametrize(
    ("tangents", "error", "terms"),
    [
        ((V[:2], 1.0), ValueError, ["`tangents[0]`", (3,), (2,)]),
        (V, TypeError, ["`tangents`", "tuple", "ndarray"]),
        ((V, None), TypeError, ["`tangents[1]`", "float", "None"]),
        ((V * 1j, 1.0), TypeError, ["`tangents[0]`", "complex128"]),
    ],
)
def test_tangents_that_do_not_fit_are_refused(tangents, error, terms):
    with Refusal(error, *terms):
        jvp(cubes, wrt=("x", "gain"))(X, tangents=tangents)


@pytest.mark.parametrize(("n", "m"), [(5, 4), (9, 1), (0, 3)])
def test_the_jacobian_is_right_in_either_mode(n, m):
    def head(x, y):
        return outer(x[: min(len(x), 2)], y)

    x, y = np.arange(1.0, n + 1), np.linspace(0.1, 1, m)
    dx, dy = jacobian(head, wrt=("x", "y"))(x, y)
    assert_allclose(dx, np.einsum("ik,j->ijk", np.eye(n)[:2], np.sin(y)))
    assert_allclose(dy, np.einsum("i,jk->ijk", x[:2], np.diag(np.cos(y))))


def test_the_jacobian_of_a_tuple_has_a_block_for_each_float():
    def three(x, gain):
        return gain * x[0], len(x), square_into(x, np.zeros(len(x)))

    (a, b), nothing, (c, d) = jacobian(three, wrt=("x", "gain"))(X, 2.0)
    assert (a.tolist(), b, nothing, d.tolist()) == ([2, 0, 0], 0.5, None, [0, 0, 0])
    assert_allclose(c, np.diag(2 * X))


def test_transformations_accept_each_others_results():
    hessian = np.diag(12 * X)
    assert_allclose(jit(grad(jit(cubes)))(X), 6 * X**2)
    assert_allclose(jvp(grad(cubes))(X, tangents=V), (6 * X**2, hessian @ V))
    assert_allclose(jacobian(grad(cubes))(X), hessian)
    assert_allclose(jacobian(jacobian(cubes))(X), hessian)
    assert_allclose(grad(grad(cubes, wrt="gain"))(X), 3 * X**2)


def test_a_gradient_can_be_reversed_again():
    x = X.copy()
    (value, gradient), pullback = vjp(value_and_grad(square_in_place))(x)
    assert_allclose((x, gradient), (X**2, 4 * X**3))
    assert value == (X**4).sum()
    assert_allclose(pullback((2.0, V)), 8 * X**3 + 12 * X**2 * V)


def test_a_scalar_function_has_gradients_of_any_order():
    def f(x):
        return math.sin(2 * x)

    assert_allclose(value_and_grad(grad(grad(f)))(0.3), (-4 * math.sin(0.6), -8 * math.cos(0.6)))


def test_compositions_without_a_meaning_are_refused():
    with Refusal(TypeError, "`vjp`"):
        grad(vjp(cubes))
    with Refusal(TypeError, "`tangents`", "`jvp`", hint="`hvp`"):
        jvp(jvp(cubes))


def test_reverse_mode_goes_over_a_product_with_the_hessian():
    _, pullback = vjp(hvp(cubes))(X, tangents=V)
    assert_allclose(pullback(X), 12 * V * X)


def test_compiled_code_calls_a_jit_and_a_derivative():
    helper, slope = jit(cubes), grad(cubes)
    assert_allclose(grad(lambda x: 2 * helper(x))(X), 12 * X**2)
    assert_allclose(jit(lambda x: slope(x))(X), 6 * X**2)


class Model:
    def __init__(self, gain):
        self.gain = gain

    @jit
    def loss(self, x):
        return cubes(x, self.gain)

    @grad
    def by_own_fields(self, x):
        return self.loss(x)


def test_compiled_functions_work_as_methods():
    model = Model(2.0)
    assert model.loss(X) == cubes(X)
    model.gain = 3.0
    assert model.loss(x=X) == Model.loss(model, X) == cubes(X, 3.0)
    assert list(inspect.signature(model.loss).parameters) == ["x"]
    assert_allclose(grad(model.loss)(X), 9 * X**2)
    assert model.by_own_fields(X).gain == (X**3).sum()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"device": "tpu"}, ValueError),
        ({"memory": -1}, ValueError),
        ({"memory": "1 GB"}, TypeError),
        ({"argnums": 0}, TypeError),
    ],
)
def test_bad_options_are_refused_by_name(options, error):
    with pytest.raises(error, match=next(iter(options))):
        grad(cubes, **options)


def test_a_custom_gradient_holds_on_either_side_of_jit():
    rule = unspool.custom_gradient(lambda x, result, cotangent: 7.0 * cotangent)
    assert grad(rule(jit(lambda x: x * x)))(1.0) == grad(jit(rule(lambda x: x * x)))(1.0) == 7.0


def test_a_namespace_is_a_struct():
    gradient = grad(lawful)(SimpleNamespace(gain=2.0, weights=X, count=3))
    assert (gradient.gain, gradient.count) == (-5.25, None)


def test_a_struct_that_is_returned_is_the_same_object():
    def advance(scale, law):
        law.weights[0] *= scale
        return law.weights[0], law

    law = Law(0.1, X.copy(), 3)
    assert jit(advance)(2.0, law)[1] is law
    ((_, same), gradient) = value_and_grad(advance, has_aux=True)(2.0, law)
    assert same is law
    assert gradient == 1.0
    (_, same), (_, tangent) = jvp(advance)(2.0, law, tangents=1.0)
    assert same is law
    assert tangent.weights.tolist() == [2, 0, 0]
