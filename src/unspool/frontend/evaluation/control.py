"""Control flow: `if`, `for`, `while`, and the ways to leave them."""

from __future__ import annotations

import ast
import functools
from collections.abc import Sequence

from unspool.frontend.evaluation import generators
from unspool.frontend.evaluation.appends import run_appending
from unspool.frontend.evaluation.expressions import condition, evaluate, value_of
from unspool.frontend.evaluation.loops import SerialLoop, run_serial
from unspool.frontend.flow import merging, paths
from unspool.frontend.semantics.iteration import Items, ParallelRange, iterator
from unspool.frontend.symbolic.assumptions import Need
from unspool.frontend.symbolic.context import MOST_UNROLLED
from unspool.frontend.symbolic.values import ArrayValue, Invalid, known_length
from unspool.frontend.syntax import scopes
from unspool.frontend.variables import objects
from unspool.frontend.variables.state import RESULT, Exit, Path, Tracer
from unspool.ir import nodes, ops
from unspool.ir.build import i64
from unspool.ir.core import FALSE, TRUE, Value
from unspool.ir.notes import Legalization

_MOST_OPEN = 8  # Forks that stay open one inside the other, which later stages must recurse into.


def keep_shallow(cx: Tracer, root: Path) -> None:
    if cx.path.depth - root.depth > _MOST_OPEN:
        merging.gather(cx, root)


def _goes_on(cx: Tracer) -> bool:
    return cx.path.exit is Exit.NONE


def _run_to_end(cx: Tracer, path: Path, block: Sequence[ast.stmt], statement: ast.stmt) -> None:
    cx.follow(path, lambda: cx.run(block))
    if _goes_on(cx):
        cx.leave(Exit.DONE, cx.frame.scope.after[statement])


def run_if(node: ast.If, cx: Tracer) -> None:
    """A ladder of `elif` is one statement here, so that its length costs no depth."""
    root, rung, outcomes = cx.path, node, []

    def test() -> None:
        with cx.visiting(rung):
            outcomes.append(condition(cx, rung.test))

    while True:
        cx.follow(cx.path, test)
        if not _goes_on(cx):
            break
        outcome, rest = outcomes.pop(), rung.orelse
        if outcome is TRUE:
            rest = rung.body
        elif outcome is not FALSE:
            with cx.visiting(rung):
                yes, no = paths.fork(cx, cx.path, outcome)
            _run_to_end(cx, yes, rung.body, node)
            cx.path = no
        if outcome is TRUE or len(rest) != 1 or not isinstance(rest[0], ast.If):
            if root.fork is None:
                cx.run(rest)
                return
            _run_to_end(cx, cx.path, rest, node)
            break
        rung = rest[0]
        keep_shallow(cx, root)
    merging.settle(cx, root, Exit.DONE)


def run_for(node: ast.For, cx: Tracer) -> None:
    root, iterable = cx.path, evaluate(cx, node.iter)
    # What consumes the items of a generator has not agreed to take them in any order.
    is_ordered = cx.assumptions.has(Need.ORDER, cx.site)
    if isinstance(iterable, ParallelRange) and (is_ordered or scopes.yields(node.body)):
        reason = "it changes the length of an outer list" if is_ordered else "it yields"
        cx.lists.notes.append(Legalization.SERIAL.at(cx.location, reason))
        iterable = iterable.in_order(cx)
    cx.frame.loops.append(isinstance(iterable, ParallelRange))
    try:
        if isinstance(iterable, ParallelRange):
            run_appending(cx, node, iterable)
        elif isinstance(items := iterator(cx, iterable), Items):
            _run_items(cx, node, items)
        else:
            generators.consume(cx, node, items)
    finally:
        cx.frame.loops.pop()
    _run_else(cx, node, root)


