"""What cannot be called is named in full, with the nearest thing that can."""

import os

import numpy as np
import pytest
import scipy.optimize
from scipy.linalg import logm
from support.diagnostics import Diagnostic, code_in
from support.tracing import run

from unspool import CompileError, grad


def message_of(function):
    with pytest.raises(CompileError) as caught:
        run(function, np.ones(3))
    return Diagnostic(caught.value)


@pytest.mark.parametrize(
    ("function", "name", "nearest"),
    [
        (lambda x: np.unique_values(x), "np.unique_values", ["np.unique"]),
        (lambda x: np.polynomial.Legendre(x), "np.polynomial.Legendre", []),
        (lambda x: scipy.optimize.brentq(x), "scipy.optimize.brentq", ["unspool.solvers.root"]),
        (lambda x: logm(x), "scipy.linalg.logm", []),
        (lambda x: list(map(np.roots, [x])), "np.roots", []),
        (lambda x: np.random.rand(3), "np.random.rand", ["unspool.random"]),
        (lambda x: os.path.join(x), "os.path.join", []),
    ],
)
def test_an_unsupported_function(function, name, nearest):
    message = message_of(function)
    assert code_in(message.reason) == [name]
    assert message.hint and code_in(message.hint) == nearest


@pytest.mark.parametrize(
    ("function", "hint"),
    [
        (lambda x: x.size(0), "`x.shape[axis]`"),
        (lambda x: x.exp(), "`np.exp`"),
        (lambda x: x.unsqueeze(0), "`np.expand_dims`"),
        (lambda x: x.detach(), "`unspool.stop_gradient(x)`"),
        (lambda x: x.at[0].set(1), "`x[i] = value`"),
    ],
)
def test_a_habit_from_a_framework(function, hint):
    assert hint in message_of(function).hint


def test_explain_gives_no_blank_name_to_a_temporary():
    def propagated(F):
        P = np.eye(len(F))
        for _ in range(len(F)):
            P = F @ P @ F.T
        return P.sum()

    text = grad(propagated).explain(np.eye(8))
    assert "P = F @ P @ F.T" in text and "``" not in text
