"""What each transformation does to a function, and to the structure of its result."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from unspool import sparse_formats, structure
from unspool.errors import Location, describe
from unspool.ir.core import Function, Value
from unspool.ir.derivative_types import slope_type
from unspool.ir.nodes import Mode
from unspool.ir.types import Array, Type, element_of, holds_floats, rank_of
from unspool.packed_lists import PackedList
from unspool.records import Records
from unspool.staging.complex_blocks import with_parts_last
from unspool.staging.derivatives import Positions, differentiated, float_places, last
from unspool.structure import Leaf, Node, Static, Structure

Wrt = str | tuple[str, ...]


@dataclass(frozen=True)
class Choice:
    """The arguments that a derivative is taken with respect to."""

    structure: Structure  # As `wrt` is: one argument, or a tuple of them.
    places: Positions  # Of its float leaves, among the program's parameters.
    leaves: Positions  # Of all its leaves.

    @property
    def gradient(self) -> Structure:
        return derivative_of(self.structure)

    def with_patterns(self, gradient: Function) -> Function:
        primal = [gradient.body.params[place] for place in self.leaves]
        return _with_patterns(gradient, self.structure, primal)


def choose(wrt: Wrt, parameters: Mapping[str, Structure], at: Location | None = None) -> Choice:
    """The leaves of `parameters` are numbered in order."""
    found: dict[str, list[int]] = {name: [] for name in parameters}
    every = [(name, leaf) for name, s in parameters.items() for _, leaf in structure.leaves(s)]
    for place, (name, leaf) in enumerate(every):
        if holds_floats(leaf.type):
            found[name].append(place)
    names = wrt if isinstance(wrt, tuple) else (wrt,)
    if problem := next(_problems(names, parameters, found), None):
        legal = ", ".join(f"`{name}`" for name in found if found[name])
        hint = f"`wrt` can name {legal}" if legal else "pass a float, or an array of floats"
        raise TypeError(describe(problem, at, hint=hint))
    chosen = _tuple(*(parameters[name] for name in names))
    places = tuple(place for name in names for place in found[name])
    leaves = tuple(k for name in names for k, (owner, _) in enumerate(every) if owner == name)
    return Choice(chosen if isinstance(wrt, tuple) else chosen.children[0], places, leaves)


def _problems(
    names: tuple[str, ...], parameters: Mapping[str, Structure], floats: Mapping[str, Any]
) -> Iterator[str]:
    if not names:
        yield "`wrt` names no parameter"
    for name in names:
        if not isinstance(name, str) or name not in parameters:
            yield f"`wrt` names {name!r}, which is not a parameter"
        elif not floats[name]:
            yield f"`{name}` is {in_words(parameters[name])}, which has no gradient"
        elif names.count(name) > 1:
            yield f"`wrt` names `{name}` twice"


@dataclass(frozen=True)
class Plan:
    """A function, and how a call meets it."""

    function: Function
    result: Structure
    returns: Location | None  # For errors about the result.
    # The structs and containers in the result that are arguments: their paths, and their numbers.
    arguments: Mapping[tuple[int, ...], int] = field(default_factory=dict)
    tangents: Choice | None = None  # What the call's `tangents=` stand for.
    pullback: Plan | None = None  # For `vjp`: takes a cotangent for each float result as well.
    # For a sparse Jacobian, its `wrt` and `of`. Then `result` is not what `function` gives.
    sparse: tuple[Positions, Positions] | None = None
    updates: int = 0  # Further results at the end, for fields. They pass through every step.

    @property
    def results(self) -> tuple[Value, ...]:
        yields = self.function.body.yields
        return yields[: len(yields) - self.updates]

    @property
    def without_updates(self) -> Function:
        return _yielding(self.function, self.results)

    def giving(self, function: Function, derivative: Structure, with_value: bool) -> Plan:
        """`function` gives what this plan's does, and then the leaves of `derivative`."""
        yields, start = function.body.yields, len(self.results)
        end = start + self.updates
        function = _yielding(function, (*yields[:start], *yields[end:], *yields[start:end]))
        if with_value:
            arguments = {(0, *path): number for path, number in self.arguments.items()}
            result = _tuple(self.result, derivative)
            return replace(self, function=function, result=result, arguments=arguments)
        function = last(function, len(list(structure.leaves(derivative))) + self.updates)
        return replace(self, function=function, result=derivative, arguments={})

    @property
    def float_results(self) -> Positions:
        self.require_floats()
        return float_places(self.results)

    def require_floats(self) -> None:
        if not float_places(self.results):
            reason = f"the function returns {in_words(self.result)}, which has no derivative"
            hint = "return floats; if the function fills an array `out`, end it with `return out`"
            raise TypeError(describe(reason, self.returns, hint=hint))


@dataclass(frozen=True)
class Step(ABC):
    """One transformation."""

    wrt: Wrt

    @abstractmethod
    def apply(self, plan: Plan, choice: Choice) -> Plan: ...


