"""A search as a reduction that finds its winning trips, which then run again.

loop(m, best, at) k:             first, last = loop(m) k: the trips whose f(k) is the least
    if f(k) < best:        ->    loop(best, at) k in (first, last): as it was
        best, at = f(k), k

Whatever else the loop does stays in a loop of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

from unspool.ad.winners import is_winner, replay_of
from unspool.analysis.dependence import Dependences
from unspool.analysis.searches import ExtremeSearch, search_in
from unspool.backends.gpu.lower.sharing import estimates
from unspool.backends.gpu.lower.sharing.distribution import Locations, can_share, kernel_of
from unspool.ir import build, nodes, ops
from unspool.ir.build import Values
from unspool.ir.core import FALSE, TRUE, Block, Function, Op, Primitive, Value, at, collect, const
from unspool.ir.traverse import Rewriter, block_captures, edited, outermost_loops
from unspool.passes.dead_code import prune
from unspool.passes.editing import rename


@dataclass(frozen=True)
class TripRanking:
    """A reduction of four variables, of which dead code elimination keeps those that are needed.

    They are the extreme term, the earliest trip to take part, and the first and last to have it.
    """

    extreme: Primitive

    def combine(self, left: Values, right: Values) -> Values:
        best = self.extreme(left[0], right[0])
        wins = [_is_best(side[0], best) for side in (left, right)]
        first, last = (
            ops.select(wins[0], ops.select(wins[1], outermost(a, b), a), b)
            for outermost, a, b in zip((ops.minimum, ops.maximum), left[2:], right[2:], strict=True)
        )
        return best, ops.minimum(left[1], right[1]), first, last


def rank_searches(
    function: Function, fixed_order: Locations
) -> tuple[Function, dict[Value, TripRanking]]:
    """Of a function that is one kernel. It also gives the counter of each ranking loop."""
    rankings: dict[Value, TripRanking] = {}
    for counter in [loop.counter for loop in outermost_loops(kernel_of(function).body.ops)]:
        trial, found = function, dict[Value, TripRanking]()
        while True:
            kernel, known = kernel_of(trial), Dependences(trial)
            loops = outermost_loops(kernel.body.ops)
            loop = next((each for each in loops if each.counter is counter), None)
            if loop is None or can_share(loop, kernel, known, fixed_order):
                function, rankings = trial, rankings | found
                break
            if (split := _split(trial, loop, known, found)) is None:
                break
            trial = split
    return function, rankings


def _split(
    function: Function, loop: nodes.Loop, known: Dependences, rankings: dict[Value, TripRanking]
) -> Function | None:
    """Take one search out of a loop, and add to `rankings`. What remains keeps its counter."""
    search = search_in(loop, known)
    if search is None or estimates.is_at_most([loop], estimates.LEAST_WORK):
        return None
    with collect():
        if estimates.likely_trips(loop, kernel_of(function), known) is None:
            return None
    params, results = [c.param for c in search.carries], [c.result for c in search.carries]
    whole = Block((loop.counter, *params), loop.body.ops, tuple(c.next for c in search.carries))
    step = replay_of(loop, whole, known)
    rest = prune(Block((), (loop,), tuple(v for v in loop.results[1:] if v not in results))).ops
    if step is None or not set(loop.body.params).isdisjoint(block_captures(step)):
        return None
    if any(param in params for op in rest for param in op.blocks[0].params):
        return None

    with at(loop.location), collect(list(rest)) as code:
        winners = _rank(loop.limit, search, step)
        ranking = code[-1]
        finals = _run_again(winners, [carry.init for carry in search.carries], step)
        renamed = dict(zip(results, finals, strict=True))
        renamed[loop.trips] = ops.maximum(loop.limit, 0)
    rankings[ranking.blocks[0].params[0]] = TripRanking(search.extreme)
    replaced: dict[Op, list[Op]] = {loop: code}
    body = replace(function.body, ops=edited(function.body.ops, replaced.get))
    return rename(replace(function, body=body), renamed)


def _rank(limit: Value, search: ExtremeSearch, step: Block) -> Values:
    """The trips that count, in order. Each is tried against the loop's start, or else the worst."""
    (best, *others), started = search.carries, search.started
    worst, nowhere = build.neutral(search.extreme, best.param.scalar), build.i64(nodes.ENDLESS)
    witness = next((carry for carry in others if carry in search.set_by_a_tie), best)
    # If a tie only changes the sign of a zero, a trip that lost to the start would look like one.
    hides_ties = witness is best and search.set_by_a_tie
    rival = worst if started or hides_ties else best.init

    def tried(
        k: Value, wanted: Sequence[nodes.Carry], mark: int, has_started: Value = TRUE
    ) -> Values:
        marks = (has_started if c is started else const(c.param.scalar, mark) for c in others)
        yields = tuple(step.yields[search.carries.index(carry)] for carry in wanted)
        return Rewriter().inline(prune(replace(step, yields=yields)), [k, rival, *marks])

    def trip(k: Value, record: Value, earliest: Value, first: Value, last: Value) -> Values:
        term, outcome = tried(k, [best, witness], 0)
        counts = _is_best(term, new := search.extreme(record, term))
        if witness is not best:  # Only this tells a tie with the start from a trip that lost to it.
            counts &= ops.ne(outcome, 0) | ops.ne(tried(k, [witness], 1)[0], 1)
        if started:
            earliest = ops.minimum(
                earliest, ops.select(tried(k, [started], 0, FALSE)[0], k, nowhere)
            )
        return (
            new,
            earliest,
            ops.select(_is_best(record, new), first, k),
            ops.select(counts, k, last),
        )

    _, *trips = build.for_(limit, [worst, nowhere, nowhere, build.i64(-1)], trip)
    return tuple(compress(trips, (started, True, search.set_by_a_tie)))


def _run_again(trips: Values, inits: Sequence[Value], step: Block) -> Values:
    """As a recurrence, so that no loop inside it is shared, and rounds otherwise than it did."""

    def turn(number: Value, previous: Value, *state: Value) -> Values:
        k = trips[0]
        for place, later in enumerate(trips[1:], 1):
            k = ops.select(number >= place, later, k)
        return build.if_(
            (k > previous) & (k < nodes.ENDLESS),
            lambda: (k, *Rewriter().inline(step, [k, *state])),
            lambda: (previous, *state),
        )

    return build.for_(len(trips), [build.i64(-1), *inits], turn)[1:]


def _is_best(term: Value, best: Value) -> Value:
    return is_winner(term, best) if term.scalar.is_float else ops.eq(term, best)
