"""Calls whose meaning depends on the kind of an operand: a number, an array, a struct or None."""

from dataclasses import dataclass

import numpy as np
import pytest
from support.diagnostics import Refusal
from support.tracing import assert_matches_python, run

from unspool import CompileError, parallel

X = np.arange(1.0, 13.0).reshape(6, 2)


@dataclass
class Pair:
    a: float
    b: float

    def __add__(self, other):
        return Pair(self.a + other.a, self.b + other.b)

    def __radd__(self, other):
        return Pair(self.a + other, self.b + other)


def of_numbers(x, n):
    return sum(x[k, 0] for k in range(n) if x[k, 1] > 2), sum(k for k in range(n - 9))


def of_rows(x, n):
    return sum(x[k] * k for k in range(n) if k != 1)


def of_structs(x, n):
    return sum(Pair(x[k, 0], x[k, 1]) for k in range(n))


def of_both(x, n):
    return sum(item for item in (1.5, x[0], n, x[1]))


def in_a_kernel(x, n):
    out = np.zeros_like(x)
    for i in parallel(len(x)):
        out[i] = sum(x[i - j] * k for j in range(2) for k in range(n))
    return out


@pytest.mark.parametrize("function", [of_numbers, of_rows, of_structs, of_both, in_a_kernel])
def test_a_sum_over_a_generator_takes_any_kind_of_item(function):
    assert_matches_python(function, X, 4)


def test_a_sum_of_no_arrays_has_no_shape():
    run(of_rows, X, 1)
    with Refusal(ValueError, at="return sum("):
        run(of_rows, X, 0)


def test_an_error_inside_a_sum_is_its_own():
    with Refusal(CompileError, "`nothing`"):
        run(lambda x, n: sum(x[k].nothing for k in range(n)), X, 4)


@pytest.mark.parametrize(
    ("function", "axis", "rank"),
    [
        (lambda x: np.sum(x, axis=2), 2, 2),
        (lambda x: np.nansum(x, axis=2), 2, 2),
        (lambda x: x[0].mT, -2, 1),
    ],
    ids=["primitive", "composed", "attribute"],
)
def test_a_missing_axis_is_blamed_on_the_argument(function, axis, rank):
    with Refusal(TypeError, "`x`", X.ndim, axis, rank):
        run(function, X)


def test_print_takes_none_for_its_defaults(capsys):
    run(lambda n: print(n, n + 1, sep=None, end=None), 4)
    assert capsys.readouterr().out == "4 5\n"


def test_a_dict_is_made_of_pairs_only():
    assert run(lambda x: dict([["a", x], ("b", 1.0)], b=2 * x), 3.0) == {"a": 3.0, "b": 6.0}
    with Refusal(CompileError, "`x`", "float", at="dict([x])", hint="`range`"):
        run(lambda x: dict([x]), 3.0)
