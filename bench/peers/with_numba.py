"""Numba with `prange`: the value alone.

It gets every advantage: fast-math, no bounds checks, float32 literals and scalars for vectors.
"""

import math

import numba
import numpy as np
from numba import prange

f32 = np.float32
_compiled = numba.njit(parallel=True, fastmath=True, error_model="numpy")


@_compiled
def _bilateral(image, space, value, target, radius):
    height, width = target.shape
    loss = 0.0
    for y in prange(height):
        for x in range(width):
            centre = image[y + radius, x + radius]
            total = f32(0)
            weight = f32(0)
            for dy in range(-radius, radius + 1):
                for dx in range(-radius, radius + 1):
                    v = image[y + radius + dy, x + radius + dx]
                    k = math.exp(-space * f32(dx * dx + dy * dy) - value * (v - centre) ** 2)
                    total += k * v
                    weight += k
            loss += (total / weight - target[y, x]) ** 2
    return loss


def bilateral(image, falloff, target, radius):
    return lambda: [_bilateral(image, f32(falloff.space), f32(falloff.value), target, radius)]


@_compiled
def _recurrence(w, u):
    loss = 0.0
    for i in prange(len(w)):
        v = f32(0)
        own = f32(0)
        for t in range(len(u)):
            v = math.tanh(w[i] * v + u[t])
            own += math.exp(-v) / math.sqrt(f32(1) + v * v)
        loss += own
    return loss


def recurrence(w, u):
    return lambda: [_recurrence(w, u)]


@_compiled
def _flux(phi, conductivity, softening, offsets, neighbours, area):
    loss = 0.0
    for i in prange(len(phi)):
        net = f32(0)
        for e in range(offsets[i], offsets[i + 1]):
            d = phi[neighbours[e]] - phi[i]
            net += conductivity * area[e] * d / math.sqrt(softening + d * d)
        loss += net * net
    return loss


def flux(phi, law, mesh):
    law = f32(law.conductivity), f32(law.softening)
    return lambda: [_flux(phi, *law, mesh.offsets, mesh.neighbours, mesh.area)]


@_compiled
def _wave_step(c, old, now, new):
    height, width = c.shape
    for y in prange(1, height - 1):
        for x in range(1, width - 1):
            curve = (
                now[y - 1, x] + now[y + 1, x] + now[y, x - 1] + now[y, x + 1] - f32(4) * now[y, x]
            )
            new[y, x] = f32(2) * now[y, x] - old[y, x] + c[y, x] * curve


@_compiled
def _wave(c, start, target, steps):
    old, now, new = start.copy(), start.copy(), np.zeros_like(start)
    for _ in range(steps):
        _wave_step(c, old, now, new)
        old, now, new = now, new, old
    loss = 0.0
    for y in prange(c.shape[0]):
        for x in range(c.shape[1]):
            loss += (now[y, x] - target[y, x]) ** 2
    return loss


def wave(c, start, target, steps):
    return lambda: [_wave(c, start, target, steps)]


@_compiled
def _nbody(position, mass):
    energy = 0.0
    for i in prange(len(mass)):
        own = f32(0)
        for j in range(len(mass)):
            x = position[j, 0] - position[i, 0]
            y = position[j, 1] - position[i, 1]
            z = position[j, 2] - position[i, 2]
            own += mass[i] * mass[j] / math.sqrt(x * x + y * y + z * z + f32(0.01))
        energy += own
    return energy


def nbody(position, mass):
    return lambda: [_nbody(position, mass)]


@_compiled
def _march(density, rays, target):
    one = f32(1)
    edge = f32(len(density) - 1)
    loss = 0.0
    for r in prange(len(target)):
        x = rays[r, 0]
        y = rays[r, 1]
        light = one
        depth = f32(0)
        while light > f32(0.02) and 0 <= x < edge and 0 <= y < edge:
            i = int(x)
            j = int(y)
            fx = x - f32(i)
            fy = y - f32(j)
            low = density[j, i] * (one - fx) + density[j, i + 1] * fx
            high = density[j + 1, i] * (one - fx) + density[j + 1, i + 1] * fx
            light *= math.exp(-(low * (one - fy) + high * fy))
            depth += light
            x += rays[r, 2]
            y += rays[r, 3]
        loss += (depth - target[r]) ** 2
    return loss


def march(density, rays, target):
    return lambda: [_march(density, rays, target)]


@_compiled
def _gmm(alphas, means, icf, points):
    components, dim = means.shape
    diagonal = np.empty((components, dim))
    log_det = np.empty(components)
    norm = 0.0
    prior = 0.0
    for k in range(components):
        norm += math.exp(alphas[k])
        log_det[k] = 0.0
        for a in range(dim):
            diagonal[k, a] = math.exp(icf[k, a])
            log_det[k] += icf[k, a]
            prior += 0.5 * diagonal[k, a] ** 2
        for a in range(dim, icf.shape[1]):
            prior += 0.5 * icf[k, a] ** 2

    likelihood = 0.0
    for p in prange(len(points)):
        peak = -1e30
        total = 0.0
        for k in range(components):
            square = 0.0
            for a in range(dim):
                z = diagonal[k, a] * (points[p, a] - means[k, a])
                for b in range(a):
                    entry = icf[k, dim + b * (2 * dim - b - 1) // 2 + a - b - 1]
                    z += entry * (points[p, b] - means[k, b])
                square += z * z
            term = alphas[k] + log_det[k] - 0.5 * square
            higher = max(peak, term)
            total = total * math.exp(peak - higher) + math.exp(term - higher)
            peak = higher
        likelihood += peak + math.log(total)
    return likelihood - len(points) * math.log(norm) + prior


def gmm(alphas, means, icf, points):
    return lambda: [_gmm(alphas, means, icf, points)]
