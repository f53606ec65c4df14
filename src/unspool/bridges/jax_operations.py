"""Operations as a primitive of JAX. Each derivative is an operation again.

JAX gets reverse mode by transposing forward mode: a pushforward's transpose is the pullback.
`jax.custom_jvp` would not do: it is lost inside a `scan` that has been differentiated once.
What the forward pass keeps reaches the transpose as further operands of the pushforward.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.interpreters.ad import primitive_linearizations
from jax.extend.core import Primitive, no_effects
from jax.interpreters import ad, batching, mlir

from unspool.bridges import xla
from unspool.bridges.operations import Operation
from unspool.bridges.reservations import SMALL_BYTES
from unspool.bridges.shapes import Shape, estimated_work
from unspool.bridges.tickets import NO_TICKET, Task, Ticketed
from unspool.bridges.two_passes import TwoPasses, two_passes
from unspool.ir.types import element_of
from unspool.staging.derivatives import Positions

# Operations. A ticket takes both passes through Python, which costs about as much as these.
_WORK_WORTH_A_TICKET = 200_000


@dataclass(frozen=True, eq=False)
class _BoundOperation:
    """Its operands are the inputs that are not constants, and then what has been kept."""

    operation: Operation
    shapes: Sequence[Shape]  # Of the operation's outputs.
    constants: Sequence[xla.Constant | None]  # For each input.
    tangent_of: tuple[Operation, Positions] | None  # If it is that operation's pushforward.
    # With these it gives or takes a ticket. Without, what has been kept is gradients.
    passes: TwoPasses | None

    def __repr__(self) -> str:
        return self.operation.name

    @property
    def gives_ticket(self) -> bool:
        return self.passes is not None and self.passes.operation is self.operation

    @property
    def task(self) -> tuple[Task, list[Shape]]:
        task = self.operation if self.passes is None else Ticketed(self.passes, self.operation)
        return task, [*self.shapes, *[()] * self.gives_ticket]

    def inputs(self, operands: Sequence[Any]) -> list[Any]:
        remaining = iter(operands)
        return [constant or next(remaining) for constant in self.constants]

    def kept(self, operands: Sequence[Any]) -> Sequence[Any]:
        return operands[self.constants.count(None) :]


def apply(
    operation: Operation,
    shapes: Sequence[Shape],
    inputs: Sequence[Any],
    tangent_of: tuple[Operation, Positions] | None = None,
    passes: TwoPasses | None = None,
    kept: Sequence[Any] = (),
) -> Sequence[jax.Array]:
    constants = [value if isinstance(value, xla.Constant) else None for value in inputs]
    operands = [value for value in inputs if not isinstance(value, xla.Constant)]
    call = _BoundOperation(operation, shapes, constants, tangent_of, passes)
    outputs: Sequence[jax.Array] = _primitive.bind(*operands, *kept, call=call)
    return outputs


def known_number(value: Any) -> Any:
    value = value.array if isinstance(value, xla.Constant) else value
    return None if isinstance(value, jax.core.Tracer) else np.asarray(value).item()


def _run_now(*operands: Any, call: _BoundOperation) -> list[jax.Array]:
    """JAX computes where its committed arrays are, and otherwise on its default device."""
    placed = [v for v in operands if isinstance(v, jax.Array) and v.committed]
    if not placed and jax.default_backend() != "cpu":
        placed = [jnp.zeros(())]
    on_gpu = placed and next(iter(placed[0].devices())).platform == "gpu"
    return _run(*operands, call=call, platform="cuda" if on_gpu else "cpu")


def _run(*operands: Any, call: _BoundOperation, platform: str = "cpu") -> list[jax.Array]:
    arrays = [jnp.asarray(operand) for operand in operands]  # Some are plain numbers.
    task, shapes = call.task
    inputs = [*call.inputs(arrays), *call.kept(arrays)][: len(task.inputs)]
    with jax.named_scope(call.operation.name):
        return xla.call(task, inputs, shapes, platform)


def _types(*operands: Any, call: _BoundOperation) -> tuple[Any, Any]:
    """Tracing the call compiles it, which a pushforward that is only transposed never needs."""
    prints = call.operation.stage.prints
    effects = jax.make_jaxpr(partial(_run, call=call))(*operands).effects if prints else no_effects
    outputs = xla.outputs_of(*call.task)
    return [jax.core.ShapedArray(output.shape, output.dtype) for output in outputs], effects


def _linearized(
    is_reverse: bool, moving: Sequence[bool], *operands: Any, call: _BoundOperation
) -> tuple[Any, list[bool], Any, Callable[..., Any]]:
    """The outputs, which have tangents, the residuals, and a function from those to tangents."""
    operation, of = call.operation, call.operation.float_outputs
    marks = call.inputs([m and _is_float(v) for m, v in zip(moving, operands, strict=True)])
    wrt = tuple(place for place, mark in enumerate(marks) if mark is True and of)
    outputs, passes, kept = _forward_pass(call, operands, wrt if is_reverse else ())
    zeros = [ad.Zero(jax.typeof(output).to_tangent_aval()) for output in outputs]

    def pushed(residuals: Any, *tangents: Any) -> list[Any]:
        if not wrt:
            return zeros
        seeds = call.inputs(tangents)
        inputs = [*call.inputs(residuals[0]), *(seeds[place] for place in wrt)]
        shapes, tangent_of = [call.shapes[k] for k in of], (operation, wrt)
        made = apply(operation.pushforward(wrt), shapes, inputs, tangent_of, passes, residuals[1])
        found = dict(zip(of, made, strict=True))
        return [found.get(k, zero) for k, zero in enumerate(zeros)]

    moved = [bool(wrt) and place in of for place in range(len(outputs))]
    return outputs, moved, (operands, kept), pushed


def _linearization(*operands: Any, call: _BoundOperation) -> tuple[Any, ...]:
    """From 0.11.1, JAX's rules have a second, structured kind of residual. This one has none."""
    outputs, moved, residuals, pushed = _linearized(*operands, call=call)
    if jax.__version_info__ < (0, 11, 1):
        return outputs, moved, residuals, pushed
    return outputs, moved, residuals, None, lambda kept, _, *tangents: pushed(kept, *tangents)


