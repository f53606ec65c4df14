"""The shared lowering and host driver keep a program's meaning, on every GPU."""

import contextlib
import itertools
import math
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import unspool
from unspool import parallel


def gather(x, picks):
    total = 0.0
    for i in parallel(len(picks)):
        total += math.sin(x[picks[i]])
    return total


def chase(x, picks):
    total = 0.0
    for k in range(len(picks)):
        total = total * 0.5 + x[picks[k]]
    return total


def past_the_end(x, picks):
    return x[len(picks)]


def two_faults(x, picks):
    """The host finds the second fault by itself, before the device has reported the first."""
    first = x[picks[-1]]
    return first + x[len(picks)]


def fault_decides_a_length(x, picks):
    assert picks[-1] < 10, "too many"
    return np.sum(np.ones(picks[-1] * 2**40)) + x[0]


def raised(function, *arguments):
    with pytest.raises((IndexError, AssertionError)) as caught:
        function(*arguments)
    return caught.type, str(caught.value)


@pytest.mark.parametrize(
    "function", [gather, chase, past_the_end, two_faults, fault_decides_a_length]
)
@pytest.mark.parametrize("transform", [unspool.jit, unspool.grad])
def test_a_failed_check_raises_what_the_cpu_raises(function, transform, device):
    x, picks = np.ones(5), np.append(np.arange(299) % 5, 77)
    wanted = raised(transform(function), x, picks)
    assert raised(transform(function, device=device), x, picks) == wanted


def test_the_call_after_a_failure_works(device):
    compiled, x = unspool.jit(gather, device=device), np.arange(4.0)
    raised(compiled, x, np.array([-5]))
    assert_allclose(compiled(x, np.array([-4, 3])), math.sin(3))


def test_a_failure_ends_a_loop_that_never_reads_back(device):
    def spin(x, picks, steps):
        for _ in range(steps):
            for i in parallel(len(picks)):
                x[picks[i]] += 1.0

    assert (
        raised(unspool.jit(spin, device=device), np.ones(2), np.array([2]), 10**15)[0] is IndexError
    )


@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.int64, np.uint64, np.float32])
def test_reductions_cover_every_count_of_iterations(dtype, device):
    def summarise(x, start):
        total = low = high = start[0]
        for i in parallel(len(x)):
            total += x[i]
            low = min(low, x[i])
            high = max(high, x[i])
        return total, low, high

    compiled = unspool.jit(summarise, device=device)
    for count in (0, 1, 33, 128, 129, 5000):
        x = np.random.default_rng(count).integers(-100, 100, count).astype(dtype)
        start = np.array([7], dtype)
        both = np.append(x, start)
        assert compiled(x, start) == (both.sum(dtype=dtype), both.min(), both.max())


def test_a_float32_sum_of_a_hundred_million_terms_stays_accurate(device):
    def add_up(term, count):
        total, value = 0.0, term[0]
        for _ in parallel(count):
            total += value
        return total

    assert_allclose(unspool.jit(add_up, device=device)(np.float32([0.1]), 10**8), 1e7, rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int64, np.float64])
def test_no_addition_to_a_shared_element_is_lost(dtype, device):
    def count(by_row, by_slot, slots):
        for i, j in parallel(slots.shape):
            by_row[i] += 1
            by_slot[slots[i, j]] += 1

    slots = np.random.default_rng(0).integers(0, 7, (5, 100))
    by_row, by_slot = np.zeros(5, dtype), np.zeros(7, dtype)
    unspool.jit(count, device=device)(by_row, by_slot, slots)
    assert_array_equal(by_row, 100)
    assert_array_equal(by_slot, np.bincount(slots.ravel()))


def test_large_local_arrays_belong_to_one_iteration(device):
    def convolve(x, width):
        total = 0.0
        for i in parallel(len(x)):
            window, order = np.zeros(width), np.empty(100, np.int16)
            for k in range(width):
                window[k] += x[i - k]
                order[k] = (k * 7 + i) % width
            for k in range(width):
                total += window[order[k]] * window[k]
        return total

    x = np.random.default_rng(0).random(2500)
    got, wanted = (unspool.value_and_grad(convolve, device=d)(x, 9) for d in (device, "cpu"))
    assert_allclose(got[0], wanted[0], rtol=1e-12)
    assert_allclose(got[1], wanted[1], rtol=1e-12)


