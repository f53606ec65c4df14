"""One carried scalar over very many trips, in the three places where such a loop can stand."""

import math

from unspool import parallel


def counted(gain, trips):
    v = 0.3
    for _ in range(trips):
        v += 1e-8 * (gain[0] - v * v)
    return v


def open_ended(gain, trips):
    v = 0.3
    clock = 0.0
    while math.sqrt(clock) < math.sqrt(trips):
        v += 1e-8 * (gain[0] - v * v)
        clock += 1.0
    return v


def inside_parallel(gain, trips):
    total = 0.0
    for i in parallel(len(gain)):
        v = 0.3
        for _ in range(trips):
            v += 1e-8 * (gain[i] - v * v)
        total += v
    return total


LONG_LOOPS = {"for": counted, "while": open_ended, "parallel": inside_parallel}
