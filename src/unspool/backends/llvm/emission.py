"""Parallel code generation: LLVM makes object code on other threads while Python writes more."""

from __future__ import annotations

import ctypes
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Self

from llvmlite.binding import ffi

from unspool.backends.llvm import toolchain


class ObjectEmitter:
    """Use it in a `with`, which no thread outlives. Of its `threads`, one is the caller's."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._workers: list[threading.Thread] = []
        self._waiting: deque[tuple[Any, Any, Future[bytes]]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._waiting.clear()
        for worker in self._workers:
            worker.join()

    def start(self, text: str, machine: Any) -> Future[bytes]:
        """Begin on a module, once a thread is free. Nothing else may use its `machine`."""
        code: Future[bytes] = Future()
        self._waiting.append((machine, toolchain.optimized(text, machine), code))
        self._workers = [worker for worker in self._workers if worker.is_alive()]
        if len(self._workers) + 1 < self._threads:
            worker = threading.Thread(target=self.work, name="unspool compiler")
            # None can start while Python exits. The caller then does all the work.
            with suppress(RuntimeError):
                worker.start()
                self._workers.append(worker)
        return code

    def work(self) -> None:
        """Take on the modules that are waiting. Call it before asking for a result."""
        while True:
            try:
                machine, module, code = self._waiting.popleft()
            except IndexError:
                return
            try:
                code.set_result(_emit_object(machine, module))
            except Exception as error:
                code.set_exception(error)


def _emit_object(machine: Any, module: Any) -> bytes:
    """As `machine.emit_object`, which would hold llvmlite's one lock throughout.

    LLVM needs no lock for a module that has a context and a machine of its own.
    """
    name = "LLVMPY_TargetMachineEmitToMemory"
    locked = getattr(ffi.lib, name)
    emit = ctypes.CFUNCTYPE(locked.restype, *locked.argtypes)((name, ffi.lib))
    with ffi.OutputString() as error:
        buffer = emit(machine, module, True, error)
        if not buffer:
            raise RuntimeError(str(error))
    try:
        start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
