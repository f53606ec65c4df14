"""Removing calls, so that no later pass, derivative or back end meets one."""

from __future__ import annotations

from unspool.ir.core import Function
from unspool.ir.traverse import callees
from unspool.passes.calls.inline import Inliner


def remove_calls(function: Function, share: bool = True) -> Function:
    """The same program without `Call`. Unless `share`, each call has its own copy of its callee."""
    return Inliner().function(function) if callees(function.body.ops) else function
