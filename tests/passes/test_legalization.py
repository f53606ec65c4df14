"""Whatever compiles alone compiles inside `parallel`, and as a kernel wherever one can be had."""

import numpy as np
import pytest
from support.diagnostics import Refusal
from support.optimizer import count
from support.shaders import vulkan
from support.tracing import Programs, assert_same, traced

import unspool
from unspool import parallel, passes
from unspool.backends.interpreter import Interpreter, interpret
from unspool.ir import build, nodes
from unspool.ir.notes import Legalization
from unspool.ir.traverse import Rewriter, definitions, walk
from unspool.ir.types import F64, I64, Array
from unspool.ir.verifier import InvalidIR, Level, verify
from unspool.passes.lowering.handles import _OUTGROWN

X = np.random.default_rng(0).uniform(0.1, 1.0, (3, 6))

kernel, serial = Programs(), Programs()


@kernel
def shuffled(x, n):
    v = x.copy()
    for _ in range(3):
        v = np.tanh(0.7 * v).reshape(2, -1).T.copy().reshape(-1)
    return v @ np.arange(len(v))


@kernel
def transposed_each_trip(x, n):
    m = np.outer(x, x[: n + 1])
    for _ in range(n):
        m = np.sin(m).T.copy()
    return m[-1].sum() + m.shape[0] * m.reshape(-1)[1]


@kernel
def reshaped_with_room_to_spare(x, n):
    m = np.zeros((n + 1, n + 2))
    flat = m.reshape(-1)
    flat[n + 2 :] += x[0]
    m[0, 1] = x[1]
    return flat @ np.arange(len(flat)) + m.reshape(n + 2, -1)[1].sum()


@kernel
def swapped(x, n):
    old, new = x * 1.0, np.zeros(len(x))
    first = old
    for _ in range(n):
        for j in range(len(x)):
            new[j] = np.sin(old[j - 1]) + old[j]
        old, new = new, old
    return old @ x + first[0]


@kernel
def written_through_a_choice(x, n):
    a, b = x * 2.0, x[: n + 2] * 3.0
    p = a if n % 2 else b
    p[0] *= x[1]
    return a.sum() * b.sum() + len(p)


@kernel
def three_generations(x, n):
    a, b, c = x * 1.0, x * 2.0, x * 3.0
    for k in range(n + 2):
        new = np.zeros(len(x))
        new[k % 3 :] += np.sin(a[k % 3 :] * c[k % 3 :])
        a, b, c = b, (new if k % 2 else c), new
        b[0] += x[k % 2]
    return a @ b + c[0]


@kernel
def carried_by_two_loops(x, n):
    v = kept = x * 1.0
    for _ in range(n):
        kept = v
        for k in range(n):
            if k != 1:
                v = np.cos(v) + kept
        kept[1] += 1.0
    return v @ kept


@kernel
def shrinks_in_a_while(x, n):
    v = np.exp(x)
    while len(v) > 1:
        v = v[1:] * v[:-1] * 0.3
    return v[0]


@kernel
def cut_short_in_a_while(x, n):
    v = np.exp(x)
    while v.sum() > 4:
        v = v[: 2 * n - 3] * 0.5
    return v @ v


@kernel
def longer_than_one_that_shrinks(x, n):
    v = padded = np.exp(x)
    while v.sum() > 3:
        padded = np.append(v, x[0])
        v = v[v > v.min()]
    return padded @ padded


@kernel
def grows_by_a_known_number_of_steps(x, n):
    v = x[:1] * 1.0
    for k in range(n):
        v = np.concatenate((v, x[k : k + 2] * v[-1]))
    return v @ v


@kernel
def counted_by_the_iteration(x, n):
    y, found = np.sin(9 * x), 0
    for j in range(len(y)):
        if y[j] > 0:
            found += 1
    m = np.ones((found, found + 1)) * x[0]
    return m.reshape(-1).sum()


@kernel
def asserted_to_be_short(x, n):
    size = 1
    while size * x[0] < 2:
        size *= 2
    assert size <= 40
    return np.cumsum(np.full(size, x[1]))[-1]


