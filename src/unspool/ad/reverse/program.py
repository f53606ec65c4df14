"""The function to be reversed, with a gradient array beside each active array."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from unspool.ad import arrays
from unspool.ad.activity import active_values
from unspool.ad.extremes import select_extremes
from unspool.ad.marks import resolve_marks
from unspool.ad.norms import Radicands
from unspool.ad.reverse.fixed_sums import fix_sums
from unspool.ad.reverse.splitting import SplitFunction, loops_to_split, split_inner_loops
from unspool.analysis.aliases import Aliases
from unspool.analysis.single_assignment import single_assignment_arrays
from unspool.ir import build, nodes
from unspool.ir.core import Function, Op, Value
from unspool.ir.notes import Note, Recording
from unspool.ir.shadows import ShadowRewriter
from unspool.ir.traverse import definitions, walk
from unspool.ir.types import Array


class _Shadows(ShadowRewriter):
    def array_type(self, primal: Array) -> Array:
        return replace(primal, strided=False, gradient=True)

    def shadow_handle(self, op: Op, shadow: Value) -> Op:
        handle = super().shadow_handle(op, shadow)
        return replace(handle, zeroed=True) if isinstance(handle, nodes.Alloc) else handle


class ShadowedFunction:
    """What every sweep over the function knows. A *shadow* is the gradient array of an array."""

    def __init__(
        self,
        function: Function,
        wrt: Sequence[int],
        of: Sequence[int],
        checkpointed: bool,
        in_kernel: bool = False,
    ) -> None:
        def activity(function: Function) -> set[Value]:
            inputs = [function.body.params[place] for place in wrt]
            return active_values(function, inputs, [function.body.yields[place] for place in of])

        def cut() -> Collection[Op]:
            return loops_to_split(function, activity(function), in_kernel) if checkpointed else ()

        function = resolve_marks(function)
        function = select_extremes(function, activity(function), checkpointed)
        function = fix_sums(function, cut)
        split, active = SplitFunction(function), activity(function)
        if checkpointed:
            split = split_inner_loops(function, active, in_kernel)
        if split.function is not function:
            function, active = split.function, activity(split.function)
        source = function.body
        paired = {v for v in active.union(source.params[place] for place in wrt) if v.is_array}
        shadows = _Shadows(paired)

        def body(*params: Value) -> Sequence[Value]:
            for old, new in zip(source.params, params, strict=True):
                if old in paired:
                    type, lengths = shadows.array_type(old.array), build.shape(new)
                    shadow = arrays.allocate(type, lengths, zeroed=True, name=old.name)
                    shadows.shadows[old] = shadow
            return shadows.inline(source, params)

        self.function = replace(function, body=build.block(build.fresh(source.params), body))
        self.active = {shadows[value] for value in active}
        self.shadows = {shadows[old]: shadow for old, shadow in shadows.shadows.items()}
        self.checkpointed = checkpointed
        self.taped = set(shadows.map(split.taped))  # The counters of loops that are taped even so.
        self.in_kernel = in_kernel  # Whether the function is going to be inlined into a kernel.
        self.aliases = Aliases(self.function)
        self.assigned_once = frozenset() if in_kernel else single_assignment_arrays(self.function)
        self.assigned_once |= frozenset(shadows.map(split.assigned_once))
        self.definitions = definitions(self.function.body.ops)
        self.notes: list[Note] = []
        radicands = Radicands(self.function)
        self.under_roots = radicands.under(op for op in radicands.roots if op.result in self.active)

        everything = list(walk(self.function.body.ops))
        kernels = [op for op in self.function.body.ops if in_kernel]
        kernels += [op for op in everything if isinstance(op, nodes.Parallel)]
        # The innermost serial loop around each parallel one.
        self.repeaters = {
            op: loop
            for loop in everything
            if isinstance(loop, nodes.Loop)
            for op in walk(loop.body.ops)
            if isinstance(op, nodes.Parallel)
        }
        seen_outside = nodes.Print | nodes.Callback | nodes.Suspend
        self.prints = any(isinstance(op, seen_outside) for op in everything)
        self.local = {op.result for op in walk(kernels) if isinstance(op, nodes.Alloc)}
        merged = [handle for handle, copy in self.aliases.graph.handles.items() if copy.op.blocks]
        # The arrays that outlive their block, or that a loop carries.
        self.escaping = {root for handle in merged for root in self.aliases.roots(handle)}
        written = (array for op in everything for array in op.effects().writes)
        self._writes = Counter(root for array in written for root in self.aliases.roots(array))
        self._first_writes = set(self._initialisers(self.function.body.ops, set()))

    def _initialisers(self, ops: Sequence[Op], unwritten: set[Value]) -> Iterator[Op]:
        """Each store that is its array's only write, with no serial loop since the allocation."""
        for op in ops:
            if isinstance(op, nodes.Alloc):
                unwritten.add(op.result)
            elif isinstance(op, nodes.Store) and op.array in unwritten:
                yield from [op] if self._writes[op.array] == 1 else []
            repeats = isinstance(op, nodes.Loop)
            for block in op.blocks:
                yield from self._initialisers(block.ops, set() if repeats else unwritten)

    def initialises(self, store: nodes.Store) -> bool:
        """Whether nothing can have been written to the element before, so no gradient is cut."""
        return store in self._first_writes

    def is_local(self, array: Value) -> bool:
        return self.aliases.underlying(array) in self.local

    def note(self, op: Op, decision: Recording, *details: object) -> None:
        self.notes.append(decision.at(op.location, *details))
