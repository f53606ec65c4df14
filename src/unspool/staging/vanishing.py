"""The warning for a derivative that is zero, or lacks a part, because an input is only compared."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from unspool.analysis.decisions import Decisions
from unspool.errors import warn
from unspool.ir import nodes
from unspool.ir.core import Function, Op, Value
from unspool.ir.traverse import walk_module
from unspool.ir.types import holds_floats

_HINT = (
    "give a search a `custom_gradient`, or follow it with one Newton step; make a threshold smooth;"
    " if 0 is meant, compare `stop_gradient` of the value"
)


class _Finding(NamedTuple):
    subject: str
    name: str
    outcome: str
    comparison: Op


def warn_of_vanishing_derivatives(function: Function) -> None:
    derivatives = (op for op in walk_module(function.body.ops) if isinstance(op, nodes.Derive))
    # An outer derivative may find the search of an inner one again.
    findings = {
        (found.name, found.comparison): found for op in derivatives for found in _examine(op)
    }
    for subject, name, outcome, comparison in findings.values():
        name = f"`{name}`" if name else "an argument"
        reason = f"{subject} depends on {name} only through comparisons, such as this one"
        warn(f"{reason}, so {outcome}", comparison.location, _HINT)


def _examine(op: nodes.Derive) -> Iterator[_Finding]:
    """A field that is a cutoff or a tolerance is ordinary, so only a search counts against one."""
    yields = [op.body.yields[place] for place in op.of] or op.body.yields
    decisions = Decisions(op.body, [value for value in yields if holds_floats(value.type)])
    arguments: dict[str, list[Value]] = defaultdict(list)
    for leaf in op.body.params:
        arguments[re.split(r"[.\[]", leaf.name)[0]].append(leaf)
    for name, leaves in arguments.items():
        idle = [leaf for leaf in leaves if leaf not in decisions.computing]
        for leaf in idle:
            found = decisions.comparisons_of([leaf])
            searches = (comparison for comparison in found if decisions.is_search(comparison))
            culprit = next(searches, found[0] if found and idle == leaves else None)
            if culprit is not None and not decisions.results_are_whole:
                yield _Finding("the result", leaf.name, "its derivative is 0", culprit)
                break
        else:
            if idle != leaves and (culprit := next(decisions.blind_searches(leaves), None)):
                yield _Finding(
                    "each step of this search", name, "the derivative leaves it out", culprit
                )
