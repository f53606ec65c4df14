"""Hold one program to CPython, and its derivatives to finite differences of CPython."""

import ast
import contextlib
import functools
import inspect
import re
import runpy
import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import stand_in
from check import flat, is_float, parts, rebuild
from fuzz import references, world
from support.processors import PROCESSORS, overrate_work

import unspool
from unspool.backends.cpu import Cpu
from unspool.dispatch import devices

SMALL = 6
WIDE = 71  # Full SIMD groups of any width, and a tail.
LARGE = 4099  # Enough for two threads, and too much for the interpreter.
HUGE = 2**20 + 3  # Enough for a float32 sum to drift, and too much for CPython.
STEP = 1e-6
EPSILON = float(np.finfo(np.float32).eps)
# Sizes and data on which CPython may raise. All but NaN need a second, slower variant compiled.
EDGES = {
    "NaN": [(SMALL, "NaN"), (WIDE, "NaN")],
    "empty": [(0, "plain"), (1, "plain"), (3, "plain")],
    "bad index": [(SMALL, "bad index"), (WIDE, "bad index")],
}
RUN_TIME_ERRORS = (IndexError, ZeroDivisionError, ValueError, AssertionError)


@dataclass(frozen=True)
class Trial:
    """One way to compile and run a program."""

    mode: str
    device: str = "interpreter"
    memory: int | None = None
    dtype: str = "float64"
    large: bool = False
    processor: str | None = None  # If named, even a small loop gets threads.
    edge: str | None = None


class Mismatch(Exception):
    pass


class IllConditioned(Exception):
    """The program overflows or amplifies rounding so much that no comparison means anything."""


def largest(numbers):
    return abs(numbers[np.isfinite(numbers)]).max(initial=1)


def expect(what, got, wanted, tolerance, rerounded=None):
    """`rerounded` works out `wanted` with other rounding, to show how far it can be trusted."""
    got, wanted = flat(got), flat(wanted)
    if got.shape != wanted.shape:
        raise Mismatch(f"{what}: {got.size} numbers, wanted {wanted.size}")
    close = np.isclose(got, wanted, 0, tolerance * largest(wanted), equal_nan=True)
    if not close.all():
        if rerounded and (close | (abs(got - wanted) < 4 * abs(flat(rerounded()) - wanted))).all():
            raise IllConditioned
        at = np.argmin(close)
        raise Mismatch(f"{what}: number {at} is {got[at]:.12g}, wanted {wanted[at]:.12g}")


def leaves(value):
    children = parts(value)
    return [flat(value)] if children is None else [x for child in children for x in leaves(child)]


def expect_on_average(what, got, wanted, rerounded):
    """Among a million float32 elements a few take another branch, but no sum may drift."""
    for place, (ours, theirs) in enumerate(zip(leaves(got), leaves(wanted), strict=True)):
        error, size = abs(ours - theirs).sum(), max(abs(theirs).sum(), HUGE / 10)
        if not error <= 1e-4 * size:
            if not size < 1e20 or error < 4 * abs(leaves(rerounded())[place] - theirs).sum():
                raise IllConditioned
            raise Mismatch(f"{what}: number {place} of the arrays is {error / size:.2g} off")


def random_like(value, seed):
    rng = np.random.default_rng(seed)

    def draw(leaf):
        return rng.integers(-64, 64, np.shape(leaf) or None) / 64 + 1 / 128

    return rebuild(lambda leaf: draw(leaf) if is_float(leaf) else None, value)


def converted(value, dtype):
    """A copy with floats of that type, whose vectors have the same steps."""

    def convert(leaf):
        if not isinstance(leaf, np.ndarray):
            return leaf
        step = leaf.strides[0] // leaf.itemsize if leaf.ndim == 1 and leaf.size else 1
        kind = dtype if is_float(leaf) else leaf.dtype
        copy = np.empty((len(leaf) * abs(step), *leaf.shape[1:]), kind)[::step]
        copy[...] = leaf
        return copy

    return rebuild(convert, value)


class Point:
    """Arguments of one size, and a direction to move them in."""

    def __init__(self, subject, n, data="plain", seed=0):
        self.subject = subject
        self.named = world.arguments(n, seed, data)
        self.seed = seed

    @functools.cached_property
    def direction(self):
        return random_like(tuple(self.named[name] for name in self.subject.wrt), self.seed + 1)

    def arguments(self, step=0, dtype="float64"):
        named = {name: self.named[name] for name in self.subject.parameters}

        def move(leaf, towards):
            if towards is not None:
                leaf += step * towards
            return leaf

        for name, towards in zip(self.subject.wrt, self.direction, strict=True) if step else ():
            named[name] = rebuild(move, converted(named[name], "float64"), towards)
        return converted(tuple(named.values()), dtype)


