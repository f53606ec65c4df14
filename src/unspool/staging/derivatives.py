"""A function under a `Derive`.

f(x, a) { ...; yield y }   ->   f(x, a, c) { y, g = derive[reverse] x, c (x) { ...; yield y } }

The operations of `f` are not copied. So `f` may use values from outside itself, as it does when
the front end differentiates a call.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from unspool.ir import build, nodes
from unspool.ir.core import Block, Function, Value, const, emit
from unspool.ir.derivative_types import derivative_types, seed_types
from unspool.ir.nodes import Mode
from unspool.ir.types import holds_floats

Positions = tuple[int, ...]

USUAL_BATCH = 8  # The seeds that one run of a derivative carries, for a Jacobian.


def differentiated(
    function: Function,
    mode: Mode,
    wrt: Positions,
    of: Positions = (),
    *,
    unit: bool = False,
    quiet: bool = False,
) -> Function:
    """Takes the seeds after its own parameters, and gives the derivatives after its own results.

    If `unit`, the one seed is 1 and is not a parameter.
    """
    old = function.body
    block = Block(tuple(old.params[place] for place in wrt), old.ops, old.yields)
    params = [param.fresh() if place in wrt else param for place, param in enumerate(old.params)]
    types = seed_types(mode, block, of)

    def body(*given: Value) -> Sequence[Value]:
        seeds = map(_one, map(old.yields.__getitem__, of)) if unit else given[len(params) :]
        operands = (*(given[place] for place in wrt), *seeds)
        derivatives = map(Value, derivative_types(mode, block, of))
        results = (*build.fresh(old.yields), *derivatives)
        op = nodes.Derive(
            mode=mode, of=of, quiet=quiet, operands=operands, blocks=(block,), results=results
        )
        return emit(op).results

    seeds = [] if unit else [Value(type, "seed") for type in types]
    return replace(function, body=build.block([*params, *seeds], body))


def _one(like: Value) -> Value:
    if not like.is_array:
        return const(like.scalar, 1)
    array = build.alloc(like.array.element, ())
    build.store(array, (), 1)
    return array


def last(function: Function, count: int) -> Function:
    """Gives only the last `count` results."""
    yields = function.body.yields
    return replace(function, body=replace(function.body, yields=yields[len(yields) - count :]))


def even_width(count: int, widest: int) -> int:
    """The narrowest batch that covers `count` seeds in as few runs as the `widest` does."""
    runs = max(-(-count // widest), 1)
    return max(-(-count // runs), 1)


def float_places(values: Sequence[Value]) -> Positions:
    return tuple(place for place, value in enumerate(values) if holds_floats(value.type))
