"""Elements move into values, and out of loops, only where nothing else can reach them."""

import math

import numpy as np
import pytest
from support.optimizer import Optimized, assert_alike, count, loops, numbers, outcome
from support.tracing import traced

import unspool
from unspool import parallel, passes
from unspool.ir import nodes, ops


def test_invariant_work_leaves_the_loop_and_an_empty_loop_reads_nothing():
    def scaled(x, w, k):
        total = 1.0
        for i in range(len(x)):
            total *= x[i] + math.exp(w[k])
        return total

    program = Optimized(scaled, numbers(5), numbers(3), -1)
    (loop,) = loops(program.exact)
    assert count(ops.exp, [loop]) == 0 and count(nodes.Load, [loop]) == 1
    program.check(numbers(0), numbers(0), 4)
    program.check(numbers(2), numbers(3), 3)


def test_a_load_stays_in_a_loop_that_may_write_it():
    def feedback(x, places):
        total = 0.0
        for i in range(len(places)):
            total += x[0] ** 2
            x[places[i]] = total
        return total

    Optimized(feedback, numbers(3), np.array([1, 0, 2, 0, 1]))


def test_loads_are_not_reused_across_a_write_through_another_name():
    def chosen(x, flag):
        a, b = x.copy(), x.copy()
        c = a if flag > 0 else b
        flat = a.reshape(-1)
        before = a[0, 1]
        c[0, 1] = before * 3.0
        middle = a[0, 1]
        flat[1] = middle * middle
        return before + middle + a[0, 1] + b[0, 1]

    Optimized(chosen, numbers(5, 6), 1).check(numbers(5, 6), 0)


def test_an_element_updated_in_a_loop_becomes_a_carried_value():
    def decay(x, w):
        total = 0.0
        for i in parallel(len(x)):
            for k in range(len(w)):
                x[i] *= w[k]
                if w[k] > 1.0:
                    x[i] += 0.25
            total += x[i]
        return total

    program = Optimized(decay, numbers(5), numbers(6))
    for variant in (program.exact, program.optimistic):
        assert count(nodes.Write, loops(variant, nodes.Loop)) == 0
    program.check(numbers(5), numbers(0))


def test_an_element_stays_in_memory_if_another_index_may_be_the_same():
    def overlap(x, i, j, n):
        for _ in range(n):
            x[i] = x[i] * 0.5 + x[j]
            x[j] += x[0]
        return x[i] * x[j]

    program = Optimized(overlap, numbers(5), 1, 1, 3)
    for i, j in [(0, 1), (1, 0), (2, -3), (2, 3)]:
        program.check(numbers(5), i, j, 3)


def test_an_iteration_does_not_write_back_an_element_that_is_not_its_own():
    def one_writer(x, out, n):
        for i in parallel(len(x)):
            for _ in range(n):
                if i == 2:
                    out[0] = out[0] * x[i]
        return out[0]

    program = Optimized(one_writer, numbers(5), numbers(1), 3)
    assert count(nodes.Store, loops(program.optimistic, nodes.Loop)) == 1


def test_additions_to_one_element_become_a_reduction():
    def moments(x, sums):
        for i in parallel(len(x)):
            sums[0] += x[i]
            if x[i] > 1.0:
                sums[1] += x[i] * sums[2]
        return sums[0] * sums[1]

    def affine(x, w):
        total = 0.0
        for i in parallel(len(x)):
            total += math.sin(w[0] * x[i] + w[1])
        return total

    program = Optimized(affine, numbers(6), numbers(2))
    kernels = loops(program.gradient, nodes.Parallel)
    assert max(len(kernel.reductions) for kernel in kernels) == 3
    program.check(numbers(0), numbers(0))
    Optimized(moments, numbers(6), numbers(3)).check(numbers(0), numbers(0))


def test_a_small_local_array_needs_no_memory():
    def rotate(x, n):
        total = 0.0
        for i in parallel(len(x)):
            v = np.zeros(3)
            for a in range(3):
                for b in range(a + 1):
                    v[a] += x[i] * (b + 1)
            for _ in range(n):
                if v[0] < 2.0:
                    v[0], v[1] = v[1] * 0.5, v[0] + v[2]
            total += v[0] * v[1]
        return total

    program = Optimized(rotate, numbers(5), 3)
    assert count(nodes.Alloc, program.exact) == 0


