"""Passes that reshape loops, or move code out of them.

unswitch               a version of a parallel loop for the usual case
unroll                 short loops, and short axes of parallel ones
parallelize            a serial loop as a parallel one; `serialize` is the reverse
collapse               a serial loop into the parallel loop around it
strip_mining           a parallel loop as a series of shorter ones
fusion                 consecutive parallel loops into one
forward_substitution   a temporary array's elements computed by their readers
hoist                  loop-invariant code motion
running_powers         a power of the counter as a running product
blocked_sums           long float32 sums
late_starts            the first term of one that starts as `None`
"""
