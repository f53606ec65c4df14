"""Taint tracking: the arrays that in Python would be pandas' or xarray's, and would have labels.

It changes no code. Where labels could change an answer it notes a hazard, for each call to test.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from unspool.errors import Location
from unspool.frontend.library.registry import Builtin
from unspool.frontend.symbolic.context import Context
from unspool.frontend.symbolic.values import ArrayValue, Number, Object
from unspool.frontend.symbolic.views import View
from unspool.ir.core import Value
from unspool.ir.types import BOOL
from unspool.labelled import Caveat, Hazard
from unspool.structure import Labels

_SKIPS_MISSING = {
    *("sum", "prod", "mean", "min", "max", "amin", "amax", "std", "var", "any", "all"),
    *("argmin", "argmax", "cumsum", "cumprod"),
}
# NumPy's functions of these names call the method, if their argument has one.
_MOVING = {"take", "repeat", "flip"}  # The labels go with the elements. `flip` takes a slice.
_FORWARDED = {
    *_SKIPS_MISSING,
    *_MOVING,
    "clip",
    "round",
    "around",
    "transpose",
    "squeeze",
    "argsort",
}
_METHODS = {*_FORWARDED, "copy", "astype"}  # Those that keep labels.
_TURNED = "turned"


@dataclass(frozen=True)
class Taint:
    """An array has the labels of the parameters `leaves`, after some slices and changes of axes."""

    kind: Labels
    leaves: frozenset[Hashable]
    slices: tuple[Hashable, ...] = ()
    axes: tuple[Hashable, ...] = ()
    certain: bool = True  # Otherwise it only shares its memory with an array that has them.


class Taints:
    def __init__(self, cx: Context) -> None:
        self.cx = cx
        self._hazards: dict[tuple[Hazard, frozenset[Hashable]], Location] = {}
        self._arrays: dict[int, tuple[Object, Taint | None]] = {}  # By identity, and kept alive.
        self._memory: dict[Value, Taint] = {}  # For the views that a join makes anew.
        self._picks: dict[int, tuple[Object, Hashable]] = {}  # By identity, and kept alive.
        self._expressions: dict[Hashable, object] = {}  # Value numbering, so equal masks are one.
        self._in_library = False

    def caveats(self, leaves: Sequence[Hashable]) -> tuple[Caveat, ...]:
        return tuple(
            Caveat(hazard, tuple(sorted(map(leaves.index, keys))), location)
            for (hazard, keys), location in self._hazards.items()
        )

    def of(self, thing: Object) -> Taint | None:
        if not self._arrays or self._in_library or not isinstance(thing, ArrayValue):
            return None
        if id(thing) in self._arrays:
            return self._arrays[id(thing)][1]
        return self._in_memory([m.base for m in thing.maps] if isinstance(thing, View) else ())

    def _in_memory(self, handles: Sequence[Value]) -> Taint | None:
        origins = (origin for handle in handles for origin in self.cx.origins(handle))
        found = [self._memory[origin] for origin in origins if origin in self._memory]
        return replace(found[0], certain=False) if found else None

    def mark(self, thing: Object, taint: Taint | None) -> Object:
        if isinstance(thing, ArrayValue) and (taint or self._arrays) and not self._in_library:
            self._arrays[id(thing)] = (thing, taint)
            if taint and isinstance(thing, View):
                self._memory.setdefault(thing.maps[0].base, taint)
        return thing

    def merged(self, handle: Value, sources: Sequence[Value]) -> None:
        """A join has copied one of the arrays `sources` to `handle`."""
        if self._arrays and (taint := self._in_memory(sources)):
            self._memory[handle] = taint

    def updated(self, array: Object, operand: Object) -> None:
        """After `array += series` the variable is a Series, but no other name for the array is."""
        taint = self.combined([array, operand])
        if taint and not self.of(array):
            self.mark(array, replace(taint, certain=False))

    def stripped(self, thing: Object) -> Object:
        return self.mark(copy.copy(thing), None)

    def note(self, hazard: Hazard, taint: Taint) -> None:
        self._hazards.setdefault((hazard, taint.leaves), self.cx.location)

    def turned(self, array: Object, result: Object) -> Object:
        taint = self.of(array)
        return result if result is array else self.mark(result, taint and _turned(taint))

    def combined(self, operands: Sequence[Object]) -> Taint | None:
        """Of an elementwise operation, which aligns its operands."""
        taints = list(filter(None, map(self.of, operands)))
        if not taints:
            return None
        joint = replace(taints[0], leaves=frozenset().union(*(taint.leaves for taint in taints)))
        if len({(taint.kind, taint.axes) for taint in taints}) > 1:
            self.note(Hazard.ALWAYS, joint)
        elif len({taint.slices for taint in taints}) > 1:
            self.note(Hazard.SHIFT, joint)
        if len(joint.leaves) > len(taints[0].leaves):
            self.note(Hazard.ALIGNMENT, joint)
        return replace(joint, certain=any(taint.certain for taint in taints))

    def indexed(self, array: Object, indices: Sequence[Object]) -> Taint | None:
        """Of `array[indices]`, to read or to write."""
        if (taint := self.of(array)) is None:
            return None
        masks = [i for i in indices if isinstance(i, ArrayValue) and i.element is BOOL]
        if masks:
            self.combined([array, *masks])
        by_position = len(indices) == 1 and (bool(masks) or isinstance(indices[0], slice))
        if taint.kind is not Labels.NAMED_AXES and not by_position:
            has_moved = taint.kind is Labels.FRAME or any(taint.slices)
            from_the_end = any(isinstance(i, Number) and (i.known or 0) < 0 for i in indices)
            self.note(Hazard.ALWAYS if has_moved or from_the_end else Hazard.INDEX, taint)
        if taint.certain and sum(isinstance(i, ArrayValue | list) for i in indices) > 1:
            self.note(Hazard.ALWAYS, taint)  # xarray takes the outer product of the indices.
        slices = (self._start(i) for i in indices if not isinstance(i, Number))
        dropped = tuple(isinstance(i, Number) for i in indices)
        is_trailing = dropped == tuple(sorted(dropped, reverse=True))  # As broadcasting counts.
        taint = replace(taint, slices=taint.slices + tuple(filter(None, slices)))
        return taint if is_trailing else replace(taint, axes=(*taint.axes, dropped))

    def call(
        self, function: Object, entry: Builtin, args: Sequence[Object], kwargs: Mapping[str, Object]
    ) -> Object:
        """Call a function of the library, whose own steps are NumPy's and have no labels."""
        if not self._arrays or self._in_library:
            return entry(self.cx, *args, **kwargs)
        prefix, dot, name = entry.name.rpartition(".")
        is_method, options, taint = bool(dot) and not prefix, dict(kwargs), None
        is_operator = prefix == "operator" or function in (abs, divmod, pow)
        is_elementwise = is_operator or isinstance(function, np.ufunc)
        if name == "matmul" or (name == "dot" and is_method):
            taint = self._product(args)
        elif is_elementwise:
            taint = self.combined(args)
        elif function is sum and args and isinstance(args[0], tuple | list):
            taint = self.combined([*args[0], *args[1:]])
        elif name in (_METHODS if is_method else _FORWARDED if prefix == "np" else ()):
            taint = self.combined(args if name == "clip" else args[:1])
            if taint and name in _SKIPS_MISSING:
                taint = self._reduced(taint, name, is_method, args, options)
            elif taint and name in ("transpose", "squeeze"):
                taint = _turned(taint)
            elif taint and name in _MOVING:
                picks = map(self._identity, (*args[1:], *kwargs.values()))
                taint = replace(taint, slices=(*taint.slices, (name, *picks)))
        result = self.untracked(lambda: entry(self.cx, *args, **options))
        if is_elementwise and isinstance(result, tuple):
            return tuple(self.mark(part, taint) for part in result)
        if not any(result is operand for operand in (*args, *kwargs.values())):
            if is_elementwise and isinstance(result, ArrayValue):
                expression = (entry.name, *map(self._identity, args))
                self._picks[id(result)] = result, self._expressions.setdefault(expression, object())
            return self.mark(result, taint)
        return result if self.of(result) == taint else self.mark(copy.copy(result), taint)

    def _identity(self, pick: Object) -> Hashable:
        """Two moves give the same labels only if they pick the same elements."""
        if isinstance(pick, Number):
            return pick.value if pick.known is None else pick.known
        return self._picks.setdefault(id(pick), (pick, object()))[1]

    def _start(self, index: Object) -> Hashable:
        """What decides the labels that an index keeps, or None if they stay in their positions."""
        if not isinstance(index, slice):
            return None if index is Ellipsis else self._identity(index)
        start, step = (getattr(n, "value", None) for n in (index.start, index.step))
        starts_first = start is None or index.start.known == 0
        return None if starts_first and step is None else (start, step)

    def untracked(self, action: Callable[[], Object]) -> Object:
        before, self._in_library = self._in_library, True
        try:
            return action()
        finally:
            self._in_library = before

    def _product(self, operands: Sequence[Object]) -> Taint | None:
        """It aligns the last axis of the first with the first axis of the second."""
        left, right = (*map(self.of, operands), None, None)[:2]
        is_vector = getattr(operands[-1], "rank", 1) == 1
        if left and right and left.kind is Labels.NAMED_AXES and is_vector:
            self.combined(operands)  # xarray sums over all the dimensions that they share.
        elif left and right:
            by_rows = left.kind is Labels.SERIES or left.axes[-1:] == (_TURNED,)
            joint = replace(left, leaves=left.leaves | right.leaves)
            is_plain = by_rows and left.slices == right.slices
            is_plain &= left.kind is not Labels.NAMED_AXES
            self.note(Hazard.ALIGNMENT if is_plain else Hazard.ALWAYS, joint)
        if left and left.kind is Labels.FRAME and is_vector and _TURNED not in left.axes:
            return replace(left, kind=Labels.SERIES, axes=())
        others = (taint for taint in (left, right) if taint and taint.kind is not Labels.SERIES)
        return next((replace(taint, certain=False) for taint in others), None)

    def _reduced(
        self,
        taint: Taint,
        name: str,
        is_method: bool,
        args: Sequence[Object],
        options: dict[str, Object],
    ) -> Taint:
        array, axis = args[0], options.get("axis", args[1] if len(args) > 1 else None)
        if isinstance(array, ArrayValue) and array.element.is_float:
            self.note(Hazard.MISSING, taint)
        if is_method and name in ("std", "var") and taint.kind is not Labels.NAMED_AXES:
            if taint.certain:
                options.setdefault("ddof", self.cx.literal(1))  # As pandas has it.
            elif "ddof" not in options:
                self.note(Hazard.ALWAYS, taint)
        if taint.kind is Labels.FRAME and axis is None and getattr(array, "rank", 0) > 1:
            self.note(Hazard.ALWAYS, taint)  # It goes by columns.
        known = axis.known if isinstance(axis, Number) else axis
        if name.startswith("cum") or known in (None, 0):
            return taint
        if taint.kind is Labels.FRAME and _TURNED not in taint.axes:
            return replace(taint, kind=Labels.SERIES, axes=())
        return replace(taint, axes=(*taint.axes, str(known)))


def _turned(taint: Taint) -> Taint:
    return taint if taint.kind is Labels.SERIES else replace(taint, axes=(*taint.axes, _TURNED))
