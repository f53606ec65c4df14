"""The elementary functions, written once as IR arithmetic for every back end."""

from unspool.maths.expansion import EXPANSIONS, expand
from unspool.maths.floats import scale

__all__ = ["EXPANSIONS", "expand", "scale"]
