"""Seeded random programs. `run.py` goes on for longer."""

import pytest
import stand_in
from fuzz.oracle import Trial
from fuzz.programs import SIZES
from fuzz.search import Search
from support.processors import PROCESSORS
from support.shaders import vulkan
from support.tools import require

NARROWEST = list(PROCESSORS)[-1]
SHORT = (6, 14)
TRIALS = [
    Trial("reverse", edge="NaN"),
    Trial("reverse", edge="bad index"),
    Trial("reverse", memory=1, edge="empty"),
    Trial("forward", edge="NaN"),
    Trial("hessian", memory=300),
    Trial("jit", "cpu", large=True, edge="empty"),
    Trial("reverse", "cpu", large=True),
    Trial("reverse", "cpu", dtype="float32", processor=NARROWEST),
    Trial("reverse", "cpu", memory=1, processor=NARROWEST),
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
    # Long programs take seconds each to compile, so only the interpreter gets them here.
    search = Search(tmp_path, sizes=SIZES if trial.device == "interpreter" else SHORT)
    for number in range(3):
        search.attempt(100 * seed + number, trial)
    assert not search.faults, "\n".join(fault.details for fault in search.faults)
    assert search.counts["passed"] >= 2
