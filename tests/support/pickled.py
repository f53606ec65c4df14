"""Each kind of object that pickles, and a way to tell that it came back whole.

The files in tests/api/pickles name these functions. To record one for a new format:

    PYTHONPATH=src:tests python -c "from support import pickled; pickled.record('NAME')"
"""

import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import unspool

FOLDER = Path(__file__).parents[1] / "api/pickles"
DEVICE = "interpreter"


def cubes(x, gain):
    return gain * np.sum(x**3)


def with_aux(x, gain):
    return cubes(x, gain), 7


def racy(x, index):
    for i in unspool.parallel(len(x)):
        x[index[i]] = i


@unspool.grad(wrt="gain", device=DEVICE)
def decorated(x, gain):
    return cubes(x, gain)


@unspool.custom_gradient(lambda x, gain, result, g: (g * x, None))
def ruled(x, gain):
    return cubes(x, gain)


@dataclass
class Model:
    gain: float

    @unspool.grad(wrt="x", device=DEVICE)
    def slope(self, x):
        return cubes(x, self.gain)


def compiled():
    f = unspool.jit(cubes, device=DEVICE)
    return {
        "jit": f,
        "grad": unspool.grad(f, wrt=("gain", "x"), memory=4096),
        "value_and_grad": unspool.value_and_grad(with_aux, has_aux=True, device=DEVICE),
        "vjp": unspool.vjp(f),
        "jvp": unspool.jvp(f, wrt="gain"),
        "hvp": unspool.hvp(f),
        "stacked": unspool.jacobian(unspool.grad(f)),
        "decorated": decorated,
        "method": Model(2.0).slope,
        "rule": unspool.grad(ruled, device=DEVICE),
        "check_races": unspool.check_races(racy, device=DEVICE),
        "report": unspool.check_grad(f)(np.ones(2), 2.0),
        "error": unspool.CompileError("no", hint="yes"),
        "public": [getattr(unspool, name) for name in unspool.__all__],
    }


def by_value():
    """Nested functions, which only cloudpickle takes."""
    from unspool import parallel

    @unspool.custom_gradient(lambda x, result, g: 5.0 * g)
    def steep(x):
        return x

    def total(x):
        s = 0.0
        for i in parallel(len(x)):
            s += steep(x[i])
        return s

    return {
        "grad": unspool.grad(total, device=DEVICE),
        "check_grad": unspool.check_grad(cubes, device=DEVICE),
    }


def record(name):
    import cloudpickle

    import unspool.jax
    import unspool.torch

    groups = {
        "compiled": pickle.dumps(compiled(), 4),
        "torch": pickle.dumps(unspool.torch.function(cubes, device=DEVICE, memory=4096), 4),
        "jax": pickle.dumps(unspool.jax.function(cubes, memory=4096), 4),
        "by_value": cloudpickle.dumps(by_value(), 4),
    }
    (FOLDER / name).mkdir()
    for group, data in groups.items():
        (FOLDER / name / f"{group}.pickle").write_bytes(data)
