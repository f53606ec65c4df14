"""Counters, compaction and scattered minima give what CPython gives, in parallel where they can."""

import math
import re

import numpy as np
import pytest
from support.optimizer import Backwards, outcome
from support.tracing import Programs, assert_same, traced

from unspool import CheckError, CompileError, check_grad, check_races, grad, jit, jvp, parallel
from unspool.ir import nodes
from unspool.ir.notes import Legalization
from unspool.ir.traverse import walk
from unspool.passes import optimize
from unspool.passes.lowering import counters

split, serial = Programs(), Programs()
CELLS = 5


@split
def binned(x, k):
    count, bins = np.zeros(CELLS, np.int64), np.zeros((CELLS, len(x)))
    for p in parallel(len(x)):
        slot = count[k[p]]
        count[k[p]] += 1
        bins[k[p], slot] = x[p]
    return bins, count


def level(value):
    found = 0
    while found < CELLS - 1 and value > 0.3 * found:
        found += 1
    return found


@split
def index_chosen_twice(x, k):
    total, most = np.zeros(CELLS), np.zeros(CELLS)
    for p in parallel(len(x)):
        total[k[p] if p % 2 else 1] = total[k[p] if p % 2 else 1] + x[p]
        most[k[p] if p % 3 else 2] = max(most[k[p] if p % 3 else 2], x[p])
    return total, most


@split
def index_searched_for_twice(x, k):
    total = np.zeros(CELLS)
    for p in parallel(len(x)):
        total[level(x[p])] = total[level(x[p])] + x[p]
    return total


@serial
def index_sorted_for_twice(x, k):
    total = np.zeros(len(x))
    for p in parallel(len(x)):
        total[np.argsort(x * k[p])[-1]] = total[np.argsort(x * k[p])[-1]] + x[p]
    return total


@serial
def array_chosen_twice(x, k):
    odd, even = np.zeros(CELLS), np.zeros(CELLS)
    for p in parallel(len(x)):
        (odd if p % 2 else even)[k[p]] = (odd if p % 2 else even)[k[p]] + x[p]
    return odd, even


@split
def ranked_by_a_stored_key(x, k):
    key, rank, count = np.empty(len(x), np.int32), np.empty(len(x), np.int32), np.ones(9, np.int32)
    for p in parallel(len(x)):
        key[p] = k[p] * 2
        rank[p] = count[key[p]]
        count[key[p]] = count[key[p]] + 1
    return rank * x, count


@split
def two_ends_of_each_edge(x, k):
    degree, out = np.zeros(CELLS, int), np.zeros((CELLS, 2 * len(x)))

    def attach(node, weight):
        degree[node] += 1
        out[node, degree[node] - 1] = weight

    for e in parallel(len(x) - 1, 0, -1):
        attach(k[e], x[e])
        if x[e] > 0:
            attach(k[e - 1], -x[e])
    return out, degree


@split
def one_counter_on_a_grid(x, k):
    n, out = np.zeros(1, int), np.zeros(2 * len(x))
    for i, j in parallel((len(x), 2)):
        if k[i] > j:
            out[n[0]] = x[i] + j
            n[0] += 1
    return out, n


@split
def ranked_on_a_grid(x, k):
    n, out, total = np.zeros(CELLS, int), np.zeros((CELLS, 2 * len(x) ** 2)), 1.0
    for i, j, side in parallel((len(x), len(x), 2)):
        if k[i] > side:
            out[k[j], n[k[j]]] = x[i] - side
            n[k[j]] += 1
            total += x[j]
    return out, n, total


@split
def compacted(x, k):
    out, n, total = np.zeros(len(x)), 0, 0.0
    for i in parallel(len(x)):
        if x[i] < 0:
            continue
        out[n] = x[i] ** 2
        n += 1
        total += x[i] * n
    return out[:n], total


@split
def partitioned(x, k):
    out, low, high = np.zeros(len(x)), 0, len(x)
    for i in parallel(len(x)):
        slot = -1
        if x[i] < 0:
            slot = low
            low = low + 1
        elif k[i]:
            high -= 1
            slot = high
        if slot >= 0:
            out[slot] = x[i]
    return out, low


@split
def expanded_in_an_inner_loop(x, k):
    out, n = np.zeros(CELLS * len(x)), 0
    for i in parallel(len(x)):
        for j in parallel(k[i]):
            if x[i] * j < 1:
                out[n] = x[i] * j
                n += 1
    return out, n


@split
def running_totals(x, k):
    total, before = np.zeros(CELLS), np.empty(len(x))
    for i in parallel(len(x)):
        before[i] = total[k[i]]
        total[k[i]] += x[i]
    return before, total


