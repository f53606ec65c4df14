"""Calls from compiled code to the runtime: the tape, polling for Ctrl-C, and failure."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from unspool import maths
from unspool.backends import sites
from unspool.backends.cpu import abi
from unspool.backends.cpu.codegen.marker import LineInstrumenter, LineMarker
from unspool.backends.cpu.native import contexts, python, system, tapes
from unspool.backends.cpu.records import CACHE_LINE, WORD
from unspool.backends.llvm import flow
from unspool.backends.llvm.code import current
from unspool.backends.llvm.instructions import Symbol, load, maximum, prefetch, stack, store
from unspool.backends.llvm.values import PTR, Operand, Reg, alike
from unspool.ir import nodes
from unspool.ir.core import Primitive
from unspool.ir.types import Scalar

TRIPS_PER_POLL = 4096
_LARGE_RECORD, _PREFETCH_BYTES = 512, 4096
OPERAND_BYTES = 512  # Room for the widest vector.
Layout = Sequence[tuple[Scalar, int]]  # The type and lane count of each field of a record.


class Outlined(NamedTuple):
    """Elementary functions that share work. Operands are in memory, and results follow them."""

    primitives: tuple[Primitive, ...]
    scalar: Scalar
    lanes: int

    @property
    def symbol(self) -> Symbol:
        name = ".".join(map(str, (*self.primitives, self.scalar, self.lanes)))
        attributes = "nounwind cold" if self.primitives == maths.RARE else "nounwind"
        return Symbol(name, None, (PTR, PTR), attributes)


class Registry:
    """What the native functions of one program refer to, in the order in which it is met."""

    def __init__(self, marker: LineMarker | None = None) -> None:
        self.marker = marker
        self.sites: dict[sites.Subject, int] = {}
        self.outlined: dict[Outlined, None] = {}

    def site(self, op: sites.Subject) -> int:
        return self.sites.setdefault(op, len(self.sites))


class Services:
    """One for each native function. Records are padded to `grain`, which keeps vectors aligned."""

    def __init__(self, address: Reg, registry: Registry, grain: int = WORD) -> None:
        self.context = contexts.ThreadContext(address)
        self.registry = registry
        self.grain = grain
        self.top = flow.variable(self.context.top)
        self._words: dict[int, Reg] = {}
        self.instrumenter = LineInstrumenter(registry.marker, self.context)

    @property
    def call(self) -> abi.Invocation:
        return abi.Invocation(self.context.call)

    def _details(self, details: Sequence[Reg]) -> Reg:
        if len(details) not in self._words:
            self._words[len(details)] = stack(WORD * len(details))
        for k, detail in enumerate(details):
            store(self._words[len(details)] + WORD * k, detail)
        return self._words[len(details)]

    def fail(self, op: nodes.Check | nodes.Index | nodes.Suspend, details: Sequence[Reg]) -> None:
        status = abi.Status.FAILED + self.registry.site(op)
        contexts.fail(self.context.address, status, self._details(details), WORD * len(details))
        flow.return_()

    def ask_python(self, op: nodes.Print | nodes.Callback, details: Sequence[Reg]) -> None:
        self.leave_if(
            python.serve(self.context.address, self.registry.site(op), self._details(details))
        )

    def bound(self, routine: str) -> abi.BoundRoutine:
        """Lazy binding: Python is asked at the first call, so SciPy is loaded only if it runs."""
        slot = system.global_(f"bound.{routine}", WORD)
        with flow.when(system.atomic_load(slot).eq(0), rare=True):
            self.leave_if(python.serve(self.context.address, self.registry.site(routine), slot))
        return abi.BoundRoutine(load(PTR, slot))

    @cached_property
    def _operands(self) -> Reg:
        return stack(3 * OPERAND_BYTES, CACHE_LINE)

    def elementary(self, primitive: Primitive, operands: Sequence[Reg]) -> Reg:
        """Call a function that was not expanded in place."""
        operands = alike(*operands)
        model = operands[primitive.signature.index("T")]
        wanted = Outlined(maths.computed_with(primitive), model.scalar, model.lanes)
        self.registry.outlined[wanted] = None

        def call() -> dict[Primitive, Reg]:
            for k, operand in enumerate(operands):
                store(self._operands + k * OPERAND_BYTES, operand)
            wanted.symbol(self.context.address, self._operands)
            self.leave_if(contexts.must_stop(self.context))  # Its loops poll, and may have left.
            return {
                each: load(wanted.scalar, self._operands + k * OPERAND_BYTES, wanted.lanes)
                for k, each in enumerate(wanted.primitives, len(operands))
            }

        return current().once((wanted, *(operand.text for operand in operands)), call)[primitive]

    def leave_if(self, failed: Reg) -> None:
        with flow.when(failed, rare=True):
            flow.return_()

    def _poll_if(self, due: Reg) -> None:
        with flow.when(due, rare=True):
            self.leave_if(contexts.poll(self.context.address))

    def during_trip(self, limit: Reg, done: Reg, step: int = 1) -> None:
        """Notice Ctrl-C in a long loop, whose count `done` goes up or down by `step`."""
        if limit.number is None or limit.number > TRIPS_PER_POLL:
            self._poll_if((done + step & (TRIPS_PER_POLL - 1) * step).eq(0))

    def after_loop(self, trips: Operand) -> None:
        """Notice Ctrl-C among many short loops."""
        self.context.fuel = fuel = self.context.fuel - trips
        self._poll_if(fuel < 0)

    def _offsets(self, layout: Layout) -> tuple[list[int], int]:
        sizes = [scalar.bytes * lanes for scalar, lanes in layout]
        offsets, end = [0] * len(sizes), 0
        for k in sorted(range(len(sizes)), key=lambda k: -sizes[k]):
            offsets[k], end = end, end + sizes[k]
        return offsets, -(-end // self.grain) * self.grain

    def push(self, fields: Sequence[Reg]) -> None:
        offsets, size = self._offsets([(field.scalar, field.lanes) for field in fields])
        top = self.top.get()
        with flow.when(top + size > self.context.end, rare=True):
            moved = tapes.grow(self.context.address, top, size)
            self.leave_if(moved.eq(0))
            self.top.set(moved)
        top = self.top.get()
        for field, offset in zip(fields, offsets, strict=True):
            store(top + offset, field)
        self.top.set(top + size)
        self._prefetch(top, _PREFETCH_BYTES, size)

    def _prefetch(self, top: Reg, ahead: int, size: int) -> None:
        """Large records outrun the processor's own prefetcher, which stops at each page's end."""
        for line in range(0, size if size >= _LARGE_RECORD else 0, CACHE_LINE):
            prefetch(top + (ahead + line))

    def pop(self, layout: Layout) -> list[Reg]:
        offsets, size = self._offsets(layout)
        top = self.top.get() - size
        self.top.set(top)
        self._prefetch(top, -_PREFETCH_BYTES, size)
        pairs = zip(layout, offsets, strict=True)
        return [load(scalar, top + offset, lanes) for (scalar, lanes), offset in pairs]

    def used(self) -> Reg:
        return tapes.used(self.context, self.top.get())

    def note_depth(self) -> None:
        self.context.deepest = maximum(self.context.deepest, self.used())

    def publish(self) -> None:
        """Let the runtime, and the next call of a kernel, see the top of the tape."""
        self.context.top = self.top.get()
