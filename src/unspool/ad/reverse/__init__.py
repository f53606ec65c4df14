"""Reverse mode. Start at `function`, which hands a `program` to a `sweep`.

The sweep walks a scope backwards, and calls the rule of each operation:

    elements   arithmetic, loads and writes
    array_ops  the matrix product, and the other operations on whole arrays
    control    branches and serial loops; `checkpoints` bounds their tape, with `schedule`,
               `state`, `tape_sizes`, `splitting`, `own_rows` and `grown_lists`;
               `fixed_sums` makes its copies round alike
    parallel   parallel loops; `preserve` keeps what their replay reads, in `regions` or
               `sparse_snapshots`
    custom     helpers with a `custom_gradient`

A rule only asks for the forward values that it needs. `storage` serves them all, by a `mincut`.
"""

from unspool.ad.reverse import array_ops, control, custom, elements, parallel  # noqa: F401 (rules)
from unspool.ad.reverse.function import gradient, pullback

__all__ = ["gradient", "pullback"]