@split
def sums_written_out(x, k):
    a, rows, one = np.ones(CELLS), np.zeros((CELLS, 2)), np.zeros(1)
    for i in parallel(len(x)):
        a[k[i]] = x[i] + a[k[i]] - 0.5
        rows[k[i]] = rows[k[i]] + np.array([x[i], 1.0])
        for j in range(k[i]):
            one[0] = one[0] + x[i] * j
    return a, rows, one


@split
def extremes(x, k):
    low, high, last = np.full((CELLS, 2), 9.0), np.zeros(CELLS), np.zeros(CELLS, np.int32)
    for i in parallel(len(x)):
        np.minimum.at(low, (k[i], i % 2), x[i])
        if i % 3:
            high[k[i]] = max(high[k[i]], x[i], x[i] ** 3)
        last[k[i]] = max(i, last[k[i]])
    return low, high, last


@split
def splatted(x, k):
    z = np.full(CELLS, 9.0)
    for i in parallel(len(x)):
        for j in range(k[i] + 1):
            z[j] = min(z[j], x[i] + j)
    return (z,)


@split
def pairs(x, k):
    n, out = np.zeros(1, int), np.zeros(len(x) ** 2)
    for i in parallel(len(x)):
        for j in range(i):
            if k[i] == k[j]:
                slot = n[0]
                n[0] = slot + 1
                out[slot] = x[i] - x[j]
    return out, n


@split
def sums_of_long_rows(x, k):
    rows = np.zeros((CELLS, len(x)))
    for i in parallel(len(x)):
        rows[k[i]] = rows[k[i]] + x[i] * x
    return (rows,)


@split
def flags(x, k):
    seen, bits = np.zeros(CELLS, bool), np.full(CELLS, 255, np.uint8)
    for i in parallel(len(x)):
        seen[k[i]] = max(seen[k[i]], x[i] > 1)
        bits[k[i]] &= np.uint8(255 - i % 4)
    return seen, bits


@serial
def minimum_by_a_branch(x, k):
    z = np.full(CELLS, 9.0)
    for i in parallel(len(x)):
        if x[i] < z[k[i]]:
            z[k[i]] = x[i]
    return (z,)


@serial
def bounded_bins(x, k):
    count, bins = np.zeros(CELLS, int), np.zeros((CELLS, 3))
    for p in parallel(len(x)):
        slot = count[k[p]]
        if slot < 3:
            count[k[p]] += 1
            bins[k[p], slot] = x[p]
    return bins, count


@serial
def first_few(x, k):
    out, n = np.zeros(7), 0
    for i in parallel(len(x)):
        if x[i] > 0 and n < len(out):
            out[n] = x[i]
            n += 1
    return out, n


@serial
def compacted_in_place(x, k):
    y, n = x.copy(), 0
    for i in parallel(len(y)):
        if k[i] > 1:
            y[n] = y[i]
            n += 1
    return y, n


@serial
def compacted_without_a_branch(x, k):
    out, n = np.zeros(len(x)), 0
    for i in parallel(len(x)):
        out[n] = x[i]
        n += k[i] > 1
    return out, n


@split
def long_rows(x, k):
    rows = np.zeros((CELLS, k.max() + 1))
    for i in parallel(len(x)):
        rows[k[i]] = np.maximum(rows[k[i]], x[i] * np.arange(rows.shape[1]) - 0.1)
    return (rows,)


@serial
def a_minimum_that_is_worked_out_twice(x, k):
    a = np.zeros(CELLS)
    for i in parallel(len(x)):
        if x[i : i + 3].sum() < a[k[i]]:
            a[k[i]] = x[i : i + 3].sum()
    return (a,)


@serial
def old_values_that_may_be_stale(x, k):
    a = np.zeros(CELLS)
    for i in parallel(len(x)):
        p, q = a[k[i]], a[k[i - 1]]
        a[k[i]], a[k[i - 1]] = p + x[i], q - x[i]
    return (a,)


@split
def multiplied(x, k):
    left, rows, parity = np.ones(CELLS), np.ones((CELLS, 2)), np.zeros(CELLS, np.int64)
    for i in parallel(len(x)):
        np.multiply.at(left, k[i], 1 + 0.01 * x[i])
        rows[k[i]] /= 1 + 0.01 * x[i] ** 2
        parity[k[i]] ^= i
    return left, rows, parity


@serial
def linked_cells(x, k):
    head, after = np.full(CELLS, -1), np.zeros(len(x), np.int64)
    for i in parallel(len(x)):
        after[i] = head[k[i]]
        head[k[i]] = i
    return head, after


@serial
def first_to_claim(x, k):
    owner = np.full(CELLS, -1, np.int32)
    for i in parallel(len(x)):
        if owner[k[i]] < 0:
            owner[k[i]] = i
    return (owner,)


