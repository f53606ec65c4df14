"""From tensors to what compiled code takes and back, over the same memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.dlpack import from_dlpack

from unspool.bridges.operations import Operation
from unspool.bridges.tickets import Task
from unspool.ir.types import Array, Scalar, Type, element_of

CPU = torch.device("cpu")
PLAIN = (torch.Tensor, torch.nn.Parameter)
HALF_DTYPES = (torch.float16, torch.bfloat16)


def dtype_of(type: Type) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, element_of(type).dtype.name)
    return dtype


def is_recorded() -> bool:
    """Whether `make_fx` is making a graph. Any such mode shows in one of the quick tests."""
    has_modes = torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()
    return bool(has_modes) and get_proxy_mode() is not None


def have_data(values: Sequence[Any]) -> bool:
    """False for the stand-ins that `torch.compile` traces with, and while `make_fx` records."""
    for value in values:
        if isinstance(value, torch.Tensor):
            is_wrapper = torch._C._functorch.is_functorch_wrapped_tensor(value)
            inner = torch.func.debug_unwrap(value) if is_wrapper else value
            if type(inner) not in PLAIN or inner.is_meta or is_recorded():
                return False
    return True


def widened(value: Any) -> Any:
    """Autograd narrows the gradient again."""
    if isinstance(value, torch.Tensor) and value.dtype in HALF_DTYPES:
        return value.to(torch.float32, memory_format=torch.contiguous_format)
    return value


def unwrapped(value: Any, type: Type) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if isinstance(type, Scalar):
        return value.item()
    return value.numpy(force=True) if value.is_cpu else lendable(value)


def lendable(tensor: torch.Tensor) -> torch.Tensor:
    """With its values in its memory. The gradient of `sgn`, for one, is a zero that has none."""
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.detach().resolve_neg()


def wrapped(value: Any, type: Type, device: torch.device) -> torch.Tensor:
    if isinstance(type, Scalar):
        value = np.array(value, type.dtype)
    if not isinstance(value, np.ndarray):
        return from_dlpack(value)
    return torch.from_numpy(value) if device is CPU else torch.from_numpy(value).to(device)


def as_tensor(value: Any, type: Type) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(type, Array):
        return torch.from_numpy(np.array(value, type.element.dtype, order="C"))
    number = value.item() if isinstance(value, np.generic) else value
    return torch.scalar_tensor(number, dtype=dtype_of(type))


def place_of(values: Sequence[Any]) -> torch.device:
    """Where outputs go."""
    for value in values:
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            return value.device
    return CPU


def home_of(values: Sequence[Any]) -> torch.device:
    """Where the code runs. Numbers go to it, wherever they are."""
    return place_of([value for value in values if getattr(value, "ndim", 0)])


def run(
    task: Task,
    inputs: Sequence[Any],
    how: Callable[[list[Any], torch.device], list[Any]] | None = None,
) -> list[torch.Tensor]:
    """`how` stands in for `task.run`."""
    place = place_of(inputs)
    arguments = list(map(unwrapped, inputs, task.inputs))
    results = (how or task.run)(arguments, CPU if place is CPU else home_of(inputs))
    return [wrapped(v, type, place) for v, type in zip(results, task.outputs, strict=True)]


def in_profile(operation: Operation) -> AbstractContextManager[Any]:
    """Names a run that no autograd function does, for `torch.profiler`."""
    is_watched = torch._C._autograd._profiler_enabled()
    return torch.profiler.record_function(operation.name) if is_watched else nullcontext()
