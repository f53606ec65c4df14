"""Snapshots of only the elements that a small parallel loop reads, as places and values.

    for level in levels:
        for i in parallel(rows of the level): ... x[column[e]] ...

Where data gives the indices, the range that can be read is the whole array, and a copy for each
launch would take quadratic time. A *dry run* of the loop computes the indices and nothing else. It
counts the loads, and lists them if they are few. The values then go back into a blank array.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace

from unspool.ad import arrays
from unspool.ad.reverse.program import ShadowedFunction
from unspool.ad.reverse.regions import ArrayRegion, Snapshot
from unspool.analysis.dataflow import underlying
from unspool.ir import build, nodes, ops
from unspool.ir.core import Apply, Block, Const, Op, Value, emit
from unspool.ir.traverse import Rewriter, definitions, walk
from unspool.ir.types import I64, Array, holds_floats
from unspool.passes.dead_code import prune
from unspool.passes.editing import unchecked
from unspool.passes.lowering.bounds import Bounds

_ELEMENTS_PER_LOAD = 16  # Listing a load costs as much as copying these.
_PLAIN = nodes.Access | nodes.Index | nodes.Check | nodes.Alloc | nodes.If | nodes.Loop

# Takes the indices of an iteration, the number of a load within it, and the indices of that load.
_Visit = Callable[[Sequence[Value], Value, Sequence[Value]], None]


def snapshot_for(
    region: ArrayRegion, loads: Sequence[nodes.Load], bounds: Bounds, dry_run: DryRun
) -> Snapshot:
    """Emit one that may be sparse, if that can pay and the reads of the loop can be foreseen."""
    if _may_pay(region, loads, bounds, dry_run) and dry_run.is_faithful(region.array):
        return _SparseSnapshot(region, loads, bounds, dry_run)
    return Snapshot(region, loads, bounds)


def _may_pay(
    region: ArrayRegion, loads: Sequence[nodes.Load], bounds: Bounds, dry_run: DryRun
) -> bool:
    """Whether launches repeat on one array, of another size than theirs, at irregular indices."""
    program, loop = dry_run.program, dry_run.loop
    if loop not in program.repeaters or any(load.array is not region.array for load in loads):
        return False
    inside, roots = bounds.inspector.definitions, program.aliases.roots(region.array)
    counters = {k for op in inside.values() if isinstance(op, nodes.Repeat) for k in op.counters}
    made = (program.definitions.get(root) for root in roots)
    lengths = {length for op in made if isinstance(op, nodes.Alloc) for length in op.operands}

    def is_irregular(index: Value) -> bool:
        if isinstance(op := inside.get(index), Apply) and op.primitive is ops.wrap:
            index = op.operands[0]
        return any(atom in inside and atom not in counters for atom in bounds.forms[index].terms)

    def follows_length(extent: Value) -> bool:
        op = program.definitions.get(extent)
        if isinstance(op, nodes.Dim) and roots & program.aliases.roots(op.operands[0]):
            return True
        if isinstance(op, Apply) and op.primitive in (ops.add, ops.sub, ops.maximum):
            return extent in lengths or any(map(follows_length, op.operands))
        return extent in lengths

    trip = (result for op in walk(program.repeaters[loop].body.ops) for result in op.results)
    if roots.issubset(trip):
        return False
    indices = (load.indices[axis] for load in loads for axis in region.free)
    return any(map(is_irregular, indices)) and not any(map(follows_length, loop.extents))


@dataclass(frozen=True)
class DryRun:
    program: ShadowedFunction
    loop: nodes.Parallel
    after_write: Container[Op]  # The accesses that may follow a write of the same iteration.

    def body(self, array: Value, visit: _Visit) -> tuple[Block, set[Value]]:
        """An iteration that visits its loads of `array` and counts them, and what it misreads."""
        inside, after_write, misread = definitions([self.loop]), self.after_write, set[Value]()

        def iteration(*at: Value) -> list[Value]:
            count = build.alloc(I64, [1], zeroed=True)

            class Visitor(Rewriter):
                def rewrite(self, op: Op) -> Sequence[Value]:
                    if isinstance(op, nodes.Write) and underlying(op.array, inside) not in inside:
                        return ()
                    if isinstance(op, nodes.Load) and op.array is array:
                        number = build.load(count, [0])
                        visit(at, number, self.map(op.indices))
                        build.store(count, [0], number + 1)
                    results = self.copy(op)
                    misread.update(results if op in after_write else ())
                    return results

            Visitor().inline(self.loop.body, at)
            return [build.load(count, [0])]

        code = prune(build.block(build.fresh(self.loop.body.params), iteration))
        return code, misread.intersection(definitions(code.ops))

    def is_faithful(self, array: Value) -> bool:
        """Whether the indices need none of the loop's writes, and no sum that may be reordered."""
        if not all(op.pure or isinstance(op, _PLAIN) for op in walk(self.loop.body.ops)):
            return False
        sink = Value(Array(I64, array.array.shape))
        code, misread = self.body(array, lambda _, number, at: build.store(sink, at, number))
        needed = walk(prune(replace(code, ops=unchecked(code.ops))).ops)
        sums = (op for op in needed if isinstance(op, nodes.Loop | nodes.AddTo))
        return not misread and not any(holds_floats(v.type) for op in sums for v in op.operands)

    def launch(self, array: Value, visit: _Visit) -> Value:
        """Gives the most loads of `array` that an iteration makes."""
        body, _ = self.body(array, visit)
        launch = nodes.Parallel(
            operands=(*self.loop.extents, build.i64(0)),
            blocks=(body,),
            results=(Value(I64),),
            reductions=(ops.maximum,),
        )
        return emit(launch).result


