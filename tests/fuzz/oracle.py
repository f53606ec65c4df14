"""Hold one program to CPython, to finite differences, and each back end to the interpreter."""

import contextlib
import functools
import inspect
import runpy
import warnings
from dataclasses import dataclass, replace

import numpy as np
import pytest
import stand_in
from check import flat, is_float, rebuild
from fuzz import references, world
from support.processors import PROCESSORS, overrate_work

import unspool
from unspool.backends.cpu import Cpu
from unspool.dispatch import devices

SMALL = 6
WIDE = 71  # Full SIMD groups of any width, and a tail.
LARGE = 4099  # Enough for two threads, and too much for the interpreter.
STEP = 1e-6


@dataclass(frozen=True)
class Trial:
    """One way to compile and run a program."""

    mode: str
    device: str = "interpreter"
    memory: int | None = None
    dtype: str = "float64"
    large: bool = False
    processor: str | None = None  # If named, even a small loop gets threads.


class Mismatch(AssertionError):
    pass


class IllConditioned(Exception):
    """The program overflows or amplifies rounding so much that no comparison means anything."""


def expect(what, got, wanted, tolerance, rerounded=None):
    """`rerounded` works out `wanted` with other rounding, to show how far it can be trusted."""
    got, wanted = flat(got), flat(wanted)
    if got.shape != wanted.shape:
        raise Mismatch(f"{what}: {got.size} numbers, wanted {wanted.size}")
    close = abs(got - wanted) <= tolerance * abs(wanted).max(initial=1)
    if not close.all():
        if rerounded and (close | (abs(got - wanted) < 4 * abs(flat(rerounded()) - wanted))).all():
            raise IllConditioned
        at = np.argmin(close)
        raise Mismatch(f"{what}: number {at} is {got[at]:.12g}, wanted {wanted[at]:.12g}")


def random_like(value, seed):
    rng = np.random.default_rng(seed)

    def draw(leaf):
        return rng.integers(-64, 64, np.shape(leaf) or None) / 64 + 1 / 128

    return rebuild(lambda leaf: draw(leaf) if is_float(leaf) else None, value)


def converted(value, dtype):
    def convert(leaf):
        floats = isinstance(leaf, np.ndarray) and is_float(leaf)
        return leaf.astype(dtype, copy=False) if floats else leaf

    return rebuild(convert, value)


class Point:
    """Arguments of one size, a direction to move them in, and what CPython makes of them."""

    def __init__(self, subject, n, seed=0):
        self.subject, self.n, self.seed = subject, n, seed
        named = world.arguments(n, seed)
        self.direction = random_like(tuple(named[name] for name in subject.wrt), seed + 1)
        self.result, self.after = self.python(0)
        self.cotangent = 1.0 if subject.is_loss else random_like(self.result, seed + 2)
        self.outcome = flat((self.result, self.after))
        self.size = abs(self.outcome).max(initial=1)
        self.ahead, self.behind = self.python(STEP), self.python(-STEP)
        gain = abs(flat(self.ahead) - flat(self.behind)).max() / (2 * STEP)
        if not (self.size < 1e8 and gain < 1e3 * self.size):
            raise IllConditioned

    def arguments(self, step=0, dtype="float64"):
        named = world.arguments(self.n, self.seed)

        def move(leaf, towards):
            if towards is not None and step:
                leaf += step * towards
            return leaf

        for name, towards in zip(self.subject.wrt, self.direction, strict=True):
            named[name] = rebuild(move, named[name], towards)
        return converted(tuple(named[name] for name in self.subject.parameters), dtype)

    def python(self, step, dtype="float64"):
        arguments = self.arguments(step, dtype)
        try:
            return self.subject.in_python(*arguments), arguments
        except (OverflowError, ValueError) as error:
            raise IllConditioned from error

    def expect_slope(self, what, got, function, tolerance, ends=None):
        """Compare with central differences, unless they are in doubt by as much as they differ."""
        ahead, behind = ends or (function(STEP), function(-STEP))
        central = (ahead - behind) / (2 * STEP)
        rounding = 1e-14 * self.size / STEP
        try:
            expect(what, got, central, tolerance + rounding / abs(central).max(initial=1))
        except Mismatch:
            one_sided = (ahead - function(0)) / STEP
            finer = (function(STEP / 8) - function(-STEP / 8)) / (STEP / 4)
            doubt = max(abs(one_sided - central).max(), abs(finer - central).max())
            if not abs(flat(got) - central).max() < 4 * doubt:
                raise
            self.subject.kinks += 1

    def expect_python_slope(self, what, got, weigh):
        def function(step):
            return flat(weigh(flat(self.python(step)[0])))

        ends = [flat(weigh(flat(result))) for result, _ in (self.ahead, self.behind)]
        self.expect_slope(what, got, function, 1e-6, ends)