def _run_items(cx: Tracer, node: ast.For, items: Items) -> None:
    count = known_length(items.count)
    can_unroll = count is not None and count <= MOST_UNROLLED
    if count is not None and count <= 0:
        return
    if items.most is not None or (can_unroll and _needs_unrolling(cx, node)):
        _unroll(cx, node, items, (items.most or 0) if count is None else count)
        return

    def trip(k: Value) -> None:
        cx.counters[k] = (node, items.count)
        cx.bind(node.target, items.at(k))
        cx.run(node.body)

    def unroll() -> None:
        cx.assumptions.require(Need.UNROLLING, [node])

    facts, remedy = cx.frame.scope.loops[node], unroll if can_unroll else None
    run_serial(cx, SerialLoop(facts, items.count, trip, None, bool(node.orelse), remedy))


def _needs_unrolling(cx: Tracer, node: ast.For) -> bool:
    """As an earlier trace found, or as this one would at `w[k]`, for a list `w` of arrays."""
    if cx.assumptions.has(Need.UNROLLING, node):
        return True
    names = scopes.indexed_by_literal_counter(node)
    return any(
        isinstance(thing, tuple | list) and any(isinstance(item, ArrayValue) for item in thing)
        for thing in (cx.path.variables.get((cx.frame, name)) for name in names)
    )


def _unroll(cx: Tracer, node: ast.For, items: Items, most: int) -> None:
    root, frame, site = cx.path, cx.frame, cx.frame.site
    between = frame.scope.loops[node].between

    def trip(k: Value) -> None:
        more = k < items.count
        if more is not TRUE:
            cx.path, finished = paths.fork(cx, cx.path, more)
            finished.exit = Exit.DONE
        start = cx.path
        cx.follow(start, lambda: (cx.bind(node.target, items.at(k)), cx.run(node.body)))
        if _goes_on(cx):
            cx.leave(Exit.NONE, between)
        merging.settle(cx, start, Exit.CONTINUE)

    for k in range(most):
        if _goes_on(cx):
            frame.site = (*site, node, k)
            cx.follow(cx.path, functools.partial(trip, i64(k)))
            keep_shallow(cx, root)
    frame.site = site
    merging.settle(cx, root, Exit.DONE)
    for path in paths.leaves(root):
        if path.exit is Exit.BREAK:
            path.exit = Exit.DONE


def run_while(node: ast.While, cx: Tracer) -> None:
    root, first = cx.path, condition(cx, node.test)
    if first is not FALSE:
        limit = ops.select(first, i64(nodes.ENDLESS), 0)
        test = functools.partial(condition, cx, node.test)
        endless = isinstance(node.test, ast.Constant)
        facts, has_else = cx.frame.scope.loops[node], bool(node.orelse)
        cx.frame.loops.append(False)
        try:
            run_serial(
                cx,
                SerialLoop(
                    facts, limit, lambda _: cx.run(node.body), None if endless else test, has_else
                ),
            )
        finally:
            cx.frame.loops.pop()
    _run_else(cx, node, root)


def _run_else(cx: Tracer, node: ast.For | ast.While, root: Path) -> None:
    """The paths that left by `break` are done already."""
    if _goes_on(cx):
        _run_to_end(cx, cx.path, node.orelse, node)
    merging.settle(cx, root, Exit.DONE)


def _refuse_leaving(cx: Tracer, word: str) -> Exception:
    return cx.error(
        f"`{word}` cannot leave a parallel loop, because its iterations have no order",
        "end an iteration with `continue`, combine with `min` or `max`, or use `range`",
    )


def run_break(node: ast.Break, cx: Tracer) -> None:
    if cx.frame.loops[-1]:
        raise _refuse_leaving(cx, "break")
    cx.leave(Exit.BREAK, cx.frame.scope.after[node])


def run_continue(node: ast.Continue, cx: Tracer) -> None:
    cx.leave(Exit.CONTINUE, cx.frame.scope.after[node])


def run_return(node: ast.Return, cx: Tracer) -> None:
    if any(cx.frame.loops):
        raise _refuse_leaving(cx, "return")
    result = None if node.value is None else value_of(cx, node.value)
    # With no join ahead, an array expression can still be fused into what the caller does with it.
    fusable = isinstance(result, ArrayValue | Items) and cx.path is cx.frame.root
    passed_on = fusable or isinstance(result, Invalid)
    cx.store((cx.frame, RESULT), result if passed_on else objects.storable(cx, result))
    cx.leave(Exit.RETURN, frozenset())
