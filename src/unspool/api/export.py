"""A compiled function's code as files, for other programs to embed."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from unspool.dispatch.code import compiling
from unspool.dispatch.dispatcher import Dispatcher
from unspool.dispatch.specialization import Traced
from unspool.dispatch.stages import Stage, Variant
from unspool.errors import CompileError
from unspool.ir import nodes
from unspool.ir.traverse import walk_module

TARGETS = ("llvm", "ptx", "wgsl", "spirv", "hlsl", "metal")


def export(
    dispatcher: Dispatcher, args: tuple[Any, ...], kwargs: dict[str, Any], target: str
) -> dict[str, str | bytes]:
    if target not in TARGETS:
        raise ValueError(f"`target` must be one of {', '.join(map(repr, TARGETS))}, not {target!r}")
    if dispatcher.takes_tangents:
        kwargs.pop("tangents", None)
    recipe, call = dispatcher.recipe, dispatcher.flattened(args, kwargs)
    files = _exported(Traced(recipe, call), target)
    if _version(files) > 1:  # Longer code may need no stack, and so suit older readers too.
        with suppress(CompileError):
            return min(files, _exported(Traced(recipe, call, unrolls=True), target), key=_version)
    return files


def _version(files: Mapping[str, str | bytes]) -> int:
    manifests = (json.loads(files[name]) for name in files if name.endswith("manifest.json"))
    return max((int(manifest["version"]) for manifest in manifests), default=1)


def _exported(traced: Traced, target: str) -> dict[str, str | bytes]:
    plan = traced.plan
    for op in walk_module(plan.function.body.ops):
        if isinstance(op, nodes.Callback):
            reason = "exported code runs without CPython, which this line needs"
            raise CompileError(reason, op.location, hint="export the parts before and after it")
    if plan.sparse is not None:
        raise TypeError(
            "a sparse Jacobian is put together in Python: export `jvp` or `vjp` instead"
        )
    # Nothing retries exported code, so a budget is kept by checkpointing from the start.
    variant = Variant(checkpointed=traced.recipe.memory is not None, for_gpu=target == "ptx")
    with compiling():
        files = dict(_files(Stage(plan.function), variant, target))
        if plan.pullback is not None:
            backward = _files(Stage(plan.pullback.function), variant, target)
            files |= {f"pullback_{name}": content for name, content in backward.items()}
    return files


def _files(stage: Stage, variant: Variant, target: str) -> Mapping[str, str | bytes]:
    from unspool.backends import cpu
    from unspool.backends.gpu import cuda, shader

    if target == "ptx":
        optimistic = stage.finished(replace(variant, optimistic=True, finite_slopes=True))
        return cuda.export(optimistic, lambda: stage.finished(variant))
    function = stage.finished(variant)
    return cpu.export(function) if target == "llvm" else shader.export(function, target)
