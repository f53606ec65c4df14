"""Race value and gradient on a GPU, with the arrays already there.

The rivals are unspool on the CPU, which also gives the reference numbers, and JAX on the GPU if
the installed JAX has one.
"""

import argparse
import dataclasses
import importlib.util
import sys
import timeit

import numpy as np
from workloads import WORKLOADS

import unspool

TOLERANCE = 5e-3


def placed(value, device):
    if dataclasses.is_dataclass(value):
        return type(value)(*(placed(field, device) for field in vars(value).values()))
    return unspool.to_device(value, device) if isinstance(value, np.ndarray) else value


def numbers(value):
    return np.ravel(dataclasses.astuple(value) if dataclasses.is_dataclass(value) else value)


def ours(workload, arguments):
    compiled = unspool.value_and_grad(workload.function, wrt=workload.wrt)
    return lambda: compiled(*arguments)


def jax_on_gpu():
    if importlib.util.find_spec("jax") is None:
        return None
    peer = importlib.import_module("peers.with_jax")
    return peer if peer.jax.default_backend() == "gpu" else None


def worst_error(got, wanted):
    """The largest relative error of the value or of any one gradient."""
    pairs = zip(*(map(numbers, [value, *grads]) for value, grads in (got, wanted)), strict=True)
    return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs)


def milliseconds(step):
    step()
    count, seconds = timeit.Timer(step).autorange()
    return 1e3 * seconds / count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--device", default="cuda")
    options, peer = parser.parse_args(), jax_on_gpu()
    for name in options.workloads:
        workload = WORKLOADS[name]
        arguments = workload.inputs(np.random.default_rng(0))
        gpu = ours(workload, [placed(argument, options.device) for argument in arguments])
        cpu = ours(workload, arguments)
        if not (error := worst_error(gpu(), cpu())) < TOLERANCE:
            sys.exit(f"{name} is wrong on {options.device}: its error is {error:.0e}")
        steps = {options.device: gpu, "cpu": cpu}
        if peer is not None:
            steps["jax"] = getattr(peer, name)(*arguments)
        times = "".join(f"{tool:>8}{milliseconds(step):9.2f} ms" for tool, step in steps.items())
        print(f"{name:11}{times}  error {error:.0e}", flush=True)


if __name__ == "__main__":
    main()
