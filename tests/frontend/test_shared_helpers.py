"""A helper that is called from many sites is traced once for each signature."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
from support.diagnostics import Refusal
from support.tracing import Programs, assert_matches_python, run, traced

import unspool
from unspool import CompileError, parallel
from unspool.frontend.flow import frames
from unspool.frontend.procedures import sharing
from unspool.ir import nodes
from unspool.ir.traverse import walk_module

program = Programs()
X = np.random.default_rng(0).standard_normal(48)
GAIN, OFFSETS = 1.25, np.array([0.1, 0.2, 0.3])
SITES = (0, 1, 2, 3, 4, 5)  # A loop over a tuple is unrolled, so it makes a site for each item.


@pytest.fixture
def eager(monkeypatch):
    """Share every helper from its second site on, however small it is."""
    for name, least in dict(_MANY_SITES=1, _FEW_STEPS=0).items():
        monkeypatch.setattr(sharing, name, least)


@pytest.fixture
def bodies(monkeypatch):
    """How often the body of each helper is traced."""
    counts, enter = Counter(), frames.enter

    def counted(cx, frame, variables):
        counts[frame.name] += 1
        return enter(cx, frame, variables)

    monkeypatch.setattr(frames, "enter", counted)
    return counts


def calls_of(function, *args):
    code = walk_module(traced(function, *args)[0].function.body.ops)
    return [op for op in code if isinstance(op, nodes.Call)]


def turn(q, p, rate):
    t = rate * np.cross(q[1:], p)
    return np.tanh(p + q[0] * t + np.cross(q[1:], t)) * GAIN + OFFSETS[:3]


def test_all_sites_call_one_callee(bodies):
    def chain(q, p):
        for k in tuple(range(64)):
            p = turn(q[k], p, 2.0 + k / 64)
        return p @ p

    args = (np.random.default_rng(0).random((64, 4)), np.ones(3))
    calls = calls_of(chain, *args)
    assert len(calls) == 64 and len({call.callee for call in calls}) == 1
    assert bodies["turn"] <= 8
    assert_matches_python(chain, *args)


def test_whole_vectors_go_by_value_though_other_sites_pass_rows(eager):
    def chain(q, p):
        for k in SITES:
            p = turn(q[k], turn(-q[k], p, 1.0), 1.0)
        return p

    calls = calls_of(chain, np.ones((6, 4)), np.ones(3))
    arrays = {c.callee: [v.name for v in c.operands if v.is_array] for c in calls}
    assert sorted(arrays.values()) == [["OFFSETS"], ["q", "OFFSETS"]]


def test_a_small_helper_is_shared_only_if_it_has_many_sites():
    def wobble(a, b):
        return np.sin(a) * b + np.exp(-a * a)

    def chain(parts):
        a = 0.5
        for part in parts:
            a = wobble(a, part)
        return a

    assert [len(calls_of(chain, tuple(X[:n]))) for n in (8, 16)] == [0, 16]


def test_an_expression_of_large_arrays_is_left_to_fuse_into_its_caller(eager):
    def blend(a, b):
        return 0.5 * a + b

    assert not calls_of(lambda x: (blend(x, x) * blend(x, x) * blend(x, x)).sum(), X)


def test_a_few_sites_are_traced_in_place():
    def three(q, p):
        return turn(q[0], turn(q[1], turn(q[2], p, 1.0), 1.0), 1.0)

    assert not calls_of(three, np.ones((3, 4)), np.ones(3))


def test_nested_helpers_are_traced_in_linear_time(bodies):
    def level(inner):
        def both(v):
            return inner(inner(v) * 0.5)

        return both

    f = np.sin
    for _ in range(12):
        f = level(f)
    assert_matches_python(f, 0.5)
    assert bodies["both"] < 300


@dataclass
class Body:
    position: np.ndarray
    mass: float

    def moved(self, by):
        return Body(self.position + by / self.mass, self.mass * 1.1)

    def feed(self, amount):
        self.mass += amount


def pick(a, b, c):
    return a if c > 0 else b


def shift(target, source):
    target[1:] = source[:-1] * 0.5 + 1.0


def add_into(v, w):
    v += w
    return v[::-1]


def both(v):
    w = v * 2.0
    return w, w, v


def read_late(v, table, k):
    table[k] += 1.0
    return v[k]


@program
def results_that_may_be_arguments(x):
    a, b = np.array([x[0], x[1]]), np.array([x[2], x[3]])
    for k in SITES:
        pick(a, b, x[k])[k % 2] += 1.0
    return a, b


@program
def arguments_that_overlap_at_one_site(x):
    a, b = x.copy(), x * 2.0
    for k in SITES:
        shift(a, b)
        shift(b, a if x[k] > 0 else b)
    return a, b


@program
def writes_to_small_vectors(x):
    v = np.array([x[0], x[1], x[2]])
    for k in SITES:
        add_into(v, x[k] * np.ones(3))[0] *= 2.0
    return v


@program
def results_that_are_one_array(x):
    v = np.array([x[0], x[1]])
    for k in SITES:
        a, b, c = both(v)
        a += k
        c *= 0.5
        v = b + v
    return v


@program
def a_vector_written_under_another_name(x):
    a, b, total = np.zeros(2), np.ones(2), 0.0
    for k in SITES:
        c = a
        for _ in range(int(x[k] > 0)):
            c = b
        total += read_late(a, c, k % 2)
    return total


@program
def structs(x):
    body = Body(x[:3] * 1.0, 2.0)
    for k in SITES:
        body = pick(body, body.moved(x[k]), 0)
        body.feed(x[k] ** 2)
    return body.position, body.mass


@program
def closures(x):
    scale, count = x[0], 0

    def scaled(v):
        return np.sin(v) * scale

    def counted(v):
        nonlocal count
        count += 1
        return scaled(v)

    total = 0.0
    for k in SITES:
        scale = scale + counted(x[k])
        total += scaled(total)
    return total, count


def by_literal(x, k, p, parts):
    return abs(x[k]) ** p + len(parts[:k]) + (0.5 if k == 2 else x[0])


def exact(seed, x):
    return seed * 6364136223846793005 % 1000003 * x


@program
def keywords_in_any_order(x):
    def affine(v, scale, shift):
        return v * scale + shift

    total = 0.0
    for k in SITES:
        total += affine(x[k], scale=x[0], shift=x[1]) * affine(shift=x[2], scale=x[3], v=x[k])
    return total


@program
def literals_that_must_be_known(x):
    total = 0.0
    for k in SITES:
        total += by_literal(x, k, 0.5 * k, (1, 2, 3)) + exact(k, x[0])
    return total


def deposit(bins, v, k):
    bins[k] += v
    return v * v


@program
def in_a_parallel_loop(x):
    bins, total = np.zeros(6), 0.0
    for i in parallel(len(x) - 6):
        for k in SITES:
            total += deposit(bins, x[i + k], k)
    return bins, total


def smooth(u):
    out = u.copy()
    for i in parallel(1, len(u) - 1):
        out[i] = 0.5 * (u[i - 1] + u[i + 1])
    return out[1:], out.reshape(-1, 1).sum()


@program
def around_a_parallel_loop(x):
    total = 0.0
    for _ in SITES:
        x, part = smooth(x)
        total += part
    return x, total


def power(v, k):
    return 1.0 if k == 0 else v * power(v, k - 1)


@program
def around_a_recursion(x):
    total = 0.0
    for k in SITES:
        total += power(x[k], k) + power(x[0], int(abs(x[k]) * 3))
    return total


def bump(a):
    a[0] += 1.0
    return a[0]


@program
def an_update_reads_its_element_first(x):
    y = x.copy()
    for _ in SITES:
        y[0] += bump(y)
    return y


@pytest.mark.parametrize("function", program.all)
def test_shared_helpers_match_python(function, eager):
    assert calls_of(function, X)
    assert_matches_python(function, X)


def test_a_literal_keeps_a_narrow_type_narrow(eager):
    def floor_at(v, least):
        return least if v < least else v

    def outer(v):
        for least in (0.25, 0.5, 0.75):
            v = floor_at(v, least)
        return v

    assert run(outer, np.float32(0.1)).dtype == np.float32


def test_each_site_has_its_own_short_lengths_compiled_in(eager):
    def spread(table):
        return (table @ table[0]).sum()

    def outer(tables):
        return [spread(table) for table in tables]

    tables = tuple(np.ones((50, n)) for n in (40, 40, 3, 3, 40, 2))
    assert traced(outer, tables)[0].lengths == ((2, 1, 3), (3, 1, 3), (5, 1, 2))


def test_an_error_at_run_time_names_its_own_site(eager):
    def fetch(x, k):
        return x[k]

    def outer(x, k):
        a = fetch(x, k)
        b = fetch(x, k + 50)
        return a + b + fetch(x, k + 1)

    assert len(calls_of(outer, X, 0)) == 3
    with pytest.raises(IndexError, match=r"(?s)in outer\s+b = fetch.*in fetch\s+return x\[k\]"):
        run(outer, X, 0)


def test_a_certain_race_is_seen_through_a_call(eager):
    def put(out, i, v):
        out[i] = v

    def outer(out, x):
        put(out, 0, 1.0)
        for i in parallel(len(x)):
            put(out, i, x[i])
            put(out, i + 1, x[i])

    lines = "put(out, i + 1, x[i])", "out[i] = v", "put(out, i, x[i])", "out[i] = v"
    with Refusal(CompileError, "`out`", at=lines, hint="`+=`"):
        run(outer, X.copy(), X)


@unspool.custom_gradient(lambda v, out, cotangent: 3.0 * cotangent)
def straight_through(v):
    return np.floor(v)


def test_derivatives_pass_through_calls(eager):
    def step(v, scale):
        return straight_through(v) + scale * v

    def outer(v):
        for k in SITES:
            v = step(v, 0.5 * k)
        return v

    slope = unspool.grad(outer, device="interpreter")(0.3)
    assert slope == pytest.approx(np.prod([3.0 + 0.5 * k for k in SITES]))
