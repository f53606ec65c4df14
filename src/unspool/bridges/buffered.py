"""Programs on buffers that their caller owns, as XLA asks, and in destination-passing style."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from unspool.analysis.effects import written_parameters
from unspool.dispatch.stages import Stage, Variant
from unspool.ir import build, nodes, ops
from unspool.ir.core import Function, Value
from unspool.ir.traverse import Rewriter
from unspool.ir.types import F32, F64, I32, I64, U32, U64, Array, Scalar, Type

_MISFIT = nodes.Failure(RuntimeError, "a result has length {}, but {} was foreseen")
_NARROWER = {F64: F32, I64: I32, U64: U32}


@dataclass(frozen=True, eq=False, kw_only=True)
class Buffered(Stage):
    """Takes a dense array of each element type: first the inputs, then the outputs to fill.

    A scalar is an array without axes. Numbers are converted where the element types differ.
    """

    elements: tuple[Scalar, ...]

    @cached_property
    def key(self) -> str:
        return f"{super().key} {self.elements}"

    def build(self, variant: Variant) -> Function:
        function = super().build(variant)
        params, yields = function.body.params, function.body.yields
        written = written_parameters(function)

        def body(*buffers: Value) -> None:
            arguments = [_read(buffers[k], p.type, k in written) for k, p in enumerate(params)]
            results = Rewriter().inline(function.body, arguments)
            for buffer, result in zip(buffers[len(params) :], results, strict=True):
                _fill(buffer, result)

        return replace(function, body=build.block(_buffers(self.elements, params + yields), body))


@dataclass(frozen=True, eq=False, kw_only=True)
class FromBuffers(Stage):
    """Takes its inputs as `Buffered` does, and then the numbers `on_host` once more, as numbers.

    It returns its results, and those that are arrays are dense.
    """

    elements: tuple[Scalar, ...]
    on_host: tuple[int, ...]
    narrows: bool  # Whether the arrays that it returns have at most 32 bits in an element.

    @cached_property
    def key(self) -> str:
        return f"{super().key} from {self.elements} {self.on_host} {self.narrows}"

    def build(self, variant: Variant) -> Function:
        function = super().build(variant)
        params, written = function.body.params, written_parameters(function)

        def body(*given: Value) -> list[Value]:
            numbers = dict(zip(self.on_host, given[len(params) :], strict=True))
            arguments = [
                numbers[k] if k in numbers else _read(given[k], p.type, k in written)
                for k, p in enumerate(params)
            ]
            return list(map(self._returned, Rewriter().inline(function.body, arguments)))

        given = [*_buffers(self.elements, params), *(Value(params[k].type) for k in self.on_host)]
        return replace(function, body=build.block(given, body))

    def _returned(self, result: Value) -> Value:
        if not result.is_array:
            return result
        element = result.array.element
        wanted = _NARROWER.get(element, element) if self.narrows else element
        if wanted is element and not result.array.strided:
            return result
        _fill(dense := build.alloc(wanted, build.shape(result)), result)
        return dense


def _buffers(elements: Sequence[Scalar], values: Sequence[Value]) -> list[Value]:
    shapes = (value.array.shape if value.is_array else () for value in values)
    return [Value(Array(*type)) for type in zip(elements, shapes, strict=True)]


def _read(buffer: Value, type: Type, is_written: bool) -> Value:
    if not isinstance(type, Array):
        return build.cast(build.load(buffer, ()), type)
    if is_written or buffer.array.element is not type.element:
        given, buffer = buffer, build.alloc(type.element, build.shape(buffer))
        _fill(buffer, given)
    return build.retype(buffer, type)


def _fill(buffer: Value, content: Value) -> None:
    def element(*at: Value) -> None:
        number = build.load(content, at) if content.is_array else content
        build.store(buffer, at, build.cast(number, buffer.array.element))

    lengths = build.shape(content) if content.is_array else ()
    for length, room in zip(lengths, build.shape(buffer), strict=True):
        build.check(ops.eq(length, room), _MISFIT, length, room)
    build.each(lengths, element, in_kernel=False)
