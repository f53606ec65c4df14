"""The shader languages that kernels are exported to, and the files that each kernel becomes."""

from __future__ import annotations

import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from unspool.backends.gpu.device import DeviceError
from unspool.backends.gpu.kernel import SCALAR_BYTES, Features, Kernel
from unspool.backends.gpu.lower.program import GpuProgram, manifest_text
from unspool.backends.gpu.shader import dialects
from unspool.backends.gpu.shader.link import link, one_each, uniform_bytes
from unspool.backends.gpu.shader.machine import Abilities
from unspool.backends.gpu.shader.translate import FEATURES, translate
from unspool.errors import describe
from unspool.ir.traverse import walk
from unspool.ir.types import F64, Array

_DESKTOP = Abilities(int64=True, int64_atomics=True, float64=True, subgroups=True)


@dataclass(frozen=True)
class ShaderTarget:
    dialect: dialects.Dialect
    extension: str
    abilities: Abilities
    with_float64: Abilities  # For a kernel that needs it.
    most_buffers: int | None = None  # A limit of the language, less a binding for the parameters.


_APPLE = Abilities(int64=True, subgroups=True)

TARGETS = {
    # Standard WGSL where that is possible, and else with the extensions of wgpu.
    "wgsl": ShaderTarget(dialects.WGSL, "wgsl", Abilities(), replace(_DESKTOP, subgroups=False)),
    "spirv": ShaderTarget(dialects.GLSL, "comp", _DESKTOP, _DESKTOP),
    "hlsl": ShaderTarget(dialects.HLSL, "hlsl", _DESKTOP, _DESKTOP),
    "metal": ShaderTarget(dialects.METAL, "metal", _APPLE, _APPLE, most_buffers=30),
}


def export_program(
    lowered: Callable[[Features], GpuProgram], target: str
) -> dict[str, str | bytes]:
    program = lowered(replace(FEATURES, most_buffers=TARGETS[target].most_buffers))
    files: dict[str, str | bytes] = {}
    kernels = {}
    for kernel in (*program.kernels, *program.fallback):
        own_files, details = export_kernel(kernel, target)
        files |= own_files
        kernels[kernel.name] = details | kernel.signature()
    return {"manifest.json": manifest_text(program, target=target, kernels=kernels), **files}


def export_kernel(kernel: Kernel, name: str) -> tuple[dict[str, str | bytes], dict[str, Any]]:
    """The files of a kernel, and what the manifest must add to its signature."""
    target = TARGETS[name]
    if target.most_buffers is not None and len(kernel.buffers) > target.most_buffers:
        reason = f"this loop uses more than the {target.most_buffers} buffers that {name} can bind"
        hint = "split it into several loops, or stack arrays of one shape into one"
        raise DeviceError(describe(reason, kernel.location, hint=hint))
    abilities = target.with_float64 if _uses_float64(kernel) else target.abilities
    shader = translate(kernel, target.dialect, abilities)
    text = link(shader, target.dialect, abilities, one_each(shader))
    file, entry = f"{kernel.name}.{target.extension}", kernel.name
    files: dict[str, str | bytes] = {file: text}
    if name == "spirv":
        file, entry = f"{kernel.name}.spv", "main"
        files[file] = _spirv(text)
    size = uniform_bytes(SCALAR_BYTES * len(kernel.scalars))
    uniform = {"binding": len(kernel.buffers), "bytes": size}
    return files, {"file": file, "entry_point": entry, "uniform": uniform}


def _uses_float64(kernel: Kernel) -> bool:
    ops = walk([*kernel.body.ops, *kernel.finish.ops, *kernel.on_abort.ops])
    values = [value for op in ops for value in (*op.operands, *op.results)]
    values += [*kernel.scalars, *kernel.body.yields, *(buffer.value for buffer in kernel.buffers)]
    return any((v.type.element if isinstance(v.type, Array) else v.type) is F64 for v in values)


def _spirv(glsl: str) -> bytes:
    compiler = shutil.which("glslangValidator") or shutil.which("glslang")
    if compiler is None:
        raise DeviceError(
            "exporting SPIR-V needs glslangValidator, which is not on the PATH"
            "\nhint: install glslang, or the Vulkan SDK, which includes it"
        )
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "kernel.spv")
        options = ["-V", "--target-env", "vulkan1.1", "--stdin", "-S", "comp", "-o", str(output)]
        done = subprocess.run([compiler, *options], input=glsl, capture_output=True, text=True)
        if done.returncode:
            raise DeviceError(f"{compiler} refused a kernel:\n{done.stdout}{done.stderr}")
        return output.read_bytes()
