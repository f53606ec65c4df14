from types import SimpleNamespace

import pytest
from check import check
from corpus import load
from trust.planted import FAULTS, planted

from unspool.ir.verifier import InvalidIR

CASES = {case.name: case for case in load()}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", FAULTS)
def test_the_corpus_catches_a_planted_fault(name):
    fault = FAULTS[name]
    options = SimpleNamespace(seed=0, order=1, device=fault.trial.device, memory=fault.trial.memory)
    with planted(name), pytest.raises((AssertionError, RuntimeError)) as caught:
        check(CASES[fault.witness], options)
    if caught.type is RuntimeError:  # By the verifier, and not because the planting went wrong.
        assert isinstance(caught.value.__cause__, InvalidIR)
    else:
        caught.match("gradient|value")
