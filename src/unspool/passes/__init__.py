"""The optimiser. Each pass is a function from IR to IR that keeps parameters and yields.

`optimize` and `finish` below give the order. The folders group the passes by what they work on.
`dead_code` and `speculation` stand beside them, and `editing` has the tools that all share.

No pass changes a result, beyond the order of a sum and what `rounding` and `running_powers` do, nor
which error a serial program raises. `UNSPOOL_VERIFY=1` verifies the IR after each pass that changed
it, and `UNSPOOL_DUMP_IR=1` prints it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial, update_wrapper

from unspool.ir.core import Function
from unspool.ir.printer import show
from unspool.ir.verifier import InvalidIR, Level, verify, verifying
from unspool.passes.array_lowering.common_operations import share_array_operations
from unspool.passes.array_lowering.complex_products import scan_complex_products
from unspool.passes.array_lowering.fission import batch_products
from unspool.passes.array_lowering.long_products import scan_long_products
from unspool.passes.array_lowering.lowering import lower_array_ops, lower_small_array_ops
from unspool.passes.array_lowering.ordered_stores import sort_ordered_stores
from unspool.passes.calls import remove_calls
from unspool.passes.calls.callbacks import issue_tickets
from unspool.passes.dead_code import remove_dead_code
from unspool.passes.gradients.finite_slopes import assume_finite_slopes
from unspool.passes.gradients.scatter_to_gather import gather_stencils
from unspool.passes.gradients.sinking import sink_into_branches
from unspool.passes.gradients.strip import (
    spell_out_tangent_products,
    strip_derivative_marks,
    strip_prints,
)
from unspool.passes.loops.blocked_sums import block_sums
from unspool.passes.loops.collapse import collapse_nests
from unspool.passes.loops.forward_substitution import substitute_temporaries
from unspool.passes.loops.fusion import fuse_parallel_loops
from unspool.passes.loops.hoist import hoist_invariants
from unspool.passes.loops.late_starts import add_first_terms, size_placeholders
from unspool.passes.loops.parallelize import parallelize_host_loops
from unspool.passes.loops.running_powers import multiply_up_powers
from unspool.passes.loops.unroll import unroll_short_axes, unroll_short_loops
from unspool.passes.loops.unswitch import unswitch_unlikely
from unspool.passes.lowering import as_kernel_code, legalize_kernels, resolve_races
from unspool.passes.memory.blocked_arrays import block_array_sums
from unspool.passes.memory.chosen_sums import unswitch_sums
from unspool.passes.memory.fixed_addresses import carry_fixed_addresses
from unspool.passes.memory.lazy_zeros import zero_stacks_lazily
from unspool.passes.memory.list_room import make_room_for_lists
from unspool.passes.memory.listed_sums import list_replayed_sums
from unspool.passes.memory.local_arrays import dissolve_small_arrays
from unspool.passes.memory.needless_writes import drop_unread_writes, skip_zero_fills
from unspool.passes.memory.reuse import merge_writes, reuse_loads
from unspool.passes.memory.rows import stage_rows
from unspool.passes.memory.summed_arrays import sum_in_place, sum_in_place_in_kernels
from unspool.passes.memory.summed_views import hoist_summed_views
from unspool.passes.scalars.branches import flatten_branches
from unspool.passes.scalars.rounding import (
    cancel_squared_roots,
    fuse_multiply_adds,
    multiply_by_inverse_roots,
)
from unspool.passes.scalars.simplify import simplify
from unspool.passes.speculation import assume_equal_lengths, assume_indices_in_range

__all__ = [
    "as_kernel_code",
    "finish",
    "issue_tickets",
    "legalize_kernels",
    "make_room_for_lists",
    "optimize",
    "optimize_kernel_code",
    "remove_calls",
    "strip_prints",
]

Pass = Callable[[Function], Function]


def optimize(function: Function, optimistic: bool = False) -> Function:
    """Improve a program and keep its derivatives as they are: this comes before differentiation.

    An `optimistic` result has fewer checks, but raises `WrongAssumption`, before it has done
    anything, for arguments with which an index might be negative or out of range.
    """
    function = _run(function, remove_calls, resolve_races, unswitch_unlikely, level=Level.TRACED)
    function = _run(function, batch_products, level=Level.TRACED)
    function = _run(function, add_first_terms, sum_in_place_in_kernels, level=Level.TRACED)
    function = _run(function, legalize_kernels, flatten_branches, simplify)
    function = _phase(function, lower_small_array_ops, unroll_short_loops, dissolve_small_arrays)
    function = _run(function, add_first_terms)  # Small arrays have now become scalars.
    if optimistic:
        for _ in range(2):  # Knowing some lengths can make others computable on entry.
            function = _phase(function, assume_equal_lengths)
        function = _phase(function, assume_indices_in_range)
    function = _run(function, remove_dead_code)
    function = _phase(function, dissolve_small_arrays, flatten_branches, parallelize_host_loops)
    if function.for_gpu:
        function = _phase(function, scan_long_products, sort_ordered_stores)
    function = _phase(function, collapse_nests, substitute_temporaries)
    if function.for_gpu:
        function = _phase(function, scan_complex_products)
    function = _phase(function, unroll_short_axes, fuse_parallel_loops)
    function = _phase(function, share_array_operations, reuse_loads, hoist_invariants)
    function = _phase(function, cancel_squared_roots, size_placeholders)
    function = _phase(_run(function, remove_dead_code), sum_in_place)
    function = _phase(function, merge_writes, carry_fixed_addresses, multiply_by_inverse_roots)
    return _run(function, remove_dead_code)


def optimize_kernel_code(function: Function) -> Function:
    """As `optimize`, for code that is going into a kernel, where other iterations add to arrays."""
    function = _run(function, flatten_branches, simplify)
    function = _phase(function, lower_small_array_ops, unroll_short_loops, dissolve_small_arrays)
    function = _phase(function, remove_dead_code, dissolve_small_arrays, flatten_branches)
    function = _phase(function, reuse_loads, hoist_invariants)
    function = _phase(function, cancel_squared_roots, multiply_by_inverse_roots)
    return _run(function, remove_dead_code)


def finish(
    function: Function, finite_slopes: bool = False, libraries: bool = False, barriers: bool = True
) -> Function:
    """Make a program ready for a back end. The result can no longer be differentiated.

    With `finite_slopes` a derivative is faster, but raises `InfiniteSlope` if it holds a NaN.
    With `libraries` it is for the CPU, and may call BLAS and LAPACK.
    Without `barriers`, the threads of a GPU never wait for each other within an iteration.
    """
    function = _run(function, strip_derivative_marks, flatten_branches, simplify)
    lower = partial(lower_array_ops, libraries=libraries, barriers=barriers)
    update_wrapper(lower, lower_array_ops)
    function = _phase(function, skip_zero_fills, lower)
    function = _run(function, drop_unread_writes, sink_into_branches, remove_dead_code)
    gather = update_wrapper(partial(gather_stencils, on_cpu=libraries), gather_stencils)
    function = _phase(function, skip_zero_fills, zero_stacks_lazily, gather)
    function = _phase(function, dissolve_small_arrays, fuse_parallel_loops)
    function = _phase(function, reuse_loads, hoist_invariants)
    function = _phase(function, merge_writes, carry_fixed_addresses)
    function = _phase(function, dissolve_small_arrays, stage_rows, hoist_invariants)
    if finite_slopes:
        function = _run(function, assume_finite_slopes)
    function = _phase(function, unswitch_sums, hoist_summed_views)
    function = _phase(function, block_array_sums, list_replayed_sums)
    function = _run(function, skip_zero_fills, fuse_multiply_adds, remove_dead_code)
    function = _run(function, multiply_up_powers)
    return _run(function, spell_out_tangent_products, block_sums)


def _phase(function: Function, *passes: Pass) -> Function:
    """Run some passes, and simplify if they found anything to do."""
    changed = _run(function, *passes)
    return function if changed is function else _run(changed, simplify)


def _run(function: Function, *passes: Pass, level: Level = Level.LEGAL) -> Function:
    for step in passes:
        before, function = function, step(function)
        if function is not before:
            _inspect(function, step.__name__, level)
    return function


def _inspect(function: Function, step: str, level: Level) -> None:
    if os.environ.get("UNSPOOL_DUMP_IR"):
        print(f"# after {step}\n{show(function)}", file=sys.stderr)
    if verifying():
        try:
            verify(function, level)
        except InvalidIR as error:
            raise InvalidIR(f"after {step}: {error}") from None
