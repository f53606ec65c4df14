"""Declared flows and effects, and what the analyses make of calls and derivatives."""

import pytest
from support.optimizer import count

from unspool.analysis.aliases import Aliases
from unspool.analysis.effects import outward_effects, touched, writing_lines, written_parameters
from unspool.analysis.overwrites import Overwrites
from unspool.analysis.summaries import effects_of
from unspool.errors import Location
from unspool.ir import build, nodes
from unspool.ir.core import Op, Value, at, emit
from unspool.ir.types import BOOL, F64, I64, Array
from unspool.passes.dead_code import remove_dead_code

VECTOR = Array(F64, (None,))


def kinds(base=Op):
    below = [kind for kind in base.__subclasses__() if kind.__module__.startswith("unspool.ir.")]
    return [leaf for kind in below for leaf in kinds(kind)] or [base]


@pytest.mark.parametrize("kind", kinds(), ids=lambda kind: kind.__name__)
def test_every_operation_declares_its_flows_and_effects(kind):
    assert kind.flows is not Op.flows
    assert kind.effects is not Op.effects


def test_an_operation_that_declares_nothing_stops_the_analyses():
    class Forgetful(Op):
        pass

    function = build.function("f", [F64], lambda x: emit(Forgetful(results=(x.fresh(),))).results)
    with pytest.raises(NotImplementedError, match=r"Forgetful.*\bflows\b"):
        Aliases(function)
    with pytest.raises(NotImplementedError, match=r"Forgetful.*\beffects\b"):
        effects_of(function.body.ops[0])


def define(types, body, callee=None):
    callee = callee or nodes.Callee("helper")
    callee.body = build.block([Value(type) for type in types], body)
    return callee


def new_vector():
    return build.retype(build.alloc(F64, [3], zeroed=True), VECTOR)


def test_a_call_touches_only_what_its_callee_does():
    def move(source, target, total, unused):
        build.store(target, [0], build.load(source, [0]))
        build.add_to(build.reshape(total, [1, 1]), [0, 0], 1.0)

    callee = define([VECTOR] * 4, move)
    function = build.function("f", [VECTOR] * 4, lambda *xs: build.call(callee, xs[::-1], []))
    _, total, target, source = function.body.params
    effects = outward_effects(function.body.ops)
    assert (effects.reads, effects.stores, effects.adds) == ((source,), (target,), (total,))
    assert not effects.is_observable
    assert written_parameters(function) == [1, 2]


def test_effects_go_round_a_mutual_recursion():
    ping, pong = nodes.Callee("ping"), nodes.Callee("pong")

    def rotate(a, b, c, unused, go):
        build.store(a, [0], 1.0)
        build.if_(go, lambda: build.call(pong, [b, c, a, unused, go], []))

    types = [*[VECTOR] * 4, BOOL]
    define(types, rotate, ping)
    function = build.function("f", types, lambda *xs: build.call(ping, xs, []))
    assert written_parameters(function) == [0, 1, 2, 3]  # Nothing is known of `pong` yet.
    define(types, lambda *xs: build.call(ping, xs, []), pong)
    assert written_parameters(function) == [0, 1, 2]
    assert touched(function.body.ops, nodes.Load) == []
    assert effects_of(function.body.ops[0]).raises


def test_results_of_a_call_are_arguments_or_new_arrays():
    def choose(a, b, flag):
        made = new_vector()
        return [*build.if_(flag, lambda: [a], lambda: [made]), made, new_vector(), b]

    types = [VECTOR, VECTOR, BOOL]
    callee = define(types, choose)
    function = build.function("f", types, lambda *xs: build.call(callee, xs, [VECTOR] * 4))
    a, b, _ = function.body.params
    either, made, other, same = function.body.yields
    aliases = Aliases(function)
    assert aliases.may_alias(either, a) and aliases.may_alias(either, made)
    assert not aliases.may_alias(either, b)
    assert aliases.roots(other) == {other}
    assert aliases.underlying(same) is b


def test_a_write_through_a_result_overwrites_the_argument():
    first = define([VECTOR] * 2, lambda a, b: [a])
    clear = define([VECTOR], lambda a: build.store(a, [0], 0.0))

    def body(a, b):
        build.call(clear, build.call(first, [a, b], [VECTOR]), [])

    function = build.function("f", [VECTOR] * 2, body)
    overwrites = Overwrites(function.body.ops, Aliases(function))
    assert [overwrites.since(function.body.ops[0], p) for p in function.body.params] == [
        True,
        False,
    ]


def test_a_call_is_dead_unless_something_sees_what_it_does():
    fill = define([VECTOR], lambda a: build.store(a, [0], 1.0))
    read = define([VECTOR], lambda a: [build.load(a, [0])])
    test = define([BOOL], lambda flag: build.check(flag, nodes.Failure(ValueError, "no")))

    def body(argument, flag):
        seen, unseen = new_vector(), new_vector()
        for array in (argument, seen, unseen):
            build.call(fill, [array], [])
        build.call(read, [unseen], [F64])
        build.call(test, [flag], [])
        return build.call(read, [seen], [F64])

    kept = remove_dead_code(build.function("f", [VECTOR, BOOL], body)).body.ops
    assert [op.callee for op in kept if isinstance(op, nodes.Call)] == [fill, fill, test, read]


def test_a_derivative_works_on_its_inputs_and_gives_new_arrays():
    def squared_in_place(x):
        build.store(x, [0], build.load(x, [0]) * build.load(x, [0]))
        return [x]

    def body(x, _: Value):
        seed = new_vector()
        build.store(seed, [0], 1.0)
        block = build.block([x.fresh()], squared_in_place)
        derive = nodes.Derive(
            mode=nodes.Mode.FORWARD,
            operands=(x, seed),
            blocks=(block,),
            results=build.fresh([x, x]),
        )
        return emit(derive).results

    function = build.function("f", [VECTOR, I64], body)
    x, (value, tangent) = function.body.params[0], function.body.yields
    aliases = Aliases(function)
    assert written_parameters(function) == [0]
    assert aliases.may_alias(value, x) and not aliases.may_alias(tangent, x)
    assert Overwrites(function.body.ops, aliases).since(function.body.ops[0], x)
    assert count(nodes.Store, remove_dead_code(function)) == 2


def test_the_line_of_a_write_is_found_through_a_recursion():
    callee = nodes.Callee("helper")
    outer, again, write = (Location("program.py", line, "f") for line in (1, 2, 3))

    def swap(a, b):
        with at(again):
            build.call(callee, [b, a], [])
        with at(write):
            build.store(a, [0], 1.0)

    define([VECTOR] * 2, swap, callee)
    with at(outer):
        function = build.function("f", [VECTOR] * 2, lambda *xs: build.call(callee, xs, []))
    first, second = map(writing_lines(function.body).get, function.body.params)
    assert first == write.called_from(outer)
    assert second == write.called_from(again.called_from(outer))
