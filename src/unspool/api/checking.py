"""`check_grad` and `check_races`. Each works as a decorator, bare or with options."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, Unpack, overload

from unspool.api.compiled import Compiled
from unspool.api.transforms import Keeps, Options, jit, value_and_grad
from unspool.dispatch.specialization import Specialization
from unspool.dispatch.tracebacks import without_frames

if TYPE_CHECKING:
    from unspool.debug.checks.gradients import Report

P = ParamSpec("P")
R = TypeVar("R")


class _Reports(Protocol):
    def __call__(self, f: Callable[P, Any], /) -> Callable[P, Report]: ...


@overload
def check_grad(f: Callable[P, Any], **options: Unpack[Options]) -> Callable[P, Report]: ...
@overload
def check_grad(**options: Unpack[Options]) -> _Reports: ...
def check_grad(f: Any = None, **options: Unpack[Options]) -> Any:
    """A report on `f`'s gradient at the arguments, which lists any kinks.

    Raises `CheckError` if the gradient is not finite, or disagrees with finite differences.
    """
    if "has_aux" in options:
        raise TypeError("`check_grad` takes no `has_aux`: check `lambda ...: f(...)[0]`")
    if f is None:
        return lambda f: check_grad(f, **options)
    derivative = value_and_grad(f, **options)

    @without_frames
    @functools.wraps(f, updated=())
    def report(*args: Any, **kwargs: Any) -> Report:
        from unspool.debug.checks.gradients import check

        return check(derivative._dispatcher, derivative._bound + args, kwargs)

    return report


@overload
def check_races(f: Callable[P, R], *, device: str | None = None) -> Compiled[P, R]: ...
@overload
def check_races(*, device: str | None = None) -> Keeps: ...
def check_races(f: Any = None, *, device: str | None = None) -> Any:
    """`f`'s result. Raises `CheckError` first if iterations of a parallel loop conflict."""
    if f is None:
        return lambda f: check_races(f, device=device)
    return jit(f, device=device)._with(watch=_watch_races)


def _watch_races(specialization: Specialization) -> Callable[[Sequence[Any]], None]:
    from unspool.debug.checks.races import RaceWatch

    return RaceWatch(specialization)
