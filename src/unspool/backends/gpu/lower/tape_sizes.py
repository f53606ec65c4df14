"""How many words a kernel's thread will push, as arithmetic on what the host knows."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from unspool.backends.gpu import words
from unspool.backends.gpu.lower.placement import Placement
from unspool.ir import build, nodes, ops
from unspool.ir.core import FALSE, TRUE, Op, Value
from unspool.ir.traverse import definitions, walk
from unspool.ir.types import I64

_GUESSED_TRIPS = 1024

_Around = tuple[Op, ...]


def tape_estimates(code: Sequence[Op], placement: Placement) -> list[Value]:
    """Emit the words of the records whose number is known, and of all with a guess for the rest.

    The third is 1 if that guess is also a limit. Code that pushes nothing has none of them.
    """
    inside, sizes = definitions(code), Counter[_Around]()
    for push, around in _pushes(code, ()):
        # A loop that also pops the record holds only one of them at a time.
        piling = tuple(
            op for op in around if not (isinstance(op, nodes.Loop) and _pops(op, push.slot))
        )
        sizes[piling] += sum(words.width(field.scalar) for field in push.operands)
    if not sizes:
        return []

    def on_host(loop: nodes.Loop) -> bool:
        return loop.limit not in inside and not placement.on_device(loop.limit)

    def is_certain(op: Op) -> bool:
        if isinstance(op, nodes.Loop):
            return on_host(op) and op.stop is FALSE
        return isinstance(op, nodes.Parallel)

    def trips(loop: nodes.Loop) -> Value:
        if not on_host(loop):
            return build.i64(_GUESSED_TRIPS)
        limit = ops.maximum(loop.limit, 0)
        return limit if is_certain(loop) else ops.minimum(limit, _GUESSED_TRIPS)

    known = guessed = build.i64(0)
    is_limit: Value = TRUE
    for around, size in sizes.items():
        loops = [op for op in around if isinstance(op, nodes.Loop)]
        for loop in itertools.filterfalse(is_certain, loops):
            is_limit &= loop.limit <= _GUESSED_TRIPS if on_host(loop) else FALSE
        total = build.product([build.i64(size), *map(trips, loops)])
        guessed += total
        if all(map(is_certain, around)):
            known += total
    return [known, guessed, build.cast(is_limit, I64)]


def _pushes(code: Sequence[Op], around: _Around) -> Iterator[tuple[nodes.Push, _Around]]:
    for op in code:
        if isinstance(op, nodes.Push):
            yield op, around
        for block in op.blocks:
            yield from _pushes(block.ops, (*around, op))


def _pops(loop: nodes.Loop, slot: nodes.Slot) -> bool:
    return any(isinstance(op, nodes.Pop) and op.slot is slot for op in walk(loop.body.ops))
