"""Demanded bits: a negative int may be held unsigned for as long as nothing asks for its sign.

h = seed                       checks that `seed >= 0`
for c in data:
    h = (h * 31 + c) % 2**64   needs only the low bits of `h`
return h                       so the check moves here, and passes unless `h` is still the seed
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from unspool.analysis.summaries import flows_of
from unspool.ir import build, nodes, ops
from unspool.ir.core import Apply, Block, Const, Function, Op, Value, at, collect
from unspool.ir.effects import Via
from unspool.ir.traverse import edited, walk
from unspool.ir.types import U64

# The low bits of their results depend only on the low bits of their operands.
_MODULAR = {ops.add, ops.sub, ops.mul, ops.neg, ops.not_, ops.and_, ops.or_, ops.xor}


class NegativeInt(nodes.Failure):
    """An int64, the detail of the check, is about to be cast to a uint64."""


def defer_sign_checks(function: Function) -> Function:
    checks = [op for op in walk(function.body.ops) if isinstance(op, nodes.Check)]
    for check in checks:
        if isinstance(check.failure, NegativeInt) and (copies := _copies(function.body, check)):
            function = replace(function, body=_moved(function.body, check, copies))
    return function


def _copies(body: Block, check: nodes.Check) -> set[Value] | None:
    """The copies of the checked int, or None if the sign of anything computed from it matters."""
    users: dict[Value, list[Op]] = defaultdict(list)
    for op in walk(body.ops):
        for value in (*op.operands, *(v for block in op.blocks for v in block.yields)):
            users[value].append(op)
    (home,) = (block.ops for block in _blocks(body) if check in block.ops)
    scope = set(walk(home[home.index(check) :]))
    casts = (op for op in users[check.operands[1]] if op in scope and isinstance(op, Apply))
    found = [(op.result, True) for op in casts if op.result.type is U64]
    for value, is_copy in found:
        if value in body.yields and not (is_copy and home is body.ops):
            return None
        for op in users[value]:
            if op not in scope:
                return None
            if (made := _passed_on(op, value)) is not None:
                keeps = is_copy and (not isinstance(op, Apply) or op.primitive is ops.select)
                found += [(each, keeps) for each in made if (each, keeps) not in found]
            elif not is_copy or op.blocks:
                return None
    return {value for value, is_copy in found if is_copy}


def _passed_on(op: Op, value: Value) -> Sequence[Value] | None:
    """What `op` makes of `value` that can still be negative, or None if it needs the sign."""
    if isinstance(op, nodes.Loop):
        carries = (each for each in op.carries if value in (each.init, each.next))
        return [place for each in carries for place in (each.param, each.result)]
    if isinstance(op, nodes.If):
        flows = (flow for flow in flows_of(op) if flow[0] is Via.COPY and value in flow[2])
        return [target for _, target, _ in flows if isinstance(target, Value)]
    if not isinstance(op, Apply):
        return None
    if op.primitive is ops.and_ and any(map(_is_mask, op.operands)):
        return ()
    is_shifted = op.primitive is ops.shl and value is not op.operands[1]
    return op.results if is_shifted or op.primitive in {*_MODULAR, ops.select} else None


def _is_mask(value: Value) -> bool:
    """Other large literals may stand for negative ones, as in `h & -4`."""
    return isinstance(value, Const) and not 2**63 <= int(value.value) < 2**64 - 1


def _blocks(body: Block) -> list[Block]:
    return [body, *(block for op in walk(body.ops) for block in op.blocks)]


def _moved(body: Block, check: nodes.Check, copies: set[Value]) -> Block:
    """With `check` before each use of the `copies` that needs their sign."""
    is_natural, number = check.operands

    def tests(values: Sequence[Value]) -> list[Op]:
        with collect() as code, at(check.location):
            for value in filter(copies.__contains__, values):
                differs = ops.ne(value, build.cast(number, U64))
                build.check(is_natural | differs, check.failure, number)
        return code

    def change(op: Op) -> list[Op] | None:
        needed = [v for v in op.operands if v in copies and _passed_on(op, v) is None]
        return [] if op is check else [*tests(needed), op] if needed else None

    return replace(body, ops=(*edited(body.ops, change), *tests(body.yields)))
