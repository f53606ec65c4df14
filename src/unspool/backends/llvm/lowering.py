"""IR to LLVM at one lane: arithmetic, checks and control flow. Targets add memory and history."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial

from unspool.backends.llvm import flow, primitives
from unspool.backends.llvm.instructions import below
from unspool.backends.llvm.values import Reg, literal, select
from unspool.ir import nodes
from unspool.ir.core import Apply, Block, Const, Op, Value


class Lowering(ABC):
    """A subclass overrides `lower` for the operations that its target defines."""

    def __init__(self) -> None:
        self.regs: dict[Value, Reg] = {}

    def __getitem__(self, value: Value) -> Reg:
        if isinstance(value, Const):
            return literal(value.scalar, value.value.item())
        return self.regs[value]

    def read(self, values: Iterable[Value]) -> list[Reg]:
        """The registers that carry `values` through an `If` or a `Loop`."""
        return [self[value] for value in values]

    def bind(self, values: Sequence[Value], regs: Sequence[Reg]) -> None:
        """The inverse of `read`."""
        self.regs.update(zip(values, regs, strict=True))

    def block(self, block: Block) -> list[Reg]:
        """Lower a block whose parameters are bound, and read its yields."""
        for op in block.ops:
            self.lower(op)
        return self.read(block.yields)

    def lower(self, op: Op) -> None:
        """Write `op` and bind its results."""
        match op:
            case Apply():
                operands = self.read(op.operands)
                self.regs[op.result] = primitives.apply(op.primitive, operands, op.result.scalar)
            case nodes.Check():
                with flow.when(~self[op.operands[0]], rare=True):
                    self.fail(op, self.read(op.operands[1:]))
            case nodes.Index():
                self.regs[op.result] = self.index(op, *self.read(op.operands))
            case nodes.If():
                self.if_(op)
            case nodes.Loop():
                self.loop(op)
            case _:
                raise NotImplementedError(f"{type(op).__name__} has no meaning on this target")

    @abstractmethod
    def fail(self, op: nodes.Check | nodes.Index, details: Sequence[Reg]) -> None:
        """Record the failure and leave the function."""

    def index(self, op: nodes.Index, position: Reg, length: Reg) -> Reg:
        wrapped = select(position < 0, position + length, position)
        with flow.when(~below(wrapped, length), rare=True):
            self.fail(op, (position, length))
        return wrapped

    def if_(self, op: nodes.If) -> None:
        then, otherwise = (partial(self.block, arm) for arm in op.blocks)
        rare = isinstance(op, nodes.Flush)
        self.bind(op.results, flow.if_(self[op.condition], then, otherwise, rare))

    def loop(self, op: nodes.Loop) -> None:
        start = [literal(self[op.limit].scalar, 0), *self.read(op.operands[1:])]
        self.bind(op.results, self.trips_from(op, start))

    def trips_from(self, op: nodes.Loop, start: Sequence[Reg]) -> list[Reg]:
        """Run a loop on from so many trips and those carried values, and give its results."""
        limit, state = self[op.limit], [flow.variable(reg) for reg in start]
        with flow.when(limit > start[0]), flow.loop() as leave_if:
            done, *carried = [variable.get() for variable in state]
            self.bind(op.body.params, [limit - 1 - done if op.descending else done, *carried])
            stop, *carried = self.trip(op, done)
            for variable, reg in zip(state, (done + 1, *carried), strict=True):
                variable.set(reg)
            leave_if(stop | (done + 1).eq(limit))
        return [variable.get() for variable in state]

    def trip(self, op: nodes.Loop, done: Reg) -> list[Reg]:
        """Lower the body of a loop that has made `done` trips."""
        return self.block(op.body)
