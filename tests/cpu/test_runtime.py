"""Memory, history, threads and signals: whatever ends a call, the next one works."""

import gc
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.processors import compiled

from unspool import ad, frontend, grad, parallel, passes
from unspool.backends.cpu import linker
from unspool.backends.cpu.target import host_target, thread_count
from unspool.errors import HistoryOverflow
from unspool.ir import build, nodes, ops
from unspool.ir.core import emit
from unspool.ir.types import F64, I8, I64, Array
from unspool.structure import Leaf

MEMORY = 2**30
VECTOR = Array(F64, (None,))
STOP = nodes.Failure(ValueError, "stopped at {}")


def resident_bytes():
    return psutil.Process().memory_info().rss


def doubled(x):
    out = build.alloc(F64, build.shape(x))
    build.parallel(build.shape(x), lambda i: build.store(out, [i], build.load(x, [i]) * 2))
    return out


@pytest.fixture(scope="module")
def double():
    return compiled(build.function("double", [VECTOR], lambda x: [doubled(x)]))


@pytest.fixture(scope="module")
def steps():
    """Makes an array at each step, keeps it on the tape, and sums them all on the way back."""

    def program(x, count, bad):
        slot = nodes.Slot()

        def forward(k, now):
            build.check(ops.ne(k, bad), STOP, k)
            build.push(slot, [now, k])
            return [doubled(now)]

        def backward(k, total):
            then, _ = build.pop(slot, [x, k])
            return [total + build.load(then, [0])]

        (last,) = build.for_(count, [x], forward)
        return (*build.for_(count, [build.zero(F64)], backward, descending=True), last, last)

    return compiled(build.function("steps", [VECTOR, I64, I64], program))


def test_an_argument_comes_back_as_itself_and_other_results_are_the_callers(steps):
    x = np.ones(5)
    assert steps([x, 0, -1], MEMORY)[1] is x
    total, last, again = steps([x, 4, -1], MEMORY)
    steps([x * 3, 4, -1], MEMORY)
    assert (total, list(last)) == (15, [16] * 5)
    assert again is last and last.flags.writeable


def test_results_outlive_their_function():
    run = compiled(build.function("double", [VECTOR], lambda x: [doubled(x)]))
    (out,) = run([np.arange(9.0)], MEMORY)
    del run
    gc.collect()
    np.testing.assert_array_equal(out, 2 * np.arange(9.0))


def test_calls_that_fail_or_succeed_leak_nothing(steps):
    x = np.ones(2**14)

    def calls(count):
        for _ in range(count):
            steps([x, 6, -1], MEMORY)
            with pytest.raises(ValueError, match="stopped at 4"):
                steps([x, 6, 4], MEMORY)
            with pytest.raises(HistoryOverflow):
                steps([x, 6, -1], 100)

    calls(5)
    before = resident_bytes()
    calls(300)
    assert resident_bytes() - before < 8 * x.nbytes + 2**21


def test_arrays_of_ever_new_sizes_do_not_pile_up():
    def program(count):
        def step(k):
            array = build.alloc(I8, [(k + 20) * 2**18])
            build.parallel(build.shape(array), lambda i: build.store(array, [i], 1))

        build.for_(count, [], step)

    run = compiled(build.function("growing", [I64], program))
    before = resident_bytes()
    run([60], MEMORY)
    assert resident_bytes() - before < 80 * 2**20  # All of them would take 750 MiB.


@pytest.mark.parametrize("length", [2**27, 2**32, 2**62])
def test_a_failed_allocation_is_a_memory_error(length):
    def program(n, local):
        def iteration(_):
            return [build.load(build.alloc(I64, [local, local], zeroed=True), [0, 0])]

        array = build.alloc(F64, [n, n], zeroed=True)
        return (*build.parallel([3], iteration, [(ops.add, n)]), array)

    run = compiled(build.function("huge", [I64, I64], program))
    for arguments in ([length, 1], [1, length]):
        with pytest.raises(MemoryError):
            run(arguments, MEMORY)
    assert run([2, 300], MEMORY)[0] == 2


