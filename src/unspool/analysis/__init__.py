"""Facts about IR that several passes need. Nothing here changes a program.

Integers    affine, ranges, lengths
Memory      aliases, effects, overwrites, dependence
Patterns    flows, sums, stencils
Tools       graphs, scopes
"""
