"""Turning array operations into loops: `lowering` says when, and `tiling` makes products fast."""
