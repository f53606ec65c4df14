"""Kernels in PyTorch's autograd, against PyTorch's own operations."""

import math
import pickle
from typing import NamedTuple

import numpy as np
import pytest
from support.bridged import Law, fill, gather, relax, roughness, steps
from support.diagnostics import Refusal

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from unspool import jit, parallel  # noqa: E402
from unspool.bridges import torch_tensors  # noqa: E402
from unspool.torch import function  # noqa: E402

same = torch.testing.assert_close
rough, stepped, filled = function(roughness), function(steps), function(fill)


def random(*shape, grad=True):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.rand(shape, dtype=torch.float64, generator=generator).requires_grad_(grad)


def steps_in_torch(x, law):
    return law.gain * law.weights * x.diff() ** law.power


def test_gradients_of_first_and_second_order_and_forward_mode():
    inputs = (random(7), random(), 2)
    assert torch.autograd.gradcheck(rough, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(rough, inputs, check_fwd_over_rev=True)


def test_structs_go_in_and_come_out():
    x, law = random(5), Law(random(), random(4, grad=False), 2)
    result = stepped(x, law)
    assert (type(result), result.gain.item(), result.gain.requires_grad) == (Law, 4, False)
    wanted = steps_in_torch(x, law)
    same(result.weights, wanted)
    same(*(torch.autograd.grad(y.sum(), (x, law.gain)) for y in (result.weights, wanted)))


def test_gradients_accumulate_once_for_each_backward_pass():
    x = random(7)
    loss = rough(x, 2.0, 1)
    loss.backward(retain_graph=True)
    once = x.grad.clone()
    loss.backward()
    same(x.grad, 2 * once)
    with torch.no_grad():
        assert not rough(x, 2.0, 1).requires_grad


def test_float32_and_strided_tensors():
    grid = random(7, 2).float()
    losses = [rough(x, 2.0, 1) for x in (grid[:, 1], grid[:, 1].contiguous())]
    assert losses[0].dtype == torch.float32
    same(*losses)
    same(*(torch.autograd.grad(loss, grid) for loss in losses))


def test_a_tensor_changed_between_the_passes_raises():
    idx = torch.tensor([0, 1])
    loss = function(gather)(random(3), idx)
    idx[0] = 2
    with pytest.raises(RuntimeError, match=r"version \d+.*set_detect_anomaly"):
        loss.backward()


def test_a_numpy_array_changed_between_the_passes_does_no_harm():
    x, idx = random(3), np.array([0, 1])
    loss = function(gather)(x, idx)
    idx[0] = 2
    loss.backward()
    assert x.grad.tolist() == [1, 1, 0]


def test_writes_are_in_place_operations_for_autograd():
    def through_a_view(x, start):
        both = start.clone()
        row = both[1]
        assert filled(x, row) is row
        return both

    assert torch.autograd.gradcheck(through_a_view, (random(3), random(2, 3)))


def test_writes_without_gradients_still_count_as_changes():
    x, out = random(3), torch.ones(3, dtype=torch.float64)
    product = (x * out).sum()
    assert filled(x.detach(), out) is out
    same(out, x.detach() ** 2 + 2)
    with pytest.raises(RuntimeError, match=r"version \d+.*set_detect_anomaly"):
        product.backward()
    with Refusal(ValueError, "`x`", "`out`", at="out[i] ="):
        filled(out, out)


def test_torch_func_transformations():
    x, law = random(4, grad=False), Law(2.0, random(3, grad=False), 3)

    def ours(x):
        return stepped(x, law).weights.sum()

    def theirs(x):
        return steps_in_torch(x, law).sum()

    same(torch.func.jvp(ours, (x,), (x,)), torch.func.jvp(theirs, (x,), (x,)))
    same(torch.func.hessian(ours)(x), torch.func.hessian(theirs)(x))


def test_errors_are_pythons():
    with pytest.raises(IndexError, match=r"x\[idx\[i\]\]"):
        function(gather)(random(3), torch.tensor([3]))
    with Refusal(TypeError, "`x`", "float8_e5m2"):
        rough(torch.ones(3, dtype=torch.float8_e5m2), 1.0, 1)


def with_objects(f):
    """An older Dynamo cannot list an object's attributes, and breaks the graph there."""
    torch.compiler.reset()
    return torch.compile(f, fullgraph=torch.__version__ >= "2.13", backend="aot_eager")


def test_one_graph_under_torch_compile():
    """This back end makes the graphs that the default one does, without its minute of C++."""

    def model(x, law):
        out = torch.ones_like(x)
        filled(x.sin(), out)
        return stepped(out, law).weights.sum() + rough(x, law.gain, 1)

    compiled = with_objects(model)
    for n in (6, 9, 12):
        x, law = random(n), Law(random(), random(n - 1), 2)
        losses = [f(x, law) for f in (compiled, model)]
        same(*losses)
        same(*(torch.autograd.grad(loss, (x, law.gain, law.weights)) for loss in losses))


def test_a_compiled_graph_follows_numbers_and_captured_values():
    gain = 2.0
    scaled = function(lambda x, count, shift: relax(x, count) * gain + shift)
    compiled = torch.compile(lambda *call: scaled(*call), fullgraph=True, backend="aot_eager")
    for count in (1, 2, 3):
        gain += 1.0
        x = random(3)
        results = [f(x, count, count / 2) for f in (compiled, scaled)]
        same(*results)
        same(*(torch.autograd.grad(result.sum(), x) for result in results))


def test_a_decomposition_is_traced_again_for_each_order():
    def largest(m):
        return np.linalg.eigh(m + m.T)[0][1]

    assert torch.autograd.gradcheck(function(largest), (random(2, 2),))
    assert torch.autograd.gradgradcheck(function(largest), (random(2, 2),))


class Ends(NamedTuple):
    first: torch.Tensor
    last: torch.Tensor


@function
def ends(x, *, through=math.sin):
    return Ends(through(x[0]), x[-1]), {"all": 2.0 * x}


def test_named_tuples_dicts_and_functions_cross_a_compiled_graph():
    compiled = torch.compile(ends, fullgraph=True, backend="aot_eager")
    x = random(3)
    same(compiled(x, through=math.cos), (Ends(x[0].cos(), x[-1]), {"all": 2 * x}))


def test_functions_pickle_whether_decorated_or_not():
    x = random(7)
    same(pickle.loads(pickle.dumps(ends))(x), ends(x))
    same(pickle.loads(pickle.dumps(rough))(x, 2.0, 1), rough(x, 2.0, 1))


def in_one_graph(f):
    torch.compiler.reset()
    return torch.compile(f, fullgraph=True, backend="aot_eager")


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.power = 2
        self.weights = torch.nn.ParameterDict({"w": random(3)})
        self.register_buffer("shift", random(3, grad=False))

    @function
    def weighted(self, x):
        return self.weights["w"] * x

    @function
    def forward(self, x):
        return np.sum((self.weighted(x) + self.shift) ** self.power)


@pytest.mark.parametrize("run", [lambda f: f, with_objects], ids=["eager", "compiled"])
def test_a_module_is_a_struct_of_its_parameters_and_buffers(run):
    module, x = Scale(), random(3, grad=False)
    w = module.weights["w"]
    losses = run(lambda x: module(x))(x), ((w * x + module.shift) ** 2).sum()
    same(*(torch.autograd.grad(loss, w) for loss in losses))


def test_a_plain_object_crosses_a_compiled_graph():
    class Plain:
        def __init__(self, x):
            self.x, self.kind = x, np.float32

    x, total = random(3), function(lambda plain: np.sum(plain.x.astype(plain.kind)))
    same(with_objects(lambda plain: total(plain))(Plain(x)), x.float().sum())


def test_functional_transforms_inside_a_compiled_graph():
    slopes = torch.vmap(torch.func.grad(lambda x: rough(x, 2.0, 1)))
    x = random(2, 5, grad=False)
    same(in_one_graph(slopes)(x), slopes(x))


def test_a_compiled_graph_refuses_one_tensor_for_an_input_and_an_output():
    with pytest.raises(RuntimeError, match=r"(?s)`out`.*`x`.*out\[i\] ="):
        in_one_graph(lambda x: filled(x, x))(random(3, grad=False))


def test_make_fx_records_the_call_and_not_its_result():
    recorded = make_fx(lambda x: rough(x, 2.0, 1))(torch.zeros(5, dtype=torch.float64))
    x = random(5, grad=False)
    same(recorded(x), rough(x, 2.0, 1))


def test_batched_gradients_and_empty_batches():
    batched = {"check_batched_grad": True, "check_batched_forward_grad": True}
    assert torch.autograd.gradcheck(rough, (random(5), 2.0, 1), check_forward_ad=True, **batched)
    assert torch.vmap(lambda x: rough(x, 2.0, 1))(random(0, 5)).shape == (0,)


def test_numbers_of_float32_give_float32():
    assert function(math.sin)(torch.tensor(1.0)).dtype == torch.float32


def test_a_write_by_a_plain_compiled_function_is_noticed_by_autograd():
    weights = random(4, grad=False)
    loss = (random(4) * weights).sum()
    jit(fill)(np.ones(4), weights)
    with pytest.raises(RuntimeError, match=r"version \d+.*set_detect_anomaly"):
        loss.backward()


@pytest.mark.parametrize("run", [lambda f: f, in_one_graph], ids=["eager", "compiled"])
def test_a_tensor_without_axes_can_be_written_by_index(run):
    @function
    def accumulate(x, gain, total):
        for i in parallel(len(x)):
            total[()] += gain * x[i] ** 2

    def loss(x, gain):
        total = torch.ones((), dtype=torch.float64)
        accumulate(x, gain, total)
        return total

    x, gain = random(4), random()
    losses = run(loss)(x, gain), 1 + gain * x.square().sum()
    same(*losses)
    same(*(torch.autograd.grad(value, (x, gain)) for value in losses))
    with torch.no_grad():
        same(loss(x, gain), losses[1])


def test_a_batch_is_one_call_along_any_axis(monkeypatch):
    x, runs, run = random(6, 9), [], torch_tensors.run
    wanted = torch.stack([rough(column, 2.0, 1) for column in x.T])
    monkeypatch.setattr(torch_tensors, "run", lambda *args: runs.append(1) or run(*args))
    found = torch.vmap(lambda column: rough(column, 2.0, 1), in_dims=1)(x)
    assert len(runs) == 1
    same(found, wanted)
    same(*(torch.autograd.grad(y.sum(), x) for y in (found, wanted)))


def test_a_few_large_members_run_in_turn():
    x = random(2, 5000)
    same(torch.vmap(lambda row: rough(row, 2.0, 1))(x)[1], rough(x[1], 2.0, 1))
