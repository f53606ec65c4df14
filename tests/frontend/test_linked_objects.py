"""Objects that link to each other, are in several lists, or are of several classes."""

import copy
import enum
import heapq
import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pytest
from support.diagnostics import Refusal
from support.tracing import Programs, assert_matches_python

import unspool
from unspool import CompileError, parallel

program = Programs()
POINTS = np.random.default_rng(0).random((17, 2))


class Tree:
    def __init__(self, key):
        self.key, self.left, self.right = key, None, None

    def add(self, key):
        if key < self.key:
            if self.left is None:
                self.left = Tree(key)
            else:
                self.left.add(key)
        elif self.right == None:  # noqa: E711
            self.right = Tree(key)
        else:
            self.right.add(key)

    def weight(self, depth):
        below = [side.weight(depth + 1) for side in (self.left, self.right) if side]
        return depth * self.key + sum(below)


@program
def search_tree(x):
    tree = Tree(x[0, 0])
    for key in x[1:, 0]:
        tree.add(key)
    return tree.weight(1)


class Body:
    def __init__(self, position):
        self.position, self.velocity = position.copy(), np.zeros(2)
        self.trail = []


class Quad:
    """It gains `children` only when it is split."""

    def __init__(self, centre, half):
        self.centre, self.half = centre, half
        self.mass, self.moment = 0, np.zeros(2)
        self.body = None
        self.is_split = False

    def insert(self, body):
        if self.mass == 0:
            self.body = body
        else:
            if not self.is_split:
                self.split()
            self.child(body).insert(body)
        self.mass += 1
        self.moment += body.position

    def split(self):
        corners = itertools.product((-0.5, 0.5), repeat=2)
        self.children = [
            Quad(self.centre + self.half * np.array(c), self.half / 2) for c in corners
        ]
        self.is_split = True
        self.child(self.body).insert(self.body)
        self.body = None

    def child(self, body):
        above = body.position > self.centre
        return self.children[2 * above[0] + above[1]]

    def potential(self, body):
        if self.mass == 0 or self.body is body:
            return 0.0
        distance = np.linalg.norm(self.moment / self.mass - body.position)
        if not self.is_split or self.half < 0.3 * distance:
            return -self.mass / distance
        return sum(child.potential(body) for child in self.children)


def barnes_hut(x):
    bodies, root, total = [Body(p) for p in x], Quad(np.full(2, 0.5), 0.5), 0.0
    for body in bodies:
        root.insert(body)
    for i in parallel(len(bodies)):
        total += root.potential(bodies[i])
    return total


