"""Find the material of a soft body from the way it bounces, through an MLS-MPM simulation.

The stress needs the rotation `U @ Vt` of each particle's deformation, which starts as the identity:
the singular values coincide there, and the usual formula for the SVD's derivative divides by zero.
"""

import argparse
import math
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import minimize

import unspool
from unspool import parallel

GRAVITY, DURATION, FRAMES, FLOOR = 9.8, 0.4, 5, 0.125


class Material(NamedTuple):
    """Lamé's parameters over the density."""

    mu: float
    lam: float


def stress(f, material):
    """Kirchhoff's stress in the fixed corotated model."""
    u, _, vt = np.linalg.svd(f)
    volume = np.linalg.det(f)
    pressure = material.lam * volume * (volume - 1)
    return 2 * material.mu * (f - u @ vt) @ f.T + pressure * np.eye(2)


def stencil(position, cells):
    """The corner of the 3x3 nodes round a particle, its offset from there, and their weights."""
    corner = np.floor(position * cells - 0.5)
    d = position * cells - corner
    weights = np.array([0.5 * (1.5 - d) ** 2, 0.75 - (d - 1) ** 2, 0.5 * (d - 0.5) ** 2])
    return int(corner[0]), int(corner[1]), d, weights


def simulate(material, start, cells, steps):
    """The particles' positions at each frame, `steps` time steps apart."""
    dt = DURATION / (FRAMES * steps)
    x, v = start.copy(), np.zeros_like(start) + np.array([0.6, -2.0])
    f = np.zeros((len(x), 2, 2)) + np.eye(2)
    affine = np.zeros_like(f)
    frames = np.empty((FRAMES, *x.shape))
    for step in range(FRAMES * steps):
        flow, mass = np.zeros((cells, cells, 2)), np.zeros((cells, cells))
        for p in parallel(len(x)):
            i, j, d, w = stencil(x[p], cells)
            f[p] += dt * affine[p] @ f[p]
            push = affine[p] - 4 * dt * cells**2 * stress(f[p], material)
            for a in range(3):
                for b in range(3):
                    arm = (np.array([a, b]) - d) / cells
                    flow[i + a, j + b] += w[a, 0] * w[b, 1] * (v[p] + push @ arm)
                    mass[i + a, j + b] += w[a, 0] * w[b, 1]
        for i, j in parallel((cells, cells)):
            flow[i, j] /= mass[i, j] + 1e-6
            flow[i, j, 1] -= dt * GRAVITY
            if j <= FLOOR * cells:
                flow[i, j, 1] = max(flow[i, j, 1], 0.0)
        for p in parallel(len(x)):
            i, j, d, w = stencil(x[p], cells)
            v[p], affine[p] = 0.0, 0.0
            for a in range(3):
                for b in range(3):
                    share = w[a, 0] * w[b, 1] * flow[i + a, j + b]
                    v[p] += share
                    affine[p] += 4 * cells * np.outer(share, np.array([a, b]) - d)
            x[p] += dt * v[p]
        if (step + 1) % steps == 0:
            frames[step // steps] = x
    return frames


def misfit(logarithms, observed, start, cells, steps):
    material = Material(math.exp(logarithms[0]), math.exp(logarithms[1]))
    return math.log(1e-12 + np.mean((simulate(material, start, cells, steps) - observed) ** 2))


def draw(observed, runs, path):
    figure, rows = plt.subplots(2, FRAMES, figsize=(13, 5), sharex=True, sharey=True)
    for axes, (title, frames) in zip(rows, runs.items(), strict=True):
        for frame, axis in enumerate(axes):
            axis.axhspan(0, FLOOR, color="0.85")
            axis.plot(*observed[frame].T, "o", markersize=3, color="tab:orange", label="observed")
            axis.plot(*frames[frame].T, ".", markersize=2, color="navy", label="simulated")
            axis.set(xlim=(0.1, 0.85), ylim=(0.05, 0.75), aspect=1, xticks=[], yticks=[])
            rows[0, frame].set_title(f"{DURATION * (frame + 1) / FRAMES:.2f} s")
        axes[0].set_ylabel(title)
    rows[0, 0].legend(markerscale=2)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.tight_layout()
    figure.savefig(path, dpi=110)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=40, help="across the grid")
    parser.add_argument("--iterations", type=int, default=20)
    parser.add_argument("--picture", type=Path, default=Path("out/soft_body.png"))
    options = parser.parse_args(arguments)

    side = np.arange(-0.12, 0.12, 0.5 / options.cells)
    square = np.stack(np.meshgrid(side, side), axis=-1).reshape(-1, 2)
    tilt = np.array([[math.cos(0.4), math.sin(0.4)], [-math.sin(0.4), math.cos(0.4)]])
    scene = (square @ tilt + [0.35, 0.36], options.cells, 2 * options.cells)
    truth, guess = Material(mu=12.0, lam=30.0), Material(mu=40.0, lam=10.0)
    run = unspool.jit(simulate)
    observed = run(truth, *scene)

    def report(intermediate_result):
        mu, lam = np.exp(intermediate_result.x)
        distance = math.exp(intermediate_result.fun / 2)
        print(f"mu {mu:6.2f}, lambda {lam:6.2f}: particles are {distance:.1e} off", flush=True)

    found = minimize(
        unspool.value_and_grad(misfit),
        np.log(guess),
        args=(observed, *scene),
        jac=True,
        bounds=[(math.log(5), math.log(60))] * 2,  # Anything stiffer would outrun the time step.
        options={"maxiter": options.iterations},
        callback=report,
    )
    fitted = Material(*np.exp(found.x).tolist())
    draw(
        observed,
        {"First guess": run(guess, *scene), "Fitted": run(fitted, *scene)},
        options.picture,
    )
    print(f"The truth is mu {truth.mu}, lambda {truth.lam}. Saved {options.picture}")
    return fitted, truth


if __name__ == "__main__":
    main()
