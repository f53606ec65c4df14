"""Scalar code generation, on the host or in a kernel."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from unspool.backends.cpu.codegen import views
from unspool.backends.cpu.codegen.arithmetic import apply_to_registers, is_outlined
from unspool.backends.cpu.codegen.memory import update
from unspool.backends.cpu.codegen.sampling import Sampler
from unspool.backends.cpu.codegen.services import Services
from unspool.backends.cpu.codegen.views import ArrayDescriptor
from unspool.backends.llvm.instructions import load
from unspool.backends.llvm.lowering import Lowering
from unspool.backends.llvm.values import Reg
from unspool.ir import nodes
from unspool.ir.core import Apply, Op, Value


class ScalarEmitter(Lowering):
    def __init__(self, services: Services, sampler: Sampler) -> None:
        super().__init__()
        self.services = services
        self.sampler = sampler
        self.views: dict[Value, ArrayDescriptor] = {}

    def read(self, values: Iterable[Value]) -> list[Reg]:
        return [
            reg
            for value in values
            for reg in (self.views[value].packed(value.array) if value.is_array else [self[value]])
        ]

    def bind(self, values: Sequence[Value], regs: Sequence[Reg]) -> None:
        pending = iter(regs)
        for value in values:
            if value.is_array:
                self.views[value] = views.unpacked(value.array, pending)
            else:
                self.regs[value] = next(pending)

    def fail(self, op: nodes.Check | nodes.Index, details: Sequence[Reg]) -> None:
        self.services.fail(op, details)

    def lower(self, op: Op) -> None:
        self.services.instrumenter.enter(op.location)
        match op:
            case Apply() if is_outlined(op.primitive):
                self.regs[op.result] = self.services.elementary(
                    op.primitive, self.read(op.operands)
                )
            case Apply():
                operands = self.read(op.operands)
                self.regs[op.result] = apply_to_registers(op.primitive, operands, op.result.scalar)
                self.services.instrumenter.computed(self.regs[op.result])
            case nodes.Load():
                self.regs[op.result] = self.load(op)
            case nodes.Write():
                self.write(op)
            case nodes.Dim():
                self.regs[op.result] = self.views[op.operands[0]].lengths[op.axis]
            case nodes.Reshape():
                lengths = self.read(op.operands[1:])
                self.views[op.result] = self.views[op.operands[0]].reshaped(lengths)
            case nodes.Retype():
                self.views[op.result] = self.views[op.operands[0]]
            case nodes.Print():
                self.services.ask_python(op, self.read(op.operands))
            case nodes.Push():
                self.services.push(self.read(op.operands))
            case nodes.Pop():
                layout = [(scalar, 1) for scalar in views.types_of(op.results)]
                self.bind(op.results, self.services.pop(layout))
            case nodes.Lockstep():
                self.regs[op.result] = self[op.operands[0]]
            case _:
                super().lower(op)

    def load(self, op: nodes.Load) -> Reg:
        return load(op.result.scalar, self.views[op.array].address(self.read(op.indices)))

    def write(self, op: nodes.Write) -> None:
        address = self.views[op.array].address(self.read(op.indices))
        update(address, self[op.value], isinstance(op, nodes.AddTo))
        self.sampler.adjacent(op, self.views[op.array], address, self[op.value])

    def loop(self, op: nodes.Loop) -> None:
        if op.descending:
            self.services.note_depth()
        super().loop(op)
        self.sampler.after_loop(op)
        self.services.after_loop(self[op.trips])

    def trip(self, op: nodes.Loop, done: Reg) -> list[Reg]:
        self.services.during_trip(self[op.limit], done)
        return super().trip(op, done)
