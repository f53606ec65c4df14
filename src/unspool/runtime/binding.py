"""Matching a call's arguments to a function's parameters, quickly."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from unspool.errors import CompileError

_Parameter = inspect.Parameter
_VARIADIC = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:
        reason = f"{function!r} is not written in Python, so there is no source to compile"
        raise CompileError(reason, hint="wrap it in a Python function") from None


class Binder:
    """`Signature.bind` is too slow for every call, so it runs once for each form of call."""

    def __init__(self, signature: inspect.Signature, name: str) -> None:
        self.signature = signature
        self.name = name
        parameters = signature.parameters.values()
        self._defaults = tuple(parameter.default for parameter in parameters)
        self._variadic = any(parameter.kind in _VARIADIC for parameter in parameters)
        positional = all(p.kind <= _Parameter.POSITIONAL_OR_KEYWORD for p in parameters)
        self._all_positional = len(parameters) if positional else None
        self._orders: dict[tuple[Any, ...], list[int]] = {}

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        """A value for each parameter."""
        if len(args) == self._all_positional and not kwargs:
            return args
        if self._variadic:
            bound = self._bind(args, kwargs)
            bound.apply_defaults()
            return list(bound.arguments.values())
        form = (len(args), *kwargs)
        if (order := self._orders.get(form)) is None:
            order = self._orders[form] = self._order(len(args), list(kwargs))
        offered = (*args, *kwargs.values(), *self._defaults)
        return [offered[place] for place in order]

    def _order(self, count: int, keywords: list[str]) -> list[int]:
        numbered = {keyword: count + k for k, keyword in enumerate(keywords)}
        places = self._bind(range(count), numbered).arguments
        given = count + len(keywords)
        return [places.get(name, given + k) for k, name in enumerate(self.signature.parameters)]

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> inspect.BoundArguments:
        try:
            return self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}(): {error}") from None
