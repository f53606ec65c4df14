"""Python's operators and builtins, `math`, and the part of NumPy that is built directly as IR.

The rest of NumPy is in `unspool.stdlib`, which adds to the same registry.

Groundwork    registry, operands, promotion, broadcasting, assignment, folds, array_ops
Integers      unsigned, signs, sign_checks
Elementwise   arithmetic, formulas, ufuncs, scalars, complexes
Arrays        creation, rearranging, joining, gathering
Reductions    reductions, scans, sequences, norms
Linear maps   products, contraction_order, fourier
"""

# Importing a module enters its functions in the registry. These bring in the others, except
# `complexes` and `fourier`, which their users import.
from unspool.frontend.library import creation, norms, products, scans, sequences  # noqa: F401
from unspool.frontend.library.assignment import assign, update
from unspool.frontend.library.gathering import gather, is_fancy, scatter
from unspool.frontend.library.promotion import convert
from unspool.frontend.library.registry import attribute, lookup, method, subscript
from unspool.frontend.library.scalars import truth

__all__ = [
    "assign",
    "attribute",
    "convert",
    "gather",
    "is_fancy",
    "lookup",
    "method",
    "scatter",
    "subscript",
    "truth",
    "update",
]
