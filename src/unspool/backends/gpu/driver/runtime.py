"""The native routines that all host programs share: memory, commands, and the sizes of launches.

Each takes a `HostRun` first. One that gives null has left an exception in Python, and its
caller returns at once. Nothing is released then, since the next call starts its pool afresh.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterable
from typing import Any

import llvmlite.binding as llvm

from unspool.backends.cpu.records import WORD
from unspool.backends.gpu.driver.commands import BATCH_COMMANDS, ZERO, Command
from unspool.backends.gpu.driver.records import (
    CELL_CLASS,
    SIZE_CLASSES,
    HostRun,
    PoolBlock,
    Request,
    SizeClass,
    TapeSizes,
)
from unspool.backends.gpu.kernel import GROUP_SIZE, MOST_THREADS
from unspool.backends.gpu.words import WORD_BYTES
from unspool.backends.llvm import flow, loader, toolchain
from unspool.backends.llvm.code import Module
from unspool.backends.llvm.instructions import (
    Symbol,
    convert,
    intrinsic,
    load,
    maximum,
    minimum,
    stack,
    store,
)
from unspool.backends.llvm.values import NULL, PTR, Operand, Reg, i64, literal, select
from unspool.ir.types import I32, I64, Scalar

ZEROED, HISTORY = 1, 2  # The flags of `allocate`.

_LOCALS_BYTES = 2**28  # Threads are given up before local arrays take more than this.
_LEAST_TAPE_WORDS = 2**18  # For all threads together, if the budget allows it.
_OCCUPANCY = 8  # Checkpointing is cheaper than leaving all but one thread in this many idle.
_SHARE_FOR_GUESSES = 8  # A guess at a tape's size takes at most one part in so many of the budget.
_TRIPS_BETWEEN_POLLS = 2**20

_call_object = Symbol("PyObject_CallObject", PTR, (PTR, PTR))
_drop_reference = Symbol("Py_DecRef", None, (PTR,))

_ROUTINES: dict[Symbol, Callable[..., Reg | None]] = {}


def _routine(result: Scalar | None, *params: Scalar) -> Callable[[Callable[..., Any]], Symbol]:
    def register(body: Callable[..., Any]) -> Symbol:
        symbol = Symbol("unspool_gpu_" + body.__name__.strip("_"), result, (PTR, *params))
        _ROUTINES[symbol] = body
        return symbol

    return register


def checked(outcome: Reg) -> Reg:
    """Return if a routine has failed. The function in hand must give a pointer."""
    with flow.when(outcome.eq(0), rare=True):
        flow.return_(NULL)
    return outcome


def ask(run: HostRun, request: Request, *operands: Operand) -> None:
    message = stack(WORD * (1 + len(operands)))
    for k, word in enumerate((int(request), *operands)):
        store(message + WORD * k, i64(word))
    checked(_serve(run.address, message))


def times(a: Operand, b: Operand) -> Reg:
    """A product of sizes, which stops at the largest i64."""
    a, b = i64(a), i64(b)
    if 1 in (a.number, b.number):
        return a * b
    return intrinsic("smul.fix.sat", a, b, literal(I32, 0))


def plus(a: Operand, b: Operand) -> Reg:
    return intrinsic("sadd.sat", i64(a), i64(b))


def count(lengths: Iterable[Reg]) -> Reg:
    """A negative length has failed a check on the device, which the next wait reports."""
    return functools.reduce(times, (maximum(length, 0) for length in lengths), i64(1))


@_routine(PTR, PTR)
def _serve(run: HostRun, message: Reg) -> Reg:
    run.request = message
    answer = checked(_call_object.call_at(run.call_object, run.serve, NULL))
    _drop_reference.call_at(run.drop_reference, answer)
    return message


@_routine(None)
def start(run: HostRun) -> None:
    with flow.count(HostRun.command_end.offset, HostRun.size, WORD) as offset:
        store(run.address + offset, i64(0))
    run.command_end, run.stack_top = run.batch, run.stack
    classes = SizeClass(run.classes)
    with flow.count(0, SIZE_CLASSES) as number:
        classes[number].last_taken = classes[number].idle = NULL


@_routine(PTR)
def poll(run: HostRun) -> Reg:
    run.trips += 1
    with flow.when((run.trips & _TRIPS_BETWEEN_POLLS - 1).eq(0), rare=True):
        ask(run, Request.POLL)
    return run.address


@_routine(PTR, I64)
def hold(run: HostRun, size: Reg) -> Reg:
    """Count bytes of history against the budget."""
    run.history = plus(run.history, size)
    with flow.when((run.history > run.memory) & run.checkpointed.eq(0), rare=True):
        ask(run, Request.HISTORY_OVERFLOW)
    return run.address


@_routine(PTR, I64, I64)
def push(run: HostRun, words: Reg, size: Reg) -> Reg:
    """The place of a new record on the host's stack."""
    checked(hold(run.address, size))
    with flow.when(run.stack_top + WORD * words > run.stack_end, rare=True):
        ask(run, Request.GROW_STACK, words)
    place = run.stack_top
    run.stack_top = place + WORD * words
    return place


