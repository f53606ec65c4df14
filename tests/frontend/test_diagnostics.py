"""A mistake gets an error with the user's line, the user's names and a way out."""

import inspect
import math
import re

import numpy as np
import pytest
from support.diagnostics import Refusal
from support.tracing import assert_matches_python, run

from unspool import CompileError, parallel

MISTAKES, LEGAL = [], []


def raises(kind, *terms, hint=None):
    """The error must show the terms, and each line that is marked `# here`."""
    refusal = Refusal(kind, *terms, hint=hint)
    return lambda function: MISTAKES.append(pytest.param(function, refusal, id=function.__name__))


@raises(CompileError, "`out[0]`", hint="`+=`")
def store_to_one_element(x, out, idx, n):
    for i in parallel(n):
        out[0] = x[i]  # here


@raises(CompileError, "`out`", hint="`+=`")
def store_ignores_one_index_of_a_grid(x, out, idx, n):
    for i, j in parallel((n, n)):
        out[idx[i]] = x[j]  # here


@raises(CompileError, "`out[0]`", hint="`+=`")
def store_goes_to_one_of_two_shared_arrays(x, out, idx, n):
    for i in parallel(n):
        target = out if n > 2 else x
        target[0] = i  # here


@raises(CompileError, "`x`", hint="`range`")
def read_of_a_neighbour(x, out, idx, n):
    for i in parallel(1, n):
        before = x[i - 1]  # here
        x[i] = before * x[i]  # here


@raises(CompileError, "`x`", hint="`range`")
def read_of_a_neighbour_through_views(x, out, idx, n):
    behind, ahead = x[:-1], x[1:]
    for i in parallel(n - 1):
        ahead[i] = behind[i]  # here


@raises(CompileError, "`x`", hint="`range`")
def read_of_all_elements_in_an_inner_loop(x, out, idx, n):
    for i in parallel(n):
        pull = 0.0
        for j in range(n):
            pull += x[j]  # here
        x[i] = pull  # here


@raises(CompileError, "`x`", hint="`range`")
def read_of_a_periodic_neighbour(x, out, idx, n):
    for i in parallel(n):
        x[i] = x[(i + 1) % len(x)]  # here


@raises(CompileError, "`x`", hint="`range`")
def normalising_by_an_element(x, out, idx, n):
    for i in parallel(n):
        x[i] /= x[0]  # here


@raises(CompileError, "`total`", hint="`total += v`")
def reduction_is_read(x, out, idx, n):
    total = 0.0
    for i in parallel(n):
        total += x[i] * total  # here
    return total


@raises(CompileError, "`total`", hint=["`total += v`", "`total = max(total, v)`"])
def update_is_no_reduction(x, out, idx, n):
    total = 1.0
    for i in parallel(n):
        total *= x[i]  # here
    return total


@raises(CompileError, "`total`", hint=["`total += v`", "`total = max(total, v)`"])
def reductions_are_mixed(x, out, idx, n):
    total = 0.0
    for i in parallel(n):
        if x[i] > 1.0:  # here
            total += x[i]
        else:
            total = max(total, x[i])
    return total


@raises(CompileError, "`force`", hint="`force += v`")
def array_is_rebound_by_iterations(x, out, idx, n):
    force = np.zeros(2)
    for i in parallel(n):
        force = force + x[i]  # here
    return force


@raises(CompileError, "`idx`", hint="`range`")
def sum_is_read_by_a_neighbour(x, out, idx, n):
    for i in parallel(n):
        out[i] = idx[i - 1]  # here
        idx[i] += 1  # here


@raises(CompileError, "`return`", hint="`continue`")
def return_from_a_parallel_loop(x, out, idx, n):
    for i in parallel(n):
        for _ in range(2):
            return x[i]  # here


@raises(CompileError, "`break`", hint="`continue`")
def break_from_a_parallel_loop(x, out, idx, n):
    for i in parallel(n):
        if x[i] > 1.5:
            break  # here


