"""Code under Numba's decorators. A bare checkout may lack Numba, and then has no case here."""

import math
from importlib.util import find_spec

import numpy as np
from corpus import case
from inputs import M, signed

if find_spec("numba"):
    import numba

    @numba.vectorize
    def softened(a, b):
        return math.tanh(a) * b

    @numba.stencil
    def smoothed(x):
        return x[-1] * x[1] + x[0]

    @numba.njit(parallel=True)
    def waves(x):
        total = 0.0
        for i in numba.prange(len(x)):
            total += np.sin(x[i]) * x[0]
        return total

    @case(args=lambda rng: (signed(rng, M), signed(rng, M)), wrt=("x", "w"), tier="library")
    def numba_ufunc_stencil_and_prange(x, w):
        return waves(smoothed(softened(x, w)) + w)
