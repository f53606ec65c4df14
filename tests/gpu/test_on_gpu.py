"""The command for real hardware, on the simulator and from a bare checkout."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import corpus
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
    status, table = run(tmp_path, "nbody", "loop_starts_at_a_runtime_value")
    assert status == 1 and "Simulated" in table and "- nbody, JAX: crashed" in table
    assert "| The corpus, to second order | 1 of 1 |" in table
    assert re.search(r"\| nbody \| [\d,.]+ \| [\d,.]+ \| failed \| failed \| failed \|", table)


def test_what_has_no_time_is_listed_in_the_tables(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    monkeypatch.setattr(sys, "argv", ["on_gpu.py", "--simulate", "--minutes", "0"])
    script = importlib.import_module("on_gpu")
    session = script.Session(script._options())
    session.checks(1)
    races, count = session.races(), len(corpus.load())
    assert f"| 0 of {count} |" in session.table_of_checks() and "| rigid_ant | failed |" in races
    assert set(map(str, session.failures.values())) == {"out of time"}


@pytest.mark.exhaustive
def test_the_bridges_pass_and_the_rivals_agree(driver, tmp_path):
    pytest.importorskip("torch"), pytest.importorskip("jax")
    status, table = run(tmp_path, "flux", "ctc", "torch_autograd", "jax_transformations")
    assert status == 0, table
    assert "| Bridges | 2 of 2 |" in table
    assert re.search(r"\| ctc \| [\d,.]+ \| [\d,.]+ \| - \| [\d,.]+ \|", table)
