"""Programs of other kinds, which have no versions in the peers. They keep the tuning general."""

import math

import numpy as np
from workloads import Workload, uniform

from unspool import parallel, random


def composite(centres, sharpness, colours, target):
    """Front-to-back blending of blobs, most of which a pixel skips."""
    height, width = target.shape
    loss = 0.0
    for y, x in parallel((height, width)):
        light = 1.0
        shade = 0.0
        for g in range(len(colours)):
            power = sharpness[g] * ((x - centres[g, 0]) ** 2 + (y - centres[g, 1]) ** 2)
            if power > 6.0:
                continue
            alpha = 0.8 * math.exp(-power)
            shade += light * alpha * colours[g]
            light *= 1.0 - alpha
            if light < 1e-3:
                break
        loss += (shade - target[y, x]) ** 2
    return loss


def springs(stiffness, start, ends, rest, steps):
    """A small mesh of springs over many steps: each step is a scatter and an update."""
    position = start.copy()
    velocity = np.zeros_like(start)
    for _ in range(steps):
        force = np.zeros_like(start)
        for s in parallel(len(rest)):
            a, b = ends[s, 0], ends[s, 1]
            d = position[b] - position[a]
            length = math.sqrt(np.dot(d, d))
            pull = stiffness[s] * (length - rest[s]) / length * d
            force[a] += pull
            force[b] -= pull
        for i in parallel(len(start)):
            velocity[i] = 0.99 * velocity[i] + 0.01 * force[i]
            position[i] += 0.01 * velocity[i]
    return np.sum(position**2)


def paths(volatility, spot, count, steps):
    """Monte Carlo in float64, with the volatility looked up in a table."""
    payoff = 0.0
    dt = 1.0 / steps
    for p in parallel(count):
        price = spot
        for t in range(steps):
            place = min(max(price * 16.0, 0.0), len(volatility) - 1.001)
            cell = int(place)
            sigma = volatility[cell] + (place - cell) * (volatility[cell + 1] - volatility[cell])
            shock = random.normal(7, p * steps + t)
            price *= math.exp(sigma * math.sqrt(dt) * shock - 0.5 * sigma * sigma * dt)
        payoff += max(price - 1.0, 0.0)
    return payoff / count


def diffusion(start, rate, steps):
    """A stencil written with slices."""
    u = start.copy()
    for _ in range(steps):
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        u[1:-1, 1:-1] += rate[1:-1, 1:-1] * (around - 4.0 * u[1:-1, 1:-1])
    return np.sum(u**2)


def composite_inputs(rng):
    blobs = uniform(rng, 0, 256, 400, 2), uniform(rng, 0.002, 0.02, 400), uniform(rng, 0, 1, 400)
    return *blobs, uniform(rng, 0, 1, 256, 256)


def springs_inputs(rng):
    node = np.arange(32 * 32, dtype=np.int32).reshape(32, 32)
    pairs = [(node[1:], node[:-1]), (node[:, 1:], node[:, :-1]), (node[1:, 1:], node[:-1, :-1])]
    ends = np.concatenate([np.stack(pair, -1).reshape(-1, 2) for pair in pairs])
    start = np.indices(node.shape, np.float32).reshape(2, -1).T.copy()
    rest = np.linalg.norm(start[ends[:, 0]] - start[ends[:, 1]], axis=1)
    rest *= uniform(rng, 0.9, 1.1, len(ends))
    return uniform(rng, 5, 10, len(ends)), start, ends, rest, 500


def paths_inputs(rng):
    return rng.uniform(0.15, 0.3, 64), 1.0, 20_000, 100


def diffusion_inputs(rng):
    return uniform(rng, 0, 1, 256, 256), uniform(rng, 0.1, 0.2, 256, 256), 200


MORE_WORKLOADS = {
    "composite": Workload(composite, composite_inputs, ("centres", "sharpness", "colours")),
    "springs": Workload(springs, springs_inputs, ("stiffness",)),
    "paths": Workload(paths, paths_inputs, ("volatility", "spot")),
    "diffusion": Workload(diffusion, diffusion_inputs, ("start", "rate")),
}