class _SparseSnapshot(Snapshot):
    """Either the list or the plain copy is empty, as the count decides at run time."""

    def __init__(
        self, region: ArrayRegion, loads: Sequence[nodes.Load], bounds: Bounds, dry_run: DryRun
    ) -> None:
        self.dry_run = dry_run
        super().__init__(region, loads, bounds)

    def save(self) -> None:
        array, extents = self.region.array, [ops.maximum(n, 0) for n in self.dry_run.loop.extents]
        iterations = build.product(extents)
        room = build.product(self.lengths) // (_ELEMENTS_PER_LOAD * ops.maximum(iterations, 1))
        (most,) = build.if_(
            room > 0, lambda: [self.dry_run.launch(array, lambda *_: None)], lambda: [build.i64(0)]
        )
        self.is_sparse = most < room
        self.entries = ops.select(self.is_sparse, iterations * most, 0)
        # Spare entries, and the loads of other regions, stand for any element of this one.
        self.places = build.alloc(I64, [self.entries, len(self.lengths)], zeroed=True)
        self.values = build.alloc(array.array.element, [self.entries], name=array.name)

        def note(at: Sequence[Value], number: Value, indices: Sequence[Value]) -> None:
            row = build.i64(0)
            for index, extent in zip(at, extents, strict=True):
                row = row * extent + index
            pairs = zip(self.locate(indices), self.lengths, strict=True)
            for axis, (own, length) in enumerate(pairs):
                within = ops.maximum(ops.minimum(own, length - 1), 0)
                build.store(self.places, [row * most + number, axis], within)

        def keep(k: Value, own: Sequence[Value]) -> None:
            build.store(self.values, [k], build.load(array, self.in_array(own)))

        def list_loads() -> None:
            self.dry_run.launch(array, note)
            self.each_entry(keep)

        build.if_(self.is_sparse, list_loads)
        axis = next((k for k, n in enumerate(self.lengths) if not isinstance(n, Const)), 0)
        copied = list(self.lengths)
        copied[axis] = ops.select(self.is_sparse, 0, copied[axis])
        self.copy_part(copied)

    def each_entry(self, visit: Callable[[Value, Sequence[Value]], None]) -> None:
        def entry(k: Value) -> None:
            visit(k, [build.load(self.places, [k, axis]) for axis in range(len(self.lengths))])

        self.if_it_exists(lambda: build.over([self.entries], entry))

    def contents(self) -> Value:
        def refilled() -> list[Value]:
            blank = arrays.allocate(self.copy.array, self.lengths, name=self.copy.name)
            self.each_entry(lambda k, own: build.store(blank, own, build.load(self.values, [k])))
            return [blank]

        return build.if_(self.is_sparse, refilled, lambda: [self.copy])[0]

    def restore(self) -> None:
        def put_back(k: Value, own: Sequence[Value]) -> None:
            build.store(self.region.array, self.in_array(own), build.load(self.values, [k]))

        super().restore()
        self.each_entry(put_back)
