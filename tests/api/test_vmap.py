"""`vmap` gives what a loop over the rows gives, as one parallel loop."""

import pickle
from typing import NamedTuple

import numpy as np
import pytest
from support.diagnostics import Refusal
from support.tracing import assert_same

import unspool
from unspool import CompileError, grad, jvp, vmap
from unspool.dispatch.stages import Variant
from unspool.ir import nodes
from unspool.ir.traverse import walk

X = np.random.default_rng(0).random((19, 6))
W = np.linspace(0.5, 1.5, 19)


class Pair(NamedTuple):
    first: np.ndarray
    second: np.ndarray


def shuffled(x, gain=0.7, rounds=3):
    v = x.copy()
    for _ in range(rounds):
        v = np.tanh(gain * v).reshape(2, -1).T.copy().reshape(-1)
    return v @ np.arange(len(v))


def halved(x, rounds):
    for _ in range(rounds):
        x = x[::2] * 2.0
    return x


@vmap(over="x")
def decorated(x, gain):
    return x.sum() * gain


def test_results_are_stacked_leaf_by_leaf():
    def parts(pair, shift):
        return {"sum": pair.first.sum() + shift, "outer": np.outer(pair.first, [pair.second, 1])}

    found = vmap(parts)(Pair(X, W), 2)
    assert_same(found["sum"], X.sum(axis=1) + 2)
    assert_same(found["outer"], np.stack([X * W[:, None], X], axis=2))


def test_several_parameters_and_two_levels():
    assert_same(vmap(shuffled, over=("x", "gain"))(X, W), np.array(list(map(shuffled, X, W))))
    products = vmap(vmap(lambda a, b: a * b, over="b"), over="a")
    assert_same(products(W, X[0]), np.outer(W, X[0]))


def test_it_composes_with_derivatives_in_either_order():
    each, one = vmap(shuffled), grad(shuffled, device="interpreter")
    wanted = np.array([one(x) for x in X])
    assert_same(vmap(grad(shuffled))(X), wanted)
    assert_same(grad(lambda rows: each(rows).sum())(X), wanted)
    _, tangents = vmap(jvp(shuffled), over=("x", "tangents"))(X, tangents=X[::-1])
    assert_same(tangents, np.sum(wanted * X[::-1], axis=1))


@pytest.mark.parametrize("function", [shuffled, grad(shuffled)])
def test_the_batch_is_one_parallel_loop(function):
    specialization, _ = vmap(function)._dispatcher.find((X,), {})
    code = specialization.program.stage.finished(Variant(optimistic=True)).body.ops
    assert not any(
        isinstance(op, nodes.Parallel) for op in walk(o for o in code if isinstance(o, nodes.Loop))
    )
    (kernel,) = (
        op
        for op in code
        if isinstance(op, nodes.Parallel)
        and op.body.ops
        and any(isinstance(inner, nodes.Loop) for inner in walk([op]))
    )
    assert len(kernel.extents) == 1


def test_a_shape_that_only_a_run_tells():
    assert_same(vmap(halved)(X, 2), X[:, ::4] * 4)
    assert_same(
        grad(lambda rows: vmap(halved)(rows, 2).sum())(X)[:, :2], np.tile([4.0, 0], (19, 1))
    )


def test_rows_are_written_in_place():
    def scale(row, factor):
        row *= factor

    rows = X.copy()
    assert vmap(scale, over=("row", "factor"))(rows, W) is None
    assert_same(rows, X * W[:, None])


def test_an_empty_batch_keeps_the_other_axes():
    assert vmap(lambda x: x * 2)(X[:0]).shape == (0, 6)


def test_it_can_be_pickled():
    assert_same(pickle.loads(pickle.dumps(decorated))(X, 2.0), 2 * X.sum(axis=1))
    assert_same(pickle.loads(pickle.dumps(vmap(grad(shuffled))))(X[:2])[1], grad(shuffled)(X[1]))


def overwrite(x, out):
    out[0] = x[0]


@pytest.mark.parametrize(
    ("call", "error", "terms"),
    [
        (lambda: vmap(shuffled, over=("x", "gain"))(X, W[1:]), ValueError, ["`vmap`", 19, 18]),
        (lambda: vmap(shuffled, over="gain")(X, 0.5), TypeError, ["`vmap`", "`gain`", "float"]),
        (lambda: vmap(shuffled, over="y")(X), CompileError, ["`over`", "'y'"]),
        (lambda: vmap(lambda n: np.ones(n))(np.array([2, 3])), ValueError, ["`vmap`", 2, 3]),
        (lambda: vmap(overwrite)(X, W.copy()), CompileError, ["`out[0]`"]),
        (lambda: unspool.vmap(shuffled, wrt="x"), TypeError, ["'wrt'"]),
    ],
)
def test_a_misuse_names_its_cause(call, error, terms):
    with Refusal(error, *terms):
        call()
