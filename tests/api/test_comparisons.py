"""Derivatives that branches make wrong: the warning for a search, and what `check_grad` blames."""

import inspect
import math
import warnings
from dataclasses import dataclass

import numpy as np
import pytest

import unspool
from unspool import CheckError, check_grad, custom_gradient, grad, stop_gradient

ON = {"device": "interpreter"}
GRID = np.linspace(0, 4, 50)


@dataclass
class Settings:
    scale: float
    limit: float


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(n for n, line in enumerate(lines) if text in line)


def bisect(a):
    low, high = 0.0, 4.0
    while high - low > 1e-13:
        middle = (low + high) / 2
        if middle * middle > a:
            high = middle
        else:
            low = middle
    return low


def halve(a, low=0.0, high=4.0):
    middle = (low + high) / 2
    if high - low < 1e-9:
        return middle
    return halve(a, low, middle) if middle * middle > a else halve(a, middle, high)


def bracketed(a):
    low, high = 0.0, max(a, 1.0)
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (low, middle) if middle * middle > a else (middle, high)
    return low


def sparsemax(a):
    low, high = a.min() - 1, a.max()
    for _ in range(50):
        level = (low + high) / 2
        low, high = (level, high) if np.maximum(a - level, 0).sum() > 1 else (low, level)
    return np.sum(np.maximum(a - low, 0) ** 2)


def by_halved_steps(a):
    x, step = 0.0, 2.0
    for _ in range(50):
        x += step if x * x < a else -step
        step /= 2
    return a * x


def in_parallel(a):
    out = np.zeros(3)
    for i in unspool.parallel(3):
        out[i] = bisect(a + i)
    return out.sum()


@pytest.mark.parametrize("transform", [grad, unspool.vjp, unspool.hessian])
def test_the_warning_names_the_comparison_even_when_the_code_is_cached(transform):
    for _ in range(2):
        with pytest.warns(UserWarning, match="`a`") as heard:
            transform(bisect)(2.0)
        assert [(w.filename, w.lineno) for w in heard] == [(__file__, line_of(bisect, "> a"))]


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (halve, 2.0),
        (in_parallel, 2.0),
        (bracketed, 2.0),
        (by_halved_steps, 2.0),
        (sparsemax, np.array([0.5, 0.75])),
        (lambda a: a * bisect(a), 2.0),
        (lambda a: a[0] * bisect(a[1]), np.array([1.0, 2.0])),
        (lambda a: 1.5 - np.copysign(0.25, 1.5**2 - a), 2.0),
        (lambda a: GRID[np.argmin(np.abs(GRID**2 - a))], 2.0),
        (lambda a: np.mean(a < GRID), 2.0),
        (lambda s: s.scale * bisect(s.limit), Settings(1.0, 2.0)),
        (lambda a: a * grad(bisect)(a), 2.0),
    ],
)
def test_any_way_of_only_comparing_is_warned_of(function, argument):
    with pytest.warns(UserWarning, match=r"(?s)^[^`]*`(a|s\.limit)`.*\nhint: .*`stop_gradient`"):
        grad(function, **ON)(argument)


@custom_gradient(lambda a, root, cotangent: cotangent / (2 * root))
def ruled(a):
    return bisect(a)


def polished(a):
    x = bracketed(a)
    return x - (x * x - a) / (2 * x)


def bouncing(start):
    height, speed = start
    for _ in range(100):
        height, speed = height + 0.01 * speed, speed - 0.1
        if height < 0:
            height, speed = -height, -0.8 * speed
    return height


def backtracking(a):
    step = 1.0
    for _ in range(30):
        if (a - 2 * a * step) ** 2 <= a * a * (1 - step):
            break
        step /= 2
    return a * step


def stable_step(a):
    step = 1.0
    for _ in range(30):
        if a * step > 0.1:
            step /= 2
    return a * step


def between_walls(start):
    x, wall, speed = start[0] / 3, start[1], 1.0
    for _ in range(100):
        x, speed = x + 0.03 * speed, 0.99 * speed
        if not 0 < x < wall:
            speed = -speed
    return x


def along_cells(direction):
    i, j = 1.0, 1.0
    for _ in range(6):
        i, j = (i + 1, j) if i * direction[1] < j * direction[0] else (i, j + 1)
    return i * direction[1] + j * direction[0]


def counted(a):
    count = 0.0
    for x in GRID:
        if x > a:
            count += 1
    return count


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (lambda a: ruled(a), 2.0),
        (polished, 2.0),
        (bouncing, np.ones(2)),
        (backtracking, 2.0),
        (stable_step, 2.0),
        (between_walls, np.ones(2)),
        (along_cells, np.array([0.3, 0.7])),
        (counted, 2.0),
        (lambda a: float(np.sum(a < GRID)) + np.floor(a), 2.0),
        (lambda a: bisect(stop_gradient(a)), 2.0),
        (lambda a: stop_gradient(bisect(a)), 2.0),
        (lambda a: bisect(2.0), 2.0),
        (lambda a: GRID[int(a)] if np.isfinite(a) else 0.5, 2.0),
        (lambda s: np.sum(np.where(s.limit > GRID, s.scale * GRID, 0)), Settings(1.0, 2.0)),
    ],
)
def test_ordinary_programs_are_not_warned_of(function, argument):
    with warnings.catch_warnings(action="error"):
        grad(function, **ON)(argument)


def newton(a):
    x = 1.0
    while abs(x * x - a) > 1e-13:
        x -= (x * x - a) / (2 * x)
    return x + 0.1 * a


def special_case(x):
    if x == 0:
        return 0.0
    return math.sin(x)


@pytest.mark.filterwarnings("ignore:.* only through comparisons")
@pytest.mark.parametrize(
    ("function", "argument", "text"),
    [(newton, 1.0, "while"), (special_case, 0.0, "if"), (bracketed, 2.0, "> a")],
)
def test_check_grad_names_the_likely_cause(function, argument, text):
    with pytest.raises(CheckError, match=f"line {line_of(function, text)},"):
        check_grad(function, **ON)(argument)


def test_check_grad_can_check_second_derivatives():
    def flat_at_zero(x):
        return np.sum(np.where(x == 0, 1.0, np.cos(x)))

    x = np.array([0.0, 1.0])
    assert check_grad(flat_at_zero, **ON)(x).elements == 2
    assert check_grad(flat_at_zero, order=2, **ON)(x + 1).kinks == []
    assert check_grad(lambda v: math.exp(v), order=2, **ON)(np.float32(1)).kinks == []
    with pytest.raises(CheckError, match=r"Hessian.*x\[0\]"):
        check_grad(flat_at_zero, order=2, **ON)(x)
