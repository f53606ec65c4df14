"""Measure unspool against its peers and against its own targets.

Every figure comes from a process of its own, and counts only if its numbers match: a workload's
those of JAX in float64, and an application's those of its rival.
Times drift between runs, so compare only within one.
"""

import argparse
import functools
import json
import os
import platform
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import probes
import targets
from apps import APPLICATIONS
from more_workloads import MORE_WORKLOADS
from probes import NoResult, isolated
from workloads import WORKLOADS

PEERS = ("enzyme", "jax", "drjit", "quadrants", "warp")
TOLERANCE = 5e-3
RIVAL_TOLERANCE = 0.02  # Both run in float32, for up to hundreds of steps with contacts.
ROUNDS = 5
THREADED = ("bilateral", "recurrence", "nbody")


@functools.cache
def reference(name):
    try:
        return isolated(probes.workload, "reference", name)
    except NoResult as reason:
        sys.exit(f"{name} has no reference result ({reason}): run bench/install_peers.py")


def worst_error(numbers, name):
    """The largest relative error of the value or of any one gradient that is there."""
    wanted = reference(name)
    ends = np.cumsum(wanted["sizes"])[:-1] if len(numbers) > 1 else []
    expected = wanted["numbers"][: len(numbers)]
    pairs = zip(np.split(numbers, ends), np.split(expected, ends), strict=True)
    return np.max([np.linalg.norm(ours - right) / np.linalg.norm(right) for ours, right in pairs])


class Session:
    """Each method is one section of the benchmark: it prints rows, and returns their figures."""

    def __init__(self, names, apps, tools, caches):
        self.names, self.apps, self.tools, self.caches = names, apps, tools, Path(caches)
        self.cells = {}

    def own(self, name, scale=1, tool="unspool", threads=None):
        """Runs of one workload share a cache, so only the first is cold."""
        cache = str(self.caches / f"{tool}-{name}")
        return isolated(probes.workload, tool, name, scale, cache=cache, threads=threads)

    def ratios(self, name, above, below):
        """Of time and of memory between two settings. They take turns, so that drift cancels."""
        pairs = [(self.own(name, **above), self.own(name, **below)) for _ in range(ROUNDS)]
        return [
            statistics.median(a[key] / b[key] for a, b in pairs) for key in ("seconds", "growth")
        ]

    def cell(self, tool, name):
        """One tool's figures for one workload, measured once; None if it has no right result."""
        if (tool, name) not in self.cells:
            self.cells[tool, name] = self.measure(tool, name)
        return self.cells[tool, name]

    def measure(self, tool, name):
        try:
            figures = self.own(name, tool=tool)
        except NoResult as reason:
            print(f"{name:11}{tool:10}        - {reason}")
            return None
        error = worst_error(figures["numbers"], name) if name in WORKLOADS else 0.0
        right = error < TOLERANCE
        verdict = f"  error {error:.0e}{'' if right else '  WRONG'}" if name in WORKLOADS else ""
        times = f"{figures['seconds'] * 1e3:9.2f} ms  first call {figures['first']:6.2f} s"
        print(f"{name:11}{tool:10}{times}{verdict}")
        return figures if right else None

    def ours(self, name, tool="unspool"):
        return self.cell(tool, name) or sys.exit(f"{tool} has no right result for {name}")

    def application(self, tool, name):
        figures = isolated(probes.application, tool, name, cache=str(self.caches / name))
        form = "{:15}{:8}{:9.1f} ms  first call {first:5.1f} s  {peak:5.0f} MiB  {cores:.1f} cores"
        print(form.format(name, tool, figures["seconds"] * 1e3, **figures))
        return figures

    def rival(self, name, numbers):
        """The figures of the application's rival, or None if it has none that agrees with us."""
        for path in Path(__file__).parent.glob(f"peers/apps/{name}_*.py"):
            tool = path.stem.rpartition("_")[2]
            try:
                figures = self.application(tool, name)
            except NoResult as reason:
                return print(f"{name:15}{tool:8}        - {reason}")
            if not np.allclose(theirs := figures.pop("numbers"), numbers, RIVAL_TOLERANCE, 0):
                sys.exit(f"{name}: loss and norm of gradient are {numbers}, but {theirs} in {tool}")
            return figures | {"tool": tool}
        return None

    def applications(self):
        """Whole applications as they were first written, each against its rival."""
        table = {}
        for name in self.apps:
            ours, warm = (self.application("unspool", name) for _ in range(2))
            rival = self.rival(name, ours.pop("numbers"))
            table[name] = ours | {"warm": warm["first"], "rival": rival}
            targets.APPLICATION_GRADIENT.record(name, ours["seconds"] / ours["plain"])
            targets.WARM_SECONDS.record(name, warm["first"] - warm["seconds"])
            if rival and rival["tool"] == "warp":
                targets.COLD.record(name, ours["first"] / rival["first"])
            else:
                targets.COLD_SECONDS.record(name, ours["first"] - ours["seconds"])
            if rival:
                targets.APPLICATION_LEAD.record(name, rival["seconds"] / ours["seconds"])
                targets.APPLICATION_MEMORY.record(name, ours["peak"] / rival["peak"])
        targets.MEAN_APPLICATION_LEAD.record_mean_of(targets.APPLICATION_LEAD)
        targets.MEAN_APPLICATION_GRADIENT.record_mean_of(targets.APPLICATION_GRADIENT)
        return table

    def race(self):
        """Value and gradient, against the peers and against tuned C."""
        table, lags = {}, []
        for name in self.names:
            cells = {"unspool": self.ours(name)} | {t: self.cell(t, name) for t in self.tools}
            row = table[name] = {tool: cell["seconds"] for tool, cell in cells.items() if cell}
            if peers := [row[tool] for tool in PEERS if tool in row]:
                targets.LEAD.record(name, min(peers) / row["unspool"])
            if "limit" in row:
                lags.append(row["unspool"] / row["limit"])
        targets.MEAN_LEAD.record_mean_of(targets.LEAD)
        if lags:
            targets.TUNED_C.record("geometric mean", statistics.geometric_mean(lags))
        return table

    def plain(self):
        """The value alone, against Numba; and what the gradient costs on top."""
        table = {}
        for name in (*self.names, *(MORE_WORKLOADS if self.names == list(WORKLOADS) else ())):
            row = table[name] = {t: self.ours(name, t)["seconds"] for t in ("jit", "unspool")}
            if name in WORKLOADS and (numba := self.cell("numba", name)):
                row["numba"] = numba["seconds"]
                targets.NUMBA.record(name, row["numba"] / row["jit"])
            targets.GRADIENT.record(name, row["unspool"] / row["jit"])
        return table

    def threads(self):
        """The gain from a second thread, and what the workers use when there is no work."""
        for name in (name for name in self.names if name in THREADED):
            self.ours(name)
            targets.THREADS.record(name, self.ratios(name, {"threads": 1}, {"threads": 2})[0])
        targets.IDLE.record(
            "the second after a call", isolated(probes.idle_share, "unspool")["share"]
        )
        return targets.THREADS.figures

    def work(self):
        """Counts, on any machine: loops and products, with their parts, copies and merges."""
        for name in (*self.names, *self.apps):
            cache = str(self.caches / f"work-{name}")
            few, many = (
                isolated(probes.work, "unspool", name, cache=cache, threads=n) for n in (2, 64)
            )
            targets.WORK_GROWTH.record(name, max(many["cycles"], 1) / max(few["cycles"], 1))
        return targets.WORK_GROWTH.figures

    def size(self):
        """Ten times the work."""
        table = {}
        for name in self.names:
            self.ours(name)
            time, memory = self.ratios(name, {"scale": 10}, {"scale": 1})
            table[name] = {
                "time": targets.TIME_GROWTH.record(name, time),
                "memory": targets.MEMORY_GROWTH.record(name, memory),
            }
        return table

    def startup(self):
        """The first call with an empty cache and with a full one, and the cost of any call."""
        table = {}
        for name in self.names:
            cold, warm = self.ours(name), self.own(name)
            row = table[name] = {"cold": cold["first"], "warm": warm["first"]}
            if "warp" in self.tools and (warp := self.cell("warp", name)):
                row["warp"] = warp["first"]
                targets.COLD.record(name, row["cold"] / row["warp"])
            targets.WARM.record(name, row["warm"] / row["cold"])
            targets.REPEATS.record(name, np.count_nonzero(cold["numbers"] != warm["numbers"]))
        calls = {tool: isolated(probes.tiny_call, tool)["seconds"] for tool in ("unspool", "jax")}
        targets.TINY_CALL.record("a gradient", calls["unspool"] / calls["jax"])
        return table | {"tiny": calls}

    def memory(self):
        """Histories far larger than the budget."""
        short, long = (isolated(probes.long_wave, "unspool", n, 256) for n in (200, 20_000))
        targets.WAVE_MEMORY.record("wave", long["growth"])
        targets.WAVE_STEP.record("wave", long["seconds"] / 100 / short["seconds"])
        table = {"wave, 20,000 steps": long}
        for kind in ("for", "while", "parallel"):
            row = isolated(probes.long_loop, "unspool", kind, 100_000_000, 64)
            targets.LOOP_MEMORY.record(kind, row["growth"])
            targets.LOOP_ERROR.record(kind, row["error"])
            table[f"`{kind}` loop, 100 million trips"] = row
        return table


