"""Random modules keep their values, writes, errors and gradients when their calls are removed.

Their callees pass, return, swap, reshape and write arrays that may be one and the same.
"""

import os
import random

import numpy as np
import pytest
from support.optimizer import assert_alike, count, numbers, outcome

from unspool import ad, passes
from unspool.errors import Location
from unspool.ir import build, nodes, ops
from unspool.ir.core import Value, at, const
from unspool.ir.types import F64, I64, Array
from unspool.ir.verifier import Level, verify

PROGRAMS = int(os.environ.get("RANDOM_CALL_PROGRAMS", 6))
VECTOR, PAIR = Array(F64, (None,)), Array(F64, (2,))
STRIDED = Array(F64, (None,), strided=True)
PARAMS, RESULTS = [I64, F64, VECTOR, STRIDED, PAIR], [F64, VECTOR, PAIR]
OUT_OF_RANGE = nodes.Failure(IndexError, "index {} is out of range for length {}")


class Writer:
    """Emits random code on the values in its scope."""

    def __init__(self, rng, callees, values):
        self.rng, self.callees, self.values = rng, callees, list(values)

    def inner(self, *values):
        return Writer(self.rng, self.callees, [*self.values, *values])

    def pick(self, type):
        if type == STRIDED and self.rng.random() < 0.5:
            return build.retype(self.pick(VECTOR), STRIDED)
        if type == VECTOR and self.rng.random() < 0.2:
            return build.retype(self.pick(PAIR), VECTOR)
        return self.rng.choice([value for value in self.values if value.type == type][-3:])

    def element(self):
        array = self.pick(self.rng.choice([VECTOR, STRIDED, PAIR]))
        return array, [(self.pick(I64) + self.rng.randrange(3)) % build.dim(array, 0)]

    def filled(self, length):
        array, x = build.alloc(F64, [length]), self.pick(F64)
        build.parallel([length], lambda i: build.store(array, [i], ops.sin(x + build.cast(i, F64))))
        return array

    def call(self):
        operands = [self.values[0] - 1, *map(self.pick, PARAMS[1:])]
        return build.call(self.rng.choice(self.callees), operands, RESULTS)

    def results(self, statements, depth):
        for _ in range(statements):
            self.values += self.statement(depth) or ()
        return [ops.sin(self.pick(F64) + build.load(*self.element())), *map(self.pick, RESULTS[1:])]

    def statement(self, depth):
        def nested(*values):
            return self.inner(*values).results(2, depth - 1)

        kinds = [
            "store",
            "add",
            "load",
            "new",
            "pair",
            "reshape",
            *["call"] * 3 * bool(self.callees),
        ]
        match self.rng.choice(kinds + ["if", "loop", "parallel"] * (depth > 0)):
            case "store":
                return build.store(*self.element(), ops.cos(self.pick(F64)))
            case "add":
                return build.add_to(*self.element(), ops.sin(self.pick(F64)))
            case "load":
                return [build.load(*self.element()) * self.pick(F64)]
            case "new":
                return [self.filled(self.pick(I64) % 3 + 1)]
            case "pair":
                return [self.filled(2)]
            case "reshape":
                length = build.dim(array := self.pick(VECTOR), 0)
                row = build.reshape(array, [1, length])
                self.values += self.statement(0) or ()
                return [build.reshape(row, [length])]
            case "call":
                return self.call()
            case "if":
                return build.if_(ops.eq(self.pick(I64) % 2, 0), nested, nested)
            case "loop":
                return build.for_(self.pick(I64) % 3, list(map(self.pick, RESULTS)), nested)
        array, start = self.pick(VECTOR), (ops.add, self.pick(F64))
        return build.parallel([build.dim(array, 0)], lambda i: [build.load(array, [i])], [start])


def define(callee, body):
    callee.body = build.block([Value(type) for type in PARAMS], body)


