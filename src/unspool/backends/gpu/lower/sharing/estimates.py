"""Rough counts of work, for the host to compute. They saturate, so that none overflows."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import reduce

from unspool.analysis.affine import before_wrapping
from unspool.analysis.dependence import Dependences
from unspool.ir import build, nodes, ops
from unspool.ir.core import FALSE, Apply, Const, Op, Value, collect
from unspool.ir.traverse import definitions, walk
from unspool.ir.types import I64

LEAST_WORK = 128  # Operations for each part of a shared loop.
_VAST = 2**30
_UNKNOWN_TRIPS = 8
_ACCESS = 4  # In additions.
_SMOOTH = (ops.add, ops.sub, ops.neg, ops.mul, ops.floordiv, ops.shr, ops.minimum, ops.maximum)


def product(factors: Sequence[Value]) -> Value:
    """A negative factor counts as 0."""
    total, *others = (ops.minimum(ops.maximum(n, 0), _VAST) for n in factors or [build.i64(1)])
    for factor in others:
        total = ops.minimum(total * factor, _VAST)
    return total


def work(code: Iterable[Op], known: Mapping[Value, Value]) -> Value:
    """About how many operations one thread runs. `known` has the host's values for limits."""
    fixed, varying = 0, []
    for op in code:
        if isinstance(op, nodes.Loop):
            limit = op.limit if isinstance(op.limit, Const) else known.get(op.limit)
            if limit is None or op.stop is not FALSE:
                limit = build.i64(_UNKNOWN_TRIPS)
            varying.append(product([limit, work(op.body.ops, known) + 2]))
        elif op.blocks:
            varying.append(ops.maximum(*(work(arm.ops, known) for arm in op.blocks)))
        else:
            fixed += op.primitive.cost if isinstance(op, Apply) else _ACCESS
    return sum(varying, build.i64(fixed))


def likely_trips(loop: nodes.Loop, kernel: nodes.Parallel, known: Dependences) -> Value | None:
    """Emit about how many trips it makes in an iteration, if anything outside the kernel tells.

    That is its limit in the middle iteration, or else its share of an axis along which it runs.
    """
    inside = definitions([kernel])
    middles = {k: n >> 1 for k, n in zip(kernel.counters, kernel.extents, strict=True)}
    found: dict[Value, Value | None] = dict(middles)

    def typical(value: Value) -> Value | None:
        if value in inside and value not in found:
            found[value] = computed(inside[value]) if value.type is I64 else None
        return found.get(value, value)

    def computed(op: Op) -> Value | None:
        if isinstance(op, nodes.Dim) and op.operands[0] not in inside:
            return build.dim(op.operands[0], op.axis)
        if not isinstance(op, Apply) or op.primitive not in (*_SMOOTH, ops.select):
            return None
        chooses = op.primitive is ops.select
        operands = [each for each in map(typical, op.operands[chooses:]) if each is not None]
        if len(operands) < len(op.operands) - chooses:
            return None
        return (ops.maximum if chooses else op.primitive)(*operands)

    if (trips := typical(loop.limit)) is not None:
        return trips
    shares, moving = [], definitions([loop])
    for index, length in _axes(loop, inside):
        terms = known.forms[before_wrapping(index, inside, modulo=False)[0]].terms
        if [atom for atom in terms if atom in moving] == [loop.counter]:
            # Rows that start anywhere lie end to end, as those of a sparse matrix do.
            is_ragged = any(atom in inside and atom not in moving for atom in terms)
            rows = ops.maximum(product(kernel.extents), 1) if is_ragged else 1
            shares.append(length // abs(terms[loop.counter]) // rows)
    return reduce(ops.minimum, shares) if shares else None


def _axes(loop: nodes.Loop, inside: Container[Value]) -> Iterator[tuple[Value, ...]]:
    """Each index that it uses or checks, with the length of its axis, if the host has that."""
    for op in walk([loop]):
        if isinstance(op, nodes.Access) and op.array not in inside:
            yield from zip(op.indices, build.shape(op.array), strict=True)
        elif isinstance(op, nodes.Index) and op.operands[1] not in inside:
            yield op.operands


def is_at_most(code: Sequence[Op], most: int) -> bool:
    """Whether the work of `code` is that little, whatever the sizes are."""
    limits = (op.limit for op in walk(code) if isinstance(op, nodes.Loop))
    with collect():
        worst = work(code, dict.fromkeys(limits, build.i64(_VAST)))
    assert isinstance(worst, Const)
    return bool(worst.value <= most)
