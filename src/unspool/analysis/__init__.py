"""Facts about IR that several passes need. Nothing here changes a program.

Data flow   dataflow, summaries, slices
Integers    affine, ranges, lengths
Memory      aliases, effects, overwrites, dependence
Patterns    reductions, stencils, uniformity, hot_additions
Tools       graphs, scopes
"""
