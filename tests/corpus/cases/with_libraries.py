"""Geometry, solvers, callbacks, records, and the rest of NumPy's and SciPy's array operations."""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.special
import scipy.stats
from corpus import case
from inputs import M, N, distinct, matrices, off_grid, positive, signed, trips

from unspool import callback, custom_gradient, hvp, jacobian, jvp, parallel, solvers, vjp
from unspool.geometry import Grid, Mesh, Rotation, sample

TETRAHEDRON = np.array([[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]])


@case(
    args=lambda rng: (signed(rng, 4, 5), off_grid(rng, 0, 3, M, 2), signed(rng, 3)),
    wrt=("texture", "places", "turn"),
    tier="library",
)
def texture_samples_are_rotated(texture, places, turn):
    total = 0.0
    for i in parallel(len(places)):
        height = sample(texture, places[i], cubic=True)
        total += Rotation.exp(turn).apply((places[i, 0], places[i, 1], height))[2] ** 2
    return total


@case(args=lambda rng: (distinct(rng, M, 2) - 0.4, 0.35), wrt=("x",), tier="library")
def neighbours_in_a_periodic_grid(x, radius):
    grid, total = Grid(x, radius, period=1.0), 0.0
    for i in parallel(len(x)):
        for _, offset in grid.near(x[i]):
            total += (radius * radius - offset @ offset) ** 3
    return 1000 * total


@case(
    args=lambda rng: (np.eye(4, 3, -1) + 0.05 * signed(rng, 4, 3), 0.5 * positive(rng, 5, 3)),
    wrt=("vertices", "points"),
    tier="library",
)
def rays_and_distances_on_a_mesh(vertices, points):
    mesh, total = Mesh(vertices, TETRAHEDRON), 0.0
    for i in parallel(len(points)):
        total += mesh.ray((0.2, 0.2, 0.2), points[i]).distance + mesh.signed_distance(points[i])
    return total


@custom_gradient(lambda x, y, cotangent: cotangent * (1 - 2 * x * y))
def dawson(x):
    return callback(scipy.special.dawsn, x, like=x)


@case(args=lambda rng: (signed(rng, M), 3), wrt=("x",), tier="library")
def callbacks_in_a_time_loop(x, steps):
    for step in range(steps):
        x = x * np.cos(dawson(x)) + callback(math.sqrt, step, like=0.0) / 10
    return x @ x


@case(args=lambda rng: (positive(rng, M), signed(rng, M)), wrt=("x", "b"), tier="library")
def conjugate_gradients_and_a_fixed_point(x, b):
    y = solvers.cg(lambda p: (2 + x) * p + 0.5 * p[::-1], b)
    return np.sum(y**3) + solvers.fixed_point(lambda z: 0.3 * math.cos(z + y[0]), 0.0)


@case(args=lambda rng: (positive(rng, 4), signed(rng, 4)), wrt=("x", "b"), tier="library")
def gmres_and_a_bracketed_root(x, b):
    y = solvers.gmres(lambda p: (2 + x) * p + 0.5 * np.roll(p, 1), b)
    size = y @ y
    return solvers.root(lambda z: z**3 + z - size, -1.0, 1 + size)


@dataclass
class Walker:
    place: float
    pace: float


@case(args=lambda rng: (distinct(rng, M), trips(rng, M, 4)), wrt=("x",), tier="library")
def records_objects_and_a_queue(x, count):
    table = np.zeros(len(x), [("value", x.dtype), ("count", np.int32)])
    least = math.inf
    for i in parallel(len(x)):
        table[i] = math.sin(x[i]), count[i]
        if x[i] < least:
            least = x[i]
    walkers, recent = [Walker(row["value"], least) for row in table], deque([least])
    for row in table:
        walker = walkers[row["count"]]
        walker.place += walker.pace * math.cos(recent.popleft())
        recent.append(walker.place)
    return sum(walker.place**2 for walker in walkers)


def even_turn(v, depth):
    return v[0] * v[1] if depth == 0 else odd_turn(v, depth - 1) * v[0]


def odd_turn(v, depth):
    return math.sin(v[1]) if depth == 0 else math.cos(even_turn(v, depth - 1))


def bent(v):
    return np.sin(v) * v[0]


def bent_energy(v):
    return np.sum(bent(v) ** 2)


@case(args=lambda rng: (signed(rng, M, 2), trips(rng, M, 3)), wrt=("x",), tier="library")
def each_mode_and_mutual_recursion_in_a_kernel(x, depth):
    total = 0.0
    for i in parallel(len(x)):
        v = x[i]
        value, pullback = vjp(bent)(v)
        total += np.sum(jacobian(bent)(v) ** 2) + pullback(value) @ jvp(bent)(v, tangents=value)[1]
        total += hvp(bent_energy)(v, tangents=value)[0] + even_turn(v, depth[i])
    return total


@case(args=lambda rng: (matrices(rng, 1, 7)[0], signed(rng, 7)), wrt=("a", "b"), tier="library")
def qr_lu_and_triangular_solves(a, b):
    q, r = np.linalg.qr(a)
    x = scipy.linalg.solve_triangular(r, b) * scipy.linalg.lu_solve(scipy.linalg.lu_factor(a), b)
    return np.sum(x * x) + q[0, 1] + np.linalg.slogdet(a)[1]


@case(args=lambda rng: (signed(rng, 6, 3), signed(rng, 6)), wrt=("a", "b"), tier="library")
def least_squares_and_a_banded_solve(a, b):
    bands = a.T + np.array([[0], [5], [0]], a.dtype)
    return np.sum(np.linalg.lstsq(a, scipy.linalg.solve_banded((1, 1), bands, b))[0] ** 2)


@case(args=lambda rng: (signed(rng, 7, 7),), wrt=("a",), tier="library")
def spectra_and_an_exponential(a):
    values, vectors = np.linalg.eigh(a + a.T)
    spread = np.sum(np.sin(values) * vectors[0] ** 2) + np.linalg.svdvals(a[:, :5])[1]
    return spread + scipy.linalg.expm(0.3 * a)[0, 1]


@case(args=lambda rng: (distinct(rng, N), rng.integers(0, 5, N)), wrt=("x",), tier="library")
def orders_segments_and_a_histogram(x, group):
    order = np.lexsort((x, group))
    starts = np.unique(group[order], return_index=True)[1]
    sums = np.add.reduceat(x[order], starts)
    weights = np.histogram(group, bins=3, range=(0, 5), weights=x)[0]
    return np.sum(np.cumprod(np.cos(sums))) + np.partition(x, 9)[9] * np.sum(np.sin(weights))


@case(args=lambda rng: (positive(rng, 6, 5), signed(rng, 5, 4)), wrt=("x", "w"), tier="library")
def einsum_real_fft_and_special_functions(x, w):
    y = np.fft.irfft2(np.fft.rfft2(np.einsum("ij,jk,ij->ik", x, w, x)) ** 2)
    densities = scipy.special.log_ndtr(x) + scipy.stats.gamma.logpdf(x, 2.5)
    return np.sum(scipy.special.j0(0.1 * y)) + np.sum(densities)
