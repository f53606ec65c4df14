#!/usr/bin/env python3
"""Hold unspool to CPython on every case: values, side effects and derivatives.

Derivatives are compared with central differences of the uncompiled function, along random
directions. Each case runs in a process of its own, so a crash costs only that case.
"""

import argparse
import copy
import dataclasses
import inspect
import multiprocessing
import os
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np
from corpus import CASES_FOLDER, load

import unspool

STEP = 1e-6


def parts(value):
    """The children of a struct or tuple, or None for a leaf."""
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return list(value) if isinstance(value, tuple) else None


def rebuild(function, value, *others):
    """Apply function to the matching leaves of equally shaped values."""
    children = parts(value)
    if children is None:
        return function(value, *others)
    results = [rebuild(function, *row) for row in zip(children, *map(parts, others), strict=True)]
    return tuple(results) if type(value) is tuple else type(value)(*results)


def flat(value):
    children = parts(value)
    if children is None:
        return np.zeros(0) if value is None else np.asarray(value, np.float64).ravel()
    return np.concatenate([np.zeros(0), *map(flat, children)])


def is_float(leaf):
    return np.asarray(leaf).dtype.kind == "f"


def narrow(leaf):
    return leaf.astype(np.float32) if isinstance(leaf, np.ndarray) and is_float(leaf) else leaf


def expect(what, got, wanted, tolerance, scale=None):
    got, wanted = flat(got), flat(wanted)
    if got.shape != wanted.shape:
        raise AssertionError(f"{what}: {got.size} numbers, wanted {wanted.size}")
    scale = scale or np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-3)
    close = np.isclose(got, wanted, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
    if not close.all():
        at = np.argmin(close)
        raise AssertionError(f"{what}: number {at} is {got[at]:.9g}, wanted {wanted[at]:.9g}")


def expect_same_form(argument, gradient):
    children = parts(argument)
    if children is not None:
        assert type(gradient) is type(argument), (
            f"the gradient of a {type(argument).__name__} is not one"
        )
        for pair in zip(children, parts(gradient), strict=True):
            expect_same_form(*pair)
    elif not is_float(argument):
        assert gradient is None, "an integer has a gradient"
    else:
        assert np.shape(gradient) == np.shape(argument), "a gradient has the wrong shape"
        assert np.ndim(argument) == 0 or gradient.dtype == argument.dtype, (
            "a gradient has the wrong dtype"
        )


def check(case, options):
    rng = np.random.default_rng(options.seed)
    args = case.args(rng)
    places = [list(inspect.signature(case.function).parameters).index(name) for name in case.wrt]
    settings = {"wrt": case.wrt, "device": options.device}
    if options.memory:
        settings["memory"] = options.memory

    def moved(direction, step):
        shifted = list(copy.deepcopy(args))
        for place, towards in zip(places, direction, strict=True):
            shifted[place] = rebuild(
                lambda a, d: a if d is None else a + step * d, shifted[place], towards
            )
        return shifted

    def slope(function, direction, step=STEP):
        return (
            flat(function(*moved(direction, step))) - flat(function(*moved(direction, -step)))
        ) / (2 * step)

    def random_like(leaf):
        return rng.standard_normal(np.shape(leaf) or None) if is_float(leaf) else None

    after = copy.deepcopy(args)
    wanted = case.function(*after)
    given = copy.deepcopy(args)
    expect("jit value", unspool.jit(case.function, device=options.device)(*given), wanted, 1e-9)
    expect("arguments after jit", given, after, 1e-9)

    compiled = unspool.value_and_grad(case.function, **settings)
    given = copy.deepcopy(args)
    value, gradient = compiled(*given)
    expect("value", value, wanted, 1e-9)
    expect("arguments after value_and_grad", given, after, 1e-9)
    expect_same_form(tuple(args[place] for place in places), gradient)
    if not np.isfinite(flat(gradient)).all():
        raise AssertionError("the gradient is not finite")
    size = np.linalg.norm(flat(gradient))
    for _ in range(4):
        direction = rebuild(random_like, tuple(args[place] for place in places))
        expect(
            "gradient",
            flat(gradient) @ flat(direction),
            slope(case.function, direction),
            1e-6,
            size,
        )
    expect("second call", compiled(*copy.deepcopy(args))[1], gradient, 1e-9)

    result, pullback = unspool.vjp(case.function, **settings)(*copy.deepcopy(args))
    expect("vjp value", result, wanted, 1e-9)
    for seed in (-0.5, 2.0):
        expect("pullback", pullback(seed), seed * flat(gradient), 1e-9)

    given = rebuild(narrow, copy.deepcopy(args))
    value32, gradient32 = compiled(*given)
    expect_same_form(tuple(given[place] for place in places), gradient32)
    expect("float32 value", value32, wanted, 1e-3)
    expect("float32 gradient", gradient32, gradient, 2e-3)

    if options.order > 1:
        _, tangent = unspool.jvp(case.function, **settings)(
            *copy.deepcopy(args), tangents=direction
        )
        expect("jvp", tangent, slope(case.function, direction), 1e-6, size)
        product = unspool.hvp(case.function, **settings)(*copy.deepcopy(args), tangents=direction)
        curvature = slope(lambda *at: compiled(*at)[1], direction)
        expect("hvp", product, curvature, 1e-5, max(size, np.abs(curvature).max()))


def child(case, options):
    warnings.simplefilter("ignore", RuntimeWarning)
    try:
        check(case, options)
    except Exception as error:
        if options.names:
            traceback.print_exc()
        print(
            f"{case.name}: {type(error).__name__}: {str(error).partition(os.linesep)[0]}",
            flush=True,
        )
        sys.exit(1)


def passes(case, options):
    process = multiprocessing.get_context("fork").Process(target=child, args=(case, options))
    process.start()
    process.join(120)
    if process.exitcode not in (0, 1):
        fate = "no answer in 120 s" if process.is_alive() else f"crashed ({process.exitcode})"
        print(f"{case.name}: {fate}")
        process.kill()
    return process.exitcode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="cases to run, with tracebacks; all by default")
    parser.add_argument("--cases", type=Path, default=CASES_FOLDER)
    parser.add_argument(
        "--tier", choices=["core", "full"], default="full", help="full includes core"
    )
    parser.add_argument("--order", type=int, default=1, help="2 also checks jvp and hvp")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--memory", type=int, help="budget in bytes; a small one forces checkpointing"
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    cases = [c for c in load(options.cases) if options.tier in ("full", c.tier)]
    cases = [c for c in cases if c.name in options.names or not options.names]
    passed = sum(passes(case, options) for case in cases)
    print(f"{passed} passed, {len(cases) - passed} failed")
    sys.exit(not cases or passed < len(cases))


if __name__ == "__main__":
    main()
