"""Paths that fork and meet, and how any object crosses a join as IR values.

`merging` is the way in. It finds common `abstract_types` for the variables, and closes the `paths`.
"""
