"""Compiles the host's steps of a manifest to native code, which records batches of commands.

Each variable owns one reference to its block: an array until the manifest releases it, and a cell
until the end of its own block of steps.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from unspool import maths
from unspool.backends.cpu.records import WORD
from unspool.backends.gpu.driver import runtime
from unspool.backends.gpu.driver.launches import LaunchWriter, Step
from unspool.backends.gpu.driver.records import HostRun, PoolBlock, Request
from unspool.backends.gpu.driver.runtime import ask, checked
from unspool.backends.gpu.driver.variables import (
    Description,
    Held,
    HostArray,
    HostScalar,
    flatten,
    from_word,
    in_cell,
    number,
    number_in,
    to_word,
    unflatten,
    width,
)
from unspool.backends.gpu.words import WORD_BYTES
from unspool.backends.llvm import flow, loader
from unspool.backends.llvm.code import Module
from unspool.backends.llvm.instructions import Symbol, below, convert, load, maximum, minimum, store
from unspool.backends.llvm.lowering import Lowering
from unspool.backends.llvm.values import NULL, PTR, Reg, i64, literal, select
from unspool.ir import build, nodes
from unspool.ir.core import PRIMITIVES, Block
from unspool.ir.types import I64, Scalar, scalar_of

_ENTRY = Symbol("unspool_gpu_host", PTR, (PTR,))
_NEVER_RELEASED = 2**62


def compile_host(manifest: Mapping[str, Any]) -> bytes:
    """Object code, which holds no address of this process."""
    module = Module()
    with _ENTRY.define(module) as (address,):
        _HostWriter(manifest, HostRun(address)).write()
        flow.return_(address)
    return runtime.object_code(module, level=0)  # No call could win back the optimiser's time.


class HostProgram:
    """`run` takes the address of a `HostRun`. It keeps the GIL, and raises what its requests do."""

    def __init__(self, code: bytes) -> None:
        self._table = loader.load([code], runtime.routines()[0], [_ENTRY.name])
        self.run = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(self._table[_ENTRY.name])


class _HostArithmetic(Lowering):
    def fail(self, op: nodes.Check | nodes.Index, details: Sequence[Reg]) -> None:
        raise AssertionError("a primitive has no checks")

    def apply(self, name: str, operands: Sequence[Reg], to: Scalar) -> Reg:
        block = _expansion(name, tuple(operand.scalar for operand in operands), to)
        self.bind(block.params, operands)
        return self.block(block)[0]


@functools.cache
def _expansion(name: str, types: tuple[Scalar, ...], to: Scalar) -> Block:
    applied = build.function(name, types, lambda *operands: [PRIMITIVES[name](*operands, to=to)])
    return maths.expand(applied).body


def _constant(type: str, value: str) -> HostScalar:
    scalar = scalar_of(type)
    parsed = value == "True" if scalar.kind == "b" else (float if scalar.is_float else int)(value)
    return number(literal(scalar, parsed))


def _words_at(address: Reg) -> Iterator[Reg]:
    return (load(I64, address + offset) for offset in itertools.count(0, WORD))


def _store_words(address: Reg, words: Iterable[Reg]) -> None:
    for k, word in enumerate(words):
        store(address + WORD * k, word)


class _HostWriter:
    def __init__(self, manifest: Mapping[str, Any], run: HostRun) -> None:
        self.manifest, self.run = manifest, run
        self.described: Mapping[str, Description] = manifest["variables"]
        self.kernels = {name: place for place, name in enumerate(manifest["kernels"])}
        self.variables: dict[str, Held] = {
            name: _constant(**fields) for name, fields in manifest["constants"].items()
        }

    def write(self) -> None:
        run, host = self.run, self.manifest["host"]
        runtime.start(run.address)
        if self.manifest["checkpointed"] and self.manifest["serial_tape"]:  # It is one buffer.
            run.memory = minimum(run.memory, run.tape_words * (WORD_BYTES // 2))
        checked(runtime.zero(run.address, run.state, self.manifest["first_cell"] * WORD_BYTES))
        self.bind(host["params"], _words_at(run.frame))
        for place, name in enumerate(host["params"]):
            if isinstance(array := self.variables[name], HostArray):
                block = PoolBlock(run.arguments)[place]
                block.memory, block.references = convert(array.block, I64), _NEVER_RELEASED
                self.variables[name] = replace(array, block=block.address)
        _store_words(run.frame, self.block(host, self.manifest["results"]))

    def bind(self, names: Sequence[str], words: Iterable[Reg]) -> None:
        source = iter(words)
        self.variables.update({name: unflatten(source, self.described[name]) for name in names})

    def handed_on(self, names: Sequence[str], forms: Iterable[Description]) -> list[Reg]:
        """The words of these variables, with a new reference to each."""
        held = [self.retained(self.variables[name]) for name in names]
        return [word for pair in zip(held, forms, strict=True) for word in flatten(*pair)]

    def forms(self, names: Sequence[str]) -> list[Description]:
        return [self.described[name] for name in names]

    def retained(self, held: Held) -> Held:
        if held.block is not NULL:
            runtime.retain(self.run.address, held.block)
        return held

    def release(self, names: Iterable[str]) -> None:
        for name in names:
            if (block := self.variables[name].block) is not NULL:
                runtime.release(self.run.address, block)

    def block(self, block: Step, forms: Sequence[Description]) -> list[Reg]:
        """Write a block whose parameters are bound, and give the words of its yields."""
        for step in block["steps"]:
            self.step(step)
            self.release(step.get("release", ()))
        words = self.handed_on(block["yields"], forms)
        own = [*block["params"], *(name for step in block["steps"] for name in step["results"])]
        self.release(name for name in own if isinstance(self.variables[name], HostScalar))
        self.release(block.get("release", ()))
        return words

    def step(self, step: Step) -> None:
        match step["op"]:
            case "if":
                self.if_(step)
            case "loop":
                self.loop(step)
            case "push" | "pop":
                self.keep_history(step)
            case "parallel" | "serial":
                signatures = self.manifest["kernels"]
                writer = LaunchWriter(self.run, signatures, self.kernels, self.variables, step)
                (writer.serial if step["op"] == "serial" else writer.parallel)()
                for name, cell in zip(step["results"], writer.results, strict=True):
                    self.variables[name] = in_cell(cell, self.described[name])
            case _:
                operands = [self.variables[name] for name in step.get("operands", ())]
                self.variables.update(zip(step["results"], self.plain(step, operands), strict=True))

    def plain(self, step: Step, operands: Sequence[Held]) -> Sequence[Held]:
        run = self.run
        numbers = [held.value for held in operands if isinstance(held, HostScalar)]
        match step["op"], operands:
            case "apply", _:
                to = scalar_of(step["type"])
                return [number(_HostArithmetic().apply(step["primitive"], numbers, to))]
            case "length", [HostArray(lengths=lengths)]:
                return [number(lengths[step["axis"]])]
            case "alloc", _:
                size = runtime.times(runtime.count(numbers), scalar_of(step["type"]).bytes)
                flags = runtime.ZEROED * step["zeroed"] + runtime.HISTORY * step["history"]
                return [_array(checked(runtime.allocate(run.address, size, flags)), numbers)]
            case "reshape", [array, *_]:
                return [_array(self.retained(array).block, numbers)]
            case "move", _:
                return list(map(self.retained, operands))
            case "fetch", [HostScalar() as held]:
                return [number(self.fetched(held))]
            case "check", _:
                with flow.when(~numbers[0], rare=True):
                    self.report(step, numbers[1:])
            case "index", _:
                position, length = numbers
                wrapped = select(position < 0, position + length, position)
                with flow.when(~below(wrapped, length), rare=True):
                    self.report(step, numbers)
                return [number(wrapped)]
            case "print", _:
                self.report(step, numbers)
            case "callback", _:
                arrays = zip(operands[1:], self.forms(step["operands"][1:]), strict=True)
                self.report(step, [*numbers, *(word for pair in arrays for word in flatten(*pair))])
            case "history_used", _:
                run.reply = 0
                with flow.when(run.serial_tape.ne(0)):
                    ask(run, Request.TAPE_HEIGHT)
                return [number(run.history + run.reply * WORD_BYTES)]
            case "history_budget", _:
                return [number(run.memory)]
            case unknown, _:
                raise ValueError(f"the manifest has an unknown step {unknown!r}")
        return ()

    def fetched(self, held: HostScalar) -> Reg:
        def from_cell() -> list[Reg]:
            cell = PoolBlock(checked(runtime.fetch(self.run.address, held.block)))
            return [from_word(cell.value, held.value.scalar)]

        return flow.if_(held.block.ne(0), from_cell, lambda: [held.value])[0]

    def report(self, step: Step, details: Sequence[Reg]) -> None:
        ask(self.run, Request.SITE, step["site"], *map(to_word, details))

    def if_(self, step: Step) -> None:
        forms = self.forms(step["results"])
        arms = (functools.partial(self.block, step[arm], forms) for arm in ("then", "else"))
        then, otherwise = arms
        condition = number_in(self.variables[step["operands"][0]])
        self.bind(step["results"], flow.if_(condition, then, otherwise))

    def loop(self, step: Step) -> None:
        body, limit = step["body"], number_in(self.variables[step["operands"][0]])
        counter, *carried = body["params"]
        forms = self.forms(carried)
        state = list(map(flow.variable, (i64(0), *self.handed_on(step["operands"][1:], forms))))
        with flow.when(limit > 0), flow.loop() as leave_if:
            checked(runtime.poll(self.run.address))
            done, *words = [variable.get() for variable in state]
            self.variables[counter] = number(limit - 1 - done if step["descending"] else done)
            self.bind(carried, words)
            _, stop, *words = self.block(body, [{"type": "bool"}, *forms])
            for variable, word in zip(state, (done + 1, *words), strict=True):
                variable.set(word)
            leave_if(stop.ne(0) | (done + 1).eq(limit))
        self.bind(step["results"], [i64(0), *(variable.get() for variable in state)])

    def keep_history(self, step: Step) -> None:
        run, names = self.run, step.get("operands") or step["results"]
        forms = self.forms(names)
        size = sum(map(width, forms))
        if step["op"] == "push":
            place = checked(runtime.push(run.address, size, step["bytes"]))
            _store_words(place, self.handed_on(names, forms))
        else:
            run.history -= step["bytes"]
            run.stack_top = place = run.stack_top - WORD * size
            self.bind(names, _words_at(place))


def _array(block: Reg, lengths: Sequence[Reg]) -> HostArray:
    return HostArray(block, [maximum(length, 0) for length in lengths])
