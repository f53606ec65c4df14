"""Derivatives that are 0 / 0 in the chain rule, found by L'Hôpital's rule.

Turning the bases of an SVD has the slope 1 / (s[i] - s[j]). Where the two values are equal, a
result that has a derivative at all does not depend on that turn. The quotient's limit is then the
result's mixed second derivative, by the angle and by the gap. `spectral` marks those two with a
pair of probes, and this pass adds `weight * d2y / (d angle * d gap)` to each later value y.

That mixed derivative arises only where a value that depends on one probe is multiplied by one that
depends on the other. From there the ordinary chain rule carries it on. Probes are followed through
arithmetic and branches. If they could meet beyond a loop or memory, the library is told to move
equal values slightly apart instead, which costs half the digits.

A second derivative sees the gap open, so it needs the quotient to first order in the gap's size.
For that the rate by the angle is taken where the gap is closed, and the rate by the gap half way.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from enum import Enum, IntEnum
from functools import reduce
from typing import NamedTuple

from unspool.analysis.aliases import Aliases
from unspool.ir import build, nodes, ops
from unspool.ir.core import Apply, Block, Const, Function, Op, Value, collect, const, emit, emit_all
from unspool.ir.effects import Via
from unspool.ir.traverse import Rewriter, definitions, walk
from unspool.staging.marks import RESOLVERS, ChainRule, Differential


class Role(IntEnum):
    """What a `probe` stands for."""

    ANGLE = 1  # By which two bases turn.
    GAP = 2  # Between two values that count as equal.
    APART = 3  # This one becomes 1 if such values must be moved apart.


class _Probe(NamedTuple):
    weight: Value  # The two of a pair share it.
    role: Role
    and_gap: bool = False  # Stands for a second derivative: by this probe, and by the pair's gap.


_PARTNERS = {Role.ANGLE: Role.GAP, Role.GAP: Role.ANGLE}
_PRODUCTS = (ops.mul, ops.fma, ops.div)


def _resolve_probes(function: Function, chain: ChainRule) -> Function:
    """a = probe(w, ANGLE, 0); b = probe(w, GAP, 0); y = f(a) * g(b)  ->  y + w * f'(a) * g'(b)"""
    roles = set(filter(None, map(_role, walk(function.body.ops))))
    if not roles:
        return function
    are_paired = roles >= _PARTNERS.keys()
    apart = are_paired and _Tracker(function, chain).lost
    return _MixedTermInserter(apart, are_paired and not apart, chain).function(function)


RESOLVERS.append(_resolve_probes)


def _role(op: Op) -> Role | None:
    if not isinstance(op, Apply) or op.primitive is not ops.probe:
        return None
    role = op.operands[1]
    assert isinstance(role, Const)
    return Role(int(role.value))


class _Dependence(Enum):
    """One way in which a value depends on probes."""

    PAIR = 1  # It comes from products of two values that turn. Whether it turns is not known.
    LOST_PAIR = 2  # It has been through a loop or through memory.
    GAP = 3
    LOST_GAP = 4
    BASIS = 5  # It turns with the bases.
    ANGLE = 6  # It is the probe itself.


_Dependences = frozenset[_Dependence]
_TURNS = frozenset({_Dependence.BASIS, _Dependence.ANGLE})
_AFTER_LEAVING = {_Dependence.PAIR: _Dependence.LOST_PAIR, _Dependence.GAP: _Dependence.LOST_GAP}
# The factors of a product whose mixed derivative cannot be computed.
_UNKNOWN_RATES = [
    {_Dependence.BASIS, _Dependence.LOST_GAP},
    {_Dependence.PAIR, _Dependence.LOST_GAP},
    {_Dependence.LOST_PAIR, _Dependence.LOST_GAP},
    {_Dependence.LOST_PAIR, _Dependence.GAP},
]


class _Tracker:
    """Finds out whether the two probes of a pair can meet where their rates are not known."""

    def __init__(self, function: Function, chain: ChainRule) -> None:
        self.aliases, self.chain = Aliases(function), chain
        self.dependences: dict[Value, _Dependences] = {}
        self.lost = False
        self.run(function.body)
        self.leave(function.body.yields, ())

    def of(self, values: Iterable[Value]) -> _Dependences:
        return frozenset(way for value in values for way in self.dependences.get(value, ()))

    def leave(self, sources: Iterable[Value], targets: Iterable[Value]) -> None:
        dependences = self.of(sources)
        self.lost |= bool(dependences & _TURNS)
        left = {_AFTER_LEAVING.get(way, way) for way in dependences}
        for target in targets:
            self.dependences[target] = self.of([target]) | left

    def run(self, block: Block) -> None:
        for op in block.ops:
            if isinstance(op, nodes.Loop):
                self.leave(op.operands, op.body.params)
            for inner in op.blocks:
                self.run(inner)
            ends = [inner.yields for inner in op.blocks]
            match op:
                case Apply() if op.result.scalar.is_float:
                    self.dependences[op.result] = self.arithmetic(op)
                case nodes.If() if any(map(_role, walk([op]))):
                    self.leave(ends[0] + ends[1], op.results)  # Its weights end with it.
                case nodes.If():
                    for result, *yielded in zip(op.results, *ends, strict=True):
                        self.dependences[result] = self.of(yielded)
                case nodes.Repeat() | nodes.Custom():
                    self.leave([*op.operands, *ends[0]], op.results)
                case _ if not op.pure:
                    for via, target, sources in op.flows():
                        if via is Via.COMPUTE:
                            self.leave(self.numbers(sources), self.numbers([target]))

    def numbers(self, places: Iterable[Hashable]) -> list[Value]:
        """The scalars, and the roots that stand for the elements of the arrays."""
        values = [place for place in places if isinstance(place, Value)]
        return [n for v in values for n in (self.aliases.roots(v) if v.is_array else [v])]

    def arithmetic(self, op: Apply) -> _Dependences:
        if op.primitive in self.chain.flat:
            role = _role(op)
            return frozenset([_Dependence[role.name]] if role in _PARTNERS else [])
        dependences = self.of(op.operands)
        if op.primitive in _PRODUCTS:
            left, right = (self.of([operand]) for operand in op.operands[:2])
            self.lost |= any({a, b} in _UNKNOWN_RATES for a in left for b in right)
            if left & _TURNS == right & _TURNS == {_Dependence.BASIS}:
                return (left | right) - _TURNS | {_Dependence.PAIR} | self.of(op.operands[2:])
        if op.primitive in (ops.neg, ops.add, ops.sub) or _Dependence.ANGLE not in dependences:
            return dependences
        return dependences - _TURNS | {_Dependence.BASIS}


class _MixedTermInserter(Rewriter):
    def __init__(self, apart: bool, follows: bool, chain: ChainRule) -> None:
        super().__init__()
        self.apart, self.follows, self.chain = apart, follows, chain
        self.sizes: dict[Value, Value] = {}  # Of the gaps that can open, by their weights.
        self.rates: dict[Value, dict[_Probe, Value]] = {}  # Of old values, by each probe.

    def rewrite(self, op: Op) -> Sequence[Value]:
        if isinstance(op, nodes.If):
            return self.branch(op)
        if not isinstance(op, Apply) or not op.result.scalar.is_float:
            return self.copy(op)
        role = _role(op)
        if role is not None:
            type = op.result.scalar
            if role is not Role.APART and self.follows:
                weight, _, size = self.map(op.operands)
                self.rates[op.result] = {_Probe(weight, role): const(type, 1)}
                if not isinstance(size, Const):
                    self.sizes[weight] = size
            return [const(type, role is Role.APART and self.apart)]
        (result,) = self.copy(op)
        if op.primitive not in self.chain.flat and not self.rates.keys().isdisjoint(op.operands):
            self.follow(op, result)
            if op.primitive in _PRODUCTS:
                return [reduce(operator.add, self.mixed_terms(op), result)]
        return [result]

    def follow(self, op: Apply, result: Value) -> None:
        given = [self.rates.get(operand, {}) for operand in op.operands]
        rates = self.rates.setdefault(op.result, {})
        with collect() as slopes:
            differentials = self.chain.differentials(op, self.map(op.operands), result)
        emit_all(slopes)
        codes: dict[_Probe, list[Op]] = {}
        for probe in dict.fromkeys(probe for each in given for probe in each if not probe.and_gap):
            with collect(codes.setdefault(probe, [])):
                rate = _total(differentials, [each.get(probe) for each in given])
            emit_all(codes[probe])
            if rate is not None:
                rates[probe] = rate
        for probe in [probe for probe in rates if probe.weight in self.sizes]:
            gap, both = _Probe(probe.weight, Role.GAP), probe._replace(and_gap=True)
            values = zip([*self.map(op.operands), result], [*given, rates], strict=True)
            by_gap = {value: each[gap] for value, each in values if gap in each}
            by_gap |= {each[probe]: each[both] for each in given if both in each}
            self.differentiate([*slopes, *codes[probe]], by_gap)
            if rates[probe] in by_gap:
                rates[both] = by_gap[rates[probe]]

    def differentiate(self, code: Sequence[Op], rates: dict[Value, Value]) -> None:
        """Add to `rates` those of what `code` computes."""
        for op in code:
            assert isinstance(op, Apply)
            given = [None if isinstance(v, Const) else rates.get(v) for v in op.operands]
            is_flat = op.primitive in self.chain.flat or not op.result.scalar.is_float
            if not is_flat and any(rate is not None for rate in given):
                rate = _total(self.chain.differentials(op, op.operands, op.result), given)
                if rate is not None:
                    rates[op.result] = rate

    def mixed_terms(self, op: Apply) -> Iterator[Value]:
        left, right = (self.rates.get(operand, {}) for operand in op.operands[:2])
        for probe in left:
            partner = _Probe(probe.weight, _PARTNERS[probe.role])
            if probe.and_gap or partner not in right:
                continue
            mixed = self.secant(left, probe) * self.secant(right, partner)
            if op.primitive is ops.div:
                closed = divisor = self[op.operands[1]]
                if partner.role is Role.GAP and probe.weight in self.sizes:
                    closed -= self.opening(probe.weight, right[partner])
                mixed = -mixed / divisor / closed
            yield ops.mulz(build.cast(probe.weight, mixed.scalar), mixed)

    def secant(self, rates: dict[_Probe, Value], probe: _Probe) -> Value:
        """The rate by an angle where the gap is closed, or that by the gap half way there."""
        both = probe._replace(and_gap=True)
        if both not in rates:
            return rates[probe]
        change = self.opening(probe.weight, rates[both])
        return rates[probe] - (change if probe.role is Role.ANGLE else 0.5 * change)

    def opening(self, weight: Value, rate: Value) -> Value:
        """How much a value with this rate by a gap has changed since that was closed."""
        return ops.mulz(build.cast(self.sizes[weight], rate.scalar), rate)

    def branch(self, op: nodes.If) -> Sequence[Value]:
        """Yield the rates too, by the probes that are in scope here."""
        arms = [self.block(arm) for arm in op.blocks]
        inside = definitions([replace(op, blocks=tuple(arms))])
        extra = dict.fromkeys(
            (place, probe)
            for arm in op.blocks
            for place, value in enumerate(arm.yields)
            for probe in self.rates.get(value, ())
            if probe.weight not in inside
        )

        def widened(old: Block, new: Block) -> Block:
            ends = [(old.yields[place], probe) for place, probe in extra]
            rates = [self.rates.get(v, {}).get(probe, build.zero(v.scalar)) for v, probe in ends]
            return replace(new, yields=(*new.yields, *rates))

        blocks = tuple(map(widened, op.blocks, arms))
        results = build.fresh(blocks[0].yields)
        emit(replace(op, operands=self.map(op.operands), blocks=blocks, results=results))
        for (place, probe), rate in zip(extra, results[len(op.results) :], strict=True):
            self.rates.setdefault(op.results[place], {})[probe] = rate
        return results[: len(op.results)]


def _total(
    differentials: Sequence[Differential | None], rates: Sequence[Value | None]
) -> Value | None:
    """The rate of a result, from those of its operands. None is zero."""
    pairs = zip(differentials, rates, strict=True)
    terms = [term(rate) for term, rate in pairs if term is not None and rate is not None]
    return reduce(operator.add, terms) if terms else None
