"""A traced function as frameworks want it: an operation without effects, from values to values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from unspool import trees
from unspool.analysis.aliases import Aliases
from unspool.api.compiled import derive
from unspool.bridges.shapes import Shape, result_shapes
from unspool.ir import build
from unspool.ir.core import Function, Value
from unspool.ir.traverse import Rewriter
from unspool.ir.types import Array, Type
from unspool.runtime import stages
from unspool.runtime.recipes import Recipe
from unspool.runtime.specialization import Flattened, Traced
from unspool.runtime.stages import Positions, Stage

_MOST_TRACES = 128


@dataclass(frozen=True, eq=False)
class Operation:
    """It writes no input, and no output shares memory with an input or another output."""

    stage: Stage
    inputs: tuple[Type, ...]
    outputs: tuple[Type, ...]
    recipe: Recipe
    _derived: dict[Any, Operation] = field(default_factory=dict)

    def pullback(self, wrt: Positions, of: Positions) -> Operation:
        """Also takes a cotangent for each of `of`, and gives only the gradients."""
        if (wrt, of) not in self._derived:
            stage = stages.reverse(self.stage, wrt, of)
            cotangents, gradients = _dense(self.outputs, of), _dense(self.inputs, wrt)
            self._derived[wrt, of] = self._derivative(stage, cotangents, gradients)
        return self._derived[wrt, of]

    def pushforward(self, wrt: Positions) -> Operation:
        """Also takes a tangent for each of `wrt`, and gives only those of the float outputs."""
        if wrt not in self._derived:
            stage = stages.Forward(self.stage, wrt)
            given, made = _dense(self.inputs, wrt), _dense(self.outputs, self.float_outputs)
            self._derived[wrt] = self._derivative(stage, given, made)
        return self._derived[wrt]

    @property
    def float_outputs(self) -> Positions:
        return tuple(place for place, is_float in enumerate(self.stage.floats) if is_float)

    def _derivative(
        self, stage: Stage, seeds: tuple[Type, ...], outputs: tuple[Type, ...]
    ) -> Operation:
        quiet = stages.Quiet(stages.last(stage, len(outputs)))
        return Operation(quiet, self.inputs + seeds, outputs, self.recipe)


def _dense(types: Sequence[Type], places: Positions) -> tuple[Type, ...]:
    chosen = (types[place] for place in places)
    return tuple(replace(t, strided=False) if isinstance(t, Array) else t for t in chosen)


class Kernel(Traced):
    """A trace and its operation, whose inputs are the IR's parameters."""

    def __init__(self, recipe: Recipe, call: Flattened, shows_writes: bool) -> None:
        """With `shows_writes`, the last contents of the written arguments are outputs too."""
        super().__init__(recipe, call)
        body = self.trace.function.body
        self.written = [parameter for parameter in self.parameters if parameter.written]
        params = {param: place for place, param in enumerate(body.params) if param.is_array}
        shown = [body.params[parameter.place] for parameter in self.written if shows_writes]
        outputs = list(dict.fromkeys([*shown, *body.yields]))
        # For each leaf of the result: its output, and the argument that it is, if it is one.
        self.returns = [(outputs.index(value), params.get(value)) for value in body.yields]
        written = {body.params[parameter.place] for parameter in self.written}
        self.function = _without_effects(self.trace.function, written, outputs)
        inputs = tuple(param.type for param in body.params)
        made = tuple(value.type for value in self.function.body.yields)
        self.operation = Operation(stages.Source(self.function), inputs, made, recipe)

    def shapes(self, given: Sequence[Any], number: Callable[[Any], Any]) -> list[Shape]:
        """Of the outputs. `number` gives a scalar argument's value, or None if that is unknown."""
        pairs = zip(self.operation.inputs, given, strict=True)
        known = [trees.shape_of(v) if isinstance(type, Array) else number(v) for type, v in pairs]
        return result_shapes(self.function, known)

    def result(self, leaves: Sequence[Any]) -> Any:
        return trees.unflatten(self.trace.result, leaves)


def _without_effects(function: Function, written: set[Value], outputs: list[Value]) -> Function:
    aliases = Aliases(function)
    params = function.body.params

    def body(*fresh: Value) -> list[Value]:
        copier = Rewriter()
        pairs = zip(params, fresh, strict=True)
        own = [build.retype(_copy(new), new.array) if old in written else new for old, new in pairs]
        copier.inline(function.body, own)
        taken, results = set(params) - written, []
        for output in outputs:
            roots = aliases.roots(output) if output.is_array else frozenset()
            shared = roots & taken or (output.is_array and output.array.strided)
            results.append(_copy(copier[output]) if shared else copier[output])
            taken |= roots
        return results

    return replace(function, body=build.block(build.fresh(params), body))


def _copy(array: Value) -> Value:
    copy = build.alloc(array.array.element, build.shape(array), name=array.name)
    build.copy_into(copy, array)
    return copy


class Kernels:
    """The kernels of one function, found by the structure of a call's arguments."""

    def __init__(
        self, f: Callable[..., Any], classify: trees.Classifier, shows_writes: bool, **options: Any
    ) -> None:
        compiled = derive(f, lambda _: (), **options)
        self._dispatcher, self._bound = compiled._dispatcher, compiled._bound
        if self._dispatcher.recipe.steps:
            raise TypeError("pass the function itself, and let the framework differentiate it")
        self._classify = classify
        self._shows_writes = shows_writes
        self._known: tuple[tuple[Any, Kernel], ...] = ()

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Kernel, list[Any]]:
        """The kernel, and its operation's inputs: the call's leaves, then the captured values."""
        call = self._dispatcher.flattened(self._bound + args, kwargs, self._classify)
        for structures, kernel in self._known:
            if (
                structures == call.structures
                and (given := kernel.complete(call.leaves)) is not None
            ):
                return kernel, given
        kernel = Kernel(self._dispatcher.recipe, call, self._shows_writes)
        self._known = ((call.structures, kernel), *self._known)[:_MOST_TRACES]
        return kernel, kernel.first_arguments(call)
