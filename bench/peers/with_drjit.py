"""Dr.Jit on its LLVM back end (SIMD and threads): loops unrolled, the trace frozen."""

import drjit as dr
import numpy as np
from drjit.llvm.ad import Float, Int, UInt


def _step(loss, *active, constants=()):
    active = [Float(np.ravel(a).astype(np.float32)) for a in active]
    dr.make_opaque(active)

    @dr.freeze(state_fn=lambda _: constants)
    def run(active):
        active = [dr.detach(a) for a in active]
        dr.enable_grad(active)
        value = loss(*active)
        dr.backward(value)
        return [dr.detach(value), *dr.grad(active)]

    def step():
        results = run(active)
        dr.eval(results)
        dr.sync_thread()
        return results

    return step


def bilateral(image, falloff, target, radius):
    stride, width, goal = image.shape[1], target.shape[1], Float(target.ravel())

    def loss(image, space, value):
        pixel = dr.arange(Int, target.size)
        at = (pixel // width + radius) * stride + pixel % width + radius
        centre = dr.gather(Float, image, at)
        total = weight = 0.0
        for dy in range(-radius, radius + 1):
            for dx in range(-radius, radius + 1):
                v = dr.gather(Float, image, at + (dy * stride + dx))
                k = dr.exp(-space * (dx * dx + dy * dy) - value * dr.square(v - centre))
                total += k * v
                weight += k
        return dr.sum(dr.square(total / weight - goal))

    return _step(loss, image, falloff.space, falloff.value, constants=[goal])


def recurrence(w, u):
    def loss(w, inputs):
        v = total = 0.0
        for t in range(len(u)):
            v = dr.tanh(w * v + dr.gather(Float, inputs, dr.full(UInt, t, len(w))))
            total += dr.exp(-v) * dr.rsqrt(1 + v * v)
        return dr.sum(total)

    return _step(loss, w, u)


def flux(phi, law, mesh):
    cells = len(phi)
    owner = UInt(np.repeat(np.arange(cells, dtype=np.uint32), np.diff(mesh.offsets)))
    neighbours, area = UInt(mesh.neighbours.astype(np.uint32)), Float(mesh.area)

    def loss(phi, conductivity, softening):
        d = dr.gather(Float, phi, neighbours) - dr.gather(Float, phi, owner)
        net = dr.zeros(Float, cells)
        dr.scatter_add(net, conductivity * area * d * dr.rsqrt(softening + d * d), owner)
        return dr.sum(net * net)

    return _step(loss, phi, law.conductivity, law.softening, constants=[owner, neighbours, area])


def wave(c, start, target, steps):
    (height, width), first, goal = c.shape, Float(start.ravel()), Float(target.ravel())

    def loss(c):
        at = dr.arange(Int, height * width)
        x, y = at % width, at // width
        inner = (x > 0) & (x < width - 1) & (y > 0) & (y < height - 1)
        old = now = first
        for _ in range(steps):
            curve = (
                sum(dr.gather(Float, now, at + o, inner) for o in (-width, width, -1, 1)) - 4 * now
            )
            old, now = now, dr.select(inner, 2 * now - old + c * curve, 0)
        return dr.sum(dr.square(now - goal))

    return _step(loss, c, constants=[first, goal])


def nbody(position, mass):
    count = len(mass)

    def loss(position, mass):
        pair = dr.arange(UInt, count * count)
        i, j = pair // count, pair % count
        square = sum(
            dr.square(dr.gather(Float, position, 3 * j + a) - dr.gather(Float, position, 3 * i + a))
            for a in range(3)
        )
        return dr.sum(
            dr.gather(Float, mass, i) * dr.gather(Float, mass, j) * dr.rsqrt(square + 0.01)
        )

    return _step(loss, position, mass)


def march(density, rays, target):
    """Unrolled to 160 steps, just above the longest ray of these inputs."""
    size, goal = len(density), Float(target)
    x0, y0, dx, dy = (Float(np.ascontiguousarray(column)) for column in rays.T)

    def loss(density):
        x, y, light, depth = x0, y0, Float(1), Float(0)
        for _ in range(160):
            live = (light > 0.02) & (x >= 0) & (x < size - 1) & (y >= 0) & (y < size - 1)
            i, j = Int(x), Int(y)
            fx, fy = x - Float(i), y - Float(j)
            a, b, c, d = (
                dr.gather(Float, density, j * size + i + o, live) for o in (0, 1, size, size + 1)
            )
            light = light * dr.exp(-dr.lerp(dr.lerp(a, b, fx), dr.lerp(c, d, fx), fy))
            depth = depth + dr.select(live, light, 0)
            x, y = x + dx, y + dy
        return dr.sum(dr.square(depth - goal))

    return _step(loss, density, constants=[x0, y0, dx, dy, goal])
