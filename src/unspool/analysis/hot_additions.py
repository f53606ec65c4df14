"""Hot-spot analysis: the float32 additions that may pile very many terms on one element.

Such a sum loses its digits, so back ends sample these additions and move hot values aside for a
while. That needs a *region*, a kernel or a serial loop, that does nothing else with the array.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial, reduce

from unspool.analysis.affine import Affine, before_wrapping
from unspool.analysis.dependence import Dependences
from unspool.analysis.replays import Replays
from unspool.analysis.summaries import effects_of
from unspool.ir import build, nodes, ops
from unspool.ir.core import FALSE, Const, Function, Op, Value
from unspool.ir.traverse import definitions, walk
from unspool.ir.types import F32

Regions = dict[Op, nodes.Repeat]  # For each hot addition.
Loops = tuple[nodes.Repeat, ...]  # Those around an operation, outermost first.


def hot_additions(function: Function, known: Dependences, inner_views: bool = False) -> Regions:
    """With `inner_views`, a region may make views of its array, as collapsed loops do."""
    inside = definitions(function.body.ops)
    is_launcher, replays = cache(launches), Replays(function, known)
    is_blocked_in_time = cache(partial(_is_blocked_in_time, known=known))

    @cache
    def from_the_region_in(loops: Loops, array: Value) -> Loops:
        array = known.aliases.underlying(array) if inner_views else array
        depths = (k for k, loop in enumerate(loops) if only_adds_in(loop, array, known))
        return loops[next(depths, len(loops)) :]

    found: Regions = {}
    for op, around in float32_additions(function.body.ops):
        launchers = tuple(filter(is_launcher, around))
        loops = from_the_region_in(around[len(launchers) :], op.array)
        if not any(isinstance(loop, nodes.Parallel) for loop in around):
            # Additions outside kernels are sampled across the launches between them.
            wider = from_the_region_in(around, op.array)
            loops = loops if wider and replays.must_repeat(wider[0], op.array) else wider
        if not loops:
            continue
        # A replay of a serial loop samples other terms, and must not round differently.
        in_kernel = isinstance(loops[0], nodes.Parallel)
        if not in_kernel and replays.must_repeat(loops[0], op.array):
            continue
        steps = from_the_region_in(launchers, op.array) if in_kernel else ()
        if steps and replays.must_repeat(steps[0], op.array):
            steps = ()
        if _may_pile_up(op, loops, inside, known) or (
            _piles_up_in(steps, _axes(op, inside, known), known)
            and not is_blocked_in_time(op.array, steps[0])
        ):
            found[op] = (steps or loops)[0]
    return found


def launches(loop: nodes.Repeat) -> bool:
    return any(isinstance(op, nodes.Parallel) for op in walk(loop.body.ops))


def summed_arrays(block: Sequence[Op]) -> set[Value]:
    """The float32 arrays that it adds to."""
    return {
        array for op in walk(block) for array in op.effects().adds if array.array.element is F32
    }


def float32_additions(
    block: Sequence[Op], around: Loops = ()
) -> Iterator[tuple[nodes.AddTo, Loops]]:
    for op in block:
        if isinstance(op, nodes.AddTo) and op.value.type is F32:
            yield op, around
        loops = (*around, op) if isinstance(op, nodes.Repeat) else around
        for inner in op.blocks:
            yield from float32_additions(inner.ops, loops)


def estimated_terms(
    nest: nodes.Repeat, array: Value, guess: int, current: Callable[[Value], Value] = lambda v: v
) -> Value:
    """Emit about how many terms `nest` adds to `array`. `guess` stands for unknown trips."""
    inside = definitions([nest])

    def counts(loop: nodes.Repeat) -> list[Value]:
        stops = isinstance(loop, nodes.Loop) and loop.stop is not FALSE
        return [
            build.i64(guess) if stops or count in inside else ops.maximum(current(count), 0)
            for count in loop.counts
        ]

    places = Counter(around for op, around in float32_additions([nest]) if op.array is array)
    terms = (
        build.product([build.i64(number), *(count for loop in around for count in counts(loop))])
        for around, number in places.items()
    )
    return reduce(ops.add, terms)


def only_adds_in(loop: nodes.Repeat, array: Value, known: Dependences) -> bool:
    """Whether all that `loop` does with an outer array is to add, through whatever handle."""
    footprint = known.footprint(loop)

    def is_harmless(op: Op) -> bool:
        if isinstance(op, nodes.Flush):  # It moves whatever it finds to a total.
            return True
        effects = effects_of(op)
        others = Counter(effects.reads + effects.writes) - Counter(effects.adds)
        if any(footprint.reaches(handle, array) for handle in others):
            return False
        return all(is_harmless(inner) for block in op.blocks for inner in block.ops)

    return array not in footprint.inside and is_harmless(loop)


def _unwrapped_indices(
    op: nodes.Access, inside: dict[Value, Op], known: Dependences
) -> list[Affine]:
    """Its indices, before any that is negative wraps round."""
    return [known.forms[before_wrapping(index, inside, modulo=False)[0]] for index in op.indices]


def _lands_on_few(
    op: nodes.AddTo, kernel: nodes.Parallel, inside: dict[Value, Op], known: Dependences
) -> bool:
    """Whether it is like `g[0] += v`, in a kernel that also reaches `g[i]` or `g[-1]`."""
    footprint, indices = known.footprint(kernel), _unwrapped_indices(op, inside, known)
    if not (ignored := set(kernel.counters).difference(*(index.terms for index in indices))):
        return False

    def is_short(atom: Value) -> bool:
        loop = inside[atom]
        if not (isinstance(loop, nodes.Loop) and atom is loop.counter):
            return False
        lengths = known.forms[loop.limit].terms
        return not any(n in kernel.extents or isinstance(inside.get(n), nodes.Dim) for n in lengths)

    def ends_by_data(atom: Value) -> bool:
        """Then nothing says how few of the elements it reaches."""
        loop = inside[atom]
        if not (isinstance(loop, nodes.Loop) and atom is loop.counter):
            return False
        varying = footprint.inside.intersection(known.forms[loop.limit].terms)
        return loop.stop is not FALSE or not all(
            isinstance(inside[n], nodes.Repeat) for n in varying
        )

    moving = footprint.inside.intersection(atom for index in indices for atom in index.terms)
    if moving.isdisjoint(kernel.counters) and any(map(ends_by_data, moving)):
        return True

    def neighbourhood(index: Affine) -> tuple[set[Value], bool] | None:
        """What it stays close to, if anything."""
        if not all(map(is_short, footprint.inside.intersection(index.terms))):
            return None
        return index.terms.keys() - footprint.inside, index.offset < 0

    def counts(index: Affine) -> set[Affine | None]:
        """Those of the loops that move it. None stands for any that change inside the kernel."""
        found: set[Affine | None] = set()
        for atom in footprint.inside.intersection(index.terms):
            if isinstance(loop := inside[atom], nodes.Repeat) and atom in loop.counters:
                terms = known.forms[loop.counts[loop.counters.index(atom)]].terms
                found.add(Affine(terms) if footprint.inside.isdisjoint(terms) else None)
            else:
                found.add(None)
        return found

    def may_be_narrower(own: Affine, theirs: Affine) -> bool:
        """As `g[j]` may be than `g[index[i]]`, or than `g[i]` unless both count to one length."""
        is_wide = None in counts(theirs) or not ignored.isdisjoint(theirs.terms)
        return is_wide and None not in counts(own) and not counts(theirs) <= counts(own)

    def is_one_column(axis: int) -> bool:
        """As `g[j, 0]` is, of rows that may be long and along which no addition moves."""
        if op.array.array.shape[axis] is not None or counts(indices[axis]):
            return False
        return any(map(counts, indices[:axis])) and not any(counts(o[axis]) for o in others)

    others = [_unwrapped_indices(o, inside, known) for o in footprint.accesses.get(op.array, ())]
    return any(map(is_one_column, range(len(indices)))) or any(
        neighbourhood(own) not in (None, neighbourhood(theirs)) or may_be_narrower(own, theirs)
        for other in others
        for own, theirs in zip(indices, other, strict=True)
    )


def _axes(op: nodes.AddTo, inside: dict[Value, Op], known: Dependences) -> list[set[Value]]:
    """What each of its indices depends on."""
    return [set(index.terms) for index in _unwrapped_indices(op, inside, known)]


def _is_blocked_in_time(array: Value, steps: nodes.Repeat, known: Dependences) -> bool:
    flushes = (op for op in walk([steps]) if isinstance(op, nodes.Flush) and op.in_time)
    return any(known.footprint(op).may_write(array) for op in flushes)


def _may_pile_up(
    op: nodes.AddTo, loops: Loops, inside: dict[Value, Op], known: Dependences
) -> bool:
    """Additions that iterations spread evenly over an array are left to privatisation."""
    axes = _axes(op, inside, known)
    if isinstance(kernel := loops[0], nodes.Parallel):
        counters = {counter for loop in loops for counter in loop.counters}
        from_data = any((known.footprint(kernel).inside & atoms) - counters for atoms in axes)
        if from_data and not known.owns(kernel, op.array):
            return True
        if _lands_on_few(op, kernel, inside, known):
            return True
    return _piles_up_in(loops, axes, known)


def _piles_up_in(loops: Loops, axes: Sequence[set[Value]], known: Dependences) -> bool:
    """Whether the trips of the serial ones may come back to an element very often."""
    terms = 1
    for loop in loops:
        moving = (known.footprint(loop).inside & atoms for atoms in axes)
        if isinstance(loop, nodes.Loop) and {loop.counter} not in moving:
            terms *= int(loop.limit.value) if isinstance(loop.limit, Const) else nodes.ENDLESS
    return bool(terms > nodes.Flush.TRIPS)
