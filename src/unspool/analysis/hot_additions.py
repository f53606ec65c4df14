"""Hot-spot analysis: the float32 additions that may pile very many terms on one element.

Such a sum loses its digits, so back ends sample these additions and move hot values aside for a
while. That needs a *region*, a kernel or a serial loop, that does nothing else with the array.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

from unspool.analysis.affine import before_wrapping
from unspool.analysis.dependence import Dependences
from unspool.ir import build, nodes, ops
from unspool.ir.core import FALSE, Const, Op, Value
from unspool.ir.traverse import definitions, walk
from unspool.ir.types import F32

Regions = dict[Op, nodes.Repeat]  # For each hot addition.
Loops = tuple[nodes.Repeat, ...]  # Those around an operation, outermost first.


def hot_additions(nest: nodes.Repeat, known: Dependences) -> Regions:
    """`nest` is a kernel, or one of `serial_nests`."""
    inside = definitions([nest])
    found: Regions = {}
    for op, around in float32_additions(nest):
        loops = _from_the_region_in(around, op.array, known)
        if not loops or not _may_pile_up(op, loops, inside, known):
            continue
        # A replay of a serial loop samples other terms, and must not round differently.
        if isinstance(loops[0], nodes.Parallel) or op.array.array.gradient or not known.replays:
            found[op] = loops[0]
    return found


def serial_nests(block: Sequence[Op]) -> Iterator[nodes.Loop]:
    """The outermost loops of host code that launch no kernel."""
    for op in block:
        if isinstance(op, nodes.Loop) and not any(
            isinstance(o, nodes.Parallel) for o in walk([op])
        ):
            yield op
        elif not isinstance(op, nodes.Parallel):
            for inner in op.blocks:
                yield from serial_nests(inner.ops)


def float32_additions(op: Op, around: Loops = ()) -> Iterator[tuple[nodes.AddTo, Loops]]:
    if isinstance(op, nodes.AddTo) and op.value.type is F32:
        yield op, around
    for block in op.blocks:
        for inner in block.ops:
            yield from float32_additions(
                inner, (*around, op) if isinstance(op, nodes.Repeat) else around
            )


def estimated_terms(
    nest: nodes.Repeat, array: Value, guess: int, current: Callable[[Value], Value] = lambda v: v
) -> Value:
    """Emit about how many terms `nest` adds to `array`. `guess` stands for unknown trips."""
    inside = definitions([nest])

    def counts(loop: nodes.Repeat) -> list[Value]:
        if isinstance(loop, nodes.Parallel):
            return [ops.maximum(current(extent), 0) for extent in loop.extents]
        assert isinstance(loop, nodes.Loop)
        known = loop.stop is FALSE and loop.limit not in inside
        return [ops.maximum(current(loop.limit), 0) if known else build.i64(guess)]

    places = Counter(around for op, around in float32_additions(nest) if op.array is array)
    terms = (
        build.product([build.i64(number), *(count for loop in around for count in counts(loop))])
        for around, number in places.items()
    )
    return reduce(ops.add, terms)


def _from_the_region_in(loops: Loops, array: Value, known: Dependences) -> Loops:
    """The outermost of `loops` that only adds to `array`, and those inside it."""
    for depth, loop in enumerate(loops):
        footprint = known.footprint(loop)
        if array not in footprint.inside and footprint.only_adds_to(array):
            return loops[depth:]
    return ()


def _may_pile_up(
    op: nodes.AddTo, loops: Loops, inside: dict[Value, Op], known: Dependences
) -> bool:
    """Additions that iterations spread evenly over an array do not count: privatisation does."""
    written = (before_wrapping(index, inside, modulo=False)[0] for index in op.indices)
    axes = [known.forms[index].terms for index in written]
    region = loops[0]
    if isinstance(region, nodes.Parallel) and not known.owns(region, op.array):
        counters = {*region.body.params, *(loop.body.params[0] for loop in loops)}
        varying = known.footprint(region).inside - counters
        if any(not varying.isdisjoint(atoms) for atoms in axes):
            return True  # Data may send all iterations to one element.
    terms = 1
    for loop in loops:
        if isinstance(loop, nodes.Loop):
            moving = known.footprint(loop).inside
            if not any(moving.intersection(atoms) == {loop.counter} for atoms in axes):
                terms *= int(loop.limit.value) if isinstance(loop.limit, Const) else nodes.ENDLESS
    return terms > nodes.Flush.TRIPS
