"""The inlining heuristic: which runs of calls share their code, and which get a copy each.

A copy is faster, since it is optimised for its arguments. So code is shared only where a callee
has many copies in the whole program and their total size is large. A kernel has a higher threshold.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from unspool.analysis.chunks import Chunk
from unspool.ir import build, nodes
from unspool.ir.core import Apply, Block, Function, Op, Value, at, collect
from unspool.ir.notes import Legalization, Note
from unspool.ir.traverse import captures, walk, walk_module
from unspool.ir.types import I64
from unspool.passes.calls.inline import Inliner
from unspool.passes.calls.reroll import reroll
from unspool.passes.editing import rename
from unspool.passes.lowering import as_kernel_code
from unspool.passes.memory.local_arrays import dissolve_small_arrays

# Sizes are in operations, weighted by what they take to compile.
_FEWEST_COPIES = 12
_LEAST_BLOAT = {False: 400, True: 1000}  # Of one callee's copies, by whether any is in a kernel.
_LEAST_SAVING = 100  # Of one run.
_LOOP_SIZE, _KERNEL_SIZE = 8, 40
_GLUE_RATIO = 8  # A call this much smaller than others in its block counts as glue.


class Sharing:
    """`components` lists callees before their callers, and `share` must take them in that order."""

    def __init__(
        self, body: Block, components: Sequence[Sequence[nodes.Callee]], notes: list[Note]
    ) -> None:
        self.notes = notes
        self.copies: Counter[nodes.Callee] = Counter()
        self.in_kernel: set[nodes.Callee] = set()
        self.count(body.ops, 1, False, ())
        for component in reversed(components):
            copies = sum(self.copies[callee] for callee in component)
            in_kernel = not self.in_kernel.isdisjoint(component)
            for callee in component:
                self.count(callee.body.ops, copies, in_kernel, component)
        self.sizes: dict[nodes.Callee, int] = {}
        self.bloated: set[nodes.Callee] = set()  # With those that call them.

    def count(
        self, ops: Sequence[Op], copies: int, in_kernel: bool, own: Container[nodes.Callee]
    ) -> None:
        for op in ops:
            if isinstance(op, nodes.Call) and op.callee not in own:
                self.copies[op.callee] += copies
                self.in_kernel.update([op.callee] * in_kernel)
            for block in op.blocks:
                self.count(block.ops, copies, in_kernel or isinstance(op, nodes.Parallel), own)

    def measure(self, callee: nodes.Callee, original: nodes.Callee) -> None:
        """Take note of the `callee` that calls will use in place of `original`."""
        self.sizes[callee] = size = self.size(callee.body.ops)
        copies, least = self.copies[original], _LEAST_BLOAT[original in self.in_kernel]
        is_bloated = copies >= _FEWEST_COPIES and (copies - 1) * size >= least
        if is_bloated or any(map(self.is_bloated, callee.body.ops)):
            self.bloated.add(callee)

    def size(self, ops: Sequence[Op]) -> int:
        return sum(map(self._own_size, walk(ops)))

    def _own_size(self, op: Op) -> int:
        match op:
            case Apply():
                return 1 + op.primitive.cost // 4
            case nodes.Call():
                return self.sizes.get(op.callee, 1)
            case nodes.Parallel():
                return _KERNEL_SIZE
            case nodes.ArrayOp() | nodes.Derive():
                return 3 * _KERNEL_SIZE  # Each becomes several loops.
        return _LOOP_SIZE if isinstance(op, nodes.Loop) else 1

    def is_bloated(self, op: Op) -> bool:
        return any(isinstance(o, nodes.Call) and o.callee in self.bloated for o in walk([op]))

    def is_recursive(self, ops: Sequence[Op]) -> bool:
        return any(isinstance(op, nodes.Call) and op.callee not in self.sizes for op in walk(ops))

    def share(self, body: Block, owner: nodes.Callee | None) -> Block:
        if not any(map(self.is_bloated, body.ops)):
            return body
        body = dissolve_small_arrays(Function("", body)).body  # Scalars are cheaper to carry.
        return self.block(body, owner in self.in_kernel)

    def block(self, block: Block, in_kernel: bool) -> Block:
        """Any operation that holds calls is shared as a call is, such as a branch round one."""
        code = list(block.ops)
        sites = [k for k, op in enumerate(code) if self.is_bloated(op)]
        for k in sites:
            inside = in_kernel or isinstance(code[k], nodes.Parallel)
            code[k] = replace(code[k], blocks=tuple(self.block(b, inside) for b in code[k].blocks))
        sizes = {k: self.size([code[k]]) for k in sites if not self.is_recursive([code[k]])}
        calls = {k: Chunk([code[k]]) for k in sizes}
        counts = Counter(chunk.key for chunk in calls.values())
        repeated = [k for k, chunk in calls.items() if counts[chunk.key] > 1]
        largest = max((sizes[k] for k in repeated), default=0)
        calls = {k: calls[k] for k in repeated if sizes[k] * _GLUE_RATIO > largest}
        renamed: dict[Value, Value] = {}
        for start, end, trips in reversed(list(self.runs(code, calls, largest))):
            wanted = dict.fromkeys([*captures(code[end:]), *block.yields])
            with collect() as loop, at(code[start].location):
                results = reroll(trips, wanted)
            before = self.size(code[start:end])
            saves = before - self.size(loop) >= max(_LEAST_SAVING, before // 3)
            if saves and (not in_kernel or _fits_kernel(loop) or not _fits_kernel(code[start:end])):
                self.notes.append(
                    Legalization.SHARED_CALLS.at(code[start].location, len(trips) - 1)
                )
                code[start:end] = loop
                renamed.update(results)
        return rename(Function("", replace(block, ops=tuple(code))), renamed).body

    def runs(
        self, code: Sequence[Op], calls: dict[int, Chunk], largest: int
    ) -> Iterator[tuple[int, int, list[tuple[Chunk, Chunk]]]]:
        """Each run's span, and its calls with their glue. Large glue that is unique ends a run."""
        glue = {k: Chunk(code[k + 1 : following]) for k, following in pairwise(calls)}
        counts = Counter(chunk.key for chunk in glue.values())
        run: list[int] = []
        for k in calls:
            run.append(k)
            ops = glue[k].ops if k in glue else ()
            is_large = k in glue and counts[glue[k].key] == 1 and self.size(ops) > largest
            if k not in glue or is_large or self.is_recursive(ops):
                if len(run) > 1:
                    trips = [(calls[j], Chunk(()) if j == k else glue[j]) for j in run]
                    yield run[0], k + 1, trips
                run = []


def _fits_kernel(code: Sequence[Op]) -> bool:
    """Whether its arrays can be sized before a kernel. A length from a table may prevent that."""
    if any(isinstance(op, nodes.Derive) for op in walk_module(code)):
        return True  # That is not known until it is expanded.

    def iterations(count: Value, *_: Value) -> None:
        build.for_(count, (), lambda _: Inliner().run(code))

    kernel = Function("", build.block((Value(I64), *captures(code)), iterations))
    return as_kernel_code(kernel) is not None
