"""Removing calls, so that no later pass, derivative or back end meets one.

graph          the call graph, whose components are taken callees first
callbacks      the calls of CPython, which stay, and get tickets for replays
inline         what becomes of most calls
sharing        which calls would multiply too much code; `reroll` and `templates` make them a loop
recursion      a component that calls itself becomes a loop with a stack:
  accumulators   the float32 sums that its calls pass along
  fat_pointers   what its calls pass in place of arrays
  segments       its control-flow graph, and what is live across a call
  frames         how that is saved
  machine        the graph as one loop with a program counter
"""

from __future__ import annotations

from dataclasses import replace

from unspool.ir import nodes
from unspool.ir.core import Block, Function, Op
from unspool.ir.traverse import edited
from unspool.passes.calls.accumulators import restart_sums
from unspool.passes.calls.graph import components, is_recursive
from unspool.passes.calls.inline import Inliner
from unspool.passes.calls.recursion import as_loop
from unspool.passes.calls.sharing import Sharing


def remove_calls(function: Function, share: bool = True) -> Function:
    """The same program without `Call`. Unless `share`, each call has its own copy of its callee."""
    groups = components(function.body)
    if not groups:
        return function
    if recursive := {callee for group in groups if is_recursive(group) for callee in group}:
        function = restart_sums(function, recursive)
        groups = components(function.body)
    notes = list(function.notes)
    sharing = Sharing(function.body, groups, notes)
    ready: dict[nodes.Callee, nodes.Callee] = {}  # What replaces each: it does not recurse.
    recursions: dict[nodes.Callee, dict[nodes.Callee, Block]] = {}

    def redirect(op: Op) -> list[Op] | None:
        if not isinstance(op, nodes.Call):
            return None
        if op.callee in recursions and op.callee not in ready:
            ready[op.callee] = as_loop(op.callee, recursions[op.callee], notes)
            sharing.measure(ready[op.callee], op.callee)
        return [replace(op, callee=ready.get(op.callee, op.callee))]

    def prepared(owner: nodes.Callee | None) -> Block:
        body = (owner or function).body
        body = replace(body, ops=edited(body.ops, redirect))
        return sharing.share(body, owner) if share else body

    for group in groups:
        if is_recursive(group):
            bodies = {callee: Inliner(group).block(prepared(callee)) for callee in group}
            recursions.update(dict.fromkeys(group, bodies))
        else:
            (callee,) = group
            ready[callee] = nodes.Callee(callee.name)
            ready[callee].body = prepared(callee)
            sharing.measure(ready[callee], callee)
    body = Inliner().block(prepared(None))
    return replace(function, body=body, notes=tuple(dict.fromkeys(notes)))
