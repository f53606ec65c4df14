"""What Python's operators, builtins, `math` and NumPy mean in compiled code."""

from unspool.frontend.library import creation, draws, linalg, products
from unspool.frontend.library.assignment import assign, update
from unspool.frontend.library.gathering import gather, scatter
from unspool.frontend.library.promotion import choice_type, convert
from unspool.frontend.library.registry import attribute, lookup, method
from unspool.frontend.library.scalars import truth

__all__ = [
    "assign",
    "attribute",
    "choice_type",
    "convert",
    "gather",
    "lookup",
    "method",
    "scatter",
    "truth",
    "update",
]

# Importing a module enters its functions in the registry. These bring in all the others.
_MODULES = (creation, draws, linalg, products)
