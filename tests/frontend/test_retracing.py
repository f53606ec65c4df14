"""How often a function is traced."""

import re
from pathlib import Path

import numpy as np
import pytest
from support.diagnostics import Refusal
from support.tracing import assert_matches_python, traced

from unspool import CompileError, frontend, parallel
from unspool.frontend.symbolic.assumptions import Assumptions
from unspool.frontend.variables.state import Tracer


@pytest.fixture
def traces(monkeypatch):
    """A list that gets an item for each trace."""
    begun, begin = [], Assumptions.begin_trace
    monkeypatch.setattr(Assumptions, "begin_trace", lambda self: begun.append(begin(self)))
    return begun


def rows_in_a_kernel(tables):
    total = 0.0
    for i in parallel(len(tables[0])):
        for table in tables:
            total += table[i] @ table[i]
    return total


def unpacked(tables):
    total = 0.0
    for table in tables:
        first, *rest = table[0]
        total += first * rest[-1] + max(*table[1])
    return total


def crossed(tables):
    total = np.zeros(3)
    for table in tables:
        total += np.cross(table[0], table[1])
    return total


@pytest.mark.parametrize("function", [rows_in_a_kernel, unpacked, crossed])
def test_one_trace_finds_all_the_short_lengths(function, traces):
    tables = tuple(np.random.default_rng(0).random((12, 7, 3)))
    found, _ = traced(function, tables)
    assert found.lengths == tuple((leaf, 1, 3) for leaf in range(12))
    assert len(traces) == 2
    assert_matches_python(function, tables)


def test_one_trace_finds_all_the_arguments_that_must_be_dense(traces):
    def flat(tables):
        total = 0.0
        for table in tables:
            total += table.reshape(-1)[5]
        return total

    assert_matches_python(flat, tuple(np.arange(40.0).reshape(5, 8).T + k for k in range(6)))
    assert len(traces) <= 2


def test_a_branch_that_a_short_length_rules_out_need_not_compile():
    def only_vectors(v):
        w = np.cross(v, v + 1.0)
        return w if len(v) == 3 else {1, 2}

    assert_matches_python(only_vectors, np.arange(3.0))
    with Refusal(CompileError, "float64", "set", at="else {1, 2}"):
        traced(only_vectors, np.arange(5.0))


def test_a_loop_that_plainly_indexes_a_list_of_arrays_is_unrolled_at_once(traces):
    def blended(x):
        w = [x * 2, x + 1, x * x]
        total = 0.0
        for i, j in np.ndindex(3, 2):
            total += w[i][0] * w[j][1]
        for k in range(2):
            w[k] = w[k + 1] + total
        return w[0] - w[1]

    assert_matches_python(blended, np.arange(40.0))
    assert len(traces) == 1


def test_a_stale_trace_that_finds_nothing_more_is_cut_short(monkeypatch):
    def long(v):
        total = np.cross(v, v + 1.0)[0]
        for k in (*range(250), *range(250)):
            total = total * 0.5 + v[k % 3]
        return total

    stale, count = [], Tracer._count_step
    monkeypatch.setattr(
        Tracer, "_count_step", lambda cx: (stale.append(cx.assumptions.stale), count(cx))
    )
    assert_matches_python(long, np.arange(3.0))
    assert 0 < stale.count(True) < stale.count(False) / 3


def test_no_error_of_the_front_end_is_raised_but_through_its_context():
    """One that was would escape from a trace that is about to be discarded."""
    folder = Path(frontend.__file__).parent
    direct = re.compile(r"(raise|lambda:) (Compile|Argument|Shape)Error\(")
    files = [path.name for path in folder.rglob("*.py") if direct.search(path.read_text())]
    assert files == ["trace.py"]
