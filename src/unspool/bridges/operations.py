"""A traced function as frameworks want it: an operation without effects, from values to values."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from unspool import trees
from unspool.bridges.shapes import Shape, has_known_shapes, result_shapes
from unspool.dispatch import devices
from unspool.dispatch.arguments import Marshaller, Parameter
from unspool.dispatch.program import Program
from unspool.dispatch.recipes import Recipe
from unspool.dispatch.specialization import Flattened, Traced
from unspool.dispatch.stages import Stage
from unspool.errors import CompileError
from unspool.frontend.semantics.lists.passed import Unpack
from unspool.ir import nodes
from unspool.ir.core import Function, Value
from unspool.ir.nodes import Mode
from unspool.ir.types import Array, Type, element_of, rank_of
from unspool.packed_lists import PackedList
from unspool.staging.batching import batched
from unspool.staging.derivatives import Positions, differentiated, float_places, last
from unspool.staging.purity import without_effects
from unspool.structure import Leaf, Node, Structure
from unspool.structure import leaves as leaves_of

Types = tuple[Type, ...]

_SMALL_BATCH = 32  # Members.
_LARGE_MEMBER = 4096  # Elements of its largest input.


class BatchAxis(NamedTuple):
    """The inputs and outputs that have one axis of a batch. Other outputs are sums over it."""

    inputs: frozenset[int]
    outputs: frozenset[int]


class Executor:
    """A `home` that runs operations itself, on arguments in a form of its own."""

    def run(self, operation: Operation, arguments: list[Any]) -> list[Any]:
        raise NotImplementedError


class Runner:
    """A stage on the device that these arguments call for."""

    def __init__(
        self, stage: Stage, recipe: Recipe, parameters: list[Parameter], arguments: Sequence[Any]
    ) -> None:
        arrays = [arguments[parameter.place] for parameter in parameters]
        device = devices.for_call(recipe.device, arrays, [p.name for p in parameters])
        self.program = Program(stage, device, recipe.memory)
        self.marshaller = Marshaller(parameters, device)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        return self.marshaller.call(self.program, arguments)


class Operation:
    """It writes no input, and no output shares memory with an input or another output."""

    def __init__(
        self,
        function_for: Callable[[int], Function],
        recipe: Recipe,
        is_derivative: bool = False,
        batches: tuple[BatchAxis, ...] = (),
    ) -> None:
        """`function_for(n)` gives a function that can be differentiated n more times."""
        self.function_for = function_for
        self.stage = Stage(function_for(0), quiet=is_derivative)
        self.inputs, self.outputs = _types(self.stage.function)
        self.float_outputs = float_places(self.stage.function.body.yields)
        self.recipe = recipe
        self.is_derivative = is_derivative
        self.batches = batches  # The outermost first.
        self.name = self.stage.function.name
        self.passes: dict[Positions, Any] = {}  # For `two_passes`.
        self._derived: dict[Any, Operation] = {}
        self._runners: dict[Hashable, Runner] = {}

    def runner(self, arguments: Sequence[Any], home: Hashable = None) -> Runner:
        """`home` tells apart the devices on which the arguments can be."""
        if (runner := self._runners.get(home)) is None:
            arrays = [(k, type) for k, type in enumerate(self.inputs) if isinstance(type, Array)]
            parameters = [Parameter(k, f"input {k}", type, False, None) for k, type in arrays]
            runner = self._runners[home] = Runner(self.stage, self.recipe, parameters, arguments)
        return runner

    @property
    def operation(self) -> Operation:
        """As a `Task`."""
        return self

    def run(self, arguments: list[Any], home: Hashable = None) -> list[Any]:
        if isinstance(home, Executor):
            return home.run(self, arguments)
        return self.runner(arguments, home)(arguments)

    @cached_property
    def identity(self) -> tuple[object, ...]:
        recipe = self.recipe
        return *self.stage.identity, recipe.device, recipe.memory, recipe.gives_nans, self.batches

    @cached_property
    def is_loss(self) -> bool:
        """Whether any pullback is a multiple of one gradient, which can come with the value."""
        floats, stage = [self.outputs[place] for place in self.float_outputs], self.stage
        if len(floats) != 1 or rank_of(floats[0]) or self.is_derivative:
            return False
        has_rules = any(isinstance(op, nodes.Custom) and op.by_user for op in stage.operations)
        return not (has_rules or stage.prints or stage.calls_back)

    def with_gradient(self, wrt: Positions) -> Operation:
        """Of a loss. After the outputs it gives a gradient for each of `wrt`."""

        def function_for(order: int) -> Function:
            function = self.function_for(order + 1)
            return differentiated(function, Mode.REVERSE, wrt, self.float_outputs, unit=True)

        if (made := self._derived.get(("gradient", wrt))) is None:
            made = self._derived["gradient", wrt] = Operation(function_for, self.recipe, True)
        return made

    def pullback(self, wrt: Positions, of: Positions) -> Operation:
        """Also takes a cotangent for each of `of`, and gives only the gradients."""
        return self._derived.get((Mode.REVERSE, wrt, of)) or self._derive(Mode.REVERSE, wrt, of)

    def pushforward(self, wrt: Positions) -> Operation:
        """Also takes a tangent for each of `wrt`, and gives only those of the float outputs."""
        return self._derived.get((Mode.FORWARD, wrt, ())) or self._derive(Mode.FORWARD, wrt, ())

    def batched(self, over: Positions) -> Operation:
        """Takes a batch, on the first axis, for each of `over`, and gives one for each output."""
        if over not in self._derived:
            self._derived[over] = Operation(
                lambda order: batched(self.function_for(order), over),
                self.recipe,
                self.is_derivative,
                (BatchAxis(frozenset(over), frozenset(range(len(self.outputs)))), *self.batches),
            )
        return self._derived[over]

    def known(self, inputs: Sequence[Any], number: Callable[[Any], Any]) -> list[Any]:
        """The shape of each array, and for each scalar what `number` gives: its value, or None."""
        pairs = zip(self.inputs, inputs, strict=True)
        return [trees.shape_of(v) if isinstance(type, Array) else number(v) for type, v in pairs]

    def runs_better_in_turn(self, size: int, shapes: Sequence[Shape]) -> bool:
        """Whether a batch is too small to fill the machine, while a member's own loops can."""
        if size >= _SMALL_BATCH or max(map(math.prod, shapes), default=0) < _LARGE_MEMBER:
            return False
        return any(isinstance(op, nodes.Parallel) for op in self.stage.operations)

    def _derive(self, mode: Mode, wrt: Positions, of: Positions) -> Operation:
        forward = mode is Mode.FORWARD
        seeded, found = (wrt, self.float_outputs) if forward else (of, wrt)

        def function_for(order: int) -> Function:
            return last(differentiated(self.function_for(order + 1), mode, wrt, of), len(found))

        def follow(axis: BatchAxis) -> BatchAxis:
            sources, targets = axis if forward else axis[::-1]
            seeds = (k for k, place in enumerate(seeded, len(self.inputs)) if place in sources)
            outputs = (k for k, place in enumerate(found) if place in targets)
            return BatchAxis(axis.inputs.union(seeds), frozenset(outputs))

        made = Operation(function_for, self.recipe, True, tuple(map(follow, self.batches)))
        return self._derived.setdefault((mode, wrt, of), made)


