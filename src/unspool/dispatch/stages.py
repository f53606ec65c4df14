"""Programs described by how they derive from a traced function.

A stage costs nothing until it is built, and its `repr` says all that its IR depends on. So the
cache is asked for a stage's code before the optimiser is so much as imported.
"""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from unspool.ir import build, nodes
from unspool.ir.core import Function, Value, const
from unspool.ir.printer import show
from unspool.ir.traverse import Rewriter, walk_module
from unspool.ir.types import Array, Type, holds_floats

Positions = tuple[int, ...]


@dataclass(frozen=True)
class Variant:
    """One of the ways to compile a stage. All give the same answer, or say that they cannot."""

    checkpointed: bool = False  # Never raises `HistoryOverflow`.
    optimistic: bool = False  # Has fewer bounds checks, but may raise `WrongAssumption` on entry.
    finite_slopes: bool = False  # Multiplies faster, but may raise `InfiniteSlope` at the end.


class Stage(ABC):
    @property
    @abstractmethod
    def source(self) -> Source:
        """The traced function behind it."""

    @property
    @abstractmethod
    def arity(self) -> int:
        """The number of its parameters."""

    @property
    @abstractmethod
    def floats(self) -> tuple[bool, ...]:
        """For each result, whether it holds floats."""

    @abstractmethod
    def build(self, variant: Variant) -> Function:
        """Its IR, which can be differentiated further."""

    @abstractmethod
    def without_reversal(self) -> Stage | None:
        """An equal stage that has no reverse sweep, if there is one."""

    def optimized(self, variant: Variant) -> Function:
        from unspool import passes

        return passes.optimize(self.build(variant))

    def finished(self, variant: Variant) -> Function:
        """Its IR as a back end takes it."""
        from unspool import passes

        return passes.finish(self.build(variant), variant.finite_slopes)

    @property
    def reverses(self) -> bool:
        """Whether it has a reverse sweep, and so may keep history."""
        return self.without_reversal() != self

    def tangent_of(self, result: int) -> int:
        """Where `Forward` of this stage puts the tangent of a result."""
        return len(self.floats) + sum(self.floats[:result])


