"""Dependence analysis: whether two accesses, or two trips of a loop, can touch one element."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from functools import cached_property
from itertools import takewhile

from unspool.analysis.affine import Affines
from unspool.analysis.aliases import Aliases
from unspool.analysis.effects import keeps_history
from unspool.analysis.lengths import Axis, Lengths
from unspool.analysis.reductions import only_reduces
from unspool.analysis.summaries import effects_of
from unspool.ir import nodes
from unspool.ir.core import Apply, Function, Op, Value
from unspool.ir.effects import NO_EFFECTS
from unspool.ir.traverse import definitions, walk


def apart(first: Sequence[Value], second: Sequence[Value], forms: Affines) -> bool:
    """Whether two tuples of indices into one array certainly differ."""
    pairs = ((forms[a], forms[b]) for a, b in zip(first, second, strict=True) if a is not b)
    return any(a.offset != b.offset and a.terms == b.terms for a, b in pairs)


def separates(
    counters: Sequence[Value],
    accesses: Sequence[nodes.Access],
    varying: Container[Value],
    forms: Affines,
) -> bool:
    """Whether these accesses to one array touch different elements for different counters.

    `varying` holds the values that can change from trip to trip, the counters among them. Each
    counter needs an axis that all accesses index with the same multiple of it, plus the same fixed
    part, plus literals that lie closer together than that multiple: `a[2 * i]` and `a[2 * i + 1]`.
    """
    told_apart = set()
    for column in zip(*(access.indices for access in accesses), strict=True):
        indices = [forms[index] for index in column]
        terms = indices[0].terms
        moving = [atom for atom in terms if atom in varying]
        if len(moving) == 1 and all(index.terms == terms for index in indices):
            offsets = [index.offset for index in indices]
            if max(offsets) - min(offsets) < abs(terms[moving[0]]):
                told_apart.add(moving[0])
    return told_apart.issuperset(counters)


def only_adds(accesses: Iterable[Op]) -> bool:
    return all(isinstance(access, nodes.AddTo) for access in accesses)


def varying_in(loop: nodes.Repeat) -> set[Value]:
    """The values of `loop`, less the arithmetic that could be done before it."""
    varying = set(definitions([loop]))
    for op in walk(loop.body.ops):
        if isinstance(op, Apply | nodes.Dim | nodes.Index) and varying.isdisjoint(op.operands):
            varying.difference_update(op.results)
    return varying


class Footprint:
    """What one operation, with those in its blocks, does to memory.

    One that observes an array changes what its gradient means, so it counts as writing it.
    """

    def __init__(self, region: Op, aliases: Aliases) -> None:
        self._aliases = aliases
        self.inside: set[Value] = set()
        self.accesses: dict[Value, list[nodes.Access]] = defaultdict(list)
        self.written: dict[Value, None] = {}
        self._whole: list[Value] = []  # The arrays that are used other than element by element.
        self._added: list[Value] = []  # Those of the uses that are additions.
        for op in walk([region]):
            self.inside.update(op.results)
            for block in op.blocks:
                self.inside.update(block.params)
            if isinstance(op, nodes.Access):
                self.accesses[op.array].append(op)
                if isinstance(op, nodes.Write):
                    self.written[op.array] = None
            elif (effects := effects_of(op)) is not NO_EFFECTS:
                changed = effects.writes + effects.observes + effects.derives
                self.written.update(dict.fromkeys(changed))
                self._whole += changed + effects.reads
                self._added += effects.adds

    def reaches(self, handle: Value, array: Value) -> bool:
        """Whether a handle used in the region can be `array`, which is from outside it."""
        if handle in self.inside:
            return not self._aliases.roots(handle).isdisjoint(self._aliases.roots(array))
        return self._aliases.may_alias(handle, array)

    def may_write(self, array: Value) -> bool:
        return any(self.reaches(handle, array) for handle in self.written)

    def may_touch(self, array: Value) -> bool:
        return any(self.reaches(handle, array) for handle in (*self.accesses, *self._whole))

    def is_only_route_to(self, array: Value) -> bool:
        """Whether `accesses[array]` is everything that the region does with that memory."""
        others = [handle for handle in self.accesses if handle is not array]
        return not any(self.reaches(handle, array) for handle in others + self._whole)

    def only_adds_to(self, array: Value) -> bool:
        return only_adds(self.accesses[array]) and self.is_only_route_to(array)

    def only_gains(self, array: Value) -> bool:
        """As `only_adds_to`, but array operations may add to it as well."""
        others = Counter([*self.accesses.keys() - {array}, *self._whole])
        others[array] -= self._added.count(array)
        return only_adds(self.accesses[array]) and not any(self.reaches(v, array) for v in +others)

    def owns(self, array: Value, counters: Sequence[Value], forms: Affines) -> bool:
        """Whether no two trips of the region, a loop, touch one element of a captured array."""
        return (
            array not in self.inside
            and separates(counters, self.accesses[array], self.inside, forms)
            and self.is_only_route_to(array)
        )


class Dependences:
    """The analyses of one function that passes ask about memory, each made when first needed."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._footprints: dict[Op, Footprint] = {}

    @cached_property
    def aliases(self) -> Aliases:
        return Aliases(self._function)

    @cached_property
    def forms(self) -> Affines:
        return Affines(self._function)

    @cached_property
    def lengths(self) -> Lengths:
        return Lengths(self._function)

    @cached_property
    def replays(self) -> bool:
        """Whether some code runs again in reverse, and must then round as it did."""
        return keeps_history(self._function)

    def footprint(self, region: Op) -> Footprint:
        if region not in self._footprints:
            self._footprints[region] = Footprint(region, self.aliases)
        return self._footprints[region]

    def is_local(self, loop: nodes.Repeat, array: Value) -> bool:
        return self.aliases.roots(array) <= self.footprint(loop).inside

    def owns(self, loop: nodes.Repeat, array: Value) -> bool:
        """Whether no two trips or iterations touch one element of `array`."""
        if self.is_local(loop, array):
            return True
        return self.footprint(loop).owns(array, loop.counters, self.forms)

    def shared_writes(self, loop: nodes.Repeat) -> list[Value]:
        """The arrays of which one trip may write an element that another touches."""
        return [array for array in self.footprint(loop).written if not self.owns(loop, array)]

    def trips_commute(self, loop: nodes.Loop, scatters: bool = False) -> bool:
        """Whether the trips may run at once. With `scatters`, several may add to one element."""
        return only_reduces(loop) and all(
            scatters and self.footprint(loop).only_adds_to(array)
            for array in self.shared_writes(loop)
        )

    def matching_axes(self, loop: nodes.Repeat, a: Value, b: Value) -> list[tuple[int, int]]:
        """The axes of two handles whose indices are equal where two trips reach one element."""
        graph, ranks = self.aliases.graph, (a.array.rank, b.array.rank)
        leading = [(axis, axis) for axis in range(min(ranks))]
        makers = (
            graph.handles[h].op for h in graph.behind(a) + graph.behind(b) if h in graph.handles
        )
        is_fixed = a is b and a not in self.footprint(loop).inside
        if is_fixed or not any(isinstance(op, nodes.Reshape) for op in makers):
            return leading
        varying = varying_in(loop)

        def agree(axes: tuple[int, int]) -> bool:
            ours, theirs = (
                self.lengths.origins(Axis(*each)) for each in zip((a, b), axes, strict=True)
            )
            return len(ours) == 1 and ours == theirs and ours[0] not in varying

        trailing = [(ranks[0] - 1 - k, ranks[1] - 1 - k) for k, _ in leading]
        found = sorted({*takewhile(agree, leading), *takewhile(agree, trailing)})
        # The sizes are equal, so a last pair of axes cannot differ.
        return leading if ranks[0] == ranks[1] <= len(found) + 1 else found

    def may_meet(self, a: nodes.Access, b: nodes.Access) -> bool:
        if a.array is b.array:
            return not apart(a.indices, b.indices, self.forms)
        return self.aliases.may_alias(a.array, b.array)


def owned_arrays(loop: nodes.Parallel, forms: Affines, aliases: Aliases) -> set[Value]:
    """The captured arrays of which no two iterations touch the same element."""
    footprint = Footprint(loop, aliases)
    return {array for array in footprint.accesses if footprint.owns(array, loop.body.params, forms)}
