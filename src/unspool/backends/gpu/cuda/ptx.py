"""Kernels as an LLVM module, and that module as PTX.

A kernel's parameters are its buffers' addresses and then its scalars, each by itself: nothing is
passed `byval`, so nothing is copied to local memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_

from unspool.backends.gpu.cuda import additions, elementary, loads, warps
from unspool.backends.gpu.cuda.scatters import ScatterCache
from unspool.backends.gpu.groups import Barrier, SharedAlloc
from unspool.backends.gpu.kernel import (
    SCALAR_BYTES,
    Abort,
    AtomicAdd,
    AtomicTake,
    CachedAdd,
    CachedBuffer,
    CompareExchange,
    Features,
    GroupExit,
    GroupRound,
    Kernel,
    ThreadIndex,
)
from unspool.backends.llvm import flow, toolchain
from unspool.backends.llvm.code import BasicBlock, Module, current
from unspool.backends.llvm.instructions import Symbol, convert, load, stack, store
from unspool.backends.llvm.lowering import Lowering
from unspool.backends.llvm.values import FALSE, TRUE, Reg, offset
from unspool.errors import CompileError
from unspool.ir import build, nodes
from unspool.ir.core import Block, Op, Value
from unspool.ir.traverse import walk
from unspool.ir.types import F32, I64

FEATURES = Features(narrow_buffers=True, addresses=True, caches=True)

# The oldest architecture with all that the kernels use. A driver compiles it for any later one.
CAPABILITY = (7, 0)
_PTX_VERSION = "+ptx63"
_END_OF_HEADER = ".address_size 64\n"
_PARAMETER_BYTES = 4096


def module_text(kernels: Sequence[Kernel]) -> str:
    module = Module()
    for kernel in kernels:
        _KernelLowering(kernel).define(module)
    return module.text()


def assembly(text: str) -> str:
    architecture = "sm_{}{}".format(*CAPABILITY)
    machine = toolchain.target_machine("nvptx64-nvidia-cuda", architecture, _PTX_VERSION, opt=3)
    return str(machine.emit_assembly(toolchain.optimized(text, machine)))


def extended(module: str, kernels: Sequence[Kernel]) -> str:
    """PTX with more kernels after its end. Every name in a module starts with that of a kernel."""
    if not kernels:
        return module
    _, after_header = assembly(module_text(kernels)).split(_END_OF_HEADER)
    return module + after_header


class _KernelLowering(Lowering):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel
        self.report: list[flow.Variable] = []
        self.exits: list[tuple[BasicBlock, BasicBlock]] = []  # For an abort with a report, or not.
        self.read_only = {buffer.value for buffer in kernel.buffers if not buffer.written}
        self.caches: dict[Value, ScatterCache] = {}
        self.offsets: dict[Value, tuple[Value, int]] = {}

    def define(self, module: Module) -> None:
        kernel = self.kernel
        params = [*(buffer.value for buffer in kernel.buffers), *kernel.scalars]
        if len(params) * SCALAR_BYTES > _PARAMETER_BYTES:
            raise CompileError(
                f"this loop needs {len(params)} arrays, lengths and numbers from outside it, and a "
                f"CUDA kernel takes at most {_PARAMETER_BYTES // SCALAR_BYTES}",
                at=kernel.location,
                hint="split the loop, or put the numbers into one array",
            )
        types = tuple(warps.GLOBAL if param.is_array else param.scalar for param in params)
        # Told the size of a block, ptxas would spill registers so as to fit more blocks at once.
        attributes = 'convergent nounwind "no-jump-tables"="true"'
        with Symbol(kernel.name, None, types, attributes).define(module, "ptx_kernel") as regs:
            self.bind(params, regs)
            for array in kernel.privates:
                self.regs[array] = stack((array.array.shape[0] or 0) * array.array.element.bytes)
            self.report = [flow.Variable(param.scalar) for param in kernel.on_abort.params]
            terms, _ = self.guarded(lambda: self.run(kernel.body, ()), kernel.body.yields)
            for cache in self.caches.values():
                with flow.when(cache.is_whole):
                    warps.barrier()
                    cache.drain()
            if terms:
                shared = warps.gather_warps(f"{kernel.name}_totals", kernel.combiners, terms)
                with flow.when(warps.is_first_of_block()):
                    self.run(kernel.finish, warps.block_totals(shared, kernel.combiners, terms))

    def run(self, block: Block, arguments: Sequence[Reg]) -> list[Reg]:
        block = additions.batched(loads.merged(elementary.expanded(block), self.read_only))
        self.offsets |= loads.with_offsets(block)
        self.bind(block.params, arguments)
        return self.block(block)

    def guarded(
        self, body: Callable[[], Sequence[Reg]], like: Sequence[Value]
    ) -> tuple[list[Reg], Reg]:
        """What `body` gives, and whether it aborted.

        Threads that abort come out here too, since the whole block must meet at a barrier.
        """
        code, aborted = current(), flow.variable(TRUE)
        results = [flow.variable(self[build.zero(value.scalar)]) for value in like]
        start, reporting, done = code.new_block(), code.new_block(), code.new_block()
        code.end_block(f"br label %{start.label}")
        self.exits.append((reporting, done))
        with code.scope(start, rare=True):
            for variable, reg in zip([*results, aborted], [*body(), FALSE], strict=True):
                variable.set(reg)
            code.end_block(f"br label %{done.label}")
        self.exits.pop()
        with code.scope(reporting, rare=True):
            self.run(self.kernel.on_abort, [variable.get() for variable in self.report])
            code.end_block(f"br label %{done.label}")
        code.resume(done)
        return [result.get() for result in results], aborted.get()

    def round(self, op: GroupRound) -> None:
        """If one thread aborts, the whole block leaves."""

        def iteration() -> list[Reg]:
            self.if_(op)
            return self.read(op.results)

        caches = self.caches.values()
        for cache in caches:
            cache.begin_round()
        results, aborted = self.guarded(iteration, op.results)
        self.bind(op.results, results)
        with flow.when(warps.any_of_block(reduce(or_, (c.is_due() for c in caches), aborted))):
            for cache in caches:
                with flow.when(~cache.is_whole):
                    cache.drain()
            with flow.when(warps.any_of_block(aborted), rare=True):
                self.abort(())

    def cache(self, op: CachedBuffer) -> ScatterCache:
        additions = (each for each in walk(self.kernel.body.ops) if isinstance(each, CachedAdd))
        index = next(each.operands[1] for each in additions if each.array is op.operands[0])
        name = f"{self.kernel.name}_cache{len(self.caches)}"
        return ScatterCache(name, op, self.read(op.operands), index.scalar)

    def lower(self, op: Op) -> None:
        match op:
            case ThreadIndex():
                self.regs[op.result] = warps.thread_index()
            case Abort():
                self.abort(self.read(op.operands))
            case GroupExit():
                with flow.when(warps.any_of_block(*self.read(op.operands)), rare=True):
                    current().end_block("ret void")
            case CachedBuffer():
                self.caches[op.operands[0]] = self.cache(op)
            case GroupRound():
                self.round(op)
            case Barrier():
                warps.barrier()
            case SharedAlloc():
                type, name = op.result.array, f"{self.kernel.name}_shared{len(self.regs)}"
                size = (type.shape[0] or 0) * type.element.bytes
                self.regs[op.result] = warps.shared_memory(name, size)
            case loads.VectorLoad() if op.operands[0] not in self.read_only:
                address, element = self.address(*op.operands), op.results[0].scalar
                self.bind(op.results, loads.shared_neighbours(address, element, len(op.results)))
            case loads.VectorLoad():
                array, index = op.operands
                address, element = self.address(array, index), array.array.element
                self.bind(
                    op.results, loads.neighbours(self[array], address, element, len(op.results))
                )
            case elementary.Approximate():
                intrinsic = Symbol(f"llvm.nvvm.{op.name}.approx.f", F32, (F32,))
                self.regs[op.result] = intrinsic(*self.read(op.operands))
            case additions.WarpAdditions():
                arrays, indices, terms = (op.operands[k::3] for k in range(3))
                keys = dict.fromkeys(self.offsets.get(index, (index, 0))[0] for index in indices)
                addresses = list(map(self.address, arrays, indices))
                warps.add_together(self.read(keys), addresses, self.read(terms))
            case nodes.Access():
                self.access(op, *self.read(op.operands[2:]))
            case _:
                super().lower(op)

    def abort(self, report: Sequence[Reg]) -> None:
        for variable, reg in zip(self.report, report, strict=False):
            variable.set(reg)
        reporting, done = self.exits[-1]
        current().end_block(f"br label %{(reporting if report else done).label}")

    def fail(self, op: nodes.Check | nodes.Index, details: Sequence[Reg]) -> None:
        raise AssertionError("the shared lowering leaves no checks in a kernel")

    def address(self, array: Value, index: Value) -> Reg:
        """A literal part of the index is added last, where it costs no instruction."""
        start, literal = self.offsets.get(index, (index, 0))
        element = array.array.element
        return offset(offset(self[array], element, convert(self[start], I64)), element, literal)

    def access(self, op: nodes.Access, *values: Reg) -> None:
        element, address = op.array.array.element, self.address(*op.operands[:2])
        match op:
            case AtomicTake():
                self.regs[op.result] = warps.take_atomically(address)
                if cache := self.caches.get(op.array):
                    self.regs[op.result] += cache.take(self[op.operands[1]])
            case nodes.Load() if op.array in self.read_only:
                self.regs[op.result] = loads.read_only(element, address)
            case nodes.Load():
                self.regs[op.result] = load(element, address)
            case nodes.Store():
                store(address, values[0])
            case CompareExchange():
                found = warps.compare_and_swap(address, *values)
                self.bind(op.results, [found, found.eq(values[0])])
            case CachedAdd():
                self.caches[op.array].add(self[op.operands[1]], address, *values)
            case AtomicAdd():
                self.bind(op.results, [warps.add_atomically(address, *values)][: len(op.results)])
