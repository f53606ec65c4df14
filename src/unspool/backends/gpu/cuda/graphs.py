"""Playing batches of commands: launched from native code at first, and then as CUDA graphs.

A graph is captured from the same launches, when a batch comes for the second time. A batch holds
every address and scalar, so one with the same bytes means the same graph.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, Protocol

from unspool.backends.cpu.records import WORD, Field, Record
from unspool.backends.gpu.cuda.driver import CONSTANTS, Driver
from unspool.backends.gpu.device import Memories
from unspool.backends.gpu.driver import runtime
from unspool.backends.gpu.driver.commands import ZERO, Command
from unspool.backends.llvm import flow
from unspool.backends.llvm.code import Module
from unspool.backends.llvm.instructions import Symbol, convert, load, stack, store
from unspool.backends.llvm.values import NULL, PTR, Reg, literal
from unspool.ir.types import I32, I64, U32

_MOST_PARAMETERS = 512  # They take 8 bytes each, and the driver allows 4 KiB.
_LEAST_BYTES = 2048  # A graph of a few launches saves nothing.
_REMEMBERED_BYTES = 2**23  # Of batches, for one program. That bounds the nodes of its graphs too.

_launch = Symbol("cuLaunchKernel", I32, (PTR, *[U32] * 7, PTR, PTR, PTR))
_memset = Symbol("cuMemsetD8Async", I32, (I64, U32, I64, PTR))
_ISSUE = Symbol("unspool_cuda_issue", I32, (PTR,) * 4)


class _DriverTable(Record):
    """A `_Launchable` for each kernel follows it."""

    launch = Field(PTR)
    memset = Field(PTR)


class _Launchable(Record):
    function = Field(PTR)
    group_size = Field()


def _issue(table: Reg, start: Reg, end: Reg, stream: Reg) -> None:
    """Give each command to the driver, and stop at its first error."""
    launch, memset = _DriverTable(table).launch, _DriverTable(table).memset
    parameters, place = stack(WORD * _MOST_PARAMETERS), flow.variable(start)
    with flow.loop() as leave_if:
        leave_if(place.get() >= end)
        command = Command(place.get())
        slots = command.address + Command.size
        place.set(slots + WORD * command.slots)

        def cleared() -> list[Reg]:
            return [_memset.call_at(memset, load(I64, slots), 0, load(I64, slots + WORD), stream)]

        def launched() -> list[Reg]:
            with flow.count(0, command.slots) as k:
                store(parameters + WORD * k, slots + WORD * k)
            kernel = _Launchable(table + _DriverTable.size)[command.kernel]
            grid, block = ((convert(n, U32), 1, 1) for n in (command.groups, kernel.group_size))
            shape = (*grid, *block, 0)
            return [_launch.call_at(launch, kernel.function, *shape, stream, parameters, NULL)]

        (status,) = flow.if_(command.kernel.eq(ZERO), cleared, launched)
        with flow.when(status.ne(0), rare=True):
            flow.return_(status)
    flow.return_(literal(I32, 0))


@functools.cache
def _native_issue() -> Any:
    module = Module()
    with _ISSUE.define(module) as params:
        _issue(*params)
    table = runtime.link(module, [_ISSUE])
    issue: Any = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)(table[_ISSUE.name])
    issue.table = table
    return issue


class GraphDevice(Protocol):
    driver: Driver
    capture_stream: int

    def busy_stream(self) -> int: ...

    def discard(self, function: str, *arguments: int) -> None: ...


class GraphPlayer:
    """Fits `device.Player`. `kernels` holds each one's function and the size of its groups."""

    def __init__(
        self, device: GraphDevice, kernels: Sequence[tuple[int, int]], owner: object
    ) -> None:
        self._device, self._driver = device, device.driver
        self._owner = owner  # It keeps the kernels loaded.
        self._graphs: dict[bytes, int | None] = {}  # By batch, the latest last. None if seen once.
        self._bytes = 0
        functions = (self._driver.address(symbol.name) for symbol in (_launch, _memset))
        words = [*functions, *(word for kernel in kernels for word in kernel)]
        self._words = (ctypes.c_uint64 * len(words))(*words)
        self._issue, self._table = _native_issue(), ctypes.addressof(self._words)

    def __call__(self, start: int, end: int, memories: Memories) -> None:
        stream = self._device.busy_stream()
        graph = self._graph(start, end) if end - start >= _LEAST_BYTES else None
        if graph is None:
            self._launch(start, end, stream)
        else:
            self._driver.call("cuGraphLaunch", graph, stream)

    def _launch(self, start: int, end: int, stream: int) -> None:
        if status := self._issue(self._table, start, end, stream):
            raise self._driver.error(_launch.name, status)

    def _graph(self, start: int, end: int) -> int | None:
        key, graph = ctypes.string_at(start, end - start), None
        if key in self._graphs:
            if (graph := self._graphs[key]) is None:
                graph = self._capture(start, end)
            del self._graphs[key]
        else:
            self._bytes += len(key)
        self._graphs[key] = graph
        while self._bytes > _REMEMBERED_BYTES:
            self._forget(next(iter(self._graphs)))
        return graph

    def _capture(self, start: int, end: int) -> int:
        """On a stream of its own, since the default stream cannot be captured."""
        cuda, stream, graph = self._driver, self._device.capture_stream, ctypes.c_void_p()
        try:
            # In this mode, a finaliser or another thread may still free memory meanwhile.
            cuda.call(
                "cuStreamBeginCapture_v2", stream, CONSTANTS["CU_STREAM_CAPTURE_MODE_RELAXED"]
            )
            try:
                self._launch(start, end, stream)
            finally:
                cuda.call("cuStreamEndCapture", stream, ctypes.byref(graph))
            return int(cuda.get("cuGraphInstantiate_v2", graph, None, None, 0))
        finally:
            if graph.value:
                cuda.call("cuGraphDestroy", graph)

    def _forget(self, key: bytes) -> None:
        self._bytes -= len(key)
        if (graph := self._graphs.pop(key)) is not None:
            self._device.discard("cuGraphExecDestroy", graph)

    def __del__(self) -> None:
        for key in list(self._graphs):
            self._forget(key)
