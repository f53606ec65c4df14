"""How a program is cut into functions and objects, and compiled on threads, changes no result."""

import threading

import numpy as np
import pytest
from support.processors import PROCESSORS, compiled

from unspool.backends.cpu import Cpu, compiler
from unspool.backends.llvm import emission
from unspool.ir import build, ops
from unspool.ir.types import F64, Array


def power_sums(x):
    def power_sum(power):
        def term(i):
            return [build.product([build.load(x, [i])] * power)]

        return build.parallel(build.shape(x), term, [(ops.add, build.zero(F64))])[0]

    return [power_sum(power) for power in range(1, 6)]


FUNCTION = build.function("power_sums", [Array(F64, (None,))], power_sums)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(compiler, "_LINES_PER_BATCH", 1)
    monkeypatch.setenv("UNSPOOL_NUM_THREADS", "3")


def test_kernels_compiled_on_several_threads_are_linked_together():
    x = np.arange(20.0)
    assert list(compiled(FUNCTION)([x], 2**20)) == [(x**power).sum() for power in range(1, 6)]


def test_the_code_is_the_same_if_no_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    wanted = Cpu().compile(FUNCTION)
    assert len(wanted.manifest["objects"]) > 5
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert Cpu().compile(FUNCTION).code == wanted.code


def test_an_error_on_another_thread_reaches_the_caller_and_leaves_no_thread(monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(emission, "_emit_object", fail)
    before = set(threading.enumerate())
    with pytest.raises(MemoryError):
        Cpu().compile(FUNCTION)
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("processor", PROCESSORS)
def test_huge_angles_are_reduced_by_a_call(processor):
    def waves(x):
        out = build.alloc(F64, build.shape(x))

        def iteration(i):
            angle = build.load(x, [i])
            build.store(out, [i], ops.sin(angle) + ops.cos(angle) * ops.sin(2 * angle))

        build.parallel(build.shape(x), iteration)
        return [out, ops.cos(build.load(x, [36]))]

    function = build.function("waves", [Array(F64, (None,))], waves)
    x = np.geomspace(1, 1e300, 37)
    found, last = compiled(function, processor)([x], 2**20)
    np.testing.assert_allclose(found, np.sin(x) + np.cos(x) * np.sin(2 * x), rtol=0, atol=1e-15)
    assert last == pytest.approx(np.cos(x[36]), abs=1e-15)
    functions = compiler.lower(function, PROCESSORS[processor]).functions()
    assert functions["host"].count("@huge_angle") == 1
