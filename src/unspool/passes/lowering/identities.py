"""Which array a handle is at run time, as an integer that follows it through branches and loops.

for t in range(steps):
    parallel(n) i: new[i] = old[i - 1]     conflicts if the tags of `new` and `old` are equal
    old = new

A new array gets a tag above those of all that are alive. One that an iteration makes gets 0.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from unspool.analysis.aliases import Aliases
from unspool.ir import build, nodes, ops
from unspool.ir.build import Values
from unspool.ir.core import Block, Function, Op, Value, at, collect
from unspool.ir.traverse import definitions
from unspool.ir.types import I64

_PRIVATE = build.i64(0)


class Identities:
    """`function` carries the tags, and keeps all the values of the one that is given."""

    def __init__(self, function: Function) -> None:
        self._aliases = Aliases(function)
        self._tags: dict[Value, Value] = {}
        self.function = replace(function, body=self._tagged(function.body, _PRIVATE))

    def tag(self, handle: Value) -> Value:
        return self._tags[self._aliases.underlying(handle)]

    def _variables(self, handles: Sequence[Value]) -> list[Value]:
        self._tags.update({handle: Value(I64) for handle in handles})
        return [self._tags[handle] for handle in handles]

    def _tagged(self, block: Block, highest: Value | None, owner: Op | None = None) -> Block:
        """`highest` is the greatest tag that may be in use. Inside a parallel loop it is None."""
        with collect() as code:
            highest = self._define(block.params, highest, owner)
            for op in block.ops:
                code.append(self._tagged_op(op, highest))
                with at(op.location):
                    highest = self._define(op.results, highest, op)
        return replace(block, ops=tuple(code))

    def _define(self, values: Values, highest: Value | None, owner: Op | None) -> Value | None:
        """Give tags to the new arrays among `values`, and return the new `highest`."""
        handles = [v for v in values if v.is_array and self._aliases.underlying(v) is v]
        if handles and isinstance(owner, nodes.If | nodes.Loop):
            made = definitions([owner]).keys()
            newer = [self._tags[v] for v in handles if made & self._aliases.roots(v)]
            return None if highest is None else reduce(ops.maximum, newer, highest)
        for handle in handles:
            highest = None if highest is None else highest + 1
            self._tags[handle] = _PRIVATE if highest is None else highest
        return highest

    def _tagged_op(self, op: Op, highest: Value | None) -> Op:
        if not op.blocks:
            return op
        if not isinstance(op, nodes.If | nodes.Loop):
            highest = None if isinstance(op, nodes.Parallel) else highest
            return replace(op, blocks=tuple(self._tagged(block, highest) for block in op.blocks))
        places = [place for place, result in enumerate(op.results) if result.is_array]
        results = (*op.results, *self._variables([op.results[place] for place in places]))
        inits, params = list[Value](), list[Value]()
        if isinstance(op, nodes.Loop):
            inits = [self.tag(op.operands[place]) for place in places]
            params = self._variables([op.body.params[place] for place in places])

        def extended(block: Block) -> Block:
            block = self._tagged(block, highest, op)
            tags = [self.tag(block.yields[place]) for place in places]
            return Block((*block.params, *params), block.ops, (*block.yields, *tags))

        blocks = tuple(map(extended, op.blocks))
        return replace(op, operands=(*op.operands, *inits), results=results, blocks=blocks)