class Reference(Point):
    """With what CPython makes of them."""

    def __init__(self, *details, **options):
        super().__init__(*details, **options)
        self.result, self.after = self.python(0)
        self.size = largest(flat((self.result, self.after)))
        self.ahead, self.behind = self.python(STEP), self.python(-STEP)
        gain = largest((flat(self.ahead) - flat(self.behind)) / (2 * STEP))
        if not (self.size < 1e8 and gain < 1e3 * self.size):
            raise IllConditioned

    def python(self, step, dtype="float64"):
        arguments = self.arguments(step, dtype)
        if dtype == "longdouble":  # `math` rounds to double, so move the inputs by a few ulps too.
            arguments = rebuild(lambda v: v * (1 + 2e-15) if is_float(v) else v, arguments)
        try:
            return self.subject.in_python(*arguments), arguments
        except (OverflowError, FloatingPointError) as error:
            raise IllConditioned from error
        except (ValueError, ZeroDivisionError) as error:
            if re.search("float|math domain", str(error)):  # Compiled code gives NaN for these.
                raise IllConditioned from error
            raise

    def expect_slope(self, what, got, function, tolerance, ends=None):
        """Compare with central differences, unless they are in doubt by as much as they differ."""
        ahead, behind = ends or (function(STEP), function(-STEP))
        central = (ahead - behind) / (2 * STEP)
        rounding, known = 1e-14 * self.size / STEP, np.isfinite(central)
        got = np.where(known, flat(got), central)  # A result that is NaN has no derivative.
        try:
            expect(what, got, central, tolerance + rounding / largest(central))
        except Mismatch:
            one_sided = (ahead - function(0)) / STEP
            finer = (function(STEP / 8) - function(-STEP / 8)) / (STEP / 4)
            doubt = max(abs(other - central)[known].max() for other in (one_sided, finer))
            if not abs(got - central)[known].max() < 4 * doubt:
                raise
            self.subject.seen.add("differences in doubt")

    def expect_python_slope(self, what, got, weigh):
        def function(step):
            return flat(weigh(flat(self.python(step)[0])))

        ends = [flat(weigh(flat(result))) for result, _ in (self.ahead, self.behind)]
        self.expect_slope(what, got, function, 1e-6, ends)


