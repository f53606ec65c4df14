"""Hot and cold splitting: each outermost serial loop of the host becomes a function of its own.

What is left runs once a call, so it is compiled without optimisation, in a tenth of the time.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

from unspool.backends.cpu.codegen import views
from unspool.backends.cpu.codegen.host import HostEmitter
from unspool.backends.cpu.codegen.services import Services
from unspool.backends.cpu.records import WORD
from unspool.backends.llvm.code import current
from unspool.backends.llvm.instructions import Symbol, load, stack, store
from unspool.backends.llvm.values import PTR, Reg
from unspool.ir import nodes
from unspool.ir.core import Op, Value

_Held = TypeVar("_Held")


class SplittingEmitter(HostEmitter):
    def lower(self, op: Op) -> None:
        if not isinstance(op, nodes.Loop):
            super().lower(op)
            return
        services, module = self.services, current().module
        # It takes the captured words, the host's context, and room for the results.
        symbol = Symbol(f"loop{len(module.entities)}", None, (PTR, PTR, PTR))
        with symbol.define(module) as (captures, context, results):
            inner = _LoopEmitter(self, captures, context)
            inner.run_loop(op, results)
        types = list(views.types_of(op.results))
        captures, results = stack(WORD * len(inner.captured)), stack(WORD * len(types))
        for k, reg in enumerate(inner.captured):
            store(captures + WORD * k, reg)
        services.publish()
        symbol(captures, services.context.address, results)
        services.leave_if(services.call.status.ne(0))
        services.top.set(services.context.top)
        self.bind(op.results, [load(scalar, results + WORD * k) for k, scalar in enumerate(types)])


class _LoopEmitter(HostEmitter):
    """It captures on demand, since a schedule may use values that the loop's IR does not."""

    def __init__(self, host: HostEmitter, captures: Reg, context: Reg) -> None:
        super().__init__(Services(context, host.services.registry), host.facts, host.schedules)
        self.captured: dict[Reg, Reg] = {}  # From the host's registers to this function's.
        self._captures = captures
        self.regs = _Inherited(host.regs, self._capture)
        self.views = _Inherited(host.views, self._capture_view)
        self.spares = self._capture(host.spares)

    def run_loop(self, op: nodes.Loop, results: Reg) -> None:
        self.lower(op)
        for k, reg in enumerate(self.read(op.results)):
            store(results + WORD * k, reg)
        self.services.publish()

    def _capture(self, reg: Reg) -> Reg:
        if reg.number is not None:
            return reg
        if reg not in self.captured:
            with current().at_entry():
                self.captured[reg] = load(reg.scalar, self._captures + WORD * len(self.captured))
        return self.captured[reg]

    def _capture_view(self, view: views.ArrayDescriptor) -> views.ArrayDescriptor:
        return replace(
            view,
            data=self._capture(view.data),
            lengths=tuple(map(self._capture, view.lengths)),
            strides=tuple(map(self._capture, view.strides)),
            owner=self._capture(view.owner),
        )


class _Inherited(dict[Value, _Held]):
    def __init__(self, outer: Mapping[Value, _Held], capture: Callable[[_Held], _Held]) -> None:
        self._outer, self._capture = outer, capture

    def __missing__(self, value: Value) -> _Held:
        self[value] = held = self._capture(self._outer[value])
        return held
