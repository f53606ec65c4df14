"""Solvers as their authors write them, some with the implicit derivative as a custom gradient."""

import math

import numpy as np
from corpus import case
from inputs import M, N, distinct, positive, scalar, signed, trips

from unspool import custom_gradient, parallel


def root_gradient(a, b, root, cotangent):
    slope = 3.0 * root * root + a
    return -cotangent * root / slope, cotangent / slope


@custom_gradient(root_gradient)
def cubic_root(a, b):
    low, high = -10.0, 10.0
    for _ in range(100):
        middle = 0.5 * (low + high)
        if middle**3 + a * middle > b:
            high = middle
        else:
            low = middle
    return low


@case(
    args=lambda rng: (positive(rng, N), positive(rng, N), trips(rng)), wrt=("a", "b"), tier="full"
)
def bisection_has_only_its_rules_derivative(a, b, count):
    """A second derivative takes the result that the rule sees for a constant."""
    total = 0.0
    for i in parallel(len(a)):
        v = b[i]
        for _ in range(count[i]):
            v = cubic_root(a[i], v) + 0.3
        total += v * v
    return total


def jacobi(matrix, b):
    x = np.zeros_like(b)
    for _ in range(80):
        x = x + (b - matrix @ x) / np.diag(matrix)
    return x


def solve_gradient(matrix, b, x, cotangent):
    adjoint = jacobi(matrix.T.copy(), cotangent)
    return -np.outer(adjoint, x), adjoint


solve = custom_gradient(solve_gradient)(jacobi)


@case(
    args=lambda rng: (0.2 * signed(rng, 11, 11) + 4.0 * np.eye(11), signed(rng, 11), 3),
    wrt=("matrix", "b"),
    tier="full",
)
def implicit_steps_overwrite_their_system(matrix, b, steps):
    """The rule runs on the matrix as it is at the end, not as it was at the call."""
    for t in range(steps):
        x = solve(matrix, b)
        b[:] = np.sin(x) + 0.5 * b
        matrix[t, t] += x[0] ** 2
    return np.sum(b * b)


@case(
    args=lambda rng: (
        0.2 * signed(rng, M, 3, 3) + 2.0 * np.eye(3),
        signed(rng, M, 3),
        trips(rng, M, 3),
    ),
    wrt=("matrices", "b"),
    tier="full",
)
def implicit_solves_inside_an_iteration(matrices, b, count):
    """The local arrays that a rule reads are gone by the time their trip is reversed."""
    total = 0.0
    for i in parallel(len(b)):
        v = b[i].copy()
        for _ in range(count[i]):
            v = solve(matrices[i], v) + 0.2
        total += v @ v
    return total


@case(
    args=lambda rng: (signed(rng, 12), signed(rng, 9), scalar(rng)),
    wrt=("a", "b", "softness"),
    tier="core",
)
def wavefront_over_one_table(a, b, softness):
    """Soft dynamic time warping: each diagonal reads the two before it, and has its own length."""
    n, m = len(a), len(b)
    cost = np.full((n + 1, m + 1), 1e10)
    cost[0, 0] = 0.0
    for diagonal in range(2, n + m + 1):
        for i in parallel(max(1, diagonal - m), min(n, diagonal - 1) + 1):
            j = diagonal - i
            options = (cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1])
            least = min(options[0], options[1], options[2])
            weight = math.exp((least - options[0]) / softness)
            weight += math.exp((least - options[1]) / softness)
            weight += math.exp((least - options[2]) / softness)
            cost[i, j] = (a[i - 1] - b[j - 1]) ** 2 + least - softness * math.log(weight)
    return cost[n, m]


@case(args=lambda rng: (0.2 * signed(rng, 7, 7) + 3.0 * np.eye(7),), wrt=("a",), tier="full")
def cholesky_column_by_column(a):
    """A parallel loop reads rows of the factor whose column it fills."""
    gram = a @ a.T
    n = len(gram)
    factor = np.zeros((n, n))
    for j in range(n):
        factor[j, j] = math.sqrt(gram[j, j] - np.sum(factor[j, :j] ** 2))
        for i in parallel(j + 1, n):
            factor[i, j] = (gram[i, j] - np.dot(factor[i, :j], factor[j, :j])) / factor[j, j]
    return np.log(np.diag(factor)).sum() + factor[-1].sum()


@case(args=lambda rng: (distinct(rng, M, 7),), wrt=("x",), tier="core")
def each_row_sorted_in_place(x):
    """Gradients must follow their elements through moves that depend on the data."""
    total = 0.0
    for i in parallel(len(x)):
        for taken in range(1, x.shape[1]):
            v = x[i, taken]
            k = taken - 1
            while k >= 0 and x[i, k] > v:
                x[i, k + 1] = x[i, k]
                k -= 1
            x[i, k + 1] = v
        total += x[i, 3] * x[i, 0]
    return total


@case(
    args=lambda rng: (0.1 * signed(rng, 9, 9) + 2.0 * np.eye(9), signed(rng, 9)),
    wrt=("a", "b"),
    tier="full",
)
def conjugate_gradients_unrolled(a, b):
    """Whole-array updates, some in place and some not, in a loop that may stop early."""
    matrix = a @ a.T
    x = np.zeros(len(b))
    residual = b.copy()
    direction = b.copy()
    size = residual @ residual
    for _ in range(5):
        image = matrix @ direction
        step = size / (direction @ image)
        x += step * direction
        residual -= step * image
        new_size = residual @ residual
        if new_size < 1e-30:
            break
        direction = residual + new_size / size * direction
        size = new_size
    return x @ b


def spread_gradient(table, v, result, cotangent):
    return cotangent * v * np.cos(table * v), cotangent * np.sum(table * np.cos(table * v))


@custom_gradient(spread_gradient)
def spread(table, v):
    return np.sum(np.sin(table * v))


@case(args=lambda rng: (positive(rng, 6), signed(rng, M), 3), wrt=("table", "x"), tier="full")
def rule_takes_a_shared_array_that_changes(table, x, steps):
    """A replay takes the tangent of a helper's argument from an array that has moved on."""
    for _ in range(steps):
        for i in parallel(len(x)):
            x[i] = 0.1 * spread(table, x[i]) ** 2
        for k in parallel(len(table)):
            table[k] = math.cos(table[k] * x[k])
    return np.sum(x * x)
