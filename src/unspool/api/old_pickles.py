"""Migration of the pickles of unspool 0.1.0, which have no version and name its private modules.

`install` makes each such name importable again. The classes here only receive the old fields, and
`_rebuild` translates them to version 1 of the format.
"""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any, ClassVar

from unspool.pickling import _unpickle


class _OldRecord:
    step: ClassVar[str]


def _old_step(name: str) -> type[_OldRecord]:
    return type(name, (_OldRecord,), {"step": name})


def _rebuild(recipe: Any, bound: tuple[Any, ...], sources: Any) -> Any:
    state = {
        "function": recipe.function,
        "bound": bound,
        "sources": sources,
        "steps": [(step.step, vars(step)) for step in recipe.steps],
        "device": recipe.device,
        "memory": recipe.memory,
        "check_races": recipe.watch is not None,
    }
    return _unpickle(1, "compiled", state)


def _public(names: str) -> dict[str, str]:
    return {name: f"unspool:{name}" for name in names.split()}


# What each old name stands for. A string says where a thing is now, and is imported on first use.
_OLD_NAMES: dict[str, dict[str, Any]] = {
    "unspool.api.compiled": {"_rebuild": _rebuild},
    "unspool.api.checking": {"_watch_races": True, **_public("check_grad check_races")},
    "unspool.api.transfer": _public("to_device"),
    "unspool.api.transforms": _public("jit grad value_and_grad vjp jvp hvp jacobian"),
    "unspool.language": _public("custom_gradient parallel stop_gradient"),
    "unspool.runtime": {},
    "unspool.runtime.recipes": {
        "Recipe": _OldRecord,
        "Gradient": _old_step("gradient"),
        "Tangent": _old_step("tangent"),
        "Pullback": _old_step("pullback"),
        "DenseJacobian": _old_step("jacobian"),
    },
    # cloudpickle took the result of `check_grad` as bytecode, which uses the rest.
    "unspool.runtime.tracebacks": {"hide_frames": "unspool.dispatch.tracebacks:hide_frames"},
    "unspool.api.checks": {},
    "unspool.api.checks.gradients": {
        "check": "unspool.debug.checks.gradients:check",
        "Report": "unspool.debug.checks.gradients:Report",
    },
}


def install() -> None:
    """Call this once the modules that still exist are imported. They keep their own names."""
    for name in _OLD_NAMES:
        module = sys.modules.setdefault(name, ModuleType(name))
        vars(module)["__getattr__"] = functools.partial(_look_up, name)


def _look_up(module: str, name: str) -> Any:
    if name not in _OLD_NAMES[module]:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    import pkgutil

    found = _OLD_NAMES[module][name]
    return pkgutil.resolve_name(found) if isinstance(found, str) else found
