"""Which array a handle is at run time, as an integer that follows it through branches and loops.

for t in range(steps):
    parallel(n) i: new[i] = old[i - 1]     conflicts if the tags of `new` and `old` are equal
    old = new
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from unspool.analysis.aliases import Aliases
from unspool.ir import build, nodes, ops
from unspool.ir.core import Block, Function, Op, Value
from unspool.ir.traverse import definitions
from unspool.ir.types import I64

_UNKNOWN = build.i64(0)


class Identities:
    """`function` carries the tags, and keeps all the values of the one that is given."""

    def __init__(self, function: Function) -> None:
        self._aliases = Aliases(function)
        self._tags: dict[Value, Value] = {}
        self.function = replace(function, body=self._tagged(function.body))

    def are_same(self, a: Value, b: Value) -> Value:
        """Emit a test that holds only if they are one array."""
        first, second = self._tag(a), self._tag(b)
        return ops.eq(first, second) & ops.ne(first, _UNKNOWN)

    def _tag(self, handle: Value) -> Value:
        handle = self._aliases.underlying(handle)
        return self._tags.setdefault(handle, build.i64(len(self._tags) + 1))

    def _variables(self, handles: Sequence[Value]) -> list[Value]:
        self._tags.update({handle: Value(I64) for handle in handles})
        return [self._tags[handle] for handle in handles]

    def _tagged(self, block: Block) -> Block:
        return replace(block, ops=tuple(map(self._tagged_op, block.ops)))

    def _tagged_op(self, op: Op) -> Op:
        if isinstance(op, nodes.Parallel) or not op.blocks:
            return op
        if not isinstance(op, nodes.If | nodes.Loop):
            return replace(op, blocks=tuple(map(self._tagged, op.blocks)))
        places = [place for place, result in enumerate(op.results) if result.is_array]
        results = (*op.results, *self._variables([op.results[place] for place in places]))
        inits, params, renewed = list[Value](), list[Value](), set[Value]()
        if isinstance(op, nodes.Loop):
            inits = [self._tag(op.operands[place]) for place in places]
            params = self._variables([op.body.params[place] for place in places])
            renewed = set(definitions([op]))  # Another trip makes another array in the same place.

        def extended(block: Block) -> Block:
            block, ends = self._tagged(block), [block.yields[place] for place in places]
            tags = [_UNKNOWN if renewed & self._aliases.roots(v) else self._tag(v) for v in ends]
            return Block((*block.params, *params), block.ops, (*block.yields, *tags))

        blocks = tuple(map(extended, op.blocks))
        return replace(op, operands=(*op.operands, *inits), results=results, blocks=blocks)
