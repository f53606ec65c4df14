"""Tries a driver before trusting it: some are silently wrong, and none says how it rounds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from unspool.backends.gpu.device import DeviceError
from unspool.backends.gpu.kernel import Buffer, Kernel
from unspool.backends.gpu.shader.device import WgpuDevice
from unspool.backends.gpu.shader.machine import Abilities
from unspool.ir import build, ops
from unspool.ir.core import FALSE, Block, Value
from unspool.ir.types import F32, F64, I64, U32, Array, Scalar

_TRIPS = 70_000  # Mesa 22's software driver stops at 65,535.
_SAMPLES = 64
_NOTHING = Block((), (), ())


def measure(device: WgpuDevice) -> Abilities:
    """What `device` really does, which starts out assumed to do all that it claims exactly."""
    if _run(device, _count_trips, np.array([_TRIPS, 0], np.uint32), U32)[1] != _TRIPS:
        raise DeviceError(
            f"the driver of {device.description} ends long loops early, which would give wrong "
            "results\nhint: update the driver (Mesa 26 is known to work), and if several are "
            "installed, choose one with VK_ICD_FILENAMES"
        )
    found = device.abilities
    for type in (F32, F64) if found.float64 else (F32,):
        fused, rounded, converts = _try_floats(device, type)
        found = replace(
            found,
            fused_multiply_add=found.fused_multiply_add and fused,
            rounded_division=found.rounded_division and rounded,
            float64=found.float64 and (type is F32 or converts),
        )
    return found


def _run(device: WgpuDevice, body: build.Body, data: np.ndarray, type: Scalar) -> np.ndarray:
    array = Value(Array(type, (None,)))
    buffers = (Buffer(array, written=True, atomic=False, aliased=False),)
    block = build.block((), lambda: body(array))
    kernel = Kernel("probe", None, 1, buffers, (), (), block, (), _NOTHING, _NOTHING)
    with device.session():
        entry = device.load(device.compile([kernel]), {})[kernel.name]
        memory = device.allocate(data.nbytes)
        device.upload(memory, data)
        device.launch(entry, 1, [memory], b"")
        result = device.download(memory, 0, data.nbytes)
        device.free(memory)
    return result.view(data.dtype).reshape(data.shape)


def _count_trips(array: Value) -> None:
    def trip(k: Value) -> Sequence[Value]:
        # A trip that depends on memory cannot be replaced by a formula.
        build.store(array, [1], build.load(array, [(k + 1) // (k + 1)]) + 1)
        return [FALSE]

    build.loop(build.cast(build.load(array, [0]), I64), (), trip)


def _try_floats(device: WgpuDevice, type: Scalar) -> tuple[bool, bool, bool]:
    """Whether fma rounds once, division and roots round correctly, and integers convert."""

    def compute(array: Value, k: Value) -> None:
        a, b = (build.load(array, [k * 4 + column]) for column in (0, 1))
        whole = build.cast(build.cast(a * -1e11, I64), type)
        for column, value in enumerate([ops.fma(a, b, -(a * b)), a / b, ops.sqrt(a), whole]):
            build.store(array, [k * 4 + column], value)

    data = np.random.default_rng(0).uniform(1, 4, (_SAMPLES, 4)).astype(type.dtype)
    a, b = data[:, 0], data[:, 1]
    error, quotient, root, whole = _run(
        device, lambda array: build.for_(_SAMPLES, (), lambda k: compute(array, k)), data, type
    ).T
    rounded = np.array_equal(quotient, a / b) and np.array_equal(root, np.sqrt(a))
    return bool(error.any()), rounded, np.array_equal(whole, np.trunc(a * -1e11))
