"""The verifier refuses IR with any of the three faults that unspool exists to rule out."""

import pytest
from support.diagnostics import Refusal

from unspool.ir import build, nodes, ops
from unspool.ir.core import FALSE, Apply, Value, const, emit
from unspool.ir.types import F64, I16, I64, Array
from unspool.ir.verifier import InvalidIR, Level, verify

VECTOR = Array(F64, (None,))


def primal(value):
    return emit(nodes.Primal(of=value, results=(value.fresh(),))).result


def forward_then_reverse(reverse_trip):
    """`y = tanh(x[start + k])` in a loop, and `reverse_trip(values, k)` in reverse code."""

    def body(x, start, count):
        values = {"x": x, "start": start}

        def trip(k, _):
            values["position"] = start + k
            values["y"] = ops.tanh(build.load(x, [values["position"]]))
            return [FALSE, values["y"]]

        params = (Value(I64), Value(F64))
        block = values["block"] = build.block(params, trip)
        loop = nodes.Loop(
            operands=(count, const(F64, 0)), blocks=(block,), results=build.fresh(params)
        )
        values["last"] = emit(loop).results[1]

        def reverse():
            build.for_(primal(count), (), lambda k: reverse_trip(values, k), descending=True)

        emit(nodes.Reverse(blocks=(build.block((), reverse),)))

    return build.function("f", [VECTOR, I64, I64], body)


def mirror(values, k):
    emit(nodes.Mirror(forward=values["block"], operands=(k,)))


def test_reverse_code_that_asks_for_each_trips_values_is_accepted():
    def trip(values, k):
        mirror(values, k)
        primal(values["start"]) + k
        1 - primal(values["y"]) * primal(values["y"])

    verify(forward_then_reverse(trip))


def test_a_counter_rebuilt_from_a_value_out_of_scope_is_refused():
    used = []

    def trip(values, k):
        used.append(values["position"])
        values["position"] + k

    function = forward_then_reverse(trip)
    with Refusal(InvalidIR, *used, "Apply") as caught:
        verify(function)
    assert "primal" not in str(caught.value)


def test_a_counter_rebuilt_at_the_wrong_width_is_refused():
    def trip(values, k):
        narrow = build.cast(primal(values["start"]), I16)
        emit(Apply(primitive=ops.add, operands=(narrow, k), results=(Value(I64),)))

    with Refusal(InvalidIR, "add", [I16, I64, I64], [I16] * 3):
        verify(forward_then_reverse(trip))


def test_a_slope_taken_at_the_last_trips_value_is_refused():
    def trip(values, k):
        values["last"] * values["last"]

    with Refusal(InvalidIR, F64, "`primal`", "Apply"):
        verify(forward_then_reverse(trip))


def test_a_trips_value_asked_for_outside_the_mirror_of_its_loop_is_refused():
    def trip(values, k):
        primal(values["y"])

    with Refusal(InvalidIR, "`primal`", F64, "Primal"):
        verify(forward_then_reverse(trip))


def test_an_operand_read_again_from_memory_by_reverse_code_is_refused():
    def trip(values, k):
        build.load(primal(values["x"]), [k])

    with Refusal(InvalidIR, "Load"):
        verify(forward_then_reverse(trip))


@pytest.mark.parametrize("type", [F64, Array(F64, ())], ids=["by value", "primal memory"])
def test_a_gradient_added_to_where_its_argument_lives_is_refused(type):
    def body(gain, count):
        def iteration(i):
            emit(nodes.Accumulate(operands=(gain, const(F64, 1))))

        build.parallel([count], iteration)

    function = build.function("f", [type, I64], body)
    with Refusal(InvalidIR, function.body.params[0], "Accumulate"):
        verify(function)


def test_a_kernel_cannot_choose_between_arrays():
    def body(x, y):
        def iteration(i):
            build.if_(i < 1, lambda: [x], lambda: [y])

        build.parallel([2], iteration)

    function = build.function("f", [VECTOR, VECTOR], body)
    verify(function, Level.TRACED)
    with Refusal(InvalidIR, "If"):
        verify(function)


def test_a_pop_has_the_types_of_its_push():
    def body(x):
        slot = nodes.Slot()
        build.push(slot, [x])
        return build.pop(slot, [Value(I64)])

    with Refusal(InvalidIR, [I64], [F64], "Pop"):
        verify(build.function("f", [F64], body))
