"""Doubt about a reference sets a program aside, but never excuses a real disagreement."""

import pytest
from fuzz.oracle import IllConditioned, Mismatch, expect


def test_a_disagreement_as_small_as_the_rounding_of_the_reference_is_set_aside():
    with pytest.raises(IllConditioned):
        expect("sum", [1 + 2e-8, 1.0], [1.0, 1.0], 1e-9, lambda: [1 - 1e-8, 1.0])


@pytest.mark.parametrize("got", [[1 + 1e-7, 1.0], [1 + 2e-8, 1 + 2e-8], [float("nan"), 1.0]])
def test_a_larger_disagreement_or_one_in_another_number_is_a_fault(got):
    with pytest.raises(Mismatch):
        expect("sum", got, [1.0, 1.0], 1e-9, lambda: [1 - 1e-8, 1.0])
