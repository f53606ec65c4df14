"""The services that `system` declares, written for POSIX and for Windows."""

from __future__ import annotations

from unspool.backends.cpu.native import system
from unspool.backends.cpu.records import WORD
from unspool.backends.llvm import flow
from unspool.backends.llvm.code import current
from unspool.backends.llvm.instructions import Symbol, convert, load, stack, store
from unspool.backends.llvm.values import NULL, PTR, Reg
from unspool.ir.types import I32, I64, U32

_STACK_BYTES = 8 << 20

_PAGE, _MADV_HUGEPAGE = 1 << 16, 14
_SMALL_PAGE, _MADV_POPULATE_WRITE = 1 << 12, 23
_CLOCK_REALTIME = 0  # The one clock with the same number on Linux and macOS.

_FOREVER = 0xFFFFFFFF
_HIGH_RESOLUTION, _TIMER_ALL_ACCESS = 0x2, 0x1F0003
_STACK_IS_RESERVED = 0x10000

_madvise = Symbol("madvise", I32, (PTR, I64, I32))


def services(triple: str) -> dict[Symbol, system.Body]:
    platform = _Windows(triple) if "windows" in triple else _Posix(triple)
    return {
        symbol: getattr(platform, symbol.name.removeprefix("unspool_"))
        for symbol in system.SERVICES
    }


class _Platform:
    def __init__(self, triple: str) -> None:
        self.triple = triple

    def relax(self) -> None:
        if self.triple.startswith("x86"):
            current().write("call void @llvm.x86.sse2.pause()")
        elif self.triple.startswith(("aarch64", "arm64")):
            current().write("call void @llvm.aarch64.hint(i32 1)")

    def prefer_huge_pages(self, data: Reg, size: Reg) -> None:
        if "linux" in self.triple:
            start = data + (-convert(data, I64) & _PAGE - 1)
            _madvise(start, size - _PAGE, _MADV_HUGEPAGE)

    def prefault(self, data: Reg, size: Reg) -> None:
        if "linux" in self.triple:
            before = convert(data, I64) & _SMALL_PAGE - 1
            _madvise(data - before, size + before, _MADV_POPULATE_WRITE)


class _Posix(_Platform):
    def yield_processor(self) -> None:
        Symbol("sched_yield", I32, ())()

    def sleep(self, microseconds: Reg) -> None:
        Symbol("usleep", I32, (I32,))(microseconds)

    def microseconds(self) -> Reg:
        time = stack(2 * WORD)
        Symbol("clock_gettime", I32, (I32, PTR))(_CLOCK_REALTIME, time)
        return load(I64, time) * 1_000_000 + load(I64, time + WORD) // 1000

    def thread_id(self) -> Reg:
        return Symbol("pthread_self", I64, ())()

    def start_thread(self, code: Reg, argument: Reg) -> Reg:
        attributes, thread = stack(256), stack(WORD)
        Symbol("pthread_attr_init", I32, (PTR,))(attributes)
        Symbol("pthread_attr_setstacksize", I32, (PTR, I64))(attributes, _STACK_BYTES)
        error = Symbol("pthread_create", I32, (PTR,) * 4)(thread, attributes, code, argument)
        Symbol("pthread_attr_destroy", I32, (PTR,))(attributes)
        with flow.when(error.eq(0)):
            Symbol("pthread_detach", I32, (I64,))(load(I64, thread))
        return error.eq(0)


class _Windows(_Platform):
    close = Symbol("CloseHandle", I32, (PTR,))

    def yield_processor(self) -> None:
        Symbol("SwitchToThread", I32, ())()

    def sleep(self, microseconds: Reg) -> None:
        """`Sleep` would last until the next tick of the system's clock, up to 16 ms later."""
        create = Symbol("CreateWaitableTimerExW", PTR, (PTR, PTR, U32, U32))
        timer, due = create(NULL, NULL, _HIGH_RESOLUTION, _TIMER_ALL_ACCESS), stack(WORD)
        store(due, convert(microseconds, I64) * -10)  # From now, in units of 100 ns.
        with flow.when(timer.ne(0)):
            start = Symbol("SetWaitableTimer", I32, (PTR, PTR, I32, PTR, PTR, I32))
            with flow.when(start(timer, due, 0, NULL, NULL, 0).ne(0)):
                Symbol("WaitForSingleObject", U32, (PTR, U32))(timer, _FOREVER)
            self.close(timer)

    def microseconds(self) -> Reg:
        time = stack(WORD)
        Symbol("GetSystemTimePreciseAsFileTime", None, (PTR,))(time)
        return load(I64, time) // 10

    def thread_id(self) -> Reg:
        return convert(Symbol("GetCurrentThreadId", U32, ())(), I64)

    def start_thread(self, code: Reg, argument: Reg) -> Reg:
        create = Symbol("CreateThread", PTR, (PTR, I64, PTR, PTR, U32, PTR))
        thread = create(NULL, _STACK_BYTES, code, argument, _STACK_IS_RESERVED, NULL)
        with flow.when(thread.ne(0)):
            self.close(thread)
        return thread.ne(0)
