"""Sparsity detection: a program that records which inputs each result of a function depends on.

It is the forward derivative with a node of a graph in place of each tangent. Node 0 is no input,
nodes 1 to n are the inputs, and each later node is the union of two earlier ones:

    dy[i] = a * dx[j] + b * dx[k]   ->   y_node[i] = union(x_node[j], x_node[k])

Slopes are not looked at, so an entry stays in the pattern where it happens to be zero. Branches and
indices are followed as they go for the real arguments. Where a tangent itself steers the code, as
in a rule that iterates, all that this code gives depends on all that it takes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from unspool.ad import arrays
from unspool.ad.batches import starts_of
from unspool.ad.taint import TaintAnalysis
from unspool.analysis.effects import touched, written_parameters
from unspool.ir import build, nodes, ops
from unspool.ir.build import Values
from unspool.ir.core import FALSE, TRUE, Apply, Block, Function, Op, Value, emit
from unspool.ir.shadows import ShadowRewriter
from unspool.ir.traverse import Rewriter, block_captures, captures, walk
from unspool.ir.types import BOOL, I64, Array, element_of
from unspool.passes.dead_code import remove_dead_code
from unspool.passes.editing import edit
from unspool.passes.gradients.strip import strip_derivative_marks
from unspool.passes.loops.serialize import all_serial
from unspool.passes.scalars.simplify import simplify

_NO_INPUT = build.i64(0)
_MOST_PENDING = 32  # Nodes whose union has not been made yet, for one value.


def dependence_graph(derivative: Function, wrt: Sequence[int], derived: Sequence[int]) -> Function:
    """From a forward `derivative`, whose results `derived` are the tangents that matter.

    In place of the seeds it takes `loose` and a capacity. If `loose`, a `select` on the values of
    `wrt` counts as both of its operands. It writes no argument, and gives:

    - the two operands of each union, as far as there is room, and the number of unions;
    - a table of what the graph is made from: see `_grounds`;
    - the node of each element of each of `derived`.
    """
    derivative = _without_equivalent_arms(strip_derivative_marks(derivative), len(wrt))
    code = all_serial(derivative.body.ops)
    derivative = replace(derivative, body=replace(derivative.body, ops=code))
    source, written = derivative.body, written_parameters(derivative)
    old, seeds = source.params[: -len(wrt)], source.params[-len(wrt) :]
    taint = TaintAnalysis(derivative, seeds)
    moving = TaintAnalysis(derivative, [old[place] for place in wrt])

    def body(*params: Value) -> list[Value]:
        *given, loose, capacity = params
        shapes = [arrays.lengths_of(given[place]) for place in wrt]
        *starts, total = starts_of(shapes)
        recorder = _GraphWriter(taint, moving, loose, _Unions(total + 1, capacity))
        for place, (param, value) in enumerate(zip(old, given, strict=True)):
            own = arrays.copy_of(value, build.shape(value)) if place in written else value
            recorder.enter(param, own)
        for seed, lengths, start in zip(seeds, shapes, starts, strict=True):
            recorder.enter_seed(seed, lengths, start + 1)
        recorder.run(source.ops)
        found = [recorder.leave(source.yields[place]) for place in derived]
        return [recorder.unions.operands, build.load(recorder.unions.count, ()), *found]

    params = [*build.fresh(old), Value(BOOL, "loose"), Value(I64, "capacity")]
    graph = replace(derivative, body=build.block(params, body))
    return _with_grounds(remove_dead_code(graph))


def _without_equivalent_arms(derivative: Function, seeds: int) -> Function:
    """A rule tests its tangents to choose between two ways to one answer. The first will do."""
    taint = TaintAnalysis(derivative, derivative.body.params[-seeds:])

    def change(op: Op) -> Sequence[Value] | None:
        if isinstance(op, nodes.If) and op.equivalent and op.condition in taint:
            return Rewriter().inline(op.blocks[0])
        return None

    return remove_dead_code(edit(derivative, change))


def _with_grounds(graph: Function) -> Function:
    rows = [_grounds(graph, loose) for loose in (FALSE, TRUE)]

    def body(*params: Value) -> Sequence[Value]:
        operands, count, *found = Rewriter().inline(graph.body, params)
        table = build.alloc(BOOL, [len(rows), len(rows[0])])
        for i, row in enumerate(rows):
            for j, holds in enumerate(row):
                build.store(table, [i, j], holds)
        return [operands, count, table, *found]

    return replace(graph, body=build.block(build.fresh(graph.body.params), body))


def _grounds(graph: Function, loose: Value) -> list[bool]:
    """What the graph is made from, besides lengths, by a backward slice.

    Whether it computes with floats, whether it sums any, and then whether it reads each argument.
    """

    def unchecked(op: Op) -> Sequence[Value] | None:
        if isinstance(op, nodes.Index):
            return [ops.wrap(*op.operands)]
        return () if isinstance(op, nodes.Check) else None

    def body(*params: Value) -> Sequence[Value]:
        return Rewriter().inline(graph.body, [*params[:-2], loose, params[-1]])

    fixed = replace(graph, body=build.block(build.fresh(graph.body.params), body))
    fixed = edit(fixed, unchecked)
    sliced = remove_dead_code(simplify(remove_dead_code(fixed))).body
    code = list(walk(sliced.ops))
    floats = [op for op in code if any(element_of(v.type).is_float for v in op.results)]
    floats = [op for op in floats if isinstance(op, Apply | nodes.Load | nodes.Loop)]
    sums = any(isinstance(op, nodes.Loop) for op in floats) or any(
        isinstance(op, nodes.AddTo) and op.value.scalar.is_float for op in code
    )
    numbers = [v for v in block_captures(replace(sliced, params=())) if not v.is_array]
    read = {*numbers, *touched(sliced.ops, nodes.Load)}
    return [bool(floats), sums, *(param in read for param in sliced.params[:-2])]


class _Unions:
    """The nodes from `first` on. Beyond the `capacity` they are only counted."""

    def __init__(self, first: Value, capacity: Value) -> None:
        self.first, self.capacity = first, capacity
        self.operands = build.alloc(I64, [capacity + 1, 2])
        self.count = build.alloc(I64, (), zeroed=True)

    def of(self, a: Value, b: Value) -> Value:
        is_new = ops.ne(a, b) & (ops.minimum(a, b) > 0)
        count = build.load(self.count, ())
        row = ops.minimum(count, self.capacity)
        build.store(self.operands, [row, 0], a)
        build.store(self.operands, [row, 1], b)
        build.store(self.count, (), count + build.cast(is_new, I64))
        return ops.select(is_new, self.first + count, ops.maximum(a, b))


class _GraphWriter(ShadowRewriter):
    """A shadow is a node. Arithmetic only gathers nodes: a union is made when one is stored."""

    def __init__(
        self, taint: TaintAnalysis, moving: TaintAnalysis, loose: Value, unions: _Unions
    ) -> None:
        super().__init__(taint.values)
        self.taint, self.moving, self.loose, self.unions = taint, moving, loose, unions
        self.pending: dict[Value, Values] = {}
        self.made: dict[frozenset[Value], Value] = {}  # The unions that are in scope.
        self.slots: dict[nodes.Slot, nodes.Slot] = {}

    def array_type(self, primal: Array) -> Array:
        return Array(I64, primal.shape)

    def fresh_shadow(self, value: Value) -> Value:
        return super().fresh_shadow(value) if value.is_array else Value(I64)

    def shadow_handle(self, op: Op, shadow: Value) -> Op:
        if isinstance(op, nodes.Alloc):
            op = replace(op, zeroed=True, history=False)
        return super().shadow_handle(op, shadow)

    def nodes_of(self, *values: Value) -> Values:
        groups = (self.pending.get(v, (self.shadows.get(v, _NO_INPUT),)) for v in values)
        return tuple(dict.fromkeys(n for group in groups for n in group if n is not _NO_INPUT))

    def union(self, group: Values) -> Value:
        if (key := frozenset(group)) not in self.made:
            self.made[key] = reduce(self.unions.of, group) if group else _NO_INPUT
        return self.made[key]

    def shadow(self, value: Value) -> Value:
        return self.shadows[value] if value.is_array else self.union(self.nodes_of(value))

    def block_with(self, block: Block, params: Sequence[Value], marks: Sequence[bool]) -> Block:
        outside = dict(self.made)
        made = super().block_with(block, params, marks)
        self.made = outside
        return made

    def enter(self, param: Value, value: Value) -> None:
        self.mapping[param] = value
        if param.is_array and param in self.chosen:
            type = self.array_type(param.array)
            self.shadows[param] = arrays.allocate(type, build.shape(value), zeroed=True)

    def enter_seed(self, seed: Value, lengths: Sequence[Value], first: Value) -> None:
        if not seed.is_array:
            self.mapping[seed], self.shadows[seed] = build.zero(seed.scalar), first
            return
        self.enter(seed, arrays.allocate(seed.array, lengths, zeroed=True))
        shadow = self.shadows[seed]
        build.over(
            lengths, lambda *at: build.store(shadow, at, first + build.flat_index(at, lengths))
        )

    def leave(self, result: Value) -> Value:
        if result.is_array and result not in self.chosen:
            return build.alloc(I64, build.shape(self[result]), zeroed=True)
        return self.shadow(result)

    def rewrite(self, op: Op) -> Sequence[Value]:
        writes_blindly = (
            op in self.taint and not isinstance(op, nodes.Write) and op.effects().writes
        )
        if not self.taint.steers(op) and not writes_blindly:
            return self.follow(op)
        taken = [value for value in captures([op]) if value in self.chosen]
        everything = self.union(tuple(dict.fromkeys(map(self.whole, taken))))
        results = self.follow(op)
        for value in (*op.results, *touched([op], nodes.Write)):
            if value.is_array:
                self.fill(self.shadows[value], everything)
            else:
                self.pending[value] = (everything,)
        return results

    def whole(self, value: Value) -> Value:
        """The union of all its elements."""
        shadow = self.shadow(value)
        if not value.is_array:
            return shadow
        flat = build.reshape(shadow, [size := build.product(build.shape(shadow))])
        return build.for_(
            size, [_NO_INPUT], lambda k, a: [self.unions.of(a, build.load(flat, [k]))]
        )[0]

    def fill(self, shadow: Value, node: Value) -> None:
        build.each(build.shape(shadow), lambda *at: build.store(shadow, at, node), in_kernel=True)

    def follow(self, op: Op) -> Sequence[Value]:
        match op:
            case Apply() if op.result in self.chosen:
                group = self.selected(op) if op.primitive is ops.select else None
                group = self.nodes_of(*op.operands) if group is None else group
                is_few = len(group) <= _MOST_PENDING
                self.pending[op.result] = group if is_few else (self.union(group),)
            case nodes.Load() if op.array in self.chosen:
                self.shadows[op.result] = build.load(self.shadows[op.array], self.map(op.indices))
            case nodes.Write() if op.array in self.chosen:
                shadow, indices = self.shadows[op.array], self.map(op.indices)
                node = self.shadow(op.value)
                if isinstance(op, nodes.AddTo):
                    node = self.unions.of(build.load(shadow, indices), node)
                build.store(shadow, indices, node)
            case nodes.Push() | nodes.Pop():
                slot, count = self.slots.setdefault(op.slot, nodes.Slot()), len(op.flows())
                marks = [(op.slot, k) in self.taint for k in range(count)]
                if isinstance(op, nodes.Push):
                    build.push(slot, self.use_with(op.operands, marks))
                else:
                    emit(replace(op, slot=slot, results=self.define_with(op.results, marks)))
                return self.map(op.results)
        return super().rewrite(op)

    def selected(self, op: Apply) -> Values | None:
        """The nodes of the operand that is chosen, unless the choice depends on a tangent."""
        condition, yes, no = op.operands
        if condition in self.chosen:
            return None
        either = self.loose if condition in self.moving else FALSE
        common = tuple(node for node in self.nodes_of(yes) if node in self.nodes_of(no))
        sides = []
        for operand, is_taken in ((yes, self[condition]), (no, ~self[condition])):
            own = (node for node in self.nodes_of(operand) if node not in common)
            sides += [ops.select(is_taken | either, node, _NO_INPUT) for node in own]
        return (*common, *sides)
