"""Files that were written for Numba, as they are. Numba, or the bare function, is the oracle."""

import math

import numba
import numpy as np
import pytest
from support.diagnostics import Refusal

import unspool
from unspool import CompileError
from unspool.ir import nodes
from unspool.ir.traverse import walk

njit, prange, List = numba.njit, numba.prange, numba.typed.List


def interpreted(function):
    return unspool.jit(function, device="interpreter")


def parallel_loops(function, *args):
    specialization, _ = interpreted(function)._dispatcher.find(args, {})
    ops = walk(specialization.trace.function.body.ops)
    return sum(isinstance(op, nodes.Parallel) and op.unproven for op in ops)


@numba.jit(nopython=True, cache=False, inline="always")
def pair(r, depth=4.0):
    return depth * (r**-12 - r**-6)


@njit(parallel=True, fastmath=True)
def energy(x):
    total, count = 0.0, np.zeros(len(x), dtype=numba.int32)
    for i in prange(x.shape[0]):
        for j in numba.prange(i):
            total += pair(math.sqrt(np.sum((x[i] - x[j]) ** 2)))
            count[i] += numba.types.intp(1)
    return total / numba.float64(count.sum())


def test_a_decorated_function_compiles_and_has_derivatives():
    x = np.random.default_rng(0).uniform(0, 4, (5, 3))
    plain = sum(pair.py_func(math.dist(x[i], x[j])) for i in range(5) for j in range(i)) / 10
    assert unspool.jit(energy)(x) == pytest.approx(plain)
    unspool.check_grad(interpreted(energy))(x)


def test_a_derivative_in_compiled_code_knows_the_parameters():
    def slope(r):
        return unspool.grad(pair, wrt="depth")(r, 1.0)

    assert interpreted(slope)(2.0) == pytest.approx(2.0**-12 - 2.0**-6)


def running(x):
    for i in prange(1, len(x)):
        x[i] += x[i - 1]
    return x


def doubled(x):
    for i in prange(len(x)):
        x[i] *= 2
    return x


def product_up_to_zero(x):
    total = 1.0
    for i in prange(len(x)):
        if x[i] == 0:
            break
        total *= x[i]
    return total


@pytest.mark.parametrize(
    ("function", "loops"),
    [
        (running, 0),
        (njit(running), 0),
        (njit(doubled), 0),
        (njit(parallel=True)(doubled), 1),
        (njit(parallel=True)(product_up_to_zero), 0),
    ],
)
def test_prange_is_parallel_only_where_numba_makes_it_so(function, loops):
    x = np.array([2.0, 3.0, 0.0, 5.0])
    assert parallel_loops(function, x) == loops
    wanted = getattr(function, "py_func", function)(x.copy())
    np.testing.assert_array_equal(interpreted(function)(x), wanted)


def test_only_the_outermost_prange_is_parallel():
    assert parallel_loops(energy, np.eye(3)) == 1


def test_integers_and_signatures_are_numbas():
    @njit("int32(float64, int32)")
    def scaled(x, k):
        return x * k + k / 2

    @njit
    def brightness(pixels):
        total = 0
        for p in pixels:
            total += p
        first = pixels[0]
        return (
            total,
            first + pixels[1],
            first << 4,
            first * -2,
            scaled(7, first),
            numba.uint8(total),
        )

    pixels = np.array([201, 100, 255], np.uint8)
    assert interpreted(brightness)(pixels) == brightness(pixels)


@numba.vectorize
def soft(x, edge):
    return x * x if x < edge else edge * (2 * x - edge)


@numba.vectorize(["int64(int64, int64)", "float32(float32, float32)", "f8(f8, f8)"])
def steps(x, limit):
    count = 0
    while x < limit:
        x, count = x * 2, count + 1
    return count


@numba.vectorize(["float64(float64)"], target="parallel")
def cube(x):
    return x**3


@pytest.mark.parametrize("dtype", [np.int32, np.float32, np.float64])
def test_vectorize_broadcasts_and_chooses_a_signature(dtype):
    x, limit = np.array([[1], [3]], dtype), np.array([2, 9, 40], dtype)
    for args in ((x, limit), (x, 7), (x[0, 0], limit[2])):
        got, wanted = interpreted(steps)(*args), steps(*args)
        np.testing.assert_array_equal(got, wanted, strict=True)


def test_vectorized_helpers_have_gradients():
    def loss(x, edge):
        out = np.empty_like(x)
        cube(x, out)
        return np.sum(soft(x, edge) + out) + soft(edge, 5.0)

    x = np.array([0.5, 2.0])
    by_x, by_edge = unspool.grad(loss, wrt=("x", "edge"))(x, 1.0)
    np.testing.assert_allclose([*by_x, by_edge], [1.75, 14.0, 4.0])


