"""The elementary functions, written once as IR arithmetic for every back end.

expansion                            the table of functions, and the pass that applies it
algebraic, exponential, logarithm    roots and remainders; exponentials; logarithms and powers
circular, hyperbolic                 those functions and their inverses
special, bessel                      the error, gamma and Bessel functions
floats, exact, recurrences           bits and polynomials; double-word sums; higher orders
coefficients, special_coefficients   the fitted polynomials
"""

from unspool.maths.expansion import EXPANSIONS, RARE, computed_with, expand
from unspool.maths.floats import scale

__all__ = ["EXPANSIONS", "RARE", "computed_with", "expand", "scale"]
