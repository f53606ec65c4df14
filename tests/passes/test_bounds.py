"""Checks go only where they cannot fail, and errors stay what they were."""

import numpy as np
import pytest
from support.optimizer import Optimized, count, loops, numbers

from unspool import parallel
from unspool.analysis.ranges import Ranges
from unspool.backends.interpreter import Interpreter
from unspool.ir import nodes, ops
from unspool.ir.types import I64


def neighbours(x):
    total = 0.0
    for i in parallel(1, len(x) - 1):
        total += x[i - 1] * x[i + 1]
    return total


def guarded(x):
    total = 0.0
    for i in parallel(len(x)):
        for d in range(-20, 21):
            if 0 <= i + d < len(x):
                total += x[i + d] * x[i]
    return total


def clamped(x):
    total = 0.0
    for i in parallel(len(x)):
        for j in range(max(i - 2, 0), min(i + 3, len(x))):
            total += x[j] * x[min(i + 1, len(x) - 1)]
    return total


def triangle(x):
    total = 0.0
    for i in range(len(x)):
        for j in range(i):
            total += x[i - j] * x[j]
    return total


def pairs(x):
    total = 0.0
    for i in parallel(len(x) // 2):
        total += x[2 * i] * x[2 * i + 1]
    return total


def edges(x):
    total = 0.0
    for i in parallel(len(x)):
        if i == 0 or i == len(x) - 1:
            continue
        total += x[i - 1] * x[i + 1]
    return total


def periodic(x):
    n = len(x)
    total = 0.0
    for i in parallel(n):
        total += x[(i + 1) % n] * x[(i - 1) % n] + x[i - 1] * x[(i + n - 1) % n]
    return total


def by_hand(x):
    total = 0.0
    i = 0
    for _ in range(len(x)):
        total += x[i] * x[i]
        i += 1
    return total + i


@pytest.mark.parametrize(
    "f", [neighbours, guarded, clamped, triangle, pairs, edges, periodic, by_hand]
)
def test_indices_that_are_always_in_range_are_not_checked(f):
    program = Optimized(f, numbers(7))
    assert count(nodes.Index, program.exact) == count(ops.mod, program.exact) == 0
    for length in range(4):
        program.check(numbers(length))


def window(x, y, start, radius):
    total = 0.0
    for i in parallel(start, len(y) - radius):
        for d in range(-radius, radius + 1):
            total += x[i + d] * y[i]
    return total


def test_the_optimistic_variant_checks_only_on_entry():
    program = Optimized(window, numbers(9), numbers(9), 2, 2)
    assert count(nodes.Index | nodes.Check, loops(program.gradient)) == 0
    assert program.check(numbers(12), numbers(9), 3, 1)


@pytest.mark.parametrize(
    ("length", "start", "radius"),
    [(8, 2, 2), (9, 1, 2), (9, -12, 1), (0, 0, 0), (9, 2**62, 2**62), (9, 2**63 - 1, 2**63 - 1)],
)
def test_the_optimistic_variant_declines_what_would_wrap_or_fail(length, start, radius):
    program = Optimized(window, numbers(9), numbers(9), 2, 2)
    assert not program.check(numbers(length), numbers(9), start, radius)


def test_a_larger_array_does_not_set_the_length_of_a_smaller_one():
    def padded(big, small):
        total = 0.0
        for i in parallel(len(big) - 2):
            total += big[i + 1] * small[i]
        return total

    assert Optimized(padded, numbers(9), numbers(7)).check(numbers(9), numbers(7))


def test_indices_from_data_stay_checked():
    def gather(x, places):
        total = 0.0
        for i in parallel(len(places)):
            total += x[places[i]] ** 2
        return total

    program = Optimized(gather, numbers(5), np.array([0, 4, -5], np.int8))
    for bad in (5, -6):
        assert program.check(numbers(5), np.array([0, bad], np.int8))


def test_the_first_error_of_a_serial_loop_stays_the_first():
    def two_checks(x, y, places, k, n):
        total = 0.0
        for i in range(n):
            total += x[places[i]] + y[k] // 1 + 7 // k
        return total

    program = Optimized(two_checks, numbers(5), numbers(5), np.arange(5), 1, 5)
    for first, k, n in [(9, 9, 3), (0, 9, 3), (0, 0, 3), (9, 0, 3), (9, 9, 0), (0, -1, 6)]:
        program.check(numbers(5), numbers(5), np.array([first, 1, 9, 2, 2]), k, n)


def test_swapped_buffers_and_slices_need_neither_checks_nor_a_stretched_version():
    def leapfrog(a, b, c, steps):
        for _ in range(steps):
            b[1:-1] += c[1:-1] * (a[2:] - a[:-2])
            for i in parallel(len(a)):
                b[i] *= 0.5
            a, b = b, a
        return a[1]

    program = Optimized(leapfrog, numbers(7), numbers(7, seed=1), numbers(7, seed=2), 3)
    assert count(nodes.Index | nodes.Check | nodes.If, loops(program.value)) == 0
    assert not program.check(numbers(7), numbers(7), numbers(3), 3)
    assert not program.check(numbers(7), numbers(6), numbers(7), 3)


@pytest.mark.parametrize("f", [guarded, clamped, triangle, pairs, periodic])
def test_every_integer_stays_within_its_interval(f):
    function = Optimized(f, numbers(7)).raw
    ranges = Ranges()
    bounds = {
        (op, value): ranges.interval(value)
        for op in ranges.walk(function)
        for value in op.operands
        if value.type is I64
    }

    class Watcher(Interpreter):
        def execute(self, op, operands):
            for value, number in zip(op.operands, operands, strict=True):
                if value.type is I64:
                    assert bounds[op, value].low <= number <= bounds[op, value].high
            return super().execute(op, operands)

    Watcher().block(function.body, [numbers(7)])


def test_a_length_from_an_earlier_trip_is_not_taken_for_this_trips():
    def resized(x, sizes):
        u = x.copy()
        total = 0.0
        for k in range(len(sizes)):
            size = sizes[k]
            if k == 1:
                assert len(x) == size
                total += len(u) * x[0]
            u = np.ones(size)
        return total

    Optimized(resized, numbers(5), np.array([7, 5]))
