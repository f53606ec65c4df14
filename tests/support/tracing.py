"""Running a function through the front end and the IR interpreter, with CPython as the oracle."""

import copy
import inspect

import numpy as np

from unspool import trees
from unspool.backends.interpreter import interpret
from unspool.frontend import trace
from unspool.ir.types import F64


def traced(function, *args, precision=F64):
    """The trace of `function` for these arguments, and their leaves."""
    bound = inspect.signature(function).bind(*args)
    bound.apply_defaults()
    leaves, structures = [], {}
    for name, argument in bound.arguments.items():
        found, structures[name] = trees.flatten(argument, precision, name)
        leaves += found
    return trace(function, structures, [np.shape(leaf) for leaf in leaves], precision), leaves


def run(function, *args, precision=F64):
    found, leaves = traced(function, *args, precision=precision)
    given = [np.asarray(x) if isinstance(x, list) else x for x in (*leaves, *found.captured())]
    return trees.unflatten(found.result, interpret(found.function, given))


def assert_same(got, wanted):
    got_leaves, wanted_leaves = (trees.flatten(value)[0] for value in (got, wanted))
    for ours, theirs in zip(got_leaves, wanted_leaves, strict=True):
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=1e-10, atol=1e-12)


def assert_matches_python(function, *args):
    """The result and the effects on the arguments are CPython's."""
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    wanted = function(*theirs)
    assert_same(run(function, *ours), wanted)
    assert_same(ours, theirs)


class Programs:
    """A decorator that collects functions, as parameters for a test."""

    def __init__(self):
        self.all = []

    def __call__(self, function):
        self.all.append(function)
        return function
