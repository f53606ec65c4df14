"""A bridged function among PyTorch's tools: autocast, export and the profiler."""

import inspect
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support.bridged import fill, roughness
from support.diagnostics import Refusal

import unspool

torch = pytest.importorskip("torch")

from unspool.bridges import torch_exports, torch_tensors  # noqa: E402
from unspool.torch import function  # noqa: E402

same = torch.testing.assert_close
rough, filled = function(roughness), function(fill)
X = torch.linspace(0, 1, 8)
SAVED = Path(__file__).with_name("exported_call_1.json")  # Of `rough(X, 2.0, 1)`.


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_are_computed_in_float32(dtype):
    x, gain = (v.to(dtype).requires_grad_() for v in (X[::2], torch.tensor(2.0)))
    wide = [v.detach().float().requires_grad_() for v in (x, gain)]
    losses = rough(x, gain, 1), rough(*wide, 1)
    assert losses[0].dtype == torch.float32 and losses[0] == losses[1]
    found, wanted = torch.autograd.grad(losses[0], (x, gain)), torch.autograd.grad(losses[1], wide)
    same(found, tuple(gradient.to(dtype) for gradient in wanted))


def test_a_half_tensor_can_be_written():
    out = torch.ones(8, dtype=torch.bfloat16)
    assert filled(X, out) is out
    same(out, (X * X + 2).bfloat16())
    with Refusal(ValueError, "`x`", "`out`", at="out[i] ="):
        filled(out[:4], out[2:6])


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_layer_trains_under_autocast(compiled):
    layer = torch.nn.Linear(8, 8)

    def step(widen):
        with torch.autocast("cpu", torch.bfloat16):
            return rough(widen(layer(X)), 2.0, 1)

    run = torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step
    same(
        *(
            torch.autograd.grad(y, layer.weight)
            for y in (run(lambda x: x), step(torch.Tensor.float))
        )
    )


LOAD = """
import sys, torch, unspool.torch
x = torch.linspace(1, 2, 11, requires_grad=True)
for file in sys.argv[2:]:
    loss = torch.export.load(file).module()(x)
    torch.testing.assert_close((loss, *torch.autograd.grad(loss, x)), torch.load(sys.argv[1]))
"""


@pytest.mark.exhaustive
def test_a_saved_program_runs_where_its_source_is_unknown(tmp_path):
    shifts = np.linspace(1, 2, 2, dtype=np.float32)

    @function
    def kernel(x, gain, count):
        matrix = np.diag(x + shifts[1]) + 0.1
        return np.linalg.solve(matrix @ matrix, np.sort(x))[:count] * gain, np.linalg.svd(matrix)[
            1
        ][0]

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.tensor(2.0))

        def forward(self, x):
            values, largest = kernel(x, self.gain, 3)
            return values.sum() + largest

    x = torch.linspace(1, 2, 11, requires_grad=True)
    loss = Model()(x)
    torch.save((loss, *torch.autograd.grad(loss, x)), tmp_path / "wanted")
    files, lengths = (
        [tmp_path / "lax.pt2", tmp_path / "strict.pt2"],
        [{0: torch.export.Dim.DYNAMIC}],
    )
    for strict, file in enumerate(files):
        program = torch.export.export(Model(), (X,), dynamic_shapes=lengths, strict=bool(strict))
        torch.export.save(program, file)
    subprocess.run([sys.executable, "-c", LOAD, tmp_path / "wanted", *files], check=True)


def reloaded(f, monkeypatch):
    model = type("Model", (torch.nn.Module,), {"forward": lambda _, x: f(x)})
    program = torch.export.export(model(), (X,)).run_decompositions().module()
    monkeypatch.setattr(torch_exports, "_calls", {})
    return program


def test_a_saved_program_has_its_function_or_says_why_not(monkeypatch):
    def with_effects(x):
        out = torch.ones_like(x)
        return filled(x, out) + out + rough(x, 2.0, 1)

    same(reloaded(with_effects, monkeypatch)(X), with_effects(X))
    lock = threading.Lock()
    locked = function(lambda x: x[0] * unspool.callback(lock.locked, like=False))
    with Refusal(RuntimeError, "`<lambda>`", "_thread.lock", hint=()):
        reloaded(locked, monkeypatch)(X)


def test_a_call_that_an_earlier_release_exported_runs():
    x, gain = X.clone().requires_grad_(), torch.tensor(2.0)
    (loss,) = torch.ops.unspool.call(SAVED.read_text(), [x, gain, torch.tensor(1)], [])
    same(*((y, *torch.autograd.grad(y, x)) for y in (loss, rough(x, 2.0, 1))))


def test_the_operators_stay_out_of_cuda_graphs():
    for operator in (torch.ops.unspool.run, torch.ops.unspool.captured, torch.ops.unspool.call):
        assert torch.Tag.cudagraph_unsafe in operator.default.tags


def test_what_a_gpu_borrows_has_its_values_in_memory():
    x = X.clone().requires_grad_()
    (zero,) = torch.autograd.grad(x.sgn().sum(), x)
    assert zero._is_zerotensor()
    for lazy, wanted in (zero, 0 * X), ((1j * X).conj().imag, -X):
        np.testing.assert_array_equal(np.from_dlpack(torch_tensors.lendable(lazy)), wanted)


def test_a_lazily_negated_tensor_is_written():
    def shift(x):
        x += 1.0

    z = 1j * X
    for _ in range(2):
        function(shift)(z.conj().imag)
    same(z, 1j * (X - 2))


def test_the_profiler_shows_the_name_of_the_function():
    with torch.profiler.profile() as profile:
        rough(X.clone().requires_grad_(), 2.0, 1).backward()
        filled(X, X.clone())
    names = {event.key for event in profile.key_averages()}
    assert {"roughness", "roughnessBackward", "fill"} <= names


def test_explain_covers_the_passes_that_would_run():
    assert inspect.signature(rough) == inspect.signature(roughness)
    gradient = unspool.value_and_grad(roughness).explain(X.numpy(), 2.0, 1)
    assert rough.explain(X.clone().requires_grad_(), 2.0, radius=1) == gradient
    assert rough.explain(X.half(), 2.0, 1) == unspool.jit(roughness).explain(X.numpy(), 2.0, 1)


@pytest.mark.exhaustive
def test_a_profile_leaves_the_tensors_alone():
    x, out = torch.ones(100_000, requires_grad=True), torch.ones(100_000)
    assert "out[i] =" in str(filled.profile(x, out))
    assert x.grad is None and (out == 1).all()


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (lambda x: torch.exp(x), r"`torch\.exp`.*`np\.exp`"),
        (lambda x: torch.linalg.solve(x, x), r"`torch\.linalg\.solve`.*`np\.linalg\.solve`"),
        (lambda x: torch.nn.functional.relu(x), r"functional\.relu`.*`np\.maximum\(x, 0\)`"),
    ],
)
def test_a_function_of_torch_in_the_body_names_numpys(body, text):
    with pytest.raises(unspool.CompileError, match=f"(?s){text}"):
        function(body)(X)