class Source(Stage):
    """The traced function itself."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self._optimized: dict[bool, Function] = {}

    def __repr__(self) -> str:
        return f"Source({self._digest})"

    @cached_property
    def _digest(self) -> str:
        """Covers what the printed IR leaves out, but error messages show."""
        digest = hashlib.sha256(show(self.function).encode(errors="backslashreplace"))
        places: dict[object, int] = {}
        order = []
        for op in walk_module(self.function.body.ops):
            order.append(places.setdefault(op.location, len(places)))
            if isinstance(op, nodes.Check | nodes.Index):
                order.append(places.setdefault(op.failure, len(places)))
        digest.update(ascii((list(places), order)).encode())
        return digest.hexdigest()

    @property
    def source(self) -> Source:
        return self

    @property
    def arity(self) -> int:
        return len(self.function.body.params)

    @property
    def floats(self) -> tuple[bool, ...]:
        return tuple(holds_floats(value.type) for value in self.function.body.yields)

    def holds(self, kind: type) -> bool:
        """Whether the function has an operation of this kind."""
        return any(isinstance(op, kind) for op in walk_module(self.function.body.ops))

    def build(self, variant: Variant) -> Function:
        from unspool import passes

        optimistic = variant.optimistic
        if optimistic not in self._optimized:
            self._optimized[optimistic] = passes.optimize(self.function, optimistic=optimistic)
        return self._optimized[optimistic]

    def optimized(self, variant: Variant) -> Function:
        return self.build(variant)

    def without_reversal(self) -> Stage:
        return self


@dataclass(frozen=True)
class Derived(Stage):
    """Unless it says otherwise, it has the parameters and results of `inner`."""

    inner: Stage

    @property
    def source(self) -> Source:
        return self.inner.source

    @property
    def arity(self) -> int:
        return self.inner.arity

    @property
    def floats(self) -> tuple[bool, ...]:
        return self.inner.floats

    def without_reversal(self) -> Stage | None:
        inner = self.inner.without_reversal()
        return None if inner is None else replace(self, inner=inner)


@dataclass(frozen=True)
class Quiet(Derived):
    """For runs that repeat one whose prints the user has seen."""

    def build(self, variant: Variant) -> Function:
        from unspool import passes

        return passes.strip_prints(self.inner.build(variant))


@dataclass(frozen=True)
class Forward(Derived):
    """Also takes a tangent for each of `wrt`, and gives one for each float result."""

    wrt: Positions

    @property
    def arity(self) -> int:
        return self.inner.arity + len(self.wrt)

    @property
    def floats(self) -> tuple[bool, ...]:
        return self.inner.floats + (True,) * sum(self.inner.floats)

    def build(self, variant: Variant) -> Function:
        from unspool import ad

        return ad.forward(self.inner.optimized(variant), self.wrt)


@dataclass(frozen=True)
class Reverse(Derived):
    """Also takes a cotangent for each of `of`, and gives a gradient for each of `wrt`.

    If `unit`, there is one cotangent, which is 1 and is not a parameter. Make it with `reverse`.
    """

    wrt: Positions
    of: Positions
    unit: bool

    @property
    def arity(self) -> int:
        return self.inner.arity + (0 if self.unit else len(self.of))

    @property
    def floats(self) -> tuple[bool, ...]:
        return self.inner.floats + (True,) * len(self.wrt)

    def build(self, variant: Variant) -> Function:
        from unspool import ad

        function = self.inner.optimized(variant)
        if self.unit:
            return ad.gradient(function, self.wrt, self.of[0], variant.checkpointed)
        return ad.pullback(function, self.wrt, self.of, variant.checkpointed)

    def without_reversal(self) -> None:
        return None


@dataclass(frozen=True)
class Filled:
    """An argument made of one number, with the shape of the parameter `like` if it has axes."""

    number: float
    like: int | None = None

    def emit(self, type: Type, params: Sequence[Value]) -> Value:
        if not isinstance(type, Array):
            return const(type, self.number)
        lengths = () if self.like is None else build.shape(params[self.like])
        array = build.alloc(type.element, lengths)
        build.each(lengths, lambda *at: build.store(array, at, self.number), in_kernel=False)
        return build.retype(array, type)


Feed = int | Filled
ONE = Filled(1.0)


@dataclass(frozen=True)
class Wired(Derived):
    """Calls `inner` on `feeds`, which name each parameter once, and gives the results `picks`."""

    feeds: tuple[Feed, ...]
    picks: Positions

    @property
    def arity(self) -> int:
        return sum(isinstance(feed, int) for feed in self.feeds)

    @property
    def floats(self) -> tuple[bool, ...]:
        floats = self.inner.floats
        return tuple(floats[pick] for pick in self.picks)

    def build(self, variant: Variant) -> Function:
        function = self.inner.build(variant)
        body = function.body
        if self.feeds != tuple(range(len(body.params))):

            def call(*params: Value) -> Sequence[Value]:
                arguments = [
                    params[feed] if isinstance(feed, int) else feed.emit(param.type, params)
                    for feed, param in zip(self.feeds, function.body.params, strict=True)
                ]
                return Rewriter().inline(function.body, arguments)

            params = [body.params[self.feeds.index(place)] for place in range(self.arity)]
            body = build.block(build.fresh(params), call)
        yields = tuple(body.yields[pick] for pick in self.picks)
        return replace(function, body=replace(body, yields=yields))


def pick(stage: Stage, results: Sequence[int]) -> Stage:
    return Wired(stage, tuple(range(stage.arity)), tuple(results))


def last(stage: Stage, count: int) -> Stage:
    """Only the last `count` results."""
    return pick(stage, range(len(stage.floats) - count, len(stage.floats)))


def reverse(stage: Stage, wrt: Positions, of: Positions, unit: bool = False) -> Stage:
    """What `Reverse` means, for stages that themselves hold a reverse sweep too."""
    if (straight := stage.without_reversal()) is not None:
        return Reverse(straight, wrt, of, unit)
    if isinstance(stage, Quiet):
        return Quiet(reverse(stage.inner, wrt, of, unit))
    if isinstance(stage, Wired):
        return _reverse_wiring(stage, wrt, of, unit)
    if isinstance(stage, Reverse):
        return _reverse_by_symmetry(stage, wrt, of, unit)
    raise TypeError(
        "reverse mode cannot be applied to the `jvp`, `hvp` or `jacobian` of a gradient\n"
        "hint: use `jvp` or `jacobian` as the outermost derivative"
    )


def _span(start: int, count: int) -> Positions:
    return tuple(range(start, start + count))


def _reverse_wiring(stage: Wired, wrt: Positions, of: Positions, unit: bool) -> Stage:
    inner_wrt = tuple(stage.feeds.index(place) for place in wrt)
    inner = reverse(stage.inner, inner_wrt, tuple(stage.picks[result] for result in of), unit)
    feeds = stage.feeds + _span(stage.arity, inner.arity - stage.inner.arity)
    return Wired(inner, feeds, stage.picks + _span(len(stage.inner.floats), len(wrt)))


def _reverse_by_symmetry(stage: Reverse, wrt: Positions, of: Positions, unit: bool) -> Stage:
    """With g = J'c and a cotangent v for it, v.g = c.(Jv): so reverse the tangent Jv instead.

    That gives g itself as the gradient of v, and Jv is the gradient of c.
    """
    f = stage.inner
    params, results = f.arity, len(f.floats)
    given: dict[int, Feed] = {r: ONE if unit else stage.arity + k for k, r in enumerate(of)}
    v = tuple(given.get(results + k, Filled(0.0, x)) for k, x in enumerate(stage.wrt))
    c: tuple[Feed, ...] = (ONE,) if stage.unit else _span(params, len(stage.of))
    values = tuple(result for result in of if result < results)
    seeds = tuple(given[result] for result in values) + c
    own = tuple(place for place in wrt if place < params)
    tangents = tuple(map(f.tangent_of, stage.of))
    known = stage.unit and not values

    forward = Forward(f, stage.wrt)
    both = Reverse(forward, own + _span(params, len(v)), values + tangents, known)
    first = len(forward.floats)
    gradients = (first + own.index(p) if p < params else tangents[p - params] for p in wrt)
    picks = (*range(results), *_span(first + len(own), len(v)), *gradients)
    return Wired(both, (*range(params), *v, *(() if known else seeds)), picks)