class Subject:
    """A program in a file, which defines `program` and the names `WRT` to differentiate by."""

    def __init__(self, path):
        self.module = runpy.run_path(str(path))
        self.function, self.wrt = self.module["program"], self.module["WRT"]
        self.in_python = runpy.run_path(str(path))["program"]
        self.in_python.__globals__.update(references.NAMES)
        self.parameters = list(inspect.signature(self.function).parameters)
        sample = world.arguments(SMALL)
        try:
            result = self.in_python(*(sample[name] for name in self.parameters))
        except (OverflowError, ValueError) as error:
            raise IllConditioned from error
        self.is_loss = not isinstance(result, tuple)
        self.kinks = 0
        self.point = functools.cache(functools.partial(Point, self))
        self.compiled = functools.cache(self.compile)
        self.reference = functools.cache(lambda mode, point: self.run(Trial(mode), point))

    def compile(self, mode, device, memory):
        if mode == "jit":
            return unspool.jit(self.function, device=device)
        reverse = unspool.value_and_grad if self.is_loss else unspool.vjp
        transform = {"reverse": reverse, "forward": unspool.jvp, "hessian": unspool.hvp}[mode]
        return transform(self.function, wrt=self.wrt, device=device, memory=memory)

    def derive(self, trial, point, arguments):
        """The result, if the mode gives it, and the derivative."""
        compiled = self.compiled(trial.mode, trial.device, trial.memory)
        if trial.mode == "jit":
            return compiled(*arguments), None
        if trial.mode == "reverse":
            result, gradient = compiled(*arguments)
            cotangent = converted(point.cotangent, trial.dtype)
            return result, gradient if self.is_loss else gradient(cotangent)
        answer = compiled(*arguments, tangents=converted(point.direction, trial.dtype))
        return answer if trial.mode == "forward" else (None, answer)

    def run(self, trial, point):
        """Check the result and the side effects against CPython, and give the derivative."""
        arguments = point.arguments(dtype=trial.dtype)
        result, derivative = self.derive(trial, point, arguments)
        what = f"{label(trial)} against CPython"
        other = "longdouble" if trial.dtype == "float64" else trial.dtype
        again, within = functools.partial(point.python, 0, other), tolerance(trial)
        if result is not None:
            expect(f"result of {what}", result, point.result, within, lambda: again()[0])
        expect(f"arguments after {what}", arguments, point.after, within, lambda: again()[1])
        return flat(derivative)

    def check_differences(self, trial, point, derivative):
        what = f"{label(trial)} against finite differences"
        if trial.mode == "forward":
            point.expect_python_slope(what, derivative, lambda result: result)
        elif trial.mode == "reverse":
            along = derivative @ flat(point.direction)
            point.expect_python_slope(what, along, lambda result: result @ flat(point.cotangent))
        elif trial.mode == "hessian":

            def gradient(step):
                return flat(self.derive(Trial("reverse"), point, point.arguments(step))[1])

            point.expect_slope(what, derivative, gradient, 1e-5)

    def check_interpreter(self, mode):
        point = self.point(SMALL)
        derivative = self.reference(mode, point)
        self.check_differences(Trial(mode), point, derivative)
        if mode == "forward":
            backwards = self.reference("reverse", point) @ flat(point.direction)
            expect("reverse against forward", backwards, derivative @ flat(point.cotangent), 1e-8)

    def check(self, trial):
        if trial.mode == "hessian" and not self.is_loss:
            trial = replace(trial, mode="reverse")
        if trial.mode != "jit":
            self.check_interpreter(trial.mode)
        if trial != Trial(trial.mode) or trial.mode == "jit":
            self.compare(trial, SMALL)
        if trial.device != "interpreter":
            self.compare(trial, WIDE)
        if trial.large:
            point = self.point(LARGE)
            self.check_differences(trial, point, self.run(trial, point))
        return trial

    def compare(self, trial, n):
        def at(point):
            def nearby():
                """The reference, with the inputs moved by a few units in their last place."""
                step = 8 * float(np.finfo(trial.dtype).eps)
                return self.derive(Trial(trial.mode), point, point.arguments(step))[1]

            got = self.run(trial, point)
            if trial.mode != "jit":
                wanted = self.reference(trial.mode, point)
                what = f"{label(trial)} against the interpreter"
                expect(what, got, wanted, tolerance(trial), nearby)

        try:
            at(self.point(n))
        except Mismatch:
            if trial.dtype == "float64":
                raise
            at(self.point(n, seed=10))  # Once in a while float32 rounding takes another branch.


def tolerance(trial):
    return 1e-9 if trial.dtype == "float64" else 1e-3


def label(trial):
    return f"{trial.mode} on {trial.device}" + " within a budget" * (trial.memory is not None)


@contextlib.contextmanager
def machine(trial):
    """Stand in for the trial's GPU or processor."""
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        if trial.device == "cuda":
            stack.enter_context(stand_in.installed())
        if trial.processor:
            patch.setattr(devices.named("cpu"), "backend", Cpu(PROCESSORS[trial.processor]))
        if trial.processor and not trial.large:
            overrate_work(patch)
        yield


def replay(path):
    """Examine a saved program, which also defines the fields of its `TRIAL`."""
    examine(path, Trial(**runpy.run_path(str(path))["TRIAL"]))


def examine(path, trial):
    """Raise at the first disagreement. Give the trial as it was run, and the kinks that it met."""
    with warnings.catch_warnings(), machine(trial):
        warnings.simplefilter("ignore", RuntimeWarning)
        subject = Subject(path)
        return subject.check(trial), subject.kinks
