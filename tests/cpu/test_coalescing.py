"""Gathers and scatters of adjacent elements, made together, do what they would one by one."""

from functools import partial

import numpy as np
import pytest
from support.processors import PROCESSORS, compiled, overrate_work

from unspool.backends.cpu.schedule import choices
from unspool.backends.cpu.schedule.facts import FunctionFacts
from unspool.backends.interpreter import interpret
from unspool.ir import build, nodes
from unspool.ir.types import F32, F64, I64, Array

OUT_OF_RANGE = nodes.Failure(IndexError, "index {} of {}")


def row_moves(element, width):
    def body(picks, table, sums, copies):
        def iteration(i):
            pick = build.load(picks, [i])

            def move():
                row = build.index(pick, build.dim(table, 0), OUT_OF_RANGE)
                for k in [*range(1, width), 0]:
                    value = build.load(table, [row, k]) + build.load(copies, [i, k])
                    build.add_to(sums, [row, k], value)
                    build.store(copies, [i, k], value * (k + 2))

            build.if_(pick < 100, move)

        build.parallel([build.dim(picks, 0)], iteration)

    rows = Array(element, (None, width))
    return build.function("moves", [Array(I64, (None,)), rows, rows, rows], body)


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize(("element", "width"), [(F32, 2), (F32, 3), (F32, 7), (F64, 3), (F64, 4)])
def test_rows_are_moved_whole(element, width, processor, monkeypatch):
    options = choices._options
    monkeypatch.setattr(choices, "_options", lambda *given: [next(options(*given))])
    overrate_work(monkeypatch)
    function, rng = row_moves(element, width), np.random.default_rng(0)
    assert len(FunctionFacts(function, PROCESSORS[processor]).runs) >= 2 * width
    run = compiled(function, processor)
    for lowest in (0, -5):  # A negative index takes the rare path.
        picks = np.where(rng.random(75) < 0.3, 100, rng.integers(lowest, 5, 75))
        got = [rng.integers(-9, 9, (n, width)).astype(element.dtype) for n in (5, 5, 75)]
        wanted = [array.copy() for array in got]
        run([picks, *got], 0)
        interpret(function, [picks, *wanted])
        for a, b in zip(got, wanted, strict=True):
            np.testing.assert_array_equal(a, b)


def test_an_access_passes_no_write_to_its_array_and_no_check_of_its_index():
    def body(a, b, i, j):
        build.load(a, [i])
        build.store(a, [j], 1.0)
        build.load(a, [i + 1])
        build.store(a, [j + 1], 1.0)
        build.load(b, [i])
        build.check(i + 1 < build.dim(b, 0), OUT_OF_RANGE, i, j)
        build.load(b, [i + 1])

    function = build.function("f", [Array(F32, (None,))] * 2 + [I64] * 2, body)
    assert not FunctionFacts(function, next(iter(PROCESSORS.values()))).runs


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize(("element", "descending"), [(F32, False), (F64, False), (F64, True)])
def test_a_walk_along_rows_moves_several_trips_at_once(element, descending, processor, monkeypatch):
    options = choices._options
    monkeypatch.setattr(choices, "_options", lambda *given: [next(options(*given))])

    def body(a, b, c, trips):
        def row(i):
            shared = i % 5 if descending else i

            def trip(k, total):
                total += build.load(a, [i, k + 1])
                build.store(b, [i, k], total)
                build.add_to(c, [shared, k], total)
                return [total]

            walk = partial(build.for_, trips, [build.zero(element)], trip, descending)
            build.if_(build.load(a, [i, 0]) < 4, lambda: walk()[:0])

        build.parallel([build.dim(a, 0)], row)

    function = build.function("walk", [*[Array(element, (None, None))] * 3, I64], body)
    assert len(FunctionFacts(function, PROCESSORS[processor]).row_steps) == 3
    run, rng = compiled(function, processor), np.random.default_rng(0)
    for trips in (0, 3, 4, 10, 16, 39):
        got = list(rng.integers(-9, 9, (3, 37, 40)).astype(element.dtype))
        wanted = [array.copy() for array in got]
        run([*got, trips], 0)
        interpret(function, [*wanted, trips])
        np.testing.assert_array_equal(got, wanted)
