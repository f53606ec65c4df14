"""The services that statements and library functions share while one function is traced."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, overload

from unspool.analysis.affine import Affines
from unspool.analysis.dataflow import underlying
from unspool.errors import CompileError, Location
from unspool.frontend.symbolic.assumptions import Assumptions, Deoptimize, Need, Site
from unspool.frontend.symbolic.copies import Copy
from unspool.frontend.symbolic.values import (
    ArrayValue,
    Lazy,
    Number,
    Object,
    Operand,
    kind_of,
    known_length,
    positions,
    small_shape,
)
from unspool.frontend.symbolic.views import View
from unspool.ir import build, nodes
from unspool.ir.build import Values
from unspool.ir.core import Const, Op, Value, collect, const, emit_all
from unspool.ir.types import BOOL, I64, U64, Scalar

SHORT = 4  # The greatest length that is compiled in merely because that is faster.
MOST_UNROLLED = 256


class ArgumentError(CompileError, TypeError):
    """An argument is not of the kind or the rank that the function needs."""


class Context(ABC):
    def __init__(
        self, precision: Scalar, order: int, assumptions: Assumptions, location: Location
    ) -> None:
        self.precision = precision
        self._order, self.needs_order = order, False
        self.assumptions = assumptions
        self.location = location
        self.site: Site = ()
        self.definitions: dict[Value, Op] = {}
        self.forms = Affines()
        self.argument_axes: dict[Value, tuple[Any, int, int]] = {}  # (leaf, axis, example length)
        self.arguments: dict[Value, Any] = {}  # The leaf behind each array parameter.
        self.first_values: dict[Value, Values] = {}  # What a merged length or handle comes from.
        self.actuals: dict[Value, Value] = {}  # What a callee's first site gives each parameter.
        self.literal_parameters: dict[Value, Hashable] = {}  # Those that it gives a literal.
        self.lengths_of: dict[Value, Values] = {}  # Of handles, where no operation says so.
        self.bounds: dict[Value, int] = {}  # The greatest that a merged uint64 can be.
        self.signs: dict[Value, tuple[Value, Value]] = {}  # The bits and sign behind a uint64.
        self.copies: list[Copy] = []
        # Casts of floats that must turn out to be whole, and the error for each if it does not.
        self.truncations: dict[Value, CompileError] = {}
        self.assumed_apart: list[tuple[Site, Value, Value]] = []
        self.passed: list[tuple[str, Object]] = []  # The arguments and their parts.
        self.private: set[Value] | None = None  # In a parallel loop, the arrays that it has made.
        self.counters: dict[Value, tuple[ast.For, Value]] = {}  # With their loops' trips.

    @abstractmethod
    def call(self, function: Object, /, *args: Object, **kwargs: Object) -> Object:
        """Call anything that a program can call. Plain Python functions are inlined."""

    @property
    def order(self) -> int:
        """How many times the function will be differentiated."""
        self.needs_order = True
        return self._order

    def error(
        self,
        reason: str,
        hint: str | None = None,
        notes: Sequence[tuple[Location, str]] = (),
        kind: type[CompileError] = CompileError,
    ) -> Exception:
        return self.refusal(kind(reason, self.location, notes, hint))

    def refusal(self, error: Exception) -> Exception:
        """What to raise for `error`. Every error of the front end passes through here."""
        self.assumptions.last_error = error
        return error if self.assumptions.is_final else Deoptimize()

    def misuse(self, thing: Object, reason: str, hint: str | None = None) -> Exception:
        """The error for `thing` being of the wrong kind, which is the caller's if it passed it."""
        if blame := self.blame(thing):
            return self.error(f"{blame}: {reason}", hint, kind=ArgumentError)
        return self.error(reason, hint)

    def blame(self, thing: Object) -> str | None:
        """Words for the argument that `thing` is, or is an element of, or takes its axes from."""
        op = self.definitions.get(thing.value) if isinstance(thing, Number) else None
        base = op.array if isinstance(op, nodes.Load) else None
        if isinstance(thing, ArrayValue) and thing.reads:
            base = max(thing.reads, key=lambda view: view.rank).maps[0].base
        for name, passed in self.passed:
            if passed is thing or (isinstance(passed, View) and passed.maps[0].base is base):
                return f"the argument `{name}` is {kind_of(passed)}, which this line cannot use"
        return None

    def literal(self, number: bool | int | float | complex) -> Number:
        """A Python number. An int from 2**63 up is held as a weak uint64."""
        if not isinstance(number, int):
            type = self.precision if isinstance(number, float) else self.precision.complex
            return Number(const(type, number), weak=True)
        if not -(2**63) <= number < 2**64:
            raise self.error(f"the integer {number} does not fit in 64 bits", "write it as a float")
        type = BOOL if isinstance(number, bool) else I64 if number < 2**63 else U64
        return Number(const(type, number), weak=True)

    @property
    def in_parallel(self) -> bool:
        """Code that is traced while this is true is right anywhere, but tuned to short vectors."""
        return self.private is not None

    @contextmanager
    def iteration(self) -> Iterator[None]:
        """Surrounds the tracing of statements that run as the body of a parallel loop."""
        outer = self.private
        self.private = set() if outer is None else outer
        try:
            yield
        finally:
            self.private = outer

    def each(self, shape: Sequence[Value], body: Callable[[Values], object]) -> None:
        """Run `body(indices)` on a grid: unrolled if small, else as a parallel loop."""
        small = small_shape(shape)
        if small is not None:
            for indices in positions(small):
                body(indices)
            return

        def iteration(*indices: Value) -> None:
            body(indices)

        build.parallel(shape, iteration)

    def allocate(self, element: Scalar, shape: Sequence[Value], zeroed: bool = False) -> View:
        """A new array. The lengths are already known not to be negative."""
        return View.of(build.alloc(element, shape, zeroed=zeroed), shape)

    @overload
    def force(self, thing: ArrayValue) -> View: ...
    @overload
    def force(self, thing: Operand) -> Number | View: ...
    @overload
    def force(self, thing: Object) -> Object: ...
    def force(self, thing: Object) -> Object:
        """Give an array expression memory of its own. Anything else is returned as it is."""
        if not isinstance(thing, Lazy):
            return thing
        made = self.allocate(thing.element, thing.shape)
        with collect() as emitted:
            self.each(thing.shape, lambda indices: made.store(indices, thing.at(indices)))
        emit_all(emitted)
        if thing.stands_for is not None and emitted:
            view, refusal = thing.stands_for
            sources = [m.base for m in view.maps]
            self.copies.append(Copy(refusal, made.maps[0].base, emitted[-1], sources))
        return made

    def copy(self, array: ArrayValue) -> View:
        return self.force(Lazy(array.shape, array.element, array.at))

    def origins(self, value: Value) -> list[Value]:
        """The values from which `value` is computed by pure operations and merges."""
        found, seen, ends = [value], {value}, []
        for current in found:
            op = self.definitions.get(current)
            sources = self.first_values.get(current, op.operands if op and op.pure else ())
            sources = (self.actuals[current],) if current in self.actuals else sources
            if current in self.argument_axes or not sources:
                ends.append(current)
            else:
                found += [v for v in sources if v not in seen and not isinstance(v, Const)]
                seen.update(sources)
        return ends

    def specialise(self, lengths: Sequence[Value], limit: int = SHORT) -> None:
        """Compile in those of the lengths that come from an argument and are short in this call.

        They arrive here as literals in the next trace. This one goes on, to find the others.
        """
        for length in lengths:
            if known_length(length) is None:
                axes = [self.argument_axes.get(value) for value in self.origins(length)]
                if all(axis is not None and 0 < axis[2] <= limit for axis in axes):
                    self.assumptions.note(Need.LENGTH, (axis[:2] for axis in axes if axis))

    def unroll_for(self, value: Value, most: int = MOST_UNROLLED) -> None:
        """Start again, if to unroll loops of up to `most` trips would make `value` a literal.

        Likewise if a shared helper could be given the literals that `value` comes from.
        """
        loops, literals, pending = set(), set(), [value]
        while pending:
            for origin in self.origins(pending.pop()):
                if (
                    origin in self.counters
                    and (known_length(self.counters[origin][1]) or 0) <= most
                ):
                    loop, trips = self.counters[origin]
                    loops.add(loop)
                    pending.append(trips)
                elif origin in self.literal_parameters:
                    literals.add(self.literal_parameters[origin])
                elif not isinstance(origin, Const):
                    return
        self.assumptions.require(Need.LITERAL, literals)
        self.assumptions.require(Need.UNROLLING, loops)

    def overlaps(self, a: View, b: View) -> bool:
        """Whether two views may be of one array. A guess of no is checked when tracing is over."""
        pairs = [(p.base, q.base) for p in a.maps for q in b.maps]
        if self.assumptions.has(Need.TEMPORARY, self.site):
            return True
        if any(self.underlying(p) is self.underlying(q) for p, q in pairs):
            return True
        self.assumed_apart += [(self.site, p, q) for p, q in pairs]
        return False

    def is_shared(self, view: View) -> bool:
        """Whether the iterations of the parallel loop around here can all reach it."""
        origins = (origin for m in view.maps for origin in self.origins(m.base))
        private = self.private
        return private is not None and any(v.is_array and v not in private for v in origins)

    def underlying(self, base: Value) -> Value:
        return underlying(base, self.definitions)
