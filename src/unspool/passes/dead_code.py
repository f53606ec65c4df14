"""Dead-code elimination: remove what can change no result, argument, output or error.

a = alloc; store a, x; b = loop(s, t): yield f(s), t + 1   ->   b = loop(s): yield f(s)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import compress
from typing import TypeVar

from unspool.analysis.aliases import Aliases
from unspool.analysis.graphs import reachable
from unspool.analysis.summaries import effects_of
from unspool.ir import nodes
from unspool.ir.core import Block, Function, Op, Value
from unspool.ir.effects import NO_EFFECTS, Effects, arrays_among


def remove_dead_code(function: Function) -> Function:
    return replace(function, body=prune(function.body))


def prune(block: Block) -> Block:
    """Writes to arrays from outside `block` stay. Values keep their identity."""
    return _LiveNodes(block).block(block, block.params, block.yields)


_Item = TypeVar("_Item")
_CONTENTS = "contents"
# These can lose operands, yields and results one by one. Any other operation stays or goes whole.
_TRIMMED = (nodes.If, nodes.Repeat, nodes.Replay, nodes.Push, nodes.Pop)


class _LiveNodes:
    """Reachability in the data-flow graph, from the yields and from all that can be observed."""

    def __init__(self, block: Block) -> None:
        self.aliases = Aliases(Function("", block))
        self.needs: dict[Hashable, list[Hashable]] = defaultdict(list)
        self.own: set[Value] = set()
        self.wanted: list[Hashable] = [*block.yields, *self.contents(arrays_among(block.yields))]
        self.writers: dict[Value, list[Op]] = defaultdict(list)
        self.link(block.ops, None)
        for array, writers in self.writers.items():
            for root in self.aliases.roots(array):
                (self.needs[_CONTENTS, root] if root in self.own else self.wanted).extend(writers)
        self.live = reachable(self.wanted, self.needs)

    def contents(self, arrays: Iterable[Value]) -> list[Hashable]:
        """The nodes for what the arrays hold, as opposed to their handles."""
        return [(_CONTENTS, root) for array in arrays for root in self.aliases.roots(array)]

    def link(self, ops: Sequence[Op], parent: Op | None) -> None:
        needs = self.needs
        for op in ops:
            needed = needs[op]
            needed.append(parent)
            for result in op.results:
                needs[result].append(op)
            if isinstance(op, _TRIMMED):
                self.link_parts(op)
            else:
                needed += op.operands
                for block in op.blocks:
                    needed += block.yields
            if (effects := effects_of(op)) is not NO_EFFECTS:
                self.link_effects(op, effects)
            for block in op.blocks:
                self.link(block.ops, op)

    def link_parts(self, op: Op) -> None:
        for _, target, sources in op.flows():
            self.needs[target] += sources
        if isinstance(op, nodes.Push | nodes.Pop):
            # A slot's pushes and pops stay or go together, which keeps the tape balanced.
            self.needs[op.slot].append(op)
            self.needs[op].append(op.slot)

    def link_effects(self, op: Op, effects: Effects) -> None:
        self.needs[op] += self.contents(effects.reads + effects.observes)
        self.own.update(effects.allocates)
        for array in effects.writes + effects.derives:
            self.writers[array].append(op)
        if effects.is_observable:
            self.wanted.append(op)

    def block(self, block: Block, params: Sequence[Value], yields: Sequence[Value]) -> Block:
        kept = (op for op in block.ops if op in self.live or isinstance(op, nodes.Mirror))
        return Block(tuple(params), tuple(map(self.trim, kept)), tuple(yields))

    def trim(self, op: Op) -> Op:
        if isinstance(op, nodes.Push | nodes.Pop):
            keep = [(op.slot, k) in self.live for k in range(len(op.operands + op.results))]
            return replace(op, operands=_only(op.operands, keep), results=_only(op.results, keep))
        if not op.blocks:
            return op
        if isinstance(op, nodes.Loop):
            keep = [True, *(carry.param in self.live for carry in op.carries)]
            body = self.block(op.body, _only(op.body.params, keep), _only(op.body.yields, keep))
            operands, results = _only(op.operands, keep), _only(op.results, keep)
            return replace(op, operands=operands, blocks=(body,), results=results)
        if not isinstance(op, _TRIMMED):
            return replace(op, blocks=tuple(self.block(b, b.params, b.yields) for b in op.blocks))
        keep = [result in self.live for result in op.results]
        blocks = tuple(self.block(b, b.params, _only(b.yields, keep)) for b in op.blocks)
        if isinstance(op, nodes.Parallel):
            operands = op.extents + _only(op.inits, keep)
            op = replace(op, operands=operands, reductions=_only(op.reductions, keep))
        return replace(op, blocks=blocks, results=_only(op.results, keep))


def _only(items: Iterable[_Item], keep: Iterable[bool]) -> tuple[_Item, ...]:
    return tuple(compress(items, keep))