class Subject:
    """A program in a file, with the names `WRT` to differentiate by, and whether it `RACES`."""

    def __init__(self, path):
        self.source = Path(path).read_text()
        self.module = runpy.run_path(str(path))
        self.function, self.wrt = self.module["program"], self.module["WRT"]
        self.in_python = runpy.run_path(str(path))["program"]
        self.in_python.__globals__.update(references.NAMES)
        self.parameters = list(inspect.signature(self.function).parameters)
        self.seen = set()  # What the checks met, for the report.
        self.small = Reference(self, SMALL)
        self.is_loss = not isinstance(self.small.result, tuple)
        self.compiled = functools.cache(self.compile)

    def compile(self, mode, device, memory):
        if mode == "jit":
            return unspool.jit(self.function, device=device)
        reverse = unspool.value_and_grad if self.is_loss else unspool.vjp
        transform = {"reverse": reverse, "forward": unspool.jvp, "hessian": unspool.hvp}[mode]
        return transform(self.function, wrt=self.wrt, device=device, memory=memory)

    def cotangent(self, result):
        return 1.0 if self.is_loss else random_like(result, 2)

    def derive(self, trial, point, step=0):
        """The result if the mode gives it, the arguments afterwards, and the derivative."""
        compiled = self.compiled(trial.mode, trial.device, trial.memory)
        arguments = point.arguments(step, trial.dtype)
        if trial.mode == "jit":
            return compiled(*arguments), arguments, None
        if trial.mode == "reverse":
            result, gradient = compiled(*arguments)
            if not self.is_loss:
                gradient = gradient(converted(self.cotangent(result), trial.dtype))
            return result, arguments, gradient
        answer = compiled(*arguments, tangents=converted(point.direction, trial.dtype))
        result, derivative = answer if trial.mode == "forward" else (None, answer)
        return result, arguments, derivative

    def run(self, trial, point):
        """Check the result and the side effects against CPython, and give the derivative."""
        result, arguments, derivative = self.derive(trial, point)
        what = f"{label(trial)} against CPython"
        other = "longdouble" if trial.dtype == "float64" else trial.dtype
        again, within = functools.partial(point.python, 0, other), tolerance(trial)
        if result is not None:
            expect(f"result of {what}", result, point.result, within, lambda: again()[0])
        expect(f"arguments after {what}", arguments, point.after, within, lambda: again()[1])
        return flat(derivative)

    def check_at(self, trial, point):
        derivative = self.run(trial, point)
        what = f"{label(trial)} against finite differences"
        if trial.mode == "forward":
            point.expect_python_slope(what, derivative, lambda result: result)
        elif trial.mode == "reverse":
            along, weights = derivative @ flat(point.direction), flat(self.cotangent(point.result))
            point.expect_python_slope(what, along, lambda result: result @ weights)
        elif trial.mode == "hessian" and np.isfinite(point.result):
            first = replace(trial, mode="reverse")
            point.expect_slope(
                what, derivative, lambda step: flat(self.derive(first, point, step)[2]), 1e-5
            )

    def check(self, trial):
        if trial.mode == "hessian" and not self.is_loss:
            trial = replace(trial, mode="reverse")
        if self.module["RACES"]:
            self.check_refusal(trial)
            return trial
        wide = replace(trial, dtype="float64")
        most = SMALL if trial.device == "interpreter" else LARGE if trial.large else WIDE
        self.check_at(wide, self.small)
        if most >= WIDE:
            self.check_at(wide, Reference(self, WIDE))
        if most >= LARGE and trial == wide:
            with contextlib.suppress(IllConditioned):
                self.check_at(wide, Reference(self, LARGE))
                self.seen.add("with 4,099 elements")
        # Curvature at a tie is that of one side, or their mean.
        for n, data in [(SMALL, "ties")] * (trial.mode != "hessian") + EDGES.get(trial.edge, []):
            if n <= most:
                with contextlib.suppress(IllConditioned):
                    self.check_edge(wide, n, data)
        if trial != wide:
            self.check_float32(trial, wide, min(most, WIDE))
        return trial

    def check_refusal(self, trial):
        try:
            self.derive(trial, self.small)
        except (unspool.CompileError, unspool.CheckError) as error:
            loops = (node for node in ast.walk(ast.parse(self.source)) if isinstance(node, ast.For))
            (race,) = (loop for loop in loops if ast.unparse(loop.target) == "racer")
            quoted = map(int, re.findall(r", line (\d+), in program", str(error)))
            if not any(race.lineno <= line <= race.end_lineno for line in quoted):
                raise
            self.seen.add("race refused")
        else:
            raise Mismatch("a race was accepted")

    def check_edge(self, trial, n, data):
        try:
            point = Reference(self, n, data)
        except RUN_TIME_ERRORS as error:
            # Of several errors in a parallel loop, any may be the first.
            with contextlib.suppress(*RUN_TIME_ERRORS):
                self.derive(trial, Point(self, n, data))
                raise Mismatch(f"{label(trial)} lost an error: {type(error).__name__}") from error
            self.seen.add("raised as CPython does")
        else:
            self.check_at(trial, point)
            self.seen.add(f"with {data}" if data != "plain" else "with 0 to 3 elements")

    def check_float32(self, trial, wide, n):
        what = f"{label(trial)} in float32 against float64"

        def exact(point, ulps=0):
            return self.derive(wide, point, ulps * EPSILON)

        def in_each_element(seed):
            point = Reference(self, n, seed=seed)
            got = self.run(trial, point)
            expect(what, got, exact(point)[2], tolerance(trial), lambda: exact(point, 8)[2])

        def on_average(seed):
            point = Point(self, HUGE, seed=seed)
            with contextlib.suppress(IllConditioned):
                got = self.derive(trial, point)
                again = functools.cache(lambda: self.derive_with_sums_moved(wide, point))
                expect_on_average(what, got, exact(point), again)
                self.seen.add("with a million float32 elements")

        for check in [in_each_element, on_average][: 1 + trial.large]:
            try:
                check(seed=0)
            except Mismatch:  # Once in a while rounding takes another branch, or another winner.
                check(seed=10)
                self.seen.add("float32 on second inputs")

    def derive_with_sums_moved(self, trial, point):
        """Moving the inputs alone would not show that the sine of a huge sum means nothing."""
        tree = ast.parse("from fuzz.world import nudged\n" + self.source)
        for node in ast.walk(tree):
            if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add | ast.Sub):
                node.value = ast.Call(ast.Name("nudged"), [node.value], [])
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "nudged.py")
            path.write_text(ast.unparse(tree))
            return Subject(path).derive(trial, point, 8 * EPSILON)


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
    """Raise at the first disagreement. Give the trial as it was run, and what the checks met."""
    with warnings.catch_warnings(), machine(trial):
        warnings.simplefilter("ignore", RuntimeWarning)
        warnings.filterwarnings("ignore", ".* only through comparisons")
        subject = Subject(path)
        return subject.check(trial), subject.seen
