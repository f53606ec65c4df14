"""Arrays of a time step that are mostly zero: they take little memory, and lose no bit."""

import numpy as np
import psutil
import pytest
from support.processors import compiled, overrate_work

from unspool import jit, parallel, value_and_grad
from unspool.backends.cpu.native import arrays
from unspool.ir import build, nodes
from unspool.ir.types import I8, Array

MEMORY = 2**32
STEPS = 12


def add_row(array, source, row):
    def element(i):
        build.add_to(array, [i], build.load(source, [row, i]))

    build.parallel(build.shape(array), element)


def round_trip(rows, use):
    """Tapes a copy of each row, and gives them back. `use` says what else happens to a copy."""
    count, length = build.shape(rows)
    out, slot = build.alloc(I8, [count, length]), nodes.Slot()

    def forward(k):
        array = build.alloc(I8, [length], zeroed=True, history=True)
        add_row(array, rows, k)
        build.push(slot, [array, array] if use == "taped twice" else [array])
        if use == "written after its push":
            add_row(array, rows, k)

    def backward(k):
        like = build.alloc(I8, [length])
        array, *twin = build.pop(slot, [like] * (2 if use == "taped twice" else 1))
        if twin or use == "written after its pop":
            add_row([*twin, array][0], rows, count - 1 - k)
        build.parallel([length], lambda i: build.store(out, [k, i], build.load(array, [i])))

    build.for_(count, [], forward)
    build.for_(count, [], backward, descending=True)
    return [out]


