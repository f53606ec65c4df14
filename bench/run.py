"""Measure unspool against its peers and against its own targets.

Every figure comes from a process of its own, and counts only if its numbers match JAX in float64.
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
from more_workloads import MORE_WORKLOADS
from probes import NoResult, isolated
from workloads import WORKLOADS

PEERS = ("enzyme", "jax", "drjit", "quadrants", "warp")
TOLERANCE = 5e-3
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
    pairs = zip(
        np.split(numbers, ends), np.split(wanted["numbers"][: len(numbers)], ends), strict=True
    )
    return np.max([np.linalg.norm(ours - right) / np.linalg.norm(right) for ours, right in pairs])


class Session:
    """Each method is one section of the benchmark: it prints rows, and returns their figures."""

    def __init__(self, names, tools, caches):
        self.names, self.tools, self.caches = names, tools, Path(caches)
        self.cells = {}
        self.missed = []

    def own(self, name, scale=1, tool="unspool", threads=None):
        """Runs of one workload share a cache, so only the first is cold."""
        cache = str(self.caches / f"{tool}-{name}")
        return isolated(probes.workload, tool, name, scale, cache=cache, threads=threads)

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

    def target(self, what, figure, least=None, most=None):
        met = figure >= least if most is None else figure <= most
        bound = f"at least {least}" if most is None else f"at most {most}"
        print(f"  {what}: {figure:.3g} ({bound}){'' if met else '  MISSED'}")
        if not met:
            self.missed.append(what)
        return figure

    def race(self):
        """Value and gradient, against the peers and against tuned C."""
        table, leads, lags = {}, [], []
        for name in self.names:
            cells = {"unspool": self.ours(name)} | {t: self.cell(t, name) for t in self.tools}
            row = table[name] = {tool: cell["seconds"] for tool, cell in cells.items() if cell}
            if best := min(row.keys() & PEERS, key=row.get, default=None):
                leads.append(
                    self.target(f"{name}, speed over {best}", row[best] / row["unspool"], least=1)
                )
            if "limit" in row:
                lags.append(row["unspool"] / row["limit"])
        if leads:
            self.target(
                "speed over the fastest peer, geometric mean",
                statistics.geometric_mean(leads),
                least=3,
            )
        if lags:
            self.target(
                "time over tuned C, geometric mean", statistics.geometric_mean(lags), most=1.5
            )
        return table

    def plain(self):
        """The value alone, against Numba; and what the gradient costs on top."""
        table = {}
        for name in (*self.names, *(MORE_WORKLOADS if self.names == list(WORKLOADS) else ())):
            row = table[name] = {
                tool: self.ours(name, tool)["seconds"] for tool in ("jit", "unspool")
            }
            if name in WORKLOADS and (numba := self.cell("numba", name)):
                row["numba"] = numba["seconds"]
                self.target(f"{name}, speed over Numba", row["numba"] / row["jit"], least=1)
            self.target(f"{name}, gradient over value", row["unspool"] / row["jit"], most=3)
        return table

    def threads(self):
        """The gain from a second thread, and what the workers use when there is no work."""
        table = {}
        for name in (name for name in self.names if name in THREADED):
            self.ours(name)
            one, two = (self.own(name, threads=count)["seconds"] for count in (1, 2))
            table[name] = self.target(f"{name}, two threads over one", one / two, least=1.7)
        share = isolated(probes.idle_share, "unspool")["share"]
        return table | {"idle": self.target("cores in use while idle", share, most=0.01)}

    def size(self):
        """Ten times the work."""
        table = {}
        for name in self.names:
            self.ours(name)
            small, large = self.own(name), self.own(name, scale=10)
            table[name] = {
                key: self.target(
                    f"{name}, {what} for ten times the input", large[key] / small[key], most=13
                )
                for key, what in (("seconds", "time"), ("growth", "memory"))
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
                self.target(f"{name}, cold call over Warp's", row["cold"] / row["warp"], most=0.5)
            self.target(f"{name}, warm first call over cold", row["warm"] / row["cold"], most=0.2)
            differing = np.count_nonzero(cold["numbers"] != warm["numbers"])
            self.target(f"{name}, numbers that differ between two runs", differing, most=0)
        calls = {tool: isolated(probes.tiny_call, tool)["seconds"] for tool in ("unspool", "jax")}
        for tool, seconds in calls.items():
            print(f"tiny call  {tool:10}{seconds * 1e6:9.2f} us")
        self.target("a tiny call over JAX's", calls["unspool"] / calls["jax"], most=1)
        return table | {"tiny": calls}

    def memory(self):
        """Histories far larger than the budget."""
        short, long = (isolated(probes.long_wave, "unspool", steps, 256) for steps in (200, 20_000))
        print(f"wave, 20,000 steps in 256 MiB: {long['seconds']:.2f} s")
        self.target("wave, growth in MiB", long["growth"], most=350)
        long["step"] = long["seconds"] / 100 / short["seconds"]
        self.target("wave, cost of a step over that at 200 steps", long["step"], most=2.5)
        table = {"wave": long}
        for kind in ("for", "while", "parallel"):
            row = table[kind] = isolated(probes.long_loop, "unspool", kind, 100_000_000, 64)
            print(f"{kind} loop, 100 million trips in 64 MiB: {row['seconds']:.2f} s")
            # The first call also compiles the variant that checkpoints.
            self.target(f"{kind} loop, growth in MiB", row["growth"], most=96)
            self.target(f"{kind} loop, error of the gradient", row["error"], most=1e-6)
        return table


SECTIONS = ("race", "plain", "threads", "size", "startup", "memory")


def hardware():
    details = Path("/proc/cpuinfo")
    text = details.read_text() if details.exists() else ""
    model = text.partition("model name")[2].partition("\n")[0].strip("\t :") or platform.machine()
    return f"{model}, {os.cpu_count()} cores{', AVX-512' if 'avx512f' in text else ''}"


def main():
    def names(known):
        def split(text):
            if unknown := set(filter(None, text.split(","))) - set(known):
                raise argparse.ArgumentTypeError(
                    f"{', '.join(unknown)}: choose from {', '.join(known)}"
                )
            return [name for name in known if name in text.split(",")]

        return {"type": split, "default": list(known), "help": f"some of {','.join(known)}"}

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", **names(SECTIONS))
    parser.add_argument("--workloads", **names(WORKLOADS))
    parser.add_argument("--tools", **names(("limit", *PEERS)))
    parser.add_argument("--json", type=Path, help="where to save the figures, for chart.py")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    figures = {"hardware": hardware()}
    print(figures["hardware"])
    with tempfile.TemporaryDirectory() as caches:
        session = Session(options.workloads, options.tools, caches)
        for name in options.sections:
            section = getattr(session, name)
            print(f"\n{section.__doc__}")
            figures[name] = section()
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps(figures, indent=1) + "\n")
    print("\nMissed: " + "; ".join(session.missed) if session.missed else "\nNo target was missed.")


if __name__ == "__main__":
    main()
