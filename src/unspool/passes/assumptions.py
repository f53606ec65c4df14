"""Replacing the bounds checks inside loops by a test of the arguments."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from unspool.analysis.affine import Affine
from unspool.analysis.lengths import Axis, Lengths
from unspool.analysis.ranges import Interval, Ranges
from unspool.errors import WrongAssumption
from unspool.ir import build, nodes, ops
from unspool.ir.core import Apply, Const, Function, Op, Value, at, collect
from unspool.ir.traverse import Rewriter, walk
from unspool.ir.types import I64
from unspool.passes.editing import noted

_FAILURE = nodes.Failure(WrongAssumption, "the arguments do not suit the optimistic variant")
_MODERATE = Interval(-(2**40), 2**40)  # Sums of such integers do not wrap round.


def assume_indices_in_range(function: Function) -> Function:
    """Begin with checks that raise `WrongAssumption`, chosen so that they imply other checks.

    parallel(len(x)) i:                  check(len(y) >= len(x) + 1)
        y[index(i + 1, len(y))]    ->    parallel(len(x)) i: y[index(i + 1, len(y))]

    This pass only guesses, and a bad guess costs only time. It is `simplify` that then removes
    each index check which it can prove.
    """
    guesser = _Guesser(function)
    for _ in guesser.walk(function):
        pass
    if not guesser.covered:
        return function
    with at(None), collect() as emitted:
        guesser.emit_checks()
    body = replace(function.body, ops=(*emitted, *function.body.ops))
    text = "indices are checked once, before the function starts"
    return noted(replace(function, body=body), [(op.location, text) for op in guesser.covered])


class _Guesser(Ranges):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.params = function.body.params
        self.lengths = Lengths(function)
        loops = [op for op in function.body.ops for op in _outermost_loops(op)]
        self.repeated = set(walk(loops))
        self.carried = {
            value
            for loop in self.repeated
            if isinstance(loop, nodes.Loop)
            for value in loop.body.params + loop.results
        }
        self.early: dict[Value, Op | None] = dict.fromkeys(self.params)  # Known from the start.
        self.measured: dict[Axis, Value] = {}
        self.least_offsets: dict[
            Affine, int
        ] = {}  # The premises, by their part that is not literal.
        self.equal_lengths: dict[tuple[Value, Value], None] = {}
        self.covered: list[nodes.Index] = []
        for param in self.params:
            if param.type is I64:
                self.narrow(param, _MODERATE)

    def newest(self, form: Affine) -> Value:
        late = {atom: factor for atom, factor in form.terms.items() if atom not in self.early}
        return super().newest(Affine(late) if late else form)

    def is_early(self, values: Iterable[Value]) -> bool:
        return all(value in self.early or isinstance(value, Const) for value in values)

    def learn(self, op: Op) -> None:
        if isinstance(op, Apply | nodes.Dim) and self.is_early(op.operands):
            self.early[op.result] = op
        super().learn(op)
        if isinstance(op, nodes.Dim):
            axis = Axis(op.operands[0], op.axis)
            self.measured.setdefault(axis, op.result)
            if axis.array in self.carried:
                self.guess_one_length(op.result, axis)

    def guess_one_length(self, length: Value, axis: Axis) -> None:
        """Buffers that take turns in a loop very likely have one shape."""
        origins = self.lengths.origins(axis)
        values = [self.measured.get(o, length) if isinstance(o, Axis) else o for o in origins]
        if values and all(value in self.early for value in values):
            self.equal_lengths.update({(values[0], other): None for other in values[1:]})
            self.forms.equate(length, self.forms[values[0]])

    def learn_index(self, op: nodes.Index) -> None:
        """Unlike the real check this teaches nothing, or one array would set another's length."""
        if op not in self.repeated:
            return
        position, length = map(self.exact, op.operands)
        above = self.premises(length - position - 1, lambda goal: self.is_early(goal.terms))
        natural = self.premises(position, self.is_plausible)
        below = natural
        if natural is None:
            below = self.premises(position + length, self.is_plausible)
        if above is None or below is None:
            return
        self.covered.append(op)
        for premise in above + below:
            varying = Affine(premise.terms)
            least = self.least_offsets.get(varying, premise.offset)
            self.least_offsets[varying] = min(least, premise.offset)
        if natural is not None:
            self.forms.equate(op.result, position)

    def is_plausible(self, goal: Affine) -> bool:
        """`-radius >= 0` would mean that the user counts on negative indices."""
        return self.is_early(goal.terms) and max(goal.terms.values()) > 0

    def computed_from(self, values: Iterable[Value]) -> set[Value]:
        found, pending = set(), list(values)
        while pending:
            if (value := pending.pop()) not in found:
                found.add(value)
                op = self.producers.get(value) or self.early.get(value)
                pending += op.operands if op else ()
        return found

    def emit_checks(self) -> None:
        loops = (op for op in self.repeated if isinstance(op, nodes.Repeat))
        limits = [
            limit
            for loop in loops
            for limit in (loop.extents if isinstance(loop, nodes.Parallel) else loop.operands[:1])
        ]
        involved = self.computed_from([*limits, *(op.operands[0] for op in self.covered)])
        for param in self.params:
            if param.type is I64 and param in involved:
                build.check((param >= _MODERATE.low) & (param <= _MODERATE.high), _FAILURE)
        atoms = [atom for form in self.least_offsets for atom in form.terms]
        needed = self.computed_from([*atoms, *(n for pair in self.equal_lengths for n in pair)])
        copies = Rewriter()
        copies.run(op for value, op in self.early.items() if op and value in needed)
        for pair in self.equal_lengths:
            build.check(ops.eq(*copies.map(pair)), _FAILURE)
        for form, offset in self.least_offsets.items():
            total = Affine({copies[atom]: factor for atom, factor in form.terms.items()}).emit()
            build.check(total >= -offset, _FAILURE)


def _outermost_loops(op: Op) -> Iterator[Op]:
    if isinstance(op, nodes.Repeat):
        yield op
    else:
        yield from (loop for b in op.blocks for inner in b.ops for loop in _outermost_loops(inner))
