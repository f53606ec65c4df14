"""NumPy's basic indexing: integers, slices, None and the ellipsis."""

from __future__ import annotations

from collections.abc import Sequence

from unspool.frontend.symbolic.context import Context
from unspool.frontend.symbolic.values import ArrayValue, Number, Object, kind_of, known_length
from unspool.frontend.symbolic.views import ONE, ZERO, AffineIndex, View, minus, plus
from unspool.ir import build, nodes, ops
from unspool.ir.build import i64
from unspool.ir.core import Value, is_const
from unspool.ir.types import BOOL, I64, U64


def escaped(text: str) -> str:
    """`text` as a format string."""
    return text.replace("{", "{{").replace("}", "}}")


def as_index(cx: Context, thing: Object, what: str = "an index") -> Value:
    """An integer of any type as an i64."""
    if isinstance(thing, ArrayValue) and thing.rank == 0:
        thing = Number(thing.at(()))
    if not isinstance(thing, Number) or thing.type.is_float:
        hint = "use `//` instead of `/`, or convert it with `int(...)`"
        raise cx.misuse(thing, f"{what} must be an integer, but is {kind_of(thing)}", hint)
    value = ops.minimum(thing.value, 2**63 - 1) if thing.type is U64 else thing.value
    return build.cast(value, I64)


def subscript(cx: Context, view: View, indices: Sequence[Object], name: str) -> View:
    """`view[indices]`, which has no axes if it is one element. Messages call the array `name`."""
    return view.through(*selection(cx, view, indices, name))


def selection(
    cx: Context, view: ArrayValue, indices: Sequence[Object], name: str
) -> tuple[list[Value], list[AffineIndex]]:
    """The shape of `view[indices]`, and the index that it gives to each axis of `view`."""
    shape: list[Value] = []
    affines: list[AffineIndex] = []
    for index in _every_axis(cx, view, indices, name):
        axis = len(affines)
        if index is None:
            shape.append(ONE)
        elif isinstance(index, slice):
            start, step, length = slice_of(cx, index, view.shape[axis])
            affines.append(AffineIndex(start, len(shape), step))
            shape.append(length)
        else:
            affines.append(AffineIndex(position_in(cx, index, view.shape[axis], axis, name)))
    return shape, affines


def _every_axis(
    cx: Context, view: ArrayValue, indices: Sequence[Object], name: str
) -> list[Object]:
    given = sum(index is not None and index is not Ellipsis for index in indices)
    if given > view.rank:
        reason = f"`{name}` is {kind_of(view)}, but is given {given} indices"
        raise cx.misuse(view, reason, "give one index for each axis, or reshape the array")
    gaps = [place for place, index in enumerate(indices) if index is Ellipsis]
    if len(gaps) > 1:
        raise cx.error("an index can have only one `...`", "write `:` for the other axes")
    gap = gaps[0] if gaps else len(indices)
    return [*indices[:gap], *[slice(None)] * (view.rank - given), *indices[gap + 1 :]]


def position_in(cx: Context, index: Object, length: Value, axis: int, name: str) -> Value:
    if isinstance(index, Number) and index.type is BOOL:
        raise cx.error(f"NumPy takes a bool as a mask on `{name}`", "convert it with `int(...)`")
    message = f"index {{0}} is out of bounds for axis {axis} of `{escaped(name)}` with size {{1}}"
    position = as_index(cx, index, f"an index of `{name}`")
    return build.index(position, length, nodes.Failure(IndexError, message))


def slice_of(cx: Context, bounds: slice, n: Value) -> tuple[Value, Value, Value]:
    """The first index, the step and the length. The first index of an empty slice is arbitrary."""
    start, stop, step = (
        None if part is None else as_index(cx, part, "a bound of a slice")
        for part in (bounds.start, bounds.stop, bounds.step)
    )
    step = ONE if step is None else step
    build.check(ops.ne(step, 0), nodes.Failure(ValueError, "slice step cannot be zero"))
    first, length = build.if_(
        step > 0, lambda: _rising(start, stop, step, n), lambda: _falling(start, stop, step, n)
    )
    return first, step, length


def _either(bound: Value, negative: Value, other: Value) -> Value:
    return ops.select(bound < 0, negative, other)


def _rising(start: Value | None, stop: Value | None, step: Value, n: Value) -> tuple[Value, Value]:
    head = 0 if start is None else known_length(start)
    tail = 0 if stop is None else known_length(stop)
    if head is not None and head >= 0 and (stop is None or (tail is not None and tail < 0)):
        # One spelling for u[1:], u[:-1] and the like, so that their lengths are seen to agree.
        trimmed = i64(min(head - (tail or 0), 2**63 - 1))
        return i64(head), steps(n if is_const(trimmed, 0) else ops.maximum(n - trimmed, 0), step)
    first = ZERO if start is None else start
    if head is None or head < 0:
        first = _either(first, ops.maximum(first + n, 0), first)
    end = n if stop is None else _either(stop, ops.maximum(stop + n, 0), ops.minimum(stop, n))
    return first, steps(ops.maximum(minus(end, first), 0), step)


def _falling(start: Value | None, stop: Value | None, step: Value, n: Value) -> tuple[Value, Value]:
    last = n - 1
    if start is None and stop is None:
        return last, steps(n, -step)

    def clipped(bound: Value) -> Value:
        return _either(bound, ops.maximum(bound + n, -1), ops.minimum(bound, last))

    first = last if start is None else clipped(start)
    end = i64(-1) if stop is None else clipped(stop)
    return first, steps(ops.maximum(first - end, 0), -step)


def steps(distance: Value, stride: Value) -> Value:
    """How many strides start within `distance`. The stride is positive."""
    return distance if is_const(stride, 1) else plus((distance - 1) // stride, ONE)
