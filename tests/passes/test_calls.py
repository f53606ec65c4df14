"""Recursions and long runs of calls, compiled and differentiated, against CPython."""

import copy
import importlib.util

import numpy as np
import pytest
from support.diagnostics import Refusal
from support.optimizer import count, loops, numbers
from support.shaders import vulkan
from support.tracing import traced

from unspool import (
    CompileError,
    ad,
    custom_gradient,
    grad,
    hvp,
    jit,
    jvp,
    parallel,
    passes,
    value_and_grad,
)
from unspool.backends.interpreter import Interpreter
from unspool.ir import nodes


def slope_of(function, x, direction, *rest, step=1e-6):
    ahead, behind = (function(x + h * direction, *copy.deepcopy(rest)) for h in (step, -step))
    return (ahead - behind) / (2 * step)


def assert_gradient_is_right(function, x, *rest, **options):
    value, gradient = value_and_grad(function, **options)(x, *rest)
    direction = numbers(*x.shape, seed=7)
    np.testing.assert_allclose(value, function(x.copy(), *rest), rtol=1e-12)
    slope = slope_of(function, x, direction, *rest)
    np.testing.assert_allclose(np.sum(gradient * direction), slope, rtol=1e-6)


def optimized(function, *args):
    return passes.optimize(traced(function, *args)[0].function)


def stacks(function):
    return [op for op in loops(function, nodes.Alloc) if op.stack]


# Recursion


def branching(v, k):
    if k < 2:
        return v
    return 0.5 * branching(0.9 * v, k - 1) + v * branching(np.sin(v), k - 2)


def in_lanes(x, n):
    total = 0.0
    for i in parallel(len(x)):
        total += branching(x[i], n + i % 3)
    return total


def subtree(x, node, scale):
    total = np.sin(x[node] * scale)
    for child in range(3 * node + 1, min(3 * node + 4, len(x))):
        total += x[node] * subtree(x, child, 0.5 * total)
    return total


def tree_walk(x, n):
    return subtree(x, n - 3, 1.0)


def spread(x, node):
    total = 0.0
    for child in parallel(2 * node + 1, min(2 * node + 3, len(x))):
        total += np.cos(spread(x, child))
    return x[node] * (1.0 + total)


def parallel_children(x, n):
    return spread(x, n - 3)


def haar(x):
    if len(x) == 1:
        return x.copy()
    even, odd = haar(np.sin(x[::2])), haar(x[1::2] * x[:-1:2])
    return np.concatenate((even + odd, even - odd))


def new_arrays(x, n):
    return np.sum(haar(x[: 2**n]) ** 2)


def bounce(origin, direction, k):
    if k <= 0:
        return origin * direction
    hit = origin + direction / np.linalg.norm(direction)
    return hit * bounce(np.sin(hit), np.cross(direction, hit), k - 1)


def rays(x, n):
    total = 0.0
    for i in parallel(len(x) - 1):
        origin, direction = np.array([x[i], 0.5, 0.2]), np.array([0.3, x[i + 1], 1.0])
        total += np.sum(bounce(origin, direction, n - i % 2))
    return total


def mark(seen, v, k):
    seen[k % 4] += v
    own = np.zeros(4)
    own[k % 3] = v
    if k > 0:
        mark(own if k % 2 else seen, v * seen[1] + 0.1, k - 1)
    seen[2] = np.sin(own[k % 3] + own[0] + seen[2])


def written_scratch(x, n):
    total = 0.0
    for i in parallel(len(x)):
        seen = np.ones(4)
        mark(seen, x[i], n + i % 2)
        total += np.sum(seen)
    return total


KERNELS = [in_lanes, rays, written_scratch]


@pytest.mark.parametrize("function", [*KERNELS, tree_walk, parallel_children, new_arrays])
def test_a_recursion_has_the_gradient_of_cpython(function):
    assert_gradient_is_right(function, numbers(11), 3)


@pytest.mark.parametrize("function", [in_lanes, tree_walk, new_arrays])
def test_a_recursion_runs_on_a_gpu(function):
    vulkan()
    assert_gradient_is_right(function, numbers(11), 3, device="vulkan")


@pytest.mark.parametrize("function", KERNELS)
def test_a_parallel_loop_round_a_recursion_stays_a_kernel(function):
    program = optimized(function, numbers(5), 3)
    assert any(count(nodes.Loop, [kernel]) for kernel in loops(program, nodes.Parallel))


