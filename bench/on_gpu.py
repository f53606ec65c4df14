"""Check unspool on a GPU, race it against JAX, PyTorch and Warp there, and write the table.

It needs no install step and no network: NumPy, SciPy and llvmlite, and whichever rivals are there.
Every job has a process of its own, so a failure costs only that job. Jobs compile side by side, and
are timed one at a time while the others wait.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import multiprocessing
import os
import platform
import statistics
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / folder) for folder in ("src", "bench", "tests", "tests/corpus")]

import corpus  # noqa: E402
import gpu_jobs  # noqa: E402
from apps import APPLICATIONS  # noqa: E402
from workloads import WORKLOADS  # noqa: E402

TOOLS = {
    "unspool": "unspool",
    "cpu": "On the CPU",
    "jax": "JAX",
    "torch": "PyTorch",
    "warp": "Warp",
}
TOLERANCE = 2e-2  # Float32 sums in another order, through hundreds of steps of a simulation.
SHARE_FOR_CHECKS = 0.4  # At first. Those that it leaves out get what the races do not use.
SLACK = 1.5  # A group of races may take so many times its share of the time that is left.
SHORTEST_TURN, LONGEST_JOB = 45, 150  # Seconds.


class Failure(Exception):
    pass


class Late(Failure):
    def __str__(self):
        return "out of time"


def _median_seconds(step, least):
    times = []
    while not times or (sum(times) < least and len(times) < 200):
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def _device(options):
    from unspool.dispatch import devices

    return devices.named(options.device).description


def _work(pipe, function, arguments, options):
    """Answer with what the job gives. A race gives its numbers, and then when asked a time."""
    try:
        with contextlib.ExitStack() as stack:
            if options.simulate:
                stack.enter_context(importlib.import_module("stand_in").installed())
            result = function(*arguments, options)
            pipe.send(gpu_jobs.numbers(result()) if callable(result) else result)
            if callable(result) and pipe.recv():
                pipe.send(_median_seconds(result, 0 if options.small else 0.3))
    except Exception as error:
        traceback.print_exc()
        pipe.send(Failure(f"{type(error).__name__}: {error}".strip().splitlines()[0][:200]))
    sys.stderr.flush()
    os._exit(0)  # Taking a framework down is slow, and can hang after a fault.


class Job:
    def __init__(self, function, arguments, options, deadline):
        self.deadline, self.process = deadline, None
        if time.monotonic() < deadline:
            context = multiprocessing.get_context("spawn")
            self.pipe, theirs = context.Pipe()
            self.process = context.Process(
                target=_work, args=(theirs, function, arguments, options)
            )
            self.process.start()
            theirs.close()

    def answer(self, ask=False):
        """The job's next answer, or a `Failure`."""
        if self.process is None:
            return Late()
        try:
            if ask:
                self.pipe.send(True)
            if self.pipe.poll(max(min(LONGEST_JOB, self.deadline - time.monotonic()), 0)):
                return self.pipe.recv()
        except (EOFError, OSError):
            return Failure("crashed")
        self.stop()
        return Late()

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.join()


