"""Broadcasting of an axis whose length turns out, only at run time, to be 1."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce

from unspool.ir import build, ops
from unspool.ir.build import Values
from unspool.ir.core import FALSE, Apply, Value, emit, emit_all
from unspool.ir.traverse import Rewriter, captures
from unspool.ir.types import BOOL


class BroadcastFlag(Value):
    """True where an axis of length 1 stands for a longer one, which is seldom."""

    __slots__ = ()


def broadcast_flag(length: Value, full: Value) -> Value:
    return emit(
        Apply(primitive=ops.ne, operands=(length, full), results=(BroadcastFlag(BOOL),))
    ).result


def unswitched(loop: Callable[[], Sequence[Value] | None]) -> Values:
    """Emit a loop, with a version of its own for when nothing is stretched.

    parallel i: x[0 if stretched else i]   ->   if not stretched: parallel i: x[i]
                                                else: parallel i: x[0 if stretched else i]
    """
    general = build.block((), loop)
    stretches = [value for value in captures(general.ops) if isinstance(value, BroadcastFlag)]

    def as_it_is() -> Values:
        emit_all(general.ops)
        return general.yields

    if not stretches:
        return as_it_is()
    plain = Rewriter(dict.fromkeys(stretches, FALSE))
    return build.if_(~reduce(operator.or_, stretches), lambda: plain.inline(general), as_it_is)
