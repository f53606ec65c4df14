"""Run batches of random programs, shrink those that fail, and keep count."""

import collections
import contextlib
import gc
import hashlib
import multiprocessing
import random
import re
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import hypothesis
from fuzz import oracle
from fuzz.oracle import Trial
from fuzz.programs import programs
from support.processors import PROCESSORS

PATIENCE = 300  # Seconds after which a program counts as hung.
SIZES = (2, 3, 3, 4, 4, 5, 6, 8, 12)
BATCH = 10  # After so many, Hypothesis turns to small variations of the programs that it has.


@dataclass
class Fault:
    kind: str  # The same for all programs that fail in the same way.
    details: str


def examine(path, trial):
    """A `Fault`, or the names of the counters that the program adds to."""
    try:
        trial, kinks = oracle.examine(path, trial)
    except oracle.IllConditioned:
        return ["ill-conditioned, not counted"]
    except Exception as error:
        place = traceback.extract_tb((error.__cause__ or error).__traceback__)[-1].name
        reason = str(error).partition("\n")[0].partition(": number")[0]
        reason = re.sub(r"`.*?`|%\w+|\(.*|\S*\d\S*", "_", reason)
        return Fault(f"{type(error).__name__} in {place}: {reason}", traceback.format_exc())
    aspects = [trial.mode, trial.dtype, trial.processor, trial.memory and "checkpointed"]
    aspects += [trial.large and "large", kinks and "differences in doubt"]
    device = f"on {trial.device}"
    return ["passed", device, *(f"{device}, {aspect}" for aspect in aspects if aspect)]


def serve(connection, examine):
    gc.set_threshold(100_000)  # The compiler makes many objects, and few cycles.
    with contextlib.suppress(EOFError):
        while True:
            connection.send(examine(*connection.recv()))


class Worker:
    """`examine` in a process of its own, so that a crash or a hang is one more fault to shrink."""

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
    mode = rng.choice(["reverse"] * 10 + ["hessian", "forward"] * 2 + ["jit"])
    memory = rng.choice([None] * 6 + [1, 1, 300]) if mode in ("reverse", "hessian") else None
    dtype = rng.choice(["float64"] * 2 + ["float32"] * (device != "interpreter"))
    large = device == "cpu" and dtype == "float64" and mode != "hessian" and rng.random() < 0.4
    processor = rng.choice([None, *PROCESSORS]) if device == "cpu" else None
    return Trial(mode, device, memory, dtype, large, processor)


class Search:
    def __init__(self, folder, examine=examine, shrink_seconds=60.0, sizes=SIZES):
        self.folder, self.examine, self.shrink_seconds = Path(folder), examine, shrink_seconds
        self.programs = programs(sizes)
        self.counts = collections.Counter()
        self.faults = {}  # From a kind to the shortest report of it.
        self.seen = set()

    def outcome(self, source, trial):
        path = self.folder / f"program_{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"
        path.write_text(source)
        try:
            return self.examine(path, trial)
        finally:
            path.unlink()

    def batch(self, seed, trial):
        """Try new programs on one trial, until the end or a new kind of fault, which is shrunk."""
        failing, tried = {}, set()
        kind = deadline = None

        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=BATCH,
            database=None,
            deadline=None,
            phases=["generate", "shrink"],
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
        )
        @hypothesis.given(self.programs)
        def agrees(source):
            nonlocal kind, deadline
            if kind is None and (fault := self.count(source, trial)):
                kind, deadline = fault.kind, time.monotonic() + self.shrink_seconds
                failing[source] = fault
            elif kind is not None and source not in tried:
                if time.monotonic() > deadline:
                    raise _OutOfTime
                outcome = self.outcome(source, trial)
                if isinstance(outcome, Fault) and outcome.kind == kind:
                    failing[source] = outcome
            tried.add(source)
            assert source not in failing

        with contextlib.suppress(AssertionError, _OutOfTime):
            agrees()
        if failing:
            source = min(failing, key=len)
            notes = "".join(f"# {line}\n" for line in failing[source].details.splitlines())
            self.faults[kind] = f"{source}\nTRIAL = {vars(trial)}\n\n{notes}"
        return kind

    def count(self, source, trial):
        """Examine a program unless it has been, and give its fault if that is of a new kind."""
        if hash(source) in self.seen:
            return None
        self.seen.add(hash(source))
        outcome = self.outcome(source, trial)
        if not isinstance(outcome, Fault):
            self.counts.update(outcome)
            return None
        self.counts.update(["failed", f"failed: {outcome.kind}"])
        return None if outcome.kind in self.faults else outcome


class _OutOfTime(BaseException):
    """Not an `Exception`, which Hypothesis would take for another failure."""
