"""Loop fusion of parallel loops that follow one another over the same grid."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from unspool.analysis.affine import Affine, Affines
from unspool.analysis.aliases import Aliases
from unspool.analysis.dependence import Footprint, separates
from unspool.ir import nodes
from unspool.ir.core import Block, Function, Op, Value
from unspool.ir.traverse import uses, walk
from unspool.passes.editing import rename

_LARGEST_KERNEL = 300  # In operations.


def fuse_parallel_loops(function: Function) -> Function:
    """parallel(n) i: t[i] = f(i); parallel(n) j: g(t[j])   ->   parallel(n) i: t[i] = f(i); g(t[i])

    Later passes then hand the value over directly, and drop `t` if nothing else reads it.
    """
    if sum(isinstance(op, nodes.Parallel) for op in walk(function.body.ops)) < 2:
        return function
    fuser = _Fuser(function)
    body = fuser.block(function.body)
    return rename(replace(function, body=body), fuser.renamed) if fuser.renamed else function


class _Fuser:
    def __init__(self, function: Function) -> None:
        self.aliases = Aliases(function)
        self.forms = Affines()
        self.renamed: dict[Value, Value] = {}

    def block(self, block: Block) -> Block:
        done: list[Op] = []
        held: nodes.Parallel | None = None  # Whatever can pass it goes to `done` first.
        for op in block.ops:
            if held and isinstance(op, nodes.Parallel) and self.can_fuse(held, op):
                held = self.fuse(held, op)
                continue
            if held and not _can_pass(op, held):
                done.append(held)
                held = None
            if isinstance(op, nodes.Parallel):
                held = op
            elif op.blocks:
                done.append(replace(op, blocks=tuple(map(self.block, op.blocks))))
            else:
                done.append(op)
        return replace(block, ops=(*done, held) if held else tuple(done))

    def can_fuse(self, first: nodes.Parallel, second: nodes.Parallel) -> bool:
        if first.extents != second.extents or not set(first.results).isdisjoint(uses(second)):
            return False
        too_large = sum(1 for _ in walk([first, second])) > _LARGEST_KERNEL
        if too_large or (_is_observable(first) and _is_observable(second)):
            return False
        before, after = Footprint(first, self.aliases), Footprint(second, self.aliases)
        shared = _handed_over(before, after) + _handed_over(after, before)
        both = Footprint(replace(first, blocks=(first.body, second.body)), self.aliases)
        self.learn_on_one_grid(first, second)
        return all(
            both.is_only_route_to(array)
            and separates(first.body.params, both.accesses[array], both.inside, self.forms)
            for array in shared
        )

    def learn_on_one_grid(self, first: nodes.Parallel, second: nodes.Parallel) -> None:
        for index, same in (*_pairs(first, first), *_pairs(second, first)):
            self.forms.equate(index, Affine({same: 1}))
        for op in walk([first, second]):
            self.forms.learn(op)

    def fuse(self, first: nodes.Parallel, second: nodes.Parallel) -> nodes.Parallel:
        self.renamed.update(_pairs(second, first))
        ops, yields = first.body.ops + second.body.ops, first.body.yields + second.body.yields
        return replace(
            first,
            operands=first.operands + second.inits,
            blocks=(Block(first.body.params, ops, yields),),
            results=first.results + second.results,
            reductions=first.reductions + second.reductions,
        )


def _handed_over(writer: Footprint, other: Footprint) -> list[Value]:
    return [a for a in writer.written if a not in writer.inside and other.may_touch(a)]


def _pairs(a: nodes.Parallel, b: nodes.Parallel) -> Sequence[tuple[Value, Value]]:
    return list(zip(a.body.params, b.body.params, strict=True))


def _is_observable(op: Op) -> bool:
    return any(isinstance(inner, nodes.Check | nodes.Index | nodes.Print) for inner in walk([op]))


def _can_pass(op: Op, kernel: nodes.Parallel) -> bool:
    harmless = op.pure or isinstance(op, nodes.Alloc)
    quiet = isinstance(op, nodes.Check | nodes.Index) and not _is_observable(kernel)
    return (harmless or quiet) and set(kernel.results).isdisjoint(op.operands)
