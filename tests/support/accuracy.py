"""Measure the elementary functions against mpmath, on the CPU back end.

python tests/support/accuracy.py [--samples N]      # prints the table in docs/manual/correctness.md
"""

import argparse
import functools
import math
from dataclasses import dataclass

import mpmath
import numpy as np

from unspool import maths
from unspool.backends import cpu
from unspool.backends.interpreter import interpret
from unspool.ir import build, ops
from unspool.ir.types import F32, F64, I64, Array

mp = mpmath.MPContext()
mp.prec = 120
ELEMENTARY = [
    primitive
    for primitive in maths.EXPANSIONS
    if primitive not in (maths.scale, *maths.RARE, *ops.FAMILIES)
]


def remainder(x, y, rounding):
    with mp.workprec(2300):
        return x - y * rounding(x / y)


# Where mpmath has another name for a primitive, or none.
REFERENCES = {
    ops.rsqrt: lambda x: 1 / mp.sqrt(x),
    ops.cbrt: lambda x: mp.sign(x) * mp.cbrt(abs(x)),
    ops.exp2: lambda x: 2**x,
    ops.log2: lambda x: mp.log(x, 2),
    ops.erfc: lambda x: mp.erfc(min(max(x, -100), 100)),
    ops.erfcinv: lambda q: mp.findroot(
        lambda x: mp.log(mp.erfc(x) / q), ops.erfcinv.numpy(float(q))
    ),
    ops.lgamma: lambda x: mp.loggamma(x).real,
    ops.trigamma: lambda x: (
        mp.psi(1, x) if x > 0 else (mp.pi / mp.sinpi(x)) ** 2 - mp.psi(1, 1 - x)
    ),
    ops.pow_: mp.power,
    ops.fmod: lambda x, y: remainder(x, y, lambda q: mp.sign(q) * mp.floor(abs(q))),
    ops.remainder: lambda x, y: remainder(x, y, mp.nint),
    ops.ldexp: lambda x, n: mp.ldexp(x, int(n)),
    ops.exponent: lambda x: mp.mpf(mp.frexp(x)[1]),
}
# Between their negative poles these pass through zero, where only the absolute error is small.
REFLECTED = (ops.lgamma, ops.digamma)


@functools.cache
def elementwise(primitive, type):
    """A program that maps `primitive` over arrays."""
    *operands, result = primitive.types(type)

    def body(*arrays):
        out = build.alloc(result, build.shape(arrays[0]))
        build.parallel(
            build.shape(out),
            lambda i: build.store(out, [i], primitive(*(build.load(a, [i]) for a in arrays))),
        )
        return [out]

    return build.function(primitive.name, [Array(t, (None,)) for t in operands], body)


def interpreted(function, arguments):
    return interpret(maths.expand(function), arguments)


@functools.cache
def _compiled(function):
    backend = cpu.Cpu()
    return backend.load(backend.compile(function), {})


def native(function, arguments):
    return _compiled(function)(arguments, 0)


def floats(rng, dtype, count):
    """Floats of every size, with more where the functions bend, vanish or overflow."""
    info = np.finfo(dtype)
    sizes = [
        2.0 ** rng.uniform(info.minexp - info.nmant, info.maxexp, count),
        2.0 ** rng.uniform(-info.nmant, info.nmant, count),
        rng.uniform(0, 1, count),
        rng.uniform(0, 2, count),
        rng.uniform(0, 10, count),
        rng.uniform(0, 2 * math.sqrt(info.maxexp), count),
        rng.uniform(0, 1.1 * info.maxexp, count),
        1 + rng.uniform(-1, 1, count) * 2.0 ** rng.uniform(-info.nmant, 0, count),
        np.floor(2.0 ** rng.uniform(0, info.nmant, count)) * (math.pi / 2),
    ]
    signs = rng.choice([-1, 1], count)
    return (signs * np.choose(rng.integers(len(sizes), size=count), sizes)).astype(dtype)


def sample(primitive, type, count, seed=0):
    rng = np.random.default_rng(seed)
    bias = np.finfo(type.dtype).maxexp
    operands = [
        rng.integers(-3 * bias, 3 * bias, count) if t is I64 else floats(rng, t.dtype, count)
        for t in primitive.types(type)[:-1]
    ]
    if primitive is ops.pow_:  # Aim half of the powers at the whole range of finite results.
        x, y = (operand[::2] for operand in operands)
        x[:] = abs(x)
        with np.errstate(all="ignore"):
            y[:] = np.nan_to_num(rng.uniform(-1.2, 1, len(y)) * bias / np.log2(x))
    return operands


def by_numpy(primitive, operands):
    with np.errstate(all="ignore"):
        if primitive is ops.pow_:  # With one exponent, NumPy takes short cuts that break C's rules.
            return float(np.power(*(np.full(2, operand) for operand in operands))[0])
        return float(primitive.numpy(*operands))


def true_value(primitive, operands):
    """By mpmath; by NumPy at zeros and infinities, for which mpmath has other rules."""
    rough = by_numpy(primitive, [v.astype(v.dtype.kind + "8") for v in operands])
    if rough == 0 or not np.isfinite([rough, *operands]).all() or 0 in operands:
        return rough
    reference = REFERENCES.get(primitive) or getattr(mp, primitive.name)
    return reference(*(mp.mpf(float(operand)) for operand in operands))


def ulps(got, wanted, dtype, floor=0):
    """The error in units of the last place of `wanted`, or of `floor` if that is larger."""
    with np.errstate(over="ignore"):
        nearest = dtype.type(float(wanted))
    if not (np.isfinite(nearest) and np.isfinite(got)):
        return 0 if np.array_equal(got, nearest, equal_nan=True) else math.inf
    info = np.finfo(dtype)
    exponent = mp.frexp(max(abs(wanted), floor, float(info.smallest_normal)))[1]
    return float(mp.ldexp(abs(mp.mpf(float(got)) - wanted), info.nmant + 1 - exponent))


@dataclass(order=True)
class Error:
    ulps: float
    operands: tuple


def worst_error(primitive, type, operands, run):
    (results,) = run(elementwise(primitive, type), operands)

    def error(got, *at):
        reflected = primitive in REFLECTED and at[0] < 0
        floor = max(1, math.log1p(-at[0])) if reflected else 0
        return Error(ulps(got, true_value(primitive, at), type.dtype, floor), at)

    return max(map(error, results, *operands))


def main():
    parser = argparse.ArgumentParser(description="Print the largest error of each function.")
    parser.add_argument("--samples", type=int, default=20_000)
    count = parser.parse_args().samples
    print("| Function | float32 | float64 |\n|---|---|---|")
    for primitive in ELEMENTARY:
        errors = (
            worst_error(primitive, type, sample(primitive, type, count), native)
            for type in (F32, F64)
        )
        print(
            f"| `{primitive}` |",
            *(f"{error.ulps:.2f} |" for error in errors),
            flush=True,
        )


if __name__ == "__main__":
    main()
