"""Structural hashing: stretches of code that differ only in literals, captures and lines."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import fields

from unspool.ir.core import Op, Value
from unspool.ir.traverse import definitions

_NOT_ATTRIBUTES = {field.name for field in fields(Op)}


class Chunk:
    """Consecutive operations. Those with equal keys compute the same from their `inputs`."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self.ops = ops
        self.results = [result for op in ops for result in op.results]
        self.inputs: list[Value] = []  # One for each use of a literal or a capture.
        self._numbers = {value: number for number, value in enumerate(definitions(ops))}
        self.key = tuple(map(self._key, ops))

    def _key(self, op: Op) -> Hashable:
        attributes = (getattr(op, f.name) for f in fields(op) if f.name not in _NOT_ATTRIBUTES)
        operands = self._uses(op.operands)
        blocks = [
            (_types(block.params), tuple(map(self._key, block.ops)), self._uses(block.yields))
            for block in op.blocks
        ]
        return type(op).__name__, tuple(attributes), operands, tuple(blocks), _types(op.results)

    def _uses(self, values: Sequence[Value]) -> Hashable:
        self.inputs += [value for value in values if value not in self._numbers]
        return tuple(self._numbers.get(value, value.type) for value in values)


def _types(values: Sequence[Value]) -> Hashable:
    return tuple(value.type for value in values)
