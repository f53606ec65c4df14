"""Threads, forks, interrupts, exits and failed allocations."""

import gc
import inspect
import math
import subprocess
import sys
import textwrap
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from unspool import grad, jit, parallel


def waves(x, steps):
    total = 0.0
    for i in parallel(len(x)):
        v = x[i]
        for _ in range(steps):
            v = math.sin(v)
        total += v
    return total


def in_a_process(tmp_path, body):
    """What a script prints. It has `slopes`, the gradient of `waves`, and a long `x`."""
    head = "import math, os, signal, threading, time\nimport numpy as np\nfrom unspool import *\n"
    setting = "slopes = grad(waves)\nx = np.linspace(0, 1, 100_000)\n"
    script = tmp_path / "script.py"
    script.write_text(head + inspect.getsource(waves) + setting + textwrap.dedent(body))
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_threads_can_compile_and_call_one_function_at_once():
    f = grad(waves)

    def one(k):
        x = np.linspace(0, k, 50_000).astype([np.float32, np.float64][k % 2])
        assert_allclose(f(x, 2), np.cos(np.sin(x)) * np.cos(x), atol=1e-5)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(one, range(40)))


def test_a_forked_child_can_call_and_compile(tmp_path):
    printed = in_a_process(
        tmp_path,
        """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        before = slopes(x, 3)
        if (child := os.fork()) == 0:
            print(np.array_equal(slopes(x, 3), before), jit(waves)(x, 0) > 0, flush=True)
            os._exit(0)
        print(os.waitpid(child, 0)[1], np.array_equal(slopes(x, 3), before))
        """,
    )
    assert printed == ["True", "True", "0", "True"]


def test_an_interrupt_ends_an_endless_loop_and_the_next_call_works(tmp_path):
    printed = in_a_process(
        tmp_path,
        """
        def serial(v, steps):
            while steps != 0:
                v, steps = math.sin(v), steps - 1
            return v

        signal.signal(signal.SIGINT, signal.default_int_handler)
        for f, start in ((jit(waves), x), (jit(serial), 1.0)):
            before = f(start, 2)
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                f(start, 2**62)
            except KeyboardInterrupt:
                print(f(start, 2) == before)

        @jit
        def idle(v):
            if v > 0:
                while True:
                    v *= 0.5

        idle(0.0)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            idle(1.0)
        except KeyboardInterrupt:
            print(idle(0.0))
        """,
    )
    assert printed == ["True", "True", "None"]


def test_the_interpreter_can_exit_round_running_calls(tmp_path):
    printed = in_a_process(
        tmp_path,
        """
        import atexit

        def forever():
            while True:
                slopes(x, 20)

        atexit.register(lambda: print(slopes(x, 0).sum()))
        kept = slopes(x, 1)
        threading.Thread(target=forever, daemon=True).start()
        time.sleep(0.05)
        """,
    )
    assert printed == ["100000.0"]


@pytest.mark.parametrize("n", [2**25, 2**40])
def test_a_failed_allocation_is_a_memory_error(n):
    def corner(n):
        grid = np.zeros((n, n))
        grid[0, 0] = 1.0
        return grid

    f = jit(corner)
    with pytest.raises(MemoryError):
        f(n)
    assert f(2).sum() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("memory", "threads"), [(None, 64), (2**40, 2)])
def test_history_that_the_address_space_cannot_hold_is_checkpointed(
    tmp_path, monkeypatch, memory, threads
):
    monkeypatch.setenv("UNSPOOL_NUM_THREADS", str(threads))
    printed = in_a_process(
        tmp_path,
        f"""
        import resource

        def decay(x, steps):
            for _ in range(steps):
                x = np.sin(x)
            return x.sum()

        y, wanted = x[::1000], 1.0
        for _ in range(1500):
            y, wanted = np.sin(y), wanted * np.cos(y)
        slopes(x[:9], 2)
        in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**29, resource.RLIM_INFINITY))
        print(np.allclose(grad(decay, memory={memory})(x, 1500)[::1000], wanted, 1e-10, 0))
        try:
            jit(lambda x, n: [x * k for k in range(n)][n // 2].sum())(x, 1500)
        except MemoryError:
            print(np.ones(2**24).all())  # What the call took is free again.
        """,
    )
    assert printed == ["True", "True"]


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("threads", [6, 60])
def test_private_gradients_are_a_few_copies_at_any_size(tmp_path, monkeypatch, threads):
    monkeypatch.setenv("UNSPOOL_NUM_THREADS", str(threads))
    budget, sizes = 2**23, (400_000, 4_000_000)
    printed = in_a_process(
        tmp_path,
        f"""
        from pathlib import Path

        def gather(table, index):
            total = 0.0
            for i in parallel(len(index)):
                total += np.sin(table[index[i]]) ** 2
            return total

        def peak():
            return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

        slopes = grad(gather, memory={budget})
        slopes(np.ones(99), np.arange(99))
        for size in {sizes}:
            table, index = np.ones(size), np.arange(size) * 7919 % size
            Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
            before = peak()
            gradient = slopes(table, index)
            print(peak() - before)
            assert np.allclose(gradient, np.sin(2))
        """,
    )
    for size, held in zip(sizes, printed, strict=True):
        assert int(held) <= budget + 7 * 8 * size  # The gradient, and six copies.


def test_a_module_that_an_exception_kept_can_be_collected(tmp_path):
    """The traceback of an interrupted compilation holds LLVM's objects in a cycle."""
    in_a_process(
        tmp_path,
        """
        import gc
        from unspool.backends.llvm import toolchain

        machine = toolchain.target_machine("x86_64-unknown-linux-gnu")
        for _ in range(50):
            cycle = [toolchain.optimized("define void @f() { ret void }", machine)]
            cycle.append(cycle)
            del cycle
            gc.collect()
        """,
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_many_calls_leak_nothing():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    f, x = grad(waves), np.ones(32)
    for _ in range(1000):
        f(x, 2)
    size, blocks, references = resident(), sys.getallocatedblocks(), sys.getrefcount(x)
    for _ in range(100_000):
        f(x, 2)
    assert resident() - size < 2**20
    assert sys.getallocatedblocks() - blocks < 1000
    assert sys.getrefcount(x) == references


def test_a_function_keeps_no_argument_and_is_freed_itself(request):
    gc.disable()  # Or a chance collection would hide a cycle.
    request.addfinalizer(gc.enable)
    f, x = grad(waves), np.ones(3)
    f(x, 1)
    program = f._dispatcher.find((x, 1), {})[0].program
    argument, code = weakref.ref(x), weakref.ref(program)
    del x, program
    assert argument() is None
    del f
    assert code() is None