@unspool.custom_gradient(
    lambda v, out, g: g * (1 - out * out), forward=lambda v, out, t: t[0] * (1 - out * out)
)
def squashed(v):
    return np.tanh(v)


@kernel
def custom_gradient_in_a_trip(x, n):
    v = x[: n + 2] * 1.0
    for _ in range(n):
        v = squashed(v)
        v[0] *= 2.0
    return v @ v


@serial
def doubles_in_a_while(x, n):
    v = x[:1] * 1.0
    while v.sum() < 4:
        v = np.concatenate((v, np.sin(v) + 0.5))
    return v @ v


@serial
def sized_by_a_search(x, n):
    size = 1
    while size * x[0] < 2:
        size *= 2
    w = np.sin(np.arange(size) * x[1])
    return w @ w


def for_each_row(helper):
    def total(X):
        result = 0.0
        for i in parallel(len(X)):
            result += helper(X[i], i + 1) * (i + 1)
        return result

    return total


def slopes(function, X):
    steps = 1e-6 * np.eye(X.size).reshape(-1, *X.shape)
    return np.reshape([function(X + h) - function(X - h) for h in steps], X.shape) / 2e-6


@pytest.mark.parametrize("helper", kernel.all + serial.all)
def test_value_and_gradient(helper):
    total = for_each_row(helper)
    value, gradient = unspool.value_and_grad(total, device="interpreter")(X)
    assert value == pytest.approx(total(X), rel=1e-12)
    np.testing.assert_allclose(gradient, slopes(total, X), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("helper", kernel.all + serial.all)
def test_only_a_size_without_a_bound_makes_the_loop_serial(helper):
    legal = passes.legalize_kernels(traced(for_each_row(helper), X)[0].function)
    verify(legal)
    assert passes.legalize_kernels(legal) is legal
    assert count(nodes.Parallel, legal) > 0
    decisions = {note.decision for note in legal.notes}
    assert (Legalization.SERIAL in decisions) == (helper in serial.all)


@pytest.mark.parametrize("helper", kernel.all + serial.all)
def test_kernel_code_computes_what_the_function_does(helper):
    function = traced(helper, X[0], 3)[0].function
    code = passes.as_kernel_code(function)
    if helper in (doubles_in_a_while, transposed_each_trip):
        assert code is None
        return
    verify(code)
    assert_same(interpret(code, [X[0], 3]), [helper(X[0], 3)])
    nested = definitions(op for top in code.body.ops for b in top.blocks for op in b.ops)
    for op in walk(code.body.ops):
        assert not isinstance(op, nodes.Parallel)
        assert not (op.blocks and any(result.is_array for result in op.results))
        assert not isinstance(op, nodes.Alloc) or nested.keys().isdisjoint(op.operands)


def test_kernel_code_yields_a_carried_array_unless_it_may_be_an_argument():
    def iterated(x, n):
        for _ in range(n):
            x = np.sin(x[1:])
        return x

    code = passes.as_kernel_code(traced(lambda x, n: iterated(x * 2, n), X[0], 2)[0].function)
    for n in range(3):
        assert_same(interpret(code, [X[0], n]), [iterated(X[0] * 2, n)])

    def carrying(x, n):
        return build.for_(n, [x], lambda _, v: [build.dense_copy(v)])

    assert passes.as_kernel_code(build.function("f", [Array(F64, (None,)), I64], carrying)) is None


def test_a_forward_rule_works_on_an_array_with_room_to_spare():
    total = for_each_row(custom_gradient_in_a_trip)
    _, tangent = unspool.jvp(total, device="interpreter")(X, tangents=X)
    assert tangent == pytest.approx((slopes(total, X) * X).sum(), rel=1e-6)


def test_a_length_that_trips_keep_needs_no_spare_room():
    legal = passes.legalize_kernels(traced(for_each_row(shuffled), X)[0].function)
    checks = (op for op in walk(legal.body.ops) if isinstance(op, nodes.Check))
    assert not any(op.failure.message == _OUTGROWN.message for op in checks)


def pairs_of_neighbours(x, radius):
    total = 0.0
    for i in parallel(3):
        near = x[np.abs(x - x[i]) < radius]
        products = np.outer(near, near)
        total += products[-1].sum()
    return total


@pytest.mark.parametrize(("length", "most"), [(20, 400), (1100, 1100)])
def test_a_useless_bound_is_not_allocated(length, most):
    class Rationed(Rewriter):
        def rewrite(self, op):
            if isinstance(op, nodes.Alloc):
                size = build.product(self.map(op.operands))
                build.check(size <= most, nodes.Failure(MemoryError, "too much room"))
            return self.copy(op)

    x = np.arange(float(length))
    legal = passes.legalize_kernels(traced(pairs_of_neighbours, x, 2.5)[0].function)
    assert_same(interpret(Rationed().function(legal), [x, 2.5]), [pairs_of_neighbours(x, 2.5)])
    gradient = unspool.grad(pairs_of_neighbours, device="interpreter")(x, 2.5)
    assert gradient[:6].tolist() == [9, 9, 12, 13, 14, 0]


def changed_by_a_given_step(X, w, cut):
    total = 0.0
    for i in parallel(len(X)):
        v = np.exp(X[i])
        while 1 < len(v) < 20:
            v = np.concatenate((v[len(cut) :], w))
        total += v @ v
    return total


@pytest.mark.parametrize(("added", "dropped"), [(0, 2), (1, 3), (9, 5)])
def test_run_time_tells_whether_a_while_loop_makes_an_array_grow(added, dropped):
    class Watching(Interpreter):
        def parallel(self, op, operands):
            if count(nodes.Alloc, [op]):
                with_scratch.append(op)
            return super().parallel(op, operands)

    example = (X, np.ones(7), np.ones(8))
    legal = passes.legalize_kernels(traced(changed_by_a_given_step, *example)[0].function)
    arguments, with_scratch = [X, np.ones(added), np.ones(dropped)], []
    assert_same(Watching().block(legal.body, arguments), [changed_by_a_given_step(*arguments)])
    assert bool(with_scratch) == (added < dropped)


def window_at_a_searched_place(x, width):
    total = 0.0
    for i in parallel(len(x)):
        j = i - 9
        while x[j % len(x)] < 0.5:
            j += 1
        fixed, given = np.sin(x[j : j + 3]), np.sin(x[j : j + width])
        total += fixed.sum() * given.sum()
    return total


@pytest.mark.parametrize(("width", "room"), [(5, 5), (99, 18), (-4, 14)])
def test_a_window_has_room_for_its_width_wherever_it_lies(width, room):
    class Recording(Interpreter):
        def alloc(self, op, lengths):
            rooms.update(lengths)
            return super().alloc(op, lengths)

    x, rooms = X.ravel(), set()
    legal = passes.legalize_kernels(traced(window_at_a_searched_place, x, width)[0].function)
    got = Recording().block(legal.body, [x, np.int64(width)])
    assert_same(got, [window_at_a_searched_place(x, width)])
    assert rooms == {3, room}


def every_kind(X):
    total = 0.0
    for i in parallel(len(X)):
        x, n = X[i], i + 1
        total += shuffled(x, n) + swapped(x, n) + written_through_a_choice(x, n)
    for i in parallel(len(X)):
        total += doubles_in_a_while(X[i], i)
    return total


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_devices_agree_with_python(device):
    if device == "vulkan":
        vulkan()
    value, gradient = unspool.value_and_grad(every_kind, device=device)(X)
    assert value == pytest.approx(every_kind(X), rel=1e-12)
    np.testing.assert_allclose(gradient, slopes(every_kind, X), rtol=1e-5, atol=1e-6)


def test_the_verifier_knows_both_levels():
    def scratch(j):
        build.alloc(F64, [j])

    def nest(n):
        build.parallel([n], lambda i: build.parallel([i], scratch))

    function = build.function("nest", [I64], nest)
    verify(function, Level.TRACED)
    with Refusal(InvalidIR, "Parallel"):
        verify(function)
    verify(passes.legalize_kernels(function))