@_routine(None, PTR)
def retain(run: HostRun, address: Reg) -> None:
    with flow.when(address.ne(0)):
        PoolBlock(address).references += 1


@_routine(None, PTR)
def release(run: HostRun, address: Reg) -> None:
    """Commands run in order, so a block can be used again without a wait."""
    block = PoolBlock(address)
    with flow.when(address.ne(0)):
        block.references -= 1
        with flow.when(block.references.eq(0)):
            home = SizeClass(run.classes)[block.size_class]
            run.history -= block.history
            block.released, block.next_idle, home.idle = run.launches, home.idle, address


def _started(run: HostRun, block: PoolBlock) -> Reg:
    block.call, block.references, block.history, block.fetched = run.call, 1, 0, 0
    return block.address


@_routine(PTR, I64, I64, I64, I64)
def _take(run: HostRun, number: Reg, size: Reg, history: Reg, before: Reg) -> Reg:
    """A block of a size class that no launch from the one numbered `before` has used."""
    home = SizeClass(run.classes)[number]
    link = flow.variable(SizeClass.idle.of(home))
    with flow.loop() as leave_if:
        block = PoolBlock(load(PTR, link.get()))
        leave_if(block.address.eq(0))
        with flow.when(block.released < before):
            store(link.get(), block.next_idle)
            flow.return_(_started(run, block))
        link.set(PoolBlock.next_idle.of(block))
    with flow.loop() as leave_if:
        last = PoolBlock(home.last_taken)
        following = select(last.address.eq(0), SizeClass.first.of(home), PoolBlock.next.of(last))
        block = PoolBlock(load(PTR, following))
        leave_if(block.address.eq(0))
        home.last_taken = block.address
        with flow.when(block.held.eq(0)):
            flow.return_(_started(run, block))
    ask(run, Request.ALLOCATE, number, size, history)
    home.last_taken = made = convert(run.reply, PTR)
    return _started(run, PoolBlock(made))


@_routine(PTR)
def new_cell(run: HostRun) -> Reg:
    return _take(run.address, CELL_CLASS, 0, 0, run.launches + 1)


