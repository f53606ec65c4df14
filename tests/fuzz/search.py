"""Run random programs, shrink those that fail, and keep count."""

import collections
import contextlib
import hashlib
import multiprocessing
import random
import re
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path

from fuzz import coverage, oracle, programs
from fuzz.oracle import Trial
from fuzz.shrink import shrunk
from support.processors import PROCESSORS

PATIENCE = 200  # Seconds after which a program counts as hung.


@dataclass
class Fault:
    kind: str  # The same for all programs that fail in the same way.
    details: str


@dataclass
class Success:
    counters: list[str]
    fired: dict[str, bool]


def examine(path, trial):
    try:
        with coverage.recorded() as fired:
            trial, seen = oracle.examine(path, trial)
    except oracle.IllConditioned:
        return Success(["ill-conditioned, not counted"], {})
    except Exception as error:
        place = traceback.extract_tb((error.__cause__ or error).__traceback__)[-1].name
        reason = str(error).partition("\n")[0].partition(": number")[0]
        reason = re.sub(r"`.*?`|%\w+|\(.*|\S*\d\S*", "_", reason)
        return Fault(f"{type(error).__name__} in {place}: {reason}", traceback.format_exc())
    aspects = [trial.mode, trial.dtype, trial.processor, trial.memory and "checkpointed"]
    device = f"on {trial.device}"
    counters = [f"{device}, {aspect}" for aspect in (*aspects, *seen) if aspect]
    return Success(["passed", device, *counters], fired)


def serve(connection, examine):
    with contextlib.suppress(EOFError):
        while True:
            connection.send(examine(*connection.recv()))


class Worker(threading.local):
    """`examine` in a process for each thread, so that a crash or a hang is one more fault."""

    LIFETIME = 500  # Programs, after which a new process gives back the compiled code.

    def __init__(self, examine=examine):
        self.examine = examine
        self.process = None

    def __call__(self, path, trial):
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.connection, theirs = context.Pipe()
            self.process = context.Process(target=serve, args=(theirs, self.examine), daemon=True)
            self.process.start()
            theirs.close()
            self.served = 0
        try:
            self.connection.send((path, trial))
            if not self.connection.poll(PATIENCE):
                self.stop()
                return Fault("hang", f"no answer in {PATIENCE} s")
            answer = self.connection.recv()
        except (EOFError, ConnectionError):
            return Fault("crash", f"the process ended with {self.stop()}")
        self.served += 1
        if self.served == self.LIFETIME:
            self.stop()
        return answer

    def stop(self):
        process, self.process = self.process, None
        if process is not None:
            process.kill()
            process.join()
            return process.exitcode


def random_trial(seed, device):
    rng = random.Random(seed)
    mode = rng.choice(["reverse"] * 10 + ["hessian"] + ["forward", "jit"] * 2)
    memory = rng.choice([None] * 6 + [1, 1, 300]) if mode in ("reverse", "hessian") else None
    dtype = rng.choice(["float64"] * 11 + ["float32"] * (device != "interpreter"))
    large = device == "cpu" and rng.random() < (0.1 if dtype == "float64" else 0.6)
    processor = rng.choice([None, *PROCESSORS]) if device == "cpu" else None
    edge = rng.choice([None] * 12 + list(oracle.EDGES))
    return Trial(mode, device, memory, dtype, large, processor, edge)


class Search:
    def __init__(self, folder, examine=examine, shrink_seconds=60.0, sizes=programs.SIZES):
        self.folder, self.examine, self.shrink_seconds = Path(folder), examine, shrink_seconds
        self.sizes = sizes
        self.counts = collections.Counter()
        self.fired = collections.Counter()  # In how many programs; 0 for what never has.
        self.faults = []
        self.lock = threading.Lock()  # Threads may make attempts side by side.

    def outcome(self, source, trial):
        path = self.folder / f"program_{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"
        path.write_text(source)
        try:
            return self.examine(path, trial)
        finally:
            path.unlink()

    def attempt(self, seed, trial):
        """Examine one program. If it fails, give it as a fault, shrunk if that is of a new kind."""
        source = programs.program(seed, self.sizes, long_sum=trial.dtype == "float32")
        outcome = self.outcome(source, trial)
        with self.lock:
            if isinstance(outcome, Success):
                self.counts.update(outcome.counters)
                self.fired.update({name: int(fired) for name, fired in outcome.fired.items()})
                return None
            self.counts.update(["failed", f"failed: {outcome.kind}"])
            is_new = all(outcome.kind != fault.kind for fault in self.faults)
        faults = {source: outcome}

        def still_fails(candidate):
            faults[candidate] = found = self.outcome(candidate, trial)
            return isinstance(found, Fault) and found.kind == outcome.kind

        source = shrunk(source, still_fails, self.shrink_seconds * is_new)
        notes = "".join(f"# {line}\n" for line in faults[source].details.splitlines())
        fault = Fault(outcome.kind, f"{source}\nTRIAL = {vars(trial)}\n\n{notes}")
        with self.lock:
            self.faults.append(fault)
        return fault
