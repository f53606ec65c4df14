"""Atomics, group reductions and bindings, on every platform."""

import numpy as np
import pytest
from support.diagnostics import Refusal
from support.shaders import PLATFORMS, WITHOUT_FLOAT64, kernel_of, launch, thread, wgpu_device

from unspool.backends.gpu.device import DeviceError, Limits
from unspool.backends.gpu.kernel import GROUP_SIZE, AtomicAdd, CompareExchange
from unspool.backends.gpu.shader.dialects import WGSL
from unspool.backends.gpu.shader.machine import Abilities
from unspool.ir import build, nodes, ops
from unspool.ir.core import Value, const, emit
from unspool.ir.types import BOOL, I64, U32

GROUPS = 3
THREADS = GROUPS * GROUP_SIZE


def dtypes(platform):
    wide = [] if platform in WITHOUT_FLOAT64 else [np.float64]
    return [np.int32, np.uint32, np.int64, np.uint64, np.float32, *wide]


def whole_numbers(dtype):
    """Their sums are exact in any order, and those of integers carry and wrap around."""
    limit = 1000 if np.dtype(dtype).kind == "f" else 2**63
    return np.random.default_rng(0).integers(-limit, limit, THREADS).astype(dtype)


def atomic_add(array, index, value, together=False):
    emit(AtomicAdd(operands=(array, build.i64(index), value), together=together))


