"""The services that statements and library functions share while one function is traced."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from unspool.errors import CompileError, Location
from unspool.frontend.assumptions import Assumptions, Restart, Site
from unspool.frontend.copies import Copy
from unspool.frontend.stretching import unswitched
from unspool.frontend.values import (
    ArrayValue,
    Lazy,
    Number,
    Object,
    kind_of,
    known_length,
    positions,
    small_shape,
)
from unspool.frontend.views import View
from unspool.ir import build, nodes, ops
from unspool.ir.build import Values
from unspool.ir.core import Apply, Const, Op, Value, collect, const, emit_all
from unspool.ir.traverse import Rewriter
from unspool.ir.types import BOOL, I64, U64, Scalar

SHORT = 4  # The greatest length that is compiled in merely because that is faster.


class ArgumentError(CompileError, TypeError):
    """An argument is not of the kind or the rank that the function needs."""

    __module__ = "unspool"


@dataclass
class Kernel:
    """The outermost parallel loop in progress, and the operations that must precede it."""

    before: list[Op] = field(default_factory=list)
    hoisted: dict[Value, Value | None] = field(default_factory=dict)
    computed: dict[tuple[object, ...], Value] = field(default_factory=dict)
    limits: dict[Value, Values | None] = field(default_factory=dict)
    order: dict[Value, None] = field(default_factory=dict)

    def greater(self, a: Value, b: Value) -> Value:
        return self.compute(
            Apply(primitive=ops.maximum, operands=(a, b), results=(Value(I64),)), (a, b)
        )

    def compute(self, op: Apply | nodes.Dim, operands: Sequence[Value]) -> Value:
        """Equal operations give one value, so that equal lengths are seen to be equal."""
        key = (op.primitive if isinstance(op, Apply) else op.axis, op.result.type, *operands)
        if key not in self.computed:
            with collect(self.before):
                mapping = dict(zip(op.operands, operands, strict=True))
                (self.computed[key],) = Rewriter(mapping).copy(op)
        return self.computed[key]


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
        self.on_host: set[Value] = set()
        self.argument_axes: dict[Value, tuple[Any, int, int]] = {}  # (leaf, axis, example length)
        self.arguments: dict[Value, Any] = {}  # The leaf behind each array parameter.
        self.first_values: dict[Value, Values] = {}  # What a merged length or handle comes from.
        self.lengths_of: dict[Value, Values] = {}  # Of parameters and merged handles.
        self.copies: list[Copy] = []
        self.upper_bounds: dict[Value, Value] = {}  # Of lengths.
        self.assumed_apart: list[tuple[Site, Value, Value]] = []
        self.passed: list[tuple[str, Object]] = []  # The arguments and their parts.
        self._kernel: Kernel | None = None

    @abstractmethod
    def call(self, function: Object, /, *args: Object, **kwargs: Object) -> Object:
        """Call anything that a program can call. Plain Python functions are inlined."""

    @property
    def order(self) -> int:
        """How many times the function will be differentiated."""
        self.needs_order = True
        return self._order

    def error(self, reason: str, hint: str | None = None) -> CompileError:
        return CompileError(reason, self.location, hint=hint)

    def misuse(self, thing: Object, reason: str, hint: str | None = None) -> CompileError:
        """The error for `thing` being of the wrong kind, which is the caller's if it passed it."""
        name = next((name for name, passed in self.passed if passed is thing), None)
        if name is None:
            return self.error(reason, hint)
        reason = f"the argument `{name}` is {kind_of(thing)}, which this line cannot use: {reason}"
        return ArgumentError(reason, self.location, hint=hint)

    def literal(self, number: bool | int | float) -> Number:
        """A Python number. An int from 2**63 up is held as a weak uint64."""
        if isinstance(number, float):
            return Number(const(self.precision, number), weak=True)
        if not -(2**63) <= number < 2**64:
            raise self.error(f"the integer {number} does not fit in 64 bits", "write it as a float")
        type = BOOL if isinstance(number, bool) else I64 if number < 2**63 else U64
        return Number(const(type, number), weak=True)

    @property
    def in_kernel(self) -> bool:
        return self._kernel is not None

    @contextmanager
    def kernel(self) -> Iterator[None]:
        """Surrounds the building of a `Parallel` whose body allocates or calls."""
        if self._kernel is not None:
            yield
            return
        self._kernel = kernel = Kernel()
        try:
            with collect() as emitted:
                yield
        finally:
            self._kernel = None
        emit_all(kernel.before + emitted)

    def each(self, shape: Sequence[Value], body: Callable[[Values], object]) -> None:
        """Run `body(indices)` on a grid: unrolled if small, else in parallel if on the host."""
        small = small_shape(shape)
        if small is not None:
            for indices in positions(small):
                body(indices)
            return

        def trip(*indices: Value) -> None:
            body(indices)

        def loop() -> None:
            with self.kernel():
                build.each(shape, trip, in_kernel=False)

        if self.in_kernel:
            build.each(shape, trip, in_kernel=True)
        else:
            unswitched(loop)

    def allocate(self, element: Scalar, shape: Sequence[Value], zeroed: bool = False) -> View:
        """A new array. The lengths are already known not to be negative."""
        if not self.in_kernel:
            return View.of(build.alloc(element, shape, zeroed=zeroed), shape)
        capacity = [self._capacity(length) for length in shape]
        whole = View.of(build.alloc(element, capacity, zeroed=zeroed), shape)
        exact = all(self.hoist(length) is not None for length in shape)
        return whole if exact else View(whole.shape, whole.places)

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
            sources = [place.base for place in view.places]
            self.copies.append(Copy(refusal, made.places[0].base, emitted[-1], sources))
        return made

    def copy(self, array: ArrayValue) -> View:
        made: View = self.force(Lazy(array.shape, array.element, array.at))
        return made

    def _capacity(self, length: Value) -> Value:
        assert self._kernel is not None
        limits = self.limits(length)
        if limits is None:
            raise self.error(
                "the size of this array can differ between iterations of the parallel loop",
                "make it with a size that is known before the loop, and use a slice of it",
            )
        return functools.reduce(self._kernel.greater, limits)

    def limits(self, length: Value) -> Values | None:
        """Values from before the kernel, the greatest of which is at least `length`."""
        assert self._kernel is not None
        known = self._kernel.limits
        if length not in known:
            shared = self.hoist(length)
            known[length] = (shared,) if shared is not None else self._derived_limits(length)
        return known[length]

    def _derived_limits(self, length: Value) -> Values | None:
        op = self.definitions.get(length)
        primitive, operands = (op.primitive, op.operands) if isinstance(op, Apply) else (None, ())
        if length in self.upper_bounds:
            return self.limits(self.upper_bounds[length])
        if primitive is ops.minimum:
            return self.limits(operands[0]) or self.limits(operands[1])
        if primitive is ops.select or primitive is ops.maximum:
            return self.common_limits(operands[-2:])
        return None

    def common_limits(self, lengths: Sequence[Value]) -> Values | None:
        every = [self.limits(length) or () for length in lengths]
        found = {limit for limits in every for limit in limits}
        # One order for equal sets, and the same in every trace.
        assert self._kernel is not None
        order = self._kernel.order
        order.update(dict.fromkeys(limit for limits in every for limit in limits))
        return tuple(limit for limit in order if limit in found) if all(every) else None

    def set_limits(self, length: Value, limits: Values) -> None:
        assert self._kernel is not None
        if not isinstance(length, Const):
            self._kernel.limits.setdefault(length, limits)

    def hoist(self, value: Value) -> Value | None:
        """The same value computed before the kernel, if it is the same in all iterations."""
        assert self._kernel is not None
        if isinstance(value, Const) or value in self.on_host:
            return value
        hoisted = self._kernel.hoisted
        if value not in hoisted:
            op = self.definitions.get(value)
            hoisted[value] = None
            if isinstance(op, Apply | nodes.Dim):
                outer = [v for v in map(self.hoist, op.operands) if v is not None]
                if len(outer) == len(op.operands):
                    hoisted[value] = moved = self._kernel.compute(op, outer)
                    self.on_host.add(moved)
        return hoisted[value]

    def origins(self, value: Value) -> list[Value]:
        """The values from which `value` is computed by pure operations and merges."""
        found, ends = [value], []
        for current in found:
            op = self.definitions.get(current)
            sources = self.first_values.get(current, op.operands if op and op.pure else ())
            if current in self.argument_axes or not sources:
                ends.append(current)
            else:
                found += [v for v in sources if v not in found and not isinstance(v, Const)]
        return ends

    def specialise(self, lengths: Sequence[Value], limit: int = SHORT) -> None:
        """Compile in those of the lengths that come from an argument and are short in this call.

        If there are any, tracing starts again, and next time they arrive here as literals.
        """
        wanted = {}
        for length in lengths:
            if known_length(length) is None:
                axes = [self.argument_axes.get(value) for value in self.origins(length)]
                if all(axis is not None and 0 < axis[2] <= limit for axis in axes):
                    wanted.update({axis[:2]: axis[2] for axis in axes if axis is not None})
        if wanted:
            self.assumptions.lengths.update(wanted)
            raise Restart

    def overlaps(self, a: View, b: View) -> bool:
        """Whether two views may be of one array. A guess of no is checked when tracing is over."""
        pairs = [(p.base, q.base) for p in a.places for q in b.places]
        if self.site in self.assumptions.overlapping:
            return True
        if any(self.underlying(p) is self.underlying(q) for p, q in pairs):
            return True
        self.assumed_apart += [(self.site, p, q) for p, q in pairs]
        return False

    def underlying(self, base: Value) -> Value:
        op = self.definitions.get(base)
        is_alias = isinstance(op, nodes.Reshape | nodes.Retype)
        return self.underlying(op.operands[0]) if op and is_alias else base
