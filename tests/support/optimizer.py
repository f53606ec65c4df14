"""Holds the optimiser to the interpreter's run of the same program, unoptimised."""

import copy
import traceback

import numpy as np

from support.tracing import traced
from unspool import ad, passes
from unspool.backends.interpreter import Interpreter
from unspool.errors import WrongAssumption
from unspool.ir import nodes
from unspool.ir.core import Apply, Primitive
from unspool.ir.traverse import walk
from unspool.ir.types import F32, F64, holds_floats


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.5, 1.5, shape)


def count(kind, ops):
    """How many operations of a class, or of a primitive, there are in a function or a list."""
    found = walk(ops if isinstance(ops, list | tuple) else ops.body.ops)
    if isinstance(kind, Primitive):
        return sum(isinstance(op, Apply) and op.primitive is kind for op in found)
    return sum(isinstance(op, kind) for op in found)


def loops(function, kind=nodes.Repeat):
    return [op for op in walk(function.body.ops) if isinstance(op, kind)]


class Backwards(Interpreter):
    """Another order of parallel iterations, which shows up any race that a pass has made."""

    def iterations(self, op, extents):
        return reversed(list(super().iterations(op, extents)))


def outcome(function, arguments, interpreter=Interpreter):
    """The results and the final arguments, or the text of the error."""
    pairs = zip(function.body.params, copy.deepcopy(arguments), strict=True)
    arguments = [x if param.is_array else param.scalar.dtype.type(x) for param, x in pairs]
    try:
        with np.errstate(all="ignore"):
            return [*interpreter().block(function.body, arguments), *arguments]
    except WrongAssumption:
        return Declined(arguments)
    except (IndexError, ValueError, ArithmeticError, AssertionError) as error:
        if traceback.extract_tb(error.__traceback__)[-1].line.startswith("assert "):
            raise  # The interpreter's own, as for an unchecked access out of bounds.
        return f"{type(error).__name__}: {error}"


class Declined(list):
    """The arguments as an optimistic variant left them."""


def assert_alike(got, wanted, tolerance):
    if isinstance(wanted, str) or isinstance(got, str):
        assert got == wanted
        return
    for ours, right in zip(got, wanted, strict=True):
        if np.asarray(right).dtype.kind == "f":
            np.testing.assert_allclose(ours, right, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(ours, right)


def variants_of(raw, wrt):
    """The program as it is, exact and optimistic; and the same for its gradient, if it has one."""
    forms = [
        passes.legalize_kernels(raw),
        passes.optimize(raw),
        passes.optimize(raw, optimistic=True),
    ]
    groups = [forms]
    if raw.body.yields[0].type in (F32, F64):
        groups.append([ad.gradient(form, list(wrt), 0, False) for form in forms])
    return [forms, *([first, *map(passes.finish, others)] for first, *others in groups)]


def compare_variants(variants, given, tolerance=1e-10):
    """Compare results, writes and errors. Gives whether the optimistic variants accepted."""
    accepted = True
    for group in variants[1:]:
        reference, exact, optimistic = group
        wanted = outcome(reference, given)
        for variant in (exact, optimistic):
            got = outcome(variant, given, Interpreter if isinstance(wanted, str) else Backwards)
            declined = isinstance(got, Declined) and variant is optimistic
            if group is not variants[1] and isinstance(wanted, str) and isinstance(got, str):
                continue  # A derivative may put off a loop, and so meet another error first.
            assert_alike(got, given if declined else wanted, tolerance)
            accepted &= not declined
    return accepted


class Optimized:
    """A function, traced for example arguments, in each form that the optimiser gives it."""

    def __init__(self, function, *example):
        self.trace, leaves = traced(function, *example)
        params = self.trace.function.body.params[: len(leaves)]
        wrt = [place for place, param in enumerate(params) if holds_floats(param.type)]
        self.variants = variants_of(self.trace.function, wrt)
        self.raw, self.exact, self.optimistic = self.variants[0]
        self.value, self.gradient = self.variants[1][-1], self.variants[-1][-1]
        self.check(*example)

    def check(self, *arguments, tolerance=1e-10):
        return compare_variants(self.variants, [*arguments, *self.trace.captured()], tolerance)