def test_a_recursion_may_hold_derivatives_and_custom_rules():
    @custom_gradient(lambda v, out, g: 2.0 * g)
    def double(v):
        return 2.0 * v

    def descend(v, k):
        return v if k == 0 else v * double(descend(v - 0.1 * grad(lambda w: w**4)(v), k - 1))

    def written_out(v, k):
        return v if k == 0 else v * 2.0 * written_out(v - 0.4 * v**3, k - 1)

    slope = grad(descend, device="interpreter")(0.3, 3)
    np.testing.assert_allclose(slope, slope_of(written_out, 0.3, 1.0, 3), rtol=1e-6)


def test_a_recursion_has_second_derivatives():
    x, v, options = numbers(5), numbers(5, seed=1), {"device": "interpreter"}
    _, tangent = jvp(in_lanes, **options)(x, 3, tangents=v)
    np.testing.assert_allclose(tangent, slope_of(in_lanes, x, v, 3), rtol=1e-6)
    wanted = slope_of(grad(in_lanes, **options), x, v, 3)
    np.testing.assert_allclose(hvp(in_lanes, **options)(x, 3, tangents=v), wanted, rtol=1e-6)


def chain(v, k):
    return v if k == 0 else 1.0001 * chain(v, k - 1) + v * v


def deep(x, n):
    out = np.empty_like(x)
    for i in parallel(len(x)):
        out[i] = chain(x[i], n)
    return out


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_past_the_stated_depth_a_recursion_raises_and_can_run_again(device):
    if device == "vulkan":
        vulkan()
    compiled, x, k = jit(deep, device=device), numbers(3), nodes.MAX_DEPTH - 1
    with pytest.raises(RecursionError, match=r"(?s)10,000.*in deep.*in chain"):
        compiled(x, k + 1)
    np.testing.assert_allclose(compiled(x, k), 1.0001**k * x + (1.0001**k - 1) / 0.0001 * x * x)


def test_a_gpu_that_needs_a_longer_stack_writes_its_arguments_once():
    def add_chains(x, n):
        x += 1.0
        x[:] = deep(x, n)

    vulkan()
    x, wanted = numbers(3), numbers(3)
    jit(add_chains, device="vulkan")(x, 100)
    add_chains(wanted, 100)
    np.testing.assert_allclose(x, wanted)


def test_a_tail_call_takes_no_frame_but_counts():
    def halve(v, k):
        return v if k == 0 else halve(0.5 * v + 1.0, k - 1)

    assert stacks(optimized(halve, 1.0, 3)) == []
    with pytest.raises(RecursionError):
        jit(halve)(1.0, -1)


def test_a_frame_holds_only_what_changes_and_is_needed_later():
    def power(x, y, k):
        return 1.0 if k == 0 else x * y * power(x, 0.5 * y, k - 1)

    (frames,) = stacks(optimized(power, 1.0, 2.0, 3))
    assert frames.result.array.shape == (nodes.MAX_DEPTH, 1)


class Counting(Interpreter):
    """Counts the elements that a run reads, writes or clears."""

    touched = 0

    def access(self, op, operands):
        self.touched += 1
        return super().access(op, operands)

    def alloc(self, op, lengths):
        self.touched += op.zeroed * np.prod(lengths)
        return super().alloc(op, lengths)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_shallow_gradient_does_not_pay_for_the_limit(checkpointed):
    x = numbers(2)
    gradient = passes.finish(ad.gradient(optimized(in_lanes, x, 3), [0], 0, checkpointed))
    run = Counting(memory=1000 if checkpointed else 10**6, checkpointed=checkpointed)
    run.block(gradient.body, [x, np.int64(3)])
    assert 0 < run.touched < 1000


def test_a_long_recursion_is_reversed_from_checkpoints():
    def tree(x, n):
        return branching(x[0], n)

    x = numbers(1)
    np.testing.assert_allclose(grad(tree, memory=1000)(x, 23), grad(tree)(x, 23), rtol=1e-12)


def test_a_recursion_through_a_derivative_is_refused():
    def nth(x, n):
        return np.sin(x) if n == 0 else grad(lambda y: nth(y, n - 1))(x)

    with Refusal(CompileError, "`nth`", at=["grad(lambda y: nth(y, n - 1))"] * 2):
        jit(nth)(0.5, 3)


# Shared code

