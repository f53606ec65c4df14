"""A traced function as frameworks want it: an operation without effects, from values to values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from unspool import trees
from unspool.analysis.aliases import Aliases
from unspool.analysis.effects import written_roots
from unspool.bridges.shapes import Shape, result_shapes
from unspool.dispatch import stages
from unspool.dispatch.recipes import Recipe
from unspool.dispatch.specialization import Flattened, Traced
from unspool.dispatch.stages import Positions, Stage
from unspool.ir import build
from unspool.ir.core import Function, Value
from unspool.ir.traverse import Rewriter
from unspool.ir.types import Array, Type

Types = tuple[Type, ...]


class Operation:
    """It writes no input, and no output shares memory with an input or another output."""

    def __init__(
        self, stage_for: Callable[[int], Stage], inputs: Types, outputs: Types, recipe: Recipe
    ) -> None:
        """`stage_for(n)` gives a stage that can be differentiated n more times."""
        self._stage_for = stage_for
        self.stage = stage_for(0)
        self.inputs, self.outputs = inputs, outputs
        self.float_outputs = tuple(k for k, is_float in enumerate(self.stage.floats) if is_float)
        self.recipe = recipe
        self._derived: dict[Any, Operation] = {}

    def pullback(self, wrt: Positions, of: Positions) -> Operation:
        """Also takes a cotangent for each of `of`, and gives only the gradients."""
        if (wrt, of) not in self._derived:
            cotangents, gradients = _dense(self.outputs, of), _dense(self.inputs, wrt)
            reverse = partial(stages.reverse, wrt=wrt, of=of)
            self._derived[wrt, of] = self._derivative(reverse, cotangents, gradients)
        return self._derived[wrt, of]

    def pushforward(self, wrt: Positions) -> Operation:
        """Also takes a tangent for each of `wrt`, and gives only those of the float outputs."""
        if wrt not in self._derived:
            given, made = _dense(self.inputs, wrt), _dense(self.outputs, self.float_outputs)
            self._derived[wrt] = self._derivative(partial(stages.Forward, wrt=wrt), given, made)
        return self._derived[wrt]

    def _derivative(
        self, differentiate: Callable[[Stage], Stage], seeds: Types, outputs: Types
    ) -> Operation:
        def stage_for(order: int) -> Stage:
            stage = differentiate(self._stage_for(order + 1))
            return stages.Quiet(stages.last(stage, len(outputs)))

        return Operation(stage_for, self.inputs + seeds, outputs, self.recipe)


def _dense(types: Sequence[Type], places: Positions) -> Types:
    chosen = (types[place] for place in places)
    return tuple(replace(t, strided=False) if isinstance(t, Array) else t for t in chosen)


class TracedOperation(Traced):
    """A trace and its operation, whose inputs are the IR's parameters."""

    def __init__(self, recipe: Recipe, call: Flattened, shows_writes: bool) -> None:
        """With `shows_writes`, the last contents of the written arguments are outputs too."""
        super().__init__(recipe, call)
        self.written = [parameter for parameter in self.parameters if parameter.written]
        self._shown = [parameter.place for parameter in self.written if shows_writes]
        body = self.trace.function.body
        outputs = self._outputs(self.trace.function)
        params = {param: place for place, param in enumerate(body.params) if param.is_array}
        # For each leaf of the result: its output, and the argument that it is, if it is one.
        self.returns = [(outputs.index(value), params.get(value)) for value in body.yields]
        self.function = _without_effects(self.trace.function, outputs)
        self._sources = {0: stages.Source(self.function)}
        self.operation = Operation(self._source, *_types(self.function), recipe)

    def _outputs(self, function: Function) -> list[Value]:
        shown = (function.body.params[place] for place in self._shown)
        return list(dict.fromkeys([*shown, *function.body.yields]))

    def _source(self, order: int) -> Stage:
        """Few functions need another trace to be differentiated, such as those that use `svd`."""
        order *= self.trace.needs_order
        if order not in self._sources:
            trace = self.trace_for(order)
            function = _without_effects(trace.function, self._outputs(trace.function))
            same = trace.captures == self.trace.captures and _types(function) == _types(
                self.function
            )
            if not same or self.trace.captured() is None:
                raise RuntimeError("something that the function uses changed between its passes")
            self._sources[order] = stages.Source(function)
        return self._sources[order]

    def shapes(self, given: Sequence[Any], number: Callable[[Any], Any]) -> list[Shape]:
        """Of the outputs. `number` gives a scalar argument's value, or None if that is unknown."""
        pairs = zip(self.operation.inputs, given, strict=True)
        known = [trees.shape_of(v) if isinstance(type, Array) else number(v) for type, v in pairs]
        return result_shapes(self.function, known)

    def result(self, leaves: Sequence[Any]) -> Any:
        return trees.unflatten(self.trace.result, leaves)


def _types(function: Function) -> tuple[Types, Types]:
    body = function.body
    return tuple(param.type for param in body.params), tuple(value.type for value in body.yields)


def _without_effects(function: Function, outputs: list[Value]) -> Function:
    aliases = Aliases(function)
    params = function.body.params
    written = written_roots(function.body.ops, aliases) & set(params)

    def body(*fresh: Value) -> list[Value]:
        copier = Rewriter()
        pairs = zip(params, fresh, strict=True)
        own = [
            build.retype(build.dense_copy(new), new.array) if old in written else new
            for old, new in pairs
        ]
        copier.inline(function.body, own)
        taken, results = set(params) - written, []
        for output in outputs:
            roots = aliases.roots(output) if output.is_array else frozenset()
            shared = roots & taken or (output.is_array and output.array.strided)
            results.append(build.dense_copy(copier[output]) if shared else copier[output])
            taken |= roots
        return results

    return replace(function, body=build.block(build.fresh(params), body))