@raises(CompileError, "`last`", hint=["`+=`", "`range`"])
def private_variable_outlives_its_loop(x, out, idx, n):
    last = 0.0
    for i in parallel(n):  # here
        last = x[i]
    return last  # here


@raises(CompileError, "`i`", hint=["`+=`", "`range`"])
def index_outlives_its_loop(x, out, idx, n):
    for i in parallel(n):  # here
        out[i] = 1.0
    return i  # here


@raises(UnboundLocalError, "`last`", "parallel", hint="`last`")
def value_would_come_from_another_iteration(x, out, idx, n):
    last = 0.0
    for i in parallel(n):
        if i % 2:
            last = x[i]
        out[i] = last  # here


@raises(CompileError, "`tmp[0]`", hint="`tmp`")
def scratch_is_shared(x, out, idx, n):
    tmp = np.zeros(3)
    for i in parallel(n):
        tmp[0] = x[i]  # here
        out[i] = tmp[0] ** 2


@raises(IndexError, 5, 0, "`x`", 5)
def index_past_the_end(x, out, idx, n):
    for i in parallel(n):
        out[i] = x[i + 1]  # here


@raises(IndexError, 2, 1, "`m`", 2)
def one_axis_is_out_of_range(x, out, idx, n):
    m = np.zeros((4, 2))
    m[0, 2] = x[0]  # here


@raises(IndexError, 2, 0, "`window`", 2)
def index_is_in_the_base_but_not_in_the_view(x, out, idx, n):
    window = x[1:3]
    return window[2]  # here


@raises(CompileError, "`x`", "float", hint=["`//`", "`int(...)`"])
def float_index(x, out, idx, n):
    return x[n / 2]  # here


@raises(ValueError, "range()", 3)
def zero_stride(x, out, idx, n):
    for k in range(0, n, idx[0]):  # here
        out[k] = 1.0


@raises(UnboundLocalError, "'y'")
def assigned_on_one_path(x, out, idx, n):
    if x[0] < 0.0:
        y = x[0]
    return y  # here


@raises(CompileError, "`negative`", hint="`return None`")
def path_without_a_return(x, out, idx, n):
    def negative(x):
        if x[0] < 0.0:
            return x[0]

    return negative(x) + 1.0  # here


@raises(TypeError, "None", hint="`is not None`")
def none_is_used_as_a_number(x, out, idx, n):
    found = x[0] if n > 9 else None
    return found + 1.0  # here


@raises(CompileError, "`y`", hint="`np.zeros`")
def kinds_meet(x, out, idx, n):
    y = x[0]  # here
    if n > 2:
        y = x  # here
    return y  # here


@raises(TypeError, "`x`", 1, "`x`", 2)
def argument_has_too_few_axes(x, out, idx, n):
    return x[0, 1]  # here


@raises(TypeError, "`x`", 1, 2)
def shape_is_unpacked_into_too_many(x, out, idx, n):
    rows, columns = x.shape  # here
    return rows * columns


@raises(TypeError, "`x`", 1, "`x[0]`")
def element_is_indexed(x, out, idx, n):
    return x[0][1]  # here


@raises(TypeError, "`x`", "`total`", hint="`np.zeros`")
def array_is_added_to_a_reduction(x, out, idx, n):
    total = 0.0
    for _ in parallel(n):
        total = max(total, x)  # here


@raises(TypeError, "`x`", 1, hint="NumPy")
def array_expression_is_used_as_a_number(x, out, idx, n):
    return math.tanh(2.0 * x)  # here


@raises(TypeError, "`x`", hint=["`.any()`", "`.all()`"])
def array_expression_is_used_as_a_condition(x, out, idx, n):
    return 1.0 if x > 0 else 0.0  # here


@raises(TypeError, "`n`", "int")
def number_is_written_to(x, out, idx, n):
    n[0] = 1.0  # here


@raises(TypeError, "`n`", "int")
def number_is_indexed(x, out, idx, n):
    return n[0]  # here


