"""unspool: the workloads exactly as they are written."""

import dataclasses

import unspool


def prepare(workload, args):
    compiled = unspool.value_and_grad(workload.function, wrt=workload.wrt)

    def step():
        value, gradients = compiled(*args)
        return [value, *map(_numbers, gradients)]

    return step


def _numbers(gradient):
    return dataclasses.astuple(gradient) if dataclasses.is_dataclass(gradient) else gradient
