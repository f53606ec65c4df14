"""From an IR function to object code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import cache
from typing import Any, NamedTuple

from unspool.backends import sites
from unspool.backends.cpu import abi, notes
from unspool.backends.cpu.codegen import outline
from unspool.backends.cpu.codegen.coroutines import emitter_for
from unspool.backends.cpu.codegen.host import result_offsets
from unspool.backends.cpu.codegen.marker import LineMarker
from unspool.backends.cpu.codegen.services import Outlined, Registry, Services
from unspool.backends.cpu.native import calls, system
from unspool.backends.cpu.schedule.choices import Schedules
from unspool.backends.cpu.schedule.facts import FunctionFacts
from unspool.backends.cpu.schedule.flatten import flatten_short_rows
from unspool.backends.cpu.schedule.touched_rows import track_touched_rows
from unspool.backends.cpu.target import Target, thread_count
from unspool.backends.llvm import toolchain
from unspool.backends.llvm.code import Module
from unspool.backends.llvm.emission import ObjectEmitter
from unspool.backends.llvm.loader import target_machine
from unspool.backends.protocol import Artifact
from unspool.ir.core import Function, Value
from unspool.ir.notes import Note

# LLVM's register allocator takes more than linear time, so a function of more lines goes without.
_MOST_LINES_TO_OPTIMIZE = 25_000
_LINES_PER_BATCH = 4000  # Enough to repay a thread and an object of their own.
_RUN_ONCE = {calls.HOST.name, abi.ENTRY.name}


def _facts(function: Function, target: Target) -> FunctionFacts:
    flattened = flatten_short_rows(FunctionFacts(function, target))
    return track_touched_rows(outline.expanded(flattened, target))


def explain(function: Function, target: Target) -> list[Note]:
    return notes.notes(Schedules(_facts(function, target)))


def _write(function: Function, target: Target, registry: Registry, module: Module) -> None:
    """All but the elementary functions that it calls."""
    facts = _facts(function, target)
    with calls.HOST.define(module) as (frame, context):
        emitter = emitter_for(facts.function)
        emitter(Services(context, registry), facts, Schedules(facts)).run(frame)
    with abi.ENTRY.define(module) as (frame,):
        details = frame + result_offsets(function)[-1]
        calls.run(frame, calls.HOST.address, int(function.checkpointed), details)


def lower(function: Function, target: Target) -> Module:
    """The whole of it, as one module."""
    registry, module = Registry(), Module()
    _write(function, target, registry, module)
    for wanted in registry.outlined:
        outline.define(wanted, target, module)
    return module


def export_text(function: Function, target: Target) -> dict[str, str]:
    machine = target_machine(target.triple, target.cpu, target.features)
    modules = {
        f"{function.name}.ll": lower(function, target),
        "unspool_runtime.ll": calls.module(target.triple),
    }
    return {name: str(toolchain.optimized(made.text(), machine)) for name, made in modules.items()}


class _RuntimeObject(NamedTuple):
    code: Future[bytes]
    imports: list[str]  # What it needs from Python.


_runtimes: dict[str, _RuntimeObject] = {}  # The finished ones, by their triple.


def _start_runtime(triple: str, emitter: ObjectEmitter) -> _RuntimeObject:
    module = calls.module(triple)
    imports = [name for name in module.entities if name.startswith("Py")]
    return _RuntimeObject(emitter.start(module.text(), target_machine(triple, level=1)), imports)


def _signature(values: Sequence[Value]) -> list[list[Any]]:
    return [
        [v.array.element.dtype.name, v.array.rank] if v.is_array else [v.scalar.dtype.name, None]
        for v in values
    ]


def _machine(target: Target, level: int) -> Any:
    return target_machine(target.triple, target.cpu, target.features, level)


_shared_machine = cache(_machine)  # Setting one up takes as long as compiling a small function.


def _object(text: str, target: Target, level: int) -> bytes:
    machine = _shared_machine(target, level)
    return bytes(machine.emit_object(toolchain.optimized(text, machine)))


@cache
def _outlined_object(wanted: Outlined, target: Target) -> bytes:
    """It is the same in every program."""
    outline.define(wanted, target, module := Module())
    return _object(module.text(), target, 2)


class _Batches:
    """Hands the functions of a module to LLVM while the rest of it is still being written."""

    def __init__(self, target: Target, emitter: ObjectEmitter) -> None:
        self.target, self.emitter = target, emitter
        self.taken: set[str] = set()
        self.started: list[Future[bytes]] = []

    def offer(self, module: Module) -> None:
        if sum(self._lines_left(module).values()) >= _LINES_PER_BATCH:
            self._start(module)

    def finish(self, module: Module) -> list[bytes]:
        if self.taken:
            self._start(module)
            self.emitter.work()
            return [code.result() for code in self.started]
        return [_object(text, self.target, level) for text, level in self._take(module)]

    def _start(self, module: Module) -> None:
        for text, level in self._take(module):
            self.started.append(self.emitter.start(text, _machine(self.target, level)))

    def _lines_left(self, module: Module) -> dict[str, int]:
        functions = module.functions().items()
        return {name: text.count("\n") for name, text in functions if name not in self.taken}

    def _take(self, module: Module) -> Iterator[tuple[str, int]]:
        """What is left, as the text of a module for each level of optimisation."""
        lines = self._lines_left(module)
        self.taken.update(lines)
        plain = {name for name, count in lines.items() if count > _MOST_LINES_TO_OPTIMIZE}
        plain |= lines.keys() & _RUN_ONCE
        for names, level in ((lines.keys() - plain, 2), (plain, 0)):
            if names:
                yield module.only(names).text(), level


def compile_function(
    function: Function, target: Target, marker: LineMarker | None = None
) -> Artifact:
    """The artifact starts with the runtime, so that a warm start compiles nothing."""
    with ObjectEmitter(thread_count()) as emitter:
        runtime = _runtimes.get(target.triple) or _start_runtime(target.triple, emitter)
        batches = _Batches(target, emitter)
        registry, module = Registry(marker), Module(on_progress=batches.offer)
        _write(function, target, registry, module)
        objects = [_outlined_object(wanted, target) for wanted in registry.outlined]
        objects += batches.finish(module)
        emitter.work()
        objects.insert(0, runtime.code.result())
    _runtimes[target.triple] = runtime
    manifest = {
        "objects": [len(code) for code in objects],
        "imports": runtime.imports,
        "exports": [symbol.name for symbol in (*system.SERVICES, *system.ROUTINES)],
        "params": _signature(function.body.params),
        "results": _signature(function.body.yields),
        "sites": [sites.site_of(op) for op in registry.sites],
    }
    return Artifact(b"".join(objects), manifest)
