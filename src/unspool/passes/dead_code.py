"""Remove what can change neither a result, an argument, the output nor an error.

a = alloc; store a, x; b = loop(s, t): yield f(s), t + 1   ->   b = loop(s): yield f(s)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import TypeVar

from unspool.analysis.aliases import Aliases
from unspool.ir import nodes
from unspool.ir.core import Block, Function, Op, Value
from unspool.ir.traverse import walk


def remove_dead_code(function: Function) -> Function:
    return replace(function, body=prune(function.body))


def prune(block: Block) -> Block:
    """Writes to arrays from outside `block` stay. Values keep their identity."""
    return _Liveness(block).block(block, block.params, block.yields)


@dataclass(frozen=True)
class _Contents:
    """What an array holds, as opposed to its handle."""

    root: Value


@dataclass(frozen=True)
class _Field:
    slot: nodes.Slot
    position: int


_Thing = Value | Op | nodes.Slot | _Contents | _Field
_Item = TypeVar("_Item")


class _Liveness:
    def __init__(self, block: Block) -> None:
        self.aliases = Aliases(Function("", block))
        self.needs: dict[_Thing, list[_Thing]] = defaultdict(list)
        self.own = {op.result for op in walk(block.ops) if isinstance(op, nodes.Alloc)}
        self.pending: list[_Thing] = [*block.yields, *self.contents(block.yields)]
        self.link(block.ops, None)
        self.live: set[_Thing] = set()
        while self.pending:
            thing = self.pending.pop()
            if thing not in self.live:
                self.live.add(thing)
                self.pending += self.needs.get(thing, ())

    def contents(self, values: Iterable[Value]) -> list[_Contents]:
        return [_Contents(root) for v in values if v.is_array for root in self.aliases.roots(v)]

    def link(self, ops: Sequence[Op], parent: Op | None) -> None:
        for op in ops:
            if parent is not None:
                self.needs[op].append(parent)
            for result in op.results:
                self.needs[result].append(op)
            if op.blocks:
                self.link_region(op)
            else:
                self.link_simple(op)
            for block in op.blocks:
                self.link(block.ops, op)

    def link_simple(self, op: Op) -> None:
        needs = self.needs
        if isinstance(op, nodes.Push | nodes.Pop):
            # A slot's pushes and pops stay or go together, which keeps the tape balanced.
            needs[op.slot].append(op)
            for position, operand in enumerate(op.operands):
                needs[_Field(op.slot, position)].append(operand)
            for position, result in enumerate(op.results):
                needs[result] += [op.slot, _Field(op.slot, position)]
            return
        needs[op] += op.operands
        if isinstance(op, nodes.Load):
            needs[op] += self.contents([op.array])
        elif isinstance(op, nodes.Write):
            for contents in self.contents([op.array]):
                (needs[contents] if contents.root in self.own else self.pending).append(op)
        elif isinstance(op, nodes.Check | nodes.Index | nodes.Print):
            self.pending.append(op)

    def link_region(self, op: Op) -> None:
        needs = self.needs
        if isinstance(op, nodes.Loop):
            needs[op] += [op.limit, op.stop]
            if op.is_endless:
                self.pending.append(op)  # What follows it must not run.
            for carry in op.carries:
                needs[carry.result].append(carry.param)
                needs[carry.param] += [carry.init, carry.next]
        elif isinstance(op, nodes.Parallel):
            needs[op] += op.extents
            for result, *parts in zip(op.results, op.inits, op.body.yields, strict=True):
                needs[result] += parts
        elif isinstance(op, nodes.Custom):
            needed = op.operands + op.rule.yields
            needs[op] += [*needed, *self.contents(needed)]
            for contents in self.contents(op.outputs):
                needs[contents].append(op)
        else:
            needs[op] += op.operands
            for block in op.blocks:
                for result, yielded in zip(op.results, block.yields, strict=True):
                    needs[result].append(yielded)

    def block(self, block: Block, params: Sequence[Value], yields: Sequence[Value]) -> Block:
        kept = (op for op in block.ops if op in self.live or isinstance(op, nodes.Mirror))
        return Block(tuple(params), tuple(map(self.trim, kept)), tuple(yields))

    def trim(self, op: Op) -> Op:
        if isinstance(op, nodes.Push | nodes.Pop):
            keep = [_Field(op.slot, k) in self.live for k in range(len(op.operands + op.results))]
            return replace(op, operands=_only(op.operands, keep), results=_only(op.results, keep))
        if not op.blocks:
            return op
        if isinstance(op, nodes.Loop):
            keep = [True, *(carry.param in self.live for carry in op.carries)]
            body = self.block(op.body, _only(op.body.params, keep), _only(op.body.yields, keep))
            operands, results = _only(op.operands, keep), _only(op.results, keep)
            return replace(op, operands=operands, blocks=(body,), results=results)
        if isinstance(op, nodes.Custom):
            return replace(op, blocks=(self.block(op.rule, op.rule.params, op.rule.yields),))
        keep = [result in self.live for result in op.results]
        blocks = tuple(self.block(b, b.params, _only(b.yields, keep)) for b in op.blocks)
        if isinstance(op, nodes.Parallel):
            operands = op.extents + _only(op.inits, keep)
            op = replace(op, operands=operands, reductions=_only(op.reductions, keep))
        return replace(op, blocks=blocks, results=_only(op.results, keep))


def _only(items: Iterable[_Item], keep: Iterable[bool]) -> tuple[_Item, ...]:
    return tuple(compress(items, keep))
