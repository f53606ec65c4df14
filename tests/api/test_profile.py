"""`.profile`, and the progress of a long compilation."""

import io
import sys
import time

import numpy as np
import pytest

from unspool import grad, jit, parallel, vjp
from unspool.backends.cpu import Cpu
from unspool.dispatch import progress


def work(x, steps):
    x *= 0.5
    for _ in range(steps):
        x[:] = np.tanh(np.sin(x) + np.exp(-x * x))
    return x.sum()


def test_the_costly_line_comes_first_with_its_history_and_the_arguments_stay():
    x = np.ones(20_000)
    profile = grad(work).profile(x, 50)
    first = profile.lines[0]
    assert first.location.source.startswith("x[:] = np.tanh")
    assert first.forward_ms > 0 and first.reverse_ms > 0
    assert 50 * x.nbytes <= sum(line.history_bytes for line in profile.lines) <= 150 * x.nbytes
    assert sum(line.forward_ms + line.reverse_ms for line in profile.lines) == pytest.approx(
        profile.total_ms
    )
    assert first.location.source in str(profile) and first.location.source in profile._repr_html_()
    assert (x == 1).all()


@pytest.mark.exhaustive
def test_the_work_arrays_of_a_transform_are_not_history():
    def spectrum(x, weights):
        z = np.fft.fft2(x)
        return np.sum(z.real * weights)

    x = np.ones((64, 64))
    lines = grad(spectrum).profile(x, x).lines
    assert any("fft2" in line.location.source for line in lines)
    assert not any(line.history_bytes for line in lines)


def test_a_pullback_is_profiled_in_the_variant_that_its_arguments_need():
    def chains(x, start):
        out = np.zeros_like(x)
        for i in parallel(len(x)):
            v = x[i + start]
            for _ in range(100):
                v = np.sin(v)
            out[i] = v
        return out

    lines = vjp(chains).profile(np.ones(4000), -1).lines
    assert lines[0].location.source == "v = np.sin(v)"
    assert sum(line.history_bytes for line in lines) >= 4000 * 100 * 8


def test_only_the_cpu_is_profiled():
    with pytest.raises(ValueError, match='device="cpu"'):
        jit(work, device="interpreter").profile(np.ones(3), 1)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compilation_shows_only_on_a_terminal(monkeypatch, is_terminal):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    def slowly(self, function, compile=Cpu.compile):
        time.sleep(0.6)
        return compile(self, function)

    def scaled(x):
        return x * (2.0 if is_terminal else 3.0)

    monkeypatch.setattr(sys, "stderr", stream := Stream())
    monkeypatch.setattr(progress, "_PATIENCE", 0.0)
    monkeypatch.setattr(Cpu, "compile", slowly)
    jit(scaled)(np.ones(2))
    assert ("`scaled`" in stream.getvalue()) == is_terminal


def test_complex_results_are_seeded_as_pairs():
    def turned(x):
        return (x * 1j).sum(), np.exp(1j * x)

    assert "np.exp(1j * x)" in str(vjp(turned).profile(np.ones(100)))
