"""Functions that have no file: those of magics, of `python -c` and of the prompt."""

import subprocess
import sys
import types

import numpy as np
import pytest
from support.diagnostics import Refusal
from support.tracing import run

from unspool import CompileError

X = np.array([0.5, -1.5, 2.0])


@pytest.fixture(scope="module")
def shell():
    shells = pytest.importorskip("IPython.core.interactiveshell")
    from traitlets.config import Config

    main = sys.modules["__main__"]
    yield shells.InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shells.InteractiveShell.clear_instance()
    sys.modules["__main__"] = main


@pytest.mark.parametrize(
    "cell",
    [
        "%%time\ndef f(x):\n    return x[0] * 4",
        "%%time\n\n%pwd\ndef g(x):\n    return x[0] * 2\ndef f(x):\n    return 2 * g(x)",
        "%%capture\n%%time\ndef f(x):\n    return x[0] + 1.5",
        "%%prun -q\ndef f(x):\n    return x[0] / 0.25",
        "%time f = lambda x: x[2]",
        "%timeit -n 1 -r 1 globals().update(f=lambda x: 0.5 - x[1])",
    ],
)
def test_a_function_from_a_magic_compiles(shell, cell):
    shell.run_cell(cell).raise_error()
    assert run(shell.user_ns.pop("f"), X) == 2.0


def test_an_error_shows_the_line_of_its_own_timed_cell(shell):
    shell.run_cell("%%time\ndef first(x):\n    return id(x)")
    shell.run_cell("%%time\ndef second(x):\n    return x[0]")
    assert run(shell.user_ns["second"], X) == 0.5
    with pytest.raises(CompileError, match=r"line 2, in first\n    return id\(x\)"):
        run(shell.user_ns["first"], X)


def test_a_function_of_the_command_line_compiles():
    code = "import unspool\ndef f(x):\n    return x**3\nassert unspool.grad(f)(2.0) == 12"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_function_at_the_prompt_is_found_in_the_history_or_refused(monkeypatch):
    lines, typed = ["y = 1", "def f(x):", "    return 4.0 * x[0]", "f([1])"], {}
    exec(compile("\n".join(lines[1:3]), "<stdin>", "exec"), typed)
    with Refusal(CompileError, "`f`", hint="IPython"):
        run(typed["f"], X)
    history = types.SimpleNamespace(
        get_current_history_length=lambda: len(lines), get_history_item=lambda k: lines[k - 1]
    )
    monkeypatch.setitem(sys.modules, "readline", history)
    assert run(typed["f"], X) == 2.0