def test_typed_lists_go_in_and_are_written():
    @njit
    def weigh(weights, rows):
        total = 0.0
        for k in range(len(rows)):
            total += weights[k] * rows[k].sum()
        weights[0] = 9.0
        return total

    weights, rows = List([2.0, 3.0]), List([np.ones(2), np.ones(5)])
    assert interpreted(weigh)(weights, rows) == 19.0
    assert list(weights) == [9.0, 3.0]


def test_a_jitclass_is_a_struct():
    @numba.experimental.jitclass([("k", numba.float64)])
    class Spring:
        def __init__(self, k):
            self.k = k

        @property
        def half(self):
            return self.k / 2

        def energy(self, x):
            return self.half * x**2

    def both(x, spring):
        return spring.energy(x) + Spring(x).energy(2.0)

    assert unspool.grad(both, device="interpreter")(3.0, Spring(5.0)) == 17.0


def test_declared_types_and_stores_truncate_as_in_numba():
    @njit(locals={"k": numba.int32, "state": numba.uint8, "n": numba.int64, "i": numba.uint16})
    def quantised(x, n, pixels):
        k, state, out = x[0] * 30, 7, np.zeros(3, np.int32)
        for i in range(np.floor(x[1]) + 1):
            state = state * 31 + k
            out[i] = x[i] * n
        out[0] += x[1]
        out[1] /= 2
        return k, state, out[0], out[1], out[2], (pixels + 200)[0]

    args = (np.array([0.37, 2.5, -1.3]), 4.9, np.array([100], np.uint8))
    assert interpreted(quantised)(*args) == quantised(*args)


def test_scratch_space_for_each_thread_is_not_shared():
    @njit(parallel=True)
    def squares(x):
        scratch, out = np.zeros(numba.get_num_threads()), np.empty_like(x)
        for i in prange(len(x)):
            scratch[numba.get_thread_id()] = x[i]
            out[i] = scratch[numba.get_thread_id()] ** 2
        return out

    assert list(interpreted(squares)(np.arange(3.0))) == [0, 1, 4]


@numba.guvectorize(["void(f8[:], f8[:], f8, f8[:], f8[:])"], "(n),(),()->(n),()")
def smoothed(x, rate, start, path, last):
    for k in range(len(x)):
        start += rate[0] * (x[k] - start)
        path[k] = start
    last[0] = start


def test_guvectorize_broadcasts_over_the_outer_axes():
    x, rate = np.arange(8).reshape(2, 1, 4), np.array([0.1, 0.5, 0.9])
    for args in ((x, rate, 1.0), (x[0, 0], 0.5, 2)):
        for got, wanted in zip(interpreted(smoothed)(*args), smoothed(*args), strict=True):
            np.testing.assert_allclose(got, wanted, strict=True)
    unspool.check_grad(interpreted(lambda rate: smoothed(x, rate, 1.0)[1].sum()))(rate)


def test_guvectorize_without_signatures_writes_its_outputs():
    @numba.guvectorize("(n),(n)->()")
    def dot(a, b, out):
        out[0] = np.sum(a * b)

    out = np.zeros(2)
    interpreted(lambda a, b, out: dot(a, b, out))(np.eye(2, 5), np.arange(5.0), out)
    assert list(out) == [0, 1]
    with Refusal(ValueError, at="dot(a, b, out)"):
        interpreted(lambda a, b, out: dot(a, b, out))(np.eye(2, 5), np.ones(1), out)


def test_a_stencil_leaves_its_border():
    @numba.stencil(cval=9.0, standard_indexing=("w",))
    def skew(a, w):
        return w[0] * a[-1, 0] + w[1] * a[0, 2]

    @numba.stencil(neighborhood=((-2, 0),))
    def window(a):
        return a[-2:1].sum()

    a, w = np.arange(12).reshape(3, 4), np.array([0.5, 2.0])
    flat, slid = interpreted(lambda a, w: (skew(a, w), window(a[0])))(a, w)
    wanted = np.full((3, 4), 9.0)
    wanted[1:, :2] = 0.5 * a[:-1, :2] + 2 * a[1:, 2:]
    np.testing.assert_array_equal(flat, wanted, strict=True)
    assert list(slid) == [0, 0, 3, 6]


def test_a_stub_for_an_overload_is_not_taken_at_its_word():
    def clear(x):
        pass

    with pytest.raises(CompileError, match="@overload"):
        interpreted(njit(lambda x: clear(x)))(np.ones(4))


def test_a_typed_dict_is_filled():
    @njit
    def tally(keys):
        counts = numba.typed.Dict.empty(key_type=numba.int64, value_type=numba.float64)
        for key in keys:
            counts[key] = counts.get(key, 0.0) + 0.5
        return counts

    assert interpreted(tally)(np.array([7, 2, 7])) == {7: 1.0, 2: 0.5}


def test_what_is_refused_is_named():
    with pytest.raises(CompileError, match="typeof") as refusal:
        interpreted(lambda x: numba.typeof(x))(np.ones(4))
    assert __file__ in str(refusal.value)
