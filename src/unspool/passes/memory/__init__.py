"""Passes that remove loads and writes, or bring their elements closer."""
