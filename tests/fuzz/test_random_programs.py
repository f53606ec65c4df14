"""Seeded random programs. `run.py` goes on for longer."""

import pytest
import stand_in
from fuzz.oracle import Trial
from fuzz.search import BATCH, Search
from support.processors import PROCESSORS
from support.shaders import vulkan
from support.tools import require

NARROWEST = list(PROCESSORS)[-1]
TRIALS = [
    *[Trial("reverse")] * 4,
    *[Trial("reverse", memory=1)] * 2,
    *[Trial("forward")] * 2,
    Trial("hessian"),
    Trial("hessian", memory=300),
    Trial("jit", "cpu", large=True),
    Trial("reverse", "cpu", large=True),
    Trial("reverse", "cpu", dtype="float32", processor=NARROWEST),
    Trial("reverse", "cpu", memory=1, processor=NARROWEST),
    Trial("hessian", "cpu"),
    Trial("reverse", "cuda"),
    Trial("reverse", "vulkan"),
]


@pytest.mark.parametrize("seed", range(len(TRIALS)))
def test_random_programs_have_the_right_values_and_derivatives(seed, tmp_path):
    trial = TRIALS[seed]
    if trial.device == "cuda":
        require(not stand_in.missing(), stand_in.missing())
    if trial.device == "vulkan":
        vulkan()
    search = Search(tmp_path)
    search.batch(seed, trial)
    assert not search.faults, "\n".join(search.faults.values())
    assert search.counts["passed"] >= BATCH / 2
