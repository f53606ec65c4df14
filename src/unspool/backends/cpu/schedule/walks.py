"""Which inner loops walk a tree with a stack, and so can run as packets (Wald and others, 2001).

    stack = [root]
    while stack:
        node = stack.pop()
        ...

With a walk of its own in each lane, every read of the tree is a gather. A *packet* is the lanes
that have the deepest stack and the same node on top of it. Only they make the next trip, in which
the node is uniform. The others wait, and lanes that parted meet again when the subtree is done.

Iterations are independent, so any choice of lanes is right. These tests only say where it pays.
"""

from __future__ import annotations

from typing import NamedTuple

from unspool.analysis.affine import before_wrapping
from unspool.analysis.uniformity import Uniformity
from unspool.backends.cpu.schedule.facts import Nest
from unspool.ir import nodes
from unspool.ir.core import FALSE, Value
from unspool.ir.traverse import walk
from unspool.ir.types import I64


class TreeWalk(NamedTuple):
    depth: Value  # The carried height of the stack.
    top: nodes.Load  # Takes the node from it. What comes before in the trip can be run twice.


def tree_walks(nest: Nest, uniformity: Uniformity) -> dict[nodes.Loop, TreeWalk]:
    """`uniformity` is that across the iterations of `nest`."""
    loops = (op for op in nest.ops if isinstance(op, nodes.Loop) and op.stop is not FALSE)
    found = ((loop, _as_walk(loop, nest, uniformity)) for loop in loops if _can_wait(loop))
    return {loop: each for loop, each in found if each and uniformity.diverges(loop)}


def _can_wait(loop: nodes.Loop) -> bool:
    """Whether a lane can sit out trips. It cannot if all share the records of a tape."""
    return not any(op.effects().tapes for op in walk(loop.body.ops))


def _as_walk(loop: nodes.Loop, nest: Nest, uniformity: Uniformity) -> TreeWalk | None:
    carries = (c for c in loop.carries if c.param.type is I64 and uniformity.uniform(c.init))
    depths = {carry.param for carry in carries}
    for op in loop.body.ops:
        if isinstance(op, nodes.Load) and op.indices and op.result.scalar.is_integer:
            terms = nest.facts.forms[before_wrapping(op.indices[0], nest.inside)[0]].terms
            if len(terms) == 1 and depths >= terms.keys() and _is_stack(op, loop, nest, uniformity):
                return TreeWalk(next(iter(terms)), op)
        if not (op.pure or isinstance(op, nodes.Check | nodes.Index | nodes.Load)):
            break
    return None


def _is_stack(top: nodes.Load, loop: nodes.Loop, nest: Nest, uniformity: Uniformity) -> bool:
    """Whether it reads a local array that the loop pushes to, and all lanes start from one root."""
    stack, within = nest.root(top.array), set(walk(loop.body.ops))
    stores = [op for op in nest.ops if isinstance(op, nodes.Store) and nest.root(op.array) is stack]
    return (
        isinstance(nest.inside.get(stack), nodes.Alloc)
        and not within.isdisjoint(stores)
        and all(op in within or uniformity.uniform(op.value) for op in stores)
    )