def patterns(rng, length):
    """Rows from empty to full, in an order that leaves each kind of buffer to each other kind."""
    rows = np.zeros((STEPS, length), np.int8)
    for k, row in enumerate(rows):
        row[rng.integers(length, size=[0, 1, 50, length // 400, length // 64, length][k % 6])] = 1
        row[[0, -1][: k % 3]] = -128
    probed = (np.arange(1, 17) * 40503 & 0xFFFF) * (length // 64) >> 16
    rows[-1] = 3
    rows[-1, 64 * probed[:, None] + np.arange(64)] = 0  # It looks empty, and is not.
    return rows[rng.permutation(STEPS)]


@pytest.mark.parametrize(
    "use", ["read", "written after its push", "written after its pop", "taped twice"]
)
def test_an_array_comes_off_the_tape_as_it_was_left(use):
    types = [Array(I8, (None, None))]
    run = compiled(build.function("round_trip", types, lambda rows: round_trip(rows, use)))
    rng = np.random.default_rng(0)
    for length in [2**21, 2**21 - 4097, 2**21 - 1, 2**21]:  # All take the same buffers.
        rows = patterns(rng, length)
        added = {"read": 0, "written after its push": rows}.get(use, rows[::-1])
        (out,) = run([rows], MEMORY)
        assert np.array_equal(out, rows + added)
        assert run.peak_history >= rows.nbytes


def simulate(x, cells, side, reach):
    x = x.copy()
    for step in range(len(cells)):
        mass, flow = np.zeros((side, side)), np.zeros((side, side))
        for p in parallel(len(x)):
            i, j = cells[step, p]
            mass[i, j] += x[p] ** 2
            if x[p] > 0.5:
                mass[i + 1, j - 1] += x[p]
        for i, j in parallel((side, side)):
            if mass[i, j] > 0:
                flow[i, j] = np.tanh(mass[i, j])
        for p in parallel(len(x)):
            i, j = cells[step, p]
            for k in range(reach):
                x[p] += 0.1 * np.sin(flow[i + k, j] + mass[i - k, j])
    return np.sum(x * x)


@pytest.fixture(scope="module")
def slopes():
    return value_and_grad(simulate)


def test_a_large_grid_gives_what_a_small_one_does(slopes):
    rng = np.random.default_rng(0)
    x, cells = rng.random(3000), rng.integers(2, 14, (STEPS, 3000, 2))
    value, gradient = slopes(x, cells, 16, 2)
    for side in [512, 500, 512]:
        corners = rng.integers(-side, side - 16, (STEPS, 1, 2))
        corners[:3, 0, 0] = -8, 0, side - 16  # The first wraps round.
        found = slopes(x, cells + corners, side, 2)
        np.testing.assert_allclose(found[0], value, rtol=1e-12)
        np.testing.assert_allclose(found[1], gradient, rtol=1e-10)


def test_the_untouched_part_of_a_grid_takes_no_memory(slopes):
    x, cells = np.ones(100), np.full((100, 100, 2), 300)
    slopes(x, cells[:1], 600, 2)
    before = psutil.Process().memory_info().rss
    for _ in range(2):  # The first call gets pages that are not there until they are written.
        slopes(x, cells, 600, 2)
    assert psutil.Process().memory_info().rss - before < 12 * 600 * 600 * 8


@pytest.mark.exhaustive
def test_checkpoints_of_a_large_grid_give_the_same_gradient(slopes):
    rng = np.random.default_rng(0)
    x, cells = rng.random(3000), rng.integers(2, 14, (20, 3000, 2))
    frugal = value_and_grad(simulate, memory=30 << 20)
    found = frugal(x, cells + rng.integers(400, size=(20, 1, 2)), 512, 2)
    np.testing.assert_allclose(found[1], slopes(x, cells, 16, 2)[1], rtol=1e-10)


def deposits(rows, columns, counts, out):
    """Each way in which a kernel can write a new grid."""
    for step in range(len(out)):
        shape, n, top = out.shape[2:], counts[step], rows[step, 0] % 100
        a, b, c = np.zeros(shape, out.dtype), np.zeros(shape, out.dtype), np.zeros(shape, out.dtype)
        d, e = np.zeros(shape, out.dtype), np.zeros(shape, out.dtype)
        for p in parallel(n):
            i, j = rows[step, p], columns[step, p]
            a[i, j] += 1
            b[top, j] += 1
            c[top + 2, j] += 1
            c[top + 5, 3] += 2
            for k in range(j % 3):
                d[i + k, j] += 1
            if j % 2:
                if i % 3 == 0:
                    e[i - 7, j] += 1
            else:
                e[i + 9, 0] += 1
        for k in range(step % 3):
            for p in parallel(n // 2):
                a[rows[step, p] - 20 * k, columns[step, p]] += 3
        for i, j in parallel(shape):
            if a[i, j] > 2:
                e[i, j] -= 2
        for i, j in parallel((min(n, 30), shape[1])):
            b[top + i, j] += 1
            b[top + i + 1, j] += 1
        for i, j in parallel(shape):
            out[step, 0, i, j] = a[i, j] + 100 * b[i, j]
            out[step, 1, i, j] = c[i, j] + 100 * d[i, j] + 1000 * e[i, j]


@pytest.mark.parametrize(
    "dtype", [np.float32, pytest.param(np.int64, marks=pytest.mark.exhaustive)]
)
def test_a_new_grid_has_all_of_its_terms_and_none_of_the_last(dtype, monkeypatch):
    overrate_work(monkeypatch)
    wipe, wiped = arrays.wipe, []
    monkeypatch.setattr(arrays, "wipe", lambda *operands: wiped.append(wipe(*operands)))
    monkeypatch.setenv("UNSPOOL_NUM_THREADS", "3")
    rng, counts = np.random.default_rng(0), np.array([900, 0, 900, 1, 37, 900])
    rows = rng.integers(8, size=(6, 900)) + np.array([[30], [0], [380], [-100], [-4], [200]])
    columns = rng.integers(45, size=rows.shape)
    found, wanted = np.ones((2, 6, 2, 400, 45), dtype)
    jit(deposits)(rows, columns, counts, found)
    deposits(rows, columns, counts, wanted)
    np.testing.assert_array_equal(found, wanted)
    assert len(wiped) >= 2  # The others may be written by the host, or by an inner loop.
