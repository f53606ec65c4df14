"""Array operations on stacks of matrices, with a body in the language and a call of LAPACK.

They give values only. The derivatives of a factorisation are those of the functions under `ruled`,
which hold inside a parallel loop too, where an operation has become its body.

A body is traced when a back end first needs it, so a cached program does not pay for it.
"""

from __future__ import annotations

import functools
import inspect
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from unspool.frontend.library.array_ops import as_window
from unspool.frontend.library.broadcasting import as_array
from unspool.frontend.library.operands import as_literal
from unspool.frontend.library.registry import implements
from unspool.frontend.symbolic.complexes import pairs_view
from unspool.frontend.symbolic.context import Context
from unspool.frontend.symbolic.values import ArrayValue, Number, Object
from unspool.frontend.trace import trace
from unspool.ir import build, nodes, ops
from unspool.ir.array_ops import ArrayOperation, Window
from unspool.ir.array_ops.operation import Derivatives, Windows
from unspool.ir.array_ops.windows import ComplexWindow
from unspool.ir.build import Values
from unspool.ir.core import Apply, Block, Op, Value, const
from unspool.ir.traverse import Rewriter
from unspool.ir.types import BOOL, Array, Scalar, scalar_of
from unspool.language import parallel
from unspool.pairs import from_pairs
from unspool.structure import Leaf, Static, Structure

Shapes = Sequence[tuple[Scalar, Values]]
Loop = Callable[..., Any]  # `range` or `parallel`.

_LONG = 1000  # An example of a length, which no trace compiles in.
# On a GPU, a matrix gets a thread, a group of threads, or a launch for each step.
_MANY_MATRICES, _LEAST_FOR_A_GROUP, _MOST_FOR_A_GROUP = 2**13, 8, 384