def _forward_pass(
    call: _BoundOperation, operands: Sequence[Any], wrt: Positions
) -> tuple[Sequence[Any], TwoPasses | None, Sequence[Any]]:
    """The outputs of `call`, and what to keep. A backward pass is coming for `wrt`."""
    operation, inputs, count = call.operation, call.inputs(operands), len(call.shapes)
    if call.passes is not None:
        outputs = _primitive.bind(*operands, call=call)
        if not operation.stage.calls_back:
            return outputs, None, []
        return outputs, call.passes, [*outputs[count:], *call.kept(operands)]
    moving = [jax.typeof(inputs[place]) for place in wrt]
    # A `scan` stacks residuals, so a large gradient goes by ticket, within the budget.
    if wrt and operation.is_loss and sum(v.size * v.dtype.itemsize for v in moving) <= SMALL_BYTES:
        shapes = [*call.shapes, *(value.shape for value in moving)]
        found = apply(operation.with_gradient(wrt), shapes, inputs)
        return found[:count], None, found[count:]
    passes = two_passes(operation, wrt)
    if passes is not None and (operation.stage.calls_back or _is_long(operation, inputs)):
        *outputs, ticket = _primitive.bind(*operands, call=replace(call, passes=passes))
        return outputs, passes, [ticket]
    return _primitive.bind(*operands, call=call), None, []


def _is_long(operation: Operation, inputs: Sequence[Any]) -> bool:
    known = operation.known(inputs, known_number)
    return estimated_work(operation.stage.function, known) >= _WORK_WORTH_A_TICKET


def _forward(operands: Any, tangents: Any, *, call: _BoundOperation) -> tuple[Any, Any]:
    moving = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    outputs, _, residuals, pushed = _linearized(False, moving, *operands, call=call)
    return outputs, pushed(residuals, *tangents)


def _is_float(value: Any) -> bool:
    return bool(jax.typeof(value).dtype.kind == "f")


