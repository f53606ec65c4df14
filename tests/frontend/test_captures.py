"""A global, a closure value or a default that changes takes effect."""

import functools
import sys
import types
from dataclasses import dataclass

import numpy as np
import pytest
from support.diagnostics import Refusal
from support.tracing import assert_matches_python, run, traced

from unspool import CompileError
from unspool.backends.interpreter import interpret


@dataclass
class Settings:
    gain: float
    table: np.ndarray
    unused: object
    bias = 0.25

    def apply(self, v):
        return v * self.gain + self.bias


GAIN, COUNT, MODE, WEIGHTS, LAYERS = 2.0, 2, "on", np.ones(3), [0.5, 1.5]
SETTINGS = Settings(3.0, np.arange(3.0), {1j})
MODULE = types.ModuleType("constants")
MODULE.offset = 0.125


def helper(v, shift=1.0, *, scale=2.0):
    return (v + shift) * scale


PARTIAL = functools.partial(helper, scale=3.0)


def make():
    cell = 4.0

    def everything(x):
        total = GAIN * x[0] + cell + MODULE.offset + WEIGHTS[1] + sum(LAYERS) + abs(x[1])
        for k in range(COUNT if MODE == "on" else 1):
            total += SETTINGS.apply(SETTINGS.table[k]) + helper(x[k]) + PARTIAL(x[k])
        return total

    return everything


def assign_global(name, value):
    return lambda patch, f: patch.setitem(globals(), name, value)


VALUES = {
    "float": assign_global("GAIN", 5.0),
    "array": assign_global("WEIGHTS", np.arange(3.0, 9.0)),
    "list": assign_global("LAYERS", [2.5, 1.0]),
    "struct": assign_global("SETTINGS", Settings(1.0, np.ones(4), None)),
    "field": lambda patch, f: patch.setattr(SETTINGS, "gain", 0.5),
    "class attribute": lambda patch, f: patch.setattr(Settings, "bias", 0.5),
    "module attribute": lambda patch, f: patch.setattr(MODULE, "offset", 0.5),
    "cell": lambda patch, f: setattr(f.__closure__[0], "cell_contents", 9.0),
    "default": lambda patch, f: patch.setattr(helper, "__defaults__", (7.0,)),
    "keyword default": lambda patch, f: patch.setitem(helper.__kwdefaults__, "scale", 7.0),
    "partial": lambda patch, f: patch.setitem(PARTIAL.keywords, "scale", 7.0),
}
CODE = {
    "int": assign_global("COUNT", 3),
    "type": assign_global("GAIN", 5),
    "string": assign_global("MODE", "off"),
    "dtype": assign_global("WEIGHTS", np.arange(3)),
    "strides": assign_global("WEIGHTS", np.arange(8.0)[::2]),
    "length of a list": assign_global("LAYERS", [2.5, 1.0, 1.0]),
    "helper": assign_global("helper", lambda v: v),
    "builtin": assign_global("abs", lambda v: v),
    "method": lambda patch, f: patch.setattr(Settings, "apply", lambda self, v: v),
    "new field": lambda patch, f: patch.setitem(vars(SETTINGS), "bias", 0.5),
    "code": lambda patch, f: patch.setattr(helper, "__code__", (lambda v, w, *, scale: v).__code__),
}
X = np.array([0.5, -1.5, 2.0])


@pytest.mark.parametrize("change", VALUES.values(), ids=VALUES)
def test_a_new_value_needs_no_new_trace(monkeypatch, change):
    f = make()
    found, before = traced(f, X)[0], f(X)
    change(monkeypatch, f)
    assert interpret(found.function, [X, *found.captured()]) == [pytest.approx(f(X))] != [before]


@pytest.mark.parametrize("change", CODE.values(), ids=CODE)
def test_a_change_to_what_was_compiled_in_is_seen(monkeypatch, change):
    f = make()
    found, _ = traced(f, X)
    assert found.captured() is not None
    change(monkeypatch, f)
    assert found.captured() is None
    assert_matches_python(f, X)


def test_an_int_that_keeps_changing_stops_causing_traces():
    def steps(x):
        return x[0] * count

    for count in (1, 2):  # noqa: B007
        found, _ = traced(steps, X)
    count = 8
    assert interpret(found.function, [X, *found.captured()]) == [4.0]


def test_an_int_that_must_be_known_may_change_too():
    def total(m):
        return m.sum(axis=axis)

    for axis in (0, 1, 0):  # noqa: B007
        assert_matches_python(total, np.arange(6.0).reshape(2, 3))


def test_the_limits_of_floats_can_be_read_from_sys():
    def relative_step(x):
        return x[0] / sys.float_info.epsilon

    assert_matches_python(relative_step, X)


def test_an_unsupported_global_is_named():
    def draw(x):
        return x[0] + next(iter(SETTINGS.unused))

    with Refusal(CompileError, "`SETTINGS.unused`", "set"):
        run(draw, X)
