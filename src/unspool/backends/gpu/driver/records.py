"""The structures that a native host program shares with Python."""

from __future__ import annotations

import ctypes
from enum import IntEnum
from typing import Any

from unspool.backends.cpu.records import Field, Record
from unspool.backends.llvm.values import PTR

SIZE_CLASSES = 512
CELL_CLASS = 0  # Cells are pooled as if they were the smallest arrays.


class Request(IntEnum):
    """What a host program leaves to Python, with the operands of each."""

    ALLOCATE = 0  # Size class, bytes, whether it is history. The reply is a new `PoolBlock`.
    SUBMIT = 1
    FETCH = 2  # A cell's `PoolBlock`, whose value to fill in.
    SITE = 3  # The site of a failure, print or callback, then its operands.
    HISTORY_OVERFLOW = 4
    TAPE_HEIGHT = 5  # The reply is the words on the serial tape.
    COPY = 6  # Target, source, bytes.
    GROW_STACK = 7  # The words that it must hold.
    POLL = 8  # Python runs its signal handlers, and may switch threads.
    LOCALS_TOO_LARGE = 9  # The words that one iteration needs.
    TRIAL = 10  # The last command, a count, and the memories that it writes. The reply: again?
    BEGIN_STANDBY = 11  # The last command, which is to run only if the host raises.
    END_STANDBY = 12


class PoolBlock(Record):
    """A piece of device memory, or a cell."""

    memory = Field()  # Its `commands.handle`, or a cell's address in words.
    size_class = Field()
    next = Field(PTR)  # In its class, in order of age.
    next_idle = Field(PTR)
    held = Field()  # Whether an array in Python refers to it.
    call = Field()  # The last call that took it. The fields below are that call's.
    references = Field()
    history = Field()  # The bytes that it counts as.
    released = Field()  # How many launches there had been when it became idle.
    fetched = Field()  # Whether `value` holds a cell's contents.
    value = Field()


class SizeClass(Record):
    """A call takes blocks in order of age, so equal calls record equal commands."""

    first = Field(PTR)
    last_taken = Field(PTR)
    idle = Field(PTR)  # Those that this call has taken and released.


class TapeSizes(Record):
    """What has proved necessary for the tape of one kernel, in words for each thread."""

    needed = Field()
    reserve = Field()  # For the least history, which may come on top of a budget.


class HostRun(Record):
    """A run of a host program. Python sets the fields down to `stack_end`, and `start` the rest."""

    serve = Field(PTR)  # A Python callable with no parameters.
    call_object = Field(PTR)
    drop_reference = Field(PTR)
    frame = Field(PTR)  # The words of the arguments, and in the end those of the results.
    arguments = Field(PTR)  # A `PoolBlock` for each.
    capacities = Field(PTR)  # Of each size class.
    classes = Field(PTR)
    tapes = Field(PTR)
    call = Field()
    buffer_bytes = Field()
    tape_words = Field()  # The most in one tape.
    device_threads = Field()
    memory = Field()  # The budget for history, in bytes.
    checkpointed = Field()
    stack_rows = Field()  # Of each stack in a parallel kernel.
    trials = Field()  # How many more launches may be trials: see `tapes`.
    state = Field()
    log = Field()
    batch = Field(PTR)
    stack = Field(PTR)  # The host's own tape.
    stack_end = Field(PTR)

    command_end = Field(PTR)
    stack_top = Field(PTR)
    request = Field(PTR)  # A `Request`, then its operands.
    reply = Field()
    commands = Field()  # In the batch.
    launches = Field()  # In the run.
    trips = Field()
    history = Field()  # The bytes that the host holds.
    serial_tape = Field(PTR)
    serial_room = Field()
    serial_height = Field()  # A bound, which each wait tightens.
    serial_growth = Field()  # The share of it that the latest serial kernel has.

    # The layout of the launch that is being made.
    threads = Field()
    room = Field()
    budget = Field()

    # The last launch that can clear memory for a later one, while it is still in the batch.
    clearer = Field()  # The value of `launches` after it.
    clears_left = Field()
    clear_buffer = Field(PTR)
    clear_words = Field(PTR)
    clear_bytes = Field()  # The most that one array may have.


def mirror(record: type[Record]) -> Any:
    """The record as a ctypes structure of integers."""
    names = [name for name, field in vars(record).items() if isinstance(field, Field)]
    fields = [(name, ctypes.c_int64) for name in names]
    return type(record.__name__, (ctypes.Structure,), {"_fields_": fields})
