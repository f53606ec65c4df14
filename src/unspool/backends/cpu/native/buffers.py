"""A memory pool with size classes, so that repeated allocations cause no page faults.

A request that the pool cannot meet first frees as much idle memory, so the process grows little
beyond what is in use at one time.
"""

from __future__ import annotations

from unspool.backends.cpu.native import system
from unspool.backends.cpu.native.system import holding, routine
from unspool.backends.cpu.records import CACHE_LINE, WORD, Field, Record
from unspool.backends.llvm import flow
from unspool.backends.llvm.instructions import (
    clear,
    convert,
    intrinsic,
    load,
    maximum,
    prefetch,
    store,
)
from unspool.backends.llvm.values import FALSE, NULL, PTR, Operand, Reg, effect, select
from unspool.ir.types import BOOL, I64

LARGEST = 2**56
_MOST_IDLE = 1 << 30
_SLACK = 24 << 20  # Idle bytes that are kept even while the pool grows.
HUGE_FROM = 4 << 20
NEVER_USED = -1
_STEPS = 3  # Sizes are rounded up to 2**_STEPS classes for each power of two.
_CLASSES_BELOW_A_LINE = (CACHE_LINE.bit_length() - _STEPS << _STEPS) - 1
_TAPE_BIN = 2 * 64 << _STEPS  # Before it, each class has a bin of dirty and one of zeroed buffers.
# Large blocks all start at one place in a page, where they would contend for the same cache sets.
_STAGGER_FROM, _STAGGERS, _STAGGER = 1 << 14, 13, 5 * CACHE_LINE


class Header(Record):
    """The cache line before a buffer's data."""

    block = Field(PTR)  # What the C library allocated.
    capacity = Field()
    bin = Field()
    zeroed = Field()  # 1 if all zeros. `recycle` trusts it, so whoever asked for zeros sets it.
    next = Field(PTR)  # In a bin or in the list of a call.
    link = Field(PTR)  # The address of the pointer to this buffer in the list of a call.
    references = Field()  # `NEVER_USED` until it has been an array.
    history = Field()


class _BufferPool(Record):
    lock = Field()
    idle = Field()
    users = Field()  # Loaded functions. With none, nothing is kept.
    made = Field()
    bins = Field(PTR, words=_TAPE_BIN + 1)


def header(data: Reg) -> Header:
    return Header(data - Header.size)


def _pool() -> _BufferPool:
    return _BufferPool(system.global_("buffers", _BufferPool.size))


def _bin(number: Operand) -> Reg:
    return _BufferPool.bins.of(_pool()) + number * WORD


@routine(PTR, I64)
def _take_idle(bin: Reg) -> Reg:
    pool = _pool()
    with holding(_BufferPool.lock.of(pool)):
        data = load(PTR, _bin(bin))
        with flow.when(data.ne(0)):
            store(_bin(bin), following := header(data).next)
            prefetch(header(following).address)  # History takes one cold buffer after another.
            pool.idle -= header(data).capacity
    return data


@routine(None, I64, I64)
def _evict(size: Reg, keep: Reg) -> None:
    """Free `size` idle bytes, the largest buffers first, but leave up to `keep`."""
    idle = _BufferPool.idle.of(_pool())
    goal = maximum(system.atomic_load(idle) - size, keep)
    with flow.count(0, _TAPE_BIN + 1) as step, flow.loop() as leave_if:
        with flow.when(system.atomic_load(idle) <= goal):
            flow.return_()
        data = _take_idle(_TAPE_BIN - step)
        leave_if(data.eq(0))
        system.free(header(data).block)


def free_idle() -> None:
    _evict(LARGEST, 0)


def _advise(block: Reg, size: Reg) -> None:
    with flow.when(size >= HUGE_FROM):
        system.prefer_huge_pages(block, size)


def _data_in(block: Reg, padding: Operand) -> Reg:
    return block + (-convert(block, I64) & CACHE_LINE - 1) + (padding + Header.size)


