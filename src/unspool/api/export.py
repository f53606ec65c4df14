"""A compiled function's code as files, for other programs to embed."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from unspool.analysis.effects import keeps_history
from unspool.dispatch.code import compiling
from unspool.dispatch.dispatcher import Dispatcher
from unspool.dispatch.program import first_variant
from unspool.dispatch.specialization import Traced
from unspool.dispatch.stages import Stage, Variant
from unspool.errors import CompileError
from unspool.ir import nodes
from unspool.ir.traverse import walk_module

if TYPE_CHECKING:
    from unspool.backends.gpu.kernel import Features
    from unspool.backends.gpu.lower.program import GpuProgram

TARGETS = ("llvm", "ptx", "wgsl", "spirv", "hlsl", "metal")

Files = dict[str, str | bytes]


def export(
    dispatcher: Dispatcher, args: tuple[Any, ...], kwargs: dict[str, Any], target: str
) -> Files:
    if target not in TARGETS:
        raise ValueError(f"`target` must be one of {', '.join(map(repr, TARGETS))}, not {target!r}")
    if dispatcher.takes_tangents:
        kwargs.pop("tangents", None)
    recipe, call = dispatcher.recipe, dispatcher.flattened(args, kwargs)
    traced = Traced(recipe, call)
    files = _exported(traced, target, host_floats=True)
    if _suits_version_1(files):
        return files
    # The plain names go to other code that a reader of version 1 can run, if there is any.
    with suppress(CompileError):
        older = Traced(recipe, call, unrolls=True) if _has_stacks(files) else traced
        if _suits_version_1(older_files := _exported(older, target, host_floats=False)):
            return older_files | _prefixed("v2_", files)
    return files


def _manifests(files: Files) -> list[dict[str, Any]]:
    return [json.loads(text) for name, text in files.items() if name.endswith("manifest.json")]


def _suits_version_1(files: Files) -> bool:
    return all(manifest["version"] == 1 for manifest in _manifests(files))


def _has_stacks(files: Files) -> bool:
    from unspool.backends.gpu.words import FULL_STACK

    sites = (site for manifest in _manifests(files) for site in manifest["sites"])
    return any(site.get("kind") == FULL_STACK for site in sites)


def _prefixed(prefix: str, files: Files) -> Files:
    return {prefix + name: content for name, content in files.items()}


def _exported(traced: Traced, target: str, host_floats: bool) -> Files:
    plan, memory = traced.plan, traced.recipe.memory
    for op in walk_module(plan.function.body.ops):
        if isinstance(op, nodes.Callback):
            reason = "exported code runs without CPython, which this line needs"
            raise CompileError(reason, op.location, hint="export the parts before and after it")
    if plan.sparse is not None:
        raise TypeError(
            "a sparse Jacobian is put together in Python: export `jvp` or `vjp` instead"
        )
    with compiling():
        files = _files(Stage(plan.function), memory, target, host_floats)
        if plan.pullback is not None:
            backward = _files(Stage(plan.pullback.function), memory, target, host_floats)
            files |= _prefixed("pullback_", backward)
    return files


def _files(stage: Stage, memory: int | None, target: str, host_floats: bool) -> Files:
    """Nothing retries exported code, so a budget is kept by checkpointing from the start."""
    from unspool.backends import cpu
    from unspool.backends.gpu import cuda, shader
    from unspool.backends.gpu.lower.fallback import lower_with_fallback

    memory = stage.memory if memory is None else memory
    if target == "llvm":
        return cpu.export(stage.finished(Variant(checkpointed=memory is not None)))
    # A browser refuses a barrier unless it can prove that the whole group comes to it.
    variant = replace(first_variant(stage, memory, is_host=False), barriers=target != "wgsl")
    function = stage.finished(variant)
    if memory is not None and not variant.checkpointed and keeps_history(function):
        variant = replace(variant, checkpointed=True, finite_slopes=False)
        function = stage.finished(variant)
    checkpointed = variant.checkpointed or memory is not None
    general = replace(variant, checkpointed=checkpointed, optimistic=False, finite_slopes=False)

    def lowered(features: Features) -> GpuProgram:
        features = replace(features, host_floats=host_floats)
        return lower_with_fallback(function, lambda: stage.finished(general), features)

    return cuda.export(lowered) if target == "ptx" else shader.export(lowered, target)
