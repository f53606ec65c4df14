"""Loop rerolling: a run of calls, and the glue code between them, as a loop over the call sites.

    a = f(x[0], a)               loop(n, a) t:
    a = g(x[1], a)      ->           a = if t % 2: g(x[t], a) else: f(x[t], a)
    a = f(x[2], a) ...

A trip runs one call and then its glue, each by a switch over the distinct templates. What they
give goes to registers that the loop carries, and to an array if it is needed after the register
has been reused. Literals and captures that differ are computed from the counter, or looked up.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

from unspool.analysis.chunks import Chunk
from unspool.ir import build, ops
from unspool.ir.core import FALSE, Const, Op, Value, collect, emit, emit_all
from unspool.ir.types import I64, Type
from unspool.passes.calls.inline import SiteLoop
from unspool.passes.calls.machine import State, branch, placeholder
from unspool.passes.calls.templates import emit_as_one

_MOST_SELECTS = 4  # For one table. A longer one is an array.
_LONGEST_PERIOD = 8


@dataclass(frozen=True)
class _ValueSource:
    """Where a value is found: outside the loop, in a register, or in what that held in a trip."""

    value: Value
    register: Value | None = None
    trip: int | None = None
    assigned: frozenset[Value] = frozenset()  # The registers that have been written by then.

    @property
    def way(self) -> Hashable:
        """Sources of one way are read by the same code."""
        is_plain = self.register is not None and self.trip is None
        own = self.value if self.value.is_array and not is_plain else None
        return self.register, is_plain, own


@dataclass
class _Template:
    chunks: dict[int, Chunk] = field(default_factory=dict)  # By trip.
    sources: dict[int, list[_ValueSource]] = field(default_factory=dict)  # Of each chunk's inputs.
    outputs: dict[int, Value] = field(default_factory=dict)  # A register for a result's place.
    taken: Counter[Type] = field(default_factory=Counter)


def reroll(trips: Sequence[Sequence[Chunk]], wanted: Iterable[Value]) -> dict[Value, Value]:
    """Emit a loop whose trips run these chunks. Gives what stands for the `wanted` results."""
    return _Reroller(trips, wanted).run()


class _Reroller:
    def __init__(self, trips: Sequence[Sequence[Chunk]], wanted: Iterable[Value]) -> None:
        self.count = len(trips)
        self.phases: list[dict[Hashable, _Template]] = [defaultdict(_Template) for _ in trips[0]]
        steps = [(t, k, chunk) for t, chunks in enumerate(trips) for k, chunk in enumerate(chunks)]
        self.banks: list[dict[Hashable, Value]] = [{} for _ in self.phases]  # The registers.
        made = {}
        for trip, phase, chunk in steps:
            template = self.phases[phase][chunk.key]
            template.chunks[trip] = chunk
            made.update({v: (trip, phase, template, k) for k, v in enumerate(chunk.results)})
        wanted = [value for value in wanted if value in made]

        homes: dict[Value, tuple[Value, int]] = {}
        for value in (*(v for _, _, chunk in steps for v in chunk.inputs), *wanted):
            if value in made:
                trip, phase, template, place = made[value]
                if place not in template.outputs:
                    template.taken[value.type] += 1
                    name = (value.type, template.taken[value.type])
                    template.outputs[place] = self.banks[phase].setdefault(name, value.fresh())
                homes[value] = template.outputs[place], trip

        held: State = {}

        def source(value: Value) -> _ValueSource:
            if value not in homes:
                return _ValueSource(value, assigned=assigned)
            register, trip = homes[value]
            return _ValueSource(value, register, None if held[register] is value else trip)

        for trip, phase, chunk in steps:
            template, assigned = self.phases[phase][chunk.key], frozenset(held)
            template.sources[trip] = list(map(source, chunk.inputs))
            held.update({r: chunk.results[place] for place, r in template.outputs.items()})
        self.finals = list(map(source, wanted))

        self.counter = Value(I64)
        self.prologue: list[Op] = []
        self.inits: State = {}
        self.array = cache(self._array)
        templates = [template for phase in self.phases for template in phase.values()]
        read = [s for template in templates for row in template.sources.values() for s in row]
        self.past = [s for s in (*read, *self.finals) if s.trip is not None]
        # An array cannot hold handles, so an old handle gets a register of its own.
        self.keepers = {s.value: s for s in self.past if s.value.is_array}
        self.histories: dict[Value | None, Value] = {}

    def run(self) -> dict[Value, Value]:
        for source in self.past:
            if not source.value.is_array and source.register not in self.histories:
                self.histories[source.register] = build.alloc(source.value.scalar, [self.count])
        carried = [*(r for bank in self.banks for r in bank.values()), *self.keepers]
        params = (self.counter, *build.fresh(carried))

        def trip(_: Value, *values: Value) -> list[Value]:
            state = dict(zip(carried, values, strict=True))
            for templates, bank in zip(self.phases, self.banks, strict=True):
                cases = [(t.chunks, partial(self.template, t, state)) for t in templates.values()]
                state = state | self.switch(cases, state)
                state |= self.remember(list(bank.values()), state)
            return [FALSE, *(state[register] for register in carried)]

        body = build.block(params, trip)
        emit_all(self.prologue)
        inits = [self.inits[r] if r in self.inits else placeholder(r) for r in carried]
        operands = (build.i64(self.count), *inits)
        loop = emit(SiteLoop(operands=operands, blocks=(body,), results=build.fresh(params)))
        state = dict(zip(carried, loop.results[1:], strict=True))
        return {source.value: self.read({0: source}, state) for source in self.finals}

    def remember(self, bank: Sequence[Value], state: State) -> State:
        for register in bank:
            if register in self.histories:
                build.store(self.histories[register], [self.counter], state[register])
        kept = {}
        for value, source in self.keepers.items():
            if source.register is not None and source.register in bank:
                now, before = [state[source.register]], [state[value]]
                is_due = ops.eq(self.counter, source.trip or 0)
                (kept[value],) = build.if_(is_due, now.copy, before.copy)
        return kept

    def template(self, template: _Template, state: State) -> State:
        @cache
        def read(column: tuple[_ValueSource, ...]) -> Value:
            sources = self.started(dict(zip(template.sources, column, strict=True)))
            ways: dict[Hashable, dict[int, _ValueSource]] = defaultdict(dict)
            for trip, source in sources.items():
                ways[source.way][trip] = source
            like = column[0].value

            def case(sources: dict[int, _ValueSource]) -> State:
                return {like: self.read(sources, state)}

            return self.switch([(way, partial(case, way)) for way in ways.values()], {})[like]

        columns = zip(*template.sources.values(), strict=True)
        results = emit_as_one(template.chunks, list(map(read, columns)))
        return {register: results[place] for place, register in template.outputs.items()}

    def started(self, sources: dict[int, _ValueSource]) -> dict[int, _ValueSource]:
        """Where only the first trip reads from outside, the register starts with that value."""
        (trip, first), *rest = sources.items()
        if first.register is not None or len({source.way for _, source in rest}) != 1:
            return sources
        register = rest[0][1].register
        if register is None or rest[0][1].trip is not None or register in first.assigned:
            return sources
        fits = self.inits.setdefault(register, first.value) is first.value
        return sources | {trip: _ValueSource(first.value, register)} if fits else sources

    def read(self, sources: Mapping[int, _ValueSource], state: State) -> Value:
        """The value in each trip, from sources of one way."""
        first = next(iter(sources.values()))
        if first.register is None:
            return self.table({trip: source.value for trip, source in sources.items()})
        if first.trip is None:
            return state[first.register]
        if first.value.is_array:
            return state[first.value]
        when = self.table({trip: build.i64(source.trip or 0) for trip, source in sources.items()})
        return build.load(self.histories[first.register], [when])

    def switch(
        self, cases: Sequence[tuple[Iterable[int], Callable[[], State]]], before: State
    ) -> State:
        """Run the case that lists the present trip, by a binary search."""
        numbers = {trip: build.i64(k) for k, (trips, _) in enumerate(cases) for trip in trips}
        number = self.table(dict(sorted(numbers.items())))

        def search(low: int, high: int) -> State:
            if low + 1 == high:
                return cases[low][1]()
            middle = (low + high) // 2
            arms = partial(search, low, middle), partial(search, middle, high)
            return branch(number < middle, arms, before.__getitem__)

        return search(0, len(cases))

    def table(self, entries: Mapping[int, Value]) -> Value:
        """Emit the entry for the present trip, which is one of the keys."""
        if (runs := _runs(entries)) is not None:
            return _selected(self.counter, runs)
        if (line := _line(entries)) is not None:
            return self.counter * line[0] + line[1]
        for period in range(2, _LONGEST_PERIOD + 1):
            folded = {trip % period: value for trip, value in entries.items()}
            repeats = all(folded[trip % period] is value for trip, value in entries.items())
            if repeats and (runs := _runs(dict(sorted(folded.items())), period)) is not None:
                return _selected(self.counter % period, runs)
        return build.load(self.array(tuple(entries.items())), [self.counter])

    def _array(self, entries: tuple[tuple[int, Value], ...]) -> Value:
        with collect(self.prologue):
            array = build.alloc(entries[0][1].scalar, [self.count])
            for trip, value in entries:
                build.store(array, [trip], value)
        return array


def _runs(
    entries: Mapping[int, Value], most: int = _MOST_SELECTS
) -> list[tuple[int, Value]] | None:
    """The entries at which the value changes, if they are few."""
    runs: list[tuple[int, Value]] = []
    for key, value in entries.items():
        if not runs or runs[-1][1] is not value:
            runs.append((key, value))
    return runs if len(runs) <= most else None


def _selected(key: Value, runs: Sequence[tuple[int, Value]]) -> Value:
    chosen = runs[0][1]
    for start, value in runs[1:]:
        chosen = ops.select(key < start, chosen, value)
    return chosen


def _line(entries: Mapping[int, Value]) -> tuple[int, int] | None:
    """The slope and the offset, if the entries are integers on a line."""
    points = [
        (t, int(v.value)) for t, v in entries.items() if isinstance(v, Const) and v.type is I64
    ]
    if len(points) < len(entries):
        return None
    (x0, y0), (x1, y1), *_ = points
    slope = (y1 - y0) // (x1 - x0)
    return (slope, y0 - slope * x0) if all(y == y0 + slope * (x - x0) for x, y in points) else None
