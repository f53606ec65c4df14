"""Affine forms: each i64 value as a literal plus multiples of *atoms*, which are not such sums."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from unspool.ir import nodes, ops
from unspool.ir.core import Apply, Const, Function, Op, Primitive, Value, const
from unspool.ir.traverse import walk
from unspool.ir.types import I64

# A longer sum, or one with a larger factor, becomes an atom. This keeps the analysis linear in
# time, and keeps a factor that is not zero from being zero modulo 2**64.
_MOST_TERMS = 8
_LARGEST_FACTOR = 2**24


class Affine:
    """`offset + sum(factor * atom for atom, factor in terms.items())`, with no zero factor."""

    __slots__ = ("offset", "terms")

    def __init__(self, terms: Mapping[Value, int], offset: int = 0) -> None:
        self.terms = terms
        self.offset = offset

    def __repr__(self) -> str:
        return " + ".join([*(f"{k} * {atom}" for atom, k in self.terms.items()), str(self.offset)])

    @property
    def key(self) -> Hashable:
        return frozenset(self.terms.items()), self.offset

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Affine):
            return False
        return self.offset == other.offset and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.key)

    def __add__(self, other: Affine | int) -> Affine:
        return self._plus(other, 1)

    def __sub__(self, other: Affine | int) -> Affine:
        return self._plus(other, -1)

    def __neg__(self) -> Affine:
        return self * -1

    def __mul__(self, scale: int) -> Affine:
        terms = {atom: factor * scale for atom, factor in self.terms.items() if scale}
        return Affine(terms, self.offset * scale)

    def _plus(self, other: Affine | int, sign: int) -> Affine:
        if isinstance(other, int):
            return Affine(self.terms, self.offset + sign * other)
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            terms[atom] = total = terms.get(atom, 0) + sign * factor
            if not total:
                del terms[atom]
        return Affine(terms, self.offset + sign * other.offset)

    def factor(self, atom: Value) -> int:
        return self.terms.get(atom, 0)

    def without(self, atom: Value) -> Affine:
        terms = dict(self.terms)
        terms.pop(atom, None)
        return Affine(terms, self.offset)

    def emit(self) -> Value:
        total: Value = (zero := const(I64, 0))
        for atom, factor in sorted(self.terms.items(), key=lambda term: term[1] < 0):
            term = atom if abs(factor) == 1 else atom * abs(factor)
            total = total - term if factor < 0 else term if total is zero else total + term
        return total + self.offset if self.offset else total


class Affines:
    """The affine form of each value, modulo 2**64. `Ranges.exact` also rules out overflow."""

    def __init__(self, function: Function | None = None) -> None:
        self._forms: dict[Value, Affine] = {}
        for op in walk(function.body.ops if function else ()):
            self.learn(op)

    def __getitem__(self, value: Value) -> Affine:
        if isinstance(value, Const):
            return Affine({}, int(value.value))
        return self._forms.get(value) or Affine({value: 1})

    def learn(self, op: Op) -> None:
        if not isinstance(op, Apply) or op.result.type is not I64:
            return
        if form := self.combine(op.primitive, op.operands):
            self.equate(op.result, form)

    def equate(self, value: Value, form: Affine) -> None:
        self._forms[value] = form

    def combine(self, primitive: Primitive, operands: Sequence[Value]) -> Affine | None:
        """The form of an i64 operation's result, or None if that is an atom."""
        first, last = operands[0], operands[-1]
        if primitive is ops.add:
            form = self[first] + self[last]
        elif primitive is ops.sub:
            form = self[first] - self[last]
        elif primitive is ops.neg:
            form = -self[first]
        elif primitive is ops.mul and isinstance(last, Const):
            form = self[first] * int(last.value)
        elif primitive is ops.mul and isinstance(first, Const):
            form = self[last] * int(first.value)
        else:
            return None
        tame = all(abs(factor) <= _LARGEST_FACTOR for factor in form.terms.values())
        return (
            form if tame and len(form.terms) <= _MOST_TERMS and abs(form.offset) < 2**62 else None
        )


def before_wrapping(
    index: Value, definitions: Mapping[Value, Op], modulo: bool = True
) -> tuple[Value, Value | None]:
    """An index as it was written, and the length at which it wraps round, if it does.

    A negative index wraps once. With `modulo`, `i % n` counts too, which may wrap many times.
    """
    period = None
    while op := definitions.get(index):
        primitive = op.primitive if isinstance(op, Apply) else None
        wraps = isinstance(op, nodes.Index) or primitive is ops.wrap
        if not (wraps or (modulo and primitive is ops.mod)) or period not in (None, op.operands[1]):
            break
        index, period = op.operands
    return index, period
