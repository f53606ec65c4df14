"""The functions that the tests of both frameworks put through their bridge."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from unspool import parallel


@dataclass
class Law:
    gain: Any
    weights: Any
    power: int


def roughness(x, gain, radius):
    loss = 0.0
    for i in parallel(radius, len(x) - radius):
        local = 0.0
        for d in range(-radius, radius + 1):
            local += math.tanh(gain * (x[i + d] - x[i]))
        loss += local * local
    return loss


def steps(x, law):
    """An array whose length depends on the argument's, in a struct with a count."""
    out = np.zeros(len(x) - 1)
    for i in parallel(len(out)):
        out[i] = law.gain * law.weights[i] * (x[i + 1] - x[i]) ** law.power
    return Law(len(out), out, law.power)


def fill(x, out):
    for i in parallel(len(x)):
        out[i] = x[i] * x[i] + 2.0 * out[i]
    return out


def relax(x, count):
    now, new = x.copy(), np.zeros_like(x)
    for _ in range(count):
        for i in parallel(len(x)):
            new[i] = now[i] + 0.01 * math.sin(now[i])
        now, new = new, now
    return now


def gather(x, idx):
    total = 0.0
    for i in parallel(len(idx)):
        total += x[idx[i]]
    return total