class TracedOperation(Traced):
    """A trace and its operation, whose inputs are the IR's parameters."""

    def __init__(self, recipe: Recipe, call: Flattened, shows_writes: bool) -> None:
        """With `shows_writes`, the last contents of the written arguments are outputs too."""
        super().__init__(recipe, call)
        if self.trace.lists and not self._can_have_lists_packed(call):
            raise Unpack(None)
        if (updates := self.trace.updates) is not None:
            reason = (
                f"a framework would not see this assignment to the field `{updates.fields[0][1]}`"
            )
            hint = "return the new value, or a new object from `dataclasses.replace`"
            raise CompileError(reason, updates.location, hint=hint)
        self.structures = call.structures
        self.written = [parameter for parameter in self.parameters if parameter.written]
        leaves = (*call.types, *(leaf for _, leaf in self.trace.captures))
        self.complex_inputs = _complex_places(leaves)
        self._complex_results = _complex_places(leaf for _, leaf in leaves_of(self.trace.result))
        self._shown = [parameter.place for parameter in self.written if shows_writes]
        body = self.trace.function.body
        outputs = self._outputs(self.trace.function)
        params = {param: place for place, param in enumerate(body.params) if param.is_array}
        # For each leaf of the result: its output, and the argument that it is, if it is one.
        self.returns = [(outputs.index(value), params.get(value)) for value in body.yields]
        self.function = without_effects(self.trace.function, outputs)
        self._sources = {0: self.function}
        self.operation = Operation(self._source, recipe)

    def _can_have_lists_packed(self, call: Flattened) -> bool:
        """Columns are copies, and a list of run-time length is no result that a framework has."""
        trace = self.trace
        writes = trace.updates is not None or any(p.written for p in self.parameters)
        if writes or any(use.is_changed for use in trace.lists) or _has_packed_list(trace.result):
            return False
        pairs = zip(trace.function.body.params, self.first_arguments(call), strict=True)
        known = [
            trees.example_shape(v) if param.is_array else v if isinstance(v, int | float) else None
            for param, v in pairs
        ]
        return has_known_shapes(trace.function, known)

    def _outputs(self, function: Function) -> list[Value]:
        shown = (function.body.params[place] for place in self._shown)
        return list(dict.fromkeys([*shown, *function.body.yields]))

    def _source(self, order: int) -> Function:
        """Few functions need another trace to be differentiated, such as those that use `svd`."""
        order *= self.trace.needs_order
        if order not in self._sources:
            trace = self.trace_for(order)
            function = without_effects(trace.function, self._outputs(trace.function))
            same = trace.captures == self.trace.captures and _types(function) == _types(
                self.function
            )
            if not same or self.trace.captured() is None:
                raise RuntimeError("something that the function uses changed between its passes")
            self._sources[order] = function
        return self._sources[order]

    def shapes(self, given: Sequence[Any], number: Callable[[Any], Any]) -> list[Shape]:
        """Of the outputs."""
        return result_shapes(self.function, self.operation.known(given, number))

    def joined(self, leaves: list[Any], from_pairs: Callable[[Any], Any]) -> list[Any]:
        """The leaves of the result, with those that are complex made from their pairs."""
        if not self._complex_results:
            return leaves
        return [from_pairs(v) if k in self._complex_results else v for k, v in enumerate(leaves)]

    def result(self, leaves: Sequence[Any]) -> Any:
        return trees.unflatten(self.trace.result, leaves)


def _has_packed_list(form: Structure) -> bool:
    return isinstance(form, Node) and (
        form.cls is PackedList or any(map(_has_packed_list, form.children))
    )


def _complex_places(leaves: Iterable[Leaf]) -> set[int]:
    return {place for place, leaf in enumerate(leaves) if element_of(leaf.type).is_complex}


def _types(function: Function) -> tuple[Types, Types]:
    body = function.body
    return tuple(param.type for param in body.params), tuple(value.type for value in body.yields)
