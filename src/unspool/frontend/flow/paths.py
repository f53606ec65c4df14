"""Trees of open paths, and how one is closed into `If` operations."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from unspool.frontend.variables.state import Exit, Fork, Path, Tracer, ends_in_failure
from unspool.ir import build, nodes, ops
from unspool.ir.core import FALSE, TRUE, Apply, Block, Op, Value, at, collect, const, emit, emit_all
from unspool.ir.types import BOOL, F32, Array, Type

Row: TypeAlias = Sequence[Value | None]  # None where any value will do.
_Pair: TypeAlias = tuple[Value | None, Value | None]

_MOST_LOGIC = 8  # Operations that both arms may run for the sake of having no branch.


def fork(cx: Tracer, path: Path, condition: Value) -> tuple[Path, Path]:
    yes, no = (cx.new_path(path.variables, path.depth + 1) for _ in range(2))
    for arm, outcome in ((yes, True), (no, False)):
        arm.holds = path.holds | _made_true(cx, condition, outcome)
    path.fork = Fork(condition, (yes, no), cx.location)
    return yes, no


def _made_true(cx: Tracer, condition: Value, outcome: bool) -> set[Value]:
    op = cx.definitions.get(condition)
    if isinstance(op, Apply) and op.primitive is ops.not_:
        return _made_true(cx, op.operands[0], not outcome)
    return {condition} if outcome else set()


def descendants(root: Path) -> Iterator[Path]:
    for arm in root.fork.arms if root.fork else ():
        yield arm
        yield from descendants(arm)


def leaves(root: Path) -> list[Path]:
    """The ends of the paths that do not raise."""
    ends = (path for path in (root, *descendants(root)) if path.fork is None)
    return [path for path in ends if path.exit is not Exit.RAISE]


def defined(code: Sequence[Op]) -> set[Value]:
    return {result for op in code for result in op.results}


def placeholder(type: Type) -> Value:
    """A value that nothing will look at. A float32 is the empty sum, so a term can be added."""
    if not isinstance(type, Array):
        return const(F32, -0.0) if type is F32 else build.zero(type)
    lengths = tuple(n or 0 for n in type.shape)
    array = Value(Array(type.element, lengths))
    emit(nodes.Alloc(operands=tuple(map(build.i64, lengths)), results=(array,), placeholder=True))
    return build.retype(array, type)


def completed(row: Row, types: Sequence[Type]) -> list[Value]:
    """`row`, with a placeholder wherever any value will do."""
    return [placeholder(t) if v is None else v for v, t in zip(row, types, strict=True)]


def close(path: Path, rows: Mapping[Path, Row]) -> Row | None:
    """Emit the forks below `path`, and give the row of the leaf that is reached, if any can be."""
    if path.fork is None:
        return rows.get(path)
    forked, path.fork = path.fork, None
    yes, no = (close(arm, rows) for arm in forked.arms)
    with collect(path.ops), at(forked.location):
        if yes is not None and no is not None:
            return _choose(forked, yes, no)
        raising, going = forked.arms if yes is None else reversed(forked.arms)
        _guard(forked.condition if yes is None else ~forked.condition, raising.ops)
        emit_all(going.ops)
        return no if yes is None else yes


def _guard(condition: Value, raising: Sequence[Op]) -> None:
    """An arm that does nothing but raise becomes a `Check`, with no branch."""
    if ends_in_failure(raising) and all(op.pure for op in raising[:-1]):
        emit_all(raising[:-1])
        emit(replace(raising[-1], operands=(~condition, *raising[-1].operands[1:])))
    else:
        build.if_(condition, lambda: emit_all(raising))


def _is_logic(forked: Fork, pairs: Sequence[_Pair]) -> bool:
    """Whether the arms only compare a few numbers, as in `0 <= i < n`, and need no branch."""
    code = [op for arm in forked.arms for op in arm.ops]
    cheap = len(code) <= _MOST_LOGIC and all(
        isinstance(op, Apply) and op.primitive.cost <= 1 for op in code
    )
    return cheap and all(v is None or v.type is BOOL for pair in pairs for v in pair)


def _select(condition: Value, a: Value, b: Value) -> Value:
    if a is TRUE or b is FALSE:
        return condition | b if a is TRUE else condition & a
    return ops.select(condition, a, b)


def _choose(forked: Fork, yes: Row, no: Row) -> Row:
    """Emit the fork as an `If`, whose results are only the pairs that nothing simpler settles."""
    condition, arms = forked.condition, forked.arms
    pairs = list(zip(yes, no, strict=True))
    if _is_logic(forked, pairs):
        for arm in arms:
            emit_all(arm.ops)
            arm.ops.clear()
    inside = defined(arms[0].ops) | defined(arms[1].ops)
    has_code = any(arm.ops for arm in arms)
    settled: dict[_Pair, Value | None] = {}
    results: dict[_Pair, Value] = {}
    for a, b in dict.fromkeys(pairs):
        some = b if a is None else a
        if some is None or ((a is None or b is None or a is b) and some not in inside):
            settled[a, b] = some
        elif {a, b} == {TRUE, FALSE}:
            settled[a, b] = condition if a is TRUE else ~condition
        elif a is not None and b is not None and not has_code and not a.is_array:
            settled[a, b] = _select(condition, a, b)
        else:
            results[a, b] = some.fresh()
    if results or has_code:
        blocks = []
        for side, arm in enumerate(arms):
            with collect(arm.ops):
                given = [(pair[side], result.type) for pair, result in results.items()]
                yields = tuple(placeholder(t) if value is None else value for value, t in given)
            blocks.append(Block((), tuple(arm.ops), yields))
        outputs = tuple(results.values())
        emit(nodes.If(operands=(condition,), blocks=tuple(blocks), results=outputs))
    return [settled[pair] if pair in settled else results[pair] for pair in pairs]
