"""The interface of an array operation: its shapes, its meaning, and its two derivative rules."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np

from unspool.ir import nodes
from unspool.ir.array_ops.windows import Window, windows_of
from unspool.ir.build import Values
from unspool.ir.core import Value, emit
from unspool.ir.types import Scalar

Windows = Sequence[Window]
Derivatives = Sequence[Window | None]  # None where a derivative is zero, or is not wanted.

ARRAY_OPERATIONS: list[type[ArrayOperation]] = []


class ArrayOperation(ABC):
    """A subclass is one entry of the table: a frozen dataclass, whose fields are its settings.

    It can neither fail nor print: whoever emits it has checked the shapes. Its outputs are new
    arrays, which it fills, unless it `adds` to them. No output shares memory with an input.
    The rules emit host code, in which they may use any array operation.
    """

    outputs: ClassVar[int] = 1
    adds: bool = False
    by_groups: bool = False  # Lowering leaves it to a GPU's back end.
    has_nest: ClassVar[bool] = False  # Whether `on_gpu` may emit it `by_groups`.

    def __init_subclass__(cls) -> None:
        ARRAY_OPERATIONS.append(cls)

    @abstractmethod
    def shapes(self, inputs: Windows) -> Sequence[tuple[Scalar, Values]]:
        """The element type and the lengths of each output."""

    @abstractmethod
    def numpy(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        """What it computes, for the interpreter."""

    @abstractmethod
    def body(self, inputs: Windows, outputs: Windows, in_kernel: bool) -> None:
        """Emit it as loops, which every back end runs and both modes differentiate."""

    @abstractmethod
    def forward(
        self, inputs: Windows, outputs: Windows, tangents: Derivatives, into: Derivatives
    ) -> None:
        """Given the tangents of the inputs, add those of the outputs `into` these windows."""

    @abstractmethod
    def transpose(
        self, inputs: Windows, outputs: Windows, cotangents: Derivatives, into: Derivatives
    ) -> None:
        """Given the cotangents of the outputs, add those of the inputs `into` these windows."""

    def filling(self) -> ArrayOperation:
        """If it `adds`, and storing is faster: the operation to use on an output of zeros."""
        return self

    def with_libraries(self, inputs: Windows, outputs: Windows) -> None:
        """Emit it for the CPU, which can call `routines`. It may use other array operations."""
        self.body(inputs, outputs, in_kernel=False)

    def on_gpu(self, inputs: Windows, outputs: Windows) -> None:
        """Emit it for very many threads, each with little to do. It may use other operations."""
        self.body(inputs, outputs, in_kernel=False)

    def nest(self, inputs: Windows, outputs: Windows) -> None:
        """If it is `by_groups`: emit a parallel loop, with others inside for a group to share."""
        raise NotImplementedError(f"{self} is not for groups of threads")

    def __call__(self, *inputs: Window) -> list[Window]:
        """Emit it, with new arrays for its outputs."""
        outputs = [Window.new(element, shape) for element, shape in self.shapes(inputs)]
        self.emit(inputs, outputs)
        return outputs

    def emit(self, inputs: Windows, outputs: Windows) -> None:
        windows = [*inputs, *outputs]
        operands = (*(w.array for w in windows), *(n for w in windows for n in w.numbers))
        ranks = tuple(len(window.shape) for window in windows)
        emit(nodes.ArrayOp(operation=self, operands=operands, ranks=ranks))


def emit_body(
    op: nodes.ArrayOp, in_kernel: bool, rename: Callable[[Value], Value] = lambda value: value
) -> None:
    op.operation.body(*windows_of(op, rename), in_kernel)
