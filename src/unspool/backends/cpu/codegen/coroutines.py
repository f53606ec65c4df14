"""Coroutine splitting: host code that can stop at a `Suspend`, and go on there in another call.

A; suspend; B   ->   if history <= 0: A; push live; (if history == 0: detach the tape; return)
                     if history > 0: attach the tape
                     pop live; B
"""

from __future__ import annotations

from contextlib import ExitStack

from unspool.backends.cpu.codegen.host import HostEmitter
from unspool.backends.cpu.codegen.host_loops import SplittingEmitter
from unspool.backends.cpu.native import histories
from unspool.backends.llvm import flow
from unspool.backends.llvm.instructions import convert
from unspool.backends.llvm.values import PTR, Reg
from unspool.ir import nodes
from unspool.ir.core import Block, Function, Op, Value
from unspool.ir.traverse import captures
from unspool.ir.types import holds_floats


def emitter_for(function: Function) -> type[HostEmitter]:
    suspends = any(isinstance(op, nodes.Suspend) for op in function.body.ops)
    return _CoroutineEmitter if suspends else SplittingEmitter


class _CoroutineEmitter(SplittingEmitter):
    def block(self, block: Block) -> list[Reg]:
        if block is not self.facts.function.body:
            return super().block(block)
        (op,) = (op for op in block.ops if isinstance(op, nodes.Suspend))
        with ExitStack() as self._first_part:
            self._first_part.enter_context(flow.when(self[op.operands[0]] <= 0))
            return super().block(block)

    def lower(self, op: Op) -> None:
        if not isinstance(op, nodes.Suspend):
            super().lower(op)
            return
        services, history, live = self.services, self[op.operands[0]], self._live(op)
        regs = self.read(live)
        saved = [reg for reg in regs if reg.number is None]
        services.push(saved)
        with flow.when(history.eq(0)):
            self._stop(op)
        self._first_part.close()
        with flow.when(history > 0):
            histories.attach_history(services.context.address, convert(history, PTR))
            services.top.set(services.context.top)
        popped = iter(services.pop([(reg.scalar, reg.lanes) for reg in saved]))
        self.bind(live, [next(popped) if reg.number is None else reg for reg in regs])
        self.bind(op.results, self.read(op.received))

    def _live(self, op: nodes.Suspend) -> list[Value]:
        """Schedules work out bounds from integers and lengths that the IR may no longer use."""
        body = self.facts.function.body
        place = body.ops.index(op)
        assert set(op.received).isdisjoint(captures(body.ops[:place]))
        used = {*captures(body.ops[place:]), *body.yields}
        made = (value for earlier in body.ops[:place] for value in earlier.results)
        return [v for v in made if v in used or v.is_array or not holds_floats(v.type)]

    def _stop(self, op: nodes.Suspend) -> None:
        self.services.publish()
        details = [histories.detach_history(self.services.context.address)]
        self.services.leave_if(details[0].eq(0))
        for value in op.shown:
            view = self.views[value] if value.is_array else None
            details += [self[value]] if view is None else [view.data, *view.lengths]
        self.services.fail(op, details)
