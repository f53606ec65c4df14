"""Programs that each need a different way of keeping what the reverse sweep reads."""

import math

import numpy as np
from corpus import case
from inputs import M, N, distinct, positive, scalar, signed, trips

from unspool import parallel


@case(args=lambda rng: (signed(rng, M), scalar(rng), 9), wrt=("start", "rate"), tier="core")
def every_step_kept_in_one_array(start, rate, steps):
    """Each step reads one row of the array that it writes, also in an inner loop."""
    n = len(start)
    u = np.zeros((steps + 1, n))
    for i in parallel(n):
        u[0, i] = start[i]
    for t in range(steps):
        for i in parallel(n):
            pull = 0.0
            for j in range(n):
                pull += math.sin(u[t, j] - u[t, i])
            u[t + 1, i] = u[t, i] * (1.0 - 0.1 * rate) + rate * pull / n
    return u[steps, 0] * u[steps - 1, 3] + u[2, 2] ** 2


@case(args=lambda rng: (positive(rng, 5, M, 4), 4), wrt=("u",), tier="core")
def own_writes_read_in_an_inner_loop(u, steps):
    """The replay must write again, and the argument must still end as one call leaves it."""
    for t in range(steps):
        for i in parallel(u.shape[1]):
            for k in range(u.shape[2]):
                u[t + 1, i, k] = math.sin(u[t, i - 1, k] * u[t + 1, i, k - 1])
            for k in range(u.shape[2]):
                u[t + 1, i, 0] += 0.1 * u[t + 1, i, k] ** 2
    return u[steps, 1, 0] * u[steps, 2, 3]


def relaxed(u, rate):
    result = np.empty_like(u)
    for i in parallel(len(u)):
        result[i] = u[i] + rate * math.tanh(u[i - 1] - u[i])
    return result


@case(args=lambda rng: (signed(rng, M), scalar(rng), 23), wrt=("u", "rate"), tier="core")
def fresh_arrays_outlive_several_steps(u, rate, steps):
    """A rerun from a checkpoint makes new arrays, whose gradients must take over from the old."""
    kept = u
    total = 0.0
    for t in range(steps):
        if t % 3 != 0:
            u = relaxed(u, rate)
        if t % 7 == 2:
            kept = u
        total += kept[t % M] * u[1]
    return total + kept[0] * u[2]


@case(args=lambda rng: (signed(rng, 3, M), scalar(rng), 6), wrt=("starts", "rate"), tier="core")
def shots_each_with_their_own_time_loop(starts, rate, steps):
    """A loop that only sums is reversed trip by trip, with a time loop inside each trip."""
    loss = rate
    for shot in range(len(starts)):
        u = np.zeros(starts.shape[1])
        other = np.zeros(starts.shape[1])
        for i in parallel(len(u)):
            u[i] = starts[shot, i]
        for t in range(steps + shot):
            for i in parallel(len(u)):
                other[i] = u[i] + rate * math.sin(u[i - 1] * u[i])
            u, other = other, u
            u[t] += 0.1 * rate
            for r in range(shot + 1):
                loss += (u[2 * r] - 0.1 * t) ** 2
    return 0.5 * loss - rate


@case(args=lambda rng: (positive(rng, M), positive(rng, M), 7), wrt=("x", "w"), tier="core")
def input_of_a_loop_overwritten_after_it(x, w, steps):
    """A rerun needs the array that the loop only read, and must not add to a tally twice."""
    tally = np.zeros(3)
    v = 0.3
    for t in range(steps):
        v = math.sin(v * w[t] + x[t])
        tally[t % 3] += v * v
    for i in parallel(len(w)):
        w[i] = w[i] * v
    x[0] = tally[0] * tally[1]
    return x[0] * w[2] + tally[2] ** 2


@case(args=lambda rng: (positive(rng, M), 4), wrt=("x",), tier="core")
def serial_sweeps_in_place(x, sweeps):
    """Nested host loops that overwrite what they read."""
    for _ in range(sweeps):
        for i in range(len(x)):
            x[i] = 0.5 * x[i] + 0.4 * math.cos(x[i - 1] * x[i])
    return x[0] * x[-1]


@case(args=lambda rng: (positive(rng, N), trips(rng, most=9)), wrt=("x",), tier="core")
def sums_that_are_also_read(x, count):
    """A running sum that the loop reads is no plain sum, nor is one that restarts."""
    total = 0.0
    for i in parallel(len(x)):
        seen = x[i]
        restarted = 0.0
        for k in range(count[i]):
            total += seen * x[k]
            seen += x[k] * x[i]
            restarted = x[k] if k == 3 else restarted + x[k] ** 2
        total += restarted - seen
    return total


@case(args=lambda rng: (distinct(rng, 5, 7), 4), wrt=("u",), tier="core")
def minimum_sets_each_time_step(u, steps):
    """The iteration that wins a two-dimensional minimum changes from step to step."""
    total = 0.0
    for _ in range(steps):
        dt = 10.0
        for i, j in parallel(u.shape):
            dt = min(dt, 1.0 / u[i, j])
        for i, j in parallel(u.shape):
            u[i, j] = 1.0 + 0.5 * math.sin(3.0 * dt * u[i, j])
        total += dt * dt
    return total


@case(args=lambda rng: (positive(rng, M), 3), wrt=("x",), tier="core")
def red_black_sweeps(x, sweeps):
    """Iterations overwrite their own element and read their neighbours' in the same array."""
    for sweep in range(2 * sweeps):
        for half in parallel((len(x) - 2) // 2):
            i = 1 + 2 * half + sweep % 2
            x[i] = 0.5 * x[i] + 0.4 * x[i - 1] * math.cos(x[i + 1])
    total = 0.0
    for i in parallel(len(x)):
        total += x[i] ** 2
    return total


@case(args=lambda rng: (positive(rng, M), trips(rng, M, 9), 5), wrt=("x",), tier="full")
def local_array_through_nested_long_loops(x, count, width):
    """A local array of runtime size is the state of loops at two depths."""
    total = 0.0
    for i in parallel(len(x)):
        for outer in range(count[i] // 3):
            cells = np.zeros(width)
            for k in range(width):
                cells[k] = x[i - k] + 0.1 * outer
            for t in range(count[i]):
                for k in range(width):
                    cells[k] = math.sin(cells[k] * cells[k - 1] + x[t])
            total += cells[outer] * cells[-1]
    return total * total
