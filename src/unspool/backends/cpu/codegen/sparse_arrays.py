"""Host code for arrays that are mostly zero: they are taped and cleared only where they are not."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from unspool.backends.cpu.codegen import views
from unspool.backends.cpu.codegen.serial import ScalarEmitter
from unspool.backends.cpu.native import arrays, sparse_history
from unspool.backends.cpu.native.buffers import LARGEST
from unspool.backends.cpu.schedule.facts import FunctionFacts, TouchedRows
from unspool.backends.llvm import flow
from unspool.backends.llvm.instructions import maximum, minimum
from unspool.backends.llvm.values import Reg, i64
from unspool.ir import nodes
from unspool.ir.core import Block, Op, Value
from unspool.ir.traverse import walk


class DirtyRange(NamedTuple):
    """The bytes of a new array that kernels have written so far."""

    begin: flow.Variable
    end: flow.Variable


class SparseArrays:
    """One for each block of the host. They share `dirty`."""

    def __init__(
        self,
        host: ScalarEmitter,
        facts: FunctionFacts,
        block: Block,
        spares: Reg,
        dirty: dict[Value, DirtyRange],
    ) -> None:
        self.host, self.facts, self.block, self.spares = host, facts, block, spares
        self.dirty = dirty
        self.taped: dict[Value, Reg] = {}  # What the tape held of each array that is only read.

    @property
    def _memory(self) -> tuple[Reg, Reg]:
        return self.host.services.context.address, self.spares

    def _is_history(self, value: Value) -> bool:
        return value.is_array and self.facts.is_history(value)

    def _touched(self, array: Value) -> tuple[Reg, Reg, Reg]:
        """Where the bytes that may not be zero begin and end, and the size of the array."""
        view = self.host.views[array]
        size = views.product([*view.lengths, i64(view.element.bytes)])
        if (dirty := self.dirty.get(self.facts.aliases.underlying(array))) is None:
            return i64(0), size, size
        return minimum(dirty.begin.get(), dirty.end.get()), dirty.end.get(), size

    def _widen(self, rows: TouchedRows) -> None:
        view = self.host.views[rows.array]
        begin, end = self.dirty[self.facts.aliases.underlying(rows.array)]
        first, last = self.host[rows.first], self.host[rows.last]
        row_bytes = view.strides[0] * view.element.bytes
        with flow.when(first <= last):
            begin.set(minimum(begin.get(), first * row_bytes))
            end.set(maximum(end.get(), (last + 1) * row_bytes))

    def push(self, op: nodes.Push) -> None:
        """The tape has been given its references."""
        fields = []
        for value in op.operands:
            held = self.host.read([value])
            if self._is_history(value):
                begin, end, _ = self._touched(value)
                held[0] = sparse_history.compress(*self._memory, held[0], begin, end)
                self.host.services.leave_if(held[0].eq(0))
            fields += held
        self.host.services.push(fields)

    def after(self, op: Op, dying: Sequence[Value]) -> None:
        """`op` is the last to use the `dying` arrays, which have yet to be released."""
        if isinstance(op, nodes.Pop):
            self._expand(op)
        for value in op.results:
            if value in self.facts.tracked:
                self.dirty[value] = DirtyRange(*(flow.variable(i64(n)) for n in (LARGEST, 0)))
            elif value in self.facts.touched:
                self._widen(self.facts.touched[value])
        for array in () if isinstance(op, nodes.Push) else dying:
            self._wipe(array)

    def _expand(self, op: nodes.Pop) -> None:
        popped = list(filter(self._is_history, op.results))
        # The function's own block may be suspended, and then loses its registers.
        can_wait = popped and self.block is not self.facts.function.body
        only_read = set(popped) - self._written_or_passed_on() if can_wait else set()
        for value in popped:
            view = self.host.views[value]
            owner, data = flow.variable(view.owner), flow.variable(view.data)
            with flow.when(sparse_history.is_compressed(view.owner), rare=True):
                dense = sparse_history.expand(*self._memory, view.owner)
                self.host.services.leave_if(dense.eq(0))
                owner.set(dense)
                data.set(dense)
                if value not in only_read:
                    sparse_history.forget(*self._memory, view.owner, False)
            if value in only_read:
                self.taped[value] = view.owner
            self.host.views[value] = replace(view, owner=owner.get(), data=data.get())

    def _written_or_passed_on(self) -> set[Value]:
        found = list(self.block.yields)
        for op in walk(self.block.ops):
            found += (value for inner in op.blocks for value in inner.yields)
            if isinstance(op, nodes.ArrayOp):
                found += op.outputs
            elif not isinstance(op, nodes.Load | nodes.Dim | nodes.Reshape | nodes.Retype):
                found += op.operands
        return {self.facts.aliases.underlying(value) for value in found if value.is_array}

    def _wipe(self, array: Value) -> None:
        """Send it back to the pool as zeros, if little of it is anything else."""
        if array in self.taped:
            sparse_history.forget(*self._memory, self.taped.pop(array), True)
        elif array in self.dirty:
            context = self.host.services.context.address
            arrays.wipe(context, self.host.views[array].owner, *self._touched(array))
