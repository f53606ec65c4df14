"""Other libraries' arrays, as DLPack's capsules describe them."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

CUDA, _CUDA_MANAGED = 2, 13
VERSION = (1, 0)
LEGACY_STREAM = 1  # DLPack and the driver both have this name for the stream that libraries call 0.

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_READ_ONLY = 1
_PLAIN, _VERSIONED = b"dltensor", b"dltensor_versioned"


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


def _python_api(name: str, result: Any) -> Any:
    """A prototype of our own: those of `ctypes.pythonapi` are shared with other libraries."""
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))


_is_named = _python_api("PyCapsule_IsValid", ctypes.c_int)
_pointer = _python_api("PyCapsule_GetPointer", c_void_p)


def lends(array: Any) -> bool:
    """Whether `array` is memory of a CUDA device that its library will share."""
    locate = getattr(array, "__dlpack_device__", None)
    return locate is not None and locate()[0] in (CUDA, _CUDA_MANAGED)


def contents(capsule: object) -> tuple[Tensor, bool]:
    """The tensor in a capsule, valid while that lives, and whether it may be written."""
    if not _is_named(capsule, _VERSIONED):
        return Tensor.from_address(_pointer(capsule, _PLAIN)), True
    managed = _Versioned.from_address(_pointer(capsule, _VERSIONED))
    if managed.major != VERSION[0]:
        raise BufferError(f"version {managed.major} of DLPack is not supported")
    return managed.tensor, not managed.flags & _READ_ONLY


def capsule_of(array: Any, max_version: tuple[int, int] | None, **request: Any) -> object:
    try:
        return array.__dlpack__(max_version=max_version, **request)
    except TypeError:  # A library from before DLPack 1.0, such as NumPy 2.0.
        return array.__dlpack__(**request)


def c_order(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The steps, in elements, of a dense array."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class LentArray:
    """The capsule is left unconsumed, so that it hands the memory back when it is dropped."""

    capsule: object
    address: int  # Of the first element.
    element: str  # As NumPy names it.
    shape: tuple[int, ...]
    steps: tuple[int, ...] | None  # In elements; None in C order.
    writeable: bool
    stream: int | None  # Work on this stream sees the array complete.


def lent(array: Any, stream: int | None = None) -> LentArray:
    """A CUDA array, for use on its library's current stream, or on `stream` if that is unknown."""
    libraries = {cls.__module__.partition(".")[0] for cls in type(array).__mro__}
    if "torch" in libraries and getattr(array, "is_neg", bool)():  # A capsule would not show it.
        raise BufferError("it is negated lazily, which `resolve_neg()` undoes")
    with _selected(libraries, array.__dlpack_device__()[1]) as current:
        capsule = capsule_of(array, VERSION, stream=current or stream)
    tensor, writeable = contents(capsule)
    writeable &= "jaxlib" not in libraries  # Its arrays are immutable, but do not say.
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    steps = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else c_order(shape)
    axes = zip(shape, steps, c_order(shape), strict=True)
    dense = 0 in shape or all(n == 1 or step == usual for n, step, usual in axes)
    if not tensor.data and 0 not in shape:
        raise BufferError("it has no memory")
    address = (tensor.data or 0) + tensor.byte_offset
    layout = (_element(tensor), shape, None if dense else steps)
    return LentArray(capsule, address, *layout, writeable, current or stream)


@contextmanager
def _selected(libraries: set[str], ordinal: int) -> Iterator[int | None]:
    """Select a device in a library that we know, and give the stream that it has current."""
    if "torch" in libraries:
        cuda = sys.modules["torch"].cuda
        with cuda.device(ordinal):
            yield cuda.current_stream().cuda_stream or LEGACY_STREAM
    elif "cupy" in libraries:
        cuda = sys.modules["cupy"].cuda
        with cuda.Device(ordinal):
            yield cuda.get_current_stream().ptr or LEGACY_STREAM
    else:
        yield None


def _element(tensor: Tensor) -> str:
    name = f"{_KINDS.get(tensor.code, 'minifloat')}{tensor.bits}".replace("bool8", "bool")
    return name if tensor.lanes == 1 else f"{name}x{tensor.lanes}"
