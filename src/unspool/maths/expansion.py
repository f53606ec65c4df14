"""The table of elementary functions, and the pass that applies it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from unspool.ir import ops
from unspool.ir.core import Apply, Block, Const, Function, Op, Primitive, Value, collect
from unspool.ir.traverse import Rewriter
from unspool.maths import (
    algebraic,
    bessel,
    circular,
    exponential,
    floats,
    hyperbolic,
    logarithm,
    special,
)

Expansion = Callable[..., Value]


@dataclass(frozen=True)
class _SharedResult:
    """One result of a computation that gives several: a function and its slope share the work."""

    together: Callable[[Value], Sequence[Value]]
    place: int

    def __call__(self, x: Value) -> Value:
        return self.together(x)[self.place]


# An expansion may use other primitives of the table.
EXPANSIONS: Mapping[Primitive, Expansion] = {
    floats.scale: floats.scale_in_two_steps,
    ops.rsqrt: algebraic.rsqrt,
    ops.cbrt: algebraic.cbrt,
    ops.hypot: algebraic.hypot,
    ops.fmod: algebraic.fmod,
    ops.remainder: algebraic.remainder,
    ops.ldexp: algebraic.ldexp,
    ops.exponent: algebraic.exponent,
    ops.exp: exponential.exp,
    ops.exp2: exponential.exp2,
    ops.expm1: exponential.expm1,
    ops.log: logarithm.log,
    ops.log2: logarithm.log2,
    ops.log10: logarithm.log10,
    ops.log1p: logarithm.log1p,
    ops.pow_: logarithm.power,
    ops.sin: _SharedResult(circular.sin_cos, 0),
    ops.cos: _SharedResult(circular.sin_cos, 1),
    circular.huge_angle: _SharedResult(circular.reduce_huge, 0),
    circular.huge_turns: _SharedResult(circular.reduce_huge, 1),
    ops.tan: circular.tan,
    ops.asin: circular.asin,
    ops.acos: circular.acos,
    ops.atan: circular.atan,
    ops.atan2: circular.atan2,
    ops.sinh: _SharedResult(hyperbolic.sinh_cosh, 0),
    ops.cosh: _SharedResult(hyperbolic.sinh_cosh, 1),
    ops.tanh: hyperbolic.tanh,
    ops.asinh: hyperbolic.asinh,
    ops.acosh: hyperbolic.acosh,
    ops.atanh: hyperbolic.atanh,
    ops.erf: special.erf,
    ops.erfc: special.erfc,
    ops.gamma: special.gamma,
    ops.lgamma: special.lgamma,
    ops.digamma: special.digamma,
    ops.trigamma: special.trigamma,
    ops.erfinv: special.erfinv,
    ops.erfcinv: special.erfcinv,
    ops.erfcx: special.erfcx,
    ops.zeta: special.zeta,
    ops.besselj: bessel.first_kind,
    ops.bessely: bessel.second_kind,
    ops.besseli: bessel.modified_first_kind,
    ops.besselie: bessel.scaled_first_kind,
    ops.besselke: bessel.scaled_second_kind,
}
# Long and seldom run. Sines and cosines use them only for a back end that keeps them.
RARE = (circular.huge_angle, circular.huge_turns)
_WITH_RARE: Mapping[Primitive, Expansion] = {
    ops.sin: _SharedResult(circular.short_sin_cos, 0),
    ops.cos: _SharedResult(circular.short_sin_cos, 1),
}


def computed_with(primitive: Primitive) -> tuple[Primitive, ...]:
    """Those that come of the same work, itself included."""
    rule = EXPANSIONS[primitive]
    if not isinstance(rule, _SharedResult):
        return (primitive,)
    return tuple(
        other
        for other, its in EXPANSIONS.items()
        if isinstance(its, _SharedResult) and its.together is rule.together
    )


def expand(function: Function, keep: Collection[Primitive] = ()) -> Function:
    """Replace each elementary primitive by basic ones, but for those that a back end will `keep`.

    rsqrt(x)   ->   1 / sqrt(x)
    """
    table = {**EXPANSIONS, **_WITH_RARE} if set(RARE).issubset(keep) else EXPANSIONS
    expander = _PrimitiveExpander({p: rule for p, rule in table.items() if p not in keep})
    return expander.function(function)


class _PrimitiveExpander(Rewriter):
    def __init__(self, table: Mapping[Primitive, Expansion]) -> None:
        super().__init__()
        self.table = table
        self.in_scope: dict[tuple[object, ...], Sequence[Value]] = {}

    def block(self, block: Block) -> Block:
        outer, self.in_scope = self.in_scope, dict(self.in_scope)
        copied = super().block(block)
        self.in_scope = outer
        return copied

    def rewrite(self, op: Op) -> Sequence[Value]:
        if not isinstance(op, Apply) or op.primitive not in self.table:
            return self.copy(op)
        rule, operands = self.table[op.primitive], self.map(op.operands)
        if all(isinstance(operand, Const) for operand in operands):
            return self.copy(op)
        if not isinstance(rule, _SharedResult):
            return self.expanded(lambda: [rule(*operands)])
        key = (rule.together, *operands)
        if key not in self.in_scope:
            self.in_scope[key] = self.expanded(lambda: rule.together(*operands))
        return [self.in_scope[key][rule.place]]

    def expanded(self, write: Callable[[], Sequence[Value]]) -> Sequence[Value]:
        """Emit what `write` does, expanding in turn the primitives that it uses."""
        with collect() as draft:
            results = write()
        self.run(draft)
        return self.map(results)
