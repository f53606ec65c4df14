"""Loop splitting for updates of shared elements, so that they take effect in order without atomics.

parallel(n) i:                    parallel(n) i: keys[i] = f(i)
    slot = count[f(i)]     ->     slots = the rank of each key, by histograms of chunks and a scan
    count[f(i)] += 1              parallel(n) i: g(i, slots[i])
    g(i, slot)

Minima and maxima are recorded and combined in the same way, and a sum that nothing fetches becomes
an `AddTo`. The result is plain IR, so it can be differentiated, and it repeats to the bit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, reduce

from unspool.analysis.affine import before_wrapping
from unspool.analysis.dependence import Dependences, apart
from unspool.analysis.numbering import Numbering
from unspool.analysis.summaries import effects_of
from unspool.analysis.updates import Updates, only_combines
from unspool.ir import build, nodes, ops
from unspool.ir.build import Values
from unspool.ir.core import Apply, Block, Const, Op, Primitive, Value, emit
from unspool.ir.traverse import Rewriter, definitions, walk
from unspool.ir.types import BOOL, I64
from unspool.passes.loops.serialize import serial_inside, serial_loops
from unspool.passes.loops.strip_mining import strip_mine
from unspool.passes.lowering.logs import AccessLog, LogPlayer, neutral
from unspool.passes.lowering.lookahead import Lookahead, Visitor, shared_reads

# Updates can far outnumber the program's elements, so they are logged a strip at a time.
_CPU_STRIP, _GPU_STRIP = 2**17, 2**22
# Beyond this many in inner loops, a log costs more than running in parallel gains.
_MOST_ROWS_EACH, _SPARE_ROWS = 32, 2**20

_DEPENDENT = "an update may depend on what an earlier one left"
_Cursor = Callable[[Values], Callable[[], Value]]  # For an iteration, what gives each next row.


class Unsplittable(Exception):
    """The loop has to run serially. The argument says why."""


class Splitter:
    """`arrays` are those at whose updates iterations may meet."""

    def __init__(
        self,
        loop: nodes.Parallel,
        updates: Updates,
        arrays: Sequence[Value],
        known: Dependences,
        for_gpu: bool,
    ) -> None:
        self.for_gpu, self._arguments = for_gpu, (updates, arrays, known, for_gpu)
        loop = serial_inside(loop)
        self.loop, self.known, self.footprint = loop, known, known.footprint(loop)
        self.numbering = Numbering(loop.body)
        self.updates = {op: found for op, found in updates.writes.items() if op.array in arrays}
        self.homes = {op: block for block in _blocks(loop.body) for op in block.ops}
        # The loads that serve only to update their element, each with its store.
        self.spent: dict[Op, nodes.Write] = {
            update.load: store
            for store, update in self.updates.items()
            if update.load and self._is_plain_update(store)
        }
        self.logged: dict[Value, Primitive] = {}
        for array in arrays:
            accesses = [op for op in self.footprint.accesses[array] if op in updates.accesses]
            combiners = {self.updates[op].combiner for op in accesses if op in self.updates}
            if len(combiners) > 1:
                raise Unsplittable(f"it combines into `{array.name}` in more than one way")
            fetches = any(isinstance(op, nodes.Load) and op not in self.spent for op in accesses)
            if fetches or combiners != {ops.add}:
                self._require_a_log_to_suffice(array)
                self.logged[array] = combiners.pop()
        self.accesses = [op for array in self.logged for op in self.footprint.accesses[array]]
        self.recorded = [op for op in self.accesses if op not in self.spent]
        self.fetches = [op for op in self.recorded if isinstance(op, nodes.Load)]

    def _is_undisturbed(self, store: nodes.Write) -> bool:
        """Whether the element still holds what was loaded, when the store comes."""
        load, code = self.updates[store].load, self.homes[store].ops
        if load not in code or self.numbering.address(load) != self.numbering.address(store):
            return False
        return self.footprint.is_only_route_to(store.array) and all(
            apart(op.indices, store.indices, self.known.forms)
            for op in walk(code[code.index(load) : code.index(store)])
            if isinstance(op, nodes.Write) and op.array is store.array
        )

    def _is_plain_update(self, store: nodes.Write) -> bool:
        update = self.updates[store]
        assert update.load is not None
        return self._is_undisturbed(store) and only_combines(
            self.homes[store], update.load.result, update.combiner, store
        )

    def _require_a_log_to_suffice(self, array: Value) -> None:
        accesses = self.footprint.accesses[array]
        stores = [op for op in accesses if isinstance(op, nodes.Store)]
        if array in self.footprint.inside or not self.footprint.is_only_route_to(array):
            raise Unsplittable(f"it also reaches `{array.name}` in another way")
        if not all(op in self.updates and self._is_undisturbed(op) for op in stores):
            raise Unsplittable(f"it overwrites `{array.name}` other than by a plain update")

    def emit(self) -> Values:
        """Emit the loops, and give what stands for the results."""
        if not self.logged or self._follows_an_array():
            return self._emit_iterations()
        return strip_mine(
            self.loop, self._rows_at_once(), lambda strip, _: self._for(strip)._emit_iterations()
        )

    def _for(self, strip: nodes.Parallel) -> Splitter:
        return Splitter(strip, *self._arguments)

    def _follows_an_array(self) -> bool:
        """Whether some array has an element for each iteration, and so is as long as a log."""
        inside = definitions([self.loop])

        def counters(op: nodes.Access) -> Iterator[Value]:
            for index in op.indices:
                form = self.known.forms[before_wrapping(index, inside, modulo=False)[0]]
                moving = [atom for atom in form.terms if atom in self.footprint.inside]
                yield from moving if len(moving) == 1 else ()

        accesses = (op for found in self.footprint.accesses.values() for op in found)
        return any(set(self.loop.counters) <= set(counters(op)) for op in accesses)

    def _rows_at_once(self) -> Value:
        """Enough to pay for the launches of a strip, and for a checkpoint of the arrays."""
        sizes = (build.product(build.shape(array)) for array in self.logged)
        return reduce(ops.maximum, sizes, build.i64(_GPU_STRIP if self.for_gpu else _CPU_STRIP))

    def _count(self) -> Value:
        return build.product([ops.maximum(extent, 0) for extent in self.loop.extents])

    def _emit_iterations(self) -> Values:
        """For a loop that can afford a few words for each iteration."""
        count = self._count()
        if set(self.recorded) <= set(_outside_loops(self.loop.body)):
            return self._emit_with_logs(count, None)
        starts, total = self._first_rows(count)
        usual = self._rows_at_once()
        is_worth_it = total <= count * _MOST_ROWS_EACH + _SPARE_ROWS
        each = ops.maximum((total + count - 1) // ops.maximum(count, 1), 1)

        def launch(strip: nodes.Parallel, first: Value) -> Values:
            part, base = self._for(strip), build.load(starts, [first])
            rows = build.load(starts, [first + part._count()]) - base
            return build.if_(
                rows <= usual + _SPARE_ROWS,
                lambda: part._emit_with_logs(
                    rows, lambda k: build.load(starts, [first + k]) - base
                ),
                lambda: Rewriter().copy(serial_loops(strip))[1:],
            )

        return strip_mine(self.loop, ops.select(is_worth_it, usual // each, count), launch)

    def _first_rows(self, count: Value) -> Values:
        """In an inner loop each access takes a row of the logs. This is itself a counter."""
        sizes, starts = build.alloc(I64, [count + 1], zeroed=True), build.alloc(I64, [count + 1])

        def visitor(*indices: Value) -> Visitor:
            def visit(op: nodes.Access, _: Rewriter) -> None:
                if op in self.recorded:
                    build.add_to(sizes, [build.flat_index(indices, self.loop.extents)], 1)

            return visit

        self._ahead.launch(self._sliced(visitor))
        total = build.alloc(I64, (), zeroed=True)
        logs = [
            AccessLog((), starts, None, is_load=True),
            AccessLog((), sizes, None, is_load=False),
        ]
        LogPlayer(total, ops.add, logs, count + 1).emit(self.for_gpu)
        return starts, build.load(total, ())

    def _emit_with_logs(self, rows: Value, starts: Callable[[Value], Value] | None) -> Values:
        def new_log(op: nodes.Access) -> AccessLog:
            full = self.homes[op] is self.loop.body if starts is None else len(self.recorded) == 1
            return AccessLog(
                tuple(build.alloc(I64, [rows]) for _ in op.indices),
                build.alloc(op.array.array.element, [rows]),
                None if full else build.alloc(BOOL, [rows], zeroed=True),
                isinstance(op, nodes.Load),
            )

        def cursor(indices: Values) -> Callable[[], Value]:
            position = build.flat_index(indices, self.loop.extents)
            if starts is None:
                return lambda: position
            build.store(cell := build.alloc(I64, ()), (), starts(position))

            def next_row() -> Value:
                build.store(cell, (), (row := build.load(cell, ())) + 1)
                return row

            return next_row

        logs = {op: new_log(op) for op in self.recorded}
        if self.fetches:
            self._look_ahead(logs, cursor)
        else:
            results = self._emit_loop(logs, cursor)
        for array, combiner in self.logged.items():
            own = [log for op, log in logs.items() if op.array is array]
            LogPlayer(array, combiner, own, rows).emit(self.for_gpu)
        return self._emit_loop(logs, cursor) if self.fetches else results

    def _start(self, store: nodes.Write) -> Value:
        """With this in place of the old value, an update computes just its term."""
        return neutral(self.updates[store].combiner, store.value.scalar)

    def _emit_loop(self, logs: dict[nodes.Access, AccessLog], cursor: _Cursor) -> Values:
        """The loop itself, which either fills the logs or takes its answers from them."""

        def iteration(*indices: Value) -> Values:
            def replacement(op: nodes.Access) -> Values | None:
                if op in self.spent:
                    return (self._start(self.spent[op]),)
                if op in logs:
                    row = next_row()
                    if isinstance(op, nodes.Load):
                        return (build.load(logs[op].values, [row]),)
                    if not self.fetches:
                        logs[op].record(row, op, copier)
                    return ()
                if isinstance(op, nodes.Write) and op in self.spent.values():
                    build.add_to(copier[op.array], copier.map(op.indices), copier[op.value])
                    return ()
                return None

            next_row, copier = cursor(indices), _Replacer(replacement)
            return copier.inline(self.loop.body, indices)

        body = build.block(build.fresh(self.loop.counters), iteration)
        results = build.fresh(self.loop.results)
        return emit(replace(self.loop, blocks=(body,), results=results)).results

    @cached_property
    def _ahead(self) -> Lookahead:
        forwarded = {
            op: value
            for op, value in self.numbering.forwarded.items()
            if op.operands[0] not in self.logged and self.footprint.is_only_route_to(op.operands[0])
        }

        def changes(array: Value) -> bool:
            return not self.known.is_local(self.loop, array) and self.footprint.may_write(array)

        unknown = [op for op in shared_reads(self.loop, changes) if op not in forwarded]
        return Lookahead(self.loop, self.known.aliases, unknown, forwarded)

    def _sliced(self, visitor: Callable[..., Visitor]) -> Block:
        body = self._ahead.body(visitor)
        if body is None or any(effects_of(op).tapes for op in walk(body.ops)):
            raise Unsplittable(_DEPENDENT)
        return body

    def _look_ahead(self, logs: dict[nodes.Access, AccessLog], cursor: _Cursor) -> None:
        """Emit the loop that finds the keys and the terms."""
        olds: dict[Op, tuple[nodes.Write, Value]] = {
            update.load: (store, update.load.result.fresh())
            for store, update in self.updates.items()
            if update.load and store in logs
        }

        def visitor(*indices: Value) -> Visitor:
            def visit(op: nodes.Access, copier: Rewriter) -> Value | None:
                if op in logs:
                    logs[op].record(next_row(), op, copier)
                return olds[op][1] if op in olds else None

            next_row = cursor(indices)
            return visit

        body = self._sliced(visitor)
        homes = {op: block for block in _blocks(body) for op in block.ops}
        for store, old in olds.values():
            (sink,) = (op for op in homes if logs[store].values in effects_of(op).writes)
            if not only_combines(homes[sink], old, self.updates[store].combiner, sink):
                raise Unsplittable(_DEPENDENT)
        self._require_slots_to_be_free(Lookahead(self.loop, self.known.aliases, self.fetches, {}))
        self._require_no_winners()
        neutrals = {old: self._start(store) for store, old in olds.values()}
        self._ahead.launch(Rewriter(neutrals).block(body))

    def _require_slots_to_be_free(self, unranked: Lookahead) -> None:
        """Compaction in place, and writing a slot without taking it, are right only in order."""
        for array, accesses in self.footprint.accesses.items():
            stores = [op for op in accesses if isinstance(op, nodes.Store)]
            ranked = [op for op in stores if not unranked.knows(*op.indices)]
            if not ranked or not unranked.is_shared(array):
                continue
            if any(isinstance(op, nodes.Load) and unranked.knows(*op.indices) for op in accesses):
                raise Unsplittable(f"it reads `{array.name}` while it fills it")
            if any(self.homes[op] is self.loop.body for op in ranked) and not self._always_moves():
                raise Unsplittable(f"it may write a slot of `{array.name}` without taking it")
            if any(self._folds_slots(op, unranked) for op in ranked):
                raise Unsplittable(f"several slots may be one element of `{array.name}`")

    def _folds_slots(self, store: nodes.Store, unranked: Lookahead) -> bool:
        """As in `ring[slot % room]` or `bins[min(slot, room - 1)]`, but not in a `divmod`."""
        inside, steps = definitions([self.loop]), set[Primitive]()
        for index in store.indices:
            position, _ = before_wrapping(index, inside, modulo=False)
            for atom in self.known.forms[position].terms:
                if isinstance(op := inside.get(atom), Apply) and not unranked.knows(atom):
                    # The start of a slice is a minimum too, but it goes through no `Index`.
                    is_slice = op.primitive is ops.minimum and position is index
                    steps.update([] if is_slice else [op.primitive])
        folds = not steps.isdisjoint((ops.mod, ops.and_, ops.minimum))
        return folds and steps.isdisjoint((ops.floordiv, ops.shr))

    def _require_no_winners(self) -> None:
        """Each iteration that beats the extreme so far may write, as to a depth buffer's colour."""
        extremes = (
            op for op in self.fetches if self.logged[op.array] in (ops.minimum, ops.maximum)
        )
        undecided = Lookahead(self.loop, self.known.aliases, extremes, {})
        for array in self.known.shared_writes(self.loop):
            stores = [op for op in self.footprint.accesses[array] if isinstance(op, nodes.Store)]
            is_flag = all(
                isinstance(op.value, Const) and op.value is stores[0].value for op in stores
            )
            if not (array in self.logged or is_flag or undecided.knows(*stores)):
                raise Unsplittable(f"an extreme decides which iterations write `{array.name}`")

    def _always_moves(self) -> bool:
        """Whether every iteration adds a literal to some counter."""
        for op in self.accesses:
            if isinstance(op, nodes.Write) and self.homes[op] is self.loop.body:
                load = self.updates[op].load
                step = self.known.forms[op.value]
                if isinstance(op.value, Const) or (load and set(step.terms) == {load.result}):
                    return True
        return False


class _Replacer(Rewriter):
    def __init__(self, replacement: Callable[[nodes.Access], Values | None]) -> None:
        super().__init__()
        self.replacement = replacement

    def rewrite(self, op: Op) -> Sequence[Value]:
        results = self.replacement(op) if isinstance(op, nodes.Access) else None
        return self.copy(op) if results is None else results


def _blocks(body: Block) -> list[Block]:
    return [body, *(block for op in walk(body.ops) for block in op.blocks)]


def _outside_loops(block: Block) -> Iterator[Op]:
    for op in block.ops:
        yield op
        for arm in op.blocks if isinstance(op, nodes.If) else ():
            yield from _outside_loops(arm)
