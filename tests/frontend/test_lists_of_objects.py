"""Lists of like objects and arrays, whose length and indices are run-time values."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest
from support.diagnostics import Refusal, code_in
from support.tracing import Programs, assert_same

import unspool
from unspool import CompileError, parallel

program = Programs()


@dataclass
class Spin:
    angle: float


@dataclass
class Ball:
    x: np.ndarray
    mass: float
    spin: Spin
    partner: int
    name: str = ""

    def push(self, force):
        self.x += force / self.mass

    def move(self, dt):
        self.x = self.x * (1 + dt)
        self.spin.angle += dt


def balls(count):
    random = np.random.default_rng(count)
    return [
        Ball(random.random(3), 1.0 + k, Spin(random.random()), (3 * k + 1) % count, f"ball {k}")
        for k in range(count)
    ]


def interpreted(function):
    return unspool.jit(function, device="interpreter")


def traces(compiled):
    return sum(map(len, compiled._dispatcher._known.values()))


@program
def fields_are_read(items):
    total = 0.0
    for i in parallel(len(items)):
        ball = items[i]
        total += ball.mass * (ball.x @ items[ball.partner].x) * ball.spin.angle
    return total


@program
def fields_are_assigned_under_two_names(items):
    for ball in items:
        other = items[ball.partner]
        before = other.x
        ball.move(0.1)
        other.mass += before[0] + ball.spin.angle
    return items[-1].mass


@program
def arrays_are_written_and_objects_compared(items):
    for a in items:
        for b in items:
            if a is not b:
                a.push(b.x - a.x)
    return items[0].x[0]


@program
def an_item_is_chosen_and_then_changed(items):
    lightest = items[0]
    for ball in items:
        if ball.spin.angle < lightest.spin.angle:
            lightest = ball
    lightest.mass = lightest.mass**2
    return sum(ball.mass * ball.x[0] for ball in items)


@program
def each_iteration_builds_its_own(items):
    total = 0.0
    for world in parallel(2):
        own = [Ball(b.x.copy(), b.mass + world, Spin(0.0), b.partner) for b in items]
        for _ in range(2):
            for ball, rest in zip(own, items, strict=True):
                own[ball.partner].push(ball.x * rest.spin.angle)
                ball.spin = Spin(ball.spin.angle + ball.x[1])
        total += own[0].spin.angle
    return total


@program
def other_lists_hold_the_same_objects(items):
    for i, a in enumerate(items):
        for b in items[i + 1 :]:
            b.push(a.x)
    for ball in sorted([b for b in items if b.mass > 1], key=lambda b: -b.mass)[:2]:
        ball.spin.angle += ball.x[0]
    return items[-1].spin.angle


@program
def a_literal_list_is_indexed_at_run_time(items):
    bins = [Spin(0.0), Spin(1.0), Spin(2.0)]
    for ball in items:
        bins[ball.partner % 3].angle += ball.mass
    return bins[0].angle * bins[1].angle + bins[2].angle


@pytest.mark.parametrize("function", program.all)
def test_the_length_does_not_recompile_and_the_objects_are_left_as_cpython_leaves_them(function):
    compiled = interpreted(function)
    for count in (2, 3, 7):
        ours, theirs = balls(count), balls(count)
        before = [(ball, ball.spin) for ball in ours]
        assert compiled(ours) == pytest.approx(function(theirs), rel=1e-12)
        assert_same(ours, theirs)
        assert all(a is ball and b is ball.spin for (a, b), ball in zip(before, ours, strict=True))
    assert traces(compiled) == 1


@pytest.mark.parametrize("function", program.all[:2] + program.all[4:5])
def test_the_derivatives_are_lists_too(function):
    unspool.check_grad(interpreted(function), order=2)(balls(3))
    gradient = unspool.grad(function, device="interpreter")(balls(3))
    assert [type(ball) for ball in gradient] == [Ball] * 3 and gradient[0].partner is None
    _, slope = unspool.jvp(function, device="interpreter")(balls(3), tangents=gradient)
    assert slope == pytest.approx(sum(b.x @ b.x + b.mass**2 + b.spin.angle**2 for b in gradient))


def test_arrays_are_written_in_place_or_left_alone_as_in_cpython():
    pushed, moved = balls(3), balls(3)
    held = [pushed[0].x, moved[0].x]
    interpreted(arrays_are_written_and_objects_compared)(pushed)
    interpreted(fields_are_assigned_under_two_names)(moved)
    assert held[0] is pushed[0].x
    np.testing.assert_array_equal(held[1], balls(3)[0].x)


def test_ragged_arrays():
    def energy(rows, order):
        total = 0.0
        for k in order:
            rows[k] *= 2
            total += np.sum(rows[k] ** 2) * rows[k].shape[0]
        return total

    slope = unspool.grad(energy)
    for count in (9, 12):
        rows = [np.full((k % 4, 2), 1.0 + k) for k in range(count)]
        wanted = [8 * len(row) * row for row in rows]
        assert_same(slope(rows, np.arange(count)), wanted)
        np.testing.assert_array_equal(rows[1], 4.0)
    assert traces(slope) == 1


def test_items_are_replaced_added_and_removed():
    def edit(points, k):
        points[k] = points[k] + 1
        points.append(2 * points[0])
        if k:
            points.pop(0)

    compiled = interpreted(edit)
    for k in (0, 2):
        ours = [np.full(2, float(n)) for n in range(4)]
        theirs = copy.deepcopy(ours)
        compiled(ours, k)
        edit(theirs, k)
        assert_same(ours, theirs)


@dataclass
class Run:
    x: np.ndarray
    times: list
    states: list

    def advance(self, rate):
        self.x = self.x * rate
        self.times.append(self.times[-1] + 0.5 if self.times else 0.0)
        self.states += [self.x]


def logged(rate, run):
    for _ in range(2):
        run.advance(rate)
    return run.states[-1].sum() * sum(run.times + [1.0])  # noqa: RUF005


def test_a_history_from_python_grows_from_call_to_call():
    ours, theirs, compiled = Run(np.ones(50), [], []), Run(np.ones(50), [], []), interpreted(logged)
    times, states = ours.times, ours.states
    for _ in range(6):
        assert compiled(0.9, ours) == pytest.approx(logged(0.9, theirs))
        assert_same(ours, theirs)
    assert ours.times is times and ours.states is states
    assert traces(compiled) == 3  # For lists that are empty, short and long.
    unspool.check_grad(compiled)(0.9, ours)


def test_lists_of_numbers_inside_a_list():
    @dataclass
    class Vertex:
        position: list
        neighbours: list

    def relax(vertices, groups):
        for vertex in vertices:
            for k in vertex.neighbours:
                vertex.position[0] += vertices[k].position[1] * len(groups[k % 2])

    compiled = interpreted(relax)
    for count in (3, 6):
        ours = [Vertex([0.5, 1.0 + k], list(range(k))) for k in range(count)]
        theirs = copy.deepcopy(ours)
        compiled(ours, [[1], [2, 3]])
        relax(theirs, [[1], [2, 3]])
        assert ours == theirs
    assert traces(compiled) == 1


def test_what_needs_the_items_apart_still_compiles():
    def by_name(items):
        return sum(ball.mass for ball in items if ball.name != "ball 1")

    compiled = interpreted(by_name)
    assert compiled(balls(3)) == compiled(balls(3)) == 4.0
    assert traces(compiled) == 1
    heavy = interpreted(lambda items: items[1:])(balls(3))
    assert [ball.name for ball in heavy] == ["ball 1", "ball 2"]
    blocks = unspool.jacobian(lambda items: 2 * items[1].x, device="interpreter")(balls(2))
    np.testing.assert_array_equal(blocks[1].x, 2 * np.eye(3))


def test_what_changes_cannot_be_passed_twice():
    twice, sharing = balls(2) * 2, balls(3)
    sharing[2].x = sharing[0].x[::-1]
    assert interpreted(fields_are_read)(twice) == pytest.approx(fields_are_read(twice))
    with Refusal(ValueError, hint=()) as caught:
        interpreted(fields_are_assigned_under_two_names)(twice)
    assert code_in(str(caught.value)) == ["items"]
    with Refusal(ValueError, "`items`", "`items`", hint=()):
        interpreted(arrays_are_written_and_objects_compared)(sharing)


def item_in_two_lists_that_moves(spins):
    chosen = [spin for spin in spins if spin.angle > 0]
    spins.reverse()
    chosen[0].angle = 5.0
    return spins[0].angle


def item_that_was_replaced(spins):
    first = spins[0]
    spins[0] = spins[-1]
    first.angle = 3.0
    return spins[0].angle


@pytest.mark.parametrize(
    ("function", "line"),
    [
        (item_in_two_lists_that_moves, "spins.reverse()"),
        (item_that_was_replaced, "spins[0] = spins[-1]"),
    ],
)
def test_a_second_name_for_an_item_from_python_that_changes_is_refused(function, line):
    with Refusal(CompileError, at=line) as refusal:
        interpreted(function)([Spin(1.0), Spin(2.0)])
    assert function.__name__ in str(refusal.value)