def cool(u, rate, steps):
    """Each step needs a float from the one before, and so does its reversal."""
    for _ in range(steps):
        mean = 0.0
        for i in parallel(len(u)):
            mean += u[i] / len(u)
        rate *= math.exp(-0.001 * mean)
        for i in parallel(len(u)):
            u[i] -= rate * (u[i] - mean)
    return u[0] * u[-1]


def test_the_scalars_of_many_steps_stay_on_the_device(device):
    u = np.linspace(1, 2, 20)
    got, wanted = (
        unspool.grad(cool, wrt="rate", device=d)(u.copy(), 0.001, 300) for d in (device, "cpu")
    )
    assert_allclose(got, wanted, rtol=1e-9)


def test_time_steps_read_nothing_back(driver):
    compiled, u = unspool.grad(cool, wrt="rate", device="cuda"), np.linspace(1, 2, 20)

    def downloads(steps):
        before = driver.downloads
        compiled(u.copy(), 0.001, steps)
        return driver.downloads - before

    assert downloads(40) == downloads(1)


def test_a_serial_loop_and_its_reversal_are_one_launch_each(driver):
    before = driver.launches
    gradient = unspool.grad(chase, device="cuda")(np.ones(3), np.arange(300) % 3)
    assert driver.launches - before <= 2
    assert_allclose(gradient, np.array([1, 2, 4]) * 2 / 7)


def test_control_flow_reads_back_what_it_needs(device):
    def settle(u, counts):
        rounds = 0
        while np.max(u) > 1.0:
            for i in parallel(counts[rounds % 2]):
                u[i] *= 0.5
            rounds += 1
        return rounds, np.zeros(counts[0] + rounds)

    got, wanted, counts = np.arange(9.0), np.arange(9.0), np.array([9, 4])
    rounds, zeros = unspool.jit(settle, device=device)(got, counts)
    assert (rounds, len(zeros)) == (settle(wanted, counts)[0], 9 + rounds)
    assert_array_equal(got, wanted)


def relax(x, visits, trips):
    total = 0.0
    for i in parallel(len(x)):
        visits[i % 3] += 1
        state = x[i]
        for _ in range(trips):
            state -= 1e-4 * state * state
        total += state
    return total


@pytest.mark.parametrize("memory", [None, 1 << 20, 1])
@pytest.mark.parametrize("resident", [False, True])
def test_a_call_that_starts_again_for_more_tape_writes_only_once(memory, resident, device):
    x, visits = np.linspace(0.5, 2, 150), np.zeros(3, np.int32)
    wanted = unspool.grad(relax)(x, visits.copy(), 2000)
    if resident:
        visits = unspool.to_device(visits, device)
    gradient = unspool.grad(relax, device=device, memory=memory)(x, visits, 2000)
    assert_allclose(np.asarray(gradient), wanted, rtol=1e-10)
    assert_array_equal(np.asarray(visits), 50)


@pytest.mark.parametrize("memory", [None, 1 << 16])
def test_a_long_serial_loop_is_reversed_on_the_device(memory, device):
    def decay(x, trips):
        for _ in range(trips):
            x -= 1e-6 * x * x
        return x

    got = unspool.grad(decay, device=device, memory=memory)(1.0, 300_000)
    assert_allclose(got, unspool.grad(decay)(1.0, 300_000), rtol=1e-10)


def test_a_million_trips_are_reversed_within_the_budget(driver):
    x, visits, budget = np.linspace(0.5, 2, 4), np.zeros(3, np.int32), 16 << 20
    before = driver.peak_bytes = driver.bytes
    gradient = unspool.grad(relax, device="cuda", memory=budget)(x, visits, 10**6)
    assert_allclose(gradient, unspool.grad(relax)(x, visits, 10**6), rtol=1e-9)
    assert driver.peak_bytes - before < 1.15 * budget  # The pool rounds sizes up by an eighth.


def test_print_comes_once_and_in_order(device, capsys):
    def chatty(x, trips):
        print("start", len(x))
        state = x[0]
        for k in range(trips):
            state = math.cos(state)
            if k < 2:
                print("trip", k, k > 0)
        for i in parallel(len(x)):
            if i == 1:
                print("element", x[i])
        print("end")
        return state

    x = np.array([0.5, 0.25])
    chatty(x, 200_000)
    wanted = capsys.readouterr().out
    unspool.grad(chatty, device=device)(x, 200_000)
    assert capsys.readouterr().out == wanted


