"""The command for real hardware, on the simulator and from a bare checkout."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import corpus
import numpy as np
import pytest

SCRIPT = Path(__file__).parents[2] / "bench/on_gpu.py"
# Each worker imports this in place of PyTorch.
BROKEN_RIVAL = "import os\nos.abort()\n"


def run(folder, *arguments):
    table = folder / "gpu.md"
    command = [sys.executable, SCRIPT, "--simulate", "--processes", "2", "--table", table]
    environment = os.environ | {"PYTHONPATH": str(folder)}
    done = subprocess.run([*command, *arguments], cwd=folder, env=environment, capture_output=True)
    assert table.exists(), done.stderr.decode()
    return done.returncode, table.read_text()


def test_it_goes_on_past_a_crash_and_writes_the_table(driver, tmp_path):
    for rival in ("torch", "jax", "warp"):
        (tmp_path / f"{rival}.py").write_text(BROKEN_RIVAL)
    (tmp_path / "numba.py").write_text("raise ImportError('NumPy is too new')\n")
    status, table = run(tmp_path, "nbody", "loop_starts_at_a_runtime_value")
    assert status == 1 and "Simulated" in table
    assert "- nbody (JAX), nbody (PyTorch), nbody (Warp): crashed" in table
    assert "- with_numba.py: ImportError: NumPy is too new" in table
    assert "| 1 of 1 |" in table
    assert re.search(r"\| nbody \| [\d,.]+ \| [\d,.]+ \| failed \| failed \| failed \|", table)


def session_of(monkeypatch, folder, *arguments):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    monkeypatch.setattr(sys, "argv", ["on_gpu.py", "--table", str(folder / "gpu.md"), *arguments])
    script = importlib.import_module("on_gpu")
    return script.Session(script._options())


def test_what_has_no_time_is_listed_in_the_tables(monkeypatch, tmp_path):
    session = session_of(monkeypatch, tmp_path, "--simulate", "--minutes", "0")
    session.checks(1)
    session.races()
    table = (tmp_path / "gpu.md").read_text()
    assert f"| 0 of {len(corpus.load())} |" in table and "| rigid_ant | failed |" in table
    assert table.count("\n- ") == 1 and table.endswith(f": {sys.modules['on_gpu'].Late()}\n")


def test_a_time_does_not_count_if_a_replay_gives_other_numbers(monkeypatch, tmp_path):
    session, right = session_of(monkeypatch, tmp_path, "wave"), np.array([1.0, 2.0, 3.0])
    session.raced["wave", "cpu"] = 0.5, right, right
    for last in 2 * right, right * np.nan, right[:2]:
        session.raced["wave", "unspool"] = 0.25, last, right
        table, _ = session.report()
        assert "| wave | failed | 500.00 |" in table
        assert re.search(r"- wave \(unspool\): .*250\.00.* (\de[+-]\d+|nan|inf)\n", table)


@pytest.mark.exhaustive
def test_the_bridges_pass_and_the_rivals_agree(driver, tmp_path):
    pytest.importorskip("torch"), pytest.importorskip("jax")
    status, table = run(tmp_path, "flux", "ctc", "torch_autograd", "jax_transformations")
    assert status == 0, table
    assert "| Bridges | 2 of 2 |" in table
    assert re.search(r"\| ctc \| [\d,.]+ \| [\d,.]+ \| - \| [\d,.]+ \|", table)
