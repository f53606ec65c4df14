"""Quadrants (the maintained Taichi fork) on the CPU, with its adstack turned on.

Each iteration writes its own loss term, so that threads do not contend for one scalar.
It has no reverse mode for while loops, so march is a bounded for loop; it refuses
bilateral's runtime radius, so that window is unrolled.
"""

import numpy as np
import quadrants as qd

qd.init(arch=qd.cpu, ad_stack_experimental_enabled=True, offline_cache=False, log_level=qd.ERROR)


def _field(array, dtype=qd.f32, grad=False):
    array = np.asarray(array, np.int32 if dtype == qd.i32 else np.float32)
    field = qd.field(dtype, array.shape, needs_grad=grad)
    field.from_numpy(array)
    return field


def _step(kernel, terms, active):
    def step():
        for field in active:
            field.grad.fill(0)
        kernel()
        terms.grad.fill(1)
        kernel.grad()
        qd.sync()
        return [terms.to_numpy().sum(), *(field.grad for field in active)]

    return step


def bilateral(image, falloff, target, radius):
    image, falloff = _field(image, grad=True), _field([falloff.space, falloff.value], grad=True)
    terms, target = _field(target, grad=True), _field(target)

    @qd.kernel
    def run():
        for y, x in target:
            centre = image[y + radius, x + radius]
            total = 0.0
            weight = 0.0
            for dy in qd.static(range(-radius, radius + 1)):
                for dx in qd.static(range(-radius, radius + 1)):
                    v = image[y + radius + dy, x + radius + dx]
                    k = qd.exp(-falloff[0] * (dx * dx + dy * dy) - falloff[1] * (v - centre) ** 2)
                    total += k * v
                    weight += k
            terms[y, x] = (total / weight - target[y, x]) ** 2

    return _step(run, terms, [image, falloff])


def recurrence(w, u):
    terms, w, u = _field(w, grad=True), _field(w, grad=True), _field(u, grad=True)

    @qd.kernel
    def run():
        for i in w:
            v = 0.0
            total = 0.0
            for t in range(u.shape[0]):
                v = qd.tanh(w[i] * v + u[t])
                total += qd.exp(-v) * qd.rsqrt(1.0 + v * v)
            terms[i] = total

    return _step(run, terms, [w, u])


def flux(phi, law, mesh):
    terms, phi = _field(phi, grad=True), _field(phi, grad=True)
    law = _field([law.conductivity, law.softening], grad=True)
    offsets, neighbours, area = (
        _field(mesh.offsets, qd.i32),
        _field(mesh.neighbours, qd.i32),
        _field(mesh.area),
    )

    @qd.kernel
    def run():
        for i in phi:
            net = 0.0
            for e in range(offsets[i], offsets[i + 1]):
                d = phi[neighbours[e]] - phi[i]
                net += law[0] * area[e] * d * qd.rsqrt(law[1] + d * d)
            terms[i] = net * net

    return _step(run, terms, [phi, law])


def wave(c, start, target, steps):
    """Overwriting is not allowed there, so every time step has its own slice."""
    height, width = c.shape
    history = np.zeros((steps + 2, height, width))
    history[:2] = start
    u, c, terms, target = (
        _field(history, grad=True),
        _field(c, grad=True),
        _field(target, grad=True),
        _field(target),
    )

    @qd.kernel
    def advance(t: qd.i32):
        for y, x in qd.ndrange((1, height - 1), (1, width - 1)):
            curve = (
                u[t, y - 1, x] + u[t, y + 1, x] + u[t, y, x - 1] + u[t, y, x + 1] - 4.0 * u[t, y, x]
            )
            u[t + 1, y, x] = 2.0 * u[t, y, x] - u[t - 1, y, x] + c[y, x] * curve

    @qd.kernel
    def compare():
        for y, x in target:
            terms[y, x] = (u[steps + 1, y, x] - target[y, x]) ** 2

    def step():
        u.grad.fill(0)
        c.grad.fill(0)
        for t in range(1, steps + 1):
            advance(t)
        compare()
        terms.grad.fill(1)
        compare.grad()
        for t in range(steps, 0, -1):
            advance.grad(t)
        qd.sync()
        return [terms.to_numpy().sum(), c.grad]

    return step


def nbody(position, mass):
    rows, position = position, qd.Vector.field(3, qd.f32, len(mass), needs_grad=True)
    position.from_numpy(rows)
    terms, mass = _field(mass, grad=True), _field(mass, grad=True)

    @qd.kernel
    def run():
        for i in mass:
            energy = 0.0
            for j in range(mass.shape[0]):
                d = position[j] - position[i]
                energy += mass[i] * mass[j] * qd.rsqrt(d.dot(d) + 0.01)
            terms[i] = energy

    return _step(run, terms, [position, mass])


def march(density, rays, target):
    edge = len(density) - 1.0
    density, rays, terms, target = (
        _field(density, grad=True),
        _field(rays),
        _field(target, grad=True),
        _field(target),
    )

    @qd.kernel
    def run():
        for r in target:
            x = rays[r, 0]
            y = rays[r, 1]
            light = 1.0
            depth = 0.0
            for _ in range(160):
                if light > 0.02 and 0.0 <= x < edge and 0.0 <= y < edge:
                    i = int(x)
                    j = int(y)
                    fx = x - i
                    fy = y - j
                    low = density[j, i] * (1.0 - fx) + density[j, i + 1] * fx
                    high = density[j + 1, i] * (1.0 - fx) + density[j + 1, i + 1] * fx
                    light *= qd.exp(-(low * (1.0 - fy) + high * fy))
                    depth += light
                    x += rays[r, 2]
                    y += rays[r, 3]
            terms[r] = (depth - target[r]) ** 2

    return _step(run, terms, [density])
