"""Check unspool on a GPU, race it against JAX, PyTorch and Warp there, and write the table.

It needs no install step and no network: NumPy, SciPy and llvmlite, and whichever rivals are there.
Every job has a process of its own, so a failure costs only that job. Jobs compile side by side, and
are timed one at a time while the others wait.
"""

import argparse
import contextlib
import faulthandler
import importlib.metadata
import importlib.util
import itertools
import multiprocessing
import os
import platform
import statistics
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BEGAN = time.monotonic()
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
SHORTEST_TURN, LONGEST_JOB, LONGEST_DEATH = 45, 150, 2  # Seconds.


class Failure(Exception):
    pass


class Late(Failure):
    def __str__(self):
        return "out of time"


def _failure(error):
    traceback.print_exception(error)
    return Failure(" ".join(f"{type(error).__name__}: {error}".split())[:200])


def _timed(step, least):
    """The median seconds of a call, and the numbers of the last one."""
    step()  # The second call makes CUDA graphs, and only later ones replay them.
    times = []
    while not times or (sum(times) < least and len(times) < 200):
        began = time.perf_counter()
        result = step()
        times.append(time.perf_counter() - began)
    return statistics.median(times), gpu_jobs.numbers(result)


def _device(options):
    from unspool.dispatch import devices

    return devices.named(options.device).description


def _work(pipe, function, arguments, options):
    """Answer with what the job gives. A race gives its numbers, and then when asked a time."""
    faulthandler.enable()
    try:
        with contextlib.ExitStack() as stack:
            if options.simulate:
                stack.enter_context(importlib.import_module("stand_in").installed())
            result = function(*arguments, options)
            pipe.send(gpu_jobs.numbers(result()) if callable(result) else result)
            if callable(result) and pipe.recv():
                pipe.send(_timed(result, 0 if options.small else 0.3))
    except Exception as error:
        pipe.send(_failure(error))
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
            self.process.join(LONGEST_DEATH)  # One that is stuck in the driver may never end.


