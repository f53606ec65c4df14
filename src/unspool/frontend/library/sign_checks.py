"""Demanded bits: a negative int may be held unsigned for as long as nothing asks for its sign.

h = seed                       checks that `seed >= 0`
for c in data:
    h = (h * 31 - c) % 2**64   needs only the low bits of `h`, and of the difference
return h                       so the check moves here, and passes unless `h` is still the seed
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from unspool.ir import nodes, ops
from unspool.ir.core import Apply, Block, Const, Function, Op, Value, at, collect
from unspool.ir.traverse import edited, edited_module, walk, walk_module
from unspool.ir.types import U64

# The low bits of their results depend only on the low bits of their operands.
_MODULAR = {ops.add, ops.sub, ops.mul, ops.neg, ops.not_, ops.and_, ops.or_, ops.xor}
_WHOLE = 65  # Bits, with the sign.


class NegativeInt(nodes.Failure):
    """The last detail of the check is a uint64 that stands for a negative int if it fails."""


def defer_sign_checks(function: Function) -> Function:
    if not any(map(_is_sign_check, walk_module(function.body.ops))):
        return function
    demand = _Demand(function)

    def deferred(body: Block) -> Block:
        def if_needless(op: Op) -> list[Op] | None:
            return [] if _is_sign_check(op) and not demand.needs_sign(op.operands[-1]) else None

        body = replace(body, ops=edited(body.ops, if_needless))
        for check in list(filter(_is_sign_check, walk(body.ops))):
            if copies := _copies(body, check, demand):
                body = _moved(body, check, copies, demand)
        return body

    return edited_module(function, deferred)


def _is_sign_check(op: Op) -> bool:
    return isinstance(op, nodes.Check) and isinstance(op.failure, NegativeInt)


class _Demand:
    """How many low bits of each value can reach a result or an effect."""

    def __init__(self, function: Function) -> None:
        self.bits: dict[Value, int] = defaultdict(int, dict.fromkeys(function.body.yields, _WHOLE))
        code, is_changing = list(walk_module(function.body.ops))[::-1], True
        while is_changing:
            is_changing = False
            for op in code:
                handed_on = ((source, self.bits[target]) for target, source in _links(op))
                for value, bits in (*handed_on, *self.of_operands(op)):
                    if bits > self.bits[value]:
                        self.bits[value], is_changing = bits, True

    def needs_sign(self, value: Value) -> bool:
        return self.bits[value] == _WHOLE

    def of_operands(self, op: Op) -> Iterator[tuple[Value, int]]:
        """What `op` itself needs, beside what it hands on."""
        used = (*op.operands, *(value for block in op.blocks for value in block.yields))
        if _is_sign_check(op):
            yield op.operands[0], _WHOLE * self.needs_sign(op.operands[-1])
        elif isinstance(op, nodes.Parallel) and set(op.reductions) == {ops.add}:
            most = max(self.bits[result] for result in op.results)
            yield from ((value, most if value.type is U64 else _WHOLE) for value in used)
        elif not isinstance(op, Apply):
            linked = {source for _, source in _links(op)}
            yield from ((value, _WHOLE) for value in used if value not in linked)
        elif self.bits[op.result]:
            yield from zip(used, _operand_bits(op, self.bits[op.result]), strict=False)


def _operand_bits(op: Apply, bits: int) -> Sequence[int]:
    """The low bits of the first operands that decide so many of the result."""
    if op.primitive is ops.select and op.result.type is U64:
        return [_WHOLE]
    if op.operands[0].type is not U64:
        return [_WHOLE] * len(op.operands)
    literals = [int(v.value) if isinstance(v, Const) else None for v in op.operands]
    last = literals[-1]
    if op.primitive is ops.and_:
        # Other large literals may stand for negative ones, as in `h & -4`.
        masks = (n for n in literals if n is not None and not 2**63 <= n < 2**64 - 1)
        bits = min([bits, *(mask.bit_length() for mask in masks)])
    if op.primitive in _MODULAR or (op.primitive is ops.cast and op.result.type is U64):
        return [bits, bits]
    if op.primitive is ops.shl:
        return [bits, _WHOLE]
    if op.primitive is ops.shr and last is not None:
        return [min(bits + last, _WHOLE)]
    if op.primitive is ops.mod and last and last.bit_count() == 1:
        return [last.bit_length() - 1]
    if op.primitive is ops.cast and op.result.scalar.kind == "u":
        return [op.result.scalar.bits]
    return [_WHOLE] * len(op.operands)


def _links(op: Op) -> list[tuple[Value, Value]]:
    """The uint64s to which `op` hands one on, each with its source."""
    pairs: list[tuple[Value, Value]] = []
    if isinstance(op, nodes.Loop):
        pairs = [(t, s) for c in op.carries for t in (c.param, c.result) for s in (c.init, c.next)]
    elif isinstance(op, nodes.If):
        pairs = [pair for arm in op.blocks for pair in zip(op.results, arm.yields, strict=True)]
    elif isinstance(op, nodes.Call):
        body = op.callee.body
        pairs = [*zip((*body.params, *op.results), (*op.operands, *body.yields), strict=True)]
    elif isinstance(op, Apply) and op.primitive is ops.select:
        pairs = [(op.result, option) for option in op.operands[1:]]
    return [(target, source) for target, source in pairs if target.type is U64]


def _copies(body: Block, check: Op, demand: _Demand) -> set[Value] | None:
    """The copies of the checked int, or None if one is needed where the check cannot follow."""
    users: dict[Value, list[Op]] = defaultdict(list)
    blocks = [body]
    for op in walk(body.ops):
        blocks += op.blocks
        for value in (*op.operands, *(v for block in op.blocks for v in block.yields)):
            users[value].append(op)
    (home,) = (block.ops for block in blocks if check in block.ops)
    scope = set(walk(home[home.index(check) :]))
    found = [check.operands[-1]]
    for value in found:
        if value in body.yields and home is not body.ops:
            return None
        for op in users[value]:
            if op not in scope or (op.blocks and not isinstance(op, nodes.Loop | nodes.If)):
                return None
            if not isinstance(op, nodes.Call):
                targets = {target for target, source in _links(op) if source is value}
                found += filter(demand.needs_sign, targets.difference(found))
    return set(found)


def _moved(body: Block, check: Op, copies: set[Value], demand: _Demand) -> Block:
    """With `check` before each use of the `copies` that needs their sign."""
    is_natural, *_, held = check.operands

    def tests(values: Sequence[Value]) -> list[Op]:
        with collect() as code, at(check.location):
            for value in filter(copies.__contains__, dict.fromkeys(values)):
                holds = is_natural if value is held else is_natural | ops.ne(value, held)
                code.append(replace(check, operands=(holds, *check.operands[1:])))
        return code

    def change(op: Op) -> list[Op] | None:
        if op is check or op.blocks or copies.isdisjoint(op.operands):
            return [] if op is check else None
        needed = [value for value, bits in demand.of_operands(op) if bits == _WHOLE]
        if isinstance(op, nodes.Call):
            needed += [source for target, source in _links(op) if demand.needs_sign(target)]
        return [*tests(needed), op]

    return replace(body, ops=(*edited(body.ops, change), *tests(body.yields)))
