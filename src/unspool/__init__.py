"""Differentiable parallel kernels from plain Python."""

from unspool.api.checking import check_grad, check_races
from unspool.api.transfer import to_device
from unspool.api.transforms import grad, hvp, jacobian, jit, jvp, value_and_grad, vjp
from unspool.errors import CheckError, CompileError
from unspool.language import custom_gradient, parallel, stop_gradient

__all__ = [
    "CheckError",
    "CompileError",
    "check_grad",
    "check_races",
    "custom_gradient",
    "grad",
    "hvp",
    "jacobian",
    "jit",
    "jvp",
    "parallel",
    "stop_gradient",
    "to_device",
    "value_and_grad",
    "vjp",
]
