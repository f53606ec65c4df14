"""What each transformation does to a program, and to the form of its arguments and result."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from unspool import structure
from unspool.dispatch import stages
from unspool.dispatch.stages import Positions, Stage
from unspool.errors import Location, describe
from unspool.ir.types import Array, Scalar, Type, holds_floats
from unspool.structure import Leaf, Node, Static, Structure

Wrt = str | tuple[str, ...]


@dataclass(frozen=True)
class Choice:
    """The arguments that a derivative is taken with respect to."""

    structure: Structure  # As `wrt` is: one argument, or a tuple of them.
    places: Positions  # Of its float leaves, among the program's parameters.

    @property
    def gradient(self) -> Structure:
        return derivative_of(self.structure)


def choose(wrt: Wrt, parameters: Mapping[str, Structure]) -> Choice:
    found: dict[str, list[int]] = {name: [] for name in parameters}
    every = ((name, leaf) for name, s in parameters.items() for _, leaf in structure.leaves(s))
    for place, (name, leaf) in enumerate(every):
        if holds_floats(leaf.type):
            found[name].append(place)
    names = wrt if isinstance(wrt, tuple) else (wrt,)
    if problem := next(_problems(names, parameters, found), None):
        legal = ", ".join(f"`{name}`" for name in found if found[name])
        hint = f"`wrt` can name {legal}" if legal else "pass a float, or an array of floats"
        raise TypeError(describe(problem, hint=hint))
    chosen = _tuple(*(parameters[name] for name in names))
    places = tuple(place for name in names for place in found[name])
    return Choice(chosen if isinstance(wrt, tuple) else chosen.children[0], places)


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
    """A program, and how a call from Python meets it."""

    stage: Stage
    result: Structure
    returns: Location | None  # For errors about the result.
    # The structs and containers in the result that are arguments: their paths, and their numbers.
    arguments: Mapping[tuple[int, ...], int] = field(default_factory=dict)
    tangents: Choice | None = None  # What the call's `tangents=` stand for.
    pullback: Plan | None = None  # For `vjp`: takes a cotangent for each float result as well.

    def giving(self, stage: Stage, derivative: Structure, with_value: bool) -> Plan:
        """`stage` gives this plan's results and then the leaves of `derivative`."""
        if with_value:
            arguments = {(0, *path): number for path, number in self.arguments.items()}
            result = _tuple(self.result, derivative)
            return replace(self, stage=stage, result=result, arguments=arguments)
        stage = stages.last(stage, len(list(structure.leaves(derivative))))
        return replace(self, stage=stage, result=derivative, arguments={})

    @property
    def float_results(self) -> Positions:
        self.require_floats()
        return tuple(place for place, is_float in enumerate(self.stage.floats) if is_float)

    def require_floats(self) -> None:
        if not any(self.stage.floats):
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
class Recipe:
    """All that defines a compiled function."""

    function: Callable[..., Any]
    steps: tuple[Step, ...] = ()
    device: str | None = None
    memory: int | None = None
    # Given a specialization, makes a check that each call's arguments pass through first.
    watch: Callable[[Any], Callable[[list[Any]], None]] | None = None


@dataclass(frozen=True)
class Gradient(Step):
    with_value: bool
    has_aux: bool

    def apply(self, plan: Plan, choice: Choice) -> Plan:
        stage = _seeded(plan.stage, self._loss(plan), choice.places)
        return plan.giving(stage, choice.gradient, self.with_value)

    def _loss(self, plan: Plan) -> Type:
        result = plan.result
        pair = isinstance(result, Node) and issubclass(result.cls, tuple) and len(result.keys) == 2
        loss = result.children[0] if isinstance(result, Node) and pair and self.has_aux else result
        if isinstance(loss, Leaf) and _is_one_float(loss.type) and pair == self.has_aux:
            return loss.type
        if self.has_aux:
            wanted, hint = "a pair (float, aux)", "return `loss, aux`, or leave out `has_aux`"
        elif pair:
            wanted, hint = "one float", "for `loss, aux` use `value_and_grad` with `has_aux=True`"
        else:
            wanted, hint = "one float", "reduce it to a float, or use `vjp` or `jacobian`"
        reason = f"a gradient needs {wanted}, but the function returns {in_words(result)}"
        raise TypeError(describe(reason, plan.returns, hint=hint))


def _seeded(stage: Stage, loss: Type, wrt: Positions) -> Stage:
    """Also gives the gradients of the first result, which is one float."""
    if isinstance(loss, Scalar):
        return stages.reverse(stage, wrt, (0,), unit=True)
    pullback = stages.reverse(stage, wrt, (0,))
    feeds = (*range(stage.arity), stages.ONE)
    return stages.Wired(pullback, feeds, tuple(range(len(pullback.floats))))


@dataclass(frozen=True)
class Tangent(Step):
    with_value: bool

    def apply(self, plan: Plan, choice: Choice) -> Plan:
        plan.require_floats()
        stage = stages.Forward(plan.stage, choice.places)
        plan = plan.giving(stage, derivative_of(plan.result), self.with_value)
        return replace(plan, tangents=choice)


@dataclass(frozen=True)
class Pullback(Step):
    def apply(self, plan: Plan, choice: Choice) -> Plan:
        both = stages.reverse(plan.stage, choice.places, plan.float_results)
        stage = stages.Quiet(stages.last(both, len(choice.places)))
        return replace(plan, pullback=Plan(stage, choice.gradient, plan.returns))


@dataclass(frozen=True)
class DenseJacobian(Step):
    def apply(self, plan: Plan, choice: Choice) -> Plan:
        from unspool.dispatch.jacobian import Jacobian

        def blocks(y: Leaf) -> Structure:
            return _map_floats(choice.structure, lambda x: _block(y, x))

        stage = Jacobian(plan.stage, choice.places, plan.float_results, not plan.stage.reverses)
        return replace(plan, stage=stage, result=_map_floats(plan.result, blocks), arguments={})


def _block(y: Leaf, x: Leaf) -> Leaf:
    shape = (None,) * sum(leaf.type.rank for leaf in (y, x) if isinstance(leaf.type, Array))
    element = x.type.element if isinstance(x.type, Array) else x.type
    return Leaf(Array(element, shape)) if shape else Leaf(element, x.weak)


def derivative_of(form: Structure) -> Structure:
    """The same form, with None for whatever is not a float."""
    return _map_floats(form, lambda leaf: leaf)


def _map_floats(form: Structure, change: Callable[[Leaf], Structure]) -> Structure:
    if isinstance(form, Node):
        return replace(form, children=tuple(_map_floats(part, change) for part in form.children))
    return change(form) if isinstance(form, Leaf) and holds_floats(form.type) else Static(None)


def _tuple(*children: Structure) -> Node:
    return Node(tuple, tuple(range(len(children))), children)


def _is_one_float(type: Type) -> bool:
    return holds_floats(type) and (isinstance(type, Scalar) or type.rank == 0)


def in_words(form: Structure) -> str:
    if isinstance(form, Static):
        return "None" if form.value is None else f"a {type(form.value).__name__}"
    if isinstance(form, Node):
        if form.cls is tuple:
            return f"a tuple ({', '.join(map(in_words, form.children))})"
        return f"a {form.cls.__name__}"
    if isinstance(form.type, Array):
        return f"a {form.type.rank}-dimensional array of {form.type.element.dtype}"
    return {"b": "a bool", "f": "a float"}.get(form.type.kind, "an integer")
