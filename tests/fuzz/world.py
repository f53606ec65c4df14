"""What every random program can use: its arguments, their classes, and a few fixed helpers."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from unspool import custom_gradient

BODY = np.dtype([("tag", np.int16), ("mass", np.float64), ("velocity", np.float64, 3)], align=True)


class Spring(NamedTuple):
    stiffness: float
    links: int


@dataclass
class Law:
    gain: float
    weights: np.ndarray
    spring: Spring

    @property
    def softness(self):
        return 1.0 / (1.0 + self.spring.stiffness**2)

    def response(self, strain):
        return math.tanh(self.gain * strain) * self.spring.stiffness


def squash(value):
    """Bounded and smooth, and much quicker to compile than `tanh`."""
    return 2 * value / (1 + value * value)


def nudged(term):
    """Moved by what float32 may lose in a long sum."""
    return term if isinstance(term, (int, np.integer)) else term * (1 + 1e-6)


def twice(function, value):
    return function(function(value))


def _implicit_slope(a, root, cotangent):
    return cotangent / (1 - 0.1 * math.cos(root))


@custom_gradient(_implicit_slope)
def kepler(a):
    """The root of `root - 0.1 sin(root) = a`."""
    root = a
    for _ in range(4):
        root -= (root - 0.1 * math.sin(root) - a) / (1 - 0.1 * math.cos(root))
    return root


def _unit_rule(v, direction, cotangent):
    return (cotangent - direction * (direction @ cotangent)) / np.sqrt(v @ v)


@custom_gradient(_unit_rule)
def unit(v):
    return v / np.sqrt(v @ v)


def _relaxed_rule(a, root, cotangent):
    adjoint = cotangent.copy()
    for _ in range(16):
        adjoint = cotangent + 0.1 * np.cos(root) * adjoint[::-1]
    return adjoint


@custom_gradient(_relaxed_rule)
def relaxed(a):
    """The array with `root = a + 0.1 sin(root[::-1])`."""
    root = a.copy()
    for _ in range(16):
        root = a + 0.1 * np.sin(root[::-1])
    return root


@functools.cache
def arguments(n, seed=0, data="plain"):
    """The value to copy for each parameter that a program may have. Floats are exact in float32.

    Programs index by numbers from -4 to 4, so with `n` below 5 many of them raise.
    """
    rng = np.random.default_rng(seed)

    def floats(*shape):
        if data == "ties":
            return rng.choice([0.0, 0.0, 0.0, 0.5, -0.5, 1.0], shape)
        return rng.uniform(-1, 1, shape).astype(np.float32).astype(np.float64)

    named = {
        "x": floats(n),
        "y": floats(n),
        "z": floats(2 * n)[::-2],
        "m": floats(n, 3),
        "table": floats(n, 7),
        "s": float(floats()),
        "law": Law(float(floats()), floats(n), Spring(float(floats()), 3)),
        "idx": rng.integers(0, n, n, np.int32),
        "order": rng.permutation(n),
        "count": rng.integers(0, 5, n, np.int16),
        "offsets": np.sort(rng.integers(0, n + 1, n + 1)),
        "r": 2,
    }
    if data == "NaN":
        named[rng.choice(["x", "y", "z", "m"])][rng.integers(n)] = np.nan
    if data == "bad index":
        named["idx"][rng.integers(n)] = rng.choice([n, -n - 1])
    return named


FLOAT_PARAMETERS = ("x", "y", "z", "m", "table", "s", "law")
