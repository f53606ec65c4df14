"""Finding the greatest value that a length takes in a parallel loop, before the loop runs.

for i in parallel(n):                    most = parallel max: yield starts[i + 1] - starts[i]
    w = np.zeros(starts[i + 1] - starts[i])

Room for the longest row, instead of for the array that the rows are cut from, keeps a gradient
linear in time: each iteration clears the gradient of all its room.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from unspool.ir import build, nodes, ops
from unspool.ir.build import i64
from unspool.ir.core import TRUE, Apply, Const, Op, Value
from unspool.ir.traverse import Rewriter

_MOST_TRIPS = 64  # A longer inner loop may well be left early, so it is not run ahead.


class _Counter(NamedTuple):
    depth: tuple[int, int]  # Of its loop, and then its axis in that.
    limit: Value


class Survey:
    def __init__(
        self,
        definitions: Mapping[Value, Op],
        on_host: set[Value],
        extents: Mapping[Value, Value],  # By index.
        may_read: bool,
    ) -> None:
        self.definitions, self.on_host = definitions, on_host
        self.extents, self.may_read = extents, may_read
        self.read: set[Value] = set()  # Arrays that the loop must leave as they are.
        self._elements: dict[tuple[Value, ...], Value] = {}  # What local vectors first hold.
        self._trusted: set[Value] = set()  # The vectors that are taken to keep it.
        self._counters: dict[Value, _Counter] = {}
        self._models: dict[Value, Value | None] = {}
        self._by_recipe: dict[Hashable, Value] = {}
        self._inner: dict[Value, frozenset[Value]] = {}

    def note_loop(self, counter: Value, limit: Value, depth: tuple[int, int]) -> None:
        self._counters[counter] = _Counter(depth, limit)

    def note_store(self, store: nodes.Store) -> None:
        made = self.definitions.get(store.array)
        local = (
            isinstance(made, nodes.Alloc) and not made.zeroed and made.result not in self.on_host
        )
        if self.may_read and local and all(isinstance(i, Const) for i in store.indices):
            self._elements.setdefault((store.array, *store.indices), store.value)

    def is_upset_by(self, write: nodes.Write, array: Value) -> bool:
        """Whether `write`, which goes to the memory of `array`, changes a trusted vector."""
        if array not in self._trusted:
            return False
        first = self._elements.get((write.array, *write.indices))
        return not isinstance(write, nodes.Store) or first is not write.value

    def model(self, value: Value) -> Value | None:
        """The first value that was computed as this one is, or None if it cannot be foreseen."""
        if isinstance(value, Const) or value in self.on_host or value in self.extents:
            return value
        op = self.definitions.get(value)
        if isinstance(op, nodes.Load) and op.operands in self._elements:
            self._trusted.add(op.array)
            return self.model(self._elements[op.operands])
        if value not in self._models:
            self._models[value] = None
            kind, sources = self._recipe(value)
            models = [model for model in map(self.model, sources) if model is not None]
            if kind is not None and len(models) == len(sources):
                model = self._models[value] = self._by_recipe.setdefault((kind, *models), value)
                own = frozenset([model] if model in self._counters else [])
                self._inner[model] = own.union(*map(self.inner_counters, models))
        return self._models[value]

    def _recipe(self, value: Value) -> tuple[Hashable, Sequence[Value]]:
        if value in self._counters:
            return self._counters[value].depth, [self._counters[value].limit]
        op = self.definitions.get(value)
        reads = self.may_read and isinstance(op, nodes.Load)
        if op is None or not (reads or isinstance(op, Apply | nodes.Dim | nodes.Index)):
            return None, ()
        return kind_of_step(op), op.operands

    def inner_counters(self, model: Value) -> frozenset[Value]:
        return self._inner.get(model, frozenset())

    def greatest(self, model: Value) -> Value:
        """Emit the search. If an inner loop is too long to follow, it gives the greatest int."""
        counters = sorted(self.inner_counters(model), key=lambda c: self._counters[c].depth)

        def nest(known: dict[Value, Value], remaining: Sequence[Value]) -> Value:
            if not remaining:
                return self._foreseen(model, known)
            counter, *rest = remaining
            limit = self._foreseen(self._counters[counter].limit, known)
            too_long = limit > _MOST_TRIPS
            return build.for_(
                ops.select(too_long, 0, limit),
                [ops.select(too_long, i64(2**63 - 1), 0)],
                lambda k, most: [ops.maximum(most, nest(known | {counter: k}, rest))],
            )[0]

        def iteration(*indices: Value) -> list[Value]:
            return [nest(dict(zip(self.extents, indices, strict=True)), counters)]

        return build.parallel(list(self.extents.values()), iteration, [(ops.maximum, i64(0))])[0]

    def _foreseen(self, value: Value, known: dict[Value, Value]) -> Value:
        model = self.model(value)
        assert model is not None
        if isinstance(model, Const) or model in self.on_host:
            return model
        if model not in known:
            op = self.definitions[model]
            operands = [self._foreseen(operand, known) for operand in op.operands]
            if isinstance(op, nodes.Load):
                self.read.add(operands[0])
            known[model] = harmless(op, operands)
        return known[model]


def kind_of_step(op: Op) -> tuple[object, ...]:
    """Operations of one kind give equal values from equal operands."""
    return type(op), op.result.type, *(getattr(op, name, None) for name in ("primitive", "axis"))


def harmless(op: Op, operands: Sequence[Value]) -> Value:
    """`op` on other operands, giving 0 where it would have raised."""
    if isinstance(op, nodes.Index):
        position, length = operands
        return ops.select((position >= -length) & (position < length), ops.wrap(*operands), 0)
    if isinstance(op, nodes.Load):
        array, *indices = operands
        inside: Value = TRUE
        for index, length in zip(indices, build.shape(array), strict=True):
            inside = inside & (index >= 0) & (index < length)
        zero = build.zero(array.array.element)
        return build.if_(inside, lambda: [build.load(array, indices)], lambda: [zero])[0]
    return Rewriter(dict(zip(op.operands, operands, strict=True))).copy(op)[0]
