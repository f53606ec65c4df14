"""Compiled functions as operations in PyTorch's autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, overload

import torch

from unspool.bridges import torch_calls, torch_graphs

__all__ = ["function"]

_Function = Callable[..., Any]


@overload
def function(
    f: _Function, *, device: str | None = None, memory: int | None = None
) -> _Function: ...
@overload
def function(
    *, device: str | None = None, memory: int | None = None
) -> Callable[[_Function], _Function]: ...
def function(f: Any = None, *, device: str | None = None, memory: int | None = None) -> Any:
    """`f` on tensors, and on structs of them. Autograd differentiates what requires a gradient.

    Numbers that `f` returns become tensors. `memory` is the budget for a backward pass's history.
    """
    if f is None:
        return functools.partial(function, device=device, memory=memory)
    kernels = torch_calls.kernels_of(f, device, memory)
    number = torch_graphs.register(kernels)

    @functools.wraps(f, updated=())
    def on_tensors(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch_graphs.call(number, args, kwargs)
        return torch_calls.call(kernels, args, kwargs)

    return on_tensors
