"""What Python's operators, builtins, `math` and NumPy mean in compiled code.

Groundwork       registry, operands, promotion, broadcasting, assignment, folds
Elementwise      arithmetic, formulas, ufuncs, scalars, special, draws
Arrays           creation, shapes, joining, gathering, searching, composed, layouts
Reductions       reductions, sequences, products, statistics
Linear algebra   linalg, on matrices, elimination, spectral and jacobi; factors
Over all these   options
"""

# Importing a module enters its functions in the registry. These bring in all the others.
from unspool.frontend.library import (  # noqa: F401
    draws,
    factors,
    layouts,
    linalg,
    options,
    sequences,
    statistics,
)
from unspool.frontend.library.assignment import assign, update
from unspool.frontend.library.gathering import gather, scatter
from unspool.frontend.library.promotion import convert
from unspool.frontend.library.registry import FUNCTIONS, Builtin, attribute, method
from unspool.frontend.library.scalars import truth
from unspool.frontend.library.special import special_function

__all__ = [
    "assign",
    "attribute",
    "convert",
    "gather",
    "lookup",
    "method",
    "scatter",
    "truth",
    "update",
]


def lookup(function: object) -> Builtin | None:
    try:
        return FUNCTIONS.get(function) or special_function(function)
    except TypeError:  # It cannot be hashed, so it is not in the table.
        return None