@dataclass(frozen=True)
class Gradient(Step):
    with_value: bool
    has_aux: bool

    def apply(self, plan: Plan, choice: Choice) -> Plan:
        self._require_loss(plan)
        function = differentiated(plan.function, Mode.REVERSE, choice.places, (0,), unit=True)
        return plan.giving(choice.with_patterns(function), choice.gradient, self.with_value)

    def _require_loss(self, plan: Plan) -> None:
        result = plan.result
        pair = isinstance(result, Node) and issubclass(result.cls, tuple) and len(result.keys) == 2
        loss = result.children[0] if isinstance(result, Node) and pair and self.has_aux else result
        if isinstance(loss, Leaf) and _is_one_float(loss.type) and pair == self.has_aux:
            return
        if self.has_aux:
            wanted, hint = "a pair (float, aux)", "return `loss, aux`, or leave out `has_aux`"
        elif isinstance(result, Leaf) and element_of(result.type).is_complex:
            wanted, hint = "one float", "return its `.real` or its `abs`, or use `vjp` or `jvp`"
        elif pair:
            wanted, hint = "one float", "for `loss, aux` use `value_and_grad` with `has_aux=True`"
        else:
            wanted, hint = "one float", "reduce it to a float, or use `vjp` or `jacobian`"
        reason = f"a gradient needs {wanted}, but the function returns {in_words(result)}"
        raise TypeError(describe(reason, plan.returns, hint=hint))


@dataclass(frozen=True)
class Tangent(Step):
    with_value: bool

    def apply(self, plan: Plan, choice: Choice) -> Plan:
        plan.require_floats()
        function = differentiated(plan.function, Mode.FORWARD, choice.places)
        count = len(plan.function.body.yields) + len(plan.float_results)
        function = _yielding(function, function.body.yields[:count])
        function = _with_patterns(function, plan.result, function.body.yields)
        plan = plan.giving(function, derivative_of(plan.result), self.with_value)
        return replace(plan, tangents=choice)


@dataclass(frozen=True)
class Pullback(Step):
    def apply(self, plan: Plan, choice: Choice) -> Plan:
        wrt, of = choice.places, plan.float_results
        both = differentiated(plan.function, Mode.REVERSE, wrt, of, quiet=True)
        gradient = choice.with_patterns(last(both, len(wrt)))
        return replace(plan, pullback=Plan(gradient, choice.gradient, plan.returns))


@dataclass(frozen=True)
class DenseJacobian(Step):
    def apply(self, plan: Plan, choice: Choice) -> Plan:
        def blocks(y: Leaf) -> Structure:
            return _map_floats(choice.structure, lambda x: _block(y, x))

        function = differentiated(plan.function, Mode.JACOBIAN, choice.places, plan.float_results)
        # A finished trace has a pair of reals, and so one more axis, for a complex result.
        ranks = [rank_of(y.type) for _, y in structure.leaves(plan.result)]
        axes = [
            ranks[k] if rank_of(plan.function.body.yields[k].type) > ranks[k] else None
            for k in plan.float_results
            for _ in choice.places
        ]
        function = with_parts_last(function, axes)
        return plan.giving(function, _map_floats(_by_name(plan.result), blocks), with_value=False)


@dataclass(frozen=True)
class SparseJacobian(Step):
    """Its programs depend on its pattern, so `dispatch.sparsity` makes them."""

    def apply(self, plan: Plan, choice: Choice) -> Plan:
        def matrix(y: Leaf, x: Leaf) -> Leaf:
            if element_of(y.type).is_complex or element_of(x.type).is_complex:
                hint = "keep the real and imaginary parts in two arrays"
                raise TypeError(describe("a sparse Jacobian needs real numbers", hint=hint))
            return Leaf(Array(element_of(x.type), (None, None)))

        result = _map_floats(
            plan.result, lambda y: _map_floats(choice.structure, partial(matrix, y))
        )
        return replace(
            plan, result=result, arguments={}, sparse=(choice.places, plan.float_results)
        )


@dataclass(frozen=True)
class Batch:
    """What `vmap` does. It changes what the function is traced on, so the front end applies it."""

    over: Wrt


@dataclass(frozen=True)
class Transformation:
    """A public function. `steps` takes `wrt` or `over`, and `has_aux` or `sparse`."""

    steps: Callable[[Wrt, bool], tuple[Step | Batch, ...]]
    options: tuple[str, ...] = ("wrt", "device", "memory")

    def steps_for(self, wrt: Wrt, options: Mapping[str, object]) -> tuple[Step | Batch, ...]:
        return self.steps(wrt, bool(options.get("has_aux") or options.get("sparse")))


def _jacobian(wrt: Wrt, sparse: bool) -> Step:
    return SparseJacobian(wrt) if sparse else DenseJacobian(wrt)


def _gradient(wrt: Wrt) -> Gradient:
    return Gradient(wrt, with_value=False, has_aux=False)


