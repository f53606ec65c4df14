"""`stop_gradient`, and helpers that have a `custom_gradient`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from unspool.analysis.effects import touched
from unspool.frontend import library
from unspool.frontend.semantics import pytrees
from unspool.frontend.semantics.pytrees import Numeric, handle, map_floats
from unspool.frontend.symbolic.values import (
    ArrayValue,
    Composite,
    Lazy,
    Number,
    Object,
    kind_of,
)
from unspool.frontend.symbolic.views import View
from unspool.frontend.variables import objects
from unspool.frontend.variables.state import Tracer, Unreachable
from unspool.ir import build, nodes, ops
from unspool.ir.core import Block, Op, Value, collect, emit, emit_all
from unspool.ir.traverse import captures
from unspool.ir.types import holds_floats

_Body = Callable[..., Object]


@dataclass(frozen=True, eq=False)
class Ruled(Composite):
    """A helper that compiled code has decorated with its rule."""

    helper: Object
    rule: Object


def _stopped(thing: Numeric) -> Numeric:
    if isinstance(thing, Number):
        return Number(ops.stop_gradient(thing.value), thing.weak)
    return Lazy(thing.shape, thing.element, lambda at: ops.stop_gradient(thing.at(at)), thing.reads)


def stop_gradient(cx: Tracer, value: Object) -> Object:
    def stop(thing: Numeric) -> Object:
        stopped = _stopped(thing)
        if isinstance(thing, View) and isinstance(stopped, Lazy):
            reason = "an array is changed while the result of `stop_gradient` on it is still in use"
            stopped.stands_for = (thing, cx.error(reason, "write `stop_gradient(a.copy())`"))
        return stopped if thing is value else cx.force(stopped)

    return map_floats(cx, value, stop)


def call_with_rule(
    cx: Tracer, name: str, helper: _Body, rule: _Body, args: Sequence[Object]
) -> Object:
    """`helper(*args)`, under a `Custom` whose block is the rule."""
    inputs: list[Numeric] = []

    def take(thing: Numeric) -> Object:
        inputs.append(thing if isinstance(thing, Number) else pytrees.whole(cx, thing))
        return inputs[-1]

    given = map_floats(cx, tuple(args), take)
    outputs: list[Numeric] = []

    def give(thing: Numeric) -> Object:
        outputs.append(cx.force(_stopped(thing)))
        return outputs[-1]

    code: list[Op] = cx.new_path({}).ops
    try:
        with collect(code):
            result = map_floats(cx, helper(*given), give)
    finally:
        emit_all(code)
    _refuse_side_channels(cx, name, code, inputs)
    kept: list[Numeric] = []

    def keep(thing: Numeric) -> Object:
        # Nothing overwrites a copy, so the rule and its derivatives find it as it was at the call.
        kept.append(thing if isinstance(thing, Number) else cx.copy(thing))
        return kept[-1]

    block = _rule_block(cx, name, rule, map_floats(cx, given, keep), result, outputs)
    scalars = [output for output in outputs if isinstance(output, Number)]
    results = build.fresh([number.value for number in scalars])
    operands = tuple(map(handle, kept + outputs))
    emit(nodes.Custom(operands=operands, blocks=(block,), results=results))
    return _with_scalars(cx, result, results)


def _with_scalars(cx: Tracer, result: Object, scalars: Sequence[Value]) -> Object:
    passed = iter(scalars)
    return map_floats(
        cx, result, lambda x: Number(next(passed), x.weak) if isinstance(x, Number) else x
    )


def _refuse_side_channels(
    cx: Tracer, name: str, code: Sequence[Op], inputs: Sequence[Numeric]
) -> None:
    if touched(code, nodes.Write):
        raise cx.error(
            f"`{name}` has a custom gradient, so it must not write to arrays from outside it",
            "work on a copy, and return that",
        )
    constants = cx.parameters.captured()
    for value in captures(code):
        if holds_floats(value.type) and value not in (*map(handle, inputs), *constants):
            taken = f"`{value.name}`" if value.name else "a float"
            raise cx.error(
                f"`{name}` has a custom gradient, but takes {taken} from a closure",
                "pass it as an argument, so that the rule can give its gradient",
            )


def _rule_block(
    cx: Tracer,
    name: str,
    rule: _Body,
    given: Sequence[Object],
    result: Object,
    outputs: Sequence[Numeric],
) -> Block:
    params = [Value(handle(output).type, "cotangent") for output in outputs]
    if not cx.in_kernel:
        cx.on_host.update(params)
    fresh = iter(params)

    def cotangent(output: Numeric) -> Object:
        if isinstance(output, Number):
            return Number(next(fresh), output.weak)
        assert isinstance(output, View)
        return replace(output, places=(replace(output.places[0], base=next(fresh)),))

    # The rule sees the result with its derivative, which a second derivative needs.
    results = build.fresh([output.value for output in outputs if isinstance(output, Number)])
    with collect(cx.new_path({}).ops) as code:
        try:
            seen = _with_scalars(cx, result, results)
            gradients = rule(*given, seen, map_floats(cx, result, cotangent))
        except Unreachable:
            raise cx.error(f"the rule of `{name}` always raises", "return its gradients") from None
        yields = tuple(
            _gradients(cx, name, tuple(given), (gradients,) if len(given) == 1 else gradients)
        )
    if touched(code, nodes.Write):
        reason = f"the rule of `{name}` writes to an array that it did not make"
        raise cx.error(reason, "work on a copy, and return that")
    return Block((*params, *results), tuple(code), yields)


def _gradients(cx: Tracer, name: str, argument: Object, gradient: Object) -> Iterator[Value]:
    """The rule's gradient for each float in `argument`, in that float's type and shape."""
    gradient, children = objects.ready(cx, gradient), pytrees.children(cx, argument)
    if children is not None:
        parts = dict.fromkeys(children) if gradient is None else pytrees.children(cx, gradient)
        if parts is None or parts.keys() != children.keys():
            raise cx.error(
                f"the rule of `{name}` gives {kind_of(gradient)} for {kind_of(argument)}",
                "return a gradient of the same form for each argument, or None for none",
            )
        for key, child in children.items():
            yield from _gradients(cx, name, child, parts[key])
    elif pytrees.is_float(argument):
        rank = gradient.rank if isinstance(gradient, ArrayValue) else 0
        wanted = argument.rank if isinstance(argument, View) else 0
        if gradient is not None and (
            rank != wanted or not isinstance(gradient, Number | ArrayValue)
        ):
            reason = f"the rule of `{name}` gives {kind_of(gradient)} for {kind_of(argument)}"
            raise cx.error(reason, "a gradient has the shape of its argument")
        yield _gradient(cx, argument, gradient)


def _gradient(cx: Tracer, argument: Number | View, gradient: Numeric | None) -> Value:
    if isinstance(argument, Number):
        if gradient is None:
            return build.zero(argument.type)
        value = gradient.value if isinstance(gradient, Number) else gradient.at(())
        return build.cast(value, argument.type)
    made = cx.allocate(
        argument.element, argument.shape, zeroed=gradient is None or not argument.whole
    )
    if gradient is not None:
        library.assign(cx, made, gradient)
    return handle(made)
