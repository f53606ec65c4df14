"""Linear constraints on integers: Fourier-Motzkin elimination, with a search through the choices.

Every answer errs towards "there may be a solution", also when the work allowed runs out.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import TypeAlias

from unspool.analysis.affine import Affine
from unspool.analysis.ranges import tighten
from unspool.ir.core import Value

_MOST_ROWS = 200  # Of a system during elimination. Others are dropped, which only weakens it.


class Zero:
    def __init__(self, form: Affine) -> None:
        self.form = form


class AllOf:
    def __init__(self, *parts: Formula) -> None:
        self.parts = parts


class AnyOf:
    def __init__(self, *parts: Formula) -> None:
        self.parts = parts


Formula: TypeAlias = Affine | Zero | AllOf | AnyOf  # A bare form says that it is not negative.
System: TypeAlias = tuple[Affine, ...]  # Forms of which none is negative.


def atoms_of(formula: Formula) -> Iterator[Value]:
    if isinstance(formula, AllOf | AnyOf):
        for part in formula.parts:
            yield from atoms_of(part)
    else:
        yield from (formula.form if isinstance(formula, Zero) else formula).terms


class Solver:
    """`steps` bounds the eliminations of all questions together."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def may_hold(self, formula: Formula) -> bool:
        return next(self.cases(formula, ()), None) is not None

    def cases(self, formula: Formula, kept: Container[Value]) -> Iterator[System]:
        """Systems in the `kept` atoms alone. If the formula has a solution, one of them holds."""
        return self._search([], [formula], kept, [])

    def _search(
        self,
        known: list[Affine | Zero],
        pending: list[Formula],
        kept: Container[Value],
        found: list[System],
    ) -> Iterator[System]:
        known, choices = list(known), []
        for formula in pending:
            if isinstance(formula, AllOf):
                pending += formula.parts
            elif isinstance(formula, AnyOf):
                choices.append(formula)
            else:
                known.append(formula)
        self.steps -= 1
        if _project(known, ()) is None:
            return
        is_last = not choices or self.steps < 0
        if is_last or found:
            system = _project(known, kept)
            if system is None or any(set(earlier).issubset(system) for earlier in found):
                return
            if is_last:
                found.append(system)
                yield system
                return
        first = min(choices, key=lambda choice: len(choice.parts))
        choices.remove(first)
        for option in first.parts:
            yield from self._search(known, [option, *choices], kept, found)


def _project(known: Sequence[Affine | Zero], kept: Container[Value]) -> System | None:
    """Eliminate the atoms that are not kept. None if there is certainly no solution."""
    rows = [row for row in known if isinstance(row, Affine)]
    equations = [row.form for row in known if isinstance(row, Zero)]
    while equations:
        equation = equations.pop()
        common = math.gcd(*equation.terms.values())
        if math.gcd(common, equation.offset) != common:
            return None
        equation = tighten(equation)
        atom = next((a for a, k in equation.terms.items() if abs(k) == 1 and a not in kept), None)
        if atom is None:
            rows += (equation, -equation)
            continue
        unit = equation * equation.terms[atom]
        for forms in (rows, equations):
            forms[:] = [f - unit * f.terms[atom] if atom in f.terms else f for f in forms]
    while (system := _strongest(rows)) is not None:
        signs = Counter((a, k > 0) for row in system for a, k in row.terms.items() if a not in kept)
        if not signs:
            return system
        atom = min((a for a, _ in signs), key=lambda a: signs[a, True] * signs[a, False])
        lower = [row for row in system if row.factor(atom) > 0]
        upper = [row for row in system if row.factor(atom) < 0]
        rows = [row for row in system if atom not in row.terms]
        rows += [a * -b.terms[atom] + b * a.terms[atom] for a in lower for b in upper]
        del rows[_MOST_ROWS:]
    return None


def _strongest(rows: Sequence[Affine]) -> System | None:
    """Of rows that differ only in their literals, the least. None if one is a negative literal."""
    best: dict[frozenset[tuple[Value, int]], Affine] = {}
    for row in map(tighten, rows):
        if not row.terms and row.offset < 0:
            return None
        key = frozenset(row.terms.items())
        if row.terms and (key not in best or row.offset < best[key].offset):
            best[key] = row
    return tuple(best.values())
