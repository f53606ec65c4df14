"""Facts about IR that several passes need. Nothing here changes a program.

Data flow   dataflow, summaries, slices, decisions, congruence, numbering
Integers    affine, ranges, constraints, lengths, integrality
Memory      aliases, effects, overwrites, single_assignment, dependence, conflicts
Patterns    reductions, searches, updates, stencils, uniformity
Long sums   array_sums, first_terms, hot_additions, replays
Tools       chunks, graphs, scoped_table
"""