def closed(body):
    """A function whose first result depends on all that `body` gives and writes."""

    def main(*params):
        total, *arrays = body(*params)
        for weight, array in enumerate([*arrays, *params[2:]], 1):
            total += build.load(array, [build.dim(array, 0) - 1]) * weight
        return [total, *arrays]

    return build.function("main", PARAMS, main)


def recursive(rng):
    callees = [nodes.Callee(name) for name in "fg"[: rng.randint(1, 2)]]

    def body(*params):
        def deeper():
            writer = Writer(rng, callees, params)
            writer.results(2, 1)
            writer.values += writer.call()
            return writer.call() if rng.random() < 0.3 else writer.results(2, 1)

        return build.if_(params[0] > 0, deeper, lambda: Writer(rng, [], params).results(2, 0))

    for callee in callees:
        define(callee, body)
    return closed(lambda *params: build.call(callees[0], params, RESULTS))


def repetitive(rng):
    """Two levels of long runs of calls, where one of the calls fails for some arguments."""
    leaves, middle = [nodes.Callee("f"), nodes.Callee("g")], nodes.Callee("middle")

    def leaf(*params):
        with at(Location("leaf.py", 1, "leaf")):
            build.index(params[0], build.i64(60), OUT_OF_RANGE)
        return Writer(rng, [], params).results(8, 0)

    def run(callees, length, *params):
        writer, seeds = Writer(rng, [], params), [rng.random() for _ in range(rng.randint(1, 3))]
        for line in range(length):
            with at(Location("run.py", line, callees[0].name)):
                writer.rng = random.Random(rng.choice(seeds))
                writer.values += [writer.pick(F64) * const(F64, rng.choice([0.5, 0.75]))]
                writer.values += writer.statement(0) or ()
                operands = [params[0] + line, *map(writer.pick, PARAMS[1:])]
                if rng.random() < 0.15:
                    k = rng.randrange(1, len(PARAMS))
                    operands[k] = rng.choice([v for v in writer.values if v.type == PARAMS[k]])
                writer.values += build.call(rng.choice(callees), operands, RESULTS)
        return [rng.choice([v for v in writer.values if v.type == type]) for type in RESULTS]

    for callee in leaves:
        define(callee, leaf)
    define(middle, lambda *params: run(leaves, 8, *params))
    return closed(lambda *params: run([middle], 3, *params))


def arguments(n):
    return [n, 0.7, numbers(3), numbers(4, seed=1)[::2], numbers(2, seed=2)]


def check(raw, depths):
    verify(raw, Level.TRACED)
    optimized = passes.optimize(raw)
    assert count(nodes.Call, optimized) == 0
    value = passes.finish(optimized)
    for n in depths:
        assert_alike(outcome(value, arguments(n)), outcome(raw, arguments(n)), 1e-10)

    given, step = arguments(depths[0]), 1e-6
    direction = [1.0, numbers(3, seed=3), numbers(2, seed=4), numbers(2, seed=5)]
    ahead, behind = (
        outcome(raw, [given[0], *(x + h * v for x, v in zip(given[1:], direction, strict=True))])[0]
        for h in (step, -step)
    )
    gradient = passes.finish(ad.gradient(optimized, [1, 2, 3, 4], 0, False))
    found = outcome(gradient, given)[3:7]
    slope = sum(np.sum(g * v) for g, v in zip(found, direction, strict=True))
    assert slope == pytest.approx((ahead - behind) / (2 * step), rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_recursion_becomes_a_loop(seed):
    check(recursive(random.Random(seed)), [3, 0, 2])


@pytest.mark.parametrize("seed", range(PROGRAMS // 3))
def test_runs_of_calls_share_their_code(seed):
    raw = repetitive(random.Random(seed))
    assert count(nodes.Op, passes.remove_calls(raw)) < count(
        nodes.Op, passes.remove_calls(raw, share=False)
    )
    check(raw, [1, 52, 58])