def test_a_tape_grows_within_its_budget_or_beyond_it_if_checkpointed():
    def program(count):
        slot = nodes.Slot()

        def iteration(i):
            build.for_(count, [], lambda k: build.push(slot, [k * i]))
            return build.for_(count, [i], lambda k, s: [s + build.pop(slot, [k])[0]], True)

        return build.parallel([40], iteration, [(ops.add, build.i64(0))])

    function, count = build.function("taped", [I64], program), 20_000
    wanted, run = [780 * (1 + count * (count - 1) // 2)], compiled(function)
    with pytest.raises(HistoryOverflow):
        run([count], 100_000)
    assert run([count], MEMORY) == wanted
    assert 8 * count <= run.peak_history <= MEMORY
    assert compiled(replace(function, checkpointed=True))([count], 1) == wanted


def ensemble(x, steps):
    total = 0.0
    for i in parallel(40):
        u = x + i
        for _ in range(steps):
            u = np.sin(u)
        total += u.sum()
    return total


def test_lanes_do_not_multiply_the_checkpoints_of_a_large_local_array():
    x, steps = np.linspace(0, 1, 10_000), 20
    parameters = {"x": Leaf(VECTOR), "steps": Leaf(I64, weak=True)}
    traced = frontend.trace(ensemble, parameters, [x.shape, ()], F64).function
    run = compiled(passes.finish(ad.gradient(passes.optimize(traced), [0], 0, True)), threads=1)
    u, slopes = x + np.arange(40)[:, None], 1.0
    for _ in range(steps):
        u, slopes = np.sin(u), slopes * np.cos(u)
    np.testing.assert_allclose(run([x, steps], 1)[-1], slopes.sum(axis=0), atol=1e-11)
    assert 0 < run.peak_history <= 20 * x.nbytes  # The narrowest vector would double it.


def spin(limit):
    return build.for_(limit, [build.i64(1)], lambda k, x: [x * x + k])[0]


LONG_RUNS = {
    "host loop": lambda n: [spin(n)],
    "short loops in a long one": lambda n: build.for_(
        ops.minimum(n, 4000),
        [n],
        lambda _, x: build.for_(
            ops.minimum(n, 4000), [x], lambda _, y: [y * spin(ops.minimum(y & 63 | 4000, n))]
        ),
    ),
    "prints": lambda n: build.for_(n, [], lambda k: emit(nodes.Print(template="")).results),
    "parallel loop": lambda n: build.parallel([n], lambda i: [i * i], [(ops.add, n)]),
    "one lane on a worker": lambda n: build.parallel(
        [10_000], lambda i: [spin(ops.select(ops.eq(i, 9_999), n, 0))], [(ops.add, n)]
    ),
}


def interrupt(run, arguments):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
            run(arguments, MEMORY)
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("name", LONG_RUNS)
def test_ctrl_c_stops_an_endless_run(name):
    run = compiled(build.function("endless", [I64], LONG_RUNS[name]))
    wanted = run([3], MEMORY)
    interrupt(run, [2**62])
    assert run([3], MEMORY) == wanted


def test_ctrl_c_in_a_called_elementary_function_stores_no_wrong_number():
    def program(angles, out, trips):
        def trip(k):
            place = [k % build.dim(out, 0)]
            build.store(out, place, ops.sin(build.load(angles, place)))

        return build.for_(trips, [], trip)

    run = compiled(build.function("sines", [VECTOR, VECTOR, I64], program))
    angles, out = np.linspace(1e20, 2e20, 2**14), np.zeros(2**14)
    run([angles, out, len(out)], MEMORY)
    for _ in range(3):
        interrupt(run, [angles, out, 2**62])
        np.testing.assert_allclose(out, np.sin(angles), atol=1e-14)


def test_several_threads_can_call_at_once(double):
    inputs = [np.full(50_000, float(k)) for k in range(60)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda x: double([x], MEMORY)[0], inputs))
    assert all((out == 2 * x).all() for x, out in zip(inputs, outputs, strict=True))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_call(double):
    x = np.arange(100_000.0)
    double([x], MEMORY)

    def child():
        os._exit(0 if (double([x], MEMORY)[0] == 2 * x).all() else 1)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


def test_a_long_loop_starts_a_worker_for_each_thread():
    def program(n):
        return build.parallel([n], lambda i: [spin(i & 15)], [(ops.add, n)])

    threads = psutil.Process().num_threads() + 2
    compiled(build.function("long", [I64], program), threads=threads)([50_000 * threads], MEMORY)
    assert psutil.Process().num_threads() >= threads


def test_idle_workers_use_no_processor_time(double):
    double([np.ones(100_000)], MEMORY)
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - before < 0.05


def test_prints_come_in_the_order_of_the_iterations(capsys):
    def program(n):
        def iteration(i):
            emit(nodes.Print(template="{} {};", operands=(i, build.cast(i, F64) / 2)))

        build.parallel([n], iteration)

    compiled(build.function("prints", [I64], program))([3000], MEMORY)
    assert capsys.readouterr().out == "".join(f"{i} {i / 2};" for i in range(3000))


def test_the_thread_count_follows_the_environment(monkeypatch):
    monkeypatch.setenv("UNSPOOL_NUM_THREADS", "7")
    assert thread_count() == 7
    monkeypatch.setenv("UNSPOOL_NUM_THREADS", "many")
    with pytest.raises(ValueError, match="UNSPOOL_NUM_THREADS"):
        thread_count()


def test_the_interpreter_can_exit_while_other_threads_call():
    script = """
import threading, time
from support.processors import compiled
from unspool.ir import build, ops
from unspool.ir.types import I64

def program(n):
    return build.parallel([n], lambda i: [i * i], [(ops.add, n)])

def repeat(count):
    while True:
        run([count], 0)

run = compiled(build.function("squares", [I64], program))
for count in (100_000, 2**62):
    threading.Thread(target=repeat, args=[count], daemon=True).start()
time.sleep(0.1)
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], check=True)


def test_code_links_wherever_free_addresses_lie():
    """Holes on both sides of a huge mapping tempt a linker to put constants out of code's reach."""
    script = """
import mmap
import numpy as np
from support.processors import compiled
from unspool.ir import build
from unspool.ir.types import F64

def scaled(k):
    return compiled(build.function("scaled", [F64], lambda x: [x * (k + 0.25) + 0.125]))

kept = [scaled(0)]
pages = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(2000)]
huge = np.empty(3 << 30, np.uint8)
for k in range(1, 8):
    pages.pop(0).close()
    kept.append(scaled(k))
assert [run([1.0], 0)[0] for run in kept] == [k + 0.375 for k in range(8)]
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], check=True)


def test_private_copies_do_not_grow_with_the_threads():
    def scatter(table):
        size = build.dim(table, 0)

        def iteration(i):
            build.add_to(table, [i * 7919 % size], ops.sin(build.cast(i, F64)))

        build.parallel([size], iteration)

    run, table = compiled(build.function("scatter", [VECTOR], scatter), threads=64), np.ones(2**20)
    before = resident_bytes()
    run([table], 8 << 20)
    assert resident_bytes() - before < 8 * table.nbytes
    assert table.sum() == pytest.approx(len(table) + np.sin(np.arange(len(table))).sum())


def test_a_sparse_scatter_makes_no_more_copies_than_its_work_repays():
    def scatter(table, count):
        def iteration(i):
            build.add_to(table, [i * 7919 % build.dim(table, 0)], ops.sin(build.cast(i, F64)))

        build.parallel([count], iteration)

    run = compiled(build.function("scatter", [VECTOR, I64], scatter), threads=64)
    table, before = np.ones(2**21), resident_bytes()
    count = 2**11 * host_target().register_bits  # As many vectors of work on any processor.
    run([table, count], 16 << 30)
    assert resident_bytes() - before < 16 * table.nbytes
    assert table.sum() == pytest.approx(len(table) + np.sin(np.arange(count)).sum())


def test_the_work_of_a_scatter_at_most_doubles_from_two_threads_to_many():
    def scatter(table, count):
        def iteration(i):
            build.add_to(table, [i * 7919 % build.dim(table, 0)], ops.sin(build.cast(i, F64)))

        build.parallel([count], iteration)

    function = build.function("scatter", [VECTOR, I64], scatter)
    runs = [compiled(function, threads=threads) for threads in (2, 64)]
    for size, count in itertools.product([3, 2**10, 2**17], [2**12, 2**16, 2**20]):
        counts = [linker.work_done()]
        for run in runs:
            run([np.zeros(size), count], MEMORY)
            counts.append(linker.work_done())
        few, many = np.diff(counts)
        assert few <= many <= 2 * few and (few > 0 or count == 2**12)


STUCK_WORKERS = """
import ctypes, os, platform, signal, time
import numpy as np
from unspool import jit

f, x = jit(lambda x: np.sum(np.sin(x))), np.arange(2e6)
others = set(os.listdir("/proc/self/task"))
wanted = f(x)
workers = set(os.listdir("/proc/self/task")) - others
libc, tgkill = ctypes.CDLL(None), {"x86_64": 234, "aarch64": 131}[platform.machine()]
libc.signal(signal.SIGUSR1, libc.pause)  # A thread that takes this signal never runs again.
time.sleep(0.1)
for worker in workers:
    assert libc.syscall(tgkill, os.getpid(), int(worker), signal.SIGUSR1) == 0
print(len(workers), all(f(x) == wanted for _ in range(3)))
"""


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="it finds the workers in /proc")
def test_workers_that_never_get_a_core_again_hold_nobody_up(tmp_path):
    (script := tmp_path / "stuck.py").write_text(STUCK_WORKERS)
    env = os.environ | {"UNSPOOL_NUM_THREADS": "4"}
    done = subprocess.run(
        [sys.executable, script], env=env, capture_output=True, text=True, timeout=120
    )
    assert done.stdout == "3 True\n", done.stderr


@pytest.mark.parametrize("threads", [2, 7])
def test_stolen_parts_run_once_and_repeat_to_the_bit(threads):
    def program(visits):
        def iteration(i):
            build.store(visits, [i], build.load(visits, [i]) + 1)
            return [ops.sin(build.cast(i, F64))]

        return build.parallel(build.shape(visits), iteration, [(ops.add, build.zero(F64))])

    run = compiled(build.function("uneven", [VECTOR], program), threads=threads)
    visits = np.zeros(4_000_003)
    (total,) = {run([visits], MEMORY)[0] for _ in range(5)}
    assert (visits == 5).all()
    assert total == pytest.approx(np.sin(np.arange(len(visits))).sum(), abs=1e-9)


def test_a_bad_thread_count_is_the_error_of_the_user(monkeypatch):
    monkeypatch.setenv("UNSPOOL_NUM_THREADS", "0")
    with pytest.raises(ValueError, match=r"^UNSPOOL_NUM_THREADS"):
        grad(lambda x: x * 1.0625)(0.5)