TRANSFORMATIONS = {
    "jit": Transformation(lambda wrt, _: (), ("device",)),
    "grad": Transformation(lambda wrt, _: (_gradient(wrt),)),
    "value_and_grad": Transformation(
        lambda wrt, aux: (Gradient(wrt, True, aux),), ("wrt", "has_aux", "device", "memory")
    ),
    "vjp": Transformation(lambda wrt, _: (Pullback(wrt),)),
    "jvp": Transformation(lambda wrt, _: (Tangent(wrt, with_value=True),)),
    "hvp": Transformation(lambda wrt, _: (_gradient(wrt), Tangent(wrt, with_value=False))),
    "jacobian": Transformation(
        lambda wrt, sparse: (_jacobian(wrt, sparse),), ("wrt", "sparse", "device", "memory")
    ),
    "hessian": Transformation(
        lambda wrt, sparse: (_gradient(wrt), _jacobian(wrt, sparse)),
        ("wrt", "sparse", "device", "memory"),
    ),
    "vmap": Transformation(lambda over, _: (Batch(over),), ("over", "device")),
}


def _yielding(function: Function, yields: Sequence[Value]) -> Function:
    return replace(function, body=replace(function.body, yields=tuple(yields)))


def _by_name(form: Structure) -> Structure:
    """With dicts for structured arrays, whose dtypes have no room for a Jacobian's axes."""
    if not isinstance(form, Node):
        return form
    cls = dict if issubclass(form.cls, Records) else form.cls
    return Node(cls, form.keys, tuple(map(_by_name, form.children)))


def _block(y: Leaf, x: Leaf) -> Leaf:
    if element_of(y.type).is_complex and element_of(x.type).is_complex:
        reason = "a complex result has four real slopes for each complex argument"
        raise TypeError(describe(reason, hint="return `z.real, z.imag`, or use `jvp` or `vjp`"))
    shape = (None,) * sum(leaf.type.rank for leaf in (y, x) if isinstance(leaf.type, Array))
    element = slope_type(y.type, x.type)
    return Leaf(Array(element, shape)) if shape else Leaf(element, x.weak)


def derivative_of(form: Structure) -> Structure:
    """The same form, with None for whatever is not a float or the pattern of a sparse matrix."""
    if isinstance(form, Node) and not sparse_formats.is_sparse(form.cls):
        kept = _shape_children(form)
        parts = (part if k in kept else derivative_of(part) for k, part in enumerate(form.children))
        return replace(form, children=tuple(parts))
    return form if _has_floats(form) else Static(None)


def _shape_children(form: Node) -> Sequence[int]:
    """The children that give the shapes of a list's arrays, which its derivative has too."""
    return form.keys[0].places if form.cls is PackedList else ()


def _has_floats(form: Structure) -> bool:
    return any(holds_floats(leaf.type) for _, leaf in structure.leaves(form))


def _with_patterns(function: Function, form: Structure, primal: Sequence[Value]) -> Function:
    """`function` ends with a derivative for each float of `form`, whose leaves are `primal`.

    Make those the leaves of `derivative_of(form)`.
    """
    yields = function.body.yields
    first = len(yields) - sum(holds_floats(leaf.type) for _, leaf in structure.leaves(form))
    values, derivatives = iter(primal), iter(yields[first:])

    def leaves(part: Structure) -> list[Value]:
        if isinstance(part, Node) and not sparse_formats.is_sparse(part.cls):
            kept = _shape_children(part)
            rows = ([next(values)] if k in kept else leaves(c) for k, c in enumerate(part.children))
            return [value for row in rows for value in row]
        own = [next(values) for _ in structure.leaves(part)]
        found = [next(derivatives) if holds_floats(value.type) else value for value in own]
        return found if _has_floats(part) else []

    return _yielding(function, (*yields[:first], *leaves(form)))


def _map_floats(form: Structure, change: Callable[[Leaf], Structure]) -> Structure:
    """A sparse matrix counts as the vector of its values."""
    if isinstance(form, Node) and sparse_formats.is_sparse(form.cls):
        return _map_floats(form.children[0], change)
    if isinstance(form, Node):
        return replace(form, children=tuple(_map_floats(part, change) for part in form.children))
    return change(form) if isinstance(form, Leaf) and holds_floats(form.type) else Static(None)


def _tuple(*children: Structure) -> Node:
    return Node(tuple, tuple(range(len(children))), children)


def _is_one_float(type: Type) -> bool:
    return element_of(type).kind == "f" and rank_of(type) == 0


def in_words(form: Structure) -> str:
    if isinstance(form, Static):
        return "None" if form.value is None else f"a {type(form.value).__name__}"
    if isinstance(form, Node):
        if form.cls is tuple:
            return f"a tuple ({', '.join(map(in_words, form.children))})"
        return f"a {form.cls.__name__}"
    if isinstance(form.type, Array):
        return f"a {form.type.rank}-dimensional array of {form.type.element.dtype}"
    return {"b": "a bool", "f": "a float", "c": "a complex"}.get(form.type.kind, "an integer")
