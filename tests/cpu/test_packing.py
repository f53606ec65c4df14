"""Uneven rows packed into full vectors give what they give one at a time."""

import math

import numpy as np
import pytest
from support import random_kernels
from support.processors import PROCESSORS, compiled, overrate_work, prefer_plans

from unspool import grad, hvp, jit, parallel, value_and_grad
from unspool.backends.cpu import Cpu
from unspool.backends.cpu.codegen import packing
from unspool.backends.cpu.schedule import choices
from unspool.backends.interpreter import interpret
from unspool.dispatch import devices

MEMORY = 2**30


@pytest.fixture(params=PROCESSORS)
def processor(request, monkeypatch):
    monkeypatch.setattr(devices._cpu(), "backend", Cpu(PROCESSORS[request.param]))


@pytest.fixture
def packed(monkeypatch, tmp_path):
    """Overrule the cost model, and list the plans that pack."""
    return prefer_plans(monkeypatch, tmp_path, lambda vectors: vectors.packed)


@pytest.mark.parametrize(
    "seed", [pytest.param(k, marks=pytest.mark.exhaustive if k == 8 else ()) for k in range(7, 16)]
)
def test_random_rows_match_the_interpreter(seed, packed, monkeypatch):
    monkeypatch.setattr(choices, "_repays_packing", lambda _: True)
    if seed % 2:
        overrate_work(monkeypatch)
    if seed % 4 > 1:
        monkeypatch.setattr(packing, "_ROUND_BITS", 2)
    function = random_kernels.function(seed, with_rows=True)
    arguments = random_kernels.arguments(seed)
    got = compiled(function, list(PROCESSORS)[seed % len(PROCESSORS)])(arguments, MEMORY)
    assert packed
    for a, b in zip(got, interpret(function, arguments), strict=True):
        np.testing.assert_array_equal(a, b)


def residual(x, weights, offsets, columns):
    loss = 0.0
    for i in parallel(len(offsets) - 1):
        net = 0.0
        for e in range(offsets[i], offsets[i + 1]):
            d = x[columns[e]] - x[i]
            if d > -0.5:
                net += weights[e] * math.sin(d)
        loss += net * net
    return loss


def mesh(lengths, dtype=np.float64):
    rng, offsets = np.random.default_rng(0), np.cumsum([3, *lengths], dtype=np.int32)
    edges = offsets.max() + 2
    x, weights = (rng.random(count).astype(dtype) for count in (len(lengths), edges))
    return x, weights, offsets, rng.integers(-len(x), len(x), edges)


LENGTHS = [
    np.random.default_rng(1).integers(0, 12, 150),
    [0] * 40,
    [0] * 15 + [1] + [0] * 20 + [300, 0, 2],
    [16] * 33,
    [5, -3, 7, 0, -2, 9] * 6,  # Offsets that go back make some rows empty, and others overlap.
]


def test_derivatives_of_sparse_rows_match_the_interpreter(processor, packed):
    def compiled_for(device):
        both = value_and_grad(residual, wrt=("x", "weights"), device=device)
        return both, grad(residual, memory=1, device=device), hvp(residual, device=device)

    def results(functions, given):
        value, gradients = functions[0](*given)
        return value, *gradients, functions[1](*given), functions[2](*given, tangents=x[::-1])

    native, reference = compiled_for("cpu"), compiled_for("interpreter")
    for lengths in LENGTHS:
        x, *_ = given = mesh(lengths)
        for a, b in zip(results(native, given), results(reference, given), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-12, atol=1e-12)
    assert packed


def row_summaries(values, offsets, scaled):
    sums, peaks = np.zeros(len(offsets) - 1, values.dtype), np.zeros(len(offsets) - 1, values.dtype)
    for i in parallel(len(sums)):
        total, peak = 0.0, -math.inf
        for e in range(offsets[i], offsets[i + 1]):
            total += values[e]
            peak = np.maximum(peak, values[e])
            scaled[e] += values[e] * i
        sums[i], peaks[i] = total, peak
    return sums, peaks


def test_an_infinity_or_a_huge_term_stays_in_its_own_row(processor, packed):
    offsets = np.cumsum([0, *LENGTHS[0]])
    values = np.arange(offsets[-1] + 1, dtype=np.float32)
    values[offsets[[10, 50, 51, -1]]] = np.inf, -np.inf, 2.0**100, np.nan
    got, wanted = np.zeros_like(values), np.zeros_like(values)
    summaries = jit(row_summaries)(values, offsets, got)
    np.testing.assert_array_equal(summaries, row_summaries(values, offsets, wanted))
    np.testing.assert_array_equal(got, wanted)
    assert packed


def totals(values, offsets):
    """Two sums go straight into the loop's, and one is also kept for its row."""
    plain, kept, count, rows = 0.0, 0.0, 0, np.zeros(len(offsets) - 1, values.dtype)
    for i in parallel(len(rows)):
        first, second, trips = values[i % len(values)], 1.0, 2
        for e in range(offsets[i], offsets[i + 1]):
            first += values[e] * i
            second += values[e]
            trips += 1
        plain, kept, count, rows[i] = plain + first, kept + second, count + trips, second
    return plain, kept, count, rows


def test_sums_that_no_row_needs_keep_the_terms_of_every_lane(processor, packed):
    run = jit(totals)
    for lengths in (*LENGTHS, [40, 3, 9], [5000, 1]):
        _, values, offsets, _ = mesh(lengths, np.float32)
        for got, wanted in zip(run(values, offsets), totals(values, offsets), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=2e-5)
    assert packed


def test_a_long_float32_row_keeps_its_digits(packed):
    values, offsets = np.full(5_000_000, 0.1, np.float32), np.array([0, 1, *[5_000_000] * 99])
    sums, _ = jit(row_summaries)(values, offsets, np.zeros_like(values))
    assert sums[1] == pytest.approx(values[1:].sum(dtype=np.float64), rel=4e-6)
    assert packed


def test_a_bad_index_in_a_packed_row_is_reported(processor, packed):
    x, weights, offsets, columns = mesh(LENGTHS[0])
    gradient = grad(residual)
    with pytest.raises(IndexError, match=rf"{offsets[70]}\b.*columns|columns.*{offsets[70]}\b"):
        gradient(x, weights, offsets, columns[: offsets[70]])
    columns[offsets[90]] = 1234
    with pytest.raises(IndexError, match="1234"):
        gradient(x, weights, offsets, columns)
    assert packed


def test_the_gradient_is_right_whichever_kernel_the_length_of_the_rows_picks():
    native, reference = grad(residual), grad(residual, device="interpreter")
    for length in (2, 90):
        given = mesh([length, length + 1] * 20, np.float32)
        np.testing.assert_allclose(native(*given), reference(*given), rtol=1e-4, atol=1e-3)
