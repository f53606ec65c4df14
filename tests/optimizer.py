"""Holds the optimiser to the interpreter's run of the same program, unoptimised."""

import contextlib
import copy
import inspect

import numpy as np

from unspool import ad, passes
from unspool.backends.interpreter import interpret
from unspool.errors import WrongAssumption
from unspool.frontend.trace import trace
from unspool.ir import nodes
from unspool.ir.core import Apply, Primitive
from unspool.ir.traverse import walk
from unspool.ir.types import holds_floats
from unspool.runtime.specialization import Flattened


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


def outcome(function, arguments):
    """The results and the final arguments, or the text of the error."""
    arguments = copy.deepcopy(arguments)
    try:
        return [*interpret(function, arguments), *arguments]
    except (IndexError, ValueError, ArithmeticError, AssertionError) as error:
        assert "unchecked access" not in str(error)
        return f"{type(error).__name__}: {error}"


def assert_alike(got, wanted, tolerance):
    if isinstance(wanted, str) or isinstance(got, str):
        assert got == wanted
        return
    for ours, right in zip(got, wanted, strict=True):
        if np.asarray(right).dtype.kind == "f":
            np.testing.assert_allclose(ours, right, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(ours, right)


class Optimized:
    """A function, traced for example arguments, in each form that the optimiser gives it."""

    def __init__(self, function, *example):
        self.names = list(inspect.signature(function).parameters)
        self.python = function
        call = self._flattened(example)
        shapes = [np.shape(leaf) for leaf in call.leaves]
        self.trace = trace(function, call.structures, shapes, call.precision)
        self.raw = self.trace.function
        self.exact = passes.optimize(self.raw)
        self.optimistic = passes.optimize(self.raw, optimistic=True)
        self.value = passes.finish(self.optimistic)
        self.pairs = [(self.raw, passes.finish(self.exact), self.value)]
        result = self.raw.body.yields[0] if self.raw.body.yields else None
        if result is not None and not result.is_array and result.scalar.is_float:
            params = self.raw.body.params[: len(call.leaves)]
            wrt = [place for place, param in enumerate(params) if holds_floats(param.type)]
            plain, *others = (
                ad.gradient(f, wrt, 0, False) for f in (self.raw, self.exact, self.optimistic)
            )
            self.pairs.append((plain, *map(passes.finish, others)))
            self.gradient = self.pairs[-1][-1]
        self.check(*example)

    def _flattened(self, arguments):
        return Flattened(self.python, dict(zip(self.names, arguments, strict=True)))

    def check(self, *arguments, tolerance=1e-11):
        """Compare values, gradients, writes and errors. Gives whether the assumptions held."""
        given = [*self._flattened(arguments).leaves, *self.trace.captured()]
        held = True
        for reference, exact, optimistic in self.pairs:
            wanted = outcome(reference, given)
            assert_alike(outcome(exact, given), wanted, tolerance)
            touched = copy.deepcopy(given)
            try:
                assert_alike(outcome(optimistic, given), wanted, tolerance)
            except WrongAssumption:
                held = False
                with contextlib.suppress(WrongAssumption):
                    interpret(optimistic, touched)
                assert_alike(touched, given, 0)
        return held
