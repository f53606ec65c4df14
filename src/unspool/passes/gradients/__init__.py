"""Passes for what differentiation leaves behind."""
