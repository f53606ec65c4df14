"""Tools that tell users what a compiled function does: `checks`, and `explain` with its `meter`."""
