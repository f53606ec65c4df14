from pathlib import Path

import pytest
from fuzz import oracle
from fuzz.search import BATCH, Search, random_trial

REGRESSIONS = sorted(Path(__file__).with_name("regressions").glob("*.py"))
BATCHES = {"interpreter": 8, "cpu": 8}


@pytest.mark.parametrize(
    ("device", "seed"), [(device, seed) for device in BATCHES for seed in range(BATCHES[device])]
)
def test_random_programs_have_the_right_values_and_derivatives(device, seed, tmp_path):
    search = Search(tmp_path)
    search.batch(seed, random_trial(seed, device))
    assert not search.faults, "\n".join(search.faults.values())
    assert search.counts["passed"] >= BATCH / 2


@pytest.mark.parametrize("path", REGRESSIONS, ids=lambda path: path.stem)
def test_programs_that_once_failed(path):
    trials = oracle.Subject(path).module["TRIALS"]
    assert oracle.examine(path, trials)[0] == trials
