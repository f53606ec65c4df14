"""Which ragged inner loops, such as the rows of a CSR matrix, can be packed into full vectors.

The rows of a sparse matrix, or the faces of a mesh's cells, are short and uneven. With a row in
each lane most lanes wait for the longest, and with a row in each vector most lanes are empty.

    lanes across rows       a0 b0 c0 d0 | a1 .. c1 d1 | .. .. c2 .. | .. .. c3 .. | .. .. c4 ..
    packed                  a0 a1 b0 c0 | c1 c2 c3 c4 | d0 d1 .. ..
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from unspool.analysis.affine import before_wrapping
from unspool.analysis.reductions import flush_of, is_sum
from unspool.analysis.uniformity import Linear, Uniformity, Variation
from unspool.backends.cpu.schedule import independence
from unspool.backends.cpu.schedule.facts import FunctionFacts, Nest, has_effects
from unspool.ir import nodes, ops
from unspool.ir.core import Apply, Op, Value
from unspool.ir.traverse import captures, definitions, walk


def packable_loops(nest: Nest, uniformity: Uniformity) -> list[nodes.Loop]:
    """`uniformity` is that across the iterations of `nest`."""

    def qualifies(loop: nodes.Loop) -> bool:
        uneven = nest.is_ragged(loop) and uniformity.diverges(loop) and has_effects([loop])
        # A local array has a copy for each lane, which another lane cannot reach.
        return uneven and uniformity.uniform(
            *(value for value in captures([loop]) if value.is_array)
        )

    return independence.independent_loops(nest.loop.body.ops, nest.facts, qualifies)


def packed_uniformity(loops: Sequence[nodes.Loop], nest: Nest, around: Uniformity) -> Uniformity:
    within = definitions(op for loop in loops for op in loop.body.ops)
    borrowed = [value for value in nest.inside if value not in within and not around.uniform(value)]
    given: dict[Value, Variation] = dict.fromkeys([*borrowed, *(op.counter for op in loops)])
    for loop in set(loops).intersection(_run_by_all_lanes(nest.loop.body.ops, around)):
        for op in walk(loop.body.ops):
            start = row_start(op, loop)
            if start is not None and _ends_at_next_row(loop, start, nest, around):
                given[op.result] = Linear(1, sure=False)
    return Uniformity(loops, given)


def pooled_sums(loop: nodes.Loop, kernel: nodes.Repeat, facts: FunctionFacts) -> set[Value]:
    """The results of `loop` that are only terms of the kernel's own sums, so need no owner."""
    assert isinstance(kernel, nodes.Parallel)
    pairs = zip(kernel.body.yields, kernel.reductions, strict=True)
    terms = {value for value, kind in pairs if kind is ops.add and facts.uses[value] == 1}
    for op in reversed(kernel.body.ops):
        if isinstance(op, Apply) and op.primitive is ops.add and op.result in terms:
            terms.update(value for value in op.operands if facts.uses[value] == 1)
    sums = {carry.result for carry in loop.carries if carry.result in terms and is_sum(loop, carry)}
    if flush := flush_of(loop):  # It moves the terms of a part to its total.
        results = {flush.before.get(carry.next): carry.result for carry in loop.carries}
        for pair in ({results[part], results[total]} for part, total in flush.pairs):
            sums -= set() if pair <= sums else pair
    return sums


def row_start(op: Op, loop: nodes.Loop) -> Value | None:
    """What an operation adds to the loop's counter, if that is what it does."""
    if isinstance(op, Apply) and op.primitive is ops.add and loop.counter in op.operands:
        return op.operands[op.operands[0] is loop.counter]
    return None


def _run_by_all_lanes(block: Sequence[Op], uniformity: Uniformity) -> Iterator[Op]:
    """A lane that sat out would leave a gap between the rows of its neighbours."""
    for op in block:
        yield op
        choice = isinstance(op, nodes.If) and uniformity.uniform(op.condition)
        if choice or (isinstance(op, nodes.Loop) and not uniformity.diverges(op)):
            for inner in op.blocks:
                yield from _run_by_all_lanes(inner.ops, uniformity)


def _ends_at_next_row(loop: nodes.Loop, start: Value, nest: Nest, uniformity: Uniformity) -> bool:
    """Whether it is `range(offsets[i], offsets[i + 1])`, whose packed trips are consecutive."""
    forms = nest.facts.forms
    end = forms[_asked_trips(loop, nest)] + forms[start]
    if end.offset or list(end.terms.values()) != [1]:
        return False
    here, following = (_read_by(value, nest) for value in (start, *end.terms))
    if here is None or following is None or here.array is not following.array or not here.indices:
        return False
    *rows, (index, next_index) = [
        [forms[before_wrapping(index, nest.inside)[0]] for index in pair]
        for pair in zip(here.indices, following.indices, strict=True)
    ]
    variation = uniformity[here.indices[-1]]
    same_row = all(a == b for a, b in rows) and uniformity.uniform(*here.indices[:-1])
    return same_row and variation is not None and variation.step == 1 and next_index == index + 1


def _asked_trips(loop: nodes.Loop, nest: Nest) -> Value:
    """A reversed loop may take its limit from the trips that another made."""
    source = nest.inside.get(loop.limit)
    if isinstance(source, nodes.Loop) and loop.limit is source.trips:
        return source.limit
    return loop.limit


def _read_by(value: Value, nest: Nest) -> nodes.Load | None:
    op = nest.inside.get(value)
    if isinstance(op, Apply) and op.primitive is ops.cast:
        return _read_by(op.operands[0], nest)
    return op if isinstance(op, nodes.Load) else None
