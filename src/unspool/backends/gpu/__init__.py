"""What all GPU back ends share: the lowering to kernels, the host driver and device arrays.

Compiling, from `lower`, gives kernels and a manifest:

    placement, plan                which operations the host runs, and its steps
    kernels, thread                the three kinds of kernel, and what one thread of them does
    parameters, storage            how a kernel gets its inputs, and keeps its arrays
    contention, shards             which additions need atomics; copies that keep long sums accurate

Running, from `backend`, follows the manifest:

    executable, host, launches     a call, its steps, and each launch
    tapes, state                   room for history; failures and printed output
    arrays, pool                   device memory

Both sides lay scalars out as `words`. A target takes a `kernel` and provides a `device`.
"""