@_routine(PTR, I64, I64)
def allocate(run: HostRun, wanted: Reg, flags: Reg) -> Reg:
    """A block of `wanted` bytes. If it is to be zero, an earlier launch clears it where one can."""
    history = select((flags & HISTORY).ne(0), wanted, 0)
    checked(hold(run.address, history))
    size = maximum(plus(wanted, WORD_BYTES - 1) & -WORD_BYTES, WORD_BYTES)
    with flow.when(size > run.buffer_bytes, rare=True):
        ask(run, Request.ALLOCATE, SIZE_CLASSES - 1, size, history)
    number = i64(0)
    for bit in reversed(range(SIZE_CLASSES.bit_length() - 1)):  # A binary search.
        capacity = load(I64, run.capacities + WORD * (number + ((1 << bit) - 1)))
        number = number + (convert(capacity < size, I64) << bit)
    zeroed = (flags & ZEROED).ne(0)
    ahead = zeroed & (run.clears_left > 0) & (size <= run.clear_bytes)
    before = select(ahead, run.clearer, run.launches + 1)
    block = PoolBlock(checked(_take(run.address, number, size, history, before)))
    block.history = history
    with flow.when(ahead & (run.clears_left > 0)):  # A request may have ended the batch.
        store(run.clear_buffer, block.memory)
        store(run.clear_words, size // WORD_BYTES)
        run.clear_buffer, run.clear_words = run.clear_buffer + WORD, run.clear_words + WORD
        run.clears_left -= 1
        flow.return_(block.address)
    with flow.when(zeroed):
        checked(zero(run.address, block.memory, size))
    return block.address


@_routine(PTR, I64, I64, I64)
def record(run: HostRun, kernel: Reg, groups: Reg, slots: Reg) -> Reg:
    """Start a command, and give the place of its slots. They are filled before any other call."""
    with flow.when(run.commands.eq(BATCH_COMMANDS), rare=True):
        ask(run, Request.SUBMIT)
    command = Command(run.command_end)
    command.kernel, command.groups, command.slots = kernel, groups, slots
    run.command_end = command.address + Command.size + WORD * slots
    run.commands += 1
    run.launches += convert(kernel.ne(ZERO), I64)
    return command.address + Command.size


@_routine(PTR, I64, I64)
def zero(run: HostRun, memory: Reg, size: Reg) -> Reg:
    slots = checked(record(run.address, ZERO, 0, 2))
    store(slots, memory)
    store(slots + WORD, size)
    return slots


@_routine(PTR, PTR)
def fetch(run: HostRun, address: Reg) -> Reg:
    """A cell is written once, so it is read back at most once."""
    with flow.when(PoolBlock(address).fetched.eq(0)):
        ask(run, Request.FETCH, address)
    return address


@_routine(PTR, I64, I64)
def choose_threads(run: HostRun, iterations: Reg, local_words: Reg) -> Reg:
    with flow.when(local_words > run.tape_words, rare=True):
        ask(run, Request.LOCALS_TOO_LARGE, local_words)
    threads = minimum(minimum(iterations, run.device_threads), MOST_THREADS)
    room = minimum(run.buffer_bytes, _LOCALS_BYTES) // WORD_BYTES
    threads = select(local_words > 0, minimum(threads, room // maximum(local_words, 1)), threads)
    run.threads, run.room, run.budget = maximum(threads, 1), 0, 0
    return run.address


@_routine(None, I64, I64, I64, I64)
def share_tape(run: HostRun, number: Reg, allowance: Reg, known: Reg, guess: Reg) -> None:
    """Share `allowance` bytes among at most `run.threads` threads.

    Each is known to need so many words, and may need as many as the `guess`.
    """
    tape, most, asked = TapeSizes(run.tapes)[number], run.tape_words, run.threads
    words = minimum(maximum(allowance, 0) // WORD_BYTES, most)
    needed = maximum(tape.needed, known)

    def with_checkpoints() -> list[Reg]:
        threads = minimum(asked, maximum(words // (2 * tape.reserve), GROUP_SIZE))
        threads = minimum(threads, maximum(most // tape.reserve, 1))
        budget = maximum(words // threads - tape.reserve, 0)
        return [threads, budget + tape.reserve, budget]

    def storing_all() -> list[Reg]:
        fewest = minimum(asked, maximum(run.device_threads // _OCCUPANCY, 1))
        threads = minimum(asked, maximum(words // needed, fewest))
        return [threads, words // threads, words // fewest]

    threads, ceiling, budget = flow.if_(run.checkpointed.ne(0), with_checkpoints, storing_all)
    guess = minimum(guess, words // _SHARE_FOR_GUESSES // threads)
    room = maximum(maximum(needed, guess), i64(_LEAST_TAPE_WORDS) // threads)
    run.threads, run.room, run.budget = threads, minimum(room, ceiling), budget * WORD_BYTES


@_routine(PTR, I64, I64)
def grow_serial_tape(run: HostRun, known: Reg, guess: Reg) -> Reg:
    """Make room for what a serial kernel adds to the tape that they all share."""
    address, height, room = run.address, run.serial_height, run.serial_room
    run.serial_height, run.serial_growth = plus(height, known), known
    wanted = plus(height, guess)
    with flow.when((wanted > room) | run.serial_tape.eq(0)):
        least = select(run.serial_height > room, maximum(run.serial_height, 2 * room), room)
        share_tape(address, 0, run.memory, least, times(wanted, 2))
        with flow.when((run.room > room) | run.serial_tape.eq(0)):
            larger = PoolBlock(checked(allocate(address, run.room * WORD_BYTES, 0)))
            with flow.when(room > 0):
                older = PoolBlock(run.serial_tape).memory
                ask(run, Request.COPY, larger.memory, older, room * WORD_BYTES)
            release(address, run.serial_tape)
            run.serial_tape, run.serial_room = larger.address, run.room
    run.room = run.serial_room
    return address


def python_functions() -> dict[str, int]:
    """The fields of a `HostRun` through which it reaches Python."""
    symbols = {"call_object": _call_object, "drop_reference": _drop_reference}
    return {
        field: ctypes.cast(ctypes.pythonapi[symbol.name], ctypes.c_void_p).value or 0
        for field, symbol in symbols.items()
    }


def object_code(module: Module, level: int) -> bytes:
    """For any processor of this kind."""
    machine = loader.target_machine(llvm.get_process_triple(), level=level)
    code: bytes = machine.emit_object(toolchain.optimized(module.text(), machine))
    return code


def link(module: Module, exports: Iterable[Symbol]) -> loader.SymbolTable:
    return loader.load([object_code(module, level=1)], {}, [symbol.name for symbol in exports])


@functools.cache
def routines() -> tuple[dict[str, int], loader.SymbolTable]:
    """Their addresses, and what keeps them loaded."""
    module = Module()
    for symbol, body in _ROUTINES.items():
        with symbol.define(module) as (run, *params):
            flow.return_(body(HostRun(run), *params))
    table = link(module, _ROUTINES)
    return {symbol.name: table[symbol.name] for symbol in _ROUTINES}, table