class Session:
    def __init__(self, options):
        self.options, self.failures = options, {}
        self.end = time.monotonic() + 60 * options.minutes
        bridges = gpu_jobs.BRIDGES if options.device == "cuda" else ()
        if bridges and not options.simulate:
            bridges += gpu_jobs.BRIDGES_ONLY_ON_HARDWARE
        self.groups = {
            "Bridges": (gpu_jobs.bridge, [b for b in bridges if _has(b.partition("_")[0])]),
            "The corpus, to second order": (
                gpu_jobs.corpus_program,
                [c.name for c in corpus.load()],
            ),
        }
        self.checked = {}  # By name: None, or a `Failure`.

    def deadline(self, share):
        """When this share of the time that is left will have gone."""
        now = time.monotonic()
        return min(now + max(share * (self.end - now), SHORTEST_TURN), self.end)

    def job(self, function, *arguments, deadline=None):
        return Job(function, arguments, self.options, deadline or self.end)

    def wanted(self, names):
        return [name for name in names if name in self.options.names or not self.options.names]

    def note(self, what, outcome):
        print(f"{what}: {outcome}", flush=True)
        self.failures.pop(what, None)
        if isinstance(outcome, Failure):
            self.failures[what] = outcome

    def check(self, function, name, deadline):
        job = self.job(function, name, deadline=deadline)
        self.checked[name] = failure = job.answer()
        job.stop()
        self.note(name, failure or "right")

    def checks(self, share):
        """Run those that have not had time yet."""
        deadline = self.deadline(share)
        with ThreadPoolExecutor(self.options.processes) as pool:
            started = [
                pool.submit(self.check, function, name, deadline)
                for function, names in self.groups.values()
                for name in self.wanted(names)
                if isinstance(self.checked.get(name, Late()), Late)
            ]
        for future in started:
            future.result()

    def table_of_checks(self):
        rows = []
        for title, (_, names) in self.groups.items():
            outcomes = [self.checked[name] for name in self.wanted(names)]
            rows.append([title, f"{outcomes.count(None)} of {len(outcomes)}"])
        return _table(["Check", "Passed"], rows)

    def races(self):
        def has_rival(name, tool):
            return (ROOT / f"bench/peers/apps/{name}_{tool}.py").exists()

        tools = [t for t in TOOLS if t in ("unspool", "cpu") or _has(t)]
        entries = [(gpu_jobs.kernel, n, t) for n in self.wanted(WORKLOADS) for t in tools] + [
            (gpu_jobs.application, name, tool)
            for name in self.wanted(APPLICATIONS)
            for tool in tools
            if tool in ("unspool", "cpu") or has_rival(name, tool)
        ]
        numbers, seconds = {}, {}
        for first in range(0, len(entries), self.options.processes):
            wave = entries[first : first + self.options.processes]
            # One job that hangs must not leave the later ones without time.
            deadline = self.deadline(share := SLACK * len(wave) / (len(entries) - first))
            jobs = {entry[1:]: self.job(*entry, deadline=deadline) for entry in wave}
            with ThreadPoolExecutor(len(jobs)) as pool:
                numbers |= zip(jobs, pool.map(Job.answer, jobs.values()), strict=True)
            for key, job in jobs.items():
                is_ready = hasattr(numbers[key], "shape")
                job.deadline = self.deadline(share)
                seconds[key] = job.answer(ask=True) if is_ready else numbers[key]
                job.stop()
            print(f"{len(seconds)} of {len(entries)} races have run", flush=True)
        names = dict.fromkeys(name for _, name, _ in entries)
        rows = [[name, *(self.cell(name, t, numbers, seconds) for t in tools)] for name in names]
        return _table(["Value and gradient, ms", *map(TOOLS.get, tools)], rows)

    def cell(self, name, tool, numbers, seconds):
        """A time counts only if the numbers are those of unspool on the CPU."""
        outcome, wanted = seconds.get((name, tool)), numbers[name, "cpu"]
        if outcome is None:
            return "-"
        if isinstance(outcome, float):
            got = numbers[name, tool]
            if isinstance(wanted, Failure):
                outcome = Failure("nothing to compare with")
            elif not (error := gpu_jobs.error(got, wanted, tool == "unspool")) < TOLERANCE:
                outcome = Failure(f"differs from the CPU by {error:.0e}")
        text = "failed" if isinstance(outcome, Failure) else f"{1e3 * outcome:,.2f}"
        self.note(f"{name}, {TOOLS[tool]}", outcome if text == "failed" else f"{text} ms")
        return text


def _has(module):
    return importlib.util.find_spec(module) is not None


def _versions():
    found = [f"Python {platform.python_version()}"]
    for package in ("llvmlite", "jax", "torch", "warp-lang"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{package} {importlib.metadata.version(package)}")
    return ", ".join(found)


def _table(titles, rows):
    lines = [f"| {' | '.join(row)} |" for row in (titles, *rows)]
    return "\n".join([lines[0], "|---" * len(titles) + "|", *lines[1:]])


def _cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def _options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="programs, bridges and races; all by default")
    parser.add_argument("--device", default="cuda", choices=["cuda", "vulkan", "metal"])
    parser.add_argument("--small", action="store_true", help="race at small sizes")
    parser.add_argument("--simulate", action="store_true", help="use tests/stand_in, and --small")
    parser.add_argument("--minutes", type=float, default=9.5, help="what is left then is dropped")
    parser.add_argument("--processes", type=int, default=min(_cores(), 16))
    parser.add_argument("--table", type=Path, default=ROOT / "out/gpu.md")
    options = parser.parse_args()
    options.small |= options.simulate
    options.rivals_on = "cuda" if options.device == "cuda" and not options.simulate else "cpu"
    known = {*WORKLOADS, *APPLICATIONS, *gpu_jobs.BRIDGES, *gpu_jobs.BRIDGES_ONLY_ON_HARDWARE}
    if unknown := set(options.names) - known - {case.name for case in corpus.load()}:
        parser.error(f"there is no {', '.join(sorted(unknown))}")
    return options


def main():
    options = _options()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Each process would take most of it.
    with tempfile.TemporaryDirectory() as cache:
        os.environ["UNSPOOL_CACHE_DIR"] = cache
        session = Session(options)
        if isinstance(device := session.job(_device).answer(), Failure):
            sys.exit(str(device))
        title = f"{device}, with {_cores()} CPU cores."
        title += f" {_versions()}."
        if options.rivals_on == "cpu":
            title += " The rivals ran on the CPU."
        if options.simulate:
            title += " **Simulated: these times say nothing of any GPU.**"
        session.checks(SHARE_FOR_CHECKS)
        races = session.races()
        session.checks(1)
    parts = [title, session.table_of_checks(), races]
    if lines := sorted(f"- {what}: {why}" for what, why in session.failures.items()):
        parts.append("Failed:\n\n" + "\n".join(lines))
    options.table.parent.mkdir(parents=True, exist_ok=True)
    options.table.write_text(text := "\n\n".join(parts) + "\n")
    print(f"\n{text}\nThis is in {options.table}.")
    sys.exit(bool(session.failures))


if __name__ == "__main__":
    main()
