"""The pickle format, which names no private class or module.

Each object is a call of `unspool._unpickle(version, kind, state)`, where `state` is a dict of plain
data and of the user's own objects. docs/internals/pickles.md describes each kind.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

VERSION = 1

State = dict[str, Any]
Reduced = tuple[Callable[..., Any], tuple[Any, ...]]
_Loader = TypeVar("_Loader", bound=Callable[..., Any])

_LOADERS: dict[str, Callable[..., Any]] = {}


def reduced(kind: str, **state: Any) -> Reduced:
    """What a `__reduce__` returns."""
    return _unpickle, (VERSION, kind, state)


def loads(kind: str) -> Callable[[_Loader], _Loader]:
    """Decorate the function that rebuilds a `kind`. It takes the state as keyword arguments."""

    def register(loader: _Loader) -> _Loader:
        _LOADERS[kind] = loader
        return loader

    return register


def _unpickle(version: int, kind: str, state: State) -> Any:
    if version > VERSION:
        from pickle import UnpicklingError

        raise UnpicklingError(
            f"a newer unspool made this pickle: its format is version {version}, and this one "
            f"reads up to version {VERSION}\nhint: upgrade unspool where the pickle is loaded"
        )
    return _LOADERS[kind](**state)


_unpickle.__module__ = "unspool"
