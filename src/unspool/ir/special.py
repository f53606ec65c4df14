"""Reference values of the primitives that NumPy lacks, with IEEE results where `math` raises."""

import math

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
_ASYMPTOTIC_FROM = 15.0


def _is_pole(x: float) -> bool:
    return x <= 0 and (math.isinf(x) or x == math.floor(x))


def gamma(x: float) -> float:
    if x < 0 and _is_pole(x):
        return math.nan
    try:
        return math.gamma(x)
    except (OverflowError, ValueError):
        return math.copysign(math.inf, x)


def lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (OverflowError, ValueError):
        return math.inf


def digamma(x: float) -> float:
    x = float(x)
    if _is_pole(x):
        return -math.copysign(math.inf, x) if x == 0 else math.nan
    if x < 0:
        return digamma(1 - x) - math.pi / math.tan(math.pi * math.remainder(x, 1))
    if x < _ASYMPTOTIC_FROM:
        return digamma(x + 1) - 1 / x
    series = sum(b / (2 * k) * x ** (-2 * k) for k, b in enumerate(_BERNOULLI, 1))
    return math.log(x) - 0.5 / x - series


def trigamma(x: float) -> float:
    x = float(x)
    if _is_pole(x):
        return math.nan if math.isinf(x) else math.inf
    if x < 0:
        reflected = math.pi / math.sin(math.pi * math.remainder(x, 1))
        return reflected * reflected - trigamma(1 - x)
    if x < _ASYMPTOTIC_FROM:
        return trigamma(x + 1) + 1 / x / x
    return (1 + 0.5 / x + sum(b * x ** (-2 * k) for k, b in enumerate(_BERNOULLI, 1))) / x


def remainder(x: float, y: float) -> float:
    try:
        return math.remainder(x, y)
    except ValueError:
        return math.nan
