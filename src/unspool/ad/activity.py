"""Which values carry a derivative: those that vary with the inputs and matter to the outputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from unspool.ad.partials import FLAT
from unspool.analysis.graphs import reachable
from unspool.ir import build, nodes
from unspool.ir.core import Apply, Const, Function, Op, Value
from unspool.ir.traverse import walk
from unspool.ir.types import F64, holds_floats

_Edges = dict[Value, list[Value]]


def active_values(
    function: Function, inputs: Iterable[Value], outputs: Iterable[Value]
) -> set[Value]:
    """Handles that can be the same array are active together, whenever it is written."""
    onward: _Edges = defaultdict(list)
    backward: _Edges = defaultdict(list)
    for source, target in _flows(function.body.ops):
        if (
            holds_floats(source.type)
            and holds_floats(target.type)
            and not isinstance(source, Const)
        ):
            onward[source].append(target)
            backward[target].append(source)
            if source.is_array and target.is_array:
                onward[target].append(source)
                backward[source].append(target)
    return reachable(inputs, onward) & reachable(outputs, backward)


def _flows(ops: Sequence[Op]) -> Iterator[tuple[Value, Value]]:
    records: dict[nodes.Slot, tuple[Value, ...]] = {}
    for op in walk(ops):
        match op:
            case Apply() if op.primitive not in FLAT:
                yield from product(op.operands, op.results)
            case nodes.Load():
                yield op.array, op.result
            case nodes.Write():
                yield op.value, op.array
            case nodes.Reshape() | nodes.Retype():
                yield op.operands[0], op.result
            case nodes.If():
                for arm in op.blocks:
                    yield from zip(arm.yields, op.results, strict=True)
            case nodes.Loop():
                for carry in op.carries:
                    yield from product((carry.init, carry.next), (carry.param,))
                    yield carry.param, carry.result
            case nodes.Parallel():
                yield from zip(op.inits + op.body.yields, op.results * 2, strict=True)
            case nodes.Custom():
                # The scalar between them keeps input and output arrays from being taken as one.
                hub = Value(F64)
                yield from product(op.inputs, [hub])
                yield from product([hub], [*op.results, *(v for v in op.outputs if v.is_array)])
            case nodes.Push() | nodes.Pop():
                fields = records.setdefault(op.slot, build.fresh(op.operands or op.results))
                yield from zip(op.operands, fields, strict=False)
                yield from zip(fields, op.results, strict=False)
