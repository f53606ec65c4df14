"""Arrays whose size differs between the iterations of a parallel loop."""

import numpy as np
import pytest
from support.tracing import Programs, assert_matches_python, traced

import unspool
from unspool import parallel, passes
from unspool.backends.interpreter import interpret
from unspool.ir import build, nodes
from unspool.ir.traverse import Rewriter

X, STARTS = np.linspace(0.1, 1.9, 70), np.array([0, 2, 2, 7, 9])

short, program = Programs(), Programs()


@short
def rows(x, starts):
    total = 0.0
    for i in parallel(len(starts) - 1):
        w = np.zeros(starts[i + 1] - starts[i])
        w += np.exp(x[starts[i] : starts[i + 1]])
        total += w @ w
    return total


@short
def neighbouring_cells(x, starts):
    total = 0.0
    for i in parallel(0, len(x), 9):
        cell = (np.array([x[i], 1.0]) * 2).astype(int)
        for k in range(max(cell[0] - 1, 0), min(cell[0] + 2, len(starts) - 1)):
            gap = x[starts[k] : starts[k + 1]] - x[i]
            total += gap @ gap
    return total


@short
def masked_windows(x, starts):
    total = 0.0
    for i in parallel(len(starts) - 1):
        row = x[starts[i] : starts[i + 1]]
        total += np.sort(row[row > 0.12]).sum()
        j = i - 3
        while j < 3:
            w = np.sin(x[j : j + len(starts)])
            total += w @ w
            j += 2
    return total


@program
def bounds_are_written_through_an_alias(x, starts):
    total, ends, seen = 0.0, starts.copy(), starts
    for k in range(starts[1]):
        for i in parallel(len(starts)):
            ends[i] = 20 * k + i
            w = np.sin(x[: seen[i]])
            total += w @ w
        seen = ends
    return total


@program
def bounds_are_in_a_vector_that_changes(x, starts):
    total = 0.0
    for i in parallel(len(starts)):
        ends = np.array([0, starts[i]])
        for _ in range(i):
            w = np.sin(x[ends[0] : ends[1]])
            total += w @ w
            ends[1] += 9
    return total


@program
def inner_loop_is_too_long_to_follow(x, starts):
    total = 0.0
    for i in parallel(2):
        for j in range(10**15):
            w = np.sin(x[i:j])
            total += w @ w
            if j > 12:
                break
    return total


@program
def size_is_written_by_the_iteration(x, starts):
    total, sizes = 0.0, starts.copy()
    for i in parallel(len(starts)):
        sizes[i] += 1
        total += np.cumsum(np.full(sizes[i], x[i]))[-1]
    return total


@pytest.mark.parametrize("function", short.all + program.all)
def test_value_and_gradient(function):
    assert_matches_python(function, X, STARTS)
    slope = (function(X + 1e-6, STARTS) - function(X - 1e-6, STARTS)) / 2e-6
    gradient = unspool.grad(function, device="interpreter")(X, STARTS)
    assert gradient.sum() == pytest.approx(slope, rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("function", short.all)
def test_an_iteration_has_room_only_for_the_longest_row(function):
    class Rationed(Rewriter):
        def rewrite(self, op):
            if isinstance(op, nodes.Alloc):
                build.check(self[op.operands[0]] <= 5, nodes.Failure(MemoryError, "too much room"))
            return self.copy(op)

    found, leaves = traced(function, X, STARTS)
    interpret(Rationed().function(passes.legalize_kernels(found.function)), leaves)
