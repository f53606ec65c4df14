"""For tests that need something optional."""

import os

import pytest


def require(present, what):
    """Skip the test unless `present`, or fail it where every tool is meant to be installed."""
    if not present:
        give_up = pytest.fail if os.environ.get("UNSPOOL_REQUIRE_TOOLS") == "1" else pytest.skip
        give_up(f"needs {what}")