def test_output_that_does_not_fit_says_so(device, capsys):
    def flood(count):
        for i in parallel(count):
            print(i)

    unspool.jit(flood, device=device)(200_000)
    *numbers, last = capsys.readouterr().out.splitlines()
    assert last.startswith("[unspool: ")
    assert 50_000 < len(numbers) == len({int(n) for n in numbers if 0 <= int(n) < 200_000})


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
def test_ctrl_c_stops_time_steps_and_the_next_call_works(device):
    compiled, u = unspool.jit(cool, device=device), np.linspace(1, 2, 20)
    wanted = compiled(u.copy(), 0.1, 3)
    usual = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05, 0.5)  # Python ignores one in a finaliser.
            compiled(u.copy(), 0.1, 10**15)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual)
    assert compiled(u.copy(), 0.1, 3) == wanted


def counted(bins, picks, steps):
    for i in parallel(len(picks)):
        bins[picks[i]] += 1.0


def counted_in_steps(bins, picks, steps):
    for _ in range(steps):
        for i in parallel(len(picks)):
            bins[picks[i]] += 1.0
        bins[-1] = bins[0]


@pytest.mark.parametrize(
    ("function", "steps"),
    [(counted, 1), pytest.param(counted_in_steps, 3, marks=pytest.mark.exhaustive)],
)
def test_ctrl_c_leaves_an_argument_with_what_it_had(function, steps, device, monkeypatch):
    """Sampling moves the values of elements aside for a while, and a batch may end meanwhile."""
    monkeypatch.setattr("unspool.backends.gpu.shader.batches._LAUNCHES_IN_A_BATCH", 1)
    handing_over = {"_serve", "_submit", "submit", "dispatch"}

    def interrupt(frame, event, _):
        if event == "call" and frame.f_code.co_name in handing_over and next(calls) == chosen:
            raise KeyboardInterrupt

    compiled, picks = unspool.jit(function, device=device), np.arange(600) % 3
    start = np.full(5000, 1e4, np.float32)
    compiled(unspool.to_device(start, device), picks, steps)
    for chosen in itertools.count():
        bins, calls = unspool.to_device(start, device), itertools.count()
        with contextlib.suppress(KeyboardInterrupt):
            try:
                sys.setprofile(interrupt)
                compiled(bins, picks, steps)
            finally:
                sys.setprofile(None)
        gained = np.asarray(bins)[:-1] - start[:-1]
        assert gained[0] in range(0, 200 * steps + 1, 200), chosen
        assert_array_equal(gained, gained[0] * (np.arange(len(gained)) < 3))
        if next(calls) <= chosen:
            break
    assert chosen > 3


def test_threads_may_call_at_once(device):
    compiled, picks = unspool.grad(gather, device=device), np.arange(300)
    inputs = [np.full(300, 0.1 * k) for k in range(24)]
    with ThreadPoolExecutor(4) as pool:
        assert_allclose(list(pool.map(lambda x: compiled(x, picks), inputs)), np.cos(inputs))


def test_a_long_float32_sum_into_few_elements_stays_accurate(device):
    def looked_up(table, x):
        total = 0.0
        for i, j in parallel(x.shape):
            total += x[i, j] * table[int(x[i, j]), j % 2]
        return total

    slopes = unspool.grad(looked_up, device=device)
    for rows in (3, 2000):
        x, table = np.full((rows, 100), 0.1, np.float32), np.ones((2, 2), np.float32)
        assert_allclose(slopes(table, x), [[5 * rows] * 2, [0, 0]], rtol=1e-5)


def test_iterations_that_set_one_flag_leave_its_neighbours_alone(device):
    def mark(flags, picks):
        for i in parallel(len(picks)):
            flags[picks[i]] = 200

    flags = np.zeros(4, np.uint8)
    unspool.jit(mark, device=device)(flags, np.ones(1000, np.int32))
    assert_array_equal(flags, [0, 200, 0, 0])


def test_many_reductions_of_several_kinds_keep_their_places(device):
    def polynomial(coefficients, x):
        total, top, count = 0.0, 0.0, 0
        for i in parallel(len(x)):
            value = 0.0
            for coefficient in coefficients:
                value = value * x[i] + coefficient
            total += value
            top = max(top, value)
            count += value > 2
        return total + count * top

    arguments = tuple(np.linspace(0, 1, 9).tolist()), np.linspace(0, 1, 300)
    assert_allclose(*(unspool.grad(polynomial, device=d)(*arguments) for d in (device, "cpu")))
