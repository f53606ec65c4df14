"""The verifier refuses IR with any of the three faults that unspool exists to rule out."""

import pytest

from unspool.ir import build, nodes, ops
from unspool.ir.core import FALSE, Apply, Value, const, emit
from unspool.ir.types import F64, I16, I64, Array
from unspool.ir.verifier import InvalidIR, verify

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
    def trip(values, k):
        values["position"] + k

    with pytest.raises(InvalidIR, match="not in scope"):
        verify(forward_then_reverse(trip))


def test_a_counter_rebuilt_at_the_wrong_width_is_refused():
    def trip(values, k):
        narrow = build.cast(primal(values["start"]), I16)
        emit(Apply(primitive=ops.add, operands=(narrow, k), results=(Value(I64),)))

    with pytest.raises(InvalidIR, match="have types"):
        verify(forward_then_reverse(trip))


def test_a_slope_taken_at_the_last_trips_value_is_refused():
    def trip(values, k):
        values["last"] * values["last"]

    with pytest.raises(InvalidIR, match="without `primal`"):
        verify(forward_then_reverse(trip))


def test_a_trips_value_asked_for_outside_the_mirror_of_its_loop_is_refused():
    def trip(values, k):
        primal(values["y"])

    with pytest.raises(InvalidIR, match="outside the mirror"):
        verify(forward_then_reverse(trip))


def test_an_operand_read_again_from_memory_by_reverse_code_is_refused():
    def trip(values, k):
        build.load(primal(values["x"]), [k])

    with pytest.raises(InvalidIR, match="may be stale"):
        verify(forward_then_reverse(trip))


@pytest.mark.parametrize(
    ("type", "complaint"),
    [(F64, "is not an array"), (Array(F64, ()), "a gradient is accumulated into")],
    ids=["by value", "primal memory"],
)
def test_a_gradient_added_to_where_its_argument_lives_is_refused(type, complaint):
    def body(gain, count):
        def iteration(i):
            emit(nodes.Accumulate(operands=(gain, const(F64, 1))))

        build.parallel([count], iteration)

    with pytest.raises(InvalidIR, match=complaint):
        verify(build.function("f", [type, I64], body))


def test_a_kernel_cannot_choose_between_arrays():
    def body(x, y):
        def iteration(i):
            build.if_(i < 1, lambda: [x], lambda: [y])

        build.parallel([2], iteration)

    with pytest.raises(InvalidIR, match="must be scalars"):
        verify(build.function("f", [VECTOR, VECTOR], body))


def test_a_pop_has_the_types_of_its_push():
    def body(x):
        slot = nodes.Slot()
        build.push(slot, [x])
        return build.pop(slot, [Value(I64)])

    with pytest.raises(InvalidIR, match="a slot's fields"):
        verify(build.function("f", [F64], body))
