"""Keep what the replay of a parallel loop reads from arrays that are overwritten meanwhile.

The reader saves, so nothing is ever undone. A value that an iteration computes once can go to a
history array with one element per iteration: of a five-point stencil, only the sum is kept. For
loads in inner loops, the range that they read is copied before the loop. If an iteration reads
its own writes in an inner loop, the copy is put back and the writes are made again.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from unspool.ad.reverse.mincut import Price, cheapest
from unspool.ad.reverse.program import ShadowedFunction
from unspool.ad.reverse.regions import ArrayRegion
from unspool.ad.reverse.sparse_snapshots import DryRun, snapshot_for
from unspool.ad.reverse.storage import describe
from unspool.analysis.dataflow import underlying
from unspool.ir import build, nodes, ops
from unspool.ir.core import Apply, Block, Const, Op, Value, at, collect, emit
from unspool.ir.notes import Recording
from unspool.ir.traverse import definitions, edited, walk
from unspool.passes.dead_code import prune
from unspool.passes.lowering.bounds import Bounds
from unspool.passes.lowering.inspector import Inspector

_BYTE = 25  # Writing one to memory and reading it back, in additions.
_SNAPSHOT = 6  # In values per iteration. Sizes are unknown, and a few reads may face a huge array.


def preserve_reads(
    program: ShadowedFunction, loop: nodes.Parallel, replay: Block, stale: Sequence[Value]
) -> tuple[list[Op], list[Op], Block]:
    """Gives the forward code, the code to run before the replay, and the replay's body."""
    reads = _Reads(program, loop, replay, stale)
    taped, snapshotted = reads.choose()
    restored = list(dict.fromkeys(map(reads.region, reads.reruns)))
    dry_run = DryRun(program, loop, set(reads.following_writes(loop.body.ops, [])))
    with collect() as forward:
        extents = [ops.maximum(extent, 0) for extent in loop.extents] if taped else []
        tapes = {value: build.alloc(value.scalar, extents) for value in taped}
        regions = dict.fromkeys([*snapshotted, *restored])
        snapshots = {r: snapshot_for(r, reads.loads_in(r), reads.bounds, dry_run) for r in regions}
        emit(_filling(loop, tapes))
    with collect() as restoring:
        copies = {region: snapshots[region].contents() for region in snapshotted}
        for region in restored:
            snapshots[region].restore()

    for value in taped:
        op = reads.inside[value]
        program.note(op, Recording.STORED_BY_ITERATION, describe(value, op))
    for region, snapshot in snapshots.items():
        how = Recording.SNAPSHOT if snapshot.is_whole else Recording.PARTIAL_SNAPSHOT
        program.note(loop, how, describe(region.array, loop))

    def read_what_was_kept(op: Op) -> list[Op] | None:
        with collect() as code, at(op.location):
            if not tapes.keys().isdisjoint(op.results):
                source = (tapes[op.result], *loop.body.params)
            elif (
                isinstance(op, nodes.Load) and op in reads.saved and reads.region(op) in snapshotted
            ):
                region = reads.region(op)
                source = (copies[region], *snapshots[region].locate(op.indices))
            else:
                return None
            emit(nodes.Load(operands=source, results=op.results))
        return code

    body = replace(reads.body, ops=edited(reads.body.ops, read_what_was_kept))
    return [*reads.hoisted, *forward], restoring, body


def _filling(loop: nodes.Parallel, tapes: Mapping[Value, Value]) -> nodes.Parallel:
    """`loop`, with each iteration storing the keys of `tapes` at its own place in their arrays."""

    def store_result(op: Op) -> list[Op] | None:
        if tapes.keys().isdisjoint(op.results):
            return None
        with collect([op]) as emitted:
            build.store(tapes[op.result], loop.body.params, op.result)
        return emitted

    return replace(loop, blocks=(replace(loop.body, ops=edited(loop.body.ops, store_result)),))