@dataclass(frozen=True)
class MatrixOperation(ArrayOperation):
    """Its first input is a stack of matrices, and all its windows have that stack's leading axes.

    Its settings are bools. If it `is_complex`, so are all its inputs of floats. In the IR their
    windows have a last axis for the two parts, and a subclass sees them as `ComplexWindow`s.
    """

    is_complex: bool = field(default=False, kw_only=True)
    by_groups: bool = field(default=False, kw_only=True, repr=False)
    has_nest: ClassVar[bool] = True

    # From this size a matrix is worth a call of LAPACK, or a launch for each step on a GPU.
    large: ClassVar[int] = 32
    # Whether the body's results can differ from LAPACK's by more than rounding, as in their signs.
    is_ambiguous: ClassVar[bool] = False

    @abstractmethod
    def results(self, *inputs: Window) -> Shapes:
        """The type and the shape of each output, for one matrix."""

    @property
    @abstractmethod
    def loops(self) -> Callable[..., None]:
        """The body, in the language. It takes one of each input and output, and then by name the
        settings and `each`, the `Loop` for independent iterations.

        It works element by element, makes no array, and has no negative index.
        """

    def library(self, *windows: Window) -> None:
        """Emit the calls of LAPACK for one of each input and output."""
        inline(self.loops, windows, range, **self.settings)

    @property
    def settings(self) -> dict[str, bool]:
        return {
            name: flag
            for name, flag in vars(self).items()
            if name not in ("is_complex", "by_groups")
        }

    def stacked_results(self, inputs: Windows) -> Shapes:
        stacks = self._stacks(inputs)
        batch = stacks[0].shape[:-2]
        one = _members(stacks, [build.i64(0)] * len(batch))
        return [(element, batch + shape) for element, shape in self.results(*one)]

    def shapes(self, inputs: Windows) -> Shapes:
        parts = (build.i64(2),)
        return [(e.part, shape + parts * e.is_complex) for e, shape in self.stacked_results(inputs)]

    def _stacks(self, inputs: Windows, outputs: Windows = ()) -> list[Window]:
        marks = [self.is_complex and window.element.is_float for window in inputs]
        marks += [e.is_complex for e, _ in self.stacked_results(inputs)] if outputs else []
        pairs = zip([*inputs, *outputs], marks, strict=True)
        return [ComplexWindow.of_reals(window) if mark else window for window, mark in pairs]

    def numpy(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        paired = [self.is_complex and x.dtype.kind == "f" for x in inputs]
        stacks = [from_pairs(x.copy()) if p else x for x, p in zip(inputs, paired, strict=True)]
        results = self.by_python(*stacks)
        return [np.stack((y.real, y.imag), -1) if y.dtype.kind == "c" else y for y in results]

    def by_python(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        batch = inputs[0].shape[:-2]
        like = [_like(array.dtype, array.shape[len(batch) :]) for array in inputs]
        outputs = [
            np.zeros([*batch, *(int(getattr(n, "value", 0)) for n in shape)], element.dtype)
            for element, shape in self.results(*like)
        ]
        for place in np.ndindex(batch):
            self.loops(*(x[place] for x in (*inputs, *outputs)), each=range, **self.settings)
        return outputs

    def body(self, inputs: Windows, outputs: Windows, in_kernel: bool) -> None:
        def one(each: Loop, *place: Value) -> None:
            inline(self.loops, _members(windows, place), each, **self.settings)

        windows = self._stacks(inputs, outputs)
        batch, serial = windows[0].shape[:-2], functools.partial(one, range)
        if in_kernel:
            build.each(batch, serial, in_kernel)
        elif batch:
            build.parallel(batch, serial)  # Never unrolled: the body is long.
        else:
            build.if_(self._is_large(windows), lambda: one(parallel), serial)

    def on_gpu(self, inputs: Windows, outputs: Windows) -> None:
        windows = self._stacks(inputs, outputs)
        batch, side = windows[0].shape[:-2], ops.minimum(*windows[0].shape[-2:])
        if batch:
            few = (build.product(batch) < _MANY_MATRICES) & (side >= _LEAST_FOR_A_GROUP)
            suits = few | self._is_large(windows)
            otherwise = functools.partial(self.body, inputs, outputs, False)
        else:
            suits = ops.maximum(*windows[0].shape[-2:]) <= _MOST_FOR_A_GROUP
            otherwise = functools.partial(inline, self.loops, windows, parallel, **self.settings)
        build.if_(suits, lambda: replace(self, by_groups=True).emit(inputs, outputs), otherwise)

    def nest(self, inputs: Windows, outputs: Windows) -> None:
        windows = self._stacks(inputs, outputs)
        batch = windows[0].shape[:-2]

        def one(_: Value, *place: Value) -> None:
            inline(self.loops, _members(windows, place), parallel, **self.settings)

        build.parallel([build.i64(1), *batch], one)

    def with_libraries(self, inputs: Windows, outputs: Windows) -> None:
        windows = self._stacks(inputs, outputs)
        batch = windows[0].shape[:-2]

        def in_turn() -> None:
            build.each(batch, lambda *at: self.library(*_members(windows, at)), in_kernel=True)

        if batch and not self.is_ambiguous:
            build.if_(self._is_large(windows), in_turn, lambda: self.body(inputs, outputs, False))
        else:
            in_turn()

    def _is_large(self, inputs: Windows) -> Value:
        return ops.minimum(*inputs[0].shape[-2:]) >= self.large

    def forward(
        self, inputs: Windows, outputs: Windows, tangents: Derivatives, into: Derivatives
    ) -> None:
        raise AssertionError(f"{self} is differentiated outside a rule")

    transpose = forward  # type: ignore[assignment]


def _like(dtype: np.dtype[Any], shape: Sequence[int]) -> Window:
    return Window.of(Value(Array(scalar_of(dtype), tuple(shape))), [*map(build.i64, shape)])


def _members(windows: Windows, place: Sequence[Value]) -> list[Window]:
    """The part of each window at these indices of its leading axes."""
    count, zero = len(place), build.i64(0)
    return [
        replace(
            w,
            shape=w.shape[count:],
            origin=tuple(w.locate([*place, *[zero] * (len(w.shape) - count)])),
            steps=w.steps[count:],
        )
        for w in windows
    ]


def transposed(matrix: Window) -> Window:
    return replace(matrix, shape=matrix.shape[::-1], steps=matrix.steps[::-1])


def leading(matrix: Window) -> Value:
    """The leading dimension of a matrix whose rows follow each other."""
    return ops.maximum(matrix.shape[-1], 1)


def evaluate(kind: type[MatrixOperation], *inputs: Any, **settings: bool) -> Any:
    """The outputs of an operation. Unless a rule covers them, the inputs must be `constant`."""
    return kind(**settings).by_python(*inputs)


@implements(evaluate)
def _evaluate(cx: Context, kind: Any, *inputs: Object, **settings: Object) -> Object:
    flags = {name: bool(as_literal(cx, flag, f"`{name}`")) for name, flag in settings.items()}
    arrays = [as_array(cx, array) for array in inputs]

    def window(array: ArrayValue) -> Window:
        return as_window(cx, pairs_view(cx.force(array)) if array.element.is_complex else array)

    operation = kind(**flags, is_complex=arrays[0].element.is_complex)
    windows = list(map(window, arrays))
    outputs = tuple(cx.allocate(*result) for result in operation.stacked_results(windows))
    operation.emit(windows, list(map(window, outputs)))
    return outputs


def inline(source: Callable[..., None], windows: Windows, each: Loop, **settings: bool) -> None:
    """Emit a function that is written as `MatrixOperation.loops` is."""
    types = tuple(Array(w.element, (None,) * len(w.shape)) for w in windows)
    body = _traced(source, types, each, tuple(settings.items()))
    given = {param: window.reals for param, window in zip(body.params, windows, strict=True)}
    _BodyInliner(given).inline(body, body.params)


@functools.cache
def _traced(
    source: Callable[..., None],
    types: Sequence[Array],
    each: Loop,
    settings: Sequence[tuple[str, bool]],
) -> Block:
    names = inspect.signature(source).parameters
    given: dict[str, Structure] = dict(zip(names, map(Leaf, types), strict=False))
    given |= {name: Static(Number(const(BOOL, flag), weak=True)) for name, flag in settings}
    given["each"] = Static(each)
    shapes = [(_LONG,) * type.rank for type in types]
    return trace(source, given, shapes, types[0].element.part).function.body


class _BodyInliner(Rewriter):
    """Puts windows in the place of array parameters, and the user's line in that of the library's.

    A body is trusted and never differentiated, so its checks and the marks of ties are left out.
    """

    def __init__(self, windows: Mapping[Value, Window]) -> None:
        super().__init__()
        self.windows = windows

    def run(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self.bind(op.results, self.rewrite(replace(op, location=Op().location)))

    def rewrite(self, op: Op) -> Sequence[Value]:
        match op:
            case nodes.Dim():
                return [self.windows[self[op.operands[0]]].shape[op.axis]]
            case nodes.Load():
                return [self.windows[self[op.array]].load(self.map(op.indices))]
            case nodes.Write():
                window, at, value = self.windows[self[op.array]], self.map(op.indices), op.value
                adds = isinstance(op, nodes.AddTo)
                window.store(at, window.load(at) + self[value] if adds else self[value])
                return ()
            case nodes.Index() | Apply(primitive=ops.split_tie):
                return self.map(op.operands[:1])
            case nodes.Check():
                return ()
            case nodes.Call():
                return self.inline(op.callee.body, self.map(op.operands))
            case nodes.Parallel():
                return self.copy(replace(op, unproven=False))
        return self.copy(op)


def copy_matrix(source: Any, target: Any, each: Loop) -> None:
    """`target[...] = source`, element by element as `MatrixOperation.loops` must."""
    for i in each(len(target)):
        for j in range(target.shape[1]):
            target[i, j] = source[i, j]


def set_identity(target: Any, each: Loop) -> None:
    for i in each(len(target)):
        for j in range(target.shape[1]):
            target[i, j] = i == j
