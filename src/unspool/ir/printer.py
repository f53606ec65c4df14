"""IR as text. Equal programs print alike, so the text also serves as a cache key."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import fields
from enum import Enum
from functools import cache

from unspool.foreign import PythonCall
from unspool.ir import nodes
from unspool.ir.array_ops import Window, windows_of
from unspool.ir.core import Apply, Block, Const, Function, Op, Value, is_const
from unspool.ir.traverse import callees


@cache
def _own_fields(kind: type[Op]) -> list[tuple[str, object]]:
    """With their defaults."""
    shared = {field.name for field in fields(Op)}
    return [(field.name, field.default) for field in fields(kind) if field.name not in shared]


def show(function: Function) -> str:
    head = f"{'checkpointed ' * function.checkpointed}function {function.name!r} "
    printer = _Printer()
    parts = [head + "\n".join(printer.block(function.body, ""))]
    for callee in callees(function.body.ops):
        head = f"callee {printer.attribute(callee)} "
        parts.append(head + "\n".join(printer.block(callee.body, "")))
    return "\n".join(parts)


class _Printer:
    def __init__(self) -> None:
        self.numbers: dict[object, int] = {}

    def number(self, thing: object) -> int:
        return self.numbers.setdefault(thing, len(self.numbers))

    def value(self, value: Value) -> str:
        if isinstance(value, Const):
            return repr(value)
        return f"%{value.name}.{self.number(value)}" if value.name else f"%{self.number(value)}"

    def used(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.value, values))

    def defined(self, values: Iterable[Value]) -> str:
        return ", ".join(f"{self.value(value)}: {value.type}" for value in values)

    def attribute(self, content: object) -> str:
        if isinstance(content, Value):
            return self.value(content)
        if isinstance(content, nodes.Slot | Block):
            return f"#{self.number(content)}"
        if isinstance(content, PythonCall):
            return f"{'pure ' * content.pure}#{self.number(content)}"
        if isinstance(content, nodes.Callee):
            return f"@{content.name}.{self.number(content)}"
        if isinstance(content, nodes.Failure):
            return f"{content.kind.__name__}({content.message!r})"
        return content.name.lower() if isinstance(content, Enum) else repr(content)

    def title(self, op: Op) -> str:
        if isinstance(op, Apply):
            return op.primitive.name
        if isinstance(op, nodes.ArrayOp):
            return repr(op.operation)
        kind: type = type(op)
        attributes = ", ".join(
            f"{name}={self.attribute(getattr(op, name))}"
            for name, default in _own_fields(kind)
            if getattr(op, name) != default
        )
        return kind.__name__.lower() + (f"[{attributes}]" if attributes else "")

    def operands(self, op: Op) -> str:
        if not isinstance(op, nodes.ArrayOp):
            return self.used(op.operands)
        return " -> ".join(", ".join(map(self.window, windows)) for windows in windows_of(op))

    def window(self, window: Window) -> str:
        """As in `%a[i0, 1:i64 + i1 for i0 < %m, i1 < %n]`."""
        columns = zip(window.origin, *window.steps, strict=True)
        place = ", ".join(self.affine(origin, steps) for origin, *steps in columns)
        grid = ", ".join(f"i{axis} < {self.value(n)}" for axis, n in enumerate(window.shape))
        return f"{self.value(window.array)}[{place} for {grid}]"

    def affine(self, origin: Value, steps: Iterable[Value]) -> str:
        terms = [
            f"i{axis}" if is_const(step, 1) else f"{self.value(step)} * i{axis}"
            for axis, step in enumerate(steps)
            if not is_const(step, 0)
        ]
        return " + ".join(terms if terms and is_const(origin, 0) else [self.value(origin), *terms])

    def block(self, block: Block, indent: str) -> Iterator[str]:
        yield f"{indent}({self.defined(block.params)}) {{"
        for op in block.ops:
            results = f"{self.defined(op.results)} = " if op.results else ""
            yield f"{indent}  {results}{self.title(op)} {self.operands(op)}".rstrip()
            for inner in op.blocks:
                yield from self.block(inner, indent + "  ")
        if block.yields:
            yield f"{indent}  yield {self.used(block.yields)}"
        yield f"{indent}}}"