HELPERS = """
import numpy as np
from unspool import parallel

def turn(q, p):
    t = 2.0 * np.cross(q[1:], p)
    return np.tanh(p + q[0] * t + np.cross(q[1:], t))

def twist(q, p, rate):
    return np.sin(np.cross(p, q[:3]) * rate + p / np.linalg.norm(q))

def four(q, p):
    return turn(q, turn(q * q, turn(-q, turn(q + 1.0, p))))

def sixteen(q, p):
    return four(q, four(q * q, four(-q, four(q + 1.0, p))))

def scratch(v, size):
    w = np.zeros(size)
    for j in range(size):
        w[j] = np.sin(v * j) + np.exp(w[j // 2] * 0.1)
    return np.sum(np.tanh(w)) * 0.1

def layer(weights, u):
    return np.tanh(weights @ u)

def smooth(u, rate):
    out = u.copy()
    for i in parallel(1, len(u) - 1):
        out[i] = np.tanh(u[i] + rate * (u[i - 1] - 2.0 * u[i] + u[i + 1]))
    return out
"""
START, END = "p = np.array([0.3, q[0, 0], 0.5])", "return p @ p"


def plain(n):
    return [START, *(f"p = turn(q[{k}], p)" for k in range(n)), END]


def interleaved(n):
    calls = ["p = turn(q[{0}], p)", "p = twist(q[{0} * {0} % 7], p, 0.5 + {0} / 100)"]
    return [START, *(calls[k % 2].format(k) for k in range(n)), END]


def nested(n):
    return [START, *(f"p = sixteen(q[{k}], p)" for k in range(n // 16)), END]


def guarded(n):
    return [START, *(f"if q[{k}, 1] > 0.8: p = turn(q[{k}], p)" for k in range(n)), END]


def in_branches(n):
    def branch(k):
        return [f"if q[{k}, 1] > 0.8:", *(f"    p = turn(q[{k + j}], p)" for j in range(8))]

    return [START, *(line for k in range(0, n, 8) for line in branch(k)), END]


def all_kept(n):
    calls = (f"p{k + 1} = turn(q[{k}], p{k // 2})" for k in range(n))
    return [START, "p0 = p", *calls, f"return p{n}[0] * p{n // 3}[1] + p{n - 5}[2]"]


def in_a_kernel(n):
    calls = (f"    p = turn(q[(i + {k}) % len(q)], p)" for k in range(n))
    head = ["total = 0.0", "for i in parallel(5):", f"    {START}"]
    return [*head, *calls, "    total += p @ p", "return total"]


def on_arrays(n):
    calls = (f"    u = smooth(u, {0.1 + k / 500})" for k in range(n))
    return ["u = q[:, 0].copy()", "for _ in range(len(q) // 32):", *calls, "return np.sum(u * u)"]


def products(n):
    calls = ["u = layer(weights, u)"] * n
    return ["u = q[:, 0].copy()", "weights = np.outer(u, q[:, 1]) / 50", *calls, "return u @ u"]


@pytest.fixture
def written(tmp_path):
    def write(lines):
        path = tmp_path / f"sites_{len(list(tmp_path.iterdir()))}.py"
        path.write_text(HELPERS + "\ndef f(q):\n" + "".join(f"    {line}\n" for line in lines))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.f

    return write


@pytest.mark.parametrize(
    "lines",
    [plain, interleaved, nested, guarded, in_branches, all_kept, in_a_kernel, on_arrays, products],
)
def test_many_calls_take_little_more_code_than_one(lines, written):
    function, q = written(lines(64)), numbers(64, 4)
    one = count(nodes.Op, optimized(written(plain(1)), q))
    assert count(nodes.Op, optimized(function, q)) < 8 * one
    assert_gradient_is_right(function, q)


def test_sharing_does_not_make_a_parallel_loop_serial(written):
    calls = (f"    total += scratch(q[i, 0], len(q) + {k * k % 17})" for k in range(16))
    function = written(["total = 0.0", "for i in parallel(len(q)):", *calls, "return total"])
    program = optimized(function, numbers(64, 4))
    assert len(loops(program, nodes.Parallel)) == 1
    assert not any(isinstance(op, nodes.Loop) for op in program.body.ops)


def test_a_few_calls_are_inlined(written):
    assert loops(optimized(written(plain(8)), numbers(64, 4))) == []


@pytest.mark.parametrize("device", ["interpreter", "cpu"])
def test_an_error_in_shared_code_names_its_own_site(device, written):
    with pytest.raises(IndexError, match=r"in f\n    p = turn\(q\[40\], p\)"):
        jit(written(plain(64)), device=device)(numbers(40, 4))
