"""Recursion to a depth that is known only at run time."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
from support.diagnostics import Diagnostic, Refusal, code_in
from support.tracing import Programs, assert_matches_python, run, traced

import unspool
from unspool import CompileError, parallel
from unspool.frontend.procedures import recursion
from unspool.ir.traverse import callees
from unspool.ir.types import F32

program = Programs()
X = np.random.default_rng(0).standard_normal(9)
DECAY, SKY, TABLE = 0.5, np.array([0.2, 0.4, 0.9]), np.linspace(1.0, 2.0, 50)


def called(function, *args):
    return [callee.name for callee in callees(traced(function, *args)[0].function.body.ops)]


def power(v, k):
    return 1 if k == 0 else v * power(v, k - 1)


def fib(k):
    return k if k < 2 else fib(k - 1) + fib(k - 2)


@program
def an_int_result_becomes_a_float(x, n):
    return power(x[0], n)


@program
def the_function_itself(x, n):
    return x[0] if n == 0 else np.sin(the_function_itself(x, n - 1)) + x[n]


def up(v, k):
    return v if k <= 0 else down(np.cos(v), k - 1) * DECAY


def down(v, k):
    if k % 3 == 2:
        return down(v * v, k - 1)
    return TABLE[k] * up(v + 1.0, k - 1)


@program
def mutual_with_globals(x, n):
    return up(x[1], n), down(x[2], n)


def pairwise_sum(x):
    if len(x) <= 1:
        return x[0] if len(x) else 0.0
    return pairwise_sum(x[: len(x) // 2]) + pairwise_sum(x[len(x) // 2 :])


def horner(x, t):
    return 0.0 if len(x) == 0 else x[0] + t * horner(x[1:], t)


@program
def views(x, n):
    return pairwise_sum(x[:n] ** 2), horner(x[::-1], x[n])


def quicksort(a):
    if len(a) > 1:
        split = 0
        for k in range(len(a) - 1):
            if a[k] < a[-1]:
                a[k], a[split] = a[split], a[k]
                split += 1
        a[-1], a[split] = a[split], a[-1]
        quicksort(a[:split])
        quicksort(a[split + 1 :])


@program
def sorts_in_place(x, n):
    y = x * x
    quicksort(y[n:])
    return y * np.arange(9)


def merge_sort(a):
    if len(a) <= 1:
        return a
    left, right = merge_sort(a[: len(a) // 2]), merge_sort(a[len(a) // 2 :])
    out, i, j = np.empty(len(a)), 0, 0
    for k in range(len(a)):
        if j == len(right) or (i < len(left) and left[i] <= right[j]):
            out[k], i = left[i], i + 1
        else:
            out[k], j = right[j], j + 1
    return out


@program
def returns_new_arrays(x, n):
    return merge_sort(x[n:]) ** 3


def bounce(origin, direction, depth):
    if depth == 0 or direction[2] > 0.9:
        return SKY
    hit = origin + direction * 0.5
    normal = hit / np.sqrt(hit @ hit)
    reflected = direction - 2.0 * (direction @ normal) * normal
    return 0.1 * normal + DECAY * bounce(hit, reflected, depth - 1)


@program
def small_vectors_in_a_parallel_loop(x, n):
    image = np.zeros((7, 3))
    for i in parallel(7):
        image[i] = bounce(
            np.array([x[i], 1.0, 0.0]), np.array([0.3, x[i + 1], x[i + 2]]), n + i % 2
        )
    return image


def simpson(f, a, b, tolerance, depth=0):
    middle = (a + b) / 2
    coarse, fine = (b - a) * (f(a) + f(b)) / 2, (b - a) * (f(a) + 4 * f(middle) + f(b)) / 6
    if abs(fine - coarse) < tolerance or depth > 40:
        return fine, depth
    left, right = (
        simpson(f, a, middle, tolerance, depth + 1),
        simpson(f, middle, b, tolerance, depth + 1),
    )
    return left[0] + right[0], max(left[1], right[1])


@program
def adaptive_quadrature(x, n):
    return simpson(lambda t: np.sin(x[0] * t * t) + x[n], 0, 3.0, 1e-2)


def v_cycle(u, f):
    for _ in range(2):
        u[1:-1] = 0.5 * (u[2:] + u[:-2] + f[1:-1])
    if len(u) > 3:
        residual = np.zeros(len(u))
        residual[1:-1] = f[1:-1] - 2 * u[1:-1] + u[2:] + u[:-2]
        error = v_cycle(np.zeros(len(u) // 2 + 1), 4 * residual[::2])
        u[::2] += error
        u[1::2] += 0.5 * (error[1:] + error[:-1])
    return u


@program
def multigrid(x, n):
    return v_cycle(np.zeros(len(x)), x * n)


class Hit(NamedTuple):
    distance: float
    index: int


@dataclass
class Tree:
    """A heap of keys, in which node k has the children 2k + 1 and 2k + 2."""

    keys: np.ndarray
    visits: int = 0

    def nearest(self, node, point, best):
        if node >= len(self.keys):
            return best
        self.visits += 1
        if best is None or abs(self.keys[node] - point) < best.distance:
            best = Hit(abs(self.keys[node] - point), node)
        for child in (2 * node + 1, 2 * node + 2):
            best = self.nearest(child, point, best)
        return best


@program
def a_method_that_assigns_a_field(x, n):
    tree = Tree(x)
    best = tree.nearest(0, 0.1 * n, None)
    return best.distance, best.index, tree.visits


@program
def a_closure_that_assigns_outer_variables(x, n):
    scale, total, count = x[0] * 2.0, 0, 0

    def visit(low, high):
        nonlocal total, count
        count += 1
        if high - low > 1:
            visit(low, (low + high) // 2)
            total = total * scale
            visit((low + high) // 2, high)
        else:
            total += x[low]

    visit(0, n + 1)
    return total, count


@program
def a_reduction_through_a_recursion(x, n):
    total, bins = 0.0, np.zeros(4)

    def add(v, k):
        nonlocal total
        total += v
        bins[k % 4] += v
        if k > 0:
            add(v * v * 0.1, k - 1)

    for i in parallel(len(x)):
        add(x[i], n + i % 2)
    return total, bins


def scale_all(a, k):
    if k > 0:
        for i in parallel(len(a)):
            a[i] = np.sin(a[i]) + k
        scale_all(a[1:], k - 1)


@program
def a_parallel_loop_in_a_recursion(x, n):
    y = x.copy()
    scale_all(y, n)
    return y


def ping_pong(source, target, k):
    if k == 0:
        return source
    target[:] = source[::-1] * 0.5 + k
    return ping_pong(target, source, k - 1)


@program
def arguments_that_are_one_array(x, n):
    a, b, c = x.copy(), x * 2.0, x + 1.0
    ping_pong(a, b, n)[0] = 7.0
    return a, b, ping_pong(c, c, n)


def grow(v, k):
    if k > 0:
        v *= 1.5
        grow(v, k - 1)
        grow(v + 1.0, k - 1)


@program
def writes_a_small_vector(x, n):
    v = np.array([x[0], x[1], x[2]])
    grow(v, n)
    return v


def last(v, k):
    return v if k == 0 else last(v + 1.0, k - 1)


@program
def a_result_that_may_be_its_argument(x, n):
    v = np.array([x[0], x[1]])
    w = last(v, n)
    w *= 2.0
    return v, w


def twice(v, k):
    if k == 0:
        w = v * 2.0
        return w, w
    return twice(v + 1.0, k - 1)


@program
def two_results_that_are_one_array(x, n):
    a, b = twice(np.array([x[0], x[1]]), n)
    a += 1.0
    return b


def read_after_write(row, table, k):
    table[k % 3, 0] += 1.0
    return (
        row[0]
        if k == 0
        else row[0] + read_after_write(table[k % 3] if k % 2 else row * 2.0, table, k - 1)
    )


@program
def a_vector_that_is_written_under_another_name(x, n):
    table = np.zeros((3, 2)) + x[0]
    return read_after_write(np.ones(2), table, n)


def bump(a, k):
    a[0] += 1.0
    if k > 0:
        a[0] += bump(a, k - 1)
    return a[0] * 0.5


@program
def an_update_reads_its_element_first(x, n):
    y = x.copy()
    y[0] += bump(y, n)
    return y


@pytest.mark.parametrize("n", [0, 1, 4])
@pytest.mark.parametrize("function", program.all)
def test_recursion_matches_python(function, n):
    assert called(function, X, n)
    assert_matches_python(function, X, n)


def test_a_literal_depth_is_unrolled_only_if_it_is_short():
    assert called(lambda v: power(v, 20) * fib(6), 1.1) == []
    assert called(lambda v: power(v, 100) * fib(30), 1.1) == ["power", "fib"]
    assert called(lambda v: v * fib(14), 1.1) == ["fib"]
    assert_matches_python(lambda v: power(v, 100) * fib(14), 1.1)


def test_a_chain_that_counts_down_is_unrolled_however_long_its_levels(monkeypatch):
    monkeypatch.setattr(recursion, "_FEW_STEPS", 5)
    assert called(lambda v: power(v, 10) * fib(5), 1.1) == ["fib"]


def test_a_long_recursion_is_unrolled_if_its_result_must_be_known():
    def picked(v):
        return {144: v, 233: 2.0 * v}[fib(12)] + len((v, v)[: fib(11) - 88])

    assert called(picked, 1.5) == []
    assert_matches_python(picked, 1.5)


def test_a_recursion_over_tuples_is_unrolled():
    def total(tree):
        return sum([total(part) for part in tree]) if isinstance(tree, tuple) else tree * tree

    tree = 1.5
    for depth in range(7):
        tree = (tree, float(depth), tree)
    assert_matches_python(total, tree)


def test_a_result_keeps_a_narrow_type():
    found, _ = traced(power, np.float32(1.5), 3)
    assert found.function.body.yields[0].type is F32


def test_a_recursion_with_no_way_out_raises():
    def forever(v):
        return forever(v + 1.0)

    with pytest.raises(RecursionError):
        run(forever, 1.0)


def test_an_error_in_a_recursion_names_the_call_and_the_line():
    def fetch(x, k):
        return x[20] if k == 0 else fetch(x, k - 1)

    def outer(x, k):
        return fetch(x, k) + 1.0

    with pytest.raises(IndexError, match=r"(?s)in outer.*fetch\(x, k\) \+ 1.*in fetch.*x\[20\]"):
        run(outer, X, 2)


def test_an_argument_that_changes_its_kind_for_ever_is_refused():
    def walk(path, k):
        return len(path) if k == 0 else walk((*path, k), k - 1)

    with Refusal(CompileError, "`walk`", "`path`", at="walk((*path, k), k - 1)"):
        run(lambda k: walk((), k), 3)


def test_a_field_of_a_struct_that_differs_between_calls_can_be_assigned():
    def count(tree, k):
        tree.visits += 1
        if k > 0:
            tree.visits += count(Tree(tree.keys), k - 1)
        return tree.visits

    assert_matches_python(lambda x, k: count(Tree(x), k), X, 3)


def test_a_struct_that_a_recursion_may_have_returned_is_not_taken_for_another():
    def pick(tree, k):
        return tree if k == 0 else pick(Tree(tree.keys, k), k - 1)

    def outer(x, k):
        first = Tree(x)
        pick(first, k).visits = 5
        return first.visits

    for k in (0, 2):
        assert_matches_python(outer, X, k)


def test_a_certain_race_in_a_recursion_is_refused():
    def mark(out, k):
        out[0] = k
        if k > 0:
            mark(out, k - 1)

    def outer(out):
        for i in parallel(len(out)):
            mark(out, i)

    with Refusal(CompileError, "`out[0]`", at=["mark(out, i)", "out[0] = k"], hint="`+=`"):
        run(outer, X.copy())


def continued(k, then):
    return then(1.0) if k == 0 else continued(k - 1, lambda v: then(v * 2.0))


def derived(v, k):
    return np.sin(v) if k == 0 else unspool.grad(lambda u: derived(u, k - 1))(v)


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda v, k: continued(k, lambda u: u * v), ["continued", "then"]),
        (derived, ["derived"]),
    ],
)
def test_a_recursion_that_needs_new_code_at_each_level_is_refused_briefly(function, names):
    with Refusal(CompileError, at=f"{names[0]}(") as caught:
        run(function, 1.0, 3)
    assert code_in(Diagnostic(caught.value).reason) == names
    assert str(caught.value).count("File") <= 2


@pytest.mark.parametrize(
    "function", [views, sorts_in_place, returns_new_arrays, multigrid, mutual_with_globals]
)
def test_gradients_match_differences(function):
    def loss(x, n):
        result = function(x, n)
        return np.sum(result[0]) + np.sum(result[-1])

    direction, step = np.cos(np.arange(9.0)), 1e-6
    slope = (loss(X + step * direction, 3) - loss(X - step * direction, 3)) / (2 * step)
    found = unspool.grad(loss, device="interpreter")(X, 3) @ direction
    assert found == pytest.approx(slope, rel=1e-6)
