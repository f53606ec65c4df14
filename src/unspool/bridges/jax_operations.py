"""Operations as a primitive of JAX. Each derivative is an operation again.

JAX gets reverse mode by transposing forward mode: a pushforward's transpose is the pullback.
`jax.custom_jvp` would not do: it is lost inside a `scan` that has been differentiated once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive, no_effects
from jax.interpreters import ad, batching, mlir

from unspool.bridges import xla
from unspool.bridges.operations import Operation
from unspool.bridges.shapes import Shape
from unspool.staging.derivatives import Positions


@dataclass(frozen=True, eq=False)
class _BoundOperation:
    operation: Operation
    shapes: Sequence[Shape]  # Of the outputs.
    constants: Sequence[xla.Constant | None]  # For each input. The others are the operands.
    tangent_of: tuple[Operation, Positions] | None  # If it is that operation's pushforward.

    def inputs(self, operands: Sequence[Any]) -> list[Any]:
        remaining = iter(operands)
        return [constant or next(remaining) for constant in self.constants]

    def operands(self, inputs: Sequence[Any]) -> list[Any]:
        return [v for v, constant in zip(inputs, self.constants, strict=True) if constant is None]


def apply(
    operation: Operation,
    shapes: Sequence[Shape],
    inputs: Sequence[Any],
    tangent_of: tuple[Operation, Positions] | None = None,
) -> Sequence[jax.Array]:
    constants = [value if isinstance(value, xla.Constant) else None for value in inputs]
    call = _BoundOperation(operation, shapes, constants, tangent_of)
    outputs: Sequence[jax.Array] = _primitive.bind(*call.operands(inputs), call=call)
    return outputs


def _run(*operands: Any, call: _BoundOperation) -> list[jax.Array]:
    arrays = [jax.numpy.asarray(operand) for operand in operands]  # Some are plain numbers.
    return xla.call(call.operation, call.inputs(arrays), call.shapes)


def _types(*operands: Any, call: _BoundOperation) -> tuple[Any, Any]:
    """Tracing the call compiles it, which a pushforward that is only transposed never needs."""
    prints = call.operation.stage.prints
    effects = jax.make_jaxpr(partial(_run, call=call))(*operands).effects if prints else no_effects
    outputs = xla.outputs_of(call.operation, call.shapes)
    return [jax.core.ShapedArray(output.shape, output.dtype) for output in outputs], effects


def _forward(operands: Any, tangents: Any, *, call: _BoundOperation) -> tuple[Any, Any]:
    operation, outputs = call.operation, _primitive.bind(*operands, call=call)
    moving = enumerate(call.inputs(tangents))
    seeds = {k: t for k, t in moving if not isinstance(t, ad.Zero | xla.Constant) and _is_float(t)}
    found: dict[int, Any] = {}
    if (wrt := tuple(seeds)) and (of := operation.float_outputs):
        inputs, shapes = [*call.inputs(operands), *seeds.values()], [call.shapes[k] for k in of]
        made = apply(operation.pushforward(wrt), shapes, inputs, (operation, wrt))
        found = dict(zip(of, made, strict=True))
    zeros = (ad.Zero(jax.typeof(output).to_tangent_aval()) for output in outputs)
    return outputs, [found.get(k, zero) for k, zero in enumerate(zeros)]


def _is_float(value: Any) -> bool:
    return bool(jax.typeof(value).dtype.kind == "f")


def _transposed(cotangents: Sequence[Any], *operands: Any, call: _BoundOperation) -> list[Any]:
    if call.tangent_of is None:
        raise TypeError("JAX cannot know that this function is linear\nhint: use `jax.vjp`")
    operation, seeded = call.tangent_of
    inputs, seeds = call.inputs(operands)[: -len(seeded)], operands[-len(seeded) :]
    pairs = zip(operation.float_outputs, cotangents, strict=True)
    given = {k: cotangent for k, cotangent in pairs if not isinstance(cotangent, ad.Zero)}
    asked = {k: s.aval for k, s in zip(seeded, seeds, strict=True) if ad.is_undefined_primal(s)}
    gradients: dict[int, Any] = {}
    if given and asked:
        pullback = operation.pullback(tuple(asked), tuple(given))
        found = apply(pullback, [t.shape for t in asked.values()], [*inputs, *given.values()])
        gradients = {k: g.astype(asked[k].dtype) for k, g in zip(asked, found, strict=True)}
    return [None] * (len(operands) - len(seeded)) + list(map(gradients.get, seeded))


def _batched(operands: Any, axes: Any, *, call: _BoundOperation) -> tuple[Any, list[int]]:
    pairs = enumerate(zip(operands, axes, strict=True))
    batches = {k: jax.numpy.moveaxis(v, axis, 0) for k, (v, axis) in pairs if axis is not None}

    def member(own: dict[int, Any]) -> Any:
        return _primitive.bind(*(own.get(k, v) for k, v in enumerate(operands)), call=call)

    size, first = len(next(iter(batches.values()))), [0] * len(call.shapes)
    operands = [batches.get(k, v) for k, v in enumerate(operands)]
    shapes = [jax.numpy.shape(v)[k in batches :] for k, v in enumerate(operands)]
    if call.operation.runs_better_in_turn(size, shapes):
        return jax.lax.map(member, batches), first
    marks = call.inputs([k in batches for k in range(len(operands))])
    over = tuple(place for place, mark in enumerate(marks) if mark is True)
    return _apply_batched(call, over, size, operands), first


def _apply_batched(
    call: _BoundOperation, over: Positions, size: int, operands: Sequence[Any]
) -> Any:
    inputs, shapes = call.inputs(operands), [(size, *shape) for shape in call.shapes]
    if call.tangent_of is None:
        return apply(call.operation.batched(over), shapes, inputs)
    # It has to stay a pushforward, for its transpose to be known: that of the batched operation.
    operation, seeded = call.tangent_of
    count = len(inputs) - len(seeded)
    wanted = {*over, *seeded, *range(count, len(inputs))}
    for place in wanted.difference(over):
        inputs[place] = jax.numpy.broadcast_to(
            inputs[place], (size, *jax.numpy.shape(inputs[place]))
        )
    whole = operation.batched(tuple(sorted(place for place in wanted if place < count)))
    return apply(whole.pushforward(seeded), shapes, inputs, (whole, seeded))


_primitive = Primitive("unspool")
_primitive.multiple_results = True
_primitive.def_impl(_run)
_primitive.def_effectful_abstract_eval(_types)
mlir.register_lowering(_primitive, mlir.lower_fun(_run))
ad.primitive_jvps[_primitive] = _forward
ad.primitive_transposes[_primitive] = _transposed
batching.primitive_batchers[_primitive] = _batched
