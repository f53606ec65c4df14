"""Fusing kernels and putting off sums saves launches, and changes no result."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import unspool
from unspool import parallel
from unspool.backends.gpu.lower.fusion import fuse_kernels
from unspool.backends.gpu.lower.running_sums import Deposit, defer_running_sums
from unspool.backends.interpreter import interpret
from unspool.ir import build, nodes, ops
from unspool.ir.traverse import walk
from unspool.ir.types import F32, I64, Array
from unspool.ir.verifier import verify

LENGTH, MARGIN = 9, 2


def random_steps(rng):
    """A time loop over short kernels, with buffers that rotate and are made afresh."""

    extents = []

    def kernel(arrays, total, spare, n):
        shift, form = rng.randint(0, MARGIN), rng.choice(["store", "add", "sum", "chain"])
        sources = [
            (rng.choice([*arrays, spare]), shift if rng.random() < 0.8 else rng.randint(0, MARGIN))
            for _ in range(2)
        ]
        target = rng.choice([*arrays, spare])
        sources = [(a, shift if a is target else s) for a, s in sources]

        def term(i):
            return sum((build.load(a, [i + s]) for a, s in sources), i)

        extent = rng.choice(extents)
        if form == "sum":
            return total + build.parallel([extent], lambda i: [term(i)], [(ops.add, n)])[0]
        if form == "chain":
            return build.parallel([extent], lambda i: [term(i)], [(ops.add, total)])[0]
        write = build.store if form == "store" else build.add_to
        build.parallel([extent], lambda i: write(target, [i + shift], term(i)))
        return total

    def step(spare, n, trip, total, *arrays):
        arrays = list(arrays)
        if rng.random() < 0.3:
            arrays[0] = build.retype(build.alloc(I64, [LENGTH], zeroed=True), arrays[0].type)
        if rng.random() < 0.3:  # As in a stencil's adjoint, `spare` hands values to neighbours.
            source, target, shift = rng.choice(arrays), rng.choice(arrays), rng.randint(0, MARGIN)
            fill = rng.choice([build.store, build.store, build.add_to])
            filled = rng.choice([*extents, n - trip])
            build.parallel(
                [filled], lambda i: fill(spare, [i + 1], build.load(source, [i + shift]))
            )
            build.parallel(
                [n], lambda i: build.add_to(target, [i], build.load(spare, [i + MARGIN]))
            )
            return [total, *rng.sample(arrays, len(arrays))]
        for _ in range(rng.randint(2, 3)):
            total = kernel(arrays, total, spare, n)
            if rng.random() < 0.3:
                places = [0, 1, n, n + 1, trip]
                loaded = build.load(rng.choice(arrays), [rng.choice(places)])
                build.store(
                    rng.choice(arrays), [rng.choice(places)], rng.choice([total, loaded, 7])
                )
        return [total, *rng.sample(arrays, len(arrays))]

    def whole(n, steps, *arrays):
        extents.extend([n, n - 1])
        spare = build.alloc(I64, [LENGTH], zeroed=True, name="spare")
        return build.for_(steps, [build.i64(3), *arrays], partial(step, spare, n))

    return build.function("steps", [I64, I64, *[Array(I64, (None,))] * 3], whole)


def launches_in_loop(function):
    loop = next(op for op in function.body.ops if isinstance(op, nodes.Loop))
    return sum(isinstance(op, nodes.Parallel) for op in loop.body.ops)


def test_random_time_loops_keep_their_meaning():
    fused = pipelined = doubled = deferred = 0
    for seed in range(80):
        before = random_steps(random.Random(seed))
        after = (fuse_kernels if seed % 4 else defer_running_sums)(before)
        verify(after)
        for n, steps in (LENGTH - MARGIN, 4), (1, 2), (0, 1), (3, 0):
            arrays = np.random.default_rng(seed).integers(0, 99, (2, 3, LENGTH))
            arrays[1] = arrays[0]
            wanted, got = (
                interpret(f, [n, steps, *given])
                for f, given in zip((before, after), arrays, strict=True)
            )
            assert_array_equal(np.hstack(got), np.hstack(wanted), f"seed {seed}")
            assert_array_equal(arrays[1], arrays[0], f"seed {seed}")
        loop = next(op for op in after.body.ops if isinstance(op, nodes.Loop))
        fused += launches_in_loop(after) < launches_in_loop(before)
        pipelined += len(loop.carries) > 4
        doubled += any(carry.init.name == "spare" for carry in loop.carries)
        deferred += any(isinstance(op, Deposit) for op in walk([loop]))
    assert min(fused, pipelined, doubled, deferred) >= 3


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("decides", [False, True])
def test_a_sum_that_a_replay_must_round_alike_keeps_its_own_grid(decides, checkpointed):
    """Fusion would shift its terms to other threads, and a replay may have other neighbours."""

    def step(n, a, b):
        build.parallel([n], lambda i: build.store(a, [i], build.load(b, [i])))
        (total,) = build.parallel(
            [n - 1], lambda i: [build.load(a, [i + 1])], [(ops.add, build.zero(F32))]
        )
        return [total > 1.0 if decides else total]

    function = build.function("step", [I64, *[Array(F32, (None,))] * 2], step)
    fused = fuse_kernels(replace(function, checkpointed=checkpointed))
    kernels = sum(isinstance(op, nodes.Parallel) for op in fused.body.ops)
    assert kernels == (2 if decides and checkpointed else 1)


def wave(c, start, steps):
    old, now, new = start.copy(), start.copy(), np.zeros_like(start)
    for _ in range(steps):
        for y in parallel(1, len(c) - 1):
            for x in range(1, c.shape[1] - 1):
                around = now[y - 1, x] + now[y + 1, x] + now[y, x - 1] + now[y, x + 1]
                new[y, x] = 2.0 * now[y, x] - old[y, x] + c[y, x] * (around - 4.0 * now[y, x])
        old, now, new = now, new, old
    return np.sum(now**2)


def particles(stiffness, x, cells, steps):
    """Scatters to a new grid, updates it, and gathers from it."""
    x = x.copy()
    for _ in range(steps):
        push, mass = np.zeros(cells), np.zeros(cells)
        for p in parallel(len(x)):
            push[int(x[p] * cells) % cells] += stiffness * np.sin(x[p])
            mass[int(x[p] * cells) % cells] += 1.0 + x[p]
        for i in parallel(cells):
            push[i] /= mass[i] + 1.0
        for p in parallel(len(x)):
            x[p] += 0.01 * push[int(x[p] * cells) % cells]
    return np.sum(x * x)


def driven(u, rate, steps):
    """It has a clock, and a float32 sum over both the grid and the steps."""
    u, t, loss = u.copy(), np.float32(0), np.float32(0)
    for _ in range(steps):
        for i in parallel(len(u)):
            u[i] += rate * (t - u[i])
            loss += u[i] * u[i]
        t += np.float32(0.001)
    return loss


def rod(u, rate, steps):
    """Each step sets the two ends."""
    u, new = u.copy(), u.copy()
    for t in range(steps):
        for i in parallel(1, len(u) - 1):
            new[i] = u[i] + rate * (u[i - 1] - 2 * u[i] + u[i + 1])
        new[0], new[-1] = 0.0, u[-1] + 0.01 * t
        u, new = new, u
    return np.sum(u * u)


def probed(u, rate, steps):
    """Each step notes one element of the array that the next one only reads."""
    u, new, trace = u.copy(), u.copy(), np.zeros(steps)
    for t in range(steps):
        for i, j in parallel(u.shape):
            new[i, j] = np.sin(u[i, j]) * rate
        trace[t] = new[1, 2] * np.cos(0.1 * t) * np.exp(-0.1 * t) * np.sin(0.3 * t)
        u, new = new, u
    return np.sum(trace)


def test_an_element_is_set_before_the_product_that_reads_it(cuda):
    def powers(a, x, steps):
        for t in range(steps):
            x = np.tanh(x)
            x[0, 0] = t
            x = a @ x
        return x

    a, x = np.random.default_rng(0).uniform(-0.1, 0.1, (2, 64, 64))
    assert_allclose(unspool.jit(powers, device=cuda)(a, x, 3), powers(a, x, 3), atol=1e-12)


def test_a_reversal_waits_for_all_the_checks_of_its_loop(device):
    def gathered(x, places, weights):
        y, total = np.empty(len(places)), 0.0
        for i in parallel(len(places)):
            y[i] = x[places[i]]
        for i in parallel(len(places) - 1):
            total += y[i + 1] * weights[i]
        return total

    places = np.zeros(300, np.int64)
    places[128] = 10**9  # The first of the second group, whose neighbour is in the first.
    with pytest.raises(IndexError, match="1000000000"):
        unspool.grad(gathered, device=device)(np.ones(9), places, np.ones(300))


def test_a_sum_is_put_off_beside_reductions_that_are_not(cuda):
    def decaying(u, steps):
        u, peak, mass, moment = u.copy(), 0.0, 0.0, 0.0
        for _ in range(steps):
            for i in parallel(len(u)):
                u[i] *= 0.9
                peak = max(peak, u[i])
                mass += u[i]
            for i in parallel(len(u)):
                moment += u[len(u) - 1 - i] * i
        return peak, mass, moment

    u = np.linspace(0, 1, 300)
    assert_allclose(unspool.jit(decaying, device=cuda)(u, 3), decaying(u, 3))


def test_a_step_sets_its_boundary_in_the_same_launch(driver):
    compiled, u, before = unspool.jit(rod, device="cuda"), np.linspace(0, 1, 200), driver.launches
    assert_allclose(compiled(u, 0.2, 50), rod(u, 0.2, 50))
    assert driver.launches - before < 55


RNG = np.random.default_rng(0)
STEPPED = {
    wave: (2, RNG.uniform(0.1, 0.2, (9, 20)), RNG.random((9, 20))),
    particles: (6, 0.7, RNG.random(300), 16),
    rod: (4, RNG.random(200), 0.2),
    probed: (4, RNG.random((3, 50)), 0.9),
    driven: (2, RNG.random(300, np.float32), np.float32(0.01)),
}


@pytest.mark.parametrize("function", STEPPED)
def test_a_time_step_and_its_reversal_take_few_launches_and_no_memset(function, driver):
    most, *arguments = STEPPED[function]
    wrt = "rate" if function is driven else None
    compiled, on_cpu = (
        unspool.value_and_grad(function, wrt=wrt, device=d) for d in ("cuda", "cpu")
    )

    def commands(steps):
        before = driver.launches + driver.memsets
        for got, wanted in zip(compiled(*arguments, steps), on_cpu(*arguments, steps), strict=True):
            assert_allclose(got, wanted, rtol=2e-5 if function is driven else 1e-11, atol=1e-13)
        return driver.launches + driver.memsets - before

    commands(0), commands(1)
    assert commands(13) - commands(3) <= 10 * most
    if function is driven:
        commands(600)  # Past the flushes of its sums.


@pytest.mark.exhaustive
@pytest.mark.parametrize("memory", [None, 20_000])
@pytest.mark.parametrize("function", STEPPED)
def test_fused_steps_are_right_on_every_device_and_from_checkpoints(function, memory, device):
    arguments = (*STEPPED[function][1:], 30)
    got, wanted = (
        unspool.grad(function, device=d, memory=memory)(*arguments) for d in (device, "cpu")
    )
    assert_allclose(got, wanted, rtol=1e-4 if function is driven else 1e-10, atol=1e-13)
