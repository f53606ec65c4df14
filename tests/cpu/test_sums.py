"""Terms that iterations add to shared memory all arrive, accurately and in a repeatable order."""

import numpy as np
import pytest
from support.processors import PROCESSORS, compiled, overrate_work

from unspool import jit, parallel, value_and_grad
from unspool.backends.cpu import Cpu
from unspool.backends.cpu.executable import CpuExecutable
from unspool.backends.interpreter import interpret
from unspool.ir import build, ops
from unspool.ir.core import const
from unspool.ir.types import F32, I64, Array

MEMORY = 2**30
GRID = Array(F32, (None, None))


def window(x, out, radius):
    height, width = build.shape(x)

    def cell(i, j):
        def row(k):
            build.add_to(out, [i + k, j + 1], build.load(x, [i, j]))
            build.add_to(out, [i + k, j], build.load(x, [i, j]))

        build.for_(radius, [], row)

    build.parallel([height - radius, width - 1], cell)


def ring(x, out, _):
    def cell(i, j):
        for step in (-1, 2):
            at = [ops.mod(i + step, build.dim(x, 0)), ops.wrap(j - 1, build.dim(x, 1))]
            build.add_to(out, at, build.load(x, [i, j]))

    build.parallel(build.shape(x), cell)


def rows_and_columns(x, out, _):
    def cell(i, j):
        build.add_to(out, [i, 0], build.load(x, [i, j]))
        build.add_to(out, [0, j], build.load(x, [i, j]))

    build.parallel(build.shape(x), cell)


def all_pairs(x, out, row):
    def one(j):
        build.for_(40, [], lambda k: build.add_to(out, [row, k], build.load(x, [k, j])))

    build.parallel([build.dim(x, 1)], one)


def slices(x, out, start):
    def one(j):
        def trip(k):
            build.add_to(out, [1, start + 2 * k + 5], build.load(x, [k, j]))
            build.if_(k >= 30, lambda: build.add_to(out, [1, k - 28], 1.0))

        build.for_(start + 30, [], trip)

    build.parallel([build.dim(x, 1)], one)


def some_rows(x, out, start):
    def cell(i, j):
        build.for_(start, [], lambda k: build.add_to(out, [start + k, j], build.load(x, [i, j])))

    build.parallel(build.shape(x), cell)


def histogram(x, out, row):
    def cell(i, j):
        build.add_to(out, [row, build.cast(build.load(x, [i, j]), I64)], 1.0)

    build.parallel(build.shape(x), cell)


def own_elements_among_shared_ones(x, out, row):
    def cell(i):
        term = build.load(x, [0, i])
        build.add_to(out, [row, build.cast(term, I64)], 1.0)
        build.add_to(out, [row, i + 9], term)
        build.store(out, [row, i + 9], build.load(out, [row, i + 9]) * 2)
        build.for_(60, [], lambda _: build.add_to(out, [row, i + 9], term))

    build.parallel([build.dim(x, 1) - 9], cell)


def steps_in_one_array(x, out, steps):
    def step(t):
        def cell(i):
            term = build.load(out, [t + 1, i])
            build.store(out, [t + 1, i], 0.0)
            at = build.cast(build.load(x, [t, i]), I64)
            build.for_(20, [], lambda _: build.add_to(out, [t, at], term))

        build.parallel([build.dim(x, 1)], cell)

    build.for_(steps - 1, [], step, descending=True)


def two_handles(x, out, choice):
    (other,) = build.if_(choice > 0, lambda: [out], lambda: [build.alloc(F32, build.shape(x))])

    def cell(i, j):
        build.add_to(out, [i, j], 1.0)
        build.add_to(other, [build.dim(x, 0) - 1 - i, j], build.load(x, [i, j]))

    build.parallel(build.shape(x), cell)


@pytest.mark.parametrize(
    "program",
    [
        window,
        ring,
        rows_and_columns,
        all_pairs,
        slices,
        some_rows,
        histogram,
        own_elements_among_shared_ones,
        steps_in_one_array,
        two_handles,
    ],
)
def test_every_term_arrives_on_any_number_of_threads(program, monkeypatch):
    overrate_work(monkeypatch)
    function = build.function("sums", [GRID, GRID, I64], program)
    x = np.random.default_rng(0).integers(0, 9, (41, 133)).astype(np.float32)
    wanted = np.ones_like(x)
    interpret(function, [x, wanted, 3])
    for processor in PROCESSORS.values():
        artifact = Cpu(processor).compile(function)
        for threads in (1, 2, 5):
            out = np.ones_like(x)
            CpuExecutable(artifact, {}, threads)([x, out, 3], MEMORY)
            np.testing.assert_array_equal(out, wanted)


def test_float32_sums_of_a_hundred_million_terms_keep_their_accuracy():
    def program(bins, count, term):
        def iteration(i):
            build.add_to(bins, [0], term)
            build.add_to(bins, [1 + (i & 1)], term)
            build.for_(2, [], lambda k: build.add_to(bins, [3 + k], term))
            return [term]

        return build.parallel([count], iteration, [(ops.add, const(F32, 0))])

    run = compiled(build.function("many", [Array(F32, (None,)), I64, F32], program), threads=2)
    bins = np.zeros(5, np.float32)
    (total,) = run([bins, 10**8, 0.1], MEMORY)
    np.testing.assert_allclose([total, *bins], [1e7, 1e7, 5e6, 5e6, 1e7, 1e7], rtol=1e-5)


def test_results_repeat_to_the_bit():
    def program(x, out):
        def cell(i, j):
            term = build.load(x, [i, j])
            build.add_to(out, [0, build.cast(term * 9.0, I64)], term)
            return [term]

        return build.parallel(build.shape(x), cell, [(ops.add, const(F32, 0))])

    run = compiled(build.function("repeat", [GRID, GRID], program), threads=4)
    x, seen = np.random.default_rng(0).random((300, 300), np.float32), set()
    for _ in range(50):
        out = np.zeros((1, 9), np.float32)
        seen.add((*run([x, out], MEMORY), out.tobytes()))
    assert len(seen) == 1


@pytest.mark.parametrize("shape", [(1000, 100_000, 1), (100, 1000, 200), (2, 20_000_000, 1)])
def test_float32_sums_in_inner_loops_keep_their_digits(shape):
    def nest(x, rows, columns, layers):
        total = 0.0
        for i in parallel(rows):
            for j in parallel(columns):
                for k in range(layers):
                    total += x[0] * x[1 + (i + j + k) % 2]
        return total

    x, count = np.float32([0.1, 0.7, 0.7]), np.prod(shape)
    value, gradient = value_and_grad(nest)(x, *shape)
    got = [jit(nest)(x, *shape), value, gradient[0]]
    np.testing.assert_allclose(got, np.array([0.07, 0.07, 0.7]) * count, rtol=1e-5)


def test_an_infinite_term_leaves_a_long_sum_infinite():
    def nest(x):
        total = 0.0
        for i in parallel(64):
            for j in range(len(x)):
                total += x[j] * (i + 1)
        return total

    assert jit(nest)(np.float32([np.inf, *range(1000)])) == np.inf
