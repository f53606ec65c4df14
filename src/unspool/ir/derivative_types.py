"""The types of what a `Derive` takes and gives."""

from __future__ import annotations

from collections.abc import Sequence

from unspool.ir.core import Block, Value
from unspool.ir.effects import arrays_among
from unspool.ir.nodes import Mode
from unspool.ir.types import Array, Scalar, Type, dense, element_of, holds_floats


def shaped_like(mode: Mode, body: Block, of: Sequence[int]) -> list[tuple[Value, ...]]:
    """For each derivative that a `Derive` gives, the values whose axes it has, in order."""
    if mode is Mode.FORWARD:
        return [(value,) for value in body.yields if holds_floats(value.type)]
    if mode is Mode.REVERSE:
        return [(param,) for param in body.params]
    return [(body.yields[place], param) for place in of for param in body.params]


def slope_type(y: Type, x: Type) -> Scalar:
    """Of the elements of a Jacobian."""
    return element_of(x).complex if element_of(y).is_complex else element_of(x)


def derivative_types(mode: Mode, body: Block, of: Sequence[int]) -> list[Type]:
    def type_of(models: Sequence[Value]) -> Type:
        shape = tuple(length for value in arrays_among(models) for length in value.array.shape)
        if mode is not Mode.JACOBIAN:
            return dense(models[0].type)
        element = slope_type(models[0].type, models[-1].type)
        return Array(element, shape) if shape else element

    return list(map(type_of, shaped_like(mode, body, of)))


def seed_types(mode: Mode, body: Block, of: Sequence[int]) -> list[Type]:
    seeded = {Mode.FORWARD: body.params, Mode.REVERSE: [body.yields[place] for place in of]}
    return [dense(value.type) for value in seeded.get(mode, ())]
