"""The standard library: the rest of NumPy and SciPy, written mostly in the language itself.

A function under `@composes` is compiled as a user's helper is, so it needs no derivative rule and
no code in any back end. The front end knows this package only through its registry.

    layouts         tables of indices, and arrays laid out from others
    numerics        convolution, quadrature and finite differences
    searching       sorting, binary search and interpolation
    statistics      averages, quantiles, covariances and running extremes
    linalg          `np.linalg`
    scipy_special   `scipy.special`
    draws           `unspool.random`
"""

# Importing a module enters its functions in the registry.
from unspool.stdlib import (  # noqa: F401
    draws,
    layouts,
    linalg,
    numerics,
    scipy_special,
    searching,
    statistics,
)
