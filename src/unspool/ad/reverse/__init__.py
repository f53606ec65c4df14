"""Reverse mode. `sweep` walks a scope backwards, and each construct's rule has its own module."""

from unspool.ad.reverse import control, custom, elements, parallel  # noqa: F401 (they register rules)
from unspool.ad.reverse.function import gradient, pullback

__all__ = ["gradient", "pullback"]
