"""The start and the end of a call, and the runtime as one module."""

from __future__ import annotations

from unspool.backends.cpu.abi import Invocation, Status
from unspool.backends.cpu.native import (
    arrays,
    buffers,
    contexts,
    histories,
    jobs,
    libraries,
    platforms,
    python,
    sparse_history,
    system,
    tapes,
    threads,
)
from unspool.backends.cpu.native.contexts import ThreadContext
from unspool.backends.cpu.native.system import routine
from unspool.backends.llvm import flow
from unspool.backends.llvm.code import Module
from unspool.backends.llvm.instructions import Symbol, maximum, minimum
from unspool.backends.llvm.values import PTR, Reg
from unspool.ir.types import I64

# Importing a module defines its routines.
__all__ = ["HOST", "histories", "jobs", "libraries", "module", "python", "run", "sparse_history"]

HOST = Symbol("host", None, (PTR, PTR))  # Takes the frame and the host's context.


@routine(None, PTR, PTR, I64, PTR)
def run(address: Reg, host: Reg, checkpointed: Reg, details: Reg) -> None:
    """Run host code, and free all that it leaves, however it ends."""
    call, context = Invocation(address), ThreadContext.on_stack()
    call.checkpointed, call.details, call.failed = checkpointed, details, contexts.NO_PART
    call.memory = minimum(call.memory, buffers.LARGEST)
    call.threads = minimum(call.threads, threads.MOST_THREADS)
    context.start(address, call.memory)
    HOST.call_at(host, address, context.address)
    context.finish_sampling()
    call.peak_history = maximum(call.peak_history, context.deepest)
    arrays.release_all(call)
    tapes.close(context)
    with flow.when(call.status.eq(Status.HISTORY_OVERFLOW) | call.status.eq(Status.NO_MEMORY)):
        buffers.free_idle()  # What follows needs other sizes, and room to compile.


def module(triple: str) -> Module:
    made = Module()
    for symbol, body in (platforms.services(triple) | system.ROUTINES).items():
        system.define(symbol, body, made)
    return made
