"""Serial loops. `break`, `continue` and `return` become a stop flag and carried variables.

The body is traced on a guess at the type of each carried variable, and again on a wider one until
the guess holds. Types are remembered, so a nest costs time in proportion to its depth.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from unspool.frontend.flow import merging, paths
from unspool.frontend.flow.abstract_types import (
    AbstractMaybe,
    AbstractNumber,
    Fixed,
    class_and_parts,
    common_number_type,
    common_type,
)
from unspool.frontend.flow.joins import AbstractType, AbstractTypes, Arrival, Join
from unspool.frontend.symbolic.lists import is_dynamic
from unspool.frontend.symbolic.values import (
    ANYTHING,
    Invalid,
    Key,
    Number,
    Object,
    Owner,
    Struct,
    clock,
    expect,
    known_length,
)
from unspool.frontend.symbolic.views import View
from unspool.frontend.syntax.scopes import LoopFacts
from unspool.frontend.variables import list_sites
from unspool.frontend.variables.state import RESULT, Exit, Frame, Path, Tracer, Unreachable
from unspool.ir import build, nodes
from unspool.ir.core import FALSE, TRUE, Block, Const, Value, collect, emit, is_const
from unspool.ir.types import I64, U64

_FREE_ATTEMPTS = 3  # After these a guess can only widen, so that the search ends.
_MOST_ATTEMPTS = 100
_EXIT_FLAGS = {Exit.RETURN: "<returned>", Exit.BREAK: "<broke>"}
_AFTERWARDS = {Exit.RETURN: Exit.RETURN, Exit.BREAK: Exit.DONE, Exit.NONE: Exit.NONE}


@dataclass(frozen=True)
class SerialLoop:
    """`trip(k)` traces a trip. If there is a `test`, the loop goes on while that is true."""

    facts: LoopFacts
    limit: Value
    trip: Callable[[Value], object]
    test: Callable[[], Value] | None = None
    has_else: bool = False
    unroll: Callable[[], None] | None = None  # Asks for it, if the trips are few and known.


class _TracedBody:
    """The body, traced once."""

    def __init__(self, cx: Tracer, loop: SerialLoop, start: Path, abstracts: AbstractTypes) -> None:
        self.cx, self.loop, self.start, self.abstracts = cx, loop, start, abstracts
        self.join = join = Join(cx, cx.loops[-1], set())
        join.at_loop_head = True
        self.counter = Value(I64)
        self.params = [
            Value(t, _value_name(key))
            for key, abstract in abstracts.items()
            for t in abstract.types
        ]
        self.root = cx.new_path(start.variables)
        self._enter()
        self.head = Path([], dict(self.root.variables))
        cx.follow(self.root, lambda: loop.trip(self.counter))
        self.stops = self._finish()
        self.ends = paths.leaves(self.root)
        join.inside |= {self.counter, *self.params}
        for path in (self.root, *paths.descendants(self.root)):
            join.inside |= paths.defined(path.ops)

    def _enter(self) -> None:
        values = iter(self.params)
        with collect(self.root.ops):
            for key, abstract in self.abstracts.items():
                first = merging.content(self.start, key)
                if isinstance(first, View):
                    self.join.views[key[1],] = [first]
                self.root.variables[key] = abstract.build(self.join, values)

    def _finish(self) -> dict[Path, Value]:
        """The stop flag of each path that does not just go on."""
        cx, loop = self.cx, self.loop
        for path in paths.leaves(self.root):
            if path.exit in (Exit.NONE, Exit.CONTINUE):
                cx.path = path
                cx.leave(Exit.NONE, loop.facts.between)
        stops = {}
        if loop.test is not None:
            test = loop.test
            merging.settle(cx, self.root)
            if cx.path.exit is Exit.NONE:
                cx.follow(cx.path, lambda: stops.update({cx.path: ~test()}))
        for path in paths.leaves(self.root):
            if path.exit is not Exit.NONE:
                stops[path] = TRUE
            if path.exit is Exit.RETURN or (path.exit is Exit.BREAK and loop.has_else):
                path.variables[cx.frame, _EXIT_FLAGS[path.exit]] = Number(TRUE, weak=True)
        return stops

    def found(self, keep_head: bool) -> AbstractTypes:
        """The types that this trace calls for. With `keep_head` they cover the guess too."""
        changed = merging.changed_keys(self.head.variables, self.ends, self.join.birth)
        sources = [self.start, *([self.head] if keep_head else []), *self.ends]
        abstracts = {}
        for key in dict.fromkeys([*self.abstracts, *changed]):
            arrivals = [Arrival(merging.content(path, key), path, key) for path in sources]
            abstracts[key] = common_type(self.join, (key[1],), arrivals)
        return abstracts

    def outcomes(self) -> list[Exit]:
        """The ways in which the loop can end. A `break` differs only if there is an `else`."""
        limit, exits = self.loop.limit, {path.exit for path in self.ends}
        going = [self.stops.get(path, FALSE) for path in self.ends if path.exit is Exit.NONE]
        if is_const(limit, nodes.ENDLESS):
            going = [stop for stop in going if stop is not FALSE]
        broken = Exit.BREAK in exits
        possible = {
            Exit.RETURN: Exit.RETURN in exits,
            Exit.BREAK: broken and self.loop.has_else,
            Exit.NONE: going or not isinstance(limit, Const) or (broken and not self.loop.has_else),
        }
        return [exit for exit, can in possible.items() if can]

    def emit(self, abstracts: AbstractTypes) -> dict[Key, Object]:
        """Emit the `Loop`, and give what each carried variable holds after it."""
        join = self.join
        types = [param.type for param in self.params]
        first = merging.flatten(join, self.start, abstracts)
        join.returning = True
        rows = {}
        for path in self.ends:
            row = zip(merging.flatten(join, path, abstracts), self.params, strict=True)
            rows[path] = [self.stops.get(path, FALSE), *(p if v is None else v for v, p in row)]
        closed = paths.close(self.root, rows) or [TRUE, *self.params]
        body = Block((self.counter, *self.params), tuple(self.root.ops), _values(closed))
        with collect(self.start.ops):
            inits = paths.completed(first, types)
            results = build.fresh(body.params)
            emit(nodes.Loop(operands=(self.loop.limit, *inits), blocks=(body,), results=results))
            join.at_loop_head = False
            values = iter(results[1:])
            return {key: abstract.build(join, values) for key, abstract in abstracts.items()}


def _values(row: paths.Row) -> tuple[Value, ...]:
    return tuple(value for value in row if value is not None)


def _value_name(key: Key) -> str:
    return key[1].strip("<>")


def _owners(cx: Tracer, start: Path) -> dict[Hashable, Owner]:
    """Those whose variables are remembered, under names that are the same in the next trace.

    They are the frames in scope, which closures and consumers assign, and the lists.
    """
    owners: dict[Hashable, Owner] = {}
    for owner in dict.fromkeys(owner for owner, _ in start.variables):
        if isinstance(owner, Frame) and owner is not cx.frame:
            owners[owner.site, owner.scope] = owner
        elif isinstance(owner, Struct) and is_dynamic(owner) and not owner.originals:
            owners[list_sites.sites_of(cx, owner)] = owner
    return owners | {None: cx.frame}


def _first_guess(cx: Tracer, start: Path, keys: Sequence[Key]) -> AbstractTypes:
    remembered: Mapping[tuple[Hashable, str], AbstractType] = cx.assumptions.carried.get(
        cx.site, {}
    )
    abstracts: AbstractTypes = {}
    owners = _owners(cx, start)
    for (owner, name), abstract in remembered.items():
        if owner not in owners:
            continue
        key: Key = (owners[owner], name)
        guess = abstract.as_guess(merging.content(start, key))
        if guess is not None:
            abstracts[key] = guess
    for key in keys:
        first = merging.content(start, key)
        if key in abstracts:
            continue
        if isinstance(first, Number):
            abstract = AbstractNumber(first.type, first.weak)
            abstracts[key] = common_number_type(cx, [first]) if first.type is U64 else abstract
        elif first is None:
            abstracts[key] = AbstractMaybe(Fixed(ANYTHING), of_none=True)
    return abstracts


def run_serial(cx: Tracer, loop: SerialLoop) -> None:
    """Emit the loop. The paths that left it by `return`, or past its `else`, are left open."""
    start, frame, facts = cx.path, cx.frame, loop.facts
    certain = isinstance(loop.limit, Const)
    cx.leave(Exit.NONE, facts.entering if certain else facts.between)
    flags = {exit: (frame, name) for exit, name in _EXIT_FLAGS.items()}
    start.variables.update(dict.fromkeys(flags.values(), Number(FALSE, weak=True)))
    keys = [(frame, name) for name in sorted(facts.assigned) if (frame, name) in start.variables]
    cx.loops.append(next(clock))
    try:
        attempt, abstracts = _converge(cx, loop, start, _first_guess(cx, start, keys))
    finally:
        cx.loops.pop()
    start.variables.update(attempt.emit(abstracts))
    cx.path = start
    taken = {exit: expect(Number, start.variables.pop(key)).value for exit, key in flags.items()}
    outcomes = attempt.outcomes()
    if not outcomes:
        raise Unreachable
    *flagged, last = outcomes
    for exit in flagged:
        left, cx.path = paths.fork(cx, cx.path, taken[exit])
        left.exit = _AFTERWARDS[exit]
        if exit is Exit.RETURN:
            del cx.path.variables[frame, RESULT]
    cx.path.exit = _AFTERWARDS[last]


def _converge(
    cx: Tracer, loop: SerialLoop, start: Path, abstracts: AbstractTypes
) -> tuple[_TracedBody, AbstractTypes]:
    size = (cx.steps, cx.calls)
    for count in range(_MOST_ATTEMPTS):
        cx.steps, cx.calls = size
        attempt = _TracedBody(cx, loop, start, abstracts)
        guess, abstracts = abstracts, attempt.found(keep_head=count >= _FREE_ATTEMPTS)
        for key, abstract in abstracts.items():
            was_valid = not isinstance(merging.content(start, key), Invalid)
            thing = abstract.thing if isinstance(abstract, Fixed) else None
            if loop.unroll and was_valid and isinstance(thing, Invalid):
                abstracts[key] = Fixed(
                    replace(thing, remedy=partial(_remedy, cx, loop, start, key))
                )
        if _agree(start, guess, abstracts):
            names = {owner: name for name, owner in _owners(cx, start).items()}
            cx.assumptions.carried[cx.site] = {
                (names[owner], name): abstract
                for (owner, name), abstract in abstracts.items()
                if owner in names
            }
            return attempt, abstracts
        list_sites.require_finite(cx, guess.values(), abstracts.values(), class_and_parts)
    raise cx.error(
        "the types of the variables of this loop do not settle",
        "give each variable its final type before the loop",
    )


def _remedy(cx: Tracer, loop: SerialLoop, start: Path, key: Key) -> None:
    """A variable changes its kind from trip to trip, and is needed."""
    first = merging.content(start, key)
    if isinstance(first, list) and (known_length(loop.limit) or 0) > list_sites.MOST_FIXED:
        list_sites.prefer_dynamic(cx, first)
    assert loop.unroll is not None
    loop.unroll()


def _agree(start: Path, guess: AbstractTypes, found: AbstractTypes) -> bool:
    return all(
        abstract == guess.get(key, Fixed(merging.content(start, key)))
        for key, abstract in found.items()
    )
