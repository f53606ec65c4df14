"""Passes that reshape loops, or move code out of them."""