SECTIONS = ("applications", "race", "plain", "threads", "work", "size", "startup", "memory")


def hardware():
    details = Path("/proc/cpuinfo")
    text = details.read_text() if details.exists() else ""
    model = text.partition("model name")[2].partition("\n")[0].strip("\t :") or platform.machine()
    return f"{model}, {os.cpu_count()} cores{', AVX-512' if 'avx512f' in text else ''}"


def main():
    def names(known):
        def split(text):
            if not set(text.split(",")) <= {"", *known}:
                raise argparse.ArgumentTypeError(f"choose from {', '.join(known)}")
            return [name for name in known if name in text.split(",")]

        return {"type": split, "default": list(known), "help": f"some of {','.join(known)}"}

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", **names(SECTIONS))
    parser.add_argument("--workloads", **names(WORKLOADS))
    parser.add_argument("--applications", **names(APPLICATIONS))
    parser.add_argument("--tools", **names(("limit", *PEERS)))
    parser.add_argument("--json", type=Path, help="where to save the figures, for chart.py")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    figures = {"hardware": hardware()}
    print(figures["hardware"])
    with tempfile.TemporaryDirectory() as caches:
        session = Session(options.workloads, options.applications, options.tools, caches)
        for name in options.sections:
            section = getattr(session, name)
            print(f"\n{section.__doc__}")
            figures[name] = section()
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps(figures, indent=1) + "\n")
    missed = [f"\n  {what}: {', '.join(where)}" for what, where in targets.missed().items()]
    print("\nMissed:" + "".join(missed) if missed else "\nNo target was missed.")


if __name__ == "__main__":
    main()
