"""A sparse Jacobian has every entry of the dense one, and keeps its pattern only while it may."""

import pickle

import numpy as np
import pytest
import scipy.sparse

import unspool
from unspool import parallel
from unspool.dispatch.sparsity import detection, sweeps

RNG = np.random.default_rng(0)


def differences(f, x, *args):
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    return np.array([np.ravel(f(x + h, *args) - f(x - h, *args)) for h in steps]).T / 2e-6


def assert_right(jacobian, f, x, *args):
    found = jacobian(x, *args)
    assert type(found) is scipy.sparse.csr_array
    np.testing.assert_allclose(found.toarray(), differences(f, x, *args), atol=1e-6)
    return found


def sparse(f, transformation=unspool.jacobian, **options):
    return transformation(f, sparse=True, **{"device": "interpreter", **options})


@pytest.fixture
def searches(monkeypatch):
    """Has an item for each time that a graph is turned into a pattern."""
    calls, search = [], detection.reachable_inputs
    monkeypatch.setattr(detection, "reachable_inputs", lambda *a: calls.append(1) or search(*a))
    return calls


def banded(x):
    r = (3 - 2 * x) * x + 1
    r[1:] -= x[:-1] * x[1:]
    r[:-1] -= 2 * x[1:]
    return r


def test_an_entry_that_is_zero_at_first_stays_in_a_pattern_that_is_found_once(searches):
    jacobian = sparse(banded, device="cpu")
    first = assert_right(jacobian, banded, np.zeros(30))
    assert first.nnz == 88
    first.eliminate_zeros()
    assert assert_right(jacobian, banded, RNG.random(30)).nnz == 88
    assert len(searches) == 1
    assert assert_right(pickle.loads(pickle.dumps(jacobian)), banded, RNG.random(7)).nnz == 19


def springs(x, links):
    force = np.zeros_like(x)
    for e in parallel(len(links)):
        a, b = links[e]
        gap = x[b] - x[a]
        force[a] += gap * np.linalg.norm(gap)
        force[b] -= gap * np.linalg.norm(gap)
    return force


def test_the_pattern_follows_an_index_array_that_is_changed_in_place(searches):
    jacobian, links = sparse(springs), np.array([[0, 1], [2, 3], [4, 5]])
    for _ in range(2):
        assert assert_right(jacobian, springs, RNG.random((6, 2)), links).nnz == 48
    assert len(searches) == 1
    links[1] = 1, 4
    assert assert_right(jacobian, springs, RNG.random((6, 2)), links).nnz == 40


def branching(x):
    r = np.zeros(len(x))
    for i in range(len(x)):
        if x[i] > 0.5:
            r[i] = x[i - 1] * x[i]
        else:
            r[i - 2] += x[int(x[i] * len(x))]
    return r


def cutoff(x):
    return np.where(abs(x[:, None] - x) < 0.02, np.sin(x[:, None] - x), 0).sum(axis=1)


def peaks(x):
    return np.sort(x)[::2] * x.max() + np.cumsum(x)[::2]


def on_a_sum(x):
    r = x * x
    if np.sum(np.sin(40 * x)) > 0:
        r[1:] += x[:-1]
    return r


@pytest.mark.parametrize("f", [branching, cutoff, peaks, on_a_sum])
def test_the_pattern_follows_the_values(f):
    jacobian = sparse(f)
    for seed in range(4):
        found = assert_right(jacobian, f, np.random.default_rng(seed).random(24))
        assert found.nnz < 24 * 24 / 2


def test_a_choice_among_neighbours_does_not_change_the_pattern(searches):
    def upwind(u):
        return np.where(u > 0, u * (u - np.roll(u, 1)), u * (np.roll(u, -1) - u))

    jacobian = sparse(upwind)
    assert_right(jacobian, upwind, RNG.normal(size=12))
    searches.clear()
    assert assert_right(jacobian, upwind, RNG.normal(size=12)).nnz == 36
    assert not searches


def arrowhead(x):
    r = x * x[0]
    r[0] = np.sum(np.sin(x))
    return r


def test_a_full_row_and_a_full_column_take_three_seeds():
    found = assert_right(sparse(arrowhead), arrowhead, RNG.random(40))
    assert found.nnz == 3 * 40 - 2
    assert [len(sweep.table) for sweep in sweeps.sweeps_for(found)] == [2, 1]


def hub(x):
    return np.sum(np.cos(x[1:] * x[0])) + np.sum(np.diff(x) ** 4)


def at_kinks(x):
    softplus = np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))
    return np.sum(softplus) + np.sum(np.cos(np.linalg.norm(np.diff(x).reshape(-1, 2), axis=1)))


@pytest.mark.parametrize(("f", "x"), [(hub, RNG.random(30)), (at_kinks, np.zeros(9))])
def test_a_sparse_hessian_is_the_dense_one(f, x):
    found = sparse(f, unspool.hessian)(x)
    np.testing.assert_allclose(found.toarray(), unspool.hessian(f, device="interpreter")(x))
    assert found.nnz < 6 * len(x)


@unspool.custom_gradient(lambda a, out, cotangent: cotangent * out)
def exponential(a):
    return np.exp(a)


def test_a_rule_has_its_own_pattern():
    def ruled(x):
        return exponential(x)[1:] * x[:-1]

    assert assert_right(sparse(ruled), ruled, RNG.random(20)).nnz == 38


@pytest.mark.exhaustive
def test_a_rule_that_iterates_is_a_dense_block():
    def solved(x):
        r = x * x
        r[:3] = unspool.solvers.cg(lambda v: (2 + x[:3]) * v + v.sum(), x[3:6], tolerance=1e-14)
        return r

    assert assert_right(sparse(solved), solved, RNG.random(10)).nnz == 3 * 6 + 7


def test_several_results_and_arguments_give_blocks_and_effects_happen_once(capsys):
    def step(x, gain, calls):
        calls[0] += 1
        print("step")
        return {"y": gain * np.diff(x), "count": len(x), "total": x[0] * x[1]}

    x, calls = RNG.random(5).astype(np.float32), np.zeros(1, int)
    found = sparse(step, wrt=("x", "gain"))(x, 2.0, calls)
    assert (calls[0], capsys.readouterr().out, found["count"]) == (1, "step\n", None)
    np.testing.assert_allclose(found["y"][0].toarray(), 2 * np.diff(np.eye(5), axis=0))
    np.testing.assert_allclose(found["y"][1].toarray(), np.diff(x)[:, None])
    assert (found["total"][0].shape, found["total"][0].dtype) == ((1, 5), np.float32)
    assert found["total"][1].nnz == 0


def test_it_is_only_for_python_to_call():
    jacobian = sparse(banded)
    with pytest.raises(unspool.CompileError, match="sparse=True"):
        unspool.jit(lambda x: jacobian(x))(np.ones(5))
    with pytest.raises(TypeError, match="Jacobian"):
        unspool.jvp(jacobian)
