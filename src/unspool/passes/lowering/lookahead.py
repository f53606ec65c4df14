"""Slicing a parallel loop: the part of an iteration that can run ahead of the loop itself."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from unspool.analysis.aliases import Aliases
from unspool.analysis.dataflow import is_array
from unspool.analysis.summaries import effects_of
from unspool.ir import build, nodes
from unspool.ir.core import Block, Op, Value, emit
from unspool.ir.effects import Via
from unspool.ir.traverse import Rewriter, block_captures, definitions, walk
from unspool.passes.dead_code import prune

# Emits what is to happen in place of an access. It may give the value of a load.
Visitor = Callable[[nodes.Access, Rewriter], Value | None]

_OF_HANDLES = (Via.COPY, Via.VIEW, Via.SHAPE)  # No element takes part in these flows.


class Lookahead:
    """What an iteration can do without the `unknown` loads, and without writing shared arrays."""

    def __init__(
        self,
        loop: nodes.Parallel,
        aliases: Aliases,
        unknown: Iterable[Op],
        forwarded: Mapping[Op, Value],
    ) -> None:
        """`forwarded` has the values of loads that need not read memory."""
        self.loop, self.forwarded = loop, forwarded
        self.unknown = set(unknown)
        self._aliases, self._inside = aliases, set(definitions([loop]))
        self._dependent: set[Hashable] = set()  # Values, and operations that may not be reached.
        self._tainted: set[Value] = set()  # The local arrays that hold such values.
        size = -1
        while size < (size := len(self._dependent) + len(self._tainted)):
            self._spread(loop.body.ops, False)

    def is_shared(self, array: Value) -> bool:
        return not self._aliases.roots(array) <= self._inside

    def knows(self, *nodes: Hashable) -> bool:
        """Whether these values can be computed, and whether these operations are reached.

        Of an array it says whether its identity and its shape are known.
        """
        return self._dependent.isdisjoint(nodes)

    def _roots(self, nodes: Iterable[Hashable]) -> set[Value]:
        arrays = (node for node in nodes if isinstance(node, Value) and node.is_array)
        return {root for array in arrays for root in self._aliases.roots(array)}

    def _spread(self, code: Sequence[Op], uncertain: bool) -> None:
        for op in code:
            if uncertain:
                self._dependent.add(op)
            writes = effects_of(op).writes
            # The slice drops a write that may be to a shared array, even if it is to a local one.
            spoilt: list[Hashable] = [a for a in writes if self.is_shared(a) or not self.knows(a)]
            for via, target, sources in op.flows() if op not in self.forwarded else ():
                of_elements = via not in _OF_HANDLES
                is_tainted = of_elements and not self._tainted.isdisjoint(self._roots(sources))
                if self.knows(*sources) and not is_tainted:
                    continue
                if of_elements and is_array(target):
                    spoilt.append(target)
                else:
                    self._dependent.add(target)
            if op in self.unknown or not self.knows(op, self.forwarded.get(op)):
                self._dependent.update(op.results, *(block.params for block in op.blocks))
                spoilt += writes
            self._tainted |= self._roots(spoilt) & self._inside
            for block in op.blocks:
                self._spread(block.ops, not self.knows(op))

    def body(self, visitor: Callable[..., Visitor]) -> Block | None:
        """A body in which `visitor(*indices)` sees each access.

        It has only what the visitor's code needs, and the checks that can be made. None if that
        needs something unknown.
        """
        slicer = _Slicer(self)

        def iteration(*indices: Value) -> None:
            slicer.visit = visitor(*indices)
            slicer.inline(self.loop.body, indices)

        body = prune(build.block(build.fresh(self.loop.counters), iteration))
        return body if slicer.missing.isdisjoint(block_captures(body)) else None

    def launch(self, body: Block) -> None:
        emit(nodes.Parallel(operands=self.loop.extents, blocks=(body,)))


class _Slicer(Rewriter):
    visit: Visitor

    def __init__(self, ahead: Lookahead) -> None:
        super().__init__()
        self.ahead = ahead
        self.missing: set[Value] = set()  # These stand for what is unknown, and are never defined.

    def rewrite(self, op: Op) -> Sequence[Value]:
        ahead, effects = self.ahead, effects_of(op)
        if isinstance(op, nodes.Access) and (value := self.visit(op, self)) is not None:
            return [value]
        if op in ahead.forwarded:
            return [self[ahead.forwarded[op]]]
        unchecked = effects.raises and not op.blocks and not ahead.knows(op, *op.operands)
        outward = effects.prints or any(map(ahead.is_shared, effects.writes))
        if not (unchecked or outward or op in ahead.unknown):
            return self.copy(op)
        results = build.fresh(op.results)
        self.missing.update(results)
        return results


def shared_reads(loop: nodes.Parallel, is_unknown: Callable[[Value], bool]) -> list[Op]:
    """The operations of `loop` that read such arrays."""
    return [op for op in walk(loop.body.ops) if any(map(is_unknown, effects_of(op).reads))]
