"""Keeping the compiler's frames out of users' tracebacks."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def hide_frames(error: BaseException) -> None:
    """Call this just before a bare `raise`, which adds no frame of its own.

    Messages name the user's lines themselves. `UNSPOOL_TRACEBACKS=1` keeps the frames.
    """
    if not os.environ.get("UNSPOOL_TRACEBACKS"):
        error.__traceback__ = None
        if error.__cause__ is None:
            error.__suppress_context__ = True


def without_frames(function: Callable[P, R]) -> Callable[P, R]:
    """For functions that users call."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            hide_frames(error)
            raise

    return call
