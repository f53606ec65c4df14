"""Operations as calls through XLA's foreign function interface."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from unspool.backends.cpu.abi import Argument
from unspool.backends.cpu.executable import CpuExecutable
from unspool.bridges import nans, xla_handler
from unspool.bridges.buffered import Buffered
from unspool.bridges.shapes import Shape
from unspool.bridges.tickets import Task
from unspool.bridges.xla_handler import MESSAGE_BYTES, HandlerSite, Recover, VariantEntry
from unspool.bridges.xla_in_python import Buffers, PythonEntry
from unspool.dispatch import devices
from unspool.dispatch.program import Program
from unspool.dispatch.stages import Variant
from unspool.errors import HistoryOverflow, ListOverflow, WrongAssumption
from unspool.ir.types import element_of, scalar_of


@dataclass(frozen=True, eq=False)
class Constant:
    """An input that is not JAX's. It travels as bytes, so JAX cannot narrow it to 32 bits."""

    array: np.ndarray

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype


def outputs_of(task: Task, shapes: Sequence[Shape]) -> list[jax.ShapeDtypeStruct]:
    return [
        jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(element_of(type).dtype))
        for shape, type in zip(shapes, task.outputs, strict=True)
    ]


def call(
    task: Task, inputs: Sequence[Any], shapes: Sequence[Shape], platform: str
) -> list[jax.Array]:
    outputs, prints = outputs_of(task, shapes), task.operation.stage.prints
    buffers = tuple((np.dtype(v.dtype), tuple(v.shape)) for v in (*inputs, *outputs))
    operands = [
        v.array.reshape(-1).view(np.uint8) if isinstance(v, Constant) else v for v in inputs
    ]
    if platform == "cuda":
        from unspool.bridges import xla_cuda, xla_frames

        constants = {k: v.array for k, v in enumerate(inputs) if isinstance(v, Constant)}
        narrows = jax.dtypes.canonicalize_dtype(np.float64) != np.float64
        runner = xla_cuda.runner_for(task, buffers, constants, narrows)
        return xla_frames.call_in_python(runner, "CUDA", operands, outputs, prints)
    if (key := (task.identity, buffers)) not in _calls:
        _calls[key] = _CustomCall(task, buffers)
        xla_handler.keep_for_good(_calls[key])
    run = jax.ffi.ffi_call(_target(), outputs, has_side_effect=prints)
    return list(run(*operands, site=np.uint64(ctypes.addressof(_calls[key].site))))


@functools.cache
def _target() -> str:
    jax.ffi.register_ffi_target("unspool", jax.ffi.pycapsule(xla_handler.handler()), platform="cpu")
    return "unspool"


class _CustomCall:
    """What the handler needs for one task on buffers of given shapes."""

    def __init__(self, task: Task, buffers: Buffers) -> None:
        self.operation = operation = task.operation
        elements = tuple(scalar_of(dtype) for dtype, _ in buffers)
        stage = Buffered(operation.stage.function, operation.stage.quiet, elements=elements)
        self.program = program = Program(stage, devices.named("cpu"), operation.recipe.memory)
        self.shapes = [shape for _, shape in buffers[len(task.inputs) :]][: len(operation.outputs)]
        self.in_python = PythonEntry(task.run, task.inputs, buffers)
        self.with_nans = PythonEntry(self.after_failure, task.inputs, buffers)
        self.entries: dict[int, tuple[Variant, CpuExecutable, VariantEntry]] = {}
        self.layouts = [_layout(dtype, shape) for dtype, shape in buffers]
        self.arguments = np.zeros((len(buffers), Argument.size), np.uint8)
        for argument, layout in zip(self.arguments, self.layouts, strict=True):
            words = (layout.shape[1], layout[0].ctypes.data, layout[1].ctypes.data)
            for field, word in zip(
                (Argument.rank, Argument.lengths, Argument.strides), words, strict=True
            ):
                argument[field.offset :].view(np.int64)[0] = word
        # Tickets and the journal of callbacks are kept in Python.
        is_native = task is operation and not stage.calls_back
        first = self.entry(program.variant) if is_native else self.in_python.address
        self.site = HandlerSite(
            first, program.memory, self.arguments.ctypes.data, Recover(self.recover)
        )

    def entry(self, variant: Variant) -> int:
        for address, (known, *_) in list(self.entries.items()):
            if known == variant:
                return address
        run = self.program.code(variant).run
        assert isinstance(run, CpuExecutable)
        entry = VariantEntry(run.entry, run.frame_bytes, run.threads, run.server)
        self.entries[ctypes.addressof(entry)] = variant, run, entry
        return ctypes.addressof(entry)

    def recover(self, failed: int, frame: int, message: int) -> int | None:
        try:
            if failed in self.entries:
                variant, run, _ = self.entries[failed]
                error = run.exception(frame)
                if isinstance(error, HistoryOverflow | ListOverflow | WrongAssumption):
                    following = self.entry(self.program.variant_after(error, variant))
                    self.site.entry = self.entry(self.program.variant)
                    return following
            else:
                entry = self.in_python if failed == self.in_python.address else self.with_nans
                error = entry.exception(frame)
        except BaseException as another:  # Nothing may escape from a callback.
            error = another
        hint = ""
        if nans.is_numerical(error):
            if self.operation.recipe.gives_nans:
                return self.with_nans.address
            hint = nans.HINT
        text = f"{type(error).__name__}: {error}{hint}".encode(errors="replace")
        text = text[: MESSAGE_BYTES - 1].decode(errors="ignore").encode() + b"\0"
        ctypes.memmove(message, text, len(text))
        return None

    def after_failure(self, arguments: list[Any]) -> list[Any]:
        own = arguments[: len(self.operation.inputs)]
        return nans.after_failure(self.operation, own, self.shapes)


def _layout(dtype: np.dtype[Any], shape: tuple[int, ...]) -> np.ndarray:
    """A row of lengths and a row of strides."""
    strides = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return np.array([shape, strides], np.int64)


_calls: dict[Any, _CustomCall] = {}  # XLA keeps their addresses in its compiled code.
