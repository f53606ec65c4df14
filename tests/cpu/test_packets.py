"""Tree walks that run as packets give what they give one at a time."""

import math

import numpy as np
import pytest
from support import random_kernels
from support.processors import PROCESSORS, compiled, overrate_work, prefer_plans

from unspool import jit, parallel, value_and_grad
from unspool.backends.cpu import Cpu
from unspool.backends.interpreter import interpret
from unspool.dispatch import devices
from unspool.ir.notes import Vectorization

LEAVES = 256


@pytest.fixture
def packets(monkeypatch, tmp_path):
    """Overrule the cost model, and list the plans that have packets."""
    return prefer_plans(monkeypatch, tmp_path, lambda vectors: vectors.walks)


@pytest.mark.parametrize(
    "seed", [pytest.param(k, marks=pytest.mark.exhaustive if k > 2 else ()) for k in range(12)]
)
def test_random_walks_match_the_interpreter(seed, packets, monkeypatch):
    if seed % 2:
        overrate_work(monkeypatch)
    function = random_kernels.function(seed, with_a_walk=True)
    arguments = random_kernels.arguments(seed)
    arguments[-2] = min(arguments[-2], 37)
    got = compiled(function, list(PROCESSORS)[seed % len(PROCESSORS)])(arguments, 2**30)
    assert packets
    for a, b in zip(got, interpret(function, arguments), strict=True):
        np.testing.assert_array_equal(a, b)


def intervals(dtype=np.float64):
    """Node n has the children 2n and 2n + 1, and spans both. Leaves are points."""
    spans = np.zeros((2 * LEAVES, 2), dtype)
    spans[LEAVES:] = np.sort(np.random.default_rng(0).random(LEAVES))[:, None]
    for node in reversed(range(1, LEAVES)):
        spans[node] = spans[2 * node, 0], spans[2 * node + 1, 1]
    return spans


def queries(dtype=np.float64):
    """Lanes that stay together, lanes that part for good, few lanes, and none."""
    apart = np.random.default_rng(1).random(77)
    return [x.astype(dtype) for x in (np.linspace(0.4, 0.5, 70), apart, apart[:3], apart[:0])]


def nearest(x, spans):
    """Each lane takes the nearer child first."""
    total = 0.0
    for i in parallel(len(x)):
        best, stack = math.inf, [1]
        while stack:
            node = stack.pop()
            if max(spans[node, 0] - x[i], x[i] - spans[node, 1]) >= best:
                continue
            if node >= LEAVES:
                best = abs(x[i] - spans[node, 0])
            else:
                first = 2 * node + (x[i] > spans[2 * node, 1])
                stack.append(first ^ 1)
                stack.append(first)
        total += best
    return total


def within(x, spans, reach, most):
    """It has a limit, a break, a counter, local and shared arrays, and lanes that never start."""
    visits, out = np.zeros(len(spans), np.int64), np.zeros((len(x), 4), x.dtype)
    for i in parallel(len(x)):
        if i % 5 == 3:
            continue
        stack, top = np.zeros(16, np.int32), 0
        stack[0], seen, total, last = 1, np.zeros(40, np.int64), x[i], -1
        for step in range(most - i % 7):
            node = stack[top]
            top -= 1
            visits[node] += 1
            seen[node % 40] += step
            if spans[node, 0] - reach < x[i] < spans[node, 1] + reach:
                if node < LEAVES:
                    stack[top + 1], stack[top + 2] = 2 * node, 2 * node + 1
                    top += 2
                else:
                    total += spans[node, 0]
                    out[i, 3] += 1
                    last = step
            if top < 0:
                break
        out[i, 0], out[i, 1], out[i, 2] = total, last, seen[i % 40]
    return visits, out


def nested(x, spans):
    out = np.zeros(len(x), np.int64)
    for i in parallel(len(x)):
        outer = [(1, 0.25)]
        while outer:
            node, slack = outer.pop()
            if not spans[node, 0] - slack < x[i] < spans[node, 1] + slack:
                continue
            if node < 4:
                outer += [(2 * node, slack / 2), (2 * node + 1, slack / 2)]
                continue
            inner = [1]
            while inner:
                other = inner.pop()
                out[i] += node * other
                if other < LEAVES and spans[other, 0] < x[i] < spans[other, 1] + slack / 9:
                    inner += [2 * other, 2 * other + 1]
    return out


@pytest.mark.parametrize("processor", PROCESSORS)
def test_a_walk_with_every_kind_of_state(processor, packets, monkeypatch):
    monkeypatch.setattr(devices._cpu(), "backend", Cpu(PROCESSORS[processor]))
    run, spans = jit(within), intervals(np.float32)
    for x in queries(np.float32):
        for reach, most in [(0.02, 999), (0.1, 30), (0.6, 999), (0.1, 4)]:
            given = x, spans, np.float32(reach), most
            (visits, out), (right_visits, right) = run(*given), within(*given)
            np.testing.assert_array_equal(visits, right_visits)
            np.testing.assert_allclose(out, right, rtol=1e-5)
    assert packets


def test_the_gradient_of_an_ordered_search(packets):
    both, spans = value_and_grad(nearest), intervals()
    for x in queries():
        gaps = x[:, None] - spans[LEAVES:, 0]
        gaps = gaps[np.arange(len(x)), np.abs(gaps).argmin(axis=1)]
        value, slopes = both(x, spans)
        assert value == pytest.approx(np.abs(gaps).sum())
        np.testing.assert_array_equal(slopes, np.sign(gaps))
    assert packets


def test_a_search_takes_packets_by_itself_and_raises_in_them():
    run, spans = jit(nearest), intervals(np.float32)
    for x in queries(np.float32)[:2]:
        assert run(x, spans) == pytest.approx(nearest(x, spans), rel=1e-5)
        with pytest.raises(IndexError, match="spans"):
            run(x, spans[: LEAVES + 9])
    assert Vectorization.PACKETS.value in str(run.explain(x, spans))


def test_a_walk_in_a_walk(packets):
    run, spans = jit(nested), intervals()
    for x in queries():
        np.testing.assert_array_equal(run(x, spans), nested(x, spans))
    assert len(packets[0].walks) == 2
