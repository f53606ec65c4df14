"""The rules of well-formed IR: scope, types, and what kernels and reverse code may contain."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache

from unspool.ir import nodes, ops
from unspool.ir.array_ops import windows_of
from unspool.ir.core import FALSE, Apply, Block, Const, Function, Op, Primitive, Value, collect
from unspool.ir.derivative_types import derivative_types, seed_types
from unspool.ir.traverse import callees
from unspool.ir.types import BOOL, I64, Array, Scalar, Type, element_of, holds_floats, rank_of


class InvalidIR(Exception):
    """A pass broke a rule of the IR. This is a fault of the compiler, never of the user."""


class Level(Enum):
    """How far the IR has been lowered. `legalize_kernels` leads from the first to the second."""

    TRACED = "traced"  # What the host may do, a parallel loop may do too.
    LEGAL = "legal"  # Each parallel loop is a kernel, as `ir.nodes` describes one.


def verify(function: Function, level: Level = Level.LEGAL) -> None:
    verifier = _Verifier(level)
    for body in (function.body, *(callee.body for callee in callees(function.body.ops))):
        verifier.block(body, _Position())


def verifying() -> bool:
    """Whether to verify after every pass, as the tests do."""
    return bool(os.environ.get("UNSPOOL_VERIFY"))


@dataclass(frozen=True)
class _Position:
    """Where an operation stands."""

    kernel: int | None = None  # The depth of the enclosing kernel's body.
    reverse: int | None = None  # The depth of the enclosing `Reverse` block.
    replay: bool = False
    mirrored: frozenset[Block] = frozenset()
    depth: int = 0


def _require(condition: bool, rule: str) -> None:
    if not condition:
        raise InvalidIR(rule)


def _expect(values: Sequence[Value], types: Sequence[Type], what: str) -> None:
    if (found := _types(values)) != list(types):
        raise InvalidIR(f"{what} have types {found}, not {list(types)}")


def _types(values: Sequence[Value]) -> list[Type]:
    return [value.type for value in values]


def _array(value: Value) -> Array:
    if not value.is_array:
        raise InvalidIR(f"{value} is not an array")
    return value.array


def _scalars(values: Sequence[Value], what: str) -> None:
    _require(not any(value.is_array for value in values), f"{what} must be scalars")


@cache
def _signature(primitive: Primitive, arity: int, *types: Type) -> None:
    """Check the types of its operands and result. Most operations are of a few signatures."""
    values = [Value(type) for type in types]
    _require(arity == primitive.arity == len(values) - 1, f"{primitive} has the wrong arity")
    _scalars(values, f"the values of {primitive}")
    shared, result = values[primitive.signature.index("T")].scalar, values[-1].scalar
    _require(shared.kind in primitive.kinds, f"{primitive} is not defined on {shared}")
    _expect(values, primitive.types(shared, result), f"the values of {primitive}")
    if primitive is ops.bitcast:
        _require(shared.bits == result.bits, "a bitcast changes the width")


class _Verifier:
    def __init__(self, level: Level) -> None:
        self.level = level
        self.depths: dict[Value, int] = {}  # Of the values in scope.
        self.homes: dict[Value, Block] = {}  # Of every value defined so far.
        self.records: dict[nodes.Slot, list[Type]] = {}

    def define(self, values: Sequence[Value], block: Block, place: _Position) -> None:
        for value in values:
            if value in self.homes:
                raise InvalidIR(f"{value} is defined twice")
            if isinstance(value, Const):
                raise InvalidIR(f"the literal {value} is defined")
            self.depths[value], self.homes[value] = place.depth, block

    def use(self, values: Sequence[Value], place: _Position) -> None:
        for value in values:
            if (depth := self.depths.get(value)) is None:
                if not isinstance(value, Const):
                    raise InvalidIR(f"{value} is not in scope")
            elif place.reverse is not None and depth < place.reverse:
                raise InvalidIR(f"reverse code uses the forward value {value} without `primal`")

    def block(self, block: Block, place: _Position) -> None:
        self.define(block.params, block, place)
        for op in block.ops:
            if isinstance(op, nodes.Mirror):
                place = replace(place, mirrored=place.mirrored | {op.forward})
            try:
                self.use(op.operands, place)
                if isinstance(op, Apply):
                    _signature(op.primitive, len(op.operands), *_types(op.operands + op.results))
                else:
                    self.types(op)
                    self.placement(op, place)
            except InvalidIR as error:
                raise InvalidIR(f"{error} ({type(op).__name__} from {op.location})") from None
            for inner in op.blocks:
                self.block(inner, self.inside(op, place))
            self.define(op.results, block, place)
        self.use(block.yields, place)
        for value in (*block.params, *(result for op in block.ops for result in op.results)):
            del self.depths[value]

    def inside(self, op: Op, place: _Position) -> _Position:
        place = replace(place, depth=place.depth + 1)
        if isinstance(op, nodes.Parallel):
            return replace(place, kernel=place.depth)
        if isinstance(op, nodes.Replay):
            return replace(place, replay=True)
        return replace(place, reverse=place.depth) if isinstance(op, nodes.Reverse) else place

    def placement(self, op: Op, place: _Position) -> None:
        if place.kernel is not None and self.level is Level.LEGAL:
            _require(not isinstance(op, nodes.Parallel), "a kernel holds a parallel loop")
            if isinstance(op, nodes.If | nodes.Loop | nodes.Pop):
                _scalars(op.results, "in a kernel, results")
            if isinstance(op, nodes.Alloc) and place.reverse is None:
                shared = all(self.depths.get(n, 0) < place.kernel for n in op.operands)
                _require(shared, "the lengths of a local array are defined inside the kernel")
        if isinstance(op, nodes.Load) and place.reverse is not None and not place.replay:
            _require(op.array.array.gradient, "reverse code loads from memory that may be stale")
        if isinstance(op, nodes.Primal):
            _require(place.reverse is not None, "`primal` stands outside reverse code")
            if op.of not in self.depths and self.homes.get(op.of) not in place.mirrored:
                raise InvalidIR(f"`primal` of {op.of} stands outside the mirror of its block")

    def types(self, op: Op) -> None:
        match op:
            case nodes.Access():
                self.access(op)
            case nodes.Alloc() | nodes.Dim() | nodes.Reshape() | nodes.Retype():
                self.handle(op)
            case nodes.If() | nodes.Repeat() | nodes.Custom() | nodes.Reverse() | nodes.Replay():
                self.control(op)
            case nodes.Derive():
                self.derive(op)
            case nodes.Call():
                _expect(op.operands, _types(op.callee.body.params), "the arguments of a call")
                _expect(op.results, _types(op.callee.body.yields), "the results of a call")
            case nodes.ArrayOp():
                self.array_op(op)
            case nodes.Check():
                _expect(op.operands[:1], [BOOL], "conditions")
                _scalars(op.operands, "details")
            case nodes.Print():
                _scalars(op.operands, "printed values")
            case nodes.Index():
                _expect(op.operands + op.results, [I64] * 3, "operands and results")
            case nodes.Lockstep():
                _expect(op.operands + op.results, [I64] * 2, "operands and results")
            case nodes.HistoryUsed() | nodes.HistoryBudget():
                _expect(op.results, [I64], "results")
            case nodes.Push() | nodes.Pop():
                record = op.operands + op.results
                _expect(record, self.records.setdefault(op.slot, _types(record)), "a slot's fields")
            case nodes.Primal():
                _expect(op.results, [op.of.type], "results")

    def access(self, op: nodes.Access) -> None:
        array = _array(op.array)
        wanted: list[Scalar] = [*[I64] * array.rank, array.element]
        _expect(op.operands[1:] + op.results, wanted, "the indices and the element")
        _require(len(op.results) == isinstance(op, nodes.Load), "only a load has a result")
        if isinstance(op, nodes.AddTo):
            _require(array.element is not BOOL, "bools cannot be added")
        if isinstance(op, nodes.Accumulate) and not array.gradient:
            raise InvalidIR(f"a gradient is accumulated into {op.array}")

    def array_op(self, op: nodes.ArrayOp) -> None:
        arrays, numbers = op.inputs + op.outputs, op.operands[len(op.ranks) :]
        pairs = zip(map(_array, arrays), op.ranks, strict=True)
        count = sum(rank + (1 + rank) * array.rank for array, rank in pairs)
        _expect(numbers, [I64] * count, "the numbers of windows")
        _require(set(op.inputs).isdisjoint(op.outputs), "an output is also an input")
        inputs, outputs = windows_of(op)
        with collect():
            wanted = [(element, len(shape)) for element, shape in op.operation.shapes(inputs)]
        found = [(window.element, len(window.shape)) for window in outputs]
        _require(found == wanted, f"the outputs have elements and ranks {found}, not {wanted}")

    def handle(self, op: Op) -> None:
        if isinstance(op, nodes.Dim):
            _require(0 <= op.axis < _array(op.operands[0]).rank, "no such axis")
            _expect(op.results, [I64], "results")
            return
        made = _array(op.result)
        if not isinstance(op, nodes.Alloc):
            source = _array(op.operands[0])
            same = (source.element, source.gradient) == (made.element, made.gradient)
            _require(same, "an alias changes the element type")
            _require(made.strided or not source.strided, "a strided array is taken as dense")
        if isinstance(op, nodes.Retype):
            lengths = zip(source.shape, made.shape, strict=False)
            vaguer = source.rank == made.rank and all(new in (old, None) for old, new in lengths)
            _require(vaguer, "a retype claims a length")
        else:
            _require(not made.strided, "a new shape is strided")
            _expect(op.operands[isinstance(op, nodes.Reshape) :], [I64] * made.rank, "lengths")

    def derive(self, op: nodes.Derive) -> None:
        _require(all(map(holds_floats, _types(op.operands))), "operands must be floats")
        _expect(op.inputs, _types(op.body.params), "the inputs of a derivative")
        seeds = seed_types(op.mode, op.body, op.of)
        kinds = [[(element_of(t), rank_of(t)) for t in each] for each in (_types(op.seeds), seeds)]
        _require(kinds[0] == kinds[1], f"seeds have types {_types(op.seeds)}, not {seeds}")
        derivatives = derivative_types(op.mode, op.body, op.of)
        _expect(op.results, _types(op.body.yields) + derivatives, "the results of a derivative")

    def control(self, op: Op) -> None:
        results = _types(op.results)
        match op:
            case nodes.If():
                _expect(op.operands, [BOOL], "conditions")
                _require(len(op.blocks) == 2, "an if has two arms")
                for arm in op.blocks:
                    _expect(arm.params, [], "an arm's parameters")
                    _expect(arm.yields, results, "an arm's yields")
            case nodes.Loop():
                state = [I64, *results[1:]]
                for values in (op.operands, op.body.params, op.results):
                    _expect(values, state, "the counter and carried values")
                _expect(op.body.yields, [BOOL, *results[1:]], "a loop's yields")
                _require(op.stop is FALSE or not op.descending, "a descending loop stops early")
            case nodes.Parallel():
                _require(bool(op.body.params), "a parallel loop has no index")
                _expect(op.extents + op.body.params, [I64] * 2 * len(op.body.params), "indices")
                _expect(op.inits, results, "the inits of reductions")
                _expect(op.body.yields, results, "the terms of reductions")
                _scalars(op.results, "reductions")
                legal = set(op.reductions) <= {ops.add, ops.minimum, ops.maximum}
                _require(legal and len(op.reductions) == len(results), "reductions do not match")
            case nodes.Custom():
                _require(all(map(holds_floats, _types(op.operands))), "operands must be floats")
                _expect(op.rule.params[len(op.outputs) :], results, "the results that a rule takes")
                _expect([v for v in op.outputs if not v.is_array], results, "scalar outputs")
            case nodes.Reverse() | nodes.Replay():
                _expect(op.blocks[0].params, _types(op.operands), "the seeds of reverse code")
                _expect(op.blocks[0].yields, results, "the yields of reverse code")
