"""A recipe for arguments of one structure: its trace, its program, and how a call runs them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from unspool import foreign, structure, trees
from unspool.dispatch import packing, places, progress, results
from unspool.dispatch.arguments import Marshaller, parameters_of, snapshot_before_call
from unspool.dispatch.binding import as_called
from unspool.dispatch.code import compiling
from unspool.dispatch.devices import Device, copy_before_call
from unspool.dispatch.program import Program
from unspool.dispatch.recipes import Recipe
from unspool.dispatch.seeds import require_patterns, seeds
from unspool.dispatch.stages import Stage
from unspool.dispatch.tracebacks import without_frames
from unspool.errors import describe
from unspool.frontend.semantics.lists.passed import Unpack
from unspool.frontend.trace import Trace, trace
from unspool.frontend.variables.parameters import Repack
from unspool.ir.types import F64, Scalar
from unspool.staging.steps import Plan, choose
from unspool.structure import Node, Structure


class Flattened:
    """The arguments of one call, taken apart."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Mapping[str, Any],
        classify: trees.Classifier | None = None,
        policy: packing.PackingPolicy = packing.APART,
    ) -> None:
        self._hooks = classify, policy.packer(arguments)
        self.policy, self.can_pack = policy, partial(policy.can_force, arguments)
        try:
            self._flatten(arguments, F64)
            precision = trees.working_precision(self.leaves, self.types)
            if precision is not F64:
                self._flatten(arguments, precision)
        except trees.Unsupported as refusal:
            at = places.first_use(function, refusal.path)
            raise TypeError(describe(refusal.reason, at, hint=refusal.hint)) from None

    def _flatten(self, arguments: Mapping[str, Any], precision: Scalar) -> None:
        self.precision = precision
        self.leaves: list[Any] = []
        self.structures: dict[str, Structure] = {}
        for name, value in arguments.items():
            found, self.structures[name] = trees.flatten(value, precision, name, *self._hooks)
            self.leaves += found
        named = [pair for name, s in self.structures.items() for pair in structure.leaves(s, name)]
        self.paths = [path for path, _ in named]
        self.types = [leaf for _, leaf in named]


class Traced:
    """The part that needs no device."""

    def __init__(self, recipe: Recipe, call: Flattened, unrolls: bool = False) -> None:
        self.recipe = recipe
        choices = [choose(step.wrt, call.structures) for step in recipe.steps]
        shapes = [trees.example_shape(leaf) for leaf in call.leaves]
        function = as_called(recipe.function)
        self.policy = call.policy
        self._trace = partial(
            trace, function, call.structures, shapes, call.precision, unrolls=unrolls
        )
        self.trace = self.trace_for(len(recipe.steps), call.can_pack)
        self.names = [*call.paths, *(name for name, _ in self.trace.captures)]
        self.parameters = parameters_of(self.trace.function, self.names)
        returns = places.last_return(recipe.function)
        numbers = {name: number for number, name in enumerate(call.structures)}
        returned = {path: numbers[name] for path, name in self.trace.returned.items()}
        count = self.trace.updates.count if self.trace.updates else 0
        self.plan = Plan(self.trace.function, self.trace.result, returns, returned, updates=count)
        for step, choice in zip(recipe.steps, choices, strict=True):
            self.plan = step.apply(self.plan, choice)
        self._captured, self._lengths = self.trace.captured, self.trace.lengths

    def trace_for(self, order: int, *options: Any) -> Trace:
        """The function as it has to be if it is differentiated `order` times."""
        name = getattr(self.recipe.function, "__name__", "function")
        with (
            compiling(
                TypeError, ValueError, IndexError, ArithmeticError, NameError, Unpack, Repack
            ),
            progress.shown(f"reading `{name}` for these types of arguments"),
        ):
            return self._trace(order, *options)

    def complete(self, leaves: list[Any]) -> list[Any] | None:
        """`leaves` and then the captured values, or None if the trace does not hold for them."""
        captured = self._captured()
        if captured is None:
            return None
        given = [*leaves, *captured] if captured else leaves
        for leaf, axis, length in self._lengths:
            array = given[leaf]
            shape = array.shape if type(array) is np.ndarray else trees.shape_of(array)
            if shape[axis] != length:
                return None
        return given

    def first_arguments(self, call: Flattened) -> list[Any]:
        """What `complete` gives for the call that was traced."""
        given = self.complete(call.leaves)
        if given is None:
            raise RuntimeError("something that the function uses changed while it was compiled")
        return given

    def spare(self, arguments: Sequence[Any]) -> list[Any]:
        """Arguments for one more run, which leaves these as they are."""
        spare = list(arguments)
        for parameter in self.parameters:
            if parameter.written:
                spare[parameter.place] = copy_before_call(spare[parameter.place])
        return spare


