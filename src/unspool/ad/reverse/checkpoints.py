"""The adjoint of a serial loop whose history may not fit: rerun it in stretches from checkpoints.

    while trips are left:
        while they are more than a stretch: push the state; run on without a tape
        run the last stretch with a tape, and reverse it
        pop the state

A stretch is sized by the last one's tape. If its trips turn out to tape more, it ends early and
*waits* on the tape, while the trips after it are reversed. So a stretch of uneven trips may fill
only half of what is free.

The state is the carried values and what the loop's arrays hold, which is restored in place. SIMD
lanes follow the schedule of the longest among them, so that they can share one tape.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from unspool.ad import arrays
from unspool.ad.reverse import schedule, state, tape_sizes
from unspool.ad.reverse.grown_lists import at_final_length
from unspool.ad.reverse.program import ShadowedFunction
from unspool.ad.reverse.sweep import Reversal, Sweep
from unspool.analysis.aliases import Aliases
from unspool.analysis.effects import touched, written_roots
from unspool.analysis.overwrites import Overwrites
from unspool.ir import build, nodes, ops
from unspool.ir.core import FALSE, TRUE, Apply, Block, Op, Value, collect, emit
from unspool.ir.effects import combined
from unspool.ir.notes import Recording
from unspool.ir.traverse import Rewriter, captures, definitions, edited, walk
from unspool.ir.types import I64
from unspool.passes.editing import unchecked

_MOST_LANES = 64  # That share a tape. Sizes that are not measured allow for them.


def should_checkpoint(sweep: Sweep, loop: nodes.Loop) -> bool:
    if loop.counter in sweep.program.taped:
        return False
    stale = sweep.stale_arrays(loop, [loop])
    if sweep.setting.in_kernel and not all(map(sweep.program.is_local, stale)):
        return False  # An iteration cannot wind back an array that it shares with others.
    return not tape_sizes.sweeps_over(loop, stale)


def reverse_from_checkpoints(sweep: Sweep, loop: nodes.Loop) -> list[Op]:
    """The forward loop runs as it is, after a snapshot of what it is going to overwrite."""
    repeated, columns = at_final_length(loop, sweep.program.aliases)
    stale, empty = sweep.stale_arrays(loop, [loop]), state.empty_stacks(sweep.scope, loop)
    stale = [array for array in stale if all(array is not column.init for column in columns)]
    with collect() as forward:
        entry = {array: sweep.snapshot(array) for array in stale if array not in empty}
        emit(loop)
        finals, read = {c.param: c.result for c in columns}, touched([repeated], nodes.Load)
        for column in columns:
            if column.param in read and sweep.overwrites.after(loop, column.result):
                finals[column.param] = sweep.snapshot(column.result)
    sweep.program.assigned_once |= {array for array in finals if not array.array.gradient}
    rerun, renewed = _Rerun(sweep, repeated), empty | _lone_stacks(loop, stale, sweep.program)

    def body(*adjoints: Value) -> Sequence[Value]:
        copier = Rewriter(finals)
        copier.run(renewed.values())  # A new stack is as good, and the old one need not be kept.
        for array, snapshot in entry.items():
            build.copy_into(copier[array], snapshot, sweep.setting.in_kernel)
        adjoints = copier.inline(build.block(build.fresh(adjoints), rerun.reverse), adjoints)
        for column in columns:
            if column.param.array.gradient:
                _move(column.result, column.init, build.shape(column.init))
        return adjoints

    ends = [sweep.adjoint(v) for v in (*rerun.captured, *(c.result for c in rerun.active))]
    adjoints = sweep.replay(build.block(build.fresh(ends), body), ends)
    sweep.adjoints.update(zip(rerun.captured, adjoints, strict=False))
    for carry, adjoint in zip(rerun.active, adjoints[len(rerun.captured) :], strict=True):
        sweep.accumulate(carry.init, adjoint)
    return forward


def _lone_stacks(
    loop: nodes.Loop, arrays: Sequence[Value], program: ShadowedFunction
) -> dict[Value, Op]:
    """The stacks among `arrays` to which `loop` has no other handle, with their allocations."""
    handles = [value for value in captures([loop]) if value.is_array]
    return {
        array: program.definitions[array]
        for array in arrays
        if state.is_stack(program.definitions.get(array))
        and sum(array in program.aliases.roots(handle) for handle in handles) == 1
    }


class _Allowance(NamedTuple):
    trips: Value  # Of the longest lane.
    room: Value  # Bytes for the tape of one stretch of even trips.
    ceiling: Value  # Of the history, with the checkpoints.
    checkpoint_bytes: Value
    least_room: Value
    first_stretch: Value  # In trips.
    checkpoints: Value
    reserve: Value  # More of them, once the first stretch has been measured.
    most_sweeps: Value


class _Progress(NamedTuple):
    """The trips before `end` are left, and the state is that before trip `first`."""

    end: Value
    first: Value
    stretch: Value
    free: Value  # Checkpoints.
    is_taped: Value  # Whether the trips from `first` on are one that has waited.


class _Rerun:
    """Emits the schedule, in the values of the forward code.

    `stretch` is the loop from trip `first` on, for `count` trips, with its variables beginning at
    `starts`. It and its `reversal` are templates, which the schedule copies with those filled in.
    """

    def __init__(self, sweep: Sweep, loop: nodes.Loop) -> None:
        self.loop, self.program, self.in_kernel = loop, sweep.program, sweep.setting.in_kernel
        self.captured, self.active = sweep.captured(loop), sweep.active_carries(loop)
        self.trips = loop.limit if loop.stop is FALSE else loop.trips
        self.inits = loop.operands[1:]

        self.first, self.count = Value(I64), Value(I64)
        self.starts = build.fresh(loop.results[1:])
        self.stretch = _stretch_of(loop, self.first, self.count, self.starts)

        aliases = self.program.aliases
        self.needless_writes = _needless_writes(loop, self.program)  # A rerun leaves these out.
        self.changing = _changing_arrays(self.stretch, self.program)  # A checkpoint copies these.
        self.fresh = state.fresh(loop, aliases)  # A checkpoint keeps these alive.
        # A rerun makes new shadows, and what the old ones have gathered must move over.
        self.remade = [place for place in self.fresh if self.starts[place].array.gradient]
        self.slot = nodes.Slot()
        self.array_slots = [nodes.Slot() for _ in self.changing]

        self.seeds = build.fresh([*self.captured, *(carry.result for carry in self.active)])
        self.reversal = self.reverse_stretch(sweep)
        (taping,) = self.reversal.forward
        assert isinstance(taping, nodes.Loop)
        self.taping, self.is_uneven = taping, tape_sizes.is_uneven(taping)

    def reverse_stretch(self, sweep: Sweep) -> Reversal:
        pairs = zip(self.loop.carries, self.starts, strict=True)
        starts = [start for carry, start in pairs if sweep.active_scalars([carry.param])]
        results = [carry.result for carry in self.active]
        self.program.active.update(starts, results)
        setting = replace(sweep.setting, first_run=False, taped=self.stretch)
        return Sweep(self.program, Block((), (self.stretch,), ()), setting).reverse(
            zip([*self.captured, *results], self.seeds, strict=True), [*self.captured, *starts]
        )

    def again(self, forward: Sequence[Op]) -> tuple[Op, ...]:
        """Code for a second run: the first has made its checks, and some of its writes."""
        return edited(unchecked(forward), lambda op: [] if op in self.needless_writes else None)

    def copier(self, first: Value, end: Value, carried: Sequence[Value]) -> Rewriter:
        """Copies a stretch for the trips from `first` up to `end`, or up to this lane's last."""
        copier = Rewriter({self.first: first, self.count: ops.minimum(end, self.trips) - first})
        copier.bind(self.starts, carried)
        return copier

    def tape(self, copier: Rewriter, room: Value | None) -> tuple[Value, Value]:
        """Run a stretch forward, until it has filled `room`. Gives its trips and its bytes."""
        before, taping = schedule.history_used(), self.taping
        if room is not None:
            ceiling, body = before + room, taping.body
            with collect(list(body.ops)) as trip:
                is_full = schedule.history_exceeds(ceiling)
            body = Block(body.params, tuple(trip), (is_full, *body.yields[1:]))
            taping = replace(taping, blocks=(body,))
        copier.run(self.again([taping]))
        return copier[taping.trips], schedule.history_used() - before

    def untape(
        self, copier: Rewriter, pending: Sequence[Value], is_new: Value = TRUE
    ) -> list[Value]:
        """Gives what is pending before the stretch: adjoints, then remade shadows."""

        def move_shadows() -> None:
            for place, old in zip(self.remade, pending[len(self.seeds) :], strict=True):
                _move(old, copier[self.loop.carries[place].result], build.shape(old))

        build.if_(is_new, move_shadows)
        copier.bind(self.seeds, pending[: len(self.seeds)])
        copier.run(self.reversal.backward)
        return [*copier.map([*self.reversal.adjoints, *(self.starts[k] for k in self.remade)])]

    def state_arrays(self, carried: Sequence[Value]) -> tuple[Value, ...]:
        """The changing arrays, where the loop's variables hold `carried`."""
        variables = dict(zip(self.loop.body.params[1:], carried, strict=True))
        return tuple(variables.get(array, array) for array in self.changing)

    def push_state(self, first: Value, carried: Sequence[Value]) -> None:
        for array, slot in zip(self.state_arrays(carried), self.array_slots, strict=True):
            if self.in_kernel:
                arrays.push_elements(slot, array)
            else:
                build.push(slot, [arrays.copy_of(array, build.shape(array))])
        build.push(self.slot, [FALSE, first, *carried])

    def pop_state(self) -> Sequence[Value]:
        """Gives whether a stretch waits there, its first trip and the carried values."""
        waits, first, *carried = build.pop(self.slot, [FALSE, self.first, *self.starts])

        def restore() -> None:
            pairs = zip(self.state_arrays(carried), self.array_slots, strict=True)
            for array, slot in reversed(list(pairs)):
                if self.in_kernel:
                    arrays.pop_elements(slot, array)
                else:
                    build.copy_into(array, build.pop(slot, [array])[0])

        waits = waits if self.is_uneven else FALSE
        build.if_(~waits, restore)
        return [waits, first, *carried]

    def state_bytes(self, carried: Sequence[Value]) -> Value:
        fresh = (carried[place] for place in self.fresh)
        return tape_sizes.total_bytes([*self.state_arrays(carried), *fresh])

    def plan(self, trips: Value) -> _Allowance:
        inits, lanes = self.inits, _MOST_LANES if self.in_kernel else 1
        nested = any(isinstance(op, nodes.HistoryBudget) for op in walk(self.reversal.backward))
        room = schedule.half_of_free_budget(nested)
        ends = [c.result if k in self.fresh else c.init for k, c in enumerate(self.loop.carries)]
        contents = ops.maximum(self.state_bytes(inits), self.state_bytes(ends))
        size = (contents + tape_sizes.record_bytes([trips, *inits])) * lanes
        least = schedule.least_checkpoints(trips)
        ceiling = schedule.history_used() + room * 2
        for_bisection = least * size if self.is_uneven else 0
        checkpoints = schedule.checkpoint_count(least, ops.maximum(room - for_bisection, 0), size)

        # A tape smaller than one checkpoint saves nothing, however small the budget.
        room = ops.maximum(room, contents)
        per_trip = tape_sizes.bytes_per_trip(self.taping, inits)
        stretch = build.i64(1)
        if per_trip is not None:
            stretch = schedule.stretch_that_fits(room, per_trip * lanes)
        # A checkpoint copies all the rows of a stack, so a short recursion must not need one.
        if any(state.is_stack(self.program.definitions.get(array)) for array in self.changing):
            stretch = ops.maximum(stretch, nodes.MAX_DEPTH)
        # Until the stretch is known, they might land on every one of many cheap trips.
        early = least if per_trip is None and self.changing else checkpoints
        reserve = checkpoints - early
        return _Allowance(trips, room, ceiling, size, contents, stretch, early, reserve, least)

    def room(self, plan: _Allowance, stretch: Value) -> Value:
        """The bytes that a stretch may tape now. If it has to wait, its other trips need some."""
        if not self.is_uneven:
            return plan.room
        for_bisection = (schedule.least_checkpoints(stretch) - 1) * plan.checkpoint_bytes
        free = plan.ceiling - schedule.history_used() - for_bisection
        return ops.maximum(free >> 1, plan.least_room)

    def advance(
        self, plan: _Allowance, now: _Progress, is_taped: Value, carried: Sequence[Value]
    ) -> Sequence[Value]:
        """Leave checkpoints and run on, until the end is at most a stretch away.

        Gives the number of free checkpoints, the trip reached, and the carried values before it.
        """

        def is_far(free: Value, first: Value, *carried: Value) -> Value:
            return (now.end - first > now.stretch) & ~is_taped

        def leap(free: Value, first: Value, *carried: Value) -> list[Value]:
            self.push_state(first, carried)
            left = now.end - first
            further = first + schedule.trips_to_advance(left, now.stretch, free, plan.most_sweeps)
            copier = self.copier(first, further, carried)
            copier.run(self.again([self.stretch]))
            return [free - 1, further, *copier.map(self.stretch.results[1:])]

        return build.while_(is_far, [now.free, now.first, *carried], leap)

    def last_stretch(
        self, plan: _Allowance, now: _Progress, carried: Sequence[Value], pending: Sequence[Value]
    ) -> Sequence[Value]:
        """Tape the last stretch that is left, and reverse it unless it has to wait."""
        is_taped = now.is_taped if self.is_uneven else FALSE
        free, first, *carried = self.advance(plan, now, is_taped, carried)
        room = self.room(plan, now.stretch)
        copier = self.copier(first, now.end, carried)
        count = copier[self.count]
        copier.bind([self.count], [ops.select(is_taped, 0, count)])
        trips, taped = self.tape(copier, room if self.is_uneven else None)
        copier.bind([self.count], [count])
        reached = now.end
        if self.is_uneven:
            reached = ops.select(is_taped, now.end, first + schedule.lockstep(trips))
        per_trip = taped // (reached - first)

        def wait() -> list[Value]:
            build.push(self.slot, [TRUE, first, *carried])
            stretch = schedule.next_stretch(now.stretch, self.room(plan, now.stretch), per_trip)
            later = _Progress(now.end, reached, stretch, free, FALSE)
            return [*later, *copier.map(self.stretch.results[1:]), *pending]

        def reverse() -> list[Value]:
            earlier = self.untape(copier, pending, ~is_taped)
            waits, start, *saved = build.if_(
                first > 0, self.pop_state, lambda: [FALSE, first, *carried]
            )
            stretch = schedule.next_stretch(now.stretch, room, per_trip)
            stretch = ops.select(is_taped, now.end - first, stretch)
            freed = ops.select(waits, free, free + 1)
            freed += ops.select(ops.eq(now.end, plan.trips), plan.reserve, 0)
            return [*_Progress(first, start, stretch, freed, waits), *saved, *earlier]

        return build.if_(reached < now.end if self.is_uneven else FALSE, wait, reverse)

    def reverse(self, *adjoints: Value) -> Sequence[Value]:
        """Emit the whole schedule, which takes `adjoints` from after the loop to before it."""
        pending = [*adjoints, *(self.loop.carries[place].result for place in self.remade)]
        zero = build.i64(0)
        if not any(isinstance(op, nodes.Push) for op in walk([self.taping])):
            copier = self.copier(zero, self.trips, self.inits)
            self.tape(copier, None)
            return self.untape(copier, pending)[: len(adjoints)]
        self.program.note(self.loop, Recording.CHECKPOINTED)

        plan = self.plan(schedule.lockstep(self.trips))
        start = _Progress(plan.trips, zero, plan.first_stretch, plan.checkpoints, FALSE)

        def step(*values: Value) -> Sequence[Value]:
            now, rest = _Progress(*values[: len(start)]), values[len(start) :]
            return self.last_stretch(plan, now, rest[: len(self.inits)], rest[len(self.inits) :])

        results = build.while_(lambda end, *_: end > 0, [*start, *self.inits, *pending], step)
        return results[len(results) - len(pending) :][: len(adjoints)]