def _transposed(cotangents: Sequence[Any], *operands: Any, call: _BoundOperation) -> list[Any]:
    if call.tangent_of is None:
        raise TypeError("JAX cannot know that this function is linear\nhint: use `jax.vjp`")
    (operation, seeded), kept, passes = call.tangent_of, call.kept(operands), call.passes
    everything = call.inputs(operands)
    inputs, seeds = everything[: -len(seeded)], everything[-len(seeded) :]
    pairs = dict(zip(operation.float_outputs, cotangents, strict=True))
    given = {k: cotangent for k, cotangent in pairs.items() if not isinstance(cotangent, ad.Zero)}
    asked = {k: s.aval for k, s in zip(seeded, seeds, strict=True) if ad.is_undefined_primal(s)}
    gradients: dict[int, Any] = {}
    if given and asked:
        if kept and operation.is_loss:
            whole = kept if passes is None else _fetched(passes, inputs, kept)
            known = dict(zip(seeded, whole, strict=True))
            found: Sequence[Any] = [_scaled(known[k], cotangents[0]) for k in asked]
        else:
            if passes and passes.operation is operation and passes.wrt == tuple(asked):
                given = {k: ad.instantiate_zeros(cotangent) for k, cotangent in pairs.items()}
            pullback = operation.pullback(tuple(asked), tuple(given))
            shapes = [type.shape for type in asked.values()]
            found = apply(pullback, shapes, [*inputs, *given.values()], None, passes, kept)
        gradients = {k: g.astype(asked[k].dtype) for k, g in zip(asked, found, strict=True)}
    before = len(operands) - len(seeded) - len(kept)
    return [None] * before + list(map(gradients.get, seeded)) + [None] * len(kept)


def _fetched(passes: TwoPasses, inputs: Sequence[Any], ticket: Sequence[Any]) -> Sequence[Any]:
    """The gradients of a loss."""
    pullback, shapes = passes.pullback, [jnp.shape(inputs[place]) for place in passes.wrt]
    assert pullback is not None
    one = xla.Constant(np.ones((), element_of(pullback.inputs[-1]).dtype))
    return apply(pullback, shapes, [*inputs, one], None, passes, ticket)


@jax.jit
def _scaled(gradient: jax.Array, cotangent: jax.Array) -> jax.Array:
    """A cotangent of zero wins over a gradient that is not finite, as it does in compiled code."""
    return cotangent * jnp.where((cotangent == 0) & ~jnp.isfinite(gradient), 0, gradient)


def _batched(operands: Any, axes: Any, *, call: _BoundOperation) -> tuple[Any, list[int]]:
    pairs = enumerate(zip(operands, axes, strict=True))
    batches = {k: jnp.moveaxis(v, axis, 0) for k, (v, axis) in pairs if axis is not None}

    def member(own: dict[int, Any]) -> Any:
        return _primitive.bind(*(own.get(k, v) for k, v in enumerate(operands)), call=call)

    size, first = len(next(iter(batches.values()))), [0] * len(call.task[1])
    operands = [batches.get(k, v) for k, v in enumerate(operands)]
    shapes = [jnp.shape(v)[k in batches :] for k, v in enumerate(operands)]
    marks = call.inputs([k in batches for k in range(len(operands))])
    over = tuple(place for place, mark in enumerate(marks) if mark is True)
    replays = call.passes is not None and call.operation.stage.calls_back
    if not over or replays or call.operation.runs_better_in_turn(size, shapes):
        return jax.lax.map(member, batches), first
    tickets = [jnp.full(size, NO_TICKET, np.int32)] if call.gives_ticket else []
    return [*_apply_batched(call, over, size, operands), *tickets], first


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
        inputs[place] = jnp.broadcast_to(inputs[place], (size, *jnp.shape(inputs[place])))
    whole = operation.batched(tuple(sorted(place for place in wanted if place < count)))
    return apply(whole.pushforward(seeded), shapes, inputs, (whole, seeded))


_primitive = Primitive("unspool")
_primitive.multiple_results = True
_primitive.def_impl(_run_now)
_primitive.def_effectful_abstract_eval(_types)
mlir.register_lowering(_primitive, mlir.lower_fun(_run))
mlir.register_lowering(_primitive, mlir.lower_fun(partial(_run, platform="cuda")), "cuda")
ad.primitive_jvps[_primitive] = _forward
primitive_linearizations[_primitive] = _linearization
ad.primitive_transposes[_primitive] = _transposed
batching.primitive_batchers[_primitive] = _batched
