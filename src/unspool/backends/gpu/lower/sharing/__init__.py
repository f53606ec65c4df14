"""Incremental flattening, after Futhark: a short parallel loop shares out its inner loops' trips.

parallel(n) i:                   if n is small and the inner loops are long:
    s = loop(m) j: f(i, j)   ->      parallel(parts, n) p, i: sums[p, i] = a part of the loop
    g(i, s)                          parallel(n) i: g(i, the total of sums[:, i])
                                 else: as it was

lone_loops      a loop outside any kernel counts as a kernel of one iteration
normal_forms    a search over several axes becomes one loop, and a flag a reduction
untaping        an iteration's tape is recomputed or kept in arrays, so that trips need no order
versioning      a row that starts anywhere is told from one that wraps round
distribution    a recurrence is parted from the independent work in its loop
rankings        a search becomes a reduction
unbranching     loops are lifted out of branches
fission         the kernel is cut at each loop that is shared
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import combinations

from unspool.analysis.aliases import Aliases
from unspool.analysis.dependence import Footprint
from unspool.analysis.hot_additions import float32_additions
from unspool.analysis.reductions import is_sum
from unspool.analysis.slices import Slices
from unspool.backends.gpu.kernel import Features
from unspool.backends.gpu.lower.sharing import estimates
from unspool.backends.gpu.lower.sharing.distribution import distribute_loops, shareable_loops
from unspool.backends.gpu.lower.sharing.fission import Fission
from unspool.backends.gpu.lower.sharing.lone_loops import as_kernel, lone_loops
from unspool.backends.gpu.lower.sharing.normal_forms import normalize_loops
from unspool.backends.gpu.lower.sharing.rankings import rank_searches
from unspool.backends.gpu.lower.sharing.unbranching import lift_loops
from unspool.backends.gpu.lower.sharing.untaping import without_tape
from unspool.backends.gpu.lower.sharing.versioning import version_loops
from unspool.errors import Location
from unspool.ir import build, nodes, ops
from unspool.ir.core import FALSE, Block, Function, Op, Value, emit
from unspool.ir.notes import Offloading
from unspool.ir.traverse import Rewriter, captures, outermost_loops, walk
from unspool.ir.types import I64
from unspool.passes.dead_code import remove_dead_code
from unspool.passes.editing import edit, noted, outermost_kernels
from unspool.passes.loops.blocked_sums import block_sums
from unspool.passes.scalars.simplify import simplify

_FEW_ITERATIONS = 2**15
_LONG_ITERATION = 2**12  # Operations. A shorter one ends sooner than the further launches would.
_MOST_BYTES = 2**26  # Of the local arrays that pass from one kernel to the next.
_OWN_BUFFERS = 4  # A kernel's state, partial results, local arrays and the keys of its samples.


def share_inner_loops(function: Function, features: Features) -> Function:
    sharer = _Sharer(function, features)
    shared = edit(function, sharer.change)
    return noted(shared, [Offloading.SHARED_TRIPS.at(location) for location in sharer.places])


class _Sharer:
    def __init__(self, function: Function, features: Features) -> None:
        self.function, self.features = function, features
        self.aliases = Aliases(function)
        self.places: list[Location | None] = []
        self.lone_loops = lone_loops(function, features)

    def change(self, op: Op) -> Sequence[Value] | None:
        if isinstance(op, nodes.Parallel):
            return self.shared(op, op)
        if isinstance(op, nodes.Loop) and op in self.lone_loops:
            return self.shared(as_kernel(op), op)
        return None

    def shared(self, op: nodes.Parallel, original: Op) -> Sequence[Value] | None:
        """Emit both versions of `original`, whose results `op` gives, if it can have a second."""
        if not self.is_promising(op):
            return None
        params = captures([op])
        source = _unblocked(Function("", Block(tuple(params), (op,), op.results)))
        alone = without_tape(normalize_loops(source))
        if alone is None:
            return None
        alone = remove_dead_code(simplify(alone))
        if not outermost_kernels(alone.body.ops):
            return None
        alone = version_loops(alone, self.fixed_order)
        alone = distribute_loops(alone, self.fixed_order)
        alone, rankings = rank_searches(alone, self.fixed_order)
        loops = shareable_loops(alone, self.fixed_order)
        loops += (op for op in outermost_loops(alone.body.ops) if op.counter in rankings)
        fission = Fission(lift_loops(alone, loops), {loop.counter for loop in loops}, rankings)
        if not fission.loops:
            return None
        shared = block_sums(remove_dead_code(simplify(fission.function())))
        most = self.features.most_buffers
        if most and any(_most_buffers(each) > most for each in outermost_kernels(shared.body.ops)):
            return None
        self.places += [loop.location for loop in fission.loops]

        given = Rewriter()
        given.bind(fission.params, params)
        given.run([*fission.prologue, *fission.estimating])
        iterations = estimates.product(op.extents)
        work = fission.work(fission.loops, given)
        budget = emit(nodes.HistoryBudget(results=(Value(I64),))).result
        room = estimates.product([iterations, fission.bytes_each(given)])
        few = (iterations > 0) & (iterations < _FEW_ITERATIONS)
        pays = few & (work >= _LONG_ITERATION) & (room <= ops.minimum(budget // 2, _MOST_BYTES))

        def together() -> list[Value]:
            pairs = zip(Rewriter().inline(shared.body, params), original.results, strict=True)
            return [build.cast(value, result.scalar) for value, result in pairs]

        return build.if_(pays, together, lambda: Rewriter().copy(original))

    def is_promising(self, kernel: nodes.Parallel) -> bool:
        """The later steps take the arrays that it captures to be distinct, as arguments are."""
        footprint = Footprint(kernel, self.aliases)
        loops = [loop for loop in outermost_loops(kernel.body.ops) if loop.stop is FALSE]
        if estimates.is_at_most(loops, _LONG_ITERATION):
            return False
        if any(op.effects().prints for op in walk(kernel.body.ops)):  # A barrier does too.
            return False
        arrays = [value for value in captures([kernel]) if value.is_array]
        return not any(
            self.aliases.may_alias(a, b) and (footprint.may_write(a) or footprint.may_write(b))
            for a, b in combinations(arrays, 2)
        )

    @cached_property
    def fixed_order(self) -> Collection[Location | None]:
        """The lines of float sums that decide something and are computed twice, as by a replay.

        Both must round alike. A test for zero only guards a product, and rounding makes no NaN.
        """
        function = _unblocked(self.function)
        deciding = Slices(function).affecting_control(apart_from=[ops.isnan], guards=False)
        counts: dict[Location | None, int] = defaultdict(int)
        for kernel in walk(function.body.ops):
            if isinstance(kernel, nodes.Parallel):
                for loop in outermost_loops(kernel.body.ops):
                    sums = (carry for carry in loop.carries if is_sum(loop, carry))
                    counts[loop.location] += any(carry.result in deciding for carry in sums)
        for loop in self.lone_loops:  # Their order is the program's own, even without a replay.
            counts[loop.location] += 2 * any(
                is_sum(loop, c)
                for c in loop.carries
                if c.result in deciding and c.result.scalar.is_float
            )
        return {location for location, count in counts.items() if count > 1}


def _most_buffers(kernel: nodes.Parallel) -> int:
    """Each array that gains float32 terms may yet be given totals for its samples."""
    arrays = {value for value in captures([kernel]) if value.is_array}
    sampled = arrays.intersection(op.array for op, _ in float32_additions([kernel]))
    return len(arrays) + len(sampled) + _OWN_BUFFERS


def _unblocked(function: Function) -> Function:
    """Undo `block_sums`, whose flushes go by a counter that is about to change."""
    return edit(function, lambda op: op.blocks[1].yields if isinstance(op, nodes.Flush) else None)
