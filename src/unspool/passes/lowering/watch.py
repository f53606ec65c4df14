"""An exact test for conflicts at run time, by the marking phase of the LRPD test.

parallel(n) i: x[f(i)] = x[g(i)]   ->   parallel(n) i: writer[f(i)] = i; reader[g(i)] = i
                                        parallel(n) i: check(writer[g(i)] is nobody or i); ...

Only the arithmetic of the indices and guards runs. Several iterations may leave a mark in one
place. Whichever stays, one of the others then finds a mark that is not its own.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial, reduce
from itertools import accumulate

from unspool.analysis.dataflow import underlying
from unspool.analysis.numbering import Numbering
from unspool.analysis.summaries import effects_of
from unspool.errors import CheckError
from unspool.ir import build, nodes, ops
from unspool.ir.build import Values
from unspool.ir.core import FALSE, Op, Value
from unspool.ir.traverse import Rewriter, definitions, walk
from unspool.ir.types import I64
from unspool.passes.lowering.identities import Identities
from unspool.passes.lowering.lookahead import Lookahead, Visitor

Kind = type[nodes.Access]
# Given an access, its indices, the place of its marks and the number of its iteration.
_Action = Callable[[nodes.Access, Values, Values, Value], None]

_VERBS = {nodes.Load: "reads", nodes.Store: "writes", nodes.AddTo: "updates"}
_HINT = "write into a second array, give each iteration its own elements, or use `range`"


def clash(a: Kind, b: Kind) -> bool:
    return a is not b or a is nodes.Store


def watch(ahead: Lookahead, kinds: Mapping[nodes.Access, Kind]) -> None:
    """Emit code that raises `CheckError` if these accesses, all by one handle, will conflict."""
    inside, shape = definitions([ahead.loop]), build.shape(next(iter(kinds)).array)
    columns = [set(column) for column in zip(*(op.indices for op in kinds), strict=True)]
    # A step of a time loop that fills one row must not take time for all the rows.
    axes = [k for k, column in enumerate(columns) if len(column) > 1 or column <= inside.keys()]

    def locate(action: _Action, op: nodes.Access, copier: Rewriter, iteration: Value) -> None:
        indices = copier.map(op.indices)
        action(op, indices, tuple(indices[axis] for axis in axes), iteration)

    _test(ahead, kinds, [shape[axis] for axis in axes], locate, zeroed=True)


def watch_handles(
    ahead: Lookahead,
    kinds: Mapping[nodes.Access, Kind],
    arrays: Sequence[Value],
    identities: Identities,
) -> None:
    """As `watch`, for handles of any shapes. Those count that turn out to be one of `arrays`."""
    sizes = (build.product(build.shape(array)) for array in arrays)
    *starts, total = accumulate(sizes, initial=build.i64(0))

    def locate(action: _Action, op: nodes.Access, copier: Rewriter, iteration: Value) -> None:
        tag, start = copier[identities.tag(op.array)], build.i64(-1)
        for array, first in zip(arrays, starts, strict=True):
            start = ops.select(ops.eq(tag, identities.tag(array)), first, start)
        indices = copier.map(op.indices)
        place = start + build.flat_index(indices, build.shape(copier[op.array]))
        build.if_(start >= 0, lambda: action(op, indices, (place,), iteration))

    _test(ahead, kinds, [total], locate, zeroed=False)


def _test(
    ahead: Lookahead,
    kinds: Mapping[nodes.Access, Kind],
    lengths: Sequence[Value],
    locate: Callable[[_Action, nodes.Access, Rewriter, Value], None],
    zeroed: bool,
) -> None:
    """Unless the marks start `zeroed`, a further loop clears just those that are used."""
    producers = definitions([ahead.loop])
    marks = {k: build.alloc(I64, lengths, zeroed=zeroed) for k in dict.fromkeys(kinds.values())}

    def clear(op: nodes.Access, indices: Values, place: Values, iteration: Value) -> None:
        for cells in marks.values():
            build.store(cells, place, 0)

    def mark(op: nodes.Access, indices: Values, place: Values, iteration: Value) -> None:
        build.store(marks[kinds[op]], place, iteration)

    def look(op: nodes.Access, indices: Values, place: Values, iteration: Value) -> None:
        for kind in marks:
            if clash(kind, kinds[op]):
                found = build.load(marks[kind], place)
                failure = _failure(op.array, producers, _VERBS[kinds[op]], _VERBS[kind])
                build.check(ops.eq(found, 0) | ops.eq(found, iteration), failure, *indices)

    for action in (mark, look) if zeroed else (clear, mark, look):
        body = ahead.body(_visitor(ahead, kinds, partial(locate, action)))
        assert body is not None
        ahead.launch(body)


def are_apart(ahead: Lookahead, accesses: Sequence[nodes.Access]) -> Value:
    """Emit a test that holds only if no two iterations touch one element by these accesses."""
    foreseen = [op for op in accesses if ahead.knows(op, *op.indices)]
    if not _stand_for(foreseen, accesses, ahead.loop):
        return FALSE
    shapes = {op.array: build.shape(op.array) for op in accesses}

    def test() -> list[Value]:
        marks = {array: build.alloc(I64, shape) for array, shape in shapes.items()}
        clashes = build.alloc(I64, (), zeroed=True)

        def mark(op: nodes.Access, copier: Rewriter, iteration: Value) -> None:
            build.store(marks[op.array], copier.map(op.indices), iteration)

        def look(op: nodes.Access, copier: Rewriter, iteration: Value) -> None:
            is_other = ops.ne(build.load(marks[op.array], copier.map(op.indices)), iteration)
            build.add_to(clashes, (), build.cast(is_other, I64))

        for action in (mark, look):
            body = ahead.body(_visitor(ahead, foreseen, action))
            if body is None or any(effects_of(op).tapes for op in walk(body.ops)):
                return [FALSE]
            ahead.launch(body)
        return [ops.eq(build.load(clashes, ()), 0)]

    # More iterations than elements are all but sure to meet.
    fits = (build.product(ahead.loop.extents) <= build.product(s) for s in shapes.values())
    return build.if_(reduce(ops.and_, fits), test, lambda: [FALSE])[0]


def _stand_for(
    some: Sequence[nodes.Access], accesses: Sequence[nodes.Access], loop: nodes.Parallel
) -> bool:
    """Whether an iteration that makes one of `accesses` makes one of `some` to the same element."""
    numbering, inside, covered = Numbering(loop.body), definitions([loop]), set[Op]()

    def run_if_true(condition: Value) -> list[Op]:
        """The operations of the second operand of an `and`."""
        op = inside.get(condition)
        if not isinstance(op, nodes.If):
            return []
        first, second = (arm.yields[op.results.index(condition)] for arm in op.blocks)
        if second is not FALSE:
            return []
        return [*run_if_true(op.condition), *op.blocks[0].ops, *run_if_true(first)]

    for owner in walk([loop]):
        for block in owner.blocks:
            certain = list(block.ops)
            if isinstance(owner, nodes.If) and block is owner.blocks[0]:
                certain += run_if_true(owner.condition)
            addresses = {numbering.address(op) for op in some if op in certain}
            below = (op for op in walk(block.ops) if isinstance(op, nodes.Access))
            covered.update(op for op in below if numbering.address(op) in addresses)
    return covered.issuperset(accesses)


def _visitor(
    ahead: Lookahead,
    watched: Container[nodes.Access],
    action: Callable[[nodes.Access, Rewriter, Value], None],
) -> Callable[..., Visitor]:
    def visitor(*indices: Value) -> Visitor:
        iteration = build.flat_index(indices, ahead.loop.extents) + 1

        def visit(op: nodes.Access, copier: Rewriter) -> None:
            if op in watched:
                action(op, copier, iteration)

        return visit

    return visitor


def _failure(array: Value, producers: Mapping[Value, Op], ours: str, theirs: str) -> nodes.Failure:
    is_chosen = underlying(array, producers) in producers  # Its name is that of one option.
    name = "<chosen array>" if is_chosen else array.name or "an array"
    name = name.replace("{", "{{").replace("}", "}}")
    element = f"{name}[{', '.join(['{}'] * array.array.rank) or '()'}]"
    reason = f"iterations of a parallel loop would conflict at `{element}`"
    return nodes.Failure(
        CheckError, f"{reason}: this one {ours} it, and another {theirs} it", _HINT
    )
