"""Templates for rerolling: one copy of the code that several chunks have in common."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from unspool.analysis.chunks import Chunk
from unspool.errors import Location
from unspool.ir import nodes
from unspool.ir.core import Op, Value
from unspool.ir.traverse import Rewriter, walk

_NOWHERE = Location("<unknown>", 0, "<unknown>")


def emit_as_one(chunks: Mapping[int, Chunk], inputs: Sequence[Value]) -> Sequence[Value]:
    """Emit the code that `chunks`, by their trips, have in common. Gives its results."""
    first = next(iter(chunks.values()))
    copier = _Instance(iter(inputs))
    for same in zip(*(walk(chunk.ops) for chunk in chunks.values()), strict=True):
        if isinstance(same[0], nodes.Check | nodes.Index | nodes.Call):
            places = {trip: op.location or _NOWHERE for trip, op in zip(chunks, same, strict=True)}
            choices = tuple(map(places.get, range(max(places) + 1)))
            copier.places[same[0]] = replace(places[min(places)], caller=None, choices=choices)
    copier.run(first.ops)
    return [copier[result] for result in first.results]


class _Instance(Rewriter):
    """It meets the uses in the order in which `Chunk` listed them."""

    def __init__(self, inputs: Iterator[Value]) -> None:
        super().__init__()
        self.inputs = inputs
        self.places: dict[Op, Location] = {}

    def map(self, values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple([self[v] if v in self.mapping else next(self.inputs) for v in values])

    def rewrite(self, op: Op) -> Sequence[Value]:
        return self.copy(replace(op, location=self.places[op]) if op in self.places else op)