class Session:
    def __init__(self, options):
        self.options, self.end = options, BEGAN + 60 * options.minutes
        self.title, self.unreadable = "", {}
        bridges = gpu_jobs.BRIDGES if options.device == "cuda" else ()
        if bridges and not options.simulate:
            bridges += gpu_jobs.BRIDGES_ONLY_ON_HARDWARE
        bridges = {b: (gpu_jobs.bridge, b) for b in bridges if _has(b.partition("_")[0])}
        programs = self.programs()
        known = {*WORKLOADS, *APPLICATIONS, *programs}
        known |= {*gpu_jobs.BRIDGES, *gpu_jobs.BRIDGES_ONLY_ON_HARDWARE}
        if unknown := set(options.names) - known:
            sys.exit(f"there is no {', '.join(sorted(unknown))}")
        self.groups = {
            title: {name: jobs[name] for name in self.wanted(jobs)}
            for title, jobs in (("Bridges", bridges), ("The corpus, to second order", programs))
        }
        # By name: None, or a `Failure`.
        self.checked = {name: Late() for jobs in self.groups.values() for name in jobs}
        self.tools = [t for t in TOOLS if t in ("unspool", "cpu") or _has(t)]
        self.entries = list(self.entries_of_races())
        # By name and tool: the seconds and the numbers of two calls, a `Failure`, or None.
        self.raced = {entry[1:]: Late() for entry in self.entries}

    def programs(self):
        """The slow ones come first. A file that this machine cannot import costs only its own."""
        found = []
        for file in corpus.files():
            try:
                found += [(file, case) for case in corpus.load_file(file)]
            except Exception as error:
                self.unreadable[file.name] = _failure(error)
        found.sort(key=lambda pair: pair[1].tier != "library")
        return {case.name: (gpu_jobs.corpus_program, file, case.name) for file, case in found}

    def entries_of_races(self):
        for name in self.wanted(WORKLOADS):
            yield from ((gpu_jobs.kernel, name, tool) for tool in self.tools)
        for name, tool in itertools.product(self.wanted(APPLICATIONS), self.tools):
            if tool in ("unspool", "cpu") or (ROOT / f"bench/peers/apps/{name}_{tool}.py").exists():
                yield gpu_jobs.application, name, tool

    def deadline(self, share):
        """When this share of the time that is left will have gone."""
        now = time.monotonic()
        return min(now + max(share * (self.end - now), SHORTEST_TURN), self.end)

    def job(self, function, *arguments, deadline=None):
        return Job(function, arguments, self.options, deadline or self.end)

    def wanted(self, names):
        return [name for name in names if name in self.options.names or not self.options.names]

    def checks(self, share):
        """Run those that have not had time yet."""
        deadline = self.deadline(share)
        jobs = {name: job for group in self.groups.values() for name, job in group.items()}

        def check(name):
            job = self.job(*jobs[name], deadline=deadline)
            failure = job.answer()
            job.stop()
            return failure

        names = [name for name in jobs if isinstance(self.checked[name], Late)]
        with ThreadPoolExecutor(self.options.processes) as pool:
            for name, failure in zip(names, pool.map(check, names), strict=True):
                self.checked[name] = failure
                print(f"{name}: {failure or 'right'}", flush=True)
                self.save()

    def races(self):
        for first in range(0, len(self.entries), self.options.processes):
            wave = self.entries[first : first + self.options.processes]
            # One job that hangs must not leave the later ones without time.
            deadline = self.deadline(share := SLACK * len(wave) / (len(self.entries) - first))
            jobs = {entry[1:]: self.job(*entry, deadline=deadline) for entry in wave}
            with ThreadPoolExecutor(len(jobs)) as pool:
                answers = list(pool.map(Job.answer, jobs.values()))
            for (key, job), numbers in zip(jobs.items(), answers, strict=True):
                job.deadline = self.deadline(share)
                outcome = job.answer(ask=True) if hasattr(numbers, "shape") else numbers
                job.stop()
                self.raced[key] = (*outcome, numbers) if isinstance(outcome, tuple) else outcome
                self.save()
            print(f"{first + len(wave)} of {len(self.entries)} races have run", flush=True)

    def verdict(self, name, tool):
        """A time counts only if the first and the last call agree with unspool on the CPU."""
        outcome, reference = self.raced.get((name, tool)), self.raced[name, "cpu"]
        if not isinstance(outcome, tuple):
            return outcome or "-"
        seconds, *calls = outcome
        text = f"{1e3 * seconds:,.2f}"
        if isinstance(reference, Failure):
            return Failure(f"took {text} ms, but has nothing to compare with")
        for numbers in calls:
            if not (error := gpu_jobs.error(numbers, reference[-1], tool == "unspool")) < TOLERANCE:
                return Failure(f"took {text} ms, but differs from the CPU by {error:.0e}")
        return text

    def report(self):
        """The tables as they stand, and whether anything has failed."""
        checks = [
            [title, f"{sum(self.checked[name] is None for name in jobs)} of {len(jobs)}"]
            for title, jobs in self.groups.items()
        ]
        outcomes, races = self.unreadable | self.checked, []
        for name in dict.fromkeys(name for name, _ in self.raced):
            row = {f"{name} ({TOOLS[tool]})": self.verdict(name, tool) for tool in self.tools}
            races.append([name, *("failed" if isinstance(v, Failure) else v for v in row.values())])
            outcomes |= row
        parts = [self.title, _table(["Check", "Passed"], checks)]
        parts.append(_table(["Value and gradient, ms", *map(TOOLS.get, self.tools)], races))
        failed = defaultdict(list)
        for what, outcome in outcomes.items():
            if isinstance(outcome, Failure):
                failed[str(outcome)].append(what)
        if failed:
            parts += ["Failed:", "\n".join(f"- {', '.join(failed[why])}: {why}" for why in failed)]
        return "\n\n".join(parts) + "\n", bool(failed)

    def save(self):
        """After each job, so that a run that is cut short leaves what it has found."""
        self.options.table.parent.mkdir(parents=True, exist_ok=True)
        self.options.table.write_text(self.report()[0])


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
    return options


def main():
    options = _options()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Each process would take most of it.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # The other jobs have the other cores.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ["UNSPOOL_CACHE_DIR"] = cache
        session = Session(options)
        if isinstance(device := session.job(_device).answer(), Failure):
            sys.exit(str(device))
        session.title = f"{device}, with {_cores()} CPU cores. {_versions()}."
        if options.rivals_on == "cpu":
            session.title += " The rivals ran on the CPU."
        if options.simulate:
            session.title += " **Simulated: these times say nothing of any GPU.**"
        session.checks(SHARE_FOR_CHECKS)
        session.races()
        session.checks(1)
    session.save()
    text, has_failed = session.report()
    print(f"\n{text}\nThis is in {options.table}.", flush=True)
    os._exit(has_failed)  # An orderly exit would wait for a job that cannot be killed.


if __name__ == "__main__":
    main()
