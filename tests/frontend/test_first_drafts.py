"""Small things that people write in a first draft."""

import dataclasses
import logging
import math
import threading

import numpy as np
import pytest
from support.diagnostics import Refusal
from support.tracing import Programs, assert_matches_python, run

import unspool
from unspool import CompileError, parallel

POINTS = np.random.default_rng(0).uniform(-1, 1, (7, 3))
WIDE = np.random.default_rng(1).uniform(-1, 1, (3, 40))
sums, extremes, roundings = Programs(), Programs(), Programs()


@sums
def plain_sum(x, n):
    s = 0
    for i in range(n):
        s += x[i] ** 2
    return np.sum(np.cos(s))


@sums
def sum_that_is_read_while_still_a_number(x, n):
    h, loss = 0.5, 0.0
    for i in range(n):
        loss += np.sum(np.cos(h))
        h = np.tanh(x[i] + h)
    return loss


@sums
def forces_with_no_neighbour(x, n):
    out = np.zeros_like(x)
    for i in parallel(len(x)):
        f = 0
        for j in range(n):
            if x[j, 0] < x[i, 0]:
                f += x[j] - x[i]
        out[i] = f / 2 + 1
        out[i] += f
    return np.sum(out**2)


@sums
def parallel_sum_in_a_time_loop(x, n):
    s = 0
    for t in range(n + 1):
        for i in parallel(len(x)):
            for _ in parallel(2):
                s -= x[i, 1:] * t
    return np.sum(s * s)


@sums
def sum_that_is_indexed(x, n):
    s = 0.0
    for i in range(n + 1):
        s = s + x[i]
    s[0] *= 3
    return s @ s


@pytest.mark.parametrize("x", [POINTS, WIDE], ids=["short", "long"])
@pytest.mark.parametrize("function", sums.all)
def test_a_sum_of_arrays_can_start_from_a_number(function, x):
    for n in (0, 2):
        assert_matches_python(function, x, n)


@extremes
def nearest(x):
    best, where, point = np.inf, -1, None
    for i in parallel(len(x)):
        d = np.sum(x[i] ** 2)
        if 0 < d < best and i != 5:
            best, where = d, i
            point = 2 * x[i]
    return best + where + (0.0 if point is None else point[1])


@extremes
def both_ends(x):
    low, high, last = 0, 0, (-1, -1)
    for i, j in parallel(x.shape):
        if x[i, j] < low:
            low = x[i, j]
        if high <= (v := np.floor(2 * x[i, j])):
            high = v
            last = (i, j)
    return low + high + 10 * last[0] + last[1]


@extremes
def closest_pair(x):
    best, a, b = 1e9, 0, 0
    for i in parallel(len(x)):
        for j in parallel(i):
            for k in range(2):
                if abs(x[i, k] - x[j, k]) < best:
                    best, a, b = abs(x[i, k] - x[j, k]), i, j
    return best + a + b / 8


@pytest.mark.parametrize(
    "x", [POINTS, np.zeros((3, 3)), np.ones((3, 3)), -np.ones((2, 3)), POINTS[:0]], ids=range(5)
)
@pytest.mark.parametrize("function", extremes.all)
def test_a_parallel_loop_keeps_an_extreme_by_if(function, x):
    assert_matches_python(function, x)


def test_an_extreme_that_decides_anything_else_is_refused():
    def records(x):
        best, count = 0.0, np.zeros(len(x))
        for i in parallel(len(x)):
            if x[i] > best:
                best = x[i]
                count[i] = 1
        return count

    with Refusal(CompileError, "`best`", at="if x[i] > best:", hint="`best = max(best, v)`"):
        run(records, POINTS[:, 0])


@pytest.mark.parametrize("function", [nearest, forces_with_no_neighbour, plain_sum])
def test_their_derivatives_are_right(function):
    args = (POINTS,) if function is nearest else (POINTS, 3)
    unspool.check_grad(function, order=2)(*args)


@roundings
def elementwise(x, out):
    for i in parallel(len(x)):
        out[i, 0] = np.floor(x[i, 0] * 9)
        out[i, 1] = min(max(np.ceil(x[i, 1] * 9) - 1, -2.0), len(x) - 1)
        out[i, 2] = round(x[i, 2] * 9, 0) if x[i, 0] > 0 else 2.0
        out[i, 2] += np.rint(x[i, 0])


@roundings
def through_an_array(x, out):
    cells = np.round(x / 0.1)
    out[:] = np.clip(cells, -3, 3) % 2


@pytest.mark.parametrize("function", roundings.all)
def test_a_whole_float_goes_into_an_array_of_integers(function):
    assert_matches_python(function, POINTS, np.zeros((7, 3), np.int32))


def test_a_float_that_may_not_be_whole_does_not():
    def spoiled(x, out):
        cells = np.floor(x)
        cells[0] += x[1]
        out[:] = cells

    with Refusal(CompileError, "int64", at="out[:] = cells", hint="`int(...)`"):
        run(spoiled, POINTS, np.zeros((7, 3), int))
    with pytest.raises(ValueError, match="NaN"):
        run(elementwise, POINTS * math.nan, np.zeros((7, 3), int))


@dataclasses.dataclass
class Model:
    weight: float
    other: object


def test_a_field_that_cannot_be_taken_matters_only_if_it_is_used():
    slope = unspool.grad(lambda model: model.weight**2, device="interpreter")
    cyclic = Model(3.0, None)
    cyclic.other = Model(1.0, cyclic)
    others = [{1}, threading.Lock(), logging.getLogger("a.b"), np.array(["a"]), [[1], [2, 3], b""]]
    for model in (cyclic, *(Model(3.0, other) for other in others)):
        assert slope(model).weight == slope(model).weight == 6.0
    with Refusal(TypeError, "`model.other`", "set"):
        unspool.jit(lambda model: len(model.other))(Model(1.0, {1}))
