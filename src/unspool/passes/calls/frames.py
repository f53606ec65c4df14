"""The call stack of a recursion: what a call saves, and how it comes back.

A frame is a row in one array for each element type. An array that the recursion has made is saved
by copying: into the frame if it is small and fixed, else onto an arena, which grows by doubling.
An array that is passed down is not copied: the callee hands it back, or a copy that stands for it
from then on. So at any time each array has one live copy, and a write is seen through every handle.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from unspool.ir import build, nodes, ops
from unspool.ir.core import Const, Value, emit
from unspool.ir.types import I64, Array, Scalar
from unspool.passes.calls.fat_pointers import conform

_MOST_ELEMENTS_IN_FRAME = 32


@dataclass(frozen=True)
class SavedArray:
    """A flat handle that outlasts a call."""

    memory: Value
    identity: Value
    # The handles that can be the same array, with their identities. Each is passed or saved first.
    rivals: tuple[tuple[Value, Value], ...]

    @property
    def is_passed(self) -> bool:
        return any(memory is self.memory for memory, _ in self.rivals)

    @property
    def columns(self) -> int | None:
        """How much of a frame it takes, or None if it goes on the arena."""
        (size,) = self.memory.array.shape
        return size if size is not None and size <= _MOST_ELEMENTS_IN_FRAME else None


class StackFrame:
    """The layout of what one call site saves."""

    def __init__(self, scalars: Sequence[Value], arrays: Sequence[SavedArray]) -> None:
        self.arrays = arrays
        self.copied = [array for array in arrays if not array.is_passed]
        self.sizes = {a.memory: Value(I64) for a in self.copied if a.memory.array.shape == (None,)}
        rivals = [identity for array in self.copied for _, identity in array.rivals]
        everything = dict.fromkeys([*scalars, *rivals, *self.sizes.values()])
        self.scalars = [value for value in everything if not isinstance(value, Const)]
        self.widths: Counter[Scalar] = Counter()
        self.columns = {value: self._reserve(value.scalar, 1) for value in self.scalars}
        for array in self.copied:
            if array.columns is not None:
                self.columns[array.memory] = self._reserve(
                    array.memory.array.element, array.columns
                )

    def _reserve(self, type: Scalar, count: int) -> int:
        self.widths[type] += count
        return self.widths[type] - count


class Stack:
    """Emits its arrays when it is made. Identities below `outer` are of arrays from outside.

    `push` and `pop` emit code on the registers, and give the moves that end it.
    """

    def __init__(self, frames: Sequence[StackFrame], outer: int) -> None:
        self.outer = outer
        widths: Counter[Scalar] = Counter()
        for frame in frames:
            for type, width in frame.widths.items():
                widths[type] = max(widths[type], width)
        self.frame_bytes = sum(type.bytes * width for type, width in widths.items())
        self.rows = {type: new_stack(type, width) for type, width in widths.items()}
        large = (a.memory.array.element for f in frames for a in f.copied if a.columns is None)
        self.arenas = {
            type: (Value(Array(type, (None,))), Value(I64)) for type in dict.fromkeys(large)
        }

    def push(self, frame: StackFrame, row: Value) -> dict[Value, Value]:
        sizes = {size: build.dim(memory, 0) for memory, size in frame.sizes.items()}
        for value in frame.scalars:
            build.store(
                self.rows[value.scalar], (row, frame.columns[value]), sizes.get(value, value)
            )
        arenas = dict(self.arenas)
        for array in frame.copied:
            memory, type = array.memory, array.memory.array.element
            own = self._is_own(array, {})
            if array.columns is not None:
                build.if_(own, partial(self._fill_row, memory, row, frame.columns[memory]))
            else:
                arena, top = build.if_(
                    own, partial(_append, *arenas[type], memory), partial(tuple, arenas[type])
                )
                arenas[type] = arena, top
        return self._moves(arenas)

    def pop(
        self, frame: StackFrame, row: Value, returned: Mapping[Value, Value]
    ) -> dict[Value, Value]:
        """`returned` has what the callee handed back for each handle that it was passed."""
        saved = {v: build.load(self.rows[v.scalar], (row, frame.columns[v])) for v in frame.scalars}
        now = saved | dict(returned)
        arenas = dict(self.arenas)
        starts: dict[Value, Value] = {}
        for array in reversed(frame.copied):
            if array.columns is None:
                arena, top = arenas[type := array.memory.array.element]
                top -= ops.select(self._is_own(array, now), self._size(frame, array, now), 0)
                arenas[type], starts[array.memory] = (arena, top), top
        for array in frame.copied:
            now[array.memory] = self._restore(frame, array, now, row, starts.get(array.memory))
        for array in frame.arrays:
            saved[array.memory] = _same(now[array.memory], array.memory.array)
        return saved | self._moves(arenas)

    def _moves(self, arenas: Mapping[Scalar, tuple[Value, Value]]) -> dict[Value, Value]:
        return {
            register: value
            for type, registers in self.arenas.items()
            for register, value in zip(registers, arenas[type], strict=True)
        }

    def _is_own(self, array: SavedArray, now: Mapping[Value, Value]) -> Value:
        """Whether this handle is the one by which the frame saves its array."""
        identity = now.get(array.identity, array.identity)
        own = identity >= self.outer
        for _, other in array.rivals:
            own &= ops.ne(now.get(other, other), identity)
        return own

    def _size(self, frame: StackFrame, array: SavedArray, now: Mapping[Value, Value]) -> Value:
        (size,) = array.memory.array.shape
        return now[frame.sizes[array.memory]] if size is None else build.i64(size)

    def _fill_row(self, memory: Value, row: Value, column: int) -> None:
        rows = self.rows[memory.array.element]
        build.for_(
            build.dim(memory, 0),
            (),
            lambda k: build.store(rows, (row, k + column), build.load(memory, [k])),
        )

    def _restore(
        self,
        frame: StackFrame,
        array: SavedArray,
        now: Mapping[Value, Value],
        row: Value,
        start: Value | None,
    ) -> Value:
        type, identity = array.memory.array, now.get(array.identity, array.identity)

        def element(k: Value) -> Value:
            if start is None:
                return build.load(self.rows[type.element], (row, k + frame.columns[array.memory]))
            return build.load(self.arenas[type.element][0], [start + k])

        def copy() -> list[Value]:
            size = self._size(frame, array, now)
            made = build.alloc(type.element, [size], name=array.memory.name)

            def fill() -> None:
                build.each([size], lambda k: build.store(made, [k], element(k)), start is None)

            build.if_(identity >= self.outer, fill)
            return [build.retype(made, type)]

        def among(rivals: Sequence[tuple[Value, Value]]) -> Sequence[Value]:
            if not rivals:
                return copy()
            (memory, other), *rest = rivals
            same = ops.eq(now.get(other, other), identity) & (identity >= self.outer)
            return build.if_(same, lambda: [_same(now[memory], type)], lambda: among(rest))

        return among(array.rivals)[0]


def new_stack(type: Scalar, *width: int) -> Value:
    shape = (nodes.MAX_DEPTH, *width)
    results = (Value(Array(type, shape)),)
    return emit(
        nodes.Alloc(operands=tuple(map(build.i64, shape)), results=results, stack=True)
    ).result


def _same(memory: Value, type: Array) -> Value:
    """`memory` under the type of another flat handle to it."""
    (size,) = type.shape
    claims_more = size is not None and memory.type != type
    return conform(memory, type, [build.i64(size or 0)] if claims_more else None)


def _append(arena: Value, top: Value, memory: Value) -> list[Value]:
    end = top + build.dim(memory, 0)

    def grow() -> list[Value]:
        larger = build.alloc(arena.array.element, [2 * end])
        build.parallel([top], lambda k: build.store(larger, [k], build.load(arena, [k])))
        return [larger]

    (roomy,) = build.if_(end > build.dim(arena, 0), grow, lambda: [arena])
    build.parallel([end - top], lambda k: build.store(roomy, [top + k], build.load(memory, [k])))
    return [roomy, end]
