"""Code that runs across lanes computes what the interpreter does, on every kind of processor."""

import itertools

import numpy as np
import pytest
from support import random_kernels
from support.diagnostics import Refusal
from support.processors import PROCESSORS, compiled, overrate_work

from unspool import maths
from unspool.backends.cpu import Cpu, compiler, target
from unspool.backends.cpu.codegen import outline
from unspool.backends.cpu.schedule import choices
from unspool.backends.interpreter import interpret
from unspool.ir import build, nodes, ops
from unspool.ir.core import Primitive
from unspool.ir.notes import Vectorization
from unspool.ir.types import BOOL, F32, F64, I8, I32, I64, SCALARS, U8, U16, U64, Array

MEMORY = 2**30
OUT_OF_RANGE = nodes.Failure(IndexError, "index {} of {}")
BASIC = [p for p in vars(ops).values() if isinstance(p, Primitive) and p not in maths.EXPANSIONS]
BASIC = [p for p in BASIC if p not in ops.ONLY_FOR_DERIVATIVES]


@pytest.fixture
def across_iterations(monkeypatch):
    """Overrule the cost model."""
    options = choices._options
    monkeypatch.setattr(choices, "_options", lambda *given: [next(options(*given))])


def assert_same(got, wanted):
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize("seed", range(15))
def test_random_kernels_match_the_interpreter(seed, monkeypatch):
    options = choices._options

    def one_option(loop, nest):  # Whatever the cost model prefers, each plan must be right.
        every = list(options(loop, nest))
        return [every[0 if seed % 2 else seed // 2 % len(every)]]

    monkeypatch.setattr(choices, "_options", one_option)
    if seed % 4:
        overrate_work(monkeypatch)
    function, arguments = random_kernels.function(seed), random_kernels.arguments(seed)
    run = compiled(function, list(PROCESSORS)[seed % len(PROCESSORS)])
    assert_same(run(arguments, MEMORY), interpret(function, arguments))


def edge_values(type):
    if type.is_float:
        return [0.0, -1.5, 2.5, 1e-40, 255.9, -129.0, 2.0**31, -(2.0**63), 2.0**100, np.inf, np.nan]
    if not type.is_integer:
        return [False, True]
    limits = np.iinfo(type.dtype)
    return [
        0,
        1,
        3,
        100,
        limits.min,
        limits.max,
        limits.min + 7,
        limits.max // 2,
        limits.max - 1,
    ] + [-1] * (type.kind == "i")


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("type", [BOOL, I8, U16, I32, I64, U64, F32, F64], ids=str)
def test_each_primitive_is_right_at_the_edges_of_its_type(type, processor, across_iterations):
    def results(a, b):
        for primitive in BASIC:
            if type.kind in primitive.kinds and "*" not in primitive.signature:
                operands = iter([a, b, a])
                yield primitive(
                    *(
                        next(operands) if t == "T" else ops.eq(a, b)
                        for t in primitive.signature[:-1]
                    )
                )
        yield from (build.cast(a, to) for to in SCALARS.values())

    def program(x, y):
        outs = []

        def iteration(i):
            for k, value in enumerate(results(build.load(x, [i]), build.load(y, [i]))):
                build.store(outs[k], [i], value)

        for value in results(build.load(x, [0]), build.load(y, [0])):
            outs.append(build.alloc(value.scalar, build.shape(x)))
        build.parallel(build.shape(x), iteration)
        return outs

    function = build.function("edges", [Array(type, (None,))] * 2, program)
    pairs = np.array(list(itertools.product(edge_values(type), repeat=2)), type.dtype)
    arguments = [pairs[:, 0].copy(), pairs[:, 1].copy()]
    assert_same(compiled(function, processor)(arguments, MEMORY), interpret(function, arguments))


def gather_sum(element):
    def program(x, positions):
        def iteration(i):
            at = build.index(build.load(positions, [i]), build.dim(x, 0), OUT_OF_RANGE)
            return [build.cast(build.load(x, [at]), I64)]

        return build.parallel(build.shape(positions), iteration, [(ops.add, build.i64(0))])

    return build.function("gather", [Array(element, (None,)), Array(I64, (None,))], program)


@pytest.mark.parametrize("processor", PROCESSORS)
def test_the_first_bad_index_is_reported_whichever_thread_meets_it(processor):
    run = compiled(gather_sum(F32), processor)
    positions = np.zeros(100_000, np.int64)
    positions[[40_003, 40_005, 90_000]] = [2**32 + 1, -11, 77]
    with Refusal(IndexError, 2**32 + 1, 10):
        run([np.ones(10, np.float32), positions], MEMORY)
    assert run([np.ones(10, np.float32), positions[:40_003]], MEMORY) == [40_003]


def test_arrays_of_more_than_two_billion_elements_are_indexed_in_full():
    x = np.zeros(2**32 + 100, np.uint8)  # Only the pages written below take memory.
    positions = np.array([3, 2**31 + 1, 2**32 + 3, -1] * 10)
    x[positions[:4]] = [1, 10, 100, 7]
    assert compiled(gather_sum(U8))([x, positions], MEMORY) == [1180]


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("columns", [0, 1, 16, 77])
def test_a_contiguous_inner_loop_is_the_one_vectorised(columns, processor):
    def program(a, x):
        out = build.alloc(F64, [build.dim(a, 0)])

        def row(i):
            def term(j, total):
                return [ops.fma(build.load(a, [i, j]), build.load(x, [j]), total)]

            build.store(out, [i], *build.for_(build.dim(a, 1), [build.zero(F64)], term))

        build.parallel(build.shape(out), row)
        return [out]

    function = build.function("product", [Array(F64, (None, None)), Array(F64, (None,))], program)
    a = np.arange(50.0 * columns).reshape(50, columns)
    assert_same(compiled(function, processor)([a, a[1]], MEMORY), [a @ a[1]])
    notes = Cpu(PROCESSORS[processor]).explain(function)
    assert Vectorization.INNER_LOOP in {note.decision for note in notes}


@pytest.mark.parametrize("triple", ["aarch64-unknown-linux-gnu", "arm64-apple-darwin"])
def test_kernels_compile_for_neon(triple):
    neon = Cpu(target.describe(triple, "generic", "+neon"))
    assert len(neon.compile(random_kernels.function(1)).code) > 1000


GRID = Array(F32, (None, None, None))


@pytest.mark.parametrize("broadcasts", [False, True])
def test_short_rows_give_the_same_numbers_as_long_ones(broadcasts):
    def program(a, b, gain, scale):
        def cell(i, j, k):
            step = build.load(a, [i, j + 1 if broadcasts else j, k]) - build.load(b, [i, j, k])
            if broadcasts:
                build.add_to(gain, [k], step)
                step = step * build.load(scale, [j])
            build.store(b, [i, j, k], step)
            return [step]

        planes, rows, columns = build.shape(b)
        return build.parallel([planes, rows, columns], cell, [(ops.add, build.zero(F32))])

    function = build.function("rows", [GRID, GRID, *[Array(F32, (None,))] * 2], program)
    run, rng = compiled(function), np.random.default_rng(0)
    for rows, columns, spare in [(21, 3, 0), (21, 3, 2), (5, 1, 0), (3, 70, 0), (4, 0, 0)]:
        a = rng.integers(0, 9, (2, rows + broadcasts, columns + spare)).astype(np.float32)
        given = [a, np.ones((2, rows, columns), np.float32), np.zeros(columns, np.float32)]
        given.append(np.arange(rows, dtype=np.float32))
        wanted = [array.copy() for array in given]
        assert_same(run(given, MEMORY) + given, interpret(function, wanted) + wanted)


@pytest.mark.parametrize("rows", [1, 3, 100])
def test_a_few_long_iterations_give_the_same_numbers_as_many(rows):
    def program(count, x):
        def row(i):
            return build.for_(build.dim(x, 0), [i], lambda j, s: [s + build.load(x, [j]) * i])

        return build.parallel([count], row, [(ops.add, build.i64(0))])

    function, x = build.function("few", [I64, Array(I64, (None,))], program), np.arange(5001)
    assert compiled(function)([rows, x], MEMORY) == [sum(range(rows)) * (1 + x.sum())]


def test_one_running_lane_reaches_a_row_far_from_where_the_idle_ones_point(across_iterations):
    def program(x):
        def iteration(i):
            row = (i - 63) * 1000
            return build.if_(ops.eq(row, 0), lambda: [build.load(x, [row, 5])], lambda: [zero])

        zero = build.zero(U8)
        return build.parallel([64], iteration, [(ops.add, zero)])

    x = np.zeros((1, 2**26), np.uint8)
    x[0, 5] = 7
    strided = Array(U8, (None, None), strided=True)
    assert compiled(build.function("far", [strided], program))([x], MEMORY) == [7]


@pytest.mark.parametrize("processor", PROCESSORS)
def test_a_huge_program_gives_the_same_bits_with_calls_and_without_optimising(
    processor, monkeypatch
):
    def program(x, scale):
        out = build.alloc(F32, build.shape(x))

        def iteration(i):
            v = build.load(x, [i])
            chosen = build.if_(v > 0.5, lambda: [ops.pow_(v, scale)], lambda: [ops.sin(v * 1e6)])
            wave = ops.besselj(build.i64(1), v)
            build.store(out, [i], ops.ldexp(chosen[0], i & 3) + ops.exp(scale) + wave)

        build.parallel(build.shape(x), iteration)
        return [out, ops.tanh(build.cast(scale, F64))]

    function = build.function("huge", [Array(F32, (None,)), F32], program)
    arguments = [np.random.default_rng(0).random(100, np.float32), 1.5]
    wanted = compiled(function, processor)(arguments, MEMORY)
    monkeypatch.setattr(outline, "_MOST_EXPANDED_COST", 100)
    monkeypatch.setattr(outline, "_FEWEST_USES", 1)
    monkeypatch.setattr(compiler, "_MOST_LINES_TO_OPTIMIZE", 60)
    assert_same(compiled(function, processor)(arguments, MEMORY), wanted)


@pytest.mark.parametrize("processor", PROCESSORS)
def test_a_local_array_indexed_downwards_keeps_each_lane_to_its_own_copy(
    processor, across_iterations
):
    def program(count):
        def iteration(i):
            local, at = build.alloc(F64, [64], zeroed=True), 63 - i
            build.if_(ops.ne(i & 3, 0), lambda: build.store(local, [at], build.cast(i, F64)))
            return [build.load(local, [at]) * build.cast(i, F64)]

        return build.parallel([count], iteration, [(ops.add, build.zero(F64))])

    function = build.function("downwards", [I64], program)
    assert compiled(function, processor)([63], MEMORY) == interpret(function, [63])


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("size", [4, 16, 24, 48, 64])
def test_a_group_never_straddles_the_tiles_that_it_takes_for_uniform(
    size, processor, across_iterations
):
    def program(count, table):
        def iteration(i):
            tile = i >> size.bit_length() - 1 if size in (16, 64) else ops.floordiv(i, size)
            trips = build.load(table, [tile])
            return build.for_(trips, [tile], lambda k, s: [s + build.load(table, [k]) * i])

        return build.parallel([count], iteration, [(ops.add, build.i64(0))])

    function = build.function("tiles", [I64, Array(I64, (None,))], program)
    arguments = [333, np.arange(100) * 7 % 11]
    assert compiled(function, processor)(arguments, MEMORY) == interpret(function, arguments)


@pytest.mark.parametrize("processor", PROCESSORS)
def test_a_group_may_lie_across_a_wrap_or_a_clamp(processor, across_iterations):
    def body(x, out, shift, count):
        def move(i):
            n = build.dim(x, 0)
            checked = build.index(i + shift, n, OUT_OF_RANGE)
            term = build.load(x, [checked]) + 100 * build.load(x, [(i - 3 * shift) % n])
            build.if_(term > 300, lambda: build.add_to(out, [(i + shift) % n], term))
            build.add_to(out, [checked], term)
            clamped = ops.minimum(ops.maximum(i + shift, 1), n - 2) + 1
            build.add_to(out, [clamped], build.load(x, [ops.maximum(2, ops.minimum(n, i) - 1)]))
            build.add_to(out, [ops.minimum(n - 1, (i + 1) % n + 2)], build.load(x, [clamped]))

        build.parallel([count], move)

    function = build.function("f", [Array(F32, (None,))] * 2 + [I64] * 2, body)
    run = compiled(function, processor)
    for n in (5, 16, 37, 130):
        for shift in (-n, -n // 2, -1, 0):
            x, got, wanted = np.arange(n, dtype=np.float32), *np.zeros((2, n), np.float32)
            run([x, got, shift, n - shift], MEMORY)
            interpret(function, [x, wanted, shift, n - shift])
            np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("type", [I32, I64, U64], ids=str)
def test_division_by_one_number_is_exact(type, processor, across_iterations):
    def body(x, divisor, out):
        def divide(i):
            build.store(out, [0, i], build.load(x, [i]) // divisor)
            build.store(out, [1, i], build.load(x, [i]) % divisor)

        build.parallel(build.shape(x), divide)

    types = [Array(type, (None,)), type, Array(type, (2, None))]
    run, limits = compiled(build.function("f", types, body), processor), np.iinfo(type.dtype)
    spread = np.random.default_rng(0).integers(limits.min, limits.max, 200, type.dtype)
    for divisor in (1, 3, 49, 1024, 1_000_003, 2**31 - 1, 2**48 - 1, 2**48, 2**48 + 1, -7):
        if limits.min <= divisor <= limits.max:
            multiples = spread // divisor * divisor
            x = np.r_[np.array(edge_values(type), type.dtype), spread, multiples, multiples - 1]
            run([x, divisor, out := np.zeros((2, len(x)), type.dtype)], MEMORY)
            np.testing.assert_array_equal(out, np.divmod(x, divisor))


@pytest.mark.parametrize("processor", PROCESSORS)
def test_the_end_of_a_row_is_whole_however_many_registers_it_takes(processor, across_iterations):
    def program(x, out):
        def element(i, j):
            value = build.load(x, [i, j])
            for _ in range(25):
                value = value * 0.5 + build.cast(j, F64)
            build.store(out, [i, j], value)

        build.parallel(build.shape(x), element)

    function = build.function("chain", [Array(F64, (None, None))] * 2, program)
    run = compiled(function, processor)
    for columns in range(36):
        x, got, wanted = np.ones((2, columns)), np.zeros((2, 40)), np.zeros((2, 40))
        run([x, got], MEMORY)
        interpret(function, [x, wanted])
        np.testing.assert_array_equal(got, wanted)
