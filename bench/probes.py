"""Measurements that each run in a process of their own. `isolated` starts one.

A peer's interpreter runs this file too, so it imports unspool only where it measures it.
"""

import dataclasses
import functools
import importlib
import importlib.util
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import types
from pathlib import Path

import numpy as np

# Peers read only the workloads' inputs.
if "unspool" not in sys.modules and importlib.util.find_spec("unspool") is None:
    sys.modules["unspool"] = types.SimpleNamespace(parallel=None, random=None)

from more_workloads import MORE_WORKLOADS
from workloads import WORKLOADS

PEERS = Path(os.environ.get("PEERS_VENV", Path(__file__).with_name(".peers")))
MIB = 2**20
_OURS = ("unspool", "jit", "limit", "torch")  # These run in this environment.
_PATIENCE = 300  # Seconds.


class NoResult(Exception):
    """A tool is not installed, has no version of a workload, or failed on it."""


def isolated(probe, tool, *args, cache=None, threads=None):
    """What `probe(tool, *args)` gives in a new process. Its cache is empty unless one is named."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "figures.npz"
        env = {**os.environ, "UNSPOOL_CACHE_DIR": cache or folder, "TMPDIR": folder}
        if threads:
            env["UNSPOOL_NUM_THREADS"] = str(threads)
        command = [_python_for(tool), __file__, probe.__name__, json.dumps([tool, *args]), out]
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, timeout=_PATIENCE, env=env
            )
        except subprocess.TimeoutExpired:
            raise NoResult(f"no answer in {_PATIENCE} s") from None
        if not out.exists():
            complaint = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
            raise NoResult(complaint[-1][:90])
        with np.load(out) as saved:
            return {name: array if array.ndim else array.item() for name, array in saved.items()}


def _python_for(tool):
    installed = PEERS / "bin" / "python"
    default = installed if tool not in _OURS and installed.exists() else sys.executable
    return os.environ.get(f"PYTHON_{'JAX' if tool == 'reference' else tool.upper()}", default)


def _peak_mib():
    if (
        status := Path("/proc/self/status")
    ).exists():  # Linux's rusage starts at the parent's peak.
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MIB


def _widened(value):
    if dataclasses.is_dataclass(value):
        return type(value)(*map(_widened, vars(value).values()))
    return value.astype(np.float64) if getattr(value, "dtype", None) == np.float32 else value


def _flat(value):
    for method in ("to_numpy", "numpy"):
        if hasattr(value, method):
            value = getattr(value, method)()
    return np.array(value, np.float64).ravel()


def _leaves(value):
    if dataclasses.is_dataclass(value):
        value = tuple(vars(value).values())
    is_struct = isinstance(value, tuple | list)
    return [leaf for part in value for leaf in _leaves(part)] if is_struct else [_flat(value)]


def _seconds(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def _median_seconds(call):
    times = []
    while len(times) < 3 or sum(times) < 1.0:
        times.append(_seconds(call))
    return statistics.median(times)


def geometry(tool):
    """Seconds for each task of `geometry.py`, and the answers of those that have one."""
    from geometry import scene

    figures = {}
    for name, task in (
        importlib.import_module(f"peers.geometry_with_{tool}").tasks(*scene()).items()
    ):
        if isinstance(answer := task(), np.ndarray):
            figures[f"{name} answer"] = answer
        figures[name] = _median_seconds(task)
    return figures


def polybench(tool, names):
    """Seconds for the value and gradient of each program, and the value and gradient's norm."""
    from polybench import PROGRAMS

    figures = {}
    for name in names:
        function, make, size = PROGRAMS[name]
        arguments, times = make(size), []
        if tool == "jax":
            step = importlib.import_module("peers.polybench_with_jax").prepare(name, arguments)
        else:
            compiled = importlib.import_module("unspool").value_and_grad(function)
        for _ in range(6):
            if tool != "jax":  # The programs change their arguments.
                step = functools.partial(compiled, *map(np.copy, arguments))
            began = time.perf_counter()
            value, gradient = step()
            times.append(time.perf_counter() - began)
        figures |= {name: min(times), f"{name} answer": [value, np.linalg.norm(gradient)]}
    return figures


def workload(tool, name, scale=1):
    """Time one tool on one workload. The tool "reference" is JAX in float64, and is not timed."""
    if tool == "reference":
        os.environ["JAX_ENABLE_X64"] = "1"
    module = importlib.import_module(f"peers.with_{'jax' if tool == 'reference' else tool}")
    if not hasattr(module, "prepare") and not hasattr(module, name):
        sys.exit("not written")
    idle = _peak_mib()
    rng = np.random.default_rng(0)
    chosen = WORKLOADS.get(name) or MORE_WORKLOADS[name]
    args = chosen.inputs(rng) if scale == 1 else chosen.inputs(rng, scale)
    if tool == "reference":
        args = tuple(map(_widened, args))
    began = time.perf_counter()
    step = (
        module.prepare(chosen, args) if hasattr(module, "prepare") else getattr(module, name)(*args)
    )
    step()
    first = time.perf_counter() - began
    seconds = 0.0 if tool == "reference" else _median_seconds(step)
    growth = _peak_mib() - idle
    parts = [_flat(part) for part in step()]
    figures = {"seconds": seconds, "first": first, "growth": growth}
    return {**figures, "numbers": np.concatenate(parts), "sizes": [len(part) for part in parts]}


