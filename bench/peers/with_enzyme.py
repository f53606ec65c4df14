"""Enzyme on enzyme.cpp, with OpenMP and fast-math.

ENZYME_PLUGIN names the plugin for LLVM 15 (install_peers.py installs one).
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

SOURCE = Path(__file__).with_name("enzyme.cpp")
_PLUGIN = os.environ.get("ENZYME_PLUGIN", f"{sys.prefix}/enzyme/LLVMEnzyme-15.so")
_FLAGS = ["-std=c++17", "-O3", "-march=native", "-ffast-math", "-fopenmp", "-fPIC"]


def _build(name):
    """Optimise, differentiate, and only then unroll and vectorise, as Enzyme advises."""
    folder = Path(tempfile.mkdtemp())
    early = [
        "-fno-vectorize",
        "-fno-slp-vectorize",
        "-fno-unroll-loops",
        f"-D{name.upper()}",
        "-c",
        "-emit-llvm",
    ]
    for command in (
        ["clang++-15", *_FLAGS, *early, SOURCE, "-o", "primal.bc"],
        [
            "opt-15",
            f"-load-pass-plugin={_PLUGIN}",
            "-passes=enzyme",
            "primal.bc",
            "-o",
            "gradient.bc",
        ],
        [
            "clang++-15",
            *_FLAGS,
            "-fveclib=libmvec",
            "-shared",
            "gradient.bc",
            "-o",
            "gradient.so",
            "-lmvec",
        ],
    ):
        subprocess.run(command, cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "gradient.so")).gradient


def _step(name, active, constants):
    gradient, loss, gradients = _build(name), np.zeros(1), [*map(np.zeros_like, active)]
    values = [loss, *(a for pair in zip(active, gradients, strict=True) for a in pair), *constants]

    def step():
        for array in gradients:
            array.fill(0)
        gradient(*(ctypes.c_void_p(v.ctypes.data) if np.ndim(v) else v for v in values))
        return [loss, *gradients]

    return step


def bilateral(image, falloff, target, radius):
    return _step(
        "bilateral",
        [image, np.float32([falloff.space, falloff.value])],
        [target, *target.shape, radius],
    )


def recurrence(w, u):
    return _step("recurrence", [w, u], [len(w), len(u)])


def flux(phi, law, mesh):
    law = np.float32([law.conductivity, law.softening])
    return _step("flux", [phi, law], [mesh.offsets, mesh.neighbours, mesh.area, len(phi)])


def wave(c, start, target, steps):
    return _step("wave", [c], [start, target, *c.shape, steps])


def nbody(position, mass):
    return _step("nbody", [position, mass], [len(mass)])


def march(density, rays, target):
    return _step("march", [density], [rays, target, len(density), len(target)])


def gmm(alphas, means, icf, points):
    components, dim = means.shape
    return _step("gmm", [alphas, means, icf], [points, components, dim, len(points)])
