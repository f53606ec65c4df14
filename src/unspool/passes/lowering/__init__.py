"""Legalisation: from the IR that the front end emits to the kernels that back ends run.

races              conflicts between iterations, which come first:
  counters           updates and fetches of shared elements, in order
  logs               the replay of those updates
  watch              the exact test before a loop
  identities         whether two handles are one array, for that test
  lookahead          the slice of a loop that `counters` and `watch` run ahead of it
kernels            the pass, and its fallback to a serial loop
explicit_lengths   the lengths of arrays as scalars
capacities         room for each local array, worked out before the kernel
inspector          hoisted lengths, and loops that measure those which vary
bounds             symbolic bounds on the others
layout             where each array keeps its elements
handles            tags and slots in place of chosen and carried arrays
"""

from unspool.passes.lowering.kernels import as_kernel_code, legalize_kernels
from unspool.passes.lowering.races import resolve_races

__all__ = ["as_kernel_code", "legalize_kernels", "resolve_races"]