@serial
def other_spellings_of_extremes(x, k):
    a, b, c, d = np.zeros(CELLS), np.zeros(CELLS), np.zeros(CELLS), np.zeros(CELLS)
    for i in parallel(len(x)):
        a[k[i]] = np.fmax(x[i], a[k[i]])
        b[k[i]] = x[i] if x[i] >= b[k[i]] else b[k[i]]
        if x[i] > -1 and x[i] < c[k[i]] and k[i]:
            c[k[i]] = x[i]
        if d[k[i]] <= x[i]:
            continue
        d[k[i]] = x[i]
    return a, b, c, d


@serial
def short_slices_written_out(x, k):
    a = np.zeros(CELLS + 2)
    for i in parallel(len(x)):
        a[k[i] : k[i] + 3] = a[k[i] : k[i] + 3] + x[i] * np.array([1.0, 2.0, 1.0])
    return (a,)


@serial
def exchanged_floats(x, k):
    last, before = np.zeros(CELLS), np.zeros(len(x))
    for i in parallel(len(x)):
        before[i] = last[k[i]]
        last[k[i]] = x[i]
    return before, last


@serial
def hashed_by_compare_and_swap(x, k):
    keys, totals = np.full(8, -1), np.zeros(8)
    for i in parallel(len(x)):
        place = k[i] % 2
        while True:
            if (old := keys[place]) == -1:
                keys[place] = k[i]
            if old == -1 or old == k[i]:
                break
            place += 1
        totals[place] += x[i]
    return totals, keys


@serial
def flags_by_or_and_and(x, k):
    some, every = np.zeros(CELLS, bool), np.ones(CELLS, bool)
    for i in parallel(len(x)):
        some[k[i]] = some[k[i]] or x[i] > 1
        every[k[i]] = x[i] > -1 and every[k[i]]
    return some, every


@serial
def depth_buffer(x, k):
    depth, colour = np.full(CELLS, 9.0), np.zeros(CELLS)
    for i in parallel(len(x)):
        old = depth[k[i]]
        depth[k[i]] = min(old, x[i])
        if x[i] < old:
            colour[k[i]] = i
    return depth, colour


@serial
def ring_buffer(x, k):
    ring, n = np.zeros(7), 0
    for i in parallel(len(x)):
        ring[n % 7] = x[i]
        n += 1  # noqa: SIM113
    return (ring,)


@serial
def clamped_slots(x, k):
    count, bins = np.zeros(CELLS, int), np.zeros((CELLS, 3))
    for i in parallel(len(x)):
        bins[k[i], min(count[k[i]], 2)] = x[i]
        count[k[i]] += 1
    return (bins,)


