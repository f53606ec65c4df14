"""Kernel fusion with shifted grids (Manjikian and Abdelrahman), also from one trip into the next.

    parallel(n) i: a[i] = f(i)              parallel(max(n, m + 1)) u:
    parallel(m) j: g(a[j + 1])        ->        if u < n: a[u] = f(u)
                                                if 0 <= u - 1 < m: g(a[u])

A launch costs more than a small kernel's work, so idle threads at the edges are a good price. In a
time loop, the last kernel of a trip is put off and joins the first of the next, as in software
pipelining. An array that only carries values from the first to the last is then double-buffered.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial, reduce

from unspool.analysis.affine import Affine, Affines
from unspool.analysis.dependence import Dependences, Footprint, separates
from unspool.analysis.slices import Slices
from unspool.analysis.summaries import effects_of
from unspool.backends.gpu.kernel import Cleanup, ThreadIndex
from unspool.backends.gpu.lower.stray_accesses import (
    gather_stray_accesses,
    is_single,
    without_atomic,
)
from unspool.ir import build, nodes, ops
from unspool.ir.core import TRUE, Apply, Block, Function, Op, Value, at, collect, emit
from unspool.ir.traverse import Rewriter, captures, definitions, edited, uses, walk
from unspool.ir.types import I64

_LARGEST_KERNEL = 300  # In operations.
_PLAIN = (Apply, nodes.Access, nodes.If, nodes.Dim, nodes.Check, nodes.Index, ThreadIndex)

_MayAlias = Callable[[Value, Value], bool]


def fuse_kernels(function: Function) -> Function:
    function = gather_stray_accesses(function)
    if sum(isinstance(op, nodes.Parallel) for op in walk(function.body.ops)) < 2:
        return function
    function = replace(function, body=_Neighbours(function).block(function.body))
    return replace(function, body=replace(function.body, ops=_Pipeliner(function).pipelined()))


def _is_plain(op: Op) -> bool:
    """Whether it is a kernel whose work is so little that its launch matters."""
    if not isinstance(op, nodes.Parallel) or isinstance(op, Cleanup):
        return False
    return all(isinstance(inner, _PLAIN) for inner in walk(op.body.ops))


def _can_wait(op: Op) -> bool:
    """Whether it is a plain kernel that later code may join or pass.

    Later accesses may rely on a kernel's checks, as its reversal does, so those must come first.
    """
    return _is_plain(op) and not any(effects_of(inner).is_observable for inner in walk([op]))


def _arrays(op: Op) -> dict[Value, bool]:
    """The handles that `op` uses, and whether it writes through each."""
    found: dict[Value, bool] = {}
    for effects in map(effects_of, walk([op])):
        found = dict.fromkeys(effects.reads, False) | found | dict.fromkeys(effects.writes, True)
    return found


def _conflicts(first: Op, second: Op, may_alias: _MayAlias) -> list[tuple[Value, Value]]:
    ours, theirs = _arrays(first), _arrays(second)
    return [(a, b) for a in ours for b in theirs if (ours[a] or theirs[b]) and may_alias(a, b)]


def _reached_by(footprint: Footprint, array: Value, handle: Value) -> bool:
    return footprint.reaches(handle, array)


class _KernelFuser:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.known = Dependences(function)

    @cached_property
    def exact(self) -> set[Hashable]:
        """What a replay, which may be fused otherwise, must round as the first run did."""
        return Slices(self.function).affecting_control() if self.function.checkpointed else set()

    def can_pass(self, op: Op, kernel: nodes.Parallel, may_alias: _MayAlias) -> bool:
        """Whether `op`, which follows `kernel`, may run before it instead."""
        if not set(kernel.results).isdisjoint(uses(op)):
            return False
        return not _conflicts(kernel, op, may_alias)

    def shifts(
        self,
        first: nodes.Parallel,
        second: nodes.Parallel,
        conflicts: Sequence[tuple[Value, Value]],
        varying: Collection[Value] = (),
    ) -> list[int] | None:
        """How far the indices of `second` must be ahead for one thread to have each element."""
        rank = len(first.extents)
        totals = zip(
            first.results + second.results, first.reductions + second.reductions, strict=True
        )
        if any(
            how is ops.add and total.scalar.is_float and total in self.exact
            for total, how in totals
        ):
            return None
        if not set(first.results).isdisjoint(uses(second)):
            return None
        if sum(1 for _ in walk([first, second])) > _LARGEST_KERNEL:
            return None
        if not all(self.are_unreshaped(a, b) for a, b in conflicts if a is not b or a in varying):
            return None
        if is_single(first) or is_single(second):
            grid, single = (second, first) if is_single(first) else (first, second)
            sides = [(b, a) if grid is second else (a, b) for a, b in conflicts]
            beside = all(self.lies_beside(grid, single, *arrays, varying) for arrays in sides)
            return [0] * len(grid.extents) if beside else None
        if len(second.extents) != rank:
            return None
        if not conflicts:  # Nothing shows that two grids of several axes have like shapes.
            return [0] * rank if rank == 1 or first.extents == second.extents else None
        before, after = self.known.footprint(first), self.known.footprint(second)
        pairs = [(before.accesses[a], after.accesses[b]) for a, b in conflicts]
        forms, shifts = _on_one_grid(first, second, [0] * rank), [0] * rank
        for ours, theirs in zip(pairs[0][0][0].indices, pairs[0][1][0].indices, strict=False):
            for axis, index in enumerate(first.body.params):
                if forms[ours].factor(index) == 1:
                    shifts[axis] = forms[ours].offset - forms[theirs].offset
        forms, moving = (
            _on_one_grid(first, second, shifts),
            {*before.inside, *after.inside, *varying},
        )
        apart = (separates(first.body.params, a + b, moving, forms) for a, b in pairs)
        return shifts if all(apart) else None

    def lies_beside(
        self,
        grid: nodes.Parallel,
        single: nodes.Parallel,
        swept: Value,
        touched: Value,
        varying: Collection[Value],
    ) -> bool:
        """Whether the elements that `single` touches are outside those that `grid` sweeps."""
        forms, extents = self.known.forms, dict(zip(grid.body.params, grid.extents, strict=True))
        for op in walk([grid, single]):
            forms.learn(op)

        def differ(moving: Affine, fixed: Affine) -> bool:
            gaps = [moving - fixed, fixed - moving]  # They differ if one of these is positive.
            for index in extents.keys() & moving.terms.keys():
                if moving.factor(index) != 1:
                    return False
                least = moving.without(index)
                gaps = [least - fixed, fixed - least - forms[extents[index]] + 1]
            steady = not any(atom in varying for atom in fixed.terms)
            return steady and any(not gap.terms and gap.offset > 0 for gap in gaps)

        return all(
            any(differ(forms[i], forms[j]) for i, j in zip(a.indices, b.indices, strict=True))
            for a in self.known.footprint(grid).accesses[swept]
            for b in self.known.footprint(single).accesses[touched]
        )

    def are_unreshaped(self, *handles: Value) -> bool:
        """Whether none is reshaped, so that equal indices mean one element of one array."""
        return not any(map(self.known.aliases.graph.is_reshaped, handles))

    def without_atomics(self, kernel: nodes.Parallel) -> nodes.Parallel:
        """The kernel with loads and stores for the additions that need no atomics.

        They need none in the fused kernel either, but its handles could no longer show that.
        """
        footprint, forms = self.known.footprint(kernel), Affines()
        for op in walk([kernel]):
            forms.learn(op)

        def change(op: Op) -> list[Op] | None:
            if isinstance(op, nodes.AddTo) and footprint.owns(op.array, kernel.body.params, forms):
                return without_atomic(op)
            return None

        return replace(kernel, blocks=(replace(kernel.body, ops=edited(kernel.body.ops, change)),))


def _on_one_grid(first: nodes.Parallel, second: nodes.Parallel, shifts: Sequence[int]) -> Affines:
    forms = Affines()
    for ours, theirs, shift in zip(first.body.params, second.body.params, shifts, strict=True):
        forms.equate(theirs, Affine({ours: 1}, shift))
    for op in walk([first, second]):
        forms.learn(op)
    return forms


def _with_rank(kernel: nodes.Parallel, rank: int) -> nodes.Parallel:
    """A grid of one iteration can have any number of axes."""
    if len(kernel.extents) == rank:
        return kernel
    zeros = [build.i64(0) for _ in kernel.extents]
    indices = [Value(I64) for _ in range(rank)]
    body = build.block(indices, lambda *_: Rewriter().inline(kernel.body, zeros))
    return replace(kernel, operands=(*[build.i64(1)] * rank, *kernel.inits), blocks=(body,))


def _fused(first: nodes.Parallel, second: nodes.Parallel, shifts: Sequence[int]) -> nodes.Parallel:
    """Emits the arithmetic on extents, but not the kernel."""
    first, second = (_with_rank(kernel, len(shifts)) for kernel in (first, second))
    starts = {first: [max(s, 0) for s in shifts], second: [max(-s, 0) for s in shifts]}
    ends = {
        k: [n + s if s else n for n, s in zip(k.extents, starts[k], strict=True)] for k in starts
    }
    extents = [
        a if a is b else ops.maximum(a, b) for a, b in zip(ends[first], ends[second], strict=True)
    ]

    def part(kernel: nodes.Parallel, indices: Sequence[Value]) -> Sequence[Value]:
        axes = list(zip(indices, starts[kernel], ends[kernel], extents, strict=True))
        tests = [index >= start for index, start, _, _ in axes if start]
        tests += [index < end for index, _, end, extent in axes if end is not extent]
        own = [index - start if start else index for index, start, _, _ in axes]
        nothing = list(map(build.neutral, kernel.reductions, (r.scalar for r in kernel.results)))
        inside = reduce(ops.and_, tests) if tests else TRUE
        return build.if_(inside, partial(Rewriter().inline, kernel.body, own), lambda: nothing)

    body = build.block(
        build.fresh(first.body.params), lambda *at: [*part(first, at), *part(second, at)]
    )
    return replace(
        second if first.location is None else first,
        operands=(*extents, *first.inits, *second.inits),
        blocks=(body,),
        results=first.results + second.results,
        reductions=first.reductions + second.reductions,
    )


class _Neighbours(_KernelFuser):
    def block(self, block: Block) -> Block:
        held: list[nodes.Parallel] = []  # The latest kernel, if it may still be fused.
        passing: list[Op] = []  # What has followed it, and could come first.
        with collect() as done:
            for op in block.ops:
                if held and isinstance(op, nodes.Parallel) and _is_plain(op):
                    shifts = self.shifts(held[0], op, _conflicts(held[0], op, self.may_alias))
                    if shifts is not None:
                        done += passing
                        op = _fused(self.without_atomics(held[0]), self.without_atomics(op), shifts)
                        held, passing = [], []
                if held and not op.blocks and self.can_pass(op, held[0], self.may_alias):
                    passing.append(op)
                    continue
                done += [*held, *passing]
                held, passing = [], []
                if isinstance(op, nodes.Parallel) and _can_wait(op):
                    held.append(op)
                elif isinstance(op, nodes.If | nodes.Loop):
                    done.append(replace(op, blocks=tuple(map(self.block, op.blocks))))
                else:
                    done.append(op)
        return replace(block, ops=(*done, *held, *passing))

    def may_alias(self, a: Value, b: Value) -> bool:
        return self.known.aliases.may_alias(a, b)


class _Pipeliner(_KernelFuser):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.made = definitions(function.body.ops)
        self.loops: list[nodes.Loop] = []  # Those round the operation in hand.
        self.twins: dict[Op, Value] = {}  # The second buffer, by the `Alloc` of the first.

    @cached_property
    def use_counts(self) -> Counter[Value]:
        return Counter(uses(Op(blocks=(self.function.body,))))

    def pipelined(self) -> tuple[Op, ...]:
        def with_twin(op: Op) -> list[Op] | None:
            return [op, replace(op, results=(self.twins[op],))] if op in self.twins else None

        return edited(edited(self.function.body.ops, self.change), with_twin)

    def change(self, op: Op) -> Iterable[Op] | None:
        if not isinstance(op, nodes.Loop):
            return [op] if isinstance(op, nodes.Parallel) else None
        self.loops.append(op)
        body = op.body.ops
        kernels = [inner for inner in body if isinstance(inner, nodes.Parallel)]
        with collect() as emitted, at(op.location):
            if len(kernels) < 2 or not self.pipeline(op, kernels[0], kernels[-1]):
                emit(replace(op, blocks=(replace(op.body, ops=edited(body, self.change)),)))
        self.loops.pop()
        return emitted

    def pipeline(self, loop: nodes.Loop, first: nodes.Parallel, last: nodes.Parallel) -> bool:
        """Emit the loop with `last` put off until the next trip's `first`, if that is possible."""
        if not (_is_plain(first) and _can_wait(last)) or last.results:
            return False
        body, inside = loop.body.ops, definitions([loop])
        head, tail = body[: body.index(first)], body[body.index(last) + 1 :]

        aliases, becomes = self.known.aliases, {carry.param: carry.next for carry in loop.carries}

        def meets_next_trip(a: Value, b: Value) -> bool:
            if b in becomes or b not in inside:
                return aliases.may_alias(a, becomes.get(b, b))
            is_new = isinstance(inside[b], nodes.Alloc)
            return not is_new and not aliases.roots(a).isdisjoint(aliases.roots(b))

        for op in tail:
            footprint = self.known.footprint(op)
            if not self.can_pass(op, last, partial(_reached_by, footprint)):
                return False
        if not all(self.can_pass(op, last, meets_next_trip) for op in head):
            return False
        conflicts = _conflicts(last, first, meets_next_trip)
        doubled = [a for a, b in conflicts if a is b and self.only_hands_over(a, first, last)]
        conflicts = [(a, b) for a, b in conflicts if a not in doubled]
        if (shifts := self.shifts(last, first, conflicts, inside)) is None:
            return False
        self.emit_pipelined(loop, first, last, shifts, doubled)
        return True

    def only_hands_over(self, array: Value, first: nodes.Parallel, last: nodes.Parallel) -> bool:
        """Whether each trip's `first` overwrites the same elements, and only `last` reads them."""
        alloc, footprint = self.made.get(array), self.known.footprint(first)
        if not isinstance(alloc, nodes.Alloc) or alloc.history or _arrays(last)[array]:
            return False
        opening, *others = accesses = footprint.accesses[array]
        if self.use_counts[array] != len(accesses) + len(
            self.known.footprint(last).accesses[array]
        ):
            return False
        if not isinstance(opening, nodes.Store) or opening not in first.body.ops:
            return False
        forms = self.known.forms
        place = [forms[index] for index in opening.indices]
        if any([forms[index] for index in op.indices] != place for op in others):
            return False
        outermost = next(loop for loop in self.loops if array not in definitions([loop]))
        deciding = {*first.extents, *(atom for form in place for atom in form.terms)}
        return (deciding - set(first.body.params)).isdisjoint(definitions([outermost]))

    def emit_pipelined(
        self,
        loop: nodes.Loop,
        first: nodes.Parallel,
        last: nodes.Parallel,
        shifts: Sequence[int],
        doubled: Sequence[Value],
    ) -> None:
        """The loop also carries what `last` needs. Before the first trip its grid is empty."""
        inside, delayed = definitions([loop]), _with_rank(self.without_atomics(last), len(shifts))
        needed = [v for v in captures([Op(blocks=last.blocks)]) if v in inside and v not in doubled]
        twins = [self.twins.setdefault(self.made[array], array.fresh()) for array in doubled]
        inits = (
            *(build.i64(0) for _ in delayed.extents),
            *map(_placeholder, needed),
            *twins,
            *doubled,
        )
        params, results = build.fresh(inits), build.fresh(inits)
        rank, spare = len(delayed.extents), params[len(params) - len(doubled) :]
        filled = params[rank + len(needed) :][: len(doubled)]

        def put_off(carried: Sequence[Value]) -> nodes.Parallel:
            renamed = Rewriter(dict(zip([*needed, *doubled], carried[rank:], strict=False)))
            body = renamed.block(delayed.body)
            return replace(delayed, operands=tuple(carried[:rank]), blocks=(body,))

        def change(op: Op) -> Iterable[Op] | None:
            if op is not first:
                return [] if op is last else self.change(op)
            body = Rewriter(dict(zip(doubled, spare, strict=True))).block(
                self.without_atomics(first).body
            )
            with collect() as emitted:
                emit(_fused(put_off(params), replace(first, blocks=(body,)), shifts))
            return emitted

        yields = (*loop.body.yields, *delayed.extents, *needed, *spare, *filled)
        body = Block(loop.body.params + params, edited(loop.body.ops, change), yields)
        operands = loop.operands + inits
        emit(replace(loop, operands=operands, blocks=(body,), results=loop.results + results))
        emit(put_off(results))


def _placeholder(like: Value) -> Value:
    if not like.is_array:
        return build.zero(like.scalar)
    lengths = [length or 0 for length in like.array.shape]
    empty = build.alloc(like.array.element, lengths, gradient=like.array.gradient, name=like.name)
    return build.retype(empty, like.array)
