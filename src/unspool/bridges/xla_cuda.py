"""Operations on XLA's CUDA buffers, where they lie and on XLA's stream.

A run waits once, to learn whether its kernels failed, and leaves the copies of its results running.
Kernels read numbers from their buffers. Only a number that steers the host, and is no constant, has
to be read back first.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unspool.analysis.graphs import reachable
from unspool.backends.gpu import cuda
from unspool.backends.gpu.cuda.interop import CudaBackend
from unspool.backends.gpu.driver.arrays import DeviceArray
from unspool.backends.gpu.driver.pool import Allocation
from unspool.bridges import nans
from unspool.bridges.buffered import FromBuffers
from unspool.bridges.operations import Executor, Operation
from unspool.bridges.tickets import NO_TICKET, Task, Ticketed
from unspool.bridges.xla_frames import XlaCall
from unspool.bridges.xla_in_python import Buffers
from unspool.dispatch import devices
from unspool.dispatch.program import Program
from unspool.dispatch.stages import Stage
from unspool.dlpack import LEGACY_STREAM
from unspool.ir import nodes
from unspool.ir.core import Op, Value
from unspool.ir.traverse import walk
from unspool.ir.types import Array, element_of, scalar_of

# XLA compiles a call again for each runner, so numbers that keep changing stay in their buffers.
_MOST_CONSTANTS = 8
_HOST_WORK = (nodes.Parallel, nodes.ArrayOp, nodes.Alloc, nodes.Call, nodes.Callback)

_runners: dict[Hashable, dict[Hashable, CudaRunner]] = defaultdict(dict)


def runner_for(
    task: Task, buffers: Buffers, constants: Mapping[int, np.ndarray], narrows: bool
) -> CudaRunner:
    """`constants` are the inputs that are known by now, by their places."""
    known = {k: v for k, v in constants.items() if not isinstance(task.inputs[k], Array)}
    similar = _runners[task.identity, tuple(buffers), narrows]
    key = tuple((place, value.tobytes()) for place, value in known.items())
    if key not in similar and len(similar) >= _MOST_CONSTANTS:
        known, key = {}, ()
    numbers = {place: value.item() for place, value in known.items()}
    return similar.setdefault(key, CudaRunner(task, buffers, numbers, narrows))


class CudaRunner:
    """One task on buffers of given shapes. It is compiled on its first run, for that GPU."""

    def __init__(
        self, task: Task, buffers: Buffers, constants: Mapping[int, Any], narrows: bool
    ) -> None:
        self.task, self.buffers, self.constants, self.narrows = task, buffers, constants, narrows
        self._programs: dict[Hashable, tuple[Program, tuple[int, ...]]] = {}

    def __call__(self, call: XlaCall) -> None:
        backend, stream = cuda.backend(call.ordinal), call.stream or LEGACY_STREAM
        arrays = []
        for address, (dtype, shape) in zip(call.addresses, self.buffers, strict=True):
            lent = Allocation(address, math.prod(shape) * dtype.itemsize, lambda: None)
            arrays.append(DeviceArray(backend, lent, dtype, shape, stream=stream))
        task, count = self.task, len(self.task.inputs)
        arguments: list[Any] = arrays[:count]
        # No session spans these steps: compiling inside one could deadlock with another thread.
        if isinstance(task, Ticketed) and not task.is_first:
            arguments[-1] = _read(arguments[-1:])[0] if _may_be_redeemed(task) else NO_TICKET
        try:
            results = task.run(arguments, _OnGpu(self, backend))
        except np.linalg.LinAlgError as error:
            results = self._after_failure(error, arguments, arrays[count:])
        _fill(backend, stream, arrays[count:], results)

    def program(
        self, operation: Operation, backend: CudaBackend
    ) -> tuple[Program, tuple[int, ...]]:
        """Also the numbers that the host needs. The operation takes the task's first inputs."""
        if (operation, backend) not in self._programs:
            stage, count = operation.stage, len(operation.inputs)
            on_host = tuple(sorted({*_steering(stage), *(k for k in self.constants if k < count)}))
            elements = tuple(scalar_of(dtype) for dtype, _ in self.buffers[:count])
            stage = FromBuffers(
                stage.function,
                stage.quiet,
                elements=elements,
                on_host=on_host,
                narrows=self.narrows,
            )
            program = Program(stage, devices.of_backend(backend), operation.recipe.memory)
            self._programs[operation, backend] = program, on_host
        return self._programs[operation, backend]

    def _after_failure(
        self, error: Exception, arguments: Sequence[Any], outputs: Sequence[DeviceArray]
    ) -> list[Any]:
        """The members of a batch that have failed are sought on the CPU."""
        operation = self.task.operation
        if not nans.is_numerical(error):
            raise error
        if not operation.recipe.gives_nans:
            raise type(error)(f"{error}{nans.HINT}")
        on_host = [
            np.asarray(v, element_of(type).dtype) if isinstance(type, Array) else _read([v])[0]
            for v, type in zip(arguments, operation.inputs, strict=False)
        ]
        shapes = [output.shape for output in outputs[: len(operation.outputs)]]
        return [*nans.after_failure(operation, on_host, shapes), NO_TICKET]


