"""Dicts and sets whose keys are run-time values, and the standard library's other helpers."""

import bisect
import copy
import heapq
import itertools
import math
import operator
from collections import defaultdict
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from support.diagnostics import Refusal, as_in_python
from support.tracing import Programs, assert_matches_python, assert_same, run

import unspool
from unspool import CompileError, parallel

program = Programs()
POINTS = np.random.default_rng(0).random((40, 2))


def shortest_path(x):
    cost, start, goal = x.reshape(-1, 8), (0, 0), (len(x) // 4 - 1, 7)
    best, came_from, closed, frontier = {start: 0.0}, {start: None}, set(), [(0.0, start)]
    while frontier:
        _, here = heapq.heappop(frontier)
        if here in closed:
            continue
        closed.add(here)
        for i, j in ((here[0] + 1, here[1]), (here[0], here[1] + 1)):
            if i > goal[0] or j > goal[1]:
                continue
            if (length := best[here] + cost[i, j]) < best.get((i, j), math.inf):
                best[i, j], came_from[i, j] = length, here
                heapq.heappush(frontier, (length, (i, j)))
    steps, here = 0, goal
    while here is not None:
        steps, here = steps + 1, came_from[here]
    return best[goal] * steps


@program
def cells_of_neighbours(x):
    cells, density = defaultdict(list), np.zeros(len(x))
    for i, p in enumerate(x):
        cells[int(4 * p[0]), int(4 * p[1])].append(i)
    for i in parallel(len(x)):
        for step in range(-1, 2):
            for j in cells.get((int(4 * x[i, 0]) + step, int(4 * x[i, 1])), []):
                density[i] += np.sum((x[i] - x[j]) ** 2)
    return density @ density


@program
def removal_keeps_the_order_of_insertion(x):
    table, total = {k: p[0] for k, p in enumerate(x)}, 0.0
    for k in range(len(x)):
        if k % 7:
            total += table.pop(k * 3 % len(x), 1.0)
        else:
            table[-k] = table.setdefault(k, 2.0) * x[k, 1]
    for key, value in table.items():
        total = 0.9 * total + key * value
    return total + max(table, key=table.get) + len(table.keys())


def tally(counts, name, amount):
    counts[name] = counts.get(name, 0) + amount


@program
def a_helper_changes_it(x):
    counts = {}
    for a, b in x:
        tally(counts, "low" if a < 0.5 else "high", b)
    return counts["low"] * counts["high"]


@program
def ints_and_floats_are_one_key(x):
    table = {float(k): 1.0 for k in range(len(x))}
    table[0.5] = x[0, 0]
    return (len(x) - 1 in table) + (-0.0 in table) + (math.nan in table) + table[0.5]


@program
def each_iteration_has_its_own(x):
    total = 0.0
    for i in parallel(len(x) // 10):
        sums = defaultdict(float)
        for a, b in x[i:]:
            sums[int(a * 5)] += b
        total += max(sums.values())
    return total


@dataclass(frozen=True)
class Cell:
    row: int
    column: int


@program
def a_dict_of_dicts_with_structs_for_keys(x):
    graph = {}
    for k, (a, b) in enumerate(x):
        graph.setdefault(Cell(int(a * 2), int(b * 2)), {})[k % 3] = a * b
    return sum(cell.row * k * weight for cell in graph for k, weight in graph[cell].items())


def operations_on_sets(x):
    a, b = {int(p[0] * 30) for p in x}, set((x[:, 1] * 30).astype(int))
    only = a - b
    only.discard(min(only))
    return x[sorted(only)[0], 0] + sum(a & b) + len(a | {99}) + a.isdisjoint(b) + (only <= a)


@program
def rows_are_zipped(x):
    rows = [(k, p[0] ** 2) for k, p in enumerate(x)]
    times, values = zip(*sorted(rows, key=operator.itemgetter(1)), strict=True)
    return np.dot(times, values) + values[0]


@program
def a_list_is_kept_in_order(x):
    kept = []
    for value in x[:, 0]:
        bisect.insort(kept, value)
    return kept[bisect.bisect_left(kept, 0.5)] + heapq.nlargest(3, kept)[-1]


@program
def iterators(x):
    signed = map(operator.mul, x[:, 0], itertools.cycle((1, -1)))
    sums = itertools.dropwhile(lambda total: total < 1, itertools.accumulate(signed, initial=0.5))
    return sum(sums) + sum(itertools.repeat(x[0, 1], len(x)))


SLOW = [pytest.param(f, marks=pytest.mark.exhaustive) for f in (shortest_path, operations_on_sets)]


@pytest.mark.parametrize("function", [*program.all, *SLOW])
def test_the_value_is_cpythons(function):
    assert_matches_python(function, POINTS)


@pytest.mark.exhaustive
@pytest.mark.parametrize("function", [cells_of_neighbours, each_iteration_has_its_own])
def test_derivatives_pass_through_the_values(function):
    unspool.check_grad(function)(POINTS)


def advance(state, dt):
    state["x"] = state["x"] * (1 + dt)
    state["steps"] += 1


def simulate(dt, state, bodies):
    own = [{"x": body["x"].copy(), "steps": 0} for body in bodies]
    for body in bodies:
        advance(own[body["steps"]], dt)
        advance(body, own[0]["x"][0])
        advance(state, dt)
    state["total"] = sum(np.sum(value) for value in state.values())
    return state["total"], own, SimpleNamespace(**state)


def test_dicts_that_serve_as_records_change_as_in_cpython():
    compiled = unspool.jit(simulate, device="interpreter")
    for count in (2, 5):
        bodies = [{"x": np.full(2, 1.0 + k), "steps": k // 2} for k in range(count)]
        ours = (0.5, {"x": np.ones(3), "steps": 0}, bodies)
        theirs = copy.deepcopy(ours)
        got, wanted = compiled(*ours), simulate(*theirs)
        assert_same((got, ours), (wanted, theirs))
        assert type(got[1][0]) is dict and list(ours[1]) == list(theirs[1])


def test_python_gets_a_dict_and_a_set():
    def grouped(keys):
        groups = {}
        for position, key in enumerate(keys):
            groups.setdefault(key, []).append(position)
        return groups, set(keys)

    keys = np.arange(20) * 7 % 5
    got, wanted = unspool.jit(grouped, device="interpreter")(keys), grouped(keys)
    assert got == wanted and list(got[0]) == list(wanted[0])


def test_errors_are_cpythons():
    def lookup(n, key, grows):
        table = {k: k for k in range(n)}
        for k in table:
            if grows:
                table[-k - 1] = 0
        return table[key]

    with pytest.raises(KeyError, match="7"):
        run(lookup, 3, 7, False)
    with as_in_python(lookup, 3, 0, True, at="for k in table:"):
        run(lookup, 3, 0, True)


def test_the_order_of_a_set_is_refused():
    with Refusal(CompileError, "set", at="list(set(x))", hint="sorted"):
        run(lambda x: list(set(x)), np.arange(20))