def _runner(tool, app):
    """A function of the arguments and `gradient`, which gives the loss and perhaps its gradient."""
    if tool == "warp":
        importlib.import_module("peers.with_warp")  # It gives Warp an empty cache.
    if tool != "unspool":
        return importlib.import_module(f"peers.{app.__name__}_{tool}").run
    import unspool

    plain, both = unspool.jit(app.loss), unspool.value_and_grad(app.loss, wrt=app.WRT)
    return lambda *args, gradient: (both if gradient else plain)(*args)


def application(tool, name):
    """Time one tool on one application, with and without its gradient."""
    app = importlib.import_module(f"apps.{name}")
    run = functools.partial(_runner(tool, app), *app.inputs(np.random.default_rng(0), False))
    began = time.perf_counter()
    value, gradient = run(gradient=True)
    first = time.perf_counter() - began
    numbers = [float(value), np.linalg.norm(np.concatenate(_leaves(gradient)))]
    began, busy = time.perf_counter(), time.process_time()
    seconds = _median_seconds(lambda: run(gradient=True))
    cores = (time.process_time() - busy) / (time.perf_counter() - began)
    figures = {"seconds": seconds, "first": first, "cores": cores, "peak": _peak_mib()}
    if tool == "unspool":
        run(gradient=False)
        figures["plain"] = _median_seconds(lambda: run(gradient=False))
    return {**figures, "numbers": numbers}


def work(tool, name):
    """The cycles that the runtime counts for one gradient, on all threads together."""
    import unspool
    from unspool.backends.cpu import linker

    rng = np.random.default_rng(0)
    if chosen := WORKLOADS.get(name):
        unspool.value_and_grad(chosen.function, wrt=chosen.wrt)(*chosen.inputs(rng))
    else:
        app = importlib.import_module(f"apps.{name}")
        _runner(tool, app)(*app.inputs(rng, False), gradient=True)
    return {"cycles": linker.work_done()}


def idle_share(tool):
    """The share of one core that the process uses in the second after a parallel call."""
    module = importlib.import_module(f"peers.with_{tool}")
    chosen = WORKLOADS["recurrence"]
    module.prepare(chosen, chosen.inputs(np.random.default_rng(0)))()
    began = time.process_time()
    time.sleep(1.0)
    return {"share": time.process_time() - began}


def _tiny(x):
    return x[0] * x[1] + x[2]


def tiny_call(tool):
    """The cost of calling a gradient that has next to nothing to compute."""
    x = np.ones(3, np.float32)
    if tool == "jax":
        import jax

        x, jitted = jax.device_put(x), jax.jit(jax.grad(_tiny))
        timer = timeit.Timer(lambda: jitted(x).block_until_ready())
    else:
        import unspool

        compiled = unspool.grad(_tiny)
        timer = timeit.Timer(lambda: compiled(x))
    timer.timeit(100)
    return {"seconds": statistics.median(timer.repeat(9, 5000)) / 5000}


def long_wave(tool, steps, mib):
    import unspool

    wave = WORKLOADS["wave"]
    *grids, _ = wave.inputs(np.random.default_rng(0))
    compiled = unspool.value_and_grad(wave.function, wrt=wave.wrt, memory=mib * MIB)
    compiled(*grids, 2)
    idle = _peak_mib()
    compiled(*grids, steps)
    seconds = _median_seconds(lambda: compiled(*grids, steps))
    return {"budget": mib, "seconds": seconds, "growth": _peak_mib() - idle}


def long_loop(tool, kind, trips, mib):
    """The gradient is held to forward mode, which needs no history."""
    from long_loops import LONG_LOOPS

    import unspool

    gain = np.array([0.7, 0.9])
    compiled = unspool.grad(LONG_LOOPS[kind], memory=mib * MIB)
    compiled(gain, 2)
    idle = _peak_mib()
    slope = compiled(gain, trips).sum()
    seconds = _seconds(lambda: compiled(gain, trips))
    growth = _peak_mib() - idle
    _, tangent = unspool.jvp(LONG_LOOPS[kind])(gain, trips, tangents=np.ones(2))
    return {"budget": mib, "seconds": seconds, "growth": growth, "error": abs(slope / tangent - 1)}


if __name__ == "__main__":
    probe, arguments, destination = sys.argv[1:]
    np.savez(destination, **globals()[probe](*json.loads(arguments)))
