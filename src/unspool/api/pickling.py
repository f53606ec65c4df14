"""What a worker process needs in order to compile a function that it is sent."""

from __future__ import annotations

import contextlib
import functools
import linecache
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any


def named_like(function: Callable[..., Any]) -> object:
    """Whatever now has the name that pickle would look `function` up by."""
    try:
        module = sys.modules[function.__module__]
        return functools.reduce(getattr, function.__qualname__.split("."), module)
    except (KeyError, AttributeError):
        return None


def renamed(function: Any, qualname: str) -> FunctionType:
    copy = FunctionType(
        function.__code__,
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    functools.update_wrapper(copy, function)
    if not hasattr(function, "__wrapped__"):
        del copy.__wrapped__  # type: ignore[attr-defined]
    copy.__kwdefaults__ = function.__kwdefaults__
    copy.__qualname__ = qualname
    return copy


def sources(function: Callable[..., Any]) -> dict[str, list[str]]:
    """The script or notebook cells behind `function`. Workers can import all other source."""
    found: list[Any] = [function]
    for each in found:
        found += [other for other in _references(each) if not any(other is f for f in found)]
    functions = (each for each in found if isinstance(each, FunctionType))
    files = {f.__code__.co_filename for f in functions if f.__module__ == "__main__"}
    return {file: lines for file in files if (lines := linecache.getlines(file))}


def provide(sources: dict[str, list[str]]) -> None:
    for file, lines in sources.items():
        if not linecache.getlines(file):
            # With no time of modification, linecache never looks for the file.
            linecache.cache[file] = (sum(map(len, lines)), None, lines, file)


def _references(value: Any) -> Iterator[Any]:
    """The functions and classes of the main module that `value` can reach in one step."""
    reachable = [getattr(value, name, None) for name in ("__wrapped__", "__func__", "func", "fget")]
    if isinstance(value, type):
        reachable += vars(value).values()
    elif isinstance(value, FunctionType):
        reachable += [value.__globals__.get(name) for name in _names(value.__code__)]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):
                reachable.append(cell.cell_contents)
    for other in reachable:
        if isinstance(other, property) or (callable(other) and _in_main(other)):
            yield other


def _in_main(value: Any) -> bool:
    return getattr(value, "__module__", None) == "__main__"


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