@raises(TypeError, "`x`", 1, "`x.shape`")
def length_of_a_missing_axis(x, out, idx, n):
    return x.shape[1]  # here


@raises(TypeError, "`x`", 1, 1, 1)
def sum_along_a_missing_axis(x, out, idx, n):
    return x.sum(axis=1)  # here


@raises(TypeError, "`n`", "int", "`@`", hint="`*`")
def product_with_a_number(x, out, idx, n):
    return x @ n  # here


@raises(CompileError, "bool", hint="`|=`")
def flags_are_added_to(x, out, idx, n):
    seen = np.zeros(n, np.bool_)
    for i in parallel(n):
        seen[idx[i]] += x[i] > 0  # here
    return seen


@raises(ValueError, 5, 3)
def row_is_unpacked_into_too_few(x, out, idx, n):
    a, b, c = x  # here
    return a + b + c


@raises(CompileError, "`id`")
def unknown_function(x, out, idx, n):
    def smallest(values):
        return id(values)[0]  # here

    return smallest(x)  # here


@raises(CompileError, "`np.genfromtxt`")
def unknown_function_of_numpy(x, out, idx, n):
    return np.genfromtxt(x)  # here


@raises(CompileError, "`try`")
def exceptions_are_caught(x, out, idx, n):
    try:  # here
        return math.log(x[0])
    except ValueError:
        return 0.0


@raises(CompileError, "`LEGAL`")
def global_is_assigned(x, out, idx, n):
    global LEGAL
    LEGAL = n  # here


def arguments():
    return np.linspace(0.5, 2.0, 5), np.zeros(5), np.array([0, 3, 1, 4, 2]), 5


@pytest.mark.parametrize(("function", "refusal"), MISTAKES)
def test_a_mistake_is_explained(function, refusal):
    with refusal as caught:
        run(function, *arguments())
    message = str(caught.value)
    lines, first = inspect.getsourcelines(function)
    marked = {first + n for n, line in enumerate(lines) if line.endswith("# here\n")}
    assert marked <= set(map(int, re.findall(rf'"{re.escape(__file__)}", line (\d+)', message)))


@LEGAL.append
def scatter_without_repeats(x, out, idx, n):
    for i in parallel(n):
        out[idx[i]] = x[i]


@LEGAL.append
def an_iteration_adds_to_its_own_flags(x, out, idx, n):
    for i in parallel(n):
        seen = np.zeros(n, np.bool_)
        seen[idx[i]] += x[i] > 0
        out[i] = seen.sum()


@LEGAL.append
def one_iteration_is_singled_out(x, out, idx, n):
    for i, j in parallel((n, n)):
        if j == 1:
            out[i] = x[j]


@LEGAL.append
def odd_elements_come_from_even_ones(x, out, idx, n):
    for i in parallel(1, n - 1, 2):
        x[i] = x[i - 1] + x[i + 1]
    for i in parallel(1, n):
        x[i] += x[0]


@LEGAL.append
def halves_are_apart(x, out, idx, n):
    for i in parallel(2):
        x[i] = x[i + 2]
    for i, j in parallel((n // 2, n // 2)):
        out[2 * i + j] = x[i]
    for i in parallel(1):
        out[0] = x[i]


@LEGAL.append
def inner_loops_avoid_what_is_written(x, out, idx, n):
    for i in parallel(2):
        for j in range(n):
            if j > 1:
                out[i] += x[j]
        x[i] = out[i]
    m = np.ones((n, n))
    for i in parallel(n):
        for j in range(n):
            for k in range(j):
                out[i] += m[j, k]
        m[i, i] = out[i]


@LEGAL.append
def kinds_differ_only_where_dead(x, out, idx, n):
    y = x
    if n > 2:
        y = x[0]
        out[0] = y
    for k in range(n):
        y = (k, k)
        out[k] += y[0]


@pytest.mark.parametrize("function", LEGAL)
def test_a_program_that_only_resembles_a_mistake_compiles(function):
    assert_matches_python(function, *arguments())
