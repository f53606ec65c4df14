"""Marshalling: from the user's arrays to ones that compiled code can address, or to a refusal."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unspool import trees
from unspool.analysis.effects import writing_lines
from unspool.dispatch.devices import Device, adopted, copy_before_call
from unspool.errors import Location, describe
from unspool.ir.core import Function
from unspool.ir.types import Array
from unspool.pairs import as_pairs, from_pairs

# The bits of `ndarray.flags.num`, which is quicker to read than the flags one by one.
_DENSE, _ALIGNED, _WRITEABLE = 0x1, 0x100, 0x400
# Deciding overlap exactly is NP-hard. Views made by slicing take a handful of steps.
_OVERLAP_EFFORT = 1_000_000


@dataclass(frozen=True)
class Parameter:
    """An array that a program takes."""

    place: int
    name: str
    type: Array
    written: bool
    write: Location | None  # A line that writes it.


def parameters_of(function: Function, names: Sequence[str]) -> list[Parameter]:
    lines = writing_lines(function.body)
    return [
        Parameter(place, name, param.array, param in lines, lines.get(param))
        for place, (param, name) in enumerate(zip(function.body.params, names, strict=True))
        if param.is_array
    ]


class Marshaller:
    """Checks the arrays of a call, and stands copies in for those that cannot go in as they are."""

    def __init__(self, parameters: Sequence[Parameter], device: Device) -> None:
        self.device = device
        self.wanted = [(p.place, p.type.element.dtype, _flags(p), p) for p in parameters]
        pairs = itertools.combinations(parameters, 2)
        self.disjoint_pairs = [(a, b) for a, b in pairs if a.written or b.written]
        self.written = [p for p in parameters if p.written]
        self.written_strided = [p for p in self.written if p.type.strided]

    def call(self, run: Callable[[list[Any]], list[Any]], given: list[Any]) -> list[Any]:
        """The results of `run`, as if it had worked on the very objects in `given`."""
        arguments, replaced = self.admit(given)
        if arguments is given:
            return run(given)
        try:
            results = run(arguments)
        finally:
            for parameter in replaced:
                if parameter.written:
                    original, array = given[parameter.place], arguments[parameter.place]
                    is_complex = array.ndim > len(trees.shape_of(original))
                    write_back(original, from_pairs(array) if is_complex else array)
        originals = {id(arguments[p.place]): given[p.place] for p in replaced}
        return [originals.get(id(result), result) for result in results]

    def admit(self, given: list[Any]) -> tuple[list[Any], list[Parameter]]:
        """The arguments for the program, and the parameters for which they are other objects."""
        arguments = given
        replaced: list[Parameter] = []
        for place, dtype, flags, parameter in self.wanted:
            array = given[place]
            if (
                type(array) is np.ndarray
                and array.dtype is dtype
                and array.flags.num & flags == flags
            ):
                continue
            is_resident = isinstance(array, trees.Resident) and not self.device.is_host
            if is_resident and array.dtype == dtype and array.steps is None and array.writeable:
                continue
            if (adapted := _adapted(array, parameter, self.device)) is not array:
                if not replaced:
                    arguments = list(given)
                arguments[place] = adapted
                replaced.append(parameter)
        originals = given
        if replaced and not self.device.is_host:  # Borrowing an array again is slow.
            pairs = zip(arguments, given, strict=True)
            originals = [new if trees.on_device(new) else old for new, old in pairs]
        for a, b in self.disjoint_pairs:
            if overlap(originals[a.place], originals[b.place]):
                raise overlap_error(a, b)
        for parameter in self.written_strided:
            _refuse_repeated_elements(arguments[parameter.place], parameter)
        return arguments, replaced

    def out_of_reach(self, seed: Any, given: Sequence[Any]) -> Any:
        """`seed`, or a copy if the call would overwrite it through an argument."""
        reached = trees.is_array(seed) and any(overlap(seed, given[p.place]) for p in self.written)
        return copy_before_call(seed) if reached else seed


def _flags(parameter: Parameter) -> int:
    return _ALIGNED | _DENSE * (not parameter.type.strided) | _WRITEABLE * parameter.written


def _adapted(value: Any, parameter: Parameter, device: Device) -> Any:
    dtype = parameter.type.element.dtype
    if trees.is_list(value):
        if parameter.written and len(rows := list(_rows(value))) != len(set(map(id, rows))):
            raise _cannot_write(parameter, "has rows that are one and the same list")
        return np.asarray(as_pairs(np.array(value)), dtype)
    if trees.on_device(value):
        if device.is_host:
            place = getattr(value, "device", "a GPU")
            reason = f"`{parameter.name}` is on {place}, but this call runs on the CPU"
            raise ValueError(describe(reason, hint="pass it as an argument, or give `device=`"))
        return _adapted_on_device(as_pairs(adopted(value, parameter.name)), parameter)
    array = as_pairs(trees.as_numpy(value))
    if parameter.written:
        # An object that makes a new array each time it is asked would never see the writes.
        lasting = array.size == 0 or np.may_share_memory(array, trees.as_numpy(value))
        if not (array.flags.writeable and lasting):
            raise _cannot_write(parameter, "is read-only")
        _refuse_repeated_elements(array, parameter)
    fits = parameter.type.strided or array.flags.c_contiguous
    if fits and trees.addressable(array) and array.dtype == dtype:
        return array
    return np.array(array, dtype, order="C")


def _rows(items: list[Any]) -> Iterator[list[Any]]:
    for item in items:
        if trees.is_list(item) and len(item):
            yield item
            yield from _rows(item)


def _adapted_on_device(array: Any, parameter: Parameter) -> Any:
    fits = parameter.type.strided or array.dense
    if parameter.written and not (fits and array.writeable):
        raise _cannot_write(parameter, "is read-only" if fits else "is not contiguous")
    return array if fits else copy_before_call(array)


def _cannot_write(parameter: Parameter, fault: str) -> ValueError:
    reason = f"`{parameter.name}` {fault}, and the function writes to it"
    return ValueError(describe(reason, parameter.write, hint="pass a copy"))


def write_back(original: Any, array: np.ndarray) -> None:
    if trees.is_list(original):
        for k, item in enumerate(array):
            if trees.is_list(original[k]):
                write_back(original[k], item)
            # Numbers that were not written must not be rounded to the working precision.
            elif np.asarray(original[k], array.dtype).tobytes() != item.tobytes():
                original[k] = tuple(item.tolist()) if array.ndim > 1 else item.item()
    elif isinstance(array, np.ndarray) and not np.may_share_memory(trees.as_numpy(original), array):
        np.copyto(trees.as_numpy(original), array)
    for framework in trees.FRAMEWORKS:
        framework.note_write(original)


def overlap(a: Any, b: Any) -> bool:
    if a is b:
        return 0 not in trees.shape_of(a)
    if type(a) is type(b) is np.ndarray:
        if a.base is None and b.base is None:
            return False
    elif trees.is_list(a) or trees.is_list(b):
        return False
    elif trees.on_device(a) or trees.on_device(b):
        if not (trees.on_device(a) and trees.on_device(b)):
            return False
        a, b = adopted(a, ""), adopted(b, "")
        if not a.may_overlap(b):
            return False
        a, b = a.outline(), b.outline()
    else:
        a, b = trees.as_numpy(a), trees.as_numpy(b)
    try:
        return bool(np.shares_memory(a, b, max_work=_OVERLAP_EFFORT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlap_error(a: Parameter, b: Parameter) -> ValueError:
    written = a if a.written else b
    reason = f"`{a.name}` and `{b.name}` share memory, and the function writes `{written.name}`"
    return ValueError(describe(reason, written.write, hint="pass a copy for one of them"))


def _refuse_repeated_elements(array: Any, parameter: Parameter) -> None:
    """Two elements first differ in some index: compare the first slice there with the others."""
    if trees.on_device(array):
        array = array.outline()
    if array.size == 0 or array.flags.forc:
        return
    for axis in range(array.ndim):
        rest = array[(0,) * axis]
        if overlap(rest[:1], rest[1:]):
            raise _cannot_write(parameter, "has elements that share memory")


def snapshot(argument: Any) -> Any:
    """What a later run needs in order to see `argument` as it is now."""
    if not trees.is_array(argument):
        return argument
    if isinstance(argument, np.ndarray) and not argument.flags.forc and 0 in argument.strides:
        distinct = tuple(slice(None, None if stride else 1) for stride in argument.strides)
        return np.broadcast_to(argument[distinct].copy(), argument.shape)
    return argument.copy()


def snapshot_before_call(argument: Any) -> Any:
    if isinstance(argument, trees.Resident):
        return copy_before_call(argument)
    return snapshot(argument)
