"""Reverse mode of a search: only the term that won is differentiated, so the loop keeps no history.

    loop(best) k:                        loop(best, at) k:
        t = f(x[order[k]])                   t = f(x[order[k]]), without a derivative
        if t < best: best = t      ->        if t < best: best, at = t, order[k]
                                         best' = f'(x[at]), if anything won

A *chain* is the values that merely pass the variable on, through choices, branches and inner loops.
Beside each go *witnesses*: whether the term has won, whether it has since tied in a `min` or `max`,
and the inactive values that it used. A tie shares the gradient, so then the loop runs as written.
The value stays the loop's own: a replay may sum in another order, and `d == d.min()` must hold.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from unspool.ad.activity import active_values
from unspool.analysis.dependence import Dependences
from unspool.analysis.reductions import combiner
from unspool.ir import build, nodes, ops
from unspool.ir.build import Values
from unspool.ir.core import FALSE, TRUE, Apply, Block, Function, Op, Value
from unspool.ir.traverse import Rewriter, block_captures, definitions, edited, walk
from unspool.passes.dead_code import prune
from unspool.passes.editing import CompanionRewriter, unchecked

_MOST_WITNESSES = 12
_CHOICES = (ops.select, ops.minimum, ops.maximum)
_EXACT = {ops.absolute, ops.neg, ops.cast, ops.split_tie, *_CHOICES}


def replay_winners(source: Function, wrt: Sequence[int], of: Sequence[int]) -> Function:
    """Gives back `source` itself if it has no such loop."""
    function = replace(source, body=_threaded(source.body)) if source.for_gpu else source
    body, known = function.body, Dependences(function)
    loops = [op for op in walk(body.ops) if isinstance(op, nodes.Loop) and _may_choose(op)]
    if not loops:
        return source
    active = active_values(function, [body.params[k] for k in wrt], [body.yields[k] for k in of])
    searches = {loop: found for loop in loops if (found := _search_of(loop, active, known))}
    return _Replayer(searches).function(function) if searches else source


def _may_choose(loop: nodes.Loop) -> bool:
    """A quick test: whether a float that it carries comes from a choice, a branch or a loop."""
    choices = (op for op in loop.body.ops if not isinstance(op, Apply) or op.primitive in _EXACT)
    chosen = {value for op in choices for value in op.results if not value.is_array}
    return any(carry.next in chosen and carry.next.scalar.is_float for carry in loop.carries)


def replay_of(loop: nodes.Repeat, code: Block, known: Dependences) -> Block | None:
    """Some code of `loop` without its effects, if it gives the same when it runs after the loop."""

    def drop_outward_write(op: Op) -> list[Op] | None:
        return [] if isinstance(op, nodes.Write) and not known.is_local(loop, op.array) else None

    if any(op.effects().derives or op.effects().tapes for op in walk(code.ops)):
        return None
    code = prune(replace(code, ops=edited(unchecked(code.ops), drop_outward_write)))
    own, footprint = definitions(code.ops), known.footprint(loop)
    for op in walk(code.ops):
        if not (op.pure or isinstance(op, nodes.Access | nodes.Alloc | nodes.If | nodes.Loop)):
            return None
        outer = [v for v in op.operands if v.is_array and v not in own]
        if any(v in footprint.inside or footprint.may_write(v) for v in outer):
            return None
    return code


def is_winner(term: Value, best: Value) -> Value:
    return ops.eq(term, best) | ops.isnan(term)


def is_like_a_load(code: Block) -> bool:
    """Whether it is cheap, and rounds at most once, so that every device repeats it to the bit."""
    if not all(op.pure or isinstance(op, nodes.Load) for op in code.ops):
        return False
    applied = (op for op in code.ops if isinstance(op, Apply) and op.result.scalar.is_float)
    return sum(op.primitive.cost for op in applied if op.primitive not in _EXACT) <= 1


@dataclass(frozen=True)
class _Search:
    carry: nodes.Carry
    chain: set[Value]
    term: Value
    replay: Block  # From the witnesses to the term.
    in_two_passes: bool = False  # Whether a second loop finds the trip that won.
    in_a_tie: Block | None = None  # The whole loop, if ties can split the gradient.


def _search_of(loop: nodes.Loop, active: set[Value], known: Dependences) -> _Search | None:
    carries = [c for c in loop.carries if c.result in active and not c.result.is_array]
    return next(filter(None, (_search(loop, carry, active, known) for carry in carries)), None)


def _search(
    loop: nodes.Loop, carry: nodes.Carry, active: set[Value], known: Dependences
) -> _Search | None:
    finder = _ChainFinder(carry.param, active)
    chain, terms = finder.chain, finder.terms
    if not finder.follow(loop.body) or len(terms) != 1:
        return None
    if [value in chain for value in loop.body.yields] != [
        p is carry.param for p in loop.body.params
    ]:
        return None
    (term,), inside = terms, definitions([loop])
    if term not in active or term not in inside:
        return None
    link = inside[carry.next]
    is_extreme = isinstance(link, Apply) and link.primitive in (ops.minimum, ops.maximum)
    if is_extreme and link.operands == (carry.param, term) and len(loop.carries) == 1:
        # Two reductions can run across lanes, which a loop with witnesses cannot.
        again = replay_of(loop, Block((loop.counter,), loop.body.ops, (term,)), known)
        plain = loop.stop is FALSE and not loop.descending
        if again and plain and is_like_a_load(again) and carry.param not in block_captures(again):
            return _Search(carry, chain, term, again, in_two_passes=True)
    needed, witnesses, pending = set[Op](), list[Value](), [term]
    for value in pending:
        op = inside[value]
        if value in chain or (value in active and value not in op.results):
            return None
        if value not in active:
            witnesses.append(value)
        elif op not in needed:
            needed.add(op)
            inputs = block_captures(prune(_giving(op, active)))
            pending += [v for v in inputs if v in inside and v not in pending]
    if len(witnesses) > _MOST_WITNESSES or any(value.is_array for value in pending):
        return None
    code = [each for op in walk(loop.body.ops) if op in needed for each in _giving(op, active).ops]
    replay = replay_of(loop, Block(tuple(witnesses), tuple(code), (term,)), known)
    whole = replay_of(loop, Block((), (loop,), (carry.result,)), known) if finder.ties else None
    if replay is None or (finder.ties and whole is None):
        return None
    return _Search(carry, chain, term, replay, in_a_tie=whole)


def _threaded(block: Block) -> Block:
    """Hand each extreme on to its inner loop, so that a nest is one search, with one term.

    loop(best): max(best, loop(m = -inf): max(m, t))   ->   loop(best): loop(m = best): max(m, t)
    """
    code = []
    for op in block.ops:
        op = replace(op, blocks=tuple(map(_threaded, op.blocks))) if op.blocks else op
        if isinstance(op, nodes.Loop) and (inner := _partial_extreme(op)):
            inner = replace(inner, operands=(inner.limit, op.carries[0].param))
            body = Block(op.body.params, (*op.body.ops[:-2], inner), (FALSE, inner.results[1]))
            op = replace(op, blocks=(body,))
        code.append(op)
    return replace(block, ops=tuple(code))


def _partial_extreme(loop: nodes.Loop) -> nodes.Loop | None:
    """The inner loop, if each trip ends by taking in the extreme that one finds from scratch."""
    if loop.stop is not FALSE or len(loop.body.ops) < 2:
        return None
    inner, link = loop.body.ops[-2:]
    if not (isinstance(inner, nodes.Loop) and len(loop.carries) == 1 == len(inner.carries)):
        return None
    (carry,), (part,) = loop.carries, inner.carries
    if link.operands != (carry.param, part.result) or link.results != (carry.next,):
        return None
    extreme, scalar = combiner(loop, carry), part.init.scalar
    if extreme is None or extreme is ops.add or combiner(inner, part) is not extreme:
        return None
    return inner if scalar.is_float and part.init is build.neutral(extreme, scalar) else None


def _giving(op: Op, active: set[Value]) -> Block:
    """What computes the active results of `op`."""
    return prune(Block((), unchecked([op]), tuple(v for v in op.results if v in active)))


class _ChainFinder:
    def __init__(self, start: Value, active: set[Value]) -> None:
        self.active, self.ties = active, False
        self.chain, self.terms = {start}, set[Value]()
        # Other floats made from the chain. They lose their derivative, so may only be compared.
        self.compared: set[Value] = set()

    def follow(self, block: Block) -> bool:
        """Extend the chain through a block. False if any derivative could use it otherwise."""
        return all(map(self.step, block.ops)) and self.compared.isdisjoint(block.yields)

    def merge(self, result: Value, *sources: Value) -> None:
        if not self.chain.isdisjoint(sources):
            self.chain.add(result)
            self.terms.update(value for value in sources if value not in self.chain)

    def step(self, op: Op) -> bool:
        chain = self.chain
        is_user = any(value in chain or value in self.compared for value in op.operands)
        match op:
            case Apply() if op.result in self.active and op.primitive is ops.split_tie:
                self.merge(op.result, *op.operands[:3])
                self.ties |= is_user
                return not is_user or op.operands[0] in chain
            case Apply() if op.result in self.active:
                self.merge(op.result, *op.operands[-2:])
                return not is_user or op.primitive in _CHOICES
            case Apply():
                if is_user and op.result.scalar.is_float and op.primitive is not ops.stop_gradient:
                    self.compared.add(op.result)
                return True
            case nodes.If():
                followed = all(map(self.follow, op.blocks))
                for merged in zip(op.results, *(arm.yields for arm in op.blocks), strict=True):
                    self.merge(*merged)
                return followed
            case nodes.Loop():
                chain.update(v for c in op.carries if c.init in chain for v in (c.param, c.result))
                followed = self.compared.isdisjoint(op.operands) and self.follow(op.body)
                return followed and all((c.next in chain) == (c.param in chain) for c in op.carries)
        captured = {value for block in op.blocks for value in block_captures(block)}
        return not is_user and captured.isdisjoint(chain) and captured.isdisjoint(self.compared)


class _Replayer(CompanionRewriter):
    def __init__(self, searches: dict[nodes.Loop, _Search]) -> None:
        super().__init__()
        self.searches = searches
        self.search: _Search | None = None  # The one that is being copied.
        self.witnesses: dict[Value, Values] = {}  # For each value of its chain.

    def rewrite(self, op: Op) -> Sequence[Value]:
        if self.search is None:
            if not isinstance(op, nodes.Loop) or (search := self.searches.get(op)) is None:
                return self.copy(op)
            return (self.searched_twice if search.in_two_passes else self.searched)(op, search)
        if self.search.chain.isdisjoint(op.results):
            return self.copy(op)
        return self.choice(op) if isinstance(op, Apply) else self.witnessed(op)

    def searched_twice(self, loop: nodes.Loop, search: _Search) -> Sequence[Value]:
        trips, found = self.copy(loop)
        best, init = ops.stop_gradient(found), self[search.carry.init]

        def earliest(k: Value, first: Value) -> Values:
            (term,) = self.inline(search.replay, [k])
            return (ops.minimum(first, ops.select(is_winner(term, best), k, trips)),)

        (first,) = build.for_(self[loop.limit], [trips], earliest)
        won = ~is_winner(init, best) & (first < trips)
        (again,) = build.if_(won, lambda: self.inline(search.replay, [first]), lambda: [init])
        return trips, ops.replayed(best, again)

    def searched(self, loop: nodes.Loop, search: _Search) -> Sequence[Value]:
        carry, params = search.carry, search.replay.params
        blanks = (build.i64(-1) if v is loop.counter else build.zero(v.scalar) for v in params)
        self.search = replace(search, chain=search.chain | {carry.result})
        results = list(self.witnessed(loop, start=(FALSE, FALSE, *blanks)))
        self.search = None
        won, tied, *witnesses = self.witnesses[carry.result]
        if (
            loop.counter in params
        ):  # The number of the trip tells, and the flag need not be carried.
            won = witnesses[params.index(loop.counter)] >= 0
        copier, init = Rewriter(self.mapping), self[carry.init]
        alone = partial(
            build.if_, won, partial(copier.inline, search.replay, witnesses), lambda: [init]
        )
        whole = search.in_a_tie
        (again,) = build.if_(tied, partial(copier.inline, whole), alone) if whole else alone()
        place = loop.results.index(carry.result)
        results[place] = ops.replayed(results[place], again)
        return results

    def passed_on(self, value: Value) -> Values:
        """A value of the chain, or the term, and then its witnesses."""
        assert self.search
        if value is not self.search.term:
            return (self[value], *self.witnesses[value])
        return (ops.stop_gradient(self[value]), TRUE, FALSE, *self.map(self.search.replay.params))

    def choice(self, op: Apply) -> Sequence[Value]:
        if op.primitive is ops.split_tie:
            chosen_one, won, tied, *used = self.passed_on(op.operands[0])
            self.witnesses[op.result] = (won, tied | ops.eq(*self.map(op.operands[1:3])), *used)
            return [chosen_one]
        (x, *if_x), (y, *if_y) = map(self.passed_on, op.operands[-2:])
        if op.primitive is ops.select:
            first = self[op.operands[0]]
        else:  # The first NaN stays.
            first = (x <= y if op.primitive is ops.minimum else x >= y) | ops.isnan(x)
        chosen = (ops.select(first, a, b) for a, b in zip(if_x, if_y, strict=True))
        self.witnesses[op.result] = tuple(chosen)
        return [op.primitive(*self.map(op.operands[:-2]), x, y)]

    def received(self, value: Value, parts: Values) -> Value:
        self.witnesses[value] = parts[1:]
        return parts[0]

    def witnessed(self, op: Op, start: Values = ()) -> Sequence[Value]:
        """A branch or a loop, with further results for the witnesses. `start` begins the chain."""
        assert self.search
        places = [k for k, result in enumerate(op.results) if result in self.search.chain]
        if start:
            given = enumerate(self.map(op.operands))
            start = (*(ops.stop_gradient(v) if k in places else v for k, v in given), *start)
        types = [value.type for value in (TRUE, TRUE, *self.search.replay.params)]
        return self.region(op, places, types, start)
