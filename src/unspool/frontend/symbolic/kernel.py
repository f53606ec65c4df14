"""The outermost parallel loop in progress, and what must be computed before it.

The lengths of an array that is local to an iteration have to be known before the loop starts. Where
a length differs between iterations, the array gets a capacity that is enough for them all.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence

from unspool.frontend.symbolic.survey import Survey, harmless, kind_of_step
from unspool.ir import build, nodes, ops
from unspool.ir.build import Values
from unspool.ir.core import Apply, Const, Op, Value, collect

_AFFORDABLE = 64  # A literal capacity up to this is not worth a survey.


class Kernel:
    def __init__(
        self, definitions: Mapping[Value, Op], on_host: set[Value], bounds: Mapping[Value, Value]
    ) -> None:
        self.definitions, self.on_host, self.upper_bounds = definitions, on_host, bounds
        self.before: list[Op] = []
        self.reads_ahead = False  # Whether a capacity rests on memory that the loop could change.
        self.survey: Survey | None = None  # Only a loop that the user wrote has one.
        self._hoisted: dict[tuple[Value, bool], Value | None] = {}
        self._computed: dict[Hashable, Value] = {}
        self._limits: dict[Value, Values | None] = {}
        self._order: dict[Value, None] = {}

    def _compute(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """Equal operations give one value, so that equal lengths are seen to be equal."""
        if key not in self._computed:
            with collect(self.before):
                self._computed[key] = make()
            self.on_host.add(self._computed[key])
        return self._computed[key]

    def hoist(self, value: Value, reading: bool = False) -> Value | None:
        """The same value computed before the kernel, if it is the same in all iterations."""
        if isinstance(value, Const) or value in self.on_host:
            return value
        if (value, reading) not in self._hoisted:
            op, self._hoisted[value, reading] = self.definitions.get(value), None
            reads = reading and isinstance(op, nodes.Index | nodes.Load)
            if op is not None and (reads or isinstance(op, Apply | nodes.Dim)):
                outer = [v for v in (self.hoist(v, reading) for v in op.operands) if v is not None]
                if len(outer) == len(op.operands):
                    key = (kind_of_step(op), *outer)
                    self._hoisted[value, reading] = self._compute(key, lambda: harmless(op, outer))
        return self._hoisted[value, reading]

    def capacity(self, length: Value) -> Value | None:
        """The loop may never reach the array, so a length that it would refuse counts as 0."""
        limits = self.limits(length)
        if limits is None:
            return None
        greatest = functools.reduce(self._greater, limits)
        measured = isinstance(self.definitions.get(greatest), nodes.Dim)
        return greatest if measured else self._greater(greatest, build.i64(0))

    def _greater(self, a: Value, b: Value) -> Value:
        return self._compute((ops.maximum, a, b), lambda: ops.maximum(a, b))

    def limits(self, length: Value) -> Values | None:
        """Values from before the kernel, the greatest of which is at least `length`."""
        if length not in self._limits:
            shared = self.hoist(length)
            self._limits[length] = self._tightest_limits(length) if shared is None else (shared,)
        return self._limits[length]

    def _tightest_limits(self, length: Value) -> Values | None:
        derived, survey = self._derived_limits(length), self.survey
        if derived and all(isinstance(v, Const) and v.value <= _AFFORDABLE for v in derived):
            return derived
        model = survey.model(length) if survey else None
        if survey is None or model is None:
            return derived
        if survey.inner_counters(model) and not derived:
            return None
        self.reads_ahead = True
        found = self._compute((Survey, model), lambda: survey.greatest(model))
        if not derived or not survey.inner_counters(model):
            return (found,)
        loose = functools.reduce(self._greater, derived)
        return (self._compute((ops.minimum, found, loose), lambda: ops.minimum(found, loose)),)

    def _derived_limits(self, length: Value) -> Values | None:
        if length in self.upper_bounds:
            return self.limits(self.upper_bounds[length])
        stored = self.hoist(length, reading=True)
        if stored is not None:
            self.reads_ahead = True
            return (stored,)
        op = self.definitions.get(length)
        primitive, operands = (op.primitive, op.operands) if isinstance(op, Apply) else (None, ())
        if primitive is ops.minimum:
            return self.limits(operands[0]) or self.limits(operands[1])
        if primitive is ops.select or primitive is ops.maximum:
            return self.common_limits(operands[-2:])
        if primitive is ops.mod:
            return self.common_limits([operands[1], build.i64(0)])
        if primitive in (ops.add, ops.sub) and isinstance(operands[1], Const):
            return self._shifted(operands[0], int(operands[1].value), primitive is ops.add)
        return None

    def _shifted(self, length: Value, amount: int, adding: bool) -> Values | None:
        if amount == 0 or (amount > 0) != adding:
            return self.limits(length)
        greatest = self.capacity(length)
        if greatest is None:
            return None
        return (self._compute((greatest, abs(amount)), lambda: greatest + abs(amount)),)

    def common_limits(self, lengths: Sequence[Value]) -> Values | None:
        every = [self.limits(length) or () for length in lengths]
        found = dict.fromkeys(limit for limits in every for limit in limits)
        self._order.update(found)  # One order for equal sets, and the same in every trace.
        return tuple(limit for limit in self._order if limit in found) if all(every) else None

    def set_limits(self, length: Value, limits: Values) -> None:
        if not isinstance(length, Const):
            self._limits.setdefault(length, limits)
