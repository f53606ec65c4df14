"""IR as text. Equal programs print alike, so the text also serves as a cache key."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import fields

from unspool.ir import nodes
from unspool.ir.core import Apply, Block, Const, Function, Op, Value
from unspool.ir.traverse import callees

_SHARED_FIELDS = {field.name for field in fields(Op)}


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
        if isinstance(content, nodes.Callee):
            return f"@{content.name}.{self.number(content)}"
        if isinstance(content, nodes.Failure):
            return f"{content.kind.__name__}({content.message!r})"
        return repr(content)

    def title(self, op: Op) -> str:
        if isinstance(op, Apply):
            return op.primitive.name
        attributes = ", ".join(
            f"{field.name}={self.attribute(getattr(op, field.name))}"
            for field in fields(op)
            if field.name not in _SHARED_FIELDS and getattr(op, field.name) != field.default
        )
        return type(op).__name__.lower() + (f"[{attributes}]" if attributes else "")

    def block(self, block: Block, indent: str) -> Iterator[str]:
        yield f"{indent}({self.defined(block.params)}) {{"
        for op in block.ops:
            results = f"{self.defined(op.results)} = " if op.results else ""
            yield f"{indent}  {results}{self.title(op)} {self.used(op.operands)}".rstrip()
            for inner in op.blocks:
                yield from self.block(inner, indent + "  ")
        if block.yields:
            yield f"{indent}  yield {self.used(block.yields)}"
        yield f"{indent}}}"
