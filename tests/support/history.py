"""Measuring what reverse mode saves, in bytes on the interpreter."""

import math

import numpy as np
import pytest

from unspool import ad, frontend, passes
from unspool.backends.interpreter import Interpreter
from unspool.ir import nodes, ops
from unspool.ir.types import F64, I64, Array
from unspool.structure import Leaf


class Meter(Interpreter):
    peak = sines = largest = stores = 0

    def hold(self, size):
        super().hold(size)
        self.peak = max(self.peak, self.history)

    def alloc(self, op, lengths):
        self.largest = max(self.largest, math.prod(lengths))
        return super().alloc(op, lengths)

    def execute(self, op, operands):
        self.sines += getattr(op, "primitive", None) is ops.sin
        self.stores += isinstance(op, nodes.Store)
        return super().execute(op, operands)


def measure(function, x, steps, memory=None):
    """The gradient for `x`, and the meter that watched it being taken."""
    parameters = {"x": Leaf(Array(F64, (None,))), "steps": Leaf(I64, weak=True)}
    traced = frontend.trace(function, parameters, [x.shape, ()], F64).function
    gradient = passes.finish(ad.gradient(passes.optimize(traced), [0], 0, memory is not None))
    meter = Meter(memory or 2**40, gradient.checkpointed)
    return meter.block(gradient.body, [x.copy(), np.int64(steps)])[-1], meter


def exhaustive(function):
    return pytest.param(function, marks=pytest.mark.exhaustive)


def assert_is_the_slope(gradient, function, x, steps):
    v = np.cos(np.arange(len(x))) * 1e-6
    assert 2 * gradient @ v == pytest.approx(function(x + v, steps) - function(x - v, steps), 1e-5)