def size_class(size: Reg) -> tuple[Reg, Reg]:
    """Its number, counting from 0 for a cache line, and the capacity of its buffers."""
    wanted = maximum(size, CACHE_LINE) - 1
    shift = 63 - _STEPS - intrinsic("ctlz", wanted, FALSE)
    number = (shift << _STEPS) + (wanted >> shift) - _CLASSES_BELOW_A_LINE
    return number, ((wanted >> shift) + 1) << shift


@routine(PTR, I64, BOOL)
def take(size: Reg, zeroed: Reg) -> Reg:
    """A buffer, or null. Asking for zeros is a wish: its header tells whether it was met."""
    number, capacity = size_class(size)
    bin = 2 * number
    for preferred in (zeroed, ~zeroed):
        data = _take_idle(bin + convert(preferred, I64))
        with flow.when(data.ne(0)):
            header(data).zeroed = convert(zeroed & preferred, I64)
            flow.return_(data)
    _evict(capacity, _SLACK)
    turn = system.atomic("add", _BufferPool.made.of(_pool()), 1)
    padding = select(capacity >= _STAGGER_FROM, turn % _STAGGERS * _STAGGER, 0)
    total = capacity + padding + Header.size + CACHE_LINE
    (block,) = flow.if_(zeroed, lambda: [system.calloc(1, total)], lambda: [system.malloc(total)])
    with flow.when(block.eq(0)):
        flow.return_(NULL)
    _advise(block, capacity)
    data = _data_in(block, padding)
    made = header(data)
    made.block, made.capacity, made.bin, made.zeroed = block, capacity, bin, convert(zeroed, I64)
    made.references = NEVER_USED
    return data


def is_zero(address: Reg, size: int) -> Reg:
    """Whether no bit is set in so many bytes, which are a whole number of words."""
    words = load(I64, address, size // WORD)
    return effect(I64, 1, f"call i64 @llvm.vector.reduce.or({words})").eq(0)


def take_zeroed(size: Operand) -> Reg:
    """A buffer that holds zeros, or null."""
    data = take(size, True)
    with flow.when(data.ne(0)), flow.when(header(data).zeroed.eq(0)):
        clear(data, header(data).capacity)
    return data


def take_tape() -> Reg:
    """An idle tape of any size, or null."""
    return _take_idle(_TAPE_BIN)


@routine(PTR, PTR, I64, I64)
def resize_tape(data: Reg, used: Reg, capacity: Reg) -> Reg:
    """Grow a tape, or make one from null. On failure, give null and leave it as it was."""
    old, gap = flow.if_(
        data.ne(0),
        lambda: [header(data).block, convert(data, I64) - convert(header(data).block, I64)],
        lambda: [NULL, convert(NULL, I64)],
    )
    _evict(capacity - used, _SLACK)
    block = system.realloc(old, capacity + Header.size + CACHE_LINE)
    with flow.when(block.eq(0)):
        flow.return_(NULL)
    _advise(block, capacity)
    moved = _data_in(block, 0)
    with flow.when(moved.ne(block + gap)):
        system.memmove(moved, block + gap, used)
    made = header(moved)
    made.block, made.capacity, made.bin, made.zeroed = block, capacity, _TAPE_BIN, 0
    return moved


@routine(None, PTR)
def recycle(data: Reg) -> None:
    pool, buffer = _pool(), header(data)
    with holding(_BufferPool.lock.of(pool)):
        kept = (pool.idle + buffer.capacity <= _MOST_IDLE) & (pool.users > 0)
        with flow.when(kept):
            bin = _bin(buffer.bin + buffer.zeroed)
            buffer.next = load(PTR, bin)
            store(bin, data)
            pool.idle += buffer.capacity
    with flow.when(~kept):
        system.free(header(data).block)


@routine(None)
def add_user() -> None:
    system.atomic("add", _BufferPool.users.of(_pool()), 1)


@routine(None)
def drop_user() -> None:
    """Nobody knows which idle buffers were this function's, so all go."""
    system.atomic("add", _BufferPool.users.of(_pool()), -1)
    free_idle()


@routine(None)
def unlock_buffers() -> None:
    """After a fork: if another thread was changing the bins, they cannot be trusted."""
    pool = _pool()
    with flow.when(pool.lock.ne(0)):
        clear(_bin(0), _BufferPool.bins.words * WORD)
        pool.idle = pool.lock = 0