def _with_updates(
    run: Callable[[list[Any]], list[Any]], plain: Program, count: int, arguments: list[Any]
) -> list[Any]:
    """`run` has no effects and gives no values for fields, so the plain program follows it."""
    return [*run(arguments), *plain(arguments)[-count:]]


class Specialization(Traced):
    def __init__(self, recipe: Recipe, call: Flattened, device: Device) -> None:
        super().__init__(recipe, call)
        self.device = device
        self.marshaller = Marshaller(self.parameters, device)
        self.program = Program(Stage(self.plan.function), device, recipe.memory)
        self._result = results.builder(self.plan.result, self.plan.arguments)
        if self.plan.pullback is not None:
            self._gradient = results.builder(self.plan.pullback.result, {})
        self._run: Callable[[list[Any]], list[Any]] = self.program
        count = self.plan.updates
        if self.plan.sparse is not None:
            from unspool.dispatch.sparsity import SparseJacobians

            writes = any(parameter.written for parameter in self.parameters)
            self._run = SparseJacobians(self.program, *self.plan.sparse, writes and not count)
            if count:
                self._run = partial(_with_updates, self._run, self.program, count)
        if (updates := self.trace.updates) is not None:
            self._result = results.updating(self._result, updates)
        self._watch = recipe.watch and recipe.watch(self)

    def run(self, given: list[Any], tangents: Any, values: Sequence[Any]) -> Any:
        """`given` comes from `complete`, and `values` has the arguments as they were passed."""
        if self.trace.updates is not None or self.trace.lists:
            values = [*values, self._objects(given, values)]
        if self._watch is not None:
            self._watch(self.marshaller.admit(given)[0])
        if (choice := self.plan.tangents) is not None:
            shapes = [trees.shape_of(given[place]) for place in choice.places]
            found = seeds(tangents, choice.structure, shapes, "tangents", self.device)
            if isinstance(choice.structure, Node):
                primal = (given[place] for place in choice.leaves)
                require_patterns(tangents, choice.structure, primal, "tangents")
            given = given + [self.marshaller.out_of_reach(seed, given) for seed in found]
        if self.plan.pullback is not None:
            return self._run_and_save(given, values)
        return self._result([*self.marshaller.call(self._run, given), values])

    def _objects(self, given: list[Any], values: Sequence[Any]) -> list[Any]:
        """Those that the function's updates refer to. Raises if it could not tell two apart."""
        updates = self.trace.updates
        objects = updates.objects(values) if updates else []
        if self.trace.lists:
            changed = [(updates.names[k], objects[k]) for k, _ in updates.fields] if updates else []
            packing.require_apart(self.trace.lists, given, self.parameters, changed, objects)
        return objects

    def _run_and_save(
        self, given: list[Any], values: Sequence[Any]
    ) -> tuple[Any, Callable[[Any], Any]]:
        saved: list[Any] = []
        journal = foreign.Journal()

        def run(arguments: list[Any]) -> list[Any]:
            saved.extend(map(snapshot_before_call, arguments))
            with foreign.recording(journal):
                return self.program(arguments)

        yielded = self.marshaller.call(run, given)
        shapes = [trees.shape_of(yielded[place]) for place in self.plan.float_results]

        def pullback(cotangent: Any) -> Any:
            """The gradient for this cotangent, at the arguments as they were passed in."""
            cotangents = seeds(cotangent, self.plan.result, shapes, "cotangent", self.device)
            require_patterns(cotangent, self.plan.result, iter(yielded), "cotangent")
            with foreign.recording(journal.for_pullback()):
                return self._gradient(self.pullback_program(self.spare(saved) + cotangents))

        return self._result([*yielded, values]), without_frames(pullback)

    @cached_property
    def pullback_program(self) -> Program:
        assert self.plan.pullback is not None
        return Program(Stage(self.plan.pullback.function), self.device, self.recipe.memory)
