"""Passes on arrays: most remove loads and writes, or bring their elements closer.

local_arrays      scalar replacement of small arrays
fixed_addresses   scalar promotion of an element that a loop updates
cells             the rewriter that those two share
reuse             store-to-load forwarding, and the merging of writes
needless_writes   dead-store elimination
snapshots         copy propagation for arrays
rows              a local copy of a row that an iteration revisits
lazy_zeros        clearing a stack only as far as it is used
blocked_arrays    long float32 sums into arrays
summed_arrays     turning sums into the form that it knows
summed_views      the same for sums through a view that a loop makes
chosen_sums       and for those into an array that a loop chooses
listed_sums       long sums within one thread, by sampling, with `draws` and `listed_totals`
list_room         the capacity of the lists in a kernel
"""
