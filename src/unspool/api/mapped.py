"""The function that `vmap` compiles."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from unspool import pickling
from unspool.api import shipping
from unspool.dispatch.binding import signature_of
from unspool.staging.steps import Batch, Wrt


class Mapped(shipping.Wrapper):
    """It has the parameters of the function that it maps, and only the front end calls it."""

    def __init__(self, function: Callable[..., Any], over: Wrt) -> None:
        functools.update_wrapper(self, function, updated=())
        self._over = over

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("only compiled code can call this function")

    @property
    def __signature__(self) -> Any:
        return signature_of(self.__wrapped__)

    @property
    def __unspool_parts__(self) -> tuple[Any, ...]:
        return self.__wrapped__, (Batch(self._over),), (), None

    def __reduce__(self) -> pickling.Reduced:
        function = shipping.findable(self.__wrapped__)
        return pickling.reduced("mapped", function=function, over=self._over)


pickling.loads("mapped")(Mapped)
