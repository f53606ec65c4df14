"""Differentiable parallel kernels from plain Python."""

from unspool.api.transforms import grad, hvp, jacobian, jit, jvp, value_and_grad, vjp
from unspool.errors import CheckError, CompileError
from unspool.language import custom_gradient, parallel, stop_gradient

__all__ = [
    "CheckError",
    "CompileError",
    "custom_gradient",
    "grad",
    "hvp",
    "jacobian",
    "jit",
    "jvp",
    "parallel",
    "stop_gradient",
    "value_and_grad",
    "vjp",
]
