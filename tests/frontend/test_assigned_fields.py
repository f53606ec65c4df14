"""A function assigns the fields of Python's objects, and leaves them as CPython does."""

import copy
from dataclasses import dataclass, field

import numpy as np
import pytest
from support.diagnostics import Refusal
from support.tracing import assert_same

import unspool
from unspool import CompileError, parallel


@dataclass
class Clock:
    time: float = 0.0
    ticks: int = 0

    def tick(self, dt):
        self.time += dt
        self.ticks += 1


@dataclass
class State:
    x: np.ndarray
    v: np.ndarray
    clock: Clock = field(default_factory=Clock)
    notes: object = frozenset()

    def advance(self, k):
        self.v = self.v - 0.1 * k * self.x
        self.x += 0.1 * self.v
        self.clock.tick(0.1)


def start():
    return State(np.linspace(0, 1, 5), np.ones(5))


def simulate(k, state, steps):
    for _ in range(steps):
        state.advance(k)
    state.energy = 0.0
    for i in parallel(len(state.x)):
        state.energy += k * state.x[i] ** 2
    return state.energy


@pytest.mark.parametrize(
    "name", ["jit", "grad", "value_and_grad", "vjp", "jvp", "hvp", "jacobian", "hessian"]
)
def test_every_mode_leaves_the_object_as_cpython_does(name):
    ours, theirs = start(), start()
    x, v, clock = ours.x, ours.v, ours.clock
    device = "cpu" if name == "grad" else "interpreter"
    options = {"tangents": 1.0} if name in ("jvp", "hvp") else {}
    got = getattr(unspool, name)(simulate, device=device)(2.0, ours, 3, **options)
    value = simulate(2.0, theirs, 3)
    assert_same(ours, theirs)
    assert ours.x is x and ours.clock is clock and type(clock.ticks) is int
    np.testing.assert_array_equal(v, 1.0)
    above, below = (simulate(2.0 + h, start(), 3) for h in (1e-4, -1e-4))
    slope, curvature = (above - below) / 2e-4, (above + below - 2 * value) / 1e-8
    wanted = {
        "jit": value,
        "hvp": curvature,
        "hessian": curvature,
        "grad": slope,
        "jacobian": slope,
    }
    got = (got[0], got[1](1.0)) if name == "vjp" else got
    assert got == pytest.approx(wanted.get(name, (value, slope)), rel=1e-5)


def test_so_does_a_sparse_jacobian():
    def moved(k, state):
        state.advance(k)
        return state.x

    ours, theirs = start(), start()
    got = unspool.jacobian(moved, sparse=True, device="interpreter")(2.0, ours)
    np.testing.assert_allclose(got.toarray()[:, 0], -0.01 * theirs.x)
    moved(2.0, theirs)
    assert_same(ours, theirs)


def test_check_grad_starts_from_the_object_as_it_was_passed():
    compiled = unspool.jit(simulate, device="interpreter")
    unspool.check_grad(compiled, wrt=("k", "state"), order=2)(2.0, start(), 2)


def test_a_bound_method_and_a_closure_see_their_own_assignments():
    ours, theirs, calls = start(), start(), Clock()

    def counted(k):
        for _ in range(2):
            calls.tick(k)
        return calls.time

    step, count = (unspool.jit(f, device="interpreter") for f in (ours.advance, counted))
    for n in range(1, 5):
        step(2.0)
        theirs.advance(2.0)
        assert count(0.5) == n and calls.ticks == 2 * n
    assert_same(ours, theirs)


def test_objects_and_arrays_keep_their_identity():
    def swap(a, b):
        a.clock, b.clock = b.clock, a.clock
        a.x, a.v = a.v, a.x
        b.notes = (Clock(1.0), "new")
        return a

    a, b = start(), start()
    before = (copy.copy(a), copy.copy(b))
    assert unspool.jit(swap, device="interpreter")(a, b) is a
    assert a.clock is before[1].clock and b.clock is before[0].clock
    assert a.x is before[0].v and a.v is before[0].x and b.notes == (Clock(1.0), "new")


def test_one_object_under_two_names_is_refused():
    def copy_time(a, b):
        a.time += 1
        return b.time

    compiled, clock = unspool.jit(copy_time, device="interpreter"), Clock()
    assert compiled(clock, Clock()) == 0
    with Refusal(ValueError, "`a`", "`b`", at="a.time += 1"):
        compiled(clock, clock)
    assert clock.time == 1


def test_iterations_cannot_each_assign_one_field():
    def last(clock, x):
        for i in parallel(len(x)):
            clock.time = x[i]

    with Refusal(CompileError, "`time`", at="for i in parallel", hint="`range`"):
        unspool.jit(last)(Clock(), np.ones(3))
