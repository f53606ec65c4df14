"""unspool without a derivative: the value alone."""

import unspool


def prepare(workload, args):
    compiled = unspool.jit(workload.function)
    return lambda: [compiled(*args)]