@pytest.mark.parametrize("platform", PLATFORMS)
def test_no_atomic_addition_is_lost(platform):
    values = [whole_numbers(dtype) for dtype in dtypes(platform)]
    sums = [np.ones(8, array.dtype) for array in values]
    index = np.arange(THREADS)

    def body(*buffers):
        k = thread()
        for target, source in zip(buffers[: len(sums)], buffers[len(sums) :], strict=True):
            value = build.load(source, [k])
            atomic_add(target, k % 2, value)
            atomic_add(target, 2 + k // 7 % 2, value, together=True)
            build.if_(k % 3 > 0, lambda t=target, v=value: atomic_add(t, 4, v, together=True))
            build.store(target, [5], build.load(target, [6]) + 2)

    arrays = [*sums, *values]
    results = launch(platform, kernel_of(body, arrays, atomic=range(len(sums))), arrays, GROUPS)
    for got, wanted, value in zip(results, sums, values, strict=False):
        np.add.at(wanted, index % 2, value)
        np.add.at(wanted, 2 + index // 7 % 2, value)
        np.add.at(wanted, np.full(THREADS, 4)[index % 3 > 0], value[index % 3 > 0])
        wanted[5] = 3
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("splits", [(2, 3), (1, 5), (3, 1)])
def test_a_subgroup_may_split_differently_at_each_of_its_operations(splits, monkeypatch):
    """Vulkan allows that in divergent code. Here a loop makes the parts take turns."""
    for name, parts in zip(("subgroup_first", "subgroup_pool"), splits, strict=True):
        whole = WGSL.instructions[name]
        whole = whole if "{out}" in whole else f"{{out}} = {whole};"
        turns = f"select(1u, {parts}u, electing_is_over)"
        split = f"""for (var turn = 0u; turn < {turns}; turn++) {{{{
            if ((thread_index + 1u) % {turns} == turn) {{{{ {whole} }}}} }}}}
            electing_is_over = true;"""
        monkeypatch.setitem(WGSL.instructions, name, split)
    module = WGSL.skeleton["module"] + "var<private> electing_is_over: bool;"
    monkeypatch.setitem(WGSL.skeleton, "module", module)
    index, values = np.arange(THREADS), whole_numbers(np.float32)

    def body(sums, source):
        atomic_add(sums, thread() // 5 % 3, build.load(source, [thread()]), together=True)

    arrays = [np.zeros(3, np.float32), values]
    got, _ = launch("wgsl", kernel_of(body, arrays, atomic=[0]), arrays, GROUPS)
    np.testing.assert_array_equal(got, np.bincount(index // 5 % 3, values))


@pytest.mark.parametrize("platform", PLATFORMS)
def test_atomics_give_each_thread_its_own_ticket(platform):
    def body(counters, tickets):
        one, results = const(U32, 1), (Value(U32),)
        ticket = emit(AtomicAdd(operands=(counters, build.i64(0), one), results=results)).result
        build.store(tickets, [thread()], ticket)

        def attempt(_, seen):
            operands, results = (counters, build.i64(1), seen, seen + 1), (Value(U32), Value(BOOL))
            return emit(CompareExchange(operands=operands, results=results)).results[::-1]

        _, second = build.loop(nodes.ENDLESS, [const(U32, 0)], attempt)
        build.store(tickets, [thread() + THREADS], second)

    arrays = [np.zeros(2, np.uint32), np.zeros(2 * THREADS, np.uint32)]
    _, tickets = launch(platform, kernel_of(body, arrays, atomic=[0]), arrays, GROUPS)
    assert (np.sort(tickets.reshape(2, -1)) == np.arange(THREADS)).all()


@pytest.mark.parametrize("platform", PLATFORMS)
def test_each_group_combines_its_terms(platform):
    wide = np.float32 if platform in WITHOUT_FLOAT64 else np.float64
    combiners = (ops.add, ops.minimum, ops.maximum, ops.add)
    values = [whole_numbers(dtype) for dtype in (np.int64, np.int64, np.float32, wide)]
    values[2][GROUP_SIZE + 5] = np.nan
    arrays = [*values, *(np.zeros(GROUPS, array.dtype) for array in values)]

    def body(*buffers):
        return [build.load(buffer, [thread()]) for buffer in buffers[:4]]

    def finish(*given):
        for target, total in zip(given[4:8], given[8:], strict=True):
            build.store(target, [thread() // GROUP_SIZE], total)

    kernel = kernel_of(body, arrays, combiners=combiners, finish=finish)
    results = launch(platform, kernel, arrays, GROUPS)[4:]
    for combiner, value, got in zip(combiners, values, results, strict=True):
        np.testing.assert_array_equal(got, combiner.numpy.reduce(value.reshape(GROUPS, -1), 1))


@pytest.mark.parametrize("platform", ["wgsl", "bare"])
def test_one_memory_can_be_several_buffers(platform):
    def body(first, second, third):
        k = thread()
        before = build.load(second, [k])
        build.store(first, [k], before + 1)
        atomic_add(third, k, build.load(second, [k]))
        build.store(first, [k], build.load(second, [k]) * before)

    x = np.arange(GROUP_SIZE, dtype=np.float32)
    got, *_ = launch(platform, kernel_of(body, [x, x, x], atomic=[2]), [x, x, x])
    np.testing.assert_array_equal(got, (2 * x + 2) * x)


def many_arrays(platform):
    arrays = [np.arange(GROUP_SIZE + k, dtype=t) for k in range(3) for t in dtypes(platform)]

    def body(*buffers):
        for k, buffer in enumerate(buffers):
            value = build.load(buffer, [thread()]) + k
            (atomic_add if k % 2 else lambda a, i, v: build.store(a, [i], v))(
                buffer, thread(), value
            )

    return arrays, kernel_of(body, arrays, atomic=range(1, len(arrays), 2))


@pytest.mark.parametrize(("platform", "bindings"), [("wgsl", 2), ("wgsl", 8), ("bare", 4)])
def test_a_kernel_may_have_more_buffers_than_the_device_has_bindings(platform, bindings):
    arrays, kernel = many_arrays(platform)
    for k, got in enumerate(launch(platform, kernel, arrays, bindings=bindings)):
        arrays[k][:GROUP_SIZE] += arrays[k][:GROUP_SIZE] * (k % 2) + k
        np.testing.assert_array_equal(got, arrays[k])


def test_buffers_that_fit_no_arrangement_are_refused():
    arrays, kernel = many_arrays("wgsl")
    with Refusal(DeviceError, 4, "2,048", hint=()):
        launch("wgsl", kernel, arrays, bindings=4, limits=Limits(buffer_bytes=2048, threads=128))


def test_shared_float64_sums_are_refused_without_wide_atomics():
    x = np.zeros(1)
    kernel = kernel_of(lambda a: atomic_add(a, 0, build.load(a, [0])), [x], atomic=[0])
    device = wgpu_device(abilities=Abilities(int64=True, float64=True))
    with Refusal(DeviceError, "float64", 64, hint="float32"):
        device.compile([kernel])


def test_commands_take_effect_in_order_across_batches():
    def body(counts, step):
        k = thread()
        build.store(counts, [k], build.load(counts, [k]) * 3 + build.load(step, [0]))

    counts, wanted = np.zeros(GROUP_SIZE, np.int64), const(I64, 0)
    device = wgpu_device()
    code = device.compile([kernel_of(body, [counts, counts])])
    with device.session():
        (entry,) = device.load(code, {}).values()
        memory, spare, step = (device.allocate(counts.nbytes) for _ in range(3))
        device.zero(memory, counts.nbytes)
        for k in range(700):
            if k < 3 or k == 500:
                device.upload(step, np.array([amount := k + 1]))
            if k == 300:
                device.copy(spare, memory, counts.nbytes)
                device.free(memory)
                memory = spare
            device.launch(entry, 1, [memory, step], b"")
            wanted = wanted * 3 + amount
        assert (device.download(memory, 0, counts.nbytes).view(np.int64) == wanted.value).all()
