"""From a function to kernels and a manifest that says how to run them."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from unspool.analysis.effects import keeps_history, written_parameters
from unspool.backends.gpu import words
from unspool.backends.gpu.kernel import Features, Kernel
from unspool.backends.gpu.lower.contention import atomics
from unspool.backends.gpu.lower.cooperation import expand_for_groups
from unspool.backends.gpu.lower.fusion import fuse_kernels
from unspool.backends.gpu.lower.plan import HostPlanner
from unspool.backends.gpu.lower.running_sums import defer_running_sums
from unspool.backends.gpu.lower.shards import shard_sums
from unspool.backends.gpu.lower.sharing import share_inner_loops
from unspool.backends.gpu.lower.sizes import assume_moderate_sizes
from unspool.backends.gpu.lower.thread import is_private
from unspool.backends.sites import Site
from unspool.ir import nodes
from unspool.ir.core import Function, Value
from unspool.ir.notes import Note, Offloading
from unspool.ir.traverse import walk
from unspool.ir.verifier import verify, verifying

MANIFEST_VERSION = 2  # The newest. A manifest has the oldest version that describes its program.


@dataclass(frozen=True)
class GpuProgram:
    kernels: tuple[Kernel, ...]
    manifest: dict[str, Any]  # JSON. docs/manual/manifest.md describes it.
    fallback: tuple[Kernel, ...] = ()  # Of an export: further kernels, for when a guard fails.


def lower(function: Function, features: Features, sites: Sequence[Site] = ()) -> GpuProgram:
    """Its own sites are numbered after `sites`."""
    function = share_inner_loops(expand_for_groups(function), features)
    fused = defer_running_sums(fuse_kernels(shard_sums(function, features)))
    program, most = _planned(fused, features, sites), features.most_buffers
    if most and any(len(kernel.buffers) > most for kernel in program.kernels):
        # Sampling, fusion and deferred sums each add to the buffers of a kernel.
        return _planned(shard_sums(function, features, frugal=True), features, sites)
    return program


def _planned(function: Function, features: Features, sites: Sequence[Site]) -> GpuProgram:
    function, moderate = assume_moderate_sizes(function)
    if verifying():
        verify(function)
    planner = HostPlanner(function, features)
    planner.context = replace(planner.context, moderate=moderate, sites=list(sites))
    host = planner.block(function.body)
    kernels = tuple(planner.kernels.values())
    details = max((len(kernel.on_abort.params) - 1 for kernel in kernels), default=0)
    written = written_parameters(function)
    has_stacks = any(site.get("kind") == words.FULL_STACK for site in planner.context.sites)
    manifest = {
        "version": 2 if has_stacks or planner.computes_floats else 1,
        "function": function.name,
        "checkpointed": function.checkpointed,
        "keeps_history": keeps_history(function),
        "serial_tape": bool(planner.context.placement.device_slots),
        "prints": any(isinstance(op, nodes.Print) for op in walk(function.body.ops)),
        "parameters": [
            {**_described(param), "written": place in written}
            for place, param in enumerate(function.body.params)
        ],
        "results": list(map(_described, function.body.yields)),
        "kernels": {kernel.name: kernel.signature() for kernel in kernels},
        "first_cell": words.DETAILS + words.CELL_WORDS * max(details, 0),
        "variables": {name: _variable(value, planner) for value, name in planner.variables.items()},
        "constants": planner.constants,
        "sites": planner.context.sites,
        "host": host,
    }
    return GpuProgram(kernels, manifest)


def manifest_text(program: GpuProgram, **extra: Any) -> str:
    """The file `manifest.json` of an export. `extra` holds what only the target knows."""
    return json.dumps({**program.manifest, **extra}, indent=1) + "\n"


def _described(value: Value) -> dict[str, Any]:
    if not value.is_array:
        return {"name": value.name, "type": value.scalar.dtype.name}
    array = value.array
    layout = {"shape": list(array.shape), "strided": array.strided}
    return {"name": value.name, "type": array.element.dtype.name, **layout}


def _variable(value: Value, planner: HostPlanner) -> dict[str, Any]:
    described = _described(value)
    del described["name"]
    return described | ({"cell": True} if planner.context.placement.on_device(value) else {})


def explain(function: Function, features: Features) -> list[Note]:
    function = expand_for_groups(function)
    shared = share_inner_loops(replace(function, notes=()), features).notes
    return list(dict.fromkeys([*_notes(function, HostPlanner(function, features)), *shared]))


def _notes(function: Function, planner: HostPlanner) -> Iterator[Note]:
    for op in walk(function.body.ops):
        if isinstance(op, nodes.Parallel):
            yield Offloading.KERNEL.at(op.location)
            yield from _kernel_notes(op, planner)
        elif isinstance(op, nodes.Loop) and op in planner.context.placement.serial:
            yield Offloading.ONE_THREAD.at(op.location)


def _kernel_notes(loop: nodes.Parallel, planner: HostPlanner) -> Iterator[Note]:
    if loop.reductions:
        yield Offloading.GROUP_REDUCTION.at(loop.location)
    contended = atomics(planner.context, loop)
    for op in walk(loop.body.ops):
        if isinstance(op, nodes.AddTo):
            what = f"`{op.array.name}`" if op.array.name else "an array"
            what = f"the gradient of {what}" if op.array.array.gradient else what
            shared = Offloading.SUBGROUP_ATOMICS if contended.get(op) else Offloading.ATOMICS
            yield (shared if op in contended else Offloading.OWNED).at(op.location, what)
        elif isinstance(op, nodes.Alloc) and not is_private(op):
            yield Offloading.DEVICE_SCRATCH.at(op.location)
        elif isinstance(op, nodes.Push):
            size = words.WORD_BYTES * sum(words.width(field.scalar) for field in op.operands)
            yield Offloading.THREAD_TAPE.at(op.location, size)