def _stretch_of(
    loop: nodes.Loop, first: Value, count: Value, starts: Sequence[Value]
) -> nodes.Loop:
    """`count` trips of `loop` from trip `first` on. All are known to run, so none stops."""
    k = Value(I64)
    shift = Apply(primitive=ops.add, operands=(first, k), results=(loop.counter,))
    body = Block(
        (k, *loop.body.params[1:]), (shift, *loop.body.ops), (FALSE, *loop.body.yields[1:])
    )
    return replace(loop, operands=(count, *starts), blocks=(body,))


def _read_roots(loop: nodes.Loop, aliases: Aliases) -> set[Value]:
    """What the loop reads, or a further derivative of it would."""
    effects = combined(op.effects() for op in walk(loop.body.ops))
    return {root for array in effects.reads + effects.observes for root in aliases.roots(array)}


def _needless_writes(loop: nodes.Loop, program: ShadowedFunction) -> set[Op]:
    """The writes to arrays that no trip reads, or that the first run has filled for good."""
    aliases, inside = program.aliases, definitions([loop])
    read, filled = _read_roots(loop, aliases), program.assigned_once.difference(inside)
    writes = (op for op in walk(loop.body.ops) if op.effects().writes)
    return {
        op
        for op in writes
        if filled.issuperset(op.effects().writes)
        or (read - filled).isdisjoint(written_roots([op], aliases))
    }


def _changing_arrays(stretch: nodes.Loop, program: ShadowedFunction) -> list[Value]:
    """The arrays at the start of a trip that trips both read and overwrite."""
    aliases = program.aliases
    read, overwrites = (
        _read_roots(stretch, aliases),
        Overwrites([stretch], aliases, program.assigned_once),
    )
    carried = [carry.param for carry in stretch.carries if carry.param.is_array]
    return [
        handle
        for handle in dict.fromkeys([*carried, *touched(stretch.body.ops, nodes.Load)])
        if not read.isdisjoint(aliases.roots(handle))
        and overwrites.since(stretch.body.ops[0], handle)
    ]


def _move(old: Value, new: Value, lengths: Sequence[Value]) -> None:
    """Add `old` to `new` and clear it, in an order that is right if the two are one array."""

    def element(*at: Value) -> None:
        gathered = build.load(old, at)
        build.store(old, at, 0)
        build.add_to(new, at, gathered)

    build.each(lengths, element, in_kernel=False)
