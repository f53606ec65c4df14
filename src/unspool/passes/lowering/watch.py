"""An exact test for conflicts at run time, by the marking phase of the LRPD test.

parallel(n) i: x[f(i)] = x[g(i)]   ->   parallel(n) i: writer[f(i)] = i; reader[g(i)] = i
                                        parallel(n) i: check(writer[g(i)] is nobody or i); ...

Only the arithmetic of the indices and guards runs. Several iterations may leave a mark in one
place. Whichever stays, one of the others then finds a mark that is not its own.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from functools import reduce

from unspool.analysis.numbering import Numbering
from unspool.analysis.summaries import effects_of
from unspool.errors import CheckError
from unspool.ir import build, nodes, ops
from unspool.ir.core import FALSE, Op, Value
from unspool.ir.traverse import Rewriter, definitions, walk
from unspool.ir.types import I64
from unspool.passes.lowering.lookahead import Lookahead, Visitor

Kind = type[nodes.Access]

_VERBS = {nodes.Load: "reads", nodes.Store: "writes", nodes.AddTo: "updates"}
_HINT = "write into a second array, give each iteration its own elements, or use `range`"


def clash(a: Kind, b: Kind) -> bool:
    return a is not b or a is nodes.Store


def watch(ahead: Lookahead, kinds: Mapping[nodes.Access, Kind]) -> None:
    """Emit code that raises `CheckError` if these accesses, all to one array, will conflict."""
    shapes = {op.array: build.shape(op.array) for op in kinds}
    shape, *others = shapes.values()
    lengths, axes = [build.product(shape)], list[int]()
    if not others:
        inside = definitions([ahead.loop])
        columns = [set(column) for column in zip(*(op.indices for op in kinds), strict=True)]
        # A step of a time loop that fills one row must not take time for all the rows.
        axes = [k for k, column in enumerate(columns) if len(column) > 1 or column <= inside.keys()]
        lengths = [shape[axis] for axis in axes]
    marks = {k: build.alloc(I64, lengths, zeroed=not others) for k in dict.fromkeys(kinds.values())}

    def place(op: nodes.Access, indices: build.Values) -> list[Value]:
        if others:  # The handles may have different shapes.
            return [build.flat_index(indices, shapes[op.array])]
        return [indices[axis] for axis in axes]

    def clear(op: nodes.Access, indices: build.Values, _: Value) -> None:
        for cells in marks.values():
            build.store(cells, place(op, indices), 0)

    def mark(op: nodes.Access, indices: build.Values, iteration: Value) -> None:
        build.store(marks[kinds[op]], place(op, indices), iteration)

    def look(op: nodes.Access, indices: build.Values, iteration: Value) -> None:
        for kind in marks:
            if clash(kind, kinds[op]):
                found = build.load(marks[kind], place(op, indices))
                failure = _failure(op.array, _VERBS[kinds[op]], _VERBS[kind])
                build.check(ops.eq(found, 0) | ops.eq(found, iteration), failure, *indices)

    for action in (clear, mark, look) if others else (mark, look):
        body = ahead.body(_visitor(ahead, kinds, action))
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

        def mark(op: nodes.Access, indices: build.Values, iteration: Value) -> None:
            build.store(marks[op.array], indices, iteration)

        def look(op: nodes.Access, indices: build.Values, iteration: Value) -> None:
            is_other = ops.ne(build.load(marks[op.array], indices), iteration)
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
    action: Callable[[nodes.Access, build.Values, Value], None],
) -> Callable[..., Visitor]:
    def visitor(*indices: Value) -> Visitor:
        iteration = build.flat_index(indices, ahead.loop.extents) + 1

        def visit(op: nodes.Access, copier: Rewriter) -> None:
            if op in watched:
                action(op, copier.map(op.indices), iteration)

        return visit

    return visitor


def _failure(array: Value, ours: str, theirs: str) -> nodes.Failure:
    name = (array.name or "an array").replace("{", "{{").replace("}", "}}")
    element = f"{name}[{', '.join(['{}'] * array.array.rank) or '()'}]"
    reason = f"iterations of a parallel loop would conflict at `{element}`"
    return nodes.Failure(
        CheckError, f"{reason}: this one {ours} it, and another {theirs} it", _HINT
    )
