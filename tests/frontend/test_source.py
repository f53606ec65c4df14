"""The source that is compiled is the code that Python would run, however it was written."""

import linecache
import os
import runpy
import sys

import numpy as np
import pytest
from support.diagnostics import Refusal
from support.tracing import assert_matches_python, run, traced

from unspool import CompileError, grad
from unspool.frontend.syntax import source
from unspool.ir.traverse import walk

X = np.array([0.5, -1.5, 2.0])


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        path = tmp_path / "program.py"
        path.write_bytes(text.encode(encoding))
        return runpy.run_path(str(path))["f"]

    return load


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
def test_annotations_may_use_names_that_only_a_type_checker_has(load):
    text = """
import dataclasses, unspool

@dataclasses.dataclass
class Box:
    held: Tensor

def rule(x: Tensor, result: Tensor, g: Tensor):
    return 3 * g

@unspool.custom_gradient(rule)
def same(x: Tensor) -> Tensor:
    return x

def f(x: Tensor) -> Scalar:
    def first(box: Box) -> Scalar:
        return box.held[0]

    return same(first(Box(x)))
"""
    np.testing.assert_array_equal(grad(load(text))(X), [3, 0, 0])


SPELLINGS = {
    "tabs and CRLF": "if 1:\r\n\tdef f(x):\r\n\t\treturn x[1]\r\n",
    "text at the margin": """
class A:
    def f(x):
        '''A docstring
that goes on here.'''
# A comment.
        return (x[0] +
1)
f = A.f
""",
    "names beyond ASCII": "def f(ξ):\n    Δt, ﬁn = ξ[0], 2\n    return Δt * fin\n",
    "names of other languages": "def f(x):\n    int, fn, void = x\n    return int * fn - void\n",
    "aliased imports": """
import numpy as n
from math import exp as e, pi
from unspool import parallel as p
def f(x):
    t = 0
    for i in p(3): t += e(n.sin(x[i])) * pi
    return t
""",
    "annotations": """
from __future__ import annotations
def f(x: Any) -> float:
    y: Real
    def g(v: Real = 2) -> Real: return v * x[0]
    y: Real = g()
    return y
""",
    "lambdas on one line": "g, f = lambda x: lambda k: x[1] * k, lambda x: g(x)(3)\n",
    "one name defined twice": "if 0:\n    def f(x): return x[0]\nelse:\n    def f(x): return x[1]",
    "decorators": "def same(g): return g\n@same\n\n@same\ndef f(x): return x[2]\n",
    "a private method": """
class A:
    def __g(self, x): return x[1]
    def h(self, x): return self.__g(x)
f = A().h
""",
}


@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
def test_source_compiles_as_users_write_it(load, text):
    assert_matches_python(load(text), X)


def test_the_declared_encoding_is_used(load):
    assert run(load("# coding: latin-1\ndef f(é): return é[2]\n", "latin-1"), X) == 2.0


def test_a_notebook_cell_compiles(monkeypatch):
    text, name, cell = "def f(x):\n    return x[0] * 4\nf([1])\n", "<cell 3>", {}
    monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(True), name))
    exec(compile(text, name, "exec"), cell)
    assert run(cell["f"], X) == 2.0


def test_missing_source_is_named():
    with Refusal(CompileError, "`<lambda>`", hint="`eval`"):
        run(eval("lambda x: x[0]"), X)


@pytest.mark.parametrize(
    "edited",
    [
        "def f(x):\n    if x[0] > 1:\n        x[0] = 1.5\n        x[1] = 2\n    return x[1]\n",
        "def f(x):\n    if x[0] > 1:\n        x[0] = 1.0\n    x[1] = 2\n    return x[1]\n",
        "def f(x:\n",
    ],
)
def test_a_file_that_was_edited_after_loading_is_not_believed(load, edited):
    f = load("def f(x):\n    if x[0] > 1:\n        x[0] = 1.0\n        x[1] = 2\n    return x[1]\n")
    with open(f.__code__.co_filename, "w") as file:
        file.write(edited)
    os.utime(f.__code__.co_filename, (0, 0))
    with Refusal(CompileError, "`f`", at=edited.splitlines()[0]):
        run(f, X)


def depth(ops):
    return max((1 + depth(block.ops) for op in ops for block in op.blocks), default=0)


def test_long_ladders_and_sums_give_shallow_ir(load):
    returns = "".join(f"    if x[0] < -{k + 1}: return {k}\n" for k in range(150))
    rungs = "".join(f"    elif x[2] == {k}: y = {k} * x[1]\n" for k in range(100))
    f = load(f"def f(x):\n{returns}    if x[0] < 0: y = 0\n{rungs}    return y{' + x[0]' * 900}\n")
    assert depth(traced(f, X)[0].function.body.ops) < 30
    assert_matches_python(f, X)


@pytest.mark.parametrize(("start", "field"), [("0", ""), ("Sum(0, x)", ".value")])
def test_a_deep_nest_is_traced_without_blowing_up(load, start, field):
    """Each level widens its own variable, so naive retracing would take 2**18 passes."""
    down = "".join(f"{' ' * k} s{k} = {start}\n{' ' * k} for i in range(n):\n" for k in range(18))
    up = "".join(
        f"{' ' * k}  s{k} = {start.replace('0', f's{k}{field} + s{k + 1}{field}')}\n"
        for k in reversed(range(18))
    )
    head = "import collections\nSum = collections.namedtuple('Sum', 'value data')\ndef f(x, n):\n"
    last = f"{' ' * 19}s18 = {start.replace('0', 'x[0]')}\n"
    assert run(load(f"{head}{down}{last}{up} return s0{field}\n"), X, 1) == 0.5


def test_a_program_beyond_the_limits_is_refused(load):
    def tower(height, body):
        levels = (f"def g{k + 1}(v): return {body.replace('g', f'g{k}')}\n" for k in range(height))
        return load(f"def g0(v): return v * 2\n{''.join(levels)}f = g{height}\n")

    assert len(list(walk(traced(tower(39, "g(v)"), 1.0)[0].function.body.ops))) == 1
    with Refusal(CompileError, 40, at="def g41"):
        run(tower(41, "g(v)"), 1.0)
    with Refusal(CompileError, "10,000", at="def g30"):
        run(tower(30, "g(g(v))"), 1.0)


def test_a_function_that_is_too_long_is_refused_before_it_is_parsed(load, monkeypatch):
    f = load("def f(v):\n" + f"    v = {' * '.join('v' * 100)}\n" * 2001 + "    return v\n")
    monkeypatch.setattr(source, "_definitions", lambda text: pytest.fail("it was parsed"))
    with Refusal(CompileError, "200,000", at="def f(v):"):
        run(f, 1.0)
