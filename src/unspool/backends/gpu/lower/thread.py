"""SIMT lowering: the program's operations, rewritten as what one thread of a kernel does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from unspool.backends import sites
from unspool.backends.gpu import words
from unspool.backends.gpu.groups import Barrier, SharedAlloc
from unspool.backends.gpu.kernel import (
    MOST_THREADS,
    SCRATCH_WORDS,
    Abort,
    AtomicAdd,
    AtomicClaim,
    AtomicTake,
    CachedAdd,
    CachedBuffer,
    CompareExchange,
    ThreadIndex,
)
from unspool.backends.gpu.lower.contention import Scatter
from unspool.backends.gpu.lower.narrowing import bounded
from unspool.backends.gpu.lower.parameters import KernelParameters, ProgramContext, widened
from unspool.backends.gpu.lower.sizes import MODERATE
from unspool.backends.gpu.lower.storage import ElementStorage, Interleaved, KernelArray, Packed
from unspool.ir import build, nodes, ops
from unspool.ir.core import Apply, Const, Op, Value, const, emit
from unspool.ir.traverse import Rewriter, captures, walk
from unspool.ir.types import BOOL, F32, I32, I64, U32, U64, Array

_PRIVATE_BYTES = 256  # A local array beyond this would crowd out registers.
_FULL_TAPE = {"kind": words.FULL_TAPE, "details": ["int64"] * 3}
_FULL_STACK = {"kind": words.FULL_STACK, "details": []}


def is_private(alloc: nodes.Alloc) -> bool:
    """Whether it takes no room in the `locals` buffer."""
    if isinstance(alloc, SharedAlloc):
        return True
    if not all(isinstance(length, Const) for length in alloc.operands):
        return False
    return _literal_size(alloc) * alloc.result.array.element.bytes <= _PRIVATE_BYTES


def _literal_size(alloc: nodes.Alloc) -> int:
    size = build.product(alloc.operands)
    assert isinstance(size, Const)
    return int(size.value)


def thread_index() -> Value:
    return bounded(emit(ThreadIndex(results=(Value(I64, "thread"),))).result, 0, MOST_THREADS)


def spilled(code: Sequence[Op]) -> list[nodes.Alloc]:
    """The local arrays that live in the `locals` buffer, in its order."""
    return [op for op in walk(code) if isinstance(op, nodes.Alloc) and not is_private(op)]


class Thread(Rewriter):
    """Lowers `code`. Call `enter` first, inside the kernel's body. See `contention` for atomics."""

    def __init__(
        self, context: ProgramContext, code: Sequence[Op], serial: bool, atomics: Mapping[Op, bool]
    ) -> None:
        super().__init__()
        self.context, self.code, self.serial, self.atomics = context, code, serial, atomics
        self.parameters = KernelParameters()
        self.state = self.parameters.buffer("state")
        self.threads, self.index = build.i64(1), build.i64(0)
        self.large: set[Value] = set()  # The buffers that need 64-bit indices.
        self.cached: set[Op] = set()
        self.privates: list[Value] = []
        self.views: dict[Value, KernelArray] = {}
        self.storages: dict[Value, ElementStorage] = {}  # By the handle behind any reshapes.
        self.spilled = spilled(code)
        # Room for the deepest recursion would leave few threads, so a launch chooses the rows.
        self.stacks = {op.result for op in self.spilled if op.stack and not serial}
        inside = list(walk(code))
        self.taped = any(
            isinstance(op, nodes.Push | nodes.Pop | nodes.HistoryUsed) for op in inside
        )
        self.top = Value(Array(I32, (1,)), "tape_top")  # The address of its next free word.
        failures = [sites.site_of(op) for op in inside if isinstance(op, nodes.Check | nodes.Index)]
        failures += [_FULL_TAPE] * self.taped
        self.details = max((len(site["details"]) for site in failures), default=0)

    def enter(self) -> None:
        """Fetch what the code captures."""
        if not self.serial:
            self.threads = bounded(self.parameters.scalar("threads"), 1, MOST_THREADS)
            self.index = thread_index()
        for value in captures(self.code):
            if value.is_array:
                self.views[value] = self._captured_array(value)
            else:
                self.mapping[value] = self.if_moderate(
                    value, self._captured_scalar(value), -MODERATE
                )
        if self.taped:
            self.privates.append(self.top)
            self._set_top(
                words.read(self.state, words.TAPE_HEIGHT, I64) if self.serial else self.index
            )

    def has_failed(self) -> Value:
        return ops.ne(build.load(self.state, [words.FAILED]), 0)

    def stop_if_failed(self) -> None:
        """It comes before the code, which may rely on the checks of earlier kernels."""
        build.if_(self.has_failed(), lambda: self._abort())

    def cache(self, scatter: Scatter) -> None:
        view, rounds = self.views[scatter.array], self.parameters.scalar("rounds")
        size = build.product(view.lengths[scatter.fixed_axes :])
        emit(CachedBuffer(operands=(view.storage.buffer, size, rounds), terms=scatter.terms))
        self.cached.update(scatter.additions)

    def leave(self) -> None:
        if self.serial and self.taped:
            words.write(self.state, words.TAPE_HEIGHT, self._top())

    def if_moderate(self, tested: Value | Op, number: Value, least: int = 0) -> Value:
        """`number`, which is known to be below `MODERATE` if `tested` is."""
        return bounded(number, least, MODERATE - 1) if tested in self.context.moderate else number

    def _captured_scalar(self, value: Value) -> Value:
        variable, type = self.context.variable(value), value.scalar
        plain = self.parameters.scalar("value", variable, type=widened(type), name=value.name)
        if not self.context.placement.on_device(value):
            return build.cast(plain, type)
        cell = self.parameters.scalar("cell", variable, name=f"{value.name}_cell".lstrip("_"))
        if value in self.context.placement.computed:
            return words.read(self.state, cell, type)
        return build.if_(
            cell < 0,
            lambda: [build.cast(plain, type)],
            lambda: [words.read(self.state, cell, type)],
        )[0]

    def _per_axis(self, kind: str, array: Value, axis: int) -> Value:
        variable = self.context.variable(array)
        return self.parameters.scalar(kind, variable, axis, name=f"{array.name}_{kind}{axis}")

    def _lengths(self, array: Value) -> list[Value]:
        return [
            self._per_axis("length", array, axis) if known is None else build.i64(known)
            for axis, known in enumerate(array.array.shape)
        ]

    def _captured_array(self, array: Value) -> KernelArray:
        variable = self.context.variable(array)
        lengths = tuple(self.if_moderate(array, length) for length in self._lengths(array))
        view = KernelArray(self._storage(array), lengths, shared=True)
        if array not in self.context.moderate:
            self.large.add(view.storage.buffer)
        if not array.array.strided:
            return view
        strides = tuple(self._per_axis("stride", array, axis) for axis in range(len(lengths)))
        offset = self.parameters.scalar("offset", variable, name=f"{array.name}_offset")
        return replace(view, strides=strides, offset=offset)

    def _storage(self, array: Value) -> ElementStorage:
        memory, element = self.context.aliases.underlying(array), array.array.element
        if memory not in self.storages:
            packed = element.bits < 32 and not self.context.features.narrow_buffers
            kind, seen_as = (Packed, U32) if packed else (ElementStorage, element)
            variable = self.context.variable(array)
            buffer = self.parameters.buffer("array", variable, element=seen_as, name=array.name)
            self.storages[memory] = kind(buffer, element)
        return self.storages[memory]

    def rewrite(self, op: Op) -> Sequence[Value]:
        operands = self.map(op.operands)
        match op:
            case Apply(primitive=ops.stop_gradient) | nodes.Lockstep():
                return operands
            case Apply() | nodes.If() | nodes.Loop(descending=False):
                return self.copy(op)
            case nodes.Loop():
                limit, *inits = operands
                return build.loop(
                    limit, inits, lambda k, *rest: self.inline(op.body, (limit - 1 - k, *rest))
                )
            case nodes.Access():
                return self._access(op)
            case nodes.Index():
                return [self._index(op, *operands)]
            case nodes.Check():
                self._require(operands[0], sites.site_of(op), operands[1:])
            case nodes.Print():
                self._print(op)
            case nodes.Dim():
                return [self.views[op.operands[0]].lengths[op.axis]]
            case ThreadIndex():
                return [self.index]
            case Barrier():
                emit(op.fresh((), ()))
            case SharedAlloc():
                (array,) = emit(op.fresh(operands, ())).results
                storage = ElementStorage(array, array.array.element)
                self.views[op.result] = KernelArray(storage, operands, shared=False)
            case nodes.Alloc():
                self.views[op.result] = self._local_array(op)
            case nodes.Reshape():
                self.views[op.result] = replace(self.views[op.operands[0]], lengths=operands[1:])
            case nodes.Retype():
                self.views[op.result] = self.views[op.operands[0]]
            case _:
                return self._history(op)
        return op.results

    def _index(self, op: nodes.Index, position: Value, length: Value) -> Value:
        """One unsigned comparison lets the usual index through."""

        def from_the_end() -> list[Value]:
            self._require(
                (position < 0) & (position >= -length), sites.site_of(op), (position, length)
            )
            return [position + length]

        usual = build.cast(position, U64) < build.cast(length, U64)
        return build.if_(usual, lambda: [position], from_the_end)[0]

    def _access(self, op: nodes.Access) -> Sequence[Value]:
        view = self.views[op.array]
        if self.context.aliases.underlying(op.array) in self.stacks:
            self._require(self[op.indices[0]] < self._stack_rows(), _FULL_STACK, ())
        storage, index = view.storage, view.flat(self.map(op.indices))
        if isinstance(op, AtomicTake) and view.shared:
            return emit(AtomicTake(operands=(storage.buffer, index), results=(Value(F32),))).results
        if not isinstance(op, nodes.Write):
            found = storage.load(index)
            if isinstance(op, AtomicTake):
                storage.store(index, build.zero(F32))
            return [found]
        if isinstance(op, nodes.Store):
            storage.store(index, self[op.value])
        elif isinstance(op, AtomicClaim):
            operands = storage.buffer, index, build.zero(U32), self[op.value]
            emit(CompareExchange(operands=operands, results=(Value(U32), Value(BOOL))))
        elif op in self.cached:
            emit(CachedAdd(operands=(storage.buffer, index, self[op.value])))
        elif view.shared and op in self.atomics:
            storage.add_atomically(index, self[op.value], self.atomics[op])
        else:
            storage.store(index, self[op.value] + storage.load(index))
        return ()

    def _local_array(self, op: nodes.Alloc) -> KernelArray:
        element, lengths = op.result.array.element, self.map(op.operands)
        if is_private(op):
            self.privates.append(
                Value(Array(element, (max(_literal_size(op), 1),)), op.result.name)
            )
            storage = ElementStorage(self.privates[-1], element)
        else:
            place = self.spilled.index(op)
            start = self.parameters.scalar("local", place, name=f"{op.result.name}_start")
            buffer = self.parameters.buffer("locals")
            storage = Interleaved(buffer, element, start + self.index, self.threads)
        if op.zeroed:
            room = (self._stack_rows(), *lengths[1:]) if op.result in self.stacks else lengths
            build.for_(build.product(room), (), lambda k: storage.store(k, build.zero(element)))
        return KernelArray(storage, lengths, shared=False)

    def _stack_rows(self) -> Value:
        return self.parameters.scalar("stack_rows")

    def _history(self, op: Op) -> Sequence[Value]:
        budget = self.parameters.scalar("history_budget")
        if isinstance(op, nodes.HistoryBudget):
            return [budget]
        top = self._top()
        if isinstance(op, nodes.HistoryUsed):
            own = top // self.threads * words.WORD_BYTES
            return [own + self.parameters.scalar("history_used") if self.serial else own]
        assert isinstance(op, nodes.Push | nodes.Pop), f"{type(op).__name__} reached a kernel"
        size = sum(words.width(field.scalar) for field in op.operands + op.results)
        if isinstance(op, nodes.Pop):
            self._set_top(bottom := top - size * self.threads)
            return [field.load(build.i64(0)) for field in self._record(bottom, op.results)]
        room = bounded(self.parameters.scalar("tape_room"), 0, SCRATCH_WORDS)
        details = [self.parameters.scalar("tape_number"), room, budget]
        end = bounded(ops.maximum(room + (1 - size), 0) * self.threads, 0, SCRATCH_WORDS)
        self._require(top < end, _FULL_TAPE, details)
        for field, value in zip(self._record(top, op.operands), op.operands, strict=True):
            field.store(build.i64(0), self[value])
        self._set_top(top + size * self.threads)
        return ()

    def _top(self) -> Value:
        return bounded(build.cast(build.load(self.top, [0]), I64), 0, SCRATCH_WORDS + MOST_THREADS)

    def _set_top(self, address: Value) -> None:
        build.store(self.top, [0], build.cast(address, I32))

    def _record(self, bottom: Value, fields: Sequence[Value]) -> list[Interleaved]:
        tape, places = self.parameters.buffer("tape"), []
        for field in fields:
            places.append(Interleaved(tape, field.scalar, bottom, self.threads))
            bottom += words.width(field.scalar) * self.threads
        return places

    def _require(self, condition: Value, site: sites.Site, details: Sequence[Value]) -> None:
        def fail() -> None:
            shown = [build.cast(words.to_bits(detail), U64) for detail in details]
            padding = [build.zero(U64)] * (self.details - len(shown))
            self._abort(const(U32, self.context.site_number(site)), *shown, *padding)

        build.if_(~condition, fail)

    def _abort(self, *report: Value) -> None:
        emit(Abort(operands=report))

    def report(self, site: Value, *details: Value) -> None:
        """The kernel's `on_abort`."""

        def record() -> None:
            build.store(self.state, [words.SITE], site)
            for k, detail in enumerate(details):
                words.write(self.state, words.DETAILS + words.CELL_WORDS * k, detail)

        build.if_(ops.eq(_fetch_add(self.state, words.FAILED, 1), 0), record)

    def _print(self, op: nodes.Print) -> None:
        log = self.parameters.buffer("log")

        def record(start: Value) -> None:
            build.store(log, [start + 1], self.context.site_number(sites.site_of(op)))
            for k, value in enumerate(self.map(op.operands)):
                words.write(log, start + (2 + words.CELL_WORDS * k), value)

        def append() -> None:
            start = build.cast(_fetch_add(log, 0, 1 + words.CELL_WORDS * len(op.operands)), I64)
            build.if_(start < words.LOG_WORDS, lambda: record(start))

        # Counting on past the end shows the host that records were lost; stopping avoids a wrap.
        build.if_(build.load(log, [0]) < 2 * words.LOG_WORDS, append)


def _fetch_add(buffer: Value, address: int, count: int) -> Value:
    """Advance a counter that all threads share, and give its value before."""
    operands = (buffer, build.i64(address), const(U32, count))
    return emit(AtomicAdd(operands=operands, results=(Value(U32),))).result
