"""Python source to IR, by running the program on symbolic values."""

from unspool.frontend.trace import Trace, trace

__all__ = ["Trace", "trace"]
