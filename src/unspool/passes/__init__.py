"""The optimiser. Each pass is a function from IR to IR that keeps parameters and yields.

`UNSPOOL_VERIFY=1` verifies the IR after each pass, and `UNSPOOL_DUMP_IR=1` prints it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from unspool.ir.core import Function
from unspool.ir.printer import show
from unspool.ir.verifier import InvalidIR, verify
from unspool.passes.strip import strip_derivative_marks, strip_prints

__all__ = ["finish", "optimize", "strip_prints"]

Pass = Callable[[Function], Function]


def optimize(function: Function) -> Function:
    """Improve a program and keep its derivatives as they are: this comes before differentiation."""
    return _run(function)


def finish(function: Function) -> Function:
    """Make a program ready for a back end. The result can no longer be differentiated."""
    return _run(function, strip_derivative_marks)


def _run(function: Function, *passes: Pass) -> Function:
    for step in passes:
        before, function = function, step(function)
        if function is not before:
            _inspect(function, step.__name__)
    return function


def _inspect(function: Function, step: str) -> None:
    if os.environ.get("UNSPOOL_DUMP_IR"):
        print(f"# after {step}\n{show(function)}", file=sys.stderr)
    if os.environ.get("UNSPOOL_VERIFY"):
        try:
            verify(function)
        except InvalidIR as error:
            raise InvalidIR(f"after {step}: {error}") from None
