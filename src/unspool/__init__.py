"""Differentiable parallel kernels from plain Python."""