class _Reads:
    """The loads of stale arrays that a replay needs. Each is either `saved` or among the `reruns`.

    A saved load is served by a stored value or a snapshot. A rerun reads the array itself, once it
    has been put back, so `body` keeps the writes to that array and drops other shared writes.
    """

    def __init__(
        self, program: ShadowedFunction, loop: nodes.Parallel, replay: Block, stale: Sequence[Value]
    ) -> None:
        self.loop, self.aliases = loop, program.aliases
        self.inside = definitions([Op(blocks=(replay,))])
        self.hoisted: list[Op] = []  # What computes the regions' indices, before the loop.
        self.shared_indices: dict[tuple[Value, ...], Value] = {}
        forward = definitions(loop.body.ops)
        # What an iteration computes at most once, so that one element can hold it.
        self.once = {v for op in _outside_loops(replay.ops) for v in op.results if v in forward}
        self.after_write = set(self.following_writes(replay.ops, []))

        # The writes that a rerun keeps may need more loads, so repeat until none is added.
        self.reruns: list[nodes.Load] = []
        while True:
            self.body = prune(replace(replay, ops=edited(replay.ops, self._drop_unread_write)))
            loads = [op for op in walk(self.body.ops) if isinstance(op, nodes.Load)]
            loads = [load for load in loads if self.captured(load.array) in stale]
            if (reruns := self._reruns_among(loads)) == self.reruns:
                break
            self.reruns = reruns
        self.saved = {load for load in loads if load not in self.reruns}

    @cached_property
    def bounds(self) -> Bounds:
        return Bounds(Inspector(replace(self.loop, blocks=(self.body,)), lambda _: True), ())

    def loads_in(self, region: ArrayRegion) -> list[nodes.Load]:
        loads = (op for op in walk(self.body.ops) if isinstance(op, nodes.Load))
        kept = (load for load in loads if load in self.saved or load in self.reruns)
        return [load for load in kept if self.region(load) == region]

    def is_read_across(self, region: ArrayRegion) -> bool:
        """Whether all iterations along some axis of the grid read the same, as in all pairs."""
        grid = self.loop.body.params
        if len(grid) < 2:
            return False
        used = (self.bounds.inspector.counters(load.indices) for load in self.loads_in(region))
        return all(counters is not None and counters < set(grid) for counters in used)

    def _reruns_among(self, loads: Sequence[nodes.Load]) -> list[nodes.Load]:
        """If a load can be neither stored nor read from a copy, all loads of its array rerun."""
        needy = [op for op in loads if op.result not in self.once and not self.is_copyable(op)]
        arrays = {self.captured(load.array) for load in needy}
        return [load for load in loads if self.captured(load.array) in arrays]

    def captured(self, array: Value) -> Value:
        """The handle from outside the loop behind `array`, through reshapes and retypes."""
        return underlying(array, self.inside)

    def is_copyable(self, load: nodes.Load) -> bool:
        """Whether the load can read a copy made before the loop, at the same indices."""
        return load not in self.after_write and load.array not in self.inside

    def _shared_array(self, op: Op) -> Value | None:
        """The array that `op` accesses, unless it is a gradient or the iteration's own."""
        if not isinstance(op, nodes.Access) or op.array.array.gradient:
            return None
        array = self.captured(op.array)
        return None if array in self.inside else array

    def following_writes(self, block_ops: Sequence[Op], written: list[Value]) -> Iterator[Op]:
        """The accesses that may follow a write to their array. All of a loop's writes count."""
        for op in block_ops:
            for write in walk([op]) if isinstance(op, nodes.Loop) else [op]:
                array = self._shared_array(write)
                if isinstance(write, nodes.Write) and array is not None and array not in written:
                    written.append(array)
            array = self._shared_array(op)
            if array is not None and any(self.aliases.may_alias(array, w) for w in written):
                yield op
            for block in op.blocks:
                yield from self.following_writes(block.ops, written)

    def _drop_unread_write(self, op: Op) -> list[Op] | None:
        array = self._shared_array(op)
        if array is None or not isinstance(op, nodes.Write):
            return None
        read = (self.captured(load.array) for load in self.reruns)
        return [op] if any(self.aliases.may_alias(array, other) for other in read) else []

    def _shared_index(self, index: Value) -> Value | None:
        """`index` as a value outside the loop, if all iterations share it."""
        op = self.inside.get(index)
        if op is None:
            return None if isinstance(index, Const) else index
        is_wrap = isinstance(op, nodes.Index) or (
            isinstance(op, Apply) and op.primitive is ops.wrap
        )
        if not is_wrap or not self.inside.keys().isdisjoint(op.operands):
            return None
        if op.operands not in self.shared_indices:
            with collect(self.hoisted):
                self.shared_indices[op.operands] = ops.wrap(*op.operands)
        return self.shared_indices[op.operands]

    def region(self, load: nodes.Load) -> ArrayRegion:
        if load.array in self.inside:
            return ArrayRegion.whole(self.captured(load.array))
        return ArrayRegion(load.array, tuple(map(self._shared_index, load.indices)))

    def _demands(self) -> tuple[dict[Value, Op], list[Value | ArrayRegion]]:
        """The values that could be stored, with their operations, and those that must be at hand.

        Candidates are the saved loads outside loops and the arithmetic on them. A saved load in a
        loop can only be served by its region.
        """
        derived: dict[Value, Op] = {}
        required: list[Value | ArrayRegion] = list(self.body.yields)
        for op in walk(self.body.ops):
            inherits = isinstance(op, Apply) and not derived.keys().isdisjoint(op.operands)
            if (op in self.saved or inherits) and op.result in self.once:
                derived[op.result] = op
                continue
            required += [*op.operands, *(v for block in op.blocks for v in block.yields)]
            if isinstance(op, nodes.Load) and op in self.saved:
                required.append(self.region(op))
        return derived, [
            item for item in required if isinstance(item, ArrayRegion) or item in derived
        ]

    def choose(self) -> tuple[list[Value], list[ArrayRegion]]:
        """The values to store for each iteration, and the regions to copy."""
        derived, needed = self._demands()

        def price(item: Value | ArrayRegion) -> Price[Value | ArrayRegion]:
            if isinstance(item, ArrayRegion):
                whole = _SNAPSHOT * _BYTE * item.array.array.element.bytes
                return Price(1 if self.is_read_across(item) else whole)
            op = derived[item]
            inputs: list[Value | ArrayRegion] = [v for v in op.operands if v in derived]
            to_store = _BYTE * item.scalar.bytes
            if isinstance(op, Apply):
                return Price(to_store, op.primitive.cost, inputs)
            assert isinstance(op, nodes.Load)
            if not self.is_copyable(op):
                return Price(to_store)
            return Price(to_store, 1, [*inputs, self.region(op)])

        stored, _ = cheapest(needed, price)
        return (
            [item for item in stored if isinstance(item, Value)],
            [item for item in stored if isinstance(item, ArrayRegion)],
        )


def _outside_loops(block_ops: Sequence[Op]) -> Iterator[Op]:
    for op in block_ops:
        yield op
        if isinstance(op, nodes.If):
            for arm in op.blocks:
                yield from _outside_loops(arm.ops)
