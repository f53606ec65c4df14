"""The warning for a derivative that is zero because its input is only compared."""

from __future__ import annotations

import re
from collections import defaultdict

from unspool.analysis.decisions import Decisions
from unspool.errors import warn
from unspool.ir import nodes
from unspool.ir.core import Function, Value
from unspool.ir.traverse import walk_module
from unspool.ir.types import holds_floats

_HINT = (
    "give a search a `custom_gradient`, or follow it with one Newton step; make a threshold smooth;"
    " if 0 is meant, compare `stop_gradient` of the value"
)


def warn_of_vanishing_derivatives(function: Function) -> None:
    for op in walk_module(function.body.ops):
        if isinstance(op, nodes.Derive):
            _examine(op)


def _examine(op: nodes.Derive) -> None:
    """A field that is a cutoff or a tolerance is ordinary, so only a search counts against one."""
    yields = [op.body.yields[place] for place in op.of] or op.body.yields
    decisions = Decisions(op.body, [value for value in yields if holds_floats(value.type)])
    arguments: dict[str, list[Value]] = defaultdict(list)
    for leaf in op.body.params:
        arguments[re.split(r"[.\[]", leaf.name)[0]].append(leaf)
    for leaves in arguments.values():
        idle = [leaf for leaf in leaves if leaf not in decisions.computing]
        for leaf in idle:
            found = decisions.comparisons_of([leaf])
            searches = (comparison for comparison in found if decisions.is_search(comparison))
            culprit = next(searches, found[0] if found and idle == leaves else None)
            if culprit is not None and not decisions.results_are_whole:
                name = f"`{leaf.name}`" if leaf.name else "an argument"
                reason = f"the result depends on {name} only through comparisons, such as this one"
                warn(f"{reason}, so its derivative is 0", culprit.location, _HINT)
                break