@split
def slots_as_slices_and_as_rows(x, k):
    runs, grid, used, n = np.zeros(CELLS * len(x)), np.zeros((len(x), 4)), 0, 0
    for i in parallel(len(x)):
        runs[used : used + k[i]] = x[i]
        grid[n // 4, n % 4] = x[i]
        used += k[i]
        n += 1  # noqa: SIM113
    return runs, grid


OVERWRITING = (
    compacted_in_place,
    compacted_without_a_branch,
    depth_buffer,
    ring_buffer,
    clamped_slots,
)


def inputs(count):
    rng = np.random.default_rng(count)
    return rng.normal(size=count), rng.integers(0, CELLS, count)


@pytest.mark.parametrize("function", split.all + serial.all)
def test_any_order_of_iterations_gives_the_answer_of_python(function):
    optimised = optimize(traced(function, *inputs(30))[0].function)
    decisions = {note.decision for note in optimised.notes}
    assert (Legalization.SERIAL in decisions) == (function in serial.all)
    assert not any(op.unproven for op in walk(optimised.body.ops) if isinstance(op, nodes.Parallel))
    for count in (1, 30):
        got = outcome(optimised, inputs(count), Backwards)[:-2]
        assert_same(tuple(got), function(*inputs(count)))
    checked = check_races(function, device="interpreter")
    if function in OVERWRITING:  # They are put in order, but iterations do write one element.
        with pytest.raises(CheckError):
            checked(*inputs(20))
    else:
        assert_same(checked(*inputs(20)), function(*inputs(20)))


def halved_where_greater(x, k):
    a = x.copy()
    for i in parallel(len(k)):
        if x[i] > -1 and a[k[i]] > x[i] / 2:
            a[k[i]] = x[i] / 2
    return (a,)


@pytest.mark.parametrize(
    "function", [halved_where_greater, linked_cells, first_to_claim, exchanged_floats]
)
def test_an_informal_update_is_serial_only_if_iterations_meet(function):
    class Counting(Backwards):
        def execute(self, op, operands):
            loops.append(isinstance(op, nodes.Loop))
            return super().execute(op, operands)

    x = np.array([0.5, 0.9, -0.2, 0.3, 0.7])
    optimised = optimize(traced(function, *inputs(30))[0].function)
    for keys, meet in (([3, 0, 4, 1, 2], False), ([3, 0, 4, 1, -1], True), ([1, 1, 1, 1, 1], True)):
        loops, given = [], (x, np.array(keys))
        assert_same(tuple(outcome(optimised, given, Counting)[:-2]), function(*given))
        assert any(loops) == meet


def weighted(function):
    def loss(x, k):
        first = function(x, k)[0].ravel()
        return np.sum(np.sin(first + np.arange(len(first))))

    return loss


@pytest.mark.parametrize("function", [binned, compacted, splatted, multiplied])
def test_native_code_and_both_modes_on_many_chunks(function):
    x, k = inputs(3_000)
    assert_same(jit(function)(x, k), function(x, k))
    assert_same(jit(function)(x[:0], k[:0]), function(x[:0], k[:0]))
    loss, direction, step = weighted(function), np.cos(np.arange(len(x))), 1e-7
    wanted = (loss(x + step * direction, k) - loss(x - step * direction, k)) / (2 * step)
    np.testing.assert_allclose(grad(loss)(x, k) @ direction, wanted, rtol=1e-4)
    np.testing.assert_allclose(jvp(loss)(x, k, tangents=direction)[1], wanted, rtol=1e-4)


@pytest.mark.parametrize("function", [sums_written_out, running_totals, extremes, bounded_bins])
def test_gradients(function):
    check_grad(weighted(function), device="interpreter")(*inputs(8))


@pytest.mark.parametrize(
    "function", [pairs, splatted, expanded_in_an_inner_loop, long_rows, ranked_on_a_grid]
)
def test_strips_of_a_few_iterations_keep_the_order(function, monkeypatch):
    monkeypatch.setattr(counters, "_CPU_STRIP", 7)
    monkeypatch.setattr(counters, "_SPARE_ROWS", 1)  # So that some strips run serially.
    optimised = optimize(traced(function, *inputs(30))[0].function)
    for count in (1, 2, 3, 11):
        got = outcome(optimised, inputs(count), Backwards)[:-2]
        assert_same(tuple(got), function(*inputs(count)))


def peaks_of_all_pairs(x, count):
    peaks = np.zeros(CELLS)
    for i, j in parallel((count // 500, 500)):
        peaks[(i + j) % CELLS] = max(peaks[(i + j) % CELLS], x[j] * math.sin(i))
    return peaks @ peaks


def pairs_that_are_kept(x, count):
    kept, n = np.zeros(len(x)), 0
    for i in parallel(count):
        if i % (count // 50) == 0:
            kept[n] = x[i % len(x)] ** 2
            n += 1
    return kept @ x


def splats(x, count):
    depth = np.zeros(len(x))
    for i in parallel(count // 10):
        for j in range(8 + i % 5):
            np.minimum.at(depth, (7 * i + j) % len(x), x[j] * math.sin(i))
    return depth @ x


@pytest.mark.parametrize(
    "function",
    [
        peaks_of_all_pairs,
        *(pytest.param(f, marks=pytest.mark.exhaustive) for f in (pairs_that_are_kept, splats)),
    ],
)
def test_logs_count_as_history_and_keep_to_the_budget(function):
    x, budget = inputs(500)[0], 2**24
    bounded, run = grad(function, memory=budget), jit(function)
    for count in (500_000, 5_000_000):
        held = re.search(r"history: (\d+) bytes", str(bounded.explain(x, count)))
        assert 2**19 < int(held[1]) <= budget
    count, step = 300_000, 1e-7 * np.sin(np.arange(len(x)))
    assert run(x, count) == pytest.approx(function(x, count))
    wanted = run(x + step, count) - run(x - step, count)
    assert 2 * bounded(x, count) @ step == pytest.approx(wanted, rel=1e-5)


def test_each_spelling_of_a_maximum_treats_nan_as_python_does():
    def peaks(x, k):
        skips, keeps = np.zeros(CELLS), np.zeros(CELLS)
        for i in parallel(len(x)):
            skips[k[i]] = max(skips[k[i]], x[i])
            np.maximum.at(keeps, k[i], x[i])
        return skips, keeps

    def restarts(x, k):
        a = np.zeros(CELLS)
        for i in parallel(len(x)):
            a[k[i]] = max(x[i], a[k[i]])
        return a

    x, k = inputs(40)
    x[[3, 20]] = np.nan
    with np.errstate(invalid="ignore"):
        for function in (peaks, restarts):
            assert_same(jit(function, device="interpreter")(x, k), function(x, k))


def test_a_variable_that_is_read_must_be_a_counter():
    def generator(out):
        seed = 1
        for i in parallel(len(out)):
            seed = seed * 5 % 7
            out[i] = seed

    with pytest.raises(CompileError, match="`seed`"):
        jit(generator)(np.zeros(9))
