"""One program out of an optimistic variant and the one that takes over if its guards fail.

    check(a); check(b); lean   ->   if a and b: lean, else: general
    lean; check(no NaN)        ->   lean; if that check failed: general

unspool's driver compiles the second when it is needed, but an export has to hold both.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any

from unspool.backends import sites
from unspool.backends.gpu import words
from unspool.backends.gpu.kernel import Buffer, Features, Kernel
from unspool.backends.gpu.lower.plan import Step
from unspool.backends.gpu.lower.program import GpuProgram, lower
from unspool.errors import InfiniteSlope, WrongAssumption
from unspool.ir import build, ops
from unspool.ir.core import Block, Function, Value
from unspool.ir.types import I64, U32, Array

_WITHOUT_EFFECT = ("apply", "length", "move", "reshape", "history_budget")
_GREATER_OF_BOTH = (
    *("version", "first_cell"),
    *("checkpointed", "keeps_history", "serial_tape", "prints"),
)


def lower_with_fallback(
    optimistic: Function, general: Callable[[], Function], features: Features
) -> GpuProgram:
    lean = lower(optimistic, features)
    most = features.most_buffers
    if most is not None and any(len(kernel.buffers) > most for kernel in lean.kernels):
        return lower(general(), features)  # It fuses fewer loops.
    failures = _sites_raising(WrongAssumption, lean)
    slopes, steps = _sites_raising(InfiniteSlope, lean), lean.manifest["host"]["steps"]
    if not failures and not slopes:
        return lean
    guards = [step for step in steps if step["op"] == "check" and step["site"] in failures]
    prelude = _prelude(steps, guards) if failures else []
    others = [step for step in steps if step not in guards]
    if prelude is None or not (failures | slopes).isdisjoint(_sites_in(others)):
        return lower(general(), features)
    rest = [step for step in others if step not in prelude]
    return _joined(lean, prelude, guards, rest, lower(general(), features, lean.manifest["sites"]))


def _sites_raising(kind: type[Exception], program: GpuProgram) -> set[int]:
    return {k for k, site in enumerate(program.manifest["sites"]) if sites.raises(site, kind)}


def _prelude(steps: Sequence[Step], guards: Sequence[Step]) -> list[Step] | None:
    """The steps that the guards depend on, if they can all come first."""
    needed, found = {guard["operands"][0] for guard in guards}, []
    for step in reversed(steps):
        if not needed.isdisjoint(step["results"]):
            if step["op"] not in _WITHOUT_EFFECT:
                return None
            needed.update(step.get("operands", ()))
            found.append(step)
    return found[::-1] if guards else None


def _sites_in(part: Any) -> list[int]:
    if isinstance(part, list):
        return [site for item in part for site in _sites_in(item)]
    if not isinstance(part, dict):
        return []
    return [part["site"]] if "site" in part else _sites_in(list(part.values()))


def _edited(part: Any, names: Mapping[str, str], kept: Collection[str]) -> Any:
    """`part` under other `names`, and with no release of the arrays that are `kept`."""
    if isinstance(part, list):
        return [_edited(item, names, kept) for item in part]
    if not isinstance(part, dict):
        return names.get(part, part) if isinstance(part, str) else part
    edited = {names.get(key, key): _edited(item, names, kept) for key, item in part.items()}
    if "release" in edited:
        edited["release"] = [name for name in edited["release"] if name not in kept]
    return edited


def _joined(
    lean: GpuProgram, prelude: list[Step], guards: list[Step], rest: list[Step], general: GpuProgram
) -> GpuProgram:
    ours, host = lean.manifest, lean.manifest["host"]
    outer = [*host["params"], *(name for step in prelude for name in step["results"])]
    names = {name: f"{name}_general" for name in general.manifest["variables"]}
    names |= {kernel.name: f"{kernel.name}_general" for kernel in general.kernels}
    names |= dict(zip(general.manifest["host"]["params"], host["params"], strict=True))
    parts = ("host", "constants", "variables")
    theirs = {part: _edited(general.manifest[part], names, outer) for part in parts}
    variables = theirs["variables"] | ours["variables"]
    fallback = [replace(kernel, name=names[kernel.name]) for kernel in general.kernels]

    def or_general(steps: list[Step], holds: str, block: Step, released: Sequence[str]) -> Step:
        """A block that runs `steps`, and then `block` or the general program."""
        results = [f"{holds}_result{k}" for k in range(len(host["yields"]))]
        for name, *yields in zip(results, block["yields"], theirs["host"]["yields"], strict=True):
            variables[name] = variables[yields[1]] | variables[yields[0]]
        arms = {"then": block | {"params": []}, "else": theirs["host"] | {"params": []}}
        choice = {"op": "if", "operands": [holds], "results": results, **arms}
        arrays = [name for name in (*released, *results) if "shape" in variables[name]]
        return {"steps": [*steps, choice], "yields": results, "release": arrays}

    block = _edited(host | {"steps": rest}, {}, outer)
    if slopes := _sites_raising(InfiniteSlope, lean):
        fallback.append(kernel := _pardoning_kernel(slopes))
        launch = {"kernel": kernel.name, "buffers": [["state"]], "scalars": [["result", 0]]}
        verdict = [
            {"op": "serial", **launch, "locals": [], "results": ["%finite_cell"]},
            {"op": "fetch", "operands": ["%finite_cell"], "type": "bool", "results": ["%finite"]},
        ]
        variables |= {"%finite_cell": {"type": "bool", "cell": True}, "%finite": {"type": "bool"}}
        kept = {"steps": [], "yields": block["yields"]}
        block = or_general(block["steps"] + verdict, "%finite", kept, block.get("release", ()))
    if guards:
        steps, condition = _edited(prelude, {}, outer), guards[0]["operands"][0]
        for k, guard in enumerate(guards[1:]):
            operands, condition = [condition, guard["operands"][0]], f"%holds{k}"
            step = {"op": "apply", "primitive": "and", "operands": operands, "type": "bool"}
            steps.append(step | {"results": [condition]})
            variables[condition] = {"type": "bool"}
        block = or_general(steps, condition, block, outer)

    manifest = ours | {key: max(ours[key], general.manifest[key]) for key in _GREATER_OF_BOTH}
    manifest |= {
        "kernels": {kernel.name: kernel.signature() for kernel in (*lean.kernels, *fallback)},
        "variables": variables,
        "constants": ours["constants"] | theirs["constants"],
        "sites": general.manifest["sites"],
        "host": block | {"params": host["params"]},
    }
    return GpuProgram(lean.kernels, manifest, tuple(fallback))


def _pardoning_kernel(slopes: Collection[int]) -> Kernel:
    """Gives false, and clears the failure, if a thread has failed at one of these sites."""
    state, cell = Value(Array(U32, (None,)), "state"), Value(I64, "result0_cell")

    def clear() -> None:
        for word in range(words.DETAILS):
            build.store(state, [word], 0)

    def body() -> None:
        site, has_failed = (build.load(state, [word]) for word in (words.SITE, words.FAILED))
        is_slope = reduce(or_, (ops.eq(site, number) for number in sorted(slopes)))
        pardoned = ops.ne(has_failed, 0) & is_slope
        build.if_(pardoned, clear)
        words.write(state, cell, ~pardoned)

    buffer, nothing = Buffer(state, written=True, atomic=False, aliased=False), Block((), (), ())
    main = build.block((), body)
    return Kernel("finite_slopes", None, 1, (buffer,), (cell,), (), main, (), nothing, nothing)
