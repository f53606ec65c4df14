"""The library at zeros, ties and the edges of domains: no mask or short cut may lose a slope.

Where the slopes from the left and from the right differ, the derivative must lie between them.
"""

import numpy as np
import pytest
import scipy.special
from support.oneliners import compiled

import unspool
from unspool.frontend.library.ufuncs import RULES
from unspool.stdlib.scipy_special import COMPOSED, FORMULAS

STEP = 1e-6
POINTS = np.array([-2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0])
UFUNCS = [
    *(u for u in RULES if f"{'d' * u.nin}->d" in u.types and u is not np.nextafter),
    *(getattr(scipy.special, name) for name in FORMULAS),
]
# Each is tried at all zeros, all ones, and two vectors that have both zeros and ties.
ON_VECTORS = """
    np.sinc(x), np.nan_to_num(x), np.modf(x + 0.5)[0], np.clip(x, 0, 1), np.clip(1, x, x[::-1] + 3)
    x**0, x**1, x**2.0, np.abs(x) ** 1.5, x ** (x[0] + 2), 2**x, (x + 3) % 2.5
    np.prod(x), np.cumprod(x), math.prod(x), np.multiply.reduce(x), np.vander(x), np.polyval(x, x)
    np.max(x), np.nanmin(x), np.ptp(x), max(x), min(x[0], x[1], x[2]), np.max(x, initial=0)
    np.maximum.accumulate(x), np.sort(x).sum(), np.median(x[:2]), sorted([x[0], x[1]])[0]
    np.nansum(x), np.nanmean(x), np.var(x), np.nanvar(x), np.cov(x, x * x), np.sum(x, where=x < 9)
    np.quantile(np.arange(5.0) * 3, x / 4 + 0.5), np.percentile(x + np.arange(4) * 5, 100)
    np.average(np.arange(4.0), weights=x + np.eye(4)[0] * 3), np.bincount(np.arange(4) % 2, x)
    np.interp(x, np.arange(-3.0, 4.0), np.arange(7.0) * 2), np.interp(1.0, np.arange(4.0), x)
    np.linspace(x[0], x[1], 3), np.logspace(x[0], x[1], 3), np.trapezoid(x, x), np.gradient(x)
    np.polyval(np.polymul(x, x + 2), 0.5)
    np.convolve(x, x), np.kron(x, x), np.cross(x[:3], x[1:]), np.select([x < 9], [x])
    logsumexp(np.arange(4.0), b=x + np.eye(4)[0] * 3), logsumexp(x), softmax(x), log_softmax(x)
    np.linalg.det(x.reshape(2, 2)), np.linalg.det(np.diag(np.append(x, np.arange(5.0) + 1)))
    np.linalg.matrix_power(x.reshape(2, 2), 3), np.linalg.inv(x.reshape(2, 2) + 5 * np.eye(2))
    np.linalg.slogdet(np.diag(x + 5))[1], np.linalg.cholesky(x.reshape(2, 2) + 5 * np.eye(2))
    np.linalg.qr(x.reshape(2, 2) + 5 * np.eye(2))[0] ** 2, np.linalg.norm(x, 1)
    np.linalg.eigvalsh(x.reshape(2, 2)).sum(), np.linalg.svdvals(x.reshape(2, 2) + np.eye(2) * 5)[0]
"""
VECTORS = np.array([[0.0] * 4, [1.0] * 4, [1.0, 0.0, 1.0, 0.0], [0.0, 1.0, -1.0, -1.0]])


def bounds(function, x, direction):
    """The least and the greatest slope along `direction`. NaN where it jumps or is too steep."""
    with np.errstate(all="ignore"):
        centre = function(x)
        sides = [(function(x + step * direction) - centre) / step for step in (-STEP, STEP)]
        low, high = np.fmin(*sides), np.fmax(*sides)
    regular = np.maximum(np.abs(low), np.abs(high)) < 100
    return np.where(regular, low - 1e-2, np.nan), np.where(regular, high + 1e-2, np.nan)


def assert_between(slopes, low, high, note):
    wrong = ~np.isnan(low) & ~((low <= slopes) & (slopes <= high))
    assert not wrong.any(), (note, np.flatnonzero(wrong), slopes[wrong], low[wrong], high[wrong])


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_an_elementwise_function_keeps_its_slopes(ufunc):
    def function(operands):
        return ufunc(*operands)

    operands = tuple(axis.flatten() for axis in np.meshgrid(*[POINTS] * ufunc.nin))
    ones = np.ones_like(operands[0])
    gradients = unspool.vjp(function, device="interpreter")(operands)[1](ones)
    forward = unspool.jvp(function, device="interpreter")
    for gradient, direction in zip(gradients, np.eye(ufunc.nin)[..., None] * ones, strict=True):
        low, high = bounds(function, np.array(operands), direction)
        _, tangent = forward(operands, tangents=tuple(direction))
        assert_between(gradient, low, high, "reverse")
        assert_between(tangent, low, high, "forward")


@pytest.mark.parametrize("line", ON_VECTORS.strip().splitlines(), ids=lambda s: s.strip()[:24])
def test_a_function_of_arrays_keeps_its_slopes(line):
    function = compiled(f"np.concatenate([np.ravel(y) for y in ({line.strip()},)])", "x")
    function.__globals__.update({name: getattr(scipy.special, name) for name in COMPOSED})
    jacobian = unspool.jacobian(function, device="interpreter")
    for x in VECTORS:
        for slopes, direction in zip(jacobian(x).T, np.eye(4), strict=True):
            assert_between(slopes, *bounds(function, x, direction), x)
