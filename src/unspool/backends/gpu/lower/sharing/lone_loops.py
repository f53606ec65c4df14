"""The loops that one thread would run outside any parallel loop, as kernels of one iteration.

Searches come here, and the reversals of serial loops, which `parallelize_host_loops` never sees.
"""

from __future__ import annotations

from unspool.analysis.dependence import Dependences
from unspool.analysis.summaries import effects_of
from unspool.backends.gpu.kernel import Features
from unspool.backends.gpu.lower.placement import Placement
from unspool.ir import build, nodes, ops
from unspool.ir.core import Function, Value, collect
from unspool.ir.traverse import Rewriter, captures, walk
from unspool.ir.types import BOOL, I32, I64


def lone_loops(function: Function, features: Features) -> set[nodes.Loop]:
    """Those that threads could share without a wait for their lengths, or a different error."""
    placement, known = Placement(function, features.host_floats), Dependences(function)
    return {
        loop
        for loop in placement.serial
        if isinstance(loop, nodes.Loop)
        if any(isinstance(op, nodes.Access) for op in walk([loop]))
        if not any(each.raises or each.tapes for each in map(effects_of, walk([loop])))
        if not any(value.type is I64 and placement.on_device(value) for value in captures([loop]))
        if not any(map(_rounds_by_order, known.shared_writes(loop)))
    }


def _rounds_by_order(array: Value) -> bool:
    """A serial scatter to such an array repeats to the bit, and a replay may rely on that."""
    return array.array.element.is_float and not array.array.gradient


def as_kernel(loop: nodes.Loop) -> nodes.Parallel:
    """Each result is the minimum of one term, which keeps even the sign of a zero."""
    types = [I32 if value.type is BOOL else value.scalar for value in loop.results]

    def iteration(_: Value) -> list[Value]:
        return list(map(build.cast, Rewriter().copy(loop), types))

    with collect() as code:
        build.parallel(
            [1], iteration, [(ops.minimum, build.neutral(ops.minimum, t)) for t in types]
        )
    (kernel,) = code
    assert isinstance(kernel, nodes.Parallel)
    return kernel
