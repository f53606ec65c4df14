"""Refusing the races that are certain. `passes.lowering.races` deals with the possible ones.

Each access gets an address in symbols for the first few iterations. Two iterations that reach one
address under the same conditions race, unless both only read, or both update or fetch it.
"""

from __future__ import annotations

import functools
import itertools
from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from unspool.analysis.affine import Affine, before_wrapping
from unspool.analysis.effects import touched
from unspool.analysis.updates import Updates
from unspool.errors import CompileError, Location
from unspool.frontend.symbolic.context import Context
from unspool.frontend.symbolic.values import known_length
from unspool.ir import build, nodes
from unspool.ir.core import FALSE, Block, Op, Value
from unspool.ir.traverse import Rewriter, definitions, walk

_MOST_SAMPLES = 64

_Guards = tuple[tuple[Value, int], ...]  # Each condition or trip count, and the arm that is taken.
_Iteration = Mapping[Value, int]


@dataclass(frozen=True)
class _AffineAccess:
    op: nodes.Access
    indices: Sequence[Affine]
    guards: _Guards


class _Body:
    def __init__(self, cx: Context, body: Block) -> None:
        self.inside = definitions(body.ops)
        self.definitions = ChainMap(self.inside, cx.definitions)
        self.forms = cx.forms
        for op in walk(body.ops):
            self.forms.learn(op)
        self.written = {op.array for op in walk(body.ops) if isinstance(op, nodes.Write)}
        # The indices of the loop that determine each value. Others may depend on anything.
        self.determined: dict[Value, frozenset[Value]] = {p: frozenset([p]) for p in body.params}
        accesses = list(self._visit(body.ops, ()))
        accesses += _first_trips(body, accesses)
        # Stores first: where every iteration writes an element, that is the fault to report.
        self.accesses = sorted(accesses, key=lambda r: type(r.op) is not nodes.Store)

    def _indices(self, values: Sequence[Value]) -> frozenset[Value] | None:
        if any(value in self.inside and value not in self.determined for value in values):
            return None
        return frozenset().union(*(self.determined.get(value, ()) for value in values))

    def _visit(self, code: Sequence[Op], guards: _Guards) -> Iterator[_AffineAccess]:
        for op in code:
            deciding = op.operands[:-1] if isinstance(op, nodes.Write) else op.operands
            known = self._indices(op.counts if isinstance(op, nodes.Repeat) else deciding)
            if known is None:
                continue
            if isinstance(op, nodes.Access) and op.array in self.written:
                yield _AffineAccess(op, [self._linear(index) for index in op.indices], guards)
            elif op.pure or isinstance(op, nodes.Index | nodes.Load):
                self.determined[op.result] = known
            elif isinstance(op, nodes.If):
                for side, arm in enumerate(op.blocks):
                    yield from self._visit(arm.ops, (*guards, (op.condition, side)))
                for result, *options in zip(
                    op.results, *(a.yields for a in op.blocks), strict=True
                ):
                    if result.is_array and self._indices(options) == frozenset():
                        self.determined[result] = known
            elif isinstance(op, nodes.Parallel) or (
                isinstance(op, nodes.Loop) and op.stop is FALSE
            ):
                self.determined.update(dict.fromkeys(op.counters, known))
                counts = [(count, 0) for count in op.counts if self._indices([count])]
                yield from self._visit(op.body.ops, (*guards, *counts))

    def _linear(self, index: Value) -> Affine:
        """The index as it was written, before it wrapped around."""
        form = self.forms[index]
        total = Affine({}, form.offset)
        for value, factor in form.terms.items():
            if isinstance(self.definitions.get(value), nodes.Index):
                value, _ = before_wrapping(value, self.definitions)
            total += self.forms[value] * factor
        return total

    def _symbol(self, value: Value, iteration: _Iteration) -> Hashable:
        return value, frozenset((p, iteration[p]) for p in self.determined.get(value, ()))

    def address(self, access: _AffineAccess, iteration: _Iteration) -> Hashable:
        axes = []
        for form in access.indices:
            offset = form.offset + sum(c * iteration.get(v, 0) for v, c in form.terms.items())
            others = [
                (self._symbol(v, iteration), c) for v, c in form.terms.items() if v not in iteration
            ]
            axes.append((offset, frozenset(others)))
        guards = tuple((self._symbol(value, iteration), side) for value, side in access.guards)
        return self._symbol(access.op.array, iteration), tuple(axes), guards