@dataclass(frozen=True)
class _OnGpu(Executor):
    """Each argument is a buffer."""

    runner: CudaRunner
    backend: CudaBackend

    def run(self, operation: Operation, arguments: list[Any]) -> list[Any]:
        program, on_host = self.runner.program(operation, self.backend)
        numbers = dict(self.runner.constants)
        if missing := [place for place in on_host if place not in numbers]:
            numbers.update(zip(missing, _read([arguments[k] for k in missing]), strict=True))
        return program([*arguments, *map(numbers.get, on_host)])


def _may_be_redeemed(task: Ticketed) -> bool:
    """A GPU keeps only the gradients of a loss, and the results of callbacks."""
    first = task.passes.operation
    return first.stage.calls_back or (first.is_loss and task.operation is task.passes.pullback)


def _steering(stage: Stage) -> list[int]:
    """The inputs that the host's lengths and control flow follow from. A miss costs only waits."""
    sources: dict[Hashable, list[Hashable]] = defaultdict(list)
    flows: list[tuple[Hashable, list[Hashable]]]
    for op in stage.operations:
        if isinstance(op, nodes.Call):
            body = op.callee.body
            pairs = zip(body.params + op.results, op.operands + body.yields, strict=True)
            flows = [(target, [source]) for target, source in pairs]
        else:
            flows = [(target, list(given)) for _, target, given in op.flows()]
        for target, given in flows:
            if not (isinstance(target, Value) and target.is_array):
                sources[target] += given
    steers = reachable(_deciding(stage.function.body.ops, set()), sources)
    return [k for k, p in enumerate(stage.function.body.params) if not p.is_array and p in steers]


def _deciding(code: Sequence[Op], entered: set[nodes.Callee]) -> Iterator[Hashable]:
    """In the data flow, an operation stands for what controls it."""
    for op in code:
        if isinstance(op, nodes.Alloc | nodes.Reshape | nodes.ArrayOp):
            yield from (v for v in op.operands if not v.is_array and not v.scalar.is_float)
        elif isinstance(op, nodes.Call) and op.callee not in entered:
            entered.add(op.callee)
            yield from _deciding(op.callee.body.ops, entered)
        elif isinstance(op, nodes.Parallel):
            yield op
        elif op.blocks and any(isinstance(inner, _HOST_WORK) for inner in walk([op])):
            yield op
            yield from _deciding([inner for block in op.blocks for inner in block.ops], entered)


def _read(buffers: Sequence[DeviceArray]) -> list[Any]:
    """The number in each, with one wait."""
    device = buffers[0].backend.device
    with device.session(buffers[0].stream):
        found = [device.download(b.allocation.memory, 0, b.nbytes, wait=False) for b in buffers]
    return [data.view(buffer.dtype).item() for data, buffer in zip(found, buffers, strict=True)]


def _fill(
    backend: CudaBackend, stream: int, outputs: Sequence[DeviceArray], results: Sequence[Any]
) -> None:
    copies, uploads = [], []
    for output, result in zip(outputs, results, strict=False):
        if not isinstance(result, DeviceArray):
            with np.errstate(over="ignore"):
                result = np.asarray(result).astype(output.dtype, order="C")
        if (result.shape, result.dtype) != (output.shape, output.dtype):
            raise RuntimeError(
                f"a result is {result.dtype} of shape {result.shape}, "
                f"not the foreseen {output.dtype} of shape {output.shape}"
            )
        if output.size and isinstance(result, DeviceArray):
            copies.append((output.allocation.memory, result.allocation.memory, output.nbytes))
        elif output.size:
            uploads.append((output.allocation.memory, result.reshape(-1).view(np.uint8)))
    with backend.device.session(stream, wait=False):
        for upload in uploads:  # First, since the driver may hold one until its stream is idle.
            backend.device.upload(*upload)
        for copy in copies:
            backend.device.copy(*copy)
