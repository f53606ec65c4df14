"""Not a peer: the tuned C gradients of limit.c, as a stand-in for the processor's limit."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy as np

_built = Path(tempfile.mkdtemp()) / "limit.so"
_flags = ["-O3", "-march=native", "-ffast-math", "-fopenmp", "-shared", "-fPIC"]
subprocess.run(
    ["gcc", *_flags, Path(__file__).with_name("limit.c"), "-o", _built, "-lm"], check=True
)
_library = ctypes.CDLL(str(_built))


def _step(name, args, *active):
    results = [np.zeros(1), *map(np.zeros_like, active)]

    def step():
        getattr(_library, name)(
            *(ctypes.c_void_p(a.ctypes.data) if np.ndim(a) else a for a in (*args, *results))
        )
        return results

    return step


def bilateral(image, falloff, target, radius):
    falloff = np.float32([falloff.space, falloff.value])
    return _step("bilateral", (image, falloff, target, *target.shape, radius), image, falloff)


def recurrence(w, u):
    return _step("recurrence", (w, u, len(w), len(u)), w, u)


def flux(phi, law, mesh):
    law = np.float32([law.conductivity, law.softening])
    return _step("flux", (phi, law, mesh.offsets, mesh.neighbours, mesh.area, len(phi)), phi, law)


def wave(c, start, target, steps):
    history, adjoints = (np.zeros((n, *c.shape), np.float32) for n in (steps + 2, 3))
    return _step("wave", (c, start, target, *c.shape, steps, history, adjoints), c)


def nbody(position, mass):
    return _step("nbody", (position, mass, len(mass)), position, mass)