def _first_trips(body: Block, accesses: Sequence[_AffineAccess]) -> list[_AffineAccess]:
    """Where an inner loop starts. Behind a condition or in a deeper loop, that may not be run."""
    loops = (op for op in body.ops if isinstance(op, nodes.Repeat))
    counters = {op: loop.counters[-1] for loop in loops for op in loop.body.ops}
    return [
        replace(access, indices=[index.without(counters[access.op]) for index in access.indices])
        for access in accesses
        if access.op in counters
    ]


class _CallInliner(Rewriter):
    """Inlines calls, and of a recursion its first. A callee that is still being traced is left."""

    def __init__(self, site: Location | None = None, running: Sequence[nodes.Callee] = ()) -> None:
        super().__init__()
        self.site, self.running = site, running

    def rewrite(self, op: Op) -> Sequence[Value]:
        if self.site is not None:
            op = replace(
                op, location=op.location.called_from(self.site) if op.location else self.site
            )
        callee = op.callee if isinstance(op, nodes.Call) else None
        if callee and hasattr(callee, "body") and callee not in self.running:
            inner = _CallInliner(op.location, (*self.running, callee))
            return inner.inline(callee.body, self.map(op.operands))
        return self.copy(op)


def _without_calls(body: Block) -> Block:
    if not any(isinstance(op, nodes.Call) for op in walk(body.ops)):
        return body
    return build.block(body.params, lambda *indices: _CallInliner().inline(body, indices))


def refuse_races(cx: Context, body: Block, extents: Sequence[Value]) -> None:
    if cx.assumptions.stale or not touched(body.ops, nodes.Write):
        return
    analysed = _Body(cx, body := _without_calls(body))
    lengths = (known_length(extent) for extent in extents)
    grid = itertools.product(*(range(2 if n is None else min(n, 4)) for n in lengths))
    in_order = functools.cache(lambda: Updates(body).formal)
    first: dict[Hashable, dict[type, tuple[int, _AffineAccess]]] = {}
    for number, indices in enumerate(itertools.islice(grid, _MOST_SAMPLES)):
        iteration = dict(zip(body.params, indices, strict=True))
        for access in analysed.accesses:
            op, others = access.op, first.setdefault(analysed.address(access, iteration), {})
            for kind, (earlier, other) in others.items():
                clashes = earlier != number and (kind is not type(op) or kind is nodes.Store)
                if clashes and not {op, other.op} <= in_order():
                    raise cx.refusal(_race(other, access))
            others.setdefault(type(op), (number, access))


def _race(first: _AffineAccess, second: _AffineAccess) -> CompileError:
    a, b = first.op, second.op
    name = a.array.name or "an array"
    write, other = (b, a) if isinstance(a, nodes.Load) else (a, b)
    if isinstance(other, nodes.Load):
        notes = (
            [(other.location, "this reads another iteration's element")] if other.location else []
        )
        if isinstance(write, nodes.AddTo):
            reason = f"an element of `{name}` is both accumulated and read by iterations of one"
            hint = "read it in a second loop, after all have added to it, or use `range`"
            return CompileError(f"{reason} parallel loop", write.location, notes, hint)
        reason = f"iterations of this parallel loop read and overwrite `{name}`"
        hint = "write into a second array and swap the two after the loop, or use `range`"
        return CompileError(reason, write.location, notes, hint)
    literals = [None if index.terms else index.offset for index in second.indices]
    element = f"the same element of `{name}`" if None in literals else f"`{name}{literals}`"
    who = (
        "every iteration" if write is other and None not in literals else "more than one iteration"
    )
    notes = (
        [(other.location, "this writes it too")] if other.location and other is not write else []
    )
    hint = (
        "add to it with `+=`, use an index that depends on the loop's variables, "
        f"or, if `{name}` is scratch space, move its allocation into the loop"
    )
    return CompileError(
        f"{who} of this parallel loop writes {element}", write.location, notes, hint
    )
