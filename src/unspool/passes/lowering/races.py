"""Dependence testing of the user's parallel loops: no iteration may depend on another.

For each pair of accesses to a shared array, of which one writes, the dependence test says when two
iterations can meet there. If they can:

both are updates or fetches         `counters` splits the loop, or it runs serially
both follow from arithmetic alone   `watch` looks before the loop, when the test's condition holds
one depends on an array's contents  `explain` lists them, and only `check_races` can tell
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from unspool.analysis.affine import Affine, Affines
from unspool.analysis.conflicts import Conflicts, Pairs
from unspool.analysis.constraints import System
from unspool.analysis.dependence import Dependences, only_adds, separates
from unspool.analysis.updates import Updates
from unspool.ir import build, nodes, ops
from unspool.ir.build import Values
from unspool.ir.core import FALSE, TRUE, Function, Op, Value, collect, emit_all, is_const
from unspool.ir.notes import Legalization, Note
from unspool.ir.traverse import Rewriter, captures, definitions, edited, walk
from unspool.ir.types import I64
from unspool.passes.array_lowering.lowering import lower_small_array_ops
from unspool.passes.editing import edit, noted
from unspool.passes.loops.serialize import serial_loops
from unspool.passes.lowering.counters import Splitter, Unsplittable
from unspool.passes.lowering.identities import Identities
from unspool.passes.lowering.inspector import Inspector
from unspool.passes.lowering.lookahead import Lookahead, shared_reads
from unspool.passes.lowering.watch import Kind, are_apart, clash, watch, watch_handles
from unspool.passes.memory.local_arrays import dissolve_small_arrays
from unspool.passes.scalars.simplify import simplify

_MOST_CASES = 16  # A longer condition is not worth testing.


def resolve_races(function: Function) -> Function:
    """Leave no loop `unproven`. Most are plainly free of conflicts, and only lose that mark."""
    if not any(map(_is_unproven, walk(function.body.ops))):
        return function
    screen = _Screen(function)
    function = replace(function, body=replace(function.body, ops=screen.cleared(function.body.ops)))
    if not screen.has_doubts:
        return function
    # The test works best on canonical indices, but a program that passes it is left as it was.
    plain = simplify(dissolve_small_arrays(simplify(lower_small_array_ops(function))))
    identities = Identities(plain)
    plain = identities.function
    known, producers = Dependences(plain), definitions(plain.body.ops)
    notes: list[Note] = []
    rewritten = []

    def change(op: Op) -> Sequence[Value] | None:
        if not (isinstance(op, nodes.Parallel) and op.unproven):
            return None
        resolver = _Resolver(op, known, producers, identities, notes, function.for_gpu)
        rewritten.append(bool(resolver.contended or resolver.watched))
        return resolver.emit()

    resolved = edit(plain, change)
    return noted(resolved if any(rewritten) else edit(function, _trusted), notes)


def _is_unproven(op: Op) -> bool:
    return isinstance(op, nodes.Parallel) and op.unproven


def _trusted(op: Op) -> Sequence[Value] | None:
    if not (isinstance(op, nodes.Parallel) and op.unproven):
        return None
    return Rewriter().copy(replace(op, unproven=False))


class _Screen:
    """The quick test: each index of a loop has an axis to itself in all that it writes."""

    def __init__(self, function: Function) -> None:
        self.known, self.forms, self.has_doubts = Dependences(function), Affines(), False
        natural: set[Value] = set()
        for op in walk(function.body.ops):
            self.forms.learn(op)
            if isinstance(op, nodes.Repeat | nodes.Dim):
                natural.update(op.counters if isinstance(op, nodes.Repeat) else op.results)
            elif isinstance(op, nodes.Index):
                form = self.forms[op.operands[0]]
                if form.offset >= 0 and all(k > 0 and a in natural for a, k in form.terms.items()):
                    self.forms.equate(op.result, form)

    def cleared(self, code: Sequence[Op], nested: bool = False) -> tuple[Op, ...]:
        def change(op: Op) -> list[Op] | None:
            if not isinstance(op, nodes.Parallel):
                return None
            unproven = op.unproven and not self._passes(op)
            body = replace(op.body, ops=self.cleared(op.body.ops, nested=True))
            loop = replace(op, blocks=(body,), unproven=unproven)
            self.has_doubts |= unproven and not nested
            # Inside a kernel it would run serially in any case.
            return [serial_loops(loop) if unproven and nested else loop]

        return edited(code, change)

    def _passes(self, loop: nodes.Parallel) -> bool:
        footprint = self.known.footprint(loop)
        return all(
            footprint.is_only_route_to(array)
            and (
                only_adds(footprint.accesses[array])
                or (
                    separates(
                        loop.counters, footprint.accesses[array], footprint.inside, self.forms
                    )
                    and len(self.known.matching_axes(loop, array, array)) == array.array.rank
                )
            )
            for array in footprint.written
            if not self.known.is_local(loop, array)
        )


class _Resolver:
    def __init__(
        self,
        loop: nodes.Parallel,
        known: Dependences,
        producers: Mapping[Value, Op],
        identities: Identities,
        notes: list[Note],
        for_gpu: bool,
    ) -> None:
        self.loop, self.known, self.notes, self.for_gpu = loop, known, notes, for_gpu
        self.footprint, self.identities = known.footprint(loop), identities
        self.conflicts, self.updates = Conflicts(loop, producers), Updates(loop.body)
        contents = shared_reads(loop, lambda array: not known.is_local(loop, array))
        # Where an array of a list lies is none of the user's data.
        self.places = {
            op.result: op
            for op in contents
            if isinstance(op, nodes.Load) and op.placing and not self.footprint.may_write(op.array)
        }
        self.ahead = Lookahead(loop, known.aliases, set(contents) - {*self.places.values()}, {})
        # For each array, when its updates can meet, and when other accesses can, and which.
        # The handles that an iteration makes are watched together, under the empty key.
        self.contended: dict[Value, list[System]] = {}
        self.watched: dict[tuple[Value, ...], tuple[list[System], dict[nodes.Access, Kind]]] = {}
        for array in known.shared_writes(loop):
            for first, second in self._pairs(array):
                self._classify(first, second)

    def _kind(self, op: nodes.Access) -> Kind:
        return nodes.AddTo if op in self.updates.formal or only_adds([op]) else type(op)

    def _pairs(self, array: Value) -> Iterator[tuple[nodes.Access, nodes.Access]]:
        """Each write of `array`, with each access that it must not meet."""
        accesses = self.footprint.accesses
        aliased = [h for h in accesses if h is not array and self.footprint.reaches(h, array)]
        for first, second in itertools.chain(
            itertools.combinations_with_replacement(accesses[array], 2),
            itertools.product(accesses[array], [op for h in aliased for op in accesses[h]]),
        ):
            writes = isinstance(first, nodes.Write) or isinstance(second, nodes.Write)
            if writes and not only_adds([first, second]):
                yield first, second

    def _classify(self, first: nodes.Access, second: nodes.Access) -> None:
        pair = (first, second)
        arithmetic = all(self.ahead.knows(op, op.array, *op.indices) for op in pair)
        in_order = not clash(self._kind(first), self._kind(second))
        in_order |= not arithmetic and self.updates.accesses.issuperset(pair)
        exact = self.ahead.knows(*first.indices, *second.indices) if in_order else arithmetic
        cases = self.conflicts.when(first, second, self._equal(first, second), exact)
        if not cases:
            return
        if in_order:
            # A second version of the loop is not worth having for small sizes alone.
            cases = [tuple(row for row in case if min(row.terms.values()) < 0) for case in cases]
            for op in pair:
                self.contended.setdefault(op.array, []).extend(cases)
        elif arithmetic:
            handles = tuple(dict.fromkeys(op.array for op in pair))
            handles = handles if self.footprint.inside.isdisjoint(handles) else ()
            known_order = handles[::-1] if handles[::-1] in self.watched else handles
            conditions, kinds = self.watched.setdefault(known_order, ([], {}))
            conditions += cases
            kinds.update({op: self._kind(op) for op in pair})
            self.notes += [Legalization.WATCHED.at(op.location, op.array.name) for op in pair]
        else:
            self.notes += [Legalization.UNTESTED.at(op.location, op.array.name) for op in pair]

    def _equal(self, first: nodes.Access, second: nodes.Access) -> Pairs:
        """What is the same for both if they reach one element."""
        a, b = first.array, second.array
        axes = self.known.matching_axes(self.loop, a, b)
        equal = [(first.indices[j], second.indices[k]) for j, k in axes]
        ours, theirs = map(self._offset, (first, second))
        if ours and theirs and ours.array is theirs.array:
            equal += [(ours.indices[0], theirs.indices[0]), (ours.result, theirs.result)]
        if not self.footprint.inside.isdisjoint((a, b)):  # Or else that is tested before the loop.
            equal.append((self.identities.tag(a), self.identities.tag(b)))
        return tuple(equal)

    def _offset(self, op: nodes.Access) -> nodes.Load | None:
        """If `op` is to an array of a list, the load of where in the pool that array starts."""
        atoms = self.known.forms[op.indices[0]].terms if op.indices else {}
        loads = (self.places[atom] for atom in atoms if atom in self.places)
        return next((load for load in loads if is_const(load.indices[1], 0)), None)

    def _watch(self, handles: Values, kinds: Mapping[nodes.Access, Kind]) -> None:
        if len(handles) == 1:
            return watch(self.ahead, kinds)
        behind = {h for op in kinds for h in self.known.aliases.graph.behind(op.array)}
        arrays = handles[:1] or [value for value in captures([self.loop]) if value in behind]
        return watch_handles(self.ahead, kinds, arrays, self.identities)

    def emit(self) -> Values:
        for handles, (cases, kinds) in self.watched.items():
            may_conflict = self._any(cases)
            if len(handles) > 1:
                may_conflict &= ops.eq(*map(self.identities.tag, handles))
            build.if_(may_conflict, functools.partial(self._watch, handles, kinds))
        contention = self._any([case for cases in self.contended.values() for case in cases])
        return build.if_(contention, self._in_order, lambda: _trusted(self.loop))

    def _in_order(self) -> Sequence[Value]:
        names = ", ".join(f"`{a.name}`" if a.name else "a temporary array" for a in self.contended)
        loop = replace(self.loop, unproven=False)
        try:
            with collect() as emitted:
                results = Splitter(
                    loop, self.updates, list(self.contended), self.known, self.for_gpu
                ).emit()
        except Unsplittable as reason:
            text = f"{reason}, and the updates of {names} must be in order"
            owns_elements = self._owns_elements()
            text += "" if owns_elements is FALSE else ", unless a test finds that none meet"
            self.notes.append(Legalization.SERIAL.at(loop.location, text))
            return build.if_(
                owns_elements,
                lambda: _trusted(self.loop),
                lambda: Rewriter().copy(serial_loops(loop))[1:],
            )
        emit_all(emitted)
        self.notes.append(Legalization.RANKED.at(loop.location, names))
        return results

    def _owns_elements(self) -> Value:
        """Emit a test for informal updates, whose iterations may well own their elements."""
        footprint, writes = self.footprint, self.updates.writes
        is_informal = any(u.is_informal and op.array in self.contended for op, u in writes.items())
        if not is_informal or not all(
            array not in footprint.inside and footprint.is_only_route_to(array)
            for array in self.contended
        ):
            return FALSE

        def changes(array: Value) -> bool:
            return not self.known.is_local(self.loop, array) and footprint.may_write(array)

        ahead = Lookahead(self.loop, self.known.aliases, shared_reads(self.loop, changes), {})
        return are_apart(ahead, [op for a in self.contended for op in footprint.accesses[a]])

    def _any(self, cases: Sequence[System]) -> Value:
        """Emit the test whether one of these systems holds."""
        cases = list(dict.fromkeys(cases))
        if () in cases or len(cases) > _MOST_CASES:
            return TRUE
        inspector = Inspector(self.loop, lambda _: True)

        @functools.cache
        def hoisted(atom: Value) -> Value:
            value = inspector.hoist(atom)
            assert value is not None
            return build.cast(value, I64)

        def holds(row: Affine) -> Value:
            return Affine({hoisted(a): k for a, k in row.terms.items()}, row.offset).emit() >= 0

        tests = [functools.reduce(ops.and_, map(holds, system)) for system in cases]
        return functools.reduce(ops.or_, tests) if tests else FALSE
