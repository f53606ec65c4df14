"""Find the boundary conditions of a heated plate from a few thermometers.

Heat spreads by finite volumes on an unstructured mesh of triangles. It enters through a hole, and
leaves the rim by convection and radiation. SciPy fits the struct that describes all this by
Newton's method, with Hessian-vector products taken through every time step.
"""

import argparse
from dataclasses import astuple, dataclass
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.tri import Triangulation
from scipy.optimize import minimize
from scipy.sparse import csr_array

import unspool
from unspool import parallel

HOLE, HOLE_RADIUS, DURATION, READINGS = np.array([0.3, 0.1]), 0.25, 0.5, 10


@dataclass
class Boundary:
    inflow: float  # Through the hole, for each unit of its circumference.
    convection: float
    radiation: float
    ambient: float

    def outflow(self, t):
        return self.convection * (t - self.ambient) + self.radiation * (t**4 - self.ambient**4)


@dataclass
class Mesh:
    """A volume surrounds each point. Its faces are `starts[i]` to `starts[i + 1]`."""

    starts: np.ndarray
    neighbours: np.ndarray
    conductance: np.ndarray
    area: np.ndarray
    on_hole: np.ndarray  # The length of the volume's boundary that lies on the hole.
    on_rim: np.ndarray


def heat(boundary, mesh, sensors, steps):
    """The final temperatures, and the sensors' readings, taken `steps` time steps apart."""
    dt = DURATION / (READINGS * steps)
    now, new = np.ones_like(mesh.area), np.empty_like(mesh.area)
    readings = np.empty((READINGS, len(sensors)))
    for reading in range(READINGS):
        for _ in range(steps):
            for i in parallel(len(now)):
                gain = mesh.on_hole[i] * boundary.inflow - mesh.on_rim[i] * boundary.outflow(now[i])
                for face in range(mesh.starts[i], mesh.starts[i + 1]):
                    gain += mesh.conductance[face] * (now[mesh.neighbours[face]] - now[i])
                new[i] = now[i] + dt * gain / mesh.area[i]
            now, new = new, now
        readings[reading] = now[sensors]
    return now, readings


def misfit(boundary, observed, mesh, sensors, steps):
    return np.sum((heat(boundary, mesh, sensors, steps)[1] - observed) ** 2)


def make_mesh(spacing):
    """A disc with a hole. Each triangle adds its part of the faces and areas round its corners."""

    def ring(centre, radius):
        turns = np.linspace(0, 2 * np.pi, round(2 * np.pi * radius / spacing), endpoint=False)
        return centre + radius * np.column_stack([np.cos(turns), np.sin(turns)])

    rim, hole = ring(0, 1), ring(HOLE, HOLE_RADIUS)
    seeds = np.arange(round(np.pi / spacing**2))
    spiral = np.sqrt(seeds / len(seeds)) * np.exp(2.39996j * seeds)
    clear = (abs(spiral) < 1 - spacing / 2) & (
        abs(spiral - complex(*HOLE)) > HOLE_RADIUS + spacing / 2
    )
    points = np.vstack([rim, hole, np.column_stack([spiral.real, spiral.imag])[clear]])
    corners = Triangulation(*points.T).triangles
    corners = corners[np.linalg.norm(points[corners].mean(axis=1) - HOLE, axis=1) > HOLE_RADIUS]
    a, b, c = (np.roll(corners, shift, axis=1).ravel() for shift in range(3))
    u, v = points[a] - points[c], points[b] - points[c]
    areas = abs(u[:, 0] * v[:, 1] - u[:, 1] * v[:, 0]) / 2
    halves = np.tile(np.sum(u * v, axis=1) / (4 * areas), 2)
    faces = csr_array((halves, (np.r_[a, b], np.r_[b, a])))
    on_rim, on_hole = np.zeros((2, len(points)))
    on_rim[: len(rim)] = 2 * np.pi / len(rim)
    on_hole[len(rim) : len(rim) + len(hole)] = 2 * np.pi * HOLE_RADIUS / len(hole)
    mesh = Mesh(faces.indptr, faces.indices, faces.data, np.bincount(a, areas / 3), on_hole, on_rim)
    return mesh, Triangulation(*points.T, corners)


def draw(triangles, fields, sensors, path):
    figure, axes = plt.subplots(1, 3, figsize=(12, 3.8), layout="constrained")
    levels = np.linspace(min(map(min, fields.values())), max(map(max, fields.values())), 30)
    for axis, (title, field) in zip(axes, fields.items(), strict=True):
        filled = axis.tricontourf(triangles, field, levels, cmap="inferno")
        axis.triplot(triangles, color="white", linewidth=0.2, alpha=0.5)
        axis.plot(triangles.x[sensors], triangles.y[sensors], "o", color="cyan", markersize=4)
        axis.set(title=title, aspect=1)
        axis.set_axis_off()
    figure.colorbar(filled, label="temperature", format="%.1f")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spacing", type=float, default=0.06, help="between points of the mesh")
    parser.add_argument("--picture", type=Path, default=Path("out/finite_volumes.png"))
    options = parser.parse_args(arguments)

    mesh, triangles = make_mesh(options.spacing)
    sensors = np.random.default_rng(0).choice(len(mesh.area), 12, replace=False)
    fastest = np.max(np.add.reduceat(abs(mesh.conductance), mesh.starts[:-1]) / mesh.area)
    problem = (mesh, sensors, int(1.5 * fastest * DURATION / READINGS) + 1)
    truth, guess = Boundary(4.0, 1.5, 0.3, 0.6), Boundary(1.0, 0.5, 0.1, 1.0)
    solve = unspool.jit(heat)
    observed = solve(truth, *problem)[1]
    value_and_gradient, hessian_times = unspool.value_and_grad(misfit), unspool.hvp(misfit)

    def objective(x):
        value, gradient = value_and_gradient(Boundary(*x), observed, *problem)
        return value, np.array(astuple(gradient))

    def product(x, direction):
        tangents = Boundary(*direction)
        return np.array(astuple(hessian_times(Boundary(*x), observed, *problem, tangents=tangents)))

    def report(intermediate_result):
        print(
            f"misfit {intermediate_result.fun:.2e} at {intermediate_result.x.round(4)}", flush=True
        )

    found = minimize(
        objective,
        astuple(guess),
        method="trust-ncg",
        jac=True,
        hessp=product,
        tol=1e-8,
        callback=report,
    )
    fitted = Boundary(*found.x.tolist())
    cases = {"Truth": truth, "First guess": guess, "Fitted": fitted}
    draw(
        triangles,
        {name: solve(b, *problem)[0] for name, b in cases.items()},
        sensors,
        options.picture,
    )
    print(f"The truth is {truth}. Saved {options.picture}")
    return fitted, truth


if __name__ == "__main__":
    main()
