"""A float32 sum of very many like terms is right to 1e-5, as a value or as a gradient."""

import numpy as np
import pytest
from support.shaders import vulkan

from unspool import grad, jit, parallel, to_device, value_and_grad

TENTH = np.float32(0.1)


@pytest.fixture(params=["cpu", "vulkan"])
def device(request):
    if request.param == "vulkan":
        vulkan()
    return request.param


@pytest.fixture
def many(device):
    return 10**7 if device == "cpu" else 400_000


def ones(*shape):
    return np.ones(shape, np.float32)


def assert_sums(got, terms):
    np.testing.assert_allclose(got, np.multiply(terms, float(TENTH)), rtol=1e-5)


def in_an_iteration(x, n):
    out = np.zeros_like(x)
    for i in parallel(len(x)):
        total = 0.0
        for _ in range(n):
            total += x[i]
        out[i] = total
    return out[0]


def in_uneven_iterations(x, n):
    out = np.zeros_like(x)
    for i in parallel(len(x)):
        total, k = 0.0, 0
        while k < n >> 20 * i:
            total += x[i]
            k += 1
        out[i] = total
    return out[0]


def before_a_branch(x, n):
    out = np.zeros_like(x)
    for i in parallel(len(x)):
        total = 0.0
        for _ in range(n // 200):
            for _ in range(200):
                total += x[i]
        out[i] = total if total > 1.0 else 0.0
    return out[0]


def beside_a_recurrence(x, n):
    total, state = 0.0, 0
    for _ in range(n):
        state = (state * 5 + 1) & 1
        total += x[state]
    return total


def along_an_axis(x, n):
    return np.sum(np.broadcast_to(x[:, None], (len(x), n)), axis=1)[0]


SERIAL = [
    in_an_iteration,
    in_uneven_iterations,
    before_a_branch,
    beside_a_recurrence,
    along_an_axis,
]


@pytest.mark.parametrize("function", SERIAL)
def test_a_serial_sum(function, device, many):
    assert_sums(jit(function, device=device)(TENTH * ones(2), many), many)


def test_a_python_float_that_gains_float32_terms():
    """Beside a float64 array it is a float64, until the first term."""

    def nested(x, start, outer, inner):
        total = float(start[0])
        for _ in range(outer):
            for j in range(inner):
                if x[j % 2] > 0:
                    total += x[0]
        return total if total > 0.0 else -1.0

    compiled, start = jit(nested), np.array([0.1])
    for outer, inner in [(4, 10**6), (10**6, 3)]:
        assert_sums(compiled(TENTH * ones(2), start, outer, inner), outer * inner + 1)
    assert compiled(ones(2), start, 5, 0) == compiled(-ones(2), start, 5, 5) == 0.1


def test_a_sum_over_launches():
    def steps(x, count):
        total = 0.0
        for _ in range(count):
            for i in parallel(len(x)):
                total += x[i]
        return total

    assert_sums(jit(steps)(TENTH * ones(3), 200_000), 600_000)


def read_on_the_way(x, n):
    total, lagging, out = 0.0, 0.0, np.zeros(4, np.float32)
    for k in range(n // 100):
        lagging = total
        for j in range(100):
            if x[j % 2] > 0:
                total += x[0]
                out[k % 2] = total
        for i in parallel(2):
            out[2 + i] = total - x[i] * i
    return total, lagging, out


def test_a_running_total(device, many):
    total, lagging, out = jit(read_on_the_way, device=device)(TENTH * ones(2), many)
    assert_sums([total, lagging, *out], many - np.array([0, 100, 100, 0, 0, 1]))


def test_the_gradient_through_a_running_total():
    def area(x):
        height, total = 0.0, 0.0
        for value in x:
            height += value
            total += 0.1 * height
        return total

    assert_sums(grad(area)(ones(10**6)), np.arange(10**6, 0, -1))


def test_a_cumulative_sum_that_is_searched():
    def cumulative(x):
        sums = np.cumsum(x)
        return sums, np.searchsorted(sums, sums[-1])

    sums, place = jit(cumulative)(TENTH * ones(5 * 10**6))
    assert_sums(sums, np.arange(1, len(sums) + 1))
    assert place == len(sums) - 1 and np.all(sums[1:] > sums[:-1])


def test_a_clock_stops_on_cpythons_trip():
    def trips(step):
        time, count = np.float32(0), 0
        while time < 5000:
            time, count = time + step, count + 1
        return count, time

    assert jit(trips)(TENTH) == trips(TENTH)


def until_it_stagnates(total):
    old, k = np.float32(0), 1
    while total != old:
        old, k = total, k + 1
        total += np.float32(1) / np.float32(k * k)
    return k


def until_it_gains_nothing(total):
    old, k = np.float32(0), 1
    while total - old != 0:
        old, k = total, k + 1
        total += np.float32(1) / np.float32(k * k)
    return k


@pytest.mark.parametrize("function", [until_it_stagnates, until_it_gains_nothing])
def test_a_series_stops_on_cpythons_trip(function):
    assert jit(function)(np.float32(1)) == function(np.float32(1))


def test_a_sum_that_chooses_a_branch_under_checkpoints():
    def scaled(w, n):
        state, total = w, 0.0
        for _ in range(n // 4):
            state = np.sin(state)
            for _ in range(4):
                total += 0.1
        return w * total + state if total > 1 else state

    value, _ = value_and_grad(scaled, memory=1)(np.float32(1), 400_000)
    assert_sums(value, 400_000)


def test_an_inner_sum_that_chooses_a_branch_under_checkpoints():
    """The threshold lies between the right sum and that of adding one by one."""

    def gated(w, steps, n):
        gain = w
        for _ in range(steps):
            state, total = gain, 0.0
            for _ in range(n):
                state = np.sin(state)
                total += 0.1 + 1e-30 * state
            gain = 2 * gain if total > 0.099995 * n else np.sin(state)
        return gain

    assert value_and_grad(gated, memory=1)(np.float32(1), 3, 100_000) == (8, 8)


def test_a_replay_that_does_not_read_a_running_total_takes_the_same_branch():
    def gated(w, steps, n):
        gain, out = w, np.zeros(n, np.float32)
        for _ in range(steps):
            total = 0.0
            for j in range(n):
                total += 0.1 + 1e-30 * gain
                out[j] = total
            gain = 2 * gain if total > 0.099995 * n else 3 * gain
        return gain + 1e-30 * out[0]

    value, slope = value_and_grad(gated, memory=1)(np.float32(1), 4, 100_000)
    assert value == slope


def assert_like_float64(function, memory, device="cpu", terms=200_000):
    """`function` takes so many tenths, and a small number that is known only at run time."""
    x, slopes = TENTH * ones(terms), value_and_grad(function, memory=memory, device=device)
    (value, got), (exact, wanted) = slopes(x, 2), value_and_grad(function)(x.astype(float), 2)
    np.testing.assert_allclose(value, exact, rtol=1e-5)
    np.testing.assert_allclose(got, wanted, atol=1e-5 * np.abs(wanted).max())


def rectified(x, few):
    height, total = 0.0, 0.0
    for value in x:
        height += value
        total += max(height, 5.0) + abs(height)
    return total


def fed_back(x, few):
    gain = 10 * x[0]
    for _ in range(few):
        height, area = 0.0, 0.0
        for value in x:
            height += value * gain
            area += height
        gain = 1e-9 * area
    return gain


def exposed(x, few):
    image = np.zeros(100_000 * few, x.dtype)
    for value in x:
        for i in parallel(few):
            image[i * i * 50_000] += value
    return np.sum(np.abs(image - 0.5 * image))


def a_histogram_in_each_step(x, few):
    gain = 10 * x[0]
    for _ in range(few):
        bins = np.zeros(100 * few, x.dtype)
        for j in range(len(x)):
            bins[j * j % 2] += x[j] * gain
        gain = 1e-4 * np.sum(np.abs(bins - 1))
    return gain


def a_histogram_in_each_iteration(x, few):
    total = 0.0
    for _ in parallel(few):
        bins, state = np.zeros(100 * few, x.dtype), 1.0
        for j in range(len(x)):
            bins[j * j % 2] += x[j]
            state = np.sin(state + x[j])
        total += np.sum(np.abs(bins - 1)) + state
    return total


@pytest.mark.parametrize(
    "function",
    [rectified, fed_back, exposed, a_histogram_in_each_step, a_histogram_in_each_iteration],
)
@pytest.mark.parametrize("memory", [pytest.param(None, marks=pytest.mark.exhaustive), 1])
def test_a_sum_that_a_replay_computes_again(function, memory):
    assert_like_float64(function, memory)


@pytest.mark.exhaustive
@pytest.mark.parametrize("function", [rectified, a_histogram_in_each_step])
def test_a_sum_that_a_replay_computes_again_on_a_gpu(function):
    vulkan()
    assert_like_float64(function, 100_000, "vulkan", 50_000)


def a_scatter_before_a_branch(w, x, cut):
    for _ in range(len(x) // 10_000):
        bins = np.zeros(len(x), np.float32)
        for j in range(len(x)):
            bins[j * j % 2] += 2 * x[j] + 1e-30 * w
        w = 2 * w if bins[0] > cut else 3 * w
    return w


def a_loop_that_is_split_before_a_branch(w, x, cut):
    u = w * np.ones_like(x)
    for step in range(len(x) // 10_000):
        total, state = 0.0, 0.0
        for j in range(len(x)):
            state = np.sin(state + u[j % 5])
            total += x[j] + 1e-30 * state
        u[step] = w = 2 * w if total > cut else 3 * w
    return w


@pytest.mark.parametrize(
    "function",
    [
        a_scatter_before_a_branch,
        pytest.param(a_loop_that_is_split_before_a_branch, marks=pytest.mark.exhaustive),
    ],
)
def test_a_replay_takes_the_same_branch_at_every_ulp(function):
    x, slopes = TENTH * ones(30_000), value_and_grad(function, wrt="w", memory=1)
    cuts = np.float32(3000) + np.spacing(np.float32(3000)) * np.arange(-60, 61, dtype=np.float32)
    values, gradients = np.transpose([slopes(np.float32(1), x, cut) for cut in cuts])
    assert (values[0], values[-1]) == (8, 27)
    np.testing.assert_array_equal(values, gradients)


def into_its_own_array(index, size):
    most = np.zeros(2, np.float32)
    for i in parallel(2):
        bins = np.zeros(size, np.float32)
        for k in index:
            bins[k] += 0.1
            if k < i - 1:
                break
        most[i] = bins[index[0]] + bins[index[1]]
    return most[1]


def into_its_own_row(index, size):
    bins = np.zeros((2, size), np.float32)
    for i in parallel(2):
        for k in index:
            bins[i, k] += 0.1
        bins[i, 0] = bins[i, index[0]] + bins[i, index[1]]
    return bins[1, 0]


def into_its_own_segment(index, size):
    bins, starts, found = np.zeros(2 * size + 1, np.float32), np.arange(2) * size, ones(2)
    for i in parallel(2):
        for j, k in enumerate(index):
            bins[starts[i] + k] += 0.1
            bins[2 * size if j % 8 == 1 else starts[i]] += 1.0  # Both iterations add to the first.
            if k < 0:
                break
        found[i] = bins[starts[i] + index[0]] + bins[starts[i] + index[1]]
    return found[1] if bins[-1] == 2 * ((len(index) + 6) // 8) else -1.0


def between_two_reads(index, size):
    bins, total = np.zeros(size, np.float32), 0.0
    for _ in range(size // 500_000):
        bins[index[0]] = bins[index[1]] = 0
        for k in index:
            bins[k] += 0.1
        total = bins[index[0]] + bins[index[1]]
    return total


def until_a_sentinel(index, size):
    bins, j = np.zeros(size, np.float32), 0
    while j < len(index) and index[j] >= 0:
        bins[index[j]] += 0.1
        j += 1
    return bins[index[0]] + bins[index[1]]


@pytest.mark.parametrize(
    "function",
    [
        into_its_own_array,
        into_its_own_row,
        into_its_own_segment,
        between_two_reads,
        until_a_sentinel,
    ],
)
def test_a_scatter_by_one_thread_of_a_gpu(function):
    vulkan()
    scatter, index = jit(function, device="vulkan"), np.tile([3, 999_999], 100_000)
    for terms in (2, len(index)):
        assert_sums(scatter(index[:terms], 10**6), terms)


def test_a_thread_that_fails_leaves_an_argument_with_what_it_had():
    def count(bins, index):
        for i in parallel(len(bins)):
            for k in index:
                bins[i, k] += 1.0
            bins[i, 0] = bins[i, 1]

    vulkan()
    bins = to_device(1e4 * ones(1, 50), "vulkan")
    with pytest.raises(IndexError):
        jit(count, device="vulkan")(bins, np.array([*range(50)] * 100 + [10**9]))
    np.testing.assert_array_equal(np.asarray(bins), 10_100)


def test_steps_that_read_an_argument_share_its_totals():
    def steps(bins, index, seen):
        for step in range(len(seen)):
            for i in parallel(len(index)):
                bins[index[i] + 5000 * step] += 0.1
            seen[step] = bins[index[0] + 5000 * step]

    vulkan()
    index = np.where(np.arange(40_000) % 2, np.arange(40_000) % 5000, 0)
    bins, seen = np.zeros(10**6, np.float32), ones(60)
    jit(steps, device="vulkan")(bins, index, seen)
    assert_sums(seen, 20_000)
    assert_sums(bins[:300_000], np.tile(np.bincount(index), 60))


@pytest.mark.parametrize("launches", [3, 100_000])
def test_an_argument_that_launch_after_launch_adds_to(launches):
    def expose(image, light, count):
        for _ in range(count):
            for i in parallel(len(image)):
                image[i] += light[i]

    image = 7 * TENTH * ones(50)
    jit(expose)(image, TENTH * ones(50), launches)
    assert_sums(image, launches + 7)


def in_a_small_block(out, launches):
    for _ in range(launches):
        for i, j in parallel((len(out) // 100, 4)):
            out[10 + i, 20 + j] += 0.1


def in_short_loops(out, launches):
    for _ in range(launches // 100):
        for _ in range(launches // (launches // 100)):
            out[:3, :4] += 0.1


@pytest.mark.parametrize(("function", "step"), [(in_a_small_block, 1), (in_short_loops, -2)])
def test_a_small_part_of_an_argument_over_many_launches(function, step, device):
    out = np.zeros((300, 300), np.float32)[:, ::step]
    jit(function, device=device)(out, 3000)
    assert_sums(out[out != 0], [3000] * 12)


def test_a_whole_matrix_that_an_error_interrupts():
    def expose(image, light, count):
        for k in range(count):
            if k == 3000:
                raise ValueError("overexposed")
            image += light

    image = np.zeros((10, 10), np.float32)
    with pytest.raises(ValueError, match="overexposed"):
        jit(expose)(image, TENTH * ones(10, 10), 4000)
    assert_sums(image, 3000)


def beside_all_the_elements(out, few, many):
    for k, i in parallel((few, many)):
        out[i] += 0.1
        out[k] += 0.1


def beside_all_the_elements_in_columns(out, few, many):
    for i, k in parallel((many, few)):
        out[i] += 0.1
        out[k] += 0.1


def by_trips_over_a_short_array(out, few, many):
    anchors = np.zeros(few)
    for i in parallel(many):
        for k in range(len(anchors)):
            out[i] += 0.1
            out[k] += 0.1


def beside_a_scatter(out, few, many):
    for i, k in parallel((many, few)):
        out[i % len(out)] += 0.1
        out[k] += 0.1


def alone_in_a_large_array(out, few, many):
    for _, k in parallel((many, few)):
        out[k] += 0.1


@pytest.mark.parametrize(
    "function",
    [
        beside_all_the_elements,
        beside_all_the_elements_in_columns,
        by_trips_over_a_short_array,
        beside_a_scatter,
        alone_in_a_large_array,
    ],
)
def test_additions_that_ignore_an_index_of_their_loop(function, device, many):
    out = np.zeros(many // 5, np.float32)
    jit(function, device=device)(out, 2, many // 5)
    assert_sums(out[:2], many // 5 + 2 * (function is not alone_in_a_large_array))


def at_both_ends(out, launches, few):
    for _ in range(launches):
        for i in parallel(few):
            out[i, 0] += 0.1
            out[-1 - i, 0] += 0.1


def in_rows_far_apart(out, launches, few):
    for _ in range(launches):
        for i, k in parallel((2, few)):
            out[i * (len(out) - 1), k] += 0.1


def at_a_long_stride(out, launches, few):
    for _ in range(launches):
        for i in parallel(2 * few):
            out[i * 10_000] += 0.1


def in_one_column(out, launches, few):
    for _ in range(launches):
        for i in parallel(2 * few):
            out[i, 1] += 0.1


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (at_both_ends, (10**5, 1)),
        (at_a_long_stride, 10**5),
        (in_rows_far_apart, (10**5, 3)),
        (in_one_column, (6, 10**5)),
    ],
)
def test_a_few_elements_that_launch_after_launch_adds_to(function, shape, device):
    out, launches = np.zeros(shape, np.float32), 100_000 if device == "cpu" else 3000
    jit(function, device=device)(out, launches, 3)
    assert_sums(out[out != 0], [launches] * 6)


def test_the_gradient_of_a_small_part_of_long_rows_over_many_launches(device):
    def corner(w, launches, width):
        s = 0.0
        for _ in range(launches):
            s += 0.1 * np.sum(w[2:5, 7 : 7 + width])
        return s

    launches, expected = 100_000 if device == "cpu" else 3000, np.zeros((6, 20_000, 2))
    expected[2:5, 7:10] = launches
    assert_sums(grad(corner, device=device)(ones(*expected.shape), launches, 3), expected)


def along_a_third_axis(w, step, few):
    return np.sum(w[:, :, 5 : 5 + few])


def along_a_diagonal(w, step, few):
    s = 0.0
    for i in parallel(w.shape[1]):
        s += w[0, i, i]
    return s


def after_one_use_of_all(w, step, few):
    return (np.sum(0 * w) if step == 0 else 0.0) + np.sum(w[:1, :few])


def through_a_reshape(w, step, few):
    return np.sum(w.reshape(-1, 100 * few)[:, 0])


def over_steps(loss):
    def total(w, steps, few):
        s = 0.0
        for step in range(steps):
            s += 0.1 * loss(w, step, few)
        return s

    return total


@pytest.mark.parametrize(
    "loss", [along_a_third_axis, along_a_diagonal, after_one_use_of_all, through_a_reshape]
)
def test_the_gradient_of_a_few_elements_over_many_steps(loss, device):
    w, slopes = ones(2, 100, 100), grad(over_steps(loss), device=device)
    assert_sums(slopes(w, 3000, 2), 3000 * np.rint(slopes(w, 1, 2) / TENTH))


@pytest.mark.parametrize("device", ["cpu", "interpreter"])
def test_a_reshape_in_a_loop_with_no_trips_need_not_fit(device):
    assert not grad(over_steps(through_a_reshape), device=device)(ones(2, 100, 100), 0, 7).any()


def test_the_gradients_of_two_products_far_apart():
    def first_and_last(w, x, steps):
        s = 0.0
        for _ in range(steps):
            s += np.sum(x @ w[: len(x)]) + np.sum(x @ w[len(w) - len(x) :])
        return s

    x = TENTH * np.eye(40, dtype=np.float32)
    assert_sums(grad(first_and_last)(ones(10_000, 40), x, 3000)[[0, -1]], 3000)


def owned_by_a_later_thread(out, x, launches):
    for _ in range(launches):
        for i in parallel(len(x)):
            out[100 * i] += 0.1 * np.cos(np.sin(x[i]))


def in_the_copy_of_a_later_thread(out, x, launches):
    for _ in range(launches):
        for i in parallel(5 * len(x)):
            if np.cos(np.sin(np.sin(x[i // 5]))) > 0 and i == 5 * len(x) - 1:
                out[int(x[i // 5])] += 0.1


@pytest.mark.parametrize(
    ("function", "size"), [(owned_by_a_later_thread, 800_000), (in_the_copy_of_a_later_thread, 99)]
)
def test_launches_that_several_threads_share(function, size, monkeypatch):
    monkeypatch.setenv("UNSPOOL_NUM_THREADS", "2")
    jit(function)(out := np.zeros(size, np.float32), np.zeros(8000, np.float32), 3000)
    assert_sums(out[:: 100 if size > 100 else size], 3000)


def test_the_gradient_of_two_columns_of_a_wide_array(device, many):
    def two_columns(w, samples):
        s = 0.0
        for _ in parallel(samples):
            for k in range(len(w)):
                s += 0.1 * w[k, 0] + 0.1 * w[k, 500]
        return s

    got = grad(two_columns, device=device)(ones(20, 1000), many // 20)
    assert_sums(got[:, [0, 500]], many // 20)


def test_the_gradient_of_one_column_of_a_wide_array(device, many):
    def first_column(w, samples):
        s = 0.0
        for _ in parallel(samples):
            for k in range(len(w)):
                s += 0.1 * w[k, 0]
        return s

    assert_sums(grad(first_column, device=device)(ones(20, 1000), many // 20)[:, 0], many // 20)


def test_elements_that_get_all_their_terms_in_one_stretch():
    def pool(out, length):
        for i, _, k in parallel((len(out), length, out.shape[1])):
            out[i, k] += 0.1

    for length in (3, 100_000):
        jit(pool)(out := np.zeros((40, 16), np.float32), length)
        assert_sums(out, length)


def through_inner_trips(w, n):
    s = 0.0
    for i in parallel(40):
        for j in range(n // 40):
            s += 0.1 * w[(i + j * j) % 3]
    return s


def through_trips_that_all_lanes_share(w, n):
    s = 0.0
    for _ in parallel(40):
        for j in range(n // 40):
            s += 0.1 * w[j % 3]
    return s


def through_rows_of_an_iteration(w, n):
    s, rows = 0.0, w.reshape(2, -1)
    for i in parallel(2):
        for _ in range(n // len(w)):
            for k in range(rows.shape[1]):
                s += 0.1 * rows[i, k]
    return s


def through_a_serial_loop(w, n):
    s, state = 0.0, 0
    for _ in range(n):
        state = (state * 5 + 1) % 3
        s += 0.1 * w[state]
    return s


def through_launches(w, n):
    s = 0.0
    for _ in range(n // 500):
        for i in parallel(500):
            s += 0.1 * w[i % 2]
    return s


def through_launches_that_own_their_elements(w, n):
    s = 0.0
    for _ in range(n // len(w)):
        for i in parallel(len(w)):
            s += 0.1 * w[i]
    return s


@pytest.mark.parametrize(
    "function",
    [
        through_inner_trips,
        through_trips_that_all_lanes_share,
        through_rows_of_an_iteration,
        through_a_serial_loop,
        through_launches,
        through_launches_that_own_their_elements,
    ],
)
def test_a_gradient_of_a_few_elements(function, device, many):
    assert_sums(grad(function, device=device)(ones(40), many).sum(dtype=np.float64), many)


def test_the_gradients_of_hot_entries_in_a_large_table(device, many):
    def lookup(w, index):
        return 0.1 * np.sum(w[index])

    rng, size, slopes = np.random.default_rng(0), many // 5, grad(lookup, device=device)
    late = np.concatenate([rng.integers(0, size, many // 5), np.full(many // 5, 7)])
    for index in (np.zeros(many // 2, int), np.arange(many // 2) % 16 * 999, late):
        assert_sums(slopes(ones(size), index), np.bincount(index, minlength=size))


def by_lanes(table, index, terms):
    for i in parallel(len(index)):
        table[index[i]] += terms[i]


def one_at_a_time(table, index, terms):
    state = 0
    for i in range(len(index)):
        state = (state * 5 + 1) & 1
        table[index[i] + state // 2] += terms[i]


@pytest.mark.parametrize("function", [by_lanes, one_at_a_time])
def test_elements_with_some_thousands_of_terms_in_a_long_scatter(function):
    rng, size, scatter = np.random.default_rng(0), 10**6, jit(function)
    cold = rng.integers(0, size, 2 * size)
    needle = np.where(rng.random(len(cold)) < 1e-3, 7, cold)
    in_order = np.concatenate([cold, np.arange(size) // 2500])
    in_runs = np.repeat(rng.integers(0, 800, len(cold) // 100), 100)
    for index in (needle, in_order, in_runs, cold % 800 * 1024):
        scatter(table := np.zeros(size, np.float32), index, TENTH * ones(len(index)))
        assert_sums(table, np.bincount(index, minlength=size))

    index, terms = cold % 50 * 999, np.exp(-20 * rng.random(len(cold))).astype(np.float32)
    scatter(table := np.zeros(size, np.float32), index, terms)
    np.testing.assert_allclose(table, np.bincount(index, terms, size), rtol=1e-5)
    scatter(again := np.zeros(size + 5, np.float32)[5:], index, terms)
    np.testing.assert_array_equal(again, table)

    index, terms = np.arange(40_000) % 4, TENTH * ones(40_000)
    terms[[20_000, 20_001, 20_002, 30_002]] = np.inf, np.nan, np.inf, -np.inf
    scatter(table := np.zeros(size, np.float32), index, terms)
    assert_sums(table[:4], [np.inf, np.nan, np.nan, 10_000])


def test_the_gradients_of_a_convolution():
    def correlation(x, w):
        s = 0.0
        for i in parallel(len(x) - len(w) + 1):
            for j in range(len(w)):
                s += x[i + j] * w[j]
        return s

    slopes = grad(correlation, wrt=("x", "w"))
    for n, window in [(5000, 100), (8000, 2500), (30_000, 10_000)]:
        of_x, of_w = slopes(TENTH * ones(n), TENTH * ones(window))
        assert_sums(of_x, np.minimum(np.minimum(np.arange(n) + 1, n - np.arange(n)), window))
        assert_sums(of_w, n - window + 1)


def test_a_hot_entry_that_is_read_between_launches(device):
    def weighted(w, picks, x):
        s = 0.0
        for t in range(len(picks)):
            s += w[picks[t]] * np.sum(x * np.cos(x * (t % 1)))
        return s

    x = np.zeros(40, np.float32)
    x[0] = TENTH
    steps = 100_000 if device == "cpu" else 3000
    slopes = grad(weighted, device=device)(ones(1_000_000), np.arange(2 * steps) % 2, x)
    assert_sums(slopes[:2], steps)


def test_a_histogram_beside_one_that_an_inner_loop_fills():
    def both(out, index, count):
        for _ in range(count):
            own, state = np.zeros(100, np.float32), 0
            for k in index:
                state = (state * 5 + 1) & 1
                own[k + state] += 0.1
                out[k + state] += 0.1
            if own[0] < 0:
                break

    jit(both)(out := np.zeros(2, np.float32), np.zeros(600, int), 1000)
    assert_sums(out, 300_000)


def test_an_error_while_an_iteration_fills_its_own_array():
    def fullest(out, index):
        for i in parallel(len(out)):
            bins = np.zeros(64, np.float32)
            for k in index:
                bins[k] += 0.1
            out[i] = bins[index[i]]

    count, out, index = jit(fullest), ones(40), np.arange(192_000) % 64
    with pytest.raises(IndexError):
        count(out, np.append(index, 64))
    count(out, index)
    assert_sums(out, 3000)


def test_a_scatter_with_few_terms_for_its_table(device):
    def deposit(table, index):
        for i in parallel(len(index)):
            table[index[i] // 100, index[i] % 100] += 0.1

    rng, size, scatter = np.random.default_rng(0), 2 * 10**6, jit(deposit, device=device)
    among_others = np.where(np.arange(400_000) % 4, rng.integers(0, size, 400_000), size - 1)
    for index in (np.zeros(400_000, int), np.arange(400_000) % 4 * 99_999, among_others):
        scatter(table := np.zeros((size // 100, 100), np.float32), index)
        assert_sums(table.ravel(), np.bincount(index, minlength=size))


def test_two_sparse_scatters_of_one_loop_keep_their_totals_apart(device):
    def deposit(first, second, index):
        for i in parallel(len(index)):
            first[index[i]] += 0.1
            second[index[i] // 2] += 0.1

    index, size = np.arange(100_000) % 4 * 99_999, 10**6
    first, second = np.zeros(size, np.float32), np.zeros(size, np.float32)
    jit(deposit, device=device)(first, second, index)
    assert_sums(first, np.bincount(index, minlength=size))
    assert_sums(second, np.bincount(index // 2, minlength=size))


def test_the_gradient_of_a_hot_entry_over_many_launches(device, many):
    def epochs(w, index, count):
        s = 0.0
        for _ in range(count):
            for i in parallel(len(index)):
                s += 0.1 * w[index[i]]
        return s

    got = grad(epochs, device=device)(ones(200_000), np.zeros(1000, int), many // 1000)
    assert_sums(got[0], many)


def test_the_gradient_of_a_slice_of_a_large_vector(device, many):
    def layer(w, start, width, samples):
        s = 0.0
        for _ in parallel(samples):
            for j in range(width):
                s += 0.1 * w[start + j]
        return s

    got = grad(layer, device=device)(ones(many // 5), 1000, 20, many // 20)
    assert_sums(got[999:1021], [0, *[many // 20] * 20, 0])


def through_statements(w, x, rows):
    s = 0.0
    for value in x:
        s = 0.5 * s if value > 1 else s + 0.1 * np.sum(w[3 : 3 + rows] * value)
    return s


def through_products(w, x, rows):
    s = 0.0
    for value in x:
        s = 0.5 * s if value > 1 else s + np.sum(np.full((40, rows), 0.1 / 40) @ w[3 : 3 + rows])
    return s


def through_trips_that_data_counts(w, x, rows):
    s = 0.0
    for i in parallel(len(x)):
        for k in range(int(x[i] * rows)):
            for column in range(w.shape[1]):
                s += 0.1 * w[3 + k, column]
    return s


@pytest.mark.parametrize(
    "function", [through_statements, through_products, through_trips_that_data_counts]
)
def test_the_gradient_of_a_few_rows_that_every_step_uses(function):
    got = grad(function)(ones(50_000, 20), ones(200_000), 2)
    assert_sums(got[3:5], 200_000)
    assert not got[:3].any() and not got[5:].any()


@pytest.mark.parametrize("others", ["all the elements", "the far end"])
def test_the_gradient_of_a_few_elements_of_a_large_array(device, many, others):
    everywhere = others == "all the elements"

    def anchored(x, anchors):
        s = 0.0
        for i in parallel(len(x)):
            for j in range(anchors):
                s += 0.1 * x[j] * x[i if everywhere else -1 - j]
        return s

    got = grad(anchored, device=device)(ones(many // 2), 3)
    assert_sums(got[:3], many // 2 + 3 * everywhere)


def test_a_loop_that_hardly_runs_does_not_pay_for_draining_the_totals():
    """Going by its estimated work, each iteration would drain them all: minutes in all."""

    def once(x, order):
        s = 0.0
        for i in parallel(len(x)):
            s += 0.1 * x[order[i]]
            if order[i] == 0:
                for k in range(len(x)):
                    s += 0.1 * x[k]
        return s

    assert_sums(grad(once)(ones(2**21), np.arange(2**21)), 2)


def test_the_gradient_of_a_broadcast_column(device, many):
    got = grad(lambda w, x: 0.1 * np.sum(x * w), device=device)(ones(2, 1), ones(2, many // 2))
    assert_sums(got, many // 2)


def test_an_error_leaves_an_argument_with_what_it_had():
    def count(bins, index):
        for i in parallel(len(index)):
            bins[index[i]] += 1.0

    bins, index = 1e4 * ones(100_000), np.array([0] * 5000 + [10**9])
    with pytest.raises(IndexError):
        jit(count)(bins, index)
    assert 1e4 <= bins[0] <= 1.5e4


def test_an_error_leaves_an_argument_on_a_gpu_with_what_it_had():
    def count(bins, index):
        for i in parallel(len(index)):
            bins[index[i]] += 1.0

    vulkan()
    scatter = jit(count, device="vulkan")
    for size in (10_000, 100_000):
        bins = to_device(1e4 * ones(size), "vulkan")
        with pytest.raises(IndexError):
            scatter(bins, np.array([*range(5000), 10**9]))
        assert np.asarray(bins).min() == 1e4


def leaves(term, depth):
    if depth:
        yield from leaves(term, depth - 1)
    yield term


def over_a_recursive_generator(x, n):
    total = 0.0
    for k in range(n // 4):
        for term in leaves(x[0], 3 + k // n):
            total += term
    return total


def halves(x, count, total):
    if count == 1:
        return total + x[0]
    return halves(x, count - count // 2, halves(x, count // 2, total))


def passed_along_a_tree(x, n):
    return halves(x, n, 0.0)


@pytest.mark.parametrize("function", [over_a_recursive_generator, passed_along_a_tree])
def test_a_sum_that_a_recursion_passes_along(function):
    x, n = TENTH * ones(1), 10**6
    value, (gradient,) = value_and_grad(function, wrt=("x",))(x, n)
    assert_sums([jit(function)(x, n), value, TENTH * gradient[0]], n)


def not_only_added_to(x, count, total, scale):
    if count == 1:
        return total * scale + x[0]
    first = not_only_added_to(x, count // 2, total, scale)
    return not_only_added_to(x, count - count // 2, first, scale) + scale


def test_a_recursion_that_scales_its_total_keeps_it():
    arguments = TENTH * ones(1), 11, np.float32(3), np.float32(0.5)
    got = jit(not_only_added_to, device="interpreter")(*arguments)
    np.testing.assert_allclose(got, not_only_added_to(*arguments), rtol=1e-6)
