"""Which sums into arrays a derivative computes twice, and so must round alike both times.

Reverse mode runs the iterations of a kernel again, and under checkpoints the trips of a serial
loop. Such a replay must take the branches of the first run.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from functools import cached_property

from unspool.analysis.dependence import Dependences
from unspool.analysis.slices import Slices
from unspool.errors import Location
from unspool.ir import nodes, ops
from unspool.ir.core import Function, Op, Value
from unspool.ir.traverse import outermost_loops, walk


class Replays:
    def __init__(self, function: Function, known: Dependences) -> None:
        self._function, self._known = function, known

    def must_repeat(self, loop: nodes.Repeat, array: Value) -> bool:
        """Whether a branch may depend on what `loop` adds to `array`, and on a replay of that."""
        if array.array.gradient or loop not in self._replayed:
            return False
        return not self._deciding.isdisjoint(self._known.aliases.roots(array))

    def is_summed_whole(self, loop: nodes.Repeat, array: Value) -> bool:
        """Whether no copy of `loop` reads the array, or ends early because its tape is full.

        Then a method that goes by the loop's own trips rounds alike in all of them. One copy does
        not tell, since a replay drops the reads that it does not need.
        """
        for copy in (loop, *self._copies[loop.location]):
            footprint = self._known.footprint(copy)
            added_to = {each for op in walk([copy]) for each in op.effects().adds}
            for each in added_to - footprint.inside:
                is_same = each is array or (copy is not loop and may_be_copies(each, array))
                if is_same and (_is_cut(copy) or not footprint.only_gains(each)):
                    return False
        return True

    @cached_property
    def _replayed(self) -> set[Op]:
        code = self._function.body.ops
        around: list[Op] = []
        if self._function.checkpointed:
            around += outermost_loops(code)
        if self._function.checkpointed or self._known.replays:
            around += (op for op in walk(code) if isinstance(op, nodes.Parallel))
        return {inner for op in around for inner in walk(op.blocks[0].ops)}

    @cached_property
    def _deciding(self) -> set[Hashable]:
        """A test for zero only guards a product, and rounding makes no NaN."""
        return Slices(self._function).affecting_control(apart_from=[ops.isnan], guards=False)

    @cached_property
    def _copies(self) -> dict[Location | None, list[nodes.Loop]]:
        found = defaultdict(list)
        for op in walk(self._function.body.ops):
            if isinstance(op, nodes.Loop):
                found[op.location].append(op)
        return found


def may_be_copies(a: Value, b: Value) -> bool:
    """For values of two loops of one line. Copies keep their names, and a gradient is no copy."""
    return a.type == b.type and (a.name == b.name or not (a.name and b.name))


def _is_cut(loop: nodes.Repeat) -> bool:
    return any(isinstance(op, nodes.HistoryUsed) for op in loop.body.ops)
