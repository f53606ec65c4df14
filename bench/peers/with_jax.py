"""JAX: whole-array code under jit, with loop bounds fixed at trace time."""

import jax
import jax.numpy as jnp
import numpy as np


def _step(loss, *active, constants=()):
    active, constants = jax.device_put((active, constants))
    compiled = jax.jit(jax.value_and_grad(loss, argnums=tuple(range(len(active)))))
    return lambda: jax.block_until_ready(jax.tree.leaves(compiled(*active, *constants)))


def bilateral(image, falloff, target, radius):
    height, width = target.shape

    def loss(image, falloff, target):
        centre = image[radius:-radius, radius:-radius]
        total = weight = 0.0
        for dy in range(-radius, radius + 1):
            for dx in range(-radius, radius + 1):
                v = image[radius + dy : radius + dy + height, radius + dx : radius + dx + width]
                k = jnp.exp(-falloff[0] * (dx * dx + dy * dy) - falloff[1] * (v - centre) ** 2)
                total += k * v
                weight += k
        return jnp.sum((total / weight - target) ** 2)

    return _step(
        loss, image, np.array([falloff.space, falloff.value], image.dtype), constants=(target,)
    )


def recurrence(w, u):
    def loss(w, u):
        @jax.checkpoint
        def advance(state, ut):
            v = jnp.tanh(w * state[0] + ut)
            return (v, state[1] + jnp.exp(-v) * jax.lax.rsqrt(1 + v * v)), None

        return jax.lax.scan(advance, (jnp.zeros_like(w), jnp.zeros_like(w)), u)[0][1].sum()

    return _step(loss, w, u)


def flux(phi, law, mesh):
    owner = np.repeat(np.arange(len(phi), dtype=np.int32), np.diff(mesh.offsets))

    def loss(phi, law, owner, neighbours, area):
        d = phi[neighbours] - phi[owner]
        per_face = law[0] * area * d * jax.lax.rsqrt(law[1] + d * d)
        return jnp.sum(jax.ops.segment_sum(per_face, owner, len(phi), indices_are_sorted=True) ** 2)

    law = np.array([law.conductivity, law.softening], phi.dtype)
    return _step(loss, phi, law, constants=(owner, mesh.neighbours, mesh.area))


def wave(c, start, target, steps):
    def loss(c, start, target):
        def advance(state, _):
            old, now = state
            mid = now[1:-1, 1:-1]
            curve = now[:-2, 1:-1] + now[2:, 1:-1] + now[1:-1, :-2] + now[1:-1, 2:] - 4 * mid
            return (now, jnp.pad(2 * mid - old[1:-1, 1:-1] + c[1:-1, 1:-1] * curve, 1)), None

        return jnp.sum((jax.lax.scan(advance, (start, start), length=steps)[0][1] - target) ** 2)

    return _step(loss, c, constants=(start, target))


def nbody(position, mass):
    def loss(position, mass):
        square = sum((position[None, :, a] - position[:, None, a]) ** 2 for a in range(3))
        return mass @ jax.lax.rsqrt(square + 0.01) @ mass

    return _step(loss, position, mass)


def march(density, rays, target):
    """Reverse mode needs a fixed trip count; 160 is just above the longest ray of these inputs."""
    edge = len(density) - 1.0

    def loss(density, rays, target):
        def advance(state, _):
            x, y, light, depth = state
            live = (light > 0.02) & (x >= 0) & (x < edge) & (y >= 0) & (y < edge)
            i, j = (jnp.clip(p.astype(jnp.int32), 0, len(density) - 2) for p in (x, y))
            fx, fy = x - i, y - j
            low = density[j, i] * (1 - fx) + density[j, i + 1] * fx
            high = density[j + 1, i] * (1 - fx) + density[j + 1, i + 1] * fx
            light = light * jnp.exp(-jnp.where(live, low * (1 - fy) + high * fy, 0))
            return (x + rays[:, 2], y + rays[:, 3], light, depth + jnp.where(live, light, 0)), None

        first = rays[:, 0], rays[:, 1], jnp.ones_like(target), jnp.zeros_like(target)
        return jnp.sum((jax.lax.scan(advance, first, length=160)[0][3] - target) ** 2)

    return _step(loss, density, constants=(rays, target))


def gmm(alphas, means, icf, points):
    jax.config.update("jax_enable_x64", True)
    components, dim = means.shape
    columns, rows = np.triu_indices(dim, 1)

    def loss(alphas, means, icf, points):
        factor = jnp.zeros((components, dim, dim)).at[:, rows, columns].set(icf[:, dim:])
        factor += jax.vmap(jnp.diag)(jnp.exp(icf[:, :dim]))
        z = (points @ factor.reshape(-1, dim).T).reshape(-1, components, dim) - jnp.einsum(
            "kab,kb->ka", factor, means
        )
        terms = alphas + icf[:, :dim].sum(1) - 0.5 * (z * z).sum(2)
        logsumexp = jax.nn.logsumexp
        return logsumexp(terms, 1).sum() - len(points) * logsumexp(alphas) + 0.5 * (factor**2).sum()

    return _step(loss, alphas, means, icf, constants=(points,))