class Span:
    def __init__(self, x, parent=None):
        self.depth = 0 if parent is None else parent.depth + 1
        if len(x) > 2:
            self.halves = Span(x[: len(x) // 2], self), Span(x[len(x) // 2 :], self)
            self.total = self.halves[0].total * self.halves[1].total
        else:
            self.total = self.depth * x.sum()


@program
def constructor_that_calls_itself(x):
    return Span(x[:, 0]).halves[1].total


class Link(NamedTuple):
    value: float
    rest: object


@program
def chain_of_tuples(x):
    head, total = None, 0.0
    for value in x[:, 0]:
        head = Link(value, head)
    while head:
        total, head = 0.5 * total + head.value, head.rest
    return total


def survivors(x):
    bodies = [Body(p) for p in x]
    for _ in range(len(x) // 8):
        for a, b in itertools.combinations(bodies, 2):
            a.velocity += 0.01 * (b.position - a.position)
        for body in bodies:
            body.position = body.position + body.velocity
            body.trail.append(body.position[0])
        bodies = [body for body in bodies if body.position[0] < 0.8]
        bodies.remove(max(bodies, key=lambda body: body.position[1]))
    return bodies


@program
def list_that_is_filtered_again_and_again(x):
    return sum(sum(body.trail) for body in survivors(x))


@dataclass
class Spin:
    angle: float


@program
def one_object_in_every_row(x):
    spin = Spin(0.0)
    spins = [spin for _ in x]
    spins[0].angle = x[0, 0]
    return spins[1].angle + spin.angle


@program
def old_name_of_an_item(x):
    spins = [Spin(0.0) for _ in x]
    spins.append(last := Spin(0.0))
    twin = copy.copy(last)
    spins[len(x)].angle = x[0, 0]
    return last.angle + twin.angle


@program
def item_in_two_lists_that_moves(x):
    spins = [Spin(p[0]) for p in x]
    chosen = [spin for spin in spins if spin.angle > 0]
    spins.reverse()
    chosen[0].angle = 5 * x[3, 1]
    return spins[0].angle + spins[-1].angle


@program
def item_that_was_replaced(x):
    spins = [Spin(p[0]) for p in x]
    first = spins[0]
    spins[0] = Spin(2.0)
    first.angle *= 3
    return spins[0].angle * first.angle


@program
def item_among_nones(x):
    spins, spin = [None] * len(x), Spin(0.0)
    spins[1] = spin
    spins[1].angle = x[0, 0]
    return spin.angle


@dataclass
class Disc:
    radius: float

    def distance(self, p):
        return np.linalg.norm(p) - self.radius


@dataclass
class Wall:
    normal: np.ndarray
    hits: int = 0

    def distance(self, p):
        return self.normal @ p


def shapes_of(x):
    return [Disc(p[1]) if p[0] > 0.5 else Wall(p.copy()) for p in x]


@program
def items_of_two_classes(x):
    shapes = shapes_of(x)
    for shape in shapes:
        if isinstance(shape, Wall):
            shape.hits += 1
    walls = sum(shape.hits for shape in shapes if isinstance(shape, Wall))
    return walls * sum(shape.distance(x[0]) ** 2 for shape in shapes)


class Kind(enum.Enum):
    ARRIVE, LEAVE = 1, 2


@dataclass(order=True)
class Event:
    time: float
    name: str
    kind: Kind = field(compare=False)


@program
def queue_of_named_events(x):
    queue, total = [], 0.0
    for time, chance in x:
        kind = Kind.ARRIVE if chance > 0.5 else Kind.LEAVE
        heapq.heappush(queue, Event(time, "late", kind))
        heapq.heappush(queue, Event(time, "early", Kind.LEAVE))
    while queue:
        event = heapq.heappop(queue)
        total = 0.9 * total + event.time * (event.name == "early") - (event.kind is Kind.ARRIVE)
    return total


@pytest.mark.parametrize(
    "function", [*program.all, pytest.param(barnes_hut, marks=pytest.mark.exhaustive)]
)
def test_objects_are_shared_as_in_cpython(function):
    assert_matches_python(function, POINTS)


@pytest.mark.exhaustive
@pytest.mark.parametrize("function", [search_tree, items_of_two_classes])
def test_derivatives_follow_the_links(function):
    unspool.check_grad(function)(POINTS)


@pytest.mark.parametrize("function", [survivors, shapes_of])
def test_python_gets_the_objects(function):
    got, wanted = unspool.jit(function, device="interpreter")(POINTS), function(POINTS)
    assert [type(item) for item in got] == [type(item) for item in wanted]
    for ours, theirs in zip(got, wanted, strict=True):
        for name, value in vars(theirs).items():
            np.testing.assert_allclose(getattr(ours, name), value)


def test_a_recursion_without_an_end_raises():
    def endless(x):
        return 1 + endless(x * 0.5)

    with pytest.raises(RecursionError):
        unspool.jit(endless)(1.0)


def test_a_tree_cannot_be_returned():
    def grown(x):
        tree = Tree(0.5)
        for key in x[:, 0]:
            tree.add(key)
        return tree

    with Refusal(CompileError, "Tree", at="def grown(x):") as refusal:
        unspool.jit(grown)(POINTS)
    assert __file__ in str(refusal.value)
