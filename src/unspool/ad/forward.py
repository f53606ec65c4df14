"""Forward mode: each active value gets a tangent, and each active array a tangent array.

Pushes, pops and accumulations are linear, so it passes through reverse code too, which gives `hvp`.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from unspool.ad import arrays
from unspool.ad.activity import active_values, refuse_active_callback
from unspool.ad.extremes import select_extremes
from unspool.ad.marks import resolve_marks
from unspool.ad.partials import root_with_tangent, scaled, slopes
from unspool.ad.rules import RuleInliner, only_used_by
from unspool.analysis.effects import written_parameters
from unspool.ir import build, nodes, ops
from unspool.ir.array_ops import Window, windows_of
from unspool.ir.core import Apply, Function, Op, Value, emit
from unspool.ir.shadows import ShadowRewriter
from unspool.ir.traverse import definitions, walk
from unspool.ir.types import holds_floats
from unspool.passes.dead_code import remove_dead_code


def forward(function: Function, wrt: Sequence[int]) -> Function:
    """Takes a tangent for each of `wrt` as well, and yields one for each float result as well."""

    def activity(function: Function) -> set[Value]:
        body = function.body
        exposed = [op.operands[0] for op in walk(body.ops) if _exposes_tangent(op)]
        inputs = [body.params[place] for place in wrt]
        return active_values(function, inputs, [*body.yields, *exposed])

    function = resolve_marks(function)
    function = select_extremes(function, activity(function))
    source = function.body
    tangents = Tangents(function, activity(function))
    written = written_parameters(function)

    def body(*params: Value) -> list[Value]:
        given = dict(zip(wrt, params[len(source.params) :], strict=True))
        for place, param in enumerate(source.params):
            if param in tangents.chosen:
                tangents.enter(param, params[place], given.get(place), place in written)
        results = tangents.inline(source, params[: len(source.params)])
        return [*results, *(tangents.leave(v) for v in source.yields if holds_floats(v.type))]

    seeds = [tangents.fresh_shadow(source.params[place]) for place in wrt]
    params = [*build.fresh(source.params), *seeds]
    return remove_dead_code(replace(function, body=build.block(params, body)))


def _exposes_tangent(op: Op) -> bool:
    return isinstance(op, Apply) and op.primitive is ops.tangent


class Tangents(ShadowRewriter):
    def __init__(self, function: Function, active: set[Value]) -> None:
        super().__init__(active)
        self.definitions = definitions(function.body.ops)
        self.in_kernel = False
        self.records: dict[nodes.Slot, list[bool]] = {}  # Which fields are taped with a tangent.
        for op in walk(function.body.ops):
            if isinstance(op, nodes.Pop):
                known = self.records.get(op.slot, [False] * len(op.results))
                self.records[op.slot] = list(map(operator.or_, known, self.marks(op.results)))
        # The records have more fields than those of `function`, which a Jacobian runs as well.
        self.slots = {slot: nodes.Slot() for slot in self.records}

    def zeros_like(self, array: Value) -> Value:
        return arrays.allocate(self.array_type(array.array), build.shape(array), zeroed=True)

    def enter(self, param: Value, primal: Value, given: Value | None, is_written: bool) -> None:
        if given is None:
            given = self.zeros_like(primal) if param.is_array else build.zero(param.scalar)
        elif is_written:
            given = arrays.copy_of(given, build.shape(given))
        self.shadows[param] = given

    def leave(self, result: Value) -> Value:
        if not result.is_array:
            return self.shadow(result)
        if result not in self.chosen:
            return self.zeros_like(self[result])
        tangent = self.shadow(result)
        is_own = isinstance(self.definitions.get(result), nodes.Alloc)
        return tangent if is_own else arrays.copy_of(tangent, build.shape(tangent))

    def rewrite(self, op: Op) -> Sequence[Value]:
        match op:
            case Apply() if _exposes_tangent(op):
                return [ops.stop_gradient(self.shadow(op.operands[0]))]
            case Apply() if op.result in self.chosen:
                return [self.apply(op)]
            case nodes.Load() if op.result in self.chosen:
                tangent = build.load(self.shadow(op.array), self.map(op.indices))
                self.shadows[op.result] = tangent
            case nodes.Write() if op.array in self.chosen:
                if isinstance(op, nodes.Store) or op.value in self.chosen:
                    array, value = self.shadow(op.array), self.shadow(op.value)
                    emit(replace(op, operands=(array, *self.map(op.indices), value)))
            case nodes.ArrayOp() if not self.chosen.isdisjoint(op.outputs):
                return self.array_op(op)
            case nodes.Callback():
                refuse_active_callback(op, self.chosen)
            case nodes.Push():
                build.push(self.slots[op.slot], self.use_with(op.operands, self.records[op.slot]))
                return ()
            case nodes.Pop():
                results = self.define_with(op.results, self.records[op.slot])
                emit(replace(op, slot=self.slots[op.slot], results=results))
                return self.map(op.results)
            case nodes.Parallel():
                return self.parallel(op)
            case nodes.Custom():
                return self.custom(op)
        return super().rewrite(op)

    def apply(self, op: Apply) -> Value:
        if op.primitive is ops.root:
            total, rate = self.map(op.operands)
            tangent = self.shadow(op.operands[0])
            result, self.shadows[op.result] = root_with_tangent(total, rate, tangent)
            return result
        (result,) = self.copy(op)
        pairs = zip(op.operands, slopes(op, self.map(op.operands), result), strict=True)
        terms = [
            scaled(self.shadows[operand], slope, result.scalar, ops.mulzz)
            for operand, slope in pairs
            if slope is not None and operand in self.shadows
        ]
        if terms:
            self.shadows[op.result] = reduce(operator.add, terms)
        return result

    def array_op(self, op: nodes.ArrayOp) -> Sequence[Value]:
        def tangents(arrays: Sequence[Value], windows: Sequence[Window]) -> list[Window | None]:
            pairs = zip(arrays, windows, strict=True)
            return [
                w.on(self.shadow(array)) if array in self.chosen else None for array, w in pairs
            ]

        self.copy(op)
        inputs, outputs = windows_of(op, self.__getitem__)
        into = tangents(op.outputs, outputs)
        for window in () if op.operation.adds else filter(None, into):
            window.clear()
        op.operation.forward(inputs, outputs, tangents(op.inputs, inputs), into)
        return ()

    def parallel(self, op: nodes.Parallel) -> Sequence[Value]:
        marks = self.marks(op.results)
        self.in_kernel = True
        body = self.block_with(op.body, self.define_with(op.body.params, ()), marks)
        self.in_kernel = False
        operands = self.map(op.extents) + self.use_with(op.inits, marks)
        reductions = op.reductions + (ops.add,) * sum(marks)
        results = self.define_with(op.results, marks)
        emit(replace(op, operands=operands, blocks=(body,), results=results, reductions=reductions))
        return self.map(op.results)

    def custom(self, op: nodes.Custom) -> Sequence[Value]:
        results = super().rewrite(op)
        scalar_results = iter(op.results)
        targets = [output if output.is_array else next(scalar_results) for output in op.outputs]
        if self.chosen.isdisjoint(targets):
            return results
        rule, inliner = op.blocks[1], RuleInliner(self.mapping)

        def tangent(input: Value, param: Value) -> Value:
            if input in self.shadows or not input.is_array:
                return self.shadow(input)
            if param in rule.yields or not only_used_by(rule, param, [nodes.Load]):
                return self.zeros_like(self[input])
            inliner.zeros.add(param)
            return self[input]  # For its lengths.

        found = inliner.inline(rule, [*map(tangent, op.inputs, rule.params), *results])
        for target, derivative in zip(targets, found, strict=True):
            if target in self.chosen and target.is_array:
                build.copy_into(self.shadow(target), derivative, self.in_kernel)
            elif target in self.chosen:
                self.shadows[target] = derivative
        return results
