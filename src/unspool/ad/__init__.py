"""Automatic differentiation, from IR to IR. Both modes use the one table in `partials`."""

from unspool.ad.forward import forward
from unspool.ad.reverse import gradient, pullback

__all__ = ["forward", "gradient", "pullback"]
