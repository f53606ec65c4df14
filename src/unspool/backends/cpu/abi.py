"""How compiled code is called: `void unspool_entry(Call *)`, with no need of Python.

The caller zeroes a frame of 8-byte words and fills in the first fields of `Call` and the arguments:

    Call | arguments | results | details of a failure

A scalar sits at the start of its word. An array argument is the address of an `Argument`. An array
result is a `Result` followed by its lengths; it is in C order unless it is an argument.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from itertools import accumulate

from unspool.backends.cpu.records import WORD, Field, Record
from unspool.backends.llvm.instructions import Symbol
from unspool.backends.llvm.values import PTR
from unspool.ir.types import I64

ENTRY = Symbol("unspool_entry", None, (PTR,))
PRINTER = Symbol("printer", None, (I64, PTR))  # Takes a site and the words of its details.


class Status(IntEnum):
    """How a call ended. A failed check is `FAILED` plus the number of its site."""

    DONE = 0
    NO_MEMORY = 1
    HISTORY_OVERFLOW = 2
    INTERRUPTED = 3
    FAILED = 4


class Call(Record):
    # Given by the caller.
    memory = Field()  # The budget for history.
    threads = Field()
    printer = Field(PTR)
    # Given back.
    status = Field()
    peak_history = Field()
    exception = Field(PTR, words=3)  # After `INTERRUPTED`, what `PyErr_Fetch` gave.
    # The runtime's own.
    checkpointed = Field()
    details = Field(PTR)
    failed = Field()  # The lowest part that has failed. It and all higher parts stop.
    lock = Field()
    history = Field()  # Bytes in `history` arrays.
    buffers = Field(PTR)  # The list of those that are alive.
    last_signal_check = Field()


class Argument(Record):
    """Laid out as a NumPy array is after its object header."""

    data = Field(PTR)
    rank = Field()
    lengths = Field(PTR)
    strides = Field(PTR)  # In bytes.


class Result(Record):
    # For argument n this is 2n + 1. Any other array is the caller's, at this address: it passes
    # each distinct one to `unspool_recycle` when done.
    owner = Field(PTR)


def result_offsets(arguments: int, ranks: Sequence[int | None]) -> list[int]:
    """Where each result is in the frame, and then the details. A scalar's rank is None."""
    sizes = (WORD if rank is None else Result.size + WORD * rank for rank in ranks)
    return list(accumulate(sizes, initial=Call.size + WORD * arguments))
