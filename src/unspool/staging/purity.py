"""Functionalisation: a function that works on copies of the arrays that it would write."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from unspool.analysis.aliases import Aliases
from unspool.analysis.effects import written_parameters
from unspool.ir import build
from unspool.ir.core import Function, Value
from unspool.ir.traverse import Rewriter


def without_effects(function: Function, outputs: Sequence[Value]) -> Function:
    """Gives `outputs`, which are its yields or parameters, each in dense memory of its own."""
    aliases = Aliases(function)
    params = function.body.params
    written = {params[place] for place in written_parameters(function)}

    def body(*fresh: Value) -> list[Value]:
        copier = Rewriter()
        pairs = zip(params, fresh, strict=True)
        own = [
            build.retype(build.dense_copy(new), new.array) if old in written else new
            for old, new in pairs
        ]
        copier.inline(function.body, own)
        taken, results = set(params) - written, []
        for output in outputs:
            roots = aliases.roots(output) if output.is_array else frozenset()
            shared = roots & taken or (output.is_array and output.array.strided)
            results.append(build.dense_copy(copier[output]) if shared else copier[output])
            taken |= roots
        return results

    return replace(function, body=build.block(build.fresh(params), body))
