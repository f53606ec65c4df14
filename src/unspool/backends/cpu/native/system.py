"""What the runtime is built from: routines, globals, atomics, and the C library."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from unspool.backends.cpu.records import CACHE_LINE
from unspool.backends.llvm import flow
from unspool.backends.llvm.code import Module, current
from unspool.backends.llvm.instructions import Symbol
from unspool.backends.llvm.values import PTR, Operand, Reg, effect, i64
from unspool.ir.types import BOOL, I32, I64, Scalar

Body = Callable[..., Reg | None]
ROUTINES: dict[Symbol, Body] = {}
SERVICES: list[Symbol] = []  # Those of the operating system, which `platforms` defines.

malloc = Symbol("malloc", PTR, (I64,))
calloc = Symbol("calloc", PTR, (I64, I64))
realloc = Symbol("realloc", PTR, (PTR, I64))
free = Symbol("free", None, (PTR,))
memmove = Symbol("memmove", PTR, (PTR, PTR, I64))


def _service(name: str, result: Scalar | None, *params: Scalar) -> Symbol:
    SERVICES.append(Symbol(f"unspool_{name}", result, params))
    return SERVICES[-1]


relax = _service("relax", None)  # One moment of a busy wait.
yield_processor = _service("yield_processor", None)
sleep = _service("sleep", None, I32)  # For so many microseconds.
microseconds = _service("microseconds", I64)  # The time of day, which can jump.
thread_id = _service("thread_id", I64)  # As `threading.get_ident` gives it.
start_thread = _service("start_thread", BOOL, PTR, PTR)  # Its code, and the argument.
prefer_huge_pages = _service("prefer_huge_pages", None, PTR, I64)
prefault = _service("prefault", None, PTR, I64)  # A hint that these bytes will soon be written.


def routine(result: Scalar | None, *params: Scalar, rare: bool = False) -> Callable[[Body], Symbol]:
    """Make a Python function the body of a native one. Calling the result writes a call."""

    def register(body: Body) -> Symbol:
        name = "unspool_" + body.__name__.strip("_")
        symbol = Symbol(name, result, params, "nounwind" + " cold" * rare)
        ROUTINES[symbol] = body
        return symbol

    return register


def define(symbol: Symbol, body: Body, module: Module) -> None:
    with symbol.define(module) as params:
        flow.return_(body(*params))


def helper(kind: Symbol, name: str, body: Body) -> Reg:
    """The address of a function of the current module, which is written on first use.

    Identical code folding: one that comes out the same as an earlier one is compiled only once.
    """
    symbol, module = replace(kind, name=name), current().module
    if name not in module.entities:
        define(symbol, body, module)
        code = module.entities[name].partition("(")[2]
        first = next(other for other, text in module.entities.items() if text.endswith(code))
        if first != name:
            del module.entities[name]
            symbol = replace(kind, name=first)
    return symbol.address


def global_(name: str, size: int) -> Reg:
    """Zeroed memory of the process."""
    text = f"@{name} = internal global [{size} x i8] zeroinitializer, align {CACHE_LINE}"
    current().module.entities[name] = text
    return Reg(PTR, 1, f"@{name}")


def atomic_load(address: Reg) -> Reg:
    return effect(I64, 1, f"load atomic i64, {address} seq_cst, align 8")


def atomic_store(address: Reg, value: Operand, order: str = "release") -> None:
    current().write(f"store atomic {i64(value)}, {address} {order}, align 8")


def atomic(operation: str, address: Reg, value: Operand) -> Reg:
    """Apply `xchg` or `add` to a word, and give what it held."""
    return effect(I64, 1, f"atomicrmw {operation} {address}, {i64(value)} seq_cst")


def swapped(address: Reg, old: Operand, new: Operand) -> Reg:
    """Replace a word if it holds `old`, and tell whether it did."""
    pair = effect(I64, 1, f"cmpxchg {address}, {i64(old)}, {i64(new)} seq_cst seq_cst")
    return effect(BOOL, 1, f"extractvalue {{i64, i1}} {pair.text}, 1")


@routine(None, PTR)
def _acquire(lock: Reg) -> None:
    with flow.loop() as leave_if:
        leave_if(swapped(lock, 0, 1))
        yield_processor()


@contextmanager
def holding(lock: Reg) -> Iterator[None]:
    _acquire(lock)
    yield
    atomic_store(lock, 0)