def test_writes_merge_only_if_nothing_reads_between_them():
    def rewrite(x, y, i, j):
        y[i] = x[0]
        y[i] += x[1]
        seen = y[j]
        y[i] = x[2]
        y[j] += seen
        y[i] = y[i] * x[3]
        return y[i] + seen

    Optimized(rewrite, numbers(5), numbers(5), 1, 1).check(numbers(5), numbers(5), 1, 2)


def test_zeros_are_skipped_only_where_loops_write_every_element():
    def swept(x, n):
        rows, columns = x.shape
        whole, short, stopped, again = (np.zeros((columns, rows)) for _ in range(4))
        for i in parallel(rows):
            carried = 0.0
            for j in range(columns):
                carried = math.sin(carried + x[i, j])
                whole[j, i] += carried
            for j in range(n):
                carried = math.sin(carried)
                short[j, i] += carried
            for j in range(columns):
                stopped[j, i] += carried
                if x[i, j] > 1:
                    break
            for _ in range(n):
                for j in range(columns):
                    again[j, i] += carried
        return whole, short, stopped, again

    def zeroed(function):
        return [alloc.zeroed for alloc in loops(function, nodes.Alloc)]

    raw = traced(swept, numbers(5, 6), 2)[0].function
    finished = passes.finish(passes.optimize(raw))
    assert zeroed(finished) == [False, True, True, True]
    for given in ([numbers(5, 6), 2], [numbers(3, 2), 0], [numbers(2, 0), 0]):
        assert_alike(outcome(finished, given), outcome(passes.legalize_kernels(raw), given), 1e-12)


def test_the_gradient_of_a_product_needs_no_zeros_unless_it_is_of_a_part():
    def products(a, b, c):
        return np.sum(np.sin(a @ b.T)) + np.sum(np.sin(c[1:] @ b.T))

    program = Optimized(products, numbers(7, 8), numbers(9, 8), numbers(7, 8))
    zeroed = {alloc.result.name: alloc.zeroed for alloc in loops(program.gradient, nodes.Alloc)}
    assert zeroed["c"] and not zeroed["a"]
    program.check(numbers(7, 8), numbers(0, 8), numbers(1, 8))


def test_a_fully_written_gradient_is_not_zeroed_first():
    def squares(x):
        return np.sum(np.sin(x))

    program = Optimized(squares, numbers(6))
    assert not any(alloc.zeroed for alloc in loops(program.gradient, nodes.Alloc))


@pytest.mark.parametrize("steps", [0, 1, 3])
def test_the_derivative_is_stopped_where_the_user_stops_it(steps):
    def stopped(x, steps):
        y = x.copy()
        for _ in range(steps):
            y[0] = unspool.stop_gradient(y[0]) * y[1] + y[0]
        return y[0]

    Optimized(stopped, numbers(5), steps)


@pytest.mark.parametrize("width", [0, 5, 258])
def test_a_row_that_is_read_many_times_is_staged(width):
    def distances(points, centres):
        total = 0.0
        for p in parallel(len(points)):
            nearest = 1e9
            for k in range(len(centres)):
                square = 0.0
                for a in range(points.shape[1]):
                    square += (points[p, a] - centres[k, a]) ** 2
                nearest = min(nearest, square)
            total += nearest
        return total

    program = Optimized(distances, numbers(2, 20), numbers(2, 20, seed=1))
    assert count(nodes.Alloc, loops(program.value, nodes.Parallel)) == 1
    program.check(numbers(2, width), numbers(2, width, seed=1))


def same_product(a, b):
    return np.sum(np.sin(a @ b) * (a @ b).T)


def product_of_a_changed_factor(a, b):
    first = a @ b
    a[0, 0] = 3.0
    return np.sum(np.sin(first) * (a @ b).T)


def changed_product(a, b):
    first, second = a @ b, a @ b
    second[0, 0] = 3.0
    return np.sum(np.sin(first) * second.T)


@pytest.mark.parametrize("function", [same_product, product_of_a_changed_factor, changed_product])
def test_a_repeated_array_operation_takes_the_first_result(function):
    program = Optimized(function, numbers(7, 7), numbers(7, 7, seed=1))
    assert count(nodes.ArrayOp, program.exact) == (1 if function is same_product else 2)


@pytest.mark.parametrize("columns", [2, 3])
def test_rows_that_are_written_whole_need_no_zeros(columns):
    def rows(x):
        out = np.zeros((len(x), 3))
        for i in parallel(len(x)):
            for k in range(columns):
                out[i, k] += x[i] * k
                out[i, 0] += 1.0
        return out

    program = Optimized(rows, numbers(9))
    assert [op.zeroed for op in loops(program.value, nodes.Alloc)] == [columns < 3]
