"""What the transformations mean in a random program, without the compiler.

Derivatives are by the complex step, which is exact to rounding for the analytic functions that
programs differentiate. Each is with respect to the first parameter.
"""

import numpy as np

STEP = 1e-20


def jvp(f):
    def along(x, *rest, tangents):
        value, slope = f(x, *rest), f(x + STEP * 1j * tangents, *rest).imag / STEP
        if not np.isfinite([value, slope]).all():
            raise FloatingPointError("the complex step spreads a NaN to every derivative")
        return value, slope

    return along


def jacobian(f):
    def columns(x, *rest):
        if np.size(x) > 100:
            raise OverflowError("a run for each element takes too long")
        basis = np.eye(np.size(x)).reshape(-1, *np.shape(x))
        found = np.array([jvp(f)(x, *rest, tangents=direction)[1] for direction in basis])
        return np.moveaxis(found, 0, -1) if np.ndim(x) else found[0]

    return columns


def vjp(f):
    def both(x, *rest):
        matrix = jacobian(f)(x, *rest)

        def pullback(cotangent):
            if not np.ndim(matrix):
                return cotangent * matrix
            # A NaN in the cotangent reaches only the elements that its result depends on.
            return np.where(matrix == 0, 0, cotangent[:, None] * matrix).sum(axis=0)

        return f(x, *rest), pullback

    return both


def vmap(f):
    return lambda rows, *rest: np.array([f(row, *rest) for row in rows])


NAMES = {"grad": jacobian, "jacobian": jacobian, "jvp": jvp, "vjp": vjp, "vmap": vmap}
