"""Passes on scalar arithmetic and the branches round it."""
