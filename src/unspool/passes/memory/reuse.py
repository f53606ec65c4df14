"""Store-to-load forwarding, redundant-load elimination, and the merging of writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from unspool.analysis.dependence import Dependences, Footprint, only_adds
from unspool.ir import build, nodes
from unspool.ir.core import Block, Function, Op, Value
from unspool.passes.editing import edit
from unspool.passes.memory.cells import Cell, cell_of

_REMEMBERED = 64  # Older accesses are forgotten, which keeps the time linear.

_Recent = dict[Cell, nodes.Access]


def reuse_loads(function: Function) -> Function:
    """a[i] = v; b[j] = w; y = a[i]; z = a[i]   ->   a[i] = v; b[j] = w; y = z = v"""
    finder = _ReuseFinder(function)
    finder.find_loads(function.body, {})
    return edit(function, finder.loaded.get) if finder.loaded else function


def merge_writes(function: Function) -> Function:
    """a[i] = u; a[i] = v; g[j] += x; g[j] += y   ->   a[i] = v; g[j] += x + y"""
    finder = _ReuseFinder(function)
    finder.find_writes(function.body, in_kernel=False)
    absorbed = set(finder.earlier.values())
    merged: dict[Op, tuple[bool, Value]] = {}  # Whether it overwrites, and with what.

    def merge(op: Op) -> Sequence[Value] | None:
        if not isinstance(op, nodes.Write) or (op not in absorbed and op not in finder.earlier):
            return None
        overwrites, value = isinstance(op, nodes.Store), op.value
        if op in finder.earlier and not overwrites:
            overwrites, first = merged[finder.earlier[op]]
            value = first + value
        merged[op] = overwrites, value
        if op not in absorbed:
            (build.store if overwrites else build.add_to)(op.array, op.indices, value)
        return ()

    return edit(function, merge) if absorbed else function


class _ReuseFinder:
    def __init__(self, function: Function) -> None:
        self.known = Dependences(function)
        self.loaded: dict[Op, Sequence[Value]] = {}
        self.earlier: dict[Op, Op] = {}  # The write that each write absorbs.

    def find_loads(self, block: Block, recent: _Recent) -> None:
        for op in block.ops:
            if isinstance(op, nodes.Load) and (source := recent.get(cell_of(op))):
                self.loaded[op] = source.results or source.operands[-1:]
            elif isinstance(op, nodes.Access):
                if isinstance(op, nodes.Write):
                    _forget(recent, partial(self.known.may_meet, op))
                if not isinstance(op, nodes.AddTo):
                    _remember(recent, op)
            elif _uses_whole_arrays(op):
                on_entry = dict(recent) if isinstance(op, nodes.If) else recent
                self.forget_region(recent, op, Footprint.may_write)
                for inner in op.blocks:
                    self.find_loads(inner, {} if isinstance(op, nodes.Custom) else dict(on_entry))

    def find_writes(self, block: Block, in_kernel: bool) -> None:
        unread: _Recent = {}
        for op in block.ops:
            if isinstance(op, nodes.Access):
                self.note_access(op, unread, in_kernel or op.array.array.gradient)
            elif _uses_whole_arrays(op):
                self.forget_region(unread, op, Footprint.may_touch)
                for inner in op.blocks:
                    self.find_writes(inner, in_kernel or isinstance(op, nodes.Parallel))

    def note_access(self, op: nodes.Access, unread: _Recent, sums_commute: bool) -> None:
        def stands_between(other: nodes.Access) -> bool:
            return not (sums_commute and only_adds([op, other])) and self.known.may_meet(op, other)

        previous = unread.pop(cell_of(op), None)
        _forget(unread, stands_between)
        if isinstance(op, nodes.Write):
            if previous and (sums_commute or not only_adds([previous, op])):
                self.earlier[op] = previous
            _remember(unread, op)

    def forget_region(
        self, recent: _Recent, region: Op, affects: Callable[[Footprint, Value], bool]
    ) -> None:
        if recent:
            footprint = self.known.footprint(region)
            _forget(recent, lambda access: affects(footprint, access.array))


def _uses_whole_arrays(op: Op) -> bool:
    return bool(op.blocks or op.effects().reads or op.effects().writes)


def _remember(recent: _Recent, access: nodes.Access) -> None:
    recent[cell_of(access)] = access
    if len(recent) > _REMEMBERED:
        del recent[next(iter(recent))]


def _forget(recent: _Recent, stale: Callable[[nodes.Access], bool]) -> None:
    for cell in [cell for cell, access in recent.items() if stale(access)]:
        del recent[cell]
