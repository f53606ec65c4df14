"""Host code: everything outside parallel loops. It frees arrays by reference counting.

Each array result of an operation or parameter of a loop holds a reference, until its last use.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from unspool.backends.cpu import abi
from unspool.backends.cpu.codegen import views
from unspool.backends.cpu.codegen.accessors import DirectAccessor
from unspool.backends.cpu.codegen.launch import launch
from unspool.backends.cpu.codegen.routines import call_product, call_routine
from unspool.backends.cpu.codegen.sampling import Sampler
from unspool.backends.cpu.codegen.serial import ScalarEmitter
from unspool.backends.cpu.codegen.services import Services
from unspool.backends.cpu.codegen.sparse_arrays import DirtyRange, SparseArrays
from unspool.backends.cpu.codegen.vector import VectorEmitter
from unspool.backends.cpu.native import arrays
from unspool.backends.cpu.records import WORD
from unspool.backends.cpu.schedule.choices import Schedules
from unspool.backends.cpu.schedule.facts import FunctionFacts
from unspool.backends.llvm.instructions import load, store
from unspool.backends.llvm.values import PTR, Reg, i64, literal
from unspool.ir import nodes
from unspool.ir.core import Block, Function, Op, Value
from unspool.ir.traverse import uses
from unspool.ir.types import I64


def result_offsets(function: Function) -> list[int]:
    ranks = [value.array.rank if value.is_array else None for value in function.body.yields]
    return abi.result_offsets(len(function.body.params), ranks)


class HostEmitter(ScalarEmitter):
    def __init__(self, services: Services, facts: FunctionFacts, schedules: Schedules) -> None:
        super().__init__(services, Sampler.of_host(services.context, facts, schedules.kernels))
        self.facts, self.schedules = facts, schedules
        self.spares = arrays.Spares.on_stack().address
        self.dirty: dict[Value, DirtyRange] = {}
        self.kernel_numbers = {loop: k for k, loop in enumerate(schedules.kernels)}

    def run(self, frame: Reg) -> None:
        function = self.facts.function
        for k, param in enumerate(function.body.params):
            self._receive(param, k, frame + (abi.Invocation.size + WORD * k))
        self.block(function.body)
        for value, offset in zip(function.body.yields, result_offsets(function), strict=False):
            self._give(value, frame + offset)
        self.services.instrumenter.enter(None)

    def _receive(self, param: Value, place: int, word: Reg) -> None:
        if not param.is_array:
            self.regs[param] = load(param.scalar, word)
            return
        type, argument = param.array, abi.Argument(load(PTR, word))
        regs = [literal(PTR, 2 * place + 1), argument.data]
        unknown = [axis for axis, known in enumerate(type.shape) if known is None]
        regs += [load(I64, argument.lengths + WORD * axis) for axis in unknown]
        for axis in range(type.rank * type.strided):
            regs.append(load(I64, argument.strides + WORD * axis) // type.element.bytes)
        self.bind([param], regs)

    def _give(self, value: Value, place: Reg) -> None:
        if not value.is_array:
            store(place, self[value])
            return
        view = self.views[value]
        abi.ResultSlot(place).owner = view.owner
        for axis, length in enumerate(view.lengths):
            store(place + (abi.ResultSlot.size + WORD * axis), length)
        arrays.hand_over(view.owner)

    def _owners(self, values: Iterable[Value]) -> list[Reg]:
        """Leaving out those known to be arguments."""
        owners = (self.views[value].owner for value in values if value.is_array)
        return [owner for owner in owners if owner.number is None]

    def _pass_on(self, kept: Iterable[Value], dropped: Iterable[Value]) -> None:
        """Add a reference for each of `kept`, and take one away for each of `dropped`."""
        released = self._owners(dropped)
        for owner in self._owners(kept):
            if owner in released:
                released.remove(owner)
            else:
                arrays.retain(owner)
        for owner in released:
            arrays.release(self.services.context.address, self.spares, owner)

    def _last_uses(self, block: Block) -> dict[Op | None, list[Value]]:
        """The references that each operation is the last to need. None stands for the yields."""
        underlying = self.facts.aliases.underlying
        start = block.ops[0] if block.ops else None
        last: dict[Value, Op | None] = {value: start for value in block.params if value.is_array}
        for op in block.ops:
            if last:
                last.update((held, op) for v in uses(op) if (held := underlying(v)) in last)
            last.update((v, op) for v in op.results if v.is_array and underlying(v) is v)
        last.update((held, None) for v in block.yields if (held := underlying(v)) in last)
        ending = defaultdict(list)
        for value, user in last.items():
            ending[user].append(value)
        return ending

    def block(self, block: Block) -> list[Reg]:
        ending = self._last_uses(block)
        sparse = SparseArrays(self, self.facts, block, self.spares, self.dirty)
        for op in block.ops:
            moved = []
            if isinstance(op, nodes.Loop | nodes.Push):
                inner = (v for body in op.blocks for v in (*body.yields, *_used_in(body)))
                needed = {*map(self.facts.aliases.underlying, inner), *op.results}
                moved = [value for value in ending[op] if value not in needed]
                self._pass_on(op.operands, moved)
            self.services.instrumenter.enter(op.location)
            if isinstance(op, nodes.Push):
                sparse.push(op)
            else:
                self.lower(op)
            sparse.after(op, ending[op])
            self._pass_on((), (value for value in ending[op] if value not in moved))
        self._pass_on(block.yields, ending[None])
        return self.read(block.yields)

    def lower(self, op: Op) -> None:
        services = self.services
        match op:
            case nodes.Alloc():
                self._allocate(op)
            case nodes.Parallel():
                launch(self, op, self.schedules.kernels[op], f"kernel{self.kernel_numbers[op]}")
            case nodes.Loop() if op in self.schedules.host_loops:
                VectorEmitter(
                    self, self.schedules.host_loops[op], self.facts, DirectAccessor(self)
                ).across(op)
            case nodes.Callback():
                described = (self.views[array] for array in op.operands[1:])
                words = [word for view in described for word in (view.data, *view.lengths)]
                services.ask_python(op, [self[op.operands[0]], *words])
            case nodes.ArrayOp():
                call_product(self, op, self.facts.target)
            case nodes.Routine():
                call_routine(self, op)
            case nodes.HistoryUsed():
                self.regs[op.result] = services.call.history + services.used()
            case nodes.HistoryBudget():
                self.regs[op.result] = services.call.memory
            case _:
                super().lower(op)

    def _allocate(self, op: nodes.Alloc) -> None:
        element, lengths = op.result.array.element, self.read(op.operands)
        size = views.saturated_product([*lengths, i64(element.bytes)])
        self.services.publish()
        data = arrays.allocate(
            self.services.context.address, self.spares, size, op.zeroed, op.history
        )
        self.services.leave_if(data.eq(0))
        self.views[op.result] = replace(views.dense(element, data, lengths), owner=data)


def _used_in(block: Block) -> Iterable[Value]:
    return (value for op in block.ops for value in uses(op))
