"""Compiled functions as operations in PyTorch's autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar, cast, overload

import numpy as np
import torch

from unspool.bridges.versions import require

require(torch)

from unspool import pairs, trees
from unspool.bridges import torch_calls, torch_graphs
from unspool.bridges.bridged import Bridged
from unspool.bridges.torch_shortcuts import Shortcuts
from unspool.bridges.torch_tensors import HALF_DTYPES, PLAIN, have_data, lendable, widened
from unspool.dispatch.arguments import Parameter
from unspool.dispatch.tracebacks import hide_frames
from unspool.errors import describe
from unspool.ir.types import BOOL, I64, Array, Scalar
from unspool.structure import Leaf

__all__ = ["function"]

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Numeric = complex | np.ndarray[Any, Any] | np.generic


class _TensorDecorator(Protocol):
    @overload
    def __call__(self, f: Callable[_P, _Numeric], /) -> _OnTensors[_P, torch.Tensor]: ...
    @overload
    def __call__(self, f: Callable[_P, _R], /) -> _OnTensors[_P, _R]: ...


@overload
def function(
    f: Callable[_P, _Numeric], *, device: str | None = None, memory: int | None = None
) -> _OnTensors[_P, torch.Tensor]: ...
@overload
def function(
    f: Callable[_P, _R], *, device: str | None = None, memory: int | None = None
) -> _OnTensors[_P, _R]: ...
@overload
def function(*, device: str | None = None, memory: int | None = None) -> _TensorDecorator: ...
def function(f: Any = None, *, device: str | None = None, memory: int | None = None) -> Any:
    """`f` on tensors, and on structs of them. Autograd differentiates what requires a gradient.

    Numbers that `f` returns become tensors. `memory` is the budget for history.
    """
    if f is None:
        return functools.partial(function, device=device, memory=memory)
    return _OnTensors(f, device, memory)


class _OnTensors(Bridged[_P, _R]):
    """Pickles of unspool 0.1.0 call `unspool.torch._OnTensors(f)`."""

    shows_writes = True

    def __init__(
        self, f: Callable[..., Any], device: str | None = None, memory: int | None = None
    ) -> None:
        super().__init__(f, device, memory)
        self._key = torch_graphs.register(self)
        self._shortcuts = Shortcuts()

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        result: _R
        if torch.compiler.is_dynamo_compiling():
            result = torch_graphs.call(self._key, args, kwargs)
        elif kwargs:
            result = torch_calls.call(self, args, kwargs)
        else:
            try:
                result = self._shortcuts.call(self, args)
            except BaseException as error:
                hide_frames(error)
                raise
        return result

    def _bound_to(self, instance: object) -> Any:
        if torch.compiler.is_dynamo_compiling():  # In PyTorch 2.8 it cannot follow `__get__`.
            return functools.partial(cast(Any, self), instance)
        return super()._bound_to(instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return function, (self._compiled,)

    def as_pairs(self, value: Any, written: Parameter | None) -> Any:
        is_tensor = isinstance(value, torch.Tensor)
        if written and (value.is_conj() if is_tensor else isinstance(value, list)):
            reason = f"the function writes `{written.name}`, which is a list or a lazy conjugate"
            raise ValueError(describe(reason, written.write, hint="pass a tensor of its own"))
        return torch.view_as_real(value.resolve_conj()) if is_tensor else pairs.as_pairs(value)

    def classify(self, value: Any, precision: Scalar, path: str) -> Leaf | None:
        """A tensor without axes is a number."""
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            kinds = {torch.SymInt: I64, torch.SymFloat: precision, torch.SymBool: BOOL}
            return Leaf(kinds[type(value)], weak=True)
        if not isinstance(value, torch.Tensor):
            return None
        if value.layout != torch.strided or value.is_nested:
            raise trees.Unsupported(path, "a sparse or nested tensor", "pass dense tensors")
        element, is_half = _element(value, path), value.dtype in HALF_DTYPES
        if value.ndim == 0:
            return Leaf(element, boxed=True)
        strided = not is_half and have_data([value]) and not value.is_contiguous()
        return Leaf(Array(element, (None,) * value.ndim, strided))

    @staticmethod
    def glance(value: Any) -> Hashable | None:
        if not isinstance(value, torch.Tensor):
            return None
        if type(value) not in PLAIN or value.layout is not torch.strided or value.is_nested:
            return type(value), value.layout, value.is_nested, value.dtype, value.ndim
        return value.dtype, value.ndim, value.is_contiguous()

    @staticmethod
    def stacked(values: Sequence[Any]) -> tuple[Leaf, Any] | None:
        first = values[0]

        def is_alike(value: Any) -> bool:
            if (
                not isinstance(value, torch.Tensor)
                or value.layout != torch.strided
                or value.is_nested
            ):
                return False
            return (value.dtype, value.device, value.shape) == (
                first.dtype,
                first.device,
                first.shape,
            )

        if not all(map(is_alike, values)):
            return None
        element = _element(first, "an item of a list")
        item = Array(element, (None,) * first.ndim) if first.ndim else element
        return Leaf(item), torch.stack(list(values))

    def as_plain(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        plain = widened(value.detach())
        return plain.numpy(force=True) if plain.is_cpu or not plain.ndim else lendable(plain)

    def differentiated(self, leaves: Mapping[str, list[Any]]) -> tuple[str, ...]:
        tracked = {
            name: any(isinstance(v, torch.Tensor) and v.requires_grad for v in values)
            for name, values in leaves.items()
        }
        return tuple(filter(tracked.get, tracked))


def _element(tensor: torch.Tensor, path: str) -> Scalar:
    name = "float32" if tensor.dtype in HALF_DTYPES else str(tensor.dtype).removeprefix("torch.")
    return trees.element_of(name, path, "a tensor")
