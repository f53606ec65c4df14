"""A call on tensors: it applies the traced operation, and makes the writes that this leaves out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.autograd import forward_ad

from unspool import trees
from unspool.bridges.bridged import Bridged
from unspool.bridges.operations import Runner, TracedOperation
from unspool.bridges.torch_exports import exported
from unspool.bridges.torch_operations import apply
from unspool.bridges.torch_operators import captured
from unspool.bridges.torch_tensors import (
    HALF_DTYPES,
    as_tensor,
    have_data,
    home_of,
    in_profile,
    place_of,
    unwrapped,
    widened,
    wrapped,
)
from unspool.dispatch.arguments import overlap_error, snapshot, write_back
from unspool.dispatch.stages import Stage
from unspool.dispatch.tracebacks import without_frames
from unspool.errors import CompileError


@without_frames
@torch.compiler.disable  # After a break in its graph, Dynamo would read on into the compiler.
def call(function: Bridged[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    traced, given = function.find(args, kwargs, packs=not torch.compiler.is_exporting())
    return traced.result(leaves_of_result(traced, given))


def leaves_of_result(traced: TracedOperation, given: Sequence[Any]) -> list[torch.Tensor]:
    return traced.joined(_real_leaves(traced, given), torch.view_as_complex)


def _real_leaves(traced: TracedOperation, given: Sequence[Any]) -> list[torch.Tensor]:
    if not have_data(given):
        return _in_graph(traced, given, next(v for v in given if isinstance(v, torch.Tensor)))
    tensors = [v for v in given if isinstance(v, torch.Tensor)] if traced.written else []
    if traced.written and all(map(_has_memory, tensors)):
        arguments = list(map(unwrapped, map(_for_numpy, given), traced.operation.inputs))
        if not any(_is_tracked(v) or v.dtype in HALF_DTYPES or v.is_neg() for v in tensors):
            return _in_place(traced, given, arguments)
        _runner(traced, given, arguments).marshaller.admit(arguments)
    inputs = [widened(v) if isinstance(v, torch.Tensor) else _for_later(v) for v in given]
    return _with_effects(traced, given, inputs, partial(apply, traced.operation, None))


def _for_numpy(value: Any) -> Any:
    """NumPy has no bfloat16, and the checks of a call look only at memory."""
    is_half = isinstance(value, torch.Tensor) and value.dtype in HALF_DTYPES
    return value.detach().view(torch.float16) if is_half else value


def _for_later(value: Any) -> Any:
    """PyTorch notices if a tensor changes before the backward pass. Other arrays need a copy."""
    if isinstance(value, int | float):
        return value
    return snapshot(_as_array(value)) if torch.is_grad_enabled() else _as_array(value)


def _in_graph(
    traced: TracedOperation, given: Sequence[Any], anchor: torch.Tensor
) -> list[torch.Tensor]:
    for parameter in traced.written:
        if not isinstance(given[parameter.place], torch.Tensor):
            reason = f"under `torch.compile`, only tensors can be written, not `{parameter.name}`"
            raise CompileError(reason, parameter.write, hint="pass it as a tensor argument")
        for other in traced.parameters:
            if other is not parameter and given[other.place] is given[parameter.place]:
                raise overlap_error(parameter, other)
    shapes = traced.shapes(given, lambda v: None if isinstance(v, torch.Tensor) else v)
    own = len(given) - len(traced.trace.captures)
    inputs = list(map(as_tensor, map(widened, given[:own]), traced.operation.inputs))
    if torch.compiler.is_exporting() and not torch._C._are_functorch_transforms_active():
        return _with_effects(traced, given, inputs, partial(exported, traced, shapes=shapes))
    inputs += captured(traced, anchor)
    return _with_effects(traced, given, inputs, partial(apply, traced.operation, shapes))


def _with_effects(
    traced: TracedOperation,
    given: Sequence[Any],
    inputs: list[Any],
    run: Callable[[list[Any]], Sequence[torch.Tensor]],
) -> list[Any]:
    """Writes become `copy_`, which autograd, views and version counters all understand."""
    for parameter in traced.written:
        if isinstance(inputs[parameter.place], torch.Tensor):
            inputs[parameter.place] = inputs[parameter.place].clone()
    outputs = run(inputs)
    for parameter, content in zip(traced.written, outputs, strict=False):
        if isinstance(target := given[parameter.place], torch.Tensor):
            target.copy_(content)
        else:
            write_back(target, content.numpy(force=True))
    return [
        given[place] if place is not None and isinstance(given[place], torch.Tensor) else outputs[k]
        for k, place in traced.returns
    ]


_runners: WeakKeyDictionary[TracedOperation, dict[torch.device, Runner]] = WeakKeyDictionary()


def _runner(traced: TracedOperation, given: Sequence[Any], arguments: list[Any]) -> Runner:
    """Of the function as it was written, with its effects."""
    runners, home = _runners.setdefault(traced, {}), home_of(given)
    if home not in runners:
        stage = Stage(traced.plan.function)
        runners[home] = Runner(stage, traced.recipe, traced.parameters, arguments)
    return runners[home]


def _in_place(
    traced: TracedOperation, given: Sequence[Any], arguments: list[Any]
) -> list[torch.Tensor]:
    place = place_of(given)
    written = [given[parameter.place] for parameter in traced.written]
    torch.autograd.graph.increment_version([v for v in written if isinstance(v, torch.Tensor)])
    with in_profile(traced.operation):
        results = _runner(traced, given, arguments)(arguments)
    pairs = zip(arguments, given, strict=True)
    tensors = {id(a): v for a, v in pairs if trees.is_array(a) and isinstance(v, torch.Tensor)}
    return [
        tensors[id(result)] if id(result) in tensors else wrapped(_as_array(result), v.type, place)
        for result, v in zip(results, traced.trace.function.body.yields, strict=True)
    ]


def _is_tracked(tensor: torch.Tensor) -> bool:
    backward = tensor.requires_grad and torch.is_grad_enabled()
    return backward or forward_ad.unpack_dual(tensor).tangent is not None


def _has_memory(tensor: torch.Tensor) -> bool:
    """False for the wrappers of `torch.func`."""
    try:
        tensor.data_ptr()
    except RuntimeError:
        return False
    return True


def _as_array(value: Any) -> Any:
    on_host = isinstance(value, list) or (trees.is_array(value) and not trees.on_device(value))
    return np.asarray(value) if on_host else value
